"""The max modes: search each bin for the winner of every channel, then read it or add to it."""

import functools
import operator
from typing import NamedTuple

from subpixel.cpu.kernels import vector
from subpixel.cpu.kernels.bridge import inlined, kernel
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.vector import Cell, Pointer, Span, Value, build, constant, loop, select, when
from subpixel.cpu.records import Ints, Reals
from subpixel.ops.roi_align.cpu.records import Buffers, Mode, Pooling
from subpixel.ops.roi_align.cpu.taps import Box


class Candidate(NamedTuple):
    """A value that may be a bin's maximum: the weighted sum of some of a sample's corners, or of none."""

    corners: Ints
    weights: Reals
    first: int
    end: int


def _values(candidate: Candidate, slab: Pointer, span: Span) -> list[Value]:
    """Sum a candidate's corners without fusing, so that near ties fall as in the other backends."""
    sums = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
    for k in loop(candidate.first, candidate.end):
        pixel, weight = slab + candidate.corners[k], candidate.weights[k]
        for cell, (at, lanes) in zip(sums, span, strict=True):
            cell.value += weight * (pixel + at).load(lanes)
    return [cell.value for cell in sums]


@inlined
def update_argmax(candidate: Candidate, number: Value, own: Buffers, channels: Value) -> None:
    """Record a candidate in the channels in which it is the first, the largest or the first NaN."""
    for span in vector.spans(channels, 4):
        for new, (at, lanes) in zip(_values(candidate, own.selector_slab, span), span, strict=True):
            maximum, argmax = (own.maximum + at).load(lanes), (own.argmax + at).load(lanes)
            wins = (new > maximum) | (new.is_nan() & ~maximum.is_nan()) | number.equals(0)
            (own.maximum + at).store(select(wins, new, maximum))
            (own.argmax + at).store(select(wins, number, argmax))


@inlined
def apply_argmax(
    winner: Candidate, number: Value, own: Buffers, channels: Value, tile: Pointer, slab: Pointer, back: Value
) -> None:
    """Where ``argmax`` is ``number``, set that to −1 and write the result, or pass its gradient ``back``."""
    for span in vector.spans(channels, 4):
        wins = [(own.argmax + at).load(lanes).equals(number) for at, lanes in span]
        with when(~(~functools.reduce(operator.or_, wins)).all()):
            held = [(won, (tile + at).load(lanes), at) for won, (at, lanes) in zip(wins, span, strict=True)]
            for won, _, at in held:
                (own.argmax + at).store(select(won, -1, (own.argmax + at).load(won.lanes)))
            with when(back.equals(0)):
                for new, (won, old, at) in zip(_values(winner, slab, span), held, strict=True):
                    (tile + at).store(select(won, new, old))
            for k in loop(winner.first, winner.end * back):
                pixel, weight = slab + winner.corners[k], winner.weights[k]
                for won, grad, at in held:
                    (pixel + at).store((pixel + at).load(grad.lanes) + select(won, weight * grad, 0))


@kernel
def _list_corners(plan: Pooling, box: Box, h: int, i: int, j: int, step: int, with_jet: bool) -> bool:
    """List the corners of the sample at these taps of z, y and x, and return whether it is inside."""
    z, y, x = box.z, box.y, box.x
    by_z, by_y, by_x = (z.weights, y.weights, x.weights) if with_jet else (z.plain, y.plain, x.plain)
    inside = min(z.pixels[h], y.pixels[i], x.pixels[j]) >= 0
    for side in range(plan.boxes.rank - 1 if inside else 0):
        for k in range(4):
            row = z.pixels[h + side] * plan.height + y.pixels[i + k // 2]
            plan.own.corners[4 * side + k] = (row * plan.width + x.pixels[j + k % 2]) * step
            plan.own.corner_weights[4 * side + k] = by_z[h + side] * by_y[i + k // 2] * by_x[j + k % 2]
    return inside


@kernel
def pool_maximum(
    plan: Pooling, box: Box, bin: tuple[int, int, int], tile: Reals, channels: int, slab: Reals, step: int
) -> None:
    """Pool one bin in the max modes, forward or backward. Candidates are numbered by taps and corner."""
    z, y, x = box.z.starts + bin[0], box.y.starts + bin[1], box.x.starts + bin[2]
    own, corners = plan.own, 1 << plan.boxes.rank
    summed = 1 if plan.mode == Mode.ONNX_MAX else corners
    deep, high, wide = z[1] - z[0], y[1] - y[0], x[1] - x[0]
    for h in range(0, deep, 2):
        for i in range(0, high, 2):
            for j in range(0, wide, 2):
                inside, first = _list_corners(plan, box, z[0] + h, y[0] + i, x[0] + j, channels, False), 0
                while first < (corners if inside else 1):
                    candidate = Candidate(own.corners, own.corner_weights, first, first + summed * inside)
                    update_argmax(candidate, ((h * high + i) * wide + j) * 8 + first, own, channels)
                    first += summed
    if not plan.backward:
        clear(tile, channels)
    for channel in range(channels if min(deep, high, wide) else 0):
        number = own.argmax[channel]
        if plan.selects_itself:
            tile[channel] = own.maximum[channel]
        elif number >= 0:
            line, first = number // 8 // wide, number % 8
            h, i, j = z[0] + line // high, y[0] + line % high, x[0] + number // 8 % wide
            inside = _list_corners(plan, box, h, i, j, step, True)
            candidate = Candidate(own.corners, own.corner_weights, first, first + summed * inside)
            apply_argmax(candidate, number, own, channels, tile, slab, plan.backward)
