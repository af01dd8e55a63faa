"""Describes tensors that are still on disk, and reads them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import torch

from gllm_ext import _native
from gllm_ext._checkpoints.identity import FileIdentity, identity_of
from gllm_ext._checkpoints.staging import NonFiniteScaleError, Staging
from gllm_ext._core.errors import FormatError
from gllm_ext._formats.info import format_info
from gllm_ext._formats.parts.floats import split_nvfp4
from gllm_ext._tensor.tensor import QuantizedTensor, from_runs_of_rows

# torch has these types too. Every other type is a format of `formats()`.
TORCH_DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u32": torch.uint32,
    "u8": torch.uint8,
    "bool": torch.bool,
    "f8_e4m3": torch.float8_e4m3fn,
    "f8_e5m2": torch.float8_e5m2,
    "f8_e8m0": torch.float8_e8m0fnu,
}
TORCH_TYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
# An embedding can be half of its file, so a larger matrix is packed a run of rows at a time, and never held twice.
_RUN_BYTES = 1 << 27


def _as_it_is(rows: torch.Tensor) -> torch.Tensor:
    return rows


@dataclass(frozen=True)
class StoredTensor:
    """Says where a tensor's bytes lie, row after row, and what they mean. `shape` is in torch's order."""

    name: str
    type: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    identity: FileIdentity = field(kw_only=True)  # of the file, when its header was read
    blocks_of: str | None = field(default=None, kw_only=True)  # the format, if plain bytes hold its blocks

    @property
    def row_bytes(self) -> int:
        columns = self.shape[-1] if self.shape else 1
        if self.type in TORCH_DTYPES:
            return columns * TORCH_DTYPES[self.type].itemsize
        return format_info(self.type).row_bytes(columns)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def narrow(self, start: int, length: int) -> "StoredTensor":
        """Returns the slice `[start : start + length]` of the first dimension."""
        skipped = replace(self, shape=(start, *self.shape[1:]))
        return replace(self, shape=(length, *self.shape[1:]), offset=self.offset + skipped.nbytes)

    def unbind(self) -> "tuple[StoredTensor, ...]":
        """Returns each slice of the first dimension, without that dimension."""
        first = replace(self, shape=self.shape[1:])
        size = self.nbytes // self.shape[0]
        return tuple(replace(first, offset=self.offset + index * size) for index in range(self.shape[0]))

    @contextmanager
    def open(self) -> Iterator[BufferedIOBase]:
        with self.path.open("rb") as file, self._unchanged(file.fileno()):
            file.seek(self.offset)
            yield file

    @contextmanager
    def _unchanged(self, descriptor: int) -> Iterator[None]:
        """Checks after the read, which also notices a write during it. In another file the offset means nothing."""
        try:
            yield
        finally:
            if (now := identity_of(descriptor)) != self.identity:
                change = "truncated" if now.size < self.offset + self.nbytes else "changed or replaced"
                raise FormatError(f"{self.path} has been {change} since it was opened, so {self.name!r} cannot be read")

    def read(
        self, staging: Staging | None = None, reorder: Callable[[torch.Tensor], torch.Tensor] = _as_it_is
    ) -> torch.Tensor:
        """Returns a plain tensor if torch has the type, otherwise a `QuantizedTensor`, on the staging's device.

        `reorder` may shuffle the first dimension. It sees a matrix's blocks, since no block spans two rows.
        """
        staging = staging or Staging()
        try:
            with self.open() as file:
                if self.type in TORCH_DTYPES:
                    format = None if self.blocks_of is None else format_info(self.blocks_of)
                    values = staging.read(file, math.prod(self.shape), TORCH_DTYPES[self.type], format)
                    return reorder(values.view(self.shape))
                if reorder is _as_it_is and staging.device.type == "cpu" and self._is_large_matrix:
                    return from_runs_of_rows(self._runs(file, staging), self.type, self.shape)
                blocks = staging.read_to_scratch(file, self.nbytes, format_info(self.type))
        except NonFiniteScaleError as error:
            raise FormatError(
                f"{self.path} is damaged: block {error} of tensor {self.name!r} has a scale that is NaN or infinite"
            ) from None
        except EOFError:
            raise FormatError(f"{self.path} is truncated: it ends inside tensor {self.name!r}") from None

        if len(self.shape) < 2:  # A QuantizedTensor has at least two dimensions.
            row = QuantizedTensor.from_blocks(blocks.view(1, self.row_bytes), self.type)
            return reorder(row.dequantize(torch.float32).view(self.shape))
        return QuantizedTensor.from_blocks(reorder(blocks.view(*self.shape[:-1], self.row_bytes)), self.type)

    @property
    def _is_large_matrix(self) -> bool:
        return len(self.shape) == 2 and self.nbytes > _RUN_BYTES

    def _runs(self, file: BufferedIOBase, staging: Staging) -> Iterator[torch.Tensor]:
        tile_bytes = _native.TILE_ROWS * self.row_bytes
        length = max(_RUN_BYTES // tile_bytes, 1) * tile_bytes
        for start in range(0, self.nbytes, length):
            blocks = staging.read_to_scratch(file, min(length, self.nbytes - start), format_info(self.type), start)
            yield blocks.view(-1, self.row_bytes)


@dataclass(frozen=True)
class StoredParts:
    """Describes a weight that lies on disk as several tensors. `type` is its format."""

    name: str
    type: str
    shape: tuple[int, ...]
    parts: Mapping[str, "Stored"]
    # This turns those tensors into the arguments of `QuantizedTensor.from_parts`.
    translate: Callable[..., Mapping[str, torch.Tensor | None]] = dict

    @property
    def path(self) -> Path:
        return next(iter(self.parts.values())).path

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def read(self, staging: Staging | None = None) -> torch.Tensor:
        try:
            weight = QuantizedTensor.from_parts(self.type, self.shape, **self.read_parts())  # type: ignore[arg-type]
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise FormatError(f"{self.path}: weight {self.name!r}: {error}") from error
        return weight if staging is None else weight.to(staging.device)

    def read_parts(self) -> Mapping[str, torch.Tensor | None]:
        return self.translate(**{name: part.read() for name, part in self.parts.items()})


@dataclass(frozen=True)
class StoredResult:
    """Describes a tensor that is computed from stored ones, each time that it is read."""

    name: str
    type: str
    shape: tuple[int, ...]
    sources: "tuple[Stored, ...]"
    compute: Callable[..., torch.Tensor]

    @property
    def path(self) -> Path:
        return self.sources[0].path

    @property
    def nbytes(self) -> int:
        """This is the result's share of the sources' bytes."""
        count = sum(math.prod(source.shape) for source in self.sources)
        return sum(source.nbytes for source in self.sources) * math.prod(self.shape) // max(count, 1)

    def read(self, staging: Staging | None = None) -> torch.Tensor:
        value = self.compute(*(source.read() for source in self.sources)).detach()
        if not isinstance(value, QuantizedTensor) and value.untyped_storage().nbytes() > value.nbytes:
            value = value.clone(memory_format=torch.contiguous_format)  # A view would keep all of its source.
        return value.contiguous().to("cpu" if staging is None else staging.device_for(value.dtype))


@dataclass(frozen=True)
class StoredExperts:
    """Describes one projection of a layer's experts, whose matrices have one type and shape but lie apart."""

    name: str
    members: "tuple[Stored, ...]"

    type = property(lambda self: self.members[0].type)
    path = property(lambda self: self.members[0].path)
    shape = property(lambda self: (len(self.members), *self.members[0].shape))
    nbytes = property(lambda self: sum(member.nbytes for member in self.members))

    def read(self, staging: Staging | None = None) -> torch.Tensor:
        if self.type in TORCH_DTYPES:
            dtype = TORCH_DTYPES[self.type]
            stack = torch.empty(self.shape, dtype=dtype, device=(staging or Staging()).device_for(dtype))
            for matrix, member in zip(stack, self.members, strict=True):
                matrix.copy_(member.read(staging))
            return stack
        try:
            each: list[Any] = [
                member.read_parts() if isinstance(member, StoredParts) else member.read().to_parts()  # type: ignore[attr-defined]
                for member in self.members
            ]
            names = dict.fromkeys(name for member in each for name, part in member.items() if part is not None)
            parts = {name: self._stacked(name, [member.get(name) for member in each]) for name in names}
            weight = QuantizedTensor.from_parts(self.type, self.shape, **parts)  # type: ignore[arg-type]
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise FormatError(f"{self.path}: cannot stack the matrices of {self.name!r}: {error}") from error
        return weight if staging is None else weight.to(staging.device)

    @staticmethod
    def _stacked(name: str, parts: Sequence[torch.Tensor | None]) -> torch.Tensor:
        given = [part for part in parts if part is not None]
        if len(given) < len(parts) and name != "zeros":  # A symmetric matrix has zero points of 0.
            raise ValueError(f"only {len(given)} of the {len(parts)} have {name}")
        return torch.stack([torch.zeros_like(given[0]) if part is None else part for part in parts])


Stored = StoredTensor | StoredParts | StoredResult | StoredExperts


def with_global_scale(weight: QuantizedTensor, scale: torch.Tensor) -> QuantizedTensor:
    """ggml's blocks of FP8 and NVFP4 have no room for the scale of a whole matrix, so that is stored apart."""
    blocks = weight.to_blocks()
    parts = (
        split_nvfp4(blocks) | {"global_scale": scale}
        if weight.format == "nvfp4"
        else {"codes": blocks, "scales": scale}
    )
    return QuantizedTensor.from_parts(weight.format, weight.shape, dtype=weight.dtype, **parts)


def by_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if stored.setdefault(tensor.name, tensor) is not tensor:
            raise FormatError(f"{tensor.path}: tensor {tensor.name!r} appears twice")
    return stored


def check_shape(tensor: Stored, implied: Sequence[int]) -> None:
    if tensor.shape != tuple(implied):
        raise FormatError(
            f"{tensor.path}: tensor {tensor.name!r} has shape {list(tensor.shape)}, "
            f"but the configuration implies {list(implied)}"
        )
