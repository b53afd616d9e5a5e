"""Which input pixel each output copies, in exact arithmetic or in another library's."""

from collections.abc import Iterator, Sequence

import numpy as np

from subpixel.ops.resize.axes import HALF, ResizedAxis, split
from subpixel.ops.resize.libraries import Arithmetic
from subpixel.ops.resize.options import Resize

TORCH_SMALL = 128  # PyTorch has a separate CPU kernel for images of up to this height plus width
FLOAT32_INDICES = 2**24  # on a longer axis, float32 would skip and repeat whole pixels
_BLOCK = 2**13  # outputs computed at once


def nearest_pixels(axis: ResizedAxis, shape: Sequence[int], options: Resize) -> np.ndarray:
    """Return the input index of every output of ``axis``, for a result of ``shape``."""
    picks = np.empty(axis.m, np.int64)
    for outputs, block in pick_blocks(axis, shape, options):
        picks[outputs] = block
    return picks


def pick_blocks(
    axis: ResizedAxis, shape: Sequence[int], options: Resize
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield a few outputs at a time, with the input index of each."""
    last = -float(axis.step) / 2
    for first in range(0, axis.m, _BLOCK):
        outputs = np.arange(first, min(first + _BLOCK, axis.m), dtype=np.int64)
        positions = _positions(axis, outputs, last, shape, options)
        last, picks = positions[-1], positions.astype(np.int64)
        yield slice(first, first + _BLOCK), picks.clip(0, axis.n - 1, out=picks)


def arithmetic(options: Resize) -> Arithmetic:
    """Say whose rounding errors decide the picks. A rule that the library lacks is computed exactly."""
    rule = options.coordinate_transformation_mode, options.nearest_mode
    if rule == ("asymmetric", "floor"):
        return options.library.floor_picks
    return options.library.centred_picks if rule == ("half_pixel", "round_prefer_ceil") else "exact"


def torch_image(rank: int, options: Resize) -> Sequence[int]:
    """Return the two axes by whose lengths PyTorch chooses its kernel, or none if this is no image."""
    return options.axes if len(options.axes) == 2 else (2, 3) if rank == 4 else ()


def _positions(
    axis: ResizedAxis, outputs: np.ndarray, last: float, shape: Sequence[int], options: Resize
) -> np.ndarray:
    """Return the positions that the library truncates to indices. ``last`` is that of the output before."""
    kind, centred = arithmetic(options), options.nearest_mode == "round_prefer_ceil"
    if kind == "exact":
        return _exact(axis, outputs, options.nearest_mode)
    if kind == "reciprocal":
        return outputs * (1 / float(axis.scale))
    if kind == "summed":  # adding up the steps also adds up the rounding errors
        steps = np.full(len(outputs), float(axis.step))
        steps[0] += last
        return np.cumsum(steps)
    if kind == "float64" or max(axis.n, axis.m) > FLOAT32_INDICES:
        return (outputs + 0.5 * centred) * float(axis.step)
    if kind.startswith("torch"):
        image = torch_image(len(shape), options)
        small = len(image) == 2 and sum(shape[side] for side in image) <= TORCH_SMALL
        return _torch(axis, outputs, centred, small, kind == "torch_float64")
    step = np.float32(axis.step)
    if kind == "xla":  # XLA turns its division into a product with the reciprocal
        step = np.float32(axis.n) * (np.float32(1) / np.float32(axis.n * axis.scale))
    return (outputs + 0.5 * centred).astype(np.float32) * step


def _exact(axis: ResizedAxis, outputs: np.ndarray, nearest_mode: str) -> np.ndarray:
    shift = HALF if nearest_mode.startswith("round") else 0
    if nearest_mode in ("floor", "round_prefer_ceil"):
        return split(axis.origin + shift, axis.step, outputs)[0]
    return -split(shift - axis.origin, -axis.step, outputs)[0]


def _torch(axis: ResizedAxis, outputs: np.ndarray, centred: bool, small: bool, wide: bool) -> np.ndarray:
    """Return the positions that PyTorch's CPU kernels truncate, for contiguous input."""
    if small and not centred and axis.m in (axis.n, 2 * axis.n):
        return outputs // (axis.m // axis.n)
    step = float(axis.step) if wide and not small else float(np.float32(axis.step))
    positions = (outputs + 0.5 * centred) * step
    if centred and not small and not wide:  # one fused multiply-add, rounded before the half returns
        positions = (positions - 0.5).astype(np.float32).astype(np.float64) + 0.5
    return positions.astype(np.float32)
