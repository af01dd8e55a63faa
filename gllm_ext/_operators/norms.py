"""The three norms, which are one kernel on each device."""

from torch import Size, Tensor

from gllm_ext._backends import backend_of
from gllm_ext._operators.operands import (
    check_number,
    check_pair,
    check_rows,
    check_vector,
    with_contiguous_rows,
    with_even_rows,
)
from gllm_ext._operators.registration import Operator


def _check_rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Size:
    shape = check_rows(x)
    check_vector(weight, "weight", shape[-1])
    check_number(eps, "eps")
    check_number(weight_offset, "weight_offset")
    if not eps >= 0:
        raise ValueError(f"eps must be at least 0, not {eps}")
    return shape


def _check_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Size:
    shape = _check_rms_norm(x, weight, eps, 0.0)
    check_vector(bias, "bias", shape[-1])
    return shape


def _check_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Size:
    check_pair(x, residual, "x", "residual")
    return _check_rms_norm(x, weight, eps, weight_offset)


def _vector(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else with_contiguous_rows(parameter)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, out: Tensor) -> None:
    backend_of(x).norm(with_even_rows(x), None, _vector(weight), None, eps, weight_offset, False, out, None)


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, out: Tensor) -> None:
    backend_of(x).norm(with_even_rows(x), None, _vector(weight), _vector(bias), eps, 0.0, True, out, None)


def _add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float, out: Tensor, sum: Tensor
) -> None:
    x, residual = with_even_rows(x), with_even_rows(residual)
    backend_of(x).norm(x, residual, _vector(weight), None, eps, weight_offset, False, out, sum)


def _rms_norm_formula(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    variance = x.square().mean(-1, keepdim=True) + eps
    normalized = x * variance.masked_fill(variance == 0, float("inf")).rsqrt()
    return normalized * ((1 if weight is None else weight) + weight_offset)


def _layer_norm_formula(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    x = x - x.mean(-1, keepdim=True)
    x = x - x.mean(-1, keepdim=True)  # The second pass removes the first mean's rounding error.
    normalized = _rms_norm_formula(x, weight, eps, 0.0)
    return normalized if bias is None else normalized + bias


def _add_rms_norm_formula(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    sum = x + residual
    return _rms_norm_formula(sum, weight, eps, weight_offset), sum


rms_norm = Operator(
    "rms_norm(Tensor x, Tensor? weight, float eps, float weight_offset=0.0) -> Tensor",
    _check_rms_norm,
    _rms_norm,
    _rms_norm_formula,
    in_place=[0],
)
layer_norm = Operator(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    _check_layer_norm,
    _layer_norm,
    _layer_norm_formula,
    in_place=[0],
)
add_rms_norm = Operator(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps, float weight_offset=0.0) -> (Tensor, Tensor)",
    _check_add_rms_norm,
    _add_rms_norm,
    _add_rms_norm_formula,
    in_place=[0, 1],
)
