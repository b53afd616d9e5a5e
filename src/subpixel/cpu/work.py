"""Launch kernels: at once, or recorded for calls that differ only in where their arrays are."""

import array
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from subpixel.cpu import memory, native, threads
from subpixel.cpu.records import COUNTER_WORDS, Header, fields

_THREAD_NUMBER, _PRIVATE = Header._fields.index("thread_number"), Header._fields.index("private")
_STAND_IN, _SPAN = 0x5A << 56, 1 << 48  # no real address is this high, and no array this long


class Private:
    """Lays out the scratch memory of which each worker gets a copy."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        """The offset of ``size`` more bytes."""
        offset = self.size
        self.size += size + -size % 64
        return offset


class Launch(NamedTuple):
    entry: Any
    workers: int
    private: int  # bytes for all workers
    words: "array.array[int]"
    kinds: tuple[type, ...]  # of its records


def prepare(
    name: str,
    real: np.dtype,
    tasks: int,
    records: Sequence[Any],
    *,
    workers: int,
    private: int = 0,
    zeroed: int = 0,
    traits: Any = None,
) -> Launch:
    """A call of the kernel ``name(*records, task)`` for each task, in any order.

    Each worker has ``private`` bytes of scratch memory, of which the first ``zeroed`` start as zeros.
    """
    workers = min(workers, tasks) or 1
    words = [0, 0, 0, tasks, workers, 0, private, zeroed]
    for record in records:
        _append(words, record)
    packed = array.array("q", words)
    packed.frombytes(bytes(8 * COUNTER_WORDS * (workers + 2)))
    entry = native.kernel(name, real, traits, records)
    return Launch(entry, workers, workers * private, packed, tuple(map(type, records)))


def _append(words: list[int], record: Any) -> None:
    start = len(words)
    words += record
    for index in _nested(record.__class__):
        inner: list[int] = []
        _append(inner, record[index])
        words[start + index : start + index + 1] = inner


@functools.cache
def _nested(kind: Any) -> list[int]:
    """Where a record holds other records, last first."""
    return [at for at, field in enumerate(kind.__annotations__.values()) if hasattr(field, "_fields")][::-1]


@functools.cache
def _addresses(kinds: tuple[type, ...]) -> list[int]:
    """The words of a launch that these records declare as addresses."""
    words = enumerate((word for kind in kinds for word in fields(kind)), len(Header._fields))
    return [at for at, word in words if word is not int and "own" not in get_args(word)]


def _start(launch: Launch, words: "array.array[int]", private: int) -> None:
    words[_PRIVATE] = private
    if launch.workers == 1:
        launch.entry(words.buffer_info()[0])
        return
    team = threads.team()
    words[_THREAD_NUMBER] = 0 if team is None else team.thread_number
    threads.run(launch.entry, words, launch.workers, team)


def run(launch: Launch) -> None:
    with memory.scratch() as scratch:
        _start(launch, launch.words, scratch.take(launch.private))


class Program:
    """Launches prepared with stand-ins for the addresses of arrays and of scratch memory.

    Planning a small call takes longer than its kernels do, so it is done once a shape. A stand-in must
    never be read, and is replaced only in a field that its record declares as an address.
    """

    def __init__(self) -> None:
        self.plan: Any = None  # owns the tables that the records point to
        self._count = 0
        self._private = 0  # bytes for the workers, which each launch takes over from the one before
        self._sizes: list[int] = []
        self._steps: list[tuple[Launch, list[tuple[int, int, int]]]] = []

    @property
    def holdings(self) -> list[Any]:
        return [self.plan]

    def number(self) -> int:
        """The next of the addresses, or of the other integers, that the program is called with."""
        self._count += 1
        return _STAND_IN + _SPAN * (self._count - 1)

    def array(self, shape: Sequence[int], strides: Sequence[int] | None, dtype: np.dtype) -> np.ndarray:
        """The next of the arrays that the program is called with. These come before any scratch memory."""
        return memory.borrowed(self.number(), shape, dtype, strides)

    def take(self, size: int) -> int:
        self._sizes.append(size)
        return self.number()

    def run(self, launch: Launch) -> None:
        places = [(at, *divmod(launch.words[at] - _STAND_IN, _SPAN)) for at in _addresses(launch.kinds)]
        self._private = max(self._private, launch.private)
        self._steps.append((launch, [place for place in places if place[1] >= 0]))

    def apply(self, arrays: Sequence[np.ndarray]) -> "Done":
        addresses = [*map(memory.address, arrays)]
        self.replay(addresses)
        return self, addresses

    def replay(self, addresses: Sequence[int]) -> None:
        with memory.scratch() as scratch:
            addresses = [*addresses, *map(scratch.take, self._sizes)]
            private = scratch.take(self._private)
            for launch, patches in self._steps:
                words = launch.words[:]
                for at, slot, offset in patches:
                    words[at] = addresses[slot] + offset
                _start(launch, words, private)


Done = tuple[Program, list[int]]
"""What a forward pass returns if one program did all of it: that program and its arrays' addresses.

If those are the addresses of the result and the arguments themselves, no copy was involved, and the
program serves any call with the same options, threads, shapes, strides and dtypes.
"""
