"""The two kernels of the deformable operators.

A thread holds one vector of a row's channels, so it places a sample once for all of those. The samples of a
row's taps are either summed, with a ``weight`` for each channel if there is one, or kept as *columns*:
(output pixel, weight group, tap, the weight group's channels).
"""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined"

from typing import NamedTuple

import triton.language as tl

from subpixel.gpu.launch import device_function, kernel
from subpixel.gpu.sampling import TileRows, add_dots, level_of, locate, no_dots, store_slopes, whole_image
from subpixel.gpu.scatter import Sink, scatter
from subpixel.gpu.taps import Deformation, Slopes
from subpixel.gpu.tiles import add_blend, blend, gather, rounded


class Chunk(NamedTuple):
    """The same range of output pixels in each of a range of images."""

    image: int
    images: int
    pixel: int
    pixels: int


class Work(NamedTuple):
    """Channels count in units, so that the compiler sees what divides them."""

    units: int  # of an offset group,
    column_units: int  # and of a weight group
    parts: int  # the programs that share a tile: each sums a block of channels, or else takes some taps
    share: int  # the taps of each
    levels: int


@kernel
def forward(
    first: tl.tensor,
    out: tl.tensor,
    image: tl.tensor,
    shapes: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    taps: Deformation,
    chunk: Chunk,
    work: Work,
    scale: tl.float64,
    TILE: tl.constexpr,
    UNIT: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if image.dtype.element_ty == tl.float64 else tl.float32
    program, length = first + tl.program_id(0), work.units * UNIT
    part, pitch = program % work.parts, taps.window.groups * length
    rows, pixel, group, live = _rows(program // work.parts, taps, chunk, TILE[0], False)
    if COLUMNS:
        plane = whole_image(taps, rows, pitch, scale, REAL)
        for number in range(part * work.share, tl.minimum((part + 1) * work.share, taps.window.taps)):
            tap = tl.cast(number, first.dtype)
            corners = locate(taps, plane, rows, tap, True, TERMS, REAL).corners
            for start in range(0, length, TILE[1]):
                channel, lanes = _channels(group, start, length, TILE[1])
                samples = rounded(
                    blend(corners, gather(image, corners, channel, lanes)), out.dtype.element_ty
                )
                tl.store(out + _column(pixel, channel, tap, taps, work, UNIT), samples, live & lanes)
    else:
        channel, lanes = _channels(group, part * TILE[1], length, TILE[1])
        total = tl.full((TILE[0], TILE[1]), 0, REAL)
        end, points = tl.full((), 0, first.dtype), taps.window.taps // work.levels
        for level in range(work.levels):
            plane, end = _plane(taps, rows, pitch, scale, shapes, level, work.levels, end, REAL)
            for number in range(level * points, (level + 1) * points):
                tap = tl.cast(number, first.dtype)
                corners = locate(taps, plane, rows, tap, shapes is None, TERMS, REAL).corners
                pixels = gather(image, corners, channel, lanes)
                if weight is None:
                    total = add_blend(total, corners, pixels)
                else:
                    factor = tl.load(weight + (tap * pitch + channel), lanes, 0.0).to(REAL)
                    total = tl.fma(blend(corners, pixels), factor, total)
        if bias is not None:
            total += tl.load(bias + channel, lanes, 0.0).to(REAL)
        tl.store(out + (pixel * pitch + channel), rounded(total, out.dtype.element_ty), live & lanes)


@kernel
def backward(
    first: tl.tensor,
    grad: tl.tensor,
    image: tl.tensor,
    shapes: tl.tensor,
    weight: tl.tensor,
    partial: tl.tensor,
    sink: Sink,
    slopes: Slopes,
    taps: Deformation,
    chunk: Chunk,
    work: Work,
    scale: tl.float64,
    TILE: tl.constexpr,
    UNIT: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCATTERS: tl.constexpr,
    SLOPED: tl.constexpr,
    WEIGHS: tl.constexpr,
) -> None:
    """Compute the image's gradient if it ``SCATTERS``, and those of offsets and mask if ``SLOPED``.

    If it ``WEIGHS``, it prepares that of the weight: it puts the columns in the place of their gradient, or
    else fills ``partial`` with the sum of each tile.
    """
    REAL: tl.constexpr = tl.float64 if image.dtype.element_ty == tl.float64 else tl.float32
    program, length = first + tl.program_id(0), work.units * UNIT
    tile, part, pitch = program // work.parts, program % work.parts, taps.window.groups * length
    rows, pixel, group, live = _rows(tile, taps, chunk, TILE[0], weight is not None)

    end, points = tl.full((), 0, first.dtype), taps.window.taps // work.levels
    for level in range(work.levels):
        plane, end = _plane(taps, rows, pitch, scale, shapes, level, work.levels, end, REAL)
        last = tl.minimum((level + 1) * points, (part + 1) * work.share)
        for number in range(tl.maximum(level * points, part * work.share), last):
            tap = tl.cast(number, first.dtype)
            samples = locate(taps, plane, rows, tap, shapes is None, TERMS, REAL)
            dots = no_dots(samples, TILE)
            for start in range(0, length, TILE[1]):
                channel, lanes = _channels(group, start, length, TILE[1])
                own = grad + (
                    _column(pixel, channel, tap, taps, work, UNIT) if COLUMNS else pixel * pitch + channel
                )
                grads = tl.load(own, live & lanes, 0.0).to(REAL)
                d_samples = grads
                if weight is not None:
                    d_samples *= tl.load(weight + (tap * pitch + channel), lanes, 0.0).to(REAL)
                if SLOPED or WEIGHS:
                    pixels = gather(image, samples.corners, channel, lanes)
                    dots = add_dots(dots, pixels, d_samples)
                if WEIGHS and COLUMNS:
                    tl.store(
                        own, rounded(blend(samples.corners, pixels), grad.dtype.element_ty), live & lanes
                    )
                elif WEIGHS:
                    total = tl.sum(blend(samples.corners, pixels) * grads, 0, keep_dims=True)
                    line = tile // taps.window.groups * taps.window.taps + tap
                    tl.store(partial + (line * pitch + channel), total, lanes)
                if SCATTERS:
                    scatter(sink, samples.corners, channel, lanes, d_samples)
            if SLOPED:
                store_slopes(slopes, rows, tap, samples, dots)


@device_function
def _rows(
    tile: tl.tensor, taps: Deformation, chunk: Chunk, ROWS: tl.constexpr, ONE_GROUP: tl.constexpr
) -> tl.tuple:
    """Return a tile's rows, and as columns their pixels in the chunk, their groups, and which exist."""
    if ONE_GROUP:
        pixel = tile // taps.window.groups * ROWS + tl.arange(0, ROWS)
        group = tile % taps.window.groups
    else:
        row = tile * ROWS + tl.arange(0, ROWS)
        pixel = row // taps.window.groups
        group = row - pixel * taps.window.groups
    image = pixel // chunk.pixels
    rows = TileRows(
        image < chunk.images, chunk.image + image, chunk.pixel + (pixel - image * chunk.pixels), group
    )
    return rows, pixel[:, None], group if ONE_GROUP else group[:, None], rows.live[:, None]


@device_function
def _plane(
    taps: Deformation,
    rows: TileRows,
    pitch: tl.tensor,
    scale: tl.tensor,
    shapes: tl.tensor,
    level: tl.tensor,
    levels: tl.tensor,
    start: tl.tensor,
    REAL: tl.constexpr,
) -> tl.tuple:
    if shapes is None:
        return whole_image(taps, rows, pitch, scale, REAL), start
    else:
        return level_of(taps, rows, pitch, shapes + 2 * level, start, level == levels - 1, REAL)


@device_function
def _channels(group: tl.tensor, start: tl.tensor, length: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Return a block of channels of each row's group in the packed image, and which of them exist."""
    lane = start + tl.arange(0, COUNT)[None, :]
    return group * length + lane, lane < length


@device_function
def _column(
    pixel: tl.tensor, channel: tl.tensor, tap: tl.tensor, taps: Deformation, work: Work, UNIT: tl.constexpr
) -> tl.tensor:
    length, count = work.column_units * UNIT, taps.window.taps
    start = pixel * (count * taps.window.groups * work.units * UNIT)
    return start + (channel // length * (count - 1) + tap) * length + channel
