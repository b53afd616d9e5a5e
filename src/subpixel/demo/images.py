"""The two images to align, at a size that trains quickly."""

import dataclasses
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from subpixel import resize

MAX_PIXELS = 96_000
MIN_SIDE = 32


class BadImageError(ValueError):
    """An image cannot be read, or is too small to align."""


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two (H, W, 3) float32 images from 0 to 1. ``source`` is to be moved onto ``target``.

    ``true_shift`` is the measured horizontal shift from each target pixel to its match in the source,
    NaN where unknown. It only scores the result.
    """

    target: np.ndarray
    source: np.ndarray
    true_shift: np.ndarray | None = None


def stereo_pair() -> Pair:
    """Return the motorcycle of the Middlebury 2014 stereo set, which scikit-image ships."""
    import skimage.data

    left, right, disparity = skimage.data.stereo_motorcycle()
    size = _working_size(*disparity.shape)
    shift = np.where(np.isfinite(disparity), -disparity * size[1] / disparity.shape[1], np.nan)
    return Pair(
        _scaled(left / np.float32(255), size),
        _scaled(right / np.float32(255), size),
        resize(shift, sizes=size, axes=(0, 1)),
    )


def open_pair(target_path: Path, source_path: Path) -> Pair:
    """Read two image files of any size and colour mode, and stretch the second to the first's shape."""
    target, source = _open(target_path), _open(source_path)
    size = _working_size(*target.shape[:2])
    if min(size) < MIN_SIDE:
        raise BadImageError(f"{target_path} is too narrow: it would be trained at {size[1]}×{size[0]} pixels")
    return Pair(_scaled(target, size), _scaled(source, size))


def _open(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as file:
            pixels = _colours(ImageOps.exif_transpose(file))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadImageError(f"cannot read {path}: {reason}") from error
    height, width = pixels.shape[:2]
    if min(height, width) < MIN_SIDE:
        raise BadImageError(f"{path} has {width}×{height} pixels, expected at least {MIN_SIDE} a side")
    return pixels


def _colours(image: Image.Image) -> np.ndarray:
    if not image.mode.startswith(("I", "F")):
        return np.asarray(image.convert("RGBA"))[..., :3] / np.float32(255)
    # 16-bit and float images have no fixed white, and Pillow's conversion would clip them at 255.
    grey = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    grey = (grey - grey.min()) / (np.ptp(grey) or 1)
    return np.repeat(grey[..., None].astype(np.float32), 3, axis=2)


def _working_size(height: int, width: int) -> tuple[int, int]:
    scale = min(math.sqrt(MAX_PIXELS / (height * width)), 1)
    return round(height * scale), round(width * scale)


def _scaled(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return resize(image, sizes=size, axes=(0, 1), mode="linear", antialias=True)
