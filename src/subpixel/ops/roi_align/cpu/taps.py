"""List the pixels that a box reads.

A box's samples form a grid, so each axis gets its own list of taps for each bin, and samples that share a
pixel are merged.
"""

import math
from typing import NamedTuple

import numpy as np

from subpixel.cpu.kernels.bridge import inlined_kernel, kernel
from subpixel.cpu.records import Ints, Reals
from subpixel.ops.roi_align.cpu.records import Mode, Pooling

_MOST_SAMPLES = 2.0**40  # of a bin on one axis; beyond that a box counts as infinite
_NEAR = 2.0**-10  # a sample that is this near a jump of its value may be meant to lie on it


class Taps(NamedTuple):
    """One axis of a box. For the max modes nothing is merged: a sample is two taps, and successive
    samples outside the map are one sample at pixel −1."""

    starts: Ints  # [bin + 1]
    pixels: Ints
    weights: Reals
    plain: Reals  # the weights without the jet; for an average, what rounding took from them


class Bins(NamedTuple):
    first: int
    end: int


class Box(NamedTuple):
    """The taps of the box in hand, and the bins of it that a task pools."""

    z: Taps
    y: Taps
    x: Taps
    layers: Bins
    rows: Bins
    columns: Bins


class Grid(NamedTuple):
    """Some bins along two axes, with their taps."""

    y: Taps
    x: Taps
    rows: Bins
    columns: Bins


@kernel
def _rounded(value: float, single: bool) -> float:
    return np.float64(np.float32(value)) if single else value  # type: ignore[return-value]


@inlined_kernel
def _add_tap(taps: Taps, first: int, used: int, pixel: int, weight: float, plain: float, mode: int) -> int:
    """Add a tap to the bin that starts at ``first``, or merge it with a recent one. Return the new end."""
    place = used
    for earlier in range(max(used - 3, first), used if mode == Mode.AVG else 0):
        if taps.pixels[earlier] == pixel:
            place = earlier
    if place == used:
        taps.pixels[used] = pixel
        used += 1
    else:
        weight = weight + taps.weights[place] + taps.plain[place]
    taps.weights[place] = weight
    taps.plain[place] = weight - taps.weights[place] if mode == Mode.AVG else plain
    return used


@kernel
def list_taps(plan: Pooling, taps: Taps, box: int, axis: int, size: int, bins: int, wanted: Bins) -> None:
    """Fill ``taps`` for one axis, where 0 is x. Positions are float64, so a far box keeps their fractions.

    Ties decide how many samples there are and which count, so that follows torchvision's rounding.
    """
    boxes, rank = plan.boxes, plan.boxes.rank
    corner = boxes.rows + ((2 * rank + 1) * box + 1 + axis)
    single, shift = boxes.in_float32 != 0, 0.5 * boxes.aligned
    scale = _rounded(boxes.scale[0], single)
    start = _rounded(_rounded(corner[0] * scale, single) - shift, single)
    end = _rounded(_rounded(corner[rank] * scale, single) - shift, single)
    length = _rounded(end - start, single)
    finite, stretches = abs(length) < math.inf, boxes.aligned != 0 or length >= 1
    extent = _rounded((length if stretches else 1.0) / bins, single)
    grid = float(boxes.sampling_ratio) if boxes.sampling_ratio else np.ceil(extent)
    count = int(grid) if finite and 0 < grid <= _MOST_SAMPLES else 0
    exact_start = corner[0] * boxes.scale[0] - shift
    exact_length = corner[rank] * boxes.scale[0] - shift - exact_start
    exact_length = exact_length if boxes.aligned else max(exact_length, 1.0)
    exact_extent = exact_length / bins
    jet = boxes.jets + 3 * (rank * box + rank - 1 - axis)
    value, by_low, by_high = (jet[0], jet[1], jet[2]) if boxes.has_jets else (1.0, 0.0, 0.0)
    share = 1.0 / count if plan.mode == Mode.AVG else 1.0

    used = 0
    for bin in range(wanted.first, wanted.end):
        taps.starts[bin] = first = used
        origin = exact_start + bin * exact_extent
        low, high = 0, count
        if boxes.sampling_ratio == 0 and count > 8:  # keep to the samples on the map, and a few beside it
            low = int(min(max((-1 - origin) / exact_extent * grid - 3, 0.0), grid - 1))
            high = int(min(max((size - origin) / exact_extent * grid + 3, 1.0), grid))
        for sample in range(low, high):
            if used + 2 > plan.own.capacity:
                break
            at = tested = origin + (sample + 0.5) * exact_extent / grid
            if boxes.has_jets:  # One division puts a sample on a whole pixel exactly, where its slope jumps.
                at = exact_start + (bin * grid + sample + 0.5) * exact_length / (bins * grid)
            if min(abs(tested + 1), abs(tested - size)) < _NEAR and count <= 65536:
                tested = _rounded(_rounded((sample + 0.5) * extent, single) / grid, single)
                tested = _rounded(_rounded(start + _rounded(bin * extent, single), single) + tested, single)
            if not -1 <= tested <= size:
                if plan.mode != Mode.AVG and (used == first or taps.pixels[used - 1] >= 0):
                    taps.pixels[used] = taps.pixels[used + 1] = -1
                    used += 2
                continue
            clamped = min(max(at, 0.0), size - 1.0)
            pixel = int(clamped)
            fraction, slope = clamped - pixel, 0.0
            if boxes.has_jets and 0 <= at < size - 1:
                along = (bin + (sample + 0.5) / grid) / bins if stretches else 0.0
                slope = scale * (by_low * (1 - along) + by_high * along)
            for side in range(2):
                plain = fraction if side else 1 - fraction
                weight = (value * plain + (slope if side else -slope)) * share
                used = _add_tap(taps, first, used, min(pixel + side, size - 1), weight, plain, plan.mode)
    taps.starts[wanted.end] = used


@kernel
def covered(taps: Taps, bins: Bins) -> tuple[int, int]:
    """Return the first and the end of the pixels that have taps."""
    low, high = 1 << 62, 0
    for index in range(taps.starts[bins.end]):
        if taps.pixels[index] >= 0:
            low, high = min(low, taps.pixels[index]), max(high, taps.pixels[index] + 1)
    return min(low, high), high
