"""PIL images as arrays, and back. This module is loaded only for a caller who has such an image."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import changing_axes

_UNBLENDED = ("1", "P", "PA")
_PREMULTIPLIED = {"LA": "La", "RGBA": "RGBa"}
_SIGNS = np.array([0, 128, 128], np.uint8)  # the last two bytes of LAB are signed


def outline(image: Image.Image) -> np.ndarray:
    """An array with the axes that can be resized, for the checks of arguments."""
    image.load()  # some formats learn their size only then
    return np.broadcast_to(np.uint8(0), (image.height, image.width))


def resized(image: Image.Image, options: Resize, run: Callable[[np.ndarray, Resize], Any]) -> Image.Image:
    """An image with the mode, palette and ``info`` of ``image``. ``run`` resizes an array."""
    if options.mode != "nearest" and image.mode in _UNBLENDED:
        if options.like != "pillow":
            raise ValueError(
                f"input is an image of mode {image.mode!r}, whose values cannot be blended: convert it, "
                "or pass mode='nearest' or like='pillow'"
            )
        options = options._replace(mode="nearest", antialias=False, exclude_outside=False)
    blends = options.mode != "nearest"
    by_alpha = blends and options.like == "pillow" and image.mode in _PREMULTIPLIED
    if by_alpha and changing_axes((image.height, image.width), options):
        return resized(image.convert(_PREMULTIPLIED[image.mode]), options, run).convert(image.mode)

    pixels = np.asarray(image)
    if image.mode == "LAB":
        values = run(pixels ^ _SIGNS, options) ^ _SIGNS
    elif image.mode == "I" and blends:
        values = run(pixels.astype(np.float64), options)
        values = np.trunc(np.nan_to_num(values + np.copysign(0.5, values))).clip(-(2**31), 2**31 - 1)
    else:
        values = run(pixels, options)
    data = np.packbits(values, axis=1) if image.mode == "1" else values.astype(pixels.dtype, copy=False)
    result = Image.frombytes(image.mode, values.shape[1::-1], data.tobytes())
    if image.mode in ("P", "PA") and image.palette:
        result.putpalette(image.getpalette(image.palette.mode) or [], image.palette.mode)
    result.info = image.info.copy()
    return result
