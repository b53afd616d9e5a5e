"""The slow path for NaN and infinities, which must not count where their weight is 0.

The vector loops multiply every tap by its weight, and so cost finite images nothing for this. Only a result
that they leave NaN or infinite is summed again, one tap at a time.
"""

import functools

from subpixel.cpu.kernels.move import decoded
from subpixel.cpu.kernels.vector import Cell, Value, build, constant, fma, loop, select, when
from subpixel.ops.sample.cpu.reading import Channels, SampleTile, TapPath, pixels_at, stepped
from subpixel.ops.sample.cpu.table import TapTable, is_finite


def sum_again(
    table: TapTable, block: Channels, count: Value, values: SampleTile, by_positions: Value
) -> Value:
    """Correct the results of a tile that are not finite, if the table's checksum shows that there are any.

    Returns whether it does. The table must then be filled anew before it serves other channels.
    """
    with when(has_gaps := ~is_finite(table.checksum.value).all()):
        table.checksum.value = constant(0, build.real, table.checksum.value.lanes)
        position_step = select(by_positions, constant(1), values.step)
        channel_step = select(by_positions, values.step, 1)
        located = Cell(constant(-1))  # the vector of positions whose taps were listed last
        for at in loop(0, count):
            for channel in loop(0, block.channels):
                result, vector = values.start + at * position_step + channel * channel_step, at & -table.lanes
                with when(~is_finite(result[0])):
                    with when(~located.value.equals(vector)):
                        table.locate_each_tap(functools.partial(iter, [vector]))
                        located.value = vector
                    with when(table.absent[at].equals(0)):
                        image = block.start + channel * block.channel_step
                        result.store(_sample(table, image, at, table.fill(block.first + channel)))
    return has_gaps


def _sample(table: TapTable, image: Value, at: Value, fill: Value) -> Value:
    """Sum the taps whose weight is not 0. If they are all equal, it is exactly their value."""
    plain, differences, first = (Cell(constant(0, build.real)) for _ in range(3))
    counted, stop = Cell(constant(0)), Cell(constant(table.taps**table.rank))
    for number in loop(0, stop):
        path, weight = TapPath(0), constant(1, build.real)
        for axis in range(table.rank):
            tap = number // table.taps ** (table.rank - 1 - axis) % table.taps
            path = stepped(table, path, axis, tap, at, 1, False)
            weight = weight * table.weight(axis, 0, tap)[at]
        assert path.exists is not None
        with when(~weight.equals(0)):
            pixel = decoded(pixels_at(image, select(path.exists, path.offset, 0))[0], build.traits.stored)
            value = select(path.exists, pixel, fill)
            first.value, counted.value = select(counted.value > 0, first.value, value), constant(1)
            plain.value = fma(value, weight, plain.value)
            differences.value = fma(value - first.value, weight, differences.value)
            stop.value = select(plain.value.is_nan(), 0, stop.value)
    flat = first.value + differences.value
    return select(is_finite(flat), flat, plain.value) if build.traits.keeps_flat else plain.value
