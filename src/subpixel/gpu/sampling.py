"""Device functions that turn offsets and masks into linear samples of any rank, and gradients back into both.

A mask may be a jet (see ``subpixel.rules.bilinear``). That only changes the corners' weights, so the same
code gives derivatives of every order. Bit a of a corner's number says that it is the higher one along
axis a; of a jet's term, that it is differentiated along that axis.
"""

# In a kernel, the fields of a tuple argument are Triton values, and tuples grow.
# mypy: disable-error-code="attr-defined, assignment, misc, var-annotated"

from typing import Any, NamedTuple

import triton.language as tl

from subpixel.core import borders
from subpixel.gpu.launch import INTERPRETED, device_function
from subpixel.gpu.taps import Deformation, Field, Slopes, Window
from subpixel.gpu.tiles import Corners, rounded

SNAP = tl.constexpr(borders.SNAP)


class TileRows(NamedTuple):
    """A tile's rows, each of which is one group of one output pixel."""

    live: Any
    image: Any
    pixel: Any
    group: Any


class Plane(NamedTuple):
    """The map that is sampled: the whole image, or one level of a pyramid. Tuples go by axis."""

    start: Any  # the address of each row's first pixel
    lengths: Any
    steps: Any  # in elements
    scales: Any
    origins: Any  # the pixel of each row, in int64
    stretch: Any  # the scale of a window's grid, in float64


class Place(NamedTuple):
    """Where the samples lie along one axis."""

    low: Any
    fraction: Any
    slope: Any  # of the fraction, by the stored offset
    has_low: Any
    has_high: Any
    inside: Any
    unknown: Any


class Samples(NamedTuple):
    corners: Corners  # of shape (rows, 1)
    valid: Any
    places: Any
    jet: Any  # the mask's terms
    blank: Any  # NaN for a NaN offset, otherwise 0


@device_function
def whole_image(
    taps: Deformation, rows: TileRows, pitch: tl.tensor, scale: tl.tensor, REAL: tl.constexpr
) -> Plane:
    """Describe all of a packed image with ``pitch`` elements a pixel as the map to sample."""
    return Plane(
        rows.image * taps.window.area * pitch,
        [axis.length for axis in taps.axes],
        [axis.step * pitch for axis in taps.axes],
        [tl.full((), scale, REAL) for axis in taps.axes],
        [
            (rows.pixel // axis.every % axis.outputs).to(tl.int64) * axis.stride + axis.origin
            for axis in taps.axes
        ],
        tl.full((), scale, tl.float64),
    )


@device_function
def level_of(
    taps: Deformation,
    rows: TileRows,
    pitch: tl.tensor,
    shape: tl.tensor,
    start: tl.tensor,
    last: tl.tensor,
    REAL: tl.constexpr,
) -> tl.tuple:
    """Describe the level of a pyramid that begins at pixel ``start``, and say where it ends.

    The host may never have seen the shapes. If they do not fill the image exactly, the scale is
    NaN: the samples are then NaN, and touch no memory.
    """
    height, width, room = tl.load(shape), tl.load(shape + 1), taps.window.area - start
    fits = (height > 0) & (width > 0) & (height.to(tl.float32) * width.to(tl.float32) < 2.0**62)
    fits &= tl.where(last, height * width == room, height * width <= room)
    height, width = tl.where(fits, height, 0).to(start.dtype), tl.where(fits, width, 0).to(start.dtype)
    unit, origin = tl.where(fits, 1.0, float("nan")).to(REAL), tl.full((), 0, tl.int64)
    first = (rows.image * taps.window.area + start) * pitch
    plane = Plane(
        first, (width, height), (pitch, width * pitch), (unit * width, unit * height), (origin, origin), unit
    )
    return plane, start + height * width


@device_function
def locate(
    taps: Deformation,
    plane: Plane,
    rows: TileRows,
    tap: tl.tensor,
    SLIDES: tl.constexpr,
    TERMS: tl.constexpr,
    REAL: tl.constexpr,
) -> Samples:
    """Find the corners of one tap of each row, and their weights."""
    RANK: tl.constexpr = len(taps.axes)
    places = ()
    rest = tap + (tap >= taps.window.skipped).to(tl.int32)
    for a in tl.static_range(RANK - 1, -1, -1):
        pixel, scale, axis = plane.origins[a], plane.scales[a], taps.axes[a]
        offset = tl.load(_at(taps.offset, rows, tap, a), rows.live, 0.0).to(REAL)
        if SLIDES:
            index = rest
            if a > 0:
                rest = index // axis.taps
                index -= rest * axis.taps
            start, beyond = _stretched(index.to(tl.int64) * axis.dilation - axis.centre, plane.stretch, REAL)
            pixel, move = pixel + start, scale * offset + beyond
            whole = tl.floor(move)
            fraction, total, low = move - whole, pixel.to(REAL) + move, pixel.to(REAL) + whole
            is_on_next = (total >= low + 1) & (fraction >= 1 - SNAP)
            whole = tl.where(is_on_next, whole + 1, whole)
            fraction = tl.where(is_on_next | (total == -1), 0.0, fraction)  # −1 may be outside
        else:
            move = scale * offset - 0.5
            whole, fraction = _unrounded(tl.floor(move), offset, scale)
        place = _place(pixel, whole, fraction, move != move, plane.lengths[a], scale, taps.window, SLIDES)
        places = (place,) + places  # noqa: RUF005
    places = [Place(*place) for place in places]  # in Triton 3.6, joining tuples drops their members' names

    first, inside, unknown = plane.start, rows.live, places[0].unknown
    for a in tl.static_range(RANK):
        first += places[a].low * plane.steps[a]
        inside, unknown = inside & places[a].inside, unknown | places[a].unknown
    address, valid = [first], [inside]
    for a in tl.static_range(RANK - 1, -1, -1):
        address, valid = _both_sides(address, valid, plane.steps[a], places[a])

    # An outside sample has weights of 0; a NaN one has NaN weights, and reads nothing either.
    blank = tl.where(unknown & rows.live, float("nan"), 0.0).to(REAL)
    jet = ()
    for term in tl.static_range(TERMS):
        value = tl.load(_at(taps.mask, rows, tap, term), rows.live & taps.mask.present, 1.0)
        jet += (tl.where(inside, value.to(REAL), blank),)
    corners = Corners(_upright(address), _upright(valid), _upright(_weights(jet, places, TERMS)))
    return Samples(corners, valid, places, jet, blank)


@device_function
def no_dots(samples: Samples, TILE: tl.constexpr) -> tl.tuple:
    return [tl.full((TILE[0], TILE[1]), 0, weight.dtype) for weight in samples.corners.weight]


@device_function
def add_dots(dots: tl.tuple, pixels: tl.tuple, grad: tl.tensor) -> tl.tuple:
    """Add each corner's pixels times the sample's gradient to ``dots``, channel by channel."""
    sums = ()
    for k in tl.static_range(len(dots)):
        sums += (tl.fma(pixels[k], grad, dots[k]),)
    return sums


@device_function
def store_slopes(slopes: Slopes, rows: TileRows, tap: tl.tensor, samples: Samples, dots: tl.tuple) -> None:
    """Store the gradients of the offset and the mask. This is the transpose of `_weights`."""
    RANK: tl.constexpr = len(samples.places)
    found = ()
    for k in tl.static_range(1 << RANK):
        found += (tl.where(samples.valid[k], tl.sum(dots[k], 1), samples.blank),)
    for a in tl.static_range(RANK):
        place = samples.places[a]
        levels = ()
        rises = ()
        for k in tl.static_range(0, 1 << RANK, 2):
            levels += (tl.fma(found[k], 1 - place.fraction, found[k + 1] * place.fraction),)
            rises += ((found[k + 1] - found[k]) * place.slope,)
        found = levels + rises
    for a in tl.static_range(RANK):
        slope = samples.jet[0] * found[1 << a]
        for term in tl.static_range(1, len(samples.jet)):
            if term & (1 << a) == 0:
                slope += samples.jet[term] * found[term + (1 << a)]
        _store(slopes.offset, rows, tap, a, slope)
    for term in tl.static_range(len(samples.jet)):
        _store(slopes.mask, rows, tap, term, found[term])


@device_function
def _upright(values: tl.tuple) -> tl.tuple:
    """Turn vectors into columns. Any sooner, Triton would load each once for every channel of a thread."""
    return [value[:, None] for value in values]


@device_function
def _store(field: Field, rows: TileRows, tap: tl.tensor, LEAD: tl.constexpr, value: tl.tensor) -> None:
    tl.store(
        _at(field, rows, tap, LEAD), rounded(value, field.data.dtype.element_ty), rows.live & field.present
    )


@device_function
def _at(field: Field, rows: TileRows, tap: tl.tensor, LEAD: tl.constexpr) -> tl.tensor:
    start = rows.image * field.image + rows.group * field.group + rows.pixel * field.pixel
    return field.data + (start + LEAD * field.lead + tap * field.tap)


@device_function
def _stretched(distance: tl.tensor, stretch: tl.tensor, REAL: tl.constexpr) -> tl.tuple:
    """Split ``distance·stretch`` into its whole part and its fraction."""
    fraction = tl.full((), 0, REAL)
    if stretch != 1:  # most GPUs are slow in float64
        exact = distance.to(tl.float64) * stretch
        whole = tl.where(tl.abs(exact) < 2.0**61, tl.floor(exact), 0.0)
        distance, fraction = whole.to(tl.int64), (exact - whole).to(REAL)
    return distance, fraction


@device_function
def _unrounded(whole: tl.tensor, location: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Split ``location·length − 0.5`` into whole part and fraction, given its rounded value's floor."""
    KIND: tl.constexpr = tl.float64 if INTERPRETED else whole.dtype  # the interpreter rounds the product
    fraction = tl.fma(location.to(KIND), length.to(KIND), -0.5 - whole.to(KIND)).to(whole.dtype)
    carry = tl.where((fraction < -SNAP) | (fraction > 1), tl.floor(fraction), 0.0)
    return whole + carry, tl.maximum(fraction - carry, 0.0)


@device_function
def _place(
    pixel: tl.tensor,
    whole: tl.tensor,
    fraction: tl.tensor,
    unknown: tl.tensor,
    length: tl.tensor,
    slope: tl.tensor,
    window: Window,
    MAY_CLAMP: tl.constexpr,
) -> Place:
    """Place samples at ``pixel + whole + fraction``. The first two add as integers, losing nothing."""
    fits, border = tl.abs(whole) < 2.0**62, tl.where(window.clamped, 0, -1)
    pixel += tl.where(fits, whole, 0.0).to(tl.int64)
    inside = (
        fits & ((pixel > border) | ((pixel == border) & (window.closed | (fraction > 0)))) & (pixel < length)
    )
    low, fraction = tl.where(inside, pixel, 0).to(length.dtype), tl.where(inside, fraction, 0.0)
    has_high = low < length - 1
    if MAY_CLAMP:
        held = window.clamped & ~has_high
        fraction, slope = tl.where(held, 0.0, fraction), tl.where(held, 0.0, slope)
    return Place(low, fraction, slope, (low >= 0) & (low < length), has_high, inside, unknown)


@device_function
def _both_sides(address: tl.tuple, valid: tl.tuple, step: tl.tensor, place: Place) -> tl.tuple:
    """Double the corners along some axes by putting one more axis in front of those."""
    addresses = ()
    valids = ()
    for k in tl.static_range(len(address)):
        addresses += (address[k], address[k] + step)
        valids += (valid[k] & place.has_low, valid[k] & place.has_high)
    return addresses, valids


@device_function
def _weights(jet: tl.tuple, places: tl.tuple, TERMS: tl.constexpr) -> tl.tuple:
    """Turn a jet's terms into the corners' weights, one axis at a time."""
    for a in tl.static_range(len(places)):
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
