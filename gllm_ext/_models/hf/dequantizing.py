"""Implements `model.dequantize()`, which leaves transformers' own float model."""

from typing import Any

import torch

from gllm_ext._models.importance import unwrapped_name
from gllm_ext._models.parallel.sharding import is_sharded
from gllm_ext._models.split_projection import join_projections
from gllm_ext._nn.layers import Experts
from gllm_ext._nn.mapped_embedding import mapped_tables
from gllm_ext._nn.unpack import unpack_experts, unpack_layers


def dequantize_model(model: Any, dtype: torch.dtype | None) -> None:
    if is_sharded(model):
        raise NotImplementedError("a model that is split across processes cannot be dequantized; load it whole")
    if dtype is not None:
        model.to(dtype)
        model.config.dtype = dtype
    for name in mapped_tables(model):
        table = model.get_submodule(name.removesuffix(".weight"))
        table.load_state_dict(table.state_dict())  # That makes it an embedding in memory.
    unpack_layers(model)
    join_projections(model)
    if layers := {name: layer for name, layer in model.named_modules() if isinstance(layer, Experts)}:
        with torch.device("meta"):
            empty = type(model)(model.config)
        for name, layer in layers.items():
            unpack_experts(layer, empty.get_submodule(unwrapped_name(name)))
    if not hasattr(model, "peft_config"):  # PEFT has chosen what is to be trained.
        model.requires_grad_(True)
