"""Run a native function on several threads.

PyTorch's OpenMP workers spin after each of its operators, so a pool of our own would fight them
for the cores. Calls on tensors therefore borrow that team where it is GNU OpenMP's interface. NumPy and
JAX, other runtimes and forked children (in which that team is dead) use a private pool.
Numba's own ``parallel=True`` is no choice: its layers either kill forked children or abort on
concurrent calls.
"""

import contextlib
import ctypes
import functools
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

from subpixel import settings

_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


class _Host(threading.local):
    count: int | None = None
    library = ""


_host = _Host()


def use_host(count: int, library: str) -> None:
    """This thread's next kernels serve a framework with ``count`` threads, loaded from ``library``."""
    _host.count, _host.library = count, library


def use_own(framework: str) -> None:
    """This thread's next kernels serve a framework that has no team to lend.

    Each has a pool of its own, as new threads inherit the way in which XLA's flush tiny numbers to zero.
    """
    _host.count, _host.library = None, framework


def count() -> int:
    return settings.num_threads(_host.count)


class Team(NamedTuple):
    parallel: Any
    thread_number: int  # the address of omp_get_thread_num


def team() -> Team | None:
    """The host's team, if it is to be used."""
    return _team(_host.library, os.getpid()) if _host.count == count() else None


def run(entry: Any, words: Any, workers: int, team: Team | None) -> None:
    """Call a kernel's ``entry`` on at least ``workers`` threads, or fewer if they finish its tasks.

    The caller waits for the helpers inside the native call, which no signal handler can cut short: they
    write to memory that an exception would free. One that comes after the last task touches only ``words``.
    """
    address = words.buffer_info()[0]
    if team is not None:
        team.parallel(entry, address, _host.count, 0)  # the whole team: another size would rebuild it
        return
    try:
        calls, helpers = _pool(_host.library, os.getpid())
        while len(helpers) < workers - 1:
            helper = threading.Thread(target=_help, args=(calls,), name="subpixel", daemon=True)
            helper.start()
            helpers.append(helper)
        for _ in range(workers - 1):
            calls.put((entry, words))
    except RuntimeError:  # no new thread to be had, as at exit: this one does the tasks
        pass
    finally:
        entry(address + 1)  # an odd address marks the thread that waits


def _help(calls: "queue.SimpleQueue[Any]") -> None:
    while True:
        entry, words = calls.get()
        entry(words.buffer_info()[0])


@functools.cache
def yielding() -> int:
    """The address of the function with which a waiting thread gives up its core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _team(library: str, process: int) -> Team | None:
    if process != settings.IMPORTED_BY or _forked_before_import():
        return None
    try:
        runtime = ctypes.CDLL(library)
        parallel, number = runtime.GOMP_parallel, runtime.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return Team(parallel, ctypes.cast(number, ctypes.c_void_p).value or 0)


def _forked_before_import() -> bool:
    with contextlib.suppress(OSError):  # field 9; the second is a name, which may hold spaces
        return bool(
            int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
        )
    return False


@functools.cache
def _pool(framework: str, process: int) -> tuple["queue.SimpleQueue[Any]", list[threading.Thread]]:
    """Not a ``ThreadPoolExecutor``, whose locks an exception from a signal handler can leave held."""
    return queue.SimpleQueue(), []
