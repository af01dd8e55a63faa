"""Runs LoRA, DoRA, trainable tokens and `modules_to_save` on packed layers."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import layer as lora
from peft.tuners.lora.dora import DoraLinearLayer
from peft.tuners.trainable_tokens.layer import TrainableTokensLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor

from gllm_ext._core.torch_compat import global_forward_hooks, global_forward_pre_hooks, is_plain_eager
from gllm_ext._core.wrapping import Wrapper, wraps_method
from gllm_ext._nn.layers import Linear
from gllm_ext._nn.unpack import unpack_layers, with_floats
from gllm_ext._tensor.tensor import QuantizedTensor


@wraps_method(lora.Linear, "forward")
def _lora_forward(original: Wrapper, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """In training, the adapter is added in place. PEFT's three temporaries would double a step's memory, as glibc
    cannot use their room again, and cost a tenth of its time.
    """
    if args or kwargs or not (layer.training and is_plain_eager(x) and _can_add_in_place(layer, x)):
        return original(layer, x, *args, **kwargs)
    (name,), y = layer.active_adapters, layer.base_layer(x)
    inner, up = layer.lora_A[name](layer.lora_dropout[name](x)), layer.lora_B[name].weight
    return y.baddbmm_(inner, up.to(y.dtype).T.expand(len(x), -1, -1), alpha=layer.scaling[name])


def _can_add_in_place(layer: Any, x: Tensor) -> bool:
    """Nobody else may see the base layer's result, or expect the second factor to be called."""
    base, names = layer.base_layer, layer.active_adapters
    if type(base) is not Linear or base.activation or layer.disable_adapters or layer.merged or layer.lora_variant:
        return False
    if len(names) != 1 or names[0] not in layer.lora_B or global_forward_hooks or global_forward_pre_hooks:
        return False
    up = layer.lora_B[names[0]]
    is_plain = type(up) is torch.nn.Linear and up.bias is None and type(layer.scaling[names[0]]) in (int, float)
    hooks = (table for each in (base, up) for key, table in vars(each).items() if key.endswith("_hooks"))
    is_watched = any(hooks) or "forward" in vars(base) or "forward" in vars(up)
    return is_plain and not is_watched and x.dim() == 3 and x.dtype == up.weight.dtype


@wraps_method(DoraLinearLayer, "get_weight_norm")
def _get_weight_norm(original: Wrapper, layer: Any, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The norm gets no gradient, so these floats are not kept for the backward pass."""
    floats = weight.dequantize(weight.dtype) if isinstance(weight, QuantizedTensor) else weight
    return original(layer, floats, *args, **kwargs)


@wraps_method(ModulesToSaveWrapper, "update")
def _copy_module(original: Wrapper, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """The copy is there to be trained, so it holds floats."""
    original(wrapper, adapter_name, *args, **kwargs)
    unpack_layers(wrapper.modules_to_save[adapter_name])


@wraps_method(TrainableTokensLayer, "update_layer")
@wraps_method(TrainableTokensLayer, "get_merged_weights")
def _on_floats(original: Wrapper, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(weight := layer.get_base_layer().weight, QuantizedTensor):
        return original(layer, *args, **kwargs)
    with with_floats(layer.get_base_layer(), weight.dtype):
        return original(layer, *args, **kwargs)


@wraps_method(TrainableTokensLayer, "forward_adapters")
def _with_tokens(original: Wrapper, layer: Any, x: Tensor, active_adapters: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT would copy the whole weight at each call. This replaces the results of the trained rows instead."""
    base = layer.base_layer
    names = [name for name in active_adapters if name in layer.trainable_tokens_delta]
    if not isinstance(base.weight, QuantizedTensor) or layer.disable_adapters or layer.merged or not names:
        return original(layer, x, active_adapters, *args, **kwargs)
    layer._check_overlapping_tokens(names)
    ids = torch.tensor([token for name in names for token in layer.token_indices[name]], device=x.device)
    rows, result = torch.cat([layer.trainable_tokens_delta[name] for name in names]), base(x)
    if isinstance(base, torch.nn.Linear):
        bias = None if base.bias is None else base.bias[ids].to(x.dtype)
        return result.index_copy(-1, ids, F.linear(x, rows.to(x.dtype), bias).to(result.dtype))
    is_trained, index = (x[..., None] == ids).max(-1)
    trained, scale = rows.to(result.dtype)[index], layer._get_embed_scale()
    return torch.where(is_trained[..., None], trained if scale is None else trained * scale.to(result.dtype), result)
