"""Gather, scatter and dot: the three things done with a tap table, for one run of channels.

A run is (group, first channel, channels, first column, columns from tap to tap). With a matrix to
follow, each sample has its own place in ``plan.own.columns``. Otherwise the taps are summed, through
depthwise weights [tap][channel] if there are any, and the values are those of ``plan.own.rows``.
"""

from collections.abc import Iterator
from typing import Any

from subpixel.cpu.kernels.bridge import inlined, primitive
from subpixel.cpu.kernels.taps import entry, tables
from subpixel.cpu.kernels.vector import (
    I64,
    Cell,
    Pointer,
    Value,
    build,
    cases,
    common_counts,
    constant,
    fma,
    folded,
    loop,
    shuffle,
    size_of,
    spans,
)


@inlined
def has_matrix() -> Value:
    return constant(build.traits.mixing == "matrix")


@inlined
def has_weights() -> Value:
    return constant(build.traits.mixing != "sum")


@inlined
def has_positions() -> Value:
    return constant(build.traits.corners == 4)


def _run(plan: Any, row: Pointer) -> list[Any]:
    """The run's fields, then where its channels start in the image and in the window."""
    run = [row[i] for i in range(5)]
    starts = [plan.own.starts[i] if build.traits.sliced else constant(0) for i in (0, 1)]
    return [*run, *[start + run[1] * plan.tiling.channel_step * size_of(build.real) for start in starts]]


class _Sample:
    """One tap of one pixel."""

    def __init__(self, plan: Any, run: list[Value], pixel: Value, tap: Value, first: Value) -> None:
        corners, lanes = build.traits.corners, build.lanes
        at = first + tap * (corners * lanes)
        self.corners, self.targets = (
            [
                Pointer.at(start + table[at + k * lanes].to(I64, signed=False), build.real)
                for k in range(corners)
            ]
            for table, start in zip(tables(plan), run[5:], strict=True)
        )
        self.shares = [plan.own.shares[at + k * lanes] for k in range(corners)] if corners > 1 else []
        self.weight = tap * plan.tiling.output_step + run[1]  # index among depthwise weights
        self.dots = plan.own.dots + (tap * plan.tiling.plane_step + pixel) * 4
        if build.traits.mixing == "matrix":
            self.place = plan.own.columns + pixel * plan.tiling.column_step + run[3] + tap * run[4]
        else:
            self.place = plan.own.rows + pixel * plan.tiling.output_step + run[1]

    def read(self, at: Any, lanes: int) -> list[Value]:
        return [(corner + at).load(lanes) for corner in self.corners]

    def blend(self, pixels: list[Value]) -> Value:
        total = None if self.shares else pixels[0]
        for share, pixel in zip(self.shares, pixels, strict=False):
            total = fma(pixel, share, total)
        assert total is not None
        return total

    def gradient(self, weights: Pointer, at: Any, lanes: int) -> Value:
        value = (self.place + at).load(lanes)
        return (
            value * (weights + self.weight + at).load(lanes) if build.traits.mixing == "depthwise" else value
        )


def _each_sample(plan: Any, row: Pointer, pixels: Value) -> Iterator[tuple[_Sample, Any]]:
    run = _run(plan, row)
    for count in common_counts(run[2], *((8, 16, 32) if build.traits.sliced else (16, 32, 64))):
        for pixel in loop(0, pixels):
            first = entry(plan, pixel, 0)
            for tap in loop(0, plan.problem.taps):
                yield _Sample(plan, run, pixel, tap, first), count


def _vectors(count: Any) -> Iterator[tuple[Any, int]]:
    for span in spans(count, 2):
        yield from span


@primitive
def gather_sum(plan: Any, row: Pointer, pixels: Value, weights: Pointer, add: Value) -> None:
    """Sum each pixel's samples into ``plan.own.rows``."""
    if build.traits.mixing == "matrix":
        return
    run = _run(plan, row)
    for count, pixel in ((count, p) for count in common_counts(run[2], 16, 32) for p in loop(0, pixels)):
        first, out = entry(plan, pixel, 0), plan.own.rows + pixel * plan.tiling.output_step + run[1]
        for span in spans(count, 4):
            sums = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
            for tap in loop(0, plan.problem.taps):
                sample = _Sample(plan, run, pixel, tap, first)
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    value = sample.blend(sample.read(at, lanes))
                    if build.traits.mixing == "depthwise":
                        cell.value = fma(value, (weights + sample.weight + at).load(lanes), cell.value)
                    else:
                        cell.value = cell.value + value
            for adding in cases((True, add > 0), (False, None)):
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    (out + at).store(cell.value + (out + at).load(lanes) if adding else cell.value)


def _visit(plan: Any, row: Pointer, pixels: Value, weights: Pointer, *steps: str) -> None:
    """Any of "gather", "scatter" and "dot", in one walk over the table."""
    mixing = build.traits.mixing
    gather, dot = "gather" in steps and mixing != "sum", "dot" in steps and build.traits.corners == 4
    for sample, count in _each_sample(plan, row, pixels):
        width = max(min(count, build.lanes) if isinstance(count, int) else build.lanes, 4)
        sums = [Cell(constant(0, build.real, width)) for _ in range(4 * dot)]
        if build.traits.sliced and mixing == "matrix":  # the next slice is read at about the same pixels
            for used, places in ((gather or dot, sample.corners), ("scatter" in steps, sample.targets)):
                for ahead in places[::3] if used else []:
                    (ahead + plan.tiling.slice * plan.tiling.channel_step).prefetch()
        for at, lanes in _vectors(count):
            corners, value = (
                sample.read(at, lanes),
                sample.gradient(weights, at, lanes),
            )  # unused loads vanish
            for cell, corner in zip(sums, corners, strict=False):
                cell.value = fma(value.widened(width), corner.widened(width), cell.value)
            if gather and mixing == "matrix":
                (sample.place + at).store(sample.blend(corners))
            elif gather:
                place = plan.own.columns + sample.weight + at
                place.store(fma(sample.blend(corners), (sample.place + at).load(lanes), place.load(lanes)))
            for k, target in enumerate(sample.targets if "scatter" in steps else []):
                old = (target + at).load(lanes)
                (target + at).store(fma(value, sample.shares[k], old) if sample.shares else old + value)
        if dot:
            sample.dots.store(sample.dots.load(4) + _totals([cell.value for cell in sums]))


def _totals(vectors: list[Value]) -> Value:
    """The sums of four vectors, as four lanes."""

    def pair(a: Value, b: Value, first: tuple[int, ...], second: tuple[int, ...]) -> Value:
        starts = range(0, a.lanes, 4)
        one, other = (
            [at + i % 4 + i // 4 * a.lanes for at in starts for i in picks] for picks in (first, second)
        )
        return shuffle(a, b, one) + shuffle(a, b, other)

    low, high = (pair(vectors[i], vectors[i + 1], (0, 4, 1, 5), (2, 6, 3, 7)) for i in (0, 2))
    return folded(pair(low, high, (0, 1, 4, 5), (2, 3, 6, 7)), 4, Value.__add__)


@primitive
def gather(plan: Any, row: Pointer, pixels: Value, weights: Pointer) -> None:
    """Write the samples to ``plan.own.columns``; for depthwise weights, add their gradient there."""
    _visit(plan, row, pixels, weights, "gather")


@primitive
def scatter(plan: Any, row: Pointer, pixels: Value, weights: Pointer) -> None:
    """Add each sample's gradient to its corners."""
    _visit(plan, row, pixels, weights, "scatter")


@primitive
def dot(plan: Any, row: Pointer, pixels: Value, weights: Pointer) -> None:
    """Add to ``plan.own.dots`` the product of each sample's gradient with each of its corners."""
    _visit(plan, row, pixels, weights, "dot")


@primitive
def all_three(plan: Any, row: Pointer, pixels: Value, weights: Pointer) -> None:
    """What training needs. A sample replaces its own gradient."""
    _visit(plan, row, pixels, weights, "gather", "scatter", "dot")
