"""The functions of `gllm_ext.ops`, which give the operators their public signatures."""

import torch
from torch import Tensor

from gllm_ext._backends import backend_of
from gllm_ext._core.options import FORMAT_OF_DTYPE
from gllm_ext._operators import choice, dense, elementwise, norms, paged, recurrent, reductions, rotary
from gllm_ext._operators.attention import attention as _attention
from gllm_ext._operators.operands import check_number, check_tensor, copy_to_out
from gllm_ext._operators.registration import is_differentiated
from gllm_ext._tensor.linear import linear
from gllm_ext._tensor.tensor import QuantizedTensor


def vec_add(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a + b`."""
    return elementwise.vec_add(a, b, out=out)


def vec_sub(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a - b`."""
    return elementwise.vec_sub(a, b, out=out)


def vec_mul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a * b`."""
    return elementwise.vec_mul(a, b, out=out)


def vec_scale(x: Tensor, s: float, *, out: Tensor | None = None) -> Tensor:
    """`x * s`, for a number `s`."""
    return elementwise.vec_scale(x, s, out=out)


def vec_axpy(a: float, x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a * x + y`, for a number `a`. Unlike BLAS it leaves `y` alone, unless that is also `out`."""
    return elementwise.vec_axpy(a, x, y, out=out)


def vec_dot(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`(a * b).sum(-1)`."""
    return reductions.vec_dot(a, b, out=out)


def vec_sum(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x.sum(-1)`."""
    return reductions.vec_sum(x, out=out)


def vec_max(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x.amax(-1)`, which keeps NaN. An empty row gives -inf."""
    return reductions.vec_max(x, out=out)


def vec_sum_squares(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`(x * x).sum(-1)`."""
    return reductions.vec_sum_squares(x, out=out)


def softmax(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x.softmax(-1)`, but a row that is all -inf gives zeros."""
    return reductions.softmax(x, out=out)


def silu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`."""
    return elementwise.silu(x, out=out)


def relu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`max(x, 0)`, which keeps NaN."""
    return elementwise.relu(x, out=out)


def tanh(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent."""
    return elementwise.tanh(x, out=out)


def exp(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`e ** x`."""
    return elementwise.exp(x, out=out)


def gelu(x: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """As in `torch.nn.functional.gelu`, `approximate` is "none" or "tanh"."""
    return elementwise.gelu(x, approximate, out=out)


def swiglu(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. The two halves of one matrix are read where they lie."""
    return elementwise.swiglu(gate, up, out=out)


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, *, weight_offset: float = 0.0, out: Tensor | None = None
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset)`. Gemma's offset is 1, and no weight is a weight of 1."""
    return norms.rms_norm(x, weight, eps, weight_offset, out=out)


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, out: Tensor | None = None
) -> Tensor:
    """`rms_norm(x - mean(x), weight, eps) + bias`."""
    return norms.layer_norm(x, weight, bias, eps, out=out)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(sum, ...), sum)`, where `sum = x + residual`. `out=(x, residual)` works in place."""
    return norms.add_rms_norm(x, residual, weight, eps, weight_offset, out=out)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Rotates `[..., tokens, heads, head_dim]` by tables of `[max_positions, rotary_dim / 2]`, token t by their row t.

    Pairs lie `rotary_dim / 2` apart, or side by side if `interleaved`. The rest of each head is copied.
    """
    return rotary.rope(x, cos, sin, interleaved, 0, out=out)


def rope_with_pos(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: int | Tensor,
    interleaved: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`rope`, where `positions` is the first token's, or holds one for each token as `[tokens]` or `[..., tokens]`.

    A position outside the tables is an IndexError. In a CUDA tensor it gives a token of NaN, with no synchronization.
    """
    if isinstance(positions, Tensor):
        return rotary.rope_with_pos(x, cos, sin, positions, interleaved, out=out)
    return rotary.rope(x, cos, sin, interleaved, positions, out=out)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT + mask) @ v`, of tensors that are `[batch, heads, tokens, head_dim]`.

    `k` and `v` may have fewer heads (GQA), and a 16-bit type where `q` is float32. `key_lengths` says how much of each
    sequence's KV cache is filled, and the last query stands at its last key. A query sees no later key if `causal`, and
    none that is `window` or more before it. `softcap` turns a score `s` into `softcap * tanh(s / softcap)`. `sinks`
    has a logit for each head, which joins the softmax's sum and has no value. `v` may have another head size than `k`.

    `mask` is true where a query attends, or else is added to the scores. It is `[batch, heads, queries, keys]`, where
    any size may be 1, or `[batch, keys]`, or `[queries, keys]`. A query that sees no key gives zeros.
    """
    return _attention(q, k, v, mask, key_lengths, causal, scale, window, softcap, sinks, out=out)


def append_kv(k: Tensor, v: Tensor | None, pages: Tensor, slots: Tensor) -> None:
    """Writes keys and values of `[tokens, num_kv_heads, head_dim]` into `pages`, each at `page * 64 + offset`.

    `pages` is `[2, num_kv_heads, pages, 64, head_dim]`, or has uint8 rows of q8_0 blocks. A slot outside it is an
    IndexError. On CUDA that token is skipped, with no synchronization. A pool whose first size is 1 holds only keys,
    as for MLA, and `v` is then None.
    """
    paged.append_kv(k, v, pages, slots)


def paged_attention(
    q: Tensor,
    pages: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Causal `attention` of `[tokens, heads, head_dim]` over the pages that `append_kv` has filled.

    Sequence i has the pages `page_table[i]`, and the queries from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, or else just
    `q[i]`. Its last query stands at the last of its `key_lengths[i]` keys. A bad page or length raises on the CPU. On
    CUDA it gives NaN, with no synchronization. In a pool of only keys, a value is the first `value_dim` numbers of its
    key.
    """
    return paged.paged_attention(
        q, pages, page_table, key_lengths, cu_seqlens, scale, window, softcap, sinks, value_dim, out=out
    )


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    l2_norm: bool = False,
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet's linear attention, of `[batch, tokens, heads, head_dim]`. Returns the output and the final state.

    A token multiplies its head's state `S` by `exp(g)`, adds `outer(k, beta * (v - k @ S))`, and gives `scale * q @ S`.
    `g` and `beta` are `[batch, tokens, heads]`, and a state is `[batch, heads, key_dim, value_dim]` in float32. `q` and
    `k` may have fewer heads than `v`, and with `l2_norm` they are normalized first.
    """
    return recurrent.gated_delta_rule(q, k, v, g, beta, state, scale, l2_norm)


def ssm_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None = None, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Mamba-2's scan, of `[batch, tokens, heads, head_dim]`. Returns the output and the final state.

    A token multiplies its head's state `S` by `exp(dt * a)`, adds `outer(dt * x, b)`, and gives `S @ c + d * x`. `dt`
    is `[batch, tokens, heads]`, `a` and `d` are `[heads]`, and `b` and `c` are `[batch, tokens, groups, state_size]`. A
    state is `[batch, heads, head_dim, state_size]` in float32.
    """
    return recurrent.ssm_scan(x, dt, a, b, c, d, state)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    activation: str | None = None,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    """Convolves each channel of `[batch, tokens, channels]` with its past. Returns the output and the final state.

    `weight` is `[channels, width]`, and `activation` is None or "silu". A state is `[batch, channels, n]`, and holds
    the last n inputs, of which there must be at least `(width - 1) * dilation`.
    """
    return recurrent.causal_conv1d(x, weight, bias, state, activation, dilation)


def route_experts(
    logits: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    eps: float = 0.0,
    scale: float = 1.0,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`logits.float().softmax(-1).topk(top_k)`, of `[tokens, experts]`. Among equal logits the lowest id comes first.

    The scores may be sigmoids instead. `bias` is added to them only for the choice, which is among the `top_groups`
    groups whose two best experts score highest. With `renormalize`, the chosen scores are divided by their sum plus
    `eps`. They are then multiplied by `scale`, and by their experts' `expert_scales`.
    """
    return choice.route_experts(
        logits, top_k, renormalize, scoring, bias, groups, top_groups, eps, scale, expert_scales
    )


def sample(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws a token from each row of `[rows, vocabulary]`, as transformers would. A temperature of 0 is `argmax`.

    A row that holds NaN or infinity, or only -inf, is a ValueError. On a GPU it gives -1, with no synchronization.
    """
    rows, _ = choice.check_logits(logits, "vocabulary")
    check_number(temperature, "temperature")
    uniforms = logits.new_empty(rows, dtype=backend_of(logits).WIDEST_FLOAT)
    if temperature:  # Greedy decoding leaves the generator as it is.
        uniforms.uniform_(generator=generator)
    return choice.sample(logits.detach(), uniforms, temperature, top_k, top_p, min_p)


def gemv(a: Tensor, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a @ x`, of `[m, k]` and `[k]`. `a` may be a QuantizedTensor."""
    if isinstance(a, QuantizedTensor):
        if len(check_tensor(x, "x")) != 1:
            raise ValueError(f"x must be a vector, not {list(x.shape)}")
        return copy_to_out(linear(x, a), out)
    return dense.gemv(a, x, out=out)


def gemm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a @ b`, of `[..., k]` and `[k, n]`."""
    return dense.gemm(a, b, out=out)


def gemm_bt(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a @ b.T`, of `[..., k]` and `[n, k]`."""
    return dense.gemm_bt(a, b, out=out)


def gemm_bias(a: Tensor, b: Tensor, bias: Tensor | None, *, out: Tensor | None = None) -> Tensor:
    """`a @ b + bias`."""
    return dense.gemm_bias(a, b, bias, out=out)


def gemm_bias_act(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, *, out: Tensor | None = None
) -> Tensor:
    """`activation(a @ b + bias)`, for "relu", "silu", "gelu" or "gelu_tanh". A `b` from `pack_b` is fastest."""
    if isinstance(b, QuantizedTensor):
        return copy_to_out(linear(a, b, bias, activation=activation), out)
    return dense.gemm_bias_act(a, b, bias, activation, out=out)


def pack_b(b: Tensor) -> QuantizedTensor:
    """Copies `[k, n]` into the kernels' layout, with no rounding. It is the weight `b.T` of `gllm_ext.linear`."""
    if len(check_tensor(b, "b")) != 2:
        raise ValueError(f"b must be [k, n], not {list(b.shape)}")
    if is_differentiated([b]):
        raise ValueError("a packed matrix cannot be trained; pack b.detach()")
    return QuantizedTensor.from_blocks(dense.as_blocks(b), FORMAT_OF_DTYPE[b.dtype], dtype=b.dtype)


def gemm_prepacked(a: Tensor, packed: QuantizedTensor, *, out: Tensor | None = None) -> Tensor:
    """`a @ b`, where `packed = pack_b(b)`."""
    return copy_to_out(linear(a, packed), out)


def gemm_bias_prepacked(
    a: Tensor, packed: QuantizedTensor, bias: Tensor | None, *, out: Tensor | None = None
) -> Tensor:
    """`a @ b + bias`, where `packed = pack_b(b)`."""
    return copy_to_out(linear(a, packed, bias), out)
