"""What the planners pass to the kernels."""

import enum
from typing import NamedTuple

from subpixel.cpu.records import Bytes, Doubles, Ints, OwnDoubles, OwnReals, Reals, View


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
    turn: int  # how many rows are transposed at once to resample columns; 0 for none
    first: OwnReals  # a tile of the source,
    last: OwnReals  # of the target,
    middle: OwnReals  # and between the axes
    turned: OwnReals  # transposed rows before
    blended: OwnReals  # and after


class Picking(NamedTuple):
    source: Bytes
    target: Bytes
    shuffles: Shuffles
    rows: Ints
    columns: Ints
    source_rows: int
    source_columns: int
    target_rows: int
    target_columns: int
    item: int  # bytes
    total: int  # rows of all planes
    band: int


class Filter(enum.IntEnum):
    NEAREST = 0
    AREA = 1
    LINEAR = 2
    CUBIC = 3
    LANCZOS = 4


class Line(NamedTuple):
    """Where an axis's outputs lie: each is ``whole + part / denominator`` after the one before."""

    n: int
    m: int
    whole: int
    part: int
    denominator: int
    filter: int  # a Filter
    width: int
    exclude_outside: int
    numbers: Doubles  # the cubic coefficient, 1 / the filter's stretch, and its radius
    picks: Ints  # for nearest


class Stream(NamedTuple):
    backward: int
    inputs: View  # the input or its gradient, as (outer, line, pixel)
    outputs: View
    lines: int
    group: int  # lines handled at once
    chunk: int  # and outputs
    bands: Ints  # [band]: first and last output, first and last input, the first output's floor and part
    band_count: int
    weights: OwnDoubles
    near: OwnReals  # [input of the band][line]
    far: OwnReals  # [output of the chunk][line]
