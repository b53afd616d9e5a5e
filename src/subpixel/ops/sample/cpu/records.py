"""What the sampler's planner passes to its kernels. Steps in images count bytes.

A *tap* is one pixel of a sample, with its weight. An *item* is an entry of the batch, and a *tile* is some
successive positions of one item. A *slab* is a stretch of an image's first axis.
"""

import enum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from subpixel.cpu.records import Address, Doubles, Ints, OwnBytes, OwnDoubles, OwnInts, OwnReals, Reals, View

if TYPE_CHECKING:  # The planner writes a number, and the vector language finds a Value.
    Word: TypeAlias = Any
else:
    Word = int

TILE = 256  # the most positions handled at once,
PLANE = TILE + 16  # and the step from one row of a tile's tables to the next


class Traits(NamedTuple):
    """Chooses a compiled variant."""

    kernel: str  # "gather", "dot" or "scatter"
    rank: int
    taps: int
    stored: str  # the dtype of the image
    float64_positions: bool
    wide_offsets: bool  # whether offsets into an image need 64 bits
    unweighted: bool  # whether the simpler loops in ``nearest`` serve
    keeps_flat: bool  # whether the weights add up to 1, and a flat region must come out exactly flat
    adds_flow: bool = False  # whether a flow is added to the positions that a matrix gives
    has_fills: bool = False  # these are properties of ``Sampler``
    votes: bool = False
    antialiases: bool = False


class Source(enum.IntEnum):
    """What gives the positions: an array of one of three kinds, or a matrix."""

    POINTS = 0
    GRID = 1
    FLOW = 2
    AFFINE = 3
    PROJECTIVE = 4


class Numbers(NamedTuple):
    """Is a row of ``Geometry.numbers``: the fields of a ``core.taps.AxisRule``, and more."""

    origin: Word
    scale: Word
    shift: Word
    lowest: Word
    highest: Word
    period: Word
    base: Word
    turn_up: Word
    turn_down: Word
    floor: Word
    ceiling: Word
    interior_from: Word  # strictly between these, no rule of the border applies
    interior_to: Word
    slack: Word  # see ``Sampler.slack``


class Constant(enum.IntEnum):
    """The entries of ``Geometry.constants``."""

    FILL = 0  # the value of a missing pixel
    OUTSIDE = 1  # the result at a position that is outside,
    UNKNOWN = 2  # and at one that is NaN
    FILLS = 3  # from here on, the fill of each channel if they differ


OWN_FILL = 1.0  # as the result at a position that is outside, this then stands for each channel's fill


class Counts(NamedTuple):
    """Is a row of ``Geometry.counts``."""

    n: Word
    step: Word
    order: Word
    first: Word
    period: Word
    turn: Word
    blank: Word
    size: Word  # of the result, for a flow or a matrix
    widest: Word  # see ``probes.widest``


class Geometry(NamedTuple):
    """Says where the samples lie, and how their taps are found and weighed."""

    numbers: Doubles  # [axis]
    counts: Ints  # [axis]
    polynomials: Reals  # [axis][weight or slope][tap][power]
    constants: Reals  # [Constant]
    source: Word  # a Source
    fuses: Word  # see ``core.taps.fuses_grid``
    to_even: Word  # how the nearest pixel is chosen at a tie
    drops_nan: Word
    positions: View  # as (item, component, position); a matrix as (item, row, column)
    sharing: Word  # consecutive items that have the same positions
    below: Word  # from a first tap to pixels that the result's next rows will most likely need
    flow: View  # one that goes with a matrix
    flow_sharing: Word
    label_bias: Word  # added to unsigned labels, so that they can be compared as signed ones


class Pixels(NamedTuple):
    """Describes the image, or its gradient. ``Counts.step`` has the steps of its axes."""

    address: Address
    item_step: Word
    channel_step: Word
    sharing: Word
    channels: Word
    # If not 0, vectors run across positions, and this many channels lie together. Else across channels.
    interleaved: Word


class Samples(NamedTuple):
    """Describes the value of each channel at each position."""

    array: View
    sharing: Word
    in_place: Word  # whether it is laid out as a tile is
    length: Word  # positions of an item
    tile: Word
    tiles: Word  # of a task
    block: Word  # channels handled at once


class Buffers(NamedTuple):
    """Each worker's private memory. Most are [row][position of the tile]."""

    matrix: OwnDoubles
    given: OwnDoubles  # [component], as the array has them
    positions: OwnDoubles  # [axis]
    weights: OwnReals  # [axis][weight or slope][tap]
    starts: OwnInts  # of the first tap
    offsets: OwnInts  # [axis][tap], near the border; negative where there is no pixel
    substitutes: OwnReals  # the result where there is no sample,
    absent: OwnInts  # and whether that is so
    lists: OwnInts  # the first positions of the interior vectors, then of the others
    values: OwnReals
    dots: OwnReals  # [axis]
    footprints: OwnDoubles  # these three serve `probing`
    shares: OwnReals
    sums: OwnReals


class Slopes(NamedTuple):
    """Says where ``dot`` writes. What is not wanted has the address 0."""

    array: View
    sums: Doubles  # [task][row][column], for a matrix


class Slabs(NamedTuple):
    """Says how ``scatter`` is shared out. A task owns some channels of one slab."""

    array: View  # as (item, channel, pixel)
    window: OwnReals  # where a task adds up, unless that is the array itself
    number: Word  # of an image
    parts: Word  # of its channels
    plane: Word  # pixels at one index of the first axis
    extents: Doubles  # [item][tile]: the lowest and the highest position on the first axis
    picks: OwnInts  # all positions of a tile, and then those that reach the slab


class Interleaving(NamedTuple):
    """The argument of ``kernels.interleave``."""

    source: Address
    target: Address
    pixels: Word  # of an image, and at least 16
    share: Word  # of a task
    channels: Word
    itemsize: Word


class OuterAxis(NamedTuple):
    """An axis that a kernel only loops over."""

    length: Word
    source_step: Word
    target_step: Word


class AxisTaps(NamedTuple):
    """Resamples one axis on its own."""

    pixels: Ints = 0  # [result][tap]; pixel n is the fill
    weights: Reals = 0  # [result][tap]
    taps: Word = 0  # of a result
    n: Word = 0  # pixels of the input,
    size: Word = 0  # and of the result


class Prefilter(NamedTuple):
    """Filters one axis. The views are (line, pixel), and ``outer`` leads to further lines."""

    source: View
    target: View
    outer: Ints  # rows of OuterAxis
    outer_axes: Word
    lines: Word
    width: Word  # lines handled at once
    n: Word  # pixels, with the margins
    margin: Word
    clamps: Word
    mirrors: Word
    transposed: Word
    bridges: Word  # whether it steps over pixels that are not finite
    sweeps: Word
    terms: Word  # of a sweep's start
    reals: Reals  # the fill, then for each sweep its pole and the weights of its start
    pixels: Ints  # [sweep]: what those weigh
    blend: AxisTaps  # if it has taps, the target gets samples of the coefficients in their place
    tile: OwnReals
    blended: OwnReals
    gaps: OwnBytes  # like the tile: 0 for a finite pixel, else 1 for NaN, 2 for ∞ and 3 for −∞
