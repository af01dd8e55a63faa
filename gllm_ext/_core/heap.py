"""Gives freed memory back to the system."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda spare: 0)


def trim_heap() -> None:
    """glibc keeps what was freed between objects that live on, even if it cannot reuse it, unless it is asked."""
    _malloc_trim(0)
