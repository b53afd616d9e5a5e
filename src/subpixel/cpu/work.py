"""A launch: one kernel with its records, run for each of its tasks by some threads."""

import array
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from subpixel.cpu import memory, native, threads
from subpixel.cpu.records import COUNTER_WORDS, Header

_THREAD_NUMBER, PRIVATE = map(Header._fields.index, ("thread_number", "private"))


class Private:
    """Lays out the scratch memory of which each worker gets a copy."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        """Take ``size`` more bytes, and return their offset."""
        offset = self.size
        self.size += size + -size % 64
        return offset


class Launch(NamedTuple):
    """A compiled kernel with its records, which are flattened to 64-bit words."""

    name: str
    entry: Any
    tasks: int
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
    """Prepare a call of the kernel ``name(*records, task)`` for each task, in any order.

    Each worker has ``private`` bytes of scratch memory, of which the first ``zeroed`` start as zeros.
    """
    workers = min(workers, tasks) or 1
    words = [0, 0, 0, tasks, workers, 0, private, zeroed]
    for record in records:
        _append(words, record)
    packed = array.array("q", words)
    packed.frombytes(bytes(8 * COUNTER_WORDS * (workers + 2)))
    entry = native.kernel(name, real, traits, records)
    return Launch(
        name.removeprefix("subpixel."),
        entry,
        tasks,
        workers,
        workers * private,
        packed,
        tuple(map(type, records)),
    )


def _append(words: list[int], record: Any) -> None:
    start = len(words)
    words += record
    for index in _nested(record.__class__):
        inner: list[int] = []
        _append(inner, record[index])
        words[start + index : start + index + 1] = inner


@functools.cache
def _nested(kind: Any) -> list[int]:
    """List the places where a record holds other records, last first."""
    return [at for at, field in enumerate(kind.__annotations__.values()) if hasattr(field, "_fields")][::-1]


def start(launch: Launch, words: "array.array[int]", private: int) -> None:
    """Run a launch on ``words``, which are its own with real addresses, and on ``private`` memory."""
    words[PRIVATE] = private
    if launch.workers == 1:
        launch.entry(words.buffer_info()[0])
        return
    team = threads.team()
    words[_THREAD_NUMBER] = 0 if team is None else team.thread_number
    threads.run(launch.entry, words, launch.workers, team)


def run(launch: Launch) -> None:
    """Run a launch whose addresses are real, at once."""
    used = (scratch := memory.local.scratch).used
    try:
        _owner, (private,) = scratch.take(memory.Blocks([launch.private]))
        start(launch, launch.words, private)
    finally:
        scratch.used = used
