"""Device functions that lead from a tile's indices to its positions, and from those to their taps.

This is the only place where data decides an address, and each index is clamped last of all.
"""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined, assignment, arg-type, call-arg, operator"
# Triton cannot unpack into a tuple.
# ruff: noqa: RUF005

from typing import Any, NamedTuple

import triton.language as tl

from subpixel.core import taps
from subpixel.gpu.launch import INTERPRETED, device_function
from subpixel.ops.sample.gpu import records
from subpixel.ops.sample.gpu.records import Axes, Counts, Numbers, Steps

GRID, FLOW, AFFINE, PROJECTIVE = map(tl.constexpr, range(records.GRID, records.PROJECTIVE + 1))
FAR = tl.constexpr(taps.FAR)


class Taps(NamedTuple):
    """Of one axis, for each tap. A missing pixel's index is −1."""

    pixel: Any
    weight: Any
    slope: Any


@device_function
def start_of(item: tl.tensor, steps: Steps) -> tl.tensor:
    """Return the offset of an item, if the array exists. The branch spares most calls a slow division."""
    if steps is not None:
        if steps.sharing > 1:
            item //= steps.sharing
        item *= steps.item
    return item


@device_function
def numbers_of(axes: Axes, axis: tl.constexpr, KIND: tl.constexpr) -> Numbers:
    found = ()
    for field in tl.static_range(12):
        value = tl.full((), axes.numbers[axis][field], KIND)
        if tl.float64 == KIND:
            value += tl.full((), axes.rests[axis][field], KIND)
        found = found + (value,)
    return Numbers(*found)


@device_function
def indices(axes: Axes, at: tl.tensor, RANK: tl.constexpr, KIND: tl.constexpr) -> tl.tuple:
    """Return the index on each axis of the result, from its origin on."""
    found = ()
    for axis in tl.static_range(RANK - 1, -1, -1):
        whole = at
        if axis > 0:
            size = axes.counts[axis].size
            at = at // size
            whole -= at * size
        found = (whole.to(KIND) + numbers_of(axes, axis, KIND).origin,) + found
    return found


@device_function
def place(
    given: tl.tensor,
    steps: Steps,
    axes: Axes,
    at: tl.tensor,
    live: tl.tensor,
    RANK: tl.constexpr,
    SOURCE: tl.constexpr,
    KIND: tl.constexpr,
    FUSES: tl.constexpr,
    SNAPS: tl.constexpr,
) -> tl.tuple:
    """Return the position on each axis, and then a projective map's divisor."""
    found, depth = (), tl.full(at.shape, 1, KIND)
    if SOURCE >= FLOW:
        index = indices(axes, at, RANK, KIND)
    if SOURCE == PROJECTIVE:
        depth = _row_sum(given + RANK * steps.channel, steps, index, RANK, KIND)
    for axis in tl.static_range(RANK):
        row = given + (RANK - 1 - axis if SOURCE == GRID else axis) * steps.channel
        if SOURCE >= AFFINE:
            p = _row_sum(row, steps, index, RANK, KIND)
        else:
            p = tl.load(row + at * steps.position, live, 0.0).to(KIND)
        numbers = numbers_of(axes, axis, KIND)
        if SOURCE == GRID and FUSES:
            p = _fused(p + numbers.origin, numbers.scale, numbers.shift) - numbers.base + numbers.base
        elif SOURCE == GRID:
            p = (p + numbers.origin) * numbers.scale + numbers.shift
        elif SOURCE == FLOW:
            p += index[axis]
        elif SOURCE == PROJECTIVE:  # at a depth of 0 every position is infinite, 0/0 included
            p = tl.where((p == 0) & (depth == 0), 1.0, p)
            p = p / depth if tl.float64 == KIND else tl.div_rn(p, depth)
        if SOURCE >= AFFINE and SNAPS:
            p = snapped(p, numbers)
        found = found + (p,)
    return found + (depth,)


@device_function
def snapped(p: tl.tensor, numbers: Numbers) -> tl.tensor:
    """Round a position that is a whole number but for the rounding errors of a matrix."""
    if p.dtype == tl.float64:
        whole = tl.floor(p + 0.5)
        p = tl.where(tl.abs(p - whole) <= numbers.slack, whole, p)
    return p


@device_function
def _fused(value: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter's `fma` rounds twice
        result = (value.to(tl.float64) * scale.to(tl.float64) + shift.to(tl.float64)).to(value.dtype)
    else:
        result = tl.fma(value, scale, shift)
    return result


@device_function
def _row_sum(
    row: tl.tensor, steps: Steps, index: tl.tuple, RANK: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """Apply a row of the matrix, adding in SciPy's order."""
    total = tl.load(row + RANK * steps.position).to(KIND)
    for axis in tl.static_range(RANK):
        total = total + index[axis] * tl.load(row + axis * steps.position).to(KIND)
    return total


@device_function
def located(
    p: tl.tuple,
    live: tl.tensor,
    axes: Axes,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE: tl.constexpr,
    ORDERS: tl.constexpr,
    POLYNOMIALS: tl.constexpr,
    REAL: tl.constexpr,
    DROPS_NAN: tl.constexpr,
) -> tl.tuple:
    """Return the taps on each axis, which of the ``live`` positions are inside, and which are not NaN."""
    inside, known, table = live, live, ()
    for axis in tl.static_range(RANK):
        numbers = numbers_of(axes, axis, p[0].dtype)
        within = (p[axis] >= numbers.lowest) & (p[axis] <= numbers.highest)
        inside, known = inside & within, known & ((p[axis] == p[axis]) | DROPS_NAN)
        safe, own = tl.where(within, p[axis], 0.0), axes.counts[axis]
        table = table + (_locate(safe, numbers, own, axis, TAPS, SOURCE, ORDERS[axis], POLYNOMIALS, REAL),)
    return table, inside, known


@device_function
def _locate(
    p: tl.tensor,
    numbers: Numbers,
    counts: Counts,
    AXIS: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE: tl.constexpr,
    ORDER: tl.constexpr,
    POLYNOMIALS: tl.constexpr,
    REAL: tl.constexpr,
) -> Taps:
    """Follow the steps of ``core.taps.AxisRule`` from the third on. ``p`` is not NaN."""
    sign = tl.full(p.shape, 1, REAL)
    if numbers.period > 0:
        distance = tl.minimum(tl.abs(p - numbers.base), FAR)
        rest = _remainder(distance, numbers.period).to(p.dtype)
        below, beyond = p < numbers.base, (p < 0) | (p > (counts.n - 1).to(p.dtype))
        back = rest >= tl.where(below, numbers.turn_down, numbers.turn_up)
        p = tl.where(beyond, tl.where(back, numbers.period - rest, rest) + numbers.base, p)
        sign = tl.where(distance < FAR, tl.where(beyond & (below != back), -sign, sign), 0.0)
    unit = tl.where((p > numbers.floor) & (p < numbers.ceiling), sign, 0.0) * numbers.scale.to(REAL)
    p = tl.minimum(tl.maximum(p, numbers.floor), numbers.ceiling)

    whole = tl.floor(p)
    if TAPS % 2 == 1:  # adding a half in float32 would round some positions up that float64 leaves below
        whole = tl.floor(p + 0.5) if p.dtype == tl.float64 else tl.where(p - whole >= 0.5, whole + 1, whole)
        if TAPS == 1 and SOURCE == GRID:
            whole = tl.where((whole - p == 0.5) & (tl.floor(whole * 0.5) * 2 < whole), whole - 1, whole)
    fraction, factor = (p - whole).to(REAL), tl.full(p.shape, 1, REAL)
    for _ in tl.static_range(ORDER):
        factor *= unit

    if counts.period > 0:
        j = _remainder(whole.to(tl.float64) + counts.first, counts.period).to(counts.n.dtype)
    else:
        j = whole.to(counts.n.dtype) + counts.first
    pixels, weights, slopes = (), (), ()
    for tap in tl.static_range(TAPS):
        turned = tl.where((j >= counts.n) & (counts.period > 0), counts.turn - j, j).to(j.dtype)
        pixel = tl.minimum(tl.maximum(turned, 0), counts.n - 1)
        pixels = pixels + (tl.where((pixel != j) & counts.blank, -1, pixel),)
        weights = weights + (_horner(fraction, POLYNOMIALS, 2 * AXIS * TAPS + tap, TAPS) * factor,)
        slopes = slopes + (
            _horner(fraction, POLYNOMIALS, (2 * AXIS + 1) * TAPS + tap, TAPS) * (factor * unit),
        )
        j = tl.where(j + 1 == counts.period, 0, j + 1)
    return Taps(pixels, weights, slopes)


@device_function
def _horner(t: tl.tensor, TABLE: tl.constexpr, ROW: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    total = tl.full(t.shape, TABLE[ROW * COUNT + COUNT - 1], t.dtype)
    for power in tl.static_range(COUNT - 2, -1, -1):
        total = tl.fma(total, t, tl.full(t.shape, TABLE[ROW * COUNT + power], t.dtype))
    return total


@device_function
def _remainder(value: tl.tensor, period: tl.tensor) -> tl.tensor:
    """Take the remainder, which is exact in float64 for positions up to ``FAR``."""
    value, period = value.to(tl.float64), period.to(tl.float64)
    rest = value - tl.floor(value / period) * period
    return tl.where(rest < 0, rest + period, rest)
