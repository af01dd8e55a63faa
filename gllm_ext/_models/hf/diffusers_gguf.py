"""Takes over the weights that diffusers has read from a GGUF file, and would dequantize for every call."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gllm_ext._backends.devices import check_device
from gllm_ext._core.options import check_dtype
from gllm_ext._formats.info import format_info
from gllm_ext._nn.convert import can_pack, matches, swap_module
from gllm_ext._tensor.tensor import QuantizedTensor

_GGUF_MODULE = "diffusers.quantizers.gguf.utils"
_FLUX_MODULE = "diffusers.models.transformers.transformer_flux"


def is_gguf_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(_GGUF_MODULE), "GGUFParameter", ()))


def format_of(weight: Any) -> str:
    return format_info(weight.quant_type.name.lower()).name


def packed(weight: Any, dtype: torch.dtype) -> QuantizedTensor:
    """Returns a GGUFParameter's rows as one matrix, with the same blocks."""
    blocks = weight.as_tensor().view(torch.uint8)
    return QuantizedTensor.from_blocks(blocks.reshape(-1, blocks.shape[-1]), format_of(weight), dtype=dtype)


def dequantized(weight: Any, dtype: torch.dtype) -> Tensor:
    return packed(weight, dtype).dequantize(dtype).view(*weight.shape[:-1], -1)


def take_over_gguf(module: Module, skip: Sequence[str], precision: str) -> int:
    """Returns how many weights there were. All are checked first, and then each is freed once it is packed."""
    names = [
        name
        for name, weight in module.named_parameters(remove_duplicate=False)
        if is_gguf_weight(weight) and not any(matches(name.rpartition(".")[0], pattern) for pattern in skip)
    ]
    if not names:
        return 0
    _refuse_offloading(module)
    dtypes = (vars(layer).get("compute_dtype") for layer in module.modules())
    usual = next(filter(None, dtypes), torch.get_default_dtype())
    places = [(module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names]
    for name, (layer, key) in zip(names, places, strict=True):
        format_of(layer.get_parameter(key))
        check_device(layer.get_parameter(key).device)
        check_dtype(vars(layer).get("compute_dtype") or usual, f"the compute_dtype of {name}")

    for layer, key in sorted(places, key=lambda place: place[1] == "weight"):  # A bias must be floats before its layer.
        weight, dtype = layer.get_parameter(key), vars(layer).get("compute_dtype") or usual
        is_linear = isinstance(layer, sys.modules[_GGUF_MODULE].GGUFLinear)
        if key != "weight" or not (is_linear or can_pack(layer)):
            setattr(layer, key, torch.nn.Parameter(dequantized(weight, dtype), requires_grad=False))
            continue
        swap_module(layer, packed(weight, dtype), precision)
        if isinstance(bias := layer._parameters.get("bias"), Tensor):
            bias.data = bias.data.to(dtype)  # diffusers' layer would cast it in each call.
        for attribute in ("compute_dtype", "device", "source_cls"):
            vars(layer).pop(attribute, None)
    return len(names)


def speed_up_flux(module: Module) -> None:
    if any(type(layer).__module__ == _FLUX_MODULE for layer in module.modules()):
        from gllm_ext._models.hf.diffusers_flux import use_flux_kernels

        use_flux_kernels(module)


def _refuse_offloading(module: Module) -> None:
    """Hooks that move weights keep the old ones, and a layer's own hook keeps the old `forward`."""
    for name, layer in module.named_modules():
        hooks = getattr(vars(layer).get("_diffusers_hook"), "hooks", {})
        has_gguf = any(map(is_gguf_weight, layer.parameters(recurse=False)))
        if "group_offloading" in hooks or (has_gguf and "forward" in vars(layer)):
            raise ValueError(
                f"{name or 'the model'} is offloaded or has a replaced forward, which would go on using the old "
                "weights; call quantize_model first"
            )
