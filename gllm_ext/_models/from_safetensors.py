"""The blueprint of a model as transformers saves it: config.json beside safetensors files."""

from pathlib import Path

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from gllm_ext._checkpoints.packed import index_packed
from gllm_ext._checkpoints.quantized import gather_weights
from gllm_ext._checkpoints.safetensors import parse_json_object
from gllm_ext._checkpoints.schemes import Scheme, read_scheme
from gllm_ext._checkpoints.stored import TORCH_DTYPES, Stored
from gllm_ext._errors import FormatError
from gllm_ext._models.architectures import MODEL_TYPES
from gllm_ext._models.blueprint import Blueprint, blame_file
from gllm_ext._models.experts import stack_safetensors

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"

# Gemma 3 from 4B up also reads images. Like llama.cpp's converter, we take its language model.
_VISION_MODULES = {"vision_tower", "multi_modal_projector"}
_LANGUAGE_PREFIXES = {"language_model.": "", "model.language_model.": "model."}


def safetensors_blueprint(folder: Path) -> Blueprint:
    config, scheme = _read_config(folder / "config.json")
    generation_config = _read_generation_config(folder / "generation_config.json", config)
    # Old checkpoints hold the rotary frequencies, which follow from the configuration.
    tensors = {name: tensor for name, tensor in index_packed(folder).items() if not name.endswith(".inv_freq")}
    tensors = stack_safetensors(gather_weights(tensors, scheme))
    if (
        scheme is not None
        and all(tensor.type in TORCH_DTYPES for tensor in tensors.values())
        and not scheme.may_be_dense
    ):
        raise FormatError(f"{folder} has a quantization_config for {scheme.method}, but no weights of that kind")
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
        tensors=tensors if scheme is None else _without_empty_biases(tensors, config),
        tensor_name=lambda parameter: parameter,
        read=lambda parameter, tensor, staging: tensor.read(staging),
    )


def _read_config(path: Path) -> tuple[PreTrainedConfig, Scheme | None]:
    if not path.is_file():
        raise FormatError(f"{path} is missing")
    settings = parse_json_object(path.read_bytes(), path)
    if (model_type := settings.get("model_type")) not in MODEL_TYPES:
        raise FormatError(
            f"{path}: architecture {model_type!r} is not supported; these are: {', '.join(MODEL_TYPES)}. "
            "gllm_ext.quantize_model packs any model that is already loaded"
        )
    scheme = read_scheme(path.parent, settings)
    # transformers would take these as a call for its own quantizers.
    settings = {
        key: value for key, value in settings.items() if key not in ("quantization_config", "compression_config")
    }
    with blame_file(path, "settings"):
        config: PreTrainedConfig = AutoConfig.for_model(**settings)
    return config, scheme


def _read_generation_config(path: Path, config: PreTrainedConfig) -> GenerationConfig:
    if not path.is_file():
        return GenerationConfig.from_model_config(config)
    with blame_file(path, "settings"):
        return GenerationConfig.from_dict(parse_json_object(path.read_bytes(), path))


def _language_model(tensors: dict[str, Stored]) -> dict[str, Stored]:
    def rename(name: str) -> str:
        for old, new in _LANGUAGE_PREFIXES.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return name

    return {rename(name): tensor for name, tensor in tensors.items() if _VISION_MODULES.isdisjoint(name.split("."))}


def _without_empty_biases(tensors: dict[str, Stored], config: PreTrainedConfig) -> dict[str, Stored]:
    """AutoGPTQ gives every layer a bias, of zeros where the model has none."""
    has_bias = {
        "self_attn": getattr(config, "attention_bias", False),
        "mlp": getattr(config, "mlp_bias", False),
    }

    def is_spare(name: str) -> bool:
        *_, block, layer, attribute = ["", "", *name.split(".")]
        is_expected = has_bias.get(block, True) or (
            config.model_type == "qwen2" and layer in ("q_proj", "k_proj", "v_proj")
        )
        return attribute == "bias" and not is_expected and not tensors[name].read().any()

    return {name: tensor for name, tensor in tensors.items() if not is_spare(name)}


def _are_equal(first: Stored, second: Stored) -> bool:
    return first.type == second.type and first.type in TORCH_DTYPES and torch.equal(first.read(), second.read())
