"""Importing this module makes `resize_token_embeddings` work on packed weights. The old rows keep their bits."""

from typing import Any

import torch
from transformers import PreTrainedModel

from gllm_ext._core.wrapping import Wrapper, wraps_method
from gllm_ext._nn.convert import swap_module
from gllm_ext._nn.unpack import unpack_layers
from gllm_ext._tensor.requantize import with_rows_of
from gllm_ext._tensor.tensor import QuantizedTensor
from gllm_ext._tensor.weights import as_parameter

_RESIZED = "_gllm_was_resized"


def was_resized(model: torch.nn.Module) -> bool:
    return any(_RESIZED in vars(module) for module in model.modules())


@wraps_method(PreTrainedModel, "resize_token_embeddings")
def _resize(original: Wrapper, model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers makes the new rows from the floats of the old ones."""
    if not any(isinstance(weight, QuantizedTensor) for weight in model.parameters()):
        return original(model, *args, **kwargs)

    def layers() -> list[Any]:
        return [each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each is not None]

    earlier = [(layer.weight, getattr(layer, "precision", "auto")) for layer in layers()]
    unpack_layers(model, {weight for weight, _ in earlier})
    try:
        return original(model, *args, **kwargs)
    finally:
        packed: dict[torch.Tensor, QuantizedTensor | None] = {}
        for layer, (old, precision) in zip(layers(), earlier, strict=True):
            if len(floats := layer.weight) != len(old):
                vars(model)[_RESIZED] = True
            if isinstance(old, QuantizedTensor) and floats not in packed:
                new = with_rows_of(old, floats.detach())
                packed[floats] = None if new is None else as_parameter(new)
            if (weight := packed.get(floats)) is not None:
                swap_module(layer, weight, precision)
