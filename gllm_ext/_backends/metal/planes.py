"""Derives from a format's description how its bits lie on Metal, and the constants that csrc/metal/weights.h reads."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from gllm_ext import _native
from gllm_ext._backends.interface import Weight
from gllm_ext._backends.metal import shaders
from gllm_ext._backends.metal.dispatch import Dispatches, check_dense, check_packed, launch, run
from gllm_ext._formats.info import LAYOUTS

_FIELDS = "Code", "Sign", "SubScale", "SubMin", "Scale", "Min", "Zero", "Spare"  # These are Field of gllm/format.h.
# The planes that are read as words or halfwords come first, so they are aligned without any padding.
_PLANE_ORDER = "Code", "Scale", "Min", "SubScale", "SubMin", "Sign", "Zero", "Spare"
_MAX_COLUMNS = 1 << 28  # Kernels count the bits of a row in 32 bits.
_REPACK = shaders.Shader(("repack.metal",))


class _Plane(NamedTuple):
    start: int  # A block has this many bytes in the planes before this one.
    values: int
    bits: int
    positions: list[int]  # Each of a block's bits in this plane comes from this bit of the format's own block.


@functools.cache
def _planes(layout: str) -> dict[str, _Plane]:
    fields, planes, start = dict(zip(_FIELDS, _native.describe_format(layout)[2], strict=True)), {}, 0
    for name in _PLANE_ORDER:
        planes[name] = plane = _Plane(start, *fields[name])
        start += len(plane.positions) // 8
    return planes


def pitch(layout: str, columns: int) -> int:
    """Returns the bytes of a row. Plain floats get no padding, so an ordinary matrix is such a weight as it is."""
    if (info := LAYOUTS.get(layout)) is None:
        raise ValueError(f"unknown format {layout!r}")
    if not 0 < columns <= _MAX_COLUMNS:
        raise ValueError(f"on Metal, a row has 1 to 2^28 weights, not {columns}")
    size = info.row_bytes(columns)
    return size if info.block_size == 1 else size + -size % 4


def packed_bytes(layout: str, rows: int, columns: int) -> int:
    if rows < 0:
        raise ValueError(f"a weight cannot have {rows} rows")
    return rows * pitch(layout, columns)


@functools.cache
def shader(layout: str, is_sparse: bool) -> shaders.Shader:
    """Returns the dequantizer and the matmuls of a layout, or of 2:4 weights whose values have it."""
    numbers, codebook, _ = _native.describe_format(layout)
    for name, plane in _planes(layout).items():
        # A count is a divisor even in code that never runs, so it is never 0.
        numbers |= {f"{name}Start": plane.start, f"{name}Count": max(plane.values, 1), f"{name}Bits": plane.bits}
    is_grid = LAYOUTS[layout]._has_grid
    words = struct.unpack(f"<{len(codebook) // 4}I", struct.pack(f"{len(codebook)}b", *codebook)) if is_grid else [0]
    entries = [0] if is_grid else codebook or [0]
    text = shaders.constants(Block=LAYOUTS[layout].block_size, IsSparse=int(is_sparse), **numbers)
    text += f"constant uint kGrid[] = {{{', '.join(f'{word}u' for word in words)}}};\n"
    text += f"constant float kCodebook[] = {{{', '.join(f'{entry}.0f' for entry in entries)}}};\n"
    return shaders.Shader(("weights.h", "matmul.h", "dequantize.metal", "gemv.metal", "gemm.metal"), text)


def pack(blocks: Tensor, weight: Weight) -> None:
    if weight.packed.numel() != blocks.numel():
        weight.packed.zero_()  # Equal weights have equal bytes, padding included.
    run(_repack(blocks, weight, packs=True))


def unpack(weight: Weight, blocks: Tensor) -> None:
    run(_repack(blocks, weight, packs=False))


def _repack(blocks: Tensor, weight: Weight, *, packs: bool) -> Dispatches:
    packed, layout, rows, columns = weight
    check_packed(packed, packed_bytes(layout, rows, columns))
    info = LAYOUTS[layout]
    check_dense(blocks, "blocks", torch.uint8, rows, info.row_bytes(columns))
    ends = [(blocks, info.row_bytes(columns)), (packed.view(rows, pitch(layout, columns)), pitch(layout, columns))]
    (source, source_pitch), (destination, destination_pitch) = ends if packs else reversed(ends)
    if info.block_size == 1:
        yield functools.partial(destination.copy_, source)
        return
    count = columns // info.block_size
    tensors = source, *_places(layout, packs, packed.device), destination
    numbers = count, source_pitch, destination_pitch
    yield from launch(_REPACK, "repack", tensors, [numbers], (info.block_bytes, count, rows))


@functools.cache
def _places(layout: str, packs: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns each bit's Place in the source and in the destination, in the destination's order."""
    block_bits = 8 * LAYOUTS[layout].block_bytes
    pairs = [
        ((0, block_bits, position), (8 * plane.start, len(plane.positions), bit))
        for plane in _planes(layout).values()
        for bit, position in enumerate(plane.positions)
    ]
    in_blocks, in_planes = (
        torch.tensor(places, dtype=torch.int32, device=device)
        for places in zip(*(pairs if packs else sorted(pairs)), strict=True)
    )
    return (in_blocks, in_planes) if packs else (in_planes, in_blocks)
