import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import gllm_ext
from gllm_ext._formats.info import LAYOUTS
from support.blocks import FLOAT_FORMATS, FORMATS, assert_same_bits, expected_weights, random_bytes, random_weight
from support.products import ACTIVATIONS, TOLERANCES, awkward_columns, check

precisions = pytest.mark.parametrize("precision", ["exact", "int8"])


@precisions
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_at_every_kernels_token_count(isa, format, precision):
    weight, floats = random_weight(format, 83, awkward_columns(format, 700))
    for tokens in [*range(1, 19), 67]:
        check(torch.randn(tokens, weight.shape[1]), weight, floats, precision=precision)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_of_several_panels_give_the_bits_of_streamed_ones(isa, format):
    weight, floats = random_weight(format, 40, awkward_columns(format, 5000))
    x = torch.randn(19, weight.shape[1])
    check(x, weight, floats, precision="int8")
    assert_same_bits(gllm_ext.linear(x, weight, precision="int8")[-1], gllm_ext.linear(x[-1], weight, precision="int8"))


@pytest.mark.parametrize("format", FORMATS)
def test_kernels_see_exactly_the_formats_weights(isa, format):
    """Rows of an identity matrix pick weights out one by one, over the whole range of scales."""
    info = LAYOUTS[format]
    pool = random_bytes(format, 4096 * (64 if info.block_size == 1 else 1), seed=1)
    pool = pool[expected_weights(format, pool).isfinite().all(dim=1).numpy()]
    blocks = pool[: 200 * 256 // info.block_size].reshape(200, -1)
    weight = gllm_ext.QuantizedTensor.from_blocks(torch.from_numpy(blocks), format)
    floats, identity = expected_weights(format, blocks), torch.eye(256)
    assert torch.equal(gllm_ext.linear(identity, weight, precision="exact"), floats.T)
    for column in range(0, 256, 5):
        assert torch.equal(gllm_ext.linear(identity[column], weight, precision="exact"), floats[:, column])


@pytest.mark.parametrize("format", [name for name in FORMATS if name not in FLOAT_FORMATS])
@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_the_largest_codes_and_activations_do_not_saturate(isa, format, tokens):
    info = LAYOUTS[format]
    # Each row repeats one byte, so that some rows hold nothing but their format's extreme code.
    blocks = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, info.row_bytes(256))
    floats = expected_weights(format, blocks.numpy())
    is_tame = (floats.abs().amax(dim=1) < 1e30) & (floats.abs().amax(dim=1) > 1e-30)
    weight = gllm_ext.QuantizedTensor.from_blocks(blocks[is_tame], format)
    for sign in (1, -1):
        check(torch.full((tokens, 256), 3.0 * sign), weight, floats[is_tame], precision="int8")


@pytest.mark.parametrize("format", ["q4_0", "q5_1", "q6_k", "q5_k"])
def test_the_top_code_beside_a_finite_scale(isa, format):
    """A row of 0xff bytes has a NaN scale, so the test above misses these."""
    info = LAYOUTS[format]
    blocks = torch.full((1, info.block_bytes), 255, dtype=torch.uint8)
    scales = {"q4_0": [1], "q5_1": [1, 3], "q6_k": [209], "q5_k": [1, 3]}[format]
    blocks[0, scales] = 0x3B
    weight, floats = gllm_ext.QuantizedTensor.from_blocks(blocks, format), expected_weights(format, blocks.numpy())
    for sign in (1, -1):
        check(torch.full((1, info.block_size), 3.0 * sign), weight, floats, precision="int8")


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_types_and_epilogues(isa, seed, threads):
    choose = random.Random(seed)
    threads(choose.choice([1, 2, 3, 7]))
    format, dtype = choose.choice(FORMATS), choose.choice(list(TOLERANCES))
    rows, columns = choose.choice([1, 15, 16, 17, 33, 130, 515]), awkward_columns(format, choose.randrange(1200))
    weight, floats = random_weight(format, rows, columns, seed)
    leading = choose.choice([(), (1,), (2, 3), (7,), (2, 1, 13), (45,)])
    bias = choose.choice([None, torch.randn(rows), torch.randn(rows, 2, dtype=dtype)[:, 1]])
    x = torch.randn(*leading, 2 * columns + 1, dtype=dtype)
    x = choose.choice([x[..., 1::2], x[..., 1 : columns + 1], x.flatten()[1 : 1 + x[..., :columns].numel()]])
    activation, precision = choose.choice(list(ACTIVATIONS)), choose.choice(["exact", "int8"])
    check(x.reshape(*leading, columns), weight, floats, bias, activation, precision)


@precisions
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 1, 10944), (1100, 40, 96), (541, 19, 288)])
def test_long_rows_and_several_mc_blocks(isa, tokens, rows, columns, precision):
    weight, floats = random_weight("q5_0", rows, columns)
    check(torch.randn(tokens, columns), weight, floats, torch.randn(rows), precision=precision)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activations_over_their_whole_range(isa, activation):
    values = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-3e38, -1e4, -100, -87.5, 1e-30, 100, 1e4, 3e38])])
    weight = gllm_ext.quantize(torch.zeros(len(values), 32), "q8_0")
    actual = gllm_ext.linear(torch.ones(32), weight, values, activation=activation)
    assert ((actual - ACTIVATIONS[activation](values.double())).abs() <= 1e-6 * values.abs()).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_results_are_rounded_once_to_nearest_even(isa, dtype):
    ties = torch.arange(1, 2000) / 2048 + 1
    values = torch.cat([torch.randn(5000) * torch.logspace(-9, 6, 5000), ties, torch.tensor([float("nan")])])
    weight = gllm_ext.quantize(torch.zeros(len(values), 32), "q8_0")
    assert_same_bits(gllm_ext.linear(torch.ones(32, dtype=dtype), weight, values), values.to(dtype))


@pytest.mark.parametrize("format", ["q4_k", "q8_0", "bf16"])
def test_int8_stays_within_its_bound_of_the_exact_matmul(isa, format):
    weight, floats = random_weight(format, 64, 1024)
    x = torch.randn(9, 1024)
    x[:, 5] *= 100
    half_steps = (x.view(9, -1, 32).abs().amax(-1) / 254).repeat_interleave(32, dim=1)
    error = gllm_ext.linear(x, weight, precision="int8") - x.double() @ floats.double().T
    assert (error.abs() <= half_steps @ floats.abs().T).all()


@pytest.mark.parametrize(
    ("format", "meant"), [("q4_k", "int8"), ("mxfp4", "int8"), ("_int4x128", "int8"), ("f16", "exact")]
)
@pytest.mark.parametrize("tokens", [1, 40])
def test_auto_depends_on_the_format_alone(format, meant, tokens):
    weight, _ = random_weight(format, 20, 256)
    x = torch.randn(tokens, 256)
    assert torch.equal(gllm_ext.linear(x, weight), gllm_ext.linear(x, weight, precision=meant))


@pytest.mark.parametrize("format", FORMATS)
def test_the_table_of_formats_knows_what_auto_means(format):
    (weight, _), x = random_weight(format, 20, 256), torch.randn(256)
    meant = LAYOUTS[format]._cpu_auto_precision
    assert torch.equal(gllm_ext.linear(x, weight), gllm_ext.linear(x, weight, precision=meant))


@precisions
@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q6_k", "q8_0", "iq2_xs", "f16"])
def test_a_token_gives_the_same_bits_in_any_batch_on_any_threads(isa, format, precision, threads):
    weight, _ = random_weight(format, 300, 768)
    x = torch.randn(29, 768)
    whole = gllm_ext.linear(x, weight, precision=precision)
    for count, tokens in [(1, 29), (5, 29), (1, 1), (3, 1), (2, 3), (2, 11)]:
        threads(count)
        assert torch.equal(gllm_ext.linear(x[-tokens:], weight, precision=precision), whole[-tokens:])


@pytest.mark.parametrize("columns", [31, 5003])
def test_bf16_by_bf16_which_some_isas_multiply_directly(isa, columns):
    weight, floats = random_weight("bf16", 83, columns)
    x = torch.randn(53, columns).bfloat16()
    check(x, weight, floats)
    whole = gllm_ext.linear(x, weight)
    for tokens in (1, 2, 7, 13, 18, 35):
        assert_same_bits(gllm_ext.linear(x[-tokens:], weight), whole[-tokens:])


@precisions
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [3, 20])
def test_nan_reaches_its_own_token_and_no_other(isa, precision, activation, tokens):
    weight, _ = random_weight("q4_k", 40, 512)
    x = torch.randn(tokens, 512)
    clean = gllm_ext.linear(x, weight, activation=activation, precision=precision)
    x[1, 300] = float("nan")
    result = gllm_ext.linear(x, weight, activation=activation, precision=precision)
    assert result[1].isnan().all()
    assert torch.equal(result[::2], clean[::2])


@precisions
@pytest.mark.parametrize("format", ["q4_0", "q6_k", "bf16"])
def test_infinity_is_not_swallowed(isa, format, precision):
    weight, _ = random_weight(format, 40, 256)
    x = torch.randn(3, 256)
    x[1, 77] = -float("inf")
    assert gllm_ext.linear(x, weight, precision=precision).isfinite().sum(dim=1).tolist() == [40, 0, 40]


@precisions
@pytest.mark.parametrize("format", ["q4_1", "q6_k", "q8_0"])
def test_zero_tiny_and_huge_activations(isa, format, precision):
    weight, floats = random_weight(format, 40, 512)
    x = torch.randn(5, 512) * torch.tensor([0, 1e-30, 1e-37, 1e25, 1])[:, None]
    x[4, 32:96] = 0
    check(x, weight, floats, precision=precision)


@precisions
def test_sums_beyond_f16s_range_cancel(isa, precision):
    weight = gllm_ext.quantize(torch.full((3, 512), 100.0), "q4_0")
    x = torch.cat([torch.full((256,), 1024.0), torch.full((256,), -1024.0)]).half()
    assert gllm_ext.linear(x, weight, precision=precision).abs().max() < 1e-6 * 512 * 102400


def test_empty_inputs(isa):
    weight, _ = random_weight("q4_0", 5, 64)
    assert gllm_ext.linear(torch.ones(2, 0, 64), weight).shape == (2, 0, 5)
    no_rows = gllm_ext.quantize(torch.ones(0, 64), "q4_0")
    for tokens in (1, 30):
        assert gllm_ext.linear(torch.ones(tokens, 64), no_rows, torch.ones(0)).shape == (tokens, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_the_weight_is_never_dequantized_in_memory():
    program = """if True:
        import torch, gllm_ext
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        blocks = torch.ones(8192, 8192 // 128 * 18, dtype=torch.uint8)
        weight, x = gllm_ext.QuantizedTensor.from_blocks(blocks, "q1_0"), torch.ones(20, 8192)
        before = peak()
        for precision in ("exact", "int8"):
            gllm_ext.linear(x, weight, precision=precision), gllm_ext.linear(x[0], weight, precision=precision)
        print(peak() - before)"""
    added = int(subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout)
    assert added < 8192 * 8192 / 4  # That is a quarter of the weight in int8.


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_gradients_reach_the_input_and_the_bias(activation):
    weight, floats = random_weight("q4_k", 9000, 256)
    x, bias = torch.randn(2, 3, 256, requires_grad=True), torch.randn(9000, requires_grad=True)
    grad = torch.randn(2, 3, 9000)
    ours = gllm_ext.linear(x, weight, bias, activation=activation, precision="exact")
    theirs = ACTIVATIONS[activation](F.linear(x.double(), floats.double(), bias.double()))
    expected = torch.autograd.grad(theirs, (x, bias), grad)
    for actual, wanted in zip(torch.autograd.grad(ours, (x, bias), grad), expected, strict=True):
        assert (actual - wanted).abs().max() <= 1e-4 * wanted.square().mean().sqrt()


@pytest.mark.filterwarnings("ignore")  # torch warns of vmap's slow path, and of the scripting inside forward mode.
@pytest.mark.parametrize("jacobian", [torch.func.jacfwd, torch.func.jacrev])
def test_the_jacobian_is_the_weight(jacobian):
    weight, floats = random_weight("q4_0", 5, 32)
    by_x, by_bias = jacobian(lambda x, bias: gllm_ext.linear(x, weight, bias), (0, 1))(torch.randn(32), torch.randn(5))
    assert torch.equal(by_x, floats)
    assert torch.equal(by_bias, torch.eye(5))


def test_autocast_casts_the_input():
    weight, x = random_weight("q4_0", 5, 32)[0], torch.randn(3, 32)
    with torch.autocast("cpu", torch.bfloat16):
        result = gllm_ext.linear(x, weight)
    assert_same_bits(result, gllm_ext.linear(x.bfloat16(), weight))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 63)}, ValueError, r"\[2, 63\].*64 features"),
        ({"x": torch.tensor(1.0)}, ValueError, "64 features"),
        ({"x": torch.ones(64).double()}, TypeError, "x must be float32"),
        ({"x": torch.ones(64).long()}, TypeError, "x must be float32"),
        ({"x": [1.0] * 64}, TypeError, "x must be"),
        ({"weight": torch.ones(5, 64)}, TypeError, "QuantizedTensor"),
        ({"weight": gllm_ext.quantize(torch.ones(2, 5, 64), "q8_0")}, ValueError, "matrix"),
        ({"weight": gllm_ext.quantize(torch.ones(5, 64), "q8_0").requires_grad_()}, ValueError, "cannot be trained"),
        ({"weight": gllm_ext.quantize(torch.ones(5, 64), "q8_0").to("meta")}, ValueError, "one device.*meta"),
        ({"bias": torch.ones(5, device="meta", requires_grad=True)}, ValueError, "one device.*meta"),
        ({"bias": torch.ones(4)}, ValueError, "bias has shape"),
        ({"bias": torch.ones(5).long()}, TypeError, "bias must be float32"),
        ({"bias": 1.0}, TypeError, "bias must be"),
        ({"activation": "tanh"}, ValueError, "unknown activation 'tanh'"),
        ({"activation": F.relu}, ValueError, "unknown activation"),
        ({"precision": None}, ValueError, "unknown precision None"),
        ({"precision": "int3"}, ValueError, "unknown precision 'int3'"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"x": torch.ones(64), "weight": gllm_ext.quantize(torch.ones(5, 64), "q8_0")}
    with pytest.raises(error, match=message):
        gllm_ext.linear(**arguments | change)
