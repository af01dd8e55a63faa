"""Merges adapters into packed weights. One layer at a time turns into floats for PEFT's code, and is packed again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from peft.tuners.trainable_tokens.layer import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor

from gllm_ext._core.wrapping import Wrapper, wraps_method
from gllm_ext._formats.info import writable_format_info
from gllm_ext._models.adapters.experts import is_on_packed_experts
from gllm_ext._models.importance import as_importance, importance_by_weight, remembered_importance, unwrapped_name
from gllm_ext._nn.experts import original_floats, original_sources, with_parameters
from gllm_ext._nn.unpack import with_floats
from gllm_ext._tensor.requantize import requantized
from gllm_ext._tensor.tensor import QuantizedTensor, alias
from gllm_ext._tensor.weights import check_finite

_UNMERGED = "_gllm_unmerged"  # A weight keeps its earlier self under this name, until it is unmerged or unloaded.


@dataclass(frozen=True)
class _Options:
    importance: Mapping[Tensor, Tensor] = field(default_factory=dict)  # by weight
    format: str | None = None
    can_undo: bool = True


@dataclass
class _Unmerged:
    weight: QuantizedTensor
    layers: set[int]  # These are the ids of the layers that have merged into it. A tied weight has two.


_options: ContextVar[_Options | None] = ContextVar("merge options", default=None)


@wraps_method(BaseTuner, "merge_and_unload")
def _merge_and_unload(original: Wrapper, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    with _given(tuner.model, kwargs, can_undo=False):
        model = original(tuner, *args, **kwargs)
    for weight in model.parameters():
        vars(weight).pop(_UNMERGED, None)
    return model


@wraps_method(BaseTuner, "merge_adapter")
def _merge_adapter(original: Wrapper, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    with _given(tuner.model, kwargs, can_undo=True):
        return original(tuner, *args, **kwargs)


@contextmanager
def _given(model: torch.nn.Module, kwargs: dict[str, Any], *, can_undo: bool) -> Iterator[None]:
    """Takes our options out of the keyword arguments, and lets the layers see them."""
    packed = [each for each in model.named_parameters(remove_duplicate=False) if isinstance(each[1], QuantizedTensor)]
    importance, format = (kwargs.pop(name, None) if packed else None for name in ("importance", "format"))
    format = None if format is None else writable_format_info(format).name
    found = (
        remembered_importance(model) if importance is None else importance_by_weight(as_importance(importance), model)
    )
    found = {unwrapped_name(name): columns for name, columns in found.items()}
    by_weight: dict[Tensor, Tensor] = {
        weight: found[key] for name, weight in packed if (key := unwrapped_name(name)) in found
    }
    token = _options.set(_Options(by_weight, format, can_undo))
    try:
        yield
    finally:
        _options.reset(token)


def _is_packed(layer: Any) -> bool:
    weight = layer.get_base_layer()._parameters.get(getattr(layer, "parameter_name", "weight"))
    return isinstance(weight, QuantizedTensor) or is_on_packed_experts(layer)


def _on_floats(original: Wrapper, layer: Any, *args: Any, **kwargs: Any) -> dict[Any, Tensor]:
    """Runs a method of PEFT's, and returns the floats that it leaves in the place of each packed weight."""
    base = layer.get_base_layer()
    if not is_on_packed_experts(layer):
        weight = base.weight
        with with_floats(base, torch.float32):
            original(layer, *args, **kwargs)
            return {weight: base.weight.detach()}
    name, sources = layer.parameter_name, original_sources(base)
    joined = torch.nn.Parameter(original_floats(base, name, torch.float32), False)
    with with_parameters(base, {name: joined}):
        original(layer, *args, **kwargs)
    views = {getattr(base, key): source.view(joined.detach()) for key, source in sources.items() if source.name == name}
    return {
        weight: floats
        for held, view in views.items()
        for weight, floats in ([(held, view)] if isinstance(held, Tensor) else zip(held, view, strict=True))
    }


@torch.no_grad()
def _merge(original: Wrapper, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_packed(layer):
        return original(layer, *args, **kwargs)
    options, earlier = _options.get() or _Options(), list(layer.merged_adapters)
    try:
        merged = _on_floats(original, layer, *args, **kwargs)
        if layer.merged_adapters == earlier:
            return None
        for floats in merged.values():
            check_finite("a weight with its adapter merged", floats)
        packed = {
            old: requantized(old, new, options.importance.get(old), options.format) for old, new in merged.items()
        }
    except BaseException:
        layer.merged_adapters[:] = earlier
        raise
    for weight, new in packed.items():
        if options.can_undo:
            vars(weight).setdefault(_UNMERGED, _Unmerged(alias(weight), set())).layers.add(id(layer))
        weight.data = new
    return None


@torch.no_grad()
def _unmerge(original: Wrapper, layer: Any) -> Any:
    """Subtracting the adapter would round a second time, so the earlier bytes come back."""
    if not _is_packed(layer) or not layer.merged:
        return original(layer)
    for weight, floats in _on_floats(original, layer).items():
        if (unmerged := vars(weight).get(_UNMERGED)) is None:  # A copy of a merged model has no record.
            weight.data = requantized(weight, floats)
            continue
        weight.data = unmerged.weight.to(weight.device, weight.dtype)
        unmerged.layers.discard(id(layer))
        if not unmerged.layers:
            del vars(weight)[_UNMERGED]
    return None


for _kind in (lora.Linear, lora.Embedding, lora.ParamWrapper, TrainableTokensLayer):
    wraps_method(_kind, "merge")(_merge)
    wraps_method(_kind, "unmerge")(_unmerge)
