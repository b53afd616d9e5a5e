"""Resizing: apply the table of each axis in turn."""

import functools
import math
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device

from subpixel.frameworks import adapters
from subpixel.ops.resize.axes import output_shape
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import (
    LONG_SUM,
    SUM_BLOCK,
    AxisTaps,
    axis_taps,
    keeps_flat,
    pass_order,
    rounds_each_pass,
)
from subpixel.reference.arrays import Array, append_zero, take, widen


def forward(input: Array, options: Resize) -> Array:
    xp, dtype, shape = array_namespace(input), input.dtype, output_shape(input.shape, options)
    if 0 in shape:
        return xp.reshape(
            xp.astype(xp.reshape(input, (math.prod(input.shape),))[:0], dtype, copy=True), shape
        )
    # The tables are constants, so this is where PyTorch's symbolic sizes take their values.
    lengths = [
        int(n) if axis in options.axes or isinstance(n, int) else 1 for axis, n in enumerate(input.shape)
    ]
    tables = axis_taps(tuple(lengths), options._replace(sizes=tuple(map(int, options.sizes))))
    nearest = options.mode == "nearest"
    # Half types are widened for nearest too: its gradient is a sum.
    half = str(dtype).endswith("float16")
    result = widen(input)[0] if half or not nearest else input
    rounds, each_pass = "int" in str(dtype) and not nearest, rounds_each_pass(options, dtype)

    flat = keeps_flat(options, input.itemsize, tables)
    shrinking_first = sorted(tables, key=lambda table: table.m / table.n)
    for table in pass_order(tables, options) if each_pass else shrinking_first:
        result = _picked(result, table) if nearest else _blended(result, table, flat)
        if each_pass:
            result = _whole(result, dtype)

    result = xp.astype(_whole(result, dtype) if rounds else result, dtype, copy=not tables)
    if half and nearest:  # a conversion changes the bits of a NaN
        result = xp.where(xp.isnan(result), functools.reduce(_picked, shrinking_first, input), result)
    for table in tables:
        if table.outside is not None:
            fill = xp.asarray(_fill(options.extrapolation_value, input), dtype=dtype, device=device(input))
            if dtype == getattr(xp, "uint16", None):  # PyTorch 2.4 cannot select these
                fill, result = xp.astype(fill, xp.int32), xp.astype(result, xp.int32)
            result = xp.where(_along(table.axis, table.outside, input), fill, result)
            result = xp.astype(result, dtype, copy=False)
    return result


def _picked(input: Array, table: AxisTaps) -> Array:
    return _read(input, np.minimum(_padded(table)[0][:, 0], table.n - 1), table)


def _blended(input: Array, table: AxisTaps, flat: bool) -> Array:
    """With ``flat``, an output whose pixels are all equal gets their value."""
    xp, axis, (index, weight) = array_namespace(input), table.axis, _padded(table)
    taps, before = _read(append_zero(input, axis), index, table), (slice(None),) * (axis + 1)
    weight = _along(axis, weight if input.dtype == xp.float64 else weight.astype(np.float32), input)
    if not flat:
        return _sum(taps * weight, axis + 1)
    first = adapters.of("input", taps).stop_gradient(taps[(*before, slice(1))])
    is_flat = xp.all((taps == first) | (weight == 0), axis=axis + 1, keepdims=True) & xp.isfinite(first)
    common = xp.where(is_flat, first, xp.zeros_like(first))
    return common[(*before, 0)] + _sum((taps - common) * weight, axis + 1)


def _read(input: Array, index: np.ndarray, table: AxisTaps) -> Array:
    """The pixels at ``index``.

    Frameworks add up a pixel's gradient term by term, which is inaccurate for many terms. So a pixel that
    many outputs read is copied first, and the gradients of its copies meet in a proper sum.
    """
    xp, axis, shape = array_namespace(input), table.axis, tuple(input.shape)
    readers = len(table.index) // (int(np.ptp(table.index)) + 1) if len(table.index) else 0
    if readers > LONG_SUM and "float" in str(input.dtype):
        low, high, count = int(table.index.min()), int(table.index.max()) + 1, readers // SUM_BLOCK
        ends = [input[(*(slice(None),) * axis, part)] for part in (slice(low, high), slice(-1, None))]
        pixels, length = xp.concat(ends, axis=axis), high - low + 1  # a missing tap reads the last
        copies = xp.broadcast_to(
            xp.expand_dims(pixels, axis=axis), (*shape[:axis], count, *pixels.shape[axis:])
        )
        input = xp.reshape(copies, (*shape[:axis], count * length, *shape[axis + 1 :]))
        index = (np.minimum(index - low, length - 1).T + np.arange(table.m) % count * length).T
    return take(input, _like(index, input), axis)


def _sum(terms: Array, axis: int) -> Array:
    """Many terms are added by halves: NumPy adds one after another along most axes."""
    xp, before = array_namespace(terms), (slice(None),) * axis
    while terms.shape[axis] > LONG_SUM:
        terms = append_zero(terms, axis) if terms.shape[axis] % 2 else terms
        half = terms.shape[axis] // 2
        terms = terms[(*before, slice(half))] + terms[(*before, slice(half, None))]
    return xp.sum(terms, axis=axis)


def _padded(table: AxisTaps) -> tuple[np.ndarray, np.ndarray]:
    """The rows' indices and weights, filled up to one length with taps on pixel n."""
    used = np.arange(max(table.width, 1)) < np.diff(table.starts)[:, None]
    index, weight = np.full(used.shape, table.n, np.int64), np.zeros(used.shape)
    index[used], weight[used] = table.index, table.weight
    return index, weight


def _like(values: np.ndarray, input: Array) -> Array:
    return array_namespace(input).asarray(values, device=device(input))


def _along(axis: int, values: np.ndarray, input: Array) -> Array:
    return _like(values.reshape(*values.shape, *(1,) * (input.ndim - 1 - axis)), input)


def _whole(values: Array, dtype: Any) -> Array:
    """Rounded with halves away from zero, and clamped to the range of ``dtype``."""
    xp = array_namespace(values)
    limits, nearest = xp.iinfo(dtype), xp.where(values < 0, xp.ceil(values - 0.5), xp.floor(values + 0.5))
    return xp.clip(nearest, float(limits.min), float(limits.max))


def _fill(value: float, input: Array) -> Any:
    """``value``, rounded and clamped if ``input`` holds integers."""
    if "int" not in str(input.dtype):
        return value
    limits = array_namespace(input).iinfo(input.dtype)
    if not limits.min < value < limits.max:
        return 0 if math.isnan(value) else limits.min if value <= limits.min else limits.max
    return math.floor(value + 0.5)
