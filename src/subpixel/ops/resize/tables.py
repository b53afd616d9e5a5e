"""Resizing as one sparse matrix an axis: the tables that every backend applies."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from subpixel.core.cache import cached
from subpixel.ops.resize import areas
from subpixel.ops.resize.axes import ResizedAxis, output_shape, resized_axes, split
from subpixel.ops.resize.filters import FILTERS
from subpixel.ops.resize.nearest import nearest_pixels
from subpixel.ops.resize.options import Resize

BLOCK_TAPS = 2**16  # weights computed at once
BYTES_PER_TAP = 64  # at the peak of building and transposing a table
MAX_ELEMENTS = 2**40
LONG_SUM = 64  # more terms than this are added in blocks, so that rounding errors do not pile up
SUM_BLOCK = 32
ROUNDING = 1e-13  # a distance this close to a whole number is that number


@dataclasses.dataclass(frozen=True, eq=False)
class AxisTaps:
    """An (m, n) matrix in compressed rows. Tables are shared between calls: never write to one."""

    axis: int
    n: int
    m: int
    starts: np.ndarray  # (m + 1,) int64: output o has the taps from starts[o] to starts[o + 1]
    index: np.ndarray  # int64, ascending within a row
    weight: np.ndarray  # float64, never 0

    @property
    def nbytes(self) -> int:
        """The cache counts this size, which includes the transpose."""
        return 8 * (self.n + self.m) + 32 * len(self.index)

    @property
    def counts(self) -> np.ndarray:
        """These are the numbers of each output's taps. An output beyond a crop has none."""
        return np.diff(self.starts)

    @property
    def outputs(self) -> np.ndarray:
        """These are the outputs to which the taps belong."""
        return np.repeat(np.arange(self.m, dtype=np.int64), self.counts)

    @property
    def width(self) -> int:
        """This is the most taps that any output has."""
        return int(self.counts.max())

    @property
    def transposed(self) -> "AxisTaps":
        """Cache the transpose by hand: up to Python 3.11 a fork may inherit ``cached_property``'s lock."""
        if "transpose" not in vars(self):
            order = np.argsort(self.index, kind="stable")
            rows = self.outputs[order]
            starts = _starts(np.bincount(self.index, minlength=self.n))
            vars(self)["transpose"] = AxisTaps(self.axis, self.m, self.n, starts, rows, self.weight[order])
        return vars(self)["transpose"]


@cached
def axis_taps(input_shape: tuple[int, ...], options: Resize) -> tuple[AxisTaps, ...]:
    """Build the tables of the axes that change, in ascending order of axis."""
    shape, axes = output_shape(input_shape, options), changing_axes(input_shape, options)
    check_memory(input_shape, options, sum(axis.m * filter_width(axis, options) for axis in axes))
    enlarges = any(axis.scale > 1 for axis in axes)
    tables = (_table(axis, shape, options, enlarges) for axis in axes)
    return tuple(table for table in tables if not _is_identity(table))


def check_memory(input_shape: tuple[int, ...], options: Resize, taps: int) -> None:
    """Raise unless the result and tables of so many taps could fit."""
    shape = output_shape(input_shape, options)
    if math.prod(shape) > MAX_ELEMENTS or taps * BYTES_PER_TAP > _physical_memory():
        raise MemoryError(f"resizing shape {input_shape} to {shape} needs more memory than there is")


def changing_axes(input_shape: Sequence[int], options: Resize) -> list[ResizedAxis]:
    axes = resized_axes(input_shape, options)
    same_shape = all(axis.n == axis.m for axis in axes)
    return [axis for axis in axes if not _copies(axis, same_shape, options)]


def rounds_each_pass(options: Resize, dtype: object) -> bool:
    """Say whether ``dtype`` is rounded and clamped after each axis, in :func:`pass_order`, or only once."""
    blends = options.radius > 0 if options.is_torch else options.mode != "nearest"
    return blends and str(dtype).endswith(options.library.rounded_each_pass)


def keeps_flat(options: Resize, itemsize: int, axes: Sequence[ResizedAxis | AxisTaps] = ()) -> bool:
    """Say whether an output whose pixels are all equal is given their value, which its sum may miss.

    That is so in an area, and wherever the library is exact. Halving needs no help, and narrower types get
    there by their own rounding, unless OpenCV drops slivers from the changing ``axes``.
    """
    library, mode = options.library, options.mode
    if mode != "area":
        itemsizes = library.flat_linear if mode == "linear" else library.flat_filters
        return mode != "nearest" and itemsize in itemsizes
    if options.scales or options.keep_aspect_ratio_policy != "stretch":
        parts = [float(scale).as_integer_ratio()[0] for scale in options.scales] or [a.m for a in axes]
    else:
        parts = [axis.m // math.gcd(axis.n, axis.m) for axis in axes]
    if itemsize < 4:
        return library.area == "without_slivers" and max(parts, default=1) * areas.SLIVER >= 1
    return not all(axis.n == 2 * axis.m for axis in axes) or max(parts, default=1) > 1


_Axis = TypeVar("_Axis", ResizedAxis, AxisTaps)


def pass_order(tables: Sequence[_Axis], options: Resize) -> tuple[_Axis, ...]:
    """Put ascending axes in the order in which a library that rounds between them resizes them."""
    if len(tables) == 2 and starts_with_rows((tables[0].n, tables[0].m), (tables[1].n, tables[1].m), options):
        return tuple(tables)
    return tuple(reversed(tables))


def starts_with_rows(rows: Sequence[int], columns: Sequence[int], options: Resize) -> bool:
    """Pillow resizes the height first if it loses over twice as many pixels as the width. Each is (n, m)."""
    return options.like == "pillow" and rows[0] - rows[1] > max(2 * (columns[0] - columns[1]), 0)


def copies_equal_lengths(options: Resize) -> bool:
    return options.library.copies == "axis" and (options.mode in ("linear", "label") or options.antialias)


def _copies(axis: ResizedAxis, same_shape: bool, options: Resize) -> bool:
    """Say whether an axis is known to be left as it is, in some libraries whatever its scale."""
    if axis.m != axis.n:
        return False
    copies = copies_equal_lengths(options) or (options.library.copies == "array" and same_shape)
    if copies and options.coordinate_transformation_mode != "tf_crop_and_resize":
        return True
    return axis.origin == 0 and axis.step == 1 and stretch(axis, options) == 1


def _table(axis: ResizedAxis, shape: Sequence[int], options: Resize, enlarges: bool) -> AxisTaps:
    within, is_inside = inside(axis, options), np.zeros(axis.m, bool)
    is_inside[within.start : within.stop] = True
    if options.mode == "nearest":
        index = nearest_pixels(axis, shape, options)[is_inside]
        return AxisTaps(axis.axis, axis.n, axis.m, _starts(is_inside), index, np.ones(len(index)))

    rows, blocks = max(BLOCK_TAPS // filter_width(axis, options), 1), []
    for first in range(0, axis.m, rows):
        outputs = np.arange(first, min(first + rows, axis.m), dtype=np.int64)
        line = axis, outputs, options
        index, weight = areas.rows(*line, enlarges) if options.mode == "area" else _filter_rows(*line)
        kept = (weight != 0) & is_inside[outputs, None]
        blocks.append((kept.sum(axis=1), index[kept], weight[kept]))
    counts, index, weight = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
    return AxisTaps(axis.axis, axis.n, axis.m, _starts(counts), index, weight)


def inside(axis: ResizedAxis, options: Resize) -> range:
    """Return the outputs that lie in the input. Those beyond a crop take ``extrapolation_value``."""
    if options.coordinate_transformation_mode != "tf_crop_and_resize":
        return range(axis.m)
    if axis.step == 0:
        return range(axis.m if 0 <= axis.origin <= axis.n - 1 else 0)
    low, high = sorted((edge - axis.origin) / axis.step for edge in (0, axis.n - 1))
    first = min(max(math.ceil(low), 0), axis.m)
    return range(first, min(max(math.floor(high) + 1, first), axis.m))


def beyond_crop(input_shape: Sequence[int], options: Resize) -> list[tuple[int, np.ndarray]]:
    """For a crop, list each axis that changes with a mask of its outputs that are not :func:`inside`."""
    found = []
    for axis in changing_axes(input_shape, options) if options.roi else ():
        within, outputs = inside(axis, options), np.arange(axis.m)
        found.append((axis.axis, (outputs < within.start) | (outputs >= within.stop)))
    return found


def _filter_rows(axis: ResizedAxis, outputs: np.ndarray, options: Resize) -> tuple[np.ndarray, np.ndarray]:
    floor, fraction = split(axis.origin, axis.step, outputs)
    width = filter_width(axis, options)
    reach = np.arange(width) - (width // 2 - 1)
    weight = _filter(np.abs(reach - fraction[:, None]) / stretch(axis, options), options)
    index = floor[:, None] + reach
    clamped = np.clip(index, 0, axis.n - 1)
    # The tap on the edge pixel, or else the one nearest to it, takes the weight of all beyond.
    edge = np.clip(clamped - index[:, :1], 0, width - 1)
    if options.exclude_outside:
        inner = np.where(index == clamped, weight, 0.0)
        weight = np.where(inner.any(axis=1, keepdims=True), inner, weight)
    slots = np.arange(len(outputs))[:, None] * width + edge
    weight = np.bincount(slots.ravel(), weight.ravel(), weight.size).reshape(weight.shape)
    total = weight.sum(axis=1, keepdims=True)
    return clamped, weight / np.where(total == 0, 1.0, total)


def _filter(t: np.ndarray, options: Resize) -> np.ndarray:
    """Evaluate the filter at distances ``t``. One that interpolates is exactly 0 at other pixels' centres."""
    t = np.where(np.abs(t - t.round()) < ROUNDING, t.round(), t)
    return FILTERS[options.mode].weight(t, options.filter_parameter, np)


def stretch(axis: ResizedAxis, options: Resize) -> float:
    """Return the factor by which antialiasing widens the filter."""
    if not options.antialias:
        return 1.0
    aligned = options.is_torch and options.coordinate_transformation_mode == "align_corners"
    return max(float(axis.step) if aligned else axis.scale.denominator / axis.scale.numerator, 1.0)


def filter_width(axis: ResizedAxis, options: Resize) -> int:
    """Return a bound on the taps of one output."""
    if options.mode == "nearest":
        return 1
    if options.mode == "area":
        return areas.width(axis, options)
    return 2 * math.ceil(options.radius * stretch(axis, options))


def whole_fill(value: float, dtype: str) -> int:
    """Round ``extrapolation_value`` for an image of integers, with halves upwards, and clip it. NaN is 0."""
    limits = np.iinfo(dtype)
    if not limits.min < value < limits.max:
        return 0 if math.isnan(value) else limits.min if value <= limits.min else limits.max
    return math.floor(value + 0.5)


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts, dtype=np.int64)])


def _is_identity(table: AxisTaps) -> bool:
    if not table.m == table.n == len(table.index) or (table.weight != 1).any():
        return False
    diagonal = np.arange(table.m)
    return np.array_equal(table.index, diagonal) and np.array_equal(table.starts[:-1], diagonal)


def _physical_memory() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):  # where it is unknown, allocation fails by itself
        return math.inf
