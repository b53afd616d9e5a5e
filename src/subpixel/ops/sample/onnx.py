"""Export a grid as GridSample, and positions in pixels as Gather nodes, which lose none of their digits."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from subpixel.core import taps
from subpixel.core.graph import Graph, Size, Taps, Value, itemsize, refusal
from subpixel.core.taps import Sampler
from subpixel.ops.sample import labels, probes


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
    if options.is_filtered:
        raise refusal(f"mode={options.mode!r}", "use 'nearest', 'linear' or 'cubic', or prefilter=False")
    if not options.picks and "int" in dtype:
        raise refusal(f"mode={options.mode!r} on an input of {dtype}", "use floats, or mode='nearest'")
    for fill in () if options.picks else options.fills:
        if not math.isfinite(fill):
            raise refusal(f"fill={fill} with mode={options.mode!r}", "use a finite fill, or mode='nearest'")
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


def _given(g: Graph, positions: Value, options: Sampler) -> list[Value]:
    """Split points or a flow into their components, which are (N, *places)."""
    is_precise = "float" not in positions.dtype or positions.dtype == "float64"
    given = positions.to("float64" if is_precise else "float32")
    return [g.Gather(given, axis, axis=1 if options.size else -1) for axis in range(len(options.orders))]


def _by_matrix(g: Graph, matrix: Value | None, options: Sampler) -> tuple[list[Value], list[list[Value]]]:
    """Find each axis's positions, and for antialiasing their slopes along each axis of the result."""
    rank = len(options.orders)
    entries = np.reshape(options.numbers, (1, -1, rank + 1)) if matrix is None else matrix.to("float64")
    entries = g.Unsqueeze(g.tensor(entries, "float64"), axes=range(2, rank + 2))
    *columns, total = (g.Gather(entries, i, axis=-1) for i in range(rank + 1))
    for axis, column in enumerate(columns):  # in the kernels' order
        total += g.indices(options.size, axis).to("float64") * column
    sums, columns = [g.Gather(total, axis, axis=1) for axis in range(rank)], columns * options.antialiases
    slopes = [[g.Gather(column, axis, axis=1) for axis in range(rank)] for column in columns]
    if rank == (len(options.numbers) // (rank + 1) if matrix is None else matrix.example[1]):
        return sums, slopes
    depth = g.Gather(total, rank, axis=1)
    found = [g.Where(p.eq(0) & depth.eq(0), 1, p) / depth for p in sums]  # even 0/0 is infinite
    return found, [
        [(slope - p * g.Gather(column, rank, axis=1)) / depth for slope, p in zip(own, found, strict=True)]
        for own, column in zip(slopes, columns, strict=True)
    ]


def _probed(
    g: Graph, input: Value, centres: Sequence[Value], slopes: Sequence[Sequence[Value]], options: Sampler
) -> tuple[list[Value], Value]:
    """Return the probes' positions and weights. They have a last axis more for each axis of the result."""
    rank, is_linear, size = len(centres), options.mode == "linear", input.lengths(2)
    use, added = probes.Functions(g.Where, g.Floor, g.Sqrt), range(rank + 1, 2 * rank + 1)
    offsets, weights = [], []
    for axis, column in enumerate(slopes):
        most = probes.widest(
            size, options.size[axis], lambda *lengths: g.ReduceMax(g.vector(lengths), axes=[0])
        )
        column = [g.Unsqueeze(slope, axes=added) for slope in column]
        width, inset, step = probes.footprint(column, g.tensor(most).to("float64"), is_linear, use)
        reach = g.ReduceMax(probes.reach(width, is_linear, use).to("int64").reshape(-1), axes=[0], keepdims=0)
        index = (g.arange(2 * reach + 1) - reach).reshape(-1, *[1] * (rank - 1 - axis)).to("float64")
        weights.append(probes.weight(g.Abs(index), width, is_linear, use))
        offsets.append([(index * each, index * inset * each) for each in step])
    positions = []
    for centre, n, terms in zip(centres, size, zip(*offsets, strict=True), strict=True):
        p = g.Unsqueeze(centre, axes=added)
        offset, inner = (sum(each[1:], each[0]) for each in zip(*terms, strict=True))
        if options.border == "constant":
            offset = probes.at_the_edge(offset, inner, -p, g.vector([n - 1]).to("float64") - p, use)[0]
        positions.append(p + offset)
    weight = functools.reduce(g.Mul, weights)
    return positions, weight / g.ReduceSum(weight, axes=added)


def _sampled(
    g: Graph, input: Value, positions: Value | None, matrix: Value | None, options: Sampler, real: str
) -> Value:
    """Gather the taps of ``sample`` or ``warp``. Integers are copied as int64, which keeps their bits."""
    rank, fills, has_matrix = len(options.orders), options.fills, matrix is not None or bool(options.numbers)
    for where in positions, matrix:
        _differ(_batch(input), 1 if where is None else _batch(where))
    if "float" not in input.dtype:
        limits = (0, 1) if input.dtype == "bool" else (np.iinfo(input.dtype).min, np.iinfo(input.dtype).max)
        wholes = [taps.whole_number(fill, *limits) for fill in fills]
        fills, real = [(whole + 2**63) % 2**64 - 2**63 for whole in wholes], "int64"
    found, shares = [] if positions is None else _given(g, positions, options), None
    if has_matrix:
        moves, (found, slopes) = found, _by_matrix(g, matrix, options)
        found = [p + move.to("float64") for p, move in zip(found, moves, strict=True)] if moves else found
        if options.antialiases:
            found, shares = _probed(g, input, found, slopes, options)

    axes, fractions = [], []
    for axis, position in enumerate(found):
        n, is_flow = input.length(2 + axis), options.verb == "warp" and not has_matrix
        # OpenVINO has 32-bit indices, whose overflow would put a far position at the other edge.
        far = 2 * (n + (options.size[axis] if is_flow else 0)) + 4
        limit = g.tensor(far).to(position.dtype) if options.border == "clamp" else taps.FAR
        whole, t = g.split(position, limit)
        whole = whole + g.indices(options.size, axis) if is_flow else whole
        if taps.TAPS[options.mode] % 2:
            is_above = t >= 0.5
            whole, t = whole + is_above.to("int64"), t if options.copies else t - is_above.to(t.dtype)
        if options.picks:  # a NaN position gives NaN, or the integer 0
            known = g.Not(g.IsNaN(t)) if real == "int64" else t * 0 + 1
            weights = [known.to(real)] * taps.TAPS[options.mode]
        else:
            weights = [_polynomial(terms, t.to(real)) for terms in taps.polynomials(options.mode)]
        shifts = enumerate(weights, -((len(weights) - 1) // 2))
        axes.append([(_extended(g, whole, shift, n, options.border), weight) for shift, weight in shifts])
        fractions.append(t)
    image = _framed(g, input.to(real), rank, fills if options.border == "constant" else ())
    places = rank if positions is None or options.size else len(positions.shape) - 2
    numbers = g.arange(input.length(0)).reshape(input.length(0), *[1] * (places + rank * options.antialiases))
    if options.votes:
        result = _voted(g, image, g.corners(image, numbers, axes), fractions, input.dtype)
    else:
        result = g.blend(image, numbers, axes, None if shares is None else shares.to(real))
    if options.antialiases:
        result = g.ReduceSum(result, axes=range(rank + 1, 2 * rank + 1), keepdims=0)
    return g.Transpose(result, perm=[0, places + 1, *range(1, places + 1)]).to(input.dtype)


def _framed(g: Graph, image: Value, rank: int, fills: Sequence[float]) -> Value:
    """Move the channels last. With ``fills``, add a pixel of those on every side."""
    if len(fills) < 2:
        return g.channels_last(image, rank, *fills)
    ones = g.Expand(g.tensor(1, "float32"), g.Shape(g.Slice(image, [0, 0], [1, 1], [0, 1])))
    inside = g.channels_last(ones, rank, 0) > 0
    return g.Where(inside, g.channels_last(image, rank, 0), g.tensor(fills, image.dtype))


def _voted(g: Graph, image: Value, corners: Taps, fractions: Sequence[Value], dtype: str) -> Value:
    """The weight of each corner is 1, or 0 at a position that is NaN."""
    pixels = g.Flatten(image, axis=len(fractions) + 1)

    def in_order(keys: Value) -> Value:
        """Swap the halves of uint64, whose upper one has become negative. A second swap undoes that."""
        return g.Where(keys < 0, keys + (2**63 - 1) + 1, keys + -(2**63)) if dtype == "uint64" else keys

    wholes = [
        g.Unsqueeze(g.Floor(g.Where(g.IsNaN(t), 0, t) * labels.ONE).to("int64"), axes=[-1]) for t in fractions
    ]
    keys = [in_order(g.Gather(pixels, index)) for index, _ in corners]
    winner = labels.vote(keys, wholes, g.Where, g.Equal)
    return in_order(winner) * g.Unsqueeze(corners[0][1], axes=[-1])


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
