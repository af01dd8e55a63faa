"""Copies bytes from a file to a device, and checks the scales of blocks on the way."""

import mmap
from contextlib import suppress
from io import BufferedIOBase

import torch

from gllm_ext import _native
from gllm_ext._core.options import COMPUTE_DTYPES
from gllm_ext._formats.info import FormatInfo

_PINNED_BYTES = 1 << 26  # torch's pool of pinned memory rounds sizes up to a power of two.
_HUGE_PAGE = 1 << 21
_CHECKED_BYTES = 1 << 20  # Blocks are checked a piece at a time, while the read has left them in the cache.


class NonFiniteScaleError(Exception):
    """Its argument is the index of the block."""


class Staging:
    """Reads bytes into tensors on one device. A file that ends too soon is an EOFError.

    Files are read, not mapped: mapped pages stay resident, and a file that shrinks under a mapping kills the process.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self._scratch: mmap.mmap | None = None

    def device_for(self, dtype: torch.dtype) -> torch.device:
        """Apple's GPUs have no f64 or FP8 tensors, so those stay on the CPU until they are converted."""
        is_missing = self.device.type == "mps" and dtype.is_floating_point and dtype not in COMPUTE_DTYPES
        return torch.device("cpu") if is_missing else self.device

    def read(
        self, file: BufferedIOBase, count: int, dtype: torch.dtype, blocks_of: FormatInfo | None = None
    ) -> torch.Tensor:
        """If the bytes are blocks of a format, their scales must be finite."""
        values = torch.empty(count, dtype=dtype, device=self.device_for(dtype))
        if values.is_cpu:
            _fill(values.view(torch.uint8), file, blocks_of)
        else:
            _fill_through_pinned(values.view(torch.uint8), file, blocks_of)
        return values

    def read_to_scratch(
        self, file: BufferedIOBase, nbytes: int, blocks_of: FormatInfo, first_byte: int = 0
    ) -> torch.Tensor:
        """Returns blocks that are valid only until the next call. On the CPU they may begin within a tensor."""
        if self.device.type != "cpu":
            return self.read(file, nbytes, torch.uint8, blocks_of)
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        if self._scratch is None or nbytes > len(self._scratch):
            # The buffer is mapped so that it goes back to the system. On the heap it would leave holes between weights.
            self._scratch = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # Not every system has huge pages, which save most page faults.
                self._scratch.madvise(mmap.MADV_HUGEPAGE)
        elif (used := nbytes + -nbytes % _HUGE_PAGE) < len(self._scratch):
            self._scratch.madvise(mmap.MADV_DONTNEED, used)  # The pages that are kept need not be zeroed again.
        blocks = torch.frombuffer(self._scratch, dtype=torch.uint8, count=nbytes)
        _fill(blocks, file, blocks_of, first_byte)
        return blocks


def _fill(buffer: torch.Tensor, file: BufferedIOBase, blocks_of: FormatInfo | None, first_byte: int = 0) -> None:
    length = max(len(buffer), 1) if blocks_of is None else _whole_blocks(_CHECKED_BYTES, blocks_of)
    memory = buffer.numpy().data
    for start, piece in zip(range(0, len(buffer), length), buffer.split(length), strict=False):
        if file.readinto(memory[start : start + length]) != len(piece):
            raise EOFError
        if blocks_of is not None and (block := _native.find_non_finite_scale(piece, blocks_of.name)) >= 0:
            raise NonFiniteScaleError((first_byte + start) // blocks_of.block_bytes + block)


def _fill_through_pinned(buffer: torch.Tensor, file: BufferedIOBase, blocks_of: FormatInfo | None) -> None:
    """Each piece travels while the next is read. torch hands a pinned block out again once its copy has ended."""
    length = _PINNED_BYTES if blocks_of is None else _whole_blocks(_PINNED_BYTES, blocks_of)
    for index, piece in enumerate(buffer.split(length)):
        pinned = torch.empty(len(piece), dtype=torch.uint8, device="cpu", pin_memory=buffer.is_cuda)
        _fill(pinned, file, blocks_of, index * length)
        piece.copy_(pinned, non_blocking=buffer.is_cuda)  # On MPS, torch may free the piece before the copy reads it.


def _whole_blocks(nbytes: int, format: FormatInfo) -> int:
    return nbytes - nbytes % format.block_bytes
