"""The sampler as ONNX nodes around a GridSample, for both of PyTorch's exporters."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from subpixel.core import taps
from subpixel.core.taps import Sampler

Value = Any  # a tensor in the graph under construction

LONG = 1 << 16  # on a longer axis, a float32 grid would misplace a sample by more than 1/256 of a pixel
_PADDING_MODES = {"constant": "zeros", "clamp": "border", "mirror": "reflection", "reflect": "reflection"}


class Graph(Protocol):
    """An exporter's way to add nodes. Dtypes go by their names."""

    opset: int

    def __call__(self, op: str, *inputs: Value, **attributes: Any) -> Value: ...

    def constant(self, numbers: Any, dtype: str = "int64") -> Value: ...

    def cast(self, value: Value, dtype: str) -> Value: ...


class Input(NamedTuple):
    value: Value
    dtype: str
    shape: Sequence[int | str | None]  # a dynamic length is its name, if it has one


def check(options: Sampler, dtype: str, opset: int | None = None) -> None:
    """Refuse what GridSample cannot say."""
    needed = 20 if len(options.orders) == 3 else 16
    if any(options.orders):
        what = "a derivative of the sampler", "export the forward pass"
    elif options.verb == "splat":
        what = "splat", "GridSample has no transpose"
    elif options.like.startswith("scipy"):
        what = "subpixel.ndimage", "use sample or warp"
    elif options.mode in taps.POLES:
        what = f"mode={options.mode!r}", "use 'nearest', 'linear' or 'cubic'"
    elif options.mode != "nearest" and "int" in dtype:
        what = f"mode={options.mode!r} on an input of {dtype}", "use floats, or mode='nearest'"
    elif options.mode != "nearest" and not math.isfinite(options.fill):
        what = f"fill={options.fill} with mode={options.mode!r}", "use a finite fill, or mode='nearest'"
    elif opset is not None and opset < needed:
        what = f"sampling over {len(options.orders)} axes", f"it needs opset_version={needed} or later"
    else:
        return
    raise NotImplementedError(f"subpixel cannot export {what[0]} to ONNX: {what[1]}")


def write(
    g: Graph, input: Input, positions: Input | None, matrix: Input | None, size: Value, options: Sampler
) -> Value:
    """``size`` is that of ``options``, as a vector in the graph."""
    check(options, input.dtype, g.opset)
    if options.copies and input.dtype in ("int64", "uint64"):
        return _by_number(g, input, positions, matrix, size, options)
    where = positions or matrix
    is_long = not options.is_grid and any(isinstance(n, int) and n > LONG for n in input.shape[2:])
    is_wide = is_long or options.sums_in_float64(_itemsize(input.dtype), "int" in input.dtype)
    real = "float64" if is_wide else "float32"
    if options.is_grid and where is not None:
        real = input.dtype if input.dtype == where.dtype == "float16" else real
        image, grid = _as(g, input, real), _as(g, where, real)
        padding, aligned = _PADDING_MODES[options.border], options.like == "torch_aligned"
        result = _grid_sample(g, input, where, image, grid, options, padding, aligned)
        return result if real == input.dtype else g.cast(result, input.dtype)

    # Not every runtime has float64, so a warp's positions get it only where they decide ties.
    decides_ties = options.verb == "warp" and options.mode == "nearest"
    kind = "float64" if is_wide or decides_ties or (where and _itemsize(where.dtype) == 8) else "float32"
    if options.verb == "warp":
        points = _warped(g, positions, matrix, size, options, kind)
    else:
        assert positions is not None
        points, size = _as(g, positions, kind), _lengths(g, positions.value, 1, -1)
    result = _sampled(g, input, where, points, options, real, kind)
    result = g("Reshape", result, g("Concat", _lengths(g, result, 0, 2), size, axis=0), allowzero=1)
    return result if real == input.dtype else g.cast(result, input.dtype)


def _by_number(
    g: Graph, input: Input, positions: Input | None, matrix: Input | None, size: Value, options: Sampler
) -> Value:
    """No float holds every 64-bit integer. So this samples the pixels' numbers, with 0 for the fill."""
    flat, limits = g("Reshape", input.value, g.constant([-1])), np.iinfo(input.dtype)
    numbers = g("Add", _count(g, g("Shape", flat), 0), g.constant(1))
    image = g("Reshape", g.cast(numbers, "float64"), g("Shape", input.value), allowzero=1)
    picks = write(
        g, Input(image, "float64", input.shape), positions, matrix, size, options._replace(fill=0.0)
    )
    # A NaN position gives 0, which is the last entry.
    picks = g.cast(g("Where", g("IsNaN", picks), g.constant(-1, "float64"), picks), "int64")
    fill = taps.whole_number(options.fill, limits.min, limits.max)
    return g(
        "Gather",
        g("Concat", g.constant([fill], input.dtype), flat, g.constant([0], input.dtype), axis=0),
        picks,
    )


def _itemsize(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def _as(g: Graph, array: Input, dtype: str) -> Value:
    return array.value if array.dtype == dtype else g.cast(array.value, dtype)


def _lengths(g: Graph, value: Value, start: int, end: int = 5) -> Value:
    return g("Slice", g("Shape", value), g.constant([start]), g.constant([end]))


def _count(g: Graph, lengths: Value, axis: int, start: int = 0) -> Value:
    """From ``start`` to as far beyond the end of an axis."""
    stop = g("Sub", g("Gather", lengths, g.constant(axis)), g.constant(start))
    return g("Range", g.constant(start), stop, g.constant(1))


def _warped(
    g: Graph, flow: Input | None, matrix: Input | None, size: Value, options: Sampler, kind: str
) -> Value:
    """The positions as (N, *size, rank), added up in the kernels' order."""
    rank = len(options.orders)
    if flow is not None:
        total = g("Transpose", _as(g, flow, kind), perm=[0, *range(2, rank + 2), 1])
        columns = [g.constant(unit, kind) for unit in np.eye(rank)]
    else:
        entries = (
            _as(g, matrix, kind)
            if matrix
            else g.constant(np.reshape(options.numbers, (1, -1, rank + 1)), kind)
        )
        entries = g("Unsqueeze", entries, g.constant(range(1, rank + 1)))
        *columns, total = (g("Gather", entries, g.constant(i), axis=-1) for i in range(rank + 1))
    for axis, column in enumerate(columns):
        index = g("Unsqueeze", g.cast(_count(g, size, axis), kind), g.constant(range(1, rank + 1 - axis)))
        total = g("Add", total, g("Mul", index, column))
    if flow is None and (matrix.shape[1] if matrix else len(options.numbers) // (rank + 1)) != rank:
        sums, depth = (g("Gather", total, g.constant(rows), axis=-1) for rows in (range(rank), [rank]))
        zero = g.constant(0, kind)  # at a depth of 0 every position is infinite, 0/0 included
        is_undefined = g("And", g("Equal", sums, zero), g("Equal", depth, zero))
        return g("Div", g("Where", is_undefined, g.constant(1, kind), sums), depth)
    return total


def _sampled(
    g: Graph, input: Input, where: Input | None, points: Value, options: Sampler, real: str, kind: str
) -> Value:
    """(N, C, 1, ..., positions). Borders that GridSample lacks, or leaves open, become a margin of pixels."""
    rank, border, is_whole = len(options.orders), options.border, "float" not in input.dtype
    image, lengths = _as(g, input, real), _lengths(g, input.value, 2)
    zero, half, one = (g.constant(number, kind) for number in (0, 0.5, 1))
    p = g("Reshape", points, g.constant([0, *[1] * (rank - 1), -1, rank]))
    is_nan, n = g("IsNaN", p), g.cast(lengths, kind)
    p = g("Clip", g("Where", is_nan, zero, p), g.constant(-taps.FAR, kind), g.constant(taps.FAR, kind))
    if options.mode == "nearest":  # GridSample has ties to the even pixel
        whole = g("Floor", p)
        p = g("Add", whole, g.cast(g("GreaterOrEqual", g("Sub", p, whole), half), kind))

    fill = options.fill
    if is_whole:
        limits = (0, 1) if input.dtype == "bool" else (np.iinfo(input.dtype).min, np.iinfo(input.dtype).max)
        fill = taps.whole_number(fill, *limits)
    is_padded = fill != 0 or border == "wrap" or (border, options.mode) == ("clamp", "cubic")
    margin, padding = 2 * is_padded, "border" if is_padded else _PADDING_MODES[border]
    if border == "mirror":  # a single pixel is doubled
        n = g("Max", n, g("Add", one, one))
    span = g("Sub", n, one) if border == "mirror" else n
    if border in ("constant", "clamp"):
        p = g("Min", g("Max", p, g.constant(-3, kind)), g("Add", n, g.constant(2, kind)))
    else:
        p = g("Mod", p, n if border == "wrap" else g("Add", span, span), fmod=1)
    if border == "wrap":
        p = g("Where", g("Less", p, zero), g("Add", p, n), p)
        for axis in range(rank):
            index = g("Mod", _count(g, lengths, axis, -margin), g("Gather", lengths, g.constant(axis)))
            image = g("Gather", image, index, axis=2 + axis)
    elif is_padded:
        pads = g.constant([0, 0, *[margin] * rank] * 2)
        image = g("Pad", image, pads, g.constant(fill, real)) if fill else g("Pad", image, pads, mode="edge")

    if border != "mirror":
        p, span = g("Add", p, g.constant(margin + 0.5, kind)), g("Add", n, g.constant(2 * margin, kind))
    grid = g("Gather", g("Sub", g("Div", g("Add", p, p), span), one), g.constant(range(rank)[::-1]), axis=-1)
    grid = grid if kind == real else g.cast(grid, real)
    result = _grid_sample(g, input, where, image, grid, options, padding, border == "mirror")
    unknown = g("Greater", g("ReduceSum", g.cast(is_nan, kind), g.constant([-1]), keepdims=0), zero)
    return g(
        "Where",
        g("Unsqueeze", unknown, g.constant([1])),
        g.constant(0 if is_whole else math.nan, real),
        result,
    )


def _may_be_one(length: int | str | None) -> bool:
    return length == 1 or not isinstance(length, int)


def _grid_sample(
    g: Graph,
    input: Input,
    where: Input | None,
    image: Value,
    grid: Value,
    options: Sampler,
    padding: str,
    aligned: bool,
) -> Value:
    """The node itself, which shares no batch, and which runtimes have only for two and three axes."""
    rank, items, others = len(options.orders), input.shape[0], where.shape[0] if where else 1
    differ = items != others or items is None
    if differ and not (_may_be_one(items) or _may_be_one(others)):
        raise NotImplementedError("subpixel cannot export the sampler under vmap to ONNX: use its batch axis")
    if differ and _may_be_one(items) and others != 1:
        image = g("Expand", image, g("Concat", _lengths(g, grid, 0, 1), g.constant([1] * (rank + 1)), axis=0))
    if differ and _may_be_one(others) and items != 1:
        grid = g("Expand", grid, g("Concat", _lengths(g, image, 0, 1), g.constant([1] * (rank + 1)), axis=0))
    if rank == 1:  # one row, at whose centre y is 0
        image = g("Unsqueeze", image, g.constant([2]))
        grid = g("Pad", g("Unsqueeze", grid, g.constant([1])), g.constant([0] * 7 + [1]))
    lengths = [1, *input.shape[2:]] if rank == 1 else input.shape[2:]
    if aligned and padding == "reflection" and any(map(_may_be_one, lengths)):  # else it divides by 0
        two = g.constant([1, 1, *[2] * len(lengths)])
        image = g("Expand", image, g("Max", g("Shape", image), two))
    mode = options.mode if g.opset >= 20 or options.mode == "nearest" else f"bi{options.mode}"
    result = g("GridSample", image, grid, align_corners=int(aligned), mode=mode, padding_mode=padding)
    return g("Squeeze", result, g.constant([2])) if rank == 1 else result
