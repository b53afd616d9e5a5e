"""Export a grid as GridSample, and positions in pixels as Gather nodes, which lose none of their digits."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from subpixel.core import taps
from subpixel.core.graph import Graph, Size, Value, itemsize, refusal
from subpixel.core.taps import Sampler


def forward(g: Graph, input: Value, positions: Value | None, matrix: Value | None, options: Sampler) -> Value:
    _check(g, options, input.dtype)
    is_wide = options.sums_in_float64(itemsize(input.dtype), "int" in input.dtype)
    real = "float64" if is_wide else "float32"
    if not options.is_grid:
        return _sampled(g, input, positions, matrix, options, real)
    assert positions is not None
    if options.copies and input.dtype in ("int64", "uint64"):
        return _by_number(g, input, positions, options)
    real = input.dtype if input.dtype == positions.dtype == "float16" else real
    return _grid_sample(g, input.to(real), positions.to(real), options).to(input.dtype)


def _check(g: Graph, options: Sampler, dtype: str) -> None:
    """Refuse the calls that have no graph."""
    if any(options.orders):
        raise refusal("a derivative of the sampler", "export the forward pass")
    if options.verb == "splat":
        raise refusal("splat", "only sample, warp and grid_sample export")
    if options.is_scipy:
        raise refusal("subpixel.ndimage", "use sample or warp")
    if options.mode in taps.POLES:
        raise refusal(f"mode={options.mode!r}", "use 'nearest', 'linear' or 'cubic'")
    if options.mode != "nearest" and "int" in dtype:
        raise refusal(f"mode={options.mode!r} on an input of {dtype}", "use floats, or mode='nearest'")
    if options.mode != "nearest" and not math.isfinite(options.fill):
        raise refusal(
            f"fill={options.fill} with mode={options.mode!r}", "use a finite fill, or mode='nearest'"
        )
    rank = len(options.orders)
    g.require_opset(12 if not options.is_grid else 20 if rank == 3 else 16, f"sampling over {rank} axes")


def _by_number(g: Graph, input: Value, grid: Value, options: Sampler) -> Value:
    """No float holds every 64-bit integer. So this samples the pixels' numbers, with 0 for none."""
    flat = g.Reshape(input, [-1])
    numbers = (g.arange(g.Gather(g.Shape(flat), 0)) + 1).to("float64").reshape(g.Shape(input))
    picks = forward(g, replace(numbers, shape=input.shape, example=input.example), grid, None, options)
    return g.Gather(g.Concat([0], flat, axis=0), g.Where(g.IsNaN(picks), 0, picks).to("int64"))


def _batch(array: Value) -> int | str | None:
    """Return the batch's length or name, if known. A traced batch of more than 1 counts as never shared."""
    return None if array.shape[0] is None and array.example[0] in (0, 1) else array.example[0]


def _positions(g: Graph, positions: Value | None, matrix: Value | None, options: Sampler) -> list[Value]:
    """Find each axis's positions, which broadcast to (N, *places). A flow's lack the pixels' indices."""
    rank = len(options.orders)
    if positions is not None:
        is_precise = "float" not in positions.dtype or positions.dtype == "float64"
        given = positions.to("float64" if is_precise else "float32")
        return [g.Gather(given, axis, axis=1 if options.size else -1) for axis in range(rank)]

    entries = np.reshape(options.numbers, (1, -1, rank + 1)) if matrix is None else matrix.to("float64")
    entries = g.Unsqueeze(g.tensor(entries, "float64"), axes=range(2, rank + 2))
    *columns, total = (g.Gather(entries, i, axis=-1) for i in range(rank + 1))
    for axis, column in enumerate(columns):  # in the kernels' order
        total += g.indices(options.size, axis).to("float64") * column
    sums = [g.Gather(total, axis, axis=1) for axis in range(rank)]
    if rank == (len(options.numbers) // (rank + 1) if matrix is None else matrix.example[1]):
        return sums
    depth = g.Gather(total, rank, axis=1)
    return [g.Where(p.eq(0) & depth.eq(0), 1, p) / depth for p in sums]  # even 0/0 is infinite


def _sampled(
    g: Graph, input: Value, positions: Value | None, matrix: Value | None, options: Sampler, real: str
) -> Value:
    """Gather the taps of ``sample`` or ``warp``. Integers are copied as int64, which keeps their bits."""
    rank, where, fill = len(options.orders), matrix if positions is None else positions, options.fill
    _differ(_batch(input), 1 if where is None else _batch(where))
    if "float" not in input.dtype:
        limits = (0, 1) if input.dtype == "bool" else (np.iinfo(input.dtype).min, np.iinfo(input.dtype).max)
        fill, real = taps.whole_number(fill, *limits), "int64"

    axes = []
    for axis, position in enumerate(_positions(g, positions, matrix, options)):
        n, is_flow = input.length(2 + axis), options.verb == "warp" and positions is not None
        # OpenVINO has 32-bit indices, whose overflow would put a far position at the other edge.
        far = 2 * (n + (options.size[axis] if is_flow else 0)) + 4
        limit = g.tensor(far).to(position.dtype) if options.border == "clamp" else taps.FAR
        whole, t = g.split(position, limit)
        whole = whole + g.indices(options.size, axis) if is_flow else whole
        if options.copies:  # a NaN position gives NaN, or the integer 0
            whole += (t >= 0.5).to("int64")
            weights = [(g.Not(g.IsNaN(t)) if real == "int64" else t * 0 + 1).to(real)]
        else:
            weights = [_polynomial(terms, t.to(real)) for terms in taps.polynomials(options.mode)]
        shifts = enumerate(weights, -((len(weights) - 1) // 2))
        axes.append([(_extended(g, whole, shift, n, options.border), weight) for shift, weight in shifts])
    image = g.channels_last(input.to(real), rank, fill if options.border == "constant" else None)
    items, places = input.length(0), rank if where is None or options.size else len(where.shape) - 2
    result = g.blend(image, g.arange(items).reshape(items, *[1] * places), axes)
    return g.Transpose(result, perm=[0, places + 1, *range(1, places + 1)]).to(input.dtype)


def _polynomial(terms: Sequence[float], t: Value) -> Value:
    """Evaluate by Horner's rule. The constant term comes first."""
    total = t if terms[-1] == 1 else t * terms[-1]
    for term in terms[-2:0:-1]:
        total = (total + term) * t
    return total + terms[0] if terms[0] else total


def _extended(g: Graph, index: Value, shift: int, n: Size, border: str) -> Value:
    """Find the pixel that ``index + shift`` reads. With a constant border it is one of the framed image."""
    shift += border == "constant"
    index = index + shift if shift else index
    if border in ("constant", "clamp"):
        return g.Clip(index, 0, n + 1 if border == "constant" else n - 1)
    if border == "wrap":
        return g.Mod(index, n)
    period = 2 * n if border == "reflect" else g.Max(g.tensor(2 * n - 2), 1)
    index = g.Mod(index, period)
    return g.Min(index, period - int(border == "reflect") - index)


def _may_be_one(length: int | str | None) -> bool:
    return length == 1 or not isinstance(length, int)


def _differ(items: int | str | None, others: int | str | None) -> bool:
    """Say whether two batches may differ, which they can only if one is shared."""
    differ = items != others or items is None
    if differ and not (_may_be_one(items) or _may_be_one(others)):
        raise refusal("the sampler under vmap", "use its batch axis")
    return differ


def _grid_sample(g: Graph, image: Value, grid: Value, options: Sampler) -> Value:
    """Write the node, which shares no batch, and which runtimes have only for two and three axes."""
    mode, padding, aligned = options.mode, taps.PADDING_MODES[options.border], options.like == "torch_aligned"
    items, others, lengths = _batch(image), _batch(grid), image.shape[2:]
    rank, differ = len(lengths), _differ(items, others)
    if differ and _may_be_one(items) and others != 1:
        image = g.Expand(image, g.Concat(g.Slice(g.Shape(grid), [0], [1]), [1] * (rank + 1), axis=0))
    if differ and _may_be_one(others) and items != 1:
        grid = g.Expand(grid, g.Concat(g.Slice(g.Shape(image), [0], [1]), [1] * (rank + 1), axis=0))
    if rank == 1:  # one row, at whose centre y is 0
        image, lengths = g.Unsqueeze(image, axes=[2]), (1, *lengths)
        grid = g.Pad(g.Unsqueeze(grid, axes=[1]), [0] * 7 + [1])
    if aligned and padding == "reflection" and any(map(_may_be_one, lengths)):  # else it divides by 0
        image = g.Expand(image, g.Max(g.Shape(image), [1, 1, *[2] * len(lengths)]))
    mode = mode if g.opset >= 20 or mode == "nearest" else f"bi{mode}"
    result = g.GridSample(image, grid, align_corners=int(aligned), mode=mode, padding_mode=padding)
    return g.Squeeze(result, axes=[2]) if rank == 1 else result
