"""Patches the methods with which a library's model is saved and measured, so that they handle packed weights."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from gllm_ext._checkpoints.safetensors.packed import METHOD
from gllm_ext._tensor.tensor import QuantizedTensor


def patch_models(module: torch.nn.Module, new_quantizer: Callable[[], Any]) -> None:
    """Gives each transformers model in `module` that has packed weights a GllmQuantizer, through which it is saved.

    Another library's `save_pretrained` is refused: it would write a configuration, and then fail on the first weight.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    model: Any
    for model in module.modules():
        if not hasattr(type(model), "save_pretrained") or type(model).__module__.startswith("peft."):
            continue  # PEFT saves only its adapters.
        if not any(isinstance(weight, QuantizedTensor) for weight in model.parameters()):
            continue
        if isinstance(model, base):
            quantizer = new_quantizer()
            measure_packed_weights(model)
            if isinstance(earlier := getattr(model, "hf_quantizer", None), type(quantizer) | None):
                quantizer.source_identities = getattr(earlier, "source_identities", None)
                model.hf_quantizer = quantizer
                continue
        elif getattr(model, "quantization_method", None) == METHOD:  # diffusers' models have a quantizer of their own.
            continue
        model.save_pretrained = _refuse_to_save


def measure_packed_weights(model: Any) -> None:
    model.get_memory_footprint = _Footprint(model)


class _Footprint:
    """transformers' own `get_memory_footprint` counts the floats that a packed weight stands for."""

    def __init__(self, model: torch.nn.Module) -> None:
        # This shares the model's tables. Holding the model would be a cycle, which frees the weights only later.
        self._contents = torch.nn.Module()
        vars(self._contents).update({table: vars(model)[table] for table in ("_parameters", "_buffers", "_modules")})

    def __call__(self, return_buffers: bool = True) -> int:
        tensors = [*self._contents.parameters(), *(self._contents.buffers() if return_buffers else ())]
        return sum(tensor.nbytes for tensor in tensors)


def _refuse_to_save(*_: object, **__: object) -> None:
    raise NotImplementedError(
        "this model's save_pretrained cannot write packed weights; torch.save(model.state_dict(), path) can"
    )
