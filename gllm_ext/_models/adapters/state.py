"""Saves and loads the whole embeddings that PEFT keeps beside an adapter, if they were resized or are its targets."""

from collections.abc import Mapping
from typing import Any

import torch
from peft.utils.save_and_load import get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from gllm_ext._checkpoints.gguf.reader import is_gguf_name
from gllm_ext._core.wrapping import Wrapper, wraps_function
from gllm_ext._models.hf.resizing import was_resized
from gllm_ext._nn.unpack import unpack_layers
from gllm_ext._tensor.tensor import QuantizedTensor

_PREFIX = "base_model.model."


@wraps_function(get_peft_model_state_dict)
def _get_state(original: Wrapper, model: Any, *args: Any, **kwargs: Any) -> Any:
    # PEFT would look for the vocabulary's earlier size in a config.json, which a GGUF file lacks.
    is_gguf = is_gguf_name(str(getattr(model, "name_or_path", "")))
    if is_gguf and len(args) < 4 and kwargs.get("save_embedding_layers", "auto") == "auto":
        kwargs["save_embedding_layers"] = was_resized(model)
    state = original(model, *args, **kwargs)
    return {
        key: each.dequantize(each.dtype) if isinstance(each, QuantizedTensor) else each for key, each in state.items()
    }


@wraps_function(set_peft_model_state_dict)
def _set_state(
    original: Wrapper, model: Any, peft_model_state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any
) -> Any:
    """A packed weight stays if the adapter holds the same values. Otherwise it makes way for the adapter's floats."""
    named = model.named_parameters(remove_duplicate=False)
    packed = {name.removeprefix(_PREFIX): weight for name, weight in named if isinstance(weight, QuantizedTensor)}
    saved = {key: packed[name] for key in peft_model_state_dict if (name := key.removeprefix(_PREFIX)) in packed}
    differing = {weight for key, weight in saved.items() if not _holds(weight, peft_model_state_dict[key])}
    unpack_layers(model, differing)
    state = {key: value for key, value in peft_model_state_dict.items() if key not in saved or saved[key] in differing}
    return original(model, state, *args, **kwargs)


def _holds(weight: QuantizedTensor, floats: Tensor) -> bool:
    return torch.equal(weight.detach().dequantize().to(floats), floats)
