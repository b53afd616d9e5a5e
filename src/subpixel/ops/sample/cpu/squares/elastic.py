"""Warp one picture by a program that takes its size as a parameter."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from subpixel.core import cache
from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.cpu import memory
from subpixel.cpu.program import Program
from subpixel.ops.sample.cpu.squares import picture_plan

Warper = Callable[[Sequence[Array]], Array | None]
Launcher = tuple[Program, Sequence[int], Sequence[int]]


def for_any_size(call: Call, arrays: Sequence[Array], result: Array) -> Warper | None:
    """Return a function that repeats a call for another picture and matrix, or gives None if it cannot."""
    adapter: Any = call.framework
    if len(arrays) != 2 or getattr(result, "requires_grad", False):
        return None
    dtype, matrix = adapter.plain_values(arrays[0]).dtype, adapter.plain_values(arrays[1])
    if not matrix.dtype.isnative:
        return None
    bare, address, empty = call._replace(arrays=()), adapter.address, adapter.empty_like
    layout, channels = (matrix.shape[-2:], matrix.strides[-2:], matrix.dtype), channels_of(call, result.shape)
    byte_strides, options = adapter.byte_strides, call.options

    @functools.lru_cache(16)
    def prepare(shape: Sequence[int], strides: Sequence[int]) -> Launcher | None:
        return launcher(bare, dtype, layout, shape, strides) if channels_of(bare, shape) == channels else None

    def warp(arrays: Sequence[Array]) -> Array | None:
        image, matrix = arrays
        if not (found := prepare(image.shape, byte_strides(image))):
            return None
        program, lengths, shape = found
        program.run([address(out := empty(image, shape)), address(image), *lengths, address(matrix)], options)
        return out

    return warp if prepare(arrays[0].shape, byte_strides(arrays[0])) else None


def channels_of(call: Call, shape: Sequence[int]) -> Sequence[int]:
    """Return the part of a picture's shape that counts its channels, which may be empty."""
    return shape[2:] if call.nhwc else shape[:-2]


def launcher(
    call: Call, dtype: np.dtype, matrix: tuple[Any, ...], shape: Sequence[int], strides: Sequence[int]
) -> Launcher | None:
    """Return the program for a picture of this layout, its lengths, and the shape of its result.

    The program takes the addresses of the result and the picture, those lengths, and the address of a matrix.
    ``matrix`` gives that one's shape, strides and dtype.
    """
    options, channels = call.options, channels_of(call, shape)
    if not channels:
        shape, strides = (1, *shape), (0, *strides)
    elif call.nhwc:
        shape, strides = (shape[2], *shape[:2]), (strides[2], *strides[:2])
    size = shape[1:] if call.elastic == "same size" else options.size
    form = picture_plan.form_of(shape, strides, dtype, size, options)
    if not form or (form.planes if call.nhwc else form.channels) > 1:
        return None
    workers = picture_plan.workers(form, options, size[0] * size[1])
    examples = call.operator.without_numbers(options)
    key = launcher, form, examples[2:], matrix, workers
    if (program := cache.get(key)) is None:
        program = Program()
        target, source, *others = (program.number() for _ in range(8))
        lengths = picture_plan.Lengths._make([source, 0, *others, target])
        matrices = memory.borrowed(program.number(), matrix[0], matrix[2], matrix[1])[None]
        picture_plan.add_launch(program, form, lengths, matrices, examples, 1, workers)
        cache.put(key, program)
    return program, (*strides[:2], *shape[1:], *size), (*size, *channels) if call.nhwc else (*channels, *size)
