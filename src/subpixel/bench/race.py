"""The method: compare the contestants' results, then time them in turns."""

import contextlib
import dataclasses
import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from subpixel.bench.results import OURS, PEERS, Row

# A gradient with respect to a position jumps at whole pixels, and rounding decides on which side a
# rare sample falls. So this share of a gradient's elements may differ; none of the result's may.
GRADIENT_OUTLIERS = 2e-4
_FILLER_BYTES, _MOST_BANDWIDTH = 1 << 29, 8e12


@dataclasses.dataclass(frozen=True, eq=False)
class Contestant:
    """A call that returns a list of arrays: the result, then any gradients.

    It must agree with the first contestant of its ``group``, within ``tolerance``; None is no group.
    Outside the clock, ``arrange`` puts its arrays' axes in the group's order, and ``context`` is
    entered around its calls.
    """

    name: str
    layout: str
    call: Callable[[], Sequence[Any]]
    group: str | None = "float32"
    tolerance: float = 1e-3
    timed: bool = True
    arrange: Callable[[Sequence[Any]], Sequence[Any]] = list
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


@dataclasses.dataclass(frozen=True)
class Pace:
    """Each contestant has up to ``rounds`` turns, each of at least one call and ``turn`` seconds.

    One that has used ``budget`` seconds in at least ``fewest`` calls sits out the remaining rounds.
    """

    rounds: int
    turn: float
    budget: float
    fewest: int


FULL = Pace(rounds=7, turn=0.03, budget=1.3, fewest=2)
QUICK = Pace(rounds=3, turn=0.02, budget=0.5, fewest=1)


def race(row: Row, contestants: Sequence[Contestant], pace: Pace, device: torch.device) -> None:
    """Fill in ``row.seconds`` for the contestants that agree, and ``row.left_out`` for the others."""
    samples: dict[Contestant, list[float]] = {entry: [] for entry in _agreeing(row, contestants)}
    gc.collect()
    for _ in range(pace.rounds):
        for entry, times in samples.items():
            # Counting at the best time keeps one stall of the machine from ending the sampling.
            if len(times) < pace.fewest or len(times) * min(times) < pace.budget:
                with entry.context():
                    times += _turn(entry.call, pace.turn, device)
    for entry, times in samples.items():
        row.seconds.setdefault(entry.name, {})[entry.layout] = statistics.median(times)
        if device.type == "cuda":
            with entry.context():
                queued = [_queued(entry.call, statistics.median(times), device) for _ in range(pace.rounds)]
            row.queued.setdefault(entry.name, {})[entry.layout] = statistics.median(queued)


def _agreeing(row: Row, contestants: Sequence[Contestant]) -> list[Contestant]:
    """Run everything once, which also warms it. A wrong result of ours voids the whole row."""
    firsts: dict[str, tuple[str, Sequence[Any]]] = {}
    agreeing = []
    for entry in contestants:
        label = f"{entry.name}, {entry.layout}"
        try:
            with entry.context():
                results = entry.arrange(entry.call())
        except Exception as error:  # the peers' error types have no common base
            if entry.name not in PEERS:
                raise
            row.left_out[label] = "failed: " + " ".join(str(error).split())
            continue
        if entry.group is not None:
            first, expected = firsts.setdefault(entry.group, (entry.name, results))
            if results is not expected and (fault := difference(results, expected, entry.tolerance)):
                row.left_out[label] = f"differs from {first}: {fault}"
                continue
        if entry.timed:
            agreeing.append(entry)
    return [] if row.failed or not any(entry.name == OURS for entry in agreeing) else agreeing


def difference(results: Sequence[Any], expected: Sequence[Any], tolerance: float) -> str | None:
    """Describe the first array with elements off by over ``tolerance`` × (their size + the typical size)."""
    for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        what = f"gradient {index}" if index else "the result"
        got, wanted = (torch.as_tensor(array).detach().float() for array in (got, wanted))
        if got.shape != wanted.shape:
            return f"{what} has shape {tuple(got.shape)}, expected {tuple(wanted.shape)}"
        error = (got - wanted).abs_()
        if not error.sum().isfinite():
            return f"{what} is not finite"
        allowed = wanted.abs().add_(wanted.square().mean().sqrt()).mul_(tolerance)
        share = int((error > allowed).count_nonzero()) / error.numel()
        if share > (GRADIENT_OUTLIERS if index else 0):
            return f"{100 * share:.2g}% of {what}, by up to {error.max():.2g}"
    return None


def _turn(call: Callable[[], Any], seconds: float, device: torch.device) -> list[float]:
    _let_threads_sleep()
    times = [_clock(call, device)]
    if times[0] < seconds:
        times.clear()  # a short call is dominated by waking its threads and refilling the caches
    deadline = time.perf_counter() + seconds - sum(times)
    while not times or time.perf_counter() < deadline:
        times.append(_clock(call, device))
    return times


def _clock(call: Callable[[], Any], device: torch.device) -> float:
    """Time one call, including all that it queued on an accelerator."""
    on_accelerator, where = device.type != "cpu", [] if device.type == "mps" else [device]
    if on_accelerator:
        getattr(torch, device.type).synchronize(*where)
    start = time.perf_counter()
    call()
    if on_accelerator:
        getattr(torch, device.type).synchronize(*where)
    return time.perf_counter() - start


def _queued(call: Callable[[], Any], seconds: float, device: torch.device) -> float:
    """Time a call on a GPU that is still busy while the host issues it, as inside a large model.

    The earlier work takes several times the call's ``seconds`` on any GPU, and empties its cache.
    """
    filler = torch.empty(_FILLER_BYTES, dtype=torch.uint8, device=device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(min(math.ceil(3 * seconds * _MOST_BANDWIDTH / _FILLER_BYTES), 100)):
        filler.zero_()
    start.record(torch.cuda.current_stream(device))
    call()
    end.record(torch.cuda.current_stream(device))
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _let_threads_sleep(interval: float = 0.01, attempts: int = 30) -> None:
    """Wait until the previous contestant's workers have stopped spinning."""
    for _ in range(attempts):
        used = time.process_time()
        time.sleep(interval)
        if time.process_time() - used < interval / 4:
            return
