"""Sampling that is linear on each of any number of axes, under each border rule."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from array_api_compat import array_namespace

from subpixel.core.borders import Border
from subpixel.reference.arrays import Array, append_zero, as_index, count, take


class Maps(NamedTuple):
    """Maps stored one after another, and the one that each sample reads."""

    pixels: Array  # (pixels + 1, channels); the last is zero
    start: Array  # the first pixel of the map; it and the lengths broadcast with the positions
    size: Sequence[Array | int]


def group_maps(input: Array, groups: int, trailing: int) -> Maps:
    """A map for each image and group of channels, for positions of shape (N, groups, *trailing)."""
    xp = array_namespace(input)
    batch, channels, *size = input.shape
    area = math.prod(size)
    grouped = xp.reshape(input, (batch * groups, channels // groups, area))
    pixels = xp.reshape(xp.matrix_transpose(grouped), (batch * groups * area, channels // groups))
    start = count(batch, input, trailing + 1) * groups + count(groups, input, trailing)
    return Maps(append_zero(pixels, 0), start * area, size)


def locate(p: Array, n: Array | int, border: Border) -> tuple[Array, Array, Array]:
    """Whether ``p`` is in range on an axis of length ``n``, the pixel below it, and how far beyond.

    The floor has no slope, so derivatives at whole numbers are those from the right.
    """
    xp = array_namespace(p)
    inside = (p >= border.low if border.includes_low else p > border.low) & (
        p <= n if border.includes_high else p < n
    )
    p = xp.where(inside, p, 0.0)
    if border.clamps:
        p = xp.where(p < 0, 0.0, xp.where(p >= n - 1, n - 1.0, p))
    low = xp.floor(p)
    return inside, as_index(low), p - low


def corners(maps: Maps, position: Sequence[Array], border: Border) -> list[Array]:
    """Weight times pixel for the corners of each sample, in row-major order, with channels last."""
    xp, zero = array_namespace(position[0]), maps.pixels.shape[0] - 1
    found: list[tuple[Array, Array, Array]] = []  # each corner's place in its map, weight and existence
    for p, n in zip(position, maps.size, strict=True):
        inside, low, beyond = locate(p, n, border)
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


def sample(maps: Maps, position: Sequence[Array], border: Border) -> Array:
    """The samples at one coordinate an axis, with channels last: 0 out of range, NaN at a NaN position."""
    xp = array_namespace(position[0])
    unknown = xp.isnan(position[0])
    for p in position[1:]:
        unknown = unknown | xp.isnan(p)
    first, *others = corners(maps, position, border)
    return xp.where(unknown[..., None], math.nan, sum(others, first))
