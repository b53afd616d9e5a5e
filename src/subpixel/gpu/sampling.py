"""Device functions that turn offsets and masks into bilinear samples, and gradients back into both.

A mask may be a jet (c0, c1, c2, c3), which makes the sample ``c0·B + c1·∂B/∂u + c2·∂B/∂v + c3·∂²B/∂u∂v``
for the bilinear sample B and the stored offsets (u, v). That only changes the four corner weights,
so the same kernels give derivatives of every order.
"""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined"

from typing import Any, NamedTuple

import triton.language as tl

from subpixel.gpu.launch import device_function, plain
from subpixel.gpu.taps import Field, Slopes, Taps, Window
from subpixel.gpu.tiles import Corners


class Rows(NamedTuple):
    """The output pixels of a tile, as columns of shape (pixels, 1)."""

    image: Any
    pixel: Any
    live: Any
    y: Any
    x: Any


class Plane(NamedTuple):
    """The map that is sampled: the whole image, or one level of a pyramid."""

    start: Any  # its first position in the image
    height: Any
    width: Any
    scale_y: Any
    scale_x: Any
    shift: Any


class Axis(NamedTuple):
    low: Any
    fraction: Any
    slope: Any  # of the fraction, by the stored offset
    inside: Any


class Sample(NamedTuple):
    corners: Corners
    y: Axis
    x: Axis
    value: Any  # the jet's factors of the sample and of its slopes
    by_y: Any
    by_x: Any
    blank: Any  # NaN for a NaN offset, otherwise 0


@device_function
def plain_taps(taps: Taps) -> Taps:
    return Taps(Field(*plain(taps.offset)), Field(*plain(taps.mask)), Window(*plain(taps.window)))


@device_function
def plain_slopes(slopes: Slopes) -> Slopes:
    return Slopes(Field(*plain(slopes.offset)), Field(*plain(slopes.mask)))


@device_function
def whole_image(taps: Taps, scale: tl.tensor) -> Plane:
    dtype: tl.constexpr = taps.offset.data.dtype.element_ty
    factor = tl.full((), scale, dtype)
    start, shift = tl.full((), 0, tl.int64), tl.full((), 0, dtype)
    return Plane(start, taps.window.height, taps.window.width, factor, factor, shift)


@device_function
def tile_rows(taps: Taps, tile: tl.tensor, PIXELS: tl.constexpr) -> Rows:
    """Tile number ``tile`` of the batch. A tile never spans two images."""
    window = taps.window
    dtype: tl.constexpr = taps.offset.data.dtype.element_ty
    tiles = (window.pixels + (PIXELS - 1)) // PIXELS
    pixel = tile % tiles * PIXELS + tl.arange(0, PIXELS)[:, None]
    narrow = pixel.to(window.pixels.dtype)  # 32-bit division is far cheaper
    y = (narrow // window.row).to(tl.int64) * window.stride_y + window.origin_y
    x = (narrow % window.row).to(tl.int64) * window.stride_x + window.origin_x
    return Rows(tile // tiles, pixel, pixel < window.pixels, y.to(dtype), x.to(dtype))


@device_function
def locate(
    taps: Taps, plane: Plane, rows: Rows, group: tl.tensor, tap: tl.tensor, pitch: tl.tensor
) -> Sample:
    """One tap of each row, in a packed image with ``pitch`` elements a pixel."""
    offset, mask, window = taps
    dtype: tl.constexpr = offset.data.dtype.element_ty
    place = (tap + (tap >= window.skipped).to(tl.int32)).to(tl.int32)
    major, minor = (place // window.minor).to(tl.int64), (place % window.minor).to(tl.int64)
    grid_y = (tl.where(window.x_first, minor, major) * window.dilation_y - window.centre_y).to(dtype)
    grid_x = (tl.where(window.x_first, major, minor) * window.dilation_x - window.centre_x).to(dtype)

    y_slot = window.x_first.to(tl.int64)
    offsets = _address(offset, rows, group, tap)
    dy = tl.load(offsets + y_slot * offset.lead, rows.live, 0.0)
    dx = tl.load(offsets + (1 - y_slot) * offset.lead, rows.live, 0.0)
    at_y = rows.y + (plane.shift + plane.scale_y * grid_y) + plane.scale_y * dy
    at_x = rows.x + (plane.shift + plane.scale_x * grid_x) + plane.scale_x * dx
    y = _axis(at_y, plane.height, plane.scale_y, window)
    x = _axis(at_x, plane.width, plane.scale_x, window)
    inside = rows.live & y.inside & x.inside

    # An outside sample has weights of 0; a NaN one has NaN weights, and reads nothing either.
    blank = tl.where(rows.live & ((at_y != at_y) | (at_x != at_x)), float("nan"), 0.0).to(dtype)
    masks = _address(mask, rows, group, tap)
    value = tl.where(inside, tl.load(masks, rows.live & mask.present, 1.0), blank)
    by_y = tl.load(masks + (1 + y_slot) * mask.lead, inside & mask.jet, 0.0)
    by_x = tl.load(masks + (2 - y_slot) * mask.lead, inside & mask.jet, 0.0)
    by_both = tl.load(masks + mask.lead.to(tl.int64) * 3, inside & mask.jet, 0.0)

    down, across, twist = by_y * y.slope, by_x * x.slope, by_both * (y.slope * x.slope)
    top, bottom = value * (1 - y.fraction) - down, value * y.fraction + down
    top_tilt, bottom_tilt = across * (1 - y.fraction) - twist, across * y.fraction + twist
    weight = (
        top * (1 - x.fraction) - top_tilt,
        top * x.fraction + top_tilt,
        bottom * (1 - x.fraction) - bottom_tilt,
        bottom * x.fraction + bottom_tilt,
    )
    above, below = inside & (y.low >= 0) & (y.low < plane.height), inside & (y.low + 1 < plane.height)
    left, right = (x.low >= 0) & (x.low < plane.width), x.low + 1 < plane.width
    valid = (above & left, above & right, below & left, below & right)
    position = (
        rows.image * window.height * window.width + plane.start + y.low.to(tl.int64) * plane.width + x.low
    )
    upper, lower = position * pitch, (position + plane.width) * pitch
    corners = Corners((upper, upper + pitch, lower, lower + pitch), valid, weight)
    return Sample(corners, y, x, value, by_y, by_x, blank)


@device_function
def no_dots(sample: Sample) -> tl.tuple:
    zero = tl.full(sample.value.shape, 0, sample.value.dtype)
    return zero, zero, zero, zero


@device_function
def add_dots(dots: tl.tuple, values: tl.tuple, grad: tl.tensor) -> tl.tuple:
    """``dots`` plus each corner's pixels dotted with the gradient of the sample."""
    return [dots[k] + tl.sum(values[k] * grad, 1, keep_dims=True) for k in (0, 1, 2, 3)]


@device_function
def store_slopes(
    slopes: Slopes,
    window: Window,
    sample: Sample,
    dots: tl.tuple,
    rows: Rows,
    group: tl.tensor,
    tap: tl.tensor,
) -> None:
    """Write the gradients of one tap's offset and mask, from its ``dots`` over all the group's channels."""
    y, x = sample.y, sample.x
    top_left, top_right, bottom_left, bottom_right = [
        tl.where(sample.corners.valid[k], dots[k], sample.blank) for k in (0, 1, 2, 3)
    ]
    top = top_left * (1 - x.fraction) + top_right * x.fraction
    bottom = bottom_left * (1 - x.fraction) + bottom_right * x.fraction
    top_rise, bottom_rise = top_right - top_left, bottom_right - bottom_left
    value = top * (1 - y.fraction) + bottom * y.fraction
    by_y = (bottom - top) * y.slope
    by_x = (top_rise * (1 - y.fraction) + bottom_rise * y.fraction) * x.slope
    by_both = (bottom_rise - top_rise) * (y.slope * x.slope)

    offset, mask = slopes
    y_slot = window.x_first.to(tl.int64)
    offsets, wanted = _address(offset, rows, group, tap), rows.live & offset.present
    tl.store(offsets + y_slot * offset.lead, sample.value * by_y + sample.by_x * by_both, wanted)
    tl.store(offsets + (1 - y_slot) * offset.lead, sample.value * by_x + sample.by_y * by_both, wanted)
    masks = _address(mask, rows, group, tap)
    tl.store(masks, value, rows.live & mask.present)
    if mask.jet:
        tl.store(masks + (1 + y_slot) * mask.lead, by_y, rows.live)
        tl.store(masks + (2 - y_slot) * mask.lead, by_x, rows.live)
        tl.store(masks + mask.lead.to(tl.int64) * 3, by_both, rows.live)


@device_function
def _address(field: Field, rows: Rows, group: tl.tensor, tap: tl.tensor) -> tl.tensor:
    start = rows.image * field.image + group * field.group + tl.cast(tap, tl.int64) * field.tap
    return field.data + start + rows.pixel * field.pixel


@device_function
def _axis(position: tl.tensor, size: tl.tensor, scale: tl.tensor, window: Window) -> Axis:
    border = tl.where(window.clamped, 0.0, -1.0)
    inside = ((position > border) | (window.closed & (position == border))) & (position < size)
    position = tl.where(inside, position, 0.0)
    floor = tl.floor(position)
    low = floor.to(size.dtype)
    held = window.clamped & (low >= size - 1)
    return Axis(low, tl.where(held, 0.0, position - floor), tl.where(held, 0.0, scale), inside)
