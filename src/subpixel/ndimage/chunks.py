"""One chunk of a result, from only the pixels that it needs. Nothing here depends on Dask.

A chunk is the same call on a *window* of the input, with the offset moved by whole pixels. But that rounds
positions otherwise. So wherever the result jumps, at a tie of order 0 or at the border of the modes
``"constant"`` and ``"wrap"``, the side is chosen from the position in the whole array.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from subpixel.core import taps
from subpixel.core.taps import CUT, CYCLE, Sampler
from subpixel.ndimage.resampling import Mode, Resampling
from subpixel.ops.sample import reference
from subpixel.reference.splines import extended

Box = Sequence[range]  # the indices on each axis
Bounds = tuple[float, float]  # the lowest and the highest position on an axis

_SLAB = 1 << 16  # positions that are held at once
_PLAY = 2.0**-8  # more than the rounding error of any position up to `taps.FAR`


@dataclasses.dataclass(frozen=True)
class Transform:
    """Output i reads the input at ``rows @ [*(i + origin), 1]``. Only ``axes`` are resampled."""

    shape: tuple[int, ...]
    size: tuple[int, ...]  # of the result
    axes: tuple[int, ...]
    rows: tuple[tuple[float, ...], ...]
    origin: tuple[float, ...]
    arguments: tuple[np.dtype, int, Mode, complex, bool]  # output, order, mode, cval and prefilter
    kernel: str  # the sampler's mode
    border: str
    reach: int  # pixels on each side of a position that have a share in its value

    def bounds(self, axis: int, box: Box) -> Bounds:
        *factors, offset = self.rows[axis]
        ends = [(a * (i[0] + o), a * (i[-1] + o)) for a, i, o in zip(factors, box, self.origin, strict=True)]
        return offset + sum(map(min, ends)) - _PLAY, offset + sum(map(max, ends)) + _PLAY

    def is_outside(self, box: Box) -> bool:
        """Say whether the fill is all that the outputs of ``box`` read."""
        if self.border not in (CUT, "constant"):
            return False
        beyond = 0 if self.border == CUT else self.reach + taps.SPLINE_MARGIN
        bounds = [(self.shape[axis], *self.bounds(axis, box)) for axis in self.axes]
        return any(high < -beyond or low > n - 1 + beyond for n, low, high in bounds)

    def needed(self, axis: int, box: Box) -> np.ndarray:
        """Return the pixels on an axis that ``box`` reads, in ascending order."""
        if axis not in self.axes:
            return np.arange(box[axis].start, box[axis].stop)
        (low, high), period = self.bounds(axis, box), self.shape[axis] - 1
        if self.border == CYCLE and high - low >= period:
            return np.arange(period + 1)
        shifts = {end // period * period for end in (low, high)} if self.border == CYCLE else [0]
        windows = [self._window(axis, (low - shift, high - shift))[1] for shift in shifts]
        return np.unique(np.concatenate(windows))

    def _window(self, axis: int, bounds: Bounds) -> tuple[int, np.ndarray]:
        """Return the position at which the window for ``bounds`` starts, and its pixels."""
        n = self.shape[axis]
        first, last = math.floor(bounds[0]) - self.reach, math.ceil(bounds[1]) + self.reach
        if self.border in ("mirror", "reflect", "wrap"):
            if last - first >= n:
                return 0, np.arange(n)
            return first, extended(np.arange(first, last + 1), n, taps.extension(self.border, n))
        first = max(min(first, n - 1 - self.reach), 0)
        return first, np.arange(first, min(max(last, self.reach) + 1, n))

    def compute(self, box: Box, region: np.ndarray) -> np.ndarray:
        """Return the outputs of ``box``. ``region`` has the pixels that it has :meth:`needed`."""
        held = {axis: self.needed(axis, box) for axis in self.axes}
        if self.kernel == "nearest":
            mixed = [j for j in self.axes if any(self.rows[i][j] for i in self.axes if i != j)]
            return _in_slabs(lambda slab: self._picked(slab, region, held), box, mixed)
        if self.border not in (CUT, CYCLE):
            return self._blended(box, region, held, [0] * len(self.axes))
        tiles = [self._tiles(axis, box) for axis in self.axes]
        present = [[0] if self.border == CUT else np.unique(each).tolist() for each in tiles]
        result = None
        for numbers in itertools.product(*present):
            masks = [each == number for each, number in zip(tiles, numbers, strict=True)]
            if all(mask.all() for mask in masks):
                return self._blended(box, region, held, numbers)
            result = self.filled(box, region.dtype) if result is None else result
            if (mask := functools.reduce(operator.and_, masks)).any():
                part = _around(mask)
                inner = [i[cut] for i, cut in zip(box, part, strict=True)]
                np.copyto(result[part], self._blended(inner, region, held, numbers), where=mask[part])
        assert result is not None
        return result

    def filled(self, box: Box, dtype: np.dtype) -> np.ndarray:
        """Return outputs that all lie outside an input of ``dtype``."""
        fill = self._job(np.zeros(2, dtype), CUT).in_turns([0], [[1.0, -1.0]], [1])
        return np.full([*map(len, box)], fill[0], fill.dtype)

    def _job(self, image: np.ndarray, border: str) -> Resampling:
        job = Resampling(image, *self.arguments, ())
        job.mode, job.border = self.kernel, border
        return job

    def _sampler(self) -> Sampler:
        size = [self.size[axis] for axis in self.axes]
        return Sampler("warp", size, self.kernel, self.border, like="scipy")

    def _positions(self, axis: int, box: Box) -> np.ndarray:
        """Return positions as the sampler rounds them in the whole array, in a shape that broadcasts."""
        *factors, offset = self.rows[axis]
        total = np.full([1] * len(box), offset)
        for factor, index, origin in zip(factors, np.ix_(*box), self.origin, strict=True):
            total = total + (index + origin) * factor if factor else total
        whole, slack = total.round(), self._sampler().slack([self.shape[each] for each in self.axes])
        return np.where(abs(total - whole) <= slack, whole, total)

    def _tiles(self, axis: int, box: Box) -> np.ndarray:
        """Number the copy of the input that each output lies in. The input itself is 0, with both ends."""
        (low, high), period = self.bounds(axis, box), self.shape[axis] - 1
        if 0 <= low <= high <= period or (self.border == CYCLE and period == 0):
            return np.zeros([1] * len(box), int)

        def numbers(slab: Box) -> np.ndarray:
            p = self._positions(axis, slab)
            if self.border == CUT:
                return (p < 0) | (p > period)
            return np.where(p < 0, -(-p // period) - 1, np.where(p > period, p // period, 0)).astype(int)

        return _in_slabs(numbers, box, [j for j in self.axes if self.rows[axis][j]])

    def _blended(
        self, box: Box, region: np.ndarray, held: dict[int, np.ndarray], tiles: Sequence[int]
    ) -> np.ndarray:
        """Resample the outputs of ``box`` as if all lay in these copies of the input."""
        rows, origin = [list(row) for row in self.rows], [0.0] * len(box)
        for axis, tile in zip(self.axes, tiles, strict=True):
            shift, (low, high) = tile * (self.shape[axis] - 1), self.bounds(axis, box)
            first, pixels = self._window(axis, (low - shift, high - shift))
            places = np.searchsorted(held[axis], pixels)
            is_run = bool((np.diff(places) == 1).all())
            region = region[(*[slice(None)] * axis, slice(places[0], places[-1] + 1) if is_run else places)]
            rows[axis][-1] -= shift + first
            origin[axis] = self.origin[axis] + box[axis].start
        job = self._job(region, "mirror" if self.border in (CUT, CYCLE) else self.border)
        return job.in_turns([*self.axes], rows, [*map(len, box)], origin)

    def _picked(self, box: Box, region: np.ndarray, held: dict[int, np.ndarray]) -> np.ndarray:
        """Copy the nearest pixels."""
        sampler, places, outside = self._sampler(), {}, np.zeros([1] * len(box), bool)
        for axis in self.axes:
            p, (low, high), n = self._positions(axis, box), self.bounds(axis, box), self.shape[axis]
            if 0 <= low <= high <= n - 1:
                places[axis] = (p + 0.5).astype(int) + (np.searchsorted(held[axis], int(low)) - int(low))
                continue
            (rule,) = taps.axes(sampler._replace(orders=(0,)), [n])
            found = reference.axis_taps(p[..., None], None, rule, sampler)
            places[axis] = np.searchsorted(held[axis], found.pixel[..., 0]).clip(0, len(held[axis]) - 1)
            outside = outside | ~(found.exists & found.inside)[..., 0]
        if all(index.size == index.shape[axis] == len(box[axis]) for axis, index in places.items()):
            for axis, index in places.items():
                region = region.take(index.ravel(), axis)
        else:
            own = np.indices([*map(len, box)], sparse=True)
            index = [places.get(axis, each) for axis, each in enumerate(own)]
            region = np.ascontiguousarray(np.broadcast_to(region[tuple(index)], [*map(len, box)]))
        fill = self.filled([range(1)], region.dtype)
        if region.dtype != fill.dtype:
            converted = self._job(region.ravel(), CUT).in_turns([0], [[1.0, 0.0]], [region.size])
            region = converted.reshape(region.shape)
        return np.where(outside, fill, region).astype(fill.dtype, copy=False) if outside.any() else region


def _in_slabs(function: Callable[[Box], np.ndarray], box: Box, axes: Sequence[int]) -> np.ndarray:
    """Return ``function(box)``, whose positions vary along ``axes``, from a few of them at a time."""
    if (size := math.prod(len(box[axis]) for axis in axes)) <= _SLAB:
        return function(box)
    axis = next(axis for axis in axes if len(box[axis]) > 1)
    step = max(_SLAB * len(box[axis]) // size, 1)
    slabs = [[*box[:axis], box[axis][i : i + step], *box[axis + 1 :]] for i in range(0, len(box[axis]), step)]
    return np.concatenate([function(slab) for slab in slabs], axis)


def _around(mask: np.ndarray) -> tuple[slice, ...]:
    """Return the smallest box that has all of a mask. An axis of length 1 may be one that broadcasts."""
    found = []
    for axis, length in enumerate(mask.shape):
        used = np.flatnonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))
        found.append(slice(used[0], used[-1] + 1) if length > 1 else slice(None))
    return tuple(found)
