"""Deformable aggregation on the deformable engine: samples are summed with no weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core.cache import cached
from subpixel.cpu import deformable, views, work
from subpixel.cpu.deformable.plan import Problem, Window, extent
from subpixel.cpu.deformable.records import Traits
from subpixel.ops.deform_aggregate.record import DeformAggregate


def forward(
    out: np.ndarray,
    input: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray,
    options: DeformAggregate,
    jet: bool = False,
) -> work.Done:
    problem, real, arrays = _problem(input, offset, mask, options, jet)
    return deformable.forward(problem, real, views.flat(out), arrays, None)


def backward(
    grads: Sequence[Any],
    grad: np.ndarray,
    input: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray,
    options: DeformAggregate,
    jet: bool = False,
) -> list[work.Done]:
    problem, real, arrays = _problem(input, offset, mask, options, jet)
    return [deformable.backward(problem, real, deformable.flattened(*grads), views.flat(grad), arrays)]


def _problem(
    input: np.ndarray, offset: np.ndarray, mask: np.ndarray, options: DeformAggregate, jet: bool
) -> tuple[Problem, np.dtype, deformable.Arrays]:
    arrays = deformable.flattened(input, offset, mask)
    problem, reach = _aggregation(input.shape, offset.shape, deformable.mask_terms(mask, jet), options)
    return problem, views.real_type(arrays, reach), arrays


@cached
def _aggregation(
    image: tuple[int, ...], offset: tuple[int, ...], terms: int, options: DeformAggregate
) -> tuple[Problem, float]:
    (images, channels, height, width), (rows, columns) = image, options.kernel_size
    (dy, dx), middle = options.dilation, columns // 2 * rows + rows // 2
    taps = Window(
        (height, width), (rows, columns), (dy, dx), tuple(options.padding[::2]),
        (dy * (rows - 1) // 2, dx * (columns - 1) // 2), options.offset_scale,
        by_columns=True, skipped=(middle,) * options.remove_center,
    )  # fmt: skip
    problem = Problem(
        Traits("sum", 4), images, channels, height * width, offset[2:],
        tuple(options.stride), taps, groups=offset[1] // (2 * taps.number),
        filters=channels, terms=terms, x_first=True,
    )  # fmt: skip
    return problem, extent(problem)
