"""Rounds float weights into a format."""

from torch import Tensor

from gllm_ext import _library
from gllm_ext._devices import check_device
from gllm_ext._formats import writable_format_info
from gllm_ext._group_quantizers import check_importance
from gllm_ext._options import check_dtype
from gllm_ext._tensor import QuantizedTensor


def quantize(
    weight: Tensor, format: str, *, group_size: int | None = None, importance: Tensor | None = None
) -> QuantizedTensor:
    """Packs a `[..., out_features, in_features]` weight, which keeps its dtype as the one that it computes in.

    Every format fixes its own `group_size`. `importance`, f32 `[in_features]`, weighs each column's squared error.
    """
    info = writable_format_info(format)
    if isinstance(weight, QuantizedTensor):
        raise TypeError(f"weight is already {weight.format}; call .dequantize() first to round it again")
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, not {type(weight).__name__}")
    check_dtype(weight.dtype, "weight")
    if not weight.is_meta:
        check_device(weight.device)
    if weight.dim() < 2:
        raise ValueError(f"weight must be [..., out_features, in_features], not {list(weight.shape)}")
    if group_size not in (None, info.group_size):
        raise ValueError(f"{info.name} has groups of {info.group_size}, not {group_size}")
    check_importance(importance, weight.shape[-1])

    blocks = _library.quantize(
        weight.detach().flatten(0, -2), info.name, None if importance is None else importance.detach()
    )
    return QuantizedTensor.from_blocks(blocks.view(*weight.shape[:-1], blocks.shape[-1]), info.name, dtype=weight.dtype)
