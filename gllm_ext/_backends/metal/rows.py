"""Launches the kernels of activations, gates, RoPE, reductions, softmax and norms."""

import torch
from torch import Tensor

from gllm_ext._backends.metal import shaders
from gllm_ext._backends.metal.dispatch import (
    FUNCTIONS,
    GROUP_THREADS,
    TYPES,
    Dispatches,
    check_dense,
    floats,
    launch,
    layout,
)

ELEMENTWISE = shaders.Shader(("elementwise.metal",))
_ROWS = shaders.Shader(("reduce.h", "rows.metal"))
_ACTIVATION_QUANT = shaders.Shader(("reduce.h", "activation_quant.metal"))
_GROUP = GROUP_THREADS, 1, 1
_REDUCTIONS = {"sum": 0, "max": 1, "sum_squares": 2, "dot": 3}
_E4M3, _E2M1 = (2.0**-3, 2.0**-6, 448.0), (0.5, 1.0, 6.0)
# Each precision has a Scaling and a Grid of csrc/metal/activation_quant.metal.
_PRECISIONS = {
    "int8": (0, (2.0**-7, 128.0, 127.0)),
    "int4": (0, (2.0**-3, 8.0, 7.0)),
    "fp8_e4m3": (0, _E4M3),
    "fp8_e5m2": (0, (2.0**-2, 2.0**-14, 57344.0)),
    "mxfp8": (1, _E4M3),
    "mxfp4": (1, _E2M1),
    "nvfp4": (2, _E2M1),
}


def elementwise(
    x: Tensor,
    out: Tensor,
    function: str = "identity",
    *,
    up: Tensor | None = None,
    addend: Tensor | None = None,
    x_scale: float = 1.0,
    scale: float = 1.0,
    out_scale: Tensor | None = None,
    limit: float | None = None,
    rounding: torch.dtype = torch.float32,
) -> Dispatches:
    """Computes `(scale * function(x_scale * x) * up + addend) * out_scale`, in up to three dimensions.

    With a `limit`, gpt-oss's SwiGLU of `x` and `up` takes the product's place.
    """
    missing = (None,) * (3 - out.dim())
    a, b, c = (1,) * len(missing) + tuple(out.shape)

    def of(tensor: Tensor | None, name: str) -> list[int]:
        return floats(None if tensor is None else tensor[missing], name, a, b, c, has_rows=False)

    out_scale = None if out_scale is None else out_scale.view(-1)
    numbers = [*of(x, "x"), *of(up, "up"), *of(addend, "addend"), *floats(out_scale, "out_scale", 1), *of(out, "out")]
    numbers += [FUNCTIONS[function], int(limit is not None), TYPES[rounding]]
    factors = float(x_scale), float(scale), float(limit or 0)
    yield from launch(ELEMENTWISE, "elementwise", (x, up, addend, out_scale, out), [numbers, factors], (c, b, a))


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    offset: int,
    neighbours: tuple[bool, bool],
    out: Tensor,
) -> Dispatches:
    """`neighbours` says whether a pair's members are so in `x`, and in `out`. If those agree, `out` may be `x`."""
    (batch, tokens, heads, head_dim), (table_rows, pairs) = x.shape, cos.shape
    if 2 * pairs > head_dim:
        raise ValueError("the tables have more pairs than a head")
    numbers = [*floats(x, "x", *x.shape), *floats(cos, "cos", *cos.shape), *floats(sin, "sin", *cos.shape)]
    numbers += [*floats(out, "out", *x.shape), tokens, pairs, table_rows]
    numbers += [check_dense(positions, "positions", torch.int64, batch, tokens), offset, *map(int, neighbours)]
    threads = head_dim - pairs, heads, batch * tokens
    yield from launch(ELEMENTWISE, "rope", (x, cos, sin, positions, out), [numbers], threads)


def reduce(reduction: str, a: Tensor, b: Tensor | None, out: Tensor) -> Dispatches:
    rows, columns = a.shape
    numbers = [*floats(a, "a", rows, columns), *floats(b, "b", rows, columns), *floats(out, "out", rows)]
    numbers += [columns, _REDUCTIONS[reduction]]
    yield from launch(_ROWS, "reduce_rows", (a, b, out), [numbers], (GROUP_THREADS, rows, 1), _GROUP)


def softmax(x: Tensor, out: Tensor) -> Dispatches:
    rows, columns = x.shape
    numbers = *floats(x, "x", rows, columns), *layout(None), *floats(out, "out", rows, columns), columns, 0
    yield from launch(_ROWS, "softmax", (x, out), [numbers], (GROUP_THREADS, rows if columns else 0, 1), _GROUP)


def norm(
    x: Tensor,
    out: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    *,
    residual: Tensor | None = None,
    sum: Tensor | None = None,
    bias: Tensor | None = None,
    is_centered: bool = False,
    rounding: torch.dtype = torch.float32,
) -> Dispatches:
    """The weight and the bias are `[groups, columns]` or one row of that, and the others `[rows, groups, columns]`."""
    rows, groups, columns = shape = x.shape
    if (residual is None) != (sum is None):
        raise ValueError("a residual needs a tensor for the sum")
    weight, bias = (None if each is None else each.expand(groups, -1) for each in (weight, bias))
    numbers = [*floats(x, "x", *shape), *floats(residual, "residual", *shape)]
    numbers += [*floats(weight, "weight", groups, columns), *floats(bias, "bias", groups, columns)]
    numbers += [*floats(sum, "sum", *shape), *floats(out, "out", *shape), columns, int(is_centered), TYPES[rounding]]
    tensors, factors = (x, residual, weight, bias, sum, out), (float(eps), float(weight_offset))
    threads = GROUP_THREADS, groups, rows if columns else 0
    yield from launch(_ROWS, "norm", tensors, [numbers, factors], threads, _GROUP)


def quantize_activations(x: Tensor, precision: str, group_size: int, out: Tensor) -> Dispatches:
    """`out` may be `x` itself."""
    (tokens, columns), (scaling, grid) = x.shape, _PRECISIONS[precision]
    if group_size < 1:
        raise ValueError(f"a group has at least one activation, not {group_size}")
    numbers = *floats(x, "x", tokens, columns), *floats(out, "out", tokens, columns), columns, group_size, scaling
    threads = GROUP_THREADS, tokens if columns else 0, 1
    yield from launch(_ACTIVATION_QUANT, "quantize_activations", (x, out), [numbers, grid], threads, _GROUP)
