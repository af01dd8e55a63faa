"""The processor's read bandwidth and int8 rate, measured by loops compiled for it."""

import ctypes
import mmap
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

# Streams for each thread, bytes prefetched ahead, and pages prefetched at once. The best differs between processors.
READ_PATTERNS = [
    *((1, 1024, 1), (1, 4096, 1), (2, 512, 1), (2, 1024, 1), (2, 2048, 1), (3, 768, 1), (4, 0, 1), (4, 512, 1)),
    *((8, 0, 1), (8, 512, 1), (2, 8192, 2), (2, 16384, 4), (1, 32768, 8)),
]


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def is_steady(rates: Sequence[float]) -> bool:
    """Tells whether a ceiling is fit to take a share of: the middle half of its samples must lie within a tenth."""
    low, high = np.percentile(rates, [25, 75])
    return bool(high <= 1.1 * low)


class Ceilings:
    def __init__(self, threads: int, buffer_bytes: int) -> None:
        self._threads = threads
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "ceilings.so")
            flags = ["-O2", native, "-fopenmp", "-shared", "-fPIC"]
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, Path(__file__).with_suffix(".cpp"), "-o", library], check=True
            )
            self._library = ctypes.CDLL(str(library))
        self._library.int8_instruction.restype = ctypes.c_char_p
        self._library.multiply_bytes.restype = ctypes.c_double
        self.int8_instruction: str = self._library.int8_instruction().decode()

        memory = mmap.mmap(-1, buffer_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._buffer = np.frombuffer(memory, np.uint8)
        self._buffer[:] = 1
        trials = [[self._read_seconds(pattern) for pattern in READ_PATTERNS] for _ in range(9)]
        self._pattern = READ_PATTERNS[int(np.median(trials, axis=0).argmin())]

    def read_rate(self) -> float:
        """Bytes a second."""
        return self._buffer.size / self._read_seconds(self._pattern)

    def _read_seconds(self, pattern: tuple[int, int, int]) -> float:
        where = ctypes.c_void_p(self._buffer.ctypes.data), ctypes.c_int64(self._buffer.size)
        return seconds(lambda: self._library.read_lines(*where, *pattern, self._threads))

    def int8_rate(self) -> float:
        """Operations a second, a multiply-add being two."""
        start = time.perf_counter()
        operations: float = self._library.multiply_bytes(ctypes.c_int64(5_000_000), self._threads)
        return operations / (time.perf_counter() - start)
