"""Moves a few numbers to the device and back, so that the host need not wait. It has the names of CUDA's `streams`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gllm_ext._backends.metal.dispatch import check_dense, launch, run
from gllm_ext._backends.metal.rows import ELEMENTWISE

_UPLOAD_WORDS = 512  # Metal passes at most 4 KiB by value.


def upload(values: Sequence[Any], out: Tensor) -> Tensor:
    """`out` is contiguous, and holds int64 or f32."""
    words = torch.tensor(values, dtype=out.dtype, device="cpu")
    check_dense(out, "out", out.dtype, *words.shape)
    if out.dtype != torch.int64:
        bits = uploaded(words.view(torch.int32).tolist(), torch.int32, out.device)
        return out.copy_(bits.view(torch.float32))
    for part, own in zip(words.view(-1).split(_UPLOAD_WORDS), out.view(-1).split(_UPLOAD_WORDS), strict=True):
        run(launch(ELEMENTWISE, "upload", (own,), [part.tolist()], (len(own), 1, 1)))
    return out


def uploaded(values: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return upload(values, torch.empty(len(values), dtype=torch.int64, device=device)).to(dtype)


class Download:
    """Copies a tensor as it will be at this point of the stream. Waiting for it does not wait for later work."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._copy.copy_(tensor, non_blocking=True)
        self._event = torch.mps.Event()
        self._event.record()
        self._is_done = False

    def wait(self) -> Any:
        self._event.synchronize()
        self._is_done = True
        return self._copy.tolist()

    def __del__(self) -> None:
        # The GPU writes straight into the copy, and torch does not keep that alive for it.
        if not getattr(self, "_is_done", True):
            self._event.synchronize()


def fill_uniform(out: Tensor) -> None:
    out.uniform_()
