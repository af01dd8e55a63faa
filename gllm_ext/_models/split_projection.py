"""Holds a projection as the two matrices of its GGUF file, where one packed matrix could not hold both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gllm_ext._tensor.tensor import QuantizedTensor


class SplitProjection(torch.nn.Module):
    """Stands for Qwen3-Next's `in_proj_qkvz`, of which transformers expects the four parts of each key head together.

    `qkv` gives all queries, then all keys and all values, and `z` all gates, as Qwen3.5's two layers do.
    """

    def __init__(self, hidden_size: int, key_heads: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.key_heads, self.sizes = key_heads, [key_dim, key_dim, value_dim]
        self.qkv = torch.nn.Linear(hidden_size, sum(self.sizes), bias=False, device="meta", dtype=dtype)
        self.z = torch.nn.Linear(hidden_size, value_dim, bias=False, device="meta", dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        parts = *self.qkv(input).split(self.sizes, -1), self.z(input)
        return torch.cat([torch.unflatten(part, -1, (self.key_heads, -1)) for part in parts], -1).flatten(-2)


class SplitLatentProjection(torch.nn.Module):
    """Stands for MLA's `kv_b_proj`, which turns a latent vector into each head's key and value.

    `keys` holds each head's matrix transposed, since a plan multiplies the queries by it. That layer is never called.
    """

    def __init__(self, heads: int, rank: int, key_dim: int, value_dim: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads = heads
        self.keys = torch.nn.Linear(key_dim, heads * rank, bias=False, device="meta", dtype=dtype)
        self.values = torch.nn.Linear(rank, heads * value_dim, bias=False, device="meta", dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(self.keys, torch.nn.Linear):
            raise ValueError(
                "kv_b_proj.keys is never called, so it cannot take an adapter; target kv_b_proj.values alone"
            )
        weight = self.keys.weight
        matrices = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
        keys = torch.einsum("...r,hrk->...hk", input, torch.unflatten(matrices, 0, (self.heads, -1)))
        return torch.cat([keys, torch.unflatten(self.values(input), -1, (self.heads, -1))], -1).flatten(-2)


def split_projections(model: torch.nn.Module, is_stored: Callable[[str], bool]) -> None:
    """Splits those projections of an empty model whose halves a checkpoint holds. `is_stored` takes a parameter."""
    layer: Any
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Qwen3NextGatedDeltaNet" and is_stored(f"{name}.in_proj_qkvz.qkv.weight"):
            sizes = layer.hidden_size, layer.num_k_heads, layer.key_dim, layer.value_dim
            layer.in_proj_qkvz = SplitProjection(*sizes, layer.in_proj_qkvz.weight.dtype)
        elif hasattr(layer, "kv_b_proj") and is_stored(f"{name}.kv_b_proj.keys.weight"):
            sizes = layer.num_heads, layer.kv_lora_rank, layer.qk_nope_head_dim, layer.v_head_dim
            layer.kv_b_proj = SplitLatentProjection(*sizes, layer.kv_b_proj.weight.dtype)


def join_projections(model: torch.nn.Module) -> None:
    """Gives transformers' one linear layer back to each split projection, whose halves must hold floats."""
    for name, split in list(model.named_modules()):
        if isinstance(split, SplitProjection | SplitLatentProjection):
            last: Any = list(split.children())[-1]
            if not all(type(half) is torch.nn.Linear for half in split.children()):
                raise ValueError(f"{name} has an adapter on one of its halves, so merge that first")
            with torch.no_grad():
                weight = split(torch.eye(last.weight.shape[1]).to(last.weight)).T.contiguous()
            joined = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta").train(split.training)
            joined.weight = torch.nn.Parameter(weight, False)
            model.set_submodule(name, joined)
