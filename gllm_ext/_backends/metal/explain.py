"""Says which kernel a matmul gets on Metal. Fixed rules choose it, so there is no cost to report."""

import torch

from gllm_ext._backends.cuda.planner import Plan
from gllm_ext._backends.metal import device, matmul


def plan_for(layout: str, tokens: int, dtype: torch.dtype, activation: str | None, precision: str) -> Plan:
    if matmul.suits_torch(layout, tokens, dtype, activation, precision):
        return Plan(device.CAPABILITY, "torch", "torch", 0.0, "compute", "it is a plain GEMM of floats")
    kernel = matmul.kernel_for(tokens)
    if kernel is matmul.GEMM:
        name, unit, bound, reason = "gemm_simdgroup", "simdgroup", "compute", "many tokens share each dequantized tile"
    else:
        name, unit, bound, reason = "gemv", "simt", "memory", "a few tokens read each weight once"
    tile = kernel.tokens, kernel.rows, kernel.columns
    return Plan(device.CAPABILITY, name, unit, 0.0, bound, reason, tile, threads=kernel.threads)
