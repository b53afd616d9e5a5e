"""One workload of an operator, against its peers and its floor."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from subpixel.bench import memory, onnxruntime_peer, opencv_peer, openvino_peer, steps
from subpixel.bench.contests import CONTESTS, resolve
from subpixel.bench.race import FULL, QUICK, Contestant, Pace, race
from subpixel.bench.results import (
    FLOOR,
    FORWARD,
    HALVES,
    JAX,
    LAYOUTS,
    NCHW,
    OURS,
    PENALTY,
    TRAINING,
    WIDENED,
    Row,
)
from subpixel.bench.torch_peers import copying, in_float32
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
    race(row, field.lenient(contestants), QUICK if quick else FULL, device)

    if device.type == "cuda":
        _weigh_on_gpu(row, [*peer, *ours], device)
    elif device.type == "cpu" and thorough and not row.failed:
        row.memory[OURS] = {entry.layout: memory.scratch(entry.call) for entry in ours}
        row.memory["limit"] = dict.fromkeys(LAYOUTS, memory.scratch_limit(size))
    return row


def under_autocast(case: Case, phase: str, device: torch.device, absent: Collection[str], pace: Pace) -> Row:
    """Time a case under float16 autocast. Its values are float16's, so that all read the same numbers."""
    row, field = Row(f"{case.operator} under autocast", case.name, phase), _Field(case, phase, device)
    field.cases = {layout: steps.prepared(case, layout, device, "float16", "float32") for layout in LAYOUTS}
    step, autocast = field.step, torch.autocast(device.type, torch.float16)
    field.step = lambda case: step(dataclasses.replace(case, function=autocast(case.function)))
    contestants = [*field.torch_peer(absent), *field.ours()]
    race(row, [dataclasses.replace(entry, tolerance=HALF_TOLERANCE) for entry in contestants], pace, device)
    _weigh_on_gpu(row, contestants, device)
    return row


def _weigh_on_gpu(row: Row, contestants: Sequence[Contestant], device: torch.device) -> None:
    for entry in contestants:
        if entry.name in row.seconds:
            row.memory.setdefault(entry.name, {})[entry.layout] = memory.cuda_peak(entry.call, device)


def against_peers(
    case: Case,
    phase: str,
    device: torch.device,
    absent: Collection[str],
    pace: Pace,
    layouts: Sequence[str] = LAYOUTS,
    dtype: str = "float32",
) -> Row:
    """Time any case, in some layouts and one dtype. Positions stay in at least float32."""
    row, field = Row(case.operator, case.name, phase), _Field(case, phase, device, layouts, dtype)
    peers = field.torch_peer(absent, widened=True) if dtype in HALVES else []
    if dtype not in HALVES or field.contest.halves:
        peers += field.torch_peer(absent)
    runtimes = field.runtimes(absent) if dtype in ("float32", "uint8") else ()
    race(row, field.lenient([*peers, *field.ours(), *runtimes]), pace, device)
    return row


class _Field:
    """The contestants of one row."""

    def __init__(
        self,
        case: Case,
        phase: str,
        device: torch.device,
        layouts: Sequence[str] = LAYOUTS,
        dtype: str = "float32",
    ) -> None:
        self.case, self.phase, self.device, self.dtype = case, phase, device, dtype
        self.contest = CONTESTS[case.operator]
        self.step: Callable[[Case], steps.Step] = steps.forward if phase == FORWARD else steps.training
        # Attention's arrays are not images, so they have one layout.
        self.cases = {layout: self.prepared(layout) for layout in (layouts if case.images else (NCHW,))}

    def prepared(self, layout: str) -> Case:
        case = steps.prepared(self.case, layout, self.device)
        kept = self.case.coordinates if self.dtype != "float64" else ()
        return case.changed(
            **{k: x.to(getattr(torch, self.dtype)) for k, x in case.arrays.items() if k not in kept}
        )

    def lenient(self, contestants: Sequence[Contestant]) -> list[Contestant]:
        """Raise each contestant's tolerance to that of the operator and the dtype."""
        least = self.contest.tolerance if self.phase == FORWARD else 0
        if self.dtype in (*HALVES, "uint8"):
            least = HALF_TOLERANCE
        return [dataclasses.replace(entry, tolerance=max(entry.tolerance, least)) for entry in contestants]

    def entry(self, name: str, layout: str, case: Case, **options: Any) -> Contestant:
        arrange = functools.partial(steps.in_nchw, case)
        return Contestant(name, layout, self.step(case), arrange=arrange, **options)

    def ours(self) -> list[Contestant]:
        return [self.entry(OURS, layout, case) for layout, case in self.cases.items()]

    def torch_peer(self, absent: Collection[str], widened: bool = False) -> list[Contestant]:
        contest, function = self.contest, resolve(self.contest.function)
        name, function = (WIDENED, in_float32(function)) if widened else (contest.peer, function)
        cases = self.cases if contest.channels_last else {NCHW: self.cases.get(NCHW) or self.prepared(NCHW)}
        return [
            self.entry(name, layout, dataclasses.replace(case, function=function))
            for layout, case in cases.items()
            if contest.peer not in absent
        ]

    def runtimes(self, absent: Collection[str]) -> Iterator[Contestant]:
        """Yield the inference runtimes, which have no gradients and one layout."""
        if self.phase == FORWARD and self.device.type == "cpu":
            case = self.case.to("numpy", "float32")
            for name, runtime in RUNTIMES.items():
                if name not in absent and runtime.has(case):
                    yield Contestant(name, NCHW, _prepared_by_first_call(runtime.prepare, case))

    def on_jax(self) -> Iterator[Contestant]:
        """Yield our training step in JAX, whose channels-last arrays are NHWC, as it has no strides."""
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
        """Yield our step with every array in 16 bits, and in float32 on the same rounded numbers."""
        for dtype in HALVES:
            widened = steps.prepared(self.case, NCHW, self.device, dtype, "float32")
            yield self.entry("float32", NCHW, widened, group=dtype, timed=False)
            for layout in self.cases:
                case = steps.prepared(self.case, layout, self.device, dtype)
                yield self.entry(dtype, layout, case, group=dtype, tolerance=HALF_TOLERANCE)

    def penalty(self) -> Iterator[Contestant]:
        """Yield a step with a gradient penalty. No peer has one, so the layouts check each other."""
        if self.phase == TRAINING:
            for layout, case in self.cases.items():
                yield Contestant(PENALTY, layout, steps.training(case, penalty=True), group=PENALTY)


def _prepared_by_first_call(prepare: Callable[[Case, int], Any], case: Case) -> Callable[[], Any]:
    """Prepare a runtime in the first call, which is not timed and in which a refusal is only reported."""
    ready = functools.cache(lambda: prepare(case, torch.get_num_threads()))
    return lambda: ready()()
