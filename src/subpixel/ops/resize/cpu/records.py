"""What the planners pass to the kernels."""

import enum
from typing import NamedTuple

from subpixel.cpu.records import (
    Address,
    Bytes,
    Doubles,
    Ints,
    OwnBytes,
    OwnDoubles,
    OwnInts,
    OwnReals,
    Reals,
    View,
)


class Order(enum.IntEnum):
    COLUMNS_FIRST = 0
    ROWS_FIRST = 1
    BOTH_AT_ONCE = 2


class Axis(NamedTuple):
    """A sparse matrix by rows, cut into bands of outputs."""

    starts: Ints
    inputs: Ints
    weight: Reals
    bands: Ints  # [band]: first and last output, first and last input
    band_count: int
    resampled: int  # 0: the identity, with no matrix


class Shuffles(NamedTuple):
    """Columns resampled a vector at a time, by permuting one vector of the input for each tap."""

    chunks: int = 0  # of a band; 0 if the columns do not allow it
    taps: int = 0
    places: Ints = 0  # [band][chunk]: where it goes and where it reads, within the band
    lanes: Bytes = 0  # [band][chunk][tap][lane], as 32-bit integers
    weights: Reals = 0


class Blending(NamedTuple):
    source: View  # as (outer, row, column × inner)
    target: View
    source_in_place: int
    target_in_place: int
    reader: int  # movers for reals
    writer: int
    shuffles: Shuffles
    inner: int
    order: int  # an Order
    needed: Bytes  # [plane]: whether a later pass reads it; the pattern repeats
    period: int
    turn: int  # how many rows are transposed at once to resample columns; 0 for none
    first: OwnReals  # a tile of the source,
    last: OwnReals  # of the target,
    middle: OwnReals  # and between the axes
    turned: OwnReals  # transposed rows before
    blended: OwnReals  # and after


class Picking(NamedTuple):
    source: Bytes
    source_plane: Address  # strides, in bytes
    source_row: Address
    target: Bytes
    shuffles: Shuffles
    rows: Ints
    columns: Ints
    target_rows: int
    target_columns: int
    item: int  # bytes
    roomy: Address  # the first columns, after which a pixel follows in both rows
    doubles: int  # whether each pixel is a number that is repeated once, in rows of a cache line or more
    total: int  # rows of all planes
    band: int


class Filter(enum.IntEnum):
    NEAREST = 0
    TOUCHED = 1  # the areas, named as in ``areas``
    COVERED = 2
    CENTRES = 3
    TWO_PIXELS = 4
    WITHOUT_SLIVERS = 5
    LINEAR = 6
    CUBIC = 7
    LANCZOS = 8
    HAMMING = 9
    MKS2013 = 10
    MKS2021 = 11


class Line(NamedTuple):
    """Where an axis's outputs lie: each is ``whole + part / denominator`` after the one before."""

    n: Address
    m: int
    whole: int
    part: int
    denominator: int
    filter: int  # a Filter
    width: int
    exclude_outside: int
    numbers: Doubles  # the cubic coefficient or an area's scale, 1 / the filter's stretch, and its radius
    picks: Ints  # for nearest


class Stream(NamedTuple):
    inputs: View  # the input or its gradient, as (outer, line, pixel)
    outputs: View
    lines: int
    group: int  # lines handled at once,
    piece: int  # taps and outputs,
    span: int  # and inputs
    bands: Ints  # [band]: first and last output, first and last input, the first output's floor and part
    band_count: int
    divisors: Doubles  # [output], for the gradient of a filter that is wider than a piece
    weights: OwnDoubles
    common: OwnDoubles  # [line]: the value of all pixels so far, or NaN
    near: OwnDoubles  # [line][input]
    far: OwnDoubles  # [line][output]


class Summing(NamedTuple):
    """Chooses a compiled variant for blending."""

    keeps_flat: bool
    is_long: bool


class Traits(NamedTuple):
    """Chooses a compiled variant for pictures."""

    stored: str
    channels: int
    keeps_flat: bool


class Band(NamedTuple):
    """An axis as a matrix in which each output has as many neighbouring taps."""

    floor: int  # and part: where the first output lies
    part: int
    antialias: int
    taps: int
    firsts: Ints  # ascending
    weights: Reals  # [output][tap]


class Tables(NamedTuple):
    ranks: Ints  # [row + 1]: how many rows before it have a weight
    needed: Ints  # [rank]: the row
    starts: Ints  # [vector][slot]: its first value in a row
    across: Reals  # [vector][step][slot][tap]
    channels: int
    pixels: int  # in whole blocks
    slots: int  # of a vector
    taps: int  # of a step
    steps: int
    is_elastic: int  # whether the lines have only their lengths
    weights: OwnDoubles


class Frame(NamedTuple):
    """Where the pictures are. Strides are in bytes."""

    source: Address
    source_picture: Address
    source_row: Address
    target: Address
    target_picture: int
    target_row: int
    target_channel: int  # if not 0, the target has planes although the source has none
    height: int  # of the target
    width: int
    rounds: int  # whether to round between the axes
    bands: int
    row: OwnBytes  # one of the target, before it is split into planes


class Blend(NamedTuple):
    source_bytes: Address  # of a row of the source,
    slack: int  # and beyond it that may be loaded
    source_end: Address
    taps: int  # the band of the rows
    firsts: Ints
    down: Reals
    ranks: Ints  # as in Tables
    needed: Ints
    starts: Ints
    across: Reals
    blocks: int
    steps: int
    unit: int  # steps that one load serves
    windows: int  # if not 0, a slot is a lane, and a block's taps are permuted out of this many vectors
    line: int  # from row to row of the ring
    mask: int  # its rows, less one
    spare: OwnBytes
    lines: OwnInts  # addresses
    shares: OwnReals
    ring: OwnReals
