"""Runs the jobs of ``scipy.ndimage`` on subpixel, with results that are rounded as SciPy's are.

SciPy sums in float64 and rounds once. Programs rely on that, as when they cast a float32 result to integers.
"""

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np

from subpixel import ndimage
from subpixel.compat.hooks.errors import Declined
from subpixel.compat.operators.scipy_jobs import CONSTANT, MIRROR, MODES, Job, SciPy
from subpixel.ndimage.resampling import Mode, Resampling

_SLAB = 1 << 21  # elements of the float64 result that exist at once
_BLOCK = 1 << 15  # elements that are rounded at once, within the cache
_ERROR = 2.0**-50  # for each pixel of the lengths, bounds a float64 result's error against the largest value
_MOST_HALVES = 0.2  # as a share of the results. With more, SciPy is faster on all of them


def fill(job: Job, scipy: SciPy) -> None:
    """Fill ``job.out``, or raise ``Declined``."""
    out = job.out
    if job.axes:
        return _filter(job)
    if not job.order or out.dtype.char == "d":
        return _resample(job)
    is_stack = job.rank < job.image.ndim
    size = max(_SLAB, 2 * job.image.size) if job.filters and not is_stack else _SLAB  # each slab filters anew
    step = max(size * len(out) // out.size, 1)
    sums = np.empty((min(step, len(out)), *out.shape[1:]))

    @functools.lru_cache(1)
    def source(plane: tuple[int, ...]) -> tuple[np.ndarray, int]:
        image = job.image[plane]
        return scipy.filtered(image, job.order, job.mode, job.cval) if job.filters else (image, 0)

    for start in range(0, len(out), step):
        rows = slice(start, start + step)
        slab = job._replace(out=sums[: len(out[rows])])
        if is_stack:
            slab = slab._replace(image=job.image[rows])
        elif job.points is not None:
            slab = slab._replace(points=job.points[:, rows])
        elif job.origin is not None:
            slab = slab._replace(origin=job.origin + start * (np.arange(len(job.origin)) == 0))
        _resample(slab)
        with np.errstate(all="ignore"):
            if out.dtype.kind == "f":
                out[rows] = slab.out
            else:
                _settle_halves(job, slab.out, start, scipy, source)
                _round(slab.out, out[rows])


def _filter(job: Job) -> None:
    with np.errstate(all="ignore"):
        if job.image.dtype.kind == "f" and not math.isfinite(job.image.sum()):
            raise Declined("a filter of pixels that are not finite")
        is_wide = job.out.dtype.char == "d"
        output, mode = job.out if is_wide else np.float64, cast(Mode, MODES[job.mode])
        if len(job.axes) == 1:
            result = ndimage.spline_filter1d(job.image, job.order, job.axes[0], output, mode)
        else:
            result = ndimage.spline_filter(job.image, job.order, output, mode)
        if not is_wide:
            job.out[...] = result


def _resample(job: Job) -> None:
    call = Resampling(
        job.image, job.out, job.order, MODES[job.mode], job.cval, job.filters or job.order < 2, ()
    )
    if job.matrix is None or job.offset is None or job.origin is None:
        call.at_points(call.arrays.coordinates(job.points))
    elif job.matrix.ndim == 1:
        if job.out.ndim != job.rank:
            raise Declined("a diagonal matrix for a result with other axes")
        call.by_axis(job.matrix.tolist(), job.offset.tolist(), job.out.shape, job.origin.tolist())
    else:
        rows, rank = np.column_stack([job.matrix, job.offset]).tolist(), job.image.ndim
        if job.rank < rank:
            call.in_axes([rank - 2, rank - 1], rows, job.out.shape[-2:])
        elif job.out.ndim == rank:
            call.by_matrix(rows, job.out.shape, job.origin.tolist() if job.origin.any() else ())
        else:
            raise Declined("a matrix that is not square")


def _round(sums: np.ndarray, out: np.ndarray) -> None:
    """Round halves away from 0, and clip. It overwrites ``sums``."""
    limits = np.iinfo(out.dtype)
    for block in _blocks(sums):
        block += np.copysign(0.5, block) if limits.min else 0.5
        block.clip(float(limits.min), float(limits.max), out=block)
    out[...] = sums


def _blocks(sums: np.ndarray) -> list[np.ndarray]:
    flat = sums.reshape(-1)
    return [flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK)]


def _settle_halves(
    job: Job, sums: np.ndarray, start: int, scipy: SciPy, source: Callable[..., tuple[np.ndarray, int]]
) -> None:
    """Let SciPy compute the sums that are so near a half that rounding errors decide the integer.

    ``sums`` is the result from row ``start`` on, and ``source`` gives what SciPy's kernel reads of a plane.
    """
    if _is_exact(job):
        return
    largest = max(np.fmax.reduce(sums, None), -np.fmin.reduce(sums, None), 1)
    error = _ERROR * largest * (64 + max(job.image.shape) + sum(job.out.shape) * (job.points is None))
    is_half = [abs(block - np.rint(block)) >= 0.5 - error for block in _blocks(sums)]
    halves = np.flatnonzero(np.concatenate(is_half))
    if len(halves) > max(_MOST_HALVES * sums.size, _BLOCK):
        raise Declined("integer results of which many are halves")
    mode = MIRROR if job.mode == CONSTANT else job.mode  # the same inside, but with no edge to round across
    stacked = job.image.ndim - job.rank
    planes = halves // math.prod(sums.shape[stacked:])
    for group in np.split(halves, np.flatnonzero(np.diff(planes)) + 1) if len(halves) else ():
        index = np.stack(np.unravel_index(group, sums.shape))
        index[0] += start
        coefficients, margin = source(tuple(index[:stacked, 0].tolist()))
        points, theirs, ours = job.positions(index[stacked:]), np.empty(len(group)), sums.take(group)
        scipy.kernels.geometric_transform(
            coefficients, None, points, None, None, theirs, job.order, mode, job.cval, margin, None, None
        )
        sums.put(group, np.where(abs(theirs - ours) <= 2 * error, theirs, ours))  # The others are outside.


def _is_exact(job: Job) -> bool:
    """Say whether all weights have so few bits that neither we nor SciPy round a sum."""
    if job.order > 1 or job.rank > 3 or job.points is not None or job.image.itemsize > 2:
        return False
    return not any((numbers * 64 % 1).any() for numbers in [*job.geometry, np.asarray(job.cval)])
