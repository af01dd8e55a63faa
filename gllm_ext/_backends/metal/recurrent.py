"""Launches the kernels that carry a state. A state of None is zeros, and the final state may be the state itself."""

import functools

import torch
from torch import Tensor

from gllm_ext._backends.metal import shaders
from gllm_ext._backends.metal.dispatch import FUNCTIONS, SIMD_SIZE, TYPES, Dispatches, ceil_div, floats, launch

DELTA_RULE, DELTA_RULE_OF_LOGITS, SSM = range(3)  # These are Recurrence of csrc/metal/scan.metal.
_CONVOLUTION = shaders.Shader(("causal_conv1d.metal",))
_MAX_KEY_DIM = 256
_SIMDGROUP_COLUMNS, _SCAN_SIMDGROUPS = 4, 4
_CONV_RUN = 16


@functools.cache
def scan_shader(max_key_dim: int) -> shaders.Shader:
    return shaders.Shader(("scan.metal",), shaders.constants(MaxKeyDim=max_key_dim))


def scan(
    recurrence: int,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    rate: Tensor | None,
    bias: Tensor | None,
    state: Tensor | None,
    scale: float,
    normalizes: bool,
    out: Tensor,
    final_state: Tensor,
) -> Dispatches:
    """`inputs` are q, k, v, g and beta."""
    q, k, v, g, beta = inputs
    (batch, tokens, heads, value_dim), (key_heads, key_dim) = v.shape, q.shape[2:]
    if not 1 <= key_dim <= _MAX_KEY_DIM or key_heads == 0 or heads % key_heads:
        raise ValueError(f"{key_heads} heads of {key_dim} elements cannot be the keys of {heads} heads")
    if final_state.dtype != torch.float32:
        raise TypeError(f"final_state must be torch.float32, not {final_state.dtype}")
    of_keys, of_state = (batch, tokens, key_heads, key_dim), (batch, heads, key_dim, value_dim)
    numbers = [*floats(q, "q", *of_keys), *floats(k, "k", *of_keys), *floats(v, "v", *v.shape)]
    numbers += floats(g, "g", batch, tokens, heads, has_rows=False)
    numbers += floats(beta, "beta", batch, tokens, heads, has_rows=False)
    numbers += [*floats(rate, "rate", heads), *floats(bias, "bias", heads)]
    numbers += floats(state, "state", *of_state, has_rows=False)
    numbers += floats(final_state, "final_state", *of_state, has_rows=False)
    numbers += floats(out, "out", *v.shape)
    numbers += [tokens, heads // key_heads, key_dim, value_dim, recurrence, int(normalizes)]
    shader, group = scan_shader(ceil_div(key_dim, SIMD_SIZE) * SIMD_SIZE), _SCAN_SIMDGROUPS * SIMD_SIZE
    threads = ceil_div(value_dim, _SIMDGROUP_COLUMNS * _SCAN_SIMDGROUPS) * group, heads, batch
    tensors = *inputs, rate, bias, state, final_state, out
    yield from launch(shader, "scan", tensors, [numbers, [float(scale)]], threads, (group, 1, 1))


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    has_silu: bool,
    dilation: int,
    out: Tensor,
    final_state: Tensor,
    rounding: torch.dtype = torch.float32,
) -> Dispatches:
    (batch, tokens, channels), width, kept = x.shape, weight.shape[-1], final_state.shape[-1]
    if width < 1 or dilation < 1 or kept < (reach := (width - 1) * dilation):
        raise ValueError(f"a state of {kept} tokens does not suit a width of {width} and a dilation of {dilation}")
    run = max(_CONV_RUN, reach)
    numbers = [*floats(x, "x", *x.shape), *floats(weight, "weight", channels, width), *floats(bias, "bias", channels)]
    numbers += floats(state, "state", batch, channels, kept)
    numbers += [*floats(final_state, "final_state", batch, channels, kept), *floats(out, "out", *x.shape)]
    numbers += [tokens, run, width, dilation, kept, FUNCTIONS["silu" if has_silu else None]]
    numbers += [int(state is not None and state.data_ptr() == final_state.data_ptr()), TYPES[rounding]]
    threads = channels, max(ceil_div(tokens, run), 1), batch
    yield from launch(_CONVOLUTION, "causal_conv1d", (x, weight, bias, state, final_state, out), [numbers], threads)
