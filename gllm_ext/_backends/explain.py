"""Shows which kernel a matmul gets on a GPU."""

import re

import torch

from gllm_ext._backends.cuda import device
from gllm_ext._backends.cuda.planner import Plan, Target, plan_for, target_of
from gllm_ext._backends.cuda.planner.occupancy import round_up
from gllm_ext._backends.metal import explain as metal
from gllm_ext._backends.storage import storage_of
from gllm_ext._core.errors import DeviceNotFoundError
from gllm_ext._core.options import check_activation, check_dtype, check_precision
from gllm_ext._formats.info import format_info
from gllm_ext._formats.layouts import DEFAULT_LAYOUTS, SPARSE_LAYOUTS

_MAX_SIZE = 1 << 30


def explain(
    format: str,
    m: int,
    n: int,
    k: int,
    *,
    dtype: torch.dtype = torch.float16,
    activation: str | None = None,
    precision: str = "auto",
    arch: str | None = None,
) -> Plan:
    """Tells how `linear` would multiply `m` tokens by a weight with `n` outputs and `k` inputs, and why.

    `arch`, such as "sm_90" or "metal", stands for a typical GPU, and needs none. Without it, the plan is for this one.
    """
    info = format_info(format)
    if not storage_of(info.name).has_gemm_kernel:
        raise ValueError(f"{info.name} has no plans: up to 8 tokens take its own GEMV, and more take torch's GEMM")
    for name, size in (("m", m), ("n", n), ("k", k)):
        if not isinstance(size, int) or isinstance(size, bool):
            raise TypeError(f"{name} must be an integer, not {type(size).__name__}")
        if not 1 <= size <= _MAX_SIZE:
            raise ValueError(f"{name} must be from 1 to 2^30, not {size}")
    if info.ggml_type is not None:
        info.row_bytes(k)
    k = round_up(k, info.block_size)
    check_dtype(dtype, "dtype")
    check_activation(activation)
    check_precision(precision)
    layout = (DEFAULT_LAYOUTS | SPARSE_LAYOUTS).get(info.name, info.name)
    if arch == "metal" or (arch is None and torch.backends.mps.is_available()):
        return metal.plan_for(layout, m, dtype, activation, precision)
    target = _current_target() if arch is None else target_of(parse_arch(arch))
    return plan_for(target, layout, m, n, k, dtype, activation is not None, precision)


def parse_arch(arch: str) -> int:
    if not isinstance(arch, str):
        raise TypeError(f"arch must be a string such as 'sm_90', not {type(arch).__name__}")
    if (match := re.fullmatch(r"sm_?([0-9]{2,3})[af]?", arch.lower())) is None:
        raise ValueError(f"{arch!r} is not an architecture; write it like 'sm_90'")
    return int(match[1])


def _current_target() -> Target:
    try:
        device.check(torch.device("cuda"))
    except DeviceNotFoundError as error:
        raise DeviceNotFoundError(f"{error}. Without a GPU, give explain an arch such as 'sm_90'") from None
    gpu = torch.cuda.get_device_properties(None)
    return target_of(10 * gpu.major + gpu.minor, gpu.multi_processor_count)
