"""Halve both axes of pictures. Each output is the mean of four pixels, so this needs no tables."""

from collections.abc import Sequence

from subpixel.cpu.kernels.bridge import kernel, primitive
from subpixel.cpu.kernels.copy import address_of
from subpixel.cpu.kernels.vector import (
    F32,
    I8,
    I16,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    constant,
    loop,
    minimum,
    shuffle,
)
from subpixel.ops.resize.cpu.pictures import band_of, split_into_planes
from subpixel.ops.resize.cpu.records import Pictures
from subpixel.ops.resize.cpu.sums import Sum


@primitive
def _halve_row(pictures: Pictures, target: Value, source: Value) -> None:
    (_halve_bytes if build.traits.stored == "uint8" else _halve_floats)(pictures, target, source)


def _halve_floats(pictures: Pictures, target: Value, source: Value) -> None:
    """Round as ``resize`` does, which serves the same call among pictures of many sizes."""
    channels, lanes = build.traits.channels, build.lanes
    pixels = 1 if channels > 2 else lanes // channels
    size = 4 if channels > 2 else lanes  # The next pixel overwrites what three channels leave over.
    sides = [[i + (i // channels + side) * channels for i in range(size)] for side in (0, 1)]

    def mean(values: Sequence[Value]) -> Value:
        total = Sum()
        for value in values:
            total.add(value, constant(0.5, F32))
        return total.result()

    def write(at: Value, count: int) -> None:
        means = []
        for line in (source, source + pictures.source_row):
            start = Pointer.at(line, F32) + 2 * at * channels
            if channels > 2:
                means.append(mean([(start + side * channels).load(count) for side in (0, 1)]))
            else:
                both = start.load(2 * count)
                means.append(mean([shuffle(both, both, picks) for picks in sides]))
        (Pointer.at(target, F32) + at * channels).store(mean(means))

    last = as_value(pictures.width - pixels)
    for at in loop(0, last, pixels):
        write(at, size)
    write(last, pixels * channels)


def _halve_bytes(pictures: Pictures, target: Value, source: Value) -> None:
    channels, pixels = build.traits.channels, 2 * build.lanes // (1 + (build.traits.channels > 2))
    size = pixels * channels
    sides = [[i + (i // channels + side) * channels for i in range(size)] for side in (0, 1)]
    for rounds in cases((True, as_value(pictures.rounds) > 0), (False, None)):
        for start in loop(0, pictures.width, pixels):
            at, sums = minimum(start, pictures.width - pixels) * channels, []
            for line in (source, source + pictures.source_row):
                both = (Pointer.at(line, I8) + 2 * at).load(2 * size)
                left, right = (shuffle(both, both, picks).to(I16, False) for picks in sides)
                sums.append((left + right + 1) >> 1 if rounds else left + right)
            total = (sums[0] + sums[1] + 1) >> 1 if rounds else (sums[0] + sums[1] + 2) >> 2
            (Pointer.at(target, I8) + at).store(total.to(I8))


@kernel
def halve(pictures: Pictures, task: int) -> None:
    """Compute ``target[y, x] = mean(source[2y : 2y + 2, 2x : 2x + 2])`` for bytes or float32."""
    source, target, top, bottom = band_of(pictures, task)
    for y in range(top, bottom):
        row = address_of(pictures.row) if pictures.target_channel else target + y * pictures.target_row
        _halve_row(pictures, row, source + 2 * y * pictures.source_row)
        if pictures.target_channel:
            split_into_planes(pictures, target + y * pictures.target_row)
