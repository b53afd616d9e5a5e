"""The kernels of correlation: dot products at a window's stops, their two adjoints, and the blend into taps.

With a tile of one channel, threads run across pixels. With a wider one they run across channels, which must
then lie together.
"""

# In a kernel, tuples grow, and the fields of a tuple argument are Triton values.
# mypy: disable-error-code="assignment, attr-defined, misc"

from typing import NamedTuple

import triton.language as tl

from subpixel.gpu.launch import device_function, kernel
from subpixel.gpu.scatter import Sink, add
from subpixel.gpu.tiles import channel_offsets, rounded


class Steps(NamedTuple):
    image: int
    channel: int
    pixel: int


class Size(NamedTuple):
    depth: int
    height: int
    width: int


class Work(NamedTuple):
    """The sizes of a launch, and how it is cut into programs."""

    own: Size  # of the array whose pixels are cut into tiles,
    other: Size  # and of the one that the windows lie in
    groups: int
    run: int  # a group's channels
    stops: int
    parts: int  # the programs that share a tile and a group


@device_function
def _task(first: tl.tensor, work: Work, TILE: tl.constexpr) -> tl.tuple:
    """Return a program's image, group and part, its pixels and which of those exist."""
    program, pixels = first + tl.program_id(0), work.own.depth * work.own.height * work.own.width
    tiles = (pixels + (TILE[0] - 1)) // TILE[0]
    pixel = program // work.parts % tiles * TILE[0] + tl.arange(0, TILE[0])[:, None]
    index = program // work.parts // tiles
    return index // work.groups, index % work.groups, program % work.parts, pixel, pixel < pixels


@device_function
def _split(centre: tl.tensor, index: tl.constexpr) -> tl.tuple:
    """Return the floor and the fraction. What is far or NaN goes where no window reaches any image."""
    far: tl.constexpr = 2.0**40 if index == tl.int64 else 1.5 * 2.0**30
    near = tl.where(tl.abs(centre) < far, centre, -far)
    low = tl.floor(near)
    return low.to(index), near - low


@device_function
def _starts(
    centres: tl.tensor,
    steps: Steps,
    own: Size,
    image: tl.tensor,
    pixel: tl.tensor,
    live: tl.tensor,
    RANK: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tuple:
    """Return (z, y, x) of the whole pixel at or below each centre."""
    if centres is None:
        row = pixel // own.width
        starts = (row // own.height, row % own.height, pixel % own.width)
    else:
        starts = ()
        for axis in tl.static_range(3):
            if axis < 3 - RANK:
                starts += (pixel * 0,)
            else:
                place = image * steps.image + (axis + RANK - 3) * steps.channel + pixel * steps.pixel
                starts += (_split(tl.load(centres + place, live, 0.0).to(REAL), pixel.dtype)[0],)
    return starts


@device_function
def _reached(
    starts: tl.tuple, offsets: tl.tensor, stop: tl.tensor, size: Size, RANK: tl.constexpr
) -> tl.tuple:
    """Return the pixel at one stop of each window, and whether that exists."""
    pixel = starts[2] + tl.load(offsets + (3 * stop + 2))
    inside = (pixel >= 0) & (pixel < size.width)
    if RANK > 1:
        row = starts[1] + tl.load(offsets + (3 * stop + 1))
        inside = inside & (row >= 0) & (row < size.height)
        if RANK > 2:
            z = starts[0] + tl.load(offsets + 3 * stop)
            inside = inside & (z >= 0) & (z < size.depth)
            row += z * size.height
        pixel += row * size.width
    return pixel, inside


@kernel
def dot(
    first: tl.tensor,
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    centres: tl.tensor,
    offsets: tl.tensor,
    out_steps: Steps,
    a_steps: Steps,
    b_steps: Steps,
    centre_steps: Steps,
    work: Work,
    TILE: tl.constexpr,
    RANK: tl.constexpr,
    REAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute ``out[stop, pixel] = sum(a[c, pixel] * b[c, start + stop])`` for ``BLOCK`` stops."""
    image, group, part, pixel, live = _task(first, work, TILE)
    starts = _starts(centres, centre_steps, work.own, image, pixel, live, RANK, REAL)
    places, exist, sums = (), (), ()
    for i in tl.static_range(BLOCK):
        stop = tl.minimum(part * BLOCK + i, work.stops - 1)
        reached, inside = _reached(starts, offsets, stop, work.other, RANK)
        places += (image * b_steps.image + reached * b_steps.pixel,)
        exist += (inside & live,)
        sums += (tl.full((TILE[0], TILE[1]), 0.0, REAL),)
    own, done = image * a_steps.image + pixel * a_steps.pixel, work.run * 0
    while done < work.run:
        within = done + tl.arange(0, TILE[1])[None, :]
        channel, lanes = group * work.run + within, within < work.run
        factor = tl.load(a + (own + channel_offsets(channel, a_steps, TILE)), live & lanes, 0.0).to(REAL)
        added = ()
        for i in tl.static_range(BLOCK):
            value = tl.load(b + (places[i] + channel_offsets(channel, b_steps, TILE)), exist[i] & lanes, 0.0)
            added += (tl.fma(factor, value.to(REAL), sums[i]),)
        sums = added
        done += TILE[1]
    for i in tl.static_range(BLOCK):
        stop = part * BLOCK + i
        place = image * out_steps.image + (group * work.stops + stop) * out_steps.channel
        total = rounded(tl.where(exist[i], tl.sum(sums[i], 1, keep_dims=True), 0.0), out.dtype.element_ty)
        tl.store(out + (place + pixel * out_steps.pixel), total, live & (stop < work.stops))


@kernel
def weigh(
    first: tl.tensor,
    own: tl.tensor,
    grad: tl.tensor,
    other: tl.tensor,
    sink: Sink,
    centres: tl.tensor,
    offsets: tl.tensor,
    own_steps: Steps,
    grad_steps: Steps,
    other_steps: Steps,
    centre_steps: Steps,
    work: Work,
    TILE: tl.constexpr,
    RANK: tl.constexpr,
    REAL: tl.constexpr,
    BLOCK: tl.constexpr,
    MIRRORED: tl.constexpr,
) -> None:
    """Compute ``own[c, pixel] = sum(grad[stop, pixel] * other[c, start + stop])`` for ``BLOCK`` tiles.

    If ``MIRRORED``, ``grad`` has the pixels of ``other``. With a sink in place of ``other``, the values go
    the other way: ``own`` is read, and its products with ``grad`` are added at the stops.
    """
    image, group, part, pixel, live = _task(first, work, TILE)
    starts = _starts(centres, centre_steps, work.own, image, pixel, live, RANK, REAL)
    channels, lanes, values = (), (), ()
    line = own + (image * own_steps.image + pixel * own_steps.pixel)
    for i in tl.static_range(BLOCK):
        within = (part * BLOCK + i) * TILE[1] + tl.arange(0, TILE[1])[None, :]
        channels += (group * work.run + within,)
        lanes += (within < work.run,)
        if sink is None:
            values += (tl.full((TILE[0], TILE[1]), 0.0, REAL),)
        else:
            values += (
                tl.load(line + channel_offsets(channels[i], own_steps, TILE), live & lanes[i], 0.0).to(REAL),
            )
    stop = work.stops * 0
    while stop < work.stops:
        reached, inside = _reached(starts, offsets, stop, work.other, RANK)
        inside = inside & live
        plane = image * grad_steps.image + (group * work.stops + stop) * grad_steps.channel
        at = reached if MIRRORED else pixel
        factor = tl.load(grad + (plane + at * grad_steps.pixel), inside, 0.0).to(REAL)
        place, added = image * other_steps.image + reached * other_steps.pixel, ()
        for i in tl.static_range(BLOCK):
            address = place + channel_offsets(channels[i], other_steps, TILE)
            if sink is None:
                value = tl.load(other + address, inside & lanes[i], 0.0).to(REAL)
                added += (values[i] + factor * value,)
            else:
                add(sink, address, factor * values[i], inside & lanes[i])
        if sink is None:
            values = added
        stop += 1
    if sink is None:
        for i in tl.static_range(BLOCK):
            result = rounded(values[i], own.dtype.element_ty)
            tl.store(line + channel_offsets(channels[i], own_steps, TILE), result, live & lanes[i])


@device_function
def _weights(fractions: tl.tuple, ORDERS: tl.constexpr, SLOPED: tl.constexpr) -> tl.tuple:
    """Return the corners' weights in row-major order, with one more derivative along the axis ``SLOPED``."""
    weights = (tl.full(fractions[0].shape, 1.0, fractions[0].dtype),)
    for axis in tl.static_range(len(fractions)):
        more = ()
        for k in tl.static_range(len(weights)):
            if ORDERS[axis] + (axis == SLOPED) == 0:
                more += (weights[k] * (1 - fractions[axis]), weights[k] * fractions[axis])
            elif ORDERS[axis] + (axis == SLOPED) == 1:
                more += (-weights[k], weights[k])
            else:
                more += (weights[k] * 0, weights[k] * 0)
        weights = more
    return weights


@device_function
def _mixed(line: tl.tensor, step: tl.tensor, row: tl.tensor, weights: tl.tuple, live: tl.tensor) -> tl.tensor:
    """Sum the channels of ``line`` that a row of the table numbers, each with its corner's weight."""
    total = tl.full(weights[0].shape, 0.0, weights[0].dtype)
    for corner in tl.static_range(len(weights)):
        channel = tl.load(row + corner)
        total += weights[corner] * tl.load(line + channel * step, live & (channel >= 0), 0.0).to(total.dtype)
    return total


@kernel
def blend(
    first: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    grad: tl.tensor,
    centres: tl.tensor,
    table: tl.tensor,
    out_steps: Steps,
    source_steps: Steps,
    grad_steps: Steps,
    centre_steps: Steps,
    work: Work,
    TILE: tl.constexpr,
    REAL: tl.constexpr,
    ORDERS: tl.constexpr,
    RANK: tl.constexpr,
    MARKS_NAN: tl.constexpr,
) -> None:
    """Blend stops into taps, or spread taps over stops, as the table says. It has ``work.stops`` rows.

    With ``grad``, ``out`` gets the gradient of the centres instead, which is a sum over all rows.
    """
    image, _, part, pixel, live = _task(first, work, TILE)
    fractions, unknown = (), pixel < 0
    for axis in tl.static_range(RANK):
        place = image * centre_steps.image + axis * centre_steps.channel + pixel * centre_steps.pixel
        centre = tl.load(centres + place, live, 0.0).to(REAL)
        fractions += (_split(centre, pixel.dtype)[1],)
        unknown = unknown | (centre != centre)
    line = source + (image * source_steps.image + pixel * source_steps.pixel)
    target = out + (image * out_steps.image + pixel * out_steps.pixel)
    if grad is None:
        weights, row = _weights(fractions, ORDERS, -1), part * work.run
        end = tl.minimum(row + work.run, work.stops)
        while row < end:
            total = _mixed(line, source_steps.channel, table + (row << RANK), weights, live)
            if MARKS_NAN:
                total = tl.where(unknown, float("nan"), total)
            tl.store(target + row * out_steps.channel, rounded(total, out.dtype.element_ty), live)
            row += 1
    else:
        factors = grad + (image * grad_steps.image + pixel * grad_steps.pixel)
        for axis in tl.static_range(RANK):
            weights = _weights(fractions, ORDERS, axis)
            row = work.stops * 0
            total = tl.full(pixel.shape, 0.0, REAL)
            while row < work.stops:
                slope = _mixed(line, source_steps.channel, table + (row << RANK), weights, live)
                total += slope * tl.load(factors + row * grad_steps.channel, live, 0.0).to(REAL)
                row += 1
            tl.store(target + axis * out_steps.channel, rounded(total, out.dtype.element_ty), live)
