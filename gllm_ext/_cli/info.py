"""Describe a checkpoint or, without one, this machine, the GPU kernels that matmuls get, and the formats."""

import argparse
import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch

from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.device import usable_gpus
from gllm_ext._backends.cuda.planner import ARCHITECTURES
from gllm_ext._backends.devices import DeviceInfo, device_info
from gllm_ext._backends.explain import explain, parse_arch
from gllm_ext._checkpoints.gguf.reader import index_gguf
from gllm_ext._checkpoints.json_files import read_json_object
from gllm_ext._checkpoints.safetensors.packed import index_packed
from gllm_ext._checkpoints.stored import Stored
from gllm_ext._cli.options import add_source_arguments, source_of
from gllm_ext._cli.terminal import printable
from gllm_ext._core.errors import CompilerError, Error
from gllm_ext._formats.info import formats
from gllm_ext._kernels.loader import cache_store, packaged_targets
from gllm_ext._models.sources import Source, locate

_VALUE_WIDTH = 70
_ITEMS_SHOWN = 6
_EXAMPLE = "q4_k", 14336, 4096  # a layer of Llama-8B
_TOKEN_COUNTS = (1, 4, 16, 64, 128, 512, 4096)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, is_optional=True)
    parser.add_argument("--arch", metavar="SM", help="show which kernels a GPU such as sm_90 or metal would run")


def run(arguments: argparse.Namespace) -> None:
    picks_file = arguments.gguf_file is not None or arguments.revision is not None
    if arguments.arch is not None:
        if arguments.source is not None or picks_file:
            raise ValueError("--arch describes a GPU, and takes no SOURCE")
        _describe_plans(arguments.arch)
    elif arguments.source is not None:
        _describe_checkpoint(source_of(arguments))
    elif picks_file:
        raise ValueError("--gguf-file or --revision needs a SOURCE to look in")
    else:
        _describe_machine()


def _describe_machine() -> None:
    device = device_info()
    _print_section(
        "Machine",
        {
            "torch": torch.__version__,
            "device": device.name,
            "kernels in use": device.capability,
            "kernels built in": " ".join(device.architectures),
            "threads": str(torch.get_num_threads()),
            "memory": _memory(device),
        },
    )
    if torch.backends.mps.is_available():
        gpu = device_info("mps")
        _print_section("Metal", {"mps": f"{gpu.name}, {_memory(gpu)}"})
        _describe_plans(gpu.capability)
    else:
        _print_section("CUDA", gpus := _describe_gpus())
        if "not available" in gpus:
            _describe_every_architecture()
        else:
            _describe_plans(None)
    _print_section(
        "Formats",
        {
            name: f"{info.bits_per_weight:5.2f} bits per weight, {'read and write' if info.writable else 'read'}"
            for name, info in formats().items()
        },
    )


def _describe_gpus() -> dict[str, str]:
    rows = {"kernels built in": " ".join(packaged_targets()) or "none"}
    with contextlib.suppress(OSError):
        rows["kernel cache"] = str(cache_store().folder)
    try:
        for device in usable_gpus():
            gpu = device_info(device)
            rows[str(device)] = f"{gpu.name}, {gpu.capability}, {_memory(gpu)}, {_compiler(gpu)}"
    except Error as error:
        rows["not available"] = str(error)
    return rows


def _compiler(gpu: DeviceInfo) -> str:
    try:
        return cuda.loader().compiler(parse_arch(gpu.capability)).identity
    except CompilerError as error:
        return str(error)


def _describe_plans(arch: str | None) -> None:
    format, rows, columns = _EXAMPLE
    plans = {tokens: explain(format, tokens, rows, columns, arch=arch) for tokens in _TOKEN_COUNTS}
    title = f"Kernels on {next(iter(plans.values())).arch}, for {rows}x{columns} of {format} in f16"
    _print_section(title, {f"{tokens} token{'s' * (tokens > 1)}": str(plan) for tokens, plan in plans.items()})


def _describe_every_architecture() -> None:
    format, rows, columns = _EXAMPLE
    plans = {}
    for sm in ARCHITECTURES:
        try:
            plans[f"sm_{sm}"] = str(explain(format, 32, rows, columns, arch=f"sm_{sm}"))
        except ValueError as error:  # The environment forces a kind of kernel that this GPU lacks.
            plans[f"sm_{sm}"] = str(error)
    _print_section(f"Kernels for 32 tokens by {rows}x{columns} of {format} in f16 (--arch shows more)", plans)


def _memory(device: DeviceInfo) -> str:
    return f"{device.free_memory / 1e9:.1f} GB free of {device.total_memory / 1e9:.1f} GB"


def _describe_checkpoint(source: Source) -> None:
    path = locate(source)
    tensors: Mapping[str, Stored]
    if path.is_dir():
        metadata, tensors = read_json_object(path / "config.json"), index_packed(path)
    else:
        metadata, tensors = index_gguf(path)
    _print_section("Metadata", {key: _abridge(value) for key, value in metadata.items()})

    by_type = defaultdict(list)
    for tensor in tensors.values():
        by_type[tensor.type].append(tensor)
    totals = {name: _totals(group) for name, group in sorted(by_type.items())}
    _print_section("Tensors", totals | {"total": _totals(tensors.values())})


def _totals(tensors: Collection[Stored]) -> str:
    weights = sum(math.prod(tensor.shape) for tensor in tensors)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    bits = 8 * nbytes / max(weights, 1)
    return f"{len(tensors):5} tensors {weights:16,} weights {nbytes / 1e6:10.1f} MB {bits:6.2f} bits per weight"


def _abridge(value: object) -> str:
    if isinstance(value, list) and len(value) > _ITEMS_SHOWN:
        value = f"{len(value)} items: {', '.join(map(repr, value[:_ITEMS_SHOWN]))}, ..."
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _VALUE_WIDTH else f"{text[:_VALUE_WIDTH]}..."


def _print_section(title: str, rows: Mapping[str, str]) -> None:
    print(title)
    width = min(max(map(len, rows), default=0), _VALUE_WIDTH)
    for label, text in rows.items():
        # A line break in a key or value could pass for another row.
        print(printable(f"  {label:{width}}  {text}".replace("\n", r"\n"), sys.stdout))
