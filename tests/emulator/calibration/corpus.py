"""GEMMs that others generate or lay out, and that are known to be right on real GPUs."""

from concurrent.futures import ThreadPoolExecutor

from emulator import toolchain
from emulator.calibration.cuda_gemms import Cute, Cutlass, Wmma
from emulator.calibration.generators import CUTLASS, TRITON, package
from emulator.calibration.triton_gemms import Triton


def compile_all(kernels):
    """Fills the cache on several cores, the slowest kernels first."""
    toolchain.nvcc()
    package(TRITON)
    package(CUTLASS)
    slowest_first = sorted(kernels, key=KERNELS.index, reverse=True)
    # CuTe's kernels share their object files.
    distinct = {(kernel.sm, kernel.source) if isinstance(kernel, Cute) else kernel: kernel for kernel in slowest_first}
    with ThreadPoolExecutor(min(toolchain.jobs(), 8)) as pool:
        list(pool.map(lambda kernel: kernel.compile(), distinct.values()))


HALVES = ("fp16", "bf16")
BYTES = ("fp8e4nv", "fp8e5", "i8")
SCALED = {"mxfp4": "u8", "nvfp4": "u8", "mxfp8": "fp8e4nv"}
MIXED_FP8 = ("e4m3_e5m2", "e5m2_e4m3")
SPARSE = ("sparse_f16_f16", "sparse_bf16_bf16", "sparse_e4m3_e4m3", "sparse_e5m2_e5m2")
SPARSE_FP4 = ("sparse_e2m1_e2m1_ue8m0", "sparse_e2m1_e2m1_ue4m3")
WMMA = ("global_row_col", "global_col_row", "shared_row_row", "shared_col_col")
# The quickest to compile come first, since `uncalibrated` stops when it has found all its forms.
KERNELS = [
    *[Triton(80, "pointers", element, (64, 64, 32)) for element in (*HALVES, "fp32", "i8")],
    Triton(80, "pointers", "fp16", (64, 64, 32), "transposed"),
    Triton(80, "pointers", "fp16", (32, 16, 16)),
    Triton(80, "pointers", "fp16", (32, 16, 16), "transposed"),
    *[Triton(89, "pointers", element, (64, 64, 64)) for element in BYTES[:2]],
    *[Triton(sm, "pointers", element, (128, 64, 64)) for sm in (90, 100) for element in BYTES],
    *[Triton(sm, "pointers", "fp32", (128, 64, 32)) for sm in (90, 100)],
    *[Triton(sm, "pointers", "fp16", (128, 128, 64), "transposed") for sm in (90, 100)],
    *[Triton(sm, "descriptors", "fp16", (128, 64, depth)) for sm in (90, 100) for depth in (16, 32, 64)],
    *[Triton(sm, "descriptors", element, (128, 128, 64), "decoded") for sm in (90, 100) for element in HALVES],
    *[Triton(sm, "descriptors", "fp32", (128, 64, 32), "decoded") for sm in (90, 100)],
    *[Triton(90, "descriptors", "bf16", (128, 128, 64), variant) for variant in ("narrowed", "swapped")],
    Triton(90, "descriptors", "bf16", (128, 64, 64), "heads"),
    Triton(100, "descriptors", "bf16", (128, 128, 64), "specialized"),
    Triton(100, "fragments", "bf16", (128, 64, 64), "16x128b"),
    Triton(100, "fragments", "i8", (128, 64, 128), "16x128b"),
    *[Triton(100, "fragments", b, (128, 64, 128), "16x128b", a) for a in BYTES[:2] for b in BYTES[:2]],
    *[Triton(100, "scaled_fragments", element, (128, 128, 256), name) for name, element in SCALED.items()],
    Triton(100, "multicast", "bf16", (256, 64, 64)),
    Triton(120, "descriptors", "bf16", (64, 64, 64)),
    *[Triton(sm, "scaled", element, (128, 128, 128), name) for sm in (100, 120) for name, element in SCALED.items()],
    Wmma(90, "bulk_row_col", "bulk"),
    *[Wmma(sm, function) for sm in (70, 75) if toolchain.compiles_for(sm) for function in WMMA],
    *[Cute(80, "mma", function) for function in ("m8_s8_s8", "m8_s4_s4", "s8_s8", "s4_s4")],
    *[Cute(89, "mma", function) for function in MIXED_FP8],
    *[Cute(120, "mma", function) for function in SPARSE_FP4],
    *[Cutlass(75, "warp", f"MMA_{element.upper()}", element) for element in ("f16", "s8", "s4")],
    Cutlass(75, "warp", "WMMA"),
    *[Cutlass(80, "warp", f"SPARSE_{element.upper()}", element) for element in ("f16", "bf16")],
    *[Cutlass(89, "warp", f"SPARSE_{element.upper()}", element) for element in ("e4m3", "e5m2")],
    *[Cute(90, "wgmma", function) for function in ("s8_s8", "e4m3_e4m3", "e5m2_e5m2", *MIXED_FP8, *SPARSE)],
    *[Cute(100, "tcgen05", function) for function in (*SPARSE, *SPARSE_FP4)],
    Cutlass(90, "cluster", "MULTICAST"),
    Cutlass(100, "cluster", "BLOCK_PAIR"),
]
