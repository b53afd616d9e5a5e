"""Counts the calls and the time of each replacement, and what stays with the original.

Importing this needs no framework. ``torch.compile`` traces the wrappers, but never sees the counters.
"""

import copy
import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from subpixel.compat.report import Left, Replaced, Report
from subpixel.frameworks.adapters import is_concrete

F = TypeVar("F", bound=Callable[..., Any])
Mark = tuple[float, float, int]  # the clock, the seconds that this thread has booked, the kernels loaded

MOST_REASONS = 8  # for one name. A refusal may quote shapes, so there is no end to them
LONGEST_REASON = 200


@dataclasses.dataclass
class _Books:
    start: float | None = None
    end: float | None = None
    replaced: dict[str, Replaced] = dataclasses.field(default_factory=dict)
    left: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)  # a signal handler may report

    def row(self, name: str) -> Replaced:
        return self.replaced.get(name) or self.replaced.setdefault(name, Replaced(name))


class _Thread(threading.local):
    booked = 0.0


_books, _thread = _Books(), _Thread()


def start() -> None:
    global _books
    _books = _Books(time.perf_counter())


def stop() -> None:
    if _books.end is None:
        _books.end = time.perf_counter()


def report() -> Report:
    books = _books
    with books.lock:
        replaced = [copy.copy(row) for row in books.replaced.values()]
        kept = [Left(name, *reason) for name, reasons in books.left.items() for reason in reasons.items()]
    seconds = 0.0 if books.start is None else (books.end or time.perf_counter()) - books.start
    for row in replaced:
        row.share = (row.forward + row.backward + row.warm_up) / seconds if seconds else 0.0
    replaced.sort(key=lambda row: (-row.share, row.name))
    return Report(seconds, replaced, sorted(kept, key=lambda row: (-row.calls, row.name)))


def counted(name: str, function: Callable[..., Any], *, may_decline: bool = False) -> Callable[..., Any]:
    """``function``, with its calls and their time, backward passes too, in the report under ``name``.

    A call that raises is not counted, nor with ``may_decline`` one that returns None.
    """
    with _books.lock:
        _books.row(name)

    @functools.wraps(function)
    def counting(*args: Any, **kwargs: Any) -> Any:
        if not is_concrete():
            result = function(*args, **kwargs)
            if result is not None or not may_decline:
                _compiled(name)
            return result
        mark = _mark()
        result = function(*args, **kwargs)
        if result is not None or not may_decline:
            _called(name, mark, (*args, *kwargs.values()), result)
        return result

    # Profilers and torch.compile's limit on recompiling go by the code object.
    counting.__code__ = counting.__code__.replace(co_name=name)  # type: ignore[attr-defined]
    return counting


def _untraced(function: F) -> F:
    """``torch.compiler.assume_constant_result``, which would import the compiler: run it while tracing."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _is_traced() -> bool:
    """True in an ``_untraced`` function only if the compiler has ignored the mark."""
    torch = sys.modules.get("torch")
    return hasattr(torch, "compiler") and torch.compiler.is_dynamo_compiling()  # type: ignore[union-attr]


@_untraced
def left(name: str, why: str, calls: int = 0) -> bool:
    """Note that ``name``, or some calls of it, stay with the original. ``why`` is a phrase."""
    if not _is_traced() and _books.end is None:
        with _books.lock:
            reasons, why = _books.left.setdefault(name, {}), " ".join(why.split())[:LONGEST_REASON]
            if why not in reasons and len(reasons) >= MOST_REASONS:
                why = "further reasons"
            reasons[why] = reasons.get(why, 0) + calls
    return True


@_untraced
def _compiled(name: str) -> bool:
    if not _is_traced() and _books.end is None:
        _books.row(name).compiled = True
    return True


def _mark() -> Mark:
    return time.perf_counter(), _thread.booked, _kernels()


def _kernels() -> int:
    return len(getattr(sys.modules.get("subpixel.cpu.native"), "_loaded", ()))


def _book(name: str, mark: Mark, phase: str, calls: int = 0, queued: int = 0) -> None:
    """Add the time since ``mark``, less what calls within it have booked for themselves."""
    seconds = time.perf_counter() - mark[0] - (_thread.booked - mark[1])
    _thread.booked += seconds
    if _books.end is None:
        with _books.lock:
            row = _books.row(name)
            vars(row)[phase if _kernels() == mark[2] else "warm_up"] += seconds
            row.calls += calls
            row.gpu_calls += queued


def _called(name: str, mark: Mark, arguments: Iterable[Any], result: Any) -> None:
    if not is_concrete():  # after a break in its graph, the compiler tries each function that is called
        return
    tensors = _tensors(arguments)
    nodes = [node for tensor in _tensors([result]) if (node := tensor.grad_fn) is not None]
    if nodes and _books.end is None:
        _time_backward(name, nodes, {None, *[tensor.grad_fn for tensor in tensors]})
    _book(name, mark, "forward", 1, bool(tensors) and not (tensors[0].is_cpu or tensors[0].is_meta))


def _tensors(values: Iterable[Any]) -> list[Any]:
    kind = getattr(sys.modules.get("torch"), "Tensor", ())
    flat = [item for value in values for item in (value if isinstance(value, (list, tuple)) else [value])]
    return [item for item in flat if isinstance(item, kind)]


def _time_backward(name: str, nodes: list[Any], seen: set[Any]) -> None:
    """Put a clock around each of autograd's nodes, from ``nodes`` back to those ``seen``."""
    marks: list[Mark] = []

    def before(_: Any) -> None:
        if is_concrete():
            marks[:] = [_mark()]

    def after(*_: Any) -> None:
        if is_concrete() and marks:
            _book(name, marks[0], "backward")

    while nodes:
        node = nodes.pop()
        if node not in seen and (edges := node.next_functions):  # a leaf's node has none
            seen.add(node)
            node.register_prehook(before)
            node.register_hook(after)
            nodes += [source for source, _ in edges]


def _start_in_child() -> None:
    global _books
    _books = _Books(
        _books.start and time.perf_counter(),
        _books.end and time.perf_counter(),
        {name: Replaced(name) for name in _books.replaced},
    )


if hasattr(os, "register_at_fork"):  # the parent's calls are not the child's, and its lock may be held
    os.register_at_fork(after_in_child=_start_in_child)
