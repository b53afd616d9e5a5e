"""PyTorch's own resizing kernels, where they give our values and our gradients. Needs no Triton."""

import math
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from subpixel.core.cache import cached
from subpixel.ops.resize.axes import ResizedAxis, output_shape, resized_axes
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import axis_taps, keeps_flat

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}  # by rank. Its bicubic kernel is far slower than ours
MAX_ELEMENTS = 2**30  # several of the kernels index with 32 bits
MAX_LENGTH = 65535  # and some have a block for each row, on the second axis of the grid
SHORT_AXIS = 512  # up to here, a position computed in float32 is within 2⁻¹⁴ of a pixel


def serves(input: Tensor, options: Resize) -> bool:
    return input.is_cuda and agrees(input, options)


def agrees(input: Tensor, options: Resize) -> bool:
    """Say whether PyTorch's kernel gives our values and gradients."""
    if not all(isinstance(length, int) for length in (*input.shape, *options.sizes)):  # symbolic
        return False
    if options.mode == "nearest":  # its backward pass gathers in float32, and so is repeatable
        suitable = input.dtype in (*FLOATS, torch.uint8)
    else:  # these add their gradients with atomics, in the dtype of the input
        in_halves = input.dtype in HALVES and torch.is_grad_enabled()
        suitable = input.dtype in FLOATS and not (in_halves or torch.are_deterministic_algorithms_enabled())
    suitable = suitable and not keeps_flat(options, input.itemsize)
    return suitable and _call(tuple(input.shape), options) is not None


def forward(input: Tensor, options: Resize) -> Tensor:
    size, mode, aligned = _call(tuple(input.shape), options)  # type: ignore[misc]
    return torch.nn.functional.interpolate(input, size, mode=mode, align_corners=aligned)


@cached
def _call(shape: tuple[int, ...], options: Resize) -> tuple[tuple[int, ...], str, bool | None] | None:
    """Return the size, mode and ``align_corners`` with which PyTorch places its samples as we do."""
    result = output_shape(shape, options)
    if not 3 <= len(shape) <= 5 or min(options.axes) < 2 or result == shape:
        return None
    if not all(0 < math.prod(x) <= MAX_ELEMENTS and max(x[2:]) <= MAX_LENGTH for x in (shape, result)):
        return None
    if options.mode == "nearest":
        return (result[2:], "nearest", None) if _repeats_pixels(shape, options) else None
    if options.mode != "linear" or options.antialias or options.exclude_outside:
        return None
    aligned = options.coordinate_transformation_mode == "align_corners"
    if all(_placed_alike(axis, aligned) for axis in resized_axes(shape, options)):
        return result[2:], LINEAR[len(shape)], aligned
    return None


def _repeats_pixels(shape: tuple[int, ...], options: Resize) -> bool:
    """Say whether every pixel is repeated a power of two times on each axis.

    At other ratios PyTorch rounds its forward and backward indices apart, and the gradient can go
    to pixels that were never read.
    """
    return all(
        table.m % table.n == 0
        and (table.m // table.n).bit_count() == 1
        and np.array_equal(table.index, np.arange(table.m) // (table.m // table.n))
        for table in axis_taps(shape, options)
    )


def _placed_alike(axis: ResizedAxis, aligned: bool) -> bool:
    if aligned:
        step, origin = Fraction(axis.n - 1, axis.m - 1) if axis.m > 1 else Fraction(0), Fraction(0)
    else:
        step = Fraction(axis.n, axis.m)
        origin = (step - 1) / 2
    exact_in_float32 = step.denominator.bit_count() == 1 and axis.n * step.denominator <= 2**22
    return (axis.origin, axis.step) == (origin, step) and (axis.n <= SHORT_AXIS or exact_in_float32)
