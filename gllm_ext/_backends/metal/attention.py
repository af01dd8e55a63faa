"""Launches attention, over a dense KV cache or a paged one. The kernels check the indices, which lie on the device."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from gllm_ext._backends.metal import shaders
from gllm_ext._backends.metal.dispatch import (
    SIMD_SIZE,
    TYPES,
    Dispatches,
    ceil_div,
    check_dense,
    floats,
    launch,
    layout,
)
from gllm_ext._core.options import check_dtype
from gllm_ext._formats.kv_pages import row_size
from gllm_ext._native import PAGE_TOKENS

_APPEND = shaders.Shader(("pages.h", "append_kv.metal"))
_MAX_HEAD_DIM, _HEAD_DIM_STEP = 576, 64
_MAX_DECODE_QUERIES = 4  # From a mean of more queries for a sequence, prefill's tiles pay.
_PREFILL_TILE, _PREFILL_THREADS = 32, 4 * SIMD_SIZE
_MAX_GROUP_HEADS = 8
# Split-KV aims at this many simdgroups, which fill the largest of Apple's GPUs, and gives each at least a few keys.
_WANTED_SIMDGROUPS, _MIN_SPLIT_KEYS, _MAX_SPLITS = 2048, 32, 128


class Options(NamedTuple):
    """A window or a soft cap of 0 stands for none."""

    scale: float
    window: int
    softcap: float
    sinks: Tensor | None
    is_causal: bool = True


@functools.cache
def shader(cache_type: torch.dtype, max_head_dim: int) -> shaders.Shader:
    files = "pages.h", "attention.h", "decode.metal", "prefill.metal"
    return shaders.Shader(files, shaders.constants(CacheType=TYPES[cache_type], MaxHeadDim=max_head_dim))


def append_kv(k: Tensor, v: Tensor | None, pages: Tensor, slots: Tensor) -> Dispatches:
    """A token whose slot is out of range is skipped."""
    (tokens, heads, head_dim), halves = k.shape, 1 if v is None else 2
    _check_pages(pages, halves, heads, head_dim)
    check_dense(slots, "slots", torch.int64, tokens)
    numbers = [*floats(k, "k", *k.shape), *floats(v, "v", *k.shape), *layout(pages.flatten(2, 3))]
    numbers += [heads, head_dim, pages.shape[2] * PAGE_TOKENS]
    threads = ceil_div(head_dim, SIMD_SIZE) * SIMD_SIZE, halves * heads, tokens
    yield from launch(_APPEND, "append_kv", (k, v, slots, pages), [numbers], threads, (SIMD_SIZE, 1, 1))


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, lengths: Tensor | None, options: Options, out: Tensor
) -> Dispatches:
    (batch, heads, queries, head_dim), (_, num_kv_heads, keys, _) = q.shape, k.shape
    floats(k, "k", batch, num_kv_heads, keys, head_dim)
    floats(v, "v", batch, num_kv_heads, keys, out.shape[3])
    if v.dtype != k.dtype:
        raise TypeError("v must have the type of k")
    if mask is not None and mask.dtype != torch.bool:
        check_dtype(mask.dtype, "a mask that is not bool")
    mask = None if mask is None else mask.expand(batch, heads, queries, keys)
    yield from _attend(q, k, v, mask, None, lengths, None, options, out)


def paged_attention(
    q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, starts: Tensor | None, options: Options, out: Tensor
) -> Dispatches:
    """If the pool holds only keys, the values are their first numbers, as many as a head of `out` has."""
    _check_pages(pages, min(len(pages), 2), pages.shape[1], q.shape[2])
    if out.shape[2] > q.shape[2]:
        raise ValueError("a value cannot be longer than its row of the pool")
    check_dense(table, "page_table", torch.int64, len(lengths), table.shape[-1])
    q, out = (
        each[:, :, None] if starts is None else each.transpose(0, 1).expand(len(table), -1, -1, -1) for each in (q, out)
    )
    k, v = pages[0].transpose(0, 1), pages[-1].transpose(0, 1)
    yield from _attend(q, k, v, None, table, lengths, starts, options, out)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    table: Tensor | None,
    lengths: Tensor | None,
    starts: Tensor | None,
    options: Options,
    out: Tensor,
) -> Dispatches:
    """csrc/metal/attention.h gives the shapes."""
    if out.numel() == 0:
        return
    (sequences, heads, queries, head_dim), value_dim, sinks = q.shape, out.shape[3], options.sinks
    if k.shape[1] == 0 or heads % k.shape[1]:
        raise ValueError(f"the {heads} heads of q must be a multiple of the {k.shape[1]} of k")
    if (size := max(head_dim, value_dim)) > _MAX_HEAD_DIM:
        raise ValueError(f"a head has at most {_MAX_HEAD_DIM} elements, not {size}")
    keys, pages = (k.shape[2], 0) if table is None else (table.shape[1] * PAGE_TOKENS, len(k))
    rows, group_size = queries * (sequences if starts is None else 1), heads // k.shape[1]
    mean_queries = ceil_div(rows, sequences)
    most_splits = ceil_div(min(keys, options.window or keys), _MIN_SPLIT_KEYS)
    splits = max(min(most_splits, _WANTED_SIMDGROUPS // (rows * heads), _MAX_SPLITS), 1)

    numbers = [*floats(q, "q", *q.shape), *layout(k), *layout(v), *layout(mask), *floats(sinks, "sinks", heads)]
    numbers += [*floats(out, "out", sequences, heads, queries, value_dim), sequences, heads, group_size, queries, keys]
    numbers += [head_dim, value_dim, pages, check_dense(lengths, "key_lengths", torch.int64, sequences)]
    numbers += [check_dense(starts, "cu_seqlens", torch.int64, sequences + 1), int(options.is_causal)]
    numbers += [options.window, splits]
    scalars: list[list[int] | list[float]] = [numbers, [float(options.scale), float(options.softcap)]]
    inputs = q, k, v, mask, sinks, table, lengths, starts
    compiled = shader(k.dtype, ceil_div(size, _HEAD_DIM_STEP) * _HEAD_DIM_STEP)

    # Only the device knows a ragged batch's longest sequence. The grid has room for twice the mean, and loops on.
    covered = min(2 * mean_queries, queries)
    if mean_queries > _MAX_DECODE_QUERIES:
        threads = ceil_div(covered, _PREFILL_TILE) * _PREFILL_THREADS, heads, sequences
        yield from launch(compiled, "prefill", (*inputs, out), scalars, threads, (_PREFILL_THREADS, 1, 1))
        return
    partials = q.new_empty((rows, heads, splits, 2 + value_dim), dtype=torch.float32) if splits > 1 else None
    together = max(count for count in range(1, _MAX_GROUP_HEADS + 1) if group_size % count == 0)
    threads = SIMD_SIZE * heads, covered * splits, sequences
    yield from launch(compiled, "decode", (*inputs, partials, out), scalars, threads, (SIMD_SIZE * together, 1, 1))
    if partials is not None:
        yield from launch(compiled, "merge_splits", (partials, sinks, out), [numbers], (value_dim, heads, rows))


def _check_pages(pages: Tensor, halves: int, heads: int, head_dim: int) -> None:
    if pages.dtype != torch.uint8:
        check_dtype(pages.dtype, "pages")
    elif pages.storage_offset() % 2:
        raise ValueError("a pool of q8_0 must be aligned to 2 bytes")
    shape = halves, heads, max(pages.shape[2], 1), PAGE_TOKENS, row_size(head_dim, pages.dtype)
    check_dense(pages, "pages", pages.dtype, *shape)
