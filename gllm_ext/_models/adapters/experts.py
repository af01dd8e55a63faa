"""Puts LoRA on packed experts. PEFT sees transformers' parameters there, so an adapter fits the float model too.

PEFT would add the whole update to the weight at each call. Here the update's factors multiply the tokens instead.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor

from gllm_ext._core.wrapping import Wrapper, wraps_method
from gllm_ext._nn.experts import original_shapes, original_sources, with_parameters
from gllm_ext._nn.layers import Experts


def _stand_in(experts: Experts, shape: tuple[int, ...]) -> torch.nn.Parameter:
    """It has the shape, the type and the device of transformers' parameter, and takes no memory."""
    like = next(weight for name, weight in experts.named_parameters() if not name.endswith("bias"))
    return torch.nn.Parameter(torch.zeros((), dtype=like.dtype, device=like.device).expand(shape), False)


@wraps_method(BaseTuner, "inject_adapter")
def _inject_adapter(original: Wrapper, tuner: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for experts in [each for each in model.modules() if isinstance(each, Experts)]:
            stand_ins = {name: _stand_in(experts, shape) for name, shape in original_shapes(experts).items()}
            stack.enter_context(with_parameters(experts, stand_ins))
        return original(tuner, model, *args, **kwargs)


def is_on_packed_experts(layer: Any) -> bool:
    """It is false while `with_parameters` gives them ordinary ones."""
    experts, name = layer.get_base_layer(), getattr(layer, "parameter_name", "")
    is_ordinary = type(experts._parameters.get(name)) is torch.nn.Parameter
    return isinstance(experts, Experts) and not is_ordinary and name in original_shapes(experts)


@wraps_method(ParamWrapper, "get_param")
def _get_param(original: Wrapper, layer: Any) -> Any:
    if not is_on_packed_experts(layer):
        return original(layer)
    experts = layer.get_base_layer()
    return _stand_in(experts, original_shapes(experts)[layer.parameter_name])


@wraps_method(ParamWrapper, "_activate_lora")
def _activate_lora(original: Wrapper, layer: Any, active_adapters: list[str]) -> Any:
    return (_with_factors if is_on_packed_experts(layer) else original)(layer, active_adapters)


@contextmanager
def _with_factors(layer: Any, active_adapters: list[str]) -> Iterator[None]:
    experts = layer.get_base_layer()
    added = [factors for name in active_adapters if name in layer.lora_A for factors in projection_factors(layer, name)]
    earlier, experts._adapters = experts._adapters, (*experts._adapters, *added)
    try:
        yield
    finally:
        experts._adapters = earlier


def projection_factors(layer: Any, adapter: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields a projection's name, its `[experts, rank, in]` and its `[experts, out, rank]`, which is scaled."""
    count = layer.num_experts
    down = layer.lora_A[adapter].weight.unflatten(0, (count, -1))
    up = layer.lora_B[adapter].weight.unflatten(1, (-1, count)).permute(2, 0, 1) * layer.scaling[adapter]
    experts = layer.get_base_layer()
    for projection, source in original_sources(experts).items():
        if source.name == layer.parameter_name:
            # PEFT does not know that Llama 4's experts are transposed, and takes their outputs for inputs.
            is_swapped = source.is_transposed != getattr(experts, "is_transposed", False)
            a, b = (up.mT, down.mT) if is_swapped else (down, up)
            yield projection, a, b[:, source.rows]
