"""Compiles and runs the GEMMs in this folder's CUDA files."""

import ctypes
from dataclasses import dataclass

import numpy as np

from emulator import toolchain
from emulator.calibration.generators import CACHE, HERE, compile_with_cutlass
from emulator.calibration.operands import K, M, N, random_operands, small_integers


def unwritten_result(gpu, m, n, element):
    return gpu.array(np.full((m, n), -1, np.int32 if element in ("s8", "s4") else np.float32))


@dataclass(frozen=True)
class Cutlass:
    """A whole GEMM of CUTLASS's."""

    sm: int
    source: str
    macro: str
    element: str = "f16"

    def __str__(self):
        return f"sm_{self.sm}-cutlass-{self.macro.lower()}"

    def compile(self):
        return compile_with_cutlass(f"cutlass_{self.source}.cu", self.sm, self.macro)

    def run(self, gpu):
        """Returns the kernel's result and the right one."""
        is_sparse = self.macro.startswith("SPARSE")
        m, n, k = (M, N, K) if is_sparse else (2 * M - 24, N - 8, K - 32)
        a, b = random_operands((m, n, k), self.element, self.element, is_sparse=is_sparse)
        metadata = [gpu.array(a.metadata), gpu.array(np.zeros_like(a.metadata))] if is_sparse else []
        d = unwritten_result(gpu, m, n, self.element)
        gemm = toolchain.link(self.compile()).gemm
        status = gpu.call(gemm, gpu.array(a.stored), gpu.array(b.stored), d, m, n, k, *metadata)
        assert status == 0
        return d, a.values @ b.values.T


class Rows(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("pitch", ctypes.c_int64)]


class Problem(ctypes.Structure):
    """As in cute_gemm.cuh."""

    _fields_ = [("inputs", Rows * 5), ("d", ctypes.c_void_p), ("shape", ctypes.c_int * 3)]


@dataclass(frozen=True)
class Cute:
    """A GEMM on one of CuTe's atoms. Its function is named [shape_ or sparse_]a_b[_scale], with PTX's types."""

    sm: int
    source: str
    function: str

    def __str__(self):
        return f"sm_{self.sm}-cute-{self.source}-{self.function}"

    def compile(self):
        return compile_with_cutlass(f"cute_{self.source}.cu", self.sm, f"SM={self.sm}")

    def run(self, gpu):
        """Returns the kernel's result and the right one."""
        a_element, b_element, *scale = self.function.removeprefix("sparse_").removeprefix("m8_").split("_")
        # Several instructions' tiles, and for tcgen05 two rounds through its metadata and scales.
        m, n, k = (256, 128, 1024) if self.source == "tcgen05" else (128, 64, 512)
        is_sparse = self.function.startswith("sparse_")
        a, b = random_operands((m, n, k), a_element, b_element, is_sparse=is_sparse, scale=scale[0] if scale else None)
        d = unwritten_result(gpu, m, n, a_element)
        problem = Problem(d=d.ctypes.data, shape=(m, n, k))
        for i, rows in enumerate([a.stored, b.stored, a.metadata, a.scales, b.scales]):
            if rows is not None:
                problem.inputs[i] = Rows(gpu.array(rows).ctypes.data, rows[0].nbytes)
        status = gpu.call(getattr(toolchain.link(self.compile()), self.function), ctypes.byref(problem))
        assert status == 0
        return d, a.values @ b.values.T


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
