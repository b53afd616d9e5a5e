"""Plan resizing: which axes go together in a pass, and how a pass is cut into tiles."""

import math
from typing import NamedTuple

import numpy as np

from subpixel.core.cache import cached
from subpixel.cpu import isa, memory
from subpixel.ops.resize.cpu.records import Axis, Order, Shuffles
from subpixel.ops.resize.tables import LONG_SUM, AxisTaps

_TILE = 1 << 13  # values in the buffer between the two axes
_LINE = 1 << 11  # values in a row of a tile
_SOURCE = 1 << 19  # values that a tile reads, unless a single output needs more
_INNER = 1 << 10  # with more values a pixel, an axis is resampled as rows
_TURN = 32
_FUSED = 1.4  # how many more taps are worth doing to save the buffer between the axes


class Pass(NamedTuple):
    """Resamples a dense array seen as (outer, rows, columns, inner)."""

    outer: int
    rows: AxisTaps | int  # a length stands for the identity
    columns: AxisTaps | int
    inner: int
    following: AxisTaps | None = None  # a later pass over the last axis of `outer`, which may skip planes

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Rows and columns before, then after."""
        (n, m), (p, q) = ((a, a) if isinstance(a, int) else (a.n, a.m) for a in (self.rows, self.columns))
        return n, p, m, q


@cached
def passes(
    shape: tuple[int, ...], order: tuple[int, ...], tables: tuple[AxisTaps, ...], pairs: bool
) -> tuple[tuple[Pass, tuple[int, int, int], tuple[int, int, int]], ...]:
    """Each pass with the shapes of its source and target. ``shape`` lists the axes of ``order``.

    Without ``pairs``, the tables are taken one at a time, as they come.
    """
    lengths, left = list(shape), {order.index(table.axis): table for table in tables}
    if pairs:  # shrink first, so that later passes have less to do
        left = dict(sorted(left.items(), key=lambda item: (item[1].m >= item[1].n, -item[0])))
    found = []
    while left:
        last = next(iter(left))
        last += pairs and last + 1 in left
        inner = math.prod(lengths[last + 1 :])
        first = last - (pairs and last - 1 in left and inner <= _INNER)
        outer, taken = math.prod(lengths[:first]), [left.pop(axis) for axis in range(first, last + 1)]
        if len(taken) == 2 and outer >= _TURN and inner < 8 and _is_small(taken):
            step = Pass(1, outer, _kronecker(*taken), inner)
        elif len(taken) == 2:
            step = Pass(outer, taken[0], taken[1], inner, left.get(first - 1))
        else:
            step = Pass(outer, taken[0], inner, 1) if inner >= 64 else Pass(1, outer, taken[0], inner)
        n, p, m, q = step.sizes
        found.append((step, (step.outer, n, p * step.inner), (step.outer, m, q * step.inner)))
        lengths[first : last + 1] = [table.m for table in taken]
    return tuple(found)


@cached
def slabs(table: AxisTaps, count: int) -> list[tuple[slice, slice, AxisTaps]]:
    """Cut an axis into about ``count`` parts: the outputs of each, its inputs, and its own table."""
    found = []
    for first, last, low, high in _bands(table, -(-table.m // count)).tolist():
        starts, high = table.starts[first : last + 1], max(high, low + 1)
        taps = slice(starts[0], starts[-1])
        rows = starts - starts[0], table.index[taps] - low, table.weight[taps]
        found.append(
            (slice(first, last), slice(low, high), AxisTaps(table.axis, high - low, last - first, *rows))
        )
    return found


def _is_small(pair: list[AxisTaps]) -> bool:
    """Whether a plane's rows are too short for vectors, so that they should run across planes."""
    rows, columns = pair
    return (
        min(columns.n, columns.m) < 16
        and len(rows.index) * len(columns.index) + rows.n * columns.n <= 1 << 14
    )


def _kronecker(rows: AxisTaps, columns: AxisTaps) -> AxisTaps:
    """Both axes as one."""
    row_of, column_of = (np.repeat(np.arange(taps.m), np.diff(taps.starts)) for taps in (rows, columns))
    outputs = np.add.outer(row_of * columns.m, column_of).ravel()
    order, size = np.argsort(outputs, kind="stable"), rows.m * columns.m
    starts = np.searchsorted(outputs[order], np.arange(size + 1)).astype(np.int64)
    index = np.add.outer(rows.index * columns.n, columns.index).ravel()[order]
    return AxisTaps(
        rows.axis,
        rows.n * columns.n,
        size,
        starts,
        index,
        np.outer(rows.weight, columns.weight).ravel()[order],
    )


class Picks(NamedTuple):
    fields: tuple[int, ...]  # of records.Picking, from `rows` on
    shuffles: Shuffles
    tasks: int
    tables: list[np.ndarray]  # the picks of the rows and of the columns; and what else records point to


def picks(step: Pass, itemsize: int) -> Picks:
    (_, source_columns, rows, columns), item, outer = step.sizes, step.inner * itemsize, step.outer
    tables, shuffles = [_picked(step.rows), _picked(step.columns)], Shuffles()
    if isinstance(step.rows, int):
        outer, rows = rows, 1
    doubles = item in (1, 2, 4, 8) and columns * item >= 64 and columns == 2 * source_columns
    doubles = doubles and np.array_equal(tables[1], np.arange(columns) // 2)
    if isinstance(step.columns, int):
        item, source_columns, columns = item * columns, 1, 1
    elif item in (1, 2, 4) and not doubles:
        whole = np.array([[0, columns, 0, source_columns]])
        shuffles = _shuffles(step.columns, whole, np.dtype(np.float32), tables)
    band = 4 * max(min((32 << 10) // (columns * item), outer * rows // 32), 1)
    fields = (
        *map(memory.address, tables[:2]),
        rows,
        columns,
        item,
        int(np.argmax(np.append(tables[1][: columns - 1] == source_columns - 1, True))),
        doubles,
        outer * rows,
        band,
    )
    return Picks(fields, shuffles, -(-outer * rows // band), tables)


def _picked(axis: AxisTaps | int) -> np.ndarray:
    """The input that each output copies; any, for an output that is outside."""
    if isinstance(axis, int):
        return np.zeros(1, np.int64)
    index = np.zeros(axis.m, np.int64)
    index[np.diff(axis.starts) > 0] = axis.index
    return index


class Tiling(NamedTuple):
    rows: Axis
    columns: Axis
    shuffles: Shuffles
    order: Order
    turn: int
    is_long: bool  # whether a sum has many terms
    sizes: tuple[int, ...]  # of its five buffers
    tables: list[np.ndarray]  # what the records point to


def tiling(step: Pass, real: np.dtype, workers: int) -> Tiling:
    height, width, new_height, new_width = step.sizes
    turn = 0 if isinstance(step.columns, int) or step.inner >= 16 or step.inner == 8 else _TURN
    rows_first = new_height < height
    fused = turn == 0 and _is_worth_fusing(step, rows_first)
    # Across, count the longer of input and output; down, the rows that the buffer between axes holds.
    values = _LINE * (1 if turn else 8)
    fewest = max(min(16, _SOURCE // _TURN // step.inner * new_width // width), 1)
    across = min(max(values // step.inner * new_width // max(width, new_width), fewest), new_width)
    across = -(-new_width // -(-new_width // across))
    line = step.inner * (across * width // new_width + 1 if rows_first else across)
    held = max(_TILE // line // _TURN * _TURN, _TURN if turn else 8)
    down = held if rows_first or isinstance(step.rows, int) else max((held - 4) * new_height // height, 1)
    if height <= held:
        down = new_height
    down = min(
        down, max(_SOURCE // (step.inner * (across * width // new_width + 1)) * new_height // height, 1)
    )
    if workers > 1:
        others = step.outer * -(-new_width // across)
        down = min(down, -(-new_height // -(-4 * workers // others)))

    tables: list[np.ndarray] = []
    row_bands, column_bands, shuffles = _bands(step.rows, down), _bands(step.columns, across), Shuffles()
    if step.inner == 1 and not isinstance(step.columns, int):
        shuffles = _shuffles(step.columns, column_bands, real, tables)
    rows, columns = _axis(step.rows, row_bands, real, tables), _axis(step.columns, column_bands, real, tables)
    tall, wide = (int((bands[:, 3] - bands[:, 2]).max()) for bands in (row_bands, column_bands))
    wide, across = wide * step.inner, across * step.inner
    middle = (down * wide if rows_first else tall * across) * (
        rows.resampled and columns.resampled and not fused
    )
    turn *= shuffles.chunks == 0
    turned = min(turn, down if rows_first else tall)
    sizes = tall * wide, down * across, middle, turned * wide, turned * across
    terms = [1 if isinstance(taps, int) else taps.width for taps in (step.rows, step.columns)]
    is_long = (math.prod(terms) if fused else max(terms)) > LONG_SUM
    order = Order.BOTH_AT_ONCE if fused else Order.ROWS_FIRST if rows_first else Order.COLUMNS_FIRST
    return Tiling(rows, columns, shuffles, order, turn, is_long, sizes, tables)


def _is_worth_fusing(step: Pass, rows_first: bool) -> bool:
    if isinstance(step.rows, int) or isinstance(step.columns, int):
        return False
    height, width, new_height, new_width = step.sizes
    down, across = len(step.rows.index), len(step.columns.index)
    apart = down * width + across * new_height if rows_first else across * height + down * new_width
    return down * across <= _FUSED * apart


def _bands(taps: AxisTaps | int, size: int) -> np.ndarray:
    """Rows of (first output, last output, first input, last input)."""
    length = taps if isinstance(taps, int) else taps.m
    first = np.arange(0, length, size, dtype=np.int64)
    bands = np.stack([first, np.minimum(first + size, length)] * 2, 1)
    if not isinstance(taps, int):
        used = taps.starts[bands[:, 1]] > taps.starts[first]
        bands[:, 2:] = 0
        if used.any():
            bands[used, 2] = np.minimum.reduceat(taps.index, taps.starts[first[used]])
            bands[used, 3] = np.maximum.reduceat(taps.index, taps.starts[first[used]]) + 1
    return bands


def _axis(taps: AxisTaps | int, bands: np.ndarray, real: np.dtype, kept: list[np.ndarray]) -> Axis:
    matrix = [bands] * 3
    if not isinstance(taps, int):
        matrix = [
            np.ascontiguousarray(taps.starts),
            np.ascontiguousarray(taps.index),
            taps.weight.astype(real),
        ]
    kept += [*matrix, bands]
    starts, index, weight, table = map(memory.address, (*matrix, bands))
    return Axis(starts, index, weight, table, len(bands), not isinstance(taps, int))


def _shuffles(taps: AxisTaps, bands: np.ndarray, real: np.dtype, kept: list[np.ndarray]) -> Shuffles:
    """When enlarging, a vector of outputs often reads within one vector of inputs. Else none are made."""
    target, counts = isa.current(), np.diff(taps.starts)
    lanes, most = target.lanes(real.itemsize), int(counts.max())
    shortest = min((bands[:, 1] - bands[:, 0]).min(), (bands[:, 3] - bands[:, 2]).min())
    if (
        lanes < 8
        or real.itemsize != 4
        or shortest < lanes
        or counts.min() == 0
        or most > 4
        or taps.m > 1 << 20
    ):
        return Shuffles()
    most += most == 3
    chunks = -(-int(bands[0, 1]) // lanes)
    first = np.minimum(
        bands[:, :1] + lanes * np.arange(chunks), bands[:, 1:2] - lanes
    )  # the last may overlap
    outputs, tap = first[..., None, None] + np.arange(lanes), np.arange(most)[:, None]
    entry = taps.starts[outputs] + np.minimum(tap, counts[outputs] - 1)  # [band][chunk][tap][lane]
    window = np.minimum(taps.index[entry].min((2, 3)), bands[:, 3:] - lanes)
    lane = taps.index[entry] - window[..., None, None]
    if lane.max() >= lanes:
        return Shuffles()
    places = np.stack([first - bands[:, :1], window - bands[:, 2:3]], -1)
    # A short row repeats its last tap. Zero times an infinite pixel would be NaN, so the repeats share its
    # weight, each as much as all before it, which adds up without rounding.
    halvings = np.where(tap < counts[outputs] - 1, 0, most - np.maximum(tap, counts[outputs]))
    weights = taps.weight[entry] * 0.5**halvings
    pairs = (places, np.int64), (lane, np.int32), (weights, real)
    kept += [np.ascontiguousarray(array, dtype) for array, dtype in pairs]
    return Shuffles(chunks, most, *map(memory.address, kept[-3:]))
