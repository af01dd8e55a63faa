"""Launches the kernels that choose experts and tokens."""

import torch
from torch import Tensor

from gllm_ext._backends.interface import Routing
from gllm_ext._backends.metal import shaders
from gllm_ext._backends.metal.dispatch import GROUP_THREADS, SIMD_SIZE, Dispatches, check_dense, floats, launch

_EXPERTS = shaders.Shader(("experts.metal",))
_SAMPLE = shaders.Shader(("reduce.h", "sample.metal"))
_SIMDGROUP = SIMD_SIZE, 1, 1
_MAX_VOCABULARY = 1 << 24  # top_k travels as an f32.


def route_experts(logits: Tensor, routing: Routing, weights: Tensor, ids: Tensor) -> Dispatches:
    (tokens, experts), top_k, groups = logits.shape, ids.shape[-1], routing.groups
    if groups < 1 or experts % groups or not 0 < top_k <= experts // groups * min(routing.top_groups, groups):
        raise ValueError(f"cannot choose {top_k} of {experts} experts from {routing.top_groups} of {groups} groups")
    check_dense(ids, "ids", torch.int64, tokens, top_k)
    check_dense(weights, "weights", torch.float32, tokens, top_k)
    numbers = [*floats(logits, "logits", tokens, experts), *floats(routing.bias, "bias", experts)]
    numbers += [*floats(routing.expert_scales, "expert_scales", experts), experts, top_k, groups, routing.top_groups]
    numbers += [int(routing.is_sigmoid), int(routing.renormalizes)]
    scratch = ids.new_empty((tokens, experts + groups), dtype=torch.int32)
    tensors = logits, routing.bias, routing.expert_scales, scratch, ids, weights
    factors = float(routing.eps), float(routing.scale)
    yield from launch(_EXPERTS, "route_experts", tensors, [numbers, factors], (SIMD_SIZE, tokens, 1), _SIMDGROUP)


def sort_by_expert(ids: Tensor, experts: int, out: Tensor) -> Dispatches:
    check_dense(ids, "ids", torch.int64, len(ids))
    check_dense(out, "out", torch.int64, experts + 2 + len(ids))
    threads = SIMD_SIZE, experts + 1, 1
    yield from launch(_EXPERTS, "sort_by_expert", (ids, out), [(len(ids), experts)], threads, _SIMDGROUP)


def mix_experts(products: Tensor, weights: Tensor, out: Tensor) -> Dispatches:
    tokens, top_k, columns = products.shape
    check_dense(weights, "weights", torch.float32, tokens, top_k)
    numbers = *floats(products, "products", *products.shape), *floats(out, "out", tokens, columns), top_k
    yield from launch(_EXPERTS, "mix_experts", (products, weights, out), [numbers], (columns, tokens, 1))


def sample(
    logits: Tensor, settings: Tensor, uniforms: Tensor, flags: Tensor | None, next_ids: Tensor, picked: Tensor
) -> Dispatches:
    """`settings` is SampleSettings of csrc/metal/sample.metal. The last two both get the tokens."""
    rows, vocabulary = logits.shape
    if not 0 < vocabulary <= _MAX_VOCABULARY:
        raise ValueError(f"on Metal, a vocabulary has 1 to 2^24 tokens, not {vocabulary}")
    check_dense(settings, "settings", torch.float32, 6)
    check_dense(uniforms, "uniforms", torch.float32, rows)
    for tokens in (next_ids, picked):
        check_dense(tokens, "out", torch.int64, rows)
    flag_pitch = 0 if flags is None else max(flags.shape[-1], vocabulary)
    check_dense(flags, "flags", torch.uint8, rows, flag_pitch)
    numbers = *floats(logits, "logits", rows, vocabulary), vocabulary, flag_pitch
    scratch = picked.new_empty((rows, 2, vocabulary), dtype=torch.int32)
    tensors = logits, settings, uniforms, flags, scratch, next_ids, picked
    yield from launch(_SAMPLE, "sample_tokens", tensors, [numbers], (GROUP_THREADS, rows, 1), (GROUP_THREADS, 1, 1))
