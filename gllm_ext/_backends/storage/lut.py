"""Stores SqueezeLLM's weights, which have a LUT for each row. csrc/include/gllm/lut.h describes their bytes."""

from functools import partial

import torch
from torch import Tensor

from gllm_ext import _native
from gllm_ext._backends import torch_gemm
from gllm_ext._backends.activation_quant import fake_quantize
from gllm_ext._backends.interface import Backend, Weight
from gllm_ext._backends.storage.base import Storage
from gllm_ext._core.options import check_dtype, check_precision

_MAX_GEMV_TOKENS = 8


class LutStorage(Storage):
    is_portable = True
    has_gemm_kernel = False

    def __init__(self, layout: str, bits: int) -> None:
        super().__init__(layout)
        self._bits = bits

    def activation_group_size(self, precision: str) -> int:
        """The weight has no groups, so activations get those that they have beside plain floats."""
        return _native.activation_group_size(precision, "f32", False)

    def packed_bytes(self, backend: Backend, rows: int, columns: int) -> int:
        raise self._no_blocks()

    def pack(self, backend: Backend, blocks: Tensor, weight: Weight) -> None:
        raise self._no_blocks()

    def unpack(self, backend: Backend, weight: Weight, blocks: Tensor) -> None:
        raise self._no_blocks()

    def dequantize_rows(self, backend: Backend, weight: Weight, indices: Tensor | None, out: Tensor) -> None:
        backend.dequantize_lut(weight.packed, self._bits, weight.rows, weight.columns, indices, 0, out)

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
        packed, _, rows, columns = weight
        check_precision(precision)
        check_dtype(x.dtype, "x")
        if x.device != packed.device:
            raise ValueError(f"tensors must be on one device, but x is on {x.device}, not on {packed.device}")
        if columns < 1:
            raise ValueError(f"a row with a LUT needs at least one weight, not {columns}")
        tokens, operands = x.numel() // columns, (packed, self._bits, rows, columns)
        x, out = x.view(tokens, columns), out.view(tokens, rows)
        if precision not in ("auto", "exact"):
            group_size = self.activation_group_size(precision)
            x = fake_quantize(backend.quantize_activations, x, precision, group_size, torch.float32)
        if tokens > _MAX_GEMV_TOKENS:
            x = x if x.dtype == torch.float16 and x.is_cuda else x.float()
            chunks = torch_gemm.dequantized_chunks(partial(backend.dequantize_lut, *operands, None), rows, x)
            torch_gemm.linear(x, chunks, bias, activation, out)
        elif x.dtype == out.dtype:
            backend.lut_gemv(x, *operands, bias, activation, out)
        else:
            backend.lut_gemv(x, *operands, bias, activation, y := torch.empty_like(out, dtype=x.dtype))
            out.copy_(y)

    def _no_blocks(self) -> ValueError:
        return ValueError(f"{self.layout} has a LUT for each row, and no blocks")
