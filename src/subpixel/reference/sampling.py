"""Bilinear sampling, under each border rule."""

import math
from typing import NamedTuple

from array_api_compat import array_namespace

from subpixel.core.borders import Border
from subpixel.reference.arrays import Array, append_zero, as_index, count, take


class Maps(NamedTuple):
    """Maps stored one after another, and the one that each sample reads."""

    pixels: Array  # (pixels + 1, channels); the last is zero
    start: Array  # the first pixel of the map; these three broadcast with the positions
    height: Array | int
    width: Array | int


def group_maps(input: Array, groups: int, trailing: int) -> Maps:
    """A map for each image and group of channels, for positions of shape (N, groups, *trailing)."""
    xp = array_namespace(input)
    batch, channels, height, width = input.shape
    grouped = xp.reshape(input, (batch * groups, channels // groups, height * width))
    pixels = xp.reshape(xp.matrix_transpose(grouped), (batch * groups * height * width, channels // groups))
    start = count(batch, input, trailing + 1) * groups + count(groups, input, trailing)
    return Maps(append_zero(pixels, 0), start * (height * width), height, width)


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


def corners(maps: Maps, y: Array, x: Array, border: Border) -> list[Array]:
    """Weight times pixel for the four corners of each sample, row by row, with channels last."""
    xp = array_namespace(y)
    y_inside, top, down = locate(y, maps.height, border)
    x_inside, left, across = locate(x, maps.width, border)
    zero = maps.pixels.shape[0] - 1
    terms = []
    for row, y_weight in (top, 1 - down), (top + 1, down):
        for column, x_weight in (left, 1 - across), (left + 1, across):
            index = maps.start + row * maps.width + column
            exists = (row >= 0) & (row < maps.height) & (column >= 0) & (column < maps.width)
            index = xp.where(y_inside & x_inside & exists & (index >= 0) & (index < zero), index, zero)
            terms.append((y_weight * x_weight)[..., None] * take(maps.pixels, index, 0))
    return terms


def sample(maps: Maps, y: Array, x: Array, border: Border) -> Array:
    """The samples at (y, x), with channels last: 0 out of range, and NaN at a NaN position."""
    xp = array_namespace(y)
    a, b, c, d = corners(maps, y, x, border)
    return xp.where((xp.isnan(y) | xp.isnan(x))[..., None], math.nan, a + b + c + d)
