"""One workload of an operator, against its peers and its floor."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from subpixel.bench import memory, onnxruntime_peer, opencv_peer, openvino_peer, steps
from subpixel.bench.contests import CONTESTS, resolve
from subpixel.bench.race import FULL, QUICK, Contestant, race
from subpixel.bench.results import FLOOR, FORWARD, HALVES, JAX, LAYOUTS, NCHW, OURS, PENALTY, TRAINING, Row
from subpixel.bench.torch_peers import copying
from subpixel.catalog import Case

RUNTIMES = {"onnxruntime": onnxruntime_peer, "openvino": openvino_peer, "opencv": opencv_peer}
HALF_TOLERANCE = 2e-2


def measure(case: Case, phase: str, device: torch.device, absent: Collection[str], quick: bool) -> Row:
    """Time a catalog case. ``quick`` takes few samples, and leaves out all but float32 at first order."""
    row = Row(case.operator, case.name, phase)
    field = _Field(case, phase, device)
    thorough = field.contest.thorough and not quick
    ours, peer = field.ours(), field.torch_peer(absent)
    size = sum(array.nbytes for array in (*field.cases[NCHW].arrays.values(), *ours[0].call()))

    contestants = [*peer, *ours, *field.runtimes(absent), *field.floor(size)]
    if phase == TRAINING and device.type == "cpu" and not quick and "jax" not in absent:
        contestants += field.on_jax()
    if thorough:
        contestants += [*field.halves(), *field.penalty()]
    if phase == FORWARD and (tolerance := field.contest.tolerance):
        contestants = [dataclasses.replace(entry, tolerance=tolerance) for entry in contestants]
    race(row, contestants, QUICK if quick else FULL, device)

    if device.type == "cuda":
        for entry in (*peer, *ours):
            if entry.name in row.seconds:
                row.memory.setdefault(entry.name, {})[entry.layout] = memory.cuda_peak(entry.call, device)
    elif device.type == "cpu" and thorough and not row.failed:
        row.memory[OURS] = {entry.layout: memory.scratch(entry.call) for entry in ours}
        row.memory["limit"] = dict.fromkeys(LAYOUTS, memory.scratch_limit(size))
    return row


class _Field:
    """The contestants of one row."""

    def __init__(self, case: Case, phase: str, device: torch.device) -> None:
        self.case, self.phase, self.device = case, phase, device
        self.contest = CONTESTS[case.operator]
        self.step = steps.forward if phase == FORWARD else steps.training
        # Attention's arrays are not images, so they have one layout.
        layouts = LAYOUTS if case.images else (NCHW,)
        self.cases = {layout: steps.prepared(case, layout, device) for layout in layouts}

    def entry(self, name: str, layout: str, case: Case, **options: Any) -> Contestant:
        arrange = functools.partial(steps.in_nchw, case)
        return Contestant(name, layout, self.step(case), arrange=arrange, **options)

    def ours(self) -> list[Contestant]:
        return [self.entry(OURS, layout, case) for layout, case in self.cases.items()]

    def torch_peer(self, absent: Collection[str]) -> list[Contestant]:
        contest = self.contest
        return [
            self.entry(contest.peer, layout, dataclasses.replace(case, function=resolve(contest.function)))
            for layout, case in self.cases.items()
            if contest.peer not in absent and (layout == NCHW or contest.channels_last)
        ]

    def runtimes(self, absent: Collection[str]) -> Iterator[Contestant]:
        """These have no gradients, and one layout."""
        if self.phase == FORWARD and self.device.type == "cpu" and (function := self.contest.runtimes):
            case = self.case.to("numpy", "float32")
            for name, runtime in RUNTIMES.items():
                if name not in absent and runtime.has(function, case):
                    prepare = functools.partial(runtime.prepare, function)
                    yield Contestant(name, NCHW, _prepared_by_first_call(prepare, case))

    def on_jax(self) -> Iterator[Contestant]:
        """JAX has no layouts in memory, so its channels-last arrays are NHWC."""
        for layout in self.cases:
            case = self.case.to("jax", "float32", layout="NCHW" if layout == NCHW else "NHWC")
            arrange = functools.partial(steps.jax_in_nchw, case)
            yield Contestant(JAX, layout, steps.jax_training(case), arrange=arrange)

    def floor(self, size: int) -> Iterator[Contestant]:
        if not self.contest.floor:
            yield Contestant(FLOOR, NCHW, copying(size, self.device), group=None)
            return
        for layout, case in self.cases.items():
            arrays = {name: case.arrays[name] for name in ("input", "weight", "bias")}
            plain = dataclasses.replace(case, function=resolve(self.contest.floor), arrays=arrays)
            yield self.entry(FLOOR, layout, plain, group=FLOOR)

    def halves(self) -> Iterator[Contestant]:
        """Every array in 16 bits, compared with float32 on the same rounded numbers."""
        for dtype in HALVES:
            widened = steps.prepared(self.case, NCHW, self.device, dtype, "float32")
            yield self.entry("float32", NCHW, widened, group=dtype, timed=False)
            for layout in self.cases:
                case = steps.prepared(self.case, layout, self.device, dtype)
                yield self.entry(dtype, layout, case, group=dtype, tolerance=HALF_TOLERANCE)

    def penalty(self) -> Iterator[Contestant]:
        """No peer has second derivatives, so the layouts are compared with each other."""
        if self.phase == TRAINING:
            for layout, case in self.cases.items():
                yield Contestant(PENALTY, layout, steps.training(case, penalty=True), group=PENALTY)


def _prepared_by_first_call(prepare: Callable[[Case, int], Any], case: Case) -> Callable[[], Any]:
    """The first call is not timed, and a runtime that refuses the model there is reported, not fatal."""
    ready = functools.cache(lambda: prepare(case, torch.get_num_threads()))
    return lambda: ready()()
