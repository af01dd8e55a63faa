"""Defines the options that say which model to run, and how."""

from __future__ import annotations

import argparse
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from gllm_ext._core.errors import FormatError
from gllm_ext._core.options import PRECISIONS
from gllm_ext._models.load import load_model
from gllm_ext._models.sources import Source

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

RECIPE_HELP = "a format such as q8_0, or a mix such as q4_k_m"
PRECISION_HELP = f"of activations: {', '.join(PRECISIONS)} (default: %(default)s)"
THREADS_HELP = "CPU threads (default: torch's)"


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_source_arguments(parser: argparse.ArgumentParser, *, is_optional: bool = False) -> None:
    kinds = "a GGUF file, a folder or a Hugging Face hub id, which may end in a tag, as in owner/repo:Q4_K_M"
    parser.add_argument("source", nargs="?" if is_optional else None, metavar="SOURCE", help=kinds)
    parser.add_argument("--gguf-file", metavar="NAME", help="which GGUF file of a folder or hub repository to use")
    parser.add_argument("--revision", metavar="REV", help="a branch, a tag or a commit of a hub repository")


def source_of(arguments: argparse.Namespace) -> Source:
    return Source(arguments.source, arguments.gguf_file, arguments.revision)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    group = parser.add_argument_group("model")
    group.add_argument("--quantize", metavar="FORMAT", help=f"quantize a float checkpoint to {RECIPE_HELP}")
    group.add_argument("--adapter", metavar="ADAPTER", help="a PEFT folder or hub id, or a GGUF LoRA")
    group.add_argument("--device", default="cpu", help="where to run (default: %(default)s)")
    group.add_argument("--precision", default="auto", help=PRECISION_HELP)
    group.add_argument("--threads", type=positive_int, metavar="N", help=THREADS_HELP)


def load(arguments: argparse.Namespace) -> PreTrainedModel:
    if arguments.threads is not None:
        torch.set_num_threads(arguments.threads)
    start = time.perf_counter()
    model = load_model(
        arguments.source,
        gguf_file=arguments.gguf_file,
        revision=arguments.revision,
        quantize=arguments.quantize,
        adapter=arguments.adapter,
        device=arguments.device,
        precision=arguments.precision,
        progress=True,
    )
    if arguments.adapter is not None:
        from gllm_ext._models.decoding.session import unwrapped

        model = unwrapped(model)
    if not model.can_generate():
        raise ValueError(f"{arguments.source} is a {type(model).__name__}, which does not predict text")
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"Loaded {size / 1e9:.2f} GB of weights in {time.perf_counter() - start:.1f} s", file=sys.stderr)
    return model


@contextmanager
def exiting_on_kill() -> Iterator[None]:
    """By default `kill` ends Python on the spot, which would leave temporary files behind."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def encode(tokenizer: PreTrainedTokenizerBase, text: str, **options: Any) -> list[int]:
    try:
        return list(tokenizer.encode(text, verbose=False, **options))
    except Exception as error:  # The tokenizers package has no narrower type, as for a missing unknown token.
        raise FormatError(f"the model's tokenizer failed on the text: {error}") from error


def context_length(config: PreTrainedConfig) -> int:
    """A model without positions, such as Mamba, has no limit."""
    length: int = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return length if length > 0 else sys.maxsize


def check_tokens(config: PreTrainedConfig, ids: torch.Tensor) -> None:
    if (highest := int(ids.max())) >= (count := config.get_text_config().vocab_size):
        raise FormatError(f"the tokenizer does not fit the model: it gave token {highest}, but the model has {count}")
