"""Random weights in every format, and what they decode to by an independent route."""

import json
from functools import cache
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import torch

import gllm_ext
from gllm_ext._formats.info import LAYOUTS

FORMATS = tuple(LAYOUTS)  # all that the kernels know, in their order
GGML_FORMATS = tuple(name for name in FORMATS if not name.startswith("_"))
FLOAT_FORMATS = ("f32", "f16", "bf16", "fp8_e4m3")
INTEGER_FORMATS = tuple(name for name in FORMATS if name not in FLOAT_FORMATS)
FOUR_BIT = ("q4_0", "q4_1", "q4_k", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4")
FP8_TYPES = {"_e4m3x128": ml_dtypes.float8_e4m3fn, "_e5m2x128": ml_dtypes.float8_e5m2}
NOT_IN_GGUF_PACKAGE = ("q8_1", "q8_k", "q1_0", "q2_0", "fp8_e4m3")


def random_bytes(format, count, seed):
    """`count` blocks of uniformly random bytes. Some of their scales are huge, infinite or NaN."""
    blocks = np.random.default_rng(seed).integers(0, 256, (count, LAYOUTS[format].block_bytes), np.uint8)
    if format in FP8_TYPES:  # Their codes are finite.
        codes = blocks[:, :128]
        codes[~np.isfinite(codes.view(FP8_TYPES[format]))] &= 0x83
    if format == "_mxfp8x32":  # It has no NaN, as a code or as a scale.
        blocks[:, :32][blocks[:, :32] & 0x7F == 0x7F] &= 0x83
        blocks[:, 32] = blocks[:, 32].clip(max=254)
    if format in (*FP8_TYPES, "_fp4x128"):  # Their scales stay clear of the ends of f32's range.
        top = blocks[:, 131 if format in FP8_TYPES else 67]
        top[:] = top & 0x80 | np.clip(top & 0x7F, 16, 112)
    if format == "_affine8x32":  # Its scales and biases stay clear of the ends of f32's range too.
        blocks[:, 35::4] = blocks[:, 35::4] & 0x80 | np.clip(blocks[:, 35::4] & 0x7F, 16, 112)
    return blocks


def fused_multiply_add(scales, codes, biases):
    """Rounds once, to f32. The sum is first rounded to an odd f64, which cannot be mistaken for a tie."""
    product, biases = scales.astype(np.float64) * codes, biases.astype(np.float64)
    total = product + biases
    share = total - product
    error = (product - (total - share)) + (biases - share)
    is_moved = (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(is_moved, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)


def _private_weights(format, blocks):
    """Codes, a scale, and then a zero, a bias or FP4's own scales."""
    if format == "_mxfp8x32":
        scale = blocks[:, 32:].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        return scale * blocks[:, :32].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    if format == "_affine8x32":
        numbers = blocks[:, 32:].copy().view(np.float32)
        return fused_multiply_add(numbers[:, :1], blocks[:, :32], numbers[:, 1:])
    bits = 8 if format in FP8_TYPES else 4 if format == "_fp4x128" else int(format[4])
    end = LAYOUTS[format].block_size * bits // 8
    scale, rest = blocks[:, end : end + 4].copy().view(np.float32), blocks[:, end + 4 :]
    if format in FP8_TYPES:
        return scale * blocks[:, :end].view(FP8_TYPES[format]).astype(np.float32)
    codes = np.unpackbits(blocks[:, :end], axis=1, bitorder="little").reshape(len(blocks), -1, bits) @ 2 ** np.arange(
        bits
    )
    if format != "_fp4x128":
        return scale * (codes - (rest & 2**bits - 1)).astype(np.float32)
    own = np.nan_to_num((rest & 0x7F).view(ml_dtypes.float8_e4m3fn).astype(np.float32), nan=480) * (rest != 0x7F)
    doubled = 2 * codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32) + 0
    return (scale / 2 * own).repeat(16, axis=1) * doubled


def expected_weights(format, blocks):
    """Decodes [rows, bytes per row] with the gguf package, or by hand for the types that it lacks."""
    rows = len(blocks)
    blocks = np.ascontiguousarray(blocks).reshape(-1, LAYOUTS[format].block_bytes)
    with np.errstate(all="ignore"):
        if format not in GGML_FORMATS:
            weights = _private_weights(format, blocks)
        elif format not in NOT_IN_GGUF_PACKAGE:
            weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])
        elif format == "fp8_e4m3":
            weights = blocks.view(ml_dtypes.float8_e4m3fn)
        elif format == "q8_k":
            weights = blocks[:, :4].view(np.float32) * blocks[:, 4:260].view(np.int8)
        else:
            if format == "q8_1":
                values = blocks[:, 4:].view(np.int8)
            else:
                bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.int8)
                values = 2 * bits - 1 if format == "q1_0" else bits[:, 0::2] + 2 * bits[:, 1::2] - 1
            weights = blocks[:, :2].view(np.float16).astype(np.float32) * values
    return torch.from_numpy(weights.astype(np.float32)).view(rows, -1)


@cache
def _tame_pool(format):
    candidates = random_bytes(format, 1 << 15, seed=len(format))
    largest = expected_weights(format, candidates).abs().amax(dim=1)
    return candidates[((largest > 0.1) & (largest < 4)).numpy()]


def random_blocks(format, rows, columns, seed=0):
    """Random bytes, kept to blocks of similar size, so that an error in any one of them shows in a sum."""
    info, pool = LAYOUTS[format], _tame_pool(format)
    chosen = np.random.default_rng(seed).integers(0, len(pool), rows * columns // info.block_size)
    return pool[chosen].reshape(rows, info.row_bytes(columns))


def random_weight(format, rows, columns, seed=0):
    """A QuantizedTensor, and its expected float weights."""
    blocks = random_blocks(format, rows, columns, seed)
    return gllm_ext.QuantizedTensor.from_blocks(torch.from_numpy(blocks), format), expected_weights(format, blocks)


def libggml_vectors():
    return json.loads((Path(__file__).parent / "libggml_vectors.json").read_text())


def from_hex(text, dtype):
    return torch.frombuffer(bytearray.fromhex(text), dtype=dtype)


def assert_same_bits(actual, expected):
    """Equal as bit patterns, so that -0 is not +0. Any NaN equals any other."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    integers = torch.int32 if actual.element_size() == 4 else torch.int16
    differs = (actual.view(integers) != expected.view(integers)) & ~(actual.isnan() & expected.isnan())
    assert not differs.any(), f"{actual[differs][:4]} != {expected[differs][:4]} at {differs.nonzero()[:4]}"
