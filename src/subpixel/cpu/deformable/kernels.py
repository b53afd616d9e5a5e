"""The deformable engine's kernels. A tile of output pixels goes through one block of channels at a
time, so its samples never leave the cache and no column buffer exists.
"""

import math
from typing import Any

from subpixel.cpu.deformable.accumulators import deliver, prepare, slid, window_of
from subpixel.cpu.deformable.samples import (
    all_three,
    dot,
    gather,
    gather_sum,
    has_matrix,
    has_positions,
    has_weights,
    rank,
    scatter,
)
from subpixel.cpu.deformable.taps import Image, Upcoming, differentiate, lane_count, locate, locate_both
from subpixel.cpu.kernels.bridge import kernel, pointer_at
from subpixel.cpu.kernels.copy import add_rows, address_of, clear, fill_rows, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Matrix, add_transposed_product, multiply, panel_width, whole_blocks
from subpixel.cpu.records import View


@kernel
def _set_origins(p: Any, first: int, count: int) -> None:
    inner = p.problem.pixels  # from one index of the axis to the next
    for axis in range(rank()):
        length, stride = p.problem.axes[2 * axis], p.problem.axes[2 * axis + 1]
        inner //= length
        index, left = first // inner % length, inner - first % inner
        for pixel in range(p.tiling.plane_step):
            p.own.origins[axis * p.tiling.plane_step + pixel] = index * stride if pixel < count else -math.inf
            left -= 1
            if left == 0:
                index, left = index + 1 if index + 1 < length else 0, inner


@kernel
def _move_planes(
    p: Any,
    positions: Any,
    mask: Any,
    term_stride: int,
    image: int,
    first: int,
    count: int,
    low: int,
    high: int,
) -> None:
    """Read the positions and mask of the groups from ``low`` to ``high``, or write their gradients."""
    plane, planes, step = low * p.problem.taps, (high - low) * p.problem.taps, p.tiling.plane_step
    if positions.address:
        tile = p.own.planes + rank() * plane * step
        move(positions, image, rank() * plane, rank() * planes, first, count, tile, step, 1)
    for term in range(p.problem.terms if mask.address else 0):
        view = View(mask.address + term * term_stride, mask.mover, mask.image, mask.channel, mask.pixel)
        tile = p.own.planes + ((rank() + term) * p.problem.groups * p.problem.taps + plane) * step
        move(view, image, plane, planes, first, count, tile, step, 1)


@kernel
def _move_rows(p: Any, view: Any, image: int, first: int, count: int, low: int, high: int) -> None:
    """Read or write the outputs of the filters from ``low`` to ``high``."""
    together = high - low if p.problem.outputs == p.tiling.padded else 1
    while low < high:
        tile = p.own.rows + low * p.tiling.padded
        move(
            view,
            image,
            low * p.problem.outputs,
            together * p.problem.outputs,
            first,
            count,
            tile,
            1,
            p.tiling.output_step,
        )
        low += together


@kernel
def _close_gaps(p: Any, count: int) -> None:
    """Filters with so few outputs would each be moved one value at a time."""
    for index in range(1, p.problem.filters):
        for output in range(p.problem.outputs):
            source, target = (
                p.own.rows + (index * p.tiling.padded + output),
                p.own.rows + (index * p.problem.outputs + output),
            )
            for pixel in range(count):
                target[pixel * p.tiling.output_step] = source[pixel * p.tiling.output_step]


@kernel
def _upcoming(view: Any, image: int, first: int) -> Upcoming:
    start = view.address + image * view.image + first * view.pixel
    return Upcoming(
        start, view.channel if view.pixel <= view.channel else lane_count() * view.channel, view.pixel
    )


@kernel
def forward(p: Any, d: Any, task: int) -> None:
    image, first = task // p.tiling.tiles, task % p.tiling.tiles * p.tiling.tile
    count = min(p.tiling.tile, p.problem.pixels - first)
    _set_origins(p, first, count)
    _move_planes(p, d.positions, d.mask, d.mask_term, image, first, count, 0, p.problem.groups)
    biased = d.bias.address != 0
    if biased:
        _move_rows(p, d.bias, 0, 0, 1, 0, p.problem.filters)
        fill_rows(p.own.rows, p.tiling.output_step, p.own.rows, count, p.problem.filters * p.tiling.padded)
    located, source = -1, Image(d.image + image * d.image_stride, d.pixel_stride, address_of(p.own.zeros))
    positions, mask = _upcoming(d.positions, image, first + count), _upcoming(d.mask, image, first + count)
    for block in range(p.tiling.block_count):
        for index in range(p.tiling.blocks[2 * block], p.tiling.blocks[2 * block + 2]):
            run = p.tiling.runs + 5 * index
            if run[0] != located:
                located = run[0]
                locate(p, located, count, source, positions, mask)
            if has_matrix():
                gather(p, run, count, d.weights)
            else:
                gather_sum(p, run, count, d.weights, biased)
        for index in range(
            p.tiling.blocks[2 * block + 1], p.tiling.blocks[2 * block + 3] if has_matrix() else 0
        ):
            product = p.tiling.products + 6 * index
            depth = product[2] * p.problem.taps
            result = Matrix(p.own.rows + product[0] * p.tiling.padded, p.tiling.output_step, panel_width())
            weights = Matrix(d.weights + product[4], p.tiling.panel, whole_blocks(depth) * p.tiling.panel)
            add = biased or product[1] > 0
            multiply(
                result,
                p.own.columns + product[3],
                p.tiling.column_step,
                weights,
                count,
                p.problem.outputs,
                depth,
                add,
            )
    if has_matrix() and p.problem.outputs < 4 < p.problem.filters * p.problem.outputs:
        _close_gaps(p, count)
        move(
            d.rows,
            image,
            0,
            p.problem.filters * p.problem.outputs,
            first,
            count,
            p.own.rows,
            1,
            p.tiling.output_step,
        )
    else:
        _move_rows(p, d.rows, image, first, count, 0, p.problem.filters)


@kernel
def columns(p: Any, d: Any, task: int) -> None:
    """Write one block of one tile's samples to ``d.rows``, for ``cpu.lean``. There is one filter."""
    block, tile = task % p.tiling.block_count, task // p.tiling.block_count
    image, first = tile // p.tiling.tiles, tile % p.tiling.tiles * p.tiling.tile
    count, product = min(p.tiling.tile, p.problem.pixels - first), p.tiling.products + 6 * block
    low, high = p.tiling.blocks[2 * block], p.tiling.blocks[2 * block + 2]
    _set_origins(p, first, count)
    groups = p.tiling.runs[5 * low], p.tiling.runs[5 * high - 5] + 1
    _move_planes(p, d.positions, d.mask, d.mask_term, image, first, count, groups[0], groups[1])
    source = Image(d.image + image * d.image_stride, d.pixel_stride, address_of(p.own.zeros))
    here = _upcoming(d.positions, image, first)
    for index in range(low, high):
        locate(p, p.tiling.runs[5 * index], count, source, here, here)
        gather(p, p.tiling.runs + 5 * index, count, d.weights)
    for index in range(count):
        pixel, samples = (
            image * p.problem.pixels + first + index,
            p.own.columns + index * p.tiling.column_step,
        )
        move(d.rows, pixel, product[1], product[2], 0, p.problem.taps, samples, 1, product[2])
        if block == p.tiling.block_count - 1:
            clear(
                pointer_at(d.rows.address + pixel * d.rows.image, samples)
                + (product[1] + product[2]) * p.problem.taps,
                16,
            )


@kernel
def _column_gradients(p: Any, weights: Any, block: int, count: int) -> None:
    for index in range(p.tiling.blocks[2 * block + 1], p.tiling.blocks[2 * block + 3]):
        product = p.tiling.products + 6 * index
        result = Matrix(p.own.columns + product[3], p.tiling.column_step, panel_width())
        transposed = Matrix(weights + product[5], panel_width(), p.problem.outputs * panel_width())
        rows, depth = p.own.rows + product[0] * p.tiling.padded, product[2] * p.problem.taps
        multiply(result, rows, p.tiling.output_step, transposed, count, depth, p.problem.outputs, False)


@kernel
def _add_weight_gradients(p: Any, sums: Any, block: int, count: int) -> None:
    for index in range(p.tiling.blocks[2 * block + 1], p.tiling.blocks[2 * block + 3]):
        product = p.tiling.products + 6 * index
        depth = product[2] * p.problem.taps
        result = Matrix(sums + product[4], p.tiling.panel, whole_blocks(depth) * p.tiling.panel)
        grad = Matrix(p.own.rows + product[0] * p.tiling.padded, p.tiling.output_step, panel_width())
        add_transposed_product(
            result, p.own.columns + product[3], p.tiling.column_step, grad, depth, p.problem.outputs, count
        )


@kernel
def backward(p: Any, d: Any, s: Any, g: Any, task: int) -> None:
    """One team's bands, for one part of the channels."""
    part, team = task % s.part_count, task // s.part_count
    bounds = s.parts + 3 * part
    channel, channels = bounds[1], bounds[4] - bounds[1]
    low_group, high_group = channel // s.group_channels, (bounds[4] - 1) // s.group_channels + 1
    low_filter, high_filter = channel // s.filter_channels, (bounds[4] - 1) // s.filter_channels + 1
    wants_image, wants_dots = g.image.address != 0, (g.positions.address | g.mask.address) != 0
    sums = g.weights + team * s.packed_size
    if g.wants_weights and has_matrix():
        clear(sums + bounds[2], bounds[5] - bounds[2])
    elif g.wants_weights:
        fill_rows(sums + channel, p.tiling.output_step, p.own.zeros, p.problem.taps, channels)
    alone = s.bands == 1  # then this task finishes its images itself
    blank = g.blank if alone else p.own.zeros
    slides = wants_image and alone and not has_positions() and not g.in_place

    job = team
    while job < s.images * s.bands:
        image, band = job // s.bands, job % s.bands
        slot = task if alone else job * s.part_count + part
        window = window_of(s, g, slot, image)
        source = Image(d.image + image * d.image_stride, d.pixel_stride, address_of(p.own.zeros))
        done = low = high = 0  # pixels before `done` are delivered; from `low` to `high` they are prepared
        p.own.span[0], p.own.span[1] = 0 if slides else s.pixels, 0
        for tile in range(band * p.tiling.tiles // s.bands, (band + 1) * p.tiling.tiles // s.bands):
            first = tile * p.tiling.tile
            count = min(p.tiling.tile, p.problem.pixels - first)
            if slides:  # without offsets, no later tile reaches above this one's first tap
                reached = (
                    min(
                        first // p.problem.axes[2] * p.problem.axes[1] + int(p.problem.tap_reals[0]),
                        p.problem.tap_ints[0],
                    )
                    * p.problem.tap_ints[1]
                )
                if reached > done:
                    prepare(window, blank, high, reached)
                    p.own.span[1] = high = max(high, reached)
                    deliver(window, g.image, image, done, reached)
                    window, done = slid(window, reached, high, reached - done), reached
            origin = address_of(window.start + -channel * p.tiling.channel_step) * wants_image
            target = Image(origin, window.step * real_size(), address_of(p.own.dump))

            _set_origins(p, first, count)
            _move_planes(p, d.positions, d.mask, d.mask_term, image, first, count, low_group, high_group)
            _move_rows(p, d.rows, image, first, count, low_filter, high_filter)
            located = -1
            for block in range(bounds[0], bounds[3]):
                if has_matrix() and (wants_image or wants_dots):
                    _column_gradients(p, d.weights, block, count)
                for index in range(p.tiling.blocks[2 * block], p.tiling.blocks[2 * block + 2]):
                    run = p.tiling.runs + 5 * index
                    if run[0] != located:
                        located = run[0]
                        locate_both(p, located, count, source, target)
                        if wants_image and p.own.span[0] < p.own.span[1]:
                            if low == high:
                                low = high = p.own.span[0]
                            prepare(window, blank, p.own.span[0], low)
                            prepare(window, blank, high, p.own.span[1])
                            low, high = p.own.span[0], p.own.span[1]
                    if (
                        has_positions()
                        and wants_image
                        and wants_dots
                        and (g.wants_weights or not has_weights())
                    ):
                        all_three(p, run, count, d.weights)
                    else:
                        if wants_image:
                            scatter(p, run, count, d.weights)
                        if has_positions() and wants_dots:
                            dot(p, run, count, d.weights)
                        if has_weights() and g.wants_weights:
                            gather(p, run, count, d.weights)
                    end = run[1] + run[2]
                    if wants_dots and has_positions() and (end % s.group_channels == 0 or end == bounds[4]):
                        differentiate(p, located, count)
                if has_matrix() and g.wants_weights:
                    _add_weight_gradients(p, sums, block, count)
            if g.wants_weights and not has_matrix():  # summing by tiles keeps rounding errors small
                add_rows(
                    sums + channel,
                    p.tiling.output_step,
                    p.own.columns + channel,
                    p.tiling.output_step,
                    p.problem.taps,
                    channels,
                )
                fill_rows(
                    p.own.columns + channel, p.tiling.output_step, p.own.zeros, p.problem.taps, channels
                )
            copy = image + part * g.part_images
            _move_planes(p, g.positions, g.mask, g.mask_term, copy, first, count, low_group, high_group)

        if wants_image and alone:
            prepare(window, blank, 0, low)
            prepare(window, blank, high, s.pixels)
            deliver(window, g.image, image, done, 0 if g.in_place else s.pixels)
        elif wants_image:
            g.spans[2 * slot], g.spans[2 * slot + 1] = low, high
        job += s.teams
