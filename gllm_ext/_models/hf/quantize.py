"""Quantizes a model that is already in memory, and keeps transformers' methods working on it."""

import os
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch.nn import Module

from gllm_ext._models.hf.patches import patch_models
from gllm_ext._models.importance import Importance, as_importance, importance_by_weight
from gllm_ext._nn.convert import check_recipe, pack_layers

AnyModule = TypeVar("AnyModule", bound=Module)


def quantize_model(
    module: AnyModule,
    format: str,
    *,
    skip: Iterable[str] = (),
    precision: str = "auto",
    max_error: float | None = None,
    importance: Importance | str | os.PathLike[str] | None = None,
    requantize: bool = False,
) -> AnyModule:
    """Packs the weights of a module's Linear, Conv1D, Embedding and expert layers in place, and returns the module.

    `format` is a format, a mix such as "q4_k_m", or "auto". That gives each layer the cheapest format whose RMS error
    is at most `max_error` times the weight's RMS, and leaves it as it is if there is none.

    `skip` names modules to leave alone, with all that is inside them: a full name, its last parts ("lm_head",
    "mlp.down_proj"), or a pattern with `*`. Tied weights stay tied, so skipping one of their layers skips all. Layers
    whose rows do not divide into blocks get smaller blocks or stay as they are, with a warning. Layers that are
    quantized already stay too, unless `requantize` is set. After an error the module is unchanged.

    `importance` is what `calibrate` returns, or the path of an importance matrix. It tells which errors matter.
    """
    recipe = check_recipe(format, max_error)
    columns = None if importance is None else importance_by_weight(as_importance(importance), module)
    skipped, messages = pack_layers(module, recipe, skip, precision, max_error, columns, requantize)
    prepare_for_packed_weights(module, recipe, skip=skipped, precision=precision, max_error=max_error)
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return module


def prepare_for_packed_weights(module: Module, format: str | None, **options: Any) -> None:
    """Lets the transformers models in `module` save and measure packed weights. The options are GllmConfig's."""

    def new_quantizer() -> object:
        # This imports transformers, which is loaded already if `module` holds one of its models.
        from gllm_ext._models.hf.quantizer import GllmConfig, GllmQuantizer

        return GllmQuantizer(GllmConfig(format, **options))

    patch_models(module, new_quantizer)
