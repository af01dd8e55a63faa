"""Compiles Triton and Gluon GEMMs, c[m, n] = a[m, k] b[n, k]^T, without a GPU.

A script, run with the pinned Triton on its path. It reads a JSON request and writes JSON to the file that it is given.
"""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma


@triton.jit
def pointers(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, VARIANT: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    sums = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, k, BK):
        depth = start + tl.arange(0, BK)
        if VARIANT == "transposed":
            x, y = tl.load(a + depth[None, :] * m + rows), tl.load(b + depth[:, None] * n + columns)
        else:
            x, y = tl.load(a + rows * k + depth[None, :]), tl.load(b + columns * k + depth[:, None])
        sums = tl.dot(x, y, sums, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * n + columns, sums)


@triton.jit
def descriptors(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, VARIANT: tl.constexpr):
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    sums = tl.zeros((BM, BN), tl.float32)
    for start in tl.range(0, k, BK, warp_specialize=VARIANT == "specialized"):
        # With "heads", A is one head of one sequence in a batch.
        x = a.load([1, 2, row, start]).reshape(BM, BK) if VARIANT == "heads" else a.load([row, start])
        if VARIANT == "decoded":  # A passes through registers, as quantized weights do.
            x = x.to(b.dtype)
        y = b.load([column, start])
        # Swapped, it computes the transpose of a square tile, which stmatrix turns back.
        sums = tl.dot(y, x.T, sums) if VARIANT == "swapped" else tl.dot(x, y.T, sums)
    if VARIANT == "swapped":
        sums = sums.T
    c.store([row, column], sums.to(c.dtype))


@triton.jit
def scaled(
    a, b, c, a_scales, b_scales, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, VARIANT: tl.constexpr
):
    group: tl.constexpr = 16 if VARIANT == "nvfp4" else 32
    packing: tl.constexpr = 1 if VARIANT == "mxfp8" else 2
    element: tl.constexpr = "e4m3" if VARIANT == "mxfp8" else "e2m1"
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    steps = k // BK
    sums = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        codes, groups = tl.arange(0, BK // packing), tl.arange(0, BK // group)
        x = tl.load(a + (rows[:, None] * steps + step) * (BK // packing) + codes[None, :])
        y = tl.load(b + (columns[None, :] * steps + step) * (BK // packing) + codes[:, None])
        x_scales = tl.load(a_scales + (rows[:, None] * steps + step) * (BK // group) + groups[None, :])
        y_scales = tl.load(b_scales + (columns[:, None] * steps + step) * (BK // group) + groups[None, :])
        sums = tl.dot_scaled(x, x_scales, element, y, y_scales, element, sums)
    tl.store(c + rows[:, None] * n + columns[None, :], sums)


@gluon.jit
def tile(corner, stride, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return corner + rows[:, None] * stride + columns[None, :]


@gluon.jit
def fragments(a, b, c, m, n, k, BM: gl.constexpr, BN: gl.constexpr, BK: gl.constexpr, VARIANT: gl.constexpr):
    """A is stored to tensor memory in the shape VARIANT, from the registers in which Triton says that it belongs."""
    element: gl.constexpr = b.dtype.element_ty
    x = blackwell.allocate_tensor_memory(a.dtype.element_ty, (BM, BK), blackwell.TensorMemoryLayout((BM, BK), 1))
    y = gl.allocate_shared_memory(element, (BN, BK), gl.NVMMASharedLayout.get_default_for((BN, BK), element))
    sums = blackwell.allocate_tensor_memory(c.dtype.element_ty, (BM, BN), blackwell.TensorMemoryLayout((BM, BN), 1))
    coalesced: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    done = mbarrier.allocate_mbarrier()
    mbarrier.init(done, count=1)
    row, column = gl.program_id(0) * BM, gl.program_id(1) * BN
    for step in range(k // BK):
        x.store(gl.load(tile(a + row * k + step * BK, k, BM, BK, x.get_reg_layout(instr_variant=VARIANT))))
        y.store(gl.load(tile(b + column * k + step * BK, k, BN, BK, coalesced)))
        blackwell.fence_async_shared()
        blackwell.tcgen05_mma(x, y.permute((1, 0)), sums, use_acc=step > 0, mbarriers=[done])
        mbarrier.wait(done, step % 2)
    mbarrier.invalidate(done)
    gl.store(tile(c + row * n + column, n, BM, BN, sums.get_reg_layout()), sums.load())


@gluon.jit
def load_tile(to, matrix, row, step, steps, LAYOUT: gl.constexpr):
    """Fills shared or tensor memory from a matrix that is `steps` such tiles wide."""
    height: gl.constexpr = to.shape[0]
    width: gl.constexpr = to.shape[1]
    to.store(gl.load(tile(matrix + (row * steps + step) * width, steps * width, height, width, LAYOUT)))


@gluon.jit
def scaled_fragments(
    a, b, c, a_scales, b_scales, m, n, k, BM: gl.constexpr, BN: gl.constexpr, BK: gl.constexpr, VARIANT: gl.constexpr
):
    """Like `fragments`, with block scales. The sums come back in the layout of mma.sync."""
    groups: gl.constexpr = BK // (16 if VARIANT == "nvfp4" else 32)
    width: gl.constexpr = BK if VARIANT == "mxfp8" else BK // 2
    element: gl.constexpr = "e4m3" if VARIANT == "mxfp8" else "e2m1"
    byte: gl.constexpr = a.dtype.element_ty
    x = blackwell.allocate_tensor_memory(byte, (BM, width), blackwell.TensorMemoryLayout((BM, width), 1))
    y = gl.allocate_shared_memory(byte, (BN, width), gl.NVMMASharedLayout.get_default_for((BN, width), byte))
    scale: gl.constexpr = a_scales.dtype.element_ty
    x_scales = blackwell.allocate_tensor_memory(scale, (BM, groups), blackwell.TensorMemoryScalesLayout())
    y_scales = blackwell.allocate_tensor_memory(scale, (BN, groups), blackwell.TensorMemoryScalesLayout())
    sums = blackwell.allocate_tensor_memory(gl.float32, (BM, BN), blackwell.TensorMemoryLayout((BM, BN), 1))
    done = mbarrier.allocate_mbarrier()
    mbarrier.init(done, count=1)
    row, column, steps = gl.program_id(0) * BM, gl.program_id(1) * BN, k // BK
    for step in range(steps):
        load_tile(x, a, row, step, steps, x.get_reg_layout(instr_variant="16x128b"))
        load_tile(y, b, column, step, steps, gl.BlockedLayout([1, 16], [4, 8], [gl.num_warps(), 1], [1, 0]))
        load_tile(x_scales, a_scales, row, step, steps, x_scales.get_reg_layout())
        load_tile(y_scales, b_scales, column, step, steps, y_scales.get_reg_layout())
        blackwell.fence_async_shared()
        blackwell.tcgen05_mma_scaled(
            x, y.permute((1, 0)), sums, x_scales, y_scales, element, element, use_acc=step > 0, mbarriers=[done]
        )
        mbarrier.wait(done, step % 2)
    mbarrier.invalidate(done)
    layout: gl.constexpr = sums.get_reg_layout(instr_variant="16x256b")
    gl.store(tile(c + row * n + column, n, BM, BN, layout), sums.load(layout))


@gluon.jit
def multicast(a, b, c, m, n, k, BM: gl.constexpr, BN: gl.constexpr, BK: gl.constexpr, VARIANT: gl.constexpr):
    """Two blocks share B. Each multiplies its own half of the rows, and tells both when it has read B."""
    x, y = (
        gl.allocate_shared_memory(a.dtype, (BM, BK), a.layout),
        gl.allocate_shared_memory(b.dtype, (BN, BK), b.layout),
    )
    halves: gl.constexpr = blackwell.TensorMemoryLayout((BM // 2, BN), 1, a.layout.cga_layout)
    sums = blackwell.allocate_tensor_memory(gl.float32, (BM, BN), halves)
    full, empty = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=blackwell.tcgen05_mma_barrier_count([x, y], multicast=True, two_ctas=False))
    row, column = gl.program_id(0) * BM, gl.program_id(1) * BN
    for step in range(k // BK):
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [row, step * BK], full, x)
        tma.async_load(b, [column, step * BK], full, y, multicast=True)
        mbarrier.wait(full, step % 2)
        blackwell.tcgen05_mma(x, y.permute((1, 0)), sums, use_acc=step > 0, multicast=True, mbarriers=[empty])
        mbarrier.wait(empty, step % 2)
    gl.store(tile(c + row * n + column, n, BM, BN, sums.get_reg_layout()), sums.load())


def main():
    request = json.load(sys.stdin)
    function, types, constants = globals()[request["function"]], request["types"], request["constants"]
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    # Without these hints Triton emits no cp.async.
    hints = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(types) if not name.startswith("tensordesc")}
    options = {
        "num_warps": 8 if function is fragments else 4,  # Eight share each quarter of tensor memory between two.
        "num_ctas": 2 if function is multicast else 1,
        "num_stages": 3,
        "ptx_version": 88,  # Drivers refuse PTX that is newer than they are.
    }
    kernel = triton.compile(
        (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, hints),
        target=GPUTarget("cuda", request["sm"], 32),
        options=options,
    )
    result = {"ptx": kernel.asm["ptx"], **kernel.metadata._asdict()}
    Path(sys.argv[1]).write_text(json.dumps(result, default=str))


if __name__ == "__main__":
    main()
