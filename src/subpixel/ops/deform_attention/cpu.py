"""Deformable attention on the deformable engine: heads are its groups and queries its pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core.borders import CLOSED
from subpixel.cpu import deformable
from subpixel.cpu.deformable.plan import Problem, Pyramid
from subpixel.cpu.deformable.records import Traits
from subpixel.cpu.program import Program
from subpixel.ops.deform_attention.record import check_levels

Levels = tuple[tuple[int, int], ...]


def forward(
    program: Program,
    out: np.ndarray,
    value: np.ndarray,
    locations: np.ndarray,
    weights: np.ndarray,
    shapes: np.ndarray,
    options: Any,
    jet: bool = False,
) -> None:
    arrays = _arrays(program, value, locations, weights)

    def plan(branch: Program, levels: Levels) -> None:
        problem = _problem(value, locations, deformable.mask_terms(weights, jet), levels, slopes=jet)
        deformable.forward(branch, problem, problem.real_type(*arrays), out.swapaxes(1, 2), arrays, None)

    program.branch(_levels, shapes, plan)


def backward(
    program: Program,
    grads: Sequence[Any],
    grad: np.ndarray,
    value: np.ndarray,
    locations: np.ndarray,
    weights: np.ndarray,
    shapes: np.ndarray,
    options: Any,
    jet: bool = False,
) -> None:
    arrays, gradients = _arrays(program, value, locations, weights), _arrays(program, *grads)

    def plan(branch: Program, levels: Levels) -> None:
        problem = _problem(value, locations, deformable.mask_terms(weights, jet), levels, slopes=True)
        deformable.backward(
            branch, problem, problem.real_type(*arrays), gradients, grad.swapaxes(1, 2), arrays
        )

    program.branch(_levels, shapes, plan)


def _levels(shapes: np.ndarray) -> Levels:
    return tuple(map(tuple, shapes.tolist()))


def _arrays(program: Program, *arrays: np.ndarray | None) -> deformable.Arrays:
    """Merge the axes from the heads on into channels, and put those before the pixels."""
    return deformable.Arrays(
        *[
            None if array is None else program.flat(array, -inner).swapaxes(-1, -2)
            for array, inner in zip(arrays, (2, 4, 3), strict=True)
        ]
    )


def _problem(value: np.ndarray, locations: np.ndarray, terms: int, levels: Levels, slopes: bool) -> Problem:
    images, length, heads, width = value.shape
    check_levels(levels, length)  # a traced call could not read them
    return Problem(
        Traits("sum", 4), images, heads * width, length, (1, locations.shape[1]), (0, 0),
        Pyramid(levels, locations.shape[4]), groups=heads, filters=heads * width, terms=terms, x_first=True,
        border=CLOSED.for_kernels(slopes),
    )  # fmt: skip
