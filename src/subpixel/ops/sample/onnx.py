"""Export as GridSample, with nodes around it for pixel positions, ties, fills and borders."""

import math
from dataclasses import replace

import numpy as np

from subpixel.core import taps
from subpixel.core.graph import Graph, Value, itemsize, refusal
from subpixel.core.taps import Sampler

_Batches = tuple[int | str | None, int | str | None]  # of the image and of the positions: see `_batch`

_LONG = 1 << 16  # on a longer axis, a float32 grid would misplace a sample by more than 1/256 of a pixel
_PADDING_MODES = {"constant": "zeros", "clamp": "border", "mirror": "reflection", "reflect": "reflection"}


def forward(g: Graph, input: Value, positions: Value | None, matrix: Value | None, options: Sampler) -> Value:
    _check(g, options, input.dtype)
    if options.copies and input.dtype in ("int64", "uint64"):
        return _by_number(g, input, positions, matrix, options)
    where = matrix if positions is None else positions
    batches = _batch(input), 1 if where is None else _batch(where)
    is_long = not options.is_grid and any(isinstance(n, int) and n > _LONG for n in input.example[2:])
    is_wide = is_long or options.sums_in_float64(itemsize(input.dtype), "int" in input.dtype)
    real = "float64" if is_wide else "float32"
    if options.is_grid and where is not None:
        real = input.dtype if input.dtype == where.dtype == "float16" else real
        padding, aligned = _PADDING_MODES[options.border], options.like == "torch_aligned"
        return _grid_sample(g, input.to(real), where.to(real), batches, options.mode, padding, aligned).to(
            input.dtype
        )

    # Not every runtime has float64, so a warp's positions get it only where they decide ties.
    decides_ties = options.verb == "warp" and options.mode == "nearest"
    is_precise = is_wide or decides_ties or (where is not None and itemsize(where.dtype) == 8)
    position_dtype = "float64" if is_precise else "float32"
    if options.verb == "warp":
        points, size = _warped(g, positions, matrix, options, position_dtype), g.vector(options.size)
    else:
        assert positions is not None
        points, size = positions.to(position_dtype), _lengths(g, positions, 1, -1)
    result = _sampled(g, input, points, batches, options, real)
    return result.reshape(_lengths(g, result, 0, 2), size).to(input.dtype)


def _check(g: Graph, options: Sampler, dtype: str) -> None:
    """Refuse what GridSample cannot say."""
    if any(options.orders):
        raise refusal("a derivative of the sampler", "export the forward pass")
    if options.verb == "splat":
        raise refusal("splat", "GridSample has no transpose")
    if options.like.startswith("scipy"):
        raise refusal("subpixel.ndimage", "use sample or warp")
    if options.mode in taps.POLES:
        raise refusal(f"mode={options.mode!r}", "use 'nearest', 'linear' or 'cubic'")
    if options.mode != "nearest" and "int" in dtype:
        raise refusal(f"mode={options.mode!r} on an input of {dtype}", "use floats, or mode='nearest'")
    if options.mode != "nearest" and not math.isfinite(options.fill):
        raise refusal(
            f"fill={options.fill} with mode={options.mode!r}", "use a finite fill, or mode='nearest'"
        )
    g.require_opset(20 if len(options.orders) == 3 else 16, f"sampling over {len(options.orders)} axes")


def _by_number(
    g: Graph, input: Value, positions: Value | None, matrix: Value | None, options: Sampler
) -> Value:
    """No float holds every 64-bit integer. So this samples the pixels' numbers, with 0 for the fill."""
    flat, limits = g.Reshape(input, [-1]), np.iinfo(input.dtype)
    numbers = (g.arange(g.Gather(g.Shape(flat), 0)) + 1).to("float64").reshape(g.Shape(input))
    numbers = replace(numbers, shape=input.shape, example=input.example)
    picks = forward(g, numbers, positions, matrix, options._replace(fill=0.0))
    picks = g.Where(g.IsNaN(picks), -1, picks).to("int64")  # a NaN position gives 0, which is the last entry
    fill = taps.whole_number(options.fill, limits.min, limits.max)
    return g.Gather(g.Concat([fill], flat, [0], axis=0), picks)


def _batch(array: Value) -> int | str | None:
    """Return the batch's length or name, if known. A traced batch of more than 1 counts as never shared."""
    return None if array.shape[0] is None and array.example[0] in (0, 1) else array.example[0]


def _lengths(g: Graph, array: Value, start: int, end: int = 5) -> Value:
    return g.Slice(g.Shape(array), [start], [end])


def _warped(g: Graph, flow: Value | None, matrix: Value | None, options: Sampler, dtype: str) -> Value:
    """Find the positions as (N, *size, rank), added up in the kernels' order."""
    rank = len(options.orders)
    if flow is not None:
        total = g.Transpose(flow.to(dtype), perm=[0, *range(2, rank + 2), 1])
        columns = [g.tensor(unit, dtype) for unit in np.eye(rank)]
    else:
        entries = np.reshape(options.numbers, (1, -1, rank + 1)) if matrix is None else matrix.to(dtype)
        entries = g.Unsqueeze(g.tensor(entries, dtype), axes=range(1, rank + 1))
        *columns, total = (g.Gather(entries, i, axis=-1) for i in range(rank + 1))
    for axis, column in enumerate(columns):
        total += g.Unsqueeze(g.arange(options.size[axis], dtype), axes=range(1, rank + 1 - axis)) * column
    if flow is not None or rank == (
        len(options.numbers) // (rank + 1) if matrix is None else matrix.example[1]
    ):
        return total
    sums, depth = (g.Gather(total, rows, axis=-1) for rows in (range(rank), [rank]))
    return g.Where(sums.eq(0) & depth.eq(0), 1, sums) / depth  # at a depth of 0, even 0/0 is infinite


def _sampled(g: Graph, input: Value, points: Value, batches: _Batches, options: Sampler, real: str) -> Value:
    """Sample as (N, C, 1, ..., positions). Borders that GridSample lacks or leaves open become a margin."""
    rank, border, is_whole = len(options.orders), options.border, "float" not in input.dtype
    image, lengths = input.to(real), _lengths(g, input, 2)
    p = g.Reshape(points, [0, *[1] * (rank - 1), -1, rank])
    is_nan, n = g.IsNaN(p), lengths.to(p.dtype)
    p = g.Clip(g.Where(is_nan, 0, p), -taps.FAR, taps.FAR)
    if options.mode == "nearest":  # GridSample has ties to the even pixel
        whole = g.Floor(p)
        p = whole + (p - whole >= 0.5).to(p.dtype)

    fill = options.fill
    if is_whole:
        limits = (0, 1) if input.dtype == "bool" else (np.iinfo(input.dtype).min, np.iinfo(input.dtype).max)
        fill = taps.whole_number(fill, *limits)
    is_padded = fill != 0 or border == "wrap" or (border, options.mode) == ("clamp", "cubic")
    margin, padding = 2 * is_padded, "border" if is_padded else _PADDING_MODES[border]
    span = g.Max(n, 2) - 1 if border == "mirror" else n  # a single pixel is doubled
    if border in ("constant", "clamp"):
        p = g.Min(g.Max(p, -3), n + 2)
    else:
        p = g.Mod(p, n if border == "wrap" else span + span, fmod=1)
    if border == "wrap":
        p = g.Where(p < 0, p + n, p)
        for axis in range(rank):
            length = g.Gather(lengths, axis)
            image = g.Gather(image, g.Mod(g.Range(-margin, length + margin, 1), length), axis=2 + axis)
    elif is_padded:
        pads = [0, 0, *[margin] * rank] * 2
        image = g.Pad(image, pads, g.tensor(fill, real)) if fill else g.Pad(image, pads, mode="edge")

    if border != "mirror":
        p, span = p + (margin + 0.5), n + 2 * margin
    grid = g.Gather((p + p) / span - 1, range(rank)[::-1], axis=-1).to(real)
    image = replace(image, shape=input.shape)  # a margin only makes a length of 1 less likely
    result = _grid_sample(g, image, grid, batches, options.mode, padding, border == "mirror")
    unknown = g.ReduceSum(is_nan.to(p.dtype), axes=[-1], keepdims=0) > 0
    return g.Where(g.Unsqueeze(unknown, axes=[1]), 0 if is_whole else math.nan, result)


def _may_be_one(length: int | str | None) -> bool:
    return length == 1 or not isinstance(length, int)


def _grid_sample(
    g: Graph, image: Value, grid: Value, batches: _Batches, mode: str, padding: str, aligned: bool
) -> Value:
    """Write the node, which shares no batch, and which runtimes have only for two and three axes."""
    (items, others), lengths = batches, image.shape[2:]
    rank, differ = len(lengths), items != others or items is None
    if differ and not (_may_be_one(items) or _may_be_one(others)):
        raise refusal("the sampler under vmap", "use its batch axis")
    if differ and _may_be_one(items) and others != 1:
        image = g.Expand(image, g.Concat(_lengths(g, grid, 0, 1), [1] * (rank + 1), axis=0))
    if differ and _may_be_one(others) and items != 1:
        grid = g.Expand(grid, g.Concat(_lengths(g, image, 0, 1), [1] * (rank + 1), axis=0))
    if rank == 1:  # one row, at whose centre y is 0
        image, lengths = g.Unsqueeze(image, axes=[2]), (1, *lengths)
        grid = g.Pad(g.Unsqueeze(grid, axes=[1]), [0] * 7 + [1])
    if aligned and padding == "reflection" and any(map(_may_be_one, lengths)):  # else it divides by 0
        image = g.Expand(image, g.Max(g.Shape(image), [1, 1, *[2] * len(lengths)]))
    mode = mode if g.opset >= 20 or mode == "nearest" else f"bi{mode}"
    result = g.GridSample(image, grid, align_corners=int(aligned), mode=mode, padding_mode=padding)
    return g.Squeeze(result, axes=[2]) if rank == 1 else result
