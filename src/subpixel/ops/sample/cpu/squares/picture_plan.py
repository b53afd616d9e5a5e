"""Plan the warping of pictures by a matrix."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from subpixel.core import taps
from subpixel.core.program import ceil_div
from subpixel.core.taps import Sampler
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.sample.cpu import bits, plan
from subpixel.ops.sample.cpu.records import PLANE
from subpixel.ops.sample.cpu.squares.records import PictureBuffers, Pictures, PictureTraits

_BYTES = 1 << 30  # of a plane, so that offsets fit 32 bits
_LARGEST_FILL = 2.0**100


class Form(NamedTuple):
    """Holds all that a launch depends on, but for the options and the ``Lengths``."""

    dtype: np.dtype
    planes: int
    channels: int  # of a pixel of a plane


class Lengths(NamedTuple):
    """These are the first fields of ``Pictures``."""

    source: int
    source_item: int
    source_plane: int
    source_row: int
    height: int
    width: int
    new_height: int
    new_width: int
    target: int


def form_of(
    shape: Sequence[int], strides: Sequence[int], dtype: np.dtype, new_size: Sequence[int], options: Sampler
) -> Form | None:
    """Return the form of a picture of (C, H, W), or None if these kernels do not serve it."""
    (channels, height, width), (channel, row, pixel), size = shape, strides, dtype.itemsize
    if options.like not in ("", "fills") or options.border not in ("constant", "clamp"):
        return None
    if options.mode == "linear":  # Its positions are in float32.
        is_served = dtype == np.uint8 and max(height, width, *new_size) <= taps.FINE
        is_served = is_served and all(map(math.isfinite, options.fills))
    else:
        is_served = options.mode == "nearest" and dtype.isnative
    is_planar = channels == 1 or pixel == size
    form = Form(dtype, channels, 1) if is_planar else Form(dtype, 1, channels)
    is_laid_out = pixel == form.channels * size <= 4 and (is_planar or channel == size)
    fits = (
        min(height, width) > 1
        and width * pixel <= row <= _BYTES // height
        and 0 < channels * math.prod(new_size) < 2**40
    )
    return form if is_served and is_laid_out and fits and not any((*options.orders, *options.start)) else None


def workers(form: Form, options: Sampler, pixels: int) -> int:
    effort = pixels * form.planes * (2 + form.channels * (options.mode != "nearest"))
    return views.workers(threads.count(), effort)


def plan_pictures(
    program: Program, out: np.ndarray, image: np.ndarray, matrix: np.ndarray | None, options: Sampler
) -> bool:
    """Return False, and plan nothing, if these kernels do not serve."""
    counts = len(image), 1 if matrix is None else len(matrix)
    if image.ndim != 4 or not {*counts} <= {1, len(out)} or out.dtype != image.dtype:
        return False
    form = form_of(image.shape[1:], image.strides[1:], image.dtype, options.size, options)
    if not (form and (out if form.channels == 1 else np.moveaxis(out, 1, -1)).flags.c_contiguous):
        return False
    matrix = plan.listed_matrix(program, options) if matrix is None else matrix
    lengths = Lengths(
        source=memory.address(image), source_item=image.strides[0] * (len(image) > 1),
        source_plane=image.strides[1], source_row=image.strides[2], height=image.shape[2],
        width=image.shape[3], new_height=options.size[0], new_width=options.size[1],
        target=memory.address(out),
    )  # fmt: skip
    pixels = len(out) * math.prod(options.size)
    add_launch(program, form, lengths, matrix, options, len(out), workers(form, options, pixels))
    return True


def add_launch(
    program: Program,
    form: Form,
    lengths: Lengths,
    matrix: np.ndarray,
    options: Sampler,
    items: int,
    workers: int,
) -> None:
    is_nearest, own = options.mode == "nearest", work.Private()
    real, bands = views.FLOAT64 if is_nearest else views.FLOAT32, ceil_div(4 * workers - 3, items)
    job = Pictures(
        *lengths, planes=form.planes, pixel_bytes=form.channels * form.dtype.itemsize,
        matrix=views.view(matrix, real)._replace(image=matrix.strides[0] * (len(matrix) > 1)),
        is_projective=matrix.shape[1] == 3, is_blank=options.border == "constant",
        fills=plan.constants(program, options, functools.partial(_fills, form)), bands=bands,
    )  # fmt: skip
    buffers = PictureBuffers(own.take(72), own.take(8 * PLANE), own.take(4 * PLANE), own.take(64))
    kernel, traits = ("pick", None) if is_nearest else ("blend", PictureTraits(form.channels))
    name, tasks = f"{__package__}.pictures:{kernel}", items * bands
    program.note("The pixels have at most four bytes, so each is one load.")
    program.add(
        work.prepare(name, real, tasks, (job, buffers), workers=workers, private=own.size, traits=traits)
    )


def _fills(form: Form, options: Sampler) -> np.ndarray:
    """Return ``Pictures.fills``."""
    count, table = form.planes * form.channels, np.zeros((form.planes, 4), np.float32)
    fills = [*options.fills] * (count // len(options.fills))
    if options.mode != "nearest":
        table[:, : form.channels] = np.clip(fills, -_LARGEST_FILL, _LARGEST_FILL).reshape(form.planes, -1)
        return table
    for word, numbers in enumerate((fills, [math.nan] * count)):
        pixels = bits.held(form.dtype, numbers).view(np.uint8).reshape(form.planes, -1)
        table.view(np.uint8)[:, 4 * word :][:, : pixels.shape[1]] = pixels
    return table
