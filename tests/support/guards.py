"""Guard pages around everything that a CPU kernel is given or allocates.

A stray access then kills the process, so use this in a `support.worker`.
"""

import collections
import contextlib
import ctypes
import functools
import math
import mmap
from unittest import mock

import numpy as np

from subpixel.cpu import memory
from subpixel.cpu.program import Program
from support.peers import require_posix

byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds

GUARD = 16 << 20  # wide enough that an access a few rows or images astray cannot jump it
PROT_NONE = 0


@functools.cache
def _library():
    return ctypes.CDLL(None, use_errno=True)


def _protect(start, end, access):
    start -= start % mmap.PAGESIZE
    if _library().mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


class Fence:
    """Allocates flush against a guard page at the ``"start"`` or the ``"end"``, with every byte ``fill``.

    Bytes of 0xFF are NaN in all four float types.
    """

    def __init__(self, side, fill=0xFF):
        require_posix()
        self.side, self.fill = side, fill
        self.entries = collections.Counter()

    def empty(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        room = size + -size % mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD, flags=mmap.MAP_PRIVATE), np.uint8)
        pages[GUARD : GUARD + room] = self.fill
        start, end = byte_bounds(pages)
        _protect(start, start + GUARD, PROT_NONE)
        _protect(end - GUARD, end, PROT_NONE)
        return np.ndarray(shape, dtype, pages, GUARD if self.side == "start" else GUARD + room - size)

    def empty_like(self, array):
        """Fenced memory with the very strides of ``array``."""
        low, high = byte_bounds(array)
        block = self.empty((high - low,), np.uint8)
        return np.ndarray(array.shape, array.dtype, block, memory.address(array) - low, array.strides)

    def read_only_copy(self, array):
        copy = self.empty_like(array)
        copy[...] = array
        _protect(*byte_bounds(copy), mmap.PROT_READ)
        copy.flags.writeable = array.flags.writeable
        return copy

    @contextlib.contextmanager
    def around_kernels(self):
        """Move every kernel's operands and destinations behind this fence, and its scratch memory too."""
        memory.release()
        with (
            mock.patch.multiple(memory, empty=self.empty, KEEP_BYTES=0),
            mock.patch.object(Program, "run", self._moved(Program.run)),
        ):
            yield self

    def _moved(self, run):
        def moved(program, addresses, options=None):
            if not program.step:  # a branch, whose arrays have been moved
                return run(program, addresses, options)
            arrays = [
                memory.borrowed(address, like.shape, like.dtype, like.strides)
                for address, like in zip(addresses, program.parameters, strict=True)
            ]
            count = sum(program.step.wanted)
            outputs = [self.empty_like(array) if array.size else array for array in arrays[:count]]
            copies = [self.read_only_copy(array) if array.size else array for array in arrays[count:]]
            run(program, [*map(memory.address, outputs + copies)], options)
            self.entries["forward" if program.step.is_forward else "backward"] += 1
            for result, output in zip(arrays, outputs, strict=False):
                result[...] = output

        return moved


def stray(side, access):
    """Do what a faulty kernel would, to show that the fence is live."""
    array = Fence(side).read_only_copy(np.zeros(3, np.uint8))
    start, end = byte_bounds(array)
    if access == "write":
        ctypes.memset(start, 1, 1)
    else:
        ctypes.string_at(start - 1 if side == "start" else end, 1)
