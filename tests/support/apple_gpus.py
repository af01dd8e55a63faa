"""The GPUs that a test of the Metal kernels runs on: an emulated one, and a Mac's own. They work as `cards` do."""

import contextlib
import functools
from unittest import mock

import torch

from gllm_ext import QuantizedTensor
from gllm_ext._backends import BACKENDS
from gllm_ext._backends.metal import backend as metal
from gllm_ext._backends.metal import shaders
from metal_emulator import Gpu
from support.cards import poisoned_allocations


def _narrowed(argument):
    """Apple's GPUs have no f64, in which the shared tests give their random numbers."""
    return argument.float() if type(argument) is torch.Tensor and argument.dtype == torch.float64 else argument


class RealMac:
    device = "mps"

    def active(self):
        return contextlib.nullcontext()

    def run(self, function, *arguments):
        return function(*(a.to("mps") if isinstance(a, torch.Tensor) else a for a in map(_narrowed, arguments))).cpu()


class EmulatedMac:
    """While it is active, CPU tensors go to the Metal back end, and torch's compiler of shaders is the emulator."""

    device = "cpu"

    def __init__(self, order="random"):
        self.gpu = _gpu()
        self.gpu.order = order
        self.gpu.random.seed(0)
        self.gpu.launches.clear()
        self.waits = []
        """For each wait of the host, it has the number of kernels that the GPU could go on with meanwhile."""

    @contextlib.contextmanager
    def active(self):
        with (
            mock.patch.dict(BACKENDS, cpu=metal),
            mock.patch.object(torch.mps, "compile_shader", self.gpu.compile_shader),
            mock.patch.object(torch.mps, "Event", functools.partial(_Event, self)),
            mock.patch.object(shaders, "library", _library),
            mock.patch.object(shaders, "kernel", _kernel),
            poisoned_allocations(),
        ):
            yield

    def run(self, function, *arguments):
        parts = {id(a): a.to_parts() for a in arguments if isinstance(a, QuantizedTensor)}
        with self.active():
            moved = [
                QuantizedTensor.from_parts(a.format, a.shape, dtype=a.dtype, **parts[id(a)]) if id(a) in parts else a
                for a in map(_narrowed, arguments)
            ]
            return function(*moved)

    def kernels(self):
        return [launch.kernel for launch in self.gpu.launches]


class _Event:
    def __init__(self, mac):
        self._mac = mac

    def record(self):
        self._launches = len(self._mac.gpu.launches)

    def synchronize(self):
        self._mac.waits.append(len(self._mac.gpu.launches) - self._launches)


_gpu = functools.cache(Gpu)
# The emulator's kernels have caches of their own, so that a real GPU in the same process never gets one.
_library, _kernel = (functools.cache(each.__wrapped__) for each in (shaders.library, shaders.kernel))
