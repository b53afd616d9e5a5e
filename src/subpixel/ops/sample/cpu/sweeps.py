"""The prefilter's kernel: for each pole z, sweep y[i] = x[i] + z·(y[i − 1] − x[i]) up a line and down it.

In this form a flat stretch stays exactly flat. A task copies some lines into a tile, where they lie side by
side, and vectors run across them. ``subpixel.reference.splines`` says how gaps are bridged.
"""

import math
from collections.abc import Iterator, Sequence

from subpixel.cpu.kernels.bridge import kernel, primitive, row_of
from subpixel.cpu.kernels.move import call_mover
from subpixel.cpu.kernels.vector import (
    I8,
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    select,
    spans,
    when,
)
from subpixel.cpu.records import View
from subpixel.ops.sample.cpu.records import OuterAxis, Prefilter
from subpixel.ops.sample.cpu.table import is_finite


def views_at(source: View, target: View, outer: Pointer, axes: Value, number: Value) -> tuple[View, View]:
    """Move both views to the place of this ``number`` on the ``outer`` axes. The first runs fastest."""
    rest, reads, writes = Cell(number), Cell(as_value(source.address)), Cell(as_value(target.address))
    for index in loop(0, axes):
        axis = row_of(OuterAxis, outer, index)
        reads.value += rest.value % axis.length * axis.source_step
        writes.value += rest.value % axis.length * axis.target_step
        rest.value //= axis.length
    return source._replace(address=reads.value), target._replace(address=writes.value)  # type: ignore[arg-type]


class _Vectors:
    """Reads and writes one pixel of a few vectors of a tile's lines."""

    def __init__(self, job: Prefilter, span: Sequence[tuple[Value, int]]) -> None:
        self._job, self._span = job, span

    def __getitem__(self, pixel: Value | int) -> list[Value]:
        return [(self._job.tile + pixel * self._job.width + at).load(lanes) for at, lanes in self._span]

    def __setitem__(self, pixel: Value | int, values: Sequence[Value]) -> None:
        for (at, _), value in zip(self._span, values, strict=True):
            (self._job.tile + pixel * self._job.width + at).store(value)


def _vectors(job: Prefilter, lines: Value, together: int = 1) -> Iterator[_Vectors]:
    return (_Vectors(job, span) for span in spans(lines, together))


def _margin_pixels(job: Prefilter, margin: Value) -> Iterator[tuple[Value, Value]]:
    """Yield each pixel of both margins, with the pixel of the image that is next to that margin."""
    for step in loop(0, margin):
        yield step, job.margin
        yield job.n - 1 - step, job.n - 1 - job.margin


def _scale_ends(job: Prefilter, lines: Value, factor: float) -> None:
    """Scale a mirrored line's two ends, at which alone the filter differs from its transpose."""
    with when((job.transposed > 0) & (job.mirrors > 0)):
        for tile in _vectors(job, lines):
            for end in (0, job.n - 1):
                tile[end] = [value * factor for value in tile[end]]


def _sweep(job: Prefilter, tile: _Vectors, sweep: Value) -> None:
    reals, down, last = job.reals + 1 + sweep * (job.terms + 1), (sweep & 1) > 0, job.n - 1
    pole, edge = reals[0], tile[select(down, last, 0)]
    cells = [Cell(constant(0, build.real, value.lanes)) for value in edge]
    for term in loop(0, job.terms):
        for cell, value, own in zip(cells, tile[job.pixels[sweep * job.terms + term]], edge, strict=True):
            cell.value = fma(value - own, reals[term + 1], cell.value)
    for cell, own in zip(cells, edge, strict=True):
        cell.value += own
    tile[select(down, last, 0)] = [cell.value for cell in cells]
    for step in loop(1, job.n):
        pixel = select(down, last - step, step)
        for cell, value in zip(cells, tile[pixel], strict=True):
            cell.value = fma(cell.value - value, pole, value)
        tile[pixel] = [cell.value for cell in cells]


def _bridge_gaps(job: Prefilter, lines: Value) -> None:
    """Note each pixel that is not finite in ``job.gaps``, and replace it by the nearest that is."""
    job.gaps.clear(job.n * job.width)
    for line in loop(0, lines):
        pixels, start = job.tile + line, Cell(constant(0))  # of the gap, if there is one
        for stop in loop(0, job.n + 1):
            value = pixels[minimum(stop, job.n - 1) * job.width]
            with when(stop.equals(job.n) | is_finite(value)):
                with when(start.value < stop):
                    before = pixels[maximum(start.value - 1, 0) * job.width]
                    before = select(start.value > job.margin, before, value)
                    after = select(stop < job.n - job.margin, value, before)
                    for at in loop(start.value, stop):
                        pixel, side = pixels + at * job.width, 2 * at - (start.value - 1 + stop)
                        kind = select(pixel[0] > 0, 2, select(pixel[0] < 0, constant(3, I8), 1))
                        (job.gaps + at * job.width + line).store(kind)
                        pixel.store(select(side < 0, before, select(side > 0, after, before / 2 + after / 2)))
                start.value = stop + 1


def _restore_gaps(job: Prefilter, lines: Value) -> None:
    for pixel in loop(0, job.n):
        for ((at, lanes),) in spans(lines):
            kind, values = (job.gaps + pixel * job.width + at).load(lanes), job.tile + pixel * job.width + at
            is_nan, infinity = kind.equals(1), select(kind > 2, constant(-math.inf, build.real), math.inf)
            gap = select(is_nan, math.nan, infinity)
            values.store(select(kind > 0, gap, values.load(lanes)))


def _blend(job: Prefilter, lines: Value) -> None:
    """Sample the tile's lines into ``job.blended``, as a central tap plus the differences from it."""
    blend = job.blend
    for at in loop(0, lines):
        (job.tile + job.n * job.width + at).store(job.reals[0])
    for index in loop(0, blend.size):
        pixels, weights = blend.pixels + index * blend.taps, blend.weights + index * blend.taps
        for span in spans(lines, 4):
            tile = _Vectors(job, span)
            centres = tile[pixels[(blend.taps - 1) // 2]]
            cells = [Cell(constant(0, build.real, centre.lanes)) for centre in centres]
            for tap in loop(0, blend.taps):
                for cell, value, centre in zip(cells, tile[pixels[tap]], centres, strict=True):
                    cell.value = fma(value - centre, weights[tap], cell.value)
            for (at, _), cell, centre in zip(span, cells, centres, strict=True):
                (job.blended + index * job.width + at).store(centre + cell.value)


@primitive
def _prefilter(job: Prefilter, task: Value) -> None:
    blocks, zero, one = (job.lines + job.width - 1) // job.width, constant(0), constant(1)
    line = task % blocks * job.width
    source, target = views_at(job.source, job.target, job.outer, job.outer_axes, task // blocks)
    lines, is_transposed = minimum(job.width, job.lines - line), job.transposed > 0
    added, dropped = select(is_transposed, 0, job.margin), select(is_transposed, job.margin, 0)

    def move(view: View, tile: Pointer, pixels: Value) -> None:
        call_mover(view, zero, line, lines, zero, pixels, tile, one, job.width)

    attempts = Cell(one)  # a second one bridges the gaps that the first has shown
    for attempt in loop(0, attempts):
        move(source, job.tile + added * job.width, job.n - 2 * added)
        for tile in _vectors(job, lines):
            for pixel, edge in _margin_pixels(job, added):
                tile[pixel] = [select(job.clamps > 0, value, job.reals[0]) for value in tile[edge]]
        with when(attempt > 0):
            _bridge_gaps(job, lines)
        _scale_ends(job, lines, 2)
        for tile in _vectors(job, lines, 8):
            for sweep in loop(0, job.sweeps):
                _sweep(job, tile, sweep)
        _scale_ends(job, lines, 0.5)
        with when(attempt > 0):
            _restore_gaps(job, lines)
        for at in loop(0, lines * job.bridges):  # the last sweep has carried any gap to the first pixel
            attempts.value = select(is_finite(job.tile[at]), attempts.value, 2)
    for tile in _vectors(job, lines):
        for pixel, edge in _margin_pixels(job, dropped * job.clamps):
            tile[edge] = [value + other for value, other in zip(tile[edge], tile[pixel], strict=True)]
    for blends in cases((True, job.blend.taps > 0), (False, None)):
        if blends:
            _blend(job, lines)
            move(target, job.blended, job.blend.size)
        else:
            move(target, job.tile + dropped * job.width, job.n - 2 * dropped)


@kernel
def prefilter(job: Prefilter, task: int) -> None:
    """Filter some lines. For each pole z, up and then down: ``y[i] = x[i] + z * (y[i - 1] - x[i])``."""
    _prefilter(job, task)
