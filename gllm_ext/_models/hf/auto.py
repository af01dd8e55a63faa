"""Lets transformers' Auto classes open the `name_or_path` of a model that came from GGUF.

PEFT and TRL find a base model and its tokenizer in that way. transformers itself can open no name that ends in .gguf,
so no call that works without us changes, and neither does one with `gguf_file`.
"""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import gllm_ext
from gllm_ext._checkpoints.gguf.reader import is_gguf_name
from gllm_ext._core.wrapping import Wrapper, wraps_method

# These have no bearing on a GGUF file, which holds no code, and is read a tensor at a time.
_IGNORED = ("trust_remote_code", "low_cpu_mem_usage", "use_fast", "_from_auto")
_SIDES = ("padding_side", "truncation_side")


def _is_ours(name: Any, kwargs: dict[str, Any]) -> bool:
    return is_gguf_name(str(name)) and not Path(name).is_dir() and kwargs.get("gguf_file") is None


def _refuse_others(name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if others := [*args, *(key for key, value in kwargs.items() if value is not None and key not in _IGNORED)]:
        raise TypeError(f"{name} is opened by gllm_ext, which takes no {others[0]!r} here; use gllm_ext.load_model")


def _open_model(original: Wrapper, kind: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(name := pretrained_model_name_or_path, kwargs):
        return original(kind, name, *args, **kwargs)
    from gllm_ext._models.hf.quantizer import device_of_map

    dtype, older = kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None)
    dtype = None if (dtype := dtype or older) == "auto" else vars(torch).get(dtype, dtype)
    device, revision = kwargs.pop("device_map", None), kwargs.pop("revision", None)
    _refuse_others(name, args, kwargs)
    vision = kind.__name__ == "AutoModelForImageTextToText"
    return gllm_ext.load_model(name, revision=revision, dtype=dtype, device=device_of_map(device), vision=vision)


def _open_tokenizer(original: Wrapper, kind: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(name := pretrained_model_name_or_path, kwargs):
        return original(kind, name, *args, **kwargs)
    revision, sides = kwargs.pop("revision", None), {key: kwargs.pop(key) for key in _SIDES if key in kwargs}
    _refuse_others(name, args, kwargs)
    result = (gllm_ext.load_processor if kind.__name__ == "AutoProcessor" else gllm_ext.load_tokenizer)(
        name, revision=revision
    )
    vars(getattr(result, "tokenizer", result)).update(sides)
    return result


def extend(module: ModuleType) -> None:
    """Takes one of the modules that define those classes."""
    wrappers = dict.fromkeys(("AutoModelForCausalLM", "AutoModelForImageTextToText"), _open_model)
    for name, wrapper in (wrappers | dict.fromkeys(("AutoTokenizer", "AutoProcessor"), _open_tokenizer)).items():
        if getattr(kind := vars(module).get(name), "__module__", None) == module.__name__:
            wraps_method(kind, "from_pretrained")(wrapper)  # type: ignore[arg-type]
