"""The project's speed targets, and where a report stands against them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean

from subpixel.bench.plan import KVSTORE, MODEL
from subpixel.bench.results import FLOOR, FORWARD, HALVES, LAYOUTS, OURS, PENALTY, TRAINING, Report, Row
from subpixel.catalog import OPERATORS

GROUPED_ROWS = ("ResNeXt C4", "Depthwise")

Ratio = Callable[[Row, str], float | None]


@dataclasses.dataclass(frozen=True)
class Target:
    """``ratio`` of each row in a phase (None: in any), combined, must be at least or at most ``bound``."""

    label: str
    phase: str | None
    ratio: Ratio
    combine: Callable[[Sequence[float]], float]
    bound: float
    at_most: bool = False
    without: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A target's figure in each layout. ``partial`` means that some of its rows or peers were absent."""

    subject: str
    label: str
    figures: dict[str, float]
    bound: float
    at_most: bool
    met: bool
    partial: bool = False
    unit: str = "×"


def _over(name: str) -> Ratio:
    """A contestant's time divided by that of our float32 call."""
    return lambda row, layout: row.speedup(layout, [name])


def _to_floor(row: Row, layout: str) -> float | None:
    return 1 / ratio if (ratio := row.speedup(layout, [FLOOR])) else None


def _memory_over(name: str) -> Ratio:
    def ratio(row: Row, layout: str) -> float | None:
        others = row.memory.get(name)
        return row.memory[OURS][layout] / others.get(layout, max(others.values())) if others else None

    return ratio


def _mean(phase: str, peer: str | None, bound: float) -> Target:
    label = f"{phase}, mean, over {peer or 'the fastest peer'}"
    return Target(label, phase, _over(peer) if peer else Row.speedup, geometric_mean, bound)


def _worst(phase: str | None, bound: float) -> Target:
    return Target(
        f"{phase or 'either phase'}, worst row, over the fastest peer", phase, Row.speedup, min, bound
    )


def _ceiling(label: str, phase: str | None, ratio: Ratio, bound: float) -> Target:
    return Target(label, phase, ratio, max, bound, at_most=True)


_RESIZE = (_worst(FORWARD, 0.9), _mean(FORWARD, None, 1.3), _mean(TRAINING, "torch", 2))
_GATHER = (_mean(FORWARD, "grid_sample", 5), _mean(TRAINING, "grid_sample", 5))

TARGETS: dict[str, dict[str, tuple[Target, ...]]] = {
    "cpu": {
        "deform_conv2d": (
            _worst(FORWARD, 1),
            _mean(FORWARD, None, 2),
            _mean(TRAINING, "torchvision", 20),
            Target(
                "training time over conv2d's, mean of the ungrouped rows",
                TRAINING,
                _to_floor,
                geometric_mean,
                2.5,
                at_most=True,
                without=GROUPED_ROWS,
            ),
            _ceiling("gradient-penalty time over training's, worst row", TRAINING, _over(PENALTY), 5),
            _ceiling("scratch memory over its limit, worst row", None, _memory_over("limit"), 1),
            *(_ceiling(f"{half} time over float32's, worst row", None, _over(half), 1.3) for half in HALVES),
        ),
        "roi_align": (_mean(FORWARD, None, 5), _mean(TRAINING, "torchvision", 15)),
        "resize": _RESIZE,
        "interpolate": _RESIZE,
        "conv_transpose2d": (_worst(None, 0.9), _mean(FORWARD, "torch", 1.2), _mean(TRAINING, "torch", 1.2)),
        "deform_attention": _GATHER,
        "deform_aggregate": _GATHER,
        MODEL: (Target("training step, patched over unpatched", None, Row.speedup, min, 5),),
        KVSTORE: (Target("sparse push over a dense all-reduce", None, Row.speedup, min, 10),),
    },
    "cuda": {
        "deform_conv2d": (
            _mean(TRAINING, "torchvision", 2),
            Target(
                "peak memory in training over torchvision's, mean",
                TRAINING,
                _memory_over("torchvision"),
                geometric_mean,
                0.5,
                at_most=True,
            ),
        ),
        "roi_align": (_mean(FORWARD, "torchvision", 1.5), _mean(TRAINING, "torchvision", 1.5)),
    },
}

# The longest that each kind of `Report.latency` entry may take, by the start of its label.
LATENCY_BOUNDS = {"Tiny call": 150e-6, "Empty cache": 15.0, "Later process": 1.0}


def verdicts(report: Report) -> Iterator[Verdict]:
    """Judge each target that the report has figures for."""
    for subject, targets in TARGETS.get(report.device, {}).items():
        for target in targets:
            if verdict := _judge(report, subject, target):
                yield verdict
    for label, seconds in report.latency.items():
        bound = next(bound for start, bound in LATENCY_BOUNDS.items() if label.startswith(start))
        yield Verdict("deform_conv2d", label, {LAYOUTS[0]: seconds}, bound, True, seconds <= bound, unit="s")


def _judge(report: Report, subject: str, target: Target) -> Verdict | None:
    rows = [row for row in report.select(subject, target.phase) if row.name not in target.without]
    ratios = {
        layout: [
            ratio
            for row in rows
            if layout in row.layouts and (ratio := target.ratio(row, layout)) is not None
        ]
        for layout in LAYOUTS
    }
    figures = {layout: target.combine(values) for layout, values in ratios.items() if values}
    if not figures:
        return None
    met = max(figures.values()) <= target.bound if target.at_most else min(figures.values()) >= target.bound

    partial = False
    if subject in OPERATORS:
        expected = (len(OPERATORS[subject].workloads) - len(target.without)) * (1 if target.phase else 2)
        lacks_a_peer = bool(report.missing) or any(row.left_out for row in rows)
        partial = len(ratios[LAYOUTS[0]]) < expected or (target.ratio is Row.speedup and lacks_a_peer)
    return Verdict(subject, target.label, figures, target.bound, target.at_most, met, partial)
