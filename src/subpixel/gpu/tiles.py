"""Device functions that read and write tiles of (pixels, channels)."""

from typing import Any, NamedTuple

import triton.language as tl

from subpixel.gpu.launch import INTERPRETED, device_function, plain


class Layout(NamedTuple):
    """A dense batch of images, either ``planar`` (channel by channel) or channels-last."""

    channels: int
    pixels: int
    planar: bool


class Corners(NamedTuple):
    """The four pixels of bilinear samples: top left, top right, bottom left, bottom right."""

    address: Any  # of channel 0 in a packed image
    valid: Any
    weight: Any


@device_function
def gather(image: tl.tensor, corners: Corners, channel: tl.tensor, lanes: tl.tensor) -> tl.tuple:
    """The corner pixels of a packed image, in the dtype of their weights; 0 where there is none."""
    return [
        tl.load(image + corners.address[k] + channel, corners.valid[k] & lanes, 0.0).to(
            corners.weight[k].dtype
        )
        for k in (0, 1, 2, 3)
    ]


@device_function
def blend(corners: Corners, values: tl.tuple) -> tl.tensor:
    total = corners.weight[0] * values[0]
    for k in tl.static_range(1, 4):
        total = tl.fma(corners.weight[k], values[k], total)
    return total


@device_function
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """``value`` rounded to the nearest number of ``dtype``."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        bits = value.to(tl.int32, bitcast=True).to(tl.int64)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        value = tl.where(value == value, bits.to(tl.int32).to(tl.float32, bitcast=True), float("nan"))
    return value.to(dtype)


@device_function
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """``total + left @ right``, summed in the dtype of ``total``."""
    if INTERPRETED and left.dtype == tl.bfloat16:  # the interpreter would multiply the bit patterns
        return tl.dot(left.to(tl.float32), right.to(tl.float32), total)
    else:
        return tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)


# A branch for each layout lets neighbouring threads touch neighbouring addresses in both.


@device_function
def store_tile(
    out: tl.tensor,
    layout: Layout,
    image: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    value: tl.tensor,
    live: tl.tensor,
) -> None:
    channels, pixels, planar = plain(layout)
    value = rounded(value, out.dtype.element_ty)
    if planar:
        tl.store(out + (image * channels + channel) * pixels + pixel, value, live)
    else:
        tl.store(out + (image * pixels + pixel) * channels + channel, value, live)


@device_function
def load_tile(
    source: tl.tensor, layout: Layout, image: tl.tensor, pixel: tl.tensor, channel: tl.tensor, live: tl.tensor
) -> tl.tensor:
    channels, pixels, planar = plain(layout)
    if planar:
        value = tl.load(source + (image * channels + channel) * pixels + pixel, live, 0.0)
    else:
        value = tl.load(source + (image * pixels + pixel) * channels + channel, live, 0.0)
    return value
