"""Counts the calls and the time of each replacement, and what stays with the original, for the report.

``torch.compile`` traces the wrappers, but never sees the counts.
"""

import copy
import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from subpixel.compat.hooks.errors import Declined, Function, with_own_code
from subpixel.compat.report import Left, Replaced, Report
from subpixel.frameworks.adapters import is_concrete

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.graph import Node

MOST_REASONS = 8  # for one name. A refusal may quote shapes, so there is no end to them
LONGEST_REASON = 200


@dataclasses.dataclass
class _Counts:
    """All that has been counted since ``patch()``. ``left`` has the calls for each name and reason."""

    start: float | None = None
    end: float | None = None
    replaced: dict[str, Replaced] = dataclasses.field(default_factory=dict)
    left: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    tallies: list[Left] = dataclasses.field(default_factory=list)
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)  # a signal handler may report

    def row(self, name: str) -> Replaced:
        return self.replaced.get(name) or self.replaced.setdefault(name, Replaced(name))


class _Thread(threading.local):
    """The seconds that this thread has added to the report."""

    recorded = 0.0


class _Timer(NamedTuple):
    """The readings at the start of a pass."""

    clock: float
    recorded: float
    kernels: int


_counts, _thread = _Counts(), _Thread()
listeners: list[Callable[[], None]] = []  # are called after each count, one thread at a time


def start() -> None:
    """Begin a new report."""
    global _counts
    _counts = _Counts(start=time.perf_counter())


def stop() -> None:
    """End the report: later calls are not counted."""
    if _counts.end is None:
        _counts.end = time.perf_counter()


def report() -> Report:
    """Return a copy of the counts, with the largest rows first."""
    counts = _counts
    with counts.lock:
        replaced = [copy.copy(row) for row in counts.replaced.values()]
        kept = [Left(name, *reason) for name, reasons in counts.left.items() for reason in reasons.items()]
        kept += [copy.copy(row) for row in counts.tallies if row.calls]
    seconds = 0.0 if counts.start is None else (counts.end or time.perf_counter()) - counts.start
    for row in replaced:
        row.share = (row.forward + row.backward + row.warm_up) / seconds if seconds else 0.0
    replaced.sort(key=lambda row: (-row.share, row.name))
    return Report(seconds, replaced=replaced, left=sorted(kept, key=lambda row: (-row.calls, row.name)))


def counted(name: str, function: Function) -> Function:
    """Wrap ``function`` so that the report has its calls and their time, backward too, under ``name``.

    A call that raises or declines is not counted.
    """
    with _counts.lock:
        _counts.row(name)

    @functools.wraps(function)
    def counting(*args: object, **kwargs: object) -> object:
        timer = _start_timer() if is_concrete() else None
        result = function(*args, **kwargs)
        if isinstance(result, Declined):
            return result
        if timer is None:
            _mark_compiled(name)
        else:
            _record_call(name, timer, (*args, *kwargs.values()), result)
        return result

    return with_own_code(counting, name)


def _untraced(function: Function) -> Function:
    """Have the compiler run a function while tracing, as ``assume_constant_result`` does by importing it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _is_counting() -> bool:
    """Say whether the report is open, and the compiler has not ignored ``_untraced``."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return not (compiler is not None and compiler.is_dynamo_compiling()) and _counts.end is None


@_untraced
def left(name: str, why: str, calls: int = 0) -> bool:
    """Note that ``name``, or some calls of it, stay with the original. ``why`` is a phrase."""
    if _is_counting():
        with _counts.lock:
            reasons, why = _counts.left.setdefault(name, {}), " ".join(why.split())[:LONGEST_REASON]
            if why not in reasons and len(reasons) >= MOST_REASONS:
                why = "further reasons"
            reasons[why] = reasons.get(why, 0) + calls
            for listener in listeners:
                listener()
    return True


def tally(name: str, why: str) -> Left:
    """Return a row to whose calls the caller adds, for calls that are too short to afford :func:`left`."""
    _counts.tallies.append(row := Left(name, why))
    return row


@_untraced
def _mark_compiled(name: str) -> bool:
    if _is_counting():
        _counts.row(name).compiled = True
    return True


def _start_timer() -> _Timer:
    return _Timer(clock=time.perf_counter(), recorded=_thread.recorded, kernels=_kernels())


def _kernels() -> int:
    """Count the CPU kernels that are loaded. A pass during which this grows is warm-up."""
    return len(getattr(sys.modules.get("subpixel.cpu.native"), "_loaded", ()))


def _record(name: str, timer: _Timer, phase: str, calls: int = 0, gpu_calls: int = 0) -> None:
    """Add the time since the timer started to a row, less what the calls within it have added to theirs."""
    seconds = time.perf_counter() - timer.clock - (_thread.recorded - timer.recorded)
    _thread.recorded += seconds
    if _counts.end is None:
        with _counts.lock:
            row = _counts.row(name)
            vars(row)[phase if _kernels() == timer.kernels else "warm_up"] += seconds
            row.calls += calls
            row.gpu_calls += gpu_calls
            for listener in listeners:
                listener()


def _record_call(name: str, timer: _Timer, arguments: Iterable[object], result: object) -> None:
    """Count a finished call, and arrange for its backward pass to be timed."""
    if not is_concrete():  # after a break in its graph, the compiler tries each function that is called
        return
    tensors = _tensors(arguments)
    nodes = [tensor.grad_fn for tensor in _tensors([result]) if tensor.grad_fn is not None]
    if nodes and _counts.end is None:
        _time_backward(name, [*nodes], {tensor.grad_fn for tensor in tensors})
    on_gpu = bool(tensors) and not (tensors[0].is_cpu or tensors[0].is_meta)
    _record(name, timer, "forward", calls=1, gpu_calls=on_gpu)


def _tensors(values: Iterable[object]) -> "list[Tensor]":
    """Pick the PyTorch tensors among the values, and in their lists and tuples."""
    kind = getattr(sys.modules.get("torch"), "Tensor", ())
    flat = [item for value in values for item in (value if isinstance(value, (list, tuple)) else [value])]
    return [item for item in flat if isinstance(item, kind)]


def _time_backward(name: str, nodes: "list[Node | None]", seen: "set[Node | None]") -> None:
    """Put a timer around each of autograd's nodes, from ``nodes`` back to those ``seen``."""
    timers: list[_Timer] = []

    def before(_: object) -> None:
        if is_concrete():
            timers[:] = [_start_timer()]

    def after(*_: object) -> None:
        if is_concrete() and timers:
            _record(name, timers[0], "backward")

    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen and (edges := node.next_functions):  # a leaf's has none
            seen.add(node)
            node.register_prehook(before)
            node.register_hook(after)
            nodes += [source for source, _ in edges]


def _start_in_child() -> None:
    """Count afresh after a fork: the parent's calls are not the child's, and its lock may be held."""
    global _counts
    now, rows = time.perf_counter(), {name: Replaced(name) for name in _counts.replaced}
    for row in _counts.tallies:
        row.calls = 0
    _counts = _Counts(_counts.start and now, _counts.end and now, replaced=rows, tallies=_counts.tallies)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_in_child)
