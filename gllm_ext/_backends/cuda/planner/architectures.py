"""Lists what each GPU has. Code asks this table, and never whether one SM is later than another."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from gllm_ext._backends.cuda.planner.tuning import H100, Tuning
from gllm_ext._kernels.program import SPECIFIC_SMS

KIB = 1024
# These are by the number of SMs. Cards differ, but on an H100 SXM clusters of 8 are reported to reach 120 of them.
_GPCS = {132: (18, 18, 16, 16, 16, 16, 16, 8)}


@dataclass(frozen=True)
class Family:
    """A main loop, as it is compiled. csrc/cuda/gemm/tile_config.h has the same names."""

    name: str
    unit: str
    types: tuple[torch.dtype, ...]  # It takes x of these types unquantized, and multiplies float32 as TF32.
    tuning: Tuning
    is_persistent: bool = False


_ALL_TYPES = (torch.float16, torch.bfloat16, torch.float32)
WMMA = Family("sm70", "wmma", (torch.float16,), Tuning(0.5))
TURING_MMA = Family("sm75", "mma", (torch.float16,), Tuning(0.7))
MMA = Family("sm80", "mma", _ALL_TYPES, Tuning(0.8))
WGMMA = Family("sm90", "wgmma", _ALL_TYPES, H100, is_persistent=True)
TCGEN05 = Family("sm100", "tcgen05", _ALL_TYPES, Tuning(0.95), is_persistent=True)
# These only add low-precision inputs to the loops above.
FP8_MMA = replace(MMA, name="sm89", types=())
BLOCK_SCALED_MMA = replace(MMA, name="sm120", types=())
INT8_TCGEN05 = replace(TCGEN05, name="sm100a", types=())
_OLDER = (MMA, TURING_MMA, WMMA)


def _speedups(int8: int = 0, int4: int = 0, fp8: int = 0, fp4: int = 0) -> dict[str, int]:
    """MXFP8 comes with FP4."""
    fp8s = dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "mxfp8") if fp4 else ("fp8_e4m3", "fp8_e5m2"), fp8)
    speedups = {"int8": int8, "int4": int4, **fp8s, "mxfp4": fp4, "nvfp4": fp4}
    return {input: speedup for input, speedup in speedups.items() if speedup}


@dataclass(frozen=True)
class Architecture:
    """The limits are those of every such SM. The card, with its data sheet's rates, is a typical one."""

    sm: int
    families: tuple[Family, ...]  # It can run these, and the first is its own.
    smem_per_sm: int
    warps_per_sm: int
    blocks_per_sm: int
    card: str
    sm_count: int
    clock: float  # Hz
    bandwidth: float  # bytes per second
    tensor_rate: int  # 16-bit multiply-adds per SM and cycle, with f32 accumulators
    simt_rate: int  # f32 multiply-adds per SM and cycle, without tensor cores
    warp_rate: int = 0  # wmma and mma.sync get this tensor rate, where it is lower.
    registers_per_sm: int = 65536
    has_clusters: bool = False
    # Each low-precision input that the tensor cores really have multiplies those rates by this much.
    speedups: Mapping[str, int] = field(default_factory=dict, compare=False)

    @property
    def reserved_smem(self) -> int:
        """The driver reserves this much for each block."""
        return KIB if MMA in self.families else 0

    @property
    def smem_per_block(self) -> int:
        return self.smem_per_sm - self.reserved_smem

    @property
    def gpcs(self) -> tuple[int, ...]:
        """Clusters of more than two blocks can use this many SMs of each GPC."""
        return _GPCS.get(self.sm_count) or (*[16] * (self.sm_count // 16), self.sm_count % 16)

    def rate(self, family: Family, input: str, is_sparse: bool) -> float:
        """Returns the multiply-adds per SM and cycle, counting those by a 2:4 weight's zeros."""
        f16_rate = self.tensor_rate if family.is_persistent else self.warp_rate or self.tensor_rate
        # Sparse FP4 spends its doubled rate on pairing each code with a zero.
        sparsity = 2 if is_sparse and not input.endswith("fp4") else 1
        return f16_rate * sparsity * (0.5 if input == "tf32" else self.speedups.get(input, 1))


_SPEEDUPS = {
    70: _speedups(),
    75: _speedups(int8=2, int4=4),
    80: _speedups(int8=2, int4=4),
    86: _speedups(int8=4, int4=8),
    89: _speedups(int8=4, int4=8, fp8=2),
    90: _speedups(int8=2, fp8=2),
    100: _speedups(int8=2, fp8=2, fp4=4),
    103: _speedups(fp8=2, fp4=4),
    120: _speedups(int8=4, fp8=2, fp4=8),
}
_ADA = (MMA, FP8_MMA, TURING_MMA, WMMA)
_B200 = (TCGEN05, INT8_TCGEN05, *_OLDER)
_GEFORCE_BLACKWELL = (MMA, FP8_MMA, BLOCK_SCALED_MMA, TURING_MMA, WMMA)
ARCHITECTURES = {
    architecture.sm: replace(architecture, speedups=_SPEEDUPS[architecture.sm], has_clusters=architecture.sm >= 90)
    for architecture in (
        Architecture(70, (WMMA,), 96 * KIB, 64, 32, "V100", 80, 1.53e9, 900e9, 512, 64),
        Architecture(75, (TURING_MMA, WMMA), 64 * KIB, 32, 16, "T4", 40, 1.59e9, 320e9, 512, 64),
        Architecture(80, _OLDER, 164 * KIB, 64, 32, "A100", 108, 1.41e9, 2039e9, 1024, 64),
        Architecture(86, _OLDER, 100 * KIB, 48, 16, "RTX 3090", 82, 1.70e9, 936e9, 256, 128),
        Architecture(89, _ADA, 100 * KIB, 48, 24, "RTX 4090", 128, 2.52e9, 1008e9, 256, 128),
        Architecture(90, (WGMMA, *_OLDER), 228 * KIB, 64, 32, "H100", 132, 1.83e9, 3350e9, 2048, 128, 1280),
        Architecture(100, _B200, 228 * KIB, 64, 32, "B200", 148, 1.86e9, 7700e9, 4096, 128, 1024),
        Architecture(103, (TCGEN05, *_OLDER), 228 * KIB, 64, 32, "B300", 148, 1.86e9, 7700e9, 4096, 128, 1024),
        Architecture(120, _GEFORCE_BLACKWELL, 100 * KIB, 48, 24, "RTX 5090", 170, 2.41e9, 1792e9, 256, 128),
    )
}


@dataclass(frozen=True, eq=False)  # It is a key on every call, so it hashes by identity.
class Target:
    """The GPU that a plan is for."""

    architecture: Architecture

    @property
    def families(self) -> tuple[Family, ...]:
        return self.architecture.families

    @property
    def name(self) -> str:
        return f"sm_{self.architecture.sm}"


@functools.cache
def target_of(sm: int, sm_count: int | None = None) -> Target:
    # An SM that is not in the table is taken for the latest one before it whose main loop runs on later GPUs too.
    earlier = [known for known in ARCHITECTURES.values() if known.sm < sm and not known.families[0].is_persistent]
    if sm not in ARCHITECTURES and not earlier:
        raise ValueError(f"gllm_ext needs sm_{min(ARCHITECTURES)} or later, not sm_{sm}")
    like = ARCHITECTURES.get(sm) or earlier[-1]
    if BLOCK_SCALED_MMA in like.families and sm not in SPECIFIC_SMS:
        like = replace(like, families=_ADA, speedups=_speedups(int8=4, fp8=2))
    sm_count = sm_count or like.sm_count
    # Smaller cards of a generation have less bandwidth too.
    return Target(replace(like, sm=sm, sm_count=sm_count, bandwidth=like.bandwidth * sm_count / like.sm_count))
