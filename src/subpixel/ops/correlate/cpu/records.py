"""What the planners of correlation pass to its kernels."""

from typing import NamedTuple

from subpixel.cpu.records import Ints, OwnInts, OwnReals, Reals, View

BUNDLE = 4  # neighbouring pixels, which share their loads of b where their windows overlap
LARGEST_UNION = 2  # the most stops of such a bundle, over those of one window


class Size(NamedTuple):
    depth: int
    height: int
    width: int


class Offset(NamedTuple):
    z: int
    y: int
    x: int


class Padded(NamedTuple):
    """A planar copy of an array, with zeros before and after each line."""

    array: View
    lines: Reals  # [image][row][channel][pitch], where a line starts after the gap
    size: Size
    channels: int
    gap: int
    pitch: int
    parts: int  # of a row's channels, each of which a task copies
    tasks: int
    tail: int  # the zeros after the last line


class Shifts(NamedTuple):
    """Windows around each pixel's own index."""

    given: View
    result: View
    source: Padded
    size: Size  # of the result
    groups: int
    run: int  # a group's channels
    offsets: Ints  # rows of Offset
    taps: int
    chunk: int  # taps at a time
    tile: int  # pixels at a time, in whole vectors
    mirrored: int  # whether `given` has the pixels of the source, and is shifted with it
    by_channel: OwnReals  # [run][tile]
    by_tap: OwnReals  # [chunk][tile]
    places: OwnInts  # for each tap that reads a pixel: where that is among the lines,
    slots: OwnInts  # and the tap's place in `by_tap`


class StopPattern(NamedTuple):
    """Stop j is at ``floor(centre) + first + (j >> paired) * dilation + (j & paired)``."""

    length: int  # of b
    first: int
    last: int  # the last stop, from the first
    stops: int
    paired: int
    dilation: int
    order: int


class Windows(NamedTuple):
    """Windows around given centres."""

    a: View
    centres: View
    results: View  # or their gradient
    d_a: View
    d_centres: View
    b: Reals  # or its gradient, channels-last
    image_step: int
    pixel_step: int
    axes: Ints  # three rows of StopPattern, of which the last `rank` have a centre
    rank: int
    groups: int
    run: int  # a group's channels
    pixels: int  # of a
    tile: int  # pixels at a time, in whole vectors
    taps: int
    stops: int
    firsts: Ints  # each tap's first stop,
    corners: Ints  # and its corners' stops from there
    bundles: int  # whether neighbours may share their stops
    marks_nan: int  # whether a NaN centre gives NaN
    bands: int  # of b's first axis
    starts: OwnInts  # [3][tile]: the first stop of each window
    fractions: OwnReals  # [rank][tile]
    weights: OwnReals  # [corner][tile]
    slopes: OwnReals  # [rank][tile]
    by_channel: OwnReals  # [tile][run]
    by_stop: OwnReals  # [stop][tile]
    by_tap: OwnReals  # [tap][tile]
    union: OwnReals  # [stop][BUNDLE]
    places: OwnInts  # for each stop that is inside b: where it is,
    slots: OwnInts  # and its number
