"""Depthwise kernels, with vectors across the channels. There are at least as many of those as lanes."""

from collections.abc import Iterator
from typing import Any

from subpixel.cpu.kernels.bridge import kernel, pointer_at, primitive
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import Cell, Pointer, Value, build, cases, constant, fma, loop, minimum


def _spans(channels: Value) -> Iterator[tuple[Value, Value, int]]:
    """Runs of vectors: the first channel among the weights, that in a pixel, and their number.

    The last vector overlaps the one before in a pixel. Among the weights it has a place of its own.
    """
    lanes, most = build.lanes, build.isa.block_vectors
    done = channels & (-most * lanes)
    for start in loop(0, done, most * lanes):
        yield start, start, most
    if most > 2:
        for start in loop(done, channels & (-2 * lanes), 2 * lanes):
            yield start, start, 2
    for start in loop(channels & (-2 * lanes), channels, lanes):
        yield start, minimum(start, channels - lanes), 1


def _runs(d: Any) -> Iterator[list[Value]]:
    for index in loop(0, d.run_count):
        yield [d.runs[4 * index + field] for field in range(4)]


def _taps(d: Any, row: Value, first: Value, last: Value, source: Pointer) -> Iterator[tuple[Value, Pointer]]:
    """Each tap's offset among the weights, and the pixel that the first column of a run reads."""
    for down in loop(d.row_starts[row], d.row_starts[row + 1]):
        line = source + d.row_taps[2 * down + 1] * d.source.width * d.source.step
        for across in loop(first, last):
            pixel = line + d.column_taps[2 * across + 1] * d.source.step
            yield d.row_taps[2 * down] + d.column_taps[2 * across], pixel


@primitive
def _fill_row(d: Any, row: Value, target: Pointer, source: Pointer) -> None:
    lanes, steps = build.lanes, (d.source_stride * d.source.step, d.target_stride * d.target.step)
    for column, count, first, last in _runs(d):
        for pixels in cases((4, count >= 4), (1, None)):
            for start in loop(0, count, pixels):
                index = minimum(start, count - pixels)
                for _, at, vectors in _spans(d.channels):
                    bias = [(d.weights + at + v * lanes).load(lanes) for v in range(vectors)]
                    sums = [[Cell(value) for _ in range(pixels)] for value in bias]
                    for weight, pixel in _taps(d, row, first, last, source + index * steps[0] + at):
                        for v, cells in enumerate(sums):
                            factor = (d.weights + d.weight_step + weight + at + v * lanes).load(lanes)
                            for i, cell in enumerate(cells):
                                value = (pixel + i * steps[0] + v * lanes).load(lanes)
                                cell.value = fma(value, factor, cell.value)
                    for i in range(pixels):
                        out = target + column * d.target.step + (index + i) * steps[1] + at
                        for v, cells in enumerate(sums):
                            if (
                                v * build.isa.vector_bytes % 64 == 0
                            ):  # results are bound by the wait for memory
                                (out + v * lanes + 4 * pixels * steps[1]).prefetch()
                            (out + v * lanes).store(cells[i].value)


@primitive
def _add_row(d: Any, row: Value, target: Pointer, source: Pointer, total: Pointer) -> None:
    lanes, step = build.lanes, d.source_stride * d.source.step
    for column, count, first, last in _runs(d):
        for weight, pixel in _taps(d, row, first, last, source):
            for start, at, vectors in _spans(d.channels):
                sums = [Cell(constant(0, build.real, lanes)) for _ in range(vectors)]
                for index in loop(0, count):
                    left, right = pixel + index * step + at, target + (column + index) * d.target.step + at
                    for v, cell in enumerate(sums):
                        factors = [(side + v * lanes).load(lanes) for side in (left, right)]
                        cell.value = fma(factors[0], factors[1], cell.value)
                for v, cell in enumerate(sums):  # an overlapping vector is put back in line
                    place = total + weight + start + v * lanes
                    if vectors == 1:
                        d.spare.store(cell.value.widened(2 * lanes))
                        cell.value = (d.spare + (start - at)).load(lanes)
                    place.store(place.load(lanes) + cell.value)


@kernel
def _rows(d: Any, side: Any, image: int, first: int, last: int, reads: int) -> Any:
    """Where row 0 would be, with these rows at hand."""
    if side.in_place:
        return pointer_at(side.array.address + image * side.array.image, side.tile)
    if reads:
        count = (last - first) * side.width
        move(side.array, image, 0, d.channels, first * side.width, count, side.tile, 1, side.step)
    return side.tile + -first * side.width * side.step


@kernel
def convolve(d: Any, task: int) -> None:
    image, band, width = task // d.band_count, d.bands + 4 * (task % d.band_count), d.target.width
    source = _rows(d, d.source, image, band[2], band[3], 1)
    for row in range(band[0], band[1]):
        target = _rows(d, d.target, image, row, row + 1, 0) + row * width * d.target.step
        _fill_row(d, row, target, source)
        if not d.target.in_place:
            move(d.target.array, image, 0, d.channels, row * width, width, target, 1, d.target.step)


@kernel
def correlate(d: Any, team: int) -> None:
    """One team's share of the weight's gradient. The input takes the target's place."""
    jobs, total = d.images * d.band_count, d.weights + team * d.taps * d.weight_step
    clear(total, d.taps * d.weight_step)
    for job in range(team * jobs // d.teams, (team + 1) * jobs // d.teams):
        image, band = job // d.band_count, d.bands + 4 * (job % d.band_count)
        source = _rows(d, d.source, image, band[2], band[3], 1)
        for row in range(band[0], band[1]):
            target = _rows(d, d.target, image, row, row + 1, 1) + row * d.target.width * d.target.step
            _add_row(d, row, target, source, total)
