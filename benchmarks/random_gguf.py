"""Writes GGUF files in Q4_K_M that have the shapes of real models, and random weights."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch

import gllm_ext


class Shape(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int
    experts: int = 0


HEAD_DIM, EXPERTS_USED = 128, 8
SHAPES = {
    "Llama-8B": Shape(32, 4096, 14336, 32, 8, 128256),
    "Qwen3-30B-A3B": Shape(48, 2048, 768, 32, 4, 151936, experts=128),
}


@functools.cache
def _blocks(format: str, *shape: int) -> np.ndarray:
    """A few rows are repeated, since no kernel's time depends on the values."""
    some = gllm_ext.quantize(torch.randn(251, shape[-1]) * shape[-1] ** -0.5, format).to_blocks().numpy()
    return np.resize(some, (*shape[:-1], some.shape[1]))


def _layer(shape: Shape, index: int, mlp_formats: Sequence[str] | None) -> dict[str, tuple[str | int, ...]]:
    """Returns each matrix's format and shape."""
    hidden, inner, queries, keys = shape.hidden, shape.inner, HEAD_DIM * shape.heads, HEAD_DIM * shape.key_heads
    wider = "q6_k" if index % 2 else "q4_k"  # Q4_K_M gives half of these two matrices more bits.
    up, down = mlp_formats or ("q4_k", wider)
    suffix, stack = ("_exps", [shape.experts]) if shape.experts else ("", [])
    return {
        "attn_q": ("q4_k", queries, hidden),
        "attn_k": ("q4_k", keys, hidden),
        "attn_v": (wider, keys, hidden),
        "attn_output": ("q4_k", hidden, queries),
        f"ffn_gate{suffix}": (up, *stack, inner, hidden),
        f"ffn_up{suffix}": (up, *stack, inner, hidden),
        f"ffn_down{suffix}": (down, *stack, hidden, inner),
    }


def write_model(path: Path, shape: Shape, mlp_formats: Sequence[str] | None = None) -> None:
    """`mlp_formats` are that of the gate and up projections, and that of the down projection."""
    writer = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(EXPERTS_USED)
        writer.add_expert_feed_forward_length(shape.inner)

    size = shape.vocabulary, shape.hidden
    matrices, norms = {"token_embd": ("q4_k", *size), "output": ("q6_k", *size)}, {"output": shape.hidden}
    for layer in range(shape.layers):
        matrices |= {f"blk.{layer}.{name}": matrix for name, matrix in _layer(shape, layer, mlp_formats).items()}
        norms |= dict.fromkeys((f"blk.{layer}.attn", f"blk.{layer}.ffn"), shape.hidden)
        if shape.experts:
            norms |= dict.fromkeys((f"blk.{layer}.attn_q", f"blk.{layer}.attn_k"), HEAD_DIM)
            router = torch.randn(shape.experts, shape.hidden) * shape.hidden**-0.5
            writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router.numpy())
    for name, matrix in matrices.items():
        writer.add_tensor(f"{name}.weight", _blocks(*matrix), raw_dtype=gguf.GGMLQuantizationType[matrix[0].upper()])
    for name, width in norms.items():
        writer.add_tensor(f"{name}_norm.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
