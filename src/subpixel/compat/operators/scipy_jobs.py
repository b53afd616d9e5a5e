"""A call of one of ``scipy.ndimage``'s kernels, and the decision whether subpixel takes it."""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from subpixel import settings
from subpixel.compat.hooks import counters, edits
from subpixel.compat.hooks.errors import Declined
from subpixel.compat.operators import warm_up
from subpixel.compat.report import Left
from subpixel.core import first_use
from subpixel.frameworks.adapters import is_concrete

MODES = ("nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant")  # by SciPy's codes
WRAP, REFLECT, MIRROR, CONSTANT, GRID_CONSTANT = 1, 2, 3, 4, 6
SMALL = "too little to gain over SciPy at this size"

# Seconds, on the machine where `Job.seconds` was fitted. Only their ratios to it matter.
CALLING = 6e-4  # what a call must save to gain, with shapes that it has had,
PLANNING = 2.5e-3  # and with new ones
REPEATS = 8  # calls with the same shapes that SciPy keeps, if each saves less than the planning costs

_DTYPES = "?bBhHiIlLqQfd"  # the characters of those that SciPy's kernels take
# For each axis, 32 fractions of its length.
_SPREAD = np.outer(np.sqrt(np.arange(64) + 0.3), np.arange(1, 33)) % 1
_SHORT = 48  # Along a shorter axis, SciPy's reflecting prefilter is not exact.

_warm_up = warm_up.WarmUp()
_repeats = collections.Counter[object]()  # the calls so far with each pair of shapes, order and mode


class SciPy(NamedTuple):
    """SciPy's compiled module, and the two steps of its prefilter, unpatched."""

    kernels: Any
    pad: Any
    spline_filter: Callable[..., np.ndarray]

    def filtered(self, image: np.ndarray, order: int, mode: int, cval: float) -> tuple[np.ndarray, int]:
        """Return the spline's coefficients, and the margin that they have around the image."""
        padded, margin = self.pad(image, MODES[mode], cval)
        return self.spline_filter(padded, order, np.float64, MODES[mode]), margin


class Job(NamedTuple):
    """Fills ``out``: from ``image`` at ``points``, or at a linear map of its indices, or by a filter."""

    image: np.ndarray
    out: np.ndarray
    order: int
    mode: int
    cval: float
    filters: bool
    points: np.ndarray | None = None
    matrix: np.ndarray | None = None  # or the diagonal of one. With fewer rows than axes, it is for the last
    offset: np.ndarray | None = None
    origin: np.ndarray | None = None  # is added to an index before the product
    axes: tuple[int, ...] = ()  # those that are filtered, if the job does nothing else

    def by_matrix(self, matrix: np.ndarray | None, offset: np.ndarray | None) -> "Job":
        if matrix is None:
            return self
        return self._replace(matrix=matrix, offset=offset, origin=np.zeros(matrix.shape[-1]))

    def by_axis(self, zoom: np.ndarray | None, shift: np.ndarray | None, grid_mode: bool) -> "Job":
        half = np.full(self.image.ndim, 0.5 if grid_mode else 0.0)
        if zoom is None:
            return self._replace(matrix=half + 1, offset=shift, origin=half)
        return self._replace(matrix=zoom, offset=-half, origin=half if shift is None else shift)

    @property
    def rank(self) -> int:
        """The number of the image's axes that are resampled, which are its last."""
        return self.image.ndim if self.matrix is None else len(self.matrix)

    @property
    def geometry(self) -> list[np.ndarray]:
        return [part for part in (self.matrix, self.offset, self.origin) if part is not None]

    def positions(self, index: np.ndarray) -> np.ndarray:
        """Return the positions for some indices of the result, (axes, count), rounded as SciPy's are."""
        if self.matrix is None or self.offset is None or self.origin is None:
            return np.asarray(self.points)[(slice(None), *index)]
        if self.matrix.ndim == 1:
            return (index + self.origin[:, None]) * self.matrix[:, None] + self.offset[:, None]
        return sum(map(np.outer, self.matrix.T, index), self.offset[:, None])

    def kind(self) -> tuple[object, ...]:
        """Return what decides, roughly, which kernels the job needs."""
        form = (
            f"filter {len(self.axes)}" if self.axes else "points" if self.matrix is None else self.matrix.ndim
        )
        return form, self.rank, int(self.order), self.filters, self.image.dtype.char, self.out.dtype.char

    def seconds(self, inside: float = 1.0) -> float:
        """Estimate the time to be saved, on the low side, if this share of the positions is inside."""
        if self.axes:  # On one thread, the first axis gains nothing. A single line has one thread.
            is_serial = self.out.ndim == 1 or warm_up.takes_one_thread() or settings.num_threads() == 1
            return 3e-9 * (len(self.axes) - is_serial) * self.out.size
        sums = self.out.size * inside * (8 + self.rank * (int(self.order) + 1) ** self.rank * 1.5)
        if not self.order and self.matrix is not None and self.matrix.ndim == 1:
            sums /= 2  # SciPy only copies, by a table for each axis.
        rounding = 6 * self.out.size * bool(self.order and self.out.dtype.kind != "f")
        return 1e-9 * (sums - rounding + 3 * self.filters * self.rank * self.image.size)

    def inside(self) -> float:
        """Estimate the share of the results for which SciPy reads pixels, from a few that are spread out."""
        if self.mode != CONSTANT or self.axes:
            return 1.0
        shape = self.out.shape[self.image.ndim - self.rank :]
        with np.errstate(all="ignore"):
            positions = self.positions((_SPREAD[: len(shape)].T * shape).T.astype(int)).T
        return ((positions >= 0) & (positions < self.image.shape[-self.rank :])).all(1).mean()

    def why_different(self) -> str | None:
        """Say why subpixel's result would not be SciPy's, if so, or why SciPy may refuse the call."""
        image, out = self.image, self.out
        arrays = [array for array in (image, out, self.points) if array is not None]
        if not all(array.size and array.dtype.char in _DTYPES for array in arrays):
            return "an empty array, or a dtype that SciPy does not take"
        if not all(np.isfinite(part).all() for part in self.geometry):
            return "a matrix or a shift that is not finite, or a 0 in a diagonal"
        if not self.axes and any(np.may_share_memory(out, array) for array in (image, *arrays[2:])):
            return "an output that overlaps an input"
        if out.dtype.kind != "f" and (
            self.axes or (out.dtype == bool and (self.order or image.dtype != bool))
        ):
            return "a result that SciPy truncates"
        lengths = [image.shape[axis] for axis in self.axes or range(-self.rank, 0)]
        is_reflected = self.mode == REFLECT or (self.axes and MODES[self.mode] == "nearest")
        if self.filters and is_reflected and any(1 < length < _SHORT for length in lengths):
            return "a spline that is reflected along a short axis"
        if self.mode in (CONSTANT, GRID_CONSTANT) and out.dtype.kind != "f" and not math.isfinite(self.cval):
            return "a cval that the result cannot hold"
        if self.filters and self.mode == GRID_CONSTANT and not _holds(image.dtype, self.cval):
            return "a cval that the input cannot hold"
        return None


def _holds(dtype: np.dtype, value: float) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(np.float64(value).astype(dtype), value, equal_nan=True)


class Server:
    """Runs one function's jobs on subpixel where that pays, and counts them."""

    def __init__(self, name: str, scipy: SciPy, small: Left) -> None:
        self.name, self.scipy, self.small = name, scipy, small
        self.counted = counters.counted(name, _run)

    def offer(self, job: Job, is_last_chance: bool = True) -> bool:
        """Run the job and return True, or leave it to SciPy. Only on its last chance is that reported."""
        why = self._attempt(job, at_any_cost=False)
        if why and is_last_chance:
            if why == SMALL:
                self.small.calls += 1
            else:
                counters.left(self.name, why, 1)
        return not why

    def mend(self, job: Job) -> None:
        """Run a job again that SciPy has got wrong, whatever that costs."""
        self._attempt(job, at_any_cost=True)

    def mend_values(self, job: Job) -> None:
        """Do the same, unless each NaN is a linear sum in which no weight is 0."""
        if job.order == 1:
            with np.errstate(all="ignore"):
                positions = job.positions(np.array(np.isnan(job.out).nonzero()))
                if job.mode not in (CONSTANT, GRID_CONSTANT):
                    positions = positions.T.clip(0, np.subtract(job.image.shape, 1))
                if not (positions % 1 == 0).any():
                    return
        self.mend(job)

    def _attempt(self, job: Job, at_any_cost: bool) -> str | None:
        """Run the job, or say why not."""
        backend = settings.choice.backend
        if not edits.state.active or backend not in ("auto", "cpu"):
            return warm_up.OTHER_BACKEND
        if not is_concrete():
            return "being compiled by PyTorch"
        weighs = backend == "auto" and not at_any_cost
        try:
            if weighs and not _repays_planning(job, job.seconds()):
                return SMALL
            if why := job.why_different():
                return why
            if weighs:
                seconds = job.seconds(job.inside())
                if seconds < max(CALLING, min(job.seconds() / 2, PLANNING)):
                    return SMALL
                if not _warm_up.is_repaid(job.kind(), seconds):
                    return warm_up.NOT_REPAID
            self.counted(job, self.scipy)
        except Declined as reason:
            return str(reason)
        except (TypeError, ValueError, OverflowError, MemoryError) as refusal:
            return f"subpixel refused the arguments: {refusal}"
        _warm_up.finish(job.kind())
        return None


def _run(job: Job, scipy: SciPy) -> None:
    with warm_up.fair_threads():
        first_use.module("subpixel.compat.operators.scipy_results").fill(job, scipy)


def _repays_planning(job: Job, seconds: float) -> bool:
    """Say whether the job gains by itself, or its shapes come so often that it does, as slices do."""
    if not CALLING <= seconds < PLANNING:
        return seconds >= PLANNING
    if len(_repeats) > 1024:
        _repeats.clear()
    _repeats[key := (job.image.shape, job.out.shape, job.order, job.mode)] += 1
    return _repeats[key] > REPEATS
