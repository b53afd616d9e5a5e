"""The nearest pixel, where the border neither folds nor repeats the image.

One offset then says all about a position, so vectors need no sorting by kind, and nothing is weighed.
"""

from collections.abc import Iterator

from subpixel.cpu.kernels.move import decoded
from subpixel.cpu.kernels.vector import (
    F64,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    build,
    cases,
    constant,
    loop,
    maximum,
    minimum,
    select,
    spans,
    when,
)
from subpixel.ops.sample.cpu.reading import Channels, Prefetches, SampleTile, pixels_at
from subpixel.ops.sample.cpu.records import PLANE, Constant
from subpixel.ops.sample.cpu.table import Slab, TapTable, every, offset_kind, position_kind


def _vectors(table: TapTable, count: Value, slab: Slab | None = None) -> Iterator[tuple[Value, ...]]:
    """Yield each vector's first position, its offsets, which of those are pixels, and the substitutes."""
    lanes, kind = table.lanes, offset_kind()
    axes = []
    for axis in range(table.rank):
        numbers, own = table.numbers(axis), table.counts(axis)
        last = (own.n - 1).to(position_kind())
        limits = select(own.blank > 0, numbers.floor, 0), select(own.blank > 0, numbers.ceiling, last)
        pixels = slab if slab is not None and axis == 0 else (constant(0), own.n)
        axes.append((*limits, *[value.to(kind) for value in (*pixels, own.step)]))
    outside, unknown = (table.geometry.constants[entry] for entry in (Constant.OUTSIDE, Constant.UNKNOWN))
    large = 2.0 ** (52 if position_kind() == F64 else 23) + 2  # a sum with this is rounded to even
    ties = cases((True, table.geometry.to_even > 0), (False, None))
    for to_even, at in ((to_even, at) for to_even in ties for at in loop(0, count, lanes)):
        start, known, exists = constant(0, kind, lanes), [], []
        for axis, (floor, ceiling, low, high, step) in enumerate(axes):
            p = (table.positions + axis * PLANE + at).load(lanes)
            known.append(p.equals(p))
            p = minimum(maximum(p, floor), ceiling)
            index = ((p + large) - large if to_even else table.split(p)[0]).to(kind)
            start = start + index * step
            exists += [known[-1], index >= low, index < high]
        yield at, select(every(exists), start, 0), every(exists), select(every(known), outside, unknown)


def locate(table: TapTable, count: Value, slab: Slab | None = None) -> None:
    for at, start, exists, substitutes in _vectors(table, count, slab):
        if build.traits.kernel == "dot":  # there is no slope, but a position may be NaN
            for axis in range(table.rank):
                (table.own.dots + axis * PLANE + at).store(substitutes)
        else:
            (table.starts + at).store(start)
            (table.absent + at).store(select(exists, constant(0, I32), 1))
            (table.own.substitutes + at).store(substitutes)


def across_positions(
    table: TapTable, block: Channels, count: Value, values: SampleTile, ahead: Prefetches
) -> None:
    """Gather without a table, so that the next pixels are located while these load."""
    for at, start, exists, substitutes in _vectors(table, count):
        for lane in range(0, table.lanes, 8):
            ahead.fetch(at + lane, 0)
        for channel in loop(0, block.channels):
            pixels = pixels_at(block.start + channel * block.channel_step).gathered(start)
            instead = table.substituted(substitutes, block.first + channel)
            found = select(exists, decoded(pixels, build.traits.stored), instead)
            (values.start + channel * values.step + at).store(found)


def across_channels(table: TapTable, block: Channels, count: Value, values: SampleTile) -> None:
    for span in spans(block.channels, 4):
        for at in loop(0, count):
            start, row = table.starts[at].to(I64), values.start + at * values.step
            for channel, lanes in span:
                pixel = (pixels_at(block.start, start) + channel).load(lanes)
                absent = table.absent[at] > 0
                substitute = table.substituted(table.own.substitutes[at], block.first + channel, lanes)
                (row + channel).store(select(absent, substitute, decoded(pixel, build.traits.stored)))


def to_planes(table: TapTable, block: Channels, count: Value, values: SampleTile, picks: Pointer) -> None:
    for first in loop(0, block.channels, 4):
        for together in cases(*[(n, (block.channels - first).equals(n)) for n in (1, 2, 3)], (4, None)):
            channels = [first + index for index in range(together)]
            for at in loop(0, count):
                start, row = table.starts[at].to(I64), values.start + picks[at]
                with when(~table.absent[at]):
                    pixels = [_reals(block.start + each * block.channel_step, start) for each in channels]
                    sums = [x[0] + row[each * values.step] for x, each in zip(pixels, channels, strict=True)]
                    for pixel, total in zip(pixels, sums, strict=True):
                        pixel.store(total)


def to_pixels(table: TapTable, block: Channels, count: Value, values: SampleTile, picks: Pointer) -> None:
    for span in spans(block.channels, 4):
        for at in loop(0, count):
            start, row = table.starts[at].to(I64), values.start + picks[at] * values.step
            with when(~table.absent[at]):
                for channel, lanes in span:
                    pixel = _reals(block.start, start) + channel
                    pixel.store(pixel.load(lanes) + (row + channel).load(lanes))


def _reals(address: Value, offset: Value) -> Pointer:
    return (Pointer.at(address, I8) + offset).of(build.real)
