"""Quantizes float weights into a format."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gllm_ext._backends.devices import check_device
from gllm_ext._core.options import DTYPE_OF_FORMAT, check_dtype
from gllm_ext._formats.info import GROUPED_FORMATS, writable_format_info
from gllm_ext._formats.layouts import SPARSE_LAYOUTS, SPARSE_SUFFIX
from gllm_ext._formats.mask_2of4 import check_pattern, compress_2of4
from gllm_ext._formats.parts.bitstream import from_bytes
from gllm_ext._formats.parts.floats import split_mxfp4, split_nvfp4
from gllm_ext._formats.parts.packed_weight import refuse
from gllm_ext._formats.parts.sparse import stored_columns
from gllm_ext._operators import packed
from gllm_ext._operators.group_quantizers import check_importance, quantize_groups
from gllm_ext._tensor.tensor import QuantizedTensor

_DEFAULT_GROUP_SIZE = 128
_LARGEST_NVFP4 = 6 * 448
_SMALLEST_TYPICAL_NVFP4 = 2**-4  # A group's largest is about three times that, and its scale a sixth of this.


def quantize(
    weight: Tensor, format: str, *, group_size: int | None = None, importance: Tensor | None = None
) -> QuantizedTensor:
    """Packs a `[..., out_features, in_features]` weight, which keeps its dtype as the one that it computes in.

    Plain integers and FP8 take any `group_size`: 128 by default, and -1 for whole rows. Other formats fix their own.
    `importance`, f32 `[in_features]`, weighs each column's squared error; experts may have a row of it each. A format
    such as "f16_2of4" takes only a matrix that is 2:4 already; see `gllm_ext.sparse`. The work is done on the weight's
    device, except that the CPU makes IQ1, IQ2 and IQ3, and on a Mac all formats.
    """
    info = writable_format_info(format)
    if isinstance(weight, QuantizedTensor):
        raise TypeError(f"weight is already {weight.format}; call .dequantize() first to quantize it again")
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, not {type(weight).__name__}")
    check_dtype(weight.dtype, "weight")
    if not weight.is_meta:
        check_device(weight.device)
    if weight.dim() < 2:
        raise ValueError(f"weight must be [..., out_features, in_features], not {list(weight.shape)}")
    is_by_expert = isinstance(importance, Tensor) and weight.dim() == 3 and importance.shape == weight.shape[::2]
    for row in importance if is_by_expert else [importance]:  # type: ignore[union-attr]
        check_importance(row, weight.shape[-1])
    if weight.is_mps:  # The steps below need f64 and FP8 tensors, which that device lacks.
        return quantize(weight.cpu(), format, group_size=group_size, importance=importance).to(weight.device)  # type: ignore[return-value]
    if info.name in GROUPED_FORMATS:
        return _quantize_in_groups(weight.detach(), info.name, group_size, importance)
    if group_size not in (None, info.group_size):
        raise ValueError(f"{info.name} has groups of {info.group_size}, not {group_size}")
    if info.name == "mxfp8":
        return _quantize_in_groups(weight.detach(), info.name, info.group_size, importance)
    if info.name in SPARSE_LAYOUTS:
        return _compress(weight.detach(), info.name, importance)

    matrix = weight.detach().flatten(0, -2)
    global_scale = _global_scale(matrix) if info.name == "nvfp4" else 1.0
    matrix = matrix if global_scale == 1 else matrix.float() / global_scale
    blocks = _joined([packed.quantize(rows, info.name, row) for rows, row in _by_expert(matrix, importance)])
    blocks = blocks.view(*weight.shape[:-1], blocks.shape[-1])
    if global_scale == 1:
        return QuantizedTensor.from_blocks(blocks, info.name, dtype=weight.dtype)
    scales = blocks.new_full(weight.shape[:-2], global_scale, dtype=torch.float32)
    parts = split_nvfp4(blocks) | {"global_scale": scales}
    return QuantizedTensor.from_parts(info.name, weight.shape, dtype=weight.dtype, **parts)


def _by_expert(matrix: Tensor, importance: Tensor | None) -> Iterable[tuple[Tensor, Tensor | None]]:
    """Pairs runs of a matrix's rows with their importance."""
    if importance is None or not importance.numel():
        return [(matrix, None)]
    rows = torch.atleast_2d(importance.detach())
    return zip(matrix.tensor_split(len(rows)), rows, strict=True)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _quantize_in_groups(
    weight: Tensor, format: str, group_size: int | None, importance: Tensor | None
) -> QuantizedTensor:
    size = _DEFAULT_GROUP_SIZE if group_size is None else weight.shape[-1] if group_size == -1 else group_size
    each = [quantize_groups(rows, format, size, row) for rows, row in _by_expert(weight.flatten(0, -2), importance)]
    codes, scales = map(_joined, zip(*each, strict=True))
    columns, scales = weight.shape[-1], scales.view(*weight.shape[:-1], scales.shape[-1])
    if format == "mxfp8":  # A power of two's exponent field is its E8M0 byte, also for the subnormal 2^-127.
        parts = {"codes": codes.view(weight.shape), "scales": (scales.view(torch.int32) >> 23).byte()}
        return QuantizedTensor.from_parts(format, weight.shape, dtype=weight.dtype, **parts)
    is_normal = (scales.abs() >= 2**-14) & (scales.abs() < 2**15) | (scales == 0)
    if format == "int1" and (weight.is_meta or is_normal.all()):  # f16 scales let it use the smaller q1_0.
        scales = scales.half()
    group_shape = None if columns % size == 0 else torch.tensor([1, min(size, columns)], device="cpu")
    parts = {"codes": codes.view(weight.shape), "scales": scales}
    return QuantizedTensor.from_parts(format, weight.shape, dtype=weight.dtype, group_shape=group_shape, **parts)


def _compress(weight: Tensor, format: str, importance: Tensor | None) -> QuantizedTensor:
    if weight.dim() != 2 or not weight.numel():
        raise ValueError(f"{format} takes one matrix that is not empty, not {list(weight.shape)}")
    if importance is not None:
        raise ValueError(f"{format} takes no importance, since each row keeps other columns")
    if not weight.is_meta:
        check_pattern(weight)
    value_format, columns = format.removesuffix(SPARSE_SUFFIX), weight.shape[1]
    values, metadata = compress_2of4(F.pad(weight, (0, stored_columns(value_format, columns) - columns)))
    try:
        parts = quantize(values, value_format).to_parts()
    except ValueError as error:
        refuse(~weight.isfinite(), "weight")
        raise ValueError(f"among the compressed values, whose columns count two for each group: {error}") from None
    if (blocks := parts.pop("blocks", None)) is not None:
        if value_format in DTYPE_OF_FORMAT:
            parts = {"values": from_bytes(blocks, DTYPE_OF_FORMAT[value_format])}
        else:
            parts = split_mxfp4(blocks) if value_format == "mxfp4" else split_nvfp4(blocks)
    return QuantizedTensor.from_parts(format, weight.shape, dtype=weight.dtype, positions=metadata, **parts)


def _global_scale(matrix: Tensor) -> float:
    """Returns a power of two that brings NVFP4's scales into E4M3's normal range, or 1 if they are there already."""
    if matrix.is_meta or not matrix.numel():
        return 1.0
    largest = float(torch.stack(matrix.aminmax()).abs().max())
    if not 2.0**-100 < largest < 2.0**100:
        return 1.0
    # The mean is taken in f64, so that the order in which a device sums does not sway the choice.
    typical = float(matrix[:: max(1, len(matrix) // 64)].abs().mean(dtype=torch.float64))
    if largest <= _LARGEST_NVFP4 and typical >= _SMALLEST_TYPICAL_NVFP4:
        return 1.0
    return 2.0 ** math.ceil(math.log2(2 * largest / _LARGEST_NVFP4))
