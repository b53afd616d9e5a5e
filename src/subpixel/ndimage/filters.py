"""The splines' prefilter on its own, for a program that filters once and samples often."""

import numpy as np

from subpixel.core import taps
from subpixel.core.annotations import ArrayT, NDArray
from subpixel.core.record import Array
from subpixel.ndimage.arrays import PARTS
from subpixel.ndimage.errors import raises_as_scipy
from subpixel.ndimage.resampling import Mode, Resampling
from subpixel.ops import arguments as check


@raises_as_scipy
def spline_filter(
    input: ArrayT | NDArray, order: int = 3, output: object = np.float64, mode: Mode = "mirror"
) -> ArrayT:
    """Return the coefficients of the B-spline through the pixels, for a call with ``prefilter=False``.

    ``order`` is from 2 to 5. Any number of axes is filtered. As in SciPy, an ``output`` of integers loses the
    fractions after each axis.

    >>> coefficients = sp.ndimage.spline_filter(np.array([0.0, 6.0, 0.0]))
    >>> sp.ndimage.map_coordinates(coefficients, [[1.0, 0.5]], mode="mirror", prefilter=False).round(9)
    array([6., 3.])
    """
    if getattr(input, "ndim", None) == 0:
        if getattr(output, "ndim", None) == 0 and not isinstance(output, np.dtype):
            spline_filter(input[None], order, output[None], mode)  # type: ignore[index]
            return output  # type: ignore[return-value]
        return spline_filter(input[None], order, output, mode).reshape(())
    job: Resampling = Resampling(input, output, order, mode, 0.0, True, ())
    if job.mode not in taps.POLES:
        raise ValueError(f"order must be from 2 to 5, got {order}")
    return _filtered(job, [*range(len(job.shape))])


@raises_as_scipy
def spline_filter1d(
    input: ArrayT | NDArray,
    order: int = 3,
    axis: int = -1,
    output: object = np.float64,
    mode: Mode = "mirror",
) -> ArrayT:
    """Do as :func:`spline_filter`, along one ``axis``. Orders 0 and 1 need no filter, and give a copy.

    >>> sp.ndimage.spline_filter1d(np.array([0.0, 6.0, 0.0])).round(9)
    array([-6., 12., -6.])
    """
    job = Resampling(input, output, order, mode, 0.0, True, ())
    if job.mode not in taps.POLES:
        return job.copied()
    rank, axis = len(job.shape), check.integer("axis", axis)
    if not -rank <= axis < rank:
        raise ValueError(f"axis must be one of the {rank} axes of input, got {axis}")
    return _filtered(job, [axis % rank])


def _filtered(job: Resampling, axes: list[int]) -> Array:
    arrays, rank = job.arrays, len(job.shape)
    if job.buffer is None and arrays.widest == "float32":  # the default is more than the device has
        job.dtype = {"float64": "float32", "complex128": "complex64"}.get(job.dtype, job.dtype)
    job.mode, job.border = f"{job.mode} coefficient", taps.filter_border(job.border)
    identity = [[float(i == j) for j in range(rank + 1)] for i in range(rank)]
    if job.dtype in check.FLOATS or job.dtype in PARTS:
        return job.in_turns(axes, identity, job.shape)
    for axis in axes:
        job.advance([axis], identity, job.shape)
        arrays.input = arrays.xp.trunc(arrays.input)
    job.mode = "nearest"
    return job.in_turns(axes[:1], identity, job.shape)
