"""`linear` and its GEMV kernels, against the C++ reference."""

import random

import pytest
import torch

import gllm_ext
from gllm_ext import QuantizedTensor
from gllm_ext._cli.self_check import FormatCheck
from gllm_ext._formats.info import LAYOUTS
from support.blocks import FLOAT_FORMATS, FORMATS, assert_same_bits, expected_weights, random_bytes, random_weight
from support.cards import sweep
from support.products import ACTIVATIONS, TOLERANCES, assert_close, awkward_columns

each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture
def gemv(monkeypatch):
    monkeypatch.setenv("GLLM_CUDA_UNIT", "gemv")


def check(card, x, weight, floats, bias=None, activation=None, precision="exact"):
    def product(x, weight, bias):
        return gllm_ext.linear(x, weight, bias, activation=activation, precision=precision)

    assert_close(card.run(product, x, weight, bias), x, weight, floats, bias, activation, precision)


def products(card, weight, inputs):
    """The product with each input, for one move of the weight."""

    def run(weight, *inputs):
        return torch.cat([gllm_ext.linear(x, weight).float().view(-1, len(weight)) for x in inputs])

    results = card.run(run, weight, *inputs).split([x.numel() // x.shape[-1] for x in inputs])
    return [result.to(x.dtype).view(*x.shape[:-1], -1) for x, result in zip(inputs, results, strict=True)]


@pytest.mark.parametrize("format", sweep(FORMATS))
def test_every_format_in_every_kernel(card, gemv, format):
    weight, floats = random_weight(format, 21, awkward_columns(format, 700))
    inputs = [torch.randn(tokens, floats.shape[1], dtype=dtype) for dtype in TOLERANCES for tokens in (1, 2, 5, 8)]
    for x, actual in zip(inputs, products(card, weight, inputs), strict=True):
        assert_close(actual, x, weight, floats)


@pytest.mark.parametrize("format", sweep(FORMATS))
def test_kernels_see_exactly_the_formats_weights(card, format):
    """Rows of an identity matrix pick weights out one by one, over the whole range of scales."""
    info = LAYOUTS[format]
    pool = random_bytes(format, 4096 * (4 if info.block_size == 1 else 1), seed=1)
    pool = pool[expected_weights(format, pool).isfinite().all(dim=1).numpy()]
    blocks = pool[: 16 * 256 // info.block_size].reshape(16, -1)
    weight, floats = QuantizedTensor.from_blocks(torch.from_numpy(blocks), format), expected_weights(format, blocks)
    identity = torch.eye(256)
    assert torch.equal(torch.cat(products(card, weight, identity.split(8))), floats.T)
    assert torch.equal(torch.stack(products(card, weight, identity[::11])), floats.T[::11])


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_random_shapes_types_and_epilogues(card, seed):
    choose = random.Random(seed)
    format, dtype = choose.choice([*FORMATS, *FLOAT_FORMATS]), choose.choice(list(TOLERANCES))
    rows, columns = choose.choice([1, 15, 16, 17, 50]), awkward_columns(format, choose.randrange(1200))
    weight, floats = random_weight(format, rows, columns, seed)
    leading = choose.choice([(), (1,), (2, 3), (7,), (2, 1, 13)])
    bias = choose.choice([None, torch.randn(rows), torch.randn(rows, dtype=dtype)])
    activation, precision = choose.choice(list(ACTIVATIONS)), choose.choice(["exact", "exact", "int8"])
    count = torch.Size(leading).numel() * columns
    spacious, step = torch.randn(2 * count + 1, dtype=dtype), choose.choice([1, 2])

    def view(spacious):
        return spacious[1::step][:count].view(*leading, columns)

    def product(spacious, weight, bias):
        return gllm_ext.linear(view(spacious), weight, bias, activation=activation, precision=precision)

    actual = card.run(product, spacious, weight, bias)
    assert_close(actual, view(spacious), weight, floats, bias, activation, precision)


@pytest.mark.parametrize(
    ("format", "about"),
    [*(pytest.param(name, 2400, marks=pytest.mark.slow) for name in FORMATS), ("q5_0", 10944), ("fp8_e4m3", 32032)],
)
def test_rows_that_take_each_warp_several_turns(card, gemv, format, about):
    weight, floats = random_weight(format, 11, awkward_columns(format, about))
    inputs = [torch.randn(tokens, floats.shape[1], dtype=dtype) for dtype in TOLERANCES for tokens in (1, 2)]
    for x, actual in zip(inputs, products(card, weight, inputs), strict=True):
        assert_close(actual, x, weight, floats)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activations_over_their_whole_range(card, activation):
    values = torch.cat([torch.linspace(-20, 20, 401), torch.tensor([-3e38, -1e4, -100, -87.5, 1e-30, 100, 1e4, 3e38])])
    weight = gllm_ext.quantize(torch.zeros(len(values), 16), "f16")
    actual = card.run(lambda *given: gllm_ext.linear(*given, activation=activation), torch.ones(16), weight, values)
    assert ((actual - ACTIVATIONS[activation](values.double())).abs() <= 1e-6 * values.abs()).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_results_are_rounded_once_to_nearest_even(card, dtype):
    ties = torch.arange(1, 100) / 2048 + 1
    values = torch.cat([torch.randn(200) * torch.logspace(-9, 6, 200), ties, torch.tensor([float("nan")])])
    weight = gllm_ext.quantize(torch.zeros(len(values), 16), "f16")
    assert_same_bits(card.run(gllm_ext.linear, torch.ones(16, dtype=dtype), weight, values), values.to(dtype))


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q6_k", "mxfp4", "iq4_xs"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_activations_far_outside_f16s_range(card, gemv, format, dtype):
    weight, floats = random_weight(format, 16, 512)
    x = torch.randn(8, 512) * torch.tensor([0, 1e-30, 1e-36, 1e25, 1e33, 1, 1, 1])[:, None]
    x[5, 32:96] = 0
    x[6] *= torch.logspace(-20, 20, 16).repeat_interleave(32)
    x[7, ::37] *= 1e4
    inputs = [x.to(dtype), *x.to(dtype)]
    for x, actual in zip(inputs, products(card, weight, inputs), strict=True):
        assert_close(actual, x, weight, floats)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_bias_of_iq4s_values_cancels(card, dtype):
    """The worst case for it: every weight is the table's smallest, 1, and the activations do not cancel."""
    blocks = torch.full((16, 8, 18), 0x88, dtype=torch.uint8)
    blocks[..., 0], blocks[..., 1] = 0, 0x3C  # a scale of 1
    x = (torch.rand(256) + 1).to(dtype)
    actual = card.run(gllm_ext.linear, x, QuantizedTensor.from_blocks(blocks.flatten(1), "iq4_nl"))
    assert ((actual - x.double().sum()).abs() <= torch.finfo(dtype).eps * x.double().sum()).all()


@each_dtype
def test_a_value_keeps_its_bits_beside_one_a_million_times_larger(card, dtype):
    blocks = torch.zeros(32, 34, dtype=torch.uint8)
    blocks[:, 1] = 0x3C  # a scale of 1
    blocks[:, 2:].fill_diagonal_(1)
    x = (torch.rand(32) + 1).bfloat16().to(dtype) * 2.0**-10 * torch.randn(32).sign().to(dtype)
    x[13] = -1024
    assert torch.equal(card.run(gllm_ext.linear, x, QuantizedTensor.from_blocks(blocks, "q8_0")), x)


@each_dtype
@pytest.mark.parametrize("format", ["q4_1", "q6_k", "iq4_xs", "bf16"])
@pytest.mark.parametrize("poison", [float("nan"), -float("inf")])
def test_nan_and_infinity_reach_their_own_token_and_no_other(card, format, dtype, poison):
    weight, _ = random_weight(format, 16, 288 if format == "q4_1" else 256)
    clean = torch.randn(3, weight.shape[1], dtype=dtype)
    x = clean.clone()
    x[1, -3] = poison
    before, after, alone = products(card, weight, [clean, x, x[1]])
    assert not after[1].isfinite().any()
    assert not alone.isfinite().any()
    assert torch.equal(after[::2], before[::2])


def test_sums_beyond_f16s_range_cancel(card):
    weight = gllm_ext.quantize(torch.full((3, 512), 100.0), "q4_0")
    x = torch.cat([torch.full((256,), 1024.0), torch.full((256,), -1024.0)]).half()
    assert card.run(gllm_ext.linear, x, weight).abs().max() < 1e-6 * 512 * 102400


@pytest.mark.parametrize(("tokens", "path"), [(1, ""), (8, ""), (9, "cublas")])
def test_the_epilogue_brings_a_sum_back_into_f16s_range(card, monkeypatch, tokens, path):
    monkeypatch.setenv("GLLM_CUDA_UNIT", path)
    weight, x = gllm_ext.quantize(torch.full((3, 256), -4.0), "q4_0"), torch.full((tokens, 256), 75.0).half()
    assert (card.run(gllm_ext.linear, x, weight, torch.full((3,), 76801.0)) == 1).all()
    assert (card.run(lambda *given: gllm_ext.linear(*given, activation="silu"), x, weight) == 0).all()


def test_huge_activations_meet_small_weights(card):
    weight = gllm_ext.quantize(torch.full((3, 256), 0.01), "q8_0")
    check(card, torch.full((256,), 1e36), weight, weight.dequantize())


@pytest.mark.parametrize("format", ["q4_k", "f32"])
def test_the_same_inputs_give_the_same_bits(card, format):
    """The emulator shuffles warps differently at each launch."""
    weight, _ = random_weight(format, 16, 2304)
    one, few = torch.randn(2304), torch.randn(3, 2304)
    results = products(card, weight, [one, few] * 3)
    assert all(map(torch.equal, results[:2] * 2, results[2:]))


def test_auto_is_exact(card):
    weight, floats = random_weight("q4_k", 16, 256)
    x = torch.randn(2, 256)
    assert_close(card.run(gllm_ext.linear, x, weight), x, weight, floats, precision="exact")


@pytest.mark.parametrize("format", ["q4_0", "f32"])
def test_empty_inputs(card, format):
    assert card.run(gllm_ext.linear, torch.ones(2, 0, 64), random_weight(format, 5, 64)[0]).shape == (2, 0, 5)
    no_rows = gllm_ext.quantize(torch.ones(0, 64), format)
    for tokens in (1, 30):
        assert card.run(gllm_ext.linear, torch.ones(tokens, 64), no_rows, torch.ones(0)).shape == (tokens, 0)


@pytest.mark.parametrize("tokens", [2, 12])
def test_gradients_reach_the_input(card, tokens):
    weight, floats = random_weight("q4_0", 19, 64)

    def gradient(x, weight, grad):
        return torch.autograd.grad(gllm_ext.linear(x.requires_grad_(), weight), x, grad)[0]

    grad = torch.randn(tokens, 19)
    torch.testing.assert_close(card.run(gradient, torch.randn(tokens, 64), weight, grad), grad @ floats)
    narrow = card.run(gradient, torch.randn(tokens, 64).bfloat16(), weight, grad.bfloat16())
    assert narrow.dtype == torch.bfloat16 and (narrow - grad @ floats).norm() < 1e-2 * (grad @ floats).norm()


@pytest.mark.parametrize("tokens", [1, 12])
@pytest.mark.parametrize(
    ("columns", "dtype", "bias", "error", "message"),
    [
        (63, torch.float32, None, ValueError, "64 features"),
        (64, torch.float64, None, TypeError, "x must be float32"),
        (64, torch.float32, torch.ones(5).long(), TypeError, "bias must be float32"),
    ],
)
def test_bad_arguments(card, tokens, columns, dtype, bias, error, message):
    with pytest.raises(error, match=message):
        card.run(gllm_ext.linear, torch.ones(tokens, columns, dtype=dtype), random_weight("q8_0", 5, 64)[0], bias)


@pytest.mark.parametrize("format", ["q3_k", "f16", "_e4m3x128"])
def test_the_self_check_passes(card, format):
    self_check = FormatCheck(format)
    with card.active():
        assert self_check.failures(card.device) == []
