"""The GPUs that a test of the CUDA kernels runs on: one emulated for each main loop and target, and a real one."""

import contextlib
import functools
import importlib.util
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from emulator import Gpu, toolchain
from gllm_ext import QuantizedTensor
from gllm_ext._backends import BACKENDS
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda import f16_range
from gllm_ext._backends.cuda.planner import target_of
from support import compilers
from support.emulated_streams import EmulatedStream

# Neither is the default, which a launch would reach by forgetting to ask.
DEVICE, STREAM = 1, 0x5EED
_DRIVER = b"libcuda.so.1"
_FOLLOW_ADDRESSES = ("rope_append", "paged_decode", "rotate_heads", "conv_step", "delta_rule_step")
SMS = (70, 75, 80, 89, 90, 100, 120)
MAIN_SM = 90  # conftest.py says which runs take the others.
last_call = {}  # The GPU runner saves it when a test fails, for comparing with the emulator.


def emulated_params():
    return [pytest.param(sm, id=f"sm_{sm}") for sm in SMS]


def sweep(formats, rest=pytest.mark.slow):
    """Each format is a few more kernels to compile, so a plain run takes only some."""
    return [name if name in ("q4_k", "q6_k", "q8_0", "f16") else pytest.param(name, marks=rest) for name in formats]


def expression_of(launch):
    """Its kernel, as the catalogue spells it."""
    return re.search(r"\w+_kernel<.*?>(?=\()", launch.kernel)[0].replace("<void>", "<>")


def gemv_of(sm, dtype, tokens):
    """The name of the GEMV that `linear` gives a quantized weight."""
    if tokens == 1:
        return "gemv_single_token"
    return "persistent_gemv" if sm >= 80 and dtype != torch.float32 else "gemv_multi_token"


def on_sms(count):
    """A context in which the planner and the persistent kernels take the GPU to have only that many SMs."""
    return mock.patch.object(cuda, "target_of", lambda sm, own_count: target_of(sm, count or own_count))


class RealCard:
    device = "cuda"

    def __init__(self, sm_count=None):
        self._sm_count = sm_count

    @property
    def target(self):
        gpu = torch.cuda.get_device_properties()
        return target_of(10 * gpu.major + gpu.minor, self._sm_count or gpu.multi_processor_count)

    def with_sms(self, count):
        return RealCard(count)

    @contextlib.contextmanager
    def active(self):
        with on_sms(self._sm_count), poisoned_allocations():
            yield

    def run(self, function, *arguments):
        """Calls the function with copies of the tensors on the card, and brings its tensor back."""
        last_call.update(arguments=arguments, result=None)
        with self.active():
            last_call["result"] = function(
                *(a.to("cuda") if isinstance(a, torch.Tensor) else a for a in arguments)
            ).cpu()
        return last_call["result"]


class EmulatedCard:
    """While it is active, CPU tensors go to the installed CUDA module, and that runs on the emulator.

    Cards share one copy of the module, with the kernels that it has loaded. One that is given a `loader` has a copy of
    its own, as a new process would.
    """

    device = "cpu"

    def __init__(self, sm, loader=None, **options):
        self.gpu = Gpu(sm, **{"device_count": DEVICE + 1, "seed": 1} | options)
        self.gpu.expect(device=DEVICE, stream=STREAM)
        self.stream = EmulatedStream(self.gpu, DEVICE, STREAM)
        self.target = target_of(sm, options.get("sm_count", 132))
        self._loader = loader or compilers.loader()
        self._module = _new_module() if loader else _shared_module()

    def with_sms(self, count):
        return EmulatedCard(self.gpu.sm, sm_count=count)

    @contextlib.contextmanager
    def active(self):
        with (
            mock.patch.dict(BACKENDS, cpu=cuda),
            mock.patch.object(cuda, "native", lambda: _CheckedModule(self._module, self.stream)),
            mock.patch.object(cuda, "loader", lambda: self._loader),
            mock.patch.object(f16_range, "cached", self._unlisted(f16_range.cached)),
            mock.patch.object(self._loader, "load", self._announcing(self._loader.load)),
            mock.patch.object(torch, "mm", _mm_with_out_dtype),
            self.stream.active(),
            poisoned_allocations(),
        ):
            yield

    def run(self, function, *arguments):
        parts = {id(a): a.to_parts() for a in arguments if isinstance(a, QuantizedTensor)}
        with self.active():
            moved = [
                QuantizedTensor.from_parts(a.format, a.shape, dtype=a.dtype, **parts[id(a)]) if id(a) in parts else a
                for a in arguments
            ]
            result = function(*moved)
        last_call.update(arguments=arguments, result=result)
        return result

    def _unlisted(self, function):
        """Measuring a weight's range runs and is checked, but its launches are not those of the matmul under test."""

        def run(*arguments):
            count = len(self.gpu.launches)
            result = function(*arguments)
            del self.gpu.launches[count:]
            return result

        return run

    def _announcing(self, load):
        def announce(*arguments):
            code = load(*arguments)
            assert code.log == "" or arguments[0].is_debug, arguments  # It would tell of a spill.
            self.gpu.add_cubin(code.cubin, code.ptx)
            return code

        return announce

    def kernels(self):
        """The plain names of the kernels launched so far."""
        return [re.search(r"\w+_kernel", launch.kernel)[0] for launch in self.gpu.launches]


def _mm_with_out_dtype(a, b, *, out_dtype=None, out=None, mm=torch.mm):
    """torch has that argument only on CUDA."""
    return mm(a, b, out=out) if out_dtype is None else mm(a.to(out_dtype), b.to(out_dtype))


@contextlib.contextmanager
def poisoned_allocations():
    """In this mode torch fills new tensors with NaN, so that an output that no thread wrote cannot pass by luck."""
    # The private setter, since the public one takes seconds to import torch's compiler.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


class _CheckedModule:
    """Lets each call touch exactly its own tensors, and raises what the emulator reports."""

    def __init__(self, module, stream):
        self._module, self._stream = module, stream

    def __getattr__(self, name):
        member = getattr(self._module, name)
        return functools.partial(self._call, name, member) if callable(member) else member

    def _call(self, name, function, *arguments):
        stream = self._stream
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor) and each.is_cpu]
        if name.endswith("_addresses"):
            stream.note_pointees(tensors)
        if stream.capturing:
            stream.capturing.note_arguments(tensors)
        follows_addresses = name in _FOLLOW_ADDRESSES and not stream.capturing
        with stream.reaching(tensors, follows_addresses):
            return function(*arguments)


@functools.cache
def _driver_name():
    """It must fit where the real one was, and stay valid, since the module opens its driver at the first use."""
    return f"/dev/fd/{os.open(toolchain.emulator_library(), os.O_RDONLY)}".encode().ljust(len(_DRIVER), b"\0")


def _new_module():
    """The installed module, byte for byte, but for the name of the driver that it opens."""
    installed = Path(importlib.util.find_spec("gllm_ext._native_cuda").origin)
    assert installed.read_bytes().count(_DRIVER) == 1
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, installed.name)
        copy.write_bytes(installed.read_bytes().replace(_DRIVER, _driver_name()))
        spec = importlib.util.spec_from_file_location(f"{Path(folder).name}._native_cuda", copy)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    module.connect(cuda.find_code)
    module.send_cpu_tensors_to(DEVICE, STREAM)
    return module


_shared_module = functools.cache(_new_module)
