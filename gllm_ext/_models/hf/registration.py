"""Registers our quantization method with transformers and diffusers, without importing them."""

import importlib
import importlib.util
from functools import partial

from gllm_ext._core.import_hooks import when_imported
from gllm_ext._models.hf.diffusers_lora import LORA_MODULE, dequantize_for_wider_loras


def register_when_imported() -> None:
    """Makes our method known to each library, now or when it loads its table of methods."""
    when_imported("transformers.quantizers.auto", partial(importlib.import_module, "gllm_ext._models.hf.quantizer"))
    when_imported("diffusers.quantizers.auto", _register_with_diffusers)
    when_imported(LORA_MODULE, dequantize_for_wider_loras)


def _register_with_diffusers() -> None:
    if importlib.util.find_spec("transformers") is not None:  # GllmConfig is one of its configs.
        importlib.import_module("gllm_ext._models.hf.diffusers_quantizer")
