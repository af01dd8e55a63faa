"""The blueprint of a float model as transformers saves it: config.json beside safetensors files."""

from pathlib import Path

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from gllm_ext._checkpoints.packed import index_packed
from gllm_ext._checkpoints.safetensors import parse_json_object
from gllm_ext._checkpoints.stored import StoredTensor
from gllm_ext._errors import FormatError
from gllm_ext._models.architectures import MODEL_TYPES
from gllm_ext._models.blueprint import Blueprint, blame_file

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"

# Gemma 3 from 4B up also reads images. Like llama.cpp's converter, we take its language model.
_VISION_MODULES = {"vision_tower", "multi_modal_projector"}
_LANGUAGE_PREFIXES = {"language_model.": "", "model.language_model.": "model."}


def safetensors_blueprint(folder: Path) -> Blueprint:
    config = _read_config(folder / "config.json")
    generation_config = _read_generation_config(folder / "generation_config.json", config)
    # Old checkpoints hold the rotary frequencies, which follow from the configuration.
    tensors = {name: tensor for name, tensor in index_packed(folder).items() if not name.endswith(".inv_freq")}
    if config.model_type == "gemma3":
        config, tensors = config.get_text_config(), _language_model(tensors)

    if config.num_hidden_layers > len(tensors):  # Building billions of layers would never end.
        raise FormatError(f"{folder} declares {config.num_hidden_layers} layers, but holds {len(tensors)} tensors")
    if config.tie_word_embeddings and {_EMBEDDING, _OUTPUT} <= tensors.keys():
        # Some checkpoints store a tied matrix twice. If the two differ, transformers believes the tensors.
        if _are_equal(tensors[_EMBEDDING], tensors[_OUTPUT]):
            del tensors[_OUTPUT]
        else:
            config.tie_word_embeddings = False
    return Blueprint(
        path=folder,
        config=config,
        generation_config=generation_config,
        tensors=tensors,
        tensor_name=lambda parameter: parameter,
        read=lambda parameter, tensor, staging: tensor.read(staging),
    )


def _read_config(path: Path) -> PreTrainedConfig:
    if not path.is_file():
        raise FormatError(f"{path} is missing")
    settings = parse_json_object(path.read_bytes(), path)
    if (model_type := settings.get("model_type")) not in MODEL_TYPES:
        raise FormatError(
            f"{path}: architecture {model_type!r} is not supported; these are: {', '.join(MODEL_TYPES)}. "
            "gllm_ext.quantize_model packs any model that is already loaded"
        )
    if settings.get("quantization_config"):
        raise FormatError(f"{path} has a quantization_config, but only float safetensors are supported")
    with blame_file(path, "settings"):
        config: PreTrainedConfig = AutoConfig.for_model(**settings)
    return config


def _read_generation_config(path: Path, config: PreTrainedConfig) -> GenerationConfig:
    if not path.is_file():
        return GenerationConfig.from_model_config(config)
    with blame_file(path, "settings"):
        return GenerationConfig.from_dict(parse_json_object(path.read_bytes(), path))


def _language_model(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    def rename(name: str) -> str:
        for old, new in _LANGUAGE_PREFIXES.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return name

    return {rename(name): tensor for name, tensor in tensors.items() if _VISION_MODULES.isdisjoint(name.split("."))}


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.type == second.type and torch.equal(first.read(), second.read())
