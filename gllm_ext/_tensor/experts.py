"""Multiplies each token by the experts that it has chosen."""

from torch import Tensor

from gllm_ext._operators import matmul
from gllm_ext._operators.autograd import differentiable_matmul, needs_function
from gllm_ext._operators.operands import check_tensor, copy_to_out
from gllm_ext._tensor.tensor import QuantizedTensor, check_frozen


def check_experts(weights: QuantizedTensor, name: str = "weights") -> tuple[int, ...]:
    if not isinstance(weights, QuantizedTensor):
        raise TypeError(f"{name} must be a QuantizedTensor, not {type(weights).__name__}; see gllm_ext.quantize")
    if len(weights._sizes) != 3:
        raise ValueError(f"{name} must be [experts, out_features, in_features], not {list(weights._sizes)}")
    return weights._sizes


def grouped_linear(
    x: Tensor, weights: QuantizedTensor, expert_ids: Tensor, *, precision: str = "auto", out: Tensor | None = None
) -> Tensor:
    """Multiplies each token by the matrices of `[experts, out, in]` that `expert_ids` name.

    `x` is `[tokens, in]` or `[tokens, top_k, in]`, and the result is `[tokens, top_k, out]`. Only the chosen experts
    are read. An id that names none is an IndexError on the CPU; on a GPU, where nothing synchronizes, it gives a row
    of NaN.
    """
    experts, rows, _ = check_experts(weights)
    check_frozen(weights)
    if weights._perm is not None:
        check_tensor(x, "x")
        x = weights._permute_columns(x)
    packed, sizes = weights._packed, (weights._layout, experts, rows, weights._matrix[1])
    if isinstance(x, Tensor) and needs_function(x, None):
        matmul.check_grouped_linear(x, packed, *sizes, expert_ids, precision)
        return copy_to_out(differentiable_matmul(x, None, packed, expert_ids, sizes, precision), out)
    return matmul.grouped_linear(x, packed, *sizes, expert_ids, precision, out=out)
