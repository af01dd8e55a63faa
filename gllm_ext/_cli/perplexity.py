"""Measure a model's perplexity on a text, the way llama.cpp's llama-perplexity does."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from gllm_ext._cli.options import add_model_arguments, check_tokens, encode, load, positive_int
from gllm_ext._models import load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_SHORTEST_CHUNK = 3  # The first in which a token of the second half has another after it.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("text_file", type=Path, metavar="TEXT_FILE", help="the text, in UTF-8")
    parser.add_argument(
        "--context", type=positive_int, default=512, metavar="N", help="tokens in a chunk (default: %(default)s)"
    )
    parser.add_argument("--chunks", type=positive_int, metavar="N", help="stop after so many chunks (default: all)")


def run(arguments: argparse.Namespace) -> None:
    text = _read(arguments.text_file)
    tokenizer = load_tokenizer(arguments.source, gguf_file=arguments.gguf_file)
    chunks = _cut(tokenizer, text, arguments.context)[: arguments.chunks]
    model = load(arguments)
    check_tokens(model, chunks)
    count, length = chunks.shape
    if length > (context := model.config.max_position_embeddings):
        raise ValueError(f"chunks of {length} tokens exceed the model's context of {context}: lower --context")

    from tqdm import tqdm

    progress = tqdm(chunks.to(model.device), desc="Scoring", unit="chunk", leave=False, disable=None)
    losses = torch.cat([_losses(model, chunk) for chunk in progress])
    print(f"Perplexity: {losses.double().mean().exp():.4f} ({len(losses)} tokens scored; chunks: {count} of {length})")


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")  # A byte-order mark is no part of the text.
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error


def _cut(tokenizer: PreTrainedTokenizerBase, text: str, context: int) -> torch.Tensor:
    """As many whole chunks as the text fills, `[chunks, tokens]`. A short text is one short chunk."""
    ids = torch.tensor(encode(tokenizer, text))
    length = min(context, len(ids))
    if length < _SHORTEST_CHUNK:
        raise ValueError(
            f"a chunk needs at least {_SHORTEST_CHUNK} tokens, but the text has {len(ids)} and --context is {context}"
        )
    chunks = ids[: len(ids) // length * length].view(-1, length)
    if tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        chunks[:, 0] = tokenizer.bos_token_id
    return chunks


@torch.inference_mode()
def _losses(model: PreTrainedModel, chunk: torch.Tensor) -> torch.Tensor:
    """The loss of each prediction made in the second half, which has the first half for context."""
    middle = len(chunk) // 2
    logits = model(chunk[None], use_cache=False, logits_to_keep=len(chunk) - middle).logits[0]
    return F.cross_entropy(logits[:-1].float(), chunk[middle + 1 :], reduction="none")
