"""Rounds activations in torch's own operations, for the kernels that do not."""

import torch.nn.functional as F
from torch import Tensor

_INT8_RUN = 32


def rounded_to_int8(x: Tensor) -> Tensor:
    """The values that the CPU's int8 kernels would multiply, in f32."""
    columns = x.shape[-1]
    padded = F.pad(x.float(), (0, -columns % _INT8_RUN))
    runs = padded.view(*x.shape[:-1], padded.shape[-1] // _INT8_RUN, _INT8_RUN)
    # On CUDA, dividing by a Python number multiplies by its rounded inverse.
    scale = runs.abs().amax(-1, keepdim=True) / runs.new_full((), 127)
    codes = (runs / scale.masked_fill(scale == 0, 1)).round().clamp(-127, 127)
    return (codes * scale).flatten(-2)[..., :columns].contiguous()
