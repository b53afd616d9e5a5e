"""Mode ``"area"``, by which each library means something else. Rows are (pixels, weights), of one width."""

import math

import numpy as np

from subpixel.ops.resize.axes import ResizedAxis, split
from subpixel.ops.resize.options import Resize

Rows = tuple[np.ndarray, np.ndarray]

SLIVER = 1e-3  # of a pixel
TRACE = 2.0**-50  # the share of a sliver: too small to change a sum, but it decides whether a region is flat
NOISE = 1e-9  # a smaller share is a rounding error


def width(axis: ResizedAxis, options: Resize) -> int:
    return (axis.n // axis.m if options.library.area == "touched" else math.ceil(axis.step)) + 2


def kind(options: Resize, enlarges: bool) -> str:
    """Name the function below that the library follows. ``enlarges`` says whether any axis grows."""
    return "two_pixels" if enlarges and options.library.area == "without_slivers" else options.library.area


def rows(axis: ResizedAxis, outputs: np.ndarray, options: Resize, enlarges: bool) -> Rows:
    return _KINDS[kind(options, enlarges)](axis, outputs[:, None], np.arange(width(axis, options)))


def _covered(axis: ResizedAxis, outputs: np.ndarray, taps: np.ndarray) -> Rows:
    """Each pixel counts by how much of it the output covers."""
    (first, start), (last, end) = (split(side * axis.step, axis.step, outputs[:, 0]) for side in (0, 1))
    index = first[:, None] + taps
    shares = np.minimum((last - first + end)[:, None], taps + 1) - np.maximum(start[:, None], taps)
    shares = np.where((shares > 0) & (index < axis.n), shares, 0.0)
    return index, shares / shares.sum(axis=1, keepdims=True)


def _touched(axis: ResizedAxis, outputs: np.ndarray, taps: np.ndarray) -> Rows:
    """Adaptive average pooling gives equal weights to all pixels that an output overlaps."""
    first, end = outputs * axis.n // axis.m, ((outputs + 1) * axis.n + axis.m - 1) // axis.m
    return first + taps, (first + taps < end) / (end - first)


def _centres(axis: ResizedAxis, outputs: np.ndarray, taps: np.ndarray) -> Rows:
    """Pillow's box weighs equally the pixels whose centres it holds. Float64 settles those on an edge."""
    centre, side = (outputs + 0.5) * float(axis.step), max(float(axis.step), 1.0)
    first, end = (np.floor(centre + reach + 0.5).clip(0, axis.n) for reach in (-side / 2, side / 2))
    index = first.astype(np.int64) + taps
    distance = (index - centre + 0.5) * (1 / side)
    held = (index < end) & (distance > -0.5) & (distance <= 0.5)
    held[:, 0] |= ~held.any(axis=1)
    return index, held / held.sum(axis=1, keepdims=True)


def _without_slivers(axis: ResizedAxis, outputs: np.ndarray, taps: np.ndarray) -> Rows:
    """When shrinking, OpenCV drops the smallest shares, and does not make up for them."""
    step = 1 / float(axis.scale)
    start = outputs * step
    index = start.astype(np.int64) + taps
    shares = np.minimum(start + step, index + 1) - np.maximum(start, index)
    shares = np.where(shares > SLIVER, shares, TRACE * (shares > NOISE))
    return index, np.where(index < axis.n, shares, 0) / np.minimum(step, axis.n - start)


def _two_pixels(axis: ResizedAxis, outputs: np.ndarray, taps: np.ndarray) -> Rows:
    """If any axis grows, OpenCV blends two pixels on every axis, even on one that shrinks."""
    scale = float(axis.scale)
    first = np.minimum((outputs * (1 / scale)).astype(np.int64), axis.n - 1)
    beyond = (outputs + 1 - (first + 1) * scale).astype(np.float32)
    second = np.where((beyond > 0) & (first < axis.n - 1), beyond % 1, 0).astype(np.float64)
    return first + taps[:2], np.hstack([1 - second, second])


_KINDS = {f.__name__[1:]: f for f in (_covered, _touched, _centres, _without_slivers, _two_pixels)}
