"""The label mode. This is ``ops.sample.labels`` in Triton, and gives the same winners."""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined, assignment, operator, var-annotated, misc"
# Triton cannot unpack into a tuple.
# ruff: noqa: RUF005

import triton.language as tl

from subpixel.gpu.launch import device_function
from subpixel.ops.sample import labels
from subpixel.ops.sample.gpu.table import Taps

ONE, TIE = tl.constexpr(labels.ONE), tl.constexpr(labels.TIE)


@device_function
def vote(
    image: tl.tensor,
    start: tl.tensor,
    live: tl.tensor,
    fill: tl.tensor,
    table: tl.tuple,
    strides: tl.tuple,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Return the winning label under each position's taps. ``start`` is the offset of its channel."""
    found, weights, nearest = (), (), fill
    for corner in tl.static_range(1 << RANK):
        offset, exists, is_nearest, weight = start, live, live, tl.full((), ONE, tl.int32)
        for axis in tl.static_range(RANK):
            taps = Taps(*table[axis])
            index, fraction = taps.pixel[corner >> (RANK - 1 - axis) & 1], (taps.weight[1] * ONE).to(tl.int32)
            offset, exists = offset + index * strides[axis][0], exists & (index >= 0)
            upper = (weight.to(tl.int64) * fraction >> 30).to(tl.int32)
            if corner >> (RANK - 1 - axis) & 1:
                weight, is_nearest = upper, is_nearest & (fraction >= ONE // 2)
            else:
                weight, is_nearest = weight - upper, is_nearest & (fraction < ONE // 2)
        label = tl.where(exists, tl.load(image + offset, exists), fill)
        found, weights, nearest = found + (label,), weights + (weight,), tl.where(is_nearest, label, nearest)

    totals, best, winner = (), tl.full(live.shape, 0, tl.int32), nearest
    for corner in tl.static_range(1 << RANK):  # the first corner that has a label gets all of its weight
        total = weights[corner]
        for later in tl.static_range(corner + 1, 1 << RANK):
            total = total + tl.where(found[corner] == found[later], weights[later], 0)
        totals = totals + (total,)
        winner = tl.where(total > best, found[corner], winner)
        best = tl.maximum(best, total)
    keeps = ~live
    for corner in tl.static_range(1 << RANK):
        is_tied = totals[corner] > best - TIE
        winner = tl.where(is_tied & (found[corner] < winner), found[corner], winner)
        keeps = keeps | (is_tied & (found[corner] == nearest))
    return tl.where(keeps, nearest, winner)
