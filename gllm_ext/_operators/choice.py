"""The operators that choose by logits: a token's experts, and a sequence's next token."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from gllm_ext._backends import backend_of
from gllm_ext._backends.interface import Routing
from gllm_ext._operators.operands import check_devices, check_number, check_tensor, check_vector, with_contiguous_rows
from gllm_ext._operators.registration import Operator

# Between these, a temperature and its inverse are normal numbers in f32.
_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 2.0**-126, 2.0**126


def check_logits(logits: Tensor, choices: str) -> Size:
    if len(shape := check_tensor(logits, "logits")) != 2 or shape[1] == 0:
        raise ValueError(f"logits must be [rows, {choices}], with at least one column, not {list(shape)}")
    return shape


def _check_count(count: int, name: str) -> None:
    if not isinstance(count, int | torch.SymInt) or isinstance(count, bool):
        raise TypeError(f"{name} must be an int, not {type(count).__name__}")
    if count < 1:
        raise ValueError(f"{name} must be positive, not {count}")


def _check_routing(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    scoring: str,
    bias: Tensor | None,
    groups: int,
    top_groups: int | None,
    eps: float,
    scale: float,
    expert_scales: Tensor | None,
) -> Sequence[int]:
    tokens, experts = check_logits(logits, "experts")
    _check_count(top_k, "top_k")
    if top_k > experts:
        raise ValueError(f"top_k is {top_k}, but there are only {experts} experts")
    if not isinstance(renormalize, bool):
        raise TypeError(f"renormalize must be a bool, not {type(renormalize).__name__}")
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring must be 'softmax' or 'sigmoid', not {scoring!r}")
    _check_groups(experts, top_k, groups, groups if top_groups is None else top_groups)
    check_number(eps, "eps")
    check_number(scale, "scale")
    check_vector(bias, "bias", experts)
    check_vector(expert_scales, "expert_scales", experts)
    check_devices((logits, bias, expert_scales))
    return tokens, top_k


def _check_groups(experts: int, top_k: int, groups: int, top_groups: int) -> None:
    _check_count(groups, "groups")
    _check_count(top_groups, "top_groups")
    if experts % groups:
        raise ValueError(f"{experts} experts do not make {groups} equal groups")
    if top_groups > groups:
        raise ValueError(f"top_groups is {top_groups}, but there are only {groups} groups")
    if top_groups < groups and experts // groups < 2:
        raise ValueError("a group ranks by its two best experts, so it needs at least two")
    if top_k > (kept := experts // groups * top_groups):
        raise ValueError(f"top_k is {top_k}, but the best groups have only {kept} experts")


def _routing_of(
    renormalize: bool,
    scoring: str,
    bias: Tensor | None,
    groups: int,
    top_groups: int | None,
    eps: float,
    scale: float,
    expert_scales: Tensor | None,
) -> Routing:
    bias, scales = (None if each is None else with_contiguous_rows(each) for each in (bias, expert_scales))
    return Routing(scoring == "sigmoid", renormalize, eps, scale, bias, groups, top_groups or groups, scales)


def _route(logits: Tensor, top_k: int, *rest: Any) -> None:
    *options, weights, ids = rest
    backend_of(logits).route_experts(with_contiguous_rows(logits), _routing_of(*options), weights, ids)


class _RoutingOperator(Operator[tuple[Tensor, Tensor]]):
    def _new_results(self, arguments: Sequence[Any], shape: Sequence[int]) -> tuple[Tensor, ...]:
        return tuple(arguments[0].new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.int64))

    def _run_differentiably(self, arguments: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """The kernel still chooses the experts, since only their weights have a derivative."""
        _, ids = self.dispatch(*(each.detach() if isinstance(each, Tensor) else each for each in arguments))
        return _routing_of(*arguments[2:]).weights(arguments[0], ids), ids


def _check_sampling(
    logits: Tensor, uniforms: Tensor, temperature: float, top_k: int | None, top_p: float, min_p: float
) -> Sequence[int]:
    rows, _ = check_logits(logits, "vocabulary")
    if uniforms.dtype != (wanted := backend_of(logits).WIDEST_FLOAT) or uniforms.shape != (rows,):
        raise ValueError(f"uniforms must be [{rows}] of {wanted}, not {list(uniforms.shape)} of {uniforms.dtype}")
    check_number(temperature, "temperature")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and at least 0, not {temperature}")
    if top_k is not None:
        _check_count(top_k, "top_k")
    for name, number in (("top_p", top_p), ("min_p", min_p)):
        check_number(number, name)
        if not 0 <= number <= 1:
            raise ValueError(f"{name} must be from 0 to 1, not {number}")
    check_devices((logits, uniforms))
    return (rows,)


def _sample(
    logits: Tensor, uniforms: Tensor, temperature: float, top_k: int | None, top_p: float, min_p: float, out: Tensor
) -> None:
    temperature = temperature and min(max(temperature, _LEAST_TEMPERATURE), _MOST_TEMPERATURE)
    filters = temperature, min(top_k or 0, logits.shape[1]), top_p, min_p
    backend_of(logits).sample(with_contiguous_rows(logits), uniforms.contiguous(), *filters, out)


class _SamplingOperator(Operator[Tensor]):
    def _new_result(self, arguments: Sequence[Any], shape: Sequence[int]) -> Tensor:
        logits: Tensor = arguments[0]
        return logits.new_empty(shape, dtype=torch.int64)


route_experts = _RoutingOperator(
    "route_experts(Tensor logits, SymInt top_k, bool renormalize, str scoring, Tensor? bias, SymInt groups, "
    "SymInt? top_groups, float eps, float scale, Tensor? expert_scales) -> (Tensor, Tensor)",
    _check_routing,
    _route,
)
# The random numbers are an argument, so that the operator is a pure function, which a compiler may move or repeat.
sample = _SamplingOperator(
    "sample(Tensor logits, Tensor uniforms, float temperature, SymInt? top_k, float top_p, float min_p) -> Tensor",
    _check_sampling,
    _sample,
)
