"""The planner, which needs neither a GPU nor CUDA."""

import itertools
from dataclasses import replace

import pytest
import torch

import gllm_ext
from gllm_ext import explain
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.planner import ARCHITECTURES, target_of
from gllm_ext._backends.cuda.planner.costs import gemm_plans
from gllm_ext._backends.cuda.planner.plan import MatmulProblem
from support.blocks import FORMATS, FOUR_BIT
from support.gemms import tf32_allowed

OWN_UNITS = {
    70: "wmma",
    75: "mma",
    80: "mma",
    86: "mma",
    89: "mma",
    90: "wgmma",
    100: "tcgen05",
    103: "tcgen05",
    120: "mma",
}
SHARED_LIMITS = {
    70: 96,
    75: 64,
    80: 163,
    86: 99,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    120: 99,
}  # KiB, by NVIDIA's guide
SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (1024, 4096), (128256, 4096), (1, 256), (17, 11008)]
each_sm = pytest.mark.parametrize("sm", OWN_UNITS)


@pytest.fixture(autouse=True)
def _nothing_forced(monkeypatch):
    monkeypatch.delenv("GLLM_CUDA_UNIT", raising=False)


def test_the_table_has_these_architectures():
    assert list(ARCHITECTURES) == list(OWN_UNITS)


@each_sm
def test_four_bit_weights_get_the_familys_own_loop_from_16_to_128_tokens(sm):
    dtypes = [torch.float16, torch.bfloat16] if sm >= 80 else [torch.float16]
    for format, tokens, shape, dtype in itertools.product(FOUR_BIT, (16, 33, 64, 128), SHAPES, dtypes):
        plan = explain(format, tokens, *shape, dtype=dtype, arch=f"sm_{sm}")
        assert (plan.kernel, plan.unit) == (f"gemm_{OWN_UNITS[sm]}", OWN_UNITS[sm])
        assert plan.tile[0] >= min(tokens, 64), "or a weight is read twice"


@each_sm
def test_every_plan_fits_its_gpu(sm):
    for format, tokens, shape in itertools.product(FORMATS, (1, 7, 40, 3000), SHAPES[2::2]):
        plan = explain(format, tokens, *shape, arch=f"sm_{sm}")
        assert plan.cost > 0
        assert plan.reason
        if "cublas" not in plan.kernel:
            assert plan.shared_bytes <= SHARED_LIMITS[sm] << 10
            assert plan.blocks_per_sm * plan.threads * plan.registers <= 65536
            assert 0 < plan.occupancy <= 1


@each_sm
def test_the_native_module_takes_every_gemm_that_the_planner_compares(sm):
    """It checks a plan's tile, splits and cluster before it sizes the workspace."""
    target = target_of(sm)
    for format, tokens, (rows, columns) in itertools.product(("q4_k", "q8_0"), (16, 48, 512), SHAPES):
        problem = MatmulProblem(format, tokens, rows, columns, torch.float16)
        plans = list(gemm_plans(target, target.families[0], problem))
        assert plans
        for plan in plans:
            tile = plan._family, plan.input, False, plan.tile[0], plan.stages
            choices = *tile, plan.split_k, plan.cluster, target.architecture.sm_count, False
            floats = cuda.native().gemm_workspace(tokens, format, rows, columns, choices)
            has_reduce_pass = plan.split_k > 1 and plan.cluster == 1
            assert floats == has_reduce_pass * plan.split_k * tokens * rows


@each_sm
def test_split_k_leaves_no_sm_a_large_share_of_a_narrow_matrix(sm):
    for tokens in (16, 128):
        plan = explain("q4_k", tokens, 512, 32768, arch=f"sm_{sm}")
        blocks = -(-tokens // plan.tile[0]) * 512 // plan.tile[1] * plan.split_k
        assert blocks >= ARCHITECTURES[sm].sm_count / 3


@each_sm
def test_a_larger_matrix_never_costs_less(sm):
    for tokens in (16, 512):
        costs = [explain("q4_k", tokens, size, size, arch=f"sm_{sm}").cost for size in (256, 1024, 4096, 16384)]
        assert costs == sorted(costs)


@each_sm
def test_every_format_gets_a_tile_that_is_less_than_half_empty(sm):
    weight_only = [(format, "exact") for format in (*FORMATS, "f16_2of4", "nvfp4_2of4")]
    narrow = [(name, name) for name in ("int8", "int4", "fp8_e4m3", "mxfp4", "nvfp4")]
    for (format, precision), tokens in itertools.product(weight_only + narrow, (17, 33)):
        plan = explain(format, tokens, 4096, 4096, precision=precision, arch=f"sm_{sm}")
        assert "cublas" in plan.kernel or tokens <= plan.tile[0] < 2 * tokens, (format, precision)


@each_sm
def test_clusters_add_up_split_k_from_sm90_unless_they_are_switched_off(monkeypatch, sm):
    def clusters():
        plans = (explain("q4_k", tokens, *shape, arch=f"sm_{sm}") for tokens in (16, 512) for shape in SHAPES)
        return {(plan.cluster, plan.split_k) for plan in plans if plan.cluster > 1}

    assert any(cluster == split_k for cluster, split_k in clusters()) == (sm >= 90)
    monkeypatch.setenv("GLLM_CUDA_CLUSTERS", "0")
    assert clusters() == set()


def test_no_estimate_beats_the_h100s_data_sheet():
    plans = {tokens: explain("q4_k", tokens, 14336, 4096, arch="sm_90") for tokens in (1, 8, 4096)}
    assert plans[1].kernel == "gemv"
    assert plans[8].cost < plans[4096].cost
    for tokens, plan in plans.items():
        assert plan.cost > max(14336 * 4096 * 4.5 / 8 / 3350e9, 2 * tokens * 14336 * 4096 / 989e12)


@pytest.mark.parametrize("sm", [80, 90, 100])
@pytest.mark.parametrize(("tokens", "rival"), [(8, "gemv"), (4096, "cublas"), (8192, "cublas")])
def test_the_cheaper_path_wins_and_the_reason_names_the_other(monkeypatch, sm, tokens, rival):
    def plan_with(path):
        monkeypatch.setenv("GLLM_CUDA_UNIT", path)
        return explain("q4_k", tokens, 14336, 4096, arch=f"sm_{sm}")

    chosen = plan_with("")
    winner, loser = sorted(map(plan_with, (OWN_UNITS[sm], rival)), key=lambda plan: plan.cost)
    assert chosen == replace(winner, reason=chosen.reason)
    assert f"for {loser.kernel}" in chosen.reason


def test_cublas_takes_the_float_weights_that_need_nothing_fused():
    assert explain("f16", 64, 4096, 4096, arch="sm_90").kernel == "cublas"
    assert explain("f16", 64, 4096, 4096, activation="silu", arch="sm_90").kernel == "gemm_wgmma"
    assert explain("bf16", 64, 4096, 4096, dtype=torch.bfloat16, activation="silu", arch="sm_75").kernel != "gemm_mma"
    assert explain("fp8_e4m3", 64, 4096, 4096, arch="sm_90").kernel == "gemm_wgmma"


def test_types_that_the_tensor_cores_may_not_take():
    for arch, options, words in [
        ("sm_75", {"dtype": torch.bfloat16}, "bf16"),
        ("sm_90", {"dtype": torch.float32}, "TF32"),
    ]:
        plan = explain("q4_0", 512, 4096, 4096, arch=arch, **options)
        assert plan.kernel == "gemv" or (plan.kernel, plan.unit) == ("dequantize_cublas", "simt")
        assert words in plan.reason
    with tf32_allowed():
        assert explain("q4_0", 64, 4096, 4096, dtype=torch.float32, arch="sm_90").kernel == "gemm_wgmma"
        assert explain("q4_0", 512, 4096, 4096, dtype=torch.float32, arch="sm_75").kernel != "gemm_mma"


@pytest.mark.parametrize(
    ("arch", "unit"), [("sm_110", "mma"), ("sm_130", "mma"), ("SM_90a", "wgmma"), ("sm_72", "wmma")]
)
def test_other_names_and_later_gpus(arch, unit):
    plan = explain("Q4_K", 64, 4096, 4096, arch=arch)
    assert (plan.unit, plan.arch) == (unit, arch.lower().rstrip("a"))
    assert unit == "wgmma" or plan.shared_bytes <= 99 << 10


@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize("path", ["simt", "wmma", "MMA", "wgmma", "gemv", "cublas"])
def test_a_forced_path(monkeypatch, path, tokens):
    monkeypatch.setenv("GLLM_CUDA_UNIT", path)
    plan = explain("q4_0", tokens, 4096, 4096, arch="sm_90")
    assert path.lower() in (plan.unit, plan.kernel.removeprefix("dequantize_"))
    assert plan.reason == f"GLLM_CUDA_UNIT is {path.lower()}"


def test_a_forced_path_that_cannot_be_had(monkeypatch):
    monkeypatch.setenv("GLLM_CUDA_UNIT", "wmma")
    assert "cannot take" in explain("q4_0", 64, 256, 256, dtype=torch.bfloat16, arch="sm_80").reason
    for path, message in [("wgmma", "units of sm_120 .* simt, mma, wmma"), ("tensor", "choose from")]:
        monkeypatch.setenv("GLLM_CUDA_UNIT", path)
        with pytest.raises(ValueError, match=message):
            explain("q4_0", 64, 256, 256, arch="sm_120")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": "q9"}, ValueError, "unknown format"),
        ({"m": 0}, ValueError, "m must be"),
        ({"n": 2**62}, ValueError, "n must be"),
        ({"k": 100}, ValueError, "multiple of 32"),
        ({"k": 64.0}, TypeError, "k must be an integer"),
        ({"dtype": torch.float64}, TypeError, "dtype must be"),
        ({"precision": "high"}, ValueError, "unknown precision"),
        ({"arch": "hopper"}, ValueError, "like 'sm_90'"),
        ({"arch": 90}, TypeError, "string"),
        ({"arch": "sm_61"}, ValueError, "sm_70 or later"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        explain(**{"format": "q4_0", "m": 1, "n": 64, "k": 64, "arch": "sm_90"} | changes)


def test_without_an_arch_it_needs_a_gpu():
    if torch.cuda.is_available():
        assert explain("q4_0", 1, 64, 64).arch == gllm_ext.device_info("cuda").capability
    else:
        with pytest.raises(gllm_ext.DeviceNotFoundError, match="give explain an arch"):
            explain("q4_0", 1, 64, 64)


NATIVE_PRECISIONS = {
    70: "",
    75: "int8 int4",
    80: "int8 int4",
    86: "int8 int4",
    89: "int8 int4 fp8_e4m3 fp8_e5m2",
    90: "int8 fp8_e4m3 fp8_e5m2",
    100: "int8 fp8_e4m3 fp8_e5m2 mxfp8 mxfp4 nvfp4",
    103: "fp8_e4m3 fp8_e5m2 mxfp8 mxfp4 nvfp4",
    120: "int8 fp8_e4m3 fp8_e5m2 mxfp8 mxfp4 nvfp4",
}


@pytest.mark.parametrize("sm", NATIVE_PRECISIONS)
@pytest.mark.parametrize("precision", ["int8", "int4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4", "nvfp4"])
def test_a_precision_takes_the_unit_that_has_it_or_says_that_a_weight_only_kernel_stands_in(sm, precision):
    plan, auto = (explain(precision, 128, 8192, 8192, precision=p, arch=f"sm_{sm}") for p in (precision, "auto"))
    assert (auto.input, plan.unit) == ("f16", auto.unit)
    if precision in NATIVE_PRECISIONS[sm].split():
        assert (plan.input, "weight-only" in plan.reason) == (precision, False)
        assert f"gemm_{plan.unit} in {precision}" in str(plan)
    else:
        assert plan.input == "f16"
        assert f"sm_{sm} has no {precision} tensor cores, so x is quantized" in plan.reason
        assert plan.cost > auto.cost


@pytest.mark.parametrize(
    ("format", "tokens", "precision", "why"),
    [
        ("q6_k", 64, "int8", "no mma kernel takes this format"),
        ("int8", 8, "int8", "so few tokens"),
        ("q4_0", 64, "int4", "no mma"),
    ],
)
def test_other_reasons_for_a_weight_only_kernel(format, tokens, precision, why):
    assert why in explain(format, tokens, 4096, 4096, precision=precision, arch="sm_89").reason


def test_the_cost_model_knows_the_rate_of_each_precision_and_of_sparsity():
    def cost(format, precision):
        return explain(format, 4096, 8192, 8192, precision=precision, arch="sm_120").cost

    assert cost("nvfp4", "nvfp4") < cost("fp8_e4m3", "fp8_e4m3") < 0.75 * cost("f16", "auto")
    assert cost("f16_2of4", "auto") < 0.75 * cost("f16", "auto")
    assert cost("fp8_e4m3_2of4", "fp8_e4m3") < 0.75 * cost("fp8_e4m3", "fp8_e4m3")


@pytest.mark.parametrize("sm", NATIVE_PRECISIONS)
@pytest.mark.parametrize("tokens", [1, 100])
def test_sparse_tensor_cores_begin_with_sm80(sm, tokens):
    plan = explain("f16_2of4", tokens, 4096, 4096, arch=f"sm_{sm}")
    assert plan.is_sparse == (sm >= 80) == plan.kernel.startswith("gemm")
    assert plan.is_sparse or "no sparse tensor core" in plan.reason
