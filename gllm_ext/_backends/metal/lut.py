"""Launches the kernels for weights that have a LUT for each row."""

import torch
from torch import Tensor

from gllm_ext._backends.metal import shaders
from gllm_ext._backends.metal.dispatch import (
    FUNCTIONS,
    SIMD_SIZE,
    ceil_div,
    check_dense,
    check_packed,
    floats,
    launch,
    layout,
    run,
)
from gllm_ext._core.options import check_activation

_SHADER = shaders.Shader(("lut.metal",))
_LUT_ENTRIES = 16
_GROUP = SIMD_SIZE, 1, 1


def dequantize_lut(
    packed: Tensor, bits: int, rows: int, columns: int, indices: Tensor | None, first: int, out: Tensor
) -> None:
    matrix = _checked(packed, bits, rows, columns)
    out, indices = out.view(-1, columns), None if indices is None else indices.view(-1)
    has_indices = check_dense(indices, "indices", torch.int64, len(out))
    if not has_indices and not 0 <= first <= rows - len(out):
        raise ValueError("the rows must lie within the matrix")
    numbers = *layout(None), *layout(None), *floats(out, "out", len(out), columns), *matrix, first, has_indices, 0
    run(launch(_SHADER, "dequantize_lut", (packed, indices, out), [numbers], (SIMD_SIZE * len(out), 1, 1), _GROUP))


def lut_gemv(
    x: Tensor,
    packed: Tensor,
    bits: int,
    rows: int,
    columns: int,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor,
) -> None:
    check_activation(activation)
    numbers = [*floats(x, "x", len(x), columns), *floats(bias, "bias", rows), *floats(out, "out", len(x), rows)]
    numbers += [*_checked(packed, bits, rows, columns), 0, 0, FUNCTIONS[activation]]
    run(launch(_SHADER, "lut_gemv", (x, packed, bias, out), [numbers], (SIMD_SIZE * rows, len(x), 1), _GROUP))


def _checked(packed: Tensor, bits: int, rows: int, columns: int) -> tuple[int, ...]:
    """The bytes that the fixed parts leave over are the outliers."""
    if not 1 <= columns <= 1 << 28:
        raise ValueError("a row with a LUT has 1 to 2^28 weights")
    check_packed(packed, packed.numel())
    row_words = ceil_div(columns, 32 // bits * SIMD_SIZE) * SIMD_SIZE
    outliers, rest = divmod(len(packed) - 4 * (rows * (_LUT_ENTRIES + row_words + 1) + 1), 8)
    if rows < 0 or outliers < 0 or rest:
        raise ValueError(f"packed has {len(packed)} bytes, which do not suit the weight's shape")
    return bits, rows, columns, row_words, outliers
