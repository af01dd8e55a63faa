"""The counters, the orders of execution, and the asynchronous instructions that calibration does not reach."""

import numpy as np
import pytest

from emulator import Gpu
from emulator.snippets import run_snippet, wait

MODES = pytest.mark.parametrize("late", [False, True], ids=["at-issue", "late"])
MY_RESULT = "mad.wide.u32 x, tid, 4, out;"


def test_sm_80_instructions_are_counted_by_warp_and_by_thread():
    empty = run_snippet(Gpu(80), "", block=48)
    launch = run_snippet(Gpu(80), "not.b32 a, a; @leader not.b32 a, a; @!first_block not.b32 a, a;", block=48)
    assert launch.warp_instructions - empty.warp_instructions == 3 * 2
    assert launch.thread_instructions - empty.thread_instructions == 48 + 1
    assert launch.opcodes["not.b32"] == 2 + 1


@pytest.mark.parametrize(("stride", "offset", "sectors"), [(4, 0, 4), (4, 4, 5), (0, 0, 1), (8, 0, 8), (32, 0, 32)])
def test_sm_80_sectors(stride, offset, sectors):
    body = f"mad.wide.u32 x, tid, {stride}, out; ld.global.b32 a, [x+{offset}]; st.global.b16 [x+{offset}], a;"
    launch = run_snippet(Gpu(80), body, block=32)
    assert (launch.global_bytes_read, launch.global_bytes_written) == (128, 64)
    assert (launch.sectors_read, launch.sectors_written) == (sectors, sectors)
    assert list(launch.sector_loads.values()) == [sectors]


@pytest.mark.parametrize(
    ("operands", "stride", "conflicts"),
    [
        *[("b32 [a], 0", stride, count) for stride, count in {0: 0, 4: 0, 8: 1, 12: 0, 128: 31, 132: 0}.items()],
        ("b8 [a], 0", 1, 0),
        *[("b64 [a], 0", stride, count) for stride, count in {8: 0, 16: 2}.items()],
        *[("v2.b64 [a], {0, 0}", stride, count) for stride, count in {16: 0, 32: 4, 128: 28, 144: 0}.items()],
    ],
)
def test_sm_80_bank_conflicts(operands, stride, conflicts):
    launch = run_snippet(Gpu(80), f"mad.lo.u32 a, tid, {stride}, base; st.shared.{operands};", block=32)
    assert launch.bank_conflicts == conflicts


def test_sm_80_a_seed_chooses_the_order_of_blocks_and_warps():
    def order(seed):
        gpu = Gpu(80, seed=seed)
        out = gpu.array(np.zeros(17, np.int32))
        body = """and.b32 a, tid, 31; setp.ne.u32 p, a, 0; @p exit; atom.global.add.u32 a, [out+64], 1;
            shr.u32 b, tid, 5; mad.lo.u32 b, block, 4, b; mad.wide.u32 x, a, 4, out; st.global.b32 [x], b;"""
        run_snippet(gpu, body, out, grid=4, block=128)
        return out[:16]

    assert order(0).tolist() == sorted(order(1)) == list(range(16))
    assert order(1).tolist() == order(1).tolist() != order(2).tolist()
    assert (np.diff(order(1) // 4) < 0).any(), "the blocks are shuffled"
    assert (np.diff(order(1).reshape(4, 4)) < 0).any(), "the warps are shuffled"


@MODES
def test_sm_80_a_late_copy_reads_its_source_at_the_wait(late):
    gpu = Gpu(80, late=late)
    out = gpu.array(np.array([1, 0], np.uint32))
    body = """cp.async.ca.shared.global [base], [out], 4; st.global.b32 [out], 2; cp.async.wait_all;
        ld.shared.b32 a, [base]; st.global.b32 [out+4], a;"""
    run_snippet(gpu, body, out, block=1)
    assert out[1] == (2 if late else 1)


@MODES
def test_sm_90_late_wgmma_writes_its_registers_at_the_wait(late):
    gpu = Gpu(90, late=late)
    out = gpu.array(np.zeros((128, 2), np.float32))
    body = """mov.b32 a, 0x3c003c00; st.shared.b32 [mine], a; fence.proxy.async; bar.sync 0;
        mov.b32 r0, 0; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r0, r1, r2, r3}, {a, a, a, a}, 0x80040, 0, -1, 1, 0;
        wgmma.commit_group.sync.aligned; mov.b32 b, r0; wgmma.wait_group.sync.aligned 0;
        mad.wide.u32 x, tid, 8, out; st.global.v2.b32 [x], {b, r0};"""
    run_snippet(gpu, body, out, block=128)
    assert out[0].tolist() == [0 if late else -16, -16]
    assert (out[:, 1] == -16).all()


@MODES
@pytest.mark.parametrize(
    "arrival",
    [
        "cp.async.mbarrier.arrive.noinc.shared.b64 [base+256];",
        "cp.async.mbarrier.arrive.shared.b64 [base+256]; mbarrier.arrive.shared.b64 _, [base+256];",
    ],
    ids=["noinc", "counted"],
)
def test_sm_80_cp_async_can_report_through_an_mbarrier(arrival, late):
    gpu = Gpu(80, late=late, seed=late)
    out = gpu.array(np.arange(64, dtype=np.uint32) + 0x10100)
    body = f"""@leader mbarrier.init.shared.b64 [base+256], 64; bar.sync 0; {MY_RESULT}
        cp.async.ca.shared.global [mine], [x], 4, 2; {arrival} {wait("base+256")}
        xor.b32 a, mine, 128; ld.shared.b32 a, [a]; st.global.b32 [x], a;"""
    run_snippet(gpu, body, out)
    np.testing.assert_array_equal(out, (np.arange(64) ^ 32) + 0x100)


@MODES
def test_sm_90_a_bulk_copy_is_multicast_and_stored_back(late):
    gpu = Gpu(90, late=late, seed=late)
    out = gpu.array(np.arange(192, dtype=np.uint32))
    body = f"""@leader mbarrier.init.shared.b64 [base+256], 1; barrier.cluster.arrive; barrier.cluster.wait;
        @!leader exit; mbarrier.arrive.expect_tx.shared.b64 _, [base+256], 256;
        @first_block cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
            [base], [out], 256, [base+256], 3;
        {wait("base+256")} mad.wide.u32 x, block, 256, out;
        cp.async.bulk.global.shared::cta.bulk_group [x+256], [base], 256;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    launch = run_snippet(gpu, body, out, grid=2, cluster=2)
    np.testing.assert_array_equal(out, np.tile(np.arange(64), 3))
    assert (launch.global_bytes_read, launch.global_bytes_written) == (256, 512)


@MODES
def test_sm_90_tma_fills_what_lies_outside_the_tensor_with_zeros(late):
    gpu = Gpu(90, late=late)
    tensor = gpu.array(np.arange(1, 49, dtype=np.uint32).reshape(6, 8))[:, :7]
    out = gpu.array(np.ones((4, 16), np.uint32))
    body = f"""@leader mbarrier.init.shared.b64 [base+256], 1; bar.sync 0;
        @leader mbarrier.arrive.expect_tx.shared.b64 _, [base+256], 256;
        @leader cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
            [base], [map, {{-4, 3}}], [base+256];
        {wait("base+256")} {MY_RESULT} ld.shared.b32 a, [mine]; st.global.b32 [x], a;"""
    launch = run_snippet(gpu, body, out, gpu.tensor_map(tensor, (4, 16)))
    np.testing.assert_array_equal(out, np.pad(tensor[3:], ((0, 1), (4, 5))))
    assert launch.forms == [
        "cp.async.bulk.tensor.Nd.shared.global.mbarrier::complete_tx::bytes",
        "tensor map: no swizzle",
        "tensor map: rank 2",
    ]


SCALED_MMA = "mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0"


def run_scaled_mma(a_scale, b_scale, opcode=SCALED_MMA):
    """Multiplies 32 values of 448 by as many of 1 / 512. Returns one sum, and the launch."""
    gpu = Gpu(120)
    out = gpu.array(np.zeros(1, np.float32))
    body = f"""mov.b32 a, 0x7e7e7e7e; mov.b32 b, 0x01010101; mov.b32 r4, 0; mov.b32 r5, {a_scale};
        mov.b32 r6, {b_scale};
        {opcode} {{r0, r1, r2, r3}}, {{a, a, a, a}}, {{b, b}}, {{r4, r4, r4, r4}}, r5, {{0, 0}}, r6, {{0, 0}};
        @leader st.global.b32 [out], r0;"""
    launch = run_snippet(gpu, body, out, block=32)
    return out[0], launch


@pytest.mark.parametrize(
    ("a_scale", "b_scale", "factor"),
    [(254, 0, 1), (0, 254, 1), (0, 127, 2.0**-127), (0, 0, 0), (254, 254, np.inf), (255, 0, np.nan), (0, 255, np.nan)],
)
def test_sm_120_block_scales_combine_over_their_whole_range(a_scale, b_scale, factor):
    np.testing.assert_equal(run_scaled_mma(a_scale, b_scale)[0], 28 * factor)


def test_sm_120_a_form_does_not_depend_on_the_order_of_modifiers():
    reordered = SCALED_MMA.replace(".m16n8k32.row.col", "").replace("1X", "1X.m16n8k32.row.col")
    assert run_scaled_mma(127, 127, reordered)[1].forms == run_scaled_mma(127, 127)[1].forms
