"""``scipy.ndimage``'s interpolation, for NumPy arrays, PyTorch tensors and JAX arrays.

The functions have SciPy's signatures, defaults and values, and share these arguments:

- ``input``: floats, integers, booleans or complex numbers. Up to three of its axes may be resampled together,
  and any number by ``zoom``, ``shift`` or a diagonal matrix.
- ``output``: the result's dtype, by default the input's, or an array to fill. Integers round and clip.
- ``order``: of the spline, from 0 to 5.
- ``mode``: ``"constant"``, ``"grid-constant"``, ``"nearest"``, ``"mirror"``, ``"reflect"``,
  ``"grid-mirror"``, ``"wrap"`` or ``"grid-wrap"``.
- ``cval``: the value outside, in the two constant modes.
- ``prefilter``: whether to find the spline through the pixels, or else to take them as its coefficients.

On tensors and JAX arrays they are differentiable in the input, and in coordinates, matrices, offsets, angles
and shifts that are given as such arrays. On a Dask array, ``zoom``, ``shift``, ``rotate`` and
``affine_transform`` return a lazy one, whose chunks each read only what they need.

A bad argument raises an error that is a ``ValueError``, a ``TypeError`` and, as in SciPy, a ``RuntimeError``.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core import first_use
from subpixel.core.annotations import ArrayT, NDArray
from subpixel.core.record import Array
from subpixel.frameworks import adapters
from subpixel.ndimage import repeats, rotation
from subpixel.ndimage.arrays import is_dask
from subpixel.ndimage.errors import raises_as_scipy
from subpixel.ndimage.filters import spline_filter, spline_filter1d
from subpixel.ndimage.resampling import Mode, Resampling
from subpixel.ops import arguments as check

__all__ = [
    "affine_transform",
    "map_coordinates",
    "rotate",
    "shift",
    "spline_filter",
    "spline_filter1d",
    "zoom",
]

Numbers = NDArray | np.generic | float | Sequence[Any]  # what an argument may be in any framework


@raises_as_scipy
def map_coordinates(
    input: ArrayT | NDArray,
    coordinates: ArrayT | Numbers,
    output: object = None,
    order: int = 3,
    mode: Mode = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> ArrayT:
    """Read ``input`` at ``coordinates``, which is (input.ndim, ...) or a sequence of one array an axis.

    >>> sp.ndimage.map_coordinates(np.array([10.0, 20.0, 40.0]), [[0.5, 1.25]], order=1)
    array([15., 25.])
    """
    job = Resampling(input, output, order, mode, cval, prefilter, coordinates)
    return job.at_points(job.arrays.coordinates(coordinates))


@raises_as_scipy
def affine_transform(
    input: ArrayT | NDArray,
    matrix: ArrayT | Numbers,
    offset: ArrayT | Numbers = 0.0,
    output_shape: Sequence[int] | None = None,
    output: object = None,
    order: int = 3,
    mode: Mode = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> ArrayT:
    """Read ``input`` at ``matrix @ index + offset``, for each index of the result.

    ``matrix`` is (input.ndim, the result's ndim), or a vector for its diagonal. With input.ndim + 1 columns
    it holds the offset too, and may have a last row of (0, ..., 0, 1).

    >>> sp.ndimage.affine_transform(np.array([10.0, 20.0, 40.0]), [[0.5]], offset=1, order=1)
    array([20., 30., 40.])
    """
    job = _job_for(input, output, order, mode, cval, prefilter, (matrix, offset))
    arrays, rank = job.arrays, len(job.shape)
    matrix, output_shape = arrays.convert("matrix", matrix), arrays.convert("output_shape", output_shape)
    offset = arrays.convert("offset", offset)
    if output_shape is None:
        output_shape = job.shape if job.buffer is None else job.buffer.shape
    if not check.is_sequence(output_shape) or len(output_shape) == 0:
        raise ValueError(f"output_shape must be a sequence of one or more lengths, got {output_shape!r}")
    shape = tuple([int(check.integer("output_shape", n, 0)) for n in output_shape])
    if not check.is_sequence(matrix) or len(matrix) == 0:
        raise ValueError(f"matrix must be a vector or a matrix, got {matrix!r}")
    if not check.is_sequence(matrix[0]):
        if len(shape) != rank:
            raise ValueError(f"output_shape must have {rank} lengths for a diagonal matrix, got {shape}")
        scales, offsets = arrays.numbers("matrix", matrix, rank), arrays.numbers("offset", offset, rank)
        if not all(isinstance(number, float) for number in scales + offsets) or 0 in scales:
            return job.by_axis(scales, offsets, shape)
        # SciPy rounds as in (index + offset / scale) · scale, which decides ties and what is inside.
        return job.by_axis(scales, [0.0] * rank, shape, [offsets[i] / scales[i] for i in range(rank)])

    columns = len(matrix[0])
    if not all(check.is_sequence(row) and len(row) == columns for row in matrix):
        raise ValueError(f"matrix must have rows of one length, got {matrix!r}")
    rows = [arrays.numbers("matrix", row, columns) for row in matrix]
    if columns == rank + 1 and len(rows) in (rank, rank + 1):
        last = arrays.known(rows[rank]) if len(rows) > rank else None
        if last not in (None, [0] * rank + [1]):
            raise ValueError(f"matrix must have the last row {[0] * rank + [1]}, got {last}")
        rows, columns = rows[:rank], rank
    else:
        offsets = arrays.numbers("offset", offset, rank)
        rows = [row + offsets[i : i + 1] for i, row in enumerate(rows)] if len(rows) == rank else []
    if not rows or columns != len(shape):
        raise ValueError(
            f"matrix has shape {(len(matrix), len(matrix[0]))}, which does not take the {len(shape)} axes of "
            f"the result to the {rank} of input"
        )
    return job.by_matrix(rows, shape)


@raises_as_scipy
def shift(
    input: ArrayT | NDArray,
    shift: ArrayT | Numbers,
    output: object = None,
    order: int = 3,
    mode: Mode = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> ArrayT:
    """Move ``input`` by ``shift`` pixels: one number, or one for each axis.

    >>> sp.ndimage.shift(np.array([10.0, 20.0, 40.0]), 1, order=1)
    array([ 0., 10., 20.])
    """
    result, key = repeats.shifted(input, shift, output, order, mode, cval, prefilter)
    if result is not None:
        return result
    job = _job_for(input, output, order, mode, cval, prefilter, shift)
    job.key = key
    steps = job.arrays.numbers("shift", job.arrays.convert("shift", shift), len(job.shape))
    return job.by_axis([1.0] * len(steps), [-step for step in steps], job.shape)


@raises_as_scipy
def zoom(
    input: ArrayT | NDArray,
    zoom: object,
    output: object = None,
    order: int = 3,
    mode: Mode = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
) -> ArrayT:
    """Resize ``input`` to ``round(length · zoom)``, with one factor or one for each axis.

    The centres of the outer pixels stay in place, or with ``grid_mode`` their outer edges.

    >>> sp.ndimage.zoom(np.array([0.0, 3.0]), 2, order=1)
    array([0., 1., 2., 3.])
    """
    job = _job_for(input, output, order, mode, cval, prefilter, ())
    rank = len(job.shape)
    factors = job.arrays.factors("zoom", job.arrays.convert("zoom", zoom), rank)
    lengths = [check.real("zoom × length", job.shape[i] * factors[i]) for i in range(rank)]
    shape = tuple([check.integer("zoom × length", round(n), 0) for n in lengths])
    if prefilter and all(factor == 1 for factor in factors):
        return job.copied()
    if grid_mode and mode in ("constant", "wrap") and adapters.is_concrete():
        advice = f"It is recommended to use mode = grid-{mode} instead of {mode} when grid_mode is True."
        warnings.warn(advice, stacklevel=3)  # in SciPy's words, which filters may match
    less, half = (0, 0.5) if grid_mode else (1, 0.0)
    scales = [(job.shape[i] - less) / (shape[i] - less) if shape[i] > less else 1.0 for i in range(rank)]
    return job.by_axis(scales, [-half] * rank, shape, [half] * rank)


@raises_as_scipy
def rotate(
    input: ArrayT | NDArray,
    angle: ArrayT | Numbers,
    axes: Sequence[int] = (1, 0),
    reshape: bool = True,
    output: object = None,
    order: int = 3,
    mode: Mode = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> ArrayT:
    """Turn ``input`` about its centre by ``angle`` degrees, in the plane of two ``axes``.

    With ``reshape``, the result is just large enough to hold all of it.

    >>> sp.ndimage.rotate(np.array([[1, 2], [3, 4]]), 90, order=0).tolist()
    [[2, 4], [1, 3]]
    """
    result, key = repeats.rotated(input, angle, axes, reshape, output, order, mode, cval, prefilter)
    if result is not None:
        return result
    job = _job_for(input, output, order, mode, cval, prefilter, angle)
    job.key = key
    plane = rotation.plane(job.arrays.convert("axes", axes), len(job.shape))
    angle = job.arrays.number("angle", job.arrays.convert("angle", angle))
    size = turned = [job.shape[axis] for axis in plane]
    if isinstance(angle, float):
        check.real("angle", angle)
    if reshape:
        turned = rotation.bounds(job.arrays.factors("angle, with reshape=True,", angle, 1)[0], size)
    fixed = angle if isinstance(angle, float) else job.arrays.framework.stop_gradient(angle)
    return job.in_axes(plane, rotation.matrix(angle, size, turned, fixed), turned)


def _job_for(
    input: Array, output: Array, order: int, mode: str, cval: object, prefilter: bool, others: object
) -> Resampling:
    """Take the arguments of :class:`Resampling`, and return one that computes now or builds a graph."""
    if not is_dask(input):
        return Resampling(input, output, order, mode, cval, prefilter, others)
    lazy = first_use.module("subpixel.ndimage.lazy")
    return lazy.LazyResampling(input, output, order, mode, cval, prefilter)
