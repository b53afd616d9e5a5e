"""Device functions that visit a tile's taps, one axis inside another, to gather, scatter and find slopes."""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined, assignment, arg-type, operator, var-annotated"
# Triton cannot unpack into a tuple.
# ruff: noqa: RUF005

from typing import Any, NamedTuple

import triton.language as tl

from subpixel.gpu.launch import device_function
from subpixel.gpu.scatter import Sink, add
from subpixel.ops.sample.gpu.probing import probe
from subpixel.ops.sample.gpu.records import Axes
from subpixel.ops.sample.gpu.table import (
    Taps,
    located,
)


class TapPath(NamedTuple):
    """Where the taps chosen so far lead."""

    pixel: Any  # an offset into the image,
    target: Any  # and one into its gradient
    exists: Any
    term: Any  # what is scattered, times their weights


class Levels(NamedTuple):
    fill: Any  # the value of a missing pixel
    centre: Any  # what is subtracted from every pixel


@device_function
def central_pixel(
    image: tl.tensor,
    here: TapPath,
    table: tl.tuple,
    strides: tl.tuple,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """Return the pixel of the middle tap, in its own dtype, and whether there is one."""
    offset, exists = here.pixel, here.exists
    for axis in tl.static_range(RANK):
        index = Taps(*table[axis]).pixel[(TAPS - 1) // 2]  # Before 3.7, Triton has lost the names.
        offset, exists = offset + index * strides[axis][0], exists & (index >= 0)
    return tl.load(image + offset, exists), exists


@device_function
def over(
    image: tl.tensor,
    sink: Sink,
    here: TapPath,
    table: tl.tuple,
    strides: tl.tuple,
    levels: Levels,
    AXIS: tl.constexpr,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """Visit the taps of the axes from ``AXIS`` on. Return their weighted sum, then its slope on each."""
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
    here: TapPath,
    table: tl.tuple,
    strides: tl.tuple,
    levels: Levels,
    sums: tl.tuple,
    tap: Taps,
    AXIS: tl.constexpr,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    there = TapPath(
        here.pixel + tap.pixel * strides[AXIS][0],
        here.target + tap.pixel * strides[AXIS][1],
        here.exists & (tap.pixel >= 0),
        tl.where(tap.weight == 0, 0.0, here.term) * tap.weight,  # at a weight of 0, not even NaN counts
    )
    inner = over(image, sink, there, table, strides, levels, AXIS + 1, RANK, TAPS)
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
def dotted(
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
def over_probes(
    image: tl.tensor,
    sink: Sink,
    here: TapPath,
    lanes: tl.tensor,
    p: tl.tuple,
    footprints: tl.tuple,
    axes: Axes,
    strides: tl.tuple,
    levels: Levels,
    beyond: tl.tensor,
    dots: tl.tuple,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE: tl.constexpr,
    ORDERS: tl.constexpr,
    POLYNOMIALS: tl.constexpr,
    DROPS_NAN: tl.constexpr,
) -> tl.tuple:
    """Do as `over` for each probe around ``p``. Return their mean, and ``dots`` with their slopes added."""
    REAL: tl.constexpr = here.term.dtype
    prints, scale, count = footprints
    total = tl.full(here.term.shape, 0, REAL)
    for number in range(count):
        q, share, moves = probe(number, p, prints, scale, axes, RANK, TAPS, ORDERS, REAL)
        table, inside, _ = located(
            q, share != 0, axes, RANK, TAPS, SOURCE, ORDERS, POLYNOMIALS, REAL, DROPS_NAN
        )
        there = TapPath(here.pixel, here.target, lanes & inside, here.term * share)
        sums = over(image, sink, there, table, strides, levels, 0, RANK, TAPS)
        total += tl.where(share != 0, tl.where(inside, sums[0], beyond - levels.centre), 0.0) * share
        dots = _dotted_probe(dots, sums, there.term, there.exists, moves, RANK)
    return total, dots
