"""The back ends. Each runs kernels on one type of device, and fills results that its caller has allocated.

    operator -> storage_of(layout) -> backend_of(tensor) -> native module
                blocks, LUT or 2:4    cpu, cuda or metal

A new back end is a folder that implements the two protocols of `interface` and calls `register`, and its name in the
first import below.
"""

from gllm_ext._backends import cpu, cuda, metal
from gllm_ext._backends.interface import Weight, make_weight
from gllm_ext._backends.registry import BACKENDS, backend_for, backend_of
from gllm_ext._backends.storage import storage_of

__all__ = ["BACKENDS", "Weight", "backend_for", "backend_of", "cpu", "cuda", "make_weight", "metal", "storage_of"]
