"""The interpolation of ``scipy.ndimage``.

Each function checks its arguments, converts them to NumPy, warns and allocates its result in Python, and then
calls a kernel. Only the names of the kernels and of the prefilter change in its code. So types, warnings and
errors stay SciPy's, and every reference to the function follows.

A tiny call takes a few microseconds, so the path to SciPy's own kernel has few steps.
"""

import itertools
import sys
import warnings
from collections.abc import Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from subpixel.compat.hooks import counters, edits
from subpixel.compat.operators import scipy_faults, scipy_jobs
from subpixel.compat.operators.scipy_jobs import CONSTANT, MIRROR, MODES, SMALL, WRAP, Job, SciPy
from subpixel.settings import choice

# Below so many elements, a call's time is not even estimated: for a spline, and for anything else.
_FEW_FOR_SPLINE, _FEW = 1 << 12, 1 << 15
_CUTS = (CONSTANT, WRAP)  # the modes whose values jump at the outermost pixels
_ROTATION = ("input_arr", "output", "order", "mode", "cval", "prefilter", "axes", "rot_matrix", "offset")
_UNKNOWN = "its code is not the one that subpixel knows"
_SAMPLE = np.arange(6.0).reshape(2, 3) ** 2
_TRIALS: dict[str, tuple[object, ...]] = {  # for each function, the argument after the image
    "spline_filter1d": (),
    "spline_filter": (),
    "map_coordinates": ([[0.4], [1.7]],),
    "affine_transform": ([[0.9, 0.2, 0.1], [0.1, 0.8, 0.3]],),
    "shift": (0.3,),
    "zoom": (1.5,),
    "rotate": (20,),
}


def edit(module: ModuleType) -> None:
    """Exchange the names in the code of each function, unless a trial call shows that it has changed."""
    names = vars(module)
    functions: dict[str, FunctionType] = {name: names.get(name) for name in _TRIALS}  # type: ignore[misc]
    is_known = hasattr(names.get("_ni_support"), "_get_output") and "_prepad_for_spline_filter" in names
    if not (is_known and all(getattr(each, "__globals__", None) is names for each in functions.values())):
        counters.left("scipy.ndimage", _UNKNOWN)
        return
    changed, quicker = {}, _quicker(module._ni_support)
    their_step = {"spline_filter1d": _exchanged(functions["spline_filter1d"], "own", quicker)}
    their_filter = _exchanged(functions["spline_filter"], "own", quicker | their_step)
    scipy = SciPy(names.get("_nd_image"), module._prepad_for_spline_filter, their_filter)
    for name, function in functions.items():
        kernels = _Kernels(f"scipy.ndimage.{name}", scipy)
        new: dict[str, object] = {"_nd_image": kernels, **quicker}
        if name == "spline_filter":
            new |= {**their_step, "range": kernels.axes}
        elif name != "spline_filter1d":
            new |= {"_prepad_for_spline_filter": _put_off_padding, "spline_filter": _put_off_filter}
        if name == "rotate":
            new["affine_transform"] = _exchanged(functions["affine_transform"], name, new)
            if set(_ROTATION) <= set(function.__code__.co_varnames):
                new["itertools"] = SimpleNamespace(product=kernels.planes)
        changed[name] = _exchanged(function, name, new)
        if not _agree(function, changed[name], _TRIALS[name]):
            counters.left(kernels.name, _UNKNOWN)
            del changed[name]
        kernels.small.calls = 0
    for name, function in changed.items():
        edits.undo.callback(setattr, functions[name], "__code__", functions[name].__code__)
        functions[name].__code__ = function.__code__


def _exchanged(function: FunctionType, label: str, new: dict[str, object]) -> FunctionType:
    """Copy a function, so that it finds the ``new`` values in place of some of its module's globals."""
    code = function.__code__
    aliases = {name: f"_subpixel_{label}_{name}" for name in new}
    # These stay for good, since a call may be under way when the patch is undone.
    function.__globals__.update({aliases[name]: value for name, value in new.items()})
    code = code.replace(co_names=tuple(aliases.get(name, name) for name in code.co_names))
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _agree(function: FunctionType, changed: FunctionType, arguments: tuple[object, ...]) -> bool:
    forced, choice.backend = choice.backend, "auto"
    try:
        first, second = (each(_SAMPLE, *arguments, mode="nearest") for each in (function, changed))
        return np.array_equal(first, second)
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError):
        return False
    finally:
        choice.backend = forced


def _put_off_padding(image: np.ndarray, mode: str, cval: float) -> tuple[np.ndarray, None]:
    """Leave the prefilter to the kernel, which gets a margin of None as the sign of that."""
    return image, None


def _put_off_filter(image: np.ndarray, order: int, output: object, mode: str) -> np.ndarray:
    return image


def _quicker(support: ModuleType) -> dict[str, object]:
    """Return NumPy and SciPy's helpers with shortcuts for plain arguments, which win back our own time."""

    def warn(message: str, category: type[Warning] | None = None, stacklevel: int = 1) -> None:
        warnings.warn(message, category, stacklevel=stacklevel + 2)  # for this function and the next

    def get_output(output: Any, image: np.ndarray, shape: Any = None, complex_output: bool = False) -> object:
        shape = image.shape if shape is None else shape
        if output is None and image.dtype.char in "?bBhHiIlLfd":
            return np.zeros(shape, image.dtype.type)
        if type(output) is np.ndarray and output.shape == shape and not complex_output:
            return output
        if output is np.float64 and not complex_output:
            return np.zeros(shape)
        return their_output(output, image, shape, complex_output)

    def normalize_sequence(value: object, rank: int) -> object:
        return [value] * rank if type(value) in (float, int) else support._normalize_sequence(value, rank)

    their_output = _exchanged(support._get_output, "output", {"warnings": SimpleNamespace(warn=warn)})
    numpy, helpers = ModuleType("numpy"), ModuleType(support.__name__)
    vars(numpy).update(vars(np), iscomplexobj=lambda array: array.dtype.kind == "c")
    vars(helpers).update(vars(support), _get_output=get_output, _normalize_sequence=normalize_sequence)
    return {"np": numpy, "_ni_support": helpers}


class _Kernels:
    """What one function calls in place of SciPy's compiled module. ``mode`` is an index into ``MODES``."""

    def __init__(self, name: str, scipy: SciPy) -> None:
        self.name, self.scipy, self.native = name, scipy, scipy.kernels
        self.takes_matrix = name.endswith("affine_transform")  # That of `rotate` mixes axes, or is exact.
        self.small = counters.tally(name, SMALL)
        self.server = scipy_jobs.Server(name, scipy, self.small)

    def spline_filter1d(self, image: np.ndarray, order: int, axis: int, out: np.ndarray, mode: int) -> None:
        if out.size < 4 * _FEW and choice.backend == "auto":
            self.small.calls += 1
        elif self.server.offer(Job(image, out, order, mode, 0.0, True, axes=(axis,))):
            return
        self.native.spline_filter1d(image, order, axis, out, mode)

    def zoom_shift(
        self, image: np.ndarray, zoom: np.ndarray | None, shift: np.ndarray | None, out: np.ndarray,
        order: int, mode: int, cval: float, margin: int | None, grid_mode: bool,
    ) -> None:  # fmt: skip
        filters, source, border = margin is None, image, mode
        size = out.size + image.size // 8 if filters else out.size
        if size < (_FEW if order < 2 else _FEW_FOR_SPLINE) and choice.backend == "auto":
            self.small.calls += 1
        elif self.server.offer(Job(image, out, order, mode, cval, filters).by_axis(zoom, shift, grid_mode)):
            return
        if filters:
            source, margin = self.scipy.filtered(image, order, mode, cval)
        is_cut = mode in _CUTS
        if is_cut and shift is None and not grid_mode:
            # No position is outside, though SciPy's last may round to there. Inside, these modes mirror.
            border, is_cut = MIRROR, False
        self.native.zoom_shift(source, zoom, shift, out, order, border, cval, margin, grid_mode)
        if is_cut and scipy_faults.at_axis_ends(image, out, zoom, shift):
            self.server.mend(Job(image, out, order, mode, cval, filters).by_axis(zoom, shift, grid_mode))
        elif scipy_faults.in_values(image, source, out, order, mode, cval):
            job = Job(image, out, order, mode, cval, filters)
            self.server.mend_values(job.by_axis(zoom, shift, grid_mode))

    def geometric_transform(
        self, image: np.ndarray, mapping: None, points: np.ndarray | None, matrix: Any,
        offset: Any, out: np.ndarray, order: int, mode: int, cval: float, margin: int | None,
        arguments: None, keywords: None,
    ) -> None:  # fmt: skip
        filters, source = margin is None, image
        size = out.size + image.size // 8 if filters else out.size
        if size < (_FEW if order < 2 else _FEW_FOR_SPLINE) and choice.backend == "auto":
            self.small.calls += 1
        elif self.server.offer(Job(image, out, order, mode, cval, filters, points).by_matrix(matrix, offset)):
            return
        if filters:
            source, margin = self.scipy.filtered(image, order, mode, cval)
        self.native.geometric_transform(
            source, None, points, matrix, offset, out, order, mode, cval, margin, None, None
        )
        if self.takes_matrix and mode in _CUTS and scipy_faults.at_row_ends(image, out, matrix, offset):
            self.server.mend(Job(image, out, order, mode, cval, filters).by_matrix(matrix, offset))
        elif scipy_faults.in_values(image, source, out, order, mode, cval):
            job = Job(image, out, order, mode, cval, filters, points)
            self.server.mend_values(job.by_matrix(matrix, offset))

    def axes(self, rank: int) -> Iterable[int]:
        """List the axes that ``spline_filter`` has to filter one by one: none, if subpixel filters them."""
        variables = sys._getframe(1).f_locals
        image, mode = variables["input"], variables["mode"]
        if (image.size < _FEW and choice.backend == "auto") or mode not in MODES:
            self.small.calls += 1
            return range(rank)
        job = Job(image, variables["output"], variables["order"], MODES.index(mode), 0.0, True)
        return () if self.server.offer(job._replace(axes=tuple(range(rank)))) else range(rank)

    def planes(self, *ranges: Iterable[object]) -> Iterable[object]:
        """List the planes that ``rotate`` has to turn one by one: none, if they are turned here."""
        variables = sys._getframe(1).f_locals
        image, out, order, mode, cval, prefilter, axes, matrix, offset = map(variables.__getitem__, _ROTATION)
        is_plain = isinstance(order, (int, np.integer)) and 0 <= order <= 5 and mode in MODES
        if not (is_plain and axes[0] != axes[1] and matrix.shape == (2, 2) and out.dtype.kind != "c"):
            return itertools.product(*ranges)
        last = [*[axis for axis in range(out.ndim) if axis not in axes], *axes]
        mode, matrix, filters = MODES.index(mode), matrix.astype(np.float64), bool(prefilter and order > 1)
        job = Job(image.transpose(last), out.transpose(last), order, mode, cval, filters)
        job = job.by_matrix(matrix, offset)
        if self.server.offer(job, is_last_chance=not job.filters):
            return ()
        if job.filters:
            return itertools.product(*ranges)
        for plane in itertools.product(*map(range, job.out.shape[:-2])):  # One search for faults serves all.
            self.native.geometric_transform(
                job.image[plane], None, None, matrix, offset, job.out[plane], order, mode, cval, 0, None, None
            )
        if scipy_faults.in_values(image, image, out, order, mode, cval):
            self.server.mend(job)
        return ()
