"""Allocation for the CPU kernels.

Touching fresh pages costs as much as a cheap kernel's whole work. So large results ask for huge
pages, and each calling thread keeps one block of scratch memory from call to call.
"""

import contextlib
import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
"""Stands for bfloat16, which NumPy lacks, in the arrays that kernels take."""

KEEP_BYTES = 128 << 20
"""The most scratch memory that a thread keeps between calls."""

_LINE = 64
_HUGE = 2 << 20


def empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Every allocation goes through here, so that tests can fence it with guard pages."""
    return np.empty(shape, dtype)


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class _Kept(threading.local):
    block: np.ndarray | None = None
    start = 0  # the block's address


_kept = _Kept()


def release() -> None:
    """Free the scratch memory that this thread keeps."""
    _kept.block = None


class Scratch:
    """Uninitialised memory that lives until the end of a ``with`` block."""

    def __enter__(self) -> "Scratch":
        self._block, self._start, _kept.block = _kept.block, _kept.start, None
        self._used = -self._start % _LINE
        self._extra: list[np.ndarray] = []
        return self

    def take(self, size: int) -> int:
        """The address of ``size`` bytes."""
        at = self._used
        self._used += size + -size % _LINE
        if self._block is not None and self._used <= self._block.size:
            return self._start + at
        padding = _LINE if KEEP_BYTES else 0  # without a pool, end exactly where a guard page starts
        self._extra.append(empty((size + padding,), np.uint8))
        start = address(self._extra[-1])
        return start + (-start % _LINE if padding else 0)

    def array(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(self.take(size)))

    def __exit__(self, *_: object) -> None:
        grow = self._extra and self._used <= KEEP_BYTES
        self._extra.clear()
        if grow:
            self._block = None
            self._block = empty((self._used + _LINE,), np.uint8)
            self._start = address(self._block)
        _kept.block, _kept.start = self._block, self._start


_madvise = None
if sys.platform == "linux":
    with contextlib.suppress(OSError, AttributeError):
        _advice = mmap.MADV_HUGEPAGE
        _madvise = ctypes.CDLL(None).madvise
        _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def prefer_huge_pages(array: np.ndarray) -> None:
    """Do for another library's fresh, dense array what NumPy does for its own."""
    if array.nbytes >= 2 * _HUGE and _madvise is not None:
        start = address(array)
        skipped = -start % mmap.PAGESIZE
        _madvise(start + skipped, array.nbytes - skipped, _advice)
