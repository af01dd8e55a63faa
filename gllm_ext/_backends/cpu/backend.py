"""Runs the CPU's kernels, on as many threads as torch uses. `interface.Backend` has the contracts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_num_threads

from gllm_ext import _native
from gllm_ext._backends import torch_gemm
from gllm_ext._backends.cpu import shortcuts
from gllm_ext._backends.interface import Routing, Weight
from gllm_ext._backends.storage import storage_of
from gllm_ext._formats.kv_pages import stored

LAYOUT_TAG = "cpu"
CHECKS_INDICES = True
WIDEST_FLOAT = torch.float64
SHORTCUTS = shortcuts.SHORTCUTS


def supports(operation: str) -> bool:
    """The scalar reference has every operator, but runs no plans."""
    return operation != "plan" or _native.isa_name() != "reference"


def _with_threads(name: str) -> Callable[..., None]:
    """Returns a native function, less its last argument. It is looked up at each call, so that tests can replace it."""
    functions = vars(_native)

    def call(*arguments: Any) -> None:
        functions[name](*arguments, get_num_threads())

    return call


pack_metadata = _with_threads("pack_metadata")
unpack_metadata = _with_threads("unpack_metadata")
dequantize_lut = _with_threads("dequantize_lut")
lut_gemv = _with_threads("lut_gemv")
attention = _with_threads("attention")
elementwise = _with_threads("elementwise")
reduce = _with_threads("reduce")
softmax = _with_threads("softmax")
norm = _with_threads("norm")
rope = _with_threads("rope")
gated_delta_rule = _with_threads("gated_delta_rule")
ssm_scan = _with_threads("ssm_scan")
causal_conv1d = _with_threads("causal_conv1d")


def gemv(a: Tensor, x: Tensor, out: Tensor) -> None:
    if a.is_contiguous() and shortcuts.has_long_rows(a):
        reduce("gemv", a.resolve_neg(), x.resolve_neg().contiguous(), out)
    else:
        torch_gemm.gemv(a, x, out)


def packed_bytes(layout: str, rows: int, columns: int) -> int:
    return _native.packed_bytes(layout, rows, columns)


def metadata_bytes(rows: int, columns: int) -> int:
    return _native.metadata_bytes(rows, columns)


def pack(blocks: Tensor, weight: Weight) -> None:
    _native.pack(blocks, *weight, get_num_threads())


def unpack(weight: Weight, blocks: Tensor) -> None:
    _native.unpack(*weight, blocks, get_num_threads())


def forget(packed: Tensor) -> None:
    """This back end remembers nothing about a weight."""


def dequantize_rows(weight: Weight, indices: Tensor | None, out: Tensor) -> None:
    _native.dequantize_rows(*weight, indices, out, get_num_threads())


def linear(x: Tensor, weight: Weight, bias: Tensor | None, activation: str | None, precision: str, out: Tensor) -> None:
    packed, layout, rows, columns = weight
    _native.linear(x, packed, layout, rows, columns, bias, activation, precision, out, get_num_threads())


def transposed_linear(x: Tensor, weight: Weight, out: Tensor) -> None:
    if _native.isa_name() == "reference":
        torch_gemm.transposed_linear(x, lambda rows, chunk: dequantize_rows(weight, rows, chunk), out)
    else:
        _native.transposed_linear(x, *weight, out, get_num_threads())


def grouped_linear(
    x: Tensor, weight: Weight, experts: int, ids: Tensor, repeats: int, precision: str, out: Tensor
) -> None:
    packed, layout, rows, columns = weight
    _native.grouped_linear(x, packed, layout, experts, rows, columns, ids, repeats, precision, out, get_num_threads())


def dequantize_sparse_rows(weight: Weight, indices: Tensor | None, out: Tensor) -> None:
    packed, layout, rows, columns = weight
    values = storage_of(layout).value_layout
    _native.dequantize_sparse_rows(packed, values, rows, columns, indices, out, get_num_threads())


def sparse_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, activation: str | None, precision: str, out: Tensor
) -> None:
    packed, layout, rows, columns = weight
    values = storage_of(layout).value_layout
    _native.sparse_linear(x, packed, values, rows, columns, bias, activation, precision, out, get_num_threads())


def quantize(weight: Tensor, format: str, importance: Tensor | None, blocks: Tensor) -> None:
    rows, columns = weight.shape
    _native.quantize(weight, format, rows, columns, importance, blocks, get_num_threads())


def quantize_groups(
    weight: Tensor, format: str, group_size: int, importance: Tensor | None, codes: Tensor, scales: Tensor
) -> None:
    rows, columns = weight.shape
    _native.quantize_groups(weight, format, rows, columns, group_size, importance, codes, scales, get_num_threads())


def quantize_activations(x: Tensor, precision: str, group_size: int, out: Tensor) -> None:
    _native.quantize_activations(x, x.shape[-1], precision, group_size, out, get_num_threads())


def append_kv(k: Tensor, v: Tensor | None, pages: Tensor, slots: Tensor) -> None:
    k, v, rows = k.float(), None if v is None else v.float(), pages.flatten(2, 3)
    if supports("plan") and _native.append_kv(k, v, slots, pages):
        return
    # The kernel has no reference, and stops at numbers for which a plan would widen its pool. Here they are cast.
    if bad := slots[(slots < 0) | (slots >= rows.shape[2])].tolist():
        raise IndexError(f"index {bad[0]} is out of range for {rows.shape[2]} slots")
    rows.index_copy_(2, slots, stored(k[None] if v is None else torch.stack([k, v]), pages).transpose(1, 2))


def paged_attention(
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
    starts = torch.arange(len(q) + 1, device=q.device) if cu_seqlens is None else cu_seqlens
    options = scale, window, softcap, sinks, value_dim
    _native.paged_attention(q, pages, page_table, key_lengths, starts, *options, out, get_num_threads())


def route_experts(logits: Tensor, routing: Routing, weights: Tensor, ids: Tensor) -> None:
    """`topk` would leave open which of two equal experts wins."""
    has_groups = routing.top_groups < routing.groups
    # Logits rank as their scores do, and still differ where those have underflowed.
    ranks = routing.scores(logits) if has_groups or routing.bias is not None else logits.float()
    ranks = ranks if routing.bias is None else ranks + routing.bias.float()
    order = ranks.argsort(dim=1, descending=True, stable=True)
    if has_groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        places = grouped.topk(2)[0].sum(2).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        is_dropped = (places >= routing.top_groups).gather(1, order // grouped.shape[2])
        order = order.gather(1, is_dropped.argsort(dim=1, stable=True))
    ids.copy_(order[:, : ids.shape[1]])
    weights.copy_(routing.weights(logits, ids))


def sample(
    logits: Tensor, uniforms: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, out: Tensor
) -> None:
    scores = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)  # The kernel overwrites them.
    filters = temperature, top_k, top_p, min_p
    tokens: list[Any] = _native.sample(scores, *filters, uniforms.tolist()) if temperature else _native.argmax(scores)
    if None in tokens:
        raise ValueError(f"cannot sample row {tokens.index(None)}: its logits hold NaN or infinity, or are all -inf")
    out.copy_(out.new_tensor(tokens))
