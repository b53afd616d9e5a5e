"""The kernels that turn a chunk of output pixels into columns of samples, and back, at any rank.

Columns are (row, tap, offset group, run), where a run holds a group's channels as the packed image does.
Bit a of a corner's number says that it is the higher one along axis a; of a jet's term, that it is
differentiated along that axis.
"""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined, assignment, misc, var-annotated"

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from subpixel.gpu.launch import device_function, kernel, plain
from subpixel.gpu.scatter import Sink, add
from subpixel.gpu.tiles import rounded


class Planes(NamedTuple):
    """Offsets, a mask or the gradient of one, and its strides."""

    data: Tensor
    term: int
    image: int
    channel: int
    pixel: int
    present: bool


class Axis(NamedTuple):
    """At zero offset, tap i of output o lies at ``o·stride + origin + i·dilation``."""

    length: int
    outputs: int
    taps: int
    stride: int
    origin: int
    dilation: int


class Layout(NamedTuple):
    taps: int
    groups: int
    vectors: int  # of a run, so that the compiler sees what divides its length
    closed: bool  # these two are from a core.borders.Border: its includes_low,
    clamped: bool  # and its clamps


class Taps(NamedTuple):
    offset: Planes
    mask: Planes
    layout: Layout
    axes: tuple[Axis, ...]


class Chunk(NamedTuple):
    """The same range of output pixels in each of a range of images."""

    image: int
    pixel: int
    pixels: int
    rows: int


class Rows(NamedTuple):
    """A program's samples: one tap of one group, for some rows. Tensors have the shape (rows, 1)."""

    live: Any
    image: Any
    pixel: Any
    group: Any
    tap: Any
    plane: Any  # its channel in the mask
    run: Any  # its length
    column: Any  # where each row's run starts in the columns


class Place(NamedTuple):
    """Where the samples lie along one axis."""

    low: Any
    fraction: Any
    slope: Any  # of the fraction
    has_low: Any
    has_high: Any
    unknown: Any


class Samples(NamedTuple):
    address: Any  # these three are for each corner
    valid: Any
    weight: Any
    places: Any
    jet: Any  # the mask's terms
    blank: Any  # NaN for a NaN offset, otherwise 0


@kernel
def build(
    first: tl.int64,
    columns: tl.tensor,
    image: tl.tensor,
    taps: Taps,
    chunk: Chunk,
    TILE: tl.constexpr,
    RANK: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    rows = _rows(first, taps, chunk, image, TILE[0])
    samples = _locate(taps, rows, RANK, TERMS)
    for start in range(0, rows.run, TILE[1]):
        lane = (start + tl.arange(0, TILE[1])[None, :]).to(tl.int64)
        lanes = rows.live & (lane < rows.run)
        total = _blend(samples, _gather(image, samples, lane, lanes, RANK), RANK)
        tl.store(columns + rows.column + lane, rounded(total, columns.dtype.element_ty), lanes)


@kernel
def consume(
    first: tl.int64,
    d_columns: tl.tensor,
    columns: tl.tensor,
    builds: tl.int1,
    image: tl.tensor,
    sink: Sink,
    d_offset: Planes,
    d_mask: Planes,
    taps: Taps,
    chunk: Chunk,
    TILE: tl.constexpr,
    RANK: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """The gradients of the image, the offsets and the mask. If it ``builds``, the columns as well."""
    rows = _rows(first, taps, chunk, image, TILE[0])
    samples = _locate(taps, rows, RANK, TERMS)
    sloped = (d_offset.present | d_mask.present) & ~sink.second_pass
    dots = _zeros(samples)
    for start in range(0, rows.run, TILE[1]):
        lane = (start + tl.arange(0, TILE[1])[None, :]).to(tl.int64)
        lanes = rows.live & (lane < rows.run)
        grad = tl.load(d_columns + rows.column + lane, lanes, 0.0)
        if sloped | builds:
            pixels = _gather(image, samples, lane, lanes, RANK)
            dots = _add_dots(dots, pixels, grad, RANK)
            total = rounded(_blend(samples, pixels, RANK), columns.dtype.element_ty)
            tl.store(columns + rows.column + lane, total, lanes & builds)
        if sink.wanted:
            _scatter(sink, samples, lane, lanes, grad, RANK)
    if sloped:
        _store_slopes(d_offset, d_mask, rows, samples, dots, RANK, TERMS)


@device_function
def _rows(first: tl.tensor, taps: Taps, chunk: Chunk, image: tl.tensor, ROWS: tl.constexpr) -> Rows:
    layout, chunk = Layout(*plain(taps.layout)), Chunk(*plain(chunk))
    program = (first + tl.program_id(0)).to(layout.taps.dtype)  # a chunk is small
    tap, group = program % layout.taps, program // layout.taps % layout.groups
    row = program // layout.taps // layout.groups * ROWS + tl.arange(0, ROWS)[:, None]
    run = layout.vectors * (128 // image.dtype.element_ty.primitive_bitwidth)
    return Rows(
        row < chunk.rows,
        (row // chunk.pixels).to(tl.int64) + chunk.image,
        row % chunk.pixels + chunk.pixel,
        group,
        tap,
        group.to(tl.int64) * layout.taps + tap,
        run,
        ((row.to(tl.int64) * layout.taps + tap) * layout.groups + group) * run,
    )


@device_function
def _at(planes: Planes, rows: Rows, channel: tl.tensor, term: tl.constexpr) -> tl.tensor:
    data, term_step, image_step, channel_step, pixel_step, _ = plain(planes)
    start = term_step.to(tl.int64) * term + channel * channel_step
    return data + start + (rows.image * image_step + rows.pixel.to(tl.int64) * pixel_step)


@device_function
def _locate(taps: Taps, rows: Rows, RANK: tl.constexpr, TERMS: tl.constexpr) -> Samples:
    layout = Layout(*plain(taps.layout))
    places = ()
    pixel, tap = rows.pixel, rows.tap
    for a in tl.static_range(RANK - 1, -1, -1):
        axis = Axis(*plain(taps.axes[a]))
        whole = (pixel % axis.outputs).to(tl.int64) * axis.stride + axis.origin
        whole += (tap % axis.taps).to(tl.int64) * axis.dilation
        move = tl.load(_at(taps.offset, rows, rows.plane * RANK + a, 0), rows.live, 0.0)
        places = (_place(whole, move, axis.length, layout, RANK),) + places  # noqa: RUF005
        pixel, tap = pixel // axis.outputs, tap // axis.taps

    index, inside, unknown = rows.image, rows.live, places[0].unknown
    for a in tl.static_range(RANK):
        index = index * Axis(*plain(taps.axes[a])).length + places[a].low
        inside, unknown = inside & (places[a].has_low | places[a].has_high), unknown | places[a].unknown
    address, valid = [(index * layout.groups + rows.group) * rows.run], [inside]
    step = layout.groups.to(tl.int64) * rows.run
    for a in tl.static_range(RANK - 1, -1, -1):
        address, valid = _both_sides(address, valid, step, places[a], RANK - 1 - a)
        step *= Axis(*plain(taps.axes[a])).length

    # An outside sample has weights of 0; a NaN one has NaN weights, and reads nothing either.
    blank = tl.where(unknown, float("nan"), 0.0).to(places[0].fraction.dtype)
    jet = ()
    for term in tl.static_range(TERMS):
        value = tl.load(_at(taps.mask, rows, rows.plane, term), inside & taps.mask.present, 1.0)
        jet += (tl.where(inside, value, blank),)
    return Samples(address, valid, _weights(jet, places, RANK, TERMS), places, jet, blank)


@device_function
def _place(whole: tl.tensor, move: tl.tensor, length: tl.tensor, layout: Layout, RANK: tl.constexpr) -> Place:
    # Signals are long enough for float32 to lose most of an offset's fraction.
    dtype: tl.constexpr = tl.float64 if RANK == 1 else move.dtype
    position = whole.to(dtype) + move.to(dtype)
    border = tl.where(layout.clamped, 0.0, -1.0)
    inside = ((position > border) | (layout.closed & (position == border))) & (position < length)
    position = tl.where(inside, position, 0.0)
    floor = tl.floor(position)
    low = floor.to(length.dtype)
    held = layout.clamped & (low >= length - 1)
    fraction, slope = tl.where(held, 0.0, position - floor), tl.where(held, 0.0, 1.0)
    has_low, has_high = inside & (low >= 0) & (low < length), inside & (low + 1 < length)
    return Place(low, fraction.to(move.dtype), slope.to(move.dtype), has_low, has_high, move != move)


@device_function
def _both_sides(
    address: tl.tuple, valid: tl.tuple, step: tl.tensor, place: Place, AXES: tl.constexpr
) -> tl.tuple:
    """The corners along ``AXES`` axes, with one more axis in front of those."""
    addresses = ()
    valids = ()
    for k in tl.static_range(1 << AXES):
        addresses += (address[k], address[k] + step)
        valids += (valid[k] & place.has_low, valid[k] & place.has_high)
    return addresses, valids


@device_function
def _weights(jet: tl.tuple, places: tl.tuple, RANK: tl.constexpr, TERMS: tl.constexpr) -> tl.tuple:
    """Axis by axis, each term becomes its share at either corner, and those along that axis are used up."""
    for a in tl.static_range(RANK):
        lows = ()
        highs = ()
        if TERMS == 1:
            for k in tl.static_range(1 << a):
                lows += (jet[k] * (1 - places[a].fraction),)
                highs += (jet[k] * places[a].fraction,)
        else:
            for k in tl.static_range(0, TERMS, 2):
                rise = jet[k + 1] * places[a].slope
                lows += (jet[k] * (1 - places[a].fraction) - rise,)
                highs += (jet[k] * places[a].fraction + rise,)
        jet = lows + highs  # the axis's bit goes last, so the next axis's is first
    return jet


@device_function
def _gather(
    image: tl.tensor, samples: Samples, lane: tl.tensor, lanes: tl.tensor, RANK: tl.constexpr
) -> tl.tuple:
    pixels = ()
    for k in tl.static_range(1 << RANK):
        pixel = tl.load(image + samples.address[k] + lane, samples.valid[k] & lanes, 0.0)
        pixels += (pixel.to(samples.blank.dtype),)
    return pixels


@device_function
def _blend(samples: Samples, pixels: tl.tuple, RANK: tl.constexpr) -> tl.tensor:
    total = samples.weight[0] * pixels[0]
    for k in tl.static_range(1, 1 << RANK):
        total = tl.fma(samples.weight[k], pixels[k], total)
    return total


@device_function
def _scatter(
    sink: Sink, samples: Samples, lane: tl.tensor, lanes: tl.tensor, grad: tl.tensor, RANK: tl.constexpr
) -> None:
    for k in tl.static_range(1 << RANK):
        add(sink, samples.address[k] + lane, samples.weight[k] * grad, samples.valid[k] & lanes)


@device_function
def _zeros(samples: Samples) -> tl.tuple:
    return [tl.full(weight.shape, 0, weight.dtype) for weight in samples.weight]


@device_function
def _add_dots(dots: tl.tuple, pixels: tl.tuple, grad: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    sums = ()
    for k in tl.static_range(1 << RANK):
        sums += (dots[k] + tl.sum(pixels[k] * grad, 1, keep_dims=True),)
    return sums


@device_function
def _store_slopes(
    d_offset: Planes,
    d_mask: Planes,
    rows: Rows,
    samples: Samples,
    dots: tl.tuple,
    RANK: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """The transpose of `_weights` turns the corners' dot products into the gradient of a jet."""
    found = ()
    for k in tl.static_range(1 << RANK):
        found += (tl.where(samples.valid[k], dots[k], samples.blank),)
    for a in tl.static_range(RANK):
        place = samples.places[a]
        levels = ()
        rises = ()
        for k in tl.static_range(0, 1 << RANK, 2):
            levels += (found[k] * (1 - place.fraction) + found[k + 1] * place.fraction,)
            rises += ((found[k + 1] - found[k]) * place.slope,)
        found = levels + rises
    for a in tl.static_range(RANK):
        slope = samples.jet[0] * found[1 << a]
        for term in tl.static_range(1, TERMS):
            if term & (1 << a) == 0:
                slope += samples.jet[term] * found[term + (1 << a)]
        tl.store(_at(d_offset, rows, rows.plane * RANK + a, 0), slope, rows.live & d_offset.present)
    for term in tl.static_range(TERMS):
        tl.store(_at(d_mask, rows, rows.plane, term), found[term], rows.live & d_mask.present)
