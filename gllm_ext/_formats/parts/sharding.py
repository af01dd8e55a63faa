"""Takes a tensor-parallel shard out of a format's parts. Codes stay packed."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gllm_ext._formats.layouts import SPARSE_SUFFIX
from gllm_ext._formats.parts import SHARED_BY_EXPERTS, bitstream, grouped, lut
from gllm_ext._formats.parts.packed_weight import expect

ROWS, COLUMNS = 0, 1
MAIN_PARTS = ("blocks", "codes", "qweight", "values")
"""A weight has one of these parts, which holds nearly all its bytes."""


class ShardSpec(NamedTuple):
    """Selects some of the `length` rows or columns of a matrix, or of each expert. A vector has only rows."""

    axis: int
    length: int
    ranges: tuple[range, ...]  # A shard of columns has one range, of whole blocks and groups.

    @property
    def count(self) -> int:  # type: ignore[override]
        return sum(map(len, self.ranges))

    def indices(self) -> Tensor:
        return torch.cat([torch.arange(each.start, each.stop) for each in self.ranges])

    def dim_of(self, shape: tuple[int, ...], part: str = "") -> int:
        """Returns the sharded dimension of a weight, or of its main part. AWQ and GPTQ store the transpose."""
        return max(0, len(shape) - 2) + (1 - self.axis if part == "qweight" else self.axis)

    def shape_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        dim = self.dim_of(shape)
        return *shape[:dim], self.count, *shape[dim + 1 :]

    def packed_ranges(self, size: int) -> list[range]:
        """Scales the ranges to a dimension packed into `size` elements. A wrong size gives a wrongly sized shard."""
        if any(end * size % self.length for each in self.ranges for end in (each.start, each.stop)):
            kind = "columns" if self.axis == COLUMNS else "rows"
            raise ValueError(
                f"{self.length} {kind} that are packed in {size} elements cannot be sharded into {self.ranges}"
            )
        return [range(each.start * size // self.length, each.stop * size // self.length) for each in self.ranges]

    def take(self, part: Tensor, dim: int) -> Tensor:
        return torch.cat([part.narrow(dim, each.start, len(each)) for each in self.packed_ranges(part.shape[dim])], dim)


def shard_parts(format: str, shape: tuple[int, ...], parts: Mapping[str, Tensor], spec: ShardSpec) -> dict[str, Tensor]:
    main = {name: spec.take(part, spec.dim_of(shape, name)) for name, part in parts.items() if name in MAIN_PARTS}
    return shard_side_parts(format, shape, {**parts, **main}, spec)


def shard_side_parts(
    format: str, shape: tuple[int, ...], parts: Mapping[str, Tensor | None], spec: ShardSpec
) -> dict[str, Tensor]:
    """Shards the scales and the like, where the main part is a shard already. `shape` is the whole weight's."""
    given = {name: part for name, part in parts.items() if part is not None}
    rest = {name: part for name, part in given.items() if name not in MAIN_PARTS}
    if len(shape) > 2:
        own = [name for name, part in rest.items() if name not in SHARED_BY_EXPERTS or part.dim() != 1]
        members = zip(*(rest[name] for name in own), strict=True)
        shards = [shard_side_parts(format, shape[1:], rest | dict(zip(own, one, strict=True)), spec) for one in members]
        for name in rest:
            given[name] = torch.stack([member[name] for member in shards]) if name in own else shards[0][name]
        return given

    value_format = format.removesuffix(SPARSE_SUFFIX)
    if "positions" in rest:
        given["positions"] = spec.take(rest["positions"], spec.axis)
    if "tables" in rest:
        return given | _shard_luts(shape, rest, spec)
    if "scales" not in rest:
        return given
    if value_format in ("mxfp8", "mxfp4", "nvfp4"):
        return given | {"scales": spec.take(rest["scales"], spec.axis)}
    if "qzeros" in rest:
        return given | _shard_transposed(format, shape, rest, spec)
    columns = shape[1] if value_format == format else 4 * rest["positions"].shape[1]
    return given | _shard_grids((shape[0], columns), rest, spec)


def _shard_luts(shape: tuple[int, ...], parts: Mapping[str, Tensor], spec: ShardSpec) -> dict[str, Tensor]:
    shard = {"tables": spec.take(parts["tables"], 0)}
    names = "outlier_starts", "outlier_columns", "outlier_values"
    if all(name in parts for name in names):
        starts = lut.checked_outliers(shape[0], shape[1], *(parts[name] for name in names))[0]
        shard[names[0]] = F.pad(spec.take(starts.diff(), 0).cumsum(0), (1, 0))
        for name in names[1:]:
            shard[name] = torch.cat([parts[name][starts[each.start] : starts[each.stop]] for each in spec.ranges])
    return shard


def _shard_groups(
    grids: Mapping[str, Tensor], dim: int, parts: Mapping[str, Tensor], spec: ShardSpec
) -> dict[str, Tensor]:
    """Shards columns, whose groups must be consecutive. A group that covers a whole row goes to every shard."""
    shard = {name: grid if grid.shape[dim] == 1 else spec.take(grid, dim) for name, grid in grids.items()}
    if "g_idx" in parts:
        groups = spec.take(parts["g_idx"], 0)
        shard["g_idx"] = groups - groups[0]
    return shard


def _shard_transposed(
    format: str, shape: tuple[int, ...], parts: Mapping[str, Tensor], spec: ShardSpec
) -> dict[str, Tensor]:
    scales, qzeros = parts["scales"], parts["qzeros"]
    if spec.axis == COLUMNS:
        return _shard_groups({"scales": scales, "qzeros": qzeros}, 0, parts, spec)
    if format == "awq4":
        return {"scales": spec.take(scales, 1), "qzeros": spec.take(qzeros, 1)}
    bits = int(format[-1])  # A shard of GPTQ's zeros need not begin a word.
    expect(qzeros, "qzeros", [torch.int32], [len(scales), -(-shape[0] * bits // 32)])
    words = bitstream.pack_words(spec.take(bitstream.unpack(bitstream.as_bytes(qzeros), bits, shape[0]), 1), bits)
    return {"scales": spec.take(scales, 1), "qzeros": words}


def _shard_grids(shape: tuple[int, int], parts: Mapping[str, Tensor], spec: ShardSpec) -> dict[str, Tensor]:
    grids = {name: grouped.as_matrix(parts[name], shape[0]) for name in ("scales", "zeros", "biases") if name in parts}
    weight = grouped.Grouped(
        torch.empty(0), grids["scales"], grids.get("zeros"), parts.get("g_idx"), parts.get("group_shape")
    )
    height, width = grouped.group_shape_of(weight, weight.scales, *shape)
    if spec.axis == COLUMNS:
        return _shard_groups(grids, 1, parts, spec)
    # Each row gets scales of its own, so a shard may end within a group. Its blocks would have had copies anyway.
    shard = {name: grid[spec.indices() // height] for name, grid in grids.items()}
    return shard | ({"group_shape": torch.tensor([1, width])} if "group_shape" in parts else {})
