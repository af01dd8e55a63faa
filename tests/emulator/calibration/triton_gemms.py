"""Compiles and runs the GEMMs in triton_kernels.py."""

import ctypes
import json
import os
import sys
import tempfile
from dataclasses import dataclass

import numpy as np

from emulator import toolchain
from emulator.calibration.generators import CACHE, HERE, TRITON, package
from emulator.calibration.operands import DTYPES, K, M, N, random_operands

PTX_NAMES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "fp8e4nv": "e4m3", "fp8e5": "e5m2", "i8": "s8", "i32": "s32"}
PTX_NAMES["u8"] = "e2m1"  # Triton takes them two to a byte.
SCALE_TYPES = {"mxfp4": "ue8m0", "nvfp4": "ue4m3", "mxfp8": "ue8m0"}


@dataclass(frozen=True)
class Triton:
    sm: int
    function: str
    element: str
    tile: tuple[int, int, int]
    variant: str = "plain"
    a_element: str | None = None  # if it is not B's

    def __str__(self):
        elements = f"{self.a_element}-{self.element}" if self.a_element else self.element
        return f"sm_{self.sm}-triton-{self.function}-{elements}-{'x'.join(map(str, self.tile))}-{self.variant}"

    @property
    def types(self):
        """Of a, b, c and the scales."""
        if self.variant in SCALE_TYPES:
            return [self.element, self.element, "fp32", *["fp8e4nv" if self.variant == "nvfp4" else "u8"] * 2]
        a = "i8" if self.variant == "decoded" else self.a_element or self.element
        c = "i32" if self.element == "i8" else "fp16" if self.variant in ("narrowed", "swapped") else "fp32"
        return [a, self.element, c]

    def compile(self):
        bm, bn, bk = self.tile
        if self.function == "descriptors":
            boxes = [f"{'1,1,' * (self.variant == 'heads')}{bm},{bk}", f"{bn},{bk}", f"{bm},{bn}"]
            types = [f"tensordesc<{name}[{box}]>" for name, box in zip(self.types, boxes, strict=True)]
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
        # TMA clips ragged edges; the other kernels have no masks.
        m, n, k = (M - 24, N - 8, K - 16) if self.function == "descriptors" else (M, N, K)
        a_element, b_element, c_element = (PTX_NAMES[name] for name in self.types[:3])
        a, b = random_operands((m, n, k), a_element, b_element, scale=SCALE_TYPES.get(self.variant))
        inputs = [x.stored.T if self.variant == "transposed" else x.stored for x in (a, b)]
        if self.variant == "heads":
            inputs[0] = np.pad(inputs[0][None, None], [(1, 0), (2, 1), (0, 0), (0, 0)])
        scales = [x.scales for x in (a, b) if x.scales is not None]
        arrays = [gpu.array(x) for x in (*inputs, np.full((m, n), -1, DTYPES[c_element]), *scales)]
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
        return arrays[2], a.values @ b.values.T

    @staticmethod
    def _descriptor(gpu, array, layout):
        """Triton passes a tensor map, then the shape, then the strides."""
        tensor_map = gpu.tensor_map(array, box=layout["block_size"], swizzle=layout["swizzle"])
        return [tensor_map, *array.shape, *(ctypes.c_int64(stride // array.itemsize) for stride in array.strides)]
