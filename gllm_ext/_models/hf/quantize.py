"""Quantizes a model that is already in memory, and keeps transformers' methods working on it."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch.nn import Module

from gllm_ext._checkpoints.safetensors.packed import METHOD
from gllm_ext._core.options import check_precision
from gllm_ext._models.hf.diffusers_gguf import speed_up_flux, take_over_gguf
from gllm_ext._models.hf.patches import patch_models
from gllm_ext._models.importance import Importance, as_importance, importance_by_weight
from gllm_ext._nn.convert import check_recipe, check_skip, pack_layers
from gllm_ext._tensor.tensor import QuantizedTensor

AnyModule = TypeVar("AnyModule", bound=Module)


def quantize_model(
    module: AnyModule,
    format: str | None,
    *,
    skip: Iterable[str] = (),
    precision: str = "auto",
    max_error: float | None = None,
    importance: Importance | str | os.PathLike[str] | None = None,
    requantize: bool = False,
) -> AnyModule:
    """Packs the weights of a module's Linear, Conv1D, Embedding and expert layers in place, and returns the module.

    `format` is a format, a mix such as "q4_k_m", or "auto". That gives each layer the cheapest format whose RMS error
    is at most `max_error` times the weight's RMS, and leaves it as it is if there is none. Weights that diffusers has
    loaded from a GGUF file are packed in the formats that they have. With the format None, only they are.

    `skip` names modules to leave alone, with all that is inside them: a full name, its last parts ("lm_head",
    "mlp.down_proj"), or a pattern with `*`. Tied weights stay tied, so skipping one of their layers skips all. Layers
    whose rows do not divide into blocks get smaller blocks or stay as they are, with a warning. Layers that are
    quantized already stay too, unless `requantize` is set. After an error the module is unchanged, except that
    weights from a GGUF file may be packed already.

    `importance` is what `calibrate` returns, or the path of an importance matrix. It tells which errors matter.
    """
    if not isinstance(module, Module):
        raise TypeError(
            f"module must be a torch.nn.Module, not {type(module).__name__}; of a pipeline, pass a model such as its "
            "transformer"
        )
    recipe = None if format is None and max_error is None else check_recipe(format, max_error)
    if recipe is None and (importance is not None or requantize):
        raise ValueError("importance and requantize go with a format, not with None")
    check_precision(precision)
    skipped, messages = check_skip(module, skip), list[str]()
    importance = None if importance is None else as_importance(importance)
    if not take_over_gguf(module, skipped, precision) and recipe is None:
        raise ValueError(
            f"this {type(module).__name__} has no weights left that diffusers loaded from a GGUF file, so "
            "quantize_model needs a format, not None"
        )
    if recipe is not None:
        columns = None if importance is None else importance_by_weight(importance, module)
        skipped, messages = pack_layers(module, recipe, skipped, precision, max_error, columns, requantize)
    prepare_for_packed_weights(module, recipe, skip=skipped, precision=precision, max_error=max_error)
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return module


def prepare_for_packed_weights(module: Module, format: str | None, **options: Any) -> None:
    """Lets the Hugging Face models in `module` save and measure packed weights. The options are GllmConfig's."""

    def new_quantizer() -> object:
        # This imports transformers, which is loaded already if `module` holds one of its models.
        from gllm_ext._models.hf.quantizer import GllmConfig, GllmQuantizer

        return GllmQuantizer(GllmConfig(format, **options))

    speed_up_flux(module)
    for model in _diffusers_models(module):
        from gllm_ext._models.hf.config import GllmConfig
        from gllm_ext._models.hf.diffusers_quantizer import GllmDiffusersQuantizer

        GllmDiffusersQuantizer(GllmConfig(format, **options)).attach(model)
    patch_models(module, new_quantizer)


def _diffusers_models(module: Module) -> list[Module]:
    """Returns those that have packed weights, and that no other method has a part in."""
    base = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    return [
        model
        for model in module.modules()
        if isinstance(model, base)
        and getattr(model, "quantization_method", None) in (None, "gguf", METHOD)
        and any(isinstance(weight, QuantizedTensor) for weight in model.parameters())
        and importlib.util.find_spec("transformers") is not None  # GllmConfig is one of its configs.
    ]
