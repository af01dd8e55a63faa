"""That the code which the loader gives uses only forms that the emulator's calibration knows."""

import pytest
import torch

import gllm_ext
from emulator import calibration
from gllm_ext import ops
from support import recurrent, step_operators
from support.attention import call_each_cuda_kernel, operands
from support.blocks import FORMATS, random_weight
from support.cards import expression_of
from support.compilers import entries
from support.experts import random_experts
from support.gemms import distinct, distinct_kernels, gemm_name, narrow_and_sparse_gemms, one_of_each_input
from support.narrow import weight_in
from support.operators import CASES
from support.parts import make
from support.products import TOLERANCES
from support.small_models import k_quant_file

pytestmark = [pytest.mark.calibration, pytest.mark.network]


def launch_formats(card, formats, monkeypatch):
    def launch_all_but_gemms(weight):
        for dtype in TOLERANCES:
            for tokens in (1, 2):
                gllm_ext.linear(torch.ones(tokens, 256, dtype=dtype), weight)
        return weight.dequantize()

    monkeypatch.setenv("GLLM_CUDA_UNIT", "gemv")
    for format in formats:
        card.run(launch_all_but_gemms, make(format)[0] if format == "squeeze4" else random_weight(format, 1, 256)[0])


def launch_narrow_and_sparse(card, kernels):
    for gemm in kernels:
        weight = weight_in(gemm.format, 1, 1)[0]
        gemm.run(card, torch.ones(1, weight.shape[1], dtype=gemm.dtype), weight)


def launch_main_loops(card, family):
    """Between formats they differ only in dequantizing, which has no such forms, and in dense or packed."""
    dense = {gemm.input: gemm for gemm in distinct_kernels(card.target, family, "f16")}
    for gemm in (*distinct_kernels(card.target, family, "q4_k"), *dense.values()):
        x, weight = torch.ones(1, 512, dtype=gemm.dtype), random_weight(gemm.format, 136, 512)[0]
        gemm.run(card, x, weight, parts=2, cluster=gemm.cluster_size(2))
        if gemm.family.is_persistent:
            gemm.run(card, x, weight, cluster=gemm.cluster_size(1))


def launch_small_operators_of_plans(card):
    with card.active():
        for name in step_operators.SIZES:
            step_operators.launch(name)


@pytest.mark.each_sm
def test_the_main_loop_and_the_gemv(emulated, monkeypatch):
    launch_formats(emulated, ["q4_k"], monkeypatch)
    launch_main_loops(emulated, emulated.target.families[0])
    launch_narrow_and_sparse(emulated, one_of_each_input(emulated.target))
    assert calibration.uncalibrated(emulated.gpu.launches) == []


@pytest.mark.each_sm
def test_the_kernels_of_a_plan(emulated):
    path = k_quant_file()  # The file is quantized on the CPU.
    with emulated.active():
        for dtype in (torch.float16, torch.bfloat16)[: 1 + (emulated.gpu.sm >= 80)]:
            gllm_ext.load_model(path, dtype=dtype)(torch.ones(1, 1, dtype=torch.int64))
    launch_small_operators_of_plans(emulated)
    assert {"joined_gemv_kernel", "paged_attention_kernel"} <= set(emulated.kernels())
    assert calibration.uncalibrated(emulated.gpu.launches) == []


def test_prefill_attention(emulated):
    for dtype in (torch.float16, torch.bfloat16):
        emulated.run(gllm_ext.ops.attention, *operands(9, 1, dtype=dtype))
    assert calibration.uncalibrated(emulated.gpu.launches) == []


@pytest.mark.full
def test_every_kernel(emulated, monkeypatch):
    launch_formats(emulated, [*FORMATS, "squeeze4"], monkeypatch)
    emulated.run(lambda w: gllm_ext.linear(torch.ones(8), w, precision="int4"), weight_in("f32:2of4", 1, 8)[0])
    for case in CASES.values():
        emulated.run(case.run, *case.inputs((1, 1, 8)))
    emulated.run(ops.grouped_linear, torch.ones(1, 32), random_experts("q8_0", 1, 1, 32)[0], torch.zeros(1, 1).long())
    call_each_cuda_kernel(emulated)
    launch_small_operators_of_plans(emulated)
    for name in recurrent.NAMES:
        emulated.run(recurrent.call, name, recurrent.operands(name, tokens=1))
    for format in ("q4_0", "int8"):
        emulated.run(gllm_ext.quantize, torch.ones(1, 32), format)
    for family in (emulated.target.families[0], emulated.target.families[-1]):
        launch_main_loops(emulated, family)
    launch_narrow_and_sparse(emulated, distinct(narrow_and_sparse_gemms(emulated.target)))

    listed = {entry.kernel.expression for entry in entries(emulated.gpu.sm) if not gemm_name(entry.kernel.expression)}
    assert {expression_of(launch) for launch in emulated.gpu.launches if not gemm_name(launch.kernel)} == listed
    assert calibration.uncalibrated(emulated.gpu.launches) == []
