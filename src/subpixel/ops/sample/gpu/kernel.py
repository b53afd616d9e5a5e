"""The sampler's one kernel. Which arrays it is given decides whether it gathers, scatters or finds slopes.

A program takes a tile of (positions, channels).
"""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined, assignment, arg-type, operator, var-annotated"
# Triton cannot unpack into a tuple.
# ruff: noqa: RUF005

import triton.language as tl

from subpixel.gpu.launch import device_function, kernel
from subpixel.gpu.scatter import Sink
from subpixel.gpu.tiles import channel_offsets
from subpixel.ops.sample.gpu.probing import footprints
from subpixel.ops.sample.gpu.records import Axes, Steps, Work
from subpixel.ops.sample.gpu.stores import store_matrix, store_slopes, stored
from subpixel.ops.sample.gpu.sums import Levels, TapPath, central_pixel, dotted, over, over_probes
from subpixel.ops.sample.gpu.table import (
    AFFINE,
    indices,
    located,
    numbers_of,
    place,
    snapped,
    start_of,
)
from subpixel.ops.sample.gpu.voting import vote


@kernel
def visit(
    first: tl.tensor,
    rows: tl.tensor,
    image: tl.tensor,
    sink: Sink,
    given: tl.tensor,
    slopes: tl.tensor,
    flow: tl.tensor,  # one that goes with a matrix, in which case `slopes` are the matrix's
    flow_slopes: tl.tensor,
    fills: tl.tensor,  # of each channel, if they differ
    row_steps: Steps,
    image_steps: Steps,
    sink_steps: Steps,
    given_steps: Steps,
    slope_steps: Steps,
    flow_steps: Steps,
    flow_slope_steps: Steps,
    axes: Axes,
    work: Work,
    fill: tl.float64,
    outside: tl.float64,
    TILE: tl.constexpr,  # several channels only if they lie together in the image
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
    SOURCE: tl.constexpr,
    DOUBLE: tl.constexpr,  # whether sums are float64,
    PRECISE: tl.constexpr,  # and whether positions are
    DROPS_NAN: tl.constexpr,
    ORDERS: tl.constexpr,
    POLYNOMIALS: tl.constexpr,  # [axis][weight or slope][tap][power], flat
    LIMITS: tl.constexpr,  # of an integer result: the floats to which it is clipped, and its largest value
    COPIES: tl.constexpr,  # see `Sampler.copies`,
    FUSES: tl.constexpr,  # and `core.taps.fuses_grid`
    LEVEL: tl.constexpr,  # whether the weights add up to 1
    VOTES: tl.constexpr,  # see `Sampler.votes`
    PROBES: tl.constexpr,  # and `Sampler.antialiases`
) -> None:
    """Compute, for a tile of positions p and a share of the channels c, whichever of these has its arrays:

    rows[c, p] = sum(weight * image[c, pixel] for each tap of p)
    sink[c, pixel] += weight * rows[c, p], for each tap of p
    slopes[axis, p] = sum(rows[c, p] * slope along the axis * image[c, pixel] for each c and tap of p)
    """
    REAL: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    KIND: tl.constexpr = tl.float64 if PRECISE else tl.float32
    DOTS: tl.constexpr = slopes is not None or flow_slopes is not None
    GATHERS: tl.constexpr = sink is None and not DOTS
    item, tile, part = _task(first + tl.program_id(0), work)
    at = tile * TILE[0] + tl.arange(0, TILE[0])[:, None]
    live = at < work.length
    given += start_of(item, given_steps)
    unmoved = place(given, given_steps, axes, at, live, RANK, SOURCE, KIND, FUSES, flow is None)
    p = _moved(unmoved, flow, flow_steps, axes, item, at, live, RANK)
    strides = [(counts.step, counts.sink_step) for counts in axes.counts]
    dots = [tl.full((TILE[0], TILE[1]), 0, REAL) for counts in axes.counts]
    WEIGHT: tl.constexpr = KIND if VOTES else REAL
    table, inside, known = located(p, live, axes, RANK, TAPS, SOURCE, ORDERS, POLYNOMIALS, WEIGHT, DROPS_NAN)
    instead = tl.where(known, tl.full((), outside if GATHERS else 0, REAL), float("nan"))
    if PROBES:
        prints = footprints(given, given_steps, axes, unmoved, p, live, RANK, TAPS, SOURCE)

    rows += start_of(item, row_steps)
    image_start, sink_start = start_of(item, image_steps), start_of(item, sink_steps)
    for start in range(part * work.share, tl.minimum((part + 1) * work.share, work.channels), TILE[1]):
        channel = start + tl.arange(0, TILE[1])[None, :]
        lanes = live & (channel < work.channels)
        row = rows + (channel * row_steps.channel + at * row_steps.position)
        values = tl.full((TILE[0], TILE[1]), 0, REAL) if GATHERS else tl.load(row, lanes, 0).to(REAL)
        here = TapPath(
            image_start + channel_offsets(channel, image_steps, TILE),
            sink_start + channel_offsets(channel, sink_steps, TILE),
            lanes & inside,
            values,
        )
        missing, beyond = tl.full((), fill, REAL), instead
        if fills is not None:
            missing = tl.load(fills + channel, channel < work.channels, 0.0).to(REAL)
            if GATHERS and LEVEL:
                beyond = tl.where(known, missing, float("nan"))
        if GATHERS:
            pixel, exists = central_pixel(image, here, table, strides, RANK, TAPS)
            other = tl.where(inside, missing, beyond)
        if VOTES:
            label = stored(other, rows.dtype.element_ty, LIMITS)
            tl.store(row, vote(image, here.pixel, here.exists, label, table, strides, RANK), lanes)
        elif GATHERS and COPIES:
            tl.store(row, tl.where(exists, pixel, stored(other, rows.dtype.element_ty, LIMITS)), lanes)
        else:
            centre = tl.full((TILE[0], TILE[1]), 0, REAL)
            if GATHERS and LEVEL:  # a sum of differences keeps a flat region exact
                centre = tl.where(exists, pixel.to(REAL), other)
                centre = tl.where(centre - centre == 0, centre, 0.0)
            levels = Levels(missing, centre)
            if PROBES:
                total, dots = over_probes(
                    image, sink, here, lanes, p, prints, axes, strides, levels, beyond, dots,
                    RANK, TAPS, SOURCE, ORDERS, POLYNOMIALS, DROPS_NAN,
                )  # fmt: skip
                result = centre + total
            else:
                sums = over(image, sink, here, table, strides, levels, 0, RANK, TAPS)
                result = tl.where(inside, centre + sums[0], beyond)
                if DOTS:
                    dots = dotted(dots, sums, values, lanes, RANK)
            if GATHERS:
                tl.store(row, stored(result, rows.dtype.element_ty, LIMITS), lanes)

    if DOTS:
        counts = known if PROBES else inside
        dots = [
            tl.where(counts, tl.sum(dot, 1, keep_dims=True), tl.where(live, instead, 0.0)) for dot in dots
        ]
        if flow_slopes is not None:
            store_slopes(flow_slopes, flow_slope_steps, dots, item, at, live, RANK, SOURCE)
        if slopes is not None and SOURCE >= AFFINE:
            partial_sums, index = slopes + (start_of(item, slope_steps) + tile), indices(axes, at, RANK, KIND)
            store_matrix(partial_sums, slope_steps, dots, unmoved, index, RANK, SOURCE)
        elif slopes is not None:
            store_slopes(slopes, slope_steps, dots, item, at, live, RANK, SOURCE)


@device_function
def _task(program: tl.tensor, work: Work) -> tl.tuple:
    """Return a program's item, its tile of positions and its part of the channels."""
    part = program * 0
    if work.parts > 1:
        program, part = program // work.parts, program % work.parts
    return program // work.tiles, program % work.tiles, part


@device_function
def _moved(
    unmoved: tl.tuple,
    flow: tl.tensor,
    steps: Steps,
    axes: Axes,
    item: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tuple:
    """Add the flow, if there is one, to the positions that a matrix gave."""
    found = ()
    for axis in tl.static_range(RANK):
        p = unmoved[axis]
        if flow is not None:
            plane = flow + start_of(item, steps) + axis * steps.channel
            p += tl.load(plane + at * steps.position, live, 0.0).to(p.dtype)
            p = snapped(p, numbers_of(axes, axis, p.dtype))
        found = found + (p,)
    return found
