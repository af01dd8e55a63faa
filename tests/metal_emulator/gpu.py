"""The emulated GPU, with the interface of `torch.mps.compile_shader`."""

import ctypes
import math
import random
from dataclasses import dataclass

import torch

from metal_emulator import arguments, toolchain
from metal_emulator.source import MAX_BUFFERS

ORDERS = ("forward", "backward", "random")
MAX_THREADS = 1024
MAX_VALUE_BYTES = 4096


class Fault(AssertionError):
    """A kernel did what Metal forbids or leaves undefined. It is no RuntimeError, which the product might catch."""


@dataclass(frozen=True)
class Launch:
    kernel: str
    threads: tuple[int, int, int]
    group_size: tuple[int, int, int]
    bytes_read: tuple[int, ...]  # Both have one count for each argument.
    bytes_written: tuple[int, ...]


class _Argument(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_void_p),
        ("bytes", ctypes.c_uint64),
        ("bytes_read", ctypes.c_uint64),
        ("bytes_written", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
        ("is_writable", ctypes.c_bool),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("threads", ctypes.c_uint32 * 3),
        ("group_size", ctypes.c_uint32 * 3),
        ("seed", ctypes.c_uint64),
        ("order", ctypes.c_int32),
        ("argument_count", ctypes.c_int32),
        ("arguments", _Argument * MAX_BUFFERS),
        ("fault_offset", ctypes.c_uint64),
        ("fault", ctypes.c_char * 512),
    )


class Gpu:
    """`order` is the order in which threadgroups, simdgroups and threads run."""

    def __init__(self, order="forward", seed=0):
        assert order in ORDERS, f"the order must be one of {ORDERS}"
        self.order = order
        self.random = random.Random(seed)
        self.launches = []

    def compile_shader(self, text, *, only=None):
        """As `torch.mps.compile_shader`. To save time on a large text, `only` names the kernels to compile."""
        return Library(self, *toolchain.compile_shader(text, only and tuple(only)))


class Library:
    def __init__(self, gpu, path, kernels):
        self._gpu, self._path, self._kernels = gpu, path, kernels
        self._code = ctypes.CDLL(str(path))

    def __dir__(self):
        return list(self._kernels)

    def __getattr__(self, name):
        if name.startswith("__"):  # copy and pytest probe for special names.
            raise AttributeError(name)
        if name not in self._kernels:
            raise RuntimeError(f"Failed to create function state object for: {name}")
        entry = ctypes.cast(self._code[f"entry_{name}"], ctypes.c_void_p)
        return Kernel(self._gpu, self._path, name, entry, self._kernels[name].parameters)


class Kernel:
    max_threads_per_threadgroup = MAX_THREADS
    thread_execution_width = 32

    def __init__(self, gpu, path, name, entry, parameters):
        self._gpu, self._path, self._name, self._entry = gpu, path, name, entry
        self._buffers = {parameter.buffer: parameter for parameter in parameters if not parameter.attribute}

    def __call__(self, *args, threads=None, group_size=None, arg_casts=None):
        tensors = [arguments.as_tensor(value, index, arg_casts) for index, value in enumerate(args)]
        threads, group_size = self._grid(args, arguments.dimensions(threads), arguments.dimensions(group_size))
        gpu = self._gpu
        launch = _Launch(self._entry, threads, group_size, gpu.random.getrandbits(64), ORDERS.index(gpu.order))
        self._bind(launch, args, tensors)
        toolchain.runtime().run_launch(ctypes.byref(launch))
        if launch.fault:
            lines = toolchain.shader_lines(self._path, launch.fault_offset) if launch.fault_offset else []
            place = f" (line {', called from line '.join(map(str, lines))})" if lines else ""
            raise Fault(f"{self._name}, {launch.fault.decode()}{place}")
        bound = launch.arguments[: len(args)]
        read, written = tuple(each.bytes_read for each in bound), tuple(each.bytes_written for each in bound)
        gpu.launches.append(Launch(self._name, threads, group_size, read, written))

    def _require(self, condition, cause):
        if not condition:
            raise Fault(f"{self._name}: {cause}")

    def _grid(self, args, threads, group_size):
        threads = threads or next(((value.numel(),) for value in args if isinstance(value, torch.Tensor)), None)
        if threads is None:
            raise RuntimeError("Number of threads is undefined or has wrong dimension")
        if group_size is None:
            group_size = (min(threads[0], MAX_THREADS) if len(threads) == 1 else MAX_THREADS,)
        elif len(group_size) != len(threads):
            raise RuntimeError("size and group_size must have same number of dimensions")
        self._require(all(0 < size < 2**32 for size in threads + group_size), f"a grid of {threads} in {group_size}")
        self._require(math.prod(group_size) <= MAX_THREADS, f"{group_size} is over the limit of {MAX_THREADS} threads")
        return (*threads, 1, 1)[:3], (*group_size, 1, 1)[:3]

    def _bind(self, launch, args, tensors):
        self._require(len(args) <= MAX_BUFFERS, f"{len(args)} arguments are over the limit of {MAX_BUFFERS} buffers")
        for index, parameter in self._buffers.items():
            self._require(index < len(args), f"nothing is bound to `{parameter.name}`, buffer {index}")
        launch.argument_count = len(args)
        for index, (value, tensor) in enumerate(zip(args, tensors, strict=True)):
            parameter = self._buffers.get(index)
            name = parameter.name if parameter else f"argument {index}"
            size = arguments.extent(tensor)
            is_tensor = value is tensor
            self._require(is_tensor or size <= MAX_VALUE_BYTES, f"`{name}` is over the limit of 4096 bytes by value")
            is_writable = is_tensor and parameter is not None and parameter.is_writable
            # The kernel has no way to reach an argument that it does not declare.
            launch.arguments[index] = (tensor.data_ptr(), size if parameter else 0, 0, 0, name.encode(), is_writable)
