"""Lets diffusers widen a packed layer for a LoRA that takes more input channels, as Flux's Control LoRAs do."""

import sys
from typing import Any

from gllm_ext._core.wrapping import wraps_function
from gllm_ext._tensor.tensor import QuantizedTensor

LORA_MODULE = "diffusers.loaders.lora_pipeline"


def dequantize_for_wider_loras() -> None:
    """diffusers dequantizes such a layer, but knows only its own kinds of weight."""

    @wraps_function(sys.modules[LORA_MODULE]._maybe_dequantize_weight_for_expanded_lora)
    def floats_of_layer(original: Any, model: Any, layer: Any) -> Any:
        weight = layer.weight
        return weight.dequantize(weight.dtype) if isinstance(weight, QuantizedTensor) else original(model, layer)
