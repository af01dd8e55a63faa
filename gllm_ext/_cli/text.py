"""Reads a text file as chunks of tokens, the way llama.cpp's llama-perplexity and llama-imatrix do."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import torch

from gllm_ext._cli.options import check_tokens, context_length, encode, positive_int

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

CONTEXT = 512
_CALIBRATION_TOKENS = 1 << 15
_FIRST_READ = 1 << 14  # characters


def add_calibration_arguments(parser: argparse.ArgumentParser) -> None:
    context_help = f"tokens in a chunk of the text (default: {CONTEXT}, or the model's context if that is less)"
    parser.add_argument("--context", type=positive_int, metavar="N", help=context_help)
    chunks_help = f"use only the first N chunks (default: those that hold {_CALIBRATION_TOKENS} tokens)"
    parser.add_argument("--chunks", type=positive_int, metavar="N", help=chunks_help)
    parser.add_argument("--device", default="cpu", help="where to run the model (default: %(default)s)")


def chunk_length(config: PreTrainedConfig, asked: int | None) -> int:
    context = context_length(config)
    if asked is not None and asked > context:
        raise ValueError(f"chunks of {asked} tokens exceed the model's context of {context}: lower --context")
    return asked or min(CONTEXT, context)


def calibration_chunks(
    path: Path, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, arguments: argparse.Namespace
) -> torch.Tensor:
    length = chunk_length(config, arguments.context)
    chunks = read_chunks(path, tokenizer, length, arguments.chunks or max(_CALIBRATION_TOKENS // length, 1))
    if chunks.shape[1] <= len(bos_of(tokenizer)):
        raise ValueError(f"the calibration text {path} is empty")
    if chunks.shape[1] < length:
        raise ValueError(
            f"the calibration text {path} is too short: it has {chunks.shape[1]} tokens, and one chunk takes {length}"
        )
    check_tokens(config, chunks)
    return chunks


def bos_of(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    from gllm_ext._models.tokenizer.chat_templates import added_ids

    return added_ids(tokenizer)[0][:1]


def read_chunks(path: Path, tokenizer: PreTrainedTokenizerBase, context: int, count: int | None) -> torch.Tensor:
    """Returns `[chunks, tokens]`, with up to `count` whole chunks. A short text is one short chunk."""
    bos = bos_of(tokenizer)
    try:
        # A byte-order mark is no part of the text.
        with path.expanduser().open(encoding="utf-8-sig", newline="") as file:
            ids = torch.tensor(bos + _read_tokens(tokenizer, file, context, count), dtype=torch.int64)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    chunks = ids[None] if len(ids) < context else ids[: len(ids) // context * context].view(-1, context)[:count]
    if bos:
        chunks[:, 0] = bos[0]
    return chunks


def _read_tokens(tokenizer: PreTrainedTokenizerBase, file: TextIO, context: int, count: int | None) -> list[int]:
    """Returns the text's tokens, or enough of the first ones for `count` chunks."""

    def tokens(text: str) -> list[int]:
        # As for llama-perplexity, what spells a control token is plain text, but user-defined tokens are matched.
        return encode(tokenizer, text, add_special_tokens=False, split_special_tokens=True)

    text, earlier = file.read(-1 if count is None else _FIRST_READ), None
    while count is not None and (more := file.read(len(text))):
        # The tokens near a cut depend on what follows, so they count once twice the text leaves them as they are.
        ids = tokens(text)[: count * context]
        if ids == earlier and len(ids) == count * context:
            return ids
        text, earlier = text + more, ids
    # llama-perplexity drops the file's last newline. It refuses a short text, which is therefore scored whole.
    ids = tokens(text.removesuffix("\n"))
    return ids if len(ids) >= context else tokens(text)
