"""Random weights in the formats that have parts, and their floats by the formats' definitions."""

from functools import partial

import ml_dtypes
import numpy as np
import torch

from gllm_ext import QuantizedTensor
from support.blocks import fused_multiply_add
from support.owners import pack_awq, pack_gptq


def integers(rows, columns, groups, bits):
    """Codes, zeros and f16 scales."""
    codes, zeros = torch.randint(2**bits, (rows, columns)), torch.randint(1, 2**bits, (rows, groups))
    return codes, zeros, ((torch.rand(rows, groups) + 0.5) / 2**bits / columns**0.5 * 3).half()


def bit_stream(codes, bits):
    planes = codes.numpy()[..., None] >> np.arange(bits) & 1
    return torch.from_numpy(np.packbits(planes.reshape(len(codes), -1).astype(np.uint8), axis=1, bitorder="little"))


def awq_layer(rows, columns, size):
    return pack_awq(*integers(rows, columns, columns // size, 4))


def gptq_layer(rows, columns, size, bits, act_order=False):
    g_idx = (torch.randperm(columns) if act_order else torch.arange(columns)) // size
    return pack_gptq(*integers(rows, columns, -(-columns // size), bits), g_idx, bits)


def spread(grid, shape, height, width):
    return grid.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[: shape[0], : shape[1]]


def fp4(rows, columns, group):
    """Packed codes, scale bytes, and their product."""
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    kind, low = (ml_dtypes.float8_e4m3fn, 0x20) if group == 16 else (ml_dtypes.float8_e8m0fnu, 118)
    scales = torch.randint(low, low + (40 if group == 16 else 5), (rows, columns // group), dtype=torch.uint8)
    values, factors = (
        torch.from_numpy(t.numpy().view(k).astype(np.float32))
        for t, k in ((codes, ml_dtypes.float4_e2m1fn), (scales, kind))
    )
    return bit_stream(codes, 4), scales, values, factors.repeat_interleave(group, 1)


def squeeze_parts(rows, columns, bits, share):
    codes, tables = torch.randint(2**bits, (rows, columns)), torch.randn(rows, 2**bits) / columns**0.5
    sparse = torch.randn(rows, columns) * (torch.rand(rows, columns) < share) / 4
    parts = {"codes": bit_stream(codes, bits), "tables": tables}
    if share:
        starts = torch.cat([torch.zeros(1), (sparse != 0).sum(1).cumsum(0)]).int()
        places = sparse.nonzero()[:, 1].int()
        parts |= {"outlier_starts": starts, "outlier_columns": places, "outlier_values": sparse[sparse != 0]}
    return parts, tables.gather(1, codes) + sparse


def _awq(size, columns=384):
    parts, floats = awq_layer(32, columns, size)
    return QuantizedTensor.from_awq(**parts), floats


def _gptq(bits, size, act_order=False, columns=384):
    parts, floats = gptq_layer(32, columns, size, bits, act_order)
    return QuantizedTensor.from_gptq(**parts, bits=bits), floats


def _plain(bits, columns, size, dtype, has_zeros=False, is_packed=False):
    codes, zeros, scales = integers(21, columns, -(-columns // size), bits)
    scales, middle = (scales.float() * 1.001).to(dtype), 2 ** (bits - 1)
    values = 2 * codes - 1 if bits == 1 else codes - middle
    parts = {"codes": bit_stream(codes, bits) if is_packed else values.to(torch.int8), "scales": scales}
    if has_zeros:
        parts["zeros"], values = zeros - middle, codes - spread(zeros, codes.shape, 1, size)
    if columns % size:
        parts["group_shape"] = torch.tensor([1, size])
    return QuantizedTensor.from_parts(f"int{bits}", codes.shape, **parts), values * spread(scales, codes.shape, 1, size)


def affine_parts(rows, columns, size, bits, dtype):
    codes = torch.randint(2**bits, (rows, columns))
    scales = (torch.rand(rows, columns // size) + 0.5) * torch.randn(rows, columns // size).sign() / 2**bits / 4
    scales, biases = scales.to(dtype), (scales * -(2**bits) * (0.3 + 0.4 * torch.rand_like(scales))).to(dtype)
    scale, bias = (spread(each, codes.shape, 1, size).numpy() for each in (scales, biases))
    floats = torch.from_numpy(fused_multiply_add(scale, codes.numpy(), bias))
    return {"codes": bit_stream(codes, bits), "scales": scales, "biases": biases}, floats


def _affine(bits, size, dtype):
    parts, floats = affine_parts(21, 3 * size, size, bits, dtype)
    return QuantizedTensor.from_parts(f"affine{bits}", floats.shape, **parts), floats


def _fp8(kind, shape, height, width):
    dtype = torch.float8_e4m3fn if kind == "e4m3" else torch.float8_e5m2
    codes = (torch.randn(shape) * torch.finfo(dtype).max / 6).to(dtype)
    scales = (torch.rand(-(-shape[0] // height), -(-shape[1] // width)) + 0.5) / torch.finfo(dtype).max
    parts = {"codes": codes, "scales": scales.squeeze(), "group_shape": torch.tensor([height, width])}
    return QuantizedTensor.from_parts(f"fp8_{kind}", shape, **parts), codes.float() * spread(
        scales, shape, height, width
    )


def _fp4(format, columns, global_scale=None):
    codes, scales, values, factors = fp4(21, columns, 16 if format == "nvfp4" else 32)
    parts = {"global_scale": torch.tensor(global_scale)} if global_scale else {}
    weight = QuantizedTensor.from_parts(format, (21, columns), codes=codes, scales=scales, **parts)
    return weight, factors * (global_scale or 1) * values


def _mxfp8(columns):
    codes = (torch.randn(21, columns) * 75).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.randint(117, 122, (21, -(-columns // 32)), dtype=torch.uint8)
    weight = QuantizedTensor.from_parts("mxfp8", codes.shape, codes=codes, scales=scales.view(torch.float8_e8m0fnu))
    return weight, codes.float() * spread(2.0 ** (scales.float() - 127), codes.shape, 1, 32)


def _squeeze(bits, columns, share):
    parts, floats = squeeze_parts(21, columns, bits, share)
    return QuantizedTensor.from_parts(f"squeeze{bits}", floats.shape, **parts), floats


CASES = {
    **{f"awq-{size}": partial(_awq, size) for size in (32, 64, 128, 384)},
    "awq-48": partial(_awq, 48, 240),
    **{f"gptq{bits}-{size}": partial(_gptq, bits, size) for bits in (2, 3, 4, 8) for size in (32, 128)},
    **{f"gptq{bits}-act-order": partial(_gptq, bits, 128, True) for bits in (2, 3, 4, 8)},
    "gptq4-16": partial(_gptq, 4, 16),
    "gptq4-short-group": partial(_gptq, 4, 128, False, 960),
    "gptq3-act-order-100": partial(_gptq, 3, 100, True),
    "int8-rows": partial(_plain, 8, 203, 203, torch.float32),
    "int8-zeros": partial(_plain, 8, 256, 64, torch.bfloat16, True),
    "int4-zeros": partial(_plain, 4, 960, 128, torch.float32, True, True),
    "int2": partial(_plain, 2, 256, 128, torch.bfloat16, False, True),
    "int1": partial(_plain, 1, 256, 128, torch.float16),
    "int1-odd": partial(_plain, 1, 77, 20, torch.float32, False, True),
    "affine3": partial(_affine, 3, 128, torch.bfloat16),
    "affine4-f32": partial(_affine, 4, 64, torch.float32),
    "affine5": partial(_affine, 5, 32, torch.float16),
    "affine8": partial(_affine, 8, 64, torch.bfloat16),
    **{f"{kind}-tensor": partial(_fp8, kind, (21, 256), 21, 256) for kind in ("e4m3", "e5m2")},
    **{f"{kind}-rows": partial(_fp8, kind, (21, 200), 1, 200) for kind in ("e4m3", "e5m2")},
    **{f"{kind}-blocks": partial(_fp8, kind, (130, 320), 128, 128) for kind in ("e4m3", "e5m2")},
    "mxfp8": partial(_mxfp8, 96),
    "mxfp8-odd": partial(_mxfp8, 203),
    "mxfp4": partial(_fp4, "mxfp4", 96),
    "nvfp4": partial(_fp4, "nvfp4", 192),
    "nvfp4-global": partial(_fp4, "nvfp4", 256, 0.0123),
    "nvfp4-odd": partial(_fp4, "nvfp4", 208, 0.0456),
    **{f"squeeze{bits}": partial(_squeeze, bits, 256, 0) for bits in (3, 4)},
    **{f"squeeze{bits}-outliers": partial(_squeeze, bits, 701, 0.07) for bits in (3, 4)},
}


def make(case):
    torch.manual_seed(len(case))
    return CASES[case]()


def assert_product(actual, x, floats, tolerance, bias=0):
    """Each output, against f64 and relative to the root of the sum of its squared terms."""
    x, floats = x.double(), floats.double()
    size = (x.square() @ floats.square().mT + bias**2).sqrt()
    assert actual.shape == size.shape
    assert ((actual - (x @ floats.mT + bias)).abs() <= tolerance * size).all()
