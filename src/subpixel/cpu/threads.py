"""Run a native function on several threads.

PyTorch's OpenMP workers spin after each of its operators, so a pool of our own would fight them
for the cores. Calls on tensors therefore borrow that team, through GNU's interface or on Windows
Microsoft's. NumPy and JAX, other runtimes and forked children (in which that team is dead) use a
private pool.

Waking a thread takes as long as a small kernel. So a helper stays in native code for a fraction of a
millisecond after a launch, giving way to any other thread, and joins the caller's next one from there.
"""

import array
import contextlib
import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from subpixel import settings
from subpixel.core import first_use
from subpixel.cpu.records import Header, Post

_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process
_POST = Header._fields.index("post")
_CALLS, _WOKEN, _LEFT = map(Post._fields.index, ("calls", "woken", "left"))


class _Caller(threading.local):
    count: int | None = None
    library = ""


_caller = _Caller()


def borrow(count: int, library: str) -> None:
    """This thread's next kernels serve a framework with ``count`` threads, loaded from ``library``."""
    _caller.count, _caller.library = count, library


def use_own(framework: str) -> None:
    """This thread's next kernels serve a framework that has no team to lend.

    Each has a pool of its own, as new threads inherit the way in which XLA's flush tiny numbers to zero.
    """
    _caller.count, _caller.library = None, framework


def count() -> int:
    return settings.num_threads(_caller.count)


class Team(NamedTuple):
    """The entry points of PyTorch's OpenMP runtime."""

    parallel: Callable[[Any, int], object]  # calls an entry on every thread, with the address of its words
    thread_number: int  # the address of omp_get_thread_num


def team() -> Team | None:
    """Return the team of the calling framework, if it is to be used."""
    size, library = _caller.count, _caller.library  # read once, since a signal handler may make another call
    return _team(library, size, os.getpid()) if size and size == count() else None


def run(entry: Any, words: Any, workers: int, team: Team | None) -> None:
    """Call a kernel's ``entry`` on at least ``workers`` threads, or fewer if they finish its tasks.

    The caller waits for the helpers inside the native call, which no signal handler can cut short: they
    write to memory that an exception would free.
    """
    address = words.buffer_info()[0]
    if team is not None:
        team.parallel(entry, address)
        return
    calls, helpers, posts, serve = _pool(_caller.library, os.getpid())
    try:
        post = posts.pop()
    except IndexError:
        post = array.array("q", Post(_yielding()))
    words[_POST] = post.buffer_info()[0]
    post[_CALLS] += 1
    try:
        while len(helpers) < workers - 1:
            helper = threading.Thread(target=_help, args=(calls, serve), name="subpixel", daemon=True)
            helper.start()
            helpers.append(helper)
    except RuntimeError:  # no new thread to be had, as at exit: this one does the tasks
        pass
    for _ in range(workers - 1 - post[_WOKEN] + post[_LEFT]):
        calls.put(post)
        post[_WOKEN] += 1
    entry(address + 1)  # an odd address marks the caller
    posts.append(post)


def _help(calls: "queue.SimpleQueue[Any]", serve: Any) -> None:
    while True:
        post = calls.get()
        serve(post.buffer_info()[0])


def _yielding() -> int:
    """Return the address of the function with which a waiting thread gives up its core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    elif sys.platform == "darwin":  # There, sched_yield also drops the thread to the lowest priority.
        function = ctypes.CDLL(None).swtch
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _team(library: str, size: int, process: int) -> Team | None:
    if process != settings.IMPORTED_BY or (sys.platform == "linux" and _forked_before_import()):
        return None
    try:
        runtime = _loaded_runtime() if sys.platform == "win32" else ctypes.CDLL(library)
        fork = runtime["_vcomp_fork" if sys.platform == "win32" else "GOMP_parallel"]
        number = ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return None
    fork.restype = None
    # Either way the whole team runs, as another size would rebuild it.
    if sys.platform == "win32":  # whether to use the team, the count of arguments, the function, its argument
        fork.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        return Team(functools.partial(fork, 1, 1), number)
    fork.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return Team(lambda entry, words: fork(entry, words, size, 0), number)


def _loaded_runtime() -> ctypes.CDLL:
    """Find the OpenMP runtime by its name, since Windows looks for no symbol in a library's dependencies."""
    find = ctypes.CDLL("kernel32").GetModuleHandleW
    find.restype = ctypes.c_void_p
    for name in ("libiomp5md.dll", "vcomp140.dll"):
        if handle := find(name):
            return ctypes.CDLL(name, handle=handle)
    raise OSError("no OpenMP runtime is loaded")


def _forked_before_import() -> bool:
    with contextlib.suppress(OSError):  # field 9; the second is a name, which may hold spaces
        return bool(
            int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
        )
    return False


@functools.cache
def _pool(framework: str, process: int) -> tuple["queue.SimpleQueue[Any]", list[Any], list[Any], Any]:
    """Return the posts that want a helper, the threads, the posts not in use, and what the threads run.

    Not a ``ThreadPoolExecutor``, whose locks an exception from a signal handler can leave held.
    """
    native = first_use.module("subpixel.cpu.native")  # it needs NumPy
    return queue.SimpleQueue(), [], [], native.helper()
