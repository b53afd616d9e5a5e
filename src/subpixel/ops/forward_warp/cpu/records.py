"""What the planner of forward warping passes to its kernels."""

from typing import NamedTuple

from subpixel.cpu.records import OwnReals, Reals, View


class Weighting(NamedTuple):
    """The argument of every kernel here. For a mean, a pixel's values end with one for its weight."""

    values: Reals  # [image][pixel][step]
    array: View  # the input, the result or its gradient
    weight: View
    d_input: View
    d_weight: View
    channels: int
    step: int  # one more than the channels, for a mean
    pixels: int
    tile: int
    by_channel: OwnReals  # [tile][channels]
    by_pixel: OwnReals  # [tile]
