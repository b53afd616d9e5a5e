"""Allocation for the CPU kernels.

Touching fresh pages costs as much as a cheap kernel's whole work. So large results ask for huge
pages, and each calling thread keeps one block of scratch memory from call to call.
"""

import contextlib
import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
"""Stands for bfloat16, which NumPy lacks, in the arrays that kernels take."""

KEEP_BYTES = 128 << 20
"""The most scratch memory that a thread keeps between calls."""

HUGE = 4 << 20
"""From this size on, a result asks for huge pages."""

MADE_UP = 0x50 << 56
"""The addresses of stand-ins start here, far above any real one."""

_LINE = 64
_EVERYTHING: Any = memoryview((ctypes.c_char * (sys.maxsize - _LINE)).from_address(_LINE))  # all addresses
_HEADER, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


class StandIn(np.ndarray):
    """An array at a made-up address, for planning. It must never be read, not even for a traceback."""

    def __repr__(self) -> str:
        return f"StandIn({self.shape}, {self.dtype})"

    __str__ = __repr__


def empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Every allocation goes through here, so that tests can fence it with guard pages."""
    return np.empty(shape, dtype)


def address(array: np.ndarray) -> int:
    """Reads the pointer that follows the object's header, as NumPy's C API does: ``.ctypes`` is slow."""
    return _word_at(id(array) + _HEADER).value


def borrowed(
    start: int, shape: Sequence[int], dtype: np.dtype, strides: Sequence[int] | None = None
) -> np.ndarray:
    """An array over memory that the caller keeps alive."""
    if 0 in shape:  # there may be no address
        return np.empty(shape, dtype)
    return (np.ndarray if start < MADE_UP else StandIn)(shape, dtype, _EVERYTHING, start - _LINE, strides)


def unaliased(count: int) -> int:
    """Round a row's length up to an odd number of cache lines, so that a column spreads over cache sets."""
    return (count + -count % 16) | 16


class Scratch:
    """One thread's scratch memory. What is taken inside a ``with`` block lives until its end."""

    def __init__(self) -> None:
        self._block: np.ndarray | None = None
        self._start = self._size = self._used = self._wanted = 0
        self._marks: list[tuple[int, int]] = []
        self._extra: list[np.ndarray] = []  # what did not fit in the block

    def __enter__(self) -> "Scratch":
        self._marks.append((self._used, len(self._extra)))
        return self

    def take(self, size: int) -> int:
        """The address of ``size`` uninitialised bytes."""
        at = self._used
        self._used = end = at + size + -size % _LINE
        if end <= self._size or size == 0:
            return self._start + at
        self._wanted = max(self._wanted, end)
        padding = _LINE if KEEP_BYTES else 0  # without a pool, end exactly where a guard page starts
        self._extra.append(empty((size + padding,), np.uint8))
        start = address(self._extra[-1])
        return start + (-start % _LINE if padding else 0)

    def __exit__(self, *_: object) -> None:
        self._used, kept = self._marks.pop()
        if self._wanted:
            del self._extra[kept:]
            if not self._marks:
                self._grow()

    def _grow(self) -> None:
        size, self._wanted = self._wanted, 0
        if size <= KEEP_BYTES:
            self._block, self._size = None, 0
            block = empty((size + _LINE,), np.uint8)
            # All at once, since a signal handler that calls us may have grown it meanwhile.
            self._block, self._start, self._size = block, -(-address(block) // _LINE) * _LINE, size


class _Local(threading.local):
    def __init__(self) -> None:
        self.scratch = Scratch()


_local = _Local()
_idle: list[Scratch] = []


def scratch() -> Scratch:
    return _local.scratch


@contextlib.contextmanager
def lent_scratch() -> Iterator[None]:
    """For a thread that Python did not start, which loses its own scratch memory after every call."""
    own = _local.scratch
    with contextlib.suppress(IndexError):
        _local.scratch = _idle.pop()
    try:
        yield
    finally:
        _idle.append(_local.scratch)
        _local.scratch = Scratch() if own is _local.scratch else own


def release() -> None:
    """Free the scratch memory that this thread keeps, and any that is not lent."""
    _local.scratch = Scratch()
    _idle.clear()


_madvise = None
if sys.platform == "linux":
    with contextlib.suppress(OSError, AttributeError):
        _advice = mmap.MADV_HUGEPAGE
        _madvise = ctypes.CDLL(None).madvise
        _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def prefer_huge_pages(result: np.ndarray) -> None:
    """Do for another library's fresh memory what NumPy does for its own."""
    if _madvise is not None and min(result.strides) >= 0:
        skipped = -address(result) % mmap.PAGESIZE
        _madvise(address(result) + skipped, result.nbytes - skipped, _advice)
