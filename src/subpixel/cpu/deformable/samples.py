"""Gather, scatter and dot: the three things done with a tap table, for one run of channels.

A run is (group, first channel, channels, first column, columns from tap to tap). With a matrix to
follow, each sample has its own place in ``plan.own.columns``. Otherwise the taps are summed, through
depthwise weights [tap][channel] if there are any, and the values are those of ``plan.own.rows``.
"""

from collections.abc import Iterator
from typing import Any

from subpixel.cpu.deformable.taps import entry, tables
from subpixel.cpu.kernels.bridge import inlined, primitive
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
    loop,
    minimum,
    size_of,
    spans,
    totals,
)

_STRIP = 4  # columns


@inlined
def has_matrix() -> Value:
    return constant(build.traits.mixing == "matrix")


@inlined
def has_weights() -> Value:
    return constant(build.traits.mixing != "sum")


@inlined
def has_positions() -> Value:
    return constant(build.traits.corners > 1)


@inlined
def rank() -> Value:
    return constant(build.traits.rank)


def _run(plan: Any, row: Pointer) -> list[Any]:
    """The run's fields, then where its channels start in the image and in the window."""
    run = [row[i] for i in range(5)]
    starts = [plan.own.starts[i] if build.traits.sliced else constant(0) for i in (0, 1)]
    return [*run, *[start + run[1] * plan.tiling.channel_step * size_of(build.real) for start in starts]]


class _Sample:
    """One tap of one pixel."""

    def __init__(self, plan: Any, run: list[Value], pixel: Value, tap: Value, first: Value) -> None:
        corners = build.traits.corners
        self.plan, self.starts, self.at = plan, run[5:], first + tap * (corners * build.lanes)
        self.weight = tap * plan.tiling.output_step + run[1]  # index among depthwise weights
        self.dots = plan.own.dots + (tap * plan.tiling.plane_step + pixel) * corners
        if build.traits.mixing == "matrix":
            self.place = plan.own.columns + pixel * plan.tiling.column_step + run[3] + tap * run[4]
        else:
            self.place = plan.own.rows + pixel * plan.tiling.output_step + run[1]

    def corner(self, k: int, target: bool = False) -> Pointer:
        """A corner's channels in the image, or in its gradient."""
        offset = tables(self.plan)[target][self.at + k * build.lanes]
        return Pointer.at(self.starts[target] + offset.to(I64, signed=False), build.real)

    def share(self, k: int) -> Value:
        corners = build.traits.corners
        return self.plan.own.shares[self.at + k * build.lanes] if corners > 1 else constant(1, build.real)

    def gradient(self, weights: Pointer, at: Any, lanes: int) -> Value:
        value = (self.place + at).load(lanes)
        return (
            value * (weights + self.weight + at).load(lanes) if build.traits.mixing == "depthwise" else value
        )


def _in_strips(plan: Any, pixels: Value) -> Iterator[Value]:
    """Down the tile's rows, a few columns at a time: what whole rows of a volume reach outgrows the cache."""
    width = minimum(plan.problem.axes[4], pixels)
    for left in loop(0, width, _STRIP):
        for row in loop(0, pixels, width):
            yield from loop(row + left, minimum(row + minimum(left + _STRIP, width), pixels))


def _each_sample(plan: Any, row: Pointer, pixels: Value) -> Iterator[tuple[_Sample, Any]]:
    run = _run(plan, row)
    for count in common_counts(run[2], *((8, 16, 32) if build.traits.sliced else (16, 32, 64))):
        for pixel in _in_strips(plan, pixels) if build.traits.rank == 3 else loop(0, pixels):
            first = entry(plan, pixel, 0)
            for tap in loop(0, plan.problem.taps):
                yield _Sample(plan, run, pixel, tap, first), count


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
                    value: Any = None
                    for k in range(build.traits.corners):
                        value = fma((sample.corner(k) + at).load(lanes), sample.share(k), value)
                    if build.traits.mixing == "depthwise":
                        cell.value = fma(value, (weights + sample.weight + at).load(lanes), cell.value)
                    else:
                        cell.value = cell.value + value
            for adding in cases((True, add > 0), (False, None)):
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    (out + at).store(cell.value + (out + at).load(lanes) if adding else cell.value)


def _visit(plan: Any, row: Pointer, pixels: Value, weights: Pointer, *steps: str) -> None:
    """Any of "gather", "scatter" and "dot", in one walk over the table."""
    mixing, corners = build.traits.mixing, build.traits.corners
    gather, dot = "gather" in steps and mixing != "sum", "dot" in steps and corners > 1
    for sample, count in _each_sample(plan, row, pixels):
        width = max(min(count, build.lanes) if isinstance(count, int) else build.lanes, 4)
        sums = [Cell(constant(0, build.real, width)) for _ in range(corners * dot)]
        # The next slice is read at about the same pixels. Those of a volume are too many to keep.
        if build.traits.sliced and mixing == "matrix" and corners < 8:
            for used, adds in ((gather or dot, False), ("scatter" in steps, True)):
                for k in range(0, corners * used, 3):
                    (sample.corner(k, adds) + plan.tiling.slice * plan.tiling.channel_step).prefetch()
        for span in spans(count, 4):
            values = [sample.gradient(weights, at, lanes) for at, lanes in span]  # unused loads vanish
            blends: list[Any] = [None] * len(span)
            for k in range(corners):  # one at a time: there are too few registers for all
                source, share = sample.corner(k), sample.share(k)
                for i, (at, lanes) in enumerate(span):
                    pixel = (source + at).load(lanes)
                    blends[i] = fma(pixel, share, blends[i])
                    if dot:
                        sums[k].value = fma(values[i].widened(width), pixel.widened(width), sums[k].value)
            for k in range(corners * ("scatter" in steps)):
                target, share = sample.corner(k, True), sample.share(k)
                for value, (at, lanes) in zip(values, span, strict=True):
                    (target + at).store(fma(value, share, (target + at).load(lanes)))
            for blend, (at, lanes) in zip(blends, span, strict=True):
                if gather and mixing == "matrix":
                    (sample.place + at).store(blend)
                elif gather:
                    place = plan.own.columns + sample.weight + at
                    place.store(fma(blend, (sample.place + at).load(lanes), place.load(lanes)))
        for first in range(0, len(sums), 4):
            dots, found = sample.dots + first, totals([cell.value for cell in sums[first : first + 4]])
            dots.store(dots.load(found.lanes) + found)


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
