"""Gather, scatter and dot: the three things done with a tap table, for one run of channels.

With a matrix to follow, each sample, or its gradient, has its own place in ``own.columns``. Otherwise a
pixel's samples are summed into ``own.result``, through depthwise weights [tap][channel] if there are any.
"""

from collections.abc import Iterator

from subpixel.cpu.deformable.records import ResultAxis, Run, Sampling
from subpixel.cpu.deformable.taps import entry, tables
from subpixel.cpu.kernels.bridge import inlined, primitive, row_of
from subpixel.cpu.kernels.vector import (
    I64,
    Cell,
    Pointer,
    Value,
    as_value,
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

_STRIP = 4  # pixels across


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


def _starts(plan: Sampling, run: Run) -> list[Value]:
    """Return what to add to the tap table's entries to reach the run, in the image and the accumulator."""
    bases = [plan.own.bases[i] if build.traits.sliced else constant(0) for i in (0, 1)]
    return [base + run.first_channel * plan.tiling.channel_step * size_of(build.real) for base in bases]


class _Sample:
    """Finds a run's channels of one sample in the tap table and the buffers."""

    def __init__(
        self, plan: Sampling, run: Run, starts: list[Value], pixel: Value, tap: Value, first: Value
    ) -> None:
        corners = build.traits.corners
        self.plan, self.starts, self.at = plan, starts, first + tap * (corners * build.lanes)
        self.weight = tap * plan.tiling.output_step + run.first_channel  # index among depthwise weights
        self.dots = plan.own.dots + (tap * plan.tiling.plane_step + pixel) * corners
        if build.traits.mixing == "matrix":
            row = plan.own.columns + pixel * plan.tiling.column_step
            self.place = row + run.first_column + tap * run.tap_step
        else:
            self.place = plan.own.result + pixel * plan.tiling.output_step + run.first_channel

    def corner(self, k: int, target: bool = False) -> Pointer:
        """Point at a corner's channels in the image, or in the accumulator."""
        offset = tables(self.plan)[target][self.at + k * build.lanes]
        return Pointer.at(self.starts[target] + offset.to(I64, signed=False), build.real)

    def coefficient(self, k: int) -> Value:
        is_blend = build.traits.corners > 1
        return self.plan.own.coefficients[self.at + k * build.lanes] if is_blend else constant(1, build.real)

    def gradient(self, weights: Pointer, at: Value | int, lanes: int) -> Value:
        """Load the sample's gradient, from channel ``at`` of the run on."""
        value, is_weighted = (self.place + at).load(lanes), build.traits.mixing == "depthwise"
        return value * (weights + self.weight + at).load(lanes) if is_weighted else value


def _in_strips(plan: Sampling, pixels: Value) -> Iterator[Value]:
    """Go down the tile in narrow strips, since what whole rows of a volume reach outgrows the cache."""
    width = minimum(as_value(row_of(ResultAxis, plan.geometry.axes, 2).length), pixels)
    for left in loop(0, width, _STRIP):
        for row in loop(0, pixels, width):
            yield from loop(row + left, minimum(row + minimum(left + _STRIP, width), pixels))


def _each_sample(plan: Sampling, run: Run, pixels: Value) -> Iterator[tuple[_Sample, Value | int]]:
    """Loop over the tile's samples. Each comes with the run's length, which is unrolled if it is common."""
    starts, channels = _starts(plan, run), as_value(run.channels)
    for count in common_counts(channels, *((8, 16, 32) if build.traits.sliced else (16, 32, 64))):
        for pixel in _in_strips(plan, pixels) if build.traits.rank == 3 else loop(0, pixels):
            first = entry(plan, pixel, 0)
            for tap in loop(0, plan.geometry.taps):
                yield _Sample(plan, run, starts, pixel, tap, first), count


@primitive
def gather_sum(plan: Sampling, run: Run, pixels: Value, weights: Pointer, add: Value) -> None:
    """Compute ``result[pixel, channel] += sum(weight[tap, channel] * sample for each tap)``.

    A plain sum has no weights. Unless ``add`` is set, the result starts from zero.
    """
    if build.traits.mixing == "matrix":
        return
    starts, channels = _starts(plan, run), as_value(run.channels)
    for count, pixel in ((count, p) for count in common_counts(channels, 16, 32) for p in loop(0, pixels)):
        first = entry(plan, pixel, 0)
        out = plan.own.result + pixel * plan.tiling.output_step + run.first_channel
        for span in spans(count, 4):
            sums = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
            for tap in loop(0, plan.geometry.taps):
                sample = _Sample(plan, run, starts, pixel, tap, first)
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    value = (sample.corner(0) + at).load(lanes) * sample.coefficient(0)
                    for k in range(1, build.traits.corners):
                        value = fma((sample.corner(k) + at).load(lanes), sample.coefficient(k), value)
                    if build.traits.mixing == "depthwise":
                        cell.value = fma(value, (weights + sample.weight + at).load(lanes), cell.value)
                    else:
                        cell.value = cell.value + value
            for adding in cases((True, add > 0), (False, None)):
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    (out + at).store(cell.value + (out + at).load(lanes) if adding else cell.value)


def _visit(plan: Sampling, run: Run, pixels: Value, weights: Pointer, *steps: str) -> None:
    """Do any of "gather", "scatter" and "dot" in one walk over the table."""
    mixing, corners = build.traits.mixing, build.traits.corners
    gather, dot = "gather" in steps and mixing != "sum", "dot" in steps and corners > 1
    for sample, count in _each_sample(plan, run, pixels):
        width = max(min(count, build.lanes) if isinstance(count, int) else build.lanes, 4)
        sums = [Cell(constant(0, build.real, width)) for _ in range(corners * dot)]
        # The next slice is read at about the same pixels. Those of a volume are too many to keep.
        if build.traits.sliced and mixing == "matrix" and corners < 8:
            for used, adds in ((gather or dot, False), ("scatter" in steps, True)):
                for k in range(0, corners * used, 3):
                    (sample.corner(k, adds) + plan.tiling.slice * plan.tiling.channel_step).prefetch()
        for span in spans(count, 4):
            values = [sample.gradient(weights, at, lanes) for at, lanes in span]  # unused loads vanish
            blends: dict[int, Value] = {}
            for k in range(corners):  # one at a time: there are too few registers for all
                source, coefficient = sample.corner(k), sample.coefficient(k)
                for i, (at, lanes) in enumerate(span):
                    pixel = (source + at).load(lanes)
                    blends[i] = fma(pixel, coefficient, blends.get(i))
                    if dot:
                        sums[k].value = fma(values[i].widened(width), pixel.widened(width), sums[k].value)
            for k in range(corners * ("scatter" in steps)):
                target, coefficient = sample.corner(k, True), sample.coefficient(k)
                for value, (at, lanes) in zip(values, span, strict=True):
                    (target + at).store(fma(value, coefficient, (target + at).load(lanes)))
            for blend, (at, lanes) in zip(blends.values(), span, strict=True):
                if gather and mixing == "matrix":
                    (sample.place + at).store(blend)
                elif gather:
                    place = plan.own.columns + sample.weight + at
                    place.store(fma(blend, (sample.place + at).load(lanes), place.load(lanes)))
        for first in range(0, len(sums), 4):
            dots, found = sample.dots + first, totals([cell.value for cell in sums[first : first + 4]])
            dots.store(dots.load(found.lanes) + found)


@primitive
def gather(plan: Sampling, run: Run, pixels: Value, weights: Pointer) -> None:
    """Compute ``columns[pixel, tap, channel] = sample``.

    For depthwise weights, compute their gradient: ``columns[tap, channel] += sample * d_result``.
    """
    _visit(plan, run, pixels, weights, "gather")


@primitive
def scatter(plan: Sampling, run: Run, pixels: Value, weights: Pointer) -> None:
    """Compute ``accumulator[corner, channel] += coefficient * d_sample`` for each sample's corners."""
    _visit(plan, run, pixels, weights, "scatter")


@primitive
def dot(plan: Sampling, run: Run, pixels: Value, weights: Pointer) -> None:
    """Compute ``dots[tap, pixel, corner] += sum(image[corner, channel] * d_sample for each channel)``."""
    _visit(plan, run, pixels, weights, "dot")


@primitive
def gather_scatter_dot(plan: Sampling, run: Run, pixels: Value, weights: Pointer) -> None:
    """Do all three at once, as training needs. In ``own.columns``, a sample replaces its own gradient."""
    _visit(plan, run, pixels, weights, "gather", "scatter", "dot")
