"""Weights that strain a quantizer, and what numpy and ml_dtypes make of them."""

import numpy as np
import torch

from support.rounding import GRIDS, nearest


def hard_weights():
    """Rows of 64 at every magnitude from f32's subnormals up, with zero blocks, ties, and the edges of MX's scales."""
    random = torch.Generator().manual_seed(0)
    sizes = torch.exp2(torch.arange(-150, 123, 7).double())[:, None]
    spread = torch.randn(len(sizes), 64, generator=random) * torch.rand(len(sizes), 64, generator=random) ** 8 * sizes
    ties = torch.randint(-255, 256, (4, 64), generator=random) / 2
    ties[:, ::32] = torch.tensor([127, 448, 448, 57344])[:, None]
    ties[2, 0], ties[2, 32] = ties[2, 0].nextafter(torch.tensor(0.0)), ties[2, 32].nextafter(torch.tensor(1e9))
    return torch.cat([spread.float(), ties, torch.zeros(1, 64), -torch.zeros(1, 64)])


def _groups(weight, size):
    padded = np.pad(weight.float().numpy(), [(0, 0)] * (weight.dim() - 1) + [(0, -weight.shape[-1] % size)])
    return padded.reshape(*weight.shape[:-1], -1, size)


def _codes(groups, scales, format, columns):
    values = nearest(groups / np.where(scales > 0, scales, 1)[..., None], format)
    codes = values.astype(GRIDS[format][0] or np.int8).view(np.uint8)
    return torch.from_numpy(codes.reshape(*groups.shape[:-2], -1)[..., :columns].copy())


def scaled_by_largest(weight, format, size):
    """The bytes and the f32 scales of int8 or FP8."""
    groups = _groups(weight, size)
    scales = np.abs(groups).max(-1) / np.float32(GRIDS[format][1])
    return _codes(groups, scales, format, weight.shape[-1]), torch.from_numpy(scales)


def mxfp8_parts(weight):
    """Each scale is the least power of two under which nothing saturates."""
    groups = _groups(weight, 32)
    with np.errstate(divide="ignore"):
        exponents = np.ceil(np.log2(np.abs(groups).max(-1).astype(np.float64) / 448)).clip(min=-127)
    codes = _codes(groups, np.exp2(exponents).astype(np.float32), "mxfp8", weight.shape[-1])
    return {"codes": codes.view(torch.float8_e4m3fn), "scales": torch.from_numpy(exponents + 127).byte()}
