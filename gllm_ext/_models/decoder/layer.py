"""Subclasses of transformers' decoder layers that run as a Block, unless something needs their own forward."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from gllm_ext._library import is_unobserved
from gllm_ext._models.decoder import execute
from gllm_ext._models.decoder.block import Block, Inputs, Parts, describe, parts_of
from gllm_ext._options import COMPUTE_DTYPES

_MODELS = {
    f"{name}DecoderLayer": name.lower() for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Phi3")
}
# The arguments that a Block takes account of, or that mean nothing to a layer.
_KNOWN = {
    *("position_embeddings", "attention_mask", "cache", "past_key_values", "output_attentions"),
    *("position_ids", "cache_position", "use_cache", "output_hidden_states", "return_dict"),
}
_first_forwards: dict[type[Module], Any] = {}


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache", kwargs.get("past_key_values"))


def _first_forward(kind: type[Module]) -> Any:
    """As it was when a model was first loaded, before anybody patched the class."""
    return _first_forwards.setdefault(kind, kind.forward)


class _FusedLayer(Module):
    _block: Block
    _original: type[Module]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        # This comes first, since a compiler should trace none of the rest.
        if is_unobserved(hidden_states) and not args and self._is_plain_call(hidden_states, kwargs):
            parts = parts_of(self)
            if self._is_untouched(parts, kwargs):
                cos, sin = kwargs["position_embeddings"]
                return execute.run(
                    self._block, parts, hidden_states, Inputs(cos, sin, kwargs.get("attention_mask"), _cache_in(kwargs))
                )
        return super().forward(hidden_states, *args, **kwargs)

    def _is_plain_call(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        mask = kwargs.get("attention_mask")
        return (
            type(x) is Tensor
            and x.dtype in COMPUTE_DTYPES
            and (x.is_cpu or x.is_cuda)
            and x.numel() > 0
            and not self.training
            and _KNOWN.issuperset(kwargs)
            and (mask is None or (type(mask) is Tensor and mask.dim() == 4))
            and not (torch.is_grad_enabled() and self._needs_gradient(x, kwargs))
        )

    def _needs_gradient(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        tensors = [x, kwargs.get("attention_mask"), *kwargs["position_embeddings"], *self.parameters()]
        for layer in getattr(_cache_in(kwargs), "layers", ()):  # A prefix may be learned.
            tensors += getattr(layer, "keys", None), getattr(layer, "values", None)
        return any(tensor is not None and tensor.requires_grad for tensor in tensors)

    def _is_untouched(self, parts: Parts, kwargs: dict[str, Any]) -> bool:
        """Whether no hook would be passed over, and no part but a projection has been replaced."""
        if _global_forward_hooks or _global_forward_pre_hooks:
            return False
        original: Any = self._original
        if original.forward is not _first_forward(original) or not getattr(parts["self_attn"], "is_causal", False):
            return False
        for name, expected in self._block.types.items():
            if type(parts.get(name)) is not expected or expected.forward is not _first_forward(expected):
                return False
        config = parts["self_attn"].config
        for part in parts.values():
            state = part.__dict__
            if state["_forward_pre_hooks"] or "forward" in state:
                return False
            # transformers leaves its own hooks in place for good, once any output has been asked for.
            if state["_forward_hooks"] and (
                kwargs.get("output_attentions", config.output_attentions)
                or any(
                    getattr(hook, "__name__", "") != "output_capturing_hook"
                    for hook in state["_forward_hooks"].values()
                )
            ):
                return False
        # Other kinds of attention give masks another meaning. Reading a configuration the usual way is slow.
        kind = object.__getattribute__(config, "__dict__").get("_attn_implementation_internal")
        return (kind or config._attn_implementation) in ("sdpa", "eager")


@functools.cache
def _fused_class(name: str) -> type[_FusedLayer]:
    """It keeps the name, by which transformers and accelerate know layers."""
    model = _MODELS[name]
    original = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)
    return type(name, (_FusedLayer, original), {"__module__": __name__, "_original": original})


def __getattr__(name: str) -> type[_FusedLayer]:
    """Pickled models name these classes."""
    if name not in _MODELS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _fused_class(name)


def fuse(model: Module) -> None:
    for layer in model.modules():
        if (name := type(layer).__name__) in _MODELS and (block := describe(layer)) is not None:
            for kind in (type(layer), *block.types.values()):
                _first_forward(kind)
            layer.__class__ = _fused_class(name)
            layer._block = block  # type: ignore[assignment]
