"""Declares what the operators ask of any kind of packed weight."""

from abc import ABC, abstractmethod

from torch import Tensor

from gllm_ext._backends import torch_gemm
from gllm_ext._backends.interface import Backend, Weight


class Storage(ABC):
    """Stores and multiplies the weights of one layout, on any back end."""

    is_sparse = False
    is_portable = False
    """If true, the bytes are the same on every device. They come from `import_weight`, and are never repacked."""
    has_gemm_kernel = True
    """If false, more than a few tokens always go to torch's GEMM."""

    def __init__(self, layout: str) -> None:
        self.layout = layout
        self.value_layout = layout  # Kernels take this name. For 2:4 it is the layout of the compressed values.

    @abstractmethod
    def activation_group_size(self, precision: str) -> int:
        """Returns how many activations share a scale when they are multiplied by such a weight."""

    @abstractmethod
    def packed_bytes(self, backend: Backend, rows: int, columns: int) -> int: ...

    @abstractmethod
    def pack(self, backend: Backend, blocks: Tensor, weight: Weight) -> None: ...

    @abstractmethod
    def unpack(self, backend: Backend, weight: Weight, blocks: Tensor) -> None: ...

    @abstractmethod
    def dequantize_rows(self, backend: Backend, weight: Weight, indices: Tensor | None, out: Tensor) -> None: ...

    @abstractmethod
    def linear(
        self,
        backend: Backend,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        activation: str | None,
        precision: str,
        out: Tensor,
    ) -> None: ...

    def transposed_linear(self, backend: Backend, x: Tensor, weight: Weight, out: Tensor) -> None:
        torch_gemm.transposed_linear(x, lambda rows, chunk: self.dequantize_rows(backend, weight, rows, chunk), out)
