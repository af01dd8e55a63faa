"""Rebuilds a model's tokenizer from a GGUF file's metadata.

transformers has a converter too, but it passes over things that change token ids: SmolLM's splitting of digits, Qwen's
Unicode normalization, Llama 3's whole-word lookup, and whether a sentencepiece model starts with a space.
"""

import math
from itertools import islice
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from gllm_ext._checkpoints.gguf import index_gguf
from gllm_ext._errors import FormatError
from gllm_ext._models.blueprint import blame_file
from gllm_ext._models.metadata import Metadata
from gllm_ext._models.sources import VOCABULARY_FILES
from gllm_ext._models.splitting import SPLITTINGS, Splitting
from gllm_ext._models.tokenizer_files import check_template_names, safe_arguments
from gllm_ext._models.vocabulary import ADDED_TYPES, END_OF_TURN, TokenType, Vocabulary

MAX_MERGES = 1 << 21
SPACE = "\u2581"  # How sentencepiece writes one.
_PHI3_KEEPS_SPACE_AFTER = {"<unk>", "<s>", "<|endoftext|>"}


def folder_tokenizer(folder: Path, blamed: Path | None = None) -> PreTrainedTokenizerBase:
    """`blamed` is the folder that errors name, if this one is a copy."""
    # Given no vocabulary, transformers makes up an empty one.
    if not any((folder / name).is_file() for name in VOCABULARY_FILES):
        raise FormatError(f"{folder} holds no tokenizer: no tokenizer.json, tokenizer.model or vocab.json")
    with blame_file(blamed or folder, "tokenizer"):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, **safe_arguments(folder))
        if (folder / "tokenizer.json").is_file() and isinstance(tokenizer, PreTrainedTokenizerFast):
            # transformers puts its class's steps in place of the file's, and so loses SmolLM's splitting of digits.
            stated = Tokenizer.from_file(str(folder / "tokenizer.json"))
            for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
                setattr(tokenizer.backend_tokenizer, step, getattr(stated, step))
        tokenizer.decode(tokenizer("")["input_ids"])  # Some settings are looked at only on first use.
    if isinstance(tokenizer.chat_template, dict):
        check_template_names(blamed or folder, tokenizer.chat_template)
    return tokenizer


def gguf_tokenizer(path: Path) -> PreTrainedTokenizerBase:
    return tokenizer_of(Metadata(path, index_gguf(path)[0]))


def tokenizer_of(metadata: Metadata) -> PreTrainedTokenizerBase:
    vocabulary = Vocabulary(metadata)
    builders = {"llama": _sentencepiece, "gpt2": _byte_level}
    if not vocabulary.tokens:
        raise metadata.error("it holds no tokenizer")
    if vocabulary.kind not in builders:
        raise metadata.error(f"tokenizer model {vocabulary.kind!r} is not supported; these are: {', '.join(builders)}")

    with blame_file(metadata.path, "tokenizer"):
        backend, adds_bos = builders[vocabulary.kind](metadata, vocabulary)
        backend.add_tokens(_added_tokens(metadata, vocabulary))
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token=vocabulary.special_token("bos"),
            eos_token=vocabulary.special_token("eos"),
            unk_token=vocabulary.special_token("unknown"),
            pad_token=vocabulary.special_token("padding"),
            add_bos_token=metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos),
            add_eos_token=metadata.get("tokenizer.ggml.add_eos_token", bool, False),
            chat_template=_chat_templates(metadata),
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
        )


def _byte_level(metadata: Metadata, vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it starts a text with BOS if the file does not say."""
    name = metadata.get("tokenizer.ggml.pre", str, "default")
    if (splitting := SPLITTINGS.get(name)) is None:
        raise metadata.error(f"pre-tokenizer {name!r} is not supported; these are: {', '.join(SPLITTINGS)}")

    merges = [merge.partition(" ")[::2] for merge in metadata.array("tokenizer.ggml.merges", str)]
    if not merges:
        raise metadata.error("metadata key 'tokenizer.ggml.merges' is missing")
    tokenizer = Tokenizer(BPE(_ids(vocabulary), merges, ignore_merges=splitting.whole_words))
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, splitting.nfc):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = byte_level_splitter(splitting)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def byte_level_splitter(splitting: Splitting) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), behavior="isolated") for pattern in splitting.patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _sentencepiece(metadata: Metadata, vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it starts a text with BOS if the file does not say."""
    ids = _ids(vocabulary)
    merges = _merges_by_score(metadata, vocabulary, ids)
    unknown = vocabulary.special_token("unknown")
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))

    scheme = metadata.get("tokenizer.ggml.metaspace.prepend_scheme", str, None)
    adds_space = metadata.get("tokenizer.ggml.add_space_prefix", bool, scheme != "never")
    spell_spaces = normalizers.Replace(" ", SPACE)
    if not adds_space:
        tokenizer.normalizer = spell_spaces
    elif scheme in ("first", "always"):  # These add no space where there is one already.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), spell_spaces])

    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
    return tokenizer, True


def _merges_by_score(metadata: Metadata, vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """sentencepiece has no list of merges: it joins the leftmost neighbours that make the best-scoring token."""
    scores = metadata.array("tokenizer.ggml.scores", (float, int))
    if len(scores) != len(vocabulary.tokens):
        raise metadata.error(f"it has {len(vocabulary.tokens)} tokens, but {len(scores)} token scores")
    if any(map(math.isnan, scores)):
        raise metadata.error("a token's score is NaN")
    ranked = [(-scores[index], token) for token, index in ids.items() if vocabulary.types[index] == TokenType.NORMAL]
    # Converted without its sentencepiece model, a vocabulary has one score throughout, and only its order tells.
    if len({rank for rank, _ in ranked}) == 1:
        ranked = [(position, token) for position, (_, token) in enumerate(ranked)]

    # Scores tie in runs of spaces. There, the longer left part is the one that started further left.
    found = (
        (rank, -cut, cut - len(token), ids[token[:cut]], ids[token[cut:]])
        for rank, token in ranked
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    # A few long tokens that contain each other make a great many merges.
    if len(splits := list(islice(found, MAX_MERGES + 1))) > MAX_MERGES:
        raise metadata.error(f"its tokens make more than {MAX_MERGES} merges")
    return [(vocabulary.tokens[left], vocabulary.tokens[right]) for *_, left, right in sorted(splits)]


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(vocabulary.tokens)}


def _added_tokens(metadata: Metadata, vocabulary: Vocabulary) -> list[AddedToken]:
    # Phi-3's markers swallow the white space after them, which its files do not record.
    is_phi3 = metadata.architecture == "phi3" and vocabulary.kind == "llama"
    stop_ids = vocabulary.stop_ids()  # Some files mark their end of turn as ordinary text.
    return [
        AddedToken(
            token,
            special=token_type != TokenType.USER_DEFINED or token_id in stop_ids,
            normalized=False,
            rstrip=is_phi3 and token not in _PHI3_KEEPS_SPACE_AFTER,
        )
        for token_id, (token, token_type) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
        if token_type in ADDED_TYPES or token in END_OF_TURN
    ]


def _chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    default = metadata.get("tokenizer.chat_template", str, None)
    names = metadata.array("tokenizer.chat_templates", str)
    check_template_names(metadata.path, names)
    named = {name: metadata.require(f"tokenizer.chat_template.{name}", str) for name in names}
    if not named:
        return default
    return named if default is None else {"default": default, **named}
