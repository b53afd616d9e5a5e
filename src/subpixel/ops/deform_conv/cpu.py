"""Deformable convolution on the CPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core.program import assign
from subpixel.cpu import deformable, views
from subpixel.cpu.deformable.plan import Problem, convolution
from subpixel.cpu.program import Program
from subpixel.ops.deform_conv.record import BORDERS, DeformConv

_MOST_REPEATS = 8


def forward(
    program: Program,
    out: np.ndarray,
    input: np.ndarray,
    offset: np.ndarray,
    mask: Any,
    weight: np.ndarray,
    bias: Any,
    options: DeformConv,
    jet: bool = False,
) -> None:
    input, rank = _repeated(program, input, _multiplier(input, weight)), input.ndim - 2
    arrays = deformable.flattened(program, input, offset, mask, weight, rank=rank)
    problem = _problem(input, offset, weight, deformable.mask_terms(mask, jet), options, slopes=jet)
    deformable.forward(program, problem, problem.real_type(*arrays, bias), program.flat(out), arrays, bias)


def backward(
    program: Program,
    grads: Sequence[Any],
    grad: np.ndarray,
    input: np.ndarray,
    offset: np.ndarray,
    mask: Any,
    weight: np.ndarray,
    options: DeformConv,
    jet: bool = False,
) -> None:
    multiplier, d_input = _multiplier(input, weight), grads[0]
    input, rank = _repeated(program, input, multiplier), input.ndim - 2
    arrays = deformable.flattened(program, input, offset, mask, weight, rank=rank)
    problem = _problem(input, offset, weight, deformable.mask_terms(mask, jet), options, slopes=True)
    real, destinations = problem.real_type(*arrays), deformable.flattened(program, *grads, rank=rank)
    if multiplier == 1 or d_input is None:
        return deformable.backward(program, problem, real, destinations, program.flat(grad), arrays)
    repeated = program.scratch(arrays.image.shape, real)
    deformable.backward(
        program, problem, real, destinations._replace(image=repeated), program.flat(grad), arrays
    )
    parts = repeated.reshape(len(input), -1, multiplier, repeated.shape[2]).transpose(2, 0, 1, 3)
    program.call(views.sum_into, destinations.image, parts)


def _multiplier(input: np.ndarray, weight: np.ndarray) -> int:
    """With a few outputs for each single channel, repeating the channels makes a depthwise convolution."""
    multiplier = weight.shape[0] // input.shape[1]
    return multiplier if weight.shape[1] == 1 and multiplier <= _MOST_REPEATS else 1


def _repeated(program: Program, input: np.ndarray, multiplier: int) -> np.ndarray:
    if multiplier == 1:
        return input
    images, channels, *size = input.shape
    repeated = program.scratch((images, channels, multiplier, *size), input.dtype)
    program.call(assign, repeated, input[:, :, None])
    return program.flat(repeated, 1, 2)


def _problem(
    input: np.ndarray, offset: np.ndarray, weight: np.ndarray, terms: int, options: DeformConv, slopes: bool
) -> Problem:
    border = BORDERS[options.convention].for_kernels(slopes)
    window = tuple(options.stride), tuple(options.padding), tuple(options.dilation)
    rank = input.ndim - 2
    groups = offset.shape[1] // (rank * math.prod(weight.shape[2:]))
    return convolution(input.shape, weight.shape, offset.shape[2:], *window, 2**rank, groups, terms, border)
