"""Helpers that layers, quantizing and saving apply to a model's weight, packed or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

from gllm_ext._core.options import DTYPE_OF_FORMAT
from gllm_ext._formats.layouts import SPARSE_LAYOUTS
from gllm_ext._tensor.quantize import quantize
from gllm_ext._tensor.tensor import QuantizedTensor, check_weight


def frozen_matrix(weight: QuantizedTensor) -> QuantizedTensor:
    check_weight(weight)
    return as_parameter(weight)


def as_parameter(weight: QuantizedTensor) -> QuantizedTensor:
    if isinstance(weight, torch.nn.Parameter):
        return weight  # It stays the same object, so that tied weights stay tied.
    return cast(QuantizedTensor, torch.nn.Parameter(weight, requires_grad=False))


def is_quantized(weight: Tensor) -> bool:
    """Tells whether it has been quantized. A packed weight may also hold plain floats."""
    return isinstance(weight, QuantizedTensor) and weight.format not in DTYPE_OF_FORMAT


def floats_of(weight: Tensor) -> Tensor:
    """Returns a weight as an ordinary tensor of the type that holds it, which is f32 if it is quantized."""
    weight = weight.detach()
    if not isinstance(weight, QuantizedTensor):
        return weight
    return weight.dequantize(DTYPE_OF_FORMAT.get(weight.format, torch.float32))


def check_finite(name: str, weight: Tensor) -> None:
    if weight.is_meta or not weight.numel() or not weight.dtype.is_floating_point:
        return
    # bf16 has the range of f32 in half the memory, and the extremes need no mask as large as the weight.
    weight = weight.detach()
    values = weight.dequantize(torch.bfloat16) if isinstance(weight, QuantizedTensor) else weight
    values = values.float() if values.itemsize == 1 else values  # torch can do little with 8-bit floats.
    if not torch.stack(values.aminmax()).isfinite().all():
        where = ""
        if values.dim() > 1:
            where = f", first in row {values.flatten(0, -2).isfinite().all(-1).int().argmin()}"
        raise ValueError(f"{name} holds NaN or infinity{where}")


def quantize_named(name: str, weight: Tensor, format: str, importance: Tensor | None = None) -> QuantizedTensor:
    with blame_weight(name):
        return quantize(weight, format, importance=None if format in SPARSE_LAYOUTS else importance)


@contextmanager
def blame_weight(name: str) -> Iterator[None]:
    """Makes a quantizer's errors say which weight is at fault."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot quantize {name}: {error}") from None
