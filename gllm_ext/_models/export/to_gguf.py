"""Writes a model as a GGUF file that llama.cpp runs. It is the inverse of `from_gguf`."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from gguf import GGML_QUANT_VERSION, LlamaFileType

from gllm_ext._checkpoints.atomic import replacing_file
from gllm_ext._checkpoints.gguf.header import TypedValue
from gllm_ext._checkpoints.gguf.writer import Entries, OutgoingTensor, typed, write_gguf
from gllm_ext._core.text import abridged
from gllm_ext._core.warn import warn
from gllm_ext._formats.info import format_info
from gllm_ext._models.export.contents import Contents
from gllm_ext._models.export.gguf_tensors import outgoing_tensors
from gllm_ext._models.export.gguf_tokenizer import with_tokenizer
from gllm_ext._models.gguf.architectures import EMBEDDING, FAMILIES, LANGUAGE_MODEL, OUTPUT, family_of
from gllm_ext._models.gguf.family import Family, ModelToSave
from gllm_ext._models.gguf.keys import is_descriptive
from gllm_ext._models.gguf.layout import Rule
from gllm_ext._nn.mixes import MIXES, Matrix, choose_formats

# These describe the source file, not the model.
_NOT_COPIED = ("general.architecture", "general.alignment", "split.")
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_FILE_TYPE_NAMES = {
    "q2_k_m": "q2_k",
    "q3_k": "q3_k_s",
    "q4_k": "q4_k_s",
    "q5_k": "q5_k_s",
    "iq4_xs_m": "iq4_xs",
    "iq4_nl_m": "iq4_nl",
}


def save_gguf(contents: Contents, path: Path, finish: Callable[[Path], None]) -> None:
    file = gguf_file_of(contents)
    with replacing_file(path) as temporary:
        write_gguf(temporary, *file)
        finish(temporary)


def gguf_file_of(contents: Contents) -> tuple[str, Entries, list[OutgoingTensor]]:
    """Returns the file's architecture, its metadata and its tensors, which are made only when they are written."""
    family = _family(contents)
    contents, name = _language_model(contents), family.architecture
    config, weights = contents.config, contents.weights
    model = ModelToSave(name, config, {key: w.shape for key, w in weights.items()}, lambda key: weights[key].read())
    keys, layout = family.write(model), family.layout(config)
    contents = replace(contents, weights={key: weights[key] for key in model.shapes})
    rules = layout.rules(config.num_hidden_layers)
    _check_names(contents, rules, name)
    tensors = [
        OutgoingTensor(key, format_info("f32"), values.shape, partial(values.view, torch.uint8))
        for key, values in model.tensors.items()
    ]
    tensors += outgoing_tensors(contents.weights, rules, layout.each_join(config.num_hidden_layers))

    copied = {key: entry for key, entry in contents.source_info.entries().items() if _is_copied(key, name)}
    entries = typed({"general.type": "model"}) | copied
    for key, value in keys.items():
        entries |= {f"{name}.{key}": value} if isinstance(value, TypedValue) else typed({f"{name}.{key}": value})
    if not family.is_causal and (pooling := contents.source_info.pooling) is not None:
        if pooling not in _POOLING_TYPES:
            warn(f"GGUF cannot record that embeddings are pooled by {pooling!r:.60}")
        entries |= typed({f"{name}.pooling_type": _POOLING_TYPES.get(pooling)})
    # The file has a token for each row of the output matrix. Only Inkling's embedding has more.
    output = next(weights[key] for key in (OUTPUT, *weights) if key in weights and _has_tokens(rules[key]))
    entries = with_tokenizer(entries, replace(contents, weights={EMBEDDING: output}))
    entries = _with_file_type(_with_name(entries, contents.source_info.name), contents, rules)
    return name, entries, tensors


def _family(contents: Contents) -> Family:
    if (family := family_of(contents.config)) is not None:
        return family
    known = sorted({model_type for family in FAMILIES.values() for model_type in family.model_types})
    raise ValueError(
        f"architecture {contents.config.model_type!r} cannot be saved as GGUF, so save to a folder instead; "
        f"these can: {', '.join(known)}"
    )


def _language_model(contents: Contents) -> Contents:
    """llama.cpp keeps the towers for images and sound in files of their own."""
    if (config := contents.config.get_text_config()) is contents.config:
        return contents
    weights = dict(contents.weights)
    if any(name.startswith(LANGUAGE_MODEL) for name in weights):
        kept = [name for name in weights if name.startswith((LANGUAGE_MODEL, "lm_head."))]
        weights = {name.replace(LANGUAGE_MODEL, "model."): weights[name] for name in kept}
        if others := sorted({".".join(name.split(".")[:2]) for name in contents.weights.keys() - kept}):
            warn(f"a GGUF file holds only the language model, and so not {abridged(others, 4)}; a folder holds all")
    config = copy.deepcopy(config)
    config.tie_word_embeddings = OUTPUT not in weights
    return replace(contents, config=config, weights=weights)


def _check_names(contents: Contents, rules: Mapping[str, Rule], architecture: str) -> None:
    if unknown := [name for name in contents.weights if name not in rules]:
        is_apart = unknown[0].rpartition(".")[0] in rules
        cause = ", since experts must share one format and one order of columns" if is_apart else ""
        raise ValueError(
            f"a GGUF file of {architecture} has no place for {abridged(unknown, 4)}{cause}; save to a folder instead"
        )


def _has_tokens(rule: Rule) -> bool:
    return rule.name in ("output.weight", "token_embd.weight")


def _is_copied(key: str, architecture: str) -> bool:
    """The architecture's keys come from the config alone, which may have changed since the source was read."""
    prefix, _, suffix = key.partition(".")
    return is_descriptive(suffix) if prefix == architecture else not key.startswith(_NOT_COPIED)


def _with_name(entries: Entries, name: str | None) -> Entries:
    """Names the model, unless llama.cpp would take it for Phi-3 by that name and fail for want of Phi-3's tokens."""
    tokens = entries["tokenizer.ggml.tokens"].value if "tokenizer.ggml.tokens" in entries else []
    if name and re.search("phi-?3", name.lower()) and not _PHI3_TOKENS.issubset(tokens):
        return entries
    return typed({"general.name": name}) | entries


def _with_file_type(entries: Entries, contents: Contents, rules: Mapping[str, Rule]) -> Entries:
    """Sets the label that llama.cpp and the hub show. The source's stays, unless the weights' formats changed."""
    entries = entries | typed({"general.quantization_version": GGML_QUANT_VERSION})
    formats = {weight.format for weight in contents.weights.values()}
    if "general.file_type" in entries and formats | {"f32"} == contents.source_info.types | {"f32"}:
        return entries
    recipe = _recipe(contents, rules)
    label = "ALL_F32" if recipe == "f32" else f"MOSTLY_{_FILE_TYPE_NAMES.get(recipe, recipe).upper()}"
    entries.pop("general.file_type", None)
    return entries | typed({"general.file_type": LlamaFileType.__members__.get(label)})


def _recipe(contents: Contents, rules: Mapping[str, Rule]) -> str:
    """Returns the mix that gives these formats, or else the format of most weights."""
    weights = {name: w for name, w in contents.weights.items() if len(w.shape) > 1 and not rules[name].f32}
    tied = [] if OUTPUT in weights else [OUTPUT]
    matrices = [Matrix([name, *tied] if name == EMBEDDING else [name], w.shape) for name, w in weights.items()]
    formats = {name: weight.format for name, weight in weights.items()}
    counts = Counter[str]()
    for weight in weights.values():
        counts[weight.format] += weight.count
    # Where rows fit none of its blocks, an I-quant's mix gives what IQ4_NL's does, which is then the truer name.
    mixes = (
        mix
        for mix in sorted(MIXES, key=lambda mix: format_info(MIXES[mix].base)._has_grid)
        for is_weighted in (False, True)
        if len(counts) > 1 and choose_formats(mix, matrices, contents.config, is_weighted=is_weighted) == formats
    )
    return next(mixes, counts.most_common(1)[0][0])
