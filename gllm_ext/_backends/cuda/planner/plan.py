"""Defines the problem that the planner takes, and the plan that it returns."""

from dataclasses import dataclass, field

import torch

from gllm_ext._formats.layouts import value_layout

WEIGHT_ONLY_INPUTS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "tf32"}


@dataclass(frozen=True)
class MatmulProblem:
    format: str
    tokens: int
    rows: int
    columns: int
    dtype: torch.dtype
    allows_tf32: bool = False
    has_activation: bool = False
    precision: str = "exact"
    allows_clusters: bool = True

    @property
    def is_sparse(self) -> bool:
        return value_layout(self.format) is not None

    @property
    def value_format(self) -> str:
        """For a 2:4 weight, this is the layout of its compressed values."""
        return value_layout(self.format) or self.format

    @property
    def input(self) -> str:
        """Tensor cores would take the activations in this type."""
        return WEIGHT_ONLY_INPUTS[self.dtype] if self.precision == "exact" else self.precision


@dataclass(frozen=True)
class Plan:
    """Says how `linear` runs one matmul on one GPU. For cuBLAS, the fields that only cuBLAS knows are 0.

    On Metal, fixed rules choose the kernel, so the cost and all that follows `threads` keep their defaults of 0.
    """

    arch: str
    kernel: str
    """It is "gemv", "gemm_" and the unit, "cublas", "dequantize_cublas", or on Metal "torch"."""
    unit: str
    """The unit that multiplies is "simt", "wmma", "mma", "wgmma" or "tcgen05", or on Metal "simdgroup" or "torch"."""
    cost: float
    """This is the cost model's estimate in seconds, and not a measurement."""
    bound: str
    """The cost model expects this resource to take longest."""
    reason: str = ""
    tile: tuple[int, int, int] = (0, 0, 0)
    """These are a block's tokens and outputs, and the columns of one stage."""
    stages: int = 0
    split_k: int = 1
    cluster: int = 1
    threads: int = 0
    registers: int = 0
    """A thread may have at most this many at launch."""
    shared_bytes: int = 0
    blocks_per_sm: int = 0
    occupancy: float = 0.0
    """Those blocks take this fraction of an SM's warps."""
    input: str = ""
    """A GEMM's tensor cores take the activations as "f16", "bf16", "tf32", or the name of a precision."""
    is_sparse: bool = False
    """It is true if the tensor cores skip the zeros of a 2:4 weight."""
    _family: str = field(default="", repr=False)

    def __str__(self) -> str:
        details = [f"{self.kernel} on {self.unit}" if self.unit not in self.kernel else self.kernel]
        if self.is_sparse or self.input not in ("", *WEIGHT_ONLY_INPUTS.values()):
            details[0] += f" in {'2:4 sparse ' * self.is_sparse}{self.input}"
        if self.threads:
            details.append(f"tile {'x'.join(map(str, self.tile))}")
        details += [
            text.format(count)
            for count, text in [
                (self.stages, "{} stages"),
                (self.split_k, "split-K {}"),
                (self.cluster, "clusters of {}"),
            ]
            if count > 1
        ]
        return f"{', '.join(details)}: {self.reason}"
