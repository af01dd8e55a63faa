"""Runs the operators on a paged KV cache. Their kernels trust segments and page tables, so both are vetted here.

That happens on the device, so nothing waits, and a graph that captures a call follows the tables as they change.
"""

from typing import Any

import torch
from torch import Tensor

from gllm_ext._backends.cuda import streams
from gllm_ext._core.options import FORMAT_OF_DTYPE
from gllm_ext._native import PAGE_TOKENS

_MAX_POSITIONS = 1 << 30
SPLIT_KV_BLOCKS_PER_SM = 2
# A grid has as many blocks for each segment as for the longest, whose length the host cannot know. So sequences are cut
# into segments of at most this many tokens.
_DECODE_SEGMENT, _LARGE_HEAD_SEGMENT, _PREFILL_SEGMENT = 8, 64, 256


def append_kv(kernels: Any, k: Tensor, v: Tensor | None, pages: Tensor, slots: Tensor) -> None:
    """Each token is a sequence with one page. A bad slot gets a length of 0, which the kernel skips as padding."""
    tokens, num_kv_heads, head_dim = k.shape
    if tokens == 0:
        return
    valid = slots.clamp(0, pages.shape[2] * PAGE_TOKENS - 1)
    index = torch.arange(tokens, device=k.device)
    segments = _segments(index, torch.ones_like(index), (valid % PAGE_TOKENS + 1) * (valid == slots), index)
    table = (valid // PAGE_TOKENS).int().view(tokens, 1)
    layer = num_kv_heads, num_kv_heads, head_dim, 0, FORMAT_OF_DTYPE.get(pages.dtype, "q8_0"), 1.0, 0.0
    k, v, value_dim = (k.flatten(1), None, head_dim) if v is None else (k.flatten(1), v.flatten(1), 0)
    addresses = _addresses(kernels, pages, table, layer, value_dim)
    no_queries = torch.zeros_like(k)  # The kernel also rotates queries, and cannot be told to leave that out.
    kernels.rope_append(no_queries, layer, (segments, 1), addresses, (k, v, None, None), False, value_dim)


def paged_attention(
    kernels: Any,
    q: Tensor,
    pages: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    cu_seqlens: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    value_dim: int,
    out: Tensor,
) -> None:
    if out.numel() == 0:
        return
    (tokens, heads, head_dim), (sm, sm_count) = q.shape, kernels.describe_device(q)
    cache_type = FORMAT_OF_DTYPE.get(pages.dtype, "q8_0")
    layer = heads, pages.shape[1], head_dim, window, cache_type, scale, softcap
    mean_queries = -(-tokens // len(key_lengths))
    is_large = head_dim > kernels.MAX_SMALL_HEAD_DIM
    is_prefill = q.dtype == pages.dtype and value_dim * q.itemsize % kernels.ALIGNMENT == 0
    is_prefill = is_prefill and kernels.has_paged_prefill(cache_type, head_dim, mean_queries, sm)

    table = page_table.clamp(0, pages.shape[2] - 1)
    lengths = key_lengths.clamp(0, min(table.shape[1] * PAGE_TOKENS, _MAX_POSITIONS))
    queries = 1 if cu_seqlens is None else cu_seqlens.diff()
    is_valid = (lengths == key_lengths) & ~_sees_any(table != page_table, lengths, queries, window)
    if cu_seqlens is None:
        index = torch.arange(tokens, device=q.device)
        segments = _segments(index, is_valid, lengths, index), 1
    else:
        longest = _LARGE_HEAD_SEGMENT if is_large and mean_queries > _DECODE_SEGMENT else _DECODE_SEGMENT
        segments = _cut(cu_seqlens, lengths, is_valid, tokens, _PREFILL_SEGMENT if is_prefill else longest)

    # No segment has the tokens of a sequence that is not valid, so their rows stay NaN.
    q, out, table = q.flatten(1), out.fill_(torch.nan).flatten(1), table.int()
    if (is_prefill or is_large) and q.data_ptr() % kernels.ALIGNMENT:
        q = q.clone()
    if is_prefill:
        kernels.paged_prefill(q, layer, segments, pages, table, out, False, sinks, value_dim)
        return
    blocks = SPLIT_KV_BLOCKS_PER_SM * sm_count
    floats = kernels.LARGE_HEAD_SPLIT_KV_FLOATS if is_large else kernels.SPLIT_KV_FLOATS
    states, counters = q.new_empty((blocks, floats), dtype=torch.float32), table.new_zeros(blocks)
    addresses = _addresses(kernels, pages, table, layer, value_dim)
    kernels.paged_decode(q, layer, segments, addresses, None, out, states, counters, False, sinks, value_dim)


def _sees_any(is_marked: Tensor, lengths: Tensor, queries: Tensor | int, window: int) -> Tensor:
    """Tells for each sequence whether one of its queries sees a page that is marked in its row."""
    first_keys = torch.arange(0, is_marked.shape[1] * PAGE_TOKENS, PAGE_TOKENS, device=lengths.device)
    is_seen = first_keys < lengths[:, None]
    if window:
        is_seen &= first_keys > (lengths - queries - (window + PAGE_TOKENS - 1))[:, None]
    return (is_marked & is_seen).any(1)


def _cut(cu_seqlens: Tensor, lengths: Tensor, is_valid: Tensor, tokens: int, longest: int) -> tuple[Tensor, int]:
    """Returns as many segments as any such batch could need, with their most tokens. The spare ones are empty."""
    bounds = cu_seqlens.clamp(0, tokens)
    queries = bounds.diff()
    is_sound = (bounds == cu_seqlens).all() & (queries.sum() == tokens) & (queries >= 0).all()
    counts = (queries + longest - 1) // longest * (is_valid & is_sound)
    firsts = counts.cumsum(0) - counts

    # Later segments go first, because in causal attention they take longest.
    index = torch.arange(min(tokens, tokens // longest + len(lengths)) - 1, -1, -1, device=lengths.device)
    sequence = torch.searchsorted(firsts, index, right=True) - 1
    within, end = index - firsts[sequence], bounds[1:][sequence]
    first = bounds[sequence] + within * longest
    own = (end - first).clamp(max=longest) * (within < counts[sequence])
    length = (lengths[sequence] - (end - first - own)).clamp(min=0)
    return _segments(first, own, length, sequence), min(longest, tokens)


def _segments(first_token: Tensor, tokens: Tensor, length: Tensor, sequence: Tensor) -> Tensor:
    """Returns Segments of csrc/cuda/attention/paged.h. With no RoPE, any number does for the last field."""
    return torch.stack([first_token, tokens, length, sequence, sequence], 1).int()


def _addresses(kernels: Any, pages: Tensor, table: Tensor, layer: tuple[Any, ...], value_dim: int) -> Tensor:
    no_rope = pages.new_empty((0, 0), dtype=torch.float32)
    words = kernels.layer_addresses(pages, table, no_rope, no_rope, layer, value_dim)
    return streams.filled(words, torch.int64, pages.device)
