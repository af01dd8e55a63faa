"""Imports and exports affine integers, which are MLX's. A weight is scale * code + bias, rounded once to f32.

Each block of 32 gets a copy of its group's numbers. The blocks are ggml's where those lose nothing:

    q4_1          | f16 scale | f16 bias | nibbles of columns i and i + 16 |
    q5_1          | f16 scale | f16 bias | fifth bits | nibbles of columns i and i + 16 |
    _affine8x32   | a byte for each code | f32 scale | f32 bias |
"""

import torch
from torch import Tensor

from gllm_ext._formats.info import format_info
from gllm_ext._formats.layouts import DEFAULT_LAYOUTS, WIDE_AFFINE_LAYOUT
from gllm_ext._formats.parts import bitstream
from gllm_ext._formats.parts.packed_weight import PackedWeight, QuantParams, check_scales, expect

_BLOCK = 32
_RUN_WEIGHTS = 1 << 24  # Unpacking takes several bytes for each code, so it goes through a run of rows at a time.


def from_affine(width: str, rows: int, columns: int, codes: Tensor, scales: Tensor, biases: Tensor) -> PackedWeight:
    bits = int(width)
    expect(codes, "codes", [torch.uint8], [rows, bitstream.stream_bytes(columns, bits)])
    if scales.dim() != 2 or len(scales) != rows or not scales.numel() or columns % (_BLOCK * scales.shape[1]):
        raise ValueError(
            f"scales has shape {list(scales.shape)}, but needs {rows} rows that cut {columns} columns into equal "
            f"groups of a multiple of {_BLOCK}"
        )
    check_scales(scales, "scales")
    check_scales(expect(biases, "biases", [scales.dtype], scales.shape), "biases")

    size, layout = columns // scales.shape[1], DEFAULT_LAYOUTS[f"affine{bits}"]
    if layout != WIDE_AFFINE_LAYOUT and not codes.is_meta:
        # MLX gives a group of zeros the scale 1e-7. It multiplies nothing, and must not double the matrix's size.
        is_idle = ~_fits_f16(scales) & (codes.unflatten(1, (-1, size * bits // 8)).amax(-1) == 0)
        narrow = scales.masked_fill(is_idle, 0)
        if _fits_f16(narrow).all() and _fits_f16(biases).all():
            scales = narrow
        else:
            layout = WIDE_AFFINE_LAYOUT

    numbers = torch.stack([scales, biases], -1).to(torch.float32 if layout == WIDE_AFFINE_LAYOUT else torch.float16)
    blocks = codes.new_empty(rows, format_info(layout).row_bytes(columns))
    step = max(_RUN_WEIGHTS // columns, 1)
    for start in range(0, rows, step):
        run = slice(start, start + step)
        own = bitstream.unpack(codes[run], bits, columns).unflatten(1, (-1, _BLOCK))
        blocks[run] = _joined(layout, own, bitstream.as_bytes(numbers[run]).repeat_interleave(size // _BLOCK, 1))
    return PackedWeight(blocks, QuantParams(layout, columns, bits, (1, size), scales.dtype))


def to_affine(packed: PackedWeight, rows: int, columns: int) -> dict[str, Tensor]:
    quant_params = packed.quant_params
    assert quant_params is not None
    blocks = packed.blocks.unflatten(1, (-1, format_info(quant_params.layout).block_bytes))
    firsts = blocks[:, :: quant_params.group_shape[1] // _BLOCK]
    if quant_params.layout == WIDE_AFFINE_LAYOUT:
        codes, numbers = blocks[..., :_BLOCK], bitstream.from_bytes(firsts[..., _BLOCK:], torch.float32)
    else:
        nibbles, numbers = blocks[..., -_BLOCK // 2 :], bitstream.from_bytes(firsts[..., :4], torch.float16)
        codes = torch.cat([nibbles & 15, nibbles >> 4], -1)
        if quant_params.layout == "q5_1":
            codes |= bitstream.unpack(blocks[..., 4:8], 1, _BLOCK) << 4
    scales, biases = numbers.to(quant_params.scale_dtype).unbind(-1)
    return {"codes": bitstream.pack(codes.flatten(1), quant_params.bits), "scales": scales, "biases": biases}


def _fits_f16(numbers: Tensor) -> Tensor:
    return numbers.half().float() == numbers.float()


def _joined(layout: str, codes: Tensor, numbers: Tensor) -> Tensor:
    """Takes each block's codes, and the bytes of its scale and bias."""
    if layout == WIDE_AFFINE_LAYOUT:
        return torch.cat([codes, numbers], -1).flatten(1)
    low, high = codes.chunk(2, -1)
    fifths = [bitstream.pack(codes >> 4, 1)] if layout == "q5_1" else []
    return torch.cat([numbers, *fifths, low & 15 | high << 4], -1).flatten(1)
