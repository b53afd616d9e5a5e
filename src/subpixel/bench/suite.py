"""Carrying out a plan."""

from collections.abc import Callable

import torch

from subpixel.bench import latency, model, ndimage, operators, runtimes
from subpixel.bench.contests import KVSTORE, MODEL, NDIMAGE
from subpixel.bench.plan import LATENCY, Plan
from subpixel.bench.race import FULL, QUICK
from subpixel.bench.results import FORWARD, NCHW, Report, Row


def run(plan: Plan, progress: Callable[[str], None]) -> Report:
    """Measure all that ``plan`` asks for, telling ``progress`` what is next."""
    device = torch.device(plan.device)
    if device.type == "cuda":  # TF32 is not float32
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    runtimes.keep_freed_memory()
    report = Report(device.type, runtimes.describe(device))
    for peer in runtimes.PACKAGES if plan.on_cpu else ("torchvision",):
        if reason := "skipped" if peer in plan.skip else runtimes.why_missing(peer):
            report.missing[peer] = reason

    for operator, workload in plan.workloads():
        case = workload.build()
        is_whole = any(array.dtype.kind != "f" for array in case.arrays.values())
        for phase in [phase for phase in plan.phases if phase == FORWARD or not is_whole]:
            progress(f"{operator}: {workload.name}, {phase}")
            report.rows.append(operators.measure(case, phase, device, report.missing, plan.quick))

    pace = QUICK if plan.quick else FULL
    for name in plan.others():
        progress(name)
        if name == LATENCY:
            report.latency = latency.tiny_call(pace) | latency.first_calls()
        elif name == NDIMAGE and "scipy" not in report.missing:
            report.rows += ndimage.measure(pace)
        elif name == MODEL and "torchvision" not in report.missing:
            report.rows.append(model.measure(pace, device))
        elif name == KVSTORE:
            report.rows.append(_kvstore())
    return report


def _kvstore() -> Row:
    from subpixel.bench import kvstore

    seconds = {name: {NCHW: time} for name, time in kvstore.measure().items()}
    return Row(KVSTORE, "1% of the rows of a 1,000,000×64 table", "push", seconds)
