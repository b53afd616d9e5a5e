"""Carrying out a plan."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator

import torch

from subpixel.bench import (
    detectors,
    latency,
    loader,
    model,
    ndimage,
    one_thread,
    operators,
    programs,
    raft,
    runtimes,
    shapes,
    small,
    volumes,
)
from subpixel.bench.contests import CONTESTS, MODEL, NDIMAGE
from subpixel.bench.draws import Draw
from subpixel.bench.plan import RESNET, Plan
from subpixel.bench.race import FULL, QUICK, Pace
from subpixel.bench.results import FORWARD, NCHW, Report, Row
from subpixel.bench.tables import WORST


def run(plan: Plan, progress: Callable[[Row], None]) -> Report:
    """Measure all that ``plan`` asks for, and hand each row to ``progress`` as it ends."""
    device = torch.device(plan.device)
    if device.type == "cuda":  # TF32 is not float32
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    runtimes.keep_freed_memory()
    report = Report(device.type, runtimes.describe(device), missing=_missing(plan))
    if plan.random:
        report.seed, report.rows = plan.seed, _drawn(plan, device, report.missing, progress)
        return report
    for row in _rows(plan, device, report):
        report.rows.append(row)
        progress(row)
    return report


def _missing(plan: Plan) -> dict[str, str]:
    """Return the reason for each peer that the plan would race, but that is absent or skipped."""
    own_peers = {"volumes": volumes.PEERS, "one_thread": one_thread.PEERS}
    special = {"transformers", *volumes.PEERS, *one_thread.PEERS}  # which only one subject races
    needed = set(runtimes.PACKAGES) - special if plan.on_cpu else {"torchvision"}
    if not plan.random:
        needed |= {subject.package for subject, _ in plan.models()}
        needed |= {peer for name in plan.others() for peer in own_peers.get(name, ())}
    return {
        peer: reason
        for peer in runtimes.PACKAGES
        if peer in needed and (reason := "skipped" if peer in plan.skip else runtimes.why_missing(peer))
    }


def _rows(plan: Plan, device: torch.device, report: Report) -> Iterator[Row]:
    pace, missing = QUICK if plan.quick else FULL, report.missing
    for _, workload in plan.workloads():
        case = workload.build()
        is_whole = any(array.dtype.kind != "f" for array in case.arrays.values())
        for phase in [phase for phase in plan.phases if phase == FORWARD or not is_whole]:
            yield operators.measure(case, phase, device, missing, plan.quick)
            if device.type == "cuda" and CONTESTS[case.operator].thorough:
                yield operators.under_autocast(case, phase, device, missing, pace)

    subjects: dict[str, Callable[[], Iterable[Row]]] = {
        "shapes": lambda: _shapes(plan, pace, device, missing),
        "small": lambda: small.measure(pace, plan.phases, missing),
        "loader": lambda: loader.measure(pace, missing),
        "one_thread": lambda: one_thread.measure(pace, plan.phases, missing),
        NDIMAGE: lambda: () if "scipy" in missing else ndimage.measure(pace),
        "volumes": lambda: volumes.measure(pace, missing),
        "programs": lambda: programs.measure(pace),
        MODEL: lambda: _models(plan, pace, device, missing),
        "raft": lambda: raft.measure(pace),
        "kvstore": lambda: [_kvstore()],
    }
    for name in plan.others():
        if name == "latency":
            report.latency = latency.tiny_call(pace) | latency.first_calls()
        else:
            yield from subjects[name]()


def _drawn(
    plan: Plan, device: torch.device, missing: Collection[str], progress: Callable[[Row], None]
) -> list[Row]:
    """Race each random call briefly. Noise would top the list of the worst, so race those again in full."""

    def measure(draw: Draw, pace: Pace) -> Row:
        row = operators.against_peers(
            draw.build(), draw.phase, device, missing, pace, [draw.layout], draw.dtype
        )
        progress(row := dataclasses.replace(row, name=draw.name))
        return row

    draws = plan.draws()
    rows, again = [measure(draw, QUICK) for draw in draws], set[int]()
    while not plan.quick:
        worst = sorted(range(len(rows)), key=lambda index: rows[index].worst or math.inf)[:WORST]
        if not (left := [index for index in worst if index not in again and not rows[index].failed]):
            break
        again.add(left[0])
        rows[left[0]] = measure(draws[left[0]], FULL)
    return rows


def _shapes(plan: Plan, pace: Pace, device: torch.device, missing: Collection[str]) -> Iterator[Row]:
    for title, name, case in shapes.cases():
        for phase in plan.phases:
            row = operators.against_peers(case, phase, device, missing, pace)
            yield dataclasses.replace(row, operator=title, name=name)


def _models(plan: Plan, pace: Pace, device: torch.device, missing: Collection[str]) -> Iterator[Row]:
    for subject, phase in plan.models():
        if subject.package in missing:
            yield Row(MODEL, subject.name, phase, left_out={"unpatched": f"needs {subject.package}"})
        elif subject == RESNET:
            yield model.measure(pace, device)
        else:
            yield detectors.measure(subject, phase, pace, device)


def _kvstore() -> Row:
    from subpixel.bench import kvstore

    seconds = {name: {NCHW: time} for name, time in kvstore.measure().items()}
    return Row("kvstore", "1% of the rows of a 1,000,000×64 table", "push", seconds)
