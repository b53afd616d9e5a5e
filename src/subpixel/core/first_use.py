"""Do what a first call needs (importing, compiling, loading) on a thread of its own, one job at a time.

None of that survives being cut short or entered twice. Signal handlers run on the main thread, which here
only waits: so Ctrl-C leaves the job to finish, and a handler that calls us waits its turn. A fork and the
end of the process wait for the job too.
"""

import atexit
import functools
import importlib
import logging  # noqa: F401  # Jobs log. Imported first, it takes its lock for a fork only after they end.
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_lock: Any = threading.RLock()


def run(job: Callable[..., T], *arguments: Any) -> T:
    """Return ``job(*arguments)``, or raise what it raises."""
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def work() -> None:
        with _lock:
            try:
                outcomes.put((job(*arguments), None))
            except BaseException as error:
                outcomes.put((None, error))

    if _lock._is_owned() or sys.is_finalizing():
        return job(*arguments)
    thread = threading.Thread(target=work, name="subpixel first use", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # There is no new thread to be had, as at exit.
        work()
    result, error = outcomes.get()
    if thread.ident is not None:
        thread.join()
    if error is not None:
        raise error
    return result


@functools.cache
def module(name: str) -> Any:
    """Return the module of this name, imported if need be."""
    return run(importlib.import_module, name)


@atexit.register
def _wait() -> None:
    with _lock:
        pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit
    )
