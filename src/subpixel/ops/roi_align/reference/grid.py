"""Where the samples of a box lie, along one axis."""

from typing import NamedTuple

from array_api_compat import array_namespace

from subpixel.core.borders import MARGIN
from subpixel.ops.roi_align.record import RoIAlign
from subpixel.reference.arrays import Array, as_float, as_index, count
from subpixel.reference.sampling import Place, Position, locate

MAX_SAMPLES = 2.0**40
# Adaptive samples are over half a pixel apart, so a pixel's weight comes from at most this many.
NEAR_A_PIXEL = 7
NEAR = 2.0**-10  # how far torchvision's rounding may move a sample onto the map, or off it


class Grid(NamedTuple):
    """Arrays of shape (boxes, bins or 1, 1). Sample numbers are floats: they can pass 2³¹."""

    anchor: Array  # the pixel from which positions count, so that a far box keeps their fractions
    origin: Array  # of each bin
    rounded: Array  # the origin as torchvision has it, from pixel 0
    size: Array  # of a bin
    samples: Array  # in a bin; at least 1
    usable: Array  # False for a box without samples, or without finite extent
    start: Array  # of the box
    length: Array  # of the box; 0 for a vast one
    before: Array  # samples in the earlier bins,
    total: Array  # and in all

    def place(self, number: Array, n: int) -> Place:
        xp, step = array_namespace(self.origin), (number + 0.5) * self.size / self.samples
        position, rounded = self.origin + step, self.rounded + step
        # One division puts a sample on a whole pixel exactly, where its slope jumps.
        direct = self.start + (self.before + number + 0.5) * self.length / self.total
        position = xp.where(
            (direct == xp.floor(direct)) & (xp.abs(direct - position) < NEAR), direct, position
        )
        inside, low, beyond = locate(Position(self.anchor, position), n, MARGIN)
        is_near = xp.abs(rounded - as_float(self.anchor, rounded) - position) < NEAR
        return Place(xp.where(is_near, (rounded >= -1) & (rounded <= n), inside), low, beyond)

    def number(self, pixel: Array | int, beyond: float, last: Array) -> Array:
        """Return the last sample at or before ``pixel + beyond``, kept from 0 to ``last``."""
        position = as_float(pixel - self.anchor, self.origin) + beyond
        xp = array_namespace(self.origin)
        step = xp.where(self.size > 0, self.size, 1.0) / self.samples
        number = xp.floor((position - self.origin) / step - 0.5)
        return xp.where(number > 0, xp.minimum(number, last), 0.0)


def grid(low: Array, high: Array, bins: int, options: RoIAlign) -> Grid:
    """Return the grid between corners of shape (boxes,), in torchvision's order of arithmetic."""
    xp = array_namespace(low)
    low, high = low[:, None, None] * options.spatial_scale, high[:, None, None] * options.spatial_scale
    usable = xp.isfinite(high - low)
    if options.sampling_ratio == 0:
        usable = usable & (high - low <= MAX_SAMPLES * bins)
    shift = 0.5 if options.aligned else 0.0
    anchor = xp.floor(xp.where(usable & (low > 0) & (low < 2.0**30), low, 0.0))
    start = xp.where(usable, low, 0.0) - anchor - shift
    length = xp.where(usable, high, 0.0) - anchor - shift - start
    if not options.aligned:
        length = xp.where(length < 1, 1.0, length)

    def divisor(value: int) -> Array:  # compilers turn a constant one into an inexact reciprocal
        return xp.where(usable, xp.full_like(length, value), 1.0)

    size = length / divisor(bins)
    samples = divisor(options.sampling_ratio) if options.sampling_ratio else xp.ceil(size)
    usable, samples = usable & (samples > 0), xp.where(samples > 0, samples, 1.0)
    index = as_float(count(bins, low, 1), low)
    origins = as_index(anchor), start + index * size, start + anchor + index * size
    whole_box = start, xp.where(xp.abs(length) < 2.0**24, length, 0.0), index * samples, bins * samples
    return Grid(*origins, size, samples, usable, *whole_box)


def pixel_weights(grid: Grid, n: int, options: RoIAlign) -> Array:
    """Return the mean weight of each pixel in each bin, (boxes, bins, n), at a cost that no box changes."""
    xp = array_namespace(grid.origin)
    pixel, near = count(n, grid.origin), options.sampling_ratio or NEAR_A_PIXEL
    last = xp.where(grid.samples > near, grid.samples - near, 0.0)
    first = grid.number(pixel, -1, last)
    number = first + as_float(count(near, first, 3), first)
    inside, low, beyond = grid.place(number, n)
    weight = xp.where(low == pixel, 1 - beyond, xp.where(low + 1 == pixel, beyond, 0.0))
    return xp.sum(xp.where(inside & (number < grid.samples), weight, 0.0), axis=0) / grid.samples


def window(grid: Grid, n: int, options: RoIAlign) -> tuple[Array, Array, int]:
    """Return the first and last sample that matter to a maximum, and a bound on their count.

    They are those on the map and, to stand for all the zeros off it, their neighbours.
    """
    xp = array_namespace(grid.origin)
    last = grid.samples - 1
    if options.sampling_ratio:
        return xp.zeros_like(grid.origin), last + xp.zeros_like(grid.origin), options.sampling_ratio
    first, bound = grid.number(0, -1.5, last), 2 * n + 10
    return first, xp.minimum(grid.number(n, 1.5, last), first + (bound - 1)), bound
