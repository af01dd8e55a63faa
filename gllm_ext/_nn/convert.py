"""Puts packed weights into existing torch models."""

import math
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, cast

import torch
from torch.nn import Module

from gllm_ext._core.options import FORMAT_OF_DTYPE, check_dtype, check_precision
from gllm_ext._nn.auto_format import cheapest_within
from gllm_ext._nn.experts import BIAS, expert_sources, expert_views, expert_weights, swap_experts
from gllm_ext._nn.layers import Embedding, Linear
from gllm_ext._nn.mixes import Matrix, choose_formats, describe_outcomes, recipe_name
from gllm_ext._tensor.quantize import quantize
from gllm_ext._tensor.tensor import QuantizedTensor
from gllm_ext._tensor.weights import as_parameter, check_finite, floats_of, frozen_matrix, is_quantized, quantize_named

_NOTABLE_FRACTION = 0.1  # A patch embedding or a table of positions is less of a model's weights than this.
# transformers' code computes with these layers' weights itself, or changes them. Each is a class and its attribute.
_READ_DIRECTLY = re.compile(
    r"""\w+\.(dt_proj|position_embedding|pos_embed|ngram_embeddings|rel_embeddings|query_\d+_resolution)
    | \w+Encoder\.embed_positions | \w+Router\.classifier | \w+AltUp\.\w+_coefs | \w+Quantizer\.embedding
    | RwkvSelfAttention\.output | RwkvFeedForward\.value""",
    re.VERBOSE,
)


def is_conv1d(module: Module) -> bool:
    """Tells whether it is transformers' linear layer for GPT-2, whose weight is `[in_features, out_features]`."""
    return type(module).__name__ == "Conv1D" and type(module).__module__ == "transformers.pytorch_utils"


def was_conv1d(module: Module) -> bool:
    return isinstance(module, Linear) and hasattr(module, "nf")


def can_pack(module: Module) -> bool:
    """Tells whether the module multiplies by its weight or looks rows up in it, and does nothing else."""
    if "weight" not in module._parameters:  # A parametrization computes it.
        return False
    if isinstance(module, torch.nn.Embedding):
        return module.max_norm is None
    is_falcons = type(module).__name__ == "FalconLinear" and type(module).__module__.startswith("transformers.")
    return type(module) in (torch.nn.Linear, Linear) or is_conv1d(module) or is_falcons


def packable_weights(module: Module) -> set[str]:
    """Returns the names of the weights whose layers can take them packed. Experts have the names of ours."""
    names, read_directly = set(), set()
    for name, layer in module.named_modules(remove_duplicate=False):
        names |= {_join(name, key) for key in (["weight"] if can_pack(layer) else expert_weights(layer))}
        if type(layer).__module__.startswith("transformers.models."):
            children = (key for key in layer._modules if _READ_DIRECTLY.fullmatch(f"{type(layer).__name__}.{key}"))
            read_directly |= {_join(name, f"{key}.weight") for key in children}
    return names - read_directly


def swap_module(module: Module, weight: QuantizedTensor, precision: str = "auto") -> Module:
    """Gives a layer a packed weight in place, so that its hooks and every reference to it stay valid."""
    layer: Any = module
    layer.weight = frozen_matrix(weight)
    if isinstance(module, torch.nn.Linear) or is_conv1d(module):
        layer.__class__ = Linear
        layer.out_features, layer.in_features = weight.shape
        layer.activation = getattr(layer, "activation", None)
        layer.precision = precision
    elif type(module) is torch.nn.Embedding:  # A subclass keeps its own forward, which reaches F.embedding.
        layer.__class__ = Embedding
    return module


def named_weights(module: Module) -> dict[torch.Tensor, list[str]]:
    """Maps each parameter to all its names. transformers' experts appear as ours would."""
    views = {layer: expert_views(layer) for layer in module.modules()}
    viewed = {layer.get_parameter(source.name) for layer in views for source in expert_sources(layer).values()}
    holders: dict[torch.Tensor, list[str]] = {}
    for name, layer in module.named_modules(remove_duplicate=False):
        own = {key: weight for key, weight in layer._parameters.items() if weight is not None and weight not in viewed}
        for attribute, weight in (views[layer] | own).items():
            holders.setdefault(weight, []).append(_join(name, attribute))
    return holders


def packable_matrices(module: Module, holders: Mapping[torch.Tensor, list[str]]) -> dict[torch.Tensor, torch.Tensor]:
    """Maps those of `named_weights` that can be packed to their views as `[..., out_features, in_features]`.

    Every module that holds a weight must take it packed, and all must agree on that view.
    """
    packable = packable_weights(module)

    def is_transposed(name: str) -> bool:
        return is_conv1d(module.get_submodule(name.rpartition(".")[0]))

    return {
        weight: weight.T if is_transposed(names[0]) else weight
        for weight, names in holders.items()
        if packable.issuperset(names) and len(set(map(is_transposed, names))) == 1
    }


def pack_layers(
    module: Module,
    recipe: str,
    skip: Iterable[str],
    precision: str,
    max_error: float | None,
    importance: Mapping[str, torch.Tensor] | None = None,
    requantize: bool = False,
) -> tuple[list[str], list[str]]:
    """Does the work of `quantize_model`, for a recipe that `check_recipe` has returned.

    Returns the patterns that were skipped and the warnings to give. The caller warns once the model is complete,
    since a warning may be set to raise.
    """
    check_precision(precision)
    patterns = check_skip(module, skip)
    modules = dict(module.named_modules(remove_duplicate=False))
    for name, layer in modules.items():  # PEFT's adapters are Linear layers too, but are there to be trained.
        patterns += (_join(name, adapter) for adapter in getattr(layer, "adapter_layer_names", ()))

    holders = named_weights(module)
    experts = {name: projections for name, layer in modules.items() if (projections := expert_weights(layer))}

    def is_skipped(parameter_name: str) -> bool:
        return any(matches(parameter_name.rpartition(".")[0], pattern) for pattern in patterns)

    matrices = packable_matrices(module, holders)
    formats = {}
    if max_error is None:
        every = [Matrix(holders[weight], matrix.shape) for weight, matrix in matrices.items()]
        formats = choose_formats(recipe, every, getattr(module, "config", None), is_weighted=importance is not None)

    packed: dict[str, QuantizedTensor] = {}
    outcomes: dict[str, str | None] = {}
    foreign: dict[str, int] = {}
    for weight, names in holders.items():
        stays = is_quantized(weight) and (not requantize or getattr(weight, "format", None) == formats.get(names[0]))
        if stays or weight.dim() < 2 or names[0].endswith(BIAS) or any(map(is_skipped, names)):
            continue
        if weight not in matrices:
            foreign[names[0]] = weight.numel()
            continue
        outcomes[names[0]] = formats.get(names[0])
        columns = None if importance is None else importance.get(names[0])
        if (result := _pack(names[0], matrices[weight], outcomes[names[0]], max_error, precision, columns)) is not None:
            packed |= dict.fromkeys(names, as_parameter(result))

    # A layer of experts takes all its projections packed, so those that stay floats are packed as they are.
    packed_experts = {
        name: {
            key: packed.pop(_join(name, key)) if _join(name, key) in packed else _as_it_is(projection)
            for key, projection in projections.items()
        }
        for name, projections in experts.items()
        if any(_join(name, key) in packed for key in projections)
    }
    for name, packed_projections in packed_experts.items():
        swap_experts(modules[name], packed_projections, precision)
    for name, weight in packed.items():
        swap_module(modules[name.rpartition(".")[0]], weight, precision)
    messages = describe_outcomes(recipe, outcomes, is_weighted=importance is not None) if max_error is None else []
    fraction = sum(foreign.values()) / max(1, sum(weight.numel() for weight in holders))
    if fraction > _NOTABLE_FRACTION:
        largest = max(foreign, key=foreign.__getitem__)
        cause = f"they are not in plain Linear or Embedding layers, such as {largest}"
        messages.append(f"{fraction:.0%} of the weights are left unquantized, since {cause}")
    return patterns, messages


def check_skip(module: Module, skip: Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names = [name for name, _ in module.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise ValueError(f"skip names {pattern!r}, which matches no module")
    return patterns


def check_recipe(format: Any, max_error: float | None) -> str:
    if not isinstance(format, str) or format.lower() != "auto":
        if max_error is not None:
            raise ValueError(f"max_error goes with the format 'auto', not with {format!r}")
        return recipe_name(format)
    if max_error is None:
        raise ValueError("the format 'auto' needs max_error, a relative RMS error such as 0.05")
    if isinstance(max_error, bool) or not isinstance(max_error, int | float):
        raise TypeError(f"max_error must be a number, not {type(max_error).__name__}")
    if not 0 <= max_error < math.inf:
        raise ValueError(f"max_error must be finite and not negative, not {max_error}")
    return "auto"


def _pack(
    name: str,
    weight: torch.Tensor,
    format: str | None,
    max_error: float | None,
    precision: str,
    importance: torch.Tensor | None,
) -> QuantizedTensor | None:
    floats = floats_of(weight)
    check_finite(name, floats)
    if max_error is None:
        packed = None if format is None else quantize_named(name, floats, format, importance)
    elif weight.is_meta:
        raise ValueError(f"{name} is on the meta device, so its error cannot be measured")
    else:
        check_dtype(weight.dtype, name)
        packed = cheapest_within(floats, max_error, weight.dtype, precision, importance)
    return None if packed is None else cast(QuantizedTensor, packed.to(weight.dtype))


def _as_it_is(projection: torch.Tensor) -> QuantizedTensor:
    if not isinstance(projection, QuantizedTensor):
        projection = quantize(projection, FORMAT_OF_DTYPE[projection.dtype])
    return as_parameter(projection)


def _join(module_name: str, attribute: str) -> str:
    return f"{module_name}.{attribute}" if module_name else attribute


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
