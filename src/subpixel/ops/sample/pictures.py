"""Warp a PIL image. This module is loaded only for a caller who has such an image."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from subpixel.core.taps import Sampler, whole_number
from subpixel.ops.resize.pictures import KEYED, PREMULTIPLIED, SIGNS, UNBLENDED, around_key, shown_pixels

Run = Callable[[np.ndarray, Sequence[float]], np.ndarray]  # it warps (H, W, C) pixels, with these fills


def outline(image: Image.Image) -> np.ndarray:
    """Return an array with the image's rows, columns and bands, for the checks of arguments."""
    image.load()  # some formats learn their size only then
    dtype = np.float32 if image.mode == "F" else np.uint8
    return np.broadcast_to(dtype(0), (image.height, image.width, len(image.getbands())))


def warped(image: Image.Image, options: Sampler, run: Run) -> Image.Image:
    """Warp ``image``, and keep its mode, palette and ``info``."""
    bands, blends = len(image.getbands()), not options.picks
    fills = [*options.fills] if options.has_fills else [options.fill] * bands
    if blends and image.mode in UNBLENDED:
        raise ValueError(
            f"input is an image of mode {image.mode!r}, whose values cannot be blended: convert it, "
            "or pass mode='nearest' or mode='label'"
        )
    if options.votes and bands > 1:
        raise ValueError(f"mode='label' takes an image of one band, but input has the mode {image.mode!r}")
    if blends and image.mode in PREMULTIPLIED:  # colours are multiplied by their alpha while they are blended
        *colours, alpha = [whole_number(fill, 0, 255) for fill in fills]
        fills = [*[colour * alpha / 255 for colour in colours], float(alpha)]
        weighed = image.convert(PREMULTIPLIED[image.mode])
        return _like(weighed, run(np.asarray(weighed), fills)).convert(image.mode)

    pixels = np.atleast_3d(np.asarray(image))
    key = image.info.get("transparency") if blends and image.mode in KEYED else None
    if key is not None and np.size(key) == bands:
        shown = shown_pixels(pixels, key)
        shows_fill = options.border != "constant" or shown_pixels(np.array([[fills]]), key).item()
        if not (shows_fill and shown.all()):
            fills = [fill * shows_fill for fill in (*fills, 1.0)]
            return _like(image, around_key(pixels, shown, key, lambda x: run(x, fills)).astype(pixels.dtype))
    if image.mode == "LAB":
        fills = [float(whole_number(fill, 0, 255)) for fill in fills]  # Pillow's colours have no signs
        return _like(image, run(pixels ^ SIGNS, fills) ^ SIGNS)
    if image.mode == "1":  # Pillow's true values are bytes of 255
        return _like(image, np.packbits(run(pixels.view(np.uint8) > 0, fills), axis=1), options.size)
    return _like(image, run(pixels, fills).astype(pixels.dtype, copy=False))


def _like(image: Image.Image, values: np.ndarray, size: Sequence[int] = ()) -> Image.Image:
    height, width = size or values.shape[:2]
    result = Image.frombytes(image.mode, (width, height), values.tobytes())
    if image.mode in ("P", "PA") and image.palette:
        result.putpalette(image.getpalette(image.palette.mode) or [], image.palette.mode)
    result.info = image.info.copy()
    return result
