"""A GGUF checkpoint: one file, or the shards of a split one."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from gllm_ext._checkpoints.gguf_header import Header, read_header
from gllm_ext._checkpoints.stored import StoredTensor, by_name
from gllm_ext._errors import FormatError

_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


class LazyTensors(Mapping[str, torch.Tensor]):
    """Tensors by name. Each lookup reads the file, and nothing is kept."""

    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._stored = stored

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._stored[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._stored  # Mapping's own would read the tensor.

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class GGUFFile:
    """What `load_gguf` returns: `metadata` by key and `tensors` by name."""

    def __init__(self, metadata: dict[str, Any], stored: Mapping[str, StoredTensor]) -> None:
        self.metadata = metadata
        self.tensors = LazyTensors(stored)

    def __repr__(self) -> str:
        return f"<GGUFFile with {len(self.tensors)} tensors and {len(self.metadata)} metadata keys>"


def load_gguf(path: str | os.PathLike[str]) -> GGUFFile:
    """Opens a GGUF file, or a split one given any of its shards. Only the headers are read.

    `.metadata` is a dict of numbers, strings and lists. `.tensors` reads a tensor each time that it is looked up:
    a plain tensor if torch has its type (floats of 16 bits or more, integers), otherwise a `QuantizedTensor`.
    A quantized tensor of one dimension, which a `QuantizedTensor` cannot be, is decoded to f32.

    Raises `FormatError` if the file is damaged or unsupported, or if a shard is missing.
    """
    return GGUFFile(*index_gguf(Path(path)))


def index_gguf(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The metadata, and where in which shard each tensor is."""
    headers = _read_shards(path.absolute())  # Absolute, as tensors are read later, from any working directory.
    metadata = headers[0].metadata

    stored = by_name(tensor for header in headers for tensor in header.tensors)
    if len(headers) > 1 and (declared := metadata.get("split.tensors.count", len(stored))) != len(stored):
        raise FormatError(f"{path}: the shards hold {len(stored)} tensors, but the first declares {declared!r:.60}")
    return metadata, stored


def shard_names(name: str) -> list[str]:
    """The names of all shards, given one such as `model-00001-of-00003.gguf`. Any other name stands alone."""
    if (match := _SHARD_NAME.fullmatch(name)) is None or (count := int(match["count"])) == 0:
        return [name]
    return [f"{match['stem']}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _read_shards(path: Path) -> list[Header]:
    given = read_header(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):  # Merging shards leaves a count of zero behind.
        return [given]

    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise FormatError(
            f"{path} is one of {count!r:.60} shards, but the others cannot be found: "
            "its name must end in its number and their count, as in 'model-00001-of-00003.gguf'"
        )

    headers = []
    for index, shard in enumerate(paths):
        if not shard.is_file():
            raise FormatError(f"shard {index + 1} of {count} is missing: {shard}")
        header = given if shard == path else read_header(shard)
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (index, count):
            raise FormatError(f"{shard} is not shard {index + 1} of {count}, going by its own header")
        headers.append(header)
    return headers
