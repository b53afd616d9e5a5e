"""Kernels for windows around given centres.

Vectors run across channels for the dot products at the stops, and across a tile's pixels to blend those.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from subpixel.cpu.kernels.bridge import inlined_kernel, kernel, primitive, row_of
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import (
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    constant,
    fma,
    loop,
    minimum,
    select,
    spans,
    totals,
)
from subpixel.cpu.records import Reals
from subpixel.ops.correlate.cpu.records import BUNDLE, LARGEST_UNION, StopPattern, Windows

_FAR = 2**40  # from here no window reaches any image


@kernel
def _locate(job: Windows, image: int, pixel: int, count: int) -> None:
    """Split a tile's centres into first stops and fractions."""
    move(job.centres, image, 0, job.rank, pixel, count, job.fractions, job.tile, 1)
    for component in range(job.rank):
        axis = 3 - job.rank + component
        first, fractions = row_of(StopPattern, job.axes, axis).first, job.fractions + component * job.tile
        for p in range(count):
            centre, start = fractions[p], -2 * _FAR
            if abs(centre) < _FAR:
                low = np.floor(centre)
                fractions[p], start = centre - low, int(low) + first
            elif not (job.marks_nan and math.isnan(centre)):
                fractions[p] = 0
            job.starts[axis * job.tile + p] = start


@primitive
def _weigh_corners(job: Windows, sloped: Value) -> None:
    """Fill ``weights``, with one more derivative along the component ``sloped``."""
    lanes = build.lanes
    for corner in loop(0, constant(1) << job.rank):
        for p in loop(0, job.tile, lanes):
            weight = Cell(constant(1, build.real, lanes))
            for component in loop(0, job.rank):
                order = as_value(row_of(StopPattern, job.axes, component + 3 - job.rank).order)
                order = select(component.equals(sloped), order + 1, order)
                is_above = (corner >> (job.rank - 1 - component) & 1) > 0
                fraction = (job.fractions + component * job.tile + p).load(lanes)
                slope = select(
                    order > 1, constant(0, build.real), select(is_above, constant(1, build.real), -1)
                )
                weight.value *= select(order > 0, slope, select(is_above, fraction, 1 - fraction))
            (job.weights + corner * job.tile + p).store(weight.value)


def _corners(job: Windows, tap: Value, p: Value) -> Iterator[tuple[Value, Pointer]]:
    """Yield the weight and the stop of each corner of a tap, for a vector of pixels."""
    first = job.firsts[tap]
    for corner in loop(0, constant(1) << job.rank):
        weight = (job.weights + corner * job.tile + p).load(build.lanes)
        yield weight, job.by_stop + (first + job.corners[corner]) * job.tile + p


def _blended(job: Windows, tap: Value, p: Value) -> Value:
    total = Cell(constant(0, build.real, build.lanes))
    for weight, stop in _corners(job, tap, p):
        total.value = fma(weight, stop.load(build.lanes), total.value)
    return total.value


@primitive
def _blend(job: Windows, count: Value) -> None:
    for tap in loop(0, job.taps):
        for p in loop(0, count, build.lanes):
            (job.by_tap + tap * job.tile + p).store(_blended(job, tap, p))


@primitive
def _add_slopes(job: Windows, count: Value, slopes: Pointer) -> None:
    """Add the dot product of ``by_tap`` with what `_blend` would write there."""
    for tap in loop(0, job.taps):
        for p in loop(0, count, build.lanes):
            grad, total = (job.by_tap + tap * job.tile + p).load(build.lanes), slopes + p
            total.store(fma(grad, _blended(job, tap, p), total.load(build.lanes)))


@primitive
def _spread(job: Windows, count: Value) -> None:
    """Add the transpose of `_blend` to ``by_stop``."""
    for tap in loop(0, job.taps):
        for p in loop(0, count, build.lanes):
            grad = (job.by_tap + tap * job.tile + p).load(build.lanes)
            for weight, stop in _corners(job, tap, p):
                stop.store(fma(weight, grad, stop.load(build.lanes)))


@inlined_kernel
def _stop(axis: StopPattern, start: int, index: int) -> int:
    return start + (index >> axis.paired) * axis.dilation + (index & axis.paired)


@kernel
def _list_stops(
    job: Windows, start: tuple[int, int, int], more: tuple[int, int, int], first: int, end: int
) -> int:
    """List a window's stops among the pixels from ``first`` to ``end``, and count them.

    On each axis the window begins at ``start``, and has ``more`` stops than usual.
    """
    deep, down, across = (
        row_of(StopPattern, job.axes, 0),
        row_of(StopPattern, job.axes, 1),
        row_of(StopPattern, job.axes, 2),
    )
    rows, columns, listed = down.stops + more[1], across.stops + more[2], 0
    width, paired, dilation = across.length, across.paired, across.dilation
    for i in range(deep.stops + more[0]):
        z = _stop(deep, start[0], i)
        for j in range(rows if 0 <= z < deep.length else 0):
            y = _stop(down, start[1], j)
            if 0 <= y < down.length:
                line, slot = (z * down.length + y) * width, (i * rows + j) * columns
                low, high = max(first - line, 0), min(end - line, width)
                for k in range(columns if low < high else 0):
                    x = start[2] + (k >> paired) * dilation + (k & paired)
                    if low <= x < high:
                        job.places[listed], job.slots[listed] = (line + x) * job.pixel_step, slot + k
                        listed += 1
    return listed


@inlined_kernel
def _list_own_stops(job: Windows, p: int, first: int, end: int) -> int:
    start = job.starts[p], job.starts[job.tile + p], job.starts[2 * job.tile + p]
    return _list_stops(job, start, (0, 0, 0), first, end)


def _products(run: Value, rows: Sequence[Pointer], columns: Sequence[Pointer]) -> list[list[Value]]:
    """Return for each row and column a vector whose lanes add up to their dot product."""
    lanes = max(build.lanes, 4)
    sums = [[Cell(constant(0, build.real, lanes)) for _ in columns] for _ in rows]
    for span in spans(run, lanes // build.lanes):
        at, count = span[0][0], sum(width for _, width in span)  # the whole span is loaded at once
        held = [(row + at).load(count).widened(lanes) for row in rows]
        for index, column in enumerate(columns):
            value = (column + at).load(count).widened(lanes)
            for cells, factor in zip(sums, held, strict=True):
                cells[index].value = fma(factor, value, cells[index].value)
    return [[cell.value for cell in cells] for cells in sums]


def _in_blocks(listed: Value, size: int) -> Iterator[list[Value]]:
    """Cover the listed stops with blocks. The last block repeats its last stop."""
    for first in loop(0, listed, size):
        yield [minimum(first + i, listed - 1) for i in range(size)]


@primitive
def _dot_one(job: Windows, b: Pointer, p: Value, listed: Value) -> None:
    for stops in _in_blocks(listed, 8):
        own = job.by_channel + p * job.run
        (sums,) = _products(as_value(job.run), [own], [b + job.places[i] for i in stops])
        fours = totals(sums[:4]), totals(sums[4:])
        for index, stop in enumerate(stops):
            (job.by_stop + job.slots[stop] * job.tile + p).store(fours[index // 4][index % 4])


@primitive
def _dot_bundle(job: Windows, b: Pointer, p: Value, listed: Value) -> None:
    own = [job.by_channel + (p + i) * job.run for i in range(BUNDLE)]
    for stops in _in_blocks(listed, 3):
        products = _products(as_value(job.run), [b + job.places[i] for i in stops], own)
        for stop, sums in zip(stops, products, strict=True):
            (job.union + job.slots[stop] * BUNDLE).store(totals(sums))


@inlined_kernel
def _extent(job: Windows, axis: int, p: int) -> tuple[int, int]:
    """Return the lowest first stop of a bundle's windows, and how far beyond it the highest is."""
    starts = job.starts + (axis * job.tile + p)
    low = min(starts[0], starts[1], starts[2], starts[3])
    return low, min(max(starts[0], starts[1], starts[2], starts[3]) - low, 1024)


@kernel
def _try_bundle(job: Windows, b: Reals, p: int) -> bool:
    """Take the dot products of a bundle on the union of its windows, unless they lie too far apart."""
    (z, deeper), (y, higher), (x, wider) = _extent(job, 0, p), _extent(job, 1, p), _extent(job, 2, p)
    depth, height = row_of(StopPattern, job.axes, 0).stops, row_of(StopPattern, job.axes, 1).stops
    width = row_of(StopPattern, job.axes, 2).stops
    rows, columns = height + higher, width + wider
    stops = (depth + deeper) * rows * columns
    if stops > LARGEST_UNION * job.stops or max(deeper, higher, wider) == 1024:
        return False
    listed = _list_stops(job, (z, y, x), (deeper, higher, wider), 0, _FAR << 20)
    if listed < stops:
        clear(job.union, stops * BUNDLE)
    _dot_bundle(job, b, p, listed)
    for own in range(p, p + BUNDLE):
        plane, row = job.starts[own] - z, job.starts[job.tile + own] - y
        column, target = job.starts[2 * job.tile + own] - x, job.by_stop + own
        for i in range(depth):
            for j in range(height):
                line = job.union + ((((plane + i) * rows + row + j) * columns + column) * BUNDLE + own - p)
                for k in range(width):
                    target[((i * height + j) * width + k) * job.tile] = line[k * BUNDLE]
    return True


@kernel
def _dot_stops(job: Windows, image: int, group: int, pixel: int, count: int) -> None:
    """Fill ``by_stop`` for a tile."""
    b = job.b + (image * job.image_step + group * job.run)
    move(job.a, image, group * job.run, job.run, pixel, count, job.by_channel, 1, job.run)
    clear(job.by_stop, job.stops * job.tile)
    for first in range(0, count, BUNDLE):
        if not (job.bundles and first + BUNDLE <= count and _try_bundle(job, b, first)):
            for p in range(first, min(first + BUNDLE, count)):
                _dot_one(job, b, p, _list_own_stops(job, p, 0, _FAR << 20))


@kernel
def _spread_taps(job: Windows, count: int) -> None:
    """Turn the gradient of a tile's taps into that of its stops."""
    _weigh_corners(job, -1)
    clear(job.by_stop, job.stops * job.tile)
    _spread(job, count)


@primitive
def _gather_one(job: Windows, b: Pointer, p: Value, listed: Value) -> None:
    for span in spans(as_value(job.run), 8):
        sums = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
        for stop in loop(0, listed):
            factor, pixel = job.by_stop[job.slots[stop] * job.tile + p], b + job.places[stop]
            for cell, (at, lanes) in zip(sums, span, strict=True):
                cell.value = fma(factor, (pixel + at).load(lanes), cell.value)
        for cell, (at, _) in zip(sums, span, strict=True):
            (job.by_channel + p * job.run + at).store(cell.value)


@primitive
def _scatter_one(job: Windows, d_b: Pointer, p: Value, listed: Value) -> None:
    for span in spans(as_value(job.run), 8):
        held = [(job.by_channel + p * job.run + at).load(lanes) for at, lanes in span]
        for stop in loop(0, listed):
            factor, pixel = job.by_stop[job.slots[stop] * job.tile + p], d_b + job.places[stop]
            for value, (at, lanes) in zip(held, span, strict=True):
                (pixel + at).store(fma(factor, value, (pixel + at).load(lanes)))


@inlined_kernel
def _tile(job: Windows, task: int) -> tuple[int, int, int]:
    """Return a task's image, its first pixel and their number."""
    tiles = (job.pixels + job.tile - 1) // job.tile
    pixel = task % tiles * job.tile
    return task // tiles, pixel, min(job.tile, job.pixels - pixel)


@kernel
def dot(job: Windows, task: int) -> None:
    """Compute a tile of the result; or, if there is ``d_centres``, of that."""
    image, pixel, count = _tile(job, task)
    _locate(job, image, pixel, count)
    clear(job.slopes, job.rank * job.tile)
    for group in range(job.groups):
        _dot_stops(job, image, group, pixel, count)
        if not job.d_centres.address:
            _weigh_corners(job, -1)
            _blend(job, count)
        move(job.results, image, group * job.taps, job.taps, pixel, count, job.by_tap, job.tile, 1)
        for component in range(job.rank if job.d_centres.address else 0):
            _weigh_corners(job, component)
            _add_slopes(job, count, job.slopes + component * job.tile)
    if job.d_centres.address:
        move(job.d_centres, image, 0, job.rank, pixel, count, job.slopes, job.tile, 1)


@kernel
def gather(job: Windows, task: int) -> None:
    """Compute a tile of the gradient of a."""
    image, pixel, count = _tile(job, task)
    _locate(job, image, pixel, count)
    for group in range(job.groups):
        move(job.results, image, group * job.taps, job.taps, pixel, count, job.by_tap, job.tile, 1)
        _spread_taps(job, count)
        b = job.b + (image * job.image_step + group * job.run)
        for p in range(count):
            _gather_one(job, b, p, _list_own_stops(job, p, 0, _FAR << 20))
        move(job.d_a, image, group * job.run, job.run, pixel, count, job.by_channel, 1, job.run)


@kernel
def scatter(job: Windows, task: int) -> None:
    """Compute a band of the gradient of b. Its terms come in the order of a's pixels, whatever the bands."""
    image, band, outer = task // job.bands, task % job.bands, row_of(StopPattern, job.axes, 3 - job.rank)
    low, high = band * outer.length // job.bands, (band + 1) * outer.length // job.bands
    inner = job.image_step // job.pixel_step // outer.length
    d_b, starts = job.b + image * job.image_step, job.starts + (3 - job.rank) * job.tile
    clear(d_b + low * inner * job.pixel_step, (high - low) * inner * job.pixel_step)
    for pixel in range(0, job.pixels, job.tile):
        count, reaching = min(job.tile, job.pixels - pixel), 0
        _locate(job, image, pixel, count)
        for p in range(count):
            reaching += low - outer.last <= starts[p] < high
        for group in range(job.groups if reaching else 0):
            move(job.results, image, group * job.taps, job.taps, pixel, count, job.by_tap, job.tile, 1)
            move(job.a, image, group * job.run, job.run, pixel, count, job.by_channel, 1, job.run)
            _spread_taps(job, count)
            for p in range(count):
                _scatter_one(
                    job, d_b + group * job.run, p, _list_own_stops(job, p, low * inner, high * inner)
                )
