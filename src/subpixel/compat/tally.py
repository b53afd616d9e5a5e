"""What the patch has done: calls and time of each replacement, and what stayed with the original."""

import collections
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_lock = threading.Lock()
_served: dict[str, list[float]] = {}
_left: collections.Counter[tuple[str, str]] = collections.Counter()


def counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, with its calls and their time in the report under ``name``."""
    row = _served.setdefault(name, [0, 0.0])

    @functools.wraps(function)
    def counting(*args: Any, **kwargs: Any) -> Any:
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
            return function(*args, **kwargs)
        start = time.perf_counter()
        result = function(*args, **kwargs)
        with _lock:
            row[0] += 1
            row[1] += time.perf_counter() - start
        return result

    return counting


def left(name: str, why: str) -> None:
    """Note that ``name`` stays with the original. ``why`` is a phrase, such as "its compiled module works"."""
    with _lock:
        _left[name, why] += 1
