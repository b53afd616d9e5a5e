"""Sampling that is linear on each of any number of axes, under each border rule."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from array_api_compat import array_namespace

from subpixel.core.borders import SNAP, Bounds
from subpixel.reference.arrays import Array, append_zero, as_float, as_index, count, take
from subpixel.reference.loops import loops_for


class Maps(NamedTuple):
    """Holds maps one after another, and says which each sample reads."""

    pixels: Array  # (pixels + 1, channels); the last is zero
    start: Array  # the first pixel of the map; it and the lengths broadcast with the positions
    size: Sequence[Array | int]


class Position(NamedTuple):
    """Stands for ``pixel + offset`` on one axis. Kept apart, the offset loses none of its fraction."""

    pixel: Array  # integers
    offset: Array


class Place(NamedTuple):
    """Says where samples lie on one axis."""

    inside: Array
    low: Array  # the pixel below,
    beyond: Array  # and how far beyond it


def group_maps(input: Array, groups: int, trailing: int) -> Maps:
    """Make a map of each image and group of channels, for positions of shape (N, groups, *trailing)."""
    xp = array_namespace(input)
    batch, channels, *size = input.shape
    area = math.prod(size)
    grouped = xp.reshape(input, (batch * groups, channels // groups, area))
    pixels = xp.reshape(xp.matrix_transpose(grouped), (batch * groups * area, channels // groups))
    start = count(batch, input, trailing + 1) * groups + count(groups, input, trailing)
    return Maps(append_zero(pixels, 0), start * area, size)


def locate(position: Position, n: Array | int, border: Bounds) -> Place:
    """Place samples on an axis of length ``n``. At a whole number, the slope is the one from the right."""
    xp = array_namespace(position.offset)
    fits = xp.abs(position.offset) < (2.0**30 if position.pixel.dtype == xp.int32 else 2.0**62)
    offset = xp.where(fits, position.offset, 0.0)
    whole = xp.floor(offset)
    low, beyond = position.pixel + as_index(whole), offset - whole
    high = xp.where(beyond > 0, low + 1, low)
    inside = fits & (low >= border.low if border.includes_low else high > border.low)
    inside = inside & (high <= n if border.includes_high else low < n)
    if not border.clamps:
        return Place(inside, low, xp.where(inside, beyond, 0.0))
    between = (low >= 0) & (low < n - 1)
    return Place(inside, xp.where(low < 0, 0, xp.where(between, low, n - 1)), xp.where(between, beyond, 0.0))


def corners(maps: Maps, places: Sequence[Place]) -> list[Array]:
    """List weight times pixel for the corners of each sample, in row-major order, with channels last."""
    xp, zero = array_namespace(maps.pixels), maps.pixels.shape[0] - 1
    found: list[tuple[Array, Array, Array]] = []  # each corner's place in its map, weight and existence
    for (inside, low, beyond), n in zip(places, maps.size, strict=True):
        sides = [
            (i, share, inside & (i >= 0) & (i < n)) for i, share in ((low, 1 - beyond), (low + 1, beyond))
        ]
        found = [
            (place * n + i, weight * share, exists & there)
            for place, weight, exists in found
            for i, share, there in sides
        ] or sides
    terms = []
    for place, weight, exists in found:
        index = maps.start + place
        index = xp.where(exists & (index >= 0) & (index < zero), index, zero)
        terms.append(weight[..., None] * take(maps.pixels, index, 0))
    return terms


def _snapped(position: Position) -> Position:
    """Move a position onto a whole pixel just above it, or onto −1, if its rounded sum lands there."""
    xp, offset = array_namespace(position.offset), position.offset
    total, miss = as_float(position.pixel, offset) + offset, xp.round(offset) - offset
    is_on = (total == -1) | ((total == xp.floor(total)) & (miss > 0) & (miss <= SNAP))
    return position._replace(offset=offset + loops_for(offset).constant(xp.where(is_on, miss, 0.0)))


def sample(maps: Maps, position: Sequence[Position], border: Bounds) -> Array:
    """Sample the maps, with channels last. The result is 0 outside, and NaN at a NaN position."""
    xp = array_namespace(maps.pixels)
    unknown = xp.isnan(position[0].offset)
    for p in position[1:]:
        unknown = unknown | xp.isnan(p.offset)
    places = [locate(_snapped(p), n, border) for p, n in zip(position, maps.size, strict=True)]
    first, *others = corners(maps, places)
    return xp.where(unknown[..., None], math.nan, sum(others, first))
