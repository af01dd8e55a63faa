"""That `linear` does what the planner says, and that what the planner believes is so."""

import random
from pathlib import Path

import pytest
import torch

import gllm_ext
from emulator import toolchain
from gllm_ext._backends import torch_gemm
from gllm_ext._backends.cuda.planner import ARCHITECTURES, plan_for
from gllm_ext._backends.cuda.planner.occupancy import resident_blocks
from support.blocks import random_weight
from support.cards import EmulatedCard, gemv_of
from support.gemms import tf32_allowed
from support.products import TF32_TOLERANCES, TOLERANCES, assert_close


def launched(card, format, tokens, rows, columns, dtype=torch.float16, tolerances=TOLERANCES, activation="silu"):
    weight, floats = random_weight(format, rows, columns)
    x, bias = torch.randn(tokens, columns, dtype=dtype), torch.randn(rows)
    y = card.run(lambda *given: gllm_ext.linear(*given, activation=activation), x, weight, bias)
    assert_close(y, x, weight, floats, bias, activation, tolerances=tolerances)
    return [name.removesuffix("_kernel") for name in card.kernels() if name != "repack_kernel"]


def own_unit(card):
    return {70: "wmma", 90: "wgmma", 100: "tcgen05", 103: "tcgen05"}.get(card.gpu.sm, "mma")


@pytest.mark.parametrize(
    ("format", "tokens", "kernels"),
    [
        ("q4_k", 1, ["gemv"]),
        ("q4_k", 2, ["gemv"]),
        ("q4_k", 9, ["own"]),
        ("q4_k", 128, ["own"]),
        ("f16", 8, ["dense_gemv"]),
        ("f16", 9, ["own"]),
        ("bf16", 9, ["own"]),
    ],
)
def test_which_kernel_runs(emulated, format, tokens, kernels):
    names = {"own": own_unit(emulated), "gemv": gemv_of(emulated.gpu.sm, torch.float16, tokens)}
    expected = [names.get(name, name) for name in kernels]
    assert launched(emulated, format, tokens, 16, 256) == expected


def test_without_an_activation_cublas_reads_a_float_weight_where_it_lies(emulated):
    assert launched(emulated, "f16", 9, 16, 256, activation=None) == []


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 40, 2304), (3, 40, 2304), (16, 24, 8192), (70, 200, 512)])
def test_the_launch_is_the_one_that_explain_shows(emulated, tokens, rows, columns):
    plan = plan_for(emulated.target, "q4_0", tokens, rows, columns, torch.float16)
    names = launched(emulated, "q4_0", tokens, rows, columns)
    launch = emulated.gpu.launches[1]
    assert (plan.split_k > 1) >= (columns == 8192)
    assert (names[-1] == "splitk_reduce") == (plan.split_k > 1 and plan.cluster == 1)
    static_bytes = 32 if names[0] == "persistent_gemv" else 0
    assert (launch.block[0], launch.shared_bytes - static_bytes, max(launch.cluster[0], 1)) == (
        plan.threads,
        plan.shared_bytes,
        plan.cluster,
    )
    assert launch.grid[0] == -(-tokens // plan.tile[0]) * -(-rows // plan.tile[1]) * plan.split_k


def test_f32_takes_the_tensor_cores_only_where_torch_allows_it(emulated):
    assert launched(emulated, "q4_0", 100, 16, 256, torch.float32) == ["dequantize"]
    with tf32_allowed():
        names = launched(emulated, "q4_0", 100, 16, 256, torch.float32, TF32_TOLERANCES)[1:]
    assert names == (["tf32", own_unit(emulated)] if emulated.gpu.sm >= 80 else ["dequantize"])


def test_bf16_keeps_its_range_on_every_gpu(card):
    weight, floats = random_weight("q4_k", 20, 256)
    for tokens in (11, 70):
        x = (torch.randn(tokens, 256) * torch.logspace(-30, 30, tokens)[:, None]).bfloat16()
        assert_close(card.run(gllm_ext.linear, x, weight), x, weight, floats)


@pytest.mark.parametrize(
    ("path", "kernels"),
    [
        ("gemv", [8, 8, 1]),
        ("cublas", ["dequantize"]),
        ("wmma", ["wmma"]),
    ],
)
def test_a_forced_path_runs(emulated, monkeypatch, path, kernels):
    monkeypatch.setenv("GLLM_CUDA_UNIT", path)
    expected = [gemv_of(emulated.gpu.sm, torch.float16, each) for each in kernels] if path == "gemv" else kernels
    assert launched(emulated, "q5_1", 17, 19, 96) == expected


def test_simt_and_mma_can_be_forced_on_any_gpu_that_has_them(emulated, monkeypatch):
    monkeypatch.setenv("GLLM_CUDA_UNIT", "simt")
    assert launched(emulated, "q5_1", 40, 19, 96) == ["dequantize"]
    if emulated.gpu.sm >= 75:
        monkeypatch.setenv("GLLM_CUDA_UNIT", "mma")
        assert launched(emulated, "q5_1", 1, 19, 96)[1:] == ["mma"]


@pytest.mark.parametrize("format", ["q4_0", "bf16"])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_cublas_gets_a_piece_at_a_time(card, format, dtype, monkeypatch):
    monkeypatch.setenv("GLLM_CUDA_UNIT", "cublas")
    monkeypatch.setattr(torch_gemm, "CHUNK_BYTES", 1)
    (weight, floats), x, bias = random_weight(format, 300, 96), torch.randn(11, 96, dtype=dtype), torch.randn(300)
    y = card.run(lambda *given: gllm_ext.linear(*given, activation="gelu"), x, weight, bias)
    assert_close(y, x, weight, floats, bias, "gelu")
    if hasattr(card, "gpu") and dtype == torch.float32:
        assert [launch.global_bytes_written for launch in card.gpu.launches[-3:]] == [128 * 384, 128 * 384, 44 * 384]


@pytest.mark.parametrize("sm", [86, 110])
def test_a_gpu_without_a_main_loop_of_its_own_runs_mma(sm):
    assert launched(EmulatedCard(sm), "q8_0", 40, 130, 224) == ["mma"]


@pytest.mark.parametrize(
    ("variable", "use_pdl", "has_cluster"), [("", True, True), ("PDL", False, True), ("CLUSTERS", True, False)]
)
def test_pdl_and_clusters_can_be_switched_off(monkeypatch, variable, use_pdl, has_cluster):
    monkeypatch.setenv(f"GLLM_CUDA_{variable}", "0")
    card = EmulatedCard(90, sm_count=2)
    assert launched(card, "q4_0", 16, 128, 8192) == ["wgmma"] + ["splitk_reduce"] * (not has_cluster)
    assert (card.gpu.launches[1].use_pdl, card.gpu.launches[1].cluster[0] > 1) == (use_pdl, has_cluster)


def test_a_switch_is_0_or_1(monkeypatch):
    monkeypatch.setenv("GLLM_CUDA_CLUSTERS", "off")
    with pytest.raises(ValueError, match="GLLM_CUDA_CLUSTERS must be 0 or 1, not 'off'"):
        gllm_ext.explain("q4_0", 64, 256, 256, arch="sm_90")


def test_occupancy_is_that_of_the_toolkits_calculator():
    calculator = toolchain.link(toolchain.compile_object(Path(__file__).with_name("occupancy.cu"), 80))
    choose = random.Random(0)
    known = [gpu for gpu in ARCHITECTURES.values() if gpu.sm >= 75 or toolchain.compiles_for(70)]
    for gpu in known * 300:
        kernel = choose.choice([32, 64, 96, 256, 384, 480, 1024]), choose.randrange(16, 256)
        shared = choose.randrange(gpu.smem_per_sm + 2000 >> choose.randrange(8))
        expected = calculator.resident_blocks(gpu.sm, gpu.warps_per_sm, gpu.smem_per_sm, *kernel, shared)
        assert resident_blocks(gpu, *kernel, shared) == expected, (gpu.sm, kernel, shared)
