"""Opens a GGUF checkpoint, and undoes what llama.cpp's converter did to the config and the tensors."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from transformers import CONFIG_MAPPING, GenerationConfig, ProcessorMixin

from gllm_ext._checkpoints.gguf.reader import index_gguf
from gllm_ext._checkpoints.staging import Staging
from gllm_ext._checkpoints.stored import Stored, StoredTensor
from gllm_ext._core.text import abridged
from gllm_ext._core.warn import warn
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.config import check_size, model_config
from gllm_ext._models.gguf.architectures import FAMILIES, LANGUAGE_MODEL
from gllm_ext._models.gguf.family import ConfigDict, Family, ModelFile
from gllm_ext._models.gguf.keys import check_unread_keys
from gllm_ext._models.gguf.metadata import Metadata
from gllm_ext._models.gguf.ollama import from_ollama
from gllm_ext._models.gguf.tensors import Parameters
from gllm_ext._models.tokenizer.from_gguf import tokenizer_of
from gllm_ext._models.tokenizer.stop_tokens import set_removed_stops
from gllm_ext._models.tokenizer.vocabulary import Vocabulary
from gllm_ext._models.vision.mmproj import Mmproj
from gllm_ext._models.vision.processor import build_processor
from gllm_ext._models.vision.towers import read_tower

_TOWERS = ("v.", "a.", "mm.")  # These are the tensors for images and for sound, and their projectors.


def gguf_checkpoint(path: Path, mmproj: Path | None = None) -> Checkpoint:
    family, file, vocabulary, config_dict = _read_language_model(path)
    config = model_config(path, config_dict)
    layout, suppressed = family.layout(config), vocabulary.suppressed_ids(config.vocab_size)
    if family.outer_type is not None or mmproj is not None:
        layout = replace(layout, base=LANGUAGE_MODEL)
    if family.outer_type is not None:
        config = model_config(path, _outer_settings(family.outer_type, config_dict))

    parameters = Parameters(file, layout)
    generation = GenerationConfig(**_token_ids(vocabulary), suppress_tokens=suppressed or None)
    checkpoint = Checkpoint(
        path=path,
        config=config,
        generation_config=set_removed_stops(generation, vocabulary.removed_stop_ids()),
        tensors=parameters.tensors,
        tensor_name=parameters.tensor_name,
        read=parameters.read,
        map=parameters.map,
    )
    return checkpoint if mmproj is None else _with_tower(checkpoint, Mmproj(mmproj), config_dict, vocabulary)


def gguf_processor(path: Path, mmproj: Path) -> ProcessorMixin:
    _, file, vocabulary, config_dict = _read_language_model(path)
    tower = read_tower(Mmproj(mmproj), path, config_dict, vocabulary)
    return build_processor(mmproj, tower.processor, tokenizer_of(file.metadata, tower.special_tokens), hears=False)


def _read_language_model(path: Path) -> tuple[Family, ModelFile, Vocabulary, ConfigDict]:
    metadata, tensors = from_ollama(path, *index_gguf(path))
    family = _family(metadata)
    token_ids = _token_ids(vocabulary := Vocabulary(metadata))

    file = _language_model(metadata, tensors, family)
    config_dict = {"model_type": family.model_types[0], **token_ids} | family.read(file)
    check_unread_keys(metadata, config_dict)
    if config_dict["model_type"] not in CONFIG_MAPPING:
        raise metadata.error(f"architecture {metadata.architecture!r} needs a newer version of transformers")
    return family, file, vocabulary, config_dict


def _outer_settings(model_type: str, text: ConfigDict) -> ConfigDict:
    return {"model_type": model_type, "tie_word_embeddings": text["tie_word_embeddings"], "text_config": text}


def _with_tower(text: Checkpoint, file: Mmproj, text_settings: ConfigDict, vocabulary: Vocabulary) -> Checkpoint:
    tower, path = read_tower(file, text.path, text_settings, vocabulary), file.metadata.path
    if strays := sorted(file.tensors.keys() - tower.names.values()):  # They could hide the language model's.
        raise file.metadata.error(f"it has left-over tensors: {abridged(list(map(repr, strays)), 8)}")
    settings = _outer_settings(tower.model_type, text_settings | tower.text_settings) | tower.settings
    config = model_config(path, settings)
    if file.has_audio:
        warn(f"{path} also holds an audio tower, which is left out: the model takes images and text, but no sound")

    def read(parameter: str, tensor: Stored, staging: Staging) -> Tensor:
        return tensor.read(staging) if parameter in tower.names else text.read(parameter, tensor, staging)

    return replace(
        text,
        config=config,
        tensors={**text.tensors, **file.tensors},
        tensor_name=lambda parameter: tower.names.get(parameter) or text.tensor_name(parameter),
        read=read,
        map=lambda parameter, tensor: None if parameter in tower.names else text.map(parameter, tensor),
        mmproj=path,
        processor=tower.processor,
        special_tokens=tower.special_tokens,
    )


def _family(metadata: Metadata) -> Family:
    if metadata.architecture not in FAMILIES:
        raise metadata.error(
            f"architecture {metadata.architecture!r} is not supported; these are: {', '.join(sorted(FAMILIES))}"
        )
    family = FAMILIES[metadata.architecture]
    if metadata.get("{arch}.attention.causal", bool, family.is_causal) != family.is_causal:
        kind = "bidirectional" if family.is_causal else "causal"
        raise metadata.error(f"{kind} attention ('{metadata.architecture}.attention.causal') is not supported")
    if metadata.raw("prism.hadamard.version") is not None:  # Nothing in the tensors would give that away.
        raise metadata.error("weights with a Hadamard rotation folded in are not supported")
    return family


def _language_model(metadata: Metadata, tensors: Mapping[str, StoredTensor], family: Family) -> ModelFile:
    """Passes over the towers, and the layers for multi-token prediction."""
    layers = metadata.size("{arch}.block_count")
    if layers > len(tensors):  # This comes before anything is made per layer, since billions would never end.
        raise metadata.error(f"it declares {layers} layers, but holds {len(tensors)} tensors")
    check_size(metadata.path, "num_hidden_layers", layers)
    unused = metadata.get("{arch}.nextn_predict_layers", int, 0) if family.has_mtp else 0
    if not 0 <= unused < layers:
        raise metadata.error(f"'{metadata.architecture}.nextn_predict_layers' is {unused}, of {layers} layers in all")
    metadata.unused_layers = unused
    skipped = (*_TOWERS, *(f"blk.{layer}." for layer in range(layers - unused, layers)))
    return ModelFile(
        metadata, {name: t for name, t in tensors.items() if not name.startswith(skipped)}, layers - unused
    )


def _token_ids(vocabulary: Vocabulary) -> ConfigDict:
    return {
        "bos_token_id": vocabulary.special_id("bos"),
        "eos_token_id": vocabulary.stop_ids() or None,
        "pad_token_id": vocabulary.special_id("padding"),
    }
