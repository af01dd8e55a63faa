"""Turns packed layers back into torch's and transformers' own, with the floats that their weights stand for."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gllm_ext._nn.convert import was_conv1d
from gllm_ext._nn.experts import BIAS, original_floats, original_sources
from gllm_ext._nn.layers import Embedding, Experts, Linear
from gllm_ext._tensor.tensor import QuantizedTensor, alias


@contextmanager
def with_floats(layer: Module, dtype: torch.dtype) -> Iterator[None]:
    """Lends a layer the floats of its packed weight, for code that reads or changes the weight itself."""
    weight: Any = layer._parameters["weight"]
    layer._parameters["weight"] = Parameter(weight.detach().dequantize(dtype), False)
    try:
        yield
    finally:
        layer._parameters["weight"] = weight


def unpack_layers(module: Module, chosen: Collection[Tensor] | None = None) -> None:
    """Unpacks the linear layers and embeddings in place, or only those of the chosen weights. Ties are kept."""
    floats: dict[Tensor, Parameter] = {}
    layer: Any
    for layer in module.modules():
        weight = layer._parameters.get("weight")
        if (
            not isinstance(weight, QuantizedTensor)
            or isinstance(layer, Experts)
            or not (chosen is None or weight in chosen)
        ):
            continue
        if weight not in floats:
            values = alias(weight).dequantize(weight.dtype)
            floats[weight] = Parameter(values.T.contiguous() if was_conv1d(layer) else values, weight.requires_grad)
        if type(layer) is Linear and layer.activation is not None:
            raise ValueError(f"torch has no linear layer with the activation {layer.activation!r}")
        layer.weight = floats[weight]
        if was_conv1d(layer):
            layer.__class__ = sys.modules["transformers.pytorch_utils"].Conv1D
        elif type(layer) in (Linear, Embedding):
            layer.__class__ = torch.nn.Linear if type(layer) is Linear else torch.nn.Embedding


def unpack_experts(experts: Experts, empty: Module) -> None:
    """Makes our layer of experts into `empty`, which is transformers' module for it on the meta device."""
    sources = original_sources(empty)
    like = next(weight for name, weight in experts.named_parameters() if not name.endswith(BIAS))
    for name in {source.name for source in sources.values()}:
        holder, _, attribute = name.rpartition(".")
        floats = original_floats(experts, name, like.dtype, empty)
        setattr(empty.get_submodule(holder), attribute, Parameter(floats, False))
    empty._modules.update({name: each for name, each in experts._modules.items() if name in empty._modules})
    hooks = {name: value for name, value in vars(experts).items() if "_hooks" in name or name == "training"}
    vars(experts).clear()
    vars(experts).update(vars(empty) | hooks)
    experts.__class__ = type(empty)  # type: ignore[assignment]
