"""A planted fault for every check. Each kernel is right as written, and wrong once `good` is replaced by `bad`."""

import re

import numpy as np
import pytest

from emulator import Fault, Gpu, toolchain
from emulator.snippets import run_snippet, source, wait

STORE, SYNC = "st.shared.b32 [mine], tid;", "bar.sync 0;"
LOAD_OTHER_WARP = "xor.b32 a, mine, 128; ld.shared.b32 r0, [a];"
LOAD_OTHER_LANE = "xor.b32 a, mine, 4; ld.shared.b32 r0, [a];"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
PEER = "xor.b32 b, block, 1; mapa.shared::cluster.u32 a, mine, b;"
BARRIER = "base+4096"
INIT = f"@leader mbarrier.init.shared.b64 [{BARRIER}], 1; {SYNC}"
WAIT = wait(BARRIER)
ARRIVE = f"mbarrier.arrive.shared.b64 _, [{BARRIER}];"
EXPECT = f"@leader mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 256;"
COMPLETE_TX = "shared::cluster.global.mbarrier::complete_tx::bytes"
BULK_LOAD = (
    f"{INIT} {EXPECT} @leader cp.async.bulk.{COMPLETE_TX} [base], [out], 256, [{BARRIER}]; {WAIT} {LOAD_OTHER_WARP}"
)
TENSOR_LOAD = (
    f"{INIT} {EXPECT} @leader cp.async.bulk.tensor.2d.{COMPLETE_TX} [base], [map, {{0, 0}}], [{BARRIER}]; {WAIT}"
)
BULK_STORE = f"""{STORE} fence.proxy.async; {SYNC}
    @leader cp.async.bulk.global.shared::cta.bulk_group [out], [base], 256;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; bar.sync 1;"""
COPY = f"""cp.async.ca.shared.global [mine], [out], 4, 4; cp.async.commit_group; cp.async.wait_group 0;
    {SYNC} {LOAD_OTHER_WARP}"""
# 128 threads write 4096 bytes of zeros.
FILL = f"""mad.lo.u32 a, tid, 32, base; st.shared.v2.b64 [a], {{0, 0}}; st.shared.v2.b64 [a+16], {{0, 0}};
    fence.proxy.async; {SYNC}"""
WGMMA = f"""{FILL} wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{r0, r1, r2, r3}}, 0x1000080040, 0x1000080040, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bar.sync 1; {STORE}"""
ALLOCATE = "@first_warp tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [base+5120], 32;"
FREE = "@first_warp tcgen05.dealloc.cta_group::1.sync.aligned.b32 b, 32;"
WAIT_LD, WAIT_ST = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
TCGEN05 = f"""{ALLOCATE} {INIT} {FILL} ld.shared.b32 b, [base+5120];
    @leader tcgen05.mma.cta_group::1.kind::f16 [b], 0x401000080040, 0x401000080040, 0x08020010, 0;
    @leader tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{BARRIER}]; {WAIT}
    and.b32 a, tid, 96; mad.lo.u32 a, a, 65536, b; tcgen05.ld.sync.aligned.32x32b.x1.b32 {{r0}}, [a+7];
    {WAIT_LD} bar.sync 1; {FREE}"""
# Warps w and w + 4 each write 16 rows of a quarter, and then read all 32.
HALVES = f"""{ALLOCATE} {SYNC} ld.shared.b32 b, [base+5120]; and.b32 a, tid, 96; mad.lo.u32 a, a, 65536, b;
    shr.u32 r1, tid, 7; mad.lo.u32 r1, r1, 0x100000, a; tcgen05.st.sync.aligned.16x128b.x1.b32 [r1], {{tid, tid}};
    {WAIT_ST} bar.sync 1; tcgen05.ld.sync.aligned.32x32b.x1.b32 {{r0}}, [a+3];
    {WAIT_LD} bar.sync 2; {FREE}"""
SPARSE = """mov.b32 a, 0x4e4e4e4e; mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32
    {r0, r1, r2, r3}, {b, b, b, b}, {b, b, b, b}, {r0, r1, r2, r3}, a, 0;"""
SPARSE_BYTES = SPARSE.replace("k32", "k64").replace("f16.f16", "e4m3.e4m3")
SPARSE_WGMMA = f"""{FILL} mov.b32 a, 0x4e4e4e4e; wgmma.fence.sync.aligned;
    wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16 {{r0, r1, r2, r3}}, {{b, b, b, b}}, 0x8000002000010040,
        a, 0, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
# `b` is the first of 32 columns, and `a` the same in this warp's rows.
COLUMNS = f"{ALLOCATE} {INIT} {FILL} ld.shared.b32 b, [base+5120]; and.b32 a, tid, 96; mad.lo.u32 a, a, 65536, b;"
COMMIT = f"@leader tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{BARRIER}];"
SPARSE_TCGEN05 = f"""{COLUMNS} mov.b32 r0, 0x4e4e4e4e;
    tcgen05.st.sync.aligned.32x32b.x2.b32 [a+8], {{r0, r0}}; {WAIT_ST} bar.sync 1;
    @leader tcgen05.mma.sp.cta_group::1.kind::f8f6f4 [b], 0x401000080040, 0x401000080040, [b+8], 0x08020014, 0;
    {COMMIT} {WAIT} bar.sync 2; {FREE}"""
COPY_SCALES = "@leader tcgen05.cp.cta_group::1.32x128b.warpx4 [b+8], 0x400800000040;"
SCALED_TCGEN05 = f"""{COLUMNS} {COPY_SCALES} @leader tcgen05.mma.cta_group::1.kind::mxf4.block_scale.block32
        [b], 0x401000080040, 0x401000080040, 0x488204a0, [b+8], [b+8], 0;
    {COMMIT} {WAIT} bar.sync 1; {FREE}"""
TENSOR_COPY = f"""{COLUMNS} {COPY_SCALES} {COMMIT} {WAIT} {STORE}
    tcgen05.ld.sync.aligned.32x32b.x1.b32 {{r0}}, [a+11]; {WAIT_LD} bar.sync 1; {FREE}"""
SCALED = """mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0
    {r0, r1, r2, r3}, {b, b, b, b}, {b, b}, {r0, r1, r2, r3}, a, {2, 1}, a, {0, 3};"""
FLAG = f"""@leader st.shared.b32 [base+512], 0; {SYNC} @leader st.shared.b32 [base], 7;
    @leader st.release.cta.shared.b32 [base+512], 1;
    again: ld.acquire.cta.shared.b32 a, [base+512]; setp.eq.u32 p, a, 0; @p bra again; ld.shared.b32 a, [base];"""
WARPGROUP, PAIR = {"block": 128}, {"grid": 2, "cluster": 2}


def case(name, sm, body, good, bad, report, **shape):
    assert body.count(good) == 1, name
    return pytest.param(sm, body, body.replace(good, bad), report, shape, id=f"sm_{sm}-{name}")


# fmt: off
CASES = [
    case("global-past-the-end", 75, "ld.global.b32 a, [out+1020];", "1020", "1024", "out of bounds: no device buffer"),
    case("global-before-the-start", 75, "st.global.b32 [out+0], 1;", "+0", "+-4", "out of bounds: no device buffer"),
    case("shared-past-the-end", 75, "st.shared.b32 [base+8188], 0;", "8188", "8192",
         "out of bounds: 4 bytes at shared"),
    case("local-past-the-end", 75, ".local .b32 v[4]; st.local.b32 [v+12], 0;", "12", "16", "out of bounds: .* local"),
    case("write-to-constant", 75, "cvta.const.u64 x, constant; st.b32 [out], 0;", "[out]", "[x]", "write to constant"),
    case("misaligned-global", 75, "ld.global.v4.b32 {r0, r1, r2, r3}, [out+16];", "16", "8", "misaligned"),
    case("misaligned-shared", 75, "st.shared.b64 [base+8], 0;", "+8", "+4", "misaligned"),
    case("misaligned-ldmatrix", 75, f"{STORE} {SYNC} ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{a}}, [base+16];",
         "+16", "+8", "misaligned"),
    case("unwritten-word", 75, f"{STORE} {SYNC} ld.shared.b32 a, [base+252];", "252", "256", "unwritten"),
    case("unwritten-byte", 75, "st.shared.b8 [mine], 1; ld.shared.b8 a, [mine];", "ld.shared.b8", "ld.shared.b16",
         "unwritten"),
    case("read-after-write", 75, f"{STORE} @first_warp bar.arrive 1, 64; @!first_warp bar.sync 1, 64; "
         "@!first_warp ld.shared.b32 a, [mine+-128];", "@first_warp bar.arrive 1, 64;",
         f"@first_warp bar.arrive 1, 64; {STORE}", "race"),
    case("write-after-read", 75, f"{STORE} {SYNC} {LOAD_OTHER_WARP} bar.sync 1; st.shared.b32 [mine], 99;",
         "bar.sync 1;", "", "race"),
    case("write-after-write", 75, f"{STORE} {SYNC} xor.b32 a, mine, 128; st.shared.b32 [a], tid;", SYNC, "",
         "race: this write"),
    case("neighbouring-bytes", 75, "add.u32 a, base, tid; st.shared.b8 [a], tid;", "st.shared.b8 [a]",
         "and.b32 a, a, -2; st.shared.b8 [a]", "race: this write"),
    case("no-syncwarp", 75, f"{STORE} bar.warp.sync -1; {LOAD_OTHER_LANE}", "bar.warp.sync -1;", "", "race: this read"),
    case("read-by-several-lanes", 75, f"{STORE} {SYNC} @first_warp ld.shared.b32 a, [base]; bar.warp.sync -1; "
         "setp.eq.u32 p, tid, 31; @p st.shared.b32 [base], 9;", "bar.warp.sync -1;", "", "race: this write"),
    case("read-beside-atomics", 75,
         f"{STORE} {SYNC} red.shared.add.u32 [base], 1; bar.sync 1; ld.shared.b32 a, [base];",
         "bar.sync 1;", "", "race"),
    case("flag-without-release", 75, FLAG, "st.release", "st.relaxed", "race: this read"),
    case("flag-without-acquire", 75, FLAG, "ld.acquire", "ld.relaxed", "race: this read"),
    case("weak-copy-wait", 80, COPY, "wait_group 0", "wait_group 1", "race|unwritten"),
    case("uncommitted-copy", 80, COPY, "cp.async.commit_group;", "", "race"),
    case("copy-source-too-long", 80, COPY, "4, 4", "4, 8", "operand: the source size"),
    case("sparse-metadata", 80, SPARSE, "0x4e4e4e4e", "0x4e4e4e40", "operand: the 2:4 metadata"),
    case("sparse-metadata-unordered", 89, SPARSE_BYTES, "0x4e4e4e4e", "0x1e4e4e4e", "operand: the 2:4 metadata 0x1"),
    case("sparse-selector", 89, SPARSE_BYTES, "a, 0;", "a, 1;", "operand: the sparsity selector"),

    case("barrier-id", 75, "mov.b32 a, 15; bar.sync a;", "15", "16", "barrier: there is no barrier 16"),
    case("barrier-count", 75, "mov.b32 a, 64; bar.sync 1, a;", "64", "48", "not a multiple of 32"),
    case("barrier-counts-differ", 75, "selp.b32 a, 64, 64, first_warp; bar.sync 1, a;", "64, 64", "64, 96",
         "thread counts"),
    case("barrier-id-differs", 75, "shr.u32 a, tid, 6; bar.sync a;", "6", "1", "operand: .* differs between the lanes"),
    case("arrival-twice", 75, "@first_warp bar.arrive 1, 64; @first_warp bar.arrive 2, 64;", "arrive 2", "arrive 1",
         "arrives twice"),
    case("barrier-in-some-lanes", 75, "@first_warp bar.sync 1, 32;", "first_warp", "leader",
         "barrier: lanes 0xfffffffe"),
    case("lanes-at-different-barriers", 75,
         "@leader bra apart; barrier.sync 1; bra together; apart: barrier.sync 0x1; together: not.b32 a, a;",
         "0x1", "0x2", "barrier: the lanes of a warp are at different barriers"),
    case("not-a-member", 75, "shfl.sync.bfly.b32 a, tid, 1, 31, 0xffffffff;", "0xffffffff", "0xffff",
         "not in its member mask"),
    case("mma-in-part-of-a-warp", 75, "@first_warp exit; mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 "
         "{r0, r1}, {a}, {b}, {r0, r1};", "first_warp", "leader", "barrier: lanes 0x1 have exited"),
    case("barrier-never-full", 75, "bar.sync 1, 64;", "64", "96", "deadlock: .*\n.*warp 0.*`bar.sync`"),
    case("endless-poll", 75, "again: ld.volatile.global.b32 a, [out]; setp.ne.u32 p, a, 0; @p bra again;",
         "a, 0", "a, 1", "deadlock"),
    case("endless-loop", 75, "mov.b32 a, 0; again: add.u32 a, a, 2; setp.ne.u32 p, a, 8; @p bra again;", "a, 8",
         "a, 7", "deadlock"),
    case("branch-index", 75, "mov.b32 a, 0; list: .branchtargets end; brx.idx a, list; end: ret;", "a, 0", "a, 1",
         "no branch target"),
    case("trap", 75, "@!first_block trap;", "!", "", "trap"),

    case("mbarrier-uninitialized", 80, f"{INIT} @leader {ARRIVE}", INIT, "", "barrier: no mbarrier"),
    case("mbarrier-unpublished", 80, f"{INIT} @leader {ARRIVE} {WAIT}", SYNC, "", "race|no mbarrier"),
    case("mbarrier-in-global-memory", 80,
         "cvt.u64.u32 y, base; cvta.shared.u64 x, y; @leader mbarrier.init.b64 [x], 1;", "[x]", "[out]",
         "is not in shared memory"),
    case("mbarrier-count", 80, INIT, "], 1", "], 0", "cannot expect 0"),
    case("mbarrier-overwritten", 80,
         f"{INIT} @leader mbarrier.inval.shared.b64 [{BARRIER}]; @leader st.shared.b32 [{BARRIER}], 0;",
         f"@leader mbarrier.inval.shared.b64 [{BARRIER}];", "", "not invalidated"),
    case("mbarrier-wrong-parity", 80,
         f"{INIT} {STORE} bar.warp.sync -1; @leader {ARRIVE} {WAIT} ld.shared.b32 a, [base];",
         "], 0;", "], 1;", "race|unwritten|deadlock"),
    case("mbarrier-too-many-arrivals", 90, f"{INIT} @leader mbarrier.arrive.shared.b64 _, [{BARRIER}], 1 ;", "1 ;",
         "2;", "more than its 1"),
    case("mbarrier-too-many-bytes", 90, f"{INIT} {EXPECT}", "256", "0x100000", "byte count reaches"),
    case("bytes-never-come", 90, BULK_LOAD, "], 256;", "], 272;", "(?s)deadlock.*lacks 0 arrivals and 16 bytes"),
    case("bulk-load-not-awaited", 90, BULK_LOAD, WAIT, "bar.sync 1;", "race: this read"),
    case("bulk-size", 90, BULK_LOAD, "[out], 256", "[out], 248", "misaligned"),
    case("bulk-past-the-end", 90, BULK_LOAD, "[out]", "[out+784]", "out of bounds"),
    case("bulk-store-unfenced", 90, BULK_STORE, "fence.proxy.async;", "", "proxy fence"),
    case("fence-before-the-write", 90, BULK_STORE, f"{STORE} fence.proxy.async;", f"fence.proxy.async; {STORE}",
         "proxy fence"),
    case("bulk-source-reused", 90, f"{BULK_STORE} st.shared.b32 [mine], 0;", "read 0; bar.sync 1;",
         "read 0; bar.warp.sync -1;", "race"),
    case("exit-during-bulk-store", 90, BULK_STORE, "read 0", "read 1", "race: a thread exits"),
    case("tensor-target-misaligned", 90, TENSOR_LOAD, "[base],", "[base+64],", "misaligned"),
    case("tensor-box-misaligned", 90, TENSOR_LOAD, "{0, 0}", "{1, 0}", "misaligned: a box starts"),
    case("tensor-map-missing", 90, TENSOR_LOAD, "[map,", "[out,", "no tensor map"),
    case("tensor-rank", 90, TENSOR_LOAD, f"2d.{COMPLETE_TX} [base], [map, {{0, 0}}",
         f"1d.{COMPLETE_TX} [base], [map, {{0}}", "of rank 2 gets 1"),

    case("cluster-read-unordered", 90, f"{STORE} {CLUSTER_SYNC} {PEER} ld.shared::cluster.b32 a, [a];\n{CLUSTER_SYNC}",
         f"{STORE} barrier.cluster.arrive;", f"{STORE} barrier.cluster.arrive.relaxed;", "race", **PAIR),
    case("peer-has-exited", 90,
         f"{CLUSTER_SYNC} @!first_block exit; {CLUSTER_SYNC} mapa.shared::cluster.u32 a, mine, 0; "
         "st.shared::cluster.b32 [a], 0;", "mine, 0", "mine, 1", "block that has exited", **PAIR),
    case("peer-without-cluster-space", 90, f"{CLUSTER_SYNC} {PEER} st.shared::cluster.b32 [a], 0;\n{CLUSTER_SYNC}",
         "st.shared::cluster", "st.shared", "not in this block's", **PAIR),
    case("mbarrier-in-the-peer", 90, f"{CLUSTER_SYNC} {PEER} {BULK_LOAD} {CLUSTER_SYNC}", f"256, [{BARRIER}]",
         "256, [a]", "not in the block that gets the data", **PAIR),
    case("cluster-arrival-twice", 90, CLUSTER_SYNC, "cluster.wait", "cluster.arrive", "arrives twice", **PAIR),
    case("cluster-wait-alone", 90, CLUSTER_SYNC, "barrier.cluster.arrive;", "", "without having arrived", **PAIR),

    case("wgmma-unfenced", 90, WGMMA, "fence.proxy.async;", "", "proxy fence", **WARPGROUP),
    case("wgmma-operand-reused", 90, WGMMA, "aligned 0", "aligned 1", "race: this write", **WARPGROUP),
    case("no-wgmma-fence", 90, WGMMA, "wgmma.fence.sync.aligned;", "", "no wgmma.fence", **WARPGROUP),
    case("wgmma-in-three-warps", 90, WGMMA, "wgmma.fence", "@first_warp exit; wgmma.fence", "deadlock", **WARPGROUP),
    case("wgmma-sequences-differ", 90, WGMMA, "wgmma.mma_async",
         "@first_warp wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 "
         "{r4, r5, r6, r7}, 0x80040, 0x80040, 0; wgmma.mma_async", "another warp of the warpgroup", **WARPGROUP),
    case("wgmma-metadata", 90, SPARSE_WGMMA, "0x4e4e4e4e", "0x4e4e4e4f", "operand: the 2:4 metadata", **WARPGROUP),
    case("wgmma-swizzle-too-narrow", 90, SPARSE_WGMMA, "0x8000", "0xc000", "wider than their swizzle", **WARPGROUP),
    case("descriptor-version", 100, TCGEN05, "[b], 0x40", "[b], 0x00", "wrong version", **WARPGROUP),
    case("tcgen05-unfenced", 100, TCGEN05, "fence.proxy.async;", "", "proxy fence", **WARPGROUP),
    case("tcgen05-not-awaited", 100, TCGEN05, WAIT, "bar.sync 2;", "race: .* tensor-memory column", **WARPGROUP),
    case("sums-not-cleared", 100, TCGEN05, "0x08020010, 0", "0x08020010, 1", "unwritten: tensor-memory", **WARPGROUP),
    case("column-not-allocated", 100, TCGEN05, "[a+7]", "[a+-1]", "not all allocated", **WARPGROUP),
    case("another-warps-rows", 100, TCGEN05, "tid, 96", "tid, 32", "this warp's rows", **WARPGROUP),
    case("same-half-twice", 100, HALVES, "0x100000", "0", "race: this write of tensor-memory", block=256),
    case("other-half-not-awaited", 100, HALVES, "bar.sync 1;", "", "race|unwritten", block=256),
    case("other-half-unwritten", 100, HALVES, "tcgen05.st", "setp.lt.u32 p, tid, 128; @p tcgen05.st", "unwritten",
         block=256),
    case("column-beyond-the-half", 100, HALVES, "[a+3]", "[a+4]", "unwritten", block=256),
    case("half-misaligned", 100, HALVES, "0x100000", "0x80000", "misaligned: 16 rows", block=256),
    case("no-store-wait", 100, HALVES, WAIT_ST, "", "(?s)race: this read .*`tcgen05.st", block=256),
    case("store-wait-after-the-barrier", 100, HALVES, f"{WAIT_ST} bar.sync 1;", f"bar.sync 1; {WAIT_ST}",
         "(?s)race: this read .*`tcgen05.st", block=256),
    case("wait-of-the-wrong-kind", 100, HALVES, WAIT_ST, WAIT_LD, "(?s)race: this read .*`tcgen05.st", block=256),
    case("no-load-wait", 100, TCGEN05, WAIT_LD, "", "(?s)race: this write .*`tcgen05.ld", **WARPGROUP),
    case("load-wait-after-the-barrier", 100, TCGEN05, f"{WAIT_LD} bar.sync 1;", f"bar.sync 1; {WAIT_LD}",
         "(?s)race: this write .*`tcgen05.ld", **WARPGROUP),
    case("freed-while-in-use", 100, TCGEN05, "bar.sync 1;", "", "race|not all allocated", **WARPGROUP),
    case("never-freed", 100, TCGEN05, FREE, "", "without freeing", **WARPGROUP),
    case("allocation-size", 100, TCGEN05, "5120], 32", "5120], 48", "not a power of two", **WARPGROUP),
    case("allocation-without-permit", 100, TCGEN05, ALLOCATE,
         "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
         + ALLOCATE, "limit: an allocation follows", **WARPGROUP),
    case("columns-run-out", 100, TCGEN05, ALLOCATE, 2 * ALLOCATE.replace("32;", "512;"), "no 512 free columns",
         **WARPGROUP),
    case("sums-not-in-row-0", 100, TCGEN05, "[b], 0x40", "[b+65536], 0x40", "is not in row 0", **WARPGROUP),
    case("no-columns", 100, TCGEN05, "0x08020010", "0x08000010", "operand: N cannot be 0", **WARPGROUP),
    case("no-partner", 100, TCGEN05, "mma.cta_group::1", "mma.cta_group::2", "has no partner", **WARPGROUP),
    case("tcgen05-metadata", 100, SPARSE_TCGEN05, "{r0, r0}", "{r0, 0}", "operand: the 2:4 metadata", **WARPGROUP),
    case("metadata-half-written", 100, SPARSE_TCGEN05, "x2.b32 [a+8], {r0, r0}", "x1.b32 [a+8], {r0}", "unwritten",
         **WARPGROUP),
    case("metadata-not-awaited", 100, SPARSE_TCGEN05, WAIT_ST, "", "(?s)race: this read .*`tcgen05.st", **WARPGROUP),
    case("metadata-at-odd-column", 100, SPARSE_TCGEN05, "[b+8]", "[b+9]", "misaligned: metadata", **WARPGROUP),
    case("tcgen05-selector", 100, SPARSE_TCGEN05, "0x08020014", "0x08020015", "the sparsity selector", **WARPGROUP),
    case("dense-descriptor", 100, SPARSE_TCGEN05, "0x08020014", "0x08020010", "disagree about sparsity", **WARPGROUP),
    case("scale-byte-of-a", 100, SCALED_TCGEN05, "0x488204a0", "0x288204a0", "cannot start at byte 1", **WARPGROUP),
    case("scale-byte-of-b", 100, SCALED_TCGEN05, "0x488204a0", "0x488204b0", "cannot start at byte 3", **WARPGROUP),
    case("scales-not-copied", 100, SCALED_TCGEN05, COPY_SCALES, "", "unwritten: tensor-memory", **WARPGROUP),
    case("scales-copied-by-another-lane", 100, SCALED_TCGEN05, "@leader tcgen05.cp",
         "setp.eq.u32 p, tid, 1; @p tcgen05.cp", "(?s)race: this read .*`tcgen05.cp", **WARPGROUP),
    case("scales-replaced-too-soon", 100, SCALED_TCGEN05, COMMIT, f"{COPY_SCALES} {COMMIT}",
         "race: this write of tensor-memory", **WARPGROUP),
    case("tensor-copy-unfenced", 100, TENSOR_COPY, "fence.proxy.async;", "", "proxy fence", **WARPGROUP),
    case("tensor-copy-source-reused", 100, TENSOR_COPY, f"{WAIT} {STORE}", f"bar.sync 2; {STORE} {WAIT}",
         "(?s)race: this write of shared.*`tcgen05.cp", **WARPGROUP),
    case("tensor-copy-after-the-commit", 100, TENSOR_COPY, f"{COPY_SCALES} {COMMIT} {WAIT} {STORE}",
         f"{COMMIT} {COPY_SCALES} {WAIT} bar.sync 2;", "(?s)race: this read .*`tcgen05.cp", **WARPGROUP),
    case("tensor-copy-past-the-columns", 100, TENSOR_COPY, "[b+8]", "[b+30]", "not all allocated", **WARPGROUP),
    case("scale-selector", 120, SCALED, "{2, 1}", "{1, 1}", "a scale selector is undefined"),

    case("unknown-instruction", 75, "add.u32 a, a, b;", "add", "frobnicate", "unsupported: unknown instruction"),
    case("unknown-modifier", 75, "add.s32 a, a, b;", "add", "add.cc", "unsupported: unknown modifier .cc"),
    case("unknown-register", 75, "mov.u32 a, %laneid;", "laneid", "pm0", "unsupported: unknown name"),
]
# fmt: on


@pytest.mark.parametrize("settings", [{}, {"late": True, "seed": 1}], ids=["at-issue", "late"])
@pytest.mark.parametrize(("sm", "good", "bad", "report", "shape"), CASES)
def test_planted_fault(sm, good, bad, report, shape, settings):
    def run(body):
        gpu = Gpu(sm, **settings)
        tensor_map = gpu.tensor_map(gpu.array(np.zeros((4, 16), np.uint32)), (4, 16)) if sm >= 90 else None
        run_snippet(gpu, body, tensor_map=tensor_map, **shape)

    run(good)
    with pytest.raises(Fault, match=report):
        run(bad)


@pytest.mark.parametrize("sm", sorted({case.values[0] for case in CASES}), ids="sm_{}".format)
def test_ptxas_accepts_the_right_kernels(sm, tmp_path):
    """All in one kernel, since nvcc is slow to start."""
    bodies = dict.fromkeys(case.values[1] for case in CASES if case.values[0] == sm)
    path = tmp_path / "kernel.ptx"
    path.write_text(source(sm, "\n".join(f"{{ {body} }}" for body in bodies)))
    toolchain.run(
        toolchain.nvcc(), f"-arch=sm_{toolchain.TARGETS[sm]}", "-cubin", path, "-o", tmp_path / "kernel.cubin"
    )
    assert (tmp_path / "kernel.cubin").stat().st_size > 0


def test_sm_75_a_report_names_the_kernel_and_both_lines():
    body = f"{STORE}\n{LOAD_OTHER_LANE}"
    line = source(75, body).splitlines().index(STORE) + 1
    with pytest.raises(Fault) as caught:
        run_snippet(Gpu(75), body)
    assert caught.value.rule == "race"
    assert str(caught.value).startswith("snippet: race")
    assert re.findall(r"`(\S+)` \(PTX line (\d+)", str(caught.value)) == [
        ("st.shared.b32", str(line)),
        ("ld.shared.b32", str(line + 1)),
    ]


@pytest.mark.parametrize(
    ("sm", "within", "beyond"),
    [
        *[
            pytest.param(sm, {"shared": kilobytes << 10}, {"shared": (kilobytes << 10) + 1}, id=f"sm_{sm}-shared")
            for sm, kilobytes in {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
        ],
        pytest.param(80, {"block": (32, 32)}, {"block": (32, 33)}, id="sm_80-threads"),
        pytest.param(80, {"block": (1, 1, 64)}, {"block": (1, 1, 65)}, id="sm_80-block-depth"),
        pytest.param(80, {"grid": (1, 2)}, {"grid": (1, 65536)}, id="sm_80-grid-height"),
        pytest.param(80, {"grid": 1}, {"grid": 0}, id="sm_80-empty-grid"),
        pytest.param(80, {"grid": 2, "cluster": 1}, PAIR, id="sm_80-cluster"),
        pytest.param(90, {"grid": 8, "cluster": 8}, {"grid": 9, "cluster": 9}, id="sm_90-cluster-size"),
        pytest.param(90, {"grid": 4, "cluster": 2}, {"grid": 3, "cluster": 2}, id="sm_90-ragged-cluster"),
    ],
)
def test_launch_limit(sm, within, beyond):
    run_snippet(Gpu(sm), "", **within)
    with pytest.raises(Fault, match="limit"):
        run_snippet(Gpu(sm), "", **beyond)


@pytest.mark.parametrize(
    ("directive", "within", "beyond"),
    [(".reqntid 64", {"block": 64}, {"block": 32}), (".reqnctapercluster 2", {"grid": 4}, {"grid": 4, "cluster": 4})],
    ids=["block", "cluster"],
)
def test_sm_90_a_stated_shape_is_required(directive, within, beyond):
    ptx = f".version 8.8\n.target sm_90\n.address_size 64\n.entry empty() {directive} {{ ret; }}"
    Gpu(90).launch_ptx(ptx, "empty", [], **within)
    with pytest.raises(Fault, match="limit: the kernel needs a"):
        Gpu(90).launch_ptx(ptx, "empty", [], **beyond)


@pytest.mark.parametrize(("arguments", "report"), [([0], "it takes 2 arguments"), ([0, 0], "argument 0 has 8 bytes")])
def test_sm_75_arguments_must_fit_the_kernel(arguments, report):
    with pytest.raises(Fault, match=report):
        Gpu(75).launch_ptx(source(75, ""), "snippet", arguments)


def test_sm_89_has_no_tensor_maps():
    gpu = Gpu(89)
    with pytest.raises(Fault, match="has no TMA"):
        gpu.tensor_map(gpu.array(np.zeros((4, 16), np.uint32)), (4, 16))


@pytest.mark.parametrize(("target", "sm"), [(90, 100), (100, 120), (80, 75)], ids="sm_{}".format)
def test_ptx_for_another_sm_is_refused(target, sm):
    with pytest.raises(Fault, match="does not run this PTX"):
        Gpu(sm).launch_ptx(source(target, ""), "snippet", [])


@pytest.mark.parametrize(
    ("view", "box", "swizzle", "report"),
    [
        (lambda x: x[:, 4:], (8, 8), 0, "misaligned"),
        (lambda x: x.reshape(-1)[:120].reshape(10, 12), (8, 8), 0, "misaligned: 0x18"),
        (lambda x: x, (8, 4), 0, "misaligned: 0x8"),
        (lambda x: x, (257, 8), 0, "a side of the box is 257"),
        (lambda x: x, (8, 64), 2, "the width of a swizzled box is 128"),
        (lambda x: np.lib.stride_tricks.as_strided(x, (1, 64), (1 << 40, 2)), (1, 8), 0, "a stride is"),
        (lambda x: x[:0], (8, 8), 0, "a dimension is 0"),
        (lambda x: x.reshape(2, 2, 2, 2, 2, -1), (1, 1, 1, 1, 1, 8), 0, "the rank is 6"),
    ],
    ids=["base", "stride", "box-row", "box-side", "swizzle", "long-stride", "empty", "rank"],
)
def test_sm_90_tensor_map_rules(view, box, swizzle, report):
    gpu = Gpu(90)
    tensor = gpu.array(np.zeros((64, 64), np.float16))
    gpu.tensor_map(tensor, (8, 64), swizzle=3)
    with pytest.raises(Fault, match=report):
        gpu.tensor_map(view(tensor), box, swizzle)
