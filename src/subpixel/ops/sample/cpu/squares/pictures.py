"""Warp pictures by a matrix: blend pixels of up to four bytes, or copy any pixels of that size.

The arithmetic is that of the sampler's other kernels, so the bits are the same.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from subpixel.cpu.kernels.bridge import kernel, primitive
from subpixel.cpu.kernels.move import call_mover
from subpixel.cpu.kernels.vector import (
    F32,
    I8,
    I32,
    I64,
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    constant,
    floor,
    fma,
    lanes_of,
    loop,
    maximum,
    minimum,
    select,
    shuffle,
    up_to,
)
from subpixel.ops.sample.cpu.positions import divided
from subpixel.ops.sample.cpu.reading import pairs
from subpixel.ops.sample.cpu.records import PLANE, TILE
from subpixel.ops.sample.cpu.squares.records import PictureBuffers, Pictures
from subpixel.ops.sample.cpu.squares.sides import Side, first_pixel, width


class _Tile(NamedTuple):
    """Holds some pixels of one row of the result."""

    job: Pictures
    own: PictureBuffers
    item: Value
    row: Value
    first: Value
    length: Value

    def positions(self) -> Iterator[tuple[Value, list[Value]]]:
        """Yield the number of each vector's first pixel, and its positions on both axes."""
        matrix, lanes = self.own.matrix, width()
        counting = lanes_of([constant(lane, build.real) for lane in range(lanes)])
        for rows in cases((3, self.job.is_projective > 0), (2, None)):
            starts = [matrix[3 * i + 2] + self.row.to(build.real) * matrix[3 * i] for i in range(rows)]
            factors = [matrix[3 * i + 1] for i in range(rows)]
            columns = Cell(counting + self.first.to(build.real))
            for at in loop(0, self.length, lanes):
                sums = [start + columns.value * factor for start, factor in zip(starts, factors, strict=True)]
                columns.value = columns.value + lanes
                yield at, sums if rows == 2 else [divided(total, sums[2]) for total in sums[:2]]

    def planes(self) -> Iterator[tuple[Pointer, Pointer, Pointer]]:
        """Yield each plane of the source, this tile of it in the target, and its fills."""
        job = self.job
        for plane in loop(0, job.planes):
            source = job.source + self.item * job.source_item + plane * job.source_plane
            row = (self.item * job.planes + plane) * job.new_height + self.row
            pixel, start = row * job.new_width + self.first, Pointer.at(source, I8)
            yield start, Pointer.at(job.target + pixel * job.pixel_bytes, I8), job.fills + 16 * plane

    def starts(self, at: Value) -> list[Value]:
        return [self.own.starts.of(I32)[at + lane].to(I64) for lane in range(width())]

    def store(self, target: Pointer, at: Value, words: Value, size: int) -> None:
        """Store the first ``size`` bytes of each word as a pixel."""
        each = words.as_vector_of(I8)
        pixels = shuffle(each, each, [i for i in range(each.lanes) if i % 4 < size])
        for is_whole in cases((True, at + width() <= self.length), (False, None)):
            (target + at * size if is_whole else self.own.last).store(pixels)
            if not is_whole:
                (target + at * size).copy_from(self.own.last, (self.length - at) * size)


def _tiles(job: Pictures, own: PictureBuffers, task: Value) -> Iterator[_Tile]:
    item, band, zero, three = task // job.bands, task % job.bands, constant(0), constant(3)
    call_mover(job.matrix, item, zero, 2 + job.is_projective, zero, three, own.matrix, three, constant(1))
    for row in loop(band * job.new_height // job.bands, (band + 1) * job.new_height // job.bands):
        for first in loop(0, job.new_width, TILE):
            yield _Tile(job, own, item, row, first, minimum(job.new_width - first, TILE))


def _lengths(job: Pictures, kind: ir.Type) -> list[Value]:
    return [as_value(n).to(kind) for n in (job.height, job.width)]


def _offsets(job: Pictures, pixels: Sequence[Value]) -> Value:
    return pixels[0].to(I32) * as_value(job.source_row).to(I32) + pixels[1].to(I32) * job.pixel_bytes.to(I32)


def _square(source: Pointer, row_step: Value, starts: Sequence[Value]) -> list[list[list[Value]]]:
    """Load a vector of squares, as [channel][row][column].

    A row is loaded as whole words. The upper one runs over to the right and the lower one to the left, so
    both stay between the image's first byte and its last.
    """
    channels, rows = build.traits.channels, []
    for row, skipped in enumerate((0, -2 * channels % 4)):
        pointers = [(source + (row * row_step - skipped) + start).of(F32) for start in starts]
        words = pairs(pointers) if channels > 2 else [lanes_of([pointer[0] for pointer in pointers])]
        places = range(skipped, skipped + 2 * channels)
        rows.append([_byte(words[place // 4].as_vector_of(I8), place % 4) for place in places])
    return [[row[channel::channels] for row in rows] for channel in range(channels)]


def _byte(words: Value, place: int) -> Value:
    picks = [pick for word in range(0, words.lanes, 4) for pick in (word + place, *[words.lanes] * 3)]
    return shuffle(words, constant(0, I8, words.lanes), picks).as_vector_of(I32).to(F32)


def _weighted(taps: Sequence[Value], share: Value) -> Value:
    return fma(taps[1], share, taps[0] * (1 - share))


def _samples(tile: _Tile, at: Value, source: Pointer, fills: Sequence[Value]) -> Iterator[list[Value]]:
    """Yield each channel of a vector of samples, in the way that suits their place."""
    job, lengths, is_blank = tile.job, _lengths(tile.job, F32), tile.job.is_blank > 0
    y, x = ((tile.own.positions + axis * PLANE + at).load(width()) for axis in range(2))
    is_interior = (y >= 0) & (y < lengths[0] - 1) & (x >= 0) & (x < lengths[1] - 1)
    is_beyond = (y < -1) | (y > lengths[0]) | (x < -1) | (x > lengths[1])
    is_fill = is_beyond & y.equals(y) & x.equals(x)
    for place in cases(
        ("inside", is_interior.all()), ("outside", is_fill.all() & is_blank), ("border", None)
    ):
        if place == "outside":
            yield [*map(_clipped, fills)]
            continue
        squares = _square(source, as_value(job.source_row), tile.starts(at))
        if place == "inside":
            yield [
                _weighted([_weighted(row, x - floor(x)) for row in rows], y - floor(y)) for rows in squares
            ]
            continue
        down, across = (  # A NaN passes these limits, and becomes 0 in the end.
            Side.of(select(p > n + 2, n + 2, select(p < -2, -2, p)), n, is_blank)
            for p, n in zip((y, x), lengths, strict=True)
        )
        found = []
        for rows, fill in zip(squares, fills, strict=True):
            each = [_weighted(across.taps(row, fill), across.share) for row in rows]
            total = _weighted(down.taps(each, _weighted([fill, fill], across.share)), down.share)
            found.append(_clipped(select(is_fill & is_blank, fill, total)))
        yield found


def _clipped(value: Value) -> Value:
    return minimum(maximum(value, 0), 255)


@primitive
def _blend(job: Pictures, own: PictureBuffers, task: Value) -> None:
    lanes, channels = width(), build.traits.channels
    for tile in _tiles(job, own, task):
        for at, p in tile.positions():
            for axis in range(2):
                (own.positions + axis * PLANE + at).store(p[axis])
            (own.starts.of(I32) + at).store(_offsets(job, [*map(first_pixel, p, _lengths(job, F32))]))
        for source, target, fills in tile.planes():
            for at in loop(0, tile.length, lanes):
                words = Cell(constant(0, I32, lanes))
                for values in _samples(tile, at, source, [fills.of(F32)[i] for i in range(channels)]):
                    for channel, value in enumerate(values):
                        words.value = words.value | (value + 0.5).to(I32) << 8 * channel
                tile.store(target, at, words.value, channels)


@primitive
def _pick(job: Pictures, own: PictureBuffers, task: Value) -> None:
    lanes, lengths = width(), _lengths(job, I32)
    states, shifts = own.positions.of(I32), own.positions.of(I32) + PLANE
    last_word = ((job.height - 1) * job.source_row + job.width * job.pixel_bytes - 4).to(I32)
    for tile in _tiles(job, own, task):
        for at, (y, x) in tile.positions():
            wholes = [floor(minimum(maximum(p + 0.5, -1), 2**30)).to(I32) for p in (y, x)]
            pixels = [minimum(maximum(whole, 0), n - 1) for whole, n in zip(wholes, lengths, strict=True)]
            exists = (pixels[0].equals(wholes[0]) & pixels[1].equals(wholes[1])) | job.is_blank.equals(0)
            offsets = _offsets(job, pixels)
            (own.starts.of(I32) + at).store(starts := minimum(offsets, last_word))
            (shifts + at).store(8 * (offsets - starts))
            (states + at).store(select(y.equals(y) & x.equals(x), exists.to(I32, signed=False), -1))
        for source, target, fills in tile.planes():
            for size in up_to(job.pixel_bytes, 4):
                for at in loop(0, tile.length, lanes):
                    words = lanes_of([(source + start).of(I32)[0] for start in tile.starts(at)])
                    state, (fill, unknown) = (states + at).load(lanes), (fills.of(I32)[i] for i in range(2))
                    words = select(
                        state > 0, words >> (shifts + at).load(lanes), select(state < 0, unknown, fill)
                    )
                    tile.store(target, at, words, size)


@kernel
def blend(job: Pictures, own: PictureBuffers, task: int) -> None:
    """Compute ``target[y, x] = round(linear sample of the source at matrix @ (y, x, 1))`` for one band."""
    _blend(job, own, task)


@kernel
def pick(job: Pictures, own: PictureBuffers, task: int) -> None:
    """Compute ``target[y, x] = source[round(matrix @ (y, x, 1))]`` for one band."""
    _pick(job, own, task)
