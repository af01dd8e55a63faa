"""The vector operators and the activations, which are one kernel on each device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Size, Tensor

from gllm_ext._backends import backend_of
from gllm_ext._operators.operands import check_number, check_pair, check_tensor, with_even_rows
from gllm_ext._operators.registration import Operator

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _unary(name: str, formula: Callable[[Tensor], Tensor]) -> Operator[Tensor]:
    def fill(x: Tensor, out: Tensor) -> None:
        backend_of(x).elementwise(name, with_even_rows(x), None, 1.0, out)

    return Operator(f"{name}(Tensor x) -> Tensor", lambda x: check_tensor(x, "x"), fill, formula, [0])


def _binary(
    name: str, function: str, formula: Callable[..., Tensor], first: str = "a", second: str = "b"
) -> Operator[Tensor]:
    def fill(a: Tensor, b: Tensor, out: Tensor) -> None:
        backend_of(a).elementwise(function, with_even_rows(a), with_even_rows(b), 1.0, out)

    schema = f"{name}(Tensor {first}, Tensor {second}) -> Tensor"
    return Operator(schema, lambda a, b: check_pair(a, b, first, second), fill, formula, [0, 1])


def _check_scale(x: Tensor, s: float) -> Size:
    check_number(s, "s")
    return check_tensor(x, "x")


def _scale(x: Tensor, s: float, out: Tensor) -> None:
    backend_of(x).elementwise("scale", with_even_rows(x), None, s, out)


def _check_axpy(a: float, x: Tensor, y: Tensor) -> Size:
    check_number(a, "a")
    return check_pair(x, y, "x", "y")


def _axpy(a: float, x: Tensor, y: Tensor, out: Tensor) -> None:
    backend_of(x).elementwise("axpy", with_even_rows(x), with_even_rows(y), a, out)


def _check_gelu(x: Tensor, approximate: str) -> Size:
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return check_tensor(x, "x")


def _gelu(x: Tensor, approximate: str, out: Tensor) -> None:
    backend_of(x).elementwise(_GELUS[approximate], with_even_rows(x), None, 1.0, out)


vec_add = _binary("vec_add", "add", torch.add)
vec_sub = _binary("vec_sub", "subtract", torch.sub)
vec_mul = _binary("vec_mul", "multiply", torch.mul)
vec_scale = Operator[Tensor]("vec_scale(Tensor x, float s) -> Tensor", _check_scale, _scale, torch.mul, [0])
vec_axpy = Operator[Tensor](
    "vec_axpy(float a, Tensor x, Tensor y) -> Tensor",
    _check_axpy,
    _axpy,
    lambda a, x, y: a * x + y,
    [1, 2],
)
silu = _unary("silu", F.silu)
relu = _unary("relu", F.relu)
tanh = _unary("tanh", torch.tanh)
exp = _unary("exp", torch.exp)
gelu = Operator(
    'gelu(Tensor x, str approximate="none") -> Tensor',
    _check_gelu,
    _gelu,
    lambda x, approximate: F.gelu(x, approximate=approximate),
    in_place=[0],
)
swiglu = _binary("swiglu", "swiglu", lambda gate, up: F.silu(gate) * up, "gate", "up")
