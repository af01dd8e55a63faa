"""Binds a kernel's arguments. torch passes only each tensor's address and checks nothing, so all checks are here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from gllm_ext import _native
from gllm_ext._backends.metal import shaders
from gllm_ext._core.errors import KernelLaunchError
from gllm_ext._core.options import check_dtype

SIMD_SIZE, GROUP_THREADS = 32, 256
# These are the enums Type and Function of csrc/metal/common.h.
TYPES = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3, torch.uint8: 6, torch.bool: 7}
FUNCTIONS = {None: 0, "identity": 0, "relu": 1, "silu": 2, "gelu": 3, "gelu_tanh": 4, "sigmoid": 5, "tanh": 6, "exp": 7}
_MAX_THREADS = 1 << 32  # A thread's position has 32 bits in each dimension.

Dispatch = Callable[[], object]
"""A call puts work on torch's stream, and does not wait for it. It holds its tensors, and may be repeated."""
Dispatches = Iterator[Dispatch]


def run(dispatches: Iterable[Dispatch]) -> None:
    for dispatch in dispatches:
        dispatch()


def launch(
    shader: shaders.Shader,
    name: str,
    tensors: Sequence[Tensor | None],
    scalars: Sequence[Sequence[int] | Sequence[float]],
    threads: tuple[int, int, int],
    group: tuple[int, int, int] | None = None,
) -> Dispatches:
    """Each of `scalars` fills a struct, of `long` or of `float`. Without a `group`, any suits the kernel."""
    given = [tensor for tensor in tensors if tensor is not None]
    if len(devices := {tensor.device for tensor in given}) > 1:
        raise ValueError(f"tensors must be on one device, not on {' and '.join(sorted(map(str, devices)))}")
    _native.check_memory(*given)
    if 0 in threads:
        return
    if max(threads) >= _MAX_THREADS:
        raise ValueError(f"on Metal, {name} takes fewer than 2^32 items in each dimension, not {max(threads)}")
    # Every buffer must be bound, and an empty tensor has none. The kernel never touches the one that stands in.
    stand_in = next(tensor for tensor in reversed(given) if tensor.numel())
    buffers = [tensor if tensor is not None and tensor.numel() else stand_in for tensor in tensors]
    sizes = {"threads": threads, "group_size": group or _group_for(threads)}
    yield partial(_call, name, partial(shaders.kernel(shader, name), *buffers, *map(list, scalars), **sizes))


def _call(name: str, bound: Dispatch) -> None:
    try:
        bound()
    except (RuntimeError, ValueError) as error:
        raise KernelLaunchError(f"Metal could not launch {name}: {error}") from error


def _group_for(threads: tuple[int, int, int]) -> tuple[int, int, int]:
    x = min(threads[0], GROUP_THREADS)
    y = min(threads[1], GROUP_THREADS // x)
    return x, y, min(threads[2], GROUP_THREADS // (x * y), 64)


def layout(tensor: Tensor | None) -> list[int]:
    """Returns the struct Layout, unchecked."""
    return [0] * 5 if tensor is None else [TYPES[tensor.dtype], *tensor.stride(), *[0] * (4 - tensor.dim())]


def floats(tensor: Tensor | None, name: str, *shape: int, has_rows: bool = True) -> list[int]:
    """Returns the Layout of a tensor of floats. If it `has_rows`, its last dimension must be contiguous."""
    if tensor is not None:
        check_dtype(tensor.dtype, name)
        check_shape(tensor, name, shape)
        if has_rows and shape[-1] > 1 and tensor.stride(-1) != 1 and tensor.numel():
            raise ValueError(f"{name} must be contiguous in its last dimension")
    return layout(tensor)


def check_shape(tensor: Tensor, name: str, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs {list(shape)}")
    if tensor.is_neg():
        raise ValueError(f"{name} has a negation that torch has not applied yet")


def check_dense(tensor: Tensor | None, name: str, dtype: torch.dtype, *shape: int) -> int:
    """Checks a tensor that a kernel takes without a Layout. Returns 1 if it is given, and otherwise 0."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    check_shape(tensor, name, shape)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    return 1


def check_packed(packed: Tensor, size: int) -> None:
    check_dense(packed, "packed", torch.uint8, size)
    if packed.storage_offset() % 4:
        raise ValueError("packed must be aligned to 4 bytes")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
