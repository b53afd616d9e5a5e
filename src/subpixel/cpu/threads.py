"""Run a native function on several threads.

PyTorch's OpenMP workers spin after each of its operators, so a pool of our own would fight them
for the cores. Calls on tensors therefore borrow that team where it is GNU OpenMP's interface. NumPy
callers, other runtimes and forked children (in which that team is dead) use a private pool.
Numba's own ``parallel=True`` is no choice: its layers either kill forked children or abort on
concurrent calls.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from subpixel import settings


class _Host(threading.local):
    count: int | None = None
    library = ""


_host = _Host()
_forked = False


def use_host(count: int, library: str) -> None:
    """This thread's next kernels serve a framework with ``count`` threads, loaded from ``library``."""
    _host.count, _host.library = count, library


def use_own() -> None:
    """This thread's next kernels serve NumPy."""
    _host.count = None


def count() -> int:
    return settings.num_threads(_host.count)


class Team(NamedTuple):
    parallel: Any
    thread_number: int  # the address of omp_get_thread_num


def team() -> Team | None:
    """The host's team, if it is to be used."""
    return _team(_host.library) if _host.count == count() and not _forked else None


def run(function: Callable[[Any], None], data: Any, workers: int, team: Team | None) -> None:
    """Call ``function(data)`` on at least ``workers`` threads, or fewer if they finish its tasks."""
    if team is not None:
        team.parallel(function, data, _host.count, 0)  # the whole team: another size would rebuild it
        return
    helpers = []
    try:
        for _ in range(workers - 1):
            helpers.append(_pool().submit(function, data))
    except RuntimeError:  # no new thread to be had, as at exit: this one does the tasks
        pass
    finally:
        try:
            function(data)
        finally:
            _join(helpers)


def _join(helpers: list[Any]) -> None:
    """Wait even through Ctrl-C: the helpers write to memory that the caller is about to free."""
    interrupt = None
    while helpers:
        try:
            if not helpers[-1].cancel():
                helpers[-1].result()
            helpers.pop()
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt is not None:
        raise interrupt


@functools.cache
def _team(library: str) -> Team | None:
    try:
        runtime = ctypes.CDLL(library)
        parallel, number = runtime.GOMP_parallel, runtime.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return Team(parallel, ctypes.cast(number, ctypes.c_void_p).value or 0)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(settings.MAX_THREADS, "subpixel")


def _after_fork() -> None:
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
