"""Deformable convolution on the CPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.cpu import deformable, memory, views, work
from subpixel.cpu.deformable.plan import Problem, convolution
from subpixel.ops.deform_conv.record import BORDERS, DeformConv

_MOST_REPEATS = 8


def forward(
    out: np.ndarray,
    input: np.ndarray,
    offset: np.ndarray,
    mask: Any,
    weight: np.ndarray,
    bias: Any,
    options: DeformConv,
    jet: bool = False,
) -> work.Done:
    input, rank = _repeated(input, _multiplier(input, weight)), input.ndim - 2
    arrays = deformable.flattened(input, offset, mask, weight, rank=rank)
    terms = deformable.mask_terms(mask, jet)
    problem, reach = _problem(input, offset, weight, terms, options, slopes=jet)
    real = views.real_type((*arrays, bias), reach)
    return deformable.forward(problem, real, views.flat(out, rank), arrays, bias)


def backward(
    grads: Sequence[Any],
    grad: np.ndarray,
    input: np.ndarray,
    offset: np.ndarray,
    mask: Any,
    weight: np.ndarray,
    options: DeformConv,
    jet: bool = False,
) -> list[work.Done] | None:
    multiplier, d_input = _multiplier(input, weight), grads[0]
    input, rank = _repeated(input, multiplier), input.ndim - 2
    arrays = deformable.flattened(input, offset, mask, weight, rank=rank)
    problem, reach = _problem(input, offset, weight, deformable.mask_terms(mask, jet), options, slopes=True)
    real, destinations = views.real_type(arrays, reach), deformable.flattened(*grads, rank=rank)
    if multiplier == 1 or d_input is None:
        return [deformable.backward(problem, real, destinations, views.flat(grad, rank), arrays)]
    repeated = memory.empty(arrays.image.shape, real)
    deformable.backward(problem, real, destinations._replace(image=repeated), views.flat(grad, rank), arrays)
    views.sum_into(
        destinations.image,
        repeated.reshape(len(input), -1, multiplier, repeated.shape[2]).transpose(2, 0, 1, 3),
    )
    return None


def _multiplier(input: np.ndarray, weight: np.ndarray) -> int:
    """With a few outputs for each single channel, repeating the channels makes a depthwise convolution."""
    multiplier = weight.shape[0] // input.shape[1]
    return multiplier if weight.shape[1] == 1 and multiplier <= _MOST_REPEATS else 1


def _repeated(input: np.ndarray, multiplier: int) -> np.ndarray:
    return input if multiplier == 1 else input.repeat(multiplier, 1)


def _problem(
    input: np.ndarray, offset: np.ndarray, weight: np.ndarray, terms: int, options: DeformConv, slopes: bool
) -> tuple[Problem, float]:
    border = BORDERS[options.convention].for_kernels(slopes)
    window = tuple(options.stride), tuple(options.padding), tuple(options.dilation)
    rank = input.ndim - 2
    groups = offset.shape[1] // (rank * math.prod(weight.shape[2:]))
    return convolution(input.shape, weight.shape, offset.shape[2:], *window, 2**rank, groups, terms, border)
