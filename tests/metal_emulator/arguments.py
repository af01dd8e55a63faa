"""Reads the arguments of a call as torch/csrc/mps/Module.cpp does."""

import torch

CASTS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,
    "int16": torch.int16,
    "int8": torch.int8,
    "uint8": torch.uint8,
}


def dimensions(value):
    """`threads` or `group_size` as a tuple, or None."""
    if value is None:
        return None
    sizes = (value,) if isinstance(value, int) else tuple(value)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise RuntimeError(f"Expected one to three unsigned integers, and got {value}")
    return sizes


def as_tensor(value, index, arg_casts):
    """The memory that argument `index` binds: the tensor itself, or a new one with the bytes of a value."""
    if not isinstance(arg_casts, str | dict | None):
        raise RuntimeError(f"Unexpected caster arg type {type(arg_casts).__name__}")
    if isinstance(value, torch.Tensor):
        assert value.device.type == "cpu", "CPU tensors stand for MPS tensors"
        return value
    if isinstance(value, list | tuple):
        if not value:
            raise RuntimeError("Empty list/tuple can not be an argument to metal kernel")
        if not isinstance(value[0], int | float):
            raise RuntimeError("Unexpected argument types")
    elif isinstance(value, int | float):
        value = [value]
    else:
        raise RuntimeError("Unsupported argument type")

    # The first element decides the type of a list.
    is_integer = isinstance(value[0], int)
    if is_integer and not all(isinstance(item, int) and -(2**63) <= item < 2**63 for item in value):
        raise RuntimeError(f"Unable to cast {value} to int64")
    tensor = torch.tensor(value, dtype=torch.int64 if is_integer else torch.float32, device="cpu")
    cast = arg_casts.get(index) if isinstance(arg_casts, dict) else arg_casts
    if cast and cast not in CASTS:
        raise RuntimeError(f"Unsupported cast instruction {cast}")
    return tensor.to(CASTS[cast]) if cast else tensor


def extent(tensor):
    """The number of bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
