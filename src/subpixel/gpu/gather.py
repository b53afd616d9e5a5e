"""Weighted sums of samples, with no matrix product: aggregation, attention and depthwise convolution."""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined"

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from subpixel.gpu import buffers, plans
from subpixel.gpu.launch import device_function, kernel, launch, plain
from subpixel.gpu.sampling import (
    Plane,
    add_dots,
    locate,
    no_dots,
    plain_slopes,
    plain_taps,
    store_slopes,
    tile_rows,
    whole_image,
)
from subpixel.gpu.scatter import Sink, accumulate, scatter
from subpixel.gpu.taps import Slopes, Taps
from subpixel.gpu.tiles import Layout, blend, gather, store_tile


class Source(NamedTuple):
    """What is sampled."""

    image: Tensor  # packed, with one run of channels a group
    run: int
    vectors: int  # of a run
    shapes: Tensor  # the (height, width) of each level of a pyramid
    levels: int
    pyramid: bool


class Extra(NamedTuple):
    """A tensor that only depthwise convolution has."""

    data: Tensor
    present: bool


def forward(
    out: Tensor,
    image: Tensor,
    taps: Taps,
    dtype: torch.dtype,
    *,
    scale: float = 1.0,
    shapes: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    """Fill the (N, C, H, W) ``out`` from ``image``, viewed as (N, ..., groups, run).

    ``scale`` multiplies offsets, unless there are the ``shapes`` of a pyramid. ``weight`` is viewed
    as (taps, ..., groups, run).
    """
    plan = plans.gather_forward(image.shape[0], taps.window.pixels, *image.shape[-2:])
    source, weights = _source(image, dtype, shapes), _weights(weight, taps, dtype)
    biases = _extra(None if bias is None else bias.to(buffers.sum_dtype(dtype)).contiguous(), taps)
    with buffers.written_as(out, dtype) as result:
        launch(_forward, plan, result, buffers.layout_of(result), source, weights, biases, taps, scale)


def backward(
    d_image: Tensor | None,
    slopes: Slopes,
    grad: Tensor,
    image: Tensor,
    taps: Taps,
    dtype: torch.dtype,
    *,
    scale: float = 1.0,
    shapes: Tensor | None = None,
    weight: Tensor | None = None,
    d_weight: Tensor | None = None,
) -> None:
    """Fill the gradients, which are viewed as `forward` views their arguments; ``grad`` as the image."""
    groups = image.shape[-2]
    plan = plans.gather_backward(image.shape[0], taps.window.pixels, groups)
    source, weights, grad = (
        _source(image, dtype, shapes),
        _weights(weight, taps, dtype),
        buffers.pack(grad, dtype),
    )
    partial = None
    if d_weight is not None:  # one for each tile of pixels, summed below in a fixed order
        partial = weights.data.new_empty((plan.programs // groups, *weights.data.shape))

    def run(sink: Sink) -> None:
        launch(_backward, plan, grad, source, weights, sink, slopes, _extra(partial, taps), taps, scale)

    accumulate(d_image, dtype, grad.device, run)
    if d_weight is not None and partial is not None:
        d_weight.copy_(buffers.unpadded(partial.sum(0), d_weight))


def _source(image: Tensor, dtype: torch.dtype, shapes: Tensor | None) -> Source:
    run = image.shape[-1]
    levels = image.new_empty((1, 2), dtype=torch.int64) if shapes is None else shapes
    vectors = plans.blocks(run, buffers.vector(dtype))
    return Source(buffers.pack(image, dtype), run, vectors, levels, len(levels), shapes is not None)


def _weights(weight: Tensor | None, taps: Taps, dtype: torch.dtype) -> Extra:
    return _extra(None if weight is None else buffers.pack(weight, dtype).to(buffers.sum_dtype(dtype)), taps)


def _extra(tensor: Tensor | None, taps: Taps) -> Extra:
    return Extra(taps.offset.data, False) if tensor is None else Extra(tensor, True)


@kernel
def _forward(
    first: tl.int64,
    out: tl.tensor,
    layout: Layout,
    source: Source,
    weight: Extra,
    bias: Extra,
    taps: Taps,
    scale: tl.float64,
    TILE: tl.constexpr,
) -> None:
    source, taps = Source(*plain(source)), plain_taps(taps)
    window = taps.window
    length = source.vectors * (128 // source.image.dtype.element_ty.primitive_bitwidth)
    pitch = window.groups.to(tl.int64) * length
    program = first + tl.program_id(0).to(tl.int64)
    blocks = (source.run + (TILE[1] - 1)) // TILE[1]
    lane = program % blocks * TILE[1] + tl.arange(0, TILE[1])[None, :]
    group = program // blocks % window.groups
    channel, lanes = group * length + lane, lane < length
    rows = tile_rows(taps, program // blocks // window.groups, TILE[0])

    total = tl.full((TILE[0], TILE[1]), 0, weight.data.dtype.element_ty)
    whole, end, points = whole_image(taps, scale), tl.full((), 0, tl.int64), window.taps // source.levels
    for level in range(source.levels):
        plane, end = _level(source, whole, level, end)
        for point in range(points):
            tap = tl.cast(level * points + point, tl.int64)
            corners = locate(taps, plane, rows, group, tap, pitch).corners
            factor = tl.load(weight.data + tap * pitch + channel, lanes & weight.present, 1.0)
            total = tl.fma(blend(corners, gather(source.image, corners, channel, lanes)), factor, total)

    channel, lanes = group * source.run + lane, lane < source.run
    total += tl.load(bias.data + channel, lanes & bias.present, 0.0)
    store_tile(out, layout, rows.image, rows.pixel, channel, total, rows.live & lanes)


@kernel
def _backward(
    first: tl.int64,
    grad: tl.tensor,
    source: Source,
    weight: Extra,
    sink: Sink,
    slopes: Slopes,
    partial: Extra,
    taps: Taps,
    scale: tl.float64,
    TILE: tl.constexpr,
) -> None:
    source, taps, slopes = Source(*plain(source)), plain_taps(taps), plain_slopes(slopes)
    window = taps.window
    length = source.vectors * (128 // source.image.dtype.element_ty.primitive_bitwidth)
    pitch = window.groups.to(tl.int64) * length
    program = first + tl.program_id(0).to(tl.int64)
    group, tile = program % window.groups, program // window.groups
    rows = tile_rows(taps, tile, TILE[0])
    grad_rows = grad + (rows.image * window.pixels + rows.pixel) * pitch
    reads_image = (slopes.offset.present | slopes.mask.present | partial.present) & ~sink.second_pass

    whole, end, points = whole_image(taps, scale), tl.full((), 0, tl.int64), window.taps // source.levels
    for level in range(source.levels):
        plane, end = _level(source, whole, level, end)
        for point in range(points):
            tap = tl.cast(level * points + point, tl.int64)
            sample = locate(taps, plane, rows, group, tap, pitch)
            dots = no_dots(sample)
            for start in range(0, length, TILE[1]):
                lane = start + tl.arange(0, TILE[1])[None, :]
                channel, lanes = group * length + lane, lane < length
                grads = tl.load(grad_rows + channel, rows.live & lanes, 0.0).to(sample.value.dtype)
                d_samples = grads * tl.load(weight.data + tap * pitch + channel, lanes & weight.present, 1.0)
                if reads_image:
                    values = gather(source.image, sample.corners, channel, lanes)
                    dots = add_dots(dots, values, d_samples)
                    if partial.present:
                        d_weight = tl.sum(blend(sample.corners, values) * grads, 0, keep_dims=True)
                        tl.store(partial.data + (tile * window.taps + tap) * pitch + channel, d_weight, lanes)
                if sink.wanted:
                    scatter(sink, sample.corners, channel, lanes, d_samples)
            if reads_image:
                store_slopes(slopes, window, sample, dots, rows, group, tap)


@device_function
def _level(source: Source, whole: Plane, level: tl.tensor, start: tl.tensor) -> tl.tuple:
    """The level of the pyramid that begins at ``start``, and where it ends; or else the ``whole`` image.

    The host may never have seen the shapes. If they do not fill the image exactly, the scale is
    NaN: the samples are then NaN, and touch no memory.
    """
    height = tl.load(source.shapes + 2 * level, source.pyramid, 1)
    width = tl.load(source.shapes + 2 * level + 1, source.pyramid, 1)
    room = whole.height.to(tl.int64) * whole.width - start
    fits = (height > 0) & (width > 0) & (height <= room // tl.maximum(width, 1))
    fits &= (level < source.levels - 1) | (height * width == room)
    height, width = tl.where(fits, height, 0), tl.where(fits, width, 0)
    plane = whole
    if source.pyramid:
        unit = tl.where(fits, 1.0, float("nan")).to(whole.shift.dtype)
        plane = Plane(
            start,
            height.to(whole.height.dtype),
            width.to(whole.width.dtype),
            unit * height,
            unit * width,
            whole.shift - 0.5,
        )
    return plane, start + height * width
