"""Finds the cheapest format that keeps a weight within an error."""

import math

import torch
from torch import Tensor

from gllm_ext._backends import backend_of
from gllm_ext._backends.explain import explain
from gllm_ext._core.options import FORMAT_OF_DTYPE
from gllm_ext._formats.info import FormatInfo, format_info, formats
from gllm_ext._tensor.tensor import QuantizedTensor
from gllm_ext._tensor.weights import quantize_named

# Most formats miss by far, which a sample of a large weight's rows shows in a fraction of the time.
_SAMPLED_WEIGHTS = 1 << 18
_SAMPLE_MARGIN = 1.5
_COMPARED_AT_ONCE = 1 << 22


def cheapest_within(
    weight: Tensor, max_error: float, dtype: torch.dtype, precision: str, importance: Tensor | None
) -> QuantizedTensor | None:
    """Returns None if no format that costs less than the floats is close enough. The layer computes in `dtype`."""
    if not weight.numel():
        return None

    def cost(info: FormatInfo) -> tuple[float, float]:
        return _token_cost(info, weight, dtype, precision), _row_bytes(info, weight)

    as_it_is = cost(format_info(FORMAT_OF_DTYPE[weight.dtype]))
    fitting = [info for info in formats().values() if info.writable and info.divides(weight.shape[-1])]
    rows = weight.flatten(0, -2)
    step = weight.numel() // _SAMPLED_WEIGHTS
    for info in sorted(fitting, key=cost):
        if cost(info) >= as_it_is:
            break
        if step > 1 and _within(rows[::step], info.name, _SAMPLE_MARGIN * max_error) is None:
            continue
        if (packed := _within(weight, info.name, max_error, importance)) is not None:
            return packed
    return None


def _row_bytes(info: FormatInfo, weight: Tensor) -> int:
    """A format that takes rows of any length pads them."""
    return math.ceil(weight.shape[-1] / info.block_size) * info.block_bytes


def _token_cost(info: FormatInfo, weight: Tensor, dtype: torch.dtype, precision: str) -> float:
    if not weight.is_cuda:  # One token's time is that of streaming the weight.
        return _row_bytes(info, weight)
    with torch.cuda.device(weight.device):
        return explain(info.name, 1, *weight.shape[-2:], dtype=dtype, precision=precision).cost


def _within(weight: Tensor, format: str, max_error: float, importance: Tensor | None = None) -> QuantizedTensor | None:
    try:
        packed = quantize_named("the weight", weight, format, importance)
    except ValueError:  # The weights are beyond the format's range.
        return None
    error = size = 0.0
    pieces = (values.flatten().split(_COMPARED_AT_ONCE) for values in (weight, packed.dequantize()))
    for exact, dequantized in zip(*pieces, strict=True):
        wide = exact.to(backend_of(exact).WIDEST_FLOAT)
        error += float((wide - dequantized).square().sum())
        size += float(wide.square().sum())
    return packed if math.sqrt(error) <= max_error * math.sqrt(size) else None
