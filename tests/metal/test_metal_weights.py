"""Repacking, dequantizing and multiplying in every format, against the formats' definitions and torch in f64."""

import pytest
import torch
import torch.nn.functional as F

import gllm_ext
from gllm_ext import QuantizedTensor, ops
from gllm_ext._core.options import PRECISIONS
from gllm_ext._formats.info import LAYOUTS
from support import parts
from support.blocks import FORMATS, FOUR_BIT, assert_same_bits, random_bytes, random_weight
from support.cards import sweep
from support.experts import assert_routed, random_experts
from support.products import ACTIVATIONS, TOLERANCES, assert_close, awkward_columns
from support.sparse import VALUE_FORMATS, random_sparse_weight

each_format = pytest.mark.parametrize("format", sweep(FORMATS))
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# Each case has its tokens, their type and an activation. Together they take both GEMVs and the GEMM.
MATMULS = [
    (1, F32, None),
    (1, BF16, "silu"),
    (3, F16, "gelu"),
    (8, F32, "relu"),
    (35, F32, "gelu_tanh"),
    (9, BF16, None),
]


def on(mac, weight):
    """Returns what makes the weight on the GPU, once that is active. Its blocks can be of a private layout."""
    blocks = weight.to_blocks()
    return lambda: QuantizedTensor.from_blocks(blocks.to(mac.device), weight.format)


def check_matmuls(mac, make, floats):
    for tokens, dtype, activation in MATMULS:
        x, bias = torch.randn(tokens, floats.shape[1]).to(dtype), torch.randn(len(floats)).half()
        with mac.active():
            actual = gllm_ext.linear(x.to(mac.device), make(), bias.to(mac.device), activation=activation).cpu()
        size = (x.double().square() @ floats.double().square().T + bias.double().square()).sqrt()
        expected = ACTIVATIONS[activation](x.double() @ floats.double().T + bias)
        assert actual.dtype == dtype
        assert ((actual - expected).abs() <= TOLERANCES[dtype] * size).all(), (tokens, dtype)


@each_format
def test_everything_comes_out_bit_for_bit(mac, format):
    """The bytes are uniformly random, so some scales are huge, infinite or NaN."""
    rows, columns = 7, awkward_columns(format, 600)
    blocks = torch.from_numpy(random_bytes(format, rows * columns // LAYOUTS[format].block_size, seed=1)).view(rows, -1)
    floats, indices = QuantizedTensor.from_blocks(blocks, format).dequantize(), torch.tensor([[6, 0, 3], [3, 1, 5]])
    with mac.active():
        moved = QuantizedTensor.from_blocks(blocks.to(mac.device), format)
        assert 0 <= moved.nbytes - blocks.numel() < 4 * rows
        assert torch.equal(moved.to_blocks().cpu(), blocks)
        results = [
            (moved.dequantize(dtype), F.embedding(indices.to(mac.device), moved.to(dtype))) for dtype in TOLERANCES
        ]
    # Apple's GPUs may flush f32's subnormal numbers to zero.
    is_exact = (floats.abs() >= 2.0**-110) | (mac.device == "cpu") | ~floats.isfinite()
    for whole, some in results:
        expected = floats.to(whole.dtype).where(is_exact, 0)
        assert_same_bits(whole.cpu().where(is_exact, 0), expected)
        assert_same_bits(some.cpu().where(is_exact[indices], 0), expected[indices])


@each_format
def test_matmuls(mac, format):
    weight, floats = random_weight(format, 11, awkward_columns(format, 600))
    check_matmuls(mac, on(mac, weight), floats)


def test_a_gemm_of_several_tiles(mac):
    weight, floats = random_weight("q4_0", 131, 96)
    x = torch.randn(70, 96)
    parts.assert_product(mac.run(gllm_ext.linear, x, weight), x, floats, TOLERANCES[F32])


@pytest.mark.parametrize("format", VALUE_FORMATS)
def test_2_of_4(mac, format):
    weight, floats = random_sparse_weight(format, 11, 328 if format.endswith(("16", "32")) else 384)
    assert torch.equal(mac.run(QuantizedTensor.dequantize, weight), floats.float())
    own = weight.to_parts()
    check_matmuls(mac, lambda: QuantizedTensor.from_parts(weight.format, weight.shape, **own).to(mac.device), floats)


@pytest.mark.parametrize(
    "case",
    [pytest.param(each, marks=[pytest.mark.network] * each.startswith(("awq", "gptq"))) for each in parts.CASES],
)
def test_weights_with_parts(mac, case):
    """These are AWQ, GPTQ with act-order, FP8, FP4 and SqueezeLLM, among others."""
    weight, floats = parts.make(case)
    assert torch.equal(mac.run(QuantizedTensor.dequantize, weight), weight.dequantize())
    for tokens in (2, 9):
        x = torch.randn(tokens, floats.shape[1])
        parts.assert_product(mac.run(gllm_ext.linear, x, weight), x, floats, TOLERANCES[F32])


@pytest.mark.parametrize("precision", PRECISIONS[2:])
@pytest.mark.parametrize("format", ["q4_k", "f16"])
def test_activations_are_quantized_as_on_the_cpu(mac, format, precision):
    weight, floats = random_weight(format, 5, awkward_columns(format, 300))
    for tokens, dtype in ((2, F32), (9, BF16)):
        x = (torch.randn(tokens, floats.shape[1]) * torch.logspace(-2, 2, floats.shape[1])).to(dtype)
        actual = mac.run(lambda x, weight: gllm_ext.linear(x, weight, precision=precision), x, weight)
        assert_close(actual, x, weight, floats, precision=precision)


@pytest.mark.parametrize(("tokens", "kernel"), [(2, "gemv"), (45, "gemm")])
@pytest.mark.parametrize("is_shared", [True, False])
def test_experts(mac, tokens, kernel, is_shared):
    """One expert gets far more than its share, one none, and two ids name none."""
    weights, floats = random_experts("q4_0", 7, 19, 96)
    ids = torch.randint(1, 7, (tokens, 3)).where(torch.rand(tokens, 3) < 0.3, 4)
    x, spoiled = torch.randn(tokens, 96) if is_shared else torch.randn(tokens, 3, 96), ids.clone()
    spoiled[-1, :2] = torch.tensor([-1, 7])
    actual = mac.run(ops.grouped_linear, x, weights, spoiled)
    assert actual[-1, :2].isnan().all() and actual[-1, 2].isfinite().all()
    assert_routed(actual[:-1], x[:-1], floats, ids[:-1], TOLERANCES[F32])
    assert not hasattr(mac, "gpu") or mac.kernels()[-1] == kernel


@pytest.mark.parametrize("index", [-1, 5, 1 << 40])
def test_a_row_out_of_range_is_nan(mac, index):
    weight, floats = random_weight("q8_0", 5, 64)
    rows = mac.run(F.embedding, torch.tensor([4, index]), weight)
    assert torch.equal(rows[0], floats[4].float()) and rows[1].isnan().all()


def test_the_gradient_through_a_weight(mac):
    def gradient(x, weight, upstream):
        return torch.autograd.grad(gllm_ext.linear(x.requires_grad_(), weight), x, upstream)[0]

    (weight, floats), upstream = random_weight("q4_0", 21, 96), torch.randn(3, 21)
    parts.assert_product(mac.run(gradient, torch.randn(3, 96), weight, upstream), upstream, floats.T, TOLERANCES[F32])


@pytest.mark.parametrize("format", ["q4_k", "int4", "fp8_e4m3"])
def test_quantizing_gives_the_weights_of_the_cpu(mac, format):
    floats = torch.randn(5, 256)
    actual = mac.run(lambda x: gllm_ext.quantize(x, format).dequantize(), floats)
    assert torch.equal(actual, gllm_ext.quantize(floats, format).dequantize())


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("format", sweep(FOUR_BIT))
def test_a_4_bit_gemv_reads_each_weight_once(emulated, format, tokens):
    """Besides its 8 bytes of codes, a slice of 16 weights reads its scales, which neighbouring slices may share."""
    weight, _ = random_weight(format, 16, 1024)
    emulated.run(gllm_ext.linear, torch.randn(tokens, 1024), weight)
    launch, slices = emulated.gpu.launches[-1], weight.numel() // 16
    # q4_k's 6-bit scale and minimum each span two bytes in half of its groups.
    of_scales = {"q4_0": 2, "q4_1": 4, "q4_k": 7, "iq4_nl": 2, "iq4_xs": 3.5, "mxfp4": 1, "nvfp4": 1}[format]
    assert launch.bytes_read[1] == slices * (8 + of_scales)
    assert launch.group_size == (64, 1, 1)
