"""Rebuilds a model's tokenizer from a GGUF file's metadata.

transformers has a converter too, but it passes over things that change token ids: SmolLM's splitting of digits, Qwen's
Unicode normalization, Llama 3's whole-word lookup, and whether a sentencepiece model starts with a space.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from gllm_ext._checkpoints.gguf.reader import index_gguf
from gllm_ext._models.checkpoint import blame_file
from gllm_ext._models.gguf.metadata import Metadata
from gllm_ext._models.tokenizer.backends import backend_of, pre_tokenizer_spec
from gllm_ext._models.tokenizer.chat_templates import by_name, set_added_tokens, start_chats_with_bos, usable_templates
from gllm_ext._models.tokenizer.files import check_template_names
from gllm_ext._models.tokenizer.markers import TokenType, corrected_types
from gllm_ext._models.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from gllm_ext._models.tokenizer.vocabulary import OWN_KEYS, ROLES, Vocabulary

MATCHING_FLAGS = ("lstrip", "rstrip", "single_word")
# These are matched whole, before any merge.
_ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_PHI3_KEEPS_SPACE_AFTER = {"<unk>", "<s>", "<|endoftext|>"}


def gguf_tokenizer(path: Path) -> PreTrainedTokenizerBase:
    return tokenizer_of(Metadata(path, index_gguf(path)[0]))


def tokenizer_of(metadata: Metadata, special_tokens: Mapping[str, str] | None = None) -> PreTrainedTokenizerBase:
    """`special_tokens` names those that a processor asks its tokenizer for, such as `image_token`."""
    vocabulary = Vocabulary(metadata)
    if not vocabulary.tokens:
        raise metadata.error("it holds no tokenizer")

    with blame_file(metadata.path, "tokenizer"):
        backend = backend_of(metadata, vocabulary)
        bos, eos = _adds_bos_and_eos(metadata, vocabulary)
        named = {attribute: vocabulary.special_token(role) for role, attribute in ROLES.items()}
        settings: dict[str, Any] = {"model_input_names": ["input_ids", "attention_mask"]}
        if is_encoder := bool(bos and eos and named["bos_token"] and named["sep_token"]):
            named["cls_token"] = named["bos_token"]
            backend.post_processor = _encoder_processor(vocabulary)
            settings["model_max_length"] = metadata.get("{arch}.context_length", int, None)
        if special_tokens:
            settings["extra_special_tokens"] = dict(special_tokens)
        if vocabulary.kind == "bert":
            settings["model_input_names"].insert(1, "token_type_ids")

        templates = _chat_templates(metadata)
        added = _added_tokens(metadata, vocabulary, by_name(templates), is_encoder)
        backend.add_tokens(list(added.values()))
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend,
            **{attribute: token for attribute, token in named.items() if token in added},
            chat_template=templates,
            clean_up_tokenization_spaces=metadata.get("tokenizer.ggml.clean_spaces", bool, False),
            **settings,
        )
        # Some files pad with an ordinary token such as "!", which the constructor would cut out of every text.
        for attribute, token in named.items():
            if token and token not in added:
                setattr(tokenizer, attribute, token)
        if not is_encoder:
            set_added_tokens(tokenizer, bos=bos, eos=eos)
    start_chats_with_bos(tokenizer)
    return tokenizer


def _adds_bos_and_eos(metadata: Metadata, vocabulary: Vocabulary) -> tuple[bool, bool]:
    """The defaults are llama.cpp's, and so are the cases in which the file's own keys do not count."""
    if vocabulary.kind == "bert":
        return True, True
    spec = pre_tokenizer_spec(metadata, vocabulary) if vocabulary.kind in ("gpt2", "gemma4") else None
    bos = metadata.get("tokenizer.ggml.add_bos_token", bool, spec.adds_bos if spec else vocabulary.kind == "llama")
    eos = metadata.get("tokenizer.ggml.add_eos_token", bool, vocabulary.kind == "t5")
    return bos or spec is PRE_TOKENIZERS["gemma4"], eos  # Gemma 4's first files wrongly turn BOS off.


def _encoder_processor(vocabulary: Vocabulary) -> processors.PostProcessor:
    """An encoder also takes a pair of texts. RoBERTa and its kin put two separators between them, and BERT one."""
    first, separator = (vocabulary.special_id(role) or 0 for role in ("bos", "seperator"))
    last = vocabulary.special_id("eos")
    if last is None or vocabulary.kind == "bert":
        last = separator
    # The template gives the tokens by names of its own, since their text could hold a space or a colon.
    return processors.TemplateProcessing(
        single="first $A last",
        pair="first $A last separator $B last"
        if vocabulary.tokens[separator] == "</s>"
        else "first $A separator $B:1 last:1",
        special_tokens=[
            {"id": name, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]}
            for name, token_id in {"first": first, "separator": separator, "last": last}.items()
        ],
    )


def _added_tokens(
    metadata: Metadata, vocabulary: Vocabulary, templates: dict[str, str], is_encoder: bool
) -> dict[str, AddedToken]:
    named = map(vocabulary.special_token, ("bos", "eos"))
    corrected = corrected_types(vocabulary.type_of, named, templates.values(), vocabulary.stated_stops())
    types = {token: kind for token, kind in (vocabulary.type_of | corrected).items() if kind in _ADDED_TYPES}

    flagged = {}
    for flag in MATCHING_FLAGS:
        ids = set(metadata.array(f"{OWN_KEYS}.{flag}_ids", int))
        flagged[flag] = {token for token_id, token in enumerate(vocabulary.tokens) if token_id in ids}
    if metadata.raw(f"{OWN_KEYS}.rstrip_ids") is None and _is_phi3(metadata, vocabulary):
        flagged["rstrip"] = types.keys() - _PHI3_KEEPS_SPACE_AFTER  # Its files do not record this.
    if is_encoder and vocabulary.kind != "bert" and not flagged["lstrip"]:
        flagged["lstrip"] = {vocabulary.special_token("mask") or "<mask>"}  # It stands for a word and its space.
    return {
        token: AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=kind == TokenType.USER_DEFINED and vocabulary.kind == "bert",
            **{flag: token in tokens for flag, tokens in flagged.items()},
        )
        for token, kind in types.items()
    }


def _is_phi3(metadata: Metadata, vocabulary: Vocabulary) -> bool:
    """llama.cpp goes by the name, which also finds a Phi-3 recast as a Llama, but misses a renamed one."""
    is_named = re.search("phi-?3", str(metadata.raw("general.name")).lower()) and "<|endoftext|>" in vocabulary.type_of
    return vocabulary.kind == "llama" and (metadata.architecture == "phi3" or bool(is_named))


def _chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    names = metadata.array("tokenizer.chat_templates", str)
    check_template_names(metadata.path, names)
    templates = {name: metadata.require(f"tokenizer.chat_template.{name}", str) for name in names}
    # llama.cpp finds these two whether or not they are listed.
    for name, key in {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}.items():
        if template := metadata.get(key, str, ""):
            templates[name] = template
    return usable_templates(metadata.path, templates)
