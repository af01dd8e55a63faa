"""The loader that the emulated cards use. GLLM_TEST_COMPILER makes it take every kernel from `nvrtc` or from `nvcc`."""

import functools
import os

from emulator import toolchain
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._kernels.catalogue import PlanTraits, catalogue, plan_kernels
from gllm_ext._kernels.loader import Loader
from gllm_ext._kernels.nvcc import Nvcc


class NvrtcLoader(Loader):
    """As after an install without nvcc."""

    def packaged(self, program):
        return None


class NvccLoader(Loader):
    """As after an install that compiled every format for every GPU."""

    def compiler(self, sm):
        return _nvcc()


@functools.cache
def _nvcc():
    return Nvcc(toolchain.nvcc())


@functools.cache
def loader():
    return {"": Loader, "nvrtc": NvrtcLoader, "nvcc": NvccLoader}[os.environ.get("GLLM_TEST_COMPILER", "")]()


@functools.cache
def entries(sm):
    return catalogue(cuda.native(), sm)


def step_kernels(sm):
    """Those that only plans launch, but for the joined GEMVs."""
    caches = [(name, dim) for name in ("f32", "f16", "bf16", "q8_0") for dim in (20, 64, 128, 256)]
    caches += [("f32", 512), ("q8_0", 512)]  # The catalogue has the other kernels for large heads.
    lists = (plan_kernels(cuda.native(), sm, PlanTraits([], "f32", *cache, True)) for cache in caches)
    return list(dict.fromkeys(kernel for kernels in lists for kernel in kernels))


def joined_gemvs(sm, layouts, has_tail=False):
    """For one token and for several, in each type that models of this GPU give them."""
    traits = [PlanTraits([(layouts, has_tail)], name, name, 64, False) for name in ("f32", "bf16")[: 1 + (sm >= 80)]]
    return [kernel for each in traits for kernel in plan_kernels(cuda.native(), sm, each) if "gemv" in kernel.name]


def code_of(sm, kernel):
    return loader().load(cuda.program_of(kernel, sm))
