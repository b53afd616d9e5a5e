"""Device functions that write the sampler's results and gradients."""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined, assignment, arg-type, operator, var-annotated"

import triton.language as tl

from subpixel.gpu.launch import device_function
from subpixel.gpu.tiles import rounded
from subpixel.ops.sample.gpu.records import Steps
from subpixel.ops.sample.gpu.table import (
    GRID,
    PROJECTIVE,
    start_of,
)


@device_function
def store_slopes(
    slopes: tl.tensor,
    steps: Steps,
    dots: tl.tuple,
    item: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    RANK: tl.constexpr,
    SOURCE: tl.constexpr,
) -> None:
    slopes += start_of(item, steps)
    for axis in tl.static_range(RANK):
        plane = slopes + (RANK - 1 - axis if SOURCE == GRID else axis) * steps.channel
        tl.store(plane + at * steps.position, rounded(dots[axis], slopes.dtype.element_ty), live)


@device_function
def stored(value: tl.tensor, DTYPE: tl.constexpr, LIMITS: tl.constexpr) -> tl.tensor:
    """Convert a result. An integer has its halves away from zero and is clipped, and NaN is 0."""
    if DTYPE.is_int():
        is_beyond = value > tl.full((), LIMITS[1], value.dtype)
        value = tl.maximum(tl.where(value == value, value, 0.0), tl.full((), LIMITS[0], value.dtype))
        value = tl.minimum(value, tl.full((), LIMITS[1], value.dtype))
        whole = tl.floor(tl.abs(value))
        whole = tl.where(tl.abs(value) - whole >= 0.5, whole + 1, whole)
        result = tl.where(
            is_beyond, tl.full((), LIMITS[2], DTYPE), tl.where(value < 0, -whole, whole).to(DTYPE)
        )
    else:
        result = rounded(value, DTYPE)
    return result


@device_function
def store_matrix(
    sums: tl.tensor,
    steps: Steps,
    dots: tl.tuple,
    p: tl.tuple,
    index: tl.tuple,
    RANK: tl.constexpr,
    SOURCE: tl.constexpr,
) -> None:
    """Store what the tile adds to each entry's gradient. A position without a slope may be infinite."""
    last = tl.full(dots[0].shape, 0, dots[0].dtype)
    for row in tl.static_range(RANK + (SOURCE == PROJECTIVE)):
        dot = last
        if row < RANK:
            dot = dots[row]
            if SOURCE == PROJECTIVE:
                dot = tl.where(dot == 0, 0.0, dot / p[RANK].to(dot.dtype))
                last -= tl.where(dot == 0, 0.0, dot * p[row].to(dot.dtype))
        for column in tl.static_range(RANK + 1):
            term = dot
            if column < RANK:
                term = dot * index[column].to(dot.dtype)
            tl.store(sums + (row * (RANK + 1) + column) * steps.channel, tl.sum(term))
