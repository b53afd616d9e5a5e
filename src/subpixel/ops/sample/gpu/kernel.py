"""The sampler's one kernel. Which arrays it is given decides whether it gathers, scatters or finds slopes.

A program takes a tile of (positions, channels), and sums over the taps one axis inside another.
"""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined, assignment, arg-type, operator, var-annotated"
# Triton cannot unpack into a tuple.
# ruff: noqa: RUF005

from typing import Any, NamedTuple

import triton.language as tl

from subpixel.gpu.launch import device_function, kernel
from subpixel.gpu.scatter import Sink, add
from subpixel.gpu.tiles import rounded
from subpixel.ops.sample.gpu.probing import footprints, probe
from subpixel.ops.sample.gpu.records import Axes, Steps, Work
from subpixel.ops.sample.gpu.table import (
    AFFINE,
    GRID,
    PROJECTIVE,
    Taps,
    indices,
    locate,
    numbers_of,
    place,
    snapped,
)
from subpixel.ops.sample.gpu.voting import vote


class Place(NamedTuple):
    """Where the taps chosen so far lead."""

    pixel: Any  # an offset into the image,
    target: Any  # and one into its gradient
    exists: Any
    term: Any  # what is scattered, times their weights


class Levels(NamedTuple):
    fill: Any  # the value of a missing pixel
    centre: Any  # what is subtracted from every pixel


@kernel
def visit(
    first: tl.tensor,
    rows: tl.tensor,
    image: tl.tensor,
    sink: Sink,
    given: tl.tensor,
    slopes: tl.tensor,
    flow: tl.tensor,  # one that goes with a matrix, in which case `slopes` are the matrix's
    flow_slopes: tl.tensor,
    fills: tl.tensor,  # of each channel, if they differ
    row_steps: Steps,
    image_steps: Steps,
    sink_steps: Steps,
    given_steps: Steps,
    slope_steps: Steps,
    flow_steps: Steps,
    flow_slope_steps: Steps,
    axes: Axes,
    work: Work,
    fill: tl.float64,
    outside: tl.float64,
    TILE: tl.constexpr,  # several channels only if they lie together in the image
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE: tl.constexpr,
    DOUBLE: tl.constexpr,  # whether sums are float64,
    PRECISE: tl.constexpr,  # and whether positions are
    DROPS_NAN: tl.constexpr,
    ORDERS: tl.constexpr,
    POLYNOMIALS: tl.constexpr,  # [axis][weight or slope][tap][power], flat
    LIMITS: tl.constexpr,  # of an integer result: the floats to which it is clipped, and its largest value
    COPIES: tl.constexpr,  # see `Sampler.copies`,
    FUSES: tl.constexpr,  # and `core.taps.fuses_grid`
    LEVEL: tl.constexpr,  # whether the weights add up to 1
    VOTES: tl.constexpr,  # see `Sampler.votes`
    PROBES: tl.constexpr,  # and `Sampler.antialiases`
) -> None:
    REAL: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    KIND: tl.constexpr = tl.float64 if PRECISE else tl.float32
    DOTS: tl.constexpr = slopes is not None or flow_slopes is not None
    GATHERS: tl.constexpr = sink is None and not DOTS
    program = first + tl.program_id(0)
    part, tile, item = (
        program % work.parts,
        program // work.parts % work.tiles,
        program // work.parts // work.tiles,
    )
    at = tile * TILE[0] + tl.arange(0, TILE[0])[:, None]
    live = at < work.length
    given += _start(item, given_steps)
    unmoved = place(given, given_steps, axes, at, live, RANK, SOURCE, KIND, FUSES, flow is None)
    p, strides, dots = (), (), ()
    for axis in tl.static_range(RANK):
        moved, own = unmoved[axis], axes.counts[axis]
        if flow is not None:
            plane = flow + _start(item, flow_steps) + axis * flow_steps.channel
            moved += tl.load(plane + at * flow_steps.position, live, 0.0).to(KIND)
            moved = snapped(moved, numbers_of(axes, axis, KIND))
        p, strides = p + (moved,), strides + ((own.step, own.sink_step),)
        dots = dots + (tl.full((TILE[0], TILE[1]), 0, REAL),)
    WEIGHT: tl.constexpr = KIND if VOTES else REAL
    table, inside, known = _located(p, live, axes, RANK, TAPS, SOURCE, ORDERS, POLYNOMIALS, WEIGHT, DROPS_NAN)
    instead = tl.where(known, tl.full((), outside if GATHERS else 0, REAL), float("nan"))
    if PROBES:
        prints, scale, count = footprints(given, given_steps, axes, unmoved, p, live, RANK, TAPS, SOURCE)

    for start in range(part * work.share, tl.minimum((part + 1) * work.share, work.channels), TILE[1]):
        channel = start + tl.arange(0, TILE[1])[None, :]
        lanes = live & (channel < work.channels)
        row = rows + _start(item, row_steps) + channel * row_steps.channel + at * row_steps.position
        values = tl.full((TILE[0], TILE[1]), 0, REAL) if GATHERS else tl.load(row, lanes, 0).to(REAL)
        here = Place(
            _channel(item, channel, image_steps, TILE[1] > 1),
            _channel(item, channel, sink_steps, TILE[1] > 1),
            lanes & inside,
            values,
        )
        missing, beyond = tl.full((), fill, REAL), instead
        if fills is not None:
            missing = tl.load(fills + channel, channel < work.channels, 0.0).to(REAL)
            if GATHERS and LEVEL:
                beyond = tl.where(known, missing, float("nan"))
        if GATHERS:
            pixel, exists = _central_pixel(image, here, table, strides, RANK, TAPS)
            other = tl.where(inside, missing, beyond)
        if VOTES:
            label = _stored(other, rows.dtype.element_ty, LIMITS)
            tl.store(row, vote(image, here.pixel, here.exists, label, table, strides, RANK), lanes)
        elif GATHERS and COPIES:
            tl.store(row, tl.where(exists, pixel, _stored(other, rows.dtype.element_ty, LIMITS)), lanes)
        else:
            centre = tl.full((TILE[0], TILE[1]), 0, REAL)
            if GATHERS and LEVEL:  # a sum of differences keeps a flat region exact
                centre = tl.where(exists, pixel.to(REAL), other)
                centre = tl.where(centre - centre == 0, centre, 0.0)
            levels = Levels(missing, centre)
            if PROBES:
                total = tl.full((TILE[0], TILE[1]), 0, REAL)
                for number in range(count):
                    q, share, moves = probe(number, p, prints, scale, axes, RANK, TAPS, ORDERS, REAL)
                    its_table, is_within, _ = _located(
                        q, share != 0, axes, RANK, TAPS, SOURCE, ORDERS, POLYNOMIALS, REAL, DROPS_NAN
                    )
                    there = Place(here.pixel, here.target, lanes & is_within, values * share)
                    its_sums = _over(image, sink, there, its_table, strides, levels, 0, RANK, TAPS)
                    if GATHERS:
                        total += (
                            tl.where(share != 0, tl.where(is_within, its_sums[0], beyond - centre), 0.0)
                            * share
                        )
                    if DOTS:
                        dots = _dotted_probe(dots, its_sums, there.term, there.exists, moves, RANK)
                result = centre + total
            else:
                sums = _over(image, sink, here, table, strides, levels, 0, RANK, TAPS)
                result = tl.where(inside, centre + sums[0], beyond)
                if DOTS:
                    dots = _dotted(dots, sums, values, lanes, RANK)
            if GATHERS:
                tl.store(row, _stored(result, rows.dtype.element_ty, LIMITS), lanes)

    if DOTS:
        counts = known if PROBES else inside
        dots = [
            tl.where(counts, tl.sum(dot, 1, keep_dims=True), tl.where(live, instead, 0.0)) for dot in dots
        ]
        if flow_slopes is not None:
            _store_slopes(
                flow_slopes + _start(item, flow_slope_steps), flow_slope_steps, dots, at, live, RANK, SOURCE
            )
        if slopes is not None:
            slopes += _start(item, slope_steps)
            if SOURCE >= AFFINE:
                _store_matrix(
                    slopes + tile, slope_steps, dots, unmoved, indices(axes, at, RANK, KIND), RANK, SOURCE
                )
            else:
                _store_slopes(slopes, slope_steps, dots, at, live, RANK, SOURCE)


@device_function
def _located(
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
    """The taps on each axis, which of the ``live`` positions are inside, and which are not NaN."""
    inside, known, table = live, live, ()
    for axis in tl.static_range(RANK):
        numbers = numbers_of(axes, axis, p[0].dtype)
        within = (p[axis] >= numbers.lowest) & (p[axis] <= numbers.highest)
        inside, known = inside & within, known & ((p[axis] == p[axis]) | DROPS_NAN)
        safe, own = tl.where(within, p[axis], 0.0), axes.counts[axis]
        table = table + (locate(safe, numbers, own, axis, TAPS, SOURCE, ORDERS[axis], POLYNOMIALS, REAL),)
    return table, inside, known


@device_function
def _start(item: tl.tensor, steps: Steps) -> tl.tensor:
    return (item // steps.sharing) * steps.item


@device_function
def _channel(item: tl.tensor, channel: tl.tensor, steps: Steps, TOGETHER: tl.constexpr) -> tl.tensor:
    offset = channel
    if steps is not None:
        offset = _start(item, steps) + (channel if TOGETHER else channel * steps.channel)
    return offset


@device_function
def _central_pixel(
    image: tl.tensor, here: Place, table: tl.tuple, strides: tl.tuple, RANK: tl.constexpr, TAPS: tl.constexpr
) -> tl.tuple:
    """The pixel of the middle tap, in its own dtype, and whether there is one."""
    offset, exists = here.pixel, here.exists
    for axis in tl.static_range(RANK):
        index = Taps(*table[axis]).pixel[(TAPS - 1) // 2]  # Before 3.7, Triton has lost the names.
        offset, exists = offset + index * strides[axis][0], exists & (index >= 0)
    return tl.load(image + offset, exists), exists


@device_function
def _over(
    image: tl.tensor,
    sink: Sink,
    here: Place,
    table: tl.tuple,
    strides: tl.tuple,
    levels: Levels,
    AXIS: tl.constexpr,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """Visit the taps of the axes from ``AXIS`` on. Returns their weighted sum, then its slope on each."""
    if AXIS == RANK:
        if sink is not None:
            add(sink, here.target, here.term, here.exists)
        value = here.term
        if image is not None:
            pixel = tl.load(image + here.pixel, here.exists).to(levels.fill.dtype)
            value = tl.where(here.exists, pixel, levels.fill) - levels.centre
        sums = (value,)
    else:
        sums = ()
        for _ in tl.static_range(RANK - AXIS + 1):
            sums = sums + (tl.full(here.term.shape, 0, levels.fill.dtype),)
        if TAPS ** (RANK - AXIS) <= 16:
            for tap in tl.static_range(TAPS):
                chosen = Taps(*[field[tap] for field in table[AXIS]])
                sums = _step(image, sink, here, table, strides, levels, sums, chosen, AXIS, RANK, TAPS)
        else:
            for tap in range(TAPS):
                chosen = Taps(*[_picked(field, tap, TAPS) for field in table[AXIS]])
                sums = _step(image, sink, here, table, strides, levels, sums, chosen, AXIS, RANK, TAPS)
    return sums


@device_function
def _step(
    image: tl.tensor,
    sink: Sink,
    here: Place,
    table: tl.tuple,
    strides: tl.tuple,
    levels: Levels,
    sums: tl.tuple,
    tap: Taps,
    AXIS: tl.constexpr,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    there = Place(
        here.pixel + tap.pixel * strides[AXIS][0],
        here.target + tap.pixel * strides[AXIS][1],
        here.exists & (tap.pixel >= 0),
        tl.where(tap.weight == 0, 0.0, here.term) * tap.weight,  # at a weight of 0, not even NaN counts
    )
    inner = _over(image, sink, there, table, strides, levels, AXIS + 1, RANK, TAPS)
    counted = tl.where(tap.weight == 0, 0.0, inner[0])
    found = (tl.fma(counted, tap.weight, sums[0]), tl.fma(inner[0], tap.slope, sums[1]))
    for later in tl.static_range(1, RANK - AXIS):
        found = found + (tl.fma(inner[later], tap.weight, sums[later + 1]),)
    return found


@device_function
def _picked(values: tl.tuple, index: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    value = values[0]
    for other in tl.static_range(1, COUNT):
        value = tl.where(index == other, values[other], value)
    return value


@device_function
def _dotted(
    dots: tl.tuple, sums: tl.tuple, grads: tl.tensor, lanes: tl.tensor, RANK: tl.constexpr
) -> tl.tuple:
    found = ()
    for axis in tl.static_range(RANK):
        found = found + (tl.fma(tl.where(lanes, sums[axis + 1], 0.0), grads, dots[axis]),)
    return found


@device_function
def _dotted_probe(
    dots: tl.tuple, sums: tl.tuple, grads: tl.tensor, lanes: tl.tensor, moves: tl.tuple, RANK: tl.constexpr
) -> tl.tuple:
    found = ()
    for axis in tl.static_range(RANK):
        found = found + (dots[axis] + tl.where(lanes & moves[axis], sums[axis + 1] * grads, 0.0),)
    return found


@device_function
def _store_slopes(
    slopes: tl.tensor,
    steps: Steps,
    dots: tl.tuple,
    at: tl.tensor,
    live: tl.tensor,
    RANK: tl.constexpr,
    SOURCE: tl.constexpr,
) -> None:
    for axis in tl.static_range(RANK):
        plane = slopes + (RANK - 1 - axis if SOURCE == GRID else axis) * steps.channel
        tl.store(plane + at * steps.position, rounded(dots[axis], slopes.dtype.element_ty), live)


@device_function
def _stored(value: tl.tensor, DTYPE: tl.constexpr, LIMITS: tl.constexpr) -> tl.tensor:
    """An integer has its halves away from zero, and is clipped. NaN is 0."""
    if DTYPE.is_int():
        is_beyond = value > tl.full((), LIMITS[1], value.dtype)
        value = tl.maximum(tl.where(value == value, value, 0.0), tl.full((), LIMITS[0], value.dtype))
        value = tl.minimum(value, tl.full((), LIMITS[1], value.dtype))
        whole = tl.floor(tl.abs(value))
        whole = tl.where(tl.abs(value) - whole >= 0.5, whole + 1, whole)
        result = tl.where(
            is_beyond, tl.full((), LIMITS[2], DTYPE), tl.where(value < 0, -whole, whole).to(DTYPE)
        )
    else:
        result = rounded(value, DTYPE)
    return result


@device_function
def _store_matrix(
    sums: tl.tensor,
    steps: Steps,
    dots: tl.tuple,
    p: tl.tuple,
    index: tl.tuple,
    RANK: tl.constexpr,
    SOURCE: tl.constexpr,
) -> None:
    """What the tile adds to each entry's gradient. A position without a slope may be infinite."""
    last = tl.full(dots[0].shape, 0, dots[0].dtype)
    for row in tl.static_range(RANK + (SOURCE == PROJECTIVE)):
        dot = last
        if row < RANK:
            dot = dots[row]
            if SOURCE == PROJECTIVE:
                dot = tl.where(dot == 0, 0.0, dot / p[RANK].to(dot.dtype))
                last -= tl.where(dot == 0, 0.0, dot * p[row].to(dot.dtype))
        for column in tl.static_range(RANK + 1):
            term = dot
            if column < RANK:
                term = dot * index[column].to(dot.dtype)
            tl.store(sums + (row * (RANK + 1) + column) * steps.channel, tl.sum(term))
