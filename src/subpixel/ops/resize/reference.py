"""Resizing: apply the table of each axis in turn."""

import functools
import math
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from subpixel.frameworks import adapters
from subpixel.ops.resize import reference_labels
from subpixel.ops.resize.axes import output_shape
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import (
    LONG_SUM,
    SUM_BLOCK,
    AxisTaps,
    axis_taps,
    beyond_crop,
    keeps_flat,
    pass_order,
    rounds_each_pass,
    whole_fill,
)
from subpixel.reference.arrays import Array, DType, append_zero, scalar, take, widen


class _AxisTable(NamedTuple):
    """Holds the table of one axis, in rows of one length. A missing tap reads pixel n."""

    axis: int
    index: Array
    weight: Array
    # Frameworks add up a pixel's gradient term by term, which is inaccurate for many terms. So pixels that
    # many outputs read are copied first, and the gradients of the copies meet in a proper sum.
    copied: Array | None  # these pixels; `index` then counts through their copies
    copies: int


class Constants(NamedTuple):
    """Holds what follows from the options' floats, as NumPy arrays."""

    passes: list[_AxisTable]  # in the order in which they run
    votes: list[reference_labels.Taps]  # in their place, for labels
    outside: list[tuple[int, Array]]  # for each axis of a crop, the outputs that take the fill
    is_flat: bool
    fill: Array  # rounded and clamped, for an image of integers


def constants(dtype: DType, shape: tuple[int, ...], options: Resize) -> Constants:
    # The tables are constants, so this is where PyTorch's symbolic sizes take their values.
    lengths = tuple([int(n) if a in options.axes or isinstance(n, int) else 1 for a, n in enumerate(shape)])
    options = options._replace(sizes=tuple(map(int, options.sizes)))
    is_empty, is_label = 0 in output_shape(lengths, options), options.mode == "label"
    tables = () if is_empty or is_label else axis_taps(lengths, options)
    votes = reference_labels.constants(lengths, options) if is_label and not is_empty else []
    is_flat, name = keeps_flat(options, dtype.itemsize, tables), str(dtype).removeprefix("torch.")
    if rounds_each_pass(options, dtype):
        tables = pass_order(tables, options)
    else:
        tables = tuple(sorted(tables, key=lambda table: table.m / table.n))
    has_whole_fill = options.roi and "int" in name
    fill = np.array(whole_fill(options.extrapolation_value, name), name) if has_whole_fill else None
    passes = [_pass(table, options, "float" in name) for table in tables]
    return Constants(passes, votes, beyond_crop(lengths, options), is_flat, fill)


def _pass(table: AxisTaps, options: Resize, is_float: bool) -> _AxisTable:
    used = np.arange(max(table.width, 1)) < table.counts[:, None]
    index, weight = np.full(used.shape, table.n, np.int64), np.zeros(used.shape)
    index[used], weight[used] = table.index, table.weight
    last = table.n - (options.mode == "nearest")
    index = np.minimum(index[:, 0], last) if options.mode == "nearest" else index
    span = int(np.ptp(table.index)) + 1 if len(table.index) else 1
    if len(table.index) // span <= LONG_SUM or not is_float:
        return _AxisTable(table.axis, index, weight, None, 0)
    # Powers of two leave JAX few shapes to compile.
    low, length = int(table.index.min()), 1 << span.bit_length()
    copies = 1 << (len(table.index) // span // SUM_BLOCK).bit_length()
    copied = np.append(np.minimum(low + np.arange(length - 1), last), last)
    index = (np.where(index - low < span, index - low, length - 1).T + np.arange(table.m) % copies * length).T
    return _AxisTable(table.axis, index, weight, copied, copies)


def forward(input: Array, options: Resize, known: Constants | None = None) -> Array:
    """``known`` is the result of :func:`constants`, whose arrays may then be traced, like the fill."""
    xp, dtype, shape = array_namespace(input), input.dtype, output_shape(input.shape, options)
    if 0 in shape:
        nothing = xp.reshape(input, (math.prod(input.shape),))[:0]
        return xp.reshape(xp.astype(nothing, dtype, copy=True), shape)
    tables, votes, outside, flat, whole = known or constants(dtype, input.shape, options)
    if options.mode == "label":
        result = reference_labels.elected(input, votes)
    else:
        result = _resampled(input, tables, flat, options)
    for axis, mask in outside:
        fill = scalar(options.extrapolation_value if whole is None else whole, input)
        if dtype == getattr(xp, "uint16", None):  # PyTorch 2.4 cannot select these
            fill, result = xp.astype(fill, xp.int32), xp.astype(result, xp.int32)
        result = xp.astype(xp.where(_along(axis, mask, input), fill, result), dtype, copy=False)
    return result


def _resampled(input: Array, tables: list[_AxisTable], flat: bool, options: Resize) -> Array:
    xp, dtype, nearest = array_namespace(input), input.dtype, options.mode == "nearest"
    # Half types are widened for nearest too: its gradient is a sum.
    half = str(dtype).endswith("float16")
    result = widen(input)[0] if half or not nearest else input
    rounds, each_pass = "int" in str(dtype) and not nearest, rounds_each_pass(options, dtype)

    for table in tables:
        result = _read(result, table) if nearest else _blended(result, table, flat)
        if each_pass:
            result = _whole(result, dtype)

    result = xp.astype(_whole(result, dtype) if rounds else result, dtype, copy=not tables)
    if half and nearest:  # a conversion changes the bits of a NaN
        result = xp.where(xp.isnan(result), functools.reduce(_read, tables, input), result)
    return result


def _blended(input: Array, table: _AxisTable, flat: bool) -> Array:
    """Resample one axis. With ``flat``, an output whose pixels are all equal gets their value."""
    xp, axis, weight = array_namespace(input), table.axis, table.weight
    taps, before = _read(append_zero(input, axis), table), (slice(None),) * (axis + 1)
    weight = _along(axis, weight if input.dtype == xp.float64 else weight.astype(np.float32), input)
    if not flat:
        return _sum(taps * weight, axis + 1)
    first = adapters.of("input", taps).stop_gradient(taps[(*before, slice(1))])
    is_flat = xp.all((taps == first) | (weight == 0), axis=axis + 1, keepdims=True) & xp.isfinite(first)
    common = xp.where(is_flat, first, xp.zeros_like(first))
    return common[(*before, 0)] + _sum((taps - common) * weight, axis + 1)


def _read(input: Array, table: _AxisTable) -> Array:
    """Return the pixel of each tap."""
    xp, axis = array_namespace(input), table.axis
    if table.copied is not None:
        pixels = take(input, _like(table.copied, input), axis)
        before, (length, *after) = pixels.shape[:axis], pixels.shape[axis:]
        copies = xp.broadcast_to(xp.expand_dims(pixels, axis=axis), (*before, table.copies, length, *after))
        input = xp.reshape(copies, (*before, table.copies * length, *after))
    return take(input, _like(table.index, input), axis)


def _sum(terms: Array, axis: int) -> Array:
    """Many terms are added by halves: NumPy adds one after another along most axes."""
    xp, before = array_namespace(terms), (slice(None),) * axis
    while terms.shape[axis] > LONG_SUM:
        terms = append_zero(terms, axis) if terms.shape[axis] % 2 else terms
        half = terms.shape[axis] // 2
        terms = terms[(*before, slice(half))] + terms[(*before, slice(half, None))]
    return xp.sum(terms, axis=axis)


def _like(values: np.ndarray, input: Array) -> Array:
    return array_namespace(input).asarray(values, device=device(input))


def _along(axis: int, values: np.ndarray, input: Array) -> Array:
    return _like(values.reshape(*values.shape, *(1,) * (input.ndim - 1 - axis)), input)


def _whole(values: Array, dtype: DType) -> Array:
    """Round with halves away from zero, and clamp to the range of ``dtype``."""
    xp = array_namespace(values)
    limits, nearest = xp.iinfo(dtype), xp.where(values < 0, xp.ceil(values - 0.5), xp.floor(values + 0.5))
    return xp.clip(nearest, float(limits.min), float(limits.max))
