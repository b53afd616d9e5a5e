"""The sampling engine's kernels. A tile of output pixels goes through one block of channels at a
time, so its samples never leave the cache and no column buffer exists.
"""

import math
from typing import Any

from subpixel.cpu.kernels.bridge import kernel
from subpixel.cpu.kernels.copy import add_rows, address_of, clear, fill_rows, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import multiply, panel_width, whole_blocks
from subpixel.cpu.kernels.samples import (
    dot,
    dot_and_gather,
    gather,
    gather_sum,
    has_matrix,
    has_positions,
    scatter,
)
from subpixel.cpu.kernels.taps import differentiate, locate, locate_both
from subpixel.cpu.records import View


@kernel
def _set_origins(p: Any, first: int, count: int) -> None:
    row, column = first // p.width, first % p.width
    for pixel in range(p.plane_step):
        p.origins[pixel] = row * p.stride_y if pixel < count else -math.inf
        p.origins[p.plane_step + pixel] = column * p.stride_x
        column += 1
        if column == p.width:
            row, column = row + 1, 0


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
    plane, planes, step = low * p.taps, (high - low) * p.taps, p.plane_step
    if positions.address:
        move(positions, image, 2 * plane, 2 * planes, first, count, p.planes + 2 * plane * step, step, 1)
    for term in range(p.terms if mask.address else 0):
        view = View(mask.address + term * term_stride, mask.mover, mask.image, mask.channel, mask.pixel)
        tile = p.planes + ((2 + term) * p.groups * p.taps + plane) * step
        move(view, image, plane, planes, first, count, tile, step, 1)


@kernel
def _move_rows(p: Any, view: Any, image: int, first: int, count: int, low: int, high: int) -> None:
    """Read or write the outputs of the filters from ``low`` to ``high``."""
    together = high - low if p.outputs == p.padded else 1
    while low < high:
        tile = p.rows + low * p.padded
        move(view, image, low * p.outputs, together * p.outputs, first, count, tile, 1, p.output_step)
        low += together


@kernel
def forward(p: Any, d: Any, task: int) -> None:
    image, first = task // p.tiles, task % p.tiles * p.tile
    count = min(p.tile, p.pixels - first)
    _set_origins(p, first, count)
    _move_planes(p, d.positions, d.mask, d.mask_term, image, first, count, 0, p.groups)
    biased = d.bias.address != 0
    if biased:
        _move_rows(p, d.bias, 0, 0, count, 0, p.filters)
    located = -1
    for block in range(p.block_count):
        for index in range(p.blocks[2 * block], p.blocks[2 * block + 2]):
            run = p.runs + 5 * index
            if run[0] != located:
                located = run[0]
                locate(p, located, count, d.image + image * d.image_stride, d.pixel_stride)
            if has_matrix():
                gather(p, run, count, d.weights)
            else:
                gather_sum(p, run, count, d.weights, biased)
        for index in range(p.blocks[2 * block + 1], p.blocks[2 * block + 3] if has_matrix() else 0):
            product = p.products + 6 * index
            depth = product[2] * p.taps
            multiply(
                p.rows + product[0] * p.padded, p.output_step, panel_width(),
                p.columns + product[3], p.column_step, 1,
                d.weights + product[4], p.panel, whole_blocks(depth) * p.panel,
                count, p.outputs, depth, biased or product[1] > 0,
            )  # fmt: skip
    _move_rows(p, d.rows, image, first, count, 0, p.filters)


@kernel
def backward(p: Any, d: Any, s: Any, g: Any, task: int) -> None:
    """One team's bands, for one part of the channels.

    The image's gradient is added up in a window that no other task writes. A window spans the whole
    image, but only the pixels that samples reach are ever touched.
    """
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
        fill_rows(sums + channel, p.output_step, p.zeros, p.taps, channels)
    blank = g.blank + channel if s.bands == 1 else p.zeros

    job = team
    while job < s.images * s.bands:
        image, band = job // s.bands, job % s.bands
        slot = task if s.bands == 1 else job * s.part_count + part
        window = g.windows + slot * s.image_pixels * s.window_step
        step = s.window_step
        if g.in_place:
            window, step = g.windows + image * s.image_pixels * s.channels + channel, s.channels
        low = high = 0  # the window's pixels that are ready
        p.span[0], p.span[1] = s.image_pixels, 0
        for tile in range(band * p.tiles // s.bands, (band + 1) * p.tiles // s.bands):
            first = tile * p.tile
            count = min(p.tile, p.pixels - first)
            _set_origins(p, first, count)
            _move_planes(p, d.positions, d.mask, d.mask_term, image, first, count, low_group, high_group)
            _move_rows(p, d.rows, image, first, count, low_filter, high_filter)
            located = -1
            for block in range(bounds[0], bounds[3]):
                products = p.blocks[2 * block + 1], p.blocks[2 * block + 3]
                for index in range(
                    products[0], products[1] if has_matrix() and (wants_image or wants_dots) else 0
                ):
                    product = p.products + 6 * index
                    multiply(
                        p.columns + product[3], p.column_step, panel_width(),
                        p.rows + product[0] * p.padded, p.output_step, 1,
                        d.weights + product[5], panel_width(), p.outputs * panel_width(),
                        count, product[2] * p.taps, p.outputs, False,
                    )  # fmt: skip
                for index in range(p.blocks[2 * block], p.blocks[2 * block + 2]):
                    run = p.runs + 5 * index
                    if run[0] != located:
                        located = run[0]
                        source = d.image + image * d.image_stride
                        target = address_of(window + -channel)
                        locate_both(p, located, count, source, d.pixel_stride, target, step * real_size())
                        if wants_image and p.span[0] < p.span[1]:
                            if low == high:
                                low = high = p.span[0]
                            fill_rows(window + p.span[0] * step, step, blank, low - p.span[0], channels)
                            fill_rows(window + high * step, step, blank, p.span[1] - high, channels)
                            low, high = p.span[0], p.span[1]
                    if wants_image:
                        scatter(p, run, count, d.weights)
                    if wants_dots and g.wants_weights:
                        dot_and_gather(p, run, count, d.weights)
                    elif wants_dots:
                        dot(p, run, count, d.weights)
                    elif g.wants_weights:
                        gather(p, run, count, d.weights)
                    end = run[1] + run[2]
                    if wants_dots and has_positions() and (end % s.group_channels == 0 or end == bounds[4]):
                        differentiate(p, located, count)
                for index in range(products[0], products[1] if has_matrix() and g.wants_weights else 0):
                    product = p.products + 6 * index
                    depth = product[2] * p.taps
                    multiply(
                        sums + product[4], p.panel, whole_blocks(depth) * p.panel,
                        p.columns + product[3], 1, p.column_step,
                        p.rows + product[0] * p.padded, p.output_step, panel_width(),
                        depth, p.outputs, count, True,
                    )  # fmt: skip
            if g.wants_weights and not has_matrix():  # summing by tiles keeps rounding errors small
                add_rows(sums + channel, p.output_step, p.columns + channel, p.output_step, p.taps, channels)
                fill_rows(p.columns + channel, p.output_step, p.zeros, p.taps, channels)
            copy = image + part * g.part_images
            _move_planes(p, g.positions, g.mask, g.mask_term, copy, first, count, low_group, high_group)
        if wants_image and s.bands == 1:
            fill_rows(window, step, blank, low, channels)
            fill_rows(window + high * step, step, blank, s.image_pixels - high, channels)
            for first in range(0, 0 if g.in_place else s.image_pixels, 256):
                count = min(256, s.image_pixels - first)
                move(g.image, image, channel, channels, first, count, window + first * step, 1, step)
        elif wants_image:
            g.spans[2 * slot], g.spans[2 * slot + 1] = low, high
        job += s.teams


@kernel
def merge(s: Any, g: Any, m: Any, task: int) -> None:
    """Sum the bands' windows, in order, into one tile of the image's gradient."""
    tiles = (s.image_pixels + m.tile - 1) // m.tile
    image, first = task // tiles, task % tiles * m.tile
    count = min(m.tile, s.image_pixels - first)
    fill_rows(m.rows, s.channels, g.blank, count, s.channels)
    for slot in range(image * s.bands * s.part_count, (image + 1) * s.bands * s.part_count):
        bounds = s.parts + 3 * (slot % s.part_count)
        low, high = max(g.spans[2 * slot], first), min(g.spans[2 * slot + 1], first + count)
        window = g.windows + (slot * s.image_pixels + low) * s.window_step
        target = m.rows + (low - first) * s.channels + bounds[1]
        add_rows(target, s.channels, window, s.window_step, high - low, bounds[4] - bounds[1])
    move(g.image, image, 0, s.channels, first, count, m.rows, 1, s.channels)
