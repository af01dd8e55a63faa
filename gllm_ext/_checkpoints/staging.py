"""The way from a file to a device."""

import mmap
from io import BufferedIOBase

import torch

_PINNED_BYTES = 1 << 26  # a power of two, since torch's pool of pinned memory rounds sizes up to one


class Staging:
    """Reads bytes into tensors on one device. A file that ends too soon is an EOFError.

    Files are read, not mapped: mapped pages stay resident, and a file that shrinks under a mapping kills the process.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

    def read(self, file: BufferedIOBase, count: int, dtype: torch.dtype) -> torch.Tensor:
        values = torch.empty(count, dtype=dtype, device=self.device)
        if values.is_cpu:
            _fill(values.view(torch.uint8), file)
        else:
            _fill_through_pinned(values.view(torch.uint8), file)
        return values

    def read_briefly(self, file: BufferedIOBase, nbytes: int) -> torch.Tensor:
        """Bytes that last until the next call."""
        if self.device.type != "cpu":
            return self.read(file, nbytes, torch.uint8)
        if nbytes not in (0, len(self._scratch)):
            # Mapped, so that it goes back to the system: from the heap it would leave holes between the weights.
            self._scratch = torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        _fill(self._scratch[:nbytes], file)
        return self._scratch[:nbytes]


def _fill(buffer: torch.Tensor, file: BufferedIOBase) -> None:
    if file.readinto(buffer.numpy().data) != len(buffer):
        raise EOFError


def _fill_through_pinned(buffer: torch.Tensor, file: BufferedIOBase) -> None:
    """Each piece travels while the next is read. torch hands a pinned block out again once its copy has ended."""
    for piece in buffer.split(_PINNED_BYTES):
        pinned = torch.empty(len(piece), dtype=torch.uint8, device="cpu", pin_memory=buffer.is_cuda)
        _fill(pinned, file)
        piece.copy_(pinned, non_blocking=True)
