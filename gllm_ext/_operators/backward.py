"""Multiplies gradients by a packed weight's transpose, which is never dequantized whole."""

from typing import Any

import torch
from torch import Tensor

from gllm_ext._backends import Weight, backend_of, storage_of
from gllm_ext._operators.operands import check_devices, check_rows
from gllm_ext._operators.registration import Operator


def _check(
    grad: Tensor, packed: Tensor, format: str, experts: int, rows: int, columns: int, expert_ids: Tensor | None
) -> tuple[int, ...]:
    shape = check_rows(grad, "grad")
    check_devices((grad, packed, expert_ids))
    if shape[-1] != rows:
        raise ValueError(f"grad has shape {list(shape)}, but the weight gives {rows} features")
    if expert_ids is not None and (
        expert_ids.dtype not in (torch.int32, torch.int64) or expert_ids.shape != shape[:-1]
    ):
        raise ValueError(f"expert_ids must be {list(shape[:-1])} of int32 or int64")
    return *shape[:-1], columns


def _product(grad: Tensor, weight: Weight, out: Tensor) -> Tensor:
    if weight.rows and out.numel():
        storage_of(weight.layout).transposed_linear(backend_of(out), grad.resolve_neg().contiguous(), weight, out)
        return out
    return out.zero_()


def _fill(
    grad: Tensor,
    packed: Tensor,
    format: str,
    experts: int,
    rows: int,
    columns: int,
    expert_ids: Tensor | None,
    out: Tensor,
) -> None:
    tokens = grad.shape[:-1].numel()
    grad, out = grad.reshape(tokens, rows), out.view(tokens, columns)
    if expert_ids is None:
        _product(grad, Weight(packed, format, rows, columns), out)
        return
    ids, size = expert_ids.reshape(tokens), len(packed) // max(experts, 1)
    for expert in ids.unique().tolist():  # This waits for the device.
        chosen = ids == expert
        if 0 <= expert < experts:
            own, weight = grad[chosen], Weight(packed[expert * size : (expert + 1) * size], format, rows, columns)
            out[chosen] = _product(own, weight, out.new_empty(len(own), columns))
        elif not backend_of(out).CHECKS_INDICES:  # The forward pass gave NaN too.
            out[chosen] = torch.nan
        else:
            raise IndexError(f"expert {expert} is out of range for {experts} experts")


transposed_product = Operator[Tensor](
    "transposed_product(Tensor grad, Tensor packed, str format, int experts, int rows, int columns, "
    "Tensor? expert_ids) -> Tensor",
    _check,
    _fill,
)


@torch.library.register_vmap("gllm_ext::transposed_product")
def _batched(info: Any, axes: tuple[int | None, ...], grad: Tensor, *arguments: Any) -> tuple[Tensor, int]:
    """With this rule a Jacobian dequantizes the weight once, and not for each of its rows."""

    def batch_first(tensor: Tensor, axis: int | None) -> Tensor:
        return tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

    *weight, ids = arguments
    if axes[1] is not None:
        raise NotImplementedError("vmap cannot go over packed weights")
    ids = None if ids is None else batch_first(ids, axes[-1])
    return transposed_product(batch_first(grad, axes[0]), *weight, ids), 0
