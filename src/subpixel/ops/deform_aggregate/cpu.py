"""Deformable aggregation on the deformable engine: samples are summed with no weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.cpu import deformable
from subpixel.cpu.deformable.plan import Problem, Window
from subpixel.cpu.deformable.records import Traits
from subpixel.cpu.program import Program
from subpixel.ops.deform_aggregate.record import DeformAggregate


def forward(
    program: Program,
    out: np.ndarray,
    input: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray,
    options: DeformAggregate,
    jet: bool = False,
) -> None:
    arrays = deformable.flattened(program, input, offset, mask)
    problem = _problem(input.shape, offset.shape, deformable.mask_terms(mask, jet), options)
    deformable.forward(program, problem, problem.real_type(*arrays), program.flat(out), arrays, None)


def backward(
    program: Program,
    grads: Sequence[Any],
    grad: np.ndarray,
    input: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray,
    options: DeformAggregate,
    jet: bool = False,
) -> None:
    arrays = deformable.flattened(program, input, offset, mask)
    gradients = deformable.flattened(program, *grads)
    problem = _problem(input.shape, offset.shape, deformable.mask_terms(mask, jet), options)
    deformable.backward(program, problem, problem.real_type(*arrays), gradients, program.flat(grad), arrays)


def _problem(
    image: tuple[int, ...], offset: tuple[int, ...], terms: int, options: DeformAggregate
) -> Problem:
    (images, channels, height, width), (rows, columns) = image, options.kernel_size
    (dy, dx), middle = options.dilation, columns // 2 * rows + rows // 2
    taps = Window(
        (height, width), (rows, columns), (dy, dx), tuple(options.padding[::2]),
        (dy * (rows - 1) // 2, dx * (columns - 1) // 2), options.offset_scale,
        by_columns=True, skipped=(middle,) * options.remove_center,
    )  # fmt: skip
    return Problem(
        Traits("sum", 4), images, channels, height * width, offset[2:],
        tuple(options.stride), taps, groups=offset[1] // (2 * taps.number),
        filters=channels, terms=terms, x_first=True,
    )  # fmt: skip
