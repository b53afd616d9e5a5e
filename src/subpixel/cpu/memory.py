"""Allocation for the CPU kernels.

Touching fresh pages costs as much as a cheap kernel's whole work. So large results ask for huge
pages, and each calling thread keeps one block of scratch memory from call to call.
"""

import contextlib
import ctypes
import itertools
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
    """Allocate an array. All allocations come here, so that tests can fence it with guard pages."""
    return np.empty(shape, dtype)


def address(array: np.ndarray) -> int:
    """Read the pointer that follows the object's header, as NumPy's C API does: ``.ctypes`` is slow."""
    return _word_at(id(array) + _HEADER).value


def borrowed(
    start: int, shape: Sequence[int], dtype: np.dtype, strides: Sequence[int] | None = None
) -> np.ndarray:
    """Return an array over memory that the caller keeps alive."""
    if 0 in shape:  # there may be no address
        return np.empty(shape, dtype)
    return (np.ndarray if start < MADE_UP else StandIn)(shape, dtype, _EVERYTHING, start - _LINE, strides)


def unaliased(count: int) -> int:
    """Round a row's length up to an odd number of cache lines, so that a column spreads over cache sets."""
    return (count + -count % 16) | 16


class Blocks:
    """Some blocks of scratch memory, laid end to end on cache lines."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        *self.offsets, self.total = itertools.accumulate([size + -size % _LINE for size in sizes], initial=0)
        self.latest = [-1]  # their addresses in the kept memory, when they were last taken


class Scratch:
    """One thread's scratch memory, which is a stack: to give blocks back, restore ``used``."""

    def __init__(self) -> None:
        self.used = self._wanted = 0
        self._kept: tuple[object, int, int] = None, 0, 0  # an array, its first cache line and its size

    def take(self, blocks: Blocks) -> tuple[object, list[int]]:
        """Return the owner of some uninitialised memory, which the caller must hold, and the addresses."""
        at = self.used
        self.used = end = at + blocks.total
        owner, start, size = self._kept
        if end > size and end <= KEEP_BYTES:
            self._wanted = max(self._wanted, end)
        if self._wanted > size and not at:
            self._kept, owner = (None, 0, 0), None
            owner, start, size = self._kept = *_allocated(self._wanted), self._wanted
        if end <= size:
            if (addresses := blocks.latest)[0] != start + at:
                addresses = blocks.latest = [start + at + offset for offset in blocks.offsets]
            return owner, addresses
        each = [*map(_allocated, blocks.sizes)]
        return each, [start for _, start in each]

    def peek(self, blocks: Blocks) -> tuple[object, list[int]] | None:
        """Return what `take` gave before, if that is free. It stays so, and serves only one native call."""
        owner, start, size = self._kept
        is_free = (addresses := blocks.latest)[0] == start and not self.used and blocks.total <= size
        return (owner, addresses) if is_free else None


def _allocated(size: int) -> tuple[object, int]:
    """Return an array and the address of ``size`` bytes in it."""
    padding = _LINE if KEEP_BYTES else 0  # Without a pool, it ends exactly where a test's guard page starts.
    start = address(block := empty((size + padding,), np.uint8))
    return block, start + (-start % _LINE if padding else 0)


class _Local(threading.local):
    def __init__(self) -> None:
        self.scratch = Scratch()


local = _Local()
_idle: list[Scratch] = []


@contextlib.contextmanager
def lent_scratch() -> Iterator[None]:
    """Lend scratch memory to a thread that Python did not start, which loses its own after every call."""
    own = local.scratch
    with contextlib.suppress(IndexError):
        local.scratch = _idle.pop()
    try:
        yield
    finally:
        _idle.append(local.scratch)
        local.scratch = Scratch() if own is local.scratch else own


def release() -> None:
    """Free the scratch memory that this thread keeps, and any that is not lent."""
    local.scratch = Scratch()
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
