"""GEMMs that others generate and that are known to be right on real GPUs, with their inputs and exact results."""

import ctypes
import functools
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from emulator import toolchain

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gllm_ext-tests"
TRITON, CUTLASS = "triton==3.9.0", "nvidia-cutlass==4.2.0.0"
DTYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "i8": np.int8,
    "i32": np.int32,
}
# Several blocks, and enough steps along K to wrap a pipeline of three stages.
M, N, K = 256, 256, 512


@functools.cache
def package(requirement):
    """The folder of a pinned package. pip installs it once into the user's cache."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", requirement, "--target"]
    ingredients = [requirement, sys.implementation.cache_tag]
    return toolchain.cached(CACHE, requirement.replace("==", "-"), ingredients, lambda path: toolchain.run(*pip, path))


def small_integers(rng, *shape):
    """Every input type holds these exactly, and no sum of their products is rounded, in whatever order."""
    return rng.integers(-4, 5, shape).astype(np.float64)


def pack_nibbles(codes):
    codes = codes.view(np.uint8) & 15
    return codes[:, ::2] | codes[:, 1::2] << 4


@dataclass(frozen=True)
class Triton:
    sm: int
    function: str
    element: str
    tile: tuple[int, int, int]
    variant: str = "plain"

    def __str__(self):
        return f"sm_{self.sm}-triton-{self.function}-{self.element}-{'x'.join(map(str, self.tile))}-{self.variant}"

    @property
    def types(self):
        """Of a, b, c and the scales."""
        if self.function == "scaled":
            return [self.element, self.element, "fp32", *["fp8e4nv" if self.variant == "nvfp4" else "u8"] * 2]
        a = "i8" if self.variant == "decoded" else self.element
        c = "i32" if self.element == "i8" else "fp16" if self.variant == "narrowed" else "fp32"
        return [a, self.element, c]

    def compile(self):
        bm, bn, bk = self.tile
        if self.function == "descriptors":
            boxes = [(bm, bk), (bn, bk), (bm, bn)]
            types = [f"tensordesc<{name}[{y},{x}]>" for name, (y, x) in zip(self.types, boxes, strict=True)]
        else:
            types = [f"*{name}" for name in self.types]
        if self.function == "multicast":  # The blocks split a's rows, and both have all of b.
            for i, (rows, split) in enumerate([(bm, 1), (bn, 0)]):
                layout = f"NVMMASharedLayout({2 * bk}, 16, cga_layout=[[{split}, 0]])"
                types[i] = f"tensordesc<{self.element}[{rows},{bk}],{layout}>"
        constants = {"BM": bm, "BN": bn, "BK": bk, "VARIANT": self.variant}
        request = {"sm": self.sm, "function": self.function, "types": types + ["i32"] * 3, "constants": constants}
        script = HERE / "triton_kernels.py"

        def make(path):
            with tempfile.TemporaryDirectory() as home:
                settings = {"PYTHONPATH": str(package(TRITON)), "TRITON_HOME": home, "TRITON_DISABLE_LINE_INFO": "1"}
                toolchain.run(sys.executable, script, path, input=json.dumps(request), env=os.environ | settings)

        return toolchain.cached(CACHE / "calibration", f"{self}.json", [TRITON, script.read_text(), request], make)

    def run(self, gpu, edit=lambda ptx: ptx):
        """Returns the kernel's result and the right one."""
        kernel = json.loads(self.compile().read_text())
        rng = np.random.default_rng(0)
        # TMA clips ragged edges; the other kernels have no masks.
        m, n, k = (M - 24, N - 8, K - 16) if self.function == "descriptors" else (M, N, K)
        a, a_values, *a_scales = self._operand(rng, m, k, self.types[0])
        b, b_values, *b_scales = self._operand(rng, n, k, self.types[1])
        arrays = [gpu.array(x) for x in (a, b, np.full((m, n), -1, DTYPES[self.types[2]]), *a_scales, *b_scales)]
        layouts = kernel["tensordesc_meta"] or []  # of the first few arrays
        pairs = zip(arrays, layouts, strict=False)
        descriptors = [part for array, layout in pairs for part in self._descriptor(gpu, array, layout)]
        unused_scratch = [ctypes.c_void_p(), ctypes.c_void_p()]
        gpu.launch_ptx(
            edit(kernel["ptx"]),
            kernel["name"],
            [*descriptors, *arrays[len(layouts) :], m, n, k, *unused_scratch],
            grid=(M // self.tile[0] * kernel["num_ctas"], N // self.tile[1]),
            block=32 * kernel["num_warps"],
            shared=kernel["shared"],
        )
        return arrays[2], a_values @ b_values.T

    def _operand(self, rng, rows, k, element):
        """The operand as stored, its values, and its scales if it has any."""
        if self.function != "scaled":
            values = small_integers(rng, rows, k)
            return (values.T if self.variant == "transposed" else values).astype(DTYPES[element]), values
        if self.variant == "mxfp8":
            stored = codes = small_integers(rng, rows, k).astype(ml_dtypes.float8_e4m3fn)
        else:
            codes = rng.integers(0, 16, (rows, k), np.uint8).view(ml_dtypes.float4_e2m1fn)
            stored = pack_nibbles(codes)
        if self.variant == "nvfp4":
            scales = rng.choice([0.5, 0.75, 1, 1.5], (rows, k // 16)).astype(ml_dtypes.float8_e4m3fn)
        else:
            scales = rng.choice([0.5, 1, 2], (rows, k // 32)).astype(ml_dtypes.float8_e8m0fnu)
        return stored, codes.astype(np.float64) * scales.astype(np.float64).repeat(k // scales.shape[1], 1), scales

    @staticmethod
    def _descriptor(gpu, array, layout):
        """Triton passes a tensor map, then the shape, then the strides."""
        tensor_map = gpu.tensor_map(array, box=layout["block_size"], swizzle=layout["swizzle"])
        return [tensor_map, *array.shape, ctypes.c_int64(array.shape[1]), ctypes.c_int64(1)]


@dataclass(frozen=True)
class Cutlass:
    sm: int
    source: str
    macro: str

    def __str__(self):
        return f"sm_{self.sm}-cutlass-{self.macro.lower()}"

    def compile(self):
        tree = package(CUTLASS) / "cutlass_library" / "source"
        options = [f"-I{tree / 'include'}", f"-I{tree / 'tools/util/include'}", "--expt-relaxed-constexpr", "-DNDEBUG"]
        source = HERE / f"cutlass_{self.source}.cu"
        return toolchain.compile_object(source, self.sm, *options, f"-D{self.macro}", folder=CACHE / "calibration")

    def run(self, gpu):
        """Returns the kernel's result and the right one."""
        rng = np.random.default_rng(0)
        m, n, k = (M, N, K) if self.macro == "SPARSE" else (2 * M - 24, N - 8, K - 32)
        a, b = small_integers(rng, m, k), small_integers(rng, n, k)
        stored, metadata = [a, b], []
        if self.macro == "SPARSE":
            kept = np.sort(rng.random((m, k // 4, 4)).argsort()[..., :2])
            groups = a.reshape(m, -1, 4) * (kept[..., None] == np.arange(4)).any(-2)
            a, stored[0] = groups.reshape(m, k), np.take_along_axis(groups, kept, -1)
            positions = pack_nibbles((kept[..., 0] | kept[..., 1] << 2).astype(np.uint8))
            metadata = [gpu.array(positions), gpu.array(np.zeros_like(positions))]
        is_integer = self.macro in ("MMA_S8", "MMA_S4")
        stored = [x.astype(np.int8 if is_integer else np.float16) for x in stored]
        if self.macro == "MMA_S4":
            stored = [pack_nibbles(x) for x in stored]
        d = gpu.array(np.full((m, n), -1, np.int32 if is_integer else np.float32))
        status = gpu.call(toolchain.link(self.compile()).gemm, *map(gpu.array, stored), d, m, n, k, *metadata)
        assert status == 0
        return d, a @ b.T


@dataclass(frozen=True)
class Wmma:
    sm: int
    function: str
    source: str = "wmma"

    def __str__(self):
        return f"sm_{self.sm}-toolkit-wmma-{self.function}"

    def compile(self):
        return toolchain.compile_object(HERE / f"toolkit_{self.source}.cu", self.sm, folder=CACHE / "calibration")

    def run(self, gpu):
        """Returns the kernel's result and the right one."""
        size = 64
        a, b, c = small_integers(np.random.default_rng(0), 3, size, size)
        like_a, like_b = (np.transpose if layout == "col" else np.asarray for layout in self.function.split("_")[1:])
        inputs = like_a(a).astype(np.float16), like_b(b).astype(np.float16), like_a(c).astype(np.float32)
        d = gpu.array(np.full((size, size), np.nan, np.float32))
        status = gpu.call(getattr(toolchain.link(self.compile()), self.function), *map(gpu.array, inputs), d, size)
        assert status == 0
        return d, like_a(a @ b + c)


def compile_all(kernels):
    """Fills the cache on several cores, the slowest kernels first."""
    toolchain.nvcc()
    package(TRITON)
    package(CUTLASS)
    with ThreadPoolExecutor(min(toolchain.jobs(), 8)) as pool:
        list(pool.map(lambda kernel: kernel.compile(), sorted(kernels, key=KERNELS.index, reverse=True)))


HALVES = ("fp16", "bf16")
BYTES = ("fp8e4nv", "fp8e5", "i8")
SCALED = {"mxfp4": "u8", "nvfp4": "u8", "mxfp8": "fp8e4nv"}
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
    Triton(90, "descriptors", "bf16", (128, 128, 64), "narrowed"),
    Triton(100, "descriptors", "bf16", (128, 128, 64), "specialized"),
    Triton(100, "fragments", "bf16", (128, 64, 64), "16x128b"),
    Triton(100, "multicast", "bf16", (256, 64, 64)),
    Triton(120, "descriptors", "bf16", (64, 64, 64)),
    *[Triton(sm, "scaled", element, (128, 128, 128), name) for sm in (100, 120) for name, element in SCALED.items()],
    Wmma(90, "bulk_row_col", "bulk"),
    *[Wmma(sm, function) for sm in (70, 75) if toolchain.compiles_for(sm) for function in WMMA],
    *[Cutlass(75, "warp", macro) for macro in ("MMA_F16", "MMA_S8", "MMA_S4", "WMMA")],
    Cutlass(80, "warp", "SPARSE"),
    Cutlass(90, "cluster", "MULTICAST"),
    Cutlass(100, "cluster", "BLOCK_PAIR"),
]
