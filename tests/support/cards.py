"""The GPUs that a test of the CUDA kernels runs on: one emulated for each architecture built in, and a real one."""

import contextlib
import functools
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from emulator import Gpu, toolchain
from gllm_ext import DeviceNotFoundError, QuantizedTensor, _backends
from gllm_ext._devices import cuda_targets

# Neither is the default, which a launch would reach by forgetting to ask.
DEVICE, STREAM = 1, 0x5EED


def built_sms():
    try:
        return sorted({int(re.sub(r"\D", "", target)) for target in cuda_targets()})
    except DeviceNotFoundError:
        return []


def emulated_params():
    not_built = pytest.param(None, id="no-cuda", marks=pytest.mark.skip("gllm_ext was built without CUDA"))
    return [pytest.param(sm, id=f"sm_{sm}") for sm in built_sms()] or [not_built]


def module_path():
    return Path(importlib.util.find_spec("gllm_ext._native_cuda").origin)


class RealCard:
    device = "cuda"

    @property
    def target(self):
        gpu = torch.cuda.get_device_properties()
        return _backends.cuda.built_target(10 * gpu.major + gpu.minor, gpu.multi_processor_count)

    def active(self):
        return _poisoned_allocations()

    def run(self, function, *arguments):
        """Calls the function with copies of the tensors on the card, and brings its tensor back."""
        with self.active():
            return function(*(a.to("cuda") if isinstance(a, torch.Tensor) else a for a in arguments)).cpu()


class EmulatedCard:
    """While it is active, CPU tensors go to the installed CUDA module, and that runs on the emulator."""

    device = "cpu"

    def __init__(self, sm, **options):
        self.gpu = Gpu(sm, **{"device_count": DEVICE + 1, "seed": 1} | options)
        self.gpu.expect(device=DEVICE, stream=STREAM)
        self.target = _backends.cuda.built_target(sm, options.get("sm_count", 132))

    @contextlib.contextmanager
    def active(self):
        with (
            mock.patch.object(_backends, "host", _backends.cuda),
            mock.patch.object(_backends.cuda, "native", lambda: _CheckedModule(self.gpu)),
            mock.patch.object(torch, "mm", _mm_with_out_dtype),
            _poisoned_allocations(),
        ):
            yield

    def run(self, function, *arguments):
        parts = {id(a): a.to_parts() for a in arguments if isinstance(a, QuantizedTensor)}
        with self.active():
            moved = [
                QuantizedTensor.from_parts(a.format, a.shape, dtype=a.dtype, **parts[id(a)]) if id(a) in parts else a
                for a in arguments
            ]
            return function(*moved)

    def kernels(self):
        """The plain names of the kernels launched so far."""
        return [re.search(r"(tf32|tcgen05|[a-z_]+)_kernel", launch.kernel)[0] for launch in self.gpu.launches]


def _mm_with_out_dtype(a, b, *, out_dtype=None, out=None, mm=torch.mm):
    """torch has that argument only on CUDA."""
    return mm(a, b, out=out) if out_dtype is None else mm(a.to(out_dtype), b.to(out_dtype))


@contextlib.contextmanager
def _poisoned_allocations():
    """In this mode torch fills new tensors with NaN, so that an output that no thread wrote cannot pass by luck."""
    # The private setter, since the public one takes seconds to import torch's compiler.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


class _CheckedModule:
    """Lets each call touch exactly its own tensors, and raises what the emulator reports."""

    def __init__(self, gpu):
        self._gpu = gpu

    def __getattr__(self, name):
        member = getattr(_emulated_module(), name)
        return functools.partial(self._call, member) if callable(member) else member

    def _call(self, function, *arguments):
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.is_cpu and argument.numel():
                self._gpu.register(argument, DEVICE)
        try:
            return function(*arguments)
        finally:
            self._gpu.forget()
            self._gpu.check()


@functools.cache
def _emulated_module():
    """The installed module, byte for byte, but for the name of the CUDA runtime that it needs."""
    with tempfile.TemporaryDirectory() as folder, toolchain.emulator_library().open("rb") as emulator:
        # The new name must fit where the old one was.
        name = f"/dev/fd/{emulator.fileno()}".encode()
        binary, count = re.subn(
            rb"libcudart\.so\.\d+", lambda old: name.ljust(len(old[0]), b"\0"), module_path().read_bytes()
        )
        assert count, "the module does not link the shared CUDA runtime"
        copy = Path(folder, module_path().name)
        copy.write_bytes(binary)
        flags = sys.getdlopenflags()
        sys.setdlopenflags(flags | os.RTLD_DEEPBIND)  # or a real runtime that torch has loaded would get the calls
        try:
            spec = importlib.util.spec_from_file_location("emulated._native_cuda", copy)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        finally:
            sys.setdlopenflags(flags)
    module.send_cpu_tensors_to(DEVICE, STREAM)
    return module
