"""Runs a chosen GEMM kernel, in the place of the planner's."""

import contextlib
import re
from dataclasses import dataclass
from unittest import mock

import torch

import gllm_ext
from gllm_ext import Plan, _native
from gllm_ext._backends import cuda
from gllm_ext._options import FORMAT_OF_DTYPE
from support.blocks import FORMATS


@dataclass(frozen=True)
class Gemm:
    family: object
    format: str
    dtype: torch.dtype
    tiling: _native.Tiling

    def __repr__(self):
        return (
            f"{self.family.name} {self.format} {self.dtype}, {self.tiling.tokens} tokens, {self.tiling.stages} stages"
        )

    @property
    def name(self):
        """What tells its code from any other's."""
        return self.family.unit, self.format, self.dtype, None if self.family.unit == "tcgen05" else self.tiling.tokens

    def run(self, card, x, weight, bias=None, activation=None, parts=1, cluster=1):
        """In the emulator it also checks what was launched, and that no bank had a conflict."""
        tile = (self.tiling.tokens, self.tiling.rows, 0)
        choices = {"tile": tile, "stages": self.tiling.stages, "split_k": parts, "cluster": cluster}
        plan = Plan("", "gemm", self.family.unit, 0, "", **choices, _family=self.family.name)
        with mock.patch.multiple(cuda, plan_for=lambda *_: plan, forced_path=lambda: plan.unit):
            y = card.run(lambda *given: gllm_ext.linear(*given, activation=activation), x, weight, bias)
        if hasattr(card, "gpu"):
            names = ["tf32"] * (self.dtype == torch.float32) + [plan.unit] + ["sum_parts"] * (parts > 1)
            assert card.kernels()[-len(names) :] == [f"{name}_kernel" for name in names]
            launch = card.gpu.launches[-2 if parts > 1 else -1]
            assert gemm_name(launch.kernel) == self.name
            assert (launch.block[0], launch.shared_bytes) == (self.tiling.threads, self.tiling.shared_bytes)
            assert max(launch.cluster[0], 1) == cluster
            assert launch.bank_conflicts == 0, self
            # The emulator does not miss the fence between reading a stage and letting TMA refill it.
            assert ("fence.proxy.async.shared::cta" in launch.opcodes) == self.family.is_persistent
        return y


def gemms(target, family, format, dtypes=None):
    """All that the GPU has room for."""
    return [
        Gemm(family, format, dtype, tiling)
        for dtype in dtypes or family.types
        for tiling in _native.gemm_tilings(family.name, format, FORMAT_OF_DTYPE[dtype])
        if tiling.shared_bytes <= target.architecture.shared_per_block
    ]


def distinct_kernels(target, family, format):
    return list({gemm.name: gemm for gemm in gemms(target, family, format)}.values())


def gemm_name(kernel):
    """As Gemm.name, from a kernel's C++ name; None for one that is no GEMM."""
    match = re.search(r"::(\w*mma|tcgen05)_kernel<(?:\S+Family\)\d, )?(\d+)(?:, \S+Real\)(\d))?(?:, (\d+))?>", kernel)
    if match is None:
        return None
    dtype = {"1": torch.float32, "3": torch.bfloat16}.get(match[3], torch.float16)
    return match[1], FORMATS[int(match[2])], dtype, match[4] and int(match[4])


@contextlib.contextmanager
def tf32_allowed():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
