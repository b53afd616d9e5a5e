"""What the planner passes to the kernel."""

import enum
from typing import NamedTuple

from subpixel.cpu.records import Doubles, Ints, OwnInts, OwnReals, View


class Mode(enum.IntEnum):
    AVG = 0
    MAX = 1  # the largest sample
    ONNX_MAX = 2  # the largest weighted corner


class Boxes(NamedTuple):
    """Where the samples lie."""

    bins_y: int
    bins_x: int
    ratio: int
    aligned: int
    narrow: int  # whether coordinates are rounded as in float32
    scale: Doubles
    rows: Doubles
    jets: Doubles
    has_jets: int


class Tasks(NamedTuple):
    order: Ints  # the boxes, by image
    jobs: Ints  # [job]: image, first and last in `order`, whether to read the whole image
    block: int  # channels of one task


class Buffers(NamedTuple):
    """Each worker's private memory."""

    capacity: int  # of a tap list
    lists: OwnInts
    list_weights: OwnReals
    tile: OwnReals
    values: OwnReals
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
    pooled: View  # the result, or its gradient, as (box, channel, bin)
    sensitive: int
    channels: int
    height: int
    width: int
    boxes: Boxes
    tasks: Tasks
    own: Buffers
