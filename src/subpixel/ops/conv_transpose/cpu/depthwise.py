"""Depthwise kernels, with vectors across the channels. There are at least as many of those as lanes."""

from collections.abc import Iterator, Sequence

from subpixel.cpu.kernels.bridge import kernel, pointer_at, primitive, row_of
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import (
    Cell,
    Operand,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    constant,
    fma,
    loop,
    minimum,
)
from subpixel.cpu.records import Reals
from subpixel.ops.conv_transpose.cpu.records import Band, ColumnSet, Depthwise, DepthwiseArray, Tap

_PIXELS = 16  # that go through all channels before the next do


def _spans(plan: Depthwise) -> Iterator[tuple[Value, Value, int]]:
    """Cover the channels with (first channel among the weights, that in a pixel, number of vectors).

    The last vector overlaps the one before in a pixel. Among the weights it has a place of its own.
    """
    lanes, most, channels = build.lanes, build.isa.block_vectors, plan.channels
    done = channels & (-most * lanes)
    for start in loop(0, done, most * lanes):
        yield start, start, most
    if most > 2:
        for start in loop(done, channels & (-2 * lanes), 2 * lanes):
            yield start, start, 2
    for start in loop(channels & (-2 * lanes), channels, lanes):
        yield start, minimum(start, channels - lanes), 1


def _tap(plan: Depthwise, i: Value, j: Value | int, source: Pointer) -> tuple[int, Pointer]:
    """Return a tap's offset among the weights, and the pixel that it reads for its set's first column."""
    down, across = row_of(Tap, plan.row_taps, i), row_of(Tap, plan.column_taps, j)
    line = source + down.source * plan.source.width * plan.source.step
    return down.weight + across.weight, line + across.source * plan.source.step


def _taps(
    plan: Depthwise, row: Value, column_set: ColumnSet, source: Pointer
) -> Iterator[tuple[int, Pointer]]:
    for i in loop(plan.row_starts[row], plan.row_starts[row + 1]):
        for j in loop(column_set.first_tap, column_set.end_tap):
            yield _tap(plan, i, j, source)


def _store(place: Pointer, values: Sequence[Value], ahead: Operand) -> None:
    """Store vectors, and fetch those so far ``ahead``, since waiting for memory is the limit."""
    for v, value in enumerate(values):
        if v * build.isa.vector_bytes % 64 == 0:
            (place + v * build.lanes + ahead).prefetch()
        (place + v * build.lanes).store(value)


@primitive
def _fill_row(plan: Depthwise, row: Value, target: Pointer, source: Pointer) -> None:
    has_two_rows = (plan.row_starts[row + 1] - plan.row_starts[row]).equals(2)
    for number in loop(0, plan.set_count):
        column_set = row_of(ColumnSet, plan.column_sets, number)
        is_square = has_two_rows & as_value(column_set.end_tap - column_set.first_tap).equals(2)
        for fill in cases((_fill_by_four_taps, is_square), (_fill_columns, None)):
            fill(plan, row, column_set, target + column_set.column * plan.target.step, source)


def _fill_columns(
    plan: Depthwise, row: Value, column_set: ColumnSet, target: Pointer, source: Pointer
) -> None:
    lanes, source_step = build.lanes, plan.source_stride * plan.source.step
    target_step = plan.target_stride * plan.target.step
    for pixels in cases((4, as_value(column_set.columns) >= 4), (1, None)):
        for start in loop(0, column_set.columns, pixels):
            index = minimum(start, column_set.columns - pixels)
            for _, at, vectors in _spans(plan):
                bias = [(plan.weights + at + v * lanes).load(lanes) for v in range(vectors)]
                sums = [[Cell(value) for value in bias] for _ in range(pixels)]
                for weight, pixel in _taps(plan, row, column_set, source + index * source_step + at):
                    for v in range(vectors):
                        factor = (plan.weights + plan.weight_step + weight + at + v * lanes).load(lanes)
                        for i, cells in enumerate(sums):
                            value = (pixel + i * source_step + v * lanes).load(lanes)
                            cells[v].value = fma(value, factor, cells[v].value)
                for i, cells in enumerate(sums):
                    place = target + (index + i) * target_step + at
                    _store(place, [cell.value for cell in cells], 4 * pixels * target_step)


def _fill_by_four_taps(
    plan: Depthwise, row: Value, column_set: ColumnSet, target: Pointer, source: Pointer
) -> None:
    """Keep the weights in registers, for the two taps an axis of a kernel that is twice the stride."""
    lanes, source_step = build.lanes, plan.source_stride * plan.source.step
    target_step = plan.target_stride * plan.target.step
    taps = [
        _tap(plan, plan.row_starts[row] + i, column_set.first_tap + j, source) for i in (0, 1) for j in (0, 1)
    ]
    for start in loop(0, column_set.columns, _PIXELS):
        for _, at, vectors in _spans(plan):
            places = [at + v * lanes for v in range(vectors)]
            bias = [(plan.weights + place).load(lanes) for place in places]
            weights = plan.weights + plan.weight_step
            factors = [[(weights + weight + place).load(lanes) for place in places] for weight, _ in taps]
            for index in loop(start, minimum(start + _PIXELS, column_set.columns)):
                sums = list(bias)
                for (_, pixel), of_tap in zip(taps, factors, strict=True):
                    for v, factor in enumerate(of_tap):
                        value = (pixel + (index * source_step + at) + v * lanes).load(lanes)
                        sums[v] = fma(value, factor, sums[v])
                _store(target + index * target_step + at, sums, _PIXELS * target_step)


@primitive
def _add_row(plan: Depthwise, row: Value, target: Pointer, source: Pointer, total: Pointer) -> None:
    lanes, step = build.lanes, plan.source_stride * plan.source.step
    for number in loop(0, plan.set_count):
        column_set = row_of(ColumnSet, plan.column_sets, number)
        for weight, pixel in _taps(plan, row, column_set, source):
            for start, at, vectors in _spans(plan):
                sums = [Cell(constant(0, build.real, lanes)) for _ in range(vectors)]
                for index in loop(0, column_set.columns):
                    pair = (
                        pixel + index * step + at,
                        target + (column_set.column + index) * plan.target.step + at,
                    )
                    for v, cell in enumerate(sums):
                        left, right = [(side + v * lanes).load(lanes) for side in pair]
                        cell.value = fma(left, right, cell.value)
                for v, cell in enumerate(sums):
                    place = total + weight + start + v * lanes
                    if vectors == 1:  # shift out the lanes that overlap the vector before
                        plan.spare.store(cell.value.widened(2 * lanes))
                        cell.value = (plan.spare + (start - at)).load(lanes)
                    place.store(place.load(lanes) + cell.value)


@kernel
def _rows(plan: Depthwise, side: DepthwiseArray, image: int, first: int, end: int, reads: int) -> Reals:
    """Make these rows available, in place or in the tile, and return where row 0 would be."""
    if side.in_place:
        return pointer_at(side.array.address + image * side.array.image, side.tile)
    if reads:
        count = (end - first) * side.width
        move(side.array, image, 0, plan.channels, first * side.width, count, side.tile, 1, side.step)
    return side.tile + -first * side.width * side.step


@kernel
def convolve(plan: Depthwise, task: int) -> None:
    """Compute one band: ``target[pixel, :] = bias + sum(weights[tap, :] * source[tap.source, :])``."""
    image, band = task // plan.band_count, row_of(Band, plan.bands, task % plan.band_count)
    source, width = _rows(plan, plan.source, image, band.source_first, band.source_end, 1), plan.target.width
    for row in range(band.first, band.end):
        target = _rows(plan, plan.target, image, row, row + 1, 0) + row * width * plan.target.step
        _fill_row(plan, row, target, source)
        if not plan.target.in_place:
            move(plan.target.array, image, 0, plan.channels, row * width, width, target, 1, plan.target.step)


@kernel
def correlate(plan: Depthwise, team: int) -> None:
    """Sum ``weights[team, tap, :] += target[pixel, :] * source[tap.source, :]``. The target is the input."""
    jobs, total = plan.images * plan.band_count, plan.weights + team * plan.taps * plan.weight_step
    clear(total, plan.taps * plan.weight_step)
    for job in range(team * jobs // plan.teams, (team + 1) * jobs // plan.teams):
        image, band = job // plan.band_count, row_of(Band, plan.bands, job % plan.band_count)
        source = _rows(plan, plan.source, image, band.source_first, band.source_end, 1)
        for row in range(band.first, band.end):
            target = _rows(plan, plan.target, image, row, row + 1, 1)
            _add_row(plan, row, target + row * plan.target.width * plan.target.step, source, total)
