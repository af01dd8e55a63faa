"""The affine formats, against the mlx package, which defines them."""

import pickle

import mlx.core as mx
import pytest
import torch

import gllm_ext
from gllm_ext import QuantizedTensor
from gllm_ext._formats.parts import affine
from gllm_ext._formats.parts.sharding import COLUMNS, ROWS, ShardSpec, shard_parts
from support.mlx_arrays import to_mlx, to_torch
from support.parts import affine_parts, assert_product
from support.products import TOLERANCES

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def quantized_by_mlx(floats, bits, size):
    """Returns the parts, and MLX's own f32 weights for them."""
    words, scales, biases = mx.quantize(to_mlx(floats), size, bits)
    weights = mx.dequantize(words, scales.astype(mx.float32), biases.astype(mx.float32), size, bits)
    parts = {"codes": to_torch(words.view(mx.uint8)), "scales": to_torch(scales), "biases": to_torch(biases)}
    return parts, to_torch(weights)


def bits_per_weight(weight):
    return 8 * weight.nbytes / weight.numel()


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("size", [32, 64, 128])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_weights_are_mlxs_and_their_parts_come_back(bits, size, dtype):
    parts, expected = quantized_by_mlx((torch.randn(37, 3 * size) / 20).to(dtype), bits, size)
    weight = QuantizedTensor.from_parts(f"affine{bits}", expected.shape, **parts)
    # MLX may round the product of an f32 scale before it adds the bias.
    torch.testing.assert_close(weight.dequantize(), expected, rtol=0, atol=2**-25 if dtype == F32 else 0)
    for each in (weight, pickle.loads(pickle.dumps(weight))):
        torch.testing.assert_close(each.to_parts(), parts, rtol=0, atol=0)
    assert bits_per_weight(weight[:32].detach()) == (10 if bits > 5 or dtype == F32 else 6 if bits == 5 else 5)


@pytest.mark.parametrize(("bits", "dtype"), [(3, BF16), (4, F32), (5, F16), (6, BF16), (8, F32)], ids=str)
def test_products_are_mlxs(bits, dtype, isa):
    parts, floats = quantized_by_mlx((torch.randn(37, 192) / 20).to(dtype), bits, 64)
    weight = QuantizedTensor.from_parts(f"affine{bits}", floats.shape, **parts)
    stored = to_mlx(parts["codes"]).view(mx.uint32), to_mlx(parts["scales"].float()), to_mlx(parts["biases"].float())
    for tokens in (1, 3, 45):
        x = torch.randn(tokens, 192)
        theirs = to_torch(mx.quantized_matmul(to_mlx(x), *stored, group_size=64, bits=bits))
        torch.testing.assert_close(gllm_ext.linear(x, weight, precision="exact"), theirs, rtol=1e-5, atol=1e-5)
        x = 127 * x.sign()  # These survive being quantized.
        assert_product(gllm_ext.linear(x, weight, precision="int8"), x, floats, TOLERANCES[F32])


def test_f32_numbers_are_rounded_once():
    parts, floats = affine_parts(37, 96, 32, 8, F32)
    assert torch.equal(QuantizedTensor.from_parts("affine8", floats.shape, **parts).dequantize(), floats)


@pytest.mark.parametrize("factor", [1e-5, 1e6])
def test_one_group_that_f16_would_round_widens_all_the_experts(factor, monkeypatch):
    monkeypatch.setattr(affine, "_RUN_WEIGHTS", 1000)
    floats = torch.randn(3, 16, 128)
    floats[2, 5, 64:] *= factor
    parts, expected = quantized_by_mlx(floats.to(BF16), 4, 64)
    weight = QuantizedTensor.from_parts("affine4", floats.shape, **parts)
    assert torch.equal(weight.dequantize(), expected)
    torch.testing.assert_close(weight.to_parts(), parts, rtol=0, atol=0)
    assert bits_per_weight(weight) == 10


def test_a_row_of_zeros_does_not_widen_its_matrix():
    floats = torch.randn(16, 128)
    floats[5] = 0
    parts, expected = quantized_by_mlx(floats.to(BF16), 4, 64)
    assert not torch.equal(parts["scales"].half().to(BF16), parts["scales"])
    weight = QuantizedTensor.from_parts("affine4", floats.shape, **parts)
    assert torch.equal(weight.dequantize(), expected)
    assert bits_per_weight(weight) == 5


@pytest.mark.parametrize("spec", [ShardSpec(ROWS, 21, (range(3, 14),)), ShardSpec(COLUMNS, 192, (range(64, 192),))])
def test_shards(spec):
    parts, floats = affine_parts(21, 192, 64, 3, BF16)
    shard = shard_parts("affine3", (21, 192), parts, spec)
    weight = QuantizedTensor.from_parts("affine3", spec.shape_of((21, 192)), **shard)
    assert torch.equal(weight.dequantize(), floats.index_select(spec.axis, spec.indices()))


def test_the_meta_device():
    parts = {name: part.to("meta") for name, part in affine_parts(21, 192, 64, 5, BF16)[0].items()}
    assert QuantizedTensor.from_parts("affine5", (21, 192), **parts).is_meta


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"codes": torch.zeros(4, 64, dtype=torch.uint8)}, ValueError, r"codes has shape \[4, 64\]"),
        ({"scales": torch.ones(4, 4), "biases": torch.ones(4, 4)}, ValueError, "groups of a multiple of 32"),
        ({"scales": torch.ones(4)}, ValueError, r"scales has shape \[4\]"),
        ({"biases": torch.ones(4, 1)}, ValueError, r"biases has shape \[4, 1\]"),
        ({"biases": torch.ones(4, 2).half()}, TypeError, "biases must be torch.float32"),
        ({"biases": torch.full((4, 2), torch.nan)}, ValueError, "biases holds NaN"),
        ({"biases": None}, TypeError, "the parts of affine4 are codes, scales, biases"),
    ],
)
def test_bad_parts(changes, error, message):
    with pytest.raises(error, match=message):
        QuantizedTensor.from_parts("affine4", (4, 64), **affine_parts(4, 64, 32, 4, F32)[0] | changes)
