"""The choice between computing a call now and building a Dask graph of it."""

from subpixel.core import first_use
from subpixel.core.record import Array
from subpixel.ndimage.arrays import is_dask
from subpixel.ndimage.resampling import Resampling


def job_for(
    input: Array, output: Array, order: int, mode: str, cval: object, prefilter: bool, others: object
) -> Resampling:
    """Take the arguments of :class:`Resampling`, and return one that suits the input."""
    if not is_dask(input):
        return Resampling(input, output, order, mode, cval, prefilter, others)
    lazy = first_use.module("subpixel.ndimage.lazy")
    return lazy.LazyResampling(input, output, order, mode, cval, prefilter)
