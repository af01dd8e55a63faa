"""Reads and writes llama.cpp's importance matrices. It reads both their formats, and writes the one in GGUF."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from gllm_ext._checkpoints import limits
from gllm_ext._checkpoints.gguf.reader import index_gguf
from gllm_ext._core.errors import FormatError
from gllm_ext._formats.info import format_info

_SUMS, _COUNTS = ".in_sum2", ".counts"


class Entry(NamedTuple):
    """Describes the inputs of a tensor's matrices, of which experts have one each."""

    sums: Tensor  # f32 `[matrices, columns]`, of squares
    counts: Tensor  # f32 `[matrices]`, of tokens


@dataclass(frozen=True)
class Imatrix:
    entries: Mapping[str, Entry]  # by tensor
    chunks: int = 0
    chunk_size: int = 0
    mtp_layers: int = 0  # So many of the last layers serve only multi-token prediction.


def read_imatrix(path: Path) -> Imatrix:
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
        file.seek(0)
        imatrix = _read_gguf(path) if is_gguf else _read_legacy(path, file)
    if not imatrix.entries:
        raise FormatError(f"{path} is not an importance matrix: it has no tensor whose name ends in {_SUMS}")
    for name, entry in imatrix.entries.items():
        if not all((values.isfinite() & (values >= 0)).all() for values in entry):
            raise FormatError(f"{path} is damaged: {name!r} holds NaN, infinity or a negative number")
    return imatrix


def write_imatrix(path: Path, imatrix: Imatrix) -> None:
    # The writer imports the gguf package, which `import gllm_ext` should not wait for.
    from gllm_ext._checkpoints.gguf.writer import OutgoingTensor, typed, write_gguf

    tensors = [
        OutgoingTensor(name + suffix, format_info("f32"), values.shape, partial(values.contiguous().view, torch.uint8))
        for name, entry in sorted(imatrix.entries.items())
        for suffix, values in ((_SUMS, entry.sums), (_COUNTS, entry.counts[:, None]))
    ]
    keys = {
        "general.type": "imatrix",
        "imatrix.datasets": ["calibration"],  # llama-quantize needs the key, and would copy a path into its output.
        "imatrix.chunk_count": imatrix.chunks,
        "imatrix.chunk_size": imatrix.chunk_size,
        "imatrix.n_layer_nextn": imatrix.mtp_layers or None,
    }
    write_gguf(path, "imatrix", typed(keys), tensors)


def _read_gguf(path: Path) -> Imatrix:
    metadata, tensors = index_gguf(path)
    entries = {}
    for name in (name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)):
        if (counts := tensors.get(name + _COUNTS)) is None or {tensors[name + _SUMS].type, counts.type} != {"f32"}:
            raise FormatError(f"{path} is damaged: {name!r} needs both sums and counts, in f32")
        sums, tokens = tensors[name + _SUMS].read(), counts.read().flatten()
        if not sums.numel() or not len(tokens) or sums.numel() % len(tokens):
            raise FormatError(f"{path} is damaged: {name!r} has {sums.numel()} sums for {len(tokens)} matrices")
        entries[name] = Entry(sums.view(len(tokens), -1), tokens)
    numbers = (metadata.get(f"imatrix.{key}") for key in ("chunk_count", "chunk_size", "n_layer_nextn"))
    return Imatrix(entries, *(number if type(number) is int and 0 <= number < 1 << 32 else 0 for number in numbers))


def _read_legacy(path: Path, file: BinaryIO) -> Imatrix:
    """This format runs all experts' means together, times a number of calls. Its chunks had 512 tokens as a rule."""
    size = path.stat().st_size

    def take(count: int) -> bytes:
        if not 0 < count <= size - file.tell():
            raise FormatError(f"{path} is not an importance matrix, or is truncated")
        return file.read(count)

    def number(limit: int = size) -> int:
        value: int = struct.unpack("<i", take(4))[0]
        if not 0 <= value <= limit:
            raise FormatError(f"{path} is not an importance matrix, or is damaged")
        return value

    entries = {}
    for _ in range(number(limits.MAX_TENSORS)):
        name, calls = take(number(limits.MAX_NAME_LENGTH)).decode(errors="replace"), number(1 << 31)
        sums = torch.frombuffer(bytearray(take(4 * number())), dtype=torch.float32)
        entries[name] = Entry(512 * sums[None], sums.new_full((1,), 512 * max(calls, 1)))
    return Imatrix(entries, number(1 << 31) if file.tell() < size else 0, 512)
