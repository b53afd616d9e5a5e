"""Average the taps of each bin, and spread a gradient back over them."""

from collections.abc import Iterator

from subpixel.cpu.kernels import vector
from subpixel.cpu.kernels.bridge import kernel, primitive, row_of
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.vector import Cell, Pointer, Span, Value, build, constant, fma, loop
from subpixel.cpu.records import Reals
from subpixel.ops.roi_align.cpu.records import Buffers, PixelRange, Pooling
from subpixel.ops.roi_align.cpu.taps import Bins, Box, Grid, Taps, covered

_LONG = 1024  # a bin with more taps is summed in float64


def _bin_pixels(
    grid: Grid, row: Value, column: Value, slab: Pointer, row_step: Value, step: Value
) -> Iterator[tuple[Pointer, Value]]:
    y, x = grid.y, grid.x
    first, end = x.starts[column], x.starts[column + 1]
    for i in loop(y.starts[row], y.starts[row + 1]):
        line, weight = slab + y.pixels[i] * row_step, y.weights[i]
        for j in loop(first, end):
            yield line + x.pixels[j] * step, weight * x.weights[j]


def _bins(grid: Grid, tile: Pointer, channels: Value) -> Iterator[tuple[Value, Value, Pointer, Span]]:
    rows, columns = grid.rows, grid.columns
    for row in loop(rows.first, rows.end):
        for column in loop(columns.first, columns.end):
            place = (row - rows.first) * (columns.end - columns.first) + column - columns.first
            for span in vector.spans(channels, 8):
                yield row, column, tile + place * channels, span


@primitive
def average(grid: Grid, tile: Pointer, channels: Value, slab: Pointer, width: Value, step: Value) -> None:
    """Set each ``tile[bin, :]`` to the sum of ``y.weight * x.weight * slab[y.pixel, x.pixel, :]``."""
    for row, column, out, span in _bins(grid, tile, channels):
        y, x = grid.y.starts, grid.x.starts
        taps = (y[row + 1] - y[row]) * (x[column + 1] - x[column])
        for kind in vector.cases((build.real, taps <= _LONG), (vector.F64, None)):
            sums = [Cell(constant(0, kind, lanes)) for _, lanes in span]
            for pixel, weight in _bin_pixels(grid, row, column, slab, width * step, step):
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    cell.value = fma((pixel + at).load(lanes).to(kind), weight.to(kind), cell.value)
            for cell, (at, _) in zip(sums, span, strict=True):
                (out + at).store(cell.value.to(build.real))


@primitive
def fetch(grid: Grid, slab: Pointer, width: Value, step: Value) -> None:
    """Ask for all of a box's pixels at once. The sums over few channels would wait for each in turn."""
    y, x = grid.y, grid.x
    for i in loop(y.starts[grid.rows.first], y.starts[grid.rows.end]):
        line = slab + y.pixels[i] * width * step
        for j in loop(x.starts[grid.columns.first], x.starts[grid.columns.end], 2):
            (line + x.pixels[j] * step).prefetch()


@primitive
def spread(grid: Grid, tile: Pointer, channels: Value, slab: Pointer, width: Value, step: Value) -> None:
    """Add ``y.weight * x.weight * tile[bin, :]`` to the slab, which is the adjoint of :func:`average`."""
    for row, column, source, span in _bins(grid, tile, channels):
        values = [(source + at).load(lanes) for at, lanes in span]
        for pixel, weight in _bin_pixels(grid, row, column, slab, width * step, step):
            for value, (at, lanes) in zip(values, span, strict=True):
                (pixel + at).store(fma(value, weight, (pixel + at).load(lanes)))


@kernel
def list_ranges(own: Buffers, x: Taps, columns: Bins, joined: bool) -> int:
    """List the pixels that ``x`` touches, with neighbours ``joined`` in one range, and count the ranges."""
    left, right = covered(x, columns)
    for pixel in range(left, right):
        own.touched[pixel] = 0
    for index in range(x.starts[columns.end]):
        own.touched[x.pixels[index]] = 1
    count = 0
    for pixel in range(left, right):
        if own.touched[pixel] and joined and pixel > left and own.touched[pixel - 1]:
            own.ranges[2 * count - 1] += 1  # the latest range gets one more pixel
        elif own.touched[pixel]:
            own.ranges[2 * count], own.ranges[2 * count + 1] = PixelRange(first=pixel, pixels=1)
            count += 1
    return count


@kernel
def average_layer(
    plan: Pooling, box: Box, unit: Taps, layer: int, ranges: int, channels: int, slab: Reals, step: int
) -> None:
    """Average a layer of a volume over z and y into a line, and then along that; backward, the reverse."""
    tile, line, along_line = plan.own.tile, plan.own.line, Grid(unit, box.x, Bins(0, 1), box.columns)
    layers = Bins(layer, layer + 1)
    for row in range(box.rows.first, box.rows.end):
        if plan.backward:
            for index in range(ranges):
                touched = row_of(PixelRange, plan.own.ranges, index)
                clear(line + touched.first * channels, touched.pixels * channels)
            spread(along_line, tile, channels, line, 0, channels)
        for index in range(ranges):  # the pixels of a range count as the channels of one
            touched = row_of(PixelRange, plan.own.ranges, index)
            left, length = touched.first, touched.pixels * channels
            into_line = Grid(box.z, box.y, layers, Bins(row, row + 1))
            part, pixels = line + left * channels, slab + left * step
            if plan.backward:
                spread(into_line, part, length, pixels, plan.height, plan.width * step)
            else:
                average(into_line, part, length, pixels, plan.height, plan.width * step)
        if not plan.backward:
            average(along_line, tile, channels, line, 0, channels)
        tile = tile + (box.columns.end - box.columns.first) * channels
