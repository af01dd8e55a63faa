"""Quantizes weights on the GPU. Each call waits for the device, to learn whether every block could be held."""

from typing import Any

import torch
from torch import Tensor

from gllm_ext import _native
from gllm_ext._core.options import DTYPE_OF_FORMAT, check_dtype
from gllm_ext._formats.info import format_info


def quantize(kernels: Any, weight: Tensor, format: str, importance: Tensor | None, blocks: Tensor) -> None:
    check_dtype(weight.dtype, "weight")
    # A grid's search holds 160 errors for each row, which would not fit in a thread's registers, so the CPU does it.
    if format_info(format)._has_grid:
        on_host = torch.empty_like(blocks, device="cpu")
        _native.quantize(
            weight.cpu(), format, len(weight), weight.shape[1], importance, on_host, torch.get_num_threads()
        )
        blocks.copy_(on_host)
        return
    importance, first_bad = _normalized(importance, weight.device), _none_bad(weight)
    if format not in DTYPE_OF_FORMAT:
        kernels.quantize(weight, format, *weight.shape, importance, blocks, first_bad)
    elif weight.numel():
        is_finite = blocks.view(DTYPE_OF_FORMAT[format]).copy_(weight).isfinite()
        first_bad = first_bad if is_finite.all() else is_finite.byte().argmin()
    _refuse_if_bad(int(first_bad), "block", weight, format)


def quantize_groups(
    kernels: Any, weight: Tensor, format: str, group_size: int, importance: Tensor | None, codes: Tensor, scales: Tensor
) -> None:
    importance, first_bad = _normalized(importance, weight.device), _none_bad(weight)
    floats = kernels.quantization_workspace(*weight.shape, group_size)
    workspace = scales.new_empty(floats) if floats else None
    kernels.quantize_groups(weight, format, *weight.shape, group_size, importance, codes, scales, workspace, first_bad)
    _refuse_if_bad(int(first_bad), "group", weight, format)


def _normalized(importance: Tensor | None, device: torch.device) -> Tensor | None:
    """The importance is only one row, so the CPU checks and normalizes it."""
    if importance is None:
        return None
    _native.normalize_importance(importance, normalized := torch.empty_like(importance))
    return normalized.to(device)


def _none_bad(weight: Tensor) -> Tensor:
    return weight.new_full((1,), weight.numel(), dtype=torch.int64)


def _refuse_if_bad(first_bad: int, unit: str, weight: Tensor, format: str) -> None:
    if first_bad < weight.numel():
        row, column = divmod(first_bad, weight.shape[1])
        raise ValueError(
            f"the {unit} at row {row}, column {column} holds NaN, infinity or a weight too large for {format}"
        )
