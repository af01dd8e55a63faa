"""The operators that reduce each row to a number, and softmax."""

from collections.abc import Callable

import torch
from torch import Size, Tensor

from gllm_ext._backends import backend_of
from gllm_ext._operators.operands import check_pair, check_rows, with_even_rows
from gllm_ext._operators.registration import Operator


def _reduction(reduction: str, formula: Callable[[Tensor], Tensor]) -> Operator[Tensor]:
    def fill(x: Tensor, out: Tensor) -> None:
        backend_of(x).reduce(reduction, with_even_rows(x), None, out)

    return Operator(
        f"vec_{reduction}(Tensor x) -> Tensor",
        lambda x: check_rows(x)[:-1],
        fill,
        formula,
    )


def _check_dot(a: Tensor, b: Tensor) -> Size:
    check_rows(a, "a")
    return check_pair(a, b)[:-1]


def _dot(a: Tensor, b: Tensor, out: Tensor) -> None:
    backend_of(a).reduce("dot", with_even_rows(a), with_even_rows(b), out)


def _max_formula(x: Tensor) -> Tensor:
    return x.amax(-1) if x.shape[-1] else x.sum(-1) - torch.inf


def _softmax(x: Tensor, out: Tensor) -> None:
    backend_of(x).softmax(with_even_rows(x), out)


def _softmax_formula(x: Tensor) -> Tensor:
    is_hidden = x.isneginf().all(-1, keepdim=True)
    return x.masked_fill(is_hidden, 0).softmax(-1).masked_fill(is_hidden, 0)


vec_dot = Operator[Tensor](
    "vec_dot(Tensor a, Tensor b) -> Tensor",
    _check_dot,
    _dot,
    lambda a, b: (a * b).sum(-1),
)
vec_sum = _reduction("sum", lambda x: x.sum(-1))
vec_max = _reduction("max", _max_formula)
vec_sum_squares = _reduction("sum_squares", lambda x: x.square().sum(-1))
softmax = Operator("softmax(Tensor x) -> Tensor", check_rows, _softmax, _softmax_formula, [0])
