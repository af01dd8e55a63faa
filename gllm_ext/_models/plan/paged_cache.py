"""Opens one of transformers' dynamic KV caches for a call of a plan."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from gllm_ext import _native
from gllm_ext._backends import backend_of
from gllm_ext._backends.cpu import backend as cpu
from gllm_ext._core.options import COMPUTE_DTYPES
from gllm_ext._models.plan.changes import Change, apply_changes
from gllm_ext._models.plan.operators import KvLayer
from gllm_ext._models.plan.paged_layer import (
    PAGED_CLASSES,
    CacheType,
    PagedLayer,
    grown_pool,
    new_pool,
    slots_of,
    widened_pool,
)
from gllm_ext._models.plan.pages import PageAllocator, Pages, PageTable, fresh_table
from gllm_ext._models.plan.schedule import Segment
from gllm_ext._models.plan.snapshot import UnplannableError

_LAYERS = {*PAGED_CLASSES, *PAGED_CLASSES.values()}


class CacheSpec:
    """Says what a model's KV cache holds."""

    def __init__(
        self,
        layers: Sequence[KvLayer],
        narrowed: Sequence[bool],
        dtype: torch.dtype,
        chosen: CacheType | None,
        device: torch.device,
        is_reread: bool,
    ) -> None:
        """`narrowed` says which layers of an f32 model keep f16. If it is empty, none does."""
        self.layers, self.dtype, self.chosen, self.device = layers, dtype, chosen, device
        self._narrowed, self.is_reread = narrowed, is_reread

    def type_for(self, index: int) -> CacheType:
        is_narrowed = self.dtype == torch.float32 and self._narrowed and self._narrowed[index]
        return self.chosen or (torch.float16 if is_narrowed else self.dtype)

    def page_bytes(self) -> int:
        """Counts one page of every layer."""
        meta = torch.device("meta")
        return sum(new_pool(layer, 1, self.type_for(index), meta).nbytes for index, layer in enumerate(self.layers))


class Pools(Protocol):
    """Declares what an executor asks of a KV cache."""

    table_of_layer: list[int]

    def pools(self) -> list[Tensor]: ...

    def widen(self, index: int) -> None:
        """Moves a layer to f32, for a key or a value that its type cannot hold."""


class PagedCache:
    """The cache gains the call's tokens only at `commit`, so an error or an interrupt leaves it as it was."""

    def __init__(self, cache: Any, spec: CacheSpec, padding: tuple[int, ...]) -> None:
        self._cache, self._spec, self._padding = cache, spec, padding
        self._layers = layers = _layers_of(cache, [layer.layer_idx for layer in spec.layers])
        self._all_layers = list(cache.layers)
        self.length: int = layers[0].get_seq_length()
        windows = [getattr(layer, "sliding_window", 0) for layer in layers]
        if any(own and own != layer.window for own, layer in zip(windows, spec.layers, strict=True)):
            raise UnplannableError("the cache has other windows than the model")
        self._windows = list(dict.fromkeys(windows))
        self.table_of_layer = list(map(self._windows.index, windows))
        self._groups = [[i for i, own in enumerate(windows) if own == window] for window in self._windows]
        self._tables = list(map(self._shared_table, self._groups, self._windows))
        self._allocators: list[PageAllocator] = []
        # While drafts may be taken back, a sliding window keeps what it has passed.
        self._freeing_windows = [
            0 if any(getattr(layers[i], "record_past", False) for i in group) else window
            for group, window in zip(self._groups, self._windows, strict=True)
        ]

    def is_unchanged(self, cache: Any, padding: tuple[int, ...]) -> bool:
        """Tells whether nobody has touched the cache since the last commit."""
        layers = self._layers
        if cache is not self._cache or padding != self._padding or cache.layers != self._all_layers:
            return False
        tables = map(getattr, layers, repeat("_table"), repeat(None))
        return list(tables) == list(map(self._tables.__getitem__, self.table_of_layer))

    def pools(self) -> list[Tensor]:
        return [layer._pool for layer in self._layers]

    def allocate(self, steps: Sequence[Sequence[Segment]], *, is_temporary: bool) -> list[list[list[Pages]]]:
        """Makes room for all of a call's steps, and returns the page tables of each.

        A temporary cache began empty, and goes with the call, so a sequence needs its pages only until it is done.
        """
        self._allocators = list(map(PageAllocator, self._tables))
        by_step: list[list[list[Pages]]] = [[] for _ in steps]
        for group, allocator, window in zip(self._groups, self._allocators, self._freeing_windows, strict=True):
            copies = allocator.unshare()
            for segments, tables in zip(steps, by_step, strict=True):
                for segment in segments:
                    allocator.extend(segment.sequence, segment.length)
                tables.append(allocator.pages.copy())
                for segment in segments if window else ():
                    allocator.free_before(segment.sequence, segment.length - window + 1)
                for sequence in range(segments[-1].sequence) if is_temporary else ():
                    allocator.free_all(sequence)
            # If no sequence is cut in two, a layer has no use for its keys once it has attended to them.
            if is_temporary and sum(map(len, steps)) == len(self._padding) and not self._spec.is_reread:
                self._share_pools(group, allocator.end)
            for index in group if allocator.end else ():
                self._prepare_pool(index, allocator.end, copies)
        return by_step

    def widen(self, index: int) -> None:
        layer = self._layers[index]
        layer._pool = widened_pool(layer._pool, self._spec.layers[index])

    def commit(self, tokens: int, of_states: Sequence[Change] = ()) -> None:
        self.length = length = self.length + tokens
        padding = tuple([min(each, length) for each in self._padding])
        self._tables = tables = [
            PageTable(length, max(length - window + 1, 0) if window else old.first, padding, tuple(allocator.pages))
            for old, allocator, window in zip(self._tables, self._allocators, self._freeing_windows, strict=True)
        ]
        owners: list[Any] = list(map(vars, self._layers))
        new_tables = map(tables.__getitem__, self.table_of_layer)
        apply_changes(
            [
                *zip(owners, repeat("_table"), new_tables),
                *zip(owners, repeat("is_initialized"), repeat(True)),
                *of_states,
            ]
        )

    def _shared_table(self, group: list[int], window: int) -> PageTable:
        """Returns the table of some layers, after copying them into pages if they are not there already."""
        padding = tuple([min(each, self.length) for each in self._padding])
        layers = [self._layers[index] for index in group]
        tables = [getattr(layer, "_table", None) for layer in layers]
        table: PageTable | None = tables[0]
        is_paged = table is not None and tables.count(table) == len(tables)
        is_paged = is_paged and layers[0]._pool.device == self._spec.device
        if table is not None and is_paged and (table.length, table.padding) == (self.length, padding):
            return table

        held = layers[0].keys.shape[-2] if _holds_tokens(layers[0]) else 0
        if not (min(self.length, window - 1) if window else self.length) <= held <= self.length:
            raise UnplannableError("the cache has lost some of its tokens")
        table = fresh_table(self.length, self.length - held, padding)
        for index in group:
            self._check_states(index, table)
        for index in group:
            pool = self._paged_states(index, table)
            PagedLayer.adopt(self._layers[index], pool, table, self._spec.layers[index], self._spec.dtype)
        return table

    def _check_states(self, index: int, table: PageTable) -> None:
        layer, expected, held = self._layers[index], self._spec.layers[index], table.length - table.first
        if _holds_tokens(layer) != bool(held) or layer.get_seq_length() != table.length:
            raise UnplannableError("the cache's layers have different lengths")
        sizes = expected.latent_dim or expected.head_dim, expected.head_dim - expected.latent_dim
        for states, size in zip((layer.keys, layer.values), sizes, strict=True) if held else ():
            shape = len(table.pages), expected.num_kv_heads, held, size
            # transformers would fail too, but only after a sliding layer has counted the new tokens.
            if type(states) is Tensor and states.dim() == 4 and len(states) != shape[0]:
                raise ValueError(f"the cache holds keys of shape {list(states.shape)}, not {list(shape)}")
            if type(states) is not Tensor or states.shape != shape or states.dtype not in COMPUTE_DTYPES:
                raise UnplannableError("the cache holds tensors of another shape or kind")
            if states.device != self._spec.device or (states.requires_grad and torch.is_grad_enabled()):
                raise UnplannableError("the cache is on another device, or needs a gradient")
            # Pages would drop these, and a later call might unmask them.
            if any(own[:, : max(end - table.first, 0)].any() for own, end in zip(states, table.padding, strict=True)):
                raise UnplannableError("the mask hides tokens that the cache holds")

    def _paged_states(self, index: int, table: PageTable) -> Tensor:
        layer, kv_layer = self._layers[index], self._spec.layers[index]
        new = partial(new_pool, kv_layer, max(chain([-1], *table.pages)) + 1, device=self._spec.device)
        if table.first == table.length:
            return new(self._spec.type_for(index))
        # A cache that already holds tokens keeps its type, unless the model was loaded with another.
        kind = self._spec.chosen or torch.promote_types(layer.keys.dtype, layer.values.dtype)
        if _copy_into(pool := new(kind), layer, table):
            return pool
        _copy_into(pool := new(torch.float32), layer, table)
        return pool

    def _share_pools(self, group: list[int], pages: int) -> None:
        pools: dict[Any, Tensor] = {}
        for index in group:
            layer = self._layers[index]
            if (form := (layer._pool.shape, layer._pool.dtype)) not in pools:
                self._prepare_pool(index, pages, [])
            layer._pool = pools.setdefault(form, layer._pool)

    def _prepare_pool(self, index: int, pages: int, copies: list[tuple[int, int]]) -> None:
        layer = self._layers[index]
        pool = layer._pool
        if pages > (held := pool.shape[2]):
            spare = max(pages // 4, 1) if held else 0  # This makes the copies of a growing cache linear in its length.
            layer._pool = pool = grown_pool(pool, self._spec.layers[index], pages + spare)
        for source, destination in copies:
            pool[:, :, destination] = pool[:, :, source]


def _layers_of(cache: Any, indices: list[int]) -> list[Any]:
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        raise UnplannableError("the cache is not a plain DynamicCache")
    while cache.layer_class_to_replicate in _LAYERS and len(cache.layers) <= indices[-1]:
        cache.layers.append(cache.layer_class_to_replicate())
    layers: list[Any] = [cache.layers[index] for index in indices if index < len(cache.layers)]
    is_stock = _LAYERS.issuperset(map(type, layers)) and not any("update" in vars(layer) for layer in layers)
    if not is_stock or len(set(map(id, layers))) < len(indices):
        raise UnplannableError("the cache has layers that plans do not know")
    return layers


def _holds_tokens(layer: Any) -> bool:
    """Reading the keys also takes a layer out of its pages."""
    return bool(layer.keys is not None and layer.is_initialized and layer.keys.numel())


def _copy_into(pool: Tensor, layer: Any, table: PageTable) -> bool:
    """Returns False if the pool's type cannot hold the keys or the values, which only the CPU checks."""
    for sequence in range(len(table.pages)):
        slots = slots_of(table, sequence)
        keys, values = (
            states[sequence, :, states.shape[2] - len(slots) :].detach().transpose(0, 1).float().contiguous()
            for states in (layer.keys, layer.values)
        )
        if len(pool) == 1:
            keys, values = torch.cat([keys, values], -1), None
        if (backend := backend_of(pool)) is not cpu:
            backend.append_kv(keys, values, pool, slots.to(pool.device))
        elif not _native.append_kv(keys, values, slots, pool):
            return False
    return True
