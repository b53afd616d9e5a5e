"""What the planner passes to the kernels, and the words that they share.

An image is a volume of one plane. A volume is cut into *bands* of planes, and a *layer* is the bins of a box
at one z. A *tap* is a pixel's index along one axis, with its weight. A *slab* holds a task's channels of one
band, channels-last. A range excludes its ``end``.
"""

import enum
from typing import NamedTuple

from subpixel.cpu.records import Doubles, Ints, OwnInts, OwnReals, Reals, View

GIVES_ZEROS, GIVES_NAN = -1, -2  # the "image" of the job for boxes that have none


class Mode(enum.IntEnum):
    AVG = 0
    MAX = 1  # the largest sample
    ONNX_MAX = 2  # the largest weighted corner


class Job(NamedTuple):
    """Some boxes of one image, and one band of it. A task is a job's work on one block of channels."""

    image: int
    first: int  # of its boxes in `order`
    end: int
    reads_whole: int  # whether to read the whole band, or else only what each box covers
    first_plane: int


class PixelRange(NamedTuple):
    """Adjacent pixels along x that a box touches."""

    first: int
    pixels: int


class Boxes(NamedTuple):
    """Where the samples lie."""

    rank: int
    bins_z: int
    bins_y: int
    bins_x: int
    sampling_ratio: int
    aligned: int
    in_float32: int  # whether coordinates are rounded as in float32
    scale: Doubles
    rows: Doubles  # [box]: the image's index and two corners
    jets: Doubles  # [box][axis][3]: see ``rule``
    has_jets: int


class Sorting(NamedTuple):
    """The argument of ``sorting.sort``, which groups the boxes by image and cuts them into jobs."""

    singles: Reals  # the boxes as given, in one of two types
    doubles: Doubles
    is_double: int
    box_step: int
    column_step: int
    boxes: int
    rank: int
    scale: Doubles
    images: int
    pixels: int  # of an image
    pieces: int  # into which each image's boxes are cut
    bands: int
    band: int
    ends: Ints  # [image + 3]: the counters of the sort
    rows: Doubles  # these three are the results
    order: Ints
    jobs: Ints


class Tasks(NamedTuple):
    """How the pooling is shared among tasks."""

    order: Ints  # the boxes, by image
    jobs: Ints  # rows of Job
    block: int  # channels of one task
    band: int  # planes of one task,
    halo: int  # and those after them that it may read


class Buffers(NamedTuple):
    """Each worker's private memory."""

    capacity: int  # the taps of one axis
    tap_starts: OwnInts  # these three hold the taps of x, then y, then z
    tap_pixels: OwnInts
    tap_weights: OwnReals
    unit: OwnInts  # these two hold an axis of one tap
    one: OwnReals
    in_band: OwnInts  # [layer]: whether this task works on it
    touched: OwnInts  # [x]: whether the box has a tap there
    ranges: OwnInts  # rows of PixelRange
    line: OwnReals  # [x][channel]
    tile: OwnReals  # one layer, as [bin][channel]
    corners: OwnInts  # the offsets of one sample's corners in the slab
    corner_weights: OwnReals
    maximum: OwnReals  # [channel]: the largest candidate so far,
    argmax: OwnInts  # and its number
    slab: OwnReals
    selector_slab: OwnReals


class Pooling(NamedTuple):
    """The argument of ``kernels.pool``, which serves both passes."""

    backward: int
    mode: int  # a Mode
    image: View  # the input, or its gradient
    in_place: int  # whether it is channels-last reals, which need no slab
    selector: View  # the array whose maxima say which samples count
    selects_itself: int  # whether those maxima are the result, and the image is not read
    pooled: View  # the result, or its gradient, as (box, channel, bin)
    position_sensitive: int
    channels: int
    depth: int
    height: int
    width: int
    boxes: Boxes
    tasks: Tasks
    own: Buffers
