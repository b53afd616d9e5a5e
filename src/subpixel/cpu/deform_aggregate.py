"""Deformable aggregation on the sampling engine: samples are summed with no weights."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.cpu import sampling, views, work
from subpixel.cpu.records import Traits
from subpixel.cpu.sampling_plan import Problem, Tap, extent
from subpixel.geometry.options import DeformAggregate
from subpixel.geometry.window import aggregate_taps


def forward(
    out: np.ndarray, input: np.ndarray, offset: np.ndarray, mask: np.ndarray, options: DeformAggregate
) -> work.Done:
    problem, real, arrays = _problem(input, offset, mask, options)
    return sampling.forward(problem, real, views.flat(out), arrays, None)


def backward(
    grads: Sequence[Any],
    grad: np.ndarray,
    input: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray,
    options: DeformAggregate,
) -> None:
    problem, real, arrays = _problem(input, offset, mask, options)
    sampling.backward(problem, real, sampling.flattened(*grads), views.flat(grad), arrays)


def _problem(
    input: np.ndarray, offset: np.ndarray, mask: np.ndarray, options: DeformAggregate
) -> tuple[Problem, np.dtype, sampling.Arrays]:
    arrays = sampling.flattened(input, offset, mask)
    hashable = DeformAggregate._make([*map(tuple, options[:4]), *options[4:]])
    problem, reach = _aggregation(input.shape, offset.shape, sampling.mask_terms(arrays.mask), hashable)
    return problem, views.real_type(arrays, reach), arrays


@functools.lru_cache(maxsize=256)
def _aggregation(
    image: tuple[int, ...], offset: tuple[int, ...], terms: int, options: DeformAggregate
) -> tuple[Problem, float]:
    (images, channels, height, width), scale = image, options.offset_scale
    taps = tuple(Tap(y, x, scale, scale, height, width) for y, x in aggregate_taps(options))
    problem = Problem(
        Traits("sum", 4), images, channels, height * width, offset[2], offset[3],
        (options.stride[0], options.stride[1]), taps, groups=offset[1] // (2 * len(taps)),
        filters=channels, terms=terms, x_first=True,
    )  # fmt: skip
    return problem, extent(problem)
