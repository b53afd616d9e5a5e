"""Transposed convolution on the deformable engine, as the adjoint of a convolution with whole-pixel taps."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import deformable, isa, memory, threads, views
from subpixel.cpu.deformable.plan import Problem, convolution
from subpixel.cpu.program import Program
from subpixel.ops.conv_transpose.cpu.problem import MOST_BYTES, Strategy, even_size
from subpixel.ops.conv_transpose.record import ConvTranspose

_PLANNING = 300_000  # what Python takes in each call
_PIECE_BYTES = 4 << 20  # of the result's gradient, that are transposed at once for each thread
_TAP_BYTES = 8192  # the most that a worker needs for each tap, in tables and panels


class Deferred(Exception):
    """Leaves the pass to this module's functions. Raising it undoes the copies that others would need."""


class WindowsStrategy(Strategy):
    name = "windows"

    def declines(self) -> str | None:
        problem, target, groups = self.problem, isa.current(), self.problem.groups
        (channels, outputs, taps), lanes, size = problem.weight.shape, problem.lanes, problem.real.itemsize
        panel, padded = target.block_vectors * lanes, ceil_div(channels // groups, lanes) * lanes
        packed, rows = groups * ceil_div(outputs * taps, panel) * panel * padded, target.block_rows
        if (channels, outputs) == (groups, 1):
            packed, rows, padded = groups * taps, rows + taps, 1
        held = groups * (rows * padded + 2 * outputs)  # even the smallest tile has all the channels
        fits = max(taps * _TAP_BYTES, held * size, packed * size - 2 * problem.weight.nbytes) <= MOST_BYTES
        return None if fits else "its tables or packed weights would take too much memory"

    def cost(self) -> float:
        problem, lanes, groups = self.problem, self.problem.lanes, self.problem.groups
        (images, channels, pixels), (_, outputs, taps) = problem.input.shape, problem.weight.shape
        tap = groups * (outputs * ceil_div(channels // groups, lanes) * 1.05 + 25 + 4 * outputs / lanes)
        moved = sum(6 * x.size * max(lanes // x.shape[1], 1) for x in (problem.input, problem.result))
        return images * pixels * taps * tap + (moved + 12 * problem.weight.size) / lanes + _PLANNING

    def add_launches(self) -> None:
        raise Deferred  # so that `backward` can plan both gradients on one copy of the result's


def forward(
    program: Program, out: np.ndarray, input: np.ndarray, weight: np.ndarray, bias: np.ndarray | None,
    options: ConvTranspose,
) -> None:  # fmt: skip
    problem = _adjoint(out, input, weight, options)
    real = problem.real_type(input, weight, bias)
    arrays, gradients = deformable.Arrays(weight=program.flat(weight)), deformable.flattened(program, out)
    deformable.backward(program, problem, real, gradients, program.flat(input), arrays, bias)


def backward(
    program: Program, grads: Sequence[np.ndarray | None], grad: np.ndarray, input: np.ndarray,
    weight: np.ndarray, options: ConvTranspose,
) -> None:  # fmt: skip
    """Both gradients read ``grad`` channels-last. If it has to be transposed, that is done piece by piece."""
    d_input, d_weight = grads
    real = _adjoint(grad, input, weight, options).real_type(input, weight)
    pieces = list(_pieces(grad, input, weight, options, real))
    if len(pieces) == 1:
        return _backward(program, d_input, d_weight, grad, input, weight, options, real)
    total, part = (None, None) if d_weight is None else program.scratch((2, *weight.shape), real)
    for number, (inputs, results, cropped) in enumerate(pieces):
        destinations = None if d_input is None else d_input[inputs], part if number else total
        _backward(program, *destinations, grad[results], input[inputs], weight, cropped, real)
        if number and total is not None:
            program.call(_accumulate, total, part)
    if d_weight is not None and total is not None:
        program.call(views.sum_into, program.flat(d_weight), program.flat(total)[None])


@np.errstate(all="ignore")
def _accumulate(total: np.ndarray, part: np.ndarray | None) -> None:
    total += part


def _pieces(
    grad: np.ndarray, input: np.ndarray, weight: np.ndarray, options: ConvTranspose, real: np.dtype
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], ConvTranspose]]:
    """Yield the slices of a piece of the input and of the result that it reaches, and their options."""
    (images, _, n, _), (_, outputs, m, width), stride = input.shape, grad.shape, options.stride[0]
    top, span = options.padding[0], (weight.shape[2] - 1) * options.dilation[0] + 1
    most = max(threads.count() * _PIECE_BYTES // real.itemsize, 16 * weight.size)  # each packs the weights
    rows = max(most // (outputs * width * stride), ceil_div(4 * span, stride))
    if grad.dtype == real and (grad.strides[1] == real.itemsize or outputs == 1):
        rows = images * n
    together, rows = even_size(images, rows // n), even_size(n, rows)
    for image, first in itertools.product(range(0, images, together), range(0, n, rows)):
        start, batch = first * stride - top, (slice(image, image + together), slice(None))
        low = min(max(start, 0), m - 1)
        high = max(start + (rows - 1) * stride + span, low + 1)
        cropped = options._replace(padding=(low - start, *options.padding[1:]))
        yield (*batch, slice(first, first + rows)), (*batch, slice(low, high)), cropped


def _backward(
    program: Program, d_input: np.ndarray | None, d_weight: np.ndarray | None, grad: np.ndarray,
    input: np.ndarray, weight: np.ndarray, options: ConvTranspose, real: np.dtype,
) -> None:  # fmt: skip
    problem = _adjoint(grad, input, weight, options)
    with program.section():
        arrays = deformable.flattened(program, grad, None, None, weight)
        if not views.is_usable(arrays.image, real):
            images, channels, pixels = arrays.image.shape
            staged = program.scratch((images, pixels, channels), real)
            program.add(views.copying(arrays.image, memory.address(staged), real, threads.count()))
            arrays = arrays._replace(image=staged.transpose(0, 2, 1))
        if d_input is not None:
            with program.section():
                deformable.forward(program, problem, real, program.flat(d_input), arrays, None)
        if d_weight is not None:
            gradients = deformable.Arrays(weight=program.flat(d_weight))
            deformable.backward(program, problem, real, gradients, program.flat(input), arrays)


def _adjoint(out: np.ndarray, input: np.ndarray, weight: np.ndarray, options: ConvTranspose) -> Problem:
    window = tuple(options.stride), tuple(options.padding), tuple(options.dilation)
    return convolution(out.shape, weight.shape, input.shape[2:], *window, 1)
