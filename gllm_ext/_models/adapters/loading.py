"""Gives a model the adapter that `load_model` is asked for. Importing this needs PEFT."""

import os
from pathlib import Path
from typing import Any

import peft
from peft.utils import save_and_load

from gllm_ext._checkpoints.gguf.reader import is_gguf_name
from gllm_ext._core.errors import FormatError
from gllm_ext._core.text import abridged
from gllm_ext._models.adapters.gguf_lora import with_gguf_lora
from gllm_ext._models.checkpoint import blame_file
from gllm_ext._models.importance import unwrapped_name
from gllm_ext._models.sources import Source, locate

_FILES = ("adapter_config.json", "adapter_model.safetensors")


def locate_adapter(adapter: str | os.PathLike[str]) -> Path:
    """Returns a GGUF file or a PEFT folder."""
    path = Path(adapter).expanduser()
    if path.is_file() or is_gguf_name(path.name):
        return locate(Source(adapter))
    if not path.is_dir():
        import huggingface_hub as hub

        try:
            path = Path(hub.snapshot_download(os.fspath(adapter), allow_patterns=list(_FILES)))
        except Exception as error:  # Which errors mean "no connection" depends on the hub client's HTTP library.
            cause = str(error).strip().partition("\n")[0]
            raise FileNotFoundError(
                f"{adapter} is not a file or folder, and the hub did not give it: {cause}"
            ) from error
    if missing := [name for name in _FILES if not (path / name).is_file()]:
        raise FormatError(f"{adapter} is no PEFT adapter in safetensors, since it holds no {missing[0]}")
    return path


def with_adapter(model: Any, path: Path) -> Any:
    return (_with_peft_folder if path.is_dir() else with_gguf_lora)(model, path).eval()


def _with_peft_folder(model: Any, folder: Path) -> Any:
    """`PeftModel.from_pretrained` would pass over the tensors of layers that the model lacks."""
    with blame_file(folder, "adapter on this model"):
        config = peft.PeftConfig.from_pretrained(str(folder))
        config.inference_mode, config.base_model_name_or_path = True, None
        state = peft.load_peft_weights(str(folder), device="cpu")
        _fit_vocabulary(model, state)
        wrapped = peft.get_peft_model(model, config)
        result: Any = save_and_load.set_peft_model_state_dict(wrapped, state)
    prefix = getattr(wrapped.base_model, "prefix", None)
    unexpected = [] if config.is_prompt_learning else result.unexpected_keys
    faults = {
        "missing tensors": [key for key in result.missing_keys if prefix and prefix in key and ".default" in key],
        # PEFT itself saves a second, unused copy of the trainable tokens of a tied head.
        "left-over tensors": [key for key in unexpected if not key.endswith("trainable_tokens_delta")],
    }
    for fault, names in faults.items():
        if names:
            raise FormatError(f"{folder} does not fit this {type(model).__name__}; {fault}: {abridged(names, 4)}")
    return wrapped


def _fit_vocabulary(model: Any, state: dict[str, Any]) -> None:
    """An adapter that was trained with added tokens holds the whole embedding."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    for key, saved in state.items():
        if unwrapped_name(key) == f"{name}.weight" and saved.shape[1:] == embedding.weight.shape[1:]:
            model.resize_token_embeddings(len(saved), mean_resizing=False)
