"""Stores weights whose rows are blocks of codes and scales, or plain floats. A back end arranges them as it likes."""

from torch import Tensor

from gllm_ext import _native
from gllm_ext._backends.interface import Backend, Weight
from gllm_ext._backends.storage.base import Storage


class BlockStorage(Storage):
    def activation_group_size(self, precision: str) -> int:
        return _native.activation_group_size(precision, self.layout, False)

    def packed_bytes(self, backend: Backend, rows: int, columns: int) -> int:
        return backend.packed_bytes(self.layout, rows, columns)

    def pack(self, backend: Backend, blocks: Tensor, weight: Weight) -> None:
        backend.pack(blocks, weight)

    def unpack(self, backend: Backend, weight: Weight, blocks: Tensor) -> None:
        backend.unpack(weight, blocks)

    def dequantize_rows(self, backend: Backend, weight: Weight, indices: Tensor | None, out: Tensor) -> None:
        backend.dequantize_rows(weight, indices, out)

    def linear(
        self,
        backend: Backend,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        activation: str | None,
        precision: str,
        out: Tensor,
    ) -> None:
        backend.linear(x, weight, bias, activation, precision, out)

    def transposed_linear(self, backend: Backend, x: Tensor, weight: Weight, out: Tensor) -> None:
        backend.transposed_linear(x, weight, out)
