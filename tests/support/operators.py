"""Each row operator beside its definition in torch, which the tests evaluate in f64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from gllm_ext import ops

DTYPES = F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ELEMENTWISE = {F32: 1e-6, F16: 1e-3, BF16: 8e-3}
REDUCTIONS = {F32: 1e-5, F16: 1e-2, BF16: 1e-2}
EPS = 1e-5


@dataclass(frozen=True)
class Case:
    """`operands` has a letter for each tensor: x is like the first, w is one row, and t is a rotary table."""

    run: Callable
    operands: str
    define: Callable
    size: Callable  # of the operands of each result, which its tolerance is relative to
    tolerances: dict

    def inputs(self, shape, dtype=F32, device="cpu"):
        shapes = {"x": shape, "w": shape[-1:], "t": (shape[0] + 3, shape[-1] * 3 // 8)}
        return [torch.randn(shapes[letter], device=device).to(dtype) for letter in self.operands]

    def check(self, actual, inputs):
        wide, dtype = [tensor.detach().cpu().double() for tensor in inputs], inputs[0].dtype
        assert actual.dtype == dtype
        assert_within(actual, self.define(*wide), self.tolerances[dtype] * self.size(*wide))


def assert_within(actual, expected, allowed):
    """Every element. NaN, and whatever overflows the type, must match."""
    assert actual.shape == expected.shape
    rounded, actual = expected.to(actual.dtype), actual.detach().cpu()
    # Below f16's normal range its spacing is fixed, and at the end of f32's the exponential is flushed to zero.
    floor = 2.0**-24 if actual.dtype == F16 else 2.0**-125
    is_right = ((actual - expected).abs() <= allowed + floor) & rounded.isfinite() & actual.isfinite()
    is_wrong = ~(is_right | (actual == rounded) | (actual.isnan() & rounded.isnan()))
    assert not is_wrong.any(), f"{actual[is_wrong][:4]} != {expected[is_wrong][:4]} at {is_wrong.nonzero()[:4]}"


def rotated(x, cos, sin, positions, interleaved, on_sizes=False):
    """As a product of complex numbers. `on_sizes` gives their magnitudes."""
    pairs = cos.shape[1]
    first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not interleaved:
        first, second = slice(pairs), slice(pairs, 2 * pairs)
    turned = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin)[positions].unsqueeze(-2)
    result = x.clone()
    result[..., first], result[..., second] = (turned.abs(),) * 2 if on_sizes else (turned.real, turned.imag)
    return result.abs() if on_sizes else result


def _elementwise(run, operands, define, size=None):
    return Case(run, operands, define, size or (lambda *inputs: define(*inputs).abs()), ELEMENTWISE)


def _sum(run, operands, terms):
    def size(*inputs):
        return torch.maximum(terms(*inputs).norm(dim=-1), terms(*inputs).sum(-1).abs())

    return Case(run, operands, lambda *inputs: terms(*inputs).sum(-1), size, REDUCTIONS)


def _normalizing(run, operands, define):
    return Case(run, operands, define, lambda *inputs: define(*inputs).abs(), REDUCTIONS)


def _rotary(run, positions_of, interleaved):
    def define(x, cos, sin, on_sizes=False):
        return rotated(x, cos, sin, positions_of(len(x)), interleaved, on_sizes)

    return Case(run, "xtt", define, partial(define, on_sizes=True), ELEMENTWISE)


def _rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def _layer_norm(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def _add_rms_norm(x, residual, weight, out=None):
    """The first result. The tests of norms look at the second."""
    return ops.add_rms_norm(x, residual, weight, EPS, out=None if out is None else (out, out.clone()))[0]


def _max(x):
    return F.pad(x, (1, 0), value=-torch.inf).amax(-1)


def _backwards(tokens, device="cpu"):
    return torch.arange(tokens + 2, 2, -1, device=device)


CASES = {
    "vec_add": _elementwise(ops.vec_add, "xx", torch.add),
    "vec_sub": _elementwise(ops.vec_sub, "xx", torch.sub),
    "vec_mul": _elementwise(ops.vec_mul, "xx", torch.mul),
    "vec_scale": _elementwise(partial(ops.vec_scale, s=-0.3), "x", lambda x: -0.3 * x),
    "vec_axpy": _elementwise(
        partial(ops.vec_axpy, 1.7), "xx", lambda x, y: 1.7 * x + y, lambda x, y: 1.7 * x.abs() + y.abs()
    ),
    "silu": _elementwise(ops.silu, "x", F.silu, torch.abs),
    "relu": _elementwise(ops.relu, "x", F.relu),
    "tanh": _elementwise(ops.tanh, "x", torch.tanh),
    "exp": _elementwise(ops.exp, "x", torch.exp),
    "gelu": _elementwise(ops.gelu, "x", lambda x: x * torch.special.ndtr(x), torch.abs),
    "gelu_tanh": _elementwise(
        partial(ops.gelu, approximate="tanh"), "x", partial(F.gelu, approximate="tanh"), torch.abs
    ),
    "swiglu": _elementwise(ops.swiglu, "xx", lambda gate, up: F.silu(gate) * up, lambda gate, up: (gate * up).abs()),
    "vec_dot": _sum(ops.vec_dot, "xx", torch.mul),
    "vec_sum": _sum(ops.vec_sum, "x", lambda x: x),
    "vec_sum_squares": _sum(ops.vec_sum_squares, "x", torch.square),
    "vec_max": Case(ops.vec_max, "x", _max, lambda x: 0, REDUCTIONS),
    "softmax": _normalizing(ops.softmax, "x", lambda x: x.softmax(-1)),
    "rms_norm": _normalizing(partial(ops.rms_norm, eps=EPS), "xw", _rms_norm),
    "add_rms_norm": _normalizing(_add_rms_norm, "xxw", lambda x, residual, weight: _rms_norm(x + residual, weight)),
    "layer_norm": Case(
        partial(ops.layer_norm, eps=EPS),
        "xww",
        _layer_norm,
        lambda x, weight, bias: (_layer_norm(x).abs() + 1) * weight.abs() + bias.abs(),
        REDUCTIONS,
    ),
    "rope": _rotary(ops.rope, torch.arange, False),
    "rope_with_pos": _rotary(
        lambda x, cos, sin, out=None: ops.rope_with_pos(x, cos, sin, _backwards(len(x), x.device), True, out=out),
        _backwards,
        True,
    ),
}
