"""Checks and describes a device of any registered type."""

import torch

from gllm_ext._backends.interface import DeviceInfo
from gllm_ext._backends.registry import DEVICES
from gllm_ext._core.errors import DeviceNotFoundError

__all__ = ["DeviceInfo", "check_device", "default_dtype", "device_info"]


def device_info(device: torch.device | str | None = None) -> DeviceInfo:
    """Describes a device and the kernels that run on it. Memory is in bytes."""
    device = check_device("cpu" if device is None else device)
    return DEVICES[device.type].describe(device)


def default_dtype(device: torch.device) -> torch.dtype:
    """Chooses the type that a model computes in."""
    return DEVICES.get(device.type, DEVICES["cpu"]).default_dtype(device)


def check_device(device: torch.device | str) -> torch.device:
    """Returns the device, if kernels can be launched on it."""
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a device") from error
    if device.type not in DEVICES:
        *first, last = (known.NAME for known in DEVICES.values())
        names = f"{', '.join(first)} and {last}"
        raise DeviceNotFoundError(f"gllm_ext has no kernels for {device}; it runs on {names}")
    DEVICES[device.type].check(device)
    return device
