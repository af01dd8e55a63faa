"""Packs a weight again after its floats have changed, as when an adapter is merged or a vocabulary grows.

An adapter moves most weights by much less than a quantization step, so plain rounding would take them back to where
they were. Error feedback prevents that: it counts an error as worse the more it lies along the rows of the change.
"""

import torch
from torch import Tensor

from gllm_ext._formats.info import GROUPED_FORMATS, format_info
from gllm_ext._formats.layouts import SPARSE_SUFFIX
from gllm_ext._tensor.feedback import Feedback, takes_feedback
from gllm_ext._tensor.quantize import quantize
from gllm_ext._tensor.tensor import QuantizedTensor

_SPAN = 1024  # Errors are fed back within so many columns, since the cost grows with the cube of this.
_CHANGE_WEIGHT = 10.0  # An error along the change counts as this many times one that is spread over all other inputs.
_WIDE_FORMAT, _WIDE_GROUP = "int8", 32


def requantized(
    old: QuantizedTensor, floats: Tensor, importance: Tensor | None = None, format: str | None = None
) -> QuantizedTensor:
    """Returns the f32 `floats` in `format`, or else as `old` is packed. Rows that are unchanged then keep their bits.

    Weights that `quantize` cannot write in the same way, such as AWQ's, become int8.
    """
    format = format or _own_format(old)
    if format in GROUPED_FORMATS:
        is_same = format == old.format and old._quant_params is not None and old._perm is None
        size = old._quant_params.group_shape[1] if is_same else _WIDE_GROUP  # type: ignore[union-attr]
        new = quantize(floats, format, group_size=size, importance=importance)
    elif not takes_feedback(format):
        new = quantize(floats, format, importance=importance)
    else:
        new = _in_blocks(old, floats, importance, format)
    return new.to(old.dtype)  # type: ignore[return-value]


def _own_format(weight: QuantizedTensor) -> str:
    info = format_info(weight.format)
    is_dense = not weight.format.endswith(SPARSE_SUFFIX)
    # GPTQ's integers are also stored under the name of a plain format, but have zero points.
    has_zeros = weight._quant_params is not None and weight._quant_params.has_zeros
    return (
        info.name if info.writable and is_dense and not has_zeros and info.divides(weight.shape[-1]) else _WIDE_FORMAT
    )


def _in_blocks(old: QuantizedTensor, floats: Tensor, importance: Tensor | None, format: str) -> QuantizedTensor:
    """The blocks keep the order of columns that a GGUF file gave them."""
    parts = old.to_parts() if format == old.format and old._quant_params is None else {}
    kept, order = parts.pop("blocks", None), parts.get("columns", slice(None))
    shared, (rows, columns) = min(old.shape[-2], floats.shape[-2]), floats.shape[-2:]
    matrices = floats[..., order].cpu().reshape(-1, rows, columns)
    changes = matrices[:, :shared] - old.dequantize()[..., :shared, order].cpu().reshape(-1, shared, columns)
    by_column = torch.ones(columns, device="cpu") if importance is None else importance.cpu()
    by_column = by_column[..., order if isinstance(order, slice) else order.cpu()].expand(len(matrices), -1)

    blocks = matrices.new_empty(len(matrices), rows, format_info(format).row_bytes(columns), dtype=torch.uint8)
    if kept is not None:
        blocks[:, :shared] = kept[..., :shared, :].reshape(len(matrices), shared, -1)
    for matrix, change, own, out in zip(matrices, changes, by_column, blocks, strict=True):
        is_new = torch.ones(rows, dtype=torch.bool, device="cpu")
        if kept is not None:
            is_new[:shared] = change.any(1)
        if is_new.any():
            spans = zip(*(each.split(_SPAN, -1) for each in (matrix[is_new], change, own)), strict=True)
            out[is_new] = torch.cat([_span_blocks(format, *span) for span in spans], 1)
    blocks = blocks.view(*floats.shape[:-1], -1).to(old.device)
    return QuantizedTensor.from_parts(format, floats.shape, blocks=blocks, columns=parts.get("columns"))


def _span_blocks(format: str, weight: Tensor, change: Tensor, importance: Tensor) -> Tensor:
    tiny = torch.finfo(torch.float32).tiny
    importance = importance / importance.mean().clamp(min=tiny) + 1e-3
    change = change / change.abs().max().clamp(min=tiny)
    moments = change.T @ change
    moments *= _CHANGE_WEIGHT * importance.sum() / moments.trace().clamp(min=1)
    moments.diagonal().add_(importance)
    return Feedback(moments).quantize(weight, format).to_blocks()


def with_rows_of(old: QuantizedTensor, floats: Tensor) -> QuantizedTensor | None:
    """Cuts a matrix to the rows of `floats`, or adds its further ones. Gives None if the format cannot take them."""
    if len(floats) <= len(old):
        return old if len(floats) == len(old) else old.narrow(0, 0, len(floats))  # type: ignore[return-value]
    if _own_format(old) != old.format or old._perm is not None or old.format == "nvfp4":
        return None
    size = None if old._quant_params is None else old._quant_params.group_shape[1]
    if size is not None and old.format not in GROUPED_FORMATS:
        return None
    added = quantize(floats[len(old) :].to(old.dtype), old.format, group_size=size)
    return torch.cat([old.detach(), added]) if added._layout == old._layout else None  # type: ignore[return-value]
