"""Depthwise kernels, with vectors across the channels. There are at least as many of those as lanes."""

from collections.abc import Iterator

from subpixel.cpu.kernels.bridge import kernel, pointer_at, primitive, row_of
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import Cell, Pointer, Value, build, cases, constant, fma, loop, minimum
from subpixel.cpu.records import Reals
from subpixel.ops.conv_transpose.cpu.records import Band, Depthwise, Pixels, Run, Tap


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


def _taps(plan: Depthwise, row: Value, run: Run, source: Pointer) -> Iterator[tuple[int, Pointer]]:
    """Yield each tap's offset among the weights, and the pixel that it reads for the run's first column."""
    for i in loop(plan.row_starts[row], plan.row_starts[row + 1]):
        line = source + row_of(Tap, plan.row_taps, i).source * plan.source.width * plan.source.step
        for j in loop(run.first_tap, run.end_tap):
            pixel = line + row_of(Tap, plan.column_taps, j).source * plan.source.step
            yield row_of(Tap, plan.row_taps, i).weight + row_of(Tap, plan.column_taps, j).weight, pixel


@primitive
def _fill_row(plan: Depthwise, row: Value, target: Pointer, source: Pointer) -> None:
    lanes, source_step = build.lanes, plan.source_stride * plan.source.step
    target_step = plan.target_stride * plan.target.step
    for number in loop(0, plan.run_count):
        run = row_of(Run, plan.runs, number)
        for pixels in cases((4, run.columns >= 4), (1, None)):
            for start in loop(0, run.columns, pixels):
                index = minimum(start, run.columns - pixels)
                for _, at, vectors in _spans(plan):
                    bias = [(plan.weights + at + v * lanes).load(lanes) for v in range(vectors)]
                    sums = [[Cell(value) for _ in range(pixels)] for value in bias]
                    for weight, pixel in _taps(plan, row, run, source + index * source_step + at):
                        for v, cells in enumerate(sums):
                            factor = (plan.weights + plan.weight_step + weight + at + v * lanes).load(lanes)
                            for i, cell in enumerate(cells):
                                value = (pixel + i * source_step + v * lanes).load(lanes)
                                cell.value = fma(value, factor, cell.value)
                    for i in range(pixels):
                        out = target + run.column * plan.target.step + (index + i) * target_step + at
                        for v, cells in enumerate(sums):
                            if v * build.isa.vector_bytes % 64 == 0:  # waiting for memory is the limit
                                (out + v * lanes + 4 * pixels * target_step).prefetch()
                            (out + v * lanes).store(cells[i].value)


@primitive
def _add_row(plan: Depthwise, row: Value, target: Pointer, source: Pointer, total: Pointer) -> None:
    lanes, step = build.lanes, plan.source_stride * plan.source.step
    for number in loop(0, plan.run_count):
        run = row_of(Run, plan.runs, number)
        for weight, pixel in _taps(plan, row, run, source):
            for start, at, vectors in _spans(plan):
                sums = [Cell(constant(0, build.real, lanes)) for _ in range(vectors)]
                for index in loop(0, run.columns):
                    pair = pixel + index * step + at, target + (run.column + index) * plan.target.step + at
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
def _rows(plan: Depthwise, side: Pixels, image: int, first: int, end: int, reads: int) -> Reals:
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
