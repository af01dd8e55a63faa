"""What ptxas made of the kernels that the loader gives."""

import re
from dataclasses import replace

import pytest
import torch

from gllm_ext._backends.cuda.planner import target_of
from gllm_ext._backends.cuda.planner.costs import gemv_plan
from gllm_ext._backends.cuda.planner.occupancy import resident_blocks
from gllm_ext._backends.cuda.planner.plan import MatmulProblem
from support import hazards, step_operators
from support.blocks import FORMATS, INTEGER_FORMATS
from support.cards import SMS
from support.compilers import code_of, entries, joined_gemvs, step_kernels
from support.gemms import distinct, distinct_kernels, gemm_name, gemms, narrow_and_sparse_gemms, one_of_each_input
from support.machine_code import Instruction, disassemble, main_loop, resources

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
TMA_RINGS = [r"UTMALDG\.2D", "UBLKCP", r"SYNCS\.PHASECHK"]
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


# Only the tools of CUDA 12 read sm_70's code, and only the full run installs those.
@pytest.fixture(params=[pytest.param(sm, id=f"sm_{sm}", marks=[pytest.mark.full] * (sm < 75)) for sm in SMS])
def sm(request):
    return request.param


def each_layout(*always, among=FORMATS):
    """CI takes these on every GPU. The others' kernels are too many to compile for any but the full run."""
    layouts = [pytest.param(name, marks=pytest.mark.each_sm if name in always else pytest.mark.full) for name in among]
    return pytest.mark.parametrize("layout", layouts)


def kernels(sm, layout=None, name=""):
    """Those of a layout include its 2:4 ones."""
    return [
        entry
        for entry in entries(sm)
        if layout in (None, entry.layout.removesuffix(":2of4")) and name in ("", entry.kernel.name)
    ]


def kernel_of(sm, gemm):
    return next(entry.kernel for entry in entries(sm) if gemm_name(entry.kernel.expression) == gemm.name)


def opcodes_of(sm, gemm):
    return [instruction.opcode for instruction in disassemble(sm, kernel_of(sm, gemm))]


def planned_gemms(sm):
    target = target_of(sm)
    wide = [gemm for format in FORMATS for gemm in gemms(target, target.families[0], format)]
    return wide + narrow_and_sparse_gemms(target)


@pytest.mark.parametrize("capability", [*SMS, 72, 86, 87, 103, 110, 121, 130])
def test_the_catalogue_has_the_gemms_that_the_planner_has(capability):
    listed = [name for entry in entries(capability) if (name := gemm_name(entry.kernel.expression))]
    assert len(listed) == len(set(listed))
    assert set(listed) == {gemm.name for gemm in planned_gemms(capability)}


def assert_clean(sm, chosen):
    """A log would hold the compiler's warnings, and ptxas's notices that it repaired or serialized something."""
    assert chosen
    found = {kernel.expression: (code_of(sm, kernel).log, resources(sm, kernel).stack_bytes) for kernel in chosen}
    assert {name: outcome for name, outcome in found.items() if outcome != ("", 0)} == {}


@pytest.mark.slow
def test_no_kernel_for_all_formats_spills(sm):
    assert_clean(sm, [entry.kernel for entry in kernels(sm, "")])


@each_layout("q4_k")
def test_nothing_spills(sm, layout):
    assert_clean(sm, [entry.kernel for entry in kernels(sm, layout)])


@pytest.mark.slow
def test_no_other_kernel_of_a_plan_spills(sm):
    mixed, with_tail = joined_gemvs(sm, ("q4_k", "q6_k")), joined_gemvs(sm, ("q4_k",), has_tail=True)
    assert_clean(sm, [*step_kernels(sm), *mixed, *with_tail])


@each_layout("q4_k")
def test_no_joined_gemv_spills_or_loads_a_packed_tile_late(sm, layout):
    chosen = joined_gemvs(sm, (layout,))
    assert_clean(sm, chosen)
    for_one_token = [each for each in chosen if each.expression.endswith("false, false>")]
    for kernel in for_one_token if layout in INTEGER_FORMATS else ():
        assert hazards.late_weight_loads(disassemble(sm, kernel)) == [], kernel


@pytest.mark.each_sm
def test_the_main_loop_has_the_intended_instructions(sm):
    family = target_of(sm).families[0]
    products, others = INSTRUCTIONS[family.name]
    for gemm in distinct_kernels(target_of(sm), family, "q4_k"):
        opcodes = opcodes_of(sm, gemm)
        for pattern in (products[gemm.dtype], *others):
            assert any(re.match(pattern, opcode) for opcode in opcodes), f"{gemm} has no {pattern}"
        assert ("UTMALDG.2D.MULTICAST" in opcodes) == gemm.tile_config.can_multicast, gemm
        if family.unit == "wgmma" and gemm.dtype != F32:
            assert {"STSM.16.MT88.4", "UTMASTG.2D"} <= set(opcodes), gemm
        if family.unit == "wgmma":  # Serialized, each would have a wait of its own.
            waits, steps = (sum(name in opcode for opcode in opcodes) for name in ("WARPGROUP.DEPBAR", "HGMMA"))
            assert waits == steps // 4 + 1


@pytest.mark.parametrize("layout", ["q4_0", "q4_k", "_int4x128"])
def test_the_bf16_loop_of_32_tokens_takes_at_most_3_3_instructions_for_a_weight(layout):
    target = target_of(90)
    (gemm,) = (gemm for gemm in gemms(target, target.families[0], layout, [BF16]) if gemm.tile_config.tokens == 32)
    assert len(main_loop(disassemble(90, kernel_of(90, gemm)))) <= 3.3 * 16 * 256 / 32


@pytest.mark.slow
@pytest.mark.parametrize(
    "choose",
    [
        pytest.param(one_of_each_input, id="each-input", marks=pytest.mark.each_sm),
        pytest.param(lambda target: distinct(narrow_and_sparse_gemms(target)), id="all", marks=pytest.mark.full),
    ],
)
def test_narrow_and_sparse_products_are_native_instructions(sm, choose):
    chosen = choose(target_of(sm))
    assert bool(chosen) == (sm >= 75)
    for gemm in chosen:
        unit, opcodes = gemm.family.unit, opcodes_of(sm, gemm)
        products = [opcode for opcode in opcodes if re.match(r"\w+MMA\b", opcode)]
        if gemm.input == "int4" and "int4" not in target_of(sm).architecture.speedups:
            assert not any("S4" in opcode for opcode in products), "the planner could use this one"
            continue
        assert products, gemm
        assert all(re.match(NATIVE[unit][gemm.input], opcode) for opcode in products), (gemm, set(products))
        if unit != "tcgen05":
            assert {".SP." in opcode for opcode in products} == {gemm.format.endswith(":2of4")}, gemm
        if unit == "wgmma":
            assert sum("WARPGROUP.DEPBAR" in opcode for opcode in opcodes) <= len(products) // 4 + 1, gemm


@each_layout("q4_k")
def test_the_planner_knows_the_registers_and_occupancy(sm, layout):
    gpu = target_of(sm).architecture
    for gemm in (gemm for gemm in planned_gemms(sm) if gemm.format.removesuffix(":2of4") == layout):
        used, tile_config = resources(sm, kernel_of(sm, gemm)), gemm.tile_config
        assert used.registers <= tile_config.registers, gemm
        if gemm.family.unit == "wgmma":  # With fewer, setmaxnreg would wait for ever.
            assert used.registers == tile_config.registers, gemm
        assert used.static_shared_bytes <= gpu.reserved_smem, gemm
        blocks = [
            resident_blocks(gpu, tile_config.threads, registers, tile_config.shared_bytes)
            for registers in (tile_config.registers, used.registers)
        ]
        # A kernel that stays well under its budget of registers may have room for more blocks than were counted on.
        assert (
            blocks == [tile_config.blocks_per_sm] * 2 if gemm.family.is_persistent else 1 <= blocks[0] <= blocks[1]
        ), gemm
    for entry in kernels(sm, layout, "gemv_single_token_kernel") + kernels(sm, layout, "persistent_gemv_kernel"):
        tokens = 1 if "single" in entry.kernel.name else 2
        product = MatmulProblem(layout, tokens, 4096, 4096, {"f16": F16, "bf16": BF16, "f32": F32}[entry.input])
        assert resources(sm, entry.kernel).registers <= gemv_plan(target_of(sm), product).registers


@each_layout("q4_k", "q6_k", among=INTEGER_FORMATS)
def test_all_loads_of_a_packed_tile_go_out_before_the_first_wait(sm, layout):
    for entry in kernels(sm, layout, "gemv_single_token_kernel"):
        assert hazards.late_weight_loads(disassemble(sm, entry.kernel)) == [], entry.input


@each_layout("q4_k")
def test_no_register_is_written_while_a_wgmma_uses_it(layout):
    chosen = kernels(90, layout, "wgmma_kernel")
    assert chosen
    for entry in chosen:
        assert hazards.writes_to_registers_in_flight(disassemble(90, entry.kernel)) == [], entry.kernel


def test_prefill_on_wgmma_is_free_of_hazards():
    chosen = [entry.kernel for entry in kernels(90, name="wgmma_prefill_kernel") if entry.input == "bf16"]
    assert_clean(90, chosen)
    for kernel in chosen:
        instructions = disassemble(90, kernel)
        assert resources(90, kernel).registers == 168, "with fewer, setmaxnreg would wait for ever"
        assert hazards.writes_to_registers_in_flight(instructions) == [], kernel
        assert hazards.accesses_before_the_previous_kernel_ends(instructions) == [], kernel


@each_layout("q4_k")
@pytest.mark.parametrize(
    ("capability", "name"), [(90, "wgmma_kernel"), (100, "tcgen05_kernel")], ids=["sm_90", "sm_100"]
)
def test_a_pdl_launch_touches_no_memory_before_it_waits(capability, name, layout):
    for entry in kernels(capability, layout, name) + kernels(capability, "", "splitk_reduce_kernel"):
        assert hazards.accesses_before_the_previous_kernel_ends(disassemble(capability, entry.kernel)) == []


@pytest.mark.slow
def test_no_kernel_of_a_decode_step_touches_memory_before_it_waits():
    chosen = [*step_kernels(90), *joined_gemvs(90, ("q4_k", "q6_k")), *joined_gemvs(90, ("q4_k",), has_tail=True)]
    chosen += [
        entry.kernel for name in (*step_operators.SIZES, "sort_choices") for entry in kernels(90, name=f"{name}_kernel")
    ]
    for kernel in (each for each in chosen if each.name != "large_head_attention_kernel"):
        instructions = disassemble(90, kernel)
        # Weights come through the read-only cache, and so does what attention loads early: where its keys are, and its
        # RoPE angles. The previous kernel may write all else.
        read_only = [each for each in instructions if each.name == "LDG" and ".CONSTANT" in each.opcode]
        early = [each for each in read_only if ".NA" not in each.opcode]
        assert set(hazards.accesses_before_the_previous_kernel_ends(instructions)) <= set(early), kernel
        assert bool(early) == (kernel.name == "paged_attention_kernel"), kernel


def test_each_check_finds_a_fault_that_is_planted_in_real_code():
    def planted(kernel, is_wanted, change):
        instructions = disassemble(90, kernel)
        index = next(index for index, instruction in enumerate(instructions) if is_wanted(instruction))
        return [*instructions[:index], change(instructions[index]), *instructions[index + 1 :]]

    gemv = kernels(90, "q4_k", "gemv_single_token_kernel")[0].kernel
    gemm = kernels(90, "q4_k", "wgmma_kernel")[1].kernel
    impatient = planted(gemv, lambda one: one.opcode.startswith("LDG.E.NA.U16"), lambda one: replace(one, awaits=63))
    assert hazards.late_weight_loads(impatient)
    unawaited = planted(gemm, lambda one: "DEPBAR" in one.opcode, lambda _: Instruction("NOP"))
    assert hazards.writes_to_registers_in_flight(unawaited)
    too_early = planted(gemm, lambda one: one.name == "ACQBULK", lambda _: Instruction("NOP"))
    assert {one.name for one in hazards.accesses_before_the_previous_kernel_ends(too_early)} >= {
        "UTMALDG",
        "STG",
        "PREEXIT",
    }
