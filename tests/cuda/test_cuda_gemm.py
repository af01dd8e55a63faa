"""The tensor-core main loops, against the C++ reference. Gemm.run asserts which kernel was launched."""

import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import gllm_ext
from gllm_ext import QuantizedTensor
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._formats.info import LAYOUTS
from support.blocks import FORMATS, expected_weights, random_bytes, random_weight
from support.cards import MAIN_SM, EmulatedCard, emulated_params, on_sms, sweep
from support.gemms import Loop, distinct_kernels, gemms, loops_of
from support.products import ACTIVATIONS, TF32_TOLERANCES, assert_close, awkward_columns

REAL = [pytest.param(unit, marks=pytest.mark.gpu) for unit in ("real", "real-mma", "real-wmma")]
# Every GPU can be forced to take the WMMA loop, which is the same source on all.
BORROWED = [pytest.param("wmma", id=f"wmma-on-sm_{MAIN_SM}", marks=pytest.mark.full)]


class WideLoop(Loop):
    def gemms(self, format, dtype=None):
        return gemms(self.target, self.family, format, dtype and [dtype])

    def check(self, gemm, tokens, rows, columns, bias=None, activation=None, parts=1, cluster=1, **options):
        weight, floats = random_weight(gemm.format, rows, awkward_columns(gemm.format, columns))
        x = torch.randn(tokens, floats.shape[1], dtype=gemm.dtype)
        results = [gemm.run(card, x, weight, bias, activation, parts, cluster) for card in self.cards(**options)]
        # Rounding to bf16 moves all of a group's equal weights alike, by up to 1/256, so the reference gets the same
        # weights. Without their mantissas they round in another way, and the reference keeps the exact ones.
        if gemm.dtype == torch.bfloat16 and not gemm.tile_config.defers_mantissas:
            weight = gllm_ext.quantize(floats, "bf16")
        assert_close(results[0], x, weight, floats, bias, activation, tolerances=TF32_TOLERANCES)
        assert torch.equal(results[0], results[-1]), "the order in which warps and blocks ran has changed the bits"


@pytest.fixture(params=emulated_params() + BORROWED + (REAL if torch.cuda.is_available() else []))
def loop(request):
    return WideLoop(request.param)


@pytest.mark.parametrize("format", sweep(FORMATS))
def test_every_layout(loop, format):
    """The layouts take turns at the types and tiles."""
    kernels = distinct_kernels(loop.target, loop.family, format)
    loop.check(kernels[FORMATS.index(format) % len(kernels)], 13, 20, 520)


@pytest.mark.parametrize(
    "format",
    [pytest.param(name, marks=pytest.mark.each_sm if name == "q4_k" else pytest.mark.full) for name in FORMATS],
)
def test_every_kernel(loop, format):
    for index, gemm in enumerate(distinct_kernels(loop.target, loop.family, format)):
        has_several_panels = index == 0 or format in ("q4_0", "f16")
        loop.check(gemm, gemm.tile_config.tokens - 3, gemm.tile_config.rows - 20, 520 if has_several_panels else 220)


@pytest.mark.parametrize("format", ["q5_0", "f32"])
@pytest.mark.parametrize("columns", [1, 4400], ids=["shorter-than-the-rings", "many-times-round"])
def test_every_depth_of_pipeline(loop, format, columns):
    smallest = {(gemm.dtype.itemsize, gemm.tile_config.stages): gemm for gemm in reversed(loop.gemms(format))}
    for gemm in smallest.values():
        loop.check(gemm, 5, 19, columns // gemm.dtype.itemsize * 2 if format != "f32" else columns // 4)


@pytest.mark.parametrize("format", ["q4_1", "bf16"])
@pytest.mark.parametrize(("parts", "cluster", "sm_count"), [(1, 1, 3), (2, 1, 1), (1, 2, 5), (2, 2, 2)])
@pytest.mark.each_sm
def test_several_tiles_for_each_block(loop, format, parts, cluster, sm_count):
    gemm = loop.gemms(format, torch.float16)[0]
    # Five tiles of tokens are a band and a bit.
    tokens, rows = gemm.tile_config.tokens * (4 if parts == 1 else 1) + 1, gemm.tile_config.rows + 4
    loop.check(gemm, tokens, rows, 290, None, None, parts, min(cluster, gemm.cluster_size(parts)), sm_count=sm_count)


def test_a_card_can_be_given_fewer_sms_than_it_has():
    """That is how a real card's persistent blocks get a second job in the test above."""
    card, (weight, floats), x = EmulatedCard(90), random_weight("q4_k", 7 * 128, 256), torch.randn(9, 256).half()
    with on_sms(3):
        assert_close(gemms(card.target, card.target.families[0], "q4_k")[0].run(card, x, weight), x, weight, floats)
    assert card.gpu.launches[-1].grid[0] == 3 * 2  # Two blocks of this tile share an SM.


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow
def test_random_shapes_plans_and_epilogues(loop, seed):
    choose = random.Random(seed)
    gemm = choose.choice(loop.gemms(choose.choice(FORMATS)))
    rows, columns = choose.choice([1, 15, 17, 64, 129, 132, 260]), awkward_columns(gemm.format, choose.randrange(900))
    tokens = choose.choice([1, 9, gemm.tile_config.tokens // 2 + 1, gemm.tile_config.tokens + 1])
    bias = choose.choice([None, torch.randn(rows), torch.randn(rows, dtype=gemm.dtype)])
    parts = choose.choice([1, -(-columns // 256)])
    cluster = gemm.cluster_size(parts) if rows in (129, 132) else 1
    loop.check(gemm, tokens, rows, columns, bias, choose.choice([None, *ACTIVATIONS]), parts, cluster, sm_count=4)


def test_uneven_splits_of_k(loop):
    loop.check(loop.gemms("q5_0")[0], 7, 36, 6 * 256 + 32, torch.randn(36), "silu", parts=3)


@loops_of(90, 100, 120)
@pytest.mark.parametrize(("tile", "parts", "columns"), [(16, 8, 8), (32, 3, 7), (64, 5, 5), (256, 2, 2)])
@pytest.mark.each_sm
def test_a_cluster_adds_up_its_splits_to_the_same_bits_as_the_second_kernel(loop, tile, parts, columns):
    """Each GPU takes its largest tile up to that size, with the fewest stages, which the sums must fit into."""
    fitting = (gemm for gemm in loop.gemms("q4_k", torch.bfloat16) if gemm.tile_config.tokens <= tile)
    gemm = max(fitting, key=lambda gemm: gemm.tile_config.tokens)
    tokens, rows = (tile + 3, 131) if tile == 16 else (gemm.tile_config.tokens - 5, gemm.tile_config.rows - 92)
    weight, floats = random_weight("q4_k", rows, 256 * columns)
    x, bias = torch.randn(tokens, 256 * columns, dtype=gemm.dtype), torch.randn(rows)
    expected = gemm.run(next(loop.cards()), x, weight, bias, "silu", parts)
    assert_close(expected, x, weight, floats, bias, "silu")
    for card in loop.cards(sm_count=2):
        assert torch.equal(gemm.run(card, x, weight, bias, "silu", parts, cluster=parts), expected)


def test_a_gpu_without_clusters_refuses_one():
    card, weight = EmulatedCard(89), random_weight("q4_k", 16, 512)[0]
    gemm = gemms(card.target, card.target.families[0], "q4_k")[0]
    with pytest.raises(ValueError, match="clusters need SM90"):
        gemm.run(card, torch.ones(9, 512).half(), weight, parts=2, cluster=2)


@loops_of(90)
@pytest.mark.parametrize(("tile", "dtype"), [(16, torch.float16), (64, torch.bfloat16), (256, torch.bfloat16)], ids=str)
def test_tma_stores_a_16_bit_result_up_to_its_edges(loop, tile, dtype):
    """Rows of y are whole vectors, but end within a warp's row tile. A block has several work tiles."""
    (gemm,) = (gemm for gemm in loop.gemms("q4_k", dtype) if gemm.tile_config.tokens == tile)
    loop.check(gemm, tile + 5, 200, 256, torch.randn(200, dtype=dtype), sm_count=1)


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q2_k", "q8_k", "iq4_xs", "iq2_s", "mxfp4", "nvfp4", "fp8_e4m3"])
@pytest.mark.slow
def test_weights_are_rounded_at_most_three_times_over_the_types_range(loop, format):
    """Rows of an identity matrix pick weights out one by one. The scale, the offset and the result are rounded."""
    info = LAYOUTS[format]
    pool = random_bytes(format, 8192, seed=1)
    largest = expected_weights(format, pool).abs().amax(dim=1)
    for gemm in {gemm.dtype: gemm for gemm in loop.gemms(format)}.values():
        least, most = (1e-2, 3e4) if gemm.dtype == torch.float16 else (1e-30, 1e30)
        blocks = pool[((largest > least) & (largest < most)).numpy()][: 16 * 256 // info.block_size].reshape(16, -1)
        weight, floats = QuantizedTensor.from_blocks(torch.from_numpy(blocks), format), expected_weights(format, blocks)
        actual = gemm.run(next(loop.cards()), torch.eye(256, dtype=gemm.dtype)[::3], weight).T.double()
        sizes = floats.abs().view(16, -1, info.group_size).amax(-1).repeat_interleave(info.group_size, 1)
        rounding = 2.0**-8 if gemm.dtype == torch.bfloat16 else 2.0**-11
        # A tensor core aligns its terms as if a zero were 2^-126, so a row's largest weight cuts off far smaller ones.
        floor = 2.0**-24 if gemm.dtype == torch.float16 else 2.0**-148 * floats.abs().amax(1, keepdim=True).double()
        assert ((actual - floats[:, ::3]).abs() <= 3 * rounding * sizes[:, ::3] + floor).all(), gemm


def multiplied_and_exact_weights(loop, format, spread=1):
    """The bf16 weights are read from the f32 sums of split-K, since rounding y would add an error of its own."""
    weight = gllm_ext.quantize(spread * torch.randn(256, 768) + torch.linspace(-4, 4, 256)[:, None], format)
    gemm, allocate, allocated = loop.gemms(weight._layout, torch.bfloat16)[0], cuda._workspace_and_choices, []

    def keep(*arguments):
        allocated.extend(result := allocate(*arguments))
        return result

    with mock.patch.object(cuda, "_workspace_and_choices", keep):
        gemm.run(next(loop.cards()), torch.eye(768, dtype=torch.bfloat16)[::7], weight, parts=2)
    return allocated[0].cpu().view(2, -1, 256).sum(0).T, weight.dequantize()[:, ::7]


@loops_of(80, 89, 90, 100, 120)
@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q2_k", "q4_k", "q5_k", "q6_k", "q8_0", "int4"])
def test_weights_in_bf16_are_as_close_as_if_rounded_once(loop, format):
    """Rounding a scale or an offset first would add a quarter or more. The rows' means move the offsets about."""
    actual, floats = multiplied_and_exact_weights(loop, format)
    assert (actual - floats).norm() <= 1.03 * (floats.bfloat16() - floats).norm()


@loops_of(80, 90)
@pytest.mark.parametrize("format", ["q4_1", "q5_1"])
@pytest.mark.parametrize("spread", [0, 1e-5, 1e-4, 1e-3])
def test_a_nearly_constant_group_is_rounded_once_too(loop, format, spread):
    actual, floats = multiplied_and_exact_weights(loop, format, spread)
    assert (actual - floats).norm() <= 1.03 * (floats.bfloat16() - floats).norm()


@loops_of(80, 90)
@pytest.mark.parametrize("format", ["q3_k", "q6_k", "iq4_xs", "iq3_s"])
def test_a_weight_without_its_mantissa_or_an_offset_is_within_half_an_ulp(loop, format):
    actual, floats = multiplied_and_exact_weights(loop, format)
    assert ((actual - floats).abs() <= 2.0**-8 * floats.abs()).all()


@loops_of(80, 90)
@pytest.mark.parametrize("format", ["q4_k", "q6_k", "iq4_xs"])
@pytest.mark.each_sm
def test_block_scales_of_any_size_may_follow_each_other_in_bf16(loop, format):
    """The accumulators change their units with each block. One block is zero, and one is constant."""
    sizes = torch.tensor([1, 0, 3e-4, 1, 700, 0.02])
    floats = torch.randn(20, 6, 256) * sizes[:, None]
    floats[:, 3] = -0.37
    weight = gllm_ext.quantize(floats.flatten(1), format)
    x = (torch.randn(9, 6, 256) / sizes.clamp(min=1e-4)[:, None]).flatten(1).bfloat16()
    for gemm in {gemm.tile_config.tokens: gemm for gemm in loop.gemms(format, torch.bfloat16)}.values():
        if gemm.tile_config.tokens in (16, 64):
            assert gemm.tile_config.defers_mantissas
            assert_close(gemm.run(next(loop.cards()), x, weight), x, weight, weight.dequantize())


@pytest.mark.parametrize("poison", [float("nan"), -float("inf")])
def test_nan_and_infinity_reach_their_own_token_and_no_other(loop, poison):
    weight, _ = random_weight("q4_1", 16, 288)
    for gemm in {gemm.dtype: gemm for gemm in reversed(loop.gemms("q4_1"))}.values():
        clean = torch.randn(3, 288, dtype=gemm.dtype)
        x = clean.clone()
        x[1, 2] = poison  # just past the end of token 0, whose last k-block is not full
        before, after = (gemm.run(next(loop.cards()), inputs, weight, activation="gelu") for inputs in (clean, x))
        assert not after[1].isfinite().any()
        assert torch.equal(after[::2], before[::2])


@pytest.mark.parametrize("parts", [1, 2])
def test_sums_stay_in_f32_until_the_epilogue_is_done(loop, parts):
    weight, x = gllm_ext.quantize(torch.full((4, 512), -4.0), "q4_0"), torch.full((9, 512), 75.0).half()
    gemm, card = loop.gemms("q4_0", torch.float16)[0], next(loop.cards())
    assert (gemm.run(card, x, weight, torch.full((4,), 153601.0), parts=parts) == 1).all()
    assert (gemm.run(card, x, weight, activation="silu", parts=parts) == 0).all()


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"parts": 0}, "empty"),
        ({"parts": 7}, "empty"),
        ({"cluster": 2}, "clusters"),
        ({"cluster": 0}, "clusters"),
        ({"parts": 4, "cluster": 2}, "clusters"),
        ({"parts": 16, "cluster": 16}, "clusters"),
    ],
)
def test_the_native_module_checks_the_plan_itself(loop, choices, message):
    gemm, weight = loop.gemms("q4_0", torch.float16)[0], random_weight("q4_0", 16, 4096)[0]
    with pytest.raises(ValueError, match=message):
        gemm.run(next(loop.cards()), torch.ones(9, 4096).half(), weight, **choices)


def test_a_tile_that_no_kernel_has_is_refused(loop):
    gemm = replace(loop.gemms("q4_0", torch.float16)[0], tile_config=SimpleNamespace(tokens=24, rows=128, stages=2))
    with pytest.raises(ValueError, match="no kernel"):
        gemm.run(next(loop.cards()), torch.ones(9, 64).half(), random_weight("q4_0", 16, 64)[0])
