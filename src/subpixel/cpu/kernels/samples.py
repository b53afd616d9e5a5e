"""Gather, scatter and dot: the three things done with a tap table, for one run of channels.

A run is (group, first channel, channels, first column, columns from tap to tap). With a matrix to
follow, each sample has its own place in ``plan.columns``. Otherwise the taps are summed, through
depthwise weights [tap][channel] if there are any, and the values are those of ``plan.rows``.
"""

from collections.abc import Iterator
from typing import Any

from subpixel.cpu.kernels.bridge import inlined, primitive
from subpixel.cpu.kernels.taps import entry
from subpixel.cpu.kernels.vector import (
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
    spans,
)

_UNROLLED = (8, 16, 32, 64)


@inlined
def has_matrix() -> Value:
    return constant(build.traits.mixing == "matrix")


@inlined
def has_positions() -> Value:
    return constant(build.traits.corners == 4)


class _Sample:
    """One tap of one pixel."""

    def __init__(
        self, plan: Any, table: Pointer, run: list[Value], pixel: Value, tap: Value, first: Value
    ) -> None:
        corners, lanes = build.traits.corners, build.lanes
        at = first + tap * (corners * lanes)
        offset = run[1] * plan.channel_step
        self.corners = [Pointer.at(table[at + k * lanes], build.real) + offset for k in range(corners)]
        self.shares = [plan.shares[at + k * lanes] for k in range(corners)] if corners > 1 else []
        self.weight = tap * plan.output_step + run[1]  # index among depthwise weights
        self.dots = plan.dots + (tap * plan.plane_step + pixel) * 4
        if build.traits.mixing == "matrix":
            self.place = plan.columns + pixel * plan.column_step + run[3] + tap * run[4]
        else:
            self.place = plan.rows + pixel * plan.output_step + run[1]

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


def _each_sample(plan: Any, table: Pointer, row: Pointer, pixels: Value) -> Iterator[tuple[_Sample, Any]]:
    run = [row[i] for i in range(5)]
    for count in common_counts(run[2], *_UNROLLED):
        for pixel in loop(0, pixels):
            first = entry(plan, pixel, 0)
            for tap in loop(0, plan.taps):
                yield _Sample(plan, table, run, pixel, tap, first), count


def _vectors(count: Any) -> Iterator[tuple[Any, int]]:
    for span in spans(count, 2):
        yield from span


@primitive
def gather_sum(plan: Any, row: Pointer, pixels: Value, weights: Pointer, add: Value) -> None:
    """Sum each pixel's samples into ``plan.rows``."""
    if build.traits.mixing == "matrix":
        return
    run = [row[i] for i in range(5)]
    for count, pixel in ((count, p) for count in common_counts(run[2], 16, 32) for p in loop(0, pixels)):
        first, out = entry(plan, pixel, 0), plan.rows + pixel * plan.output_step + run[1]
        for span in spans(count, 4):
            sums = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
            for tap in loop(0, plan.taps):
                sample = _Sample(plan, plan.sources, run, pixel, tap, first)
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    value = sample.blend(sample.read(at, lanes))
                    if build.traits.mixing == "depthwise":
                        cell.value = fma(value, (weights + sample.weight + at).load(lanes), cell.value)
                    else:
                        cell.value = cell.value + value
            for adding in cases((True, add > 0), (False, None)):
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    (out + at).store(cell.value + (out + at).load(lanes) if adding else cell.value)


@primitive
def scatter(plan: Any, row: Pointer, pixels: Value, weights: Pointer) -> None:
    """Add each sample's gradient to its corners."""
    for sample, count in _each_sample(plan, plan.targets, row, pixels):
        for at, lanes in _vectors(count):
            value = sample.gradient(weights, at, lanes)
            for k, corner in enumerate(sample.corners):
                old = (corner + at).load(lanes)
                (corner + at).store(fma(value, sample.shares[k], old) if sample.shares else old + value)


def _read(plan: Any, row: Pointer, pixels: Value, weights: Pointer, gather: bool, dot: bool) -> None:
    mixing = build.traits.mixing
    if (gather and mixing == "sum") or (dot and build.traits.corners == 1):
        return  # never called in this variant
    for sample, count in _each_sample(plan, plan.sources, row, pixels):
        width = max(min(count, build.lanes) if isinstance(count, int) else build.lanes, 4)
        sums = [Cell(constant(0, build.real, width)) for _ in range(4 * dot)]
        for at, lanes in _vectors(count):
            corners = sample.read(at, lanes)
            if dot:
                value = sample.gradient(weights, at, lanes).widened(width)
                for cell, corner in zip(sums, corners, strict=True):
                    cell.value = fma(value, corner.widened(width), cell.value)
            if gather and mixing == "matrix":
                (sample.place + at).store(sample.blend(corners))
            elif gather:
                place = plan.columns + sample.weight + at
                place.store(fma(sample.blend(corners), (sample.place + at).load(lanes), place.load(lanes)))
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
    """Write the samples to ``plan.columns``; for depthwise weights, add their gradient there."""
    _read(plan, row, pixels, weights, gather=True, dot=False)


@primitive
def dot(plan: Any, row: Pointer, pixels: Value, weights: Pointer) -> None:
    """Add to ``plan.dots`` the product of each sample's gradient with each of its corners."""
    _read(plan, row, pixels, weights, gather=False, dot=True)


@primitive
def dot_and_gather(plan: Any, row: Pointer, pixels: Value, weights: Pointer) -> None:
    """Both, reading the image once. A sample replaces its own gradient."""
    _read(plan, row, pixels, weights, gather=True, dot=True)
