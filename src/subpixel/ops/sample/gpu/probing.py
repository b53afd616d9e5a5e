"""Antialiasing. This is ``ops.sample.probes`` in Triton, on positions in float64."""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined, assignment, arg-type, operator, var-annotated, misc"
# Triton cannot unpack into a tuple.
# ruff: noqa: RUF005

import triton.language as tl

from subpixel.gpu.launch import device_function
from subpixel.ops.sample import probes
from subpixel.ops.sample.gpu.records import Axes, Steps
from subpixel.ops.sample.gpu.table import PROJECTIVE, numbers_of, snapped

GRAIN, INSET, VAST = tl.constexpr(probes.GRAIN), tl.constexpr(probes.INSET), tl.constexpr(probes.VAST)


@device_function
def footprints(
    matrix: tl.tensor,
    steps: Steps,
    axes: Axes,
    unmoved: tl.tuple,
    p: tl.tuple,
    live: tl.tensor,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE: tl.constexpr,
) -> tl.tuple:
    """Return the probes along each axis of the result, the factor for their weights, and the tile's count.

    Those of an axis are their width, their step, the tile's longest reach and their inset. An output whose
    probes are all outside keeps only one. ``unmoved`` is what ``table.place`` gave, and ``p`` has the flow
    too.
    """
    found, touches = (), live
    for axis in tl.static_range(RANK):
        column = ()
        for row in tl.static_range(RANK):
            slope = tl.load(matrix + row * steps.channel + axis * steps.position).to(tl.float64)
            if SOURCE == PROJECTIVE:
                deepening = tl.load(matrix + RANK * steps.channel + axis * steps.position).to(tl.float64)
                slope = (slope - unmoved[row] * deepening) / unmoved[RANK]
            column = column + (slope,)
        found = found + (_footprint(column, axes.counts[axis].widest.to(tl.float64), RANK, TAPS),)
    for axis in tl.static_range(RANK):
        span, numbers = tl.full(live.shape, 0, tl.float64), numbers_of(axes, axis, tl.float64)
        for own in tl.static_range(RANK):
            span += _reach(found[own][0], TAPS) * tl.abs(found[own][1][axis])
        touches = touches & (p[axis] + span >= numbers.lowest) & (p[axis] - span <= numbers.highest)

    prints, total, count = (), tl.full(live.shape, 1, tl.float64), tl.full((), 1, tl.int64)
    for axis in tl.static_range(RANK):
        width = tl.where(touches, found[axis][0], 1.0)
        reach, weights = tl.max(_reach(width, TAPS).to(tl.int32)), tl.full(live.shape, 0, tl.float64)
        for index in range(2 * reach + 1):
            weights += _weight(index - reach, width, TAPS)
        prints = prints + ((width, found[axis][1], reach, found[axis][2]),)
        total = total * weights
        count = count * (2 * reach + 1)
    return prints, 1 / total, count


@device_function
def probe(
    number: tl.tensor,
    p: tl.tuple,
    prints: tl.tuple,
    scale: tl.tensor,
    axes: Axes,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
    ORDERS: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tuple:
    """Return a probe's position, its share of the output, and whether it has a slope on each axis."""
    indices, share, rest = (), scale, number
    for axis in tl.static_range(RANK - 1, -1, -1):
        reach = prints[axis][2]
        index, rest = rest % (2 * reach + 1) - reach, rest // (2 * reach + 1)
        indices, share = (index.to(tl.float64),) + indices, share * _weight(index, prints[axis][0], TAPS)
    q, moves = (), ()
    for axis in tl.static_range(RANK):
        offset, numbers = tl.full(scale.shape, 0, tl.float64), numbers_of(axes, axis, tl.float64)
        inner = offset
        for own in tl.static_range(RANK):
            offset += indices[own] * prints[own][1][axis]
            inner += indices[own] * prints[own][3] * prints[own][1][axis]
        to_first, to_last = -p[axis], numbers.highest + numbers.lowest - p[axis]
        is_before = (offset < inner) & (offset < to_first) & axes.counts[axis].blank
        is_after = (offset > inner) & (offset >= to_last) & axes.counts[axis].blank
        rests = (is_before & (inner >= to_first)) | (is_after & (inner < to_last))
        offset = tl.where(
            rests, tl.where(is_before, to_first, to_last), tl.where(is_before | is_after, inner, offset)
        )
        q, moves = q + (snapped(p[axis] + offset, numbers),), moves + (~rests,)
        if ORDERS[axis] > 0:
            share = tl.where(rests, 0.0, share)
    return q, share.to(REAL), moves


@device_function
def _footprint(column: tl.tuple, most: tl.tensor, RANK: tl.constexpr, TAPS: tl.constexpr) -> tl.tuple:
    square = column[0] * column[0]
    for row in tl.static_range(1, RANK):
        square += column[row] * column[row]
    length = tl.sqrt(square)
    scale = _rounded(length)
    shrinks = (scale > 1) & (scale < VAST)
    scale = tl.where(shrinks, scale, 1.0)
    width = tl.minimum(scale, most)
    spacing = scale / width
    if TAPS == 2:
        is_slight = shrinks & (scale < 2)
        spacing, width = tl.where(is_slight, tl.sqrt(scale - 1), spacing), tl.where(is_slight, 2.0, width)
    else:
        spacing = tl.where((scale > 1.125) & (scale < 1.75), 0.9375, spacing)
    step = ()
    for row in tl.static_range(RANK):
        step = step + (tl.where(shrinks, _rounded(column[row] / length * spacing), 0.0),)
    inset = (scale - (1 + 1 / GRAIN)) * INSET / (_reach(width, TAPS) * spacing)
    return width, step, tl.where(shrinks, inset, 0.0)


@device_function
def _rounded(value: tl.tensor) -> tl.tensor:
    return tl.floor(value * GRAIN + 0.5) / GRAIN


@device_function
def _reach(width: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    return tl.where(width > 1, tl.ceil(width * (1 if TAPS == 2 else 2)) - 1, 0.0)


@device_function
def _weight(index: tl.tensor, width: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    distance = tl.abs(index).to(tl.float64)
    if TAPS == 2:
        weight = tl.maximum(width - distance, 0.0)
    else:
        t = distance / width
        far = tl.where(t < 2, ((2.5 - t * 0.5) * t - 4) * t + 2, 0.0)
        weight = tl.where(t < 1, (t * 1.5 - 2.5) * t * t + 1, far)
    return weight
