"""Opens a checkpoint as transformers saves it, with config.json beside safetensors files."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from gllm_ext._checkpoints.json_files import read_json_object
from gllm_ext._checkpoints.safetensors.mlx import is_mlx
from gllm_ext._checkpoints.safetensors.packed import VERSION_KEY, index_packed
from gllm_ext._checkpoints.safetensors.quantized import gather_weights, is_unused
from gllm_ext._checkpoints.safetensors.reader import safetensors_metadata
from gllm_ext._checkpoints.safetensors.schemes import read_scheme
from gllm_ext._checkpoints.stored import TORCH_DTYPES, Stored
from gllm_ext._core.errors import FormatError
from gllm_ext._models.checkpoint import Checkpoint, blame_file
from gllm_ext._models.config import TOKEN_IDS, generation_config, language_model_config, model_config, set_tying
from gllm_ext._models.conversions import convert_tensors
from gllm_ext._models.from_mlx import read_mlx_folder
from gllm_ext._models.meta_model import meta_model, named_state
from gllm_ext._models.tokenizer.stop_tokens import REMOVED, add_folder_stops, as_ids, set_removed_stops

# Gemma 3 from 4B up also reads images. Unless its tower is asked for, we take its language model.
_VISION_MODULES = {"vision_tower", "multi_modal_projector"}
_LANGUAGE_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_FREE_BUFFER_BYTES = 1 << 29  # Old architectures have a causal mask of the whole context in each layer.


def safetensors_checkpoint(folder: Path, *, vision: bool = False) -> Checkpoint:
    config_dict = read_json_object(folder / "config.json")
    config, tensors, is_quantized = _read_folder(folder, config_dict, vision=vision)
    with blame_file(folder, "configuration"):
        text = config.get_text_config()
        if (layers := vars(text).get("num_hidden_layers") or 0) > len(tensors):
            raise FormatError(f"{folder} declares {layers} layers, but holds {len(tensors)} tensors")
    model = meta_model(config, folder, torch.float32, len(tensors))
    _check_buffers(folder, model, tensors)
    transforms = None if VERSION_KEY in safetensors_metadata(folder) else get_model_conversion_mapping(model)
    tensors = converted_for(model, tensors, transforms, is_quantized=is_quantized)
    _resolve_ties(model, tensors)
    return Checkpoint(
        path=folder,
        config=model.config,
        generation_config=_read_generation_config(folder, config_dict, model.config),
        tensors=tensors,
        tensor_name=lambda parameter: parameter,
        read=lambda parameter, tensor, staging: tensor.read(staging),
    )


def _read_folder(
    folder: Path, config_dict: dict[str, Any], *, vision: bool
) -> tuple[PreTrainedConfig, dict[str, Stored], bool]:
    """Returns the config, and what `index_weights` does."""
    if is_mlx(config_dict):
        own, tensors = read_mlx_folder(folder, config_dict, vision=vision)
        return model_config(folder / "config.json", own), tensors, True
    is_cut = config_dict.get("model_type") == "gemma3" and not vision
    config = (language_model_config if is_cut else model_config)(folder / "config.json", config_dict)
    tensors, is_quantized = index_weights(folder, config_dict)
    return config, _language_model(tensors) if is_cut else tensors, is_quantized


def index_weights(
    folder: Path, config_dict: dict[str, Any], shards: Sequence[Path] = ()
) -> tuple[dict[str, Stored], bool]:
    """Returns the tensors, with those of each quantized weight gathered, and whether another tool quantized them."""
    scheme = read_scheme(folder, config_dict)
    tensors = gather_weights(index_packed(folder, shards), scheme)
    if scheme is not None and not scheme.may_be_dense and all(each.type in TORCH_DTYPES for each in tensors.values()):
        raise FormatError(f"{folder} has a quantization_config for {scheme.method}, but no weights of that kind")
    return tensors, scheme is not None


def converted_for(
    model: Any, tensors: Mapping[str, Stored], transforms: Sequence[Any] | None, *, is_quantized: bool
) -> dict[str, Stored]:
    """Calls `convert_tensors`, and drops the tensors that the model has no use for."""
    is_spare = partial(_is_spare, _spare_patterns(model), is_quantized)
    return convert_tensors(model, tensors, transforms, is_spare=is_spare)


def _check_buffers(folder: Path, model: torch.nn.Module, tensors: Mapping[str, Stored]) -> None:
    """Masks and tables of positions follow from the config alone, so no tensor bounds their size."""
    limit = _FREE_BUFFER_BYTES + 2 * sum(tensor.nbytes for tensor in tensors.values())
    if (size := sum(buffer.nbytes for buffer in model.buffers())) > limit:
        raise FormatError(f"{folder}: its configuration asks for {size} bytes of buffers; the limit is {limit}")


def _spare_patterns(model: Any) -> list[str]:
    """Returns patterns for the tensors that checkpoints hold and the model does not use."""
    # Old checkpoints hold buffers that follow from the configuration.
    derived = {name.rpartition(".")[2] for name, _ in model.named_buffers()} - {"bias", "weight"}
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"\.inv_freq$", r"\.(attn|attention)\.masked_bias$"]
    patterns += [rf"(^|\.){re.escape(name)}$" for name in derived & {"position_ids", "causal_mask"}]
    patterns += [rf"^{re.escape(name)}$" for name, _ in model.named_buffers()]
    # The layers that predict further tokens are numbered on from the model's own.
    text = vars(model.config.get_text_config())
    count, extra = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers") or text.get("num_mtp_layers")
    if type(count) is int and type(extra) is int:
        patterns += [rf"^(model\.)?(language_model\.)?layers\.{count + index}\." for index in range(extra)]
    return patterns


def _is_spare(patterns: list[str], is_quantized: bool, name: str, tensor: Stored) -> bool:
    if any(re.search(pattern, name) for pattern in patterns):
        return True
    # AutoGPTQ gives every layer a bias, of zeros where the model has none.
    is_bias = name.endswith(".bias") and tensor.type in TORCH_DTYPES
    return is_quantized and (is_unused(name) or (is_bias and not tensor.read().double().any()))


def _resolve_ties(model: Any, tensors: dict[str, Stored]) -> None:
    """A tied weight may be stored under any of its names. If two copies differ, transformers believes the tensors."""
    ties = {names[0]: [name for name in names if name in tensors] for names in named_state(model).values()}
    if not all(_are_equal(tensors[found[0]], tensors[name]) for found in ties.values() for name in found[1:]):
        set_tying(model.config, False)
        return
    for first, found in ties.items():
        if copies := [tensors.pop(name) for name in found]:
            tensors[first] = copies[0]


def _read_generation_config(folder: Path, config_dict: dict[str, Any], config: PreTrainedConfig) -> GenerationConfig:
    if (path := folder / "generation_config.json").is_file():
        stated = read_json_object(path)
    else:
        with blame_file(path := folder / "config.json", "settings"):
            stated = GenerationConfig.from_model_config(config).to_diff_dict()
        # A model that also reads images names its special tokens outside its language model's config.
        stated |= {key: config_dict[key] for key in TOKEN_IDS if config_dict.get(key) is not None}
    generation = generation_config(path, stated)
    with blame_file(path, "settings"):
        set_removed_stops(generation, as_ids(stated.get(REMOVED)))  # transformers may drop a key that it does not know.
    vocab_size = getattr(config.get_text_config(decoder=True), "vocab_size", None) or 0
    add_folder_stops(folder, generation, config_dict.get("eos_token_id"), vocab_size)
    return generation


def _language_model(tensors: dict[str, Stored]) -> dict[str, Stored]:
    def rename(name: str) -> str:
        for old, new in _LANGUAGE_PREFIXES.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return name

    return {rename(name): tensor for name, tensor in tensors.items() if _VISION_MODULES.isdisjoint(name.split("."))}


def _are_equal(first: Stored, second: Stored) -> bool:
    return first.type == second.type and first.type in TORCH_DTYPES and torch.equal(first.read(), second.read())
