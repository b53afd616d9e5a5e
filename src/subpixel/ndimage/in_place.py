"""Resampling from one array's memory straight into another's, whatever their dtypes and byte orders.

An operator returns a new array of its input's dtype. But the CPU kernels convert as they read and write, so
where nothing records the call, SciPy's ``output`` costs no copy of the input or of the result.
"""

import math
from collections.abc import Sequence

import numpy as np

from subpixel.core.layout import is_view
from subpixel.core.record import Step
from subpixel.core.taps import Sampler
from subpixel.cpu import program
from subpixel.ops.sample.record import SAMPLE, WARP

PIECE = 1 << 21  # elements of a temporary array, where the work can be cut up
_TOGETHER = 16  # channels that lie side by side are quicker in runs of this many


def sample(out: np.ndarray, image: np.ndarray, coordinates: np.ndarray, options: Sampler) -> None:
    """Fill ``out`` with ``image`` at ``coordinates``, which has an array like ``out`` for each axis."""
    target = _viewed(out, (1, 1, out.size)) if _is_written(out, image, options) else None
    if target is None and out.size > PIECE and len(out) > 1 and not options.is_filtered:
        for piece in _pieces(len(out), out.size):
            sample(out[piece], image, coordinates[:, piece], options)
        return
    result = _temporary(out, image, options).reshape(1, 1, -1) if target is None else target
    points = coordinates.reshape(1, image.ndim, -1).swapaxes(1, 2)
    _fill(Step.forward(SAMPLE, options, "cpu"), result, image[None, None], points, None)
    if target is None:
        _deliver(out, result.reshape(out.shape))


def warp(
    out: np.ndarray, image: np.ndarray, matrix: np.ndarray | None, axes: Sequence[int], options: Sampler
) -> None:
    """Fill ``out`` by resampling ``axes`` of ``image``. The other axes count as channels."""
    others = [axis for axis in range(out.ndim) if axis not in axes]
    order, (target, source) = [*others, *axes], _as_operands(out, image, axes, options)
    size = max(out.size, image.size)
    needs_copy = target is None or source is None
    if size > (PIECE if needs_copy else 4 * PIECE) and (needs_copy or options.is_filtered):
        for axis in sorted(others, key=lambda axis: -abs(image.strides[axis])):
            unit = _TOGETHER if abs(image.strides[axis]) == image.itemsize else 1
            if len(pieces := _pieces(out.shape[axis], size, unit)) > 1:
                for piece in pieces:
                    index = (*[slice(None)] * axis, piece)
                    warp(out[index], image[index], matrix, axes, options)
                return
    if target is None and out.size > PIECE and out.shape[axes[0]] > 1 and not options.is_filtered:
        first, *rest = options.origin or [0.0] * len(axes)
        for piece in _pieces(out.shape[axes[0]], out.size):
            moved = options._replace(origin=(first + piece.start, *rest))
            warp(out[(*[slice(None)] * axes[0], piece)], image, matrix, axes, moved)
        return

    if source is None:
        source = image.transpose(order).reshape(1, -1, *[image.shape[axis] for axis in axes])
    result = target
    if result is None:
        result = _temporary(out, image, options).reshape(1, source.shape[1], -1)
        if source.strides[1] == source.itemsize:  # channels stay last
            result = result.reshape(1, -1, source.shape[1]).swapaxes(1, 2)
    options = options._replace(size=tuple([out.shape[axis] for axis in axes]))
    _fill(Step.forward(WARP, options, "cpu"), result, source, None, matrix)
    if target is None:
        _deliver(out.transpose(order), result.reshape([out.shape[axis] for axis in order]))


def warp_program(
    out: np.ndarray, image: np.ndarray, axes: Sequence[int], options: Sampler
) -> program.Program | None:
    """Return the program that does as `warp` on the two arrays' addresses, or None if it needs a copy."""
    target, source = _as_operands(out, image, axes, options)
    if target is None or source is None:
        return None
    step = Step.forward(WARP, options, "cpu")
    return program.program_for(step, [target, None, None, None], [None, source, None, None])[0]


def _as_operands(
    out: np.ndarray, image: np.ndarray, axes: Sequence[int], options: Sampler
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """View both arrays as the kernels take them. Each is None if that needs a copy."""
    others = [axis for axis in range(out.ndim) if axis not in axes]
    order, channels = [*others, *axes], math.prod([out.shape[axis] for axis in others])
    target, source = out.transpose(order), image.transpose(order)
    return (
        _viewed(target, (1, channels, out.size // channels)) if _is_written(out, image, options) else None,
        _viewed(source, (1, channels, *source.shape[len(others) :])),
    )


def _pieces(length: int, size: int, unit: int = 1) -> list[slice]:
    """Cut an axis of an array that has ``size`` elements, at multiples of ``unit``."""
    step = max(PIECE * length // size // unit, 1) * unit
    return [slice(start, start + step) for start in range(0, length, step)]


def _viewed(array: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
    """Return a view of this shape, or None if that takes a copy."""
    return array.reshape(shape) if is_view(array.shape, array.strides, shape) else None


def _is_written(out: np.ndarray, image: np.ndarray, options: Sampler) -> bool:
    """Say whether the kernels write this dtype. They write booleans only as copies of booleans."""
    return out.dtype != bool or (image.dtype == bool and options.copies)


def _temporary(out: np.ndarray, image: np.ndarray, options: Sampler) -> np.ndarray:
    return np.empty(out.size, out.dtype if _is_written(out, image, options) else np.float64)


def _deliver(out: np.ndarray, result: np.ndarray) -> None:
    out[...] = result if result.dtype == out.dtype else is_true(result, 8)


def is_true(result: np.ndarray, itemsize: int) -> np.ndarray:
    """Turn a result into booleans. SciPy truncates, and so loses a 1 whose weights add up to just less."""
    return abs(result) >= 1 - (1e-9 if itemsize == 8 else 1e-5)


def _fill(
    step: Step, result: np.ndarray, image: np.ndarray, points: np.ndarray | None, matrix: np.ndarray | None
) -> None:
    if image.dtype == bool and result.dtype != bool:
        image = image.view(np.uint8)
    program.fill(step, [result, None, None, None], [None, image, points, matrix])
