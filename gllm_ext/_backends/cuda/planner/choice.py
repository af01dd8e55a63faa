"""Gathers the plans that a matmul may have, and picks the cheapest."""

import functools
import os
from dataclasses import replace
from typing import Any

import torch

from gllm_ext import _native
from gllm_ext._backends.cuda.planner.architectures import Family, Target
from gllm_ext._backends.cuda.planner.costs import cublas_plan, gemm_plans, gemv_plan, quantize_seconds, tile_configs_of
from gllm_ext._backends.cuda.planner.occupancy import round_up
from gllm_ext._backends.cuda.planner.plan import MatmulProblem, Plan
from gllm_ext._core.options import FORMAT_OF_DTYPE, switch

_UNITS = ("simt", "wmma", "mma", "wgmma", "tcgen05")
_PATHS = (*_UNITS, "gemv", "cublas")
# Up to here, writing dequantized weights and reading them back takes longer than a whole fused matmul.
_ALWAYS_FUSED_TOKENS = 128


def forced_path() -> str:
    """Returns what GLLM_CUDA_UNIT asks for, or an empty string."""
    path = os.environ.get("GLLM_CUDA_UNIT", "").lower()
    if path and path not in _PATHS:
        raise ValueError(f"GLLM_CUDA_UNIT is {path!r}; choose from {', '.join(_PATHS)}")
    return path


def plan_for(
    target: Target,
    format: str,
    tokens: int,
    rows: int,
    columns: int,
    dtype: torch.dtype,
    has_activation: bool = False,
    precision: str = "auto",
) -> Plan:
    """Plans under the present settings of torch and of the environment."""
    if tokens > _native.MAX_GEMV_TOKENS:  # No tile tells these apart, and a server sees every length.
        tokens = round_up(tokens, _native.TOKEN_MULTIPLE)
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    precision = "exact" if precision == "auto" else precision
    fields = format, tokens, rows, columns, dtype, allows_tf32, has_activation, precision
    return _choose(target, forced_path(), *fields, switch("GLLM_CUDA_CLUSTERS", True))


@functools.lru_cache(maxsize=4096)
def _choose(target: Target, forced: str, *fields: Any) -> Plan:
    problem = MatmulProblem(*fields)
    if problem.precision == "exact":
        return _choose_exact(target, forced, problem)
    plans, obstacle = _low_precision_plans(target, problem, forced)
    if plans:
        best = min(plans, key=_cost)
        return replace(best, reason=f"GLLM_CUDA_UNIT is {forced}" if forced else _estimate(best))
    weight_only = _choose_exact(target, forced, replace(problem, precision="exact"))
    fallback = f"x is quantized to {problem.precision} and goes to a weight-only kernel"
    return replace(
        weight_only,
        cost=weight_only.cost + quantize_seconds(target.architecture, problem, problem.dtype.itemsize),
        reason=f"{obstacle}, so {fallback}; {weight_only.reason}",
    )


def _low_precision_plans(target: Target, problem: MatmulProblem, forced: str) -> tuple[list[Plan], str]:
    """Returns the plans whose tensor cores take the precision itself, or the reason why there are none."""
    gpu, precision = target.architecture, problem.precision
    unit = forced or gpu.families[0].unit
    if precision not in gpu.speedups:
        return [], f"{target.name} has no {precision} tensor cores"
    able = [family for family in gpu.families if family.unit == unit and tile_configs_of(family, problem)]
    if not able:
        return [], f"no {unit} kernel takes this format in {precision}"
    if problem.tokens <= _native.MAX_GEMV_TOKENS and not forced and not problem.is_sparse:
        return [], "so few tokens wait only for memory"
    return list(gemm_plans(target, able[0], problem)), ""


def _estimate(plan: Plan) -> str:
    return f"estimated {plan.cost * 1e6:.1f} us, bound by {plan.bound}"


def _choose_exact(target: Target, forced: str, problem: MatmulProblem) -> Plan:
    notes = []
    if forced:
        if plans := _forced_plans(target, problem, forced):
            return replace(min(plans, key=_cost), reason=f"GLLM_CUDA_UNIT is {forced}")
        notes.append(f"GLLM_CUDA_UNIT is {forced}, which cannot take this matmul")

    plans, why = default_plans(target, problem)
    best = min(plans, key=_cost)
    estimate = _estimate(best)
    if others := [plan for plan in plans if plan.kernel != best.kernel]:
        second = min(others, key=_cost)
        estimate += f", against {second.cost * 1e6:.1f} us for {second.kernel}"
    return replace(best, reason="; ".join(filter(None, [why, estimate, *notes])))


def grouped_plan(target: Target, format: str, tokens: int, rows: int, columns: int, dtype: torch.dtype) -> Plan:
    """Plans for an expert with the average number of tokens. The other experts fill the GPU, so K is not split."""
    if tokens > _native.MAX_GEMV_TOKENS:
        tokens = round_up(tokens, _native.TOKEN_MULTIPLE)
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    problem = MatmulProblem(
        format, tokens, max(rows, 1), columns, dtype, allows_tf32, allows_clusters=switch("GLLM_CUDA_CLUSTERS", True)
    )
    return _choose_grouped(target, problem)


@functools.lru_cache(maxsize=1024)
def _choose_grouped(target: Target, problem: MatmulProblem) -> Plan:
    if problem.tokens <= _native.MAX_GEMV_TOKENS or not _takes(target.families[0], problem):
        return gemv_plan(target, problem)
    plans = [plan for plan in gemm_plans(target, target.families[0], problem) if plan.split_k == 1]
    return min(plans, key=lambda plan: (-plan.tile[0], plan.cost))


def _cost(plan: Plan) -> float:
    return plan.cost


def _takes(family: Family, problem: MatmulProblem) -> bool:
    return problem.dtype in family.types and (problem.dtype != torch.float32 or problem.allows_tf32)


def _cublas(target: Target, problem: MatmulProblem) -> Plan:
    return cublas_plan(target, problem, on_tensor_cores=_takes(target.families[0], problem))


def default_plans(target: Target, problem: MatmulProblem) -> tuple[list[Plan], str]:
    """Returns the plans to compare, and why others are not among them."""
    if problem.is_sparse:
        return _sparse_plans(target, problem)
    gemv, cublas = gemv_plan(target, problem), _cublas(target, problem)
    is_few = problem.tokens <= _native.MAX_GEMV_TOKENS
    if problem.tokens == 1:
        return [gemv], "one token"
    has_main_loop = _takes(target.families[0], problem)
    if cublas.kernel == "cublas":
        if problem.has_activation and has_main_loop and not is_few:
            return list(gemm_plans(target, target.families[0], problem)), "cuBLAS would leave the activation undone"
        return [gemv if is_few else cublas], "the weights need no dequantizing"
    if not has_main_loop:
        if problem.dtype == torch.float32 and not problem.allows_tf32:
            return [gemv, cublas], "torch does not allow TF32"
        type_name = "TF32" if problem.dtype == torch.float32 else FORMAT_OF_DTYPE[problem.dtype]
        return [gemv, cublas], f"no main loop for {target.name} multiplies {type_name}"
    rivals = [gemv] if is_few else [cublas] if problem.tokens > _ALWAYS_FUSED_TOKENS else []
    return [*gemm_plans(target, target.families[0], problem), *rivals], ""


def _sparse_plans(target: Target, problem: MatmulProblem) -> tuple[list[Plan], str]:
    """2:4 weights have no GEMV, since the sparse main loop's smallest tile is bound by memory too."""
    cublas = _cublas(target, problem)
    if not (plans := list(gemm_plans(target, target.families[0], problem))):
        type_name = FORMAT_OF_DTYPE[problem.dtype]
        return [cublas], f"no sparse tensor core of {target.name} multiplies these weights by {type_name}"
    return [*plans, *([cublas] if problem.tokens > _ALWAYS_FUSED_TOKENS else [])], ""


def _forced_plans(target: Target, problem: MatmulProblem, path: str) -> list[Plan]:
    gemvs = [] if problem.is_sparse else [gemv_plan(target, problem)]
    if path == "gemv":
        return gemvs
    if path == "cublas":
        return [_cublas(target, problem)]
    if path == "simt":
        # Where torch allows TF32, cuBLAS would take f32 to the tensor cores.
        is_f32_exact = not problem.allows_tf32 or torch.float32 not in target.families[0].types
        plans = [*gemvs, *([cublas_plan(target, problem, False)] if is_f32_exact else [])]
        return [plan for plan in plans if plan.unit == "simt"]
    family = next((family for family in target.families if family.unit == path), None)
    if family is None:
        units = ", ".join(dict.fromkeys(["simt", *(family.unit for family in target.families)]))
        raise ValueError(f"GLLM_CUDA_UNIT is {path!r}, but the units of {target.name} are {units}")
    return list(gemm_plans(target, family, problem)) if _takes(family, problem) else []
