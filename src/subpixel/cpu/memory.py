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
import types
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


def borrowed(start: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array over memory that something else keeps alive."""
    interface = {"data": (start, False), "shape": tuple(shape), "typestr": dtype.str, "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


class _Pool(threading.local):
    block: np.ndarray | None = None
    start = 0  # the block's first aligned address
    size = 0
    used = 0
    peak = 0
    depth = 0


_pool = _Pool()


def release() -> None:
    """Free the scratch memory that this thread keeps."""
    _pool.block, _pool.size = None, 0


class Scratch:
    """Uninitialised memory that lives until the end of a ``with`` block. Blocks may nest."""

    def __enter__(self) -> "Scratch":
        self._mark = _pool.used
        self._extra: list[np.ndarray] = []
        _pool.depth += 1
        return self

    def take(self, size: int) -> int:
        """The address of ``size`` bytes."""
        at = _pool.used
        _pool.used = end = at + size + -size % _LINE
        if end <= _pool.size or size == 0:
            return _pool.start + at
        _pool.peak = max(_pool.peak, end)
        padding = _LINE if KEEP_BYTES else 0  # without a pool, end exactly where a guard page starts
        self._extra.append(empty((size + padding,), np.uint8))
        start = address(self._extra[-1])
        return start + (-start % _LINE if padding else 0)

    def array(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return borrowed(self.take(math.prod(shape) * dtype.itemsize), shape, dtype)

    def __exit__(self, *_: object) -> None:
        self._extra.clear()
        _pool.used = self._mark
        _pool.depth -= 1
        if _pool.peak and _pool.depth == 0:
            size, _pool.peak = _pool.peak, 0
            if size <= KEEP_BYTES:
                release()
                _pool.block = empty((size + _LINE,), np.uint8)
                _pool.start, _pool.size = -(-address(_pool.block) // _LINE) * _LINE, size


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
