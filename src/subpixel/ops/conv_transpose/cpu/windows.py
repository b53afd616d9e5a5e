"""Transposed convolution on the sampling engine, as the adjoint of a convolution with whole-pixel taps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.cpu import memory, sampling, threads, views, work
from subpixel.cpu.sampling_plan import Problem, convolution
from subpixel.ops.conv_transpose.cpu import problem as call
from subpixel.ops.conv_transpose.record import ConvTranspose

_PLANNING = 300_000  # what Python takes in each call


def cost(problem: call.Problem) -> float:
    """Roughly, in multiplications of vectors."""
    (images, channels, pixels), (_, outputs, taps) = problem.input.shape, problem.weight.shape
    lanes, groups = problem.lanes, problem.groups
    tap = groups * (outputs * call.ceil(channels // groups, lanes) * 1.05 + 25 + 4 * outputs / lanes)
    moved = 6 * (problem.input.size + problem.result.size) + 12 * problem.weight.size
    return images * pixels * taps * tap + moved / lanes + _PLANNING


def forward(
    out: np.ndarray, input: np.ndarray, weight: np.ndarray, bias: Any, options: ConvTranspose
) -> None:
    problem, reach = _adjoint(out, input, weight, options)
    real = views.real_type((input, weight, bias), reach)
    arrays = sampling.Arrays(weight=views.flat(weight))
    sampling.backward(problem, real, sampling.flattened(out), views.flat(input), arrays, bias)


def backward(
    grads: Sequence[Any], grad: np.ndarray, input: np.ndarray, weight: np.ndarray, options: ConvTranspose
) -> None:
    problem, reach = _adjoint(grad, input, weight, options)
    real = views.real_type((input, weight), reach)
    arrays = sampling.flattened(grad, None, None, weight)
    with memory.scratch() as scratch:
        if not views.is_usable(arrays.image, real):  # both gradients read it: transpose it once
            images, channels, pixels = arrays.image.shape
            staged = scratch.array((images, pixels, channels), real)
            work.run(views.copying(arrays.image, memory.address(staged), real, threads.count()))
            arrays = arrays._replace(image=staged.transpose(0, 2, 1))
        if grads[0] is not None:
            sampling.forward(problem, real, views.flat(grads[0]), arrays, None)
        if grads[1] is not None:
            destinations = sampling.Arrays(weight=views.flat(grads[1]))
            sampling.backward(problem, real, destinations, views.flat(input), arrays)


def _adjoint(
    out: np.ndarray, input: np.ndarray, weight: np.ndarray, options: ConvTranspose
) -> tuple[Problem, float]:
    window = tuple(options.stride), tuple(options.padding), tuple(options.dilation)
    return convolution(out.shape, weight.shape, input.shape[2:], *window, 1)
