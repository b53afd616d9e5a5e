"""Resizing: apply the table of each axis in turn."""

import math
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device

from subpixel.ops.resize.axes import output_shape
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import AxisTaps, axis_taps, pass_order, rounds_each_pass
from subpixel.reference.arrays import Array, append_zero, take, widen


def forward(input: Array, options: Resize) -> Array:
    xp, dtype, shape = array_namespace(input), input.dtype, output_shape(input.shape, options)
    if 0 in shape:
        return xp.reshape(xp.astype(input, dtype, copy=True), shape)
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

    shrinking_first = sorted(tables, key=lambda table: table.m / table.n)
    for table in pass_order(tables, options) if each_pass else shrinking_first:
        index, weight = _padded(table)
        if nearest:
            result = take(result, _like(np.minimum(index[:, 0], table.n - 1), input), table.axis)
            continue
        taps = take(append_zero(result, table.axis), _like(index, input), table.axis)
        weight = weight if dtype == xp.float64 else weight.astype(np.float32)
        result = xp.sum(taps * _along(table.axis, weight, input), axis=table.axis + 1)
        if each_pass:
            result = _whole(result, dtype)

    result = xp.astype(_whole(result, dtype) if rounds else result, dtype, copy=not tables)
    for table in tables:
        if table.outside is not None:
            fill = xp.asarray(_fill(options.extrapolation_value, input), dtype=dtype, device=device(input))
            if dtype == getattr(xp, "uint16", None):  # PyTorch 2.4 cannot select these
                fill, result = xp.astype(fill, xp.int32), xp.astype(result, xp.int32)
            result = xp.where(_along(table.axis, table.outside, input), fill, result)
            result = xp.astype(result, dtype, copy=False)
    return result


def _padded(table: AxisTaps) -> tuple[np.ndarray, np.ndarray]:
    """The rows' indices and weights, filled up to one length with taps on pixel n."""
    counts = np.diff(table.starts)
    used = np.arange(max(counts.max(), 1)) < counts[:, None]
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
