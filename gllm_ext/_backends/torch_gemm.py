"""Multiplies with torch's GEMM, which is cuBLAS on CUDA, by floats or a weight dequantized in chunks of rows."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gllm_ext._core.options import ACTIVATION_FUNCTIONS, check_activation, check_dtype

CHUNK_BYTES = 32 << 20
_CHUNK_ROW_MULTIPLE = 128  # A chunk has whole tiles, both ours and cuBLAS's.
_MAX_SPLIT_K_OUTPUTS = 1 << 22  # More outputs give every SM of an H100 a whole tile of 128 by 256.

Chunks = Iterable[tuple[int, Tensor]]
"""Each item is a chunk's first row and its weights, which the next chunk overwrites."""


def dequantized_chunks(dequantize: Callable[[int, Tensor], None], rows: int, x: Tensor) -> Chunks:
    """Yields chunks in the type of `x`. `dequantize(first, chunk)` fills one."""
    columns = x.shape[-1]
    chunk_rows = max(1, CHUNK_BYTES // (columns * x.itemsize * _CHUNK_ROW_MULTIPLE)) * _CHUNK_ROW_MULTIPLE
    workspace = x.new_empty((min(chunk_rows, rows), columns))
    for first in range(0, rows, chunk_rows):
        chunk = workspace[: rows - first]
        dequantize(first, chunk)
        yield first, chunk


def gemv(a: Tensor, x: Tensor, out: Tensor) -> None:
    if x.numel():
        torch.mv(a.reshape(-1, len(x)), x, out=out.view(-1))
    else:  # torch.mv would leave `out` as it is.
        out.zero_()


def linear(x: Tensor, chunks: Chunks, bias: Tensor | None, activation: str | None, out: Tensor) -> None:
    """`x` and `out` are matrices, and `out` may have a smaller type."""
    check_activation(activation)
    if bias is not None:
        check_dtype(bias.dtype, "bias")
        if bias.device != x.device:
            raise ValueError(f"tensors must be on one device, but bias is on {bias.device}, not on {x.device}")
    # A sum beyond f16's range can come back into it through the bias or the activation.
    needs_f32 = x.dtype == torch.float16 and (activation is not None or (bias is not None and bias.dtype != x.dtype))
    # By default torch lets cuBLAS round the parts of a split K to the result's type, and bf16 is too short for that.
    needs_f32 = needs_f32 or (x.dtype == torch.bfloat16 and out.numel() <= _MAX_SPLIT_K_OUTPUTS)
    is_direct = not needs_f32 and out.dtype == x.dtype
    bias = None if bias is None else bias.to(torch.float32 if needs_f32 else x.dtype)

    for first, weights in chunks:
        outputs = slice(first, first + len(weights))
        destination = out[:, outputs] if is_direct else None
        if needs_f32:
            y = torch.mm(x, weights.T, out_dtype=torch.float32)
            y = y if bias is None else y.add_(bias[outputs])
        elif bias is None:
            y = torch.mm(x, weights.T, out=destination)
        else:
            y = torch.addmm(bias[outputs], x, weights.T, out=destination)
        if not is_direct or activation is not None:
            out[:, outputs] = y if activation is None else ACTIVATION_FUNCTIONS[activation](y)


def transposed_linear(
    x: Tensor, dequantize: Callable[[Tensor, Tensor], None], out: Tensor, dtype: torch.dtype = torch.float32
) -> None:
    """`x @ weight`, multiplied in `dtype` and summed in f32. `dequantize(rows, chunk)` fills a chunk."""
    chunk_rows = max(1, CHUNK_BYTES // (out.shape[1] * dtype.itemsize))
    workspace = x.new_empty((min(chunk_rows, x.shape[1]), out.shape[1]), dtype=dtype)
    acc = torch.zeros_like(out, dtype=torch.float32)
    for rows, part in zip(
        torch.arange(x.shape[1], device=x.device).split(chunk_rows), x.split(chunk_rows, 1), strict=True
    ):
        dequantize(rows, chunk := workspace[: len(rows)])
        if dtype == torch.float32:
            acc.addmm_(part.float(), chunk)
        else:
            acc += torch.mm(part, chunk, out_dtype=torch.float32)
    out.copy_(acc)
