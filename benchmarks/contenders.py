"""Random weights in every format, and the products of gllm_ext and of torch over many copies of one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import gllm_ext
from gllm_ext import QuantizedTensor

GGML_FORMATS = [name for name, info in gllm_ext.formats().items() if info.ggml_type is not None]
OTHER_FORMATS = ["awq4", "gptq4", "gptq4:32", "gptq4:act-order", "gptq2", "gptq3", "gptq8", "fp8_e5m2", "mxfp8"]


def random_blocks(format: str, rows: int, columns: int) -> Tensor:
    """Random bytes, less the blocks with extreme scales: subnormal and NaN arithmetic would distort the timing."""
    info = gllm_ext.formats()[format]
    pool = torch.randint(256, (1 << 15, info.block_bytes), dtype=torch.uint8)
    pool[pool == 128] = 129  # No quantizer writes a code of -128, and ik_llama.cpp's Q8_0 mishandles it.
    largest = QuantizedTensor.from_blocks(pool, format).dequantize().abs().amax(dim=1)
    pool = pool[(largest > 0.1) & (largest < 4)]
    if info.block_size == 1:
        return pool[torch.randint(len(pool), (columns,))].view(1, -1).repeat(rows, 1)
    return pool[torch.randint(len(pool), (rows * columns // info.block_size,))].view(rows, -1)


def random_weight(name: str, rows: int, columns: int) -> tuple[QuantizedTensor, int]:
    """With the bytes that it takes in a file. After a colon, a name may have a group size or "act-order"."""
    if name in GGML_FORMATS:
        blocks = random_blocks(name, rows, columns)
        return QuantizedTensor.from_blocks(blocks, name), blocks.nbytes
    format, _, variant = name.partition(":")
    if gllm_ext.formats()[format].writable:
        weight = gllm_ext.quantize(torch.randn(rows, columns), format)
        return weight, sum(part.nbytes for part in weight.to_parts().values())

    def words(*shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    bits, group = int(format[-1]), int(variant) if variant.isdigit() else 128
    parts = {
        "qweight": words(columns, rows // 8) if format == "awq4" else words(columns * bits // 32, rows),
        "qzeros": words(columns // group, rows * bits // 32),
        "scales": (torch.rand(columns // group, rows) + 1).half() / 100,
    }
    if variant == "act-order":
        parts["g_idx"] = (torch.randperm(columns) // group).int()
    return QuantizedTensor.from_parts(format, (rows, columns), **parts), sum(part.nbytes for part in parts.values())


@dataclass
class TorchWeights:
    """Like `GgmlWeights`, for whatever takes and gives tensors."""

    products: list[Callable[[Tensor], Tensor]]
    dtype: torch.dtype

    def multiplier(self, x: Tensor, copies: int) -> tuple[Callable[[], object], Callable[[], Tensor]]:
        x, products = x.to(self.dtype), self.products[:copies]

        def run() -> None:
            for product in products:
                product(x)

        return run, lambda: products[-1](x)


def ours(weight: QuantizedTensor, copies: int, precision: str) -> TorchWeights:
    def product(copy: QuantizedTensor) -> Callable[[Tensor], Tensor]:
        return lambda x: gllm_ext.linear(x, copy, precision=precision)

    return TorchWeights([product(weight.clone()) for _ in range(copies)], torch.float32)


def torch_bf16(rows: int, columns: int, total_bytes: int) -> TorchWeights:
    weight = torch.randn(rows, columns, dtype=torch.bfloat16)
    copies = -(-total_bytes // weight.nbytes)
    return TorchWeights([partial(F.linear, weight=weight.clone()) for _ in range(copies)], torch.bfloat16)


def torch_int4(rows: int, columns: int, total_bytes: int) -> TorchWeights:
    """With groups of 128 and bf16, which is its vectorized path."""
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (rows, columns), dtype=torch.int32), 1)
    scales = torch.rand(columns // 128, rows, 2).bfloat16()

    def product(codes: Tensor, scales: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, codes, 128, scales)

    copies = -(-total_bytes // packed.nbytes)
    return TorchWeights([product(packed.clone(), scales.clone()) for _ in range(copies)], torch.bfloat16)
