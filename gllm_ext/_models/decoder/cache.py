"""Appends to transformers' dynamic caches in place, where they would copy all that they hold for every token.

A cache stays an ordinary one, whose keys and values are views of larger buffers. Whatever replaces those views, such as
cropping or beam search, is noticed, and what they hold is moved to new buffers.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from gllm_ext import _native

_LEAST_ROOM = 256  # tokens


class _Buffers:
    def __init__(self, layer: Any, shape: tuple[int, ...], tokens: int, like: Tensor, dtype: torch.dtype) -> None:
        held = layer.keys.shape[2] if layer.is_initialized and layer.keys.numel() else 0
        batch, heads, head_dim = shape
        if held and layer.keys.shape != (batch, heads, held, head_dim):
            raise ValueError(
                f"the cache holds keys of shape {list(layer.keys.shape)}, not {[batch, heads, held, head_dim]}"
            )
        self.shape, self.end = shape, held
        self.capacity = held + tokens + max(_LEAST_ROOM, (held + tokens) // 4)
        # A cache that inference mode made may go on outside it.
        with torch.inference_mode(False):
            both = like.new_empty((2, batch, heads, self.capacity, head_dim), dtype=layer.keys.dtype if held else dtype)
            self._both = both
        if both.is_cpu and held + tokens > _LEAST_ROOM:  # They would make all the room resident.
            _native.ask_for_huge_pages(both.view(torch.uint8))
        if held:
            both[0, :, :, :held], both[1, :, :, :held] = layer.keys.detach(), layer.values.detach()
        self.held = held
        self._values_offset, self._strides = both.stride(0), both.stride()[1:]

    def views(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        """Of some tokens' keys and values. `narrow` would take three times as long."""
        batch, heads, head_dim = self.shape
        view, shape, offset = self._both.as_strided, (batch, heads, count, head_dim), first * head_dim
        return view(shape, self._strides, offset), view(shape, self._strides, self._values_offset + offset)


# By the identity of the keys that a layer was last given, with weak references to those and to its values. So buffers
# go when their views do, and no copy of a cache has them. Taking an entry out claims them, even among threads.
_free_buffers: dict[int, tuple[_Buffers, weakref.ref[Tensor], weakref.ref[Tensor]]] = {}


class Room:
    """A layer's keys and values, followed by room for some new ones. They are the cache's once they are `kept`."""

    __slots__ = "_buffers", "_layer", "_tokens", "keys", "values"

    def __init__(
        self, layer: Any, shape: tuple[int, ...], tokens: int, like: Tensor, dtype: Callable[[], torch.dtype]
    ) -> None:
        """`shape` is the batch, the heads and their size. `dtype` is asked only for new buffers."""
        buffers, _, values = _free_buffers.pop(id(layer.keys), (None, None, None))
        if (
            buffers is None
            or values is None
            or values() is not layer.values
            or buffers.end + tokens > buffers.capacity
            or buffers.shape != shape
        ):
            buffers = _Buffers(layer, shape, tokens, like, dtype())
        visible = buffers.held
        if layer.is_sliding and visible >= layer.sliding_window:  # It holds more while drafts may be taken back.
            visible = layer.sliding_window - 1
        self.keys, self.values = buffers.views(buffers.end - visible, visible + tokens)
        self._layer, self._buffers, self._tokens = layer, buffers, tokens

    def keep(self) -> None:
        layer, buffers, keys, values = self._layer, self._buffers, self.keys, self.values
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        buffers.end += self._tokens
        buffers.held += self._tokens
        if layer.is_sliding:
            layer.cumulative_length += self._tokens
            if buffers.held >= layer.sliding_window:
                if not getattr(layer, "record_past", False):
                    buffers.held = layer.sliding_window - 1
                keys, values = buffers.views(buffers.end - buffers.held, buffers.held)
        layer.keys, layer.values = keys, values
        # After a long prompt, a short window should not hold on to all of it.
        if buffers.capacity <= 2 * (buffers.held + _LEAST_ROOM):
            forget = partial(_free_buffers.pop, id(keys))
            _free_buffers[id(keys)] = buffers, weakref.ref(keys, forget), weakref.ref(values)


def growable_layer(cache: Any, index: int) -> Any:
    """The cache's layer, if it is of a kind that a Room understands."""
    if type(cache) is not DynamicCache or cache.offloading:
        return None
    while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    return layer if type(layer) is DynamicLayer or type(layer) is DynamicSlidingWindowLayer else None
