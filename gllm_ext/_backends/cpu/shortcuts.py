"""Calls the row kernels directly, since an operator's general checks take as long as adding 64K elements does.

A shortcut checks only what the binding cannot see. `interface.Backend.SHORTCUTS` has the contract.
"""

from torch import Tensor, empty_like, get_num_threads
from torch.nn import Parameter

from gllm_ext import _native
from gllm_ext._backends.interface import Shortcut

_VECTORS = (Tensor, Parameter)


def _is_like(b: Tensor, a: Tensor) -> bool:
    return type(b) is Tensor and b.is_contiguous() and not b.is_neg() and b.shape == a.shape


def _is_vector(vector: Tensor | None) -> bool:
    return vector is None or (type(vector) in _VECTORS and vector.ndim == 1 and not vector.is_neg())


def _new_column(x: Tensor) -> Tensor:
    shape = x.shape
    return x.new_empty(shape[0]) if len(shape) == 2 else x.new_empty(shape[:-1])


def _unary(function: str) -> Shortcut:
    def shortcut(x: Tensor, factor: float = 1.0) -> Tensor | None:
        if type(factor) is not float:
            return None
        _native.elementwise(function, x, None, factor, out := empty_like(x), get_num_threads())
        return out

    return shortcut


def _binary(function: str) -> Shortcut:
    def shortcut(a: Tensor, b: Tensor, factor: float = 1.0) -> Tensor | None:
        if type(factor) is not float or not _is_like(b, a):
            return None
        _native.elementwise(function, a, b, factor, out := empty_like(a), get_num_threads())
        return out

    return shortcut


def _reduction(op: str) -> Shortcut:
    def shortcut(a: Tensor, *others: Tensor) -> Tensor | None:
        if not a.ndim or (others and not _is_like(others[0], a)):
            return None
        _native.reduce(op, a, others[0] if others else None, out := _new_column(a), get_num_threads())
        return out

    return shortcut


def _softmax(x: Tensor) -> Tensor | None:
    if not x.ndim:
        return None
    _native.softmax(x, out := empty_like(x), get_num_threads())
    return out


def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, offset: float, centers: bool
) -> Tensor | None:
    if not (x.ndim and type(eps) is type(offset) is float and eps >= 0 and _is_vector(weight) and _is_vector(bias)):
        return None
    _native.norm(x, None, weight, bias, eps, offset, centers, out := empty_like(x), None, get_num_threads())
    return out


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor | None:
    return _norm(x, weight, None, eps, weight_offset, False)


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor | None:
    return _norm(x, weight, bias, eps, 0.0, True)


def has_long_rows(a: Tensor) -> bool:
    """Tells whether a dot product for each row beats torch's GEMV."""
    return a.ndim > 0 and a.shape[-1] >= 256


def _gemv(a: Tensor, x: Tensor) -> Tensor | None:
    if not (has_long_rows(a) and _is_vector(x)):
        return None
    _native.reduce("gemv", a, x, out := _new_column(a), get_num_threads())
    return out


_GELUS = {"none": _unary("gelu"), "tanh": _unary("gelu_tanh")}
_axpy = _binary("axpy")

SHORTCUTS: dict[str, Shortcut] = {
    **{name: _unary(name) for name in ("silu", "relu", "tanh", "exp")},
    **{f"vec_{name}": _reduction(name) for name in ("dot", "sum", "max", "sum_squares")},
    "vec_add": _binary("add"),
    "vec_sub": _binary("subtract"),
    "vec_mul": _binary("multiply"),
    "vec_scale": _unary("scale"),
    "vec_axpy": lambda a, x, y: _axpy(x, y, a),
    "gelu": lambda x, approximate: _GELUS[approximate](x) if approximate in _GELUS else None,
    "swiglu": _binary("swiglu"),
    "softmax": _softmax,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "gemv": _gemv,
}
