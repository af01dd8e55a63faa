"""Run a model over a text, a layer at a time, and write an importance matrix that llama.cpp reads too."""

import argparse
import sys
import time
from pathlib import Path

import torch

from gllm_ext._backends.devices import check_device
from gllm_ext._checkpoints.atomic import scratch_folder
from gllm_ext._cli.options import THREADS_HELP, add_source_arguments, exiting_on_kill, positive_int, source_of
from gllm_ext._cli.terminal import printable
from gllm_ext._cli.text import add_calibration_arguments, calibration_chunks
from gllm_ext._models.importance import check_replaceable
from gllm_ext._models.load import open_checkpoint, open_tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("text", type=Path, metavar="TEXT", help="a file of calibration text, in UTF-8")
    parser.add_argument("out", type=Path, metavar="OUT", help="the imatrix file to write, such as imatrix.gguf")
    add_calibration_arguments(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace OUT even if it is no imatrix of gllm_ext's")
    parser.add_argument("--threads", type=positive_int, metavar="N", help=THREADS_HELP)


def run(arguments: argparse.Namespace) -> None:
    if arguments.threads is not None:
        torch.set_num_threads(arguments.threads)
    start, device, out = time.perf_counter(), check_device(arguments.device), arguments.out.expanduser()
    if out.is_dir():
        raise IsADirectoryError(f"{out} is a folder, where a file is to be written")
    check_replaceable(out, arguments.overwrite)
    tokenizer = open_tokenizer(source_of(arguments))
    checkpoint = open_checkpoint(source_of(arguments))
    chunks = calibration_chunks(arguments.text, tokenizer, checkpoint.config, arguments)

    from gllm_ext._models.calibration.checkpoints import importance_of_checkpoint

    with exiting_on_kill(), scratch_folder(out):  # A place that cannot be written is reported before the long run.
        importance_of_checkpoint(checkpoint, chunks, device).save(out, overwrite=arguments.overwrite)
    summary = f"Wrote {out} in {time.perf_counter() - start:.1f} s, from {chunks.numel()} tokens"
    print(printable(summary, sys.stderr), file=sys.stderr)
