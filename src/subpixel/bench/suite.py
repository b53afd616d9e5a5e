"""Carrying out a plan."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator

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
from subpixel.bench.contests import (
    CONTESTS,
    KVSTORE,
    LOADER,
    MODEL,
    NDIMAGE,
    ONE_THREAD,
    PROGRAMS,
    RAFT,
    SHAPES,
    SMALL,
    VOLUMES,
)
from subpixel.bench.draws import Draw
from subpixel.bench.plan import LATENCY, RESNET, Plan
from subpixel.bench.race import FULL, QUICK, Pace
from subpixel.bench.results import FORWARD, NCHW, Report, Row
from subpixel.bench.tables import WORST


def run(plan: Plan, progress: Callable[[Row], None]) -> Report:
    """Measure all that ``plan`` asks for, and hand each row to ``progress`` as it ends."""
    device = torch.device(plan.device)
    if device.type == "cuda":  # TF32 is not float32
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    runtimes.keep_freed_memory()
    report = Report(device.type, runtimes.describe(device))
    needed = {"torchvision", *(subject.package for subject, _ in plan.models() if not plan.random)}
    own_peers = {VOLUMES: volumes.PEERS, ONE_THREAD: one_thread.PEERS}
    needed |= {peer for name in plan.others() for peer in own_peers.get(name, ()) if not plan.random}
    for peer in runtimes.PACKAGES:
        if peer not in needed and (
            peer in ("transformers", *volumes.PEERS, *one_thread.PEERS) or not plan.on_cpu
        ):
            continue
        if reason := "skipped" if peer in plan.skip else runtimes.why_missing(peer):
            report.missing[peer] = reason

    if plan.random:
        report.seed, report.rows = plan.seed, _drawn(plan, device, report.missing, progress)
        return report
    for row in _rows(plan, device, report):
        report.rows.append(row)
        progress(row)
    return report


def _rows(plan: Plan, device: torch.device, report: Report) -> Iterator[Row]:
    pace, missing = QUICK if plan.quick else FULL, report.missing
    for _, workload in plan.workloads():
        case = workload.build()
        is_whole = any(array.dtype.kind != "f" for array in case.arrays.values())
        for phase in [phase for phase in plan.phases if phase == FORWARD or not is_whole]:
            yield operators.measure(case, phase, device, missing, plan.quick)
            if device.type == "cuda" and CONTESTS[case.operator].thorough:
                yield operators.under_autocast(case, phase, device, missing, pace)

    for name in plan.others():
        if name == LATENCY:
            report.latency = latency.tiny_call(pace) | latency.first_calls()
        elif name == SHAPES:
            for title, row_name, case in shapes.cases():
                for phase in plan.phases:
                    row = operators.against_peers(case, phase, device, missing, pace)
                    yield dataclasses.replace(row, operator=title, name=row_name)
        elif name == SMALL:
            yield from small.measure(pace, plan.phases, missing)
        elif name == LOADER:
            yield from loader.measure(pace, missing)
        elif name == ONE_THREAD:
            yield from one_thread.measure(pace, plan.phases, missing)
        elif name == NDIMAGE and "scipy" not in missing:
            yield from ndimage.measure(pace)
        elif name == VOLUMES:
            yield from volumes.measure(pace, missing)
        elif name == PROGRAMS:
            yield from programs.measure(pace)
        elif name == RAFT:
            yield from raft.measure(pace)
        elif name == MODEL:
            yield from _models(plan, pace, device, missing)
        elif name == KVSTORE:
            yield _kvstore()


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


def _models(plan: Plan, pace: Pace, device: torch.device, missing: Collection[str]) -> Iterator[Row]:
    for subject, phase in plan.models():
        if subject.package in missing:
            yield Row(MODEL, subject.name, phase, left_out={"unpatched": f"needs {subject.package}"})
        else:
            yield (
                model.measure(pace, device)
                if subject == RESNET
                else detectors.measure(subject, phase, pace, device)
            )


def _kvstore() -> Row:
    from subpixel.bench import kvstore

    seconds = {name: {NCHW: time} for name, time in kvstore.measure().items()}
    return Row(KVSTORE, "1% of the rows of a 1,000,000×64 table", "push", seconds)
