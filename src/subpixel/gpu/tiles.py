"""Device functions that read and write tiles of (pixels, channels)."""

# In a kernel, tuples grow.
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton.language as tl

from subpixel.gpu.launch import INTERPRETED, device_function


class Corners(NamedTuple):
    """The pixels of linear samples."""

    address: Any  # of channel 0 in a packed image
    valid: Any
    weight: Any


@device_function
def gather(image: tl.tensor, corners: Corners, channel: tl.tensor, lanes: tl.tensor) -> tl.tuple:
    """Load the corner pixels of a packed image in the dtype of their weights, with 0 for absent ones."""
    pixels = ()
    for k in tl.static_range(len(corners.address)):
        pixel = tl.load(image + (corners.address[k] + channel), corners.valid[k] & lanes, 0.0)
        pixels += (pixel.to(corners.weight[k].dtype),)
    return pixels


@device_function
def blend(corners: Corners, pixels: tl.tuple) -> tl.tensor:
    total = corners.weight[0] * pixels[0]
    for k in tl.static_range(1, len(pixels)):
        total = tl.fma(corners.weight[k], pixels[k], total)
    return total


@device_function
def add_blend(total: tl.tensor, corners: Corners, pixels: tl.tuple) -> tl.tensor:
    for k in tl.static_range(len(pixels)):
        total = tl.fma(corners.weight[k], pixels[k], total)
    return total


@device_function
def channel_offsets(channel: tl.tensor, steps: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    """Return where channels lie in an array that has these steps, or in an absent one.

    A tile has several channels only if they are neighbours. The compiler lays threads along them only if it
    sees that step of 1.
    """
    if steps is not None and TILE[1] == 1:
        channel = channel * steps.channel
    return channel


@device_function
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round ``value`` to the nearest number of ``dtype``."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        bits = value.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        value = tl.where(value == value, bits.to(tl.int32).to(tl.float32, bitcast=True), float("nan"))
    return value.to(dtype)
