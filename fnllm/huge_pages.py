"""Host memory in Linux's huge pages, which a CPU reads faster and faults in sooner."""

import ctypes
import math
import mmap
import sys
import weakref
from collections.abc import Callable

import numpy as np

Zeros = Callable[[tuple[int, ...], np.dtype], np.ndarray]

_ALIGNMENT = 64  # XLA copies an array that has less.


def allocator(size: int) -> Zeros:
    """Allocates from one block until it is full. An array gives its pages back when it is freed."""
    block = np.zeros(size, np.uint8)  # NumPy asks for huge pages.

    def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nonlocal block
        start, length = -block.ctypes.data % _ALIGNMENT, math.prod(shape) * dtype.itemsize
        if start + length > len(block):
            return np.zeros(shape, dtype)
        span, block = block[start : start + length], block[start + length :]
        own = np.frombuffer(span.data, dtype)  # A view of `span` would hold only the block.
        weakref.finalize(own, _discard, span).atexit = False
        return own.reshape(shape)

    return zeros


def clear(buffer: np.ndarray) -> None:
    """Zeroes a buffer without writing to it, so that its pages take no memory until used."""
    for part in _discard(buffer.reshape(-1).view(np.uint8)):
        if part.any():  # Memory that is new from the OS is zero already.
            part.fill(0)


def _discard(span: np.ndarray) -> tuple[np.ndarray, ...]:
    """Frees a span's whole pages, which come back huge and zeroed. Returns the other bytes."""
    start = min(-span.ctypes.data % mmap.PAGESIZE, span.size)
    head, pages, tail = np.split(span, [start, span.size - (span.size - start) % mmap.PAGESIZE])
    if sys.platform == "linux":
        madvise, place = ctypes.CDLL(None).madvise, (pages.ctypes, ctypes.c_size_t(pages.size))
        madvise(*place, mmap.MADV_HUGEPAGE)
        if madvise(*place, mmap.MADV_DONTNEED) == 0:
            return head, tail
    return (span,)
