"""Quick tests of whether SciPy's kernel has just given one of the wrong results that subpixel avoids.

They keep a small call, which SciPy runs, as right as a large one.
"""

import numpy as np

from subpixel.compat.operators.scipy_jobs import CONSTANT

_EXACT = 2**53  # float64 holds every integer below this
_WHOLE = 1.5 * 2**52  # Adding and subtracting this is the quickest way to round a float.
_SLACK = 2.0**-50  # for each pixel of the lengths: as in the sampler, a bound on a position's rounding error


def in_values(
    image: np.ndarray, source: np.ndarray, out: np.ndarray, order: int, mode: int, cval: float
) -> bool:
    """Say whether a NaN may have spread, or an integer been rounded. The kernel has read ``source``."""
    if not out.size:
        return False
    if source is not image:  # The prefilter carries a NaN or an infinity to every coefficient.
        return bool(source.size) and source.item(0) * 0 != 0
    if not order:
        if out.itemsize < 8 or out.dtype.kind == "f" or image.dtype.kind == "f":
            return False
        return out.item(out.argmax()) >= _EXACT or out.item(out.argmin()) <= -_EXACT
    # `argmax` finds a NaN, and is the quickest of NumPy's reductions.
    probe = sum(out.tolist()) if out.ndim == 1 and len(out) < 16 else out.item(out.argmax())
    if probe == probe:
        return False
    if mode == CONSTANT and cval != cval and 0 < image.size < 4096 + 64 * out.size:  # The NaN may be `cval`.
        return (image.item(image.argmax()) - image.item(image.argmin())) * 0 != 0
    return True


def at_axis_ends(
    image: np.ndarray, out: np.ndarray, zoom: np.ndarray | None, shift: np.ndarray | None
) -> bool:
    """Say whether a position on the outermost pixel has rounded to outside, in a call of ``zoom_shift``.

    Without a shift, that has ``grid_mode``.
    """
    if zoom is None:
        for step in shift.tolist():  # type: ignore[union-attr]  # noqa: SIM110
            if 0.0 < abs(step + _WHOLE - _WHOLE - step) < 1e-12:
                return True
        return False
    for axis, scale in enumerate(zoom.tolist()):
        origin, offset = (0.5, -0.5) if shift is None else (shift.item(axis), 0.0)
        if scale and _misses(image.shape[axis] - 1, out, origin, scale, offset):
            return True
    return False


def at_row_ends(image: np.ndarray, out: np.ndarray, matrix: np.ndarray, offset: np.ndarray) -> bool:
    """Tell the same for the rows of a matrix that have one entry, where a whole line is lost."""
    for axis, row in enumerate(matrix.tolist()):
        if row.count(0.0) == len(row) - 1 and _misses(
            image.shape[axis] - 1, out, 0.0, sum(row), offset.item(axis)
        ):
            return True
    return False


def _misses(last: int, out: np.ndarray, origin: float, scale: float, offset: float) -> bool:
    """Say whether any (index + origin) · scale + offset is just below 0 or just above ``last``."""
    below = (-offset / scale - origin + _WHOLE - _WHOLE + origin) * scale + offset
    above = ((last - offset) / scale - origin + _WHOLE - _WHOLE + origin) * scale + offset - last
    miss = above if 0.0 < above < 1e-6 else -below
    return 0.0 < miss < 1e-6 and miss <= _SLACK * (max(*out.shape, last) + sum(out.shape))
