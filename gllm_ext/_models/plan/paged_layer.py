"""Holds a layer of one of transformers' dynamic KV caches in pages, for as long as nobody looks at its tensors.

Its length can be asked for, and it can be cropped and reordered, without a copy. Anything else first turns it back into
the ordinary layer that it stands for, so edits apply, and no tensor that a user has kept ever changes.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from gllm_ext import _native
from gllm_ext._formats.kv_pages import dequantized, row_size
from gllm_ext._models.plan.operators import KvLayer
from gllm_ext._models.plan.pages import PageTable
from gllm_ext._native import PAGE_TOKENS

CacheType = torch.dtype | str
"""It is a float type, or "q8_0"."""


def new_pool(layer: KvLayer, pages: int, kind: CacheType, device: torch.device) -> Tensor:
    """Returns zeroed pages: `[2, num_kv_heads, pages, PAGE_TOKENS, head_dim]`, or in q8_0 with rows of bytes.

    For MLA the first size is 1, since a key begins with its value.
    """
    dtype = torch.uint8 if isinstance(kind, str) else kind
    shape = 1 if layer.latent_dim else 2, layer.num_kv_heads, pages, PAGE_TOKENS, row_size(layer.head_dim, dtype)
    with torch.inference_mode(False):  # A cache that inference mode made may go on outside it.
        pool: Tensor = torch.empty(shape, dtype=dtype, device=device)
    if pages == 0:
        return pool
    if pool.is_cpu:
        _native.ask_for_huge_pages(pool.view(torch.uint8))
    return pool.zero_()


def grown_pool(pool: Tensor, layer: KvLayer, pages: int) -> Tensor:
    grown = new_pool(layer, pages, pool.dtype if pool.is_floating_point() else "q8_0", pool.device)
    if held := pool.shape[2]:
        grown[:, :, :held] = pool
    return grown


def widened_pool(pool: Tensor, layer: KvLayer) -> Tensor:
    return new_pool(layer, pool.shape[2], torch.float32, pool.device).copy_(dequantized(pool, layer.head_dim))


def slots_of(table: PageTable, sequence: int) -> Tensor:
    """Returns where a sequence's held tokens lie, with a pool's pages laid end to end."""
    held = table.held_tokens(sequence)
    tokens = torch.arange(held.start, held.stop)
    pages = torch.tensor(table.pages[sequence], dtype=torch.int64)
    return pages[tokens // PAGE_TOKENS] * PAGE_TOKENS + tokens % PAGE_TOKENS


def _gathered(pages: Tensor, table: PageTable, head_dim: int, model_dtype: torch.dtype) -> Tensor:
    """Padding gets zeros. A narrower type than the model's stays, since transformers widens it when it appends."""
    rows = pages.flatten(1, 2)
    is_narrow = model_dtype == torch.float32 and rows.is_floating_point()
    shape = len(table.pages), len(rows), table.length - table.first, head_dim
    with torch.inference_mode(False):
        states = torch.zeros(shape, dtype=rows.dtype if is_narrow else model_dtype, device=rows.device)
    for sequence, own in enumerate(states):
        slots = slots_of(table, sequence)
        own[:, shape[2] - len(slots) :] = dequantized(rows[:, slots], head_dim)
    return states


def _unpaging(name: str) -> property:
    def get(layer: "PagedLayer") -> Any:
        PagedLayer.unpage(layer)  # Another thread may just have changed its class.
        return getattr(layer, name)

    def set(layer: "PagedLayer", value: Any) -> None:
        layer.unpage()
        setattr(layer, name, value)

    return property(get, set)


class PagedLayer(DynamicLayer):
    _pool: Tensor
    _table: PageTable
    _kv_layer: KvLayer
    _model_dtype: torch.dtype

    keys: Any = _unpaging("keys")
    values: Any = _unpaging("values")

    @staticmethod
    def adopt(layer: Any, pool: Tensor, table: PageTable, kv_layer: KvLayer, model_dtype: torch.dtype) -> None:
        """Turns an ordinary layer into a paged one, in place, since the user may hold it."""
        state = {"_pool": pool, "_table": table, "_kv_layer": kv_layer, "_model_dtype": model_dtype}
        vars(layer).update(state, keys=None, values=None, device=pool.device, dtype=model_dtype)
        layer.__class__ = PAGED_CLASSES.get(type(layer), type(layer))

    def unpage(self) -> None:
        """Threads that only read a cache may get here at once, so each works from its own copy of the state."""
        state = vars(self).copy()
        if "_pool" not in state:
            return
        if state["is_initialized"]:
            head_dim, latent_dim = state["_kv_layer"].head_dim, state["_kv_layer"].latent_dim
            held = [_gathered(pages, state["_table"], head_dim, state["_model_dtype"]) for pages in state["_pool"]]
            # For MLA, transformers keeps the latent vector as the keys, and the rotated key as the values.
            keys, values = held[0].split([latent_dim, head_dim - latent_dim], -1) if latent_dim else held
            vars(self).update(keys=keys, values=values)
        if self.is_sliding:
            vars(self)["cumulative_length"] = state["_table"].length
        self.__class__ = _PLAIN_CLASSES.get(type(self), type(self))
        for name in ("_pool", "_table", "_kv_layer", "_model_dtype"):
            vars(self).pop(name, None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is an ordinary layer, which holds its own tokens and nothing else."""
        plain = object.__new__(type(self))
        vars(plain).update(vars(self))
        PagedLayer.unpage(plain)
        return type(plain), (vars(plain)["sliding_window"],) if self.is_sliding else (), vars(plain)

    def get_seq_length(self) -> int:
        return self._table.length

    def reorder_cache(self, beam_idx: Any) -> None:
        self._table = self._table.reordered(beam_idx.tolist())

    def crop(self, tokens_to_remove: int) -> None:
        table = self._table
        length = table.length + int(tokens_to_remove)
        window = getattr(self, "sliding_window", None)
        first = 0 if window is None else max(length - window + 1, 0)
        can_go_back = window is None or table.length < window or getattr(self, "record_past", False)
        if can_go_back and table.first <= first <= length <= table.length:
            self._table = table.narrowed(first, length)
        else:  # transformers decides what such a request means, or how to refuse it.
            self.unpage()
            plain: Any = DynamicLayer if window is None else DynamicSlidingWindowLayer
            plain.crop(self, tokens_to_remove)


class PagedSlidingWindowLayer(PagedLayer, DynamicSlidingWindowLayer):
    cumulative_length: Any = property(PagedLayer.get_seq_length, _unpaging("cumulative_length").fset)


PAGED_CLASSES: dict[type, type] = {DynamicLayer: PagedLayer, DynamicSlidingWindowLayer: PagedSlidingWindowLayer}
# This layer handles an indexer's keys itself, and leaves the rest to the class after it. Not every version has it.
if _compressed := getattr(cache_utils, "DynamicCompressedLayer", None):
    PAGED_CLASSES[_compressed] = type("PagedCompressedLayer", (_compressed, PagedLayer), {})
_PLAIN_CLASSES = {paged: plain for plain, paged in PAGED_CLASSES.items()}
