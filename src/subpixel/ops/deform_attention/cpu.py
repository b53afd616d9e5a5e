"""Deformable attention on the deformable engine: heads are its groups and queries its pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core.borders import CLOSED
from subpixel.cpu import deformable, views
from subpixel.cpu.deformable.plan import Problem, Pyramid, extent
from subpixel.cpu.deformable.records import Traits
from subpixel.ops.deform_attention.record import check_levels


def forward(
    out: np.ndarray,
    value: np.ndarray,
    locations: np.ndarray,
    weights: np.ndarray,
    shapes: np.ndarray,
    options: Any,
    jet: bool = False,
) -> None:
    problem, real, arrays = _problem(value, locations, weights, shapes, jet, slopes=jet)
    deformable.forward(problem, real, out.swapaxes(1, 2), arrays, None)


def backward(
    grads: Sequence[Any],
    grad: np.ndarray,
    value: np.ndarray,
    locations: np.ndarray,
    weights: np.ndarray,
    shapes: np.ndarray,
    options: Any,
    jet: bool = False,
) -> None:
    problem, real, arrays = _problem(value, locations, weights, shapes, jet, slopes=True)
    deformable.backward(problem, real, _arrays(*grads), grad.swapaxes(1, 2), arrays)


def _arrays(*arrays: np.ndarray | None) -> deformable.Arrays:
    """Merge the axes from the heads on into channels, and put those before the pixels."""
    return deformable.Arrays(
        *[
            None if array is None else array.reshape(*array.shape[:-inner], -1).swapaxes(-1, -2)
            for array, inner in zip(arrays, (2, 4, 3), strict=True)
        ]
    )


def _problem(
    value: np.ndarray, locations: np.ndarray, weights: np.ndarray, shapes: np.ndarray, jet: bool, slopes: bool
) -> tuple[Problem, np.dtype, deformable.Arrays]:
    images, length, heads, width = value.shape
    levels = shapes.tolist()
    check_levels(levels, length)  # a traced call could not read them
    taps = Pyramid(tuple(map(tuple, levels)), locations.shape[4])
    arrays = _arrays(value, locations, weights)
    problem = Problem(
        Traits("sum", 4), images, heads * width, length, (1, locations.shape[1]), (0, 0), taps,
        groups=heads, filters=heads * width, terms=deformable.mask_terms(weights, jet), x_first=True,
        border=CLOSED.for_kernels(slopes),
    )  # fmt: skip
    return problem, views.real_type(arrays, extent(problem)), arrays
