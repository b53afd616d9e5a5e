"""Which input pixel each output copies, in exact arithmetic or in another library's."""

from collections.abc import Iterator, Sequence

import numpy as np

from subpixel.ops.resize.axes import HALF, Axis, split
from subpixel.ops.resize.options import PILLOW, TORCH, Resize

TORCH_SMALL = 128  # PyTorch has a separate CPU kernel for images of up to this height plus width
_BLOCK = 2**13  # outputs computed at once


def nearest_pixels(axis: Axis, shape: Sequence[int], options: Resize) -> np.ndarray:
    """The input index of every output of ``axis``, for a result of ``shape``."""
    picks = np.empty(axis.m, np.int64)
    for outputs, block in pick_blocks(axis, shape, options):
        picks[outputs] = block
    return picks


def pick_blocks(axis: Axis, shape: Sequence[int], options: Resize) -> Iterator[tuple[slice, np.ndarray]]:
    """The same, a few outputs at a time."""
    last = -float(axis.step) / 2
    for first in range(0, axis.m, _BLOCK):
        outputs = np.arange(first, min(first + _BLOCK, axis.m), dtype=np.int64)
        positions = _positions(axis, outputs, last, shape, options)
        last, picks = positions[-1], positions.astype(np.int64)
        yield slice(first, first + _BLOCK), picks.clip(0, axis.n - 1, out=picks)


def _positions(
    axis: Axis, outputs: np.ndarray, last: float, shape: Sequence[int], options: Resize
) -> np.ndarray:
    """What the library truncates to an index. ``last`` is that of the output before."""
    rule = options.coordinate_transformation_mode, options.nearest_mode
    centred = rule == ("half_pixel", "round_prefer_ceil")
    like = options.like if centred or rule == ("asymmetric", "floor") else "onnx"
    if like in TORCH:
        image = (2, 3) if len(shape) == 4 and len(options.axes) != 2 else options.axes
        small = len(image) == 2 and sum(shape[side] for side in image) <= TORCH_SMALL
        positions = _torch(axis, outputs, centred, small, like == "torch_float64")
    elif like == "opencv" and not centred:
        positions = outputs * (1 / float(axis.scale))
    elif like in ("opencv", "pillow") and centred:  # both add up the steps, and so the rounding errors
        steps = np.full(len(outputs), float(axis.step))
        steps[0] += last
        positions = np.cumsum(steps)
    elif like in PILLOW and centred:  # its 16-bit images take the path of a general transform
        positions = (outputs + 0.5) * float(axis.step)
    elif like == "tensorflow":
        positions = (outputs + 0.5 * centred).astype(np.float32) * np.float32(axis.step)
    elif like == "jax" and centred:  # XLA turns its division into a product with the reciprocal
        step = np.float32(axis.n) * (np.float32(1) / np.float32(axis.n * axis.scale))
        positions = (outputs + 0.5).astype(np.float32) * step
    else:
        positions = _exact(axis, outputs, options.nearest_mode)
    return positions


def _exact(axis: Axis, outputs: np.ndarray, nearest_mode: str) -> np.ndarray:
    shift = HALF if nearest_mode.startswith("round") else 0
    if nearest_mode in ("floor", "round_prefer_ceil"):
        return split(axis.origin + shift, axis.step, outputs)[0]
    return -split(shift - axis.origin, -axis.step, outputs)[0]


def _torch(axis: Axis, outputs: np.ndarray, centred: bool, small: bool, wide: bool) -> np.ndarray:
    """The positions that PyTorch's CPU kernels truncate, for contiguous input."""
    if small and not centred and axis.m in (axis.n, 2 * axis.n):
        return outputs // (axis.m // axis.n)
    step = float(axis.step) if wide and not small else float(np.float32(axis.step))
    positions = (outputs + 0.5 * centred) * step
    if centred and not small and not wide:  # one fused multiply-add, rounded before the half returns
        positions = (positions - 0.5).astype(np.float32).astype(np.float64) + 0.5
    return positions.astype(np.float32)
