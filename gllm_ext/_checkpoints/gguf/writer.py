"""Writes a GGUF file a tensor at a time."""

import hashlib
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter
from torch import Tensor

from gllm_ext._checkpoints.gguf.header import TypedValue
from gllm_ext._formats.info import FormatInfo

Entries = dict[str, TypedValue]

SIGNATURE_KEY = "gllm_ext.signature"
_UNSIGNED = hashlib.sha256(SIGNATURE_KEY.encode()).hexdigest()  # It keeps the signature's place in the header.
# Text that was read with this error handler is written with the bytes that it had, even if they are not UTF-8.
LOSSLESS = "surrogateescape"

_TYPES = {bool: GGUFValueType.BOOL, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}


@dataclass(frozen=True)
class OutgoingTensor:
    name: str
    format: FormatInfo
    shape: Sequence[int]
    blocks: Callable[[], Tensor]  # uint8, on the CPU

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.format.row_bytes(self.shape[-1])


def signature_of(header: bytes, signature: str) -> str:
    """Marks a file as ours, by a hash of all that precedes its tensors. `signature` is the one that `header` holds.

    A constant would not do, since llama-quantize and metadata editors keep every key of their input.
    """
    return hashlib.sha256(header.replace(signature.encode(), b"")).hexdigest()


def write_gguf(path: Path, architecture: str, entries: Entries, tensors: Sequence[OutgoingTensor]) -> None:
    writer = _write_header(path, architecture, entries, tensors)
    # The writer would pass the data to numpy, whose errors do not say that the disk is full.
    with path.open("r+b") as file:
        writer.write_padding(file, file.seek(0, os.SEEK_END))
        file.seek(0)
        header = file.read()
        file.seek(0)
        file.write(header.replace(_UNSIGNED.encode(), signature_of(header, _UNSIGNED).encode()))
        for tensor in tensors:
            file.write(tensor.blocks().contiguous().numpy().data)
            writer.write_padding(file, tensor.nbytes)


def gguf_size(architecture: str, entries: Entries, tensors: Sequence[OutgoingTensor]) -> int:
    """Returns the size of the file that `write_gguf` would write. No tensor is made."""
    with tempfile.TemporaryDirectory() as folder:
        writer = _write_header(header := Path(folder) / "header", architecture, entries, tensors)
        sizes = header.stat().st_size, *(tensor.nbytes for tensor in tensors)
    return sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes)


def _write_header(path: Path, architecture: str, entries: Entries, tensors: Sequence[OutgoingTensor]) -> GGUFWriter:
    writer = GGUFWriter(path, architecture)
    for key, entry in (entries | typed({SIGNATURE_KEY: _UNSIGNED})).items():
        item_type = None if entry.item_type is None else GGUFValueType(entry.item_type)
        writer.add_key_value(key, _encoded(entry.value), GGUFValueType(entry.type), item_type)
    for tensor in tensors:
        # The type is passed as a bare number, since the gguf package does not know ggml's newest types.
        ggml_type = cast(GGMLQuantizationType, tensor.format.ggml_type)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, ggml_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return writer


def typed(values: Mapping[str, Any]) -> Entries:
    """Gives values the types that llama.cpp expects of most keys. None and empty lists are left out."""

    def entry(value: Any) -> TypedValue:
        if isinstance(value, list):
            return TypedValue(value, GGUFValueType.ARRAY, _TYPES.get(type(value[0]), GGUFValueType.INT32))
        return TypedValue(value, _TYPES.get(type(value), GGUFValueType.UINT32))

    return {key: entry(value) for key, value in values.items() if value is not None and value != []}


def is_writable(entry: TypedValue) -> bool:
    """The writer takes no empty array, which means no more than an absent one, and llama.cpp takes no nested one."""
    return entry.value != [] and entry.item_type != GGUFValueType.ARRAY


def _encoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_encoded, value))
    return value.encode(errors=LOSSLESS) if isinstance(value, str) else value
