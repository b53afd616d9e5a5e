"""Resizing as Gather nodes, for what the standard Resize would compute differently."""

from collections.abc import Sequence

import numpy as np

from subpixel.core.graph import Graph, Size, Value, common_dtype, itemsize
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import LONG_SUM, axis_taps, beyond_crop, keeps_flat, whole_fill


def from_tables(g: Graph, input: Value, shape: tuple[int, ...], options: Resize) -> Value:
    """Apply the tables of fixed lengths, as constants."""
    tables = axis_taps(shape, options)
    dtype = input.dtype if options.mode == "nearest" else common_dtype(input, wide=True)
    if any(table.width > LONG_SUM for table in tables):  # runtimes add one term after another
        dtype = "float64"
    x, rank = g.Identity(input.to(dtype)), len(input.shape)
    flat = keeps_flat(options, itemsize(input.dtype), tables)
    for table in tables:
        counts = table.counts[:, None]
        slots = np.arange(max(table.width, 1))
        # A short row repeats its last tap with no weight, and so reads no other pixel.
        taps = np.maximum(table.starts[:-1, None] + np.minimum(slots, counts - 1), 0)
        index, weight = np.append(table.index, 0)[taps], np.append(table.weight, 0)[taps] * (slots < counts)
        if options.mode == "nearest":
            x = g.Gather(x, index[:, 0], axis=table.axis)
        else:
            x = _weighted_sum(g, x, g.tensor(index), g.tensor(weight, dtype), table.axis, rank, flat)
    for axis, outside in beyond_crop(shape, options):
        if outside.any():
            mask = g.tensor(outside.reshape(-1, *[1] * (rank - 1 - axis)), "bool")
            x = filled(g, x, mask, options.extrapolation_value)
    return x.to(input.dtype)


def filled(g: Graph, x: Value, outside: Value, fill: float) -> Value:
    """Put ``fill`` where ``outside`` holds: rounded and clamped, if ``x`` holds integers."""
    if "float" in x.dtype:
        return g.Where(outside, g.tensor(fill, "float64").to(x.dtype), x)
    whole = int(fill != 0) if x.dtype == "bool" else whole_fill(fill, x.dtype)
    if x.dtype in ("uint8", "int32"):
        return g.Where(outside, whole, x)
    # ONNX Runtime selects few other types.
    return g.Where(outside, (whole + 2**63) % 2**64 - 2**63, x.to("int64")).to(x.dtype)


def _weighted_sum(g: Graph, x: Value, index: Value, weight: Value, axis: int, rank: int, flat: bool) -> Value:
    """Along ``axis``, each output sums the pixels in its row of ``index``.

    With ``flat``, an output whose pixels are all equal gets their value.
    """
    if axis < rank - 1:
        weight = g.Unsqueeze(weight, axes=range(2, rank - axis + 1))
    pixels, along = g.Gather(x, index, axis=axis), [axis + 1]
    terms = g.Where(weight.eq(0), 0, pixels * weight)  # a pixel may be infinite
    total = g.ReduceSum(terms, axes=along, keepdims=0)
    if not flat:
        return total
    first = g.Gather(pixels, [0], axis=axis + 1)
    spread = g.ReduceSum(g.Abs(pixels - first), axes=along, keepdims=0)
    return g.Where(spread.eq(0), g.Squeeze(first, axes=along), total)


def area(g: Graph, input: Value, lengths: Sequence[Size], options: Resize) -> Value:
    """Pool adaptively at any size. The sums may be long, so they are in float64."""
    x = input.to("float64")
    for axis, m in zip(options.axes, lengths, strict=True):
        n = g.tensor(input.length(axis))
        edges = g.Unsqueeze(g.arange(m), axes=[1]) * n
        first, last = edges // m, (edges + n - 1) // m
        index = first + g.arange(n // m + 2)
        weight = (index < last + 1).to("float64") / (last - first + 1).to("float64")
        x = _weighted_sum(g, x, g.Min(index, last), weight, axis, len(input.shape), input.dtype == "float64")
    return x.to(input.dtype)
