"""What the planner passes to the kernels. Steps in images count bytes."""

import enum
from typing import NamedTuple

from subpixel.cpu.records import Address, Doubles, Ints, OwnBytes, OwnDoubles, OwnInts, OwnReals, Reals, View

TILE = 256  # the most positions handled at once,
PLANE = TILE + 16  # and the step from one row of a tile's tables to the next


class Traits(NamedTuple):
    """Chooses a compiled variant."""

    verb: str  # "gather", "dot" or "scatter"
    rank: int
    taps: int
    stored: str  # the dtype of the image
    precise: bool  # whether positions are float64
    large: bool  # whether offsets into an image need 64 bits
    direct: bool  # whether ``nearest`` serves
    level: bool  # whether the weights add up to 1, and a flat region must come out exactly flat


class Source(enum.IntEnum):
    POINTS = 0
    GRID = 1
    FLOW = 2
    AFFINE = 3
    PROJECTIVE = 4


class Numbers(NamedTuple):
    """One row of ``Geometry.numbers``: the fields of a ``core.taps.Axis``, and more."""

    origin: float
    scale: float
    shift: float
    lowest: float
    highest: float
    period: float
    base: float
    turn_up: float
    turn_down: float
    floor: float
    ceiling: float
    plain_from: float  # strictly between these, no rule of the border applies
    plain_to: float
    slack: float  # see ``Sampler.slack``


class Constant(enum.IntEnum):
    """The entries of ``Geometry.constants``."""

    FILL = 0  # the value of a missing pixel
    OUTSIDE = 1  # the result at a position that is outside,
    UNKNOWN = 2  # and at one that is NaN


class Counts(NamedTuple):
    """One row of ``Geometry.counts``."""

    n: int
    step: int
    order: int
    first: int
    period: int
    turn: int
    blank: int
    size: int  # of the result, for a flow or a matrix


class Geometry(NamedTuple):
    numbers: Doubles  # [axis]
    counts: Ints  # [axis]
    polynomials: Reals  # [axis][weight or slope][tap][power]
    constants: Reals  # [Constant]
    source: int  # a Source
    fuses: int  # see ``core.taps.fuses_grid``
    to_even: int  # how the nearest pixel is chosen at a tie
    drops_nan: int
    positions: View  # as (item, component, position); a matrix as (item, row, column)
    sharing: int  # consecutive items that have the same positions
    below: int  # from a first tap to pixels that the result's next rows will most likely need


class Pixels(NamedTuple):
    """The image, or its gradient. ``Counts.step`` has the steps of its axes."""

    address: Address
    item_step: int
    channel_step: int
    sharing: int
    channels: int
    # If not 0, vectors run across positions, and this many channels lie together. Else across channels.
    run: int


class Rows(NamedTuple):
    """The value of each channel at each position."""

    array: View
    sharing: int
    in_place: int  # whether it is laid out as a tile is
    length: int  # positions of an item
    tile: int
    tiles: int  # of a task
    block: int  # channels handled at once


class Buffers(NamedTuple):
    """Each worker's private memory. Most are [row][position of the tile]."""

    matrix: OwnDoubles
    given: OwnDoubles  # [component], as the array has them
    positions: OwnDoubles  # [axis]
    weights: OwnReals  # [axis][weight or slope][tap]
    starts: OwnInts  # of the first tap
    offsets: OwnInts  # [axis][tap], near the border; negative where there is no pixel
    instead: OwnReals  # the result where there is no sample,
    absent: OwnInts  # and whether that is so
    lists: OwnInts  # the first positions of the plain vectors, then of the others
    values: OwnReals
    dots: OwnReals  # [axis]


class Slopes(NamedTuple):
    """Where dot writes."""

    array: View
    sums: Doubles  # [task][row][column], for a matrix


class Slabs(NamedTuple):
    """How scatter is shared out. A task owns some channels of a stretch of the image's first axis."""

    array: View  # as (item, channel, pixel)
    window: OwnReals  # where a task adds up, unless that is the array itself
    number: int
    parts: int
    plane: int  # pixels at one index of the first axis
    spans: Doubles  # [item][tile]: the lowest and the highest position on the first axis
    picks: OwnInts


class Interleaving(NamedTuple):
    source: Address
    target: Address
    pixels: int  # of an image, and at least 16
    share: int  # of a task
    channels: int
    itemsize: int


class Lines(NamedTuple):
    """One axis of the prefilter. The views are (line, pixel), and ``outer`` leads to further lines."""

    source: View
    target: View
    outer: Ints  # [axis]: its length, its step in the source and that in the target
    outer_axes: int
    lines: int
    width: int  # lines handled at once
    n: int  # pixels, with the margins
    margin: int
    clamps: int
    mirrors: int
    transposed: int
    bridges: int  # whether it steps over pixels that are not finite
    sweeps: int
    terms: int  # of a sweep's start
    reals: Reals  # the fill, then for each sweep its pole and the weights of its start
    pixels: Ints  # [sweep]: what those weigh
    tile: OwnReals
    gaps: OwnBytes  # like the tile: 0 for a finite pixel, else 1 for NaN, 2 for ∞ and 3 for −∞
