"""Plan and run resizing: one sparse matrix an axis, two neighbouring axes in one pass.

The backward pass is the same kernel with transposed matrices, so it too only gathers.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from subpixel.cpu import memory, native, threads, views
from subpixel.cpu.records import Axis, Blending, Picking
from subpixel.geometry.options import Resize
from subpixel.geometry.resize import AxisTaps, axis_taps, pass_order, rounds_each_pass

_TILE = 1 << 15  # values in the buffer between the two axes
_LINE = 1 << 11  # values in a row of a tile
_INNER = 1 << 10  # with more values a pixel, an axis is resampled as rows
_TURN = 32


class _Pass(NamedTuple):
    """Resamples a dense array seen as (outer, rows, columns, inner)."""

    outer: int
    rows: AxisTaps | int  # a length stands for the identity
    columns: AxisTaps | int
    inner: int

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Rows and columns before, then after."""
        (n, m), (p, q) = ((a, a) if isinstance(a, int) else (a.n, a.m) for a in (self.rows, self.columns))
        return n, p, m, q

    def shape(self, after: bool) -> tuple[int, int, int]:
        rows, columns = self.sizes[2:] if after else self.sizes[:2]
        return self.outer, rows, columns * self.inner


def forward(out: np.ndarray, input: np.ndarray, options: Resize) -> None:
    tables = axis_taps(input.shape, options)
    if options.mode == "nearest":
        _apply(out, input, tables, _pick, out.dtype)
    elif input.dtype == np.uint8 and rounds_each_pass(options):
        _apply(out, input, pass_order(tables, options), _blend, out.dtype, pairs=False)
    else:
        _apply(out, input, tables, _blend, views.real_type((input,)))
    for table in tables:
        if table.outside is not None:
            out[(slice(None),) * table.axis + (table.outside,)] = _as_stored(
                options.extrapolation_value, out.dtype
            )


def backward(result: np.ndarray, grad: np.ndarray, options: Resize) -> None:
    tables = [table.transposed for table in axis_taps(result.shape, options)]
    if grad.dtype.kind == "c":  # nearest resizing takes complex numbers: pairs of reals
        result, grad = (array[..., None].view(array.real.dtype) for array in (result, grad))
    _apply(result, grad, tables, _blend, views.real_type((grad,)))


def _as_stored(value: float, dtype: np.dtype) -> Any:
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return 0 if math.isnan(value) else math.floor(min(max(value + 0.5, limits.min), limits.max))
    if dtype != memory.BFLOAT16:
        with np.errstate(over="ignore"):
            return np.array(value).astype(dtype)
    stored, wide = np.empty((1, 1, 1), dtype), np.array([value], np.float64)
    views.copy(stored, memory.address(wide), views.FLOAT64, 1, writes=True)
    return stored[0, 0, 0]


def _apply(
    out: np.ndarray,
    input: np.ndarray,
    tables: Sequence[AxisTaps],
    run: Any,
    between: np.dtype,
    pairs: bool = True,
) -> None:
    """Take ``input`` through every table, with intermediate results of dtype ``between``."""
    if not tables:
        out[...] = input
        return
    order = list(range(out.ndim))
    if not out.flags.c_contiguous:
        order.sort(key=lambda axis: -out.strides[axis])
    out, source = out.transpose(order), np.ascontiguousarray(input.transpose(order))
    passes = _passes(source.shape, tuple(order), tuple(tables), pairs)
    for step in passes:
        target = (
            out.reshape(step.shape(True)) if step is passes[-1] else memory.empty(step.shape(True), between)
        )
        run(target, source.reshape(step.shape(False)), step)
        source = target


@functools.lru_cache(maxsize=64)
def _passes(
    shape: tuple[int, ...], order: tuple[int, ...], tables: tuple[AxisTaps, ...], pairs: bool
) -> list[_Pass]:
    lengths, left = list(shape), {order.index(table.axis): table for table in tables}
    if pairs:  # shrink first, so that later passes have less to do
        left = dict(sorted(left.items(), key=lambda item: (item[1].m >= item[1].n, -item[0])))
    passes = []
    while left:
        last = next(iter(left))
        last += pairs and last + 1 in left
        inner = math.prod(lengths[last + 1 :])
        first = last - (pairs and last - 1 in left and inner <= _INNER)
        outer, taken = math.prod(lengths[:first]), [left.pop(axis) for axis in range(first, last + 1)]
        if len(taken) == 2:
            passes.append(_Pass(outer, taken[0], taken[1], inner))
        elif inner >= 64:
            passes.append(_Pass(outer, taken[0], inner, 1))
        else:
            passes.append(_Pass(1, outer, taken[0], inner))
        lengths[first : last + 1] = [table.m for table in taken]
    return passes


def _pick(target: np.ndarray, source: np.ndarray, step: _Pass) -> None:
    (source_rows, source_columns, rows, columns), item = step.sizes, step.inner * source.itemsize
    outer, (row_index, column_index) = step.outer, (_picks(axis) for axis in (step.rows, step.columns))
    if isinstance(step.rows, int):
        outer, source_rows, rows = rows, 1, 1
    if isinstance(step.columns, int):
        item, source_columns, columns = item * columns, 1, 1
    if source.dtype.hasobject:  # references must be counted
        picked = source.reshape(outer, source_rows, source_columns, -1)[:, row_index][:, :, column_index]
        target[...] = picked.reshape(target.shape)
        return
    band = max(4 * _TILE // (columns * item), 8)
    addresses = map(memory.address, (source, target, row_index, column_index))
    record = Picking(*addresses, source_rows, source_columns, rows, columns, item, outer * rows, band)  # type: ignore[call-arg]
    workers = views.workers(threads.count(), target.nbytes // 8)
    native.launch("resize.pick", views.FLOAT32, -(-outer * rows // band), (record,), workers=workers)


def _picks(axis: AxisTaps | int) -> np.ndarray:
    """The input that each output copies; any, for an output that is outside."""
    if isinstance(axis, int):
        return np.zeros(1, np.int64)
    if axis.outside is None:
        return np.ascontiguousarray(axis.index)
    index = np.zeros(axis.m, np.int64)
    index[~axis.outside] = axis.index
    return index


class _Tiling(NamedTuple):
    rows: Axis
    columns: Axis
    rows_first: bool
    turn: int
    sizes: tuple[int, ...]  # of the five buffers
    tables: list[np.ndarray]  # what the records point to


def _blend(target: np.ndarray, source: np.ndarray, step: _Pass) -> None:
    real = views.real_type((source, target))
    workers = views.workers(threads.count(), (source.size + target.size) // 2)
    tiling = _tiling(step, real, workers)
    in_place = source.dtype == real, target.dtype == real
    own, needed = native.Private(), (not in_place[0], not in_place[1], True, True, True)
    record = Blending(
        views.view(source, real),
        views.view(target, real, True),
        *in_place,
        views.real_mover(real),
        views.real_mover(real, True),
        step.inner,
        tiling.rows_first,
        tiling.turn,
        *[own.take(size * real.itemsize * need) for size, need in zip(tiling.sizes, needed, strict=True)],
    )
    tasks = step.outer * tiling.rows.band_count * tiling.columns.band_count
    records = (tiling.rows, tiling.columns, record)
    native.launch("resize.resample", real, tasks, records, workers=workers, private=own.size)


@functools.lru_cache(maxsize=64)
def _tiling(step: _Pass, real: np.dtype, workers: int) -> _Tiling:
    height, width, new_height, new_width = step.sizes
    turn = 0 if isinstance(step.columns, int) or step.inner >= 16 or step.inner == 8 else _TURN
    rows_first = new_height < height
    # Across, count the longer of input and output; down, the rows that the buffer between axes holds.
    across = max(min(_LINE // step.inner * new_width // max(width, new_width), new_width), min(new_width, 16))
    across = -(-new_width // -(-new_width // across))
    line = step.inner * (across * width // new_width + 1 if rows_first else across)
    held = max(_TILE // line // _TURN * _TURN, _TURN if turn else 8)
    down = held if rows_first or isinstance(step.rows, int) else max((held - 4) * new_height // height, 1)
    if height <= held:
        down = new_height
    others = step.outer * -(-new_width // across)
    down = max(min(down, -(-new_height // -(-4 * workers // others)) if workers > 1 else down), 1)

    tables: list[np.ndarray] = []
    (rows, tall), (columns, wide) = (
        _axis(step.rows, down, real, tables),
        _axis(step.columns, across, real, tables),
    )
    wide, across = wide * step.inner, across * step.inner
    middle = down * wide if rows_first else tall * across
    sizes = (
        tall * wide,
        down * across,
        middle * rows.resampled * columns.resampled,
        turn * wide,
        turn * across,
    )
    return _Tiling(rows, columns, rows_first, turn, sizes, tables)


def _axis(taps: AxisTaps | int, band: int, real: np.dtype, kept: list[np.ndarray]) -> tuple[Axis, int]:
    """An axis cut into bands of outputs, and the most inputs that one band reads."""
    length = taps if isinstance(taps, int) else taps.m
    first = np.arange(0, length, band)
    bands = np.stack([first, np.minimum(first + band, length)] * 2, 1)
    matrix = [bands] * 3
    if not isinstance(taps, int):
        matrix = [
            np.ascontiguousarray(taps.starts),
            np.ascontiguousarray(taps.index),
            taps.weight.astype(real),
        ]
        used = taps.starts[bands[:, 1]] > taps.starts[first]
        bands[:, 2:] = 0
        if used.any():
            bands[used, 2] = np.minimum.reduceat(taps.index, taps.starts[first[used]])
            bands[used, 3] = np.maximum.reduceat(taps.index, taps.starts[first[used]]) + 1
    kept += [*matrix, bands]
    starts, index, weight, table = map(memory.address, (*matrix, bands))
    record = Axis(starts, index, weight, table, len(bands), not isinstance(taps, int))
    return record, int((bands[:, 3] - bands[:, 2]).max())
