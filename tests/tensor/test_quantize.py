import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

import gllm_ext
from gllm_ext._operators.group_quantizers import CODE_DTYPES, quantize_groups
from support.blocks import from_hex, libggml_vectors

WRITABLE = [name for name, info in gllm_ext.formats().items() if info.writable and name not in CODE_DTYPES]
IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
FP4 = [-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6]
# The searched formats that the gguf package dequantizes have these levels, and may have a minimum in each group.
LEVELS = {
    "q4_0": (range(-8, 8), False),
    "q4_1": (range(16), True),
    "q5_0": (range(-16, 16), False),
    "q5_1": (range(32), True),
    "q2_k": (range(4), True),
    "q3_k": (range(-4, 4), False),
    "q4_k": (range(16), True),
    "q5_k": (range(32), True),
    "q6_k": (range(-32, 32), False),
    "iq4_nl": (IQ4, False),
    "iq4_xs": (IQ4, False),
    "tq1_0": (range(-1, 2), False),
    "tq2_0": (range(-1, 2), False),
}


def random_importance(columns):
    return torch.randn(columns).mul(1.5).exp()


def dequantized_by_gguf(packed):
    return gguf.dequantize(packed.to_blocks().numpy(), gguf.GGMLQuantizationType[packed.format.upper()])


def squared_error(dequantized, weight, importance=None):
    squares = (np.asarray(dequantized, np.float64) - weight.numpy()) ** 2
    return (squares if importance is None else squares * importance.numpy()).sum()


def nearest(x, levels):
    levels = np.array(levels, np.float64)
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, x)]


def round_to_nearest(weight, group_size, levels, has_minimum=False):
    """Puts each group's extremes on the outermost levels, with scales of unlimited precision."""
    x = weight.double().numpy().reshape(-1, group_size)
    low = x.min(axis=1, keepdims=True) if has_minimum else 0
    scale = np.take_along_axis(x - low, np.abs(x - low).argmax(axis=1, keepdims=True), axis=1) / max(levels, key=abs)
    return (nearest((x - low) / scale, levels) * scale + low).reshape(weight.shape)


def awkward_weights():
    weight = torch.randn(67, 1056) * torch.logspace(-7, 2, 67)[:, None]
    weight[3] = 0
    weight[4] = 0.37
    weight[5] = torch.randint(-254, 255, (1056,)) / 2  # ties
    weight[5, ::32] = 127
    weight[6] = torch.randint(-3, 4, (1056,))  # extremes of both signs
    return weight


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "f32", "f16", "bf16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_bytes_equal_the_gguf_packages(format, dtype, isa):
    weight = awkward_weights().to(dtype)
    weight[weight == 0] = 0  # It is arbitrary which of two zeros is the smaller.
    expected = gguf.quantize(weight.float().numpy(), gguf.GGMLQuantizationType[format.upper()]).view(np.uint8)
    packed = gllm_ext.quantize(weight, format)
    assert (packed.format, packed.shape, packed.dtype) == (format, weight.shape, dtype)
    np.testing.assert_array_equal(packed.to_blocks().numpy(), expected)


def test_q8_1_equals_libggmls():
    vector = libggml_vectors()["quantized"]["q8_1"]
    packed = gllm_ext.quantize(from_hex(vector["weights"], torch.float32)[None], "q8_1")
    assert torch.equal(packed.to_blocks()[0], from_hex(vector["blocks"], torch.uint8))


def test_q8_k_holds_its_scale_codes_and_sums():
    weight = torch.randn(19, 256)
    x, blocks = weight.numpy(), gllm_ext.quantize(weight, "q8_k").to_blocks().numpy()
    inverse = np.float32(-127) / np.take_along_axis(x, np.abs(x).argmax(axis=1, keepdims=True), axis=1)
    codes = np.rint(x * inverse).astype(np.int8)
    parts = 1 / inverse, codes, codes.reshape(19, 16, 16).sum(axis=2, dtype=np.int16)
    np.testing.assert_array_equal(blocks, np.hstack([part.view(np.uint8) for part in parts]))


def test_q1_0_keeps_signs_and_the_mean_magnitude():
    weight, importance = torch.randn(19, 128), random_importance(128)
    mean = (weight.abs() * importance).sum(dim=1, keepdim=True) / importance.sum()
    dequantized = gllm_ext.quantize(weight, "q1_0", importance=importance).dequantize()
    torch.testing.assert_close(dequantized, weight.sign() * mean, rtol=2**-11 + 128 * 2**-24, atol=0)


def test_q2_0_beats_round_to_nearest():
    weight = torch.randn(19, 192)
    plain = round_to_nearest(weight, 64, range(-1, 3))
    assert squared_error(gllm_ext.quantize(weight, "q2_0").dequantize(), weight) < squared_error(plain, weight)


@pytest.mark.parametrize("format", LEVELS)
def test_searches_beat_round_to_nearest_and_importance_helps(format):
    weight, importance = torch.randn(37, 768) * 0.05, random_importance(768)
    plain = round_to_nearest(weight, gllm_ext.formats()[format].group_size, *LEVELS[format])
    even, weighted = (
        dequantized_by_gguf(gllm_ext.quantize(weight, format, importance=w)) for w in (torch.ones(768), importance)
    )
    assert squared_error(even, weight) < squared_error(plain, weight)
    assert squared_error(weighted, weight, importance) < squared_error(even, weight, importance)


@pytest.mark.parametrize("format", ["q3_k", "q6_k", "iq4_nl", "iq4_xs"])
def test_every_code_is_the_nearest_for_its_stored_scale(format):
    weight = torch.randn(9, 512)
    packed, info = gllm_ext.quantize(weight, format), gllm_ext.formats()[format]
    # With every bit of its codes cleared, a group dequantizes to its scale times the lowest level.
    code_bytes = {"q3_k": slice(0, 96), "q6_k": slice(0, 192), "iq4_nl": slice(2, 18), "iq4_xs": slice(8, 136)}[format]
    cleared = packed.to_blocks().numpy().reshape(-1, info.block_bytes).copy()
    cleared[:, code_bytes] = 0
    levels = LEVELS[format][0]
    scale = gguf.dequantize(cleared, gguf.GGMLQuantizationType[format.upper()]).reshape(9, 512) / np.float64(levels[0])
    t = weight.numpy() / scale
    assert (abs(dequantized_by_gguf(packed) / scale - t) <= abs(nearest(t, levels) - t) + 127 * 2**-21).all()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_fp4_is_no_worse_than_the_usual_scale_in_any_group(format):
    weight = torch.randn(37, 320) * torch.logspace(-1, 2, 37)[:, None]
    x = weight.double().numpy().reshape(-1, gllm_ext.formats()[format].group_size)
    largest = np.abs(x).max(axis=1, keepdims=True)
    if format == "mxfp4":
        scale = 2 ** (np.floor(np.log2(largest)) - 2)
    else:
        scale = (largest / 6).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
    dequantized = dequantized_by_gguf(gllm_ext.quantize(weight, format)).reshape(x.shape)
    ours, usual = (((y - x) ** 2).sum(axis=1) for y in (dequantized, nearest(x / scale, FP4) * scale))
    assert (ours <= usual * (1 + 32 * 2**-23)).all()  # The search sums in f32.
    assert ours.sum() < usual.sum()


@pytest.mark.parametrize("format", ["tq1_0", "tq2_0"])
def test_ternary_weights_are_written_as_the_gguf_package_writes_them(format):
    weight = torch.randint(-1, 2, (19, 512)) * torch.rand(19, 1).half().float()
    expected = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[format.upper()])
    np.testing.assert_array_equal(gllm_ext.quantize(weight, format).to_blocks().numpy(), expected)


@pytest.mark.parametrize("format", WRITABLE)
def test_bytes_depend_on_neither_isa_nor_threads_nor_other_rows(format, isa, threads, monkeypatch):
    weight = awkward_weights()[:, :1024].bfloat16()
    for importance in (None, random_importance(1024)):
        threads(2)
        blocks = gllm_ext.quantize(weight, format, importance=importance).to_blocks()
        threads(1)
        with monkeypatch.context() as patch:
            patch.delenv("GLLM_CPU_ISA")
            assert torch.equal(
                gllm_ext.quantize(weight[2:].float(), format, importance=importance).to_blocks(), blocks[2:]
            )


@pytest.mark.parametrize("format", WRITABLE)
@pytest.mark.parametrize("size", [0, 1e-44, 1e-40, 1e-30, 1e-12, 1e-7, 1e-4, 300])
def test_no_size_of_weight_or_importance_does_harm(format, size):
    weight = torch.randn(5, 512)
    weight[1], weight[2], weight[3], weight[4, 1:] = 1, -1, weight[3].abs() / 100 + 1, 0
    weight *= size
    sparse = torch.zeros(512).index_fill(0, torch.tensor([3, 40, 41]), 3e38)
    for importance in (None, torch.zeros(512), sparse, torch.full((512,), 1e-44)):
        dequantized = gllm_ext.quantize(weight, format, importance=importance).dequantize()
        assert ((dequantized - weight).abs().amax(dim=1) <= 2 * weight.abs().amax(dim=1)).all()


@pytest.mark.parametrize("format", LEVELS)
def test_only_the_ratios_of_importance_matter(format):
    weight = torch.randn(5, 512)
    first, *others = (gllm_ext.quantize(weight, format, importance=torch.full((512,), w)) for w in (1.0, 0.0, 1e38))
    assert all(torch.equal(other.to_blocks(), first.to_blocks()) for other in others)


@pytest.mark.parametrize("format", ["q2_k", "q4_k", "q5_k"])
def test_k_quants_hold_weights_that_are_all_far_from_zero(format):
    weight = (1 + torch.rand(8, 256) / 20) * torch.tensor([1, -1]).repeat(4)[:, None]
    assert (gllm_ext.quantize(weight, format).dequantize() - weight).abs().max() < 1.05 / 15


@pytest.mark.parametrize("shape", [(0, 256), (3, 0)])
def test_groups_of_empty_matrices(shape):
    assert quantize_groups(torch.ones(shape), "int4", 32, torch.ones(shape[1]))[0].shape == shape


def test_views_and_leading_dimensions():
    weight = torch.randn(64, 3, 5).permute(2, 1, 0).requires_grad_()
    expected = gllm_ext.quantize(weight.detach().reshape(15, 64).clone(), "q4_1").to_blocks().view(5, 3, -1)
    assert torch.equal(gllm_ext.quantize(weight, "q4_1", group_size=32).to_blocks(), expected)


@pytest.mark.parametrize("format", WRITABLE)
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_weights_that_are_not_finite_are_refused_by_place(format, bad):
    weight = torch.randn(300, 512)
    weight[290, 0] = weight[9, 0] = weight[7, 256] = bad
    with pytest.raises(ValueError, match="row 7, column 256"):
        gllm_ext.quantize(weight, format)


@pytest.mark.parametrize("format", [name for name in WRITABLE if name not in ("f32", "bf16", "q8_k", "mxfp4")])
@pytest.mark.parametrize("size", [1e10, 1e25, 5e37])
def test_weights_too_large_for_the_scales_are_refused(format, size):
    size = 5e37 if format == "nvfp4" else size  # Its global scale takes the others.
    with pytest.raises(ValueError, match=f"too large for {format}"):
        gllm_ext.quantize(torch.randn(2, 256) * size, format)


@pytest.mark.parametrize("format", ["q8_k", "mxfp4"])
@pytest.mark.parametrize("power", [-100, 120])
def test_wide_scales_serve_the_range_of_f32(format, power):
    weight = torch.randn(3, 256)
    expected = gllm_ext.quantize(weight, format).dequantize() * 2.0**power
    assert torch.equal(gllm_ext.quantize(weight * 2.0**power, format).dequantize(), expected)


@pytest.mark.parametrize(
    ("weight", "format", "options", "error", "message"),
    [
        (torch.ones(2, 33), "q4_0", {}, ValueError, "multiple of 32 weights, not 33"),
        (torch.ones(32), "q4_0", {}, ValueError, "out_features"),
        (torch.ones(2, 32, dtype=torch.int8), "q4_0", {}, TypeError, "int8"),
        (np.ones((2, 32)), "q4_0", {}, TypeError, "ndarray"),
        (torch.ones(2, 256), "awq4", {}, ValueError, "read but not written"),
        (torch.ones(2, 64), "q4_0", {"group_size": 64}, ValueError, "groups of 32"),
        (torch.ones(2, 64), "q4_0", {"importance": torch.ones(2, 32)}, ValueError, r"\[64\], not \[2, 32\]"),
        (torch.ones(2, 64), "q4_0", {"importance": torch.ones(64).half()}, TypeError, "importance must be float32"),
        (torch.ones(2, 64), "q4_0", {"importance": [1.0] * 64}, TypeError, "importance must be a tensor"),
        (torch.ones(2, 64), "q4_0", {"importance": 5 - torch.arange(64.0)}, ValueError, "column 6 holds -1"),
        (torch.ones(2, 64), "q4_0", {"importance": 1 / torch.arange(64.0)}, ValueError, "column 0 holds inf"),
        (torch.ones(2, 64), "q4_0", {"importance": torch.zeros(64) / 0}, ValueError, "column 0 holds nan"),
        (gllm_ext.quantize(torch.ones(2, 32), "q8_0"), "q4_0", {}, TypeError, "already q8_0"),
    ],
)
def test_bad_arguments(weight, format, options, error, message):
    with pytest.raises(error, match=message):
        gllm_ext.quantize(weight, format, **options)


def groups_of(matrix, size):
    return np.split(np.asarray(matrix), range(size, matrix.shape[1], size), axis=1)


def dequantize_groups(codes, scales, size):
    return codes.float() * scales.repeat_interleave(size, dim=1)[:, : codes.shape[1]]


@pytest.mark.parametrize("size", [1, 7, 128, 5000])
@pytest.mark.parametrize(
    ("format", "dtype", "top"),
    [("int8", np.int8, 127), ("fp8_e4m3", ml_dtypes.float8_e4m3fn, 448), ("fp8_e5m2", ml_dtypes.float8_e5m2, 57344)],
)
def test_bytes_are_scaled_by_the_largest_magnitude(format, dtype, top, size, isa):
    weight = awkward_weights()[:21, :1001]
    weight[7] *= torch.logspace(-12, 0, 1001)  # subnormal codes
    weight[8] = torch.randn(1001) * 1e-40  # subnormal scales
    weight[9] = torch.randint(-255, 256, (1001,)) * top / 448  # ties
    weight[9, ::7] = top
    codes, scales = quantize_groups(weight, format, size, None)
    assert (codes.dtype, codes.shape, scales.dtype) == (CODE_DTYPES[format], weight.shape, torch.float32)
    expected_scales = np.stack([np.abs(x).max(axis=1) for x in groups_of(weight, size)], axis=1) / np.float32(top)
    divisors = np.where(expected_scales > 0, expected_scales, 1)[:, np.arange(1001) // size]
    t = np.clip(weight.numpy() / divisors, -top, top)
    expected = (np.rint(t) if format == "int8" else t).astype(dtype)
    np.testing.assert_array_equal(scales.numpy(), expected_scales)
    np.testing.assert_array_equal(codes.view(torch.uint8).numpy(), expected.view(np.uint8))


@pytest.mark.parametrize("size", [13, 128, 1001])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("format", "half"), [("int4", 8), ("int2", 2)])
def test_searched_scales_come_within_two_percent_of_a_fine_scan(format, half, is_weighted, size):
    weight, importance = torch.randn(11, 1001), random_importance(1001) if is_weighted else torch.ones(1001)
    codes, scales = quantize_groups(weight, format, size, importance if is_weighted else None)
    assert (codes.dtype, codes.min(), codes.max()) == (torch.int8, -half, half - 1)
    scanned = 0
    for x, w in zip(groups_of(weight, size), groups_of(importance[None], size), strict=True):
        tried = np.linspace(-1.5, 1.5, 600)[:, None, None] * np.abs(x).max(axis=1, keepdims=True) / half
        scanned += (w * (np.clip(np.rint(x / tried), -half, half - 1) * tried - x) ** 2).sum(axis=2).min(axis=0).sum()
    assert squared_error(dequantize_groups(codes, scales, size), weight, importance) <= 1.02 * scanned


def test_int1_keeps_signs_and_the_mean_magnitude():
    weight, importance = torch.randn(19, 101), random_importance(101)
    weight[0, 0] = 0
    codes, scales = quantize_groups(weight, "int1", 24, importance)
    pairs = zip(groups_of(weight, 24), groups_of(importance[None], 24), strict=True)
    assert torch.equal(codes, torch.where(weight < 0, -1, 1).to(torch.int8))
    means = np.stack([np.average(np.abs(x), axis=1, weights=w[0]) for x, w in pairs], axis=1)
    np.testing.assert_allclose(scales.numpy(), means, rtol=24 * 2**-23)


@pytest.mark.parametrize("format", CODE_DTYPES)
def test_groups_depend_on_neither_isa_nor_threads_nor_magnitude(format, isa, threads, monkeypatch):
    weight, importance = awkward_weights().half().t().contiguous().t(), random_importance(1056)
    importance[:200] = 0
    threads(2)
    codes, scales = quantize_groups(weight, format, 50, importance)
    threads(1)
    monkeypatch.delenv("GLLM_CPU_ISA")
    for factor in (1, 2.0**-70, 2.0**110):
        other_codes, other_scales = quantize_groups(weight.float() * factor, format, 50, importance)
        assert torch.equal(other_codes.view(torch.uint8), codes.view(torch.uint8))
        assert torch.equal(other_scales, scales * factor)
    assert not scales[3].any()


@pytest.mark.parametrize("format", CODE_DTYPES)
@pytest.mark.parametrize("bad", [float("nan"), -float("inf"), 3e38])
def test_groups_that_cannot_be_held_are_refused_by_place(format, bad):
    weight = torch.randn(40, 100)
    weight[33, 0] = weight[21, 99] = bad
    with pytest.raises(ValueError, match="group at row 21, column 90"):
        quantize_groups(weight, format, 30, None)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 8), "int3", 4, None), ValueError, "choose from int8"),
        ((torch.ones(8), "int4", 4, None), ValueError, "two dimensions"),
        ((torch.ones(2, 8).double(), "int4", 4, None), TypeError, "float64"),
        ((torch.ones(2, 8), "int4", 0, None), ValueError, "positive, not 0"),
        ((torch.ones(2, 8), "int4", 4.0, None), TypeError, "integer, not float"),
        ((torch.ones(2, 8), "int4", 4, -torch.ones(8)), ValueError, "not negative"),
    ],
)
def test_bad_arguments_for_groups(arguments, error, message):
    with pytest.raises(error, match=message):
        quantize_groups(*arguments)
