"""What ptxas made of the kernels."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from emulator import toolchain
from gllm_ext._planner.costs import gemv_plan
from gllm_ext._planner.occupancy import resident_blocks
from gllm_ext._planner.plan import Product
from support.blocks import FORMATS, INTEGER_FORMATS
from support.gemms import distinct, distinct_kernels, gemm_name, gemms, narrow_and_sparse_gemms
from support.machine_code import disassemble, resources

STRICT = Path(__file__).parents[2] / "csrc" / "cuda" / "strict.py"
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
TMA_RINGS = [r"UTMALDG\.2D\.MULTICAST", "UBLKCP", r"SYNCS\.PHASECHK"]
# The product's instruction for each type, and the others that the main loop is built on.
INSTRUCTIONS = {
    "sm70": ({F16: r"HMMA\.884\.F32"}, [r"LDG\.E\.(NA\.)?128"]),
    "sm75": ({F16: r"HMMA\.1688\.F32$"}, [r"LDSM\.16\.M88\.4", r"LDG\.E\.(NA\.)?128"]),
    "sm80": (
        {F16: r"HMMA\.16816\.F32$", BF16: r"HMMA\.16816\.F32\.BF16", F32: r"HMMA\.1688\.F32\.TF32"},
        [r"LDSM\.16\.M88\.4", r"LDGSTS\.E\.BYPASS\.128"],
    ),
    "sm90": (
        {F16: r"HGMMA\.64x\d+x16\.F32$", BF16: r"HGMMA\.64x\d+x16\.F32\.BF16", F32: r"HGMMA\.64x\d+x8\.F32\.TF32"},
        [*TMA_RINGS, r"USETMAXREG\.DEALLOC", r"USETMAXREG\.TRY_ALLOC"],
    ),
    "sm100": (
        dict.fromkeys((F16, BF16, F32), "UTCHMMA"),
        [*TMA_RINGS, "STTM", "LDTM", r"UTCBAR\.MULTICAST"],
    ),
}

# The same for the other inputs, by unit. A sparse form has .SP in it, but on tcgen05, where a descriptor says so.
NATIVE = {
    "mma": {
        **{"f16": r"HMMA\.SP\.16832\.F32$", "bf16": r"HMMA\.SP\.16832\.F32\.BF16"},
        **{"int8": r"IMMA\.(8816|16832)\.S8\.S8", "int4": r"IMMA\.(8832|16864)\.S4\.S4"},
        **{
            "fp8_e4m3": r"QMMA\.(SP\.16864|16832)\.F32\.E\dM\d\.E4M3$",
            "mxfp8": r"QMMA\.SF\.16832\.F32\.E4M3\.E4M3\.E8",
        },
        "fp8_e5m2": r"QMMA\.(SP\.16864|16832)\.F32\.E\dM\d\.E5M2$",
        "mxfp4": r"OMMA\.SF\.(SP\.168128|16864)\.F32\.E2M1\.E2M1\.E8",
        "nvfp4": r"OMMA\.SF\.(SP\.168128|16864)\.F32\.E2M1\.E2M1\.UE4M3\.4X",
    },
    "wgmma": {
        **{"f16": r"HGMMA\.SP\.64x\d+x32\.F32$", "bf16": r"HGMMA\.SP\.64x\d+x32\.F32\.BF16"},
        "int8": r"IGMMA\.64x\d+x32\.S8\.S8",
        "fp8_e4m3": r"QGMMA\.(SP\.64x\d+x64|64x\d+x32)\.F32\.E\dM\d\.E4M3",
        "fp8_e5m2": r"QGMMA\.(SP\.64x\d+x64|64x\d+x32)\.F32\.E\dM\d\.E5M2",
    },
    "tcgen05": {
        **dict.fromkeys(("f16", "bf16"), "UTCHMMA"),
        **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "mxfp8"), "UTCQMMA"),
        **{"int8": "UTCIMMA", "mxfp4": "UTCOMMA$", "nvfp4": r"UTCOMMA\.4X"},
    },
}


def resources_of_gemms(sm):
    return {name: used for kernel, used in resources(sm).items() if (name := gemm_name(kernel))}


def test_nothing_spills(emulated):
    kernels = resources(emulated.gpu.sm)
    assert [symbol for symbol, used in kernels.items() if used.stack_bytes] == []


def test_the_main_loop_has_the_intended_instructions(emulated):
    sm, target = emulated.gpu.sm, emulated.target
    family, used_by = target.families[0], resources_of_gemms(sm)
    products, others = INSTRUCTIONS[family.name]
    chosen = {used_by[gemm.name].symbol: gemm for gemm in distinct_kernels(target, family, "q4_k")}
    listings = disassemble(sm, chosen)
    for symbol, gemm in chosen.items():
        opcodes = listings[symbol]
        for pattern in (products[gemm.dtype], *others):
            assert any(re.match(pattern, opcode) for opcode in opcodes), f"{gemm} has no {pattern}"
        if family.unit == "wgmma":  # Serialized, each would have a wait of its own.
            waits, steps = (sum(name in opcode for opcode in opcodes) for name in ("WARPGROUP.DEPBAR", "HGMMA"))
            assert waits == steps // 4 + 1


def test_narrow_and_sparse_products_are_native_instructions(emulated):
    sm, used_by = emulated.gpu.sm, resources_of_gemms(emulated.gpu.sm)
    chosen = {used_by[gemm.name].symbol: gemm for gemm in distinct(narrow_and_sparse_gemms(emulated.target))}
    assert bool(chosen) == (sm >= 75)
    listings = disassemble(sm, chosen) if chosen else {}
    for symbol, gemm in chosen.items():
        unit, opcodes = gemm.family.unit, listings[symbol]
        products = [opcode for opcode in opcodes if re.match(r"\w+MMA\b", opcode)]
        if gemm.input == "int4" and "int4" not in emulated.target.architecture.speedups:
            assert not any("S4" in opcode for opcode in products), "the planner could use this one"
            continue
        assert products, gemm
        assert all(re.match(NATIVE[unit][gemm.input], opcode) for opcode in products), (gemm, set(products))
        if unit != "tcgen05":
            assert {".SP." in opcode for opcode in products} == {gemm.format.endswith(":2of4")}, gemm
        if unit == "wgmma":
            assert sum("WARPGROUP.DEPBAR" in opcode for opcode in opcodes) <= len(products) // 4 + 1, gemm


def test_the_planner_knows_each_gemms_registers_and_occupancy(emulated):
    sm, target = emulated.gpu.sm, emulated.target
    used_by = resources_of_gemms(sm)
    planned = [gemm for format in FORMATS for gemm in gemms(target, target.families[0], format)]
    planned += narrow_and_sparse_gemms(target)
    assert {gemm.name for gemm in planned} == set(used_by)
    for gemm in planned:
        used, tiling = used_by[gemm.name], gemm.tiling
        assert used.registers <= tiling.registers, gemm
        if gemm.family.unit == "wgmma":  # With fewer, setmaxnreg would wait for ever.
            assert used.registers == tiling.registers, gemm
        assert used.static_shared_bytes <= target.architecture.reserved_shared, gemm
        blocks = [
            resident_blocks(target.architecture, tiling.threads, registers, tiling.shared_bytes)
            for registers in (tiling.registers, used.registers)
        ]
        # A kernel that stays well under its budget of registers may have room for more blocks than were counted on.
        assert blocks == [1, 1] if gemm.family.is_persistent else 1 <= blocks[0] <= blocks[1], gemm


@pytest.mark.parametrize(("dtype", "number"), [(F32, 1), (F16, 2), (BF16, 3)])
def test_the_planner_knows_each_gemvs_registers(emulated, dtype, number):
    for format in INTEGER_FORMATS:
        name = f"one_token_kernel<{FORMATS.index(format)}, (gllm::Real){number}>"
        (used,) = (used for symbol, used in resources(emulated.gpu.sm).items() if name in symbol)
        assert used.registers <= gemv_plan(emulated.target, Product(format, 1, 4096, 4096, dtype)).registers


@pytest.mark.parametrize(("bounds", "passes"), [("__launch_bounds__(128, 1)", True), ("", False)])
def test_a_strict_build_fails_on_a_notice_of_ptxas(tmp_path, bounds, passes):
    """ptxas drops a setmaxnreg when it does not know how many registers the kernel starts with."""
    (tmp_path / "a.cu").write_text(f'__global__ void {bounds} a() {{ asm("setmaxnreg.dec.sync.aligned.u32 24;"); }}')
    compile = [toolchain.nvcc(), "-gencode=arch=compute_90a,code=sm_90a", "-cubin", "a.cu", "-o", "a.cubin"]
    result = subprocess.run([sys.executable, STRICT, *compile], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode == 0, (tmp_path / "a.cubin").exists()) == (passes, passes), result.stdout
    assert ("C7508" in result.stdout) != passes
