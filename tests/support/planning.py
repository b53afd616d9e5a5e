"""Plan calls for any instruction set and number of threads, without compiling or running a kernel."""

import contextlib
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np

import subpixel as sp
from subpixel.core import cache
from subpixel.cpu import isa, memory, native, views, work


class Launch(NamedTuple):
    kernel: str  # as "module:function"
    workers: int
    private: int  # bytes of each worker


@contextlib.contextmanager
def planning(name, threads):
    """Yields the launches. Calls allocate all that they would, and return zeros."""
    launches = []

    def start(launch, words, private):
        launches.append(Launch(launch.entry, launch.workers, launch.private // launch.workers))

    def forget():
        cache.clear()
        memory.release()
        views._mover.cache_clear()

    with (
        mock.patch.object(isa, "current", lambda: isa.KNOWN[name]),
        mock.patch.object(native, "kernel", lambda kernel, *_: kernel.rpartition(".")[2]),
        mock.patch.object(native, "mover", lambda *_: 1),
        mock.patch.object(memory, "empty", np.zeros),
        mock.patch.object(work, "start", start),
        mock.patch("subpixel.cpu.program._is_alone", lambda _: False),
    ):
        forget()
        sp.set_num_threads(threads)
        try:
            yield launches
        finally:
            sp.set_num_threads(None)
            forget()


def python_steps(function):
    """How many lines of Python a call runs."""
    steps, before = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal steps
        steps += 1
        return count

    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(before)
    return steps
