"""What the planner passes to the kernel."""

import enum
from typing import NamedTuple

from subpixel.cpu.records import Doubles, Ints, OwnInts, OwnReals, Reals, View


class Mode(enum.IntEnum):
    AVG = 0
    MAX = 1  # the largest sample
    ONNX_MAX = 2  # the largest weighted corner


class Boxes(NamedTuple):
    """Where the samples lie."""

    rank: int
    bins_z: int  # an image is a volume with one plane and one layer of bins
    bins_y: int
    bins_x: int
    ratio: int
    aligned: int
    narrow: int  # whether coordinates are rounded as in float32
    scale: Doubles
    rows: Doubles
    jets: Doubles
    has_jets: int


class Sorting(NamedTuple):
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
    ends: Ints  # [image + 3]
    rows: Doubles  # these three are the results
    order: Ints
    jobs: Ints


class Tasks(NamedTuple):
    order: Ints  # the boxes, by image
    jobs: Ints  # [job]: image, first and last in `order`, whether to read a band whole, its first plane
    block: int  # channels of one task
    band: int  # planes of one task,
    halo: int  # and those after them that it may read


class Buffers(NamedTuple):
    """Each worker's private memory."""

    capacity: int  # of a tap list
    starts: OwnInts  # the lists of x, then y, then z
    lists: OwnInts
    list_weights: OwnReals
    unit: OwnInts  # a list of one tap
    one: OwnReals
    due: OwnInts  # [layer]: whether this task works on it
    marks: OwnInts  # [x]
    runs: OwnInts  # [run]: first x, length
    line: OwnReals  # [x][channel]
    tile: OwnReals  # one layer of bins
    places: OwnInts  # of one sample's corners,
    shares: OwnReals  # and their weights
    best: OwnReals
    winners: OwnInts
    slab: OwnReals
    selector_slab: OwnReals


class Pooling(NamedTuple):
    backward: int
    mode: int  # a Mode
    image: View  # the input, or its gradient
    in_place: int  # whether it is channels-last reals, which need no slab
    selector: View
    selects_itself: int  # whether the largest of the selector is the result, and the image is not read
    pooled: View  # the result, or its gradient, as (box, channel, bin)
    sensitive: int
    channels: int
    depth: int
    height: int
    width: int
    boxes: Boxes
    tasks: Tasks
    own: Buffers
