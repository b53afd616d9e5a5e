"""``mode="label"`` in one launch. A block reads its taps once for each label that an output of it meets."""

# In a kernel, the fields of a tuple argument are Triton values, and tuples grow.
# mypy: disable-error-code="attr-defined, assignment, misc, var-annotated"

from typing import NamedTuple

import numpy as np
import triton.language as tl
from torch import Tensor

from subpixel.core.program import ceil_div
from subpixel.gpu import plans
from subpixel.gpu.launch import NARROW, device_function, kernel, launch
from subpixel.gpu.tables import upload
from subpixel.ops.resize.ballots import Ballot, axis_ballots, digits, total_weight
from subpixel.ops.resize.options import Resize

BLOCK = plans.Tile(128, 1, all_registers=True)
BITS = tl.constexpr(31)  # of a digit, where a total needs more than one int64


class OutputAxis(NamedTuple):
    """Element e of the result is output ``e // period % m`` of this axis."""

    period: int
    m: int
    stride: int  # of the source
    first: int  # of its entries in the tables


class Tables(NamedTuple):
    """Has an entry for each output of each axis. Tap 0 is the nearest pixel."""

    pixels: Tensor  # (2, entries)
    weights: Tensor  # (digits, 2, entries), with two digits at most
    entries: int


def forward(out: Tensor, input: Tensor, options: Resize) -> None:
    """Fill the dense ``out``. Both are integers, since a truth value can be read as a byte."""
    given = {ballot.axis: ballot for ballot in axis_ballots(tuple(input.shape), options)}
    ballots = [
        given.get(axis) or Ballot.of_picks(axis, np.arange(m))
        for axis, m in enumerate(out.shape)
        if axis in given or m > 1
    ]
    ballots.sort(key=lambda ballot: not ballot.votes)
    bits = total_weight(ballots).bit_length()
    count = 1 if bits < 64 else ceil_div(bits, BITS.value)

    def arrays() -> list[np.ndarray]:
        pixels, weights = (
            np.concatenate([taps[[0, -1]] for taps in part], axis=1)
            for part in zip(*map(Ballot.nearest_first, ballots), strict=True)
        )
        return [
            pixels.astype(np.int32 if max(input.shape) < NARROW else np.int64),
            digits(weights, min(count, 2), BITS.value).astype(np.int32 if bits < 32 else np.int64),
        ]

    axes, entries = [], 0
    for ballot in ballots:
        axes.append(OutputAxis(out.stride(ballot.axis), len(ballot.low), input.stride(ballot.axis), entries))
        entries += len(ballot.low)
    pixels, weights = upload((Ballot, tuple(input.shape), options), arrays)
    tables = Tables(pixels, weights, entries)
    grid, voters = plans.Grid(ceil_div(out.numel(), BLOCK.rows), BLOCK), sum(each.votes for each in ballots)
    launch(_vote, grid, out, input, tables, tuple(axes), out.numel(), VOTERS=voters, DIGITS=count)


@device_function
def _carried(number: tl.tuple) -> tl.tuple:
    result = ()
    rest = number[0]
    for place in tl.static_range(1, len(number)):
        result += (rest & (2**BITS - 1),)
        rest = number[place] + (rest >> BITS)
    return result + (rest,)  # noqa: RUF005


@kernel
def _vote(
    first: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    tables: Tables,
    axes: tl.tuple,
    size: tl.tensor,
    TILE: tl.constexpr,
    VOTERS: tl.constexpr,
    DIGITS: tl.constexpr,
) -> None:
    """Total the nearest pixel's label, and then the others in ascending order. Only a greater total wins."""
    wanted = (first + tl.program_id(0)) * TILE[0] + tl.arange(0, TILE[0])
    element = tl.minimum(wanted, size - 1)
    origin = element * 0
    steps = ()
    entries = ()
    for a in tl.static_range(len(axes)):
        entry = axes[a].first + element // axes[a].period % axes[a].m
        pixel = tl.load(tables.pixels + entry)
        origin += pixel * axes[a].stride
        if a < VOTERS:
            steps += ((tl.load(tables.pixels + tables.entries + entry) - pixel) * axes[a].stride,)
            entries += (entry,)

    zero = tl.full((TILE[0],), 0, tables.weights.dtype.element_ty)
    nothing = ()
    for _ in tl.static_range(DIGITS):
        nothing += (zero,)
    nearest = tl.load(source + origin)
    label = nearest
    winner = nearest
    best = nothing
    going = tl.full((), 1, tl.int32)
    while going > 0:
        total = nothing
        following = nearest  # which stands for none
        for tap in range(2**VOTERS):
            place = origin
            weight = ()
            for i in tl.static_range(DIGITS):
                weight += (zero + (i == 0),)
            for a in tl.static_range(VOTERS):
                side = (tap >> a) & 1
                place += side * steps[a]
                factor = tables.weights + (entries[a] + side * tables.entries)
                low = tl.load(factor)
                product = (weight[0] * low,)
                for i in tl.static_range(1, DIGITS):
                    product += (weight[i] * low + weight[i - 1] * tl.load(factor + 2 * tables.entries),)
                weight = _carried(product)
            value = tl.load(source + place)
            sums = ()
            for i in tl.static_range(DIGITS):
                sums += (total[i] + tl.where(value == label, weight[i], zero),)
            total = sums
            is_later = (value != nearest) & ((value > label) | (label == nearest))
            following = tl.where(is_later & ((value < following) | (following == nearest)), value, following)
        total = _carried(total)
        wins = total[0] > best[0]
        for i in tl.static_range(1, DIGITS):
            wins = (total[i] > best[i]) | ((total[i] == best[i]) & wins)
        kept = ()
        for i in tl.static_range(DIGITS):
            kept += (tl.where(wins, total[i], best[i]),)
        best = kept
        winner = tl.where(wins, label, winner)
        label = tl.where(following == nearest, label, following)
        going = tl.max((following != nearest).to(tl.int32))
    tl.store(out + wanted, winner, wanted < size)
