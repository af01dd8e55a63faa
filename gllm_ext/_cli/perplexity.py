"""Measure a model's perplexity on a text, and its distance from another model, as llama.cpp's llama-perplexity does."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gllm_ext._backends import backend_of
from gllm_ext._cli.options import add_model_arguments, check_tokens, load, positive_int, source_of
from gllm_ext._cli.text import CONTEXT, chunk_length, read_chunks
from gllm_ext._core.errors import Error
from gllm_ext._models.load import open_checkpoint, open_tokenizer
from gllm_ext._models.sources import Source

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from gllm_ext._models.checkpoint import Checkpoint

_SHORTEST_CHUNK = 3  # In a shorter chunk, no token of the second half has another after it.
# A batch reads all of the reference's layers once, and its logits are held until they have been compared.
_BATCH_TOKENS, _BATCH_LOGITS, _COMPARED_AT_ONCE = 4096, 1 << 26, 1 << 21


class _Mean:
    """Keeps only sums, so that memory does not grow with the text."""

    def __init__(self) -> None:
        self.count, self._sum, self._squares = 0, 0.0, 0.0

    def add(self, values: Tensor) -> None:
        values = values.cpu().double()
        self.count += len(values)
        self._sum += float(values.sum())
        self._squares += float(values.square().sum())

    @property
    def value(self) -> float:
        return self._sum / self.count

    @property
    def standard_error(self) -> float:
        return math.sqrt(max(self._squares / self.count - self.value**2, 0) / max(self.count - 1, 1))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("text_file", type=Path, metavar="TEXT_FILE", help="the text, in UTF-8")
    parser.add_argument(
        "--context", type=positive_int, default=CONTEXT, metavar="N", help="tokens in a chunk (default: %(default)s)"
    )
    parser.add_argument("--chunks", type=positive_int, metavar="N", help="stop after so many chunks (default: all)")
    parser.add_argument(
        "--against", metavar="REFERENCE", help="also measure the KL divergence from this model, and top-1 agreement"
    )
    parser.add_argument("--against-gguf-file", metavar="NAME", help="which GGUF file of REFERENCE to use")


def run(arguments: argparse.Namespace) -> None:
    if arguments.against is None and arguments.against_gguf_file is not None:
        raise ValueError("--against-gguf-file goes with --against")
    arguments.text_file.expanduser().open("rb").close()  # A missing text is reported before a model is fetched.
    tokenizer = open_tokenizer(source_of(arguments))
    chunks = read_chunks(arguments.text_file, tokenizer, arguments.context, arguments.chunks)
    count, length = chunks.shape
    if length < _SHORTEST_CHUNK:
        cause = f"the text has {length}" if length < arguments.context else f"--context is {length}"
        raise ValueError(f"a chunk needs at least {_SHORTEST_CHUNK} tokens, but {cause}")
    reference = None if arguments.against is None else _open_reference(arguments, tokenizer, chunks)
    model = load(arguments)
    check_tokens(model.config, chunks)
    chunk_length(model.config, length)

    from tqdm import tqdm

    chunks, loss, divergence, agreement = chunks.to(model.device), _Mean(), _Mean(), _Mean()
    expected = None if reference is None else _reference_logits(reference, model, chunks)
    for chunk in tqdm(chunks, desc="Scoring", unit="chunk", leave=False, disable=None):
        logits = _logits(model, chunk[None])[0]
        losses = F.cross_entropy(logits.float(), chunk[length // 2 + 1 :], reduction="none")
        if not losses.isfinite().all():
            raise Error("the model's logits hold NaN or infinity, so the text has no perplexity")
        loss.add(losses)
        if expected is not None:
            _compare(logits, next(expected), divergence, agreement)
    if not (perplexity := torch.tensor(loss.value, dtype=torch.float64).exp()).isfinite():
        raise Error(f"the perplexity is too large for a number: the mean loss is {loss.value:.4g}")
    print(f"Perplexity: {perplexity:.4f} ({loss.count} tokens scored; chunks: {count} of {length})")
    if reference is not None:
        print(f"KL divergence: {divergence.value:.6f} +/- {divergence.standard_error:.6f}")
        print(f"Top-1 agreement: {agreement.value:.3%} +/- {agreement.standard_error:.3%}")


def _open_reference(arguments: argparse.Namespace, tokenizer: PreTrainedTokenizerBase, chunks: Tensor) -> Checkpoint:
    source = Source(arguments.against, arguments.against_gguf_file)
    checkpoint = open_checkpoint(source)
    check_tokens(checkpoint.config, chunks)
    chunk_length(checkpoint.config, chunks.shape[1])
    theirs, ids = open_tokenizer(source), chunks.unique().tolist()
    for id, ours, other in zip(ids, *(each.convert_ids_to_tokens(ids) for each in (tokenizer, theirs)), strict=True):
        if ours != other:
            raise ValueError(f"{arguments.against} has another vocabulary: token {id} is {other!r}, and not {ours!r}")
    return checkpoint


def _reference_logits(checkpoint: Checkpoint, model: PreTrainedModel, chunks: Tensor) -> Iterator[Tensor]:
    """The reference is usually in floats, and may not fit in memory, so it is read a layer at a time."""
    from gllm_ext._models.streaming import StreamedModel

    reference = StreamedModel(checkpoint, model.device).model
    if not reference.can_generate():
        raise ValueError(f"{checkpoint.path} is a {type(reference).__name__}, which does not predict text")
    tokens = min(_BATCH_TOKENS, 2 * _BATCH_LOGITS // reference.config.get_text_config().vocab_size)
    for batch in chunks.split(max(tokens // chunks.shape[1], 1)):
        yield from _logits(reference, batch)


@torch.inference_mode()
def _logits(model: Any, chunks: Tensor) -> Tensor:
    """Returns the predictions made in the second half of each chunk, which has the first half for context."""
    kept = chunks.shape[1] - chunks.shape[1] // 2
    logits: Tensor = model(chunks, use_cache=False, logits_to_keep=kept).logits
    return logits[:, -kept:-1]  # Some architectures ignore logits_to_keep.


def _compare(logits: Tensor, expected: Tensor, divergence: _Mean, agreement: _Mean) -> None:
    if logits.shape != expected.shape:
        raise ValueError(f"the reference has {expected.shape[1]} tokens, but the model has {logits.shape[1]}")
    rows = max(_COMPARED_AT_ONCE // logits.shape[1], 1)
    for ours, theirs in zip(logits.split(rows), expected.split(rows), strict=True):
        log_q, log_p = (each.to(backend_of(each).WIDEST_FLOAT).log_softmax(1) for each in (ours, theirs))
        divergences = (log_p.exp() * (log_p - log_q)).where(~log_p.isneginf(), 0).sum(1)
        if not divergences.isfinite().all():
            raise Error("the logits of the model or of the reference hold NaN or infinity")
        divergence.add(divergences)
        agreement.add(ours.argmax(1) == theirs.argmax(1))
