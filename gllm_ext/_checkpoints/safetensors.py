"""Finds the tensors in a folder of safetensors files.

The `safetensors` package maps a whole file and leaves what was read resident, which is the float model that
quantizing a tensor at a time means to avoid. The header is only a length and some JSON, so it is parsed here.
"""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from gllm_ext._checkpoints.stored import TORCH_DTYPES, StoredTensor
from gllm_ext._errors import FormatError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def index_safetensors(folder: Path, shards: Sequence[Path] = ()) -> dict[str, StoredTensor]:
    """Where in which shard each tensor is. By default the shards are those of the folder's model."""
    stored: dict[str, StoredTensor] = {}
    for path in shards or _shards(folder):
        for tensor in _read_header(path)[0]:
            if stored.setdefault(tensor.name, tensor) is not tensor:
                raise FormatError(f"{tensor.path}: tensor {tensor.name!r} appears twice")
    return stored


def safetensors_metadata(folder: Path, shards: Sequence[Path] = ()) -> dict[str, str]:
    """Of all the shards together."""
    return {key: value for path in shards or _shards(folder) for key, value in _read_header(path)[1].items()}


def entry_file(names: Collection[str]) -> str | None:
    """The model's one file, or its index. GPTQ's tools name it after its settings."""
    names = [name for name in names if "/" not in name and not name.startswith("adapter_")]
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    files = [name for name in names if name.endswith(".safetensors")]
    whole = [name for name in files if not re.search(r"-\d+-of-\d+\.", name)]
    for choices in ({SINGLE_FILE} & {*files}, {INDEX_FILE} & {*indexes}, indexes, whole):
        if len(choices) == 1:
            return next(iter(choices))
    return None


def _shards(folder: Path) -> list[Path]:
    entry = entry_file([path.name for path in folder.iterdir()]) or INDEX_FILE
    paths = [folder / name for name in (indexed_shards(folder / entry) if entry.endswith(".json") else [entry])]
    for path in paths:
        if not path.is_file():
            raise FormatError(f"a shard is missing: {path}")
    return paths


def indexed_shards(index: Path) -> list[str]:
    """The file names that an index lists."""
    weight_map = parse_json_object(index.read_bytes(), index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise FormatError(f"{index} has no 'weight_map'")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise FormatError(f"{index} lists {name!r}, which is not the name of a file beside it")
    return sorted(set(weight_map.values()))


def parse_json_object(text: bytes, origin: Path) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{origin} holds invalid JSON: {error}") from error
    if not isinstance(content, dict):
        raise FormatError(f"{origin} holds a JSON {type(content).__name__} where an object belongs")
    return content


def _read_header(path: Path) -> tuple[list[StoredTensor], dict[str, str]]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > _MAX_HEADER_BYTES:
            raise FormatError(f"{path} is not a safetensors file: it claims a header of {length} bytes")
        if _LENGTH_BYTES + length > file_size:
            raise FormatError(f"{path} is truncated: it ends inside the header")
        header = parse_json_object(file.read(length), path)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FormatError(f"{path}: its __metadata__ is not a table of strings")

    tensors = [_tensor(name, entry, path, _LENGTH_BYTES + length) for name, entry in header.items()]
    for tensor in tensors:
        if tensor.offset + tensor.nbytes > file_size:
            raise FormatError(f"{path} is truncated: it ends before the end of tensor {tensor.name!r}")
    return tensors, metadata


def _tensor(name: str, entry: object, path: Path, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if all(
            isinstance(number, int) and number >= 0 for number in (*shape, begin)
        ):
            if dtype.lower() not in TORCH_DTYPES:
                raise FormatError(f"{path}: tensor {name!r} has the unsupported type {dtype!r}")
            tensor = StoredTensor(name, dtype.lower(), tuple(shape), path, data_start + begin)
            if tensor.nbytes == end - begin:
                return tensor
    raise FormatError(f"{path}: tensor {name!r} has an invalid type, shape or place: {entry!r}")
