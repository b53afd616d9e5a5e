"""Plan resizing: which axes go together in a pass, and how a pass is cut into tiles."""

import math
from typing import NamedTuple

import numpy as np

from subpixel.core.cache import cached
from subpixel.core.program import ceil_div
from subpixel.cpu import isa
from subpixel.cpu.program import Program
from subpixel.ops.resize.cpu.records import Band, Order, Shuffles, SparseAxis
from subpixel.ops.resize.tables import LONG_SUM, AxisTaps

_TILE = 1 << 13  # values in the buffer between the two axes
_LINE = 1 << 11  # values in a row of a tile
_SOURCE = 1 << 19  # values that a tile reads, unless a single output needs more
_INNER = 1 << 10  # with more values a pixel, an axis is resampled as rows
_TRANSPOSED = 32  # rows that are transposed at once
_FUSED = 1.4  # how many more taps are worth doing to save the buffer between the axes


class PlanePass(NamedTuple):
    """Resamples a dense array seen as (outer, rows, columns, inner)."""

    outer: int
    rows: AxisTaps | int  # a length stands for the identity
    columns: AxisTaps | int
    inner: int
    following: AxisTaps | None = None  # a later pass over the last axis of `outer`, which may skip planes

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """These are the rows and the columns of the source, and then those of the target."""
        (n, m), (p, q) = ((a, a) if isinstance(a, int) else (a.n, a.m) for a in (self.rows, self.columns))
        return n, p, m, q


@cached
def passes(
    shape: tuple[int, ...], order: tuple[int, ...], tables: tuple[AxisTaps, ...], pairs: bool
) -> tuple[tuple[PlanePass, tuple[int, int, int], tuple[int, int, int]], ...]:
    """List each pass with the shapes of its source and target. ``shape`` lists the axes of ``order``.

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
        if len(taken) == 2 and outer >= _TRANSPOSED and inner < 8 and _is_small(taken):
            step = PlanePass(1, outer, _kronecker(*taken), inner)
        elif len(taken) == 2:
            step = PlanePass(outer, taken[0], taken[1], inner, left.get(first - 1))
        else:
            step = (
                PlanePass(outer, taken[0], inner, 1) if inner >= 64 else PlanePass(1, outer, taken[0], inner)
            )
        n, p, m, q = step.sizes
        found.append((step, (step.outer, n, p * step.inner), (step.outer, m, q * step.inner)))
        lengths[first : last + 1] = [table.m for table in taken]
    return tuple(found)


@cached
def slabs(table: AxisTaps, count: int) -> list[tuple[slice, slice, AxisTaps]]:
    """Cut an axis into about ``count`` parts: the outputs of each, its inputs, and its own table."""
    found = []
    for first, last, low, high in np.stack(_bands(table, ceil_div(table.m, count)), 1).tolist():
        starts, high = table.starts[first : last + 1], max(high, low + 1)
        taps = slice(starts[0], starts[-1])
        rows = starts - starts[0], table.index[taps] - low, table.weight[taps]
        own = AxisTaps(table.axis, high - low, last - first, *rows)
        found.append((slice(first, last), slice(low, high), own))
    return found


def _is_small(pair: list[AxisTaps]) -> bool:
    """Say whether a plane's rows are too short for vectors, so that they should run across planes."""
    rows, columns = pair
    entries = len(rows.index) * len(columns.index) + rows.n * columns.n
    return min(columns.n, columns.m) < 16 and entries <= 1 << 14


def _kronecker(rows: AxisTaps, columns: AxisTaps) -> AxisTaps:
    """Return the table of both axes, flattened into one."""
    outputs = np.add.outer(rows.outputs * columns.m, columns.outputs).ravel()
    order, size = np.argsort(outputs, kind="stable"), rows.m * columns.m
    starts = np.searchsorted(outputs[order], np.arange(size + 1)).astype(np.int64)
    index = np.add.outer(rows.index * columns.n, columns.index).ravel()[order]
    weight = np.outer(rows.weight, columns.weight).ravel()[order]
    return AxisTaps(rows.axis, rows.n * columns.n, size, starts, index, weight)


class Tiling(NamedTuple):
    """How a pass is cut into tiles, and how each of them is resampled."""

    rows: SparseAxis
    columns: SparseAxis
    shuffles: Shuffles
    order: Order
    transposed_rows: int
    is_long: bool  # whether a sum has many terms
    sizes: tuple[int, ...]  # of the five buffers of a Blending


def tiling(program: Program, step: PlanePass, real: np.dtype, workers: int) -> Tiling:
    """Cut a pass into tiles of ``down`` by ``across`` outputs, and choose which axis goes first."""
    height, width, new_height, new_width = step.sizes
    transposed = 0 if isinstance(step.columns, int) or step.inner >= 16 or step.inner == 8 else _TRANSPOSED
    rows_first = new_height < height
    fused = transposed == 0 and _is_worth_fusing(step, rows_first)
    # Across, count the longer of input and output; down, the rows that the buffer between axes holds.
    values = _LINE * (1 if transposed else 8)
    fewest = max(min(16, _SOURCE // _TRANSPOSED // step.inner * new_width // width), 1)
    across = min(max(values // step.inner * new_width // max(width, new_width), fewest), new_width)
    across = ceil_div(new_width, ceil_div(new_width, across))
    line = step.inner * (across * width // new_width + 1 if rows_first else across)
    held = max(_TILE // line // _TRANSPOSED * _TRANSPOSED, _TRANSPOSED if transposed else 8)
    down = held if rows_first or isinstance(step.rows, int) else max((held - 4) * new_height // height, 1)
    if height <= held:
        down = new_height
    source_line = step.inner * (across * width // new_width + 1)
    down = min(down, max(_SOURCE // source_line * new_height // height, 1))
    if workers > 1:
        others = step.outer * ceil_div(new_width, across)
        down = min(down, ceil_div(new_height, ceil_div(4 * workers, others)))

    row_bands, column_bands, shuffles = _bands(step.rows, down), _bands(step.columns, across), Shuffles()
    if step.inner == 1 and not isinstance(step.columns, int):
        shuffles = shuffling(program, step.columns, column_bands, real)
    rows = _axis(program, step.rows, row_bands, real)
    columns = _axis(program, step.columns, column_bands, real)
    tall, wide = (int((each.end_input - each.first_input).max()) for each in (row_bands, column_bands))
    wide, across = wide * step.inner, across * step.inner
    has_middle = rows.resampled and columns.resampled and not fused
    middle = (down * wide if rows_first else tall * across) * has_middle
    transposed *= shuffles.chunks == 0
    lines = min(transposed, down if rows_first else tall)
    sizes = tall * wide, down * across, middle, lines * wide, lines * across
    terms = [1 if isinstance(taps, int) else taps.width for taps in (step.rows, step.columns)]
    is_long = (math.prod(terms) if fused else max(terms)) > LONG_SUM
    order = Order.BOTH_AT_ONCE if fused else Order.ROWS_FIRST if rows_first else Order.COLUMNS_FIRST
    return Tiling(rows, columns, shuffles, order, transposed, is_long, sizes)


def _is_worth_fusing(step: PlanePass, rows_first: bool) -> bool:
    if isinstance(step.rows, int) or isinstance(step.columns, int):
        return False
    height, width, new_height, new_width = step.sizes
    down, across = len(step.rows.index), len(step.columns.index)
    apart = down * width + across * new_height if rows_first else across * height + down * new_width
    return down * across <= _FUSED * apart


def _bands(taps: AxisTaps | int, size: int) -> Band:
    """Cut an axis into bands of ``size`` outputs, and find the inputs that each reads."""
    length = taps if isinstance(taps, int) else taps.m
    first = np.arange(0, length, size, dtype=np.int64)
    end = np.minimum(first + size, length)
    if isinstance(taps, int):
        return Band(first, end, first, end)
    low, high = np.zeros_like(first), np.zeros_like(first)
    if (used := taps.starts[end] > taps.starts[first]).any():
        low[used] = np.minimum.reduceat(taps.index, taps.starts[first[used]])
        high[used] = np.maximum.reduceat(taps.index, taps.starts[first[used]]) + 1
    return Band(first, end, low, high)


def _axis(program: Program, taps: AxisTaps | int, bands: Band, real: np.dtype) -> SparseAxis:
    table, count = program.table(np.stack(bands, 1)), len(bands.first_output)
    if isinstance(taps, int):
        return SparseAxis(0, 0, 0, table, count, resampled=False)
    starts, inputs = (program.table(np.ascontiguousarray(array)) for array in (taps.starts, taps.index))
    return SparseAxis(starts, inputs, program.table(taps.weight.astype(real)), table, count, resampled=True)


def shuffling(program: Program, taps: AxisTaps, bands: Band, real: np.dtype) -> Shuffles:
    """Plan permutations, if each vector of outputs reads within one vector of inputs, as when enlarging."""
    counts, (first_output, end_output, low, high) = taps.counts, (each[:, None] for each in bands)
    lanes, most = isa.current().lanes(real.itemsize), int(counts.max())
    is_short = min((end_output - first_output).min(), (high - low).min()) < lanes
    if lanes < 8 or real.itemsize != 4 or is_short or counts.min() == 0 or most > 4 or taps.m > 1 << 20:
        return Shuffles()
    most += most == 3
    chunks = ceil_div(int(bands.end_output[0]), lanes)
    first = np.minimum(first_output + lanes * np.arange(chunks), end_output - lanes)  # the last may overlap
    outputs, tap = first[..., None, None] + np.arange(lanes), np.arange(most)[:, None]
    entry = taps.starts[outputs] + np.minimum(tap, counts[outputs] - 1)  # [band][chunk][tap][lane]
    window = np.minimum(taps.index[entry].min((2, 3)), high - lanes)
    lane = taps.index[entry] - window[..., None, None]
    if lane.max() >= lanes:
        return Shuffles()
    places = np.stack([first - first_output, window - low], -1)
    # A short row repeats its last tap. Zero times an infinite pixel would be NaN, so the repeats share its
    # weight, each as much as all before it, which adds up without rounding.
    halvings = np.where(tap < counts[outputs] - 1, 0, most - np.maximum(tap, counts[outputs]))
    weights = taps.weight[entry] * 0.5**halvings
    pairs = (places, np.int64), (lane, np.int32), (weights, real)
    return Shuffles(chunks, most, *[program.table(np.ascontiguousarray(*pair)) for pair in pairs])
