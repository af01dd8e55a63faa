"""The main loops with narrow inputs and 2:4 weights. Gemm.run asserts which kernels were launched."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
import torch

import gllm_ext
from gllm_ext import QuantizedTensor, sparse
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._cli.self_check import SparseFormatCheck
from gllm_ext._formats.layouts import SPARSE_LAYOUTS, value_layout
from support import rounding
from support.blocks import assert_same_bits
from support.cards import emulated_params
from support.gemms import NARROW_INPUTS, Loop, distinct, gemm_name, loops_of, narrow_and_sparse_gemms, one_of_each_input
from support.narrow import FORMAT_OF_SPARSE_LAYOUT, uneven, weight_in
from support.products import ACTIVATIONS, TOLERANCES, assert_close

REAL = [pytest.param("real", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []
FP8, BLOCK_SCALED = {"fp8_e4m3", "fp8_e5m2"}, {"mxfp8", "mxfp4", "nvfp4"}
# What the tensor cores of each SM are given, dense and sparse.
DENSE_INPUTS = {
    70: set(),
    75: {"int8", "int4"},
    80: {"int8", "int4"},
    86: {"int8", "int4"},
    89: {"int8", "int4"} | FP8,
    90: {"int8"} | FP8,
    100: {"int8"} | FP8 | BLOCK_SCALED,
    103: FP8 | BLOCK_SCALED,
    120: {"int8"} | FP8 | BLOCK_SCALED,
}
SPARSE_INPUTS = {
    sm: {"f16", "bf16"} | inputs - {"int8", "int4", "mxfp8"} if sm >= 80 else set()
    for sm, inputs in DENSE_INPUTS.items()
}


class NarrowLoop(Loop):
    def gemms(self, wanted=lambda gemm: True):
        return [gemm for gemm in narrow_and_sparse_gemms(self.target) if wanted(gemm)]

    def one_of_each_input(self, wanted=lambda gemm: True):
        return one_of_each_input(self.target, wanted)

    def tolerances(self, gemm):
        """The FP8 units of Ada and Hopper add up a run in 13 fraction bits, and cut each term off there."""
        is_short = gemm.input in FP8 and self.target.architecture.sm in (89, 90)
        return TOLERANCES | {torch.float32: 2.0**-8} if is_short else TOLERANCES

    def check(self, gemm, tokens, rows, columns, dtype=None, bias=None, activation=None, parts=1, cluster=1, **options):
        weight, floats = weight_in(gemm.format, rows, columns)
        dtype = dtype or gemm.dtype
        x = uneven(tokens, floats.shape[1], dtype)
        results = [gemm.run(card, x, weight, bias, activation, parts, cluster) for card in self.cards(**options)]
        assert_close(results[0], x, weight, floats, bias, activation, gemm.precision, self.tolerances(gemm))
        assert torch.equal(results[0], results[-1]), f"the order in which warps ran has changed the bits of {gemm}"


@pytest.fixture(params=emulated_params() + REAL)
def loop(request):
    return NarrowLoop(request.param)


@pytest.mark.each_sm
def test_one_kernel_of_each_input(loop):
    for gemm in loop.one_of_each_input():
        loop.check(gemm, 9, 20, 800 if value_layout(gemm.format) else 400)


@pytest.mark.full
def test_every_kernel(loop):
    kernels = distinct(loop.gemms())
    for is_sparse, inputs in ((False, DENSE_INPUTS), (True, SPARSE_INPUTS)):
        present = {gemm.input for gemm in kernels if bool(value_layout(gemm.format)) == is_sparse}
        assert present >= inputs[loop.target.architecture.sm]
    for gemm in kernels:
        loop.check(
            gemm, gemm.tile_config.tokens - 3, gemm.tile_config.rows - 20, 800 if value_layout(gemm.format) else 400
        )


@pytest.mark.parametrize("columns", [1, 5000], ids=["shorter-than-the-rings", "many-times-round"])
@pytest.mark.slow
def test_every_depth_of_pipeline(loop, columns):
    last = {gemm.name for gemm in loop.one_of_each_input(lambda gemm: gemm.input not in ("bf16", "fp8_e5m2"))}
    for gemm in loop.gemms(lambda gemm: gemm.name in last):
        loop.check(gemm, 5, 19, columns)


@pytest.mark.parametrize(("parts", "cluster", "sm_count"), [(1, 2, 2), (2, 1, 3)])
@pytest.mark.slow
def test_several_tiles_for_each_block(loop, parts, cluster, sm_count):
    for gemm in loop.one_of_each_input(lambda gemm: gemm.input in ("f16", "int8", "fp8_e4m3", "nvfp4")):
        sizes = gemm.tile_config.tokens + 1, gemm.tile_config.rows + 4, 600 if value_layout(gemm.format) else 300
        loop.check(gemm, *sizes, parts=parts, cluster=min(cluster, gemm.cluster_size(parts)), sm_count=sm_count)


@loops_of(90, 100, 120)
@pytest.mark.slow
@pytest.mark.each_sm
def test_the_smallest_tiles_with_split_k_in_a_cluster(loop):
    """Each of two tiles of tokens has its own scales, which on SM100 fill only a part of a stage."""
    wanted = {("fp8_e4m3", False), ("nvfp4", False), ("f16", True)}
    for largest in loop.one_of_each_input(lambda gemm: (gemm.input, bool(value_layout(gemm.format))) in wanted):
        gemm = next(gemm for gemm in loop.gemms() if (gemm.format, gemm.input) == (largest.format, largest.input))
        assert gemm.tile_config.tokens <= 32
        columns = 1400 if value_layout(gemm.format) else 700
        loop.check(gemm, gemm.tile_config.tokens + 3, 20, columns, bias=torch.randn(20), parts=3, cluster=3)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_random_shapes_types_and_epilogues(loop, seed):
    choose = random.Random(seed)
    for gemm in choose.sample(kernels := loop.gemms(), min(2, len(kernels))):
        dtype = choose.choice(list(TOLERANCES)) if gemm.input in NARROW_INPUTS else gemm.dtype
        tokens, rows = choose.choice([1, 9, gemm.tile_config.tokens + 1]), choose.choice([1, 15, 17, 129])
        bias = choose.choice([None, torch.randn(rows), torch.randn(rows, dtype=dtype)])
        loop.check(gemm, tokens, rows, choose.randrange(900), dtype, bias, choose.choice(list(ACTIVATIONS)), sm_count=4)


@pytest.mark.slow
def test_all_six_patterns_in_every_place(loop):
    """The identity picks the weights out one by one, and every type holds them and it exactly."""
    rows, columns = 16, 512
    patterns = torch.tensor([[i in pair for i in range(4)] for pair in itertools.combinations(range(4), 2)])
    choices = (torch.randint(6, (rows, columns // 4)) + torch.arange(6)[:, None, None]).flatten(0, 1) % 6
    values = torch.tensor([-6.0, -3, -1.5, 1.5, 3, 6])[torch.randint(6, (6 * rows, columns))]
    floats = values * patterns[choices].flatten(1)
    for gemm in loop.one_of_each_input(lambda gemm: value_layout(gemm.format) and gemm.tile_config.tokens in (64, 128)):
        weight = sparse.compress(floats, FORMAT_OF_SPARSE_LAYOUT[gemm.format])
        actual = gemm.run(next(loop.cards()), torch.eye(columns, dtype=gemm.dtype), weight).T
        assert torch.equal(actual != 0, floats != 0), gemm
        torch.testing.assert_close(actual.float(), weight.dequantize(), rtol=TOLERANCES[gemm.dtype], atol=0)


def every_code_under_every_scale(format, is_sparse):
    """A row for each finite scale byte, in which all sixteen codes follow each other. The floats are ml_dtypes'."""
    scale_type, count, group = (
        (ml_dtypes.float8_e4m3fn, 127, 16) if format == "nvfp4" else (ml_dtypes.float8_e8m0fnu, 255, 32)
    )
    scales = ((np.arange(count)[:, None] + np.arange(128 // group)) % count).astype(np.uint8)
    codes = np.tile(np.arange(16, dtype=np.uint8), (count, 8))
    floats = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales.view(scale_type).astype(np.float64).repeat(
        group, 1
    )
    parts = {"codes": torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4), "scales": torch.from_numpy(scales)}
    if is_sparse:  # The outer two of each four.
        parts["positions"] = torch.full((count, 32), 0xCC, dtype=torch.uint8)
        floats = np.insert(floats.reshape(count, -1, 2), [1, 1], 0, 2).reshape(count, -1)
    return QuantizedTensor.from_parts(format + "_2of4" * is_sparse, floats.shape, **parts), torch.from_numpy(floats)


@pytest.mark.each_sm
def test_all_sixteen_fp4_codes_and_every_finite_scale_byte(loop):
    kernels = loop.gemms(lambda gemm: gemm.input in BLOCK_SCALED and "fp4" in gemm.format and gemm.format != "_fp4x128")
    kernels = {(gemm.format, gemm.input): gemm for gemm in kernels}.values()
    assert len(kernels) == 5 * ("mxfp4" in DENSE_INPUTS[loop.target.architecture.sm])
    for gemm in kernels:
        weight, floats = every_code_under_every_scale(
            "nvfp4" if gemm.input == "nvfp4" else "mxfp4", bool(value_layout(gemm.format))
        )
        # Each size of x is exact in its precision, and keeps one end of the products within f32's normal range.
        for size in (6 * 448 * 2.0**-20,) if gemm.input == "nvfp4" else (2.0**-20, 2.0**20):
            expected = floats * size
            is_normal = (expected == 0) | (expected.abs() > 2.0**-120) & (expected.abs() < 2.0**120)
            actual = gemm.run(next(loop.cards()), size * torch.eye(floats.shape[1]), weight).T
            assert torch.equal(actual.double()[is_normal], expected[is_normal]), gemm


def test_every_scale_byte_that_activations_can_have(loop):
    for gemm in loop.one_of_each_input(lambda gemm: gemm.input in BLOCK_SCALED):
        if gemm.input == "nvfp4":
            scales = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
            x = torch.zeros(127, 256)
            x[:, 0], x[:, 32] = 6 * 448, torch.from_numpy(6 * scales)
        else:
            x = torch.zeros(254, 256)
            x[:, 32] = 2.0 ** torch.arange(-126, 128).double()
        floats = torch.zeros(2, 256)
        floats[:, 32] = torch.tensor([3 * 2.0**-8, 3 * 2.0 ** (1 if gemm.input == "nvfp4" else 8)])
        format = FORMAT_OF_SPARSE_LAYOUT.get(gemm.format, gemm.input)
        weight = gllm_ext.quantize(floats, format)
        expected = x.double() @ weight.dequantize().double().T
        is_normal = (expected == 0) | (expected.abs() > 2.0**-120) & (expected.abs() < 2.0**120)
        actual = gemm.run(next(loop.cards()), x, weight).double()
        torch.testing.assert_close(actual[is_normal], expected[is_normal], rtol=1e-6, atol=0)


@pytest.mark.parametrize("poison", [float("nan"), -float("inf"), 0])
def test_a_token_that_is_not_finite_or_all_zero_touches_no_other(loop, poison):
    for gemm in loop.one_of_each_input(lambda gemm: gemm.input in NARROW_INPUTS):
        weight, floats = weight_in(gemm.format, 16, 300)
        x = (clean := uneven(3, floats.shape[1])).clone()
        x[1, 2 if poison else slice(None)] = poison
        before, after = (gemm.run(next(loop.cards()), inputs, weight) for inputs in (clean, x))
        assert after[1].isnan().all() if poison else (after[1] == 0).all(), gemm
        assert torch.equal(after[::2], before[::2])


def awkward_activations(dtype):
    ties = torch.arange(-504, 504) / 8
    x = torch.cat([uneven(3, 1008), torch.stack([ties, ties / 16, ties * 7, 0 * ties]), uneven(4, 1008)])
    x[7] *= torch.finfo(dtype).tiny / 64
    x[8] *= torch.finfo(dtype).max / 64
    x[9, 300], x[10, 1007], x[0, 256:512] = torch.nan, torch.inf, 0
    return x.to(dtype)


@pytest.mark.parametrize("precision", NARROW_INPUTS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_activations_are_rounded_bit_for_bit_as_ml_dtypes_and_the_cpu_do(card, precision, dtype):
    def on_the_card(x, run):
        cuda.quantize_activations(x, precision, run, out := torch.empty_like(x, dtype=torch.float32))
        return out

    runs = {rounding.group_size_of(precision, layout) for layout in ("q4_0", "_int8x128", "f16:2of4")}
    for run, x in itertools.product(runs, [awkward_activations(dtype), uneven(2, 4500, dtype), uneven(1, 3, dtype)]):
        actual = card.run(on_the_card, x, run)
        gllm_ext._backends.cpu.backend.quantize_activations(x, precision, run, on_the_cpu := torch.empty_like(actual))
        assert_same_bits(actual, on_the_cpu)
        assert_same_bits(actual, rounding.rounded(x, precision, run))
    if hasattr(card, "gpu"):
        assert set(card.kernels()) == {"quantize_activations_kernel"}


@pytest.mark.parametrize("format", ["fp8_e4m3_2of4", "fp8_e5m2_2of4"])
@pytest.mark.slow
def test_the_self_check_passes_on_the_fp8_units(card, format):
    self_check = SparseFormatCheck(format)
    with card.active():
        assert self_check.failures(card.device) == []


def test_cublas_does_not_add_in_bf16(card, monkeypatch):
    """By default it may round each part of a split K to the type of the result. The emulated card mimics that."""

    def in_parts(bias, x, weights, *, out):
        return out.copy_(sum(map(torch.matmul, x.split(64, 1), weights.split(64)), bias))

    self_check = SparseFormatCheck("f32_2of4")
    if hasattr(card, "gpu"):
        monkeypatch.setattr(torch, "addmm", in_parts)
    with card.active():
        assert self_check.failures(card.device) == []


def launched_by_linear(card, weight, tokens, precision, dtype=torch.float16):
    """The GEMM's input, or else the names of the kernels."""
    x, bias = uneven(tokens, weight.shape[1], dtype), torch.randn(len(weight))
    y = card.run(lambda *given: gllm_ext.linear(*given, precision=precision), x, weight, bias)
    assert_close(y, x, weight, weight.dequantize(), bias, precision="exact" if precision == "auto" else precision)
    if not hasattr(card, "gpu"):
        return None
    names = [
        (gemm_name(launch.kernel) or [name] * 3)[2]
        for launch, name in zip(card.gpu.launches, card.kernels(), strict=True)
    ]
    card.gpu.launches.clear()
    return [name.removesuffix("_kernel") for name in names if name not in ("repack_kernel", "splitk_reduce_kernel")]


@pytest.mark.parametrize("precision", NARROW_INPUTS)
def test_precision_selects_the_native_unit_or_the_same_numbers_on_a_wider_one(card, precision):
    weight = gllm_ext.quantize(uneven(20, 384), precision)
    is_native = precision in DENSE_INPUTS[card.target.architecture.sm]
    assert launched_by_linear(card, weight, 40, precision) in (
        None,
        ["pack_activations", precision] if is_native else ["quantize_activations", "f16"],
    )
    assert launched_by_linear(card, weight, 1, precision) in (None, ["quantize_activations", "gemv_single_token"])
    assert launched_by_linear(card, weight, 40, "auto") in (None, ["f16"])


@pytest.mark.parametrize("format", SPARSE_LAYOUTS)
@pytest.mark.slow
def test_linear_takes_a_compressed_weight_on_every_gpu(card, format):
    kept, inputs = format.removesuffix("_2of4"), SPARSE_INPUTS[card.target.architecture.sm]
    weight = sparse.compress(sparse.prune(uneven(21, 301)), format)
    expanded = ["dequantize_dense" if kept in ("f32", "f16", "bf16") else "dequantize", "decompress_2of4"]
    wide = ["f16"] if inputs and kept not in ("f32", "bf16") else expanded
    assert launched_by_linear(card, weight, 1, "auto") in (None, wide)
    assert launched_by_linear(card, weight, 3, "auto", torch.float32) in (None, expanded)
    precision = kept if kept in NARROW_INPUTS else "int8"
    assert launched_by_linear(card, weight, 19, precision) in (
        None,
        ["pack_activations", kept] if precision in inputs else ["quantize_activations", *wide],
    )


@pytest.mark.parametrize("format", SPARSE_LAYOUTS)
def test_a_compressed_weight_comes_back_from_the_card(card, format):
    weight = sparse.compress(sparse.prune(uneven(37, 1100)), format)
    assert_same_bits(card.run(QuantizedTensor.dequantize, weight), floats := weight.dequantize())
    assert torch.equal(card.run(lambda weight: weight.to_parts()["positions"], weight), weight.to_parts()["positions"])
    rows = card.run(torch.nn.functional.embedding, torch.tensor([36, 0, 37, -1, 9]), weight)
    assert_same_bits(rows[[0, 1, 4]], floats[[36, 0, 9]])
    assert rows[2:4].isnan().all()
