"""Where a report stands against the targets."""

import dataclasses
from collections.abc import Iterator

from subpixel.bench.contests import CONTESTS
from subpixel.bench.results import LAYOUTS, PEERS, Report, Row
from subpixel.bench.targets import Target
from subpixel.catalog import OPERATORS

# The longest that each kind of `Report.latency` entry may take, by the start of its label.
LATENCY_BOUNDS = {"Tiny call": 150e-6, "Empty cache": 15.0, "Later process": 1.0}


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


def verdicts(report: Report) -> Iterator[Verdict]:
    """Judge each target that the report has figures for."""
    for subject, contest in CONTESTS.items():
        for target in contest.targets.get(report.device, ()):
            if verdict := _judge(report, subject, target):
                yield verdict
    for label, seconds in report.latency.items():
        bound = next(bound for start, bound in LATENCY_BOUNDS.items() if label.startswith(start))
        yield Verdict("deform_conv2d", label, {LAYOUTS[0]: seconds}, bound, True, seconds <= bound, unit="s")


def _judge(report: Report, subject: str, target: Target) -> Verdict | None:
    rows = [row for row in report.select(subject, target.phase) if target.covers(row.name)]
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
        expected = sum(target.covers(each.name) for each in OPERATORS[subject].workloads) * (
            1 if target.phase else 2
        )
        lacks_a_peer = any(name in PEERS for name in report.missing) or any(row.left_out for row in rows)
        partial = len(ratios[LAYOUTS[0]]) < expected or (target.ratio is Row.speedup and lacks_a_peer)
    return Verdict(subject, target.label, figures, target.bound, target.at_most, met, partial)
