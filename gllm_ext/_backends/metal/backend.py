"""Runs the Metal kernels. `interface.Backend` has the contracts. Only quantizing a weight waits for the device."""

import torch
from torch import Tensor

from gllm_ext._backends import torch_gemm
from gllm_ext._backends.cpu import backend as cpu
from gllm_ext._backends.interface import Routing, Shortcut, Weight
from gllm_ext._backends.metal import attention as attention_kernels
from gllm_ext._backends.metal import choice, lut, matmul, planes, recurrent, rows, streams
from gllm_ext._backends.metal.dispatch import run
from gllm_ext._core.options import check_activation

LAYOUT_TAG = "metal"
CHECKS_INDICES = False
WIDEST_FLOAT = torch.float32
SHORTCUTS: dict[str, Shortcut] = {}

packed_bytes = planes.packed_bytes
pack = planes.pack
unpack = planes.unpack
dequantize_lut = lut.dequantize_lut
lut_gemv = lut.lut_gemv
gemv = torch_gemm.gemv


def supports(operation: str) -> bool:
    return True


def forget(packed: Tensor) -> None:
    """This back end remembers nothing about a weight."""


def metadata_bytes(rows: int, columns: int) -> int:
    return rows * (columns // 8)


def pack_metadata(nibbles: Tensor, packed: Tensor, rows: int, columns: int) -> None:
    packed.view(rows, columns // 8).copy_(nibbles)


def unpack_metadata(packed: Tensor, rows: int, columns: int, nibbles: Tensor) -> None:
    nibbles.copy_(packed.view(rows, columns // 8))


def dequantize_rows(weight: Weight, indices: Tensor | None, out: Tensor) -> None:
    run(matmul.dequantize_rows(weight, None if indices is None else indices.view(-1), _matrix(out)))


def linear(x: Tensor, weight: Weight, bias: Tensor | None, activation: str | None, precision: str, out: Tensor) -> None:
    check_activation(activation)
    run(matmul.linear(_matrix(x), weight, matmul.Epilogue(bias, activation), precision, _matrix(out)))


dequantize_sparse_rows, sparse_linear = dequantize_rows, linear


def transposed_linear(x: Tensor, weight: Weight, out: Tensor) -> None:
    torch_gemm.transposed_linear(x, lambda rows, chunk: dequantize_rows(weight, rows, chunk), out)


def grouped_linear(
    x: Tensor, weight: Weight, experts: int, ids: Tensor, repeats: int, precision: str, out: Tensor
) -> None:
    run(matmul.grouped_linear(x, weight, experts, ids, matmul.Epilogue(), precision, out.view(len(ids), weight.rows)))


def quantize(weight: Tensor, format: str, importance: Tensor | None, blocks: Tensor) -> None:
    """The CPU's quantizers do this, once for each weight, from the memory that it shares with the GPU."""
    cpu.quantize(weight.cpu(), format, importance, on_host := torch.empty_like(blocks, device="cpu"))
    blocks.copy_(on_host)


def quantize_groups(
    weight: Tensor, format: str, group_size: int, importance: Tensor | None, codes: Tensor, scales: Tensor
) -> None:
    host_codes, host_scales = (torch.empty_like(each, device="cpu") for each in (codes, scales))
    cpu.quantize_groups(weight.cpu(), format, group_size, importance, host_codes, host_scales)
    codes.copy_(host_codes)
    scales.copy_(host_scales)


def quantize_activations(x: Tensor, precision: str, group_size: int, out: Tensor) -> None:
    run(rows.quantize_activations(_matrix(x), precision, group_size, _matrix(out)))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key_lengths: Tensor | None,
    causal: bool,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    options = attention_kernels.Options(scale, window, softcap, sinks, causal)
    run(attention_kernels.attention(q, k, v, mask, key_lengths, options, out))


def append_kv(k: Tensor, v: Tensor | None, pages: Tensor, slots: Tensor) -> None:
    run(attention_kernels.append_kv(k, v, pages, slots))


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
    options = attention_kernels.Options(scale, window, softcap, sinks)
    run(attention_kernels.paged_attention(q, pages, page_table, key_lengths, cu_seqlens, options, out))


def elementwise(function: str, a: Tensor, b: Tensor | None, factor: float, out: Tensor) -> None:
    a, b, out = _matrix(a), _optional_matrix(b), _matrix(out)
    match function:
        case "add" | "axpy" | "scale":
            run(rows.elementwise(a, out, scale=factor, addend=b))
        case "subtract" if b is not None:
            run(rows.elementwise(b, out, scale=-1.0, addend=a))
        case "multiply" | "swiglu":
            run(rows.elementwise(a, out, "silu" if function == "swiglu" else "identity", up=b))
        case _:
            run(rows.elementwise(a, out, function))


def reduce(reduction: str, a: Tensor, b: Tensor | None, out: Tensor) -> None:
    run(rows.reduce(reduction, _matrix(a), _optional_matrix(b), out.view(-1)))


def softmax(x: Tensor, out: Tensor) -> None:
    run(rows.softmax(_matrix(x), _matrix(out)))


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    is_centered: bool,
    out: Tensor,
    sum: Tensor | None,
) -> None:
    residual, sum = (None if each is None else _matrix(each)[:, None] for each in (residual, sum))
    operands = _matrix(x)[:, None], _matrix(out)[:, None], weight, eps, weight_offset
    run(rows.norm(*operands, residual=residual, sum=sum, bias=bias, is_centered=is_centered))


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, offset: int, interleaved: bool, out: Tensor
) -> None:
    positions = None if positions is None else positions.contiguous()
    run(rows.rope(x, cos, sin, positions, offset, (interleaved, interleaved), out.view(x.shape)))


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    scale: float,
    l2_norm: bool,
    out: Tensor,
    final_state: Tensor,
) -> None:
    run(recurrent.scan(recurrent.DELTA_RULE, (q, k, v, g, beta), None, None, state, scale, l2_norm, out, final_state))


def ssm_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    state: Tensor | None,
    out: Tensor,
    final_state: Tensor,
) -> None:
    state = None if state is None else state.mT
    run(recurrent.scan(recurrent.SSM, (c, b, x, dt, dt), a, d, state, 1.0, False, out, final_state.mT))


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    has_silu: bool,
    dilation: int,
    out: Tensor,
    final_state: Tensor,
) -> None:
    run(recurrent.causal_conv1d(x, weight, bias, state, has_silu, dilation, out, final_state))


def route_experts(logits: Tensor, routing: Routing, weights: Tensor, ids: Tensor) -> None:
    run(choice.route_experts(logits, routing, weights, ids))


def sample(
    logits: Tensor, uniforms: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, out: Tensor
) -> None:
    # The first two settings turn off the soft cap and the repetition penalty.
    settings = streams.upload([0, 1, temperature, top_k, top_p, min_p], uniforms.new_empty(6))
    run(choice.sample(logits, settings, uniforms, None, out, out))


def _matrix(x: Tensor) -> Tensor:
    """The operators have made the rows evenly spaced, so this is a view."""
    return x.view(x.shape[:-1].numel(), x.shape[-1] if x.dim() else 1)


def _optional_matrix(x: Tensor | None) -> Tensor | None:
    return None if x is None else _matrix(x)
