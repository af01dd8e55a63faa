"""Quantize a checkpoint, a tensor at a time, into a GGUF file or a folder of safetensors."""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from gllm_ext._backends.devices import check_device
from gllm_ext._cli.options import (
    RECIPE_HELP,
    THREADS_HELP,
    add_source_arguments,
    exiting_on_kill,
    positive_int,
    source_of,
)
from gllm_ext._cli.terminal import printable
from gllm_ext._cli.text import add_calibration_arguments, bos_of, calibration_chunks, chunk_length
from gllm_ext._models.extra import require_extra
from gllm_ext._models.importance import Importance
from gllm_ext._models.load import open_checkpoint, open_tokenizer
from gllm_ext._nn.mixes import recipe_name

if TYPE_CHECKING:
    from gllm_ext._models.calibration.budget import Choice

# Sampling is slower than reading. With an importance matrix, the text serves only to compare formats.
_SAMPLED_CHUNKS, _SAMPLED_CHUNKS_WITH_IMATRIX = 32, 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("out", type=Path, metavar="OUT", help="a file that ends in .gguf, or else a folder")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--format", metavar="FORMAT", help=RECIPE_HELP)
    goal.add_argument(
        "--bits", type=_bits, metavar="B", help="choose the best formats for a file of B bits for each weight"
    )
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--calibration", type=Path, metavar="TEXT", help="a file of text to calibrate on, in UTF-8")
    data.add_argument("--imatrix", type=Path, metavar="FILE", help="an importance matrix, ours or llama.cpp's")
    add_calibration_arguments(parser)
    parser.add_argument(
        "--requantize", action="store_true", help="take a source that is quantized already, which adds to its error"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace OUT even if it is the source, or gllm_ext did not write it"
    )
    parser.add_argument("--threads", type=positive_int, metavar="N", help=THREADS_HELP)


def run(arguments: argparse.Namespace) -> None:
    if arguments.threads is not None:
        torch.set_num_threads(arguments.threads)
    start = time.perf_counter()
    with exiting_on_kill():
        formats = _quantize(arguments)
    counts = ", ".join(f"{count} of {format}" for format, count in Counter(formats).most_common())
    summary = f"Wrote {arguments.out} in {time.perf_counter() - start:.1f} s. Matrices: {counts}"
    print(printable(summary, sys.stderr), file=sys.stderr)


def _quantize(arguments: argparse.Namespace) -> list[str]:
    format = None if arguments.format is None else recipe_name(arguments.format)
    if format is not None and arguments.calibration is None and (arguments.chunks or arguments.context):
        raise ValueError("--chunks and --context go with --calibration or --bits")
    device = check_device(arguments.device)
    importance = None if arguments.imatrix is None else Importance.load(arguments.imatrix)
    require_extra()

    from gllm_ext._models.calibration.sampling import sampled_chunks
    from gllm_ext._models.quantize_checkpoint import Job

    checkpoint = open_checkpoint(source_of(arguments))
    job = Job(checkpoint, arguments.out.expanduser(), importance, device, arguments.requantize, arguments.overwrite)

    def text() -> torch.Tensor:
        tokenizer = open_tokenizer(source_of(arguments))
        if arguments.calibration is not None:
            return calibration_chunks(arguments.calibration, tokenizer, checkpoint.config, arguments)
        count = arguments.chunks or (_SAMPLED_CHUNKS if importance is None else _SAMPLED_CHUNKS_WITH_IMATRIX)
        length = chunk_length(checkpoint.config, arguments.context)
        return sampled_chunks(checkpoint, count, length, bos_of(tokenizer), device)

    if format is None:
        return job.to_size(arguments.bits, text, _print_table)
    return job.to_format(format, None if arguments.calibration is None else text())


def _print_table(choices: Mapping[str, Choice]) -> None:
    def row(name: str, format: str, size: int, divergence: float | None) -> tuple[str, ...]:
        return name, format, f"{size / 1e6:.2f}", "-" if divergence is None else f"{divergence:.6f}"

    total = sum(each.size for each in choices.values()), sum(each.divergence or 0 for each in choices.values())
    rows = [row(name, each.format, each.size, each.divergence) for name, each in choices.items()]
    rows = [("Matrix", "Format", "MB", "Estimated KL"), *rows, row("Total", "", *total)]
    width = max(len(name) for name, *_ in rows)
    for name, format, size, divergence in rows:
        print(printable(f"{name:{width}}  {format:7}  {size:>9}  {divergence:>12}", sys.stdout))
    sys.stdout.flush()


def _bits(text: str) -> float:
    try:
        bits = float(text)
    except ValueError:
        bits = math.nan
    if not 0 < bits <= 32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bits above 0 and at most 32")
    return bits
