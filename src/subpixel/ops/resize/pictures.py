"""PIL images as arrays, and back. This module is loaded only for a caller who has such an image.

It is also their adapter, as far as ``frameworks.shortcut`` needs one.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from subpixel.core.call import Call
from subpixel.frameworks import numpy as arrays
from subpixel.frameworks import shortcut
from subpixel.ops.resize import resize_call
from subpixel.ops.resize.cpu import pillow
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import changing_axes, inside

_COPYING = ("nearest", "label")
UNBLENDED = ("1", "P", "PA")
PREMULTIPLIED = {"LA": "La", "RGBA": "RGBa"}
KEYED = ("L", "RGB", "I", "I;16", "I;16B")  # in which a file can name one colour as transparent
SIGNS = np.array([0, 128, 128], np.uint8)  # the last two bytes of LAB are signed


def outline(image: Image.Image) -> np.ndarray:
    """Return an array with the axes that can be resized, for the checks of arguments."""
    image.load()  # some formats learn their size only then
    shortcut.ADAPTERS[type(image)] = sys.modules[__name__]
    return np.ndarray(image.size[::-1], np.uint8, b"\0", strides=(0, 0))


def describe(images: Sequence[Image.Image]) -> tuple[bool] | None:
    """Return a call's key. Of an image, the checks of arguments ask only whether it is empty."""
    images[0].load()
    return (True,) if all(images[0].size) else None


def without_shape(state: tuple[bool]) -> tuple[bool]:
    return state


def prepare(call: Call) -> Callable[[Sequence[Any]], Image.Image]:
    options = call.options
    return lambda point: resized(point[1], options)


def run(call: Call) -> Image.Image:
    image: Any = call.arrays[0]
    return resized(image, call.options)


def _resized_array(pixels: np.ndarray, options: Resize) -> np.ndarray:
    adapter: Any = arrays
    return arrays.run(resize_call(adapter, pixels, options, False))


def resized(image: Image.Image, options: Resize) -> Image.Image:
    """Resize ``image``, and keep its mode, palette and ``info``."""
    if options.mode == "label" and (image.mode == "F" or len(image.getbands()) > 1):
        raise ValueError(
            f"input is an image of mode {image.mode!r}, but mode 'label' needs one whole number a pixel, "
            "as in '1', 'L', 'P', 'I' or 'I;16'"
        )
    if options.mode not in _COPYING and image.mode in UNBLENDED:
        if options.like != "pillow":
            raise ValueError(
                f"input is an image of mode {image.mode!r}, whose values cannot be blended: convert it, "
                "or pass mode='nearest', mode='label' or like='pillow'"
            )
        options = options._replace(mode="nearest", antialias=False, exclude_outside=False)
    key: Any = image.info.get("transparency") if image.mode in KEYED else None
    if options.mode not in _COPYING and key is None and (result := pillow.resized(image, options)):
        result.info = image.info.copy()
        return result
    blends = options.mode not in _COPYING and bool(changing_axes((image.height, image.width), options))
    if blends and image.mode in PREMULTIPLIED:
        return _by_alpha(image, options)

    pixels = np.asarray(image)
    is_keyed = blends and key is not None and np.size(key) == len(image.getbands())
    if is_keyed and not (shown := shown_pixels(pixels, key)).all():
        values = around_key(pixels, shown, key, lambda x: _resized_array(x, options))
    elif image.mode == "LAB":
        values = _resized_array(pixels ^ SIGNS, options) ^ SIGNS
    elif image.mode == "I" and options.mode not in _COPYING:
        values = _resized_array(pixels.astype(np.float64), options)
        values = np.trunc(np.nan_to_num(values + np.copysign(0.5, values))).clip(-(2**31), 2**31 - 1)
    else:
        values = _resized_array(pixels, options)
    data = np.packbits(values, axis=1) if image.mode == "1" else values.astype(pixels.dtype, copy=False)
    result = Image.frombytes(image.mode, values.shape[1::-1], np.ascontiguousarray(data).data)
    if image.mode in ("P", "PA") and image.palette:
        result.putpalette(image.getpalette(image.palette.mode) or [], image.palette.mode)
    result.info = image.info.copy()
    return result


def _by_alpha(image: Image.Image, options: Resize) -> Image.Image:
    """Colours are multiplied by their alpha while they are blended. What lies beyond a crop is not."""
    result = resized(image.convert(PREMULTIPLIED[image.mode]), options).convert(image.mode)
    if not (options.roi and options.extrapolation_value):
        return result
    within = [range(result.height), range(result.width)]
    for axis in changing_axes((image.height, image.width), options):
        within[axis.axis] = inside(axis, options)
    box = within[1].start, within[0].start, within[1].stop, within[0].stop
    framed = resized(image, options._replace(mode="nearest", antialias=False))
    framed.paste(result.crop(box), box)
    return framed


def shown_pixels(pixels: np.ndarray, key: int | tuple[int, ...]) -> np.ndarray:
    """Return, as (H, W, 1), whether each pixel has another colour than the transparent one."""
    return (np.atleast_3d(pixels) != key).any(axis=2, keepdims=True)


def around_key(
    pixels: np.ndarray, shown: np.ndarray, key: int | tuple[int, ...], run: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Blend only the pixels that are ``shown``. An output that they cover less than half is transparent."""
    blended = run(np.dstack([np.atleast_3d(pixels) * shown, shown]).astype(np.float64))
    colours, alpha, limits = blended[..., :-1], blended[..., -1:], np.iinfo(pixels.dtype)
    colours = np.where(alpha >= 0.5, np.floor(colours / np.maximum(alpha, 0.5) + 0.5), key)
    return colours.clip(limits.min, limits.max)
