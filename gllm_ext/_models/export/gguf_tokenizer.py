"""Copies or builds the tokenizer's keys of a GGUF file, and records the model's stop tokens in them."""

from pathlib import Path

from gllm_ext._checkpoints.gguf.writer import Entries, typed
from gllm_ext._core.warn import warn
from gllm_ext._models.export.contents import Contents
from gllm_ext._models.export.gguf_vocabulary import vocabulary_of
from gllm_ext._models.gguf.architectures import EMBEDDING
from gllm_ext._models.gguf.metadata import Metadata
from gllm_ext._models.tokenizer.chat_templates import BYTE_ORDER_MARK
from gllm_ext._models.tokenizer.stop_tokens import as_ids, removed_stops
from gllm_ext._models.tokenizer.vocabulary import OWN_KEYS, SUPPRESSED, Vocabulary

_EOS, _TEMPLATES = "tokenizer.ggml.eos_token_id", "tokenizer.chat_template"


def with_tokenizer(entries: Entries, contents: Contents) -> Entries:
    """`entries` hold the keys of a GGUF source, if there was one."""
    size, config = contents.weights[EMBEDDING].shape[0], contents.config.get_text_config()
    if contents.tokenizer is not None or "tokenizer.ggml.model" not in entries:
        tokenizer = contents.source_info.tokenizer() if contents.tokenizer is None else contents.tokenizer
        if tokenizer is None:
            warn("the model has no tokenizer, so the file cannot be given text; pass tokenizer=")
            entries = entries | typed({"tokenizer.ggml.model": "none"})
        else:
            source_name = _metadata(entries).get("tokenizer.ggml.pre", str, None)
            entries = {key: entry for key, entry in entries.items() if not key.startswith("tokenizer.")}
            entries |= typed(vocabulary_of(tokenizer, size, config.model_type, source_name))
    # llama.cpp takes the size of BERT's embedding of token types from this key.
    entries = entries | typed({"tokenizer.ggml.token_type_count": getattr(config, "type_vocab_size", None)})
    entries = entries | typed({key: text.replace(BYTE_ORDER_MARK, "") for key, text in _templates(entries).items()})

    # A token beyond the embedding is never generated.
    stops = [stop for stop in dict.fromkeys(as_ids(contents.generation_config.eos_token_id)) if 0 <= stop < size]
    suppressed = [n for n in as_ids(contents.generation_config.suppress_tokens) if 0 <= n < size]
    entries = _replaced(entries, SUPPRESSED, suppressed)
    if "tokenizer.ggml.tokens" not in entries:
        return _replaced(entries, f"{OWN_KEYS}.stop_ids", stops)
    removed = removed_stops(contents.generation_config)
    entries = _with_stops(_without_stops(entries, removed, stops), stops)

    vocabulary = _vocabulary(entries)
    kept = [stop for stop in vocabulary.llama_cpp_stop_ids() if stop in removed]
    if kept:
        names = _listed(vocabulary, kept)
        warn(f"llama.cpp will still stop at {names}, though eos_token_id no longer lists them")
    return _replaced(entries, f"{OWN_KEYS}.removed_stop_ids", kept)


def _without_stops(entries: Entries, removed: list[int], stops: list[int]) -> Entries:
    entries = _replaced(entries, f"{OWN_KEYS}.removed_stop_ids", [])
    if not removed:
        return entries
    # The end token must stay if it is also written into prompts.
    is_written = any("eos_token" in text for text in _templates(entries).values())
    is_written |= bool(_metadata(entries).raw("tokenizer.ggml.add_eos_token"))
    for role, stop in _vocabulary(entries).stated_stops().items():
        if stop in removed and role in ("eot", "eom"):
            del entries[f"tokenizer.ggml.{role}_token_id"]
        elif stop in removed and role == "eos" and stops and not is_written:
            entries |= typed({_EOS: stops[0]})
    listed = _metadata(entries).array(f"{_EOS}s", int)
    return _replaced(entries, f"{_EOS}s", [stop for stop in listed if stop not in removed])


def _with_stops(entries: Entries, stops: list[int]) -> Entries:
    vocabulary = _vocabulary(entries)
    stated, known = vocabulary.stated_stops(), vocabulary.stop_ids()
    # Given no EOS, llama.cpp stops a byte-level model at token 11, which is often a comma.
    first = next((stop for stop in stops[:1] if stop not in known or vocabulary.kind == "gpt2"), None)
    if "eos" not in stated and first is not None and first < len(vocabulary.tokens):
        return _with_stops(entries | typed({_EOS: first}), stops)

    # Readers know the usual ends of a turn by their text, so a key that names one of those is free as well.
    keys = {role: f"tokenizer.ggml.{role}_token_id" for role in ("eot", "eom")}
    implied = _vocabulary({key: entry for key, entry in entries.items() if key not in keys.values()}).stop_ids()
    free = sorted((role for role in keys if role not in stated or stated[role] in implied), key=stated.__contains__)
    missing = [stop for stop in stops if stop not in known]
    if len(missing) > len(free) or max(missing, default=0) >= len(vocabulary.tokens):
        raise ValueError(
            f"GGUF cannot record the stop tokens {_listed(vocabulary, missing)} of generation_config.eos_token_id: "
            f"it has keys left for {len(free)} tokens of its vocabulary; save to a folder instead"
        )
    return entries | typed({keys[role]: stop for role, stop in zip(free, missing, strict=False)})


def _templates(entries: Entries) -> dict[str, str]:
    return {
        key: entry.value for key, entry in entries.items() if key.startswith(_TEMPLATES) and type(entry.value) is str
    }


def _replaced(entries: Entries, key: str, ids: list[int]) -> Entries:
    return {name: entry for name, entry in entries.items() if name != key} | typed({key: ids})


def _metadata(entries: Entries) -> Metadata:
    return Metadata(Path(), {key: entry.value for key, entry in entries.items()} | {"general.architecture": ""})


def _vocabulary(entries: Entries) -> Vocabulary:
    return Vocabulary(_metadata(entries))


def _listed(vocabulary: Vocabulary, ids: list[int]) -> str:
    return ", ".join(f"{n} ({vocabulary.tokens[n]!r})" if n < len(vocabulary.tokens) else str(n) for n in ids)
