"""Checks and describes Apple's GPU. `interface.Device` has the contracts."""

import torch

from gllm_ext._backends.interface import DeviceInfo
from gllm_ext._core.errors import DeviceNotFoundError, DriverError

NAME = "Apple's GPUs"
CAPABILITY = "metal"


def check(device: torch.device) -> None:
    if not torch.backends.mps.is_built():
        raise DeviceNotFoundError(f"cannot use {device}: it needs a Mac, and torch {torch.__version__} has no MPS")
    if not torch.backends.mps.is_available():
        raise DeviceNotFoundError(f"cannot use {device}: torch finds no GPU of Apple's")
    if device.index:
        raise DeviceNotFoundError(f"cannot use {device}: a Mac has only mps:0")
    if not torch.backends.mps.is_macos_or_newer(14, 0):
        raise DriverError(f"cannot use {device}: the kernels need Metal 3.1, so update to macOS 14 or later")


def describe(device: torch.device) -> DeviceInfo:
    """The GPU shares the machine's memory, and macOS says how much of it the GPU should take."""
    total = torch.mps.recommended_max_memory()
    return DeviceInfo(
        name=torch.backends.mps.get_name(),
        capability=CAPABILITY,
        total_memory=total,
        free_memory=max(total - torch.mps.driver_allocated_memory(), 0),
        architectures=(),
    )


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16
