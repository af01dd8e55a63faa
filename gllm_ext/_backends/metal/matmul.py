"""Launches the kernels that read a weight of blocks, or a 2:4 weight."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gllm_ext import _native
from gllm_ext._backends.interface import Weight
from gllm_ext._backends.metal import choice, planes, rows, shaders
from gllm_ext._backends.metal.dispatch import (
    FUNCTIONS,
    SIMD_SIZE,
    Dispatches,
    ceil_div,
    check_dense,
    check_packed,
    floats,
    launch,
)
from gllm_ext._backends.storage import storage_of
from gllm_ext._core.options import FORMAT_OF_DTYPE, check_precision

_SLICE = 16
_COMBINATIONS = {"store": 0, "add": 1, "multiply": 2}
_PAIRS_WORTH_SORTING = 4  # With fewer tokens for an expert, the GEMM's tiles would be all but empty.


class Kernel(NamedTuple):
    """Gives the share of one threadgroup. csrc/metal has the same numbers."""

    name: str
    tokens: int
    rows: int
    columns: int
    threads: int


GEMV = Kernel("gemv", 1, 8, SIMD_SIZE * _SLICE, 2 * SIMD_SIZE)
BATCHED_GEMV = Kernel("batched_gemv", 8, 4, SIMD_SIZE * _SLICE, 2 * SIMD_SIZE)
GEMM = Kernel("gemm", 32, 64, 32, 4 * SIMD_SIZE)


class Epilogue(NamedTuple):
    """A result is `scale * activation(product + bias)`. It is stored in `out`, added to it, or multiplied into it."""

    bias: Tensor | None = None
    activation: str | None = None
    scale: float = 1.0
    combination: str = "store"


class Stack(NamedTuple):
    """Says which rows of a weight form its matrices."""

    matrices: int
    first_row: int
    stride: int


def kernel_for(tokens: int) -> Kernel:
    return next((kernel for kernel in (GEMV, BATCHED_GEMV) if tokens <= kernel.tokens), GEMM)


def suits_torch(layout: str, tokens: int, dtype: torch.dtype, activation: str | None, precision: str) -> bool:
    """Tells whether it is a plain GEMM of floats."""
    is_plain = layout == FORMAT_OF_DTYPE.get(dtype) and activation is None and precision in ("auto", "exact")
    return is_plain and kernel_for(tokens) is GEMM


def dequantize_rows(weight: Weight, indices: Tensor | None, out: Tensor) -> Dispatches:
    """An index out of range gives a row of NaN."""
    shader, matrix = _checked(weight)
    count = weight.rows if indices is None else indices.numel()
    has_indices = check_dense(indices, "indices", torch.int64, count)
    numbers = *matrix, *floats(out, "out", count, weight.columns), weight.rows, has_indices
    threads = ceil_div(weight.columns, _SLICE), count, 1
    yield from launch(shader, "dequantize", (weight.packed, indices, out), [numbers], threads)


def linear(x: Tensor, weight: Weight, epilogue: Epilogue, precision: str, out: Tensor) -> Dispatches:
    """`x` and `out` are matrices."""
    bias = epilogue.bias
    floats(bias, "bias", weight.rows)
    kinds = {(each.dtype, each.device) for each in (x, out, bias) if each is not None}
    is_plain = kinds == {(x.dtype, weight.packed.device)} and (epilogue.scale, epilogue.combination) == (1.0, "store")
    if is_plain and suits_torch(weight.layout, len(x), x.dtype, epilogue.activation, precision):
        _checked(weight)
        matrix = weight.packed.view(x.dtype).view(weight.rows, weight.columns)
        yield lambda: out.copy_(F.linear(x, matrix, bias))
        return
    epilogue = epilogue._replace(bias=None if bias is None else bias[None])
    yield from batched_linear(x[None], weight, Stack(1, 0, 0), epilogue, precision, out[None])


def grouped_linear(
    x: Tensor, weight: Weight, experts: int, ids: Tensor, epilogue: Epilogue, precision: str, out: Tensor
) -> Dispatches:
    """`weight.rows` are those of one expert. `out` has a row for each id, and `x` one for each run of ids."""
    stride = weight.rows + -weight.rows % _native.TILE_ROWS
    stacked = weight._replace(rows=experts * stride)
    yield from batched_linear(x[:, None], stacked, Stack(experts, 0, stride), epilogue, precision, out[:, None], ids)


def batched_linear(
    x: Tensor, weight: Weight, stack: Stack, epilogue: Epilogue, precision: str, out: Tensor, ids: Tensor | None = None
) -> Dispatches:
    """csrc/metal/matmul.h says what it computes. With `ids`, each item of the batch has one token."""
    check_precision(precision)
    (shader, matrix), (batch, tokens, outputs) = _checked(weight), out.shape
    if min(stack) < 0 or stack.first_row + (stack.matrices - 1) * stack.stride + outputs > weight.rows:
        raise ValueError(f"{stack.matrices} matrices of {outputs} rows do not lie within the weight's {weight.rows}")
    has_ids, repeats = check_dense(ids, "expert_ids", torch.int64, batch), max(batch // max(len(x), 1), 1)
    if (batch, tokens) != ((len(x) * repeats, 1) if has_ids else (stack.matrices, tokens)):
        raise ValueError(f"out has shape {list(out.shape)}, which does not suit x and {stack.matrices} matrices")
    if precision not in ("auto", "exact"):
        group_size = storage_of(weight.layout).activation_group_size(precision)
        source, x = x, x.new_empty(x.shape, dtype=torch.float32)
        yield from rows.elementwise(source, x)
        yield from rows.quantize_activations(x.flatten(0, 1), precision, group_size, x.flatten(0, 1))

    numbers = [*matrix, *floats(x, "x", batch // repeats, tokens, weight.columns)]
    numbers += [*floats(epilogue.bias, "bias", stack.matrices, outputs), *floats(out, "out", batch, tokens, outputs)]
    numbers += [tokens, outputs, stack.first_row, stack.stride, stack.matrices, has_ids, repeats]
    numbers += [FUNCTIONS[epilogue.activation], _COMBINATIONS[epilogue.combination]]
    kernel = kernel_for(tokens)
    grid = ceil_div(tokens, kernel.tokens), batch
    if ids is not None and batch >= _PAIRS_WORTH_SORTING * stack.matrices > 0:
        # Only the device knows each expert's share. The grid has room for twice the mean, and loops over any more.
        kernel, grid = GEMM, (ceil_div(2 * batch, stack.matrices * GEMM.tokens), stack.matrices + 1)
        unsorted, ids = ids, ids.new_empty(stack.matrices + 2 + batch)
        yield from choice.sort_by_expert(unsorted, stack.matrices, ids)
    tensors, scalars = (x, weight.packed, epilogue.bias, ids, out), [numbers, [float(epilogue.scale)]]
    threads = ceil_div(outputs, kernel.rows) * kernel.threads, *grid
    yield from launch(shader, kernel.name, tensors, scalars, threads, (kernel.threads, 1, 1))  # type: ignore[arg-type]


def _checked(weight: Weight) -> tuple[shaders.Shader, tuple[int, int, int]]:
    """Returns the weight's shader, and its struct Matrix."""
    packed, layout, count, columns = weight
    storage = storage_of(layout)
    if storage.is_sparse and columns % 8:
        raise ValueError(f"{layout} needs rows of a multiple of 8 weights, not {columns}")
    stored = columns // 2 if storage.is_sparse else columns
    size = planes.packed_bytes(storage.value_layout, count, stored)
    check_packed(packed, size + storage.is_sparse * count * (columns // 8))
    matrix = columns, planes.pitch(storage.value_layout, stored), size
    return planes.shader(storage.value_layout, storage.is_sparse), matrix
