"""The deformable engine's kernels. ``records`` explains their words.

A tile of result pixels goes through one block of channels at a time, so its samples never leave the cache.
The plain loops in the docstrings are for one filter, and write a sample as::

    sample(pixel, tap, channel) = sum(coefficient * image[corner, channel] for each corner)
"""

import math
from typing import NamedTuple

from subpixel.cpu.deformable import accumulators, samples, taps
from subpixel.cpu.deformable.accumulators import Accumulator
from subpixel.cpu.deformable.records import (
    Block,
    Deformation,
    Gradients,
    Operands,
    Panels,
    Part,
    Product,
    Range,
    ResultAxis,
    Run,
    Sampling,
    Split,
)
from subpixel.cpu.deformable.samples import has_matrix, has_positions, has_weights, rank
from subpixel.cpu.kernels.bridge import kernel, pointer_at, row_of
from subpixel.cpu.kernels.copy import add_rows, address_of, clear, fill_rows, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Matrix, add_transposed_product, multiply, panel_width, whole_blocks
from subpixel.cpu.records import Reals, View


class Tile(NamedTuple):
    """Successive pixels of one result image."""

    image: int
    first: int
    pixels: int


@kernel
def forward(plan: Sampling, operands: Operands, task: int) -> None:
    """Compute one tile of the result:

    result[pixel] = bias
    for pixel, tap, channel:
        for output:  # of a matrix; depthwise weights and sums have only output = channel
            result[pixel, output] += weight[output, channel, tap] * sample(pixel, tap, channel)
    """
    geometry, tiling, own = plan
    image, first = task // tiling.tiles, task % tiling.tiles * tiling.tile
    pixels, filters = min(tiling.tile, geometry.pixels - first), Range(0, geometry.filters)
    tile, weights, has_bias = Tile(image, first, pixels), operands.weights, operands.bias.address != 0
    _set_origins(plan, tile)
    _move_planes(plan, operands.deformation, tile, Range(0, geometry.groups))
    if has_bias:
        _move_result(plan, operands.bias, Tile(0, 0, 1), filters)
        fill_rows(own.result, tiling.output_step, own.result, pixels, geometry.filters * tiling.padded)
    start = operands.image + image * operands.image_stride
    source = taps.ImageAddresses(start, operands.pixel_stride, address_of(own.zeros))
    next_positions = _to_prefetch(operands.deformation.positions, image, first + pixels)
    next_mask = _to_prefetch(operands.deformation.mask, image, first + pixels)
    located = -1  # the group whose corners the tap table holds
    for number in range(tiling.block_count):
        block = row_of(Block, tiling.blocks, number)
        for index in range(block.first_run, block.end_run):
            run = row_of(Run, tiling.runs, index)
            if run.group != located:
                located = run.group
                taps.locate(plan, located, pixels, source, next_positions, next_mask)
            if has_matrix():
                samples.gather(plan, run, pixels, weights)
            else:
                samples.gather_sum(plan, run, pixels, weights, has_bias)
        for index in range(block.first_product, block.end_product if has_matrix() else 0):
            product = row_of(Product, tiling.products, index)
            depth, left = product.channels * geometry.taps, own.columns + product.first_column
            result = Matrix(own.result + product.filter * tiling.padded, tiling.output_step, panel_width())
            right = Matrix(weights + product.packed, tiling.panel, whole_blocks(depth) * tiling.panel)
            adds = has_bias or product.first_channel > 0
            multiply(result, left, tiling.column_step, right, pixels, geometry.outputs, depth, adds)
    outputs = geometry.filters * geometry.outputs
    if has_matrix() and geometry.outputs < 4 < outputs:
        _close_gaps(plan, pixels)
        move(operands.result, image, 0, outputs, first, pixels, own.result, 1, tiling.output_step)
    else:
        _move_result(plan, operands.result, tile, filters)


@kernel
def columns(plan: Sampling, operands: Operands, panels: Panels, task: int) -> None:
    """Write one block of one tile's samples for ``unpacked.multiply``. The block is a single product:

    for pixel, tap, channel:
        (panels if pixel < panels.pixels else result)[pixel, channel, tap] = sample(pixel, tap, channel)
    """
    geometry, tiling, own = plan
    number, rest = task % tiling.block_count, task // tiling.block_count
    image, first = rest // tiling.tiles, rest % tiling.tiles * tiling.tile
    pixels, result = min(tiling.tile, geometry.pixels - first), operands.result
    block, product = row_of(Block, tiling.blocks, number), row_of(Product, tiling.products, number)
    low, high = row_of(Run, tiling.runs, block.first_run), row_of(Run, tiling.runs, block.end_run - 1)
    tile, groups = Tile(image, first, pixels), Range(low.group, high.group + 1)
    _set_origins(plan, tile)
    _move_planes(plan, operands.deformation, tile, groups)
    start = operands.image + image * operands.image_stride
    source = taps.ImageAddresses(start, operands.pixel_stride, address_of(own.zeros))
    fetched = _to_prefetch(operands.deformation.positions, image, first)  # the next task is in this tile too
    for index in range(block.first_run, block.end_run):
        run = row_of(Run, tiling.runs, index)
        taps.locate(plan, run.group, pixels, source, fetched, fetched)
        samples.gather(plan, run, pixels, operands.weights)
    channel, channels = product.first_channel, product.channels
    first += image * geometry.pixels
    done, in_panels, view = 0, min(pixels, panels.pixels - first), panels.first
    while done < in_panels:
        panel, place = (first + done) // panel_width(), (first + done) % panel_width()
        count = min(in_panels - done, panel_width() - place)
        start = view.address + panel * panels.size * real_size()
        target = View(start, view.mover, view.image, view.channel, view.pixel)
        for tap in range(geometry.taps):
            row = own.columns + (done * tiling.column_step + tap * channels)
            move(target, tap, channel, channels, place, count, row, 1, tiling.column_step)
        done += count
    for index in range(done, pixels):
        pixel, row = first + index - panels.pixels, own.columns + index * tiling.column_step
        move(result, pixel, channel, channels, 0, geometry.taps, row, 1, channels)
        if number == tiling.block_count - 1:  # the product reads whole vectors, and must find zeros
            written = pointer_at(result.address + pixel * result.image, row)
            clear(written + (channel + channels) * geometry.taps, 16)


@kernel
def backward(plan: Sampling, operands: Operands, split: Split, gradients: Gradients, task: int) -> None:
    """Compute the gradients that are wanted, over one team's bands and one part of the channels::

        for pixel, tap, channel:
            d_sample = sum(weight[output, channel, tap] * d_result[pixel, output] for each output)
            d_weight[:, channel, tap] += d_result[pixel, :] * sample(pixel, tap, channel)  # gather
            for corner, coefficient:
                d_image[corner, channel] += coefficient * d_sample  # scatter
                d_coefficient += image[corner, channel] * d_sample  # dot

    The gradients of the positions and the mask follow from those of the coefficients.
    """
    geometry, tiling, own = plan
    number, team = task % split.part_count, task // split.part_count
    part, sums = row_of(Part, split.parts, number), gradients.weights + team * split.packed_size
    channel, last = part.first_channel, part.end_channel - 1
    groups = Range(channel // split.group_channels, last // split.group_channels + 1)
    filters = Range(channel // split.filter_channels, last // split.filter_channels + 1)
    if gradients.wants_weights and has_matrix():
        clear(sums + part.first_weight, part.end_weight - part.first_weight)
    elif gradients.wants_weights:
        fill_rows(sums + channel, tiling.output_step, own.zeros, geometry.taps, last + 1 - channel)
    d_image, is_whole = gradients.image, split.bands == 1  # a whole image needs no merging
    initial = gradients.initial if is_whole else own.zeros
    end = 0 if gradients.in_place else split.pixels  # of the pixels that have to be flushed
    slides = d_image.address != 0 and is_whole and not has_positions() and not gradients.in_place

    job = team  # numbers the bands of all images
    while job < split.images * split.bands:
        image, band = job // split.bands, job % split.bands
        slot = task if is_whole else job * split.part_count + number
        accumulator = accumulators.in_slot(split, gradients, slot, image, initial)
        flushed, filled = 0, Range(0, 0)  # the pixels that have left the accumulator, and that have a value
        own.touched[0], own.touched[1] = Range(0 if slides else split.pixels, 0)
        for index in range(band * tiling.tiles // split.bands, (band + 1) * tiling.tiles // split.bands):
            first = index * tiling.tile
            tile = Tile(image, first, min(tiling.tile, geometry.pixels - first))
            finished = accumulators.first_reached(geometry, first) if slides else 0
            if finished > flushed:
                accumulator = accumulators.slide(accumulator, d_image, image, flushed, finished, filled.end)
                flushed, filled = finished, Range(filled.first, max(filled.end, finished))
                own.touched[1] = filled.end
            _set_origins(plan, tile)
            _move_planes(plan, operands.deformation, tile, groups)
            _move_result(plan, operands.result, tile, filters)
            filled = _backward_tile(plan, operands, split, gradients, part, tile, sums, accumulator, filled)
            copy = Tile(image + number * gradients.part_images, first, tile.pixels)
            _move_planes(plan, gradients.deformation, copy, groups)
        if d_image.address and is_whole:
            accumulators.initialise(accumulator, 0, filled.first)
            accumulators.initialise(accumulator, filled.end, split.pixels)
            accumulators.flush(accumulator, d_image, image, flushed, end)
        elif d_image.address:
            gradients.filled[2 * slot], gradients.filled[2 * slot + 1] = filled
        job += split.teams


@kernel
def _backward_tile(
    plan: Sampling,
    operands: Operands,
    split: Split,
    gradients: Gradients,
    part: Part,
    tile: Tile,
    sums: Reals,
    accumulator: Accumulator,
    filled: Range,
) -> Range:
    """Add a tile's gradients to the accumulator and the weights' sums, and put the others in ``own.planes``.

    Returns ``filled``, widened by the pixels of the accumulator that this tile was the first to touch.
    """
    geometry, tiling, own = plan
    pixels, weights, channel = tile.pixels, operands.weights, part.first_channel
    wants_image, wants_weights = gradients.image.address != 0, gradients.wants_weights
    d_positions, d_mask, _ = gradients.deformation
    wants_dots = has_positions() != 0 and (d_positions.address | d_mask.address) != 0
    wants_all = wants_image and wants_dots and (wants_weights or not has_weights())
    start = operands.image + tile.image * operands.image_stride
    source = taps.ImageAddresses(start, operands.pixel_stride, address_of(own.zeros))
    start = address_of(accumulator.start + -channel * tiling.channel_step) * wants_image
    target = taps.ImageAddresses(start, accumulator.step * real_size(), address_of(own.sink))
    located, touched = -1, row_of(Range, own.touched, 0)
    for number in range(part.first_block, part.end_block):
        block = row_of(Block, tiling.blocks, number)
        if has_matrix() and (wants_image or wants_dots):
            _sample_gradients(plan, weights, block, pixels)
        for index in range(block.first_run, block.end_run):
            run = row_of(Run, tiling.runs, index)
            if run.group != located:
                located = run.group
                taps.locate_both(plan, located, pixels, source, target)
                if wants_image and touched.first < touched.end:
                    if filled.first == filled.end:
                        filled = Range(touched.first, touched.first)
                    accumulators.initialise(accumulator, touched.first, filled.first)
                    accumulators.initialise(accumulator, filled.end, touched.end)
                    filled = Range(touched.first, touched.end)
            if wants_all:
                samples.gather_scatter_dot(plan, run, pixels, weights)
            else:
                if wants_image:
                    samples.scatter(plan, run, pixels, weights)
                if wants_dots:
                    samples.dot(plan, run, pixels, weights)
                if has_weights() and wants_weights:
                    samples.gather(plan, run, pixels, weights)
            end = run.first_channel + run.channels
            if wants_dots and (end % split.group_channels == 0 or end == part.end_channel):
                taps.differentiate(plan, located, pixels)
        if has_matrix() and wants_weights:
            _add_weight_gradients(plan, sums, block, pixels)
    if wants_weights and not has_matrix():  # summing by tiles keeps rounding errors small
        step, channels = tiling.output_step, part.end_channel - channel
        add_rows(sums + channel, step, own.columns + channel, step, geometry.taps, channels)
        fill_rows(own.columns + channel, step, own.zeros, geometry.taps, channels)
    return filled


@kernel
def _sample_gradients(plan: Sampling, weights: Reals, block: Block, pixels: int) -> None:
    """Compute ``own.columns = own.result @ weights.T`` for each product of the block."""
    geometry, tiling, own = plan
    for index in range(block.first_product, block.end_product):
        product = row_of(Product, tiling.products, index)
        result = Matrix(own.columns + product.first_column, tiling.column_step, panel_width())
        right = Matrix(weights + product.transposed, panel_width(), geometry.outputs * panel_width())
        left, depth = own.result + product.filter * tiling.padded, product.channels * geometry.taps
        multiply(result, left, tiling.output_step, right, pixels, depth, geometry.outputs, False)


@kernel
def _add_weight_gradients(plan: Sampling, sums: Reals, block: Block, pixels: int) -> None:
    """Compute ``sums += own.columns.T @ own.result`` for each product of the block."""
    geometry, tiling, own = plan
    for index in range(block.first_product, block.end_product):
        product = row_of(Product, tiling.products, index)
        left, depth = own.columns + product.first_column, product.channels * geometry.taps
        result = Matrix(sums + product.packed, tiling.panel, whole_blocks(depth) * tiling.panel)
        right = Matrix(own.result + product.filter * tiling.padded, tiling.output_step, panel_width())
        add_transposed_product(result, left, tiling.column_step, right, depth, geometry.outputs, pixels)


@kernel
def _set_origins(plan: Sampling, tile: Tile) -> None:
    """Fill ``own.origins`` with each pixel's index times the stride. Lanes beyond the tile lie outside."""
    inner, step = plan.geometry.pixels, plan.tiling.plane_step  # `inner` pixels share an index on the axis
    for number in range(rank()):
        axis = row_of(ResultAxis, plan.geometry.axes, number)
        length, stride = axis.length, axis.stride
        inner //= length
        index, left = tile.first // inner % length, inner - tile.first % inner
        for pixel in range(step):
            plan.own.origins[number * step + pixel] = index * stride if pixel < tile.pixels else -math.inf
            left -= 1
            if left == 0:
                index, left = index + 1 if index + 1 < length else 0, inner


@kernel
def _move_planes(plan: Sampling, deformation: Deformation, tile: Tile, groups: Range) -> None:
    """Read these groups' positions and mask into ``own.planes``, or write their gradients from there."""
    (positions, mask, term_stride), geometry, step = deformation, plan.geometry, plan.tiling.plane_step
    plane, planes = groups.first * geometry.taps, (groups.end - groups.first) * geometry.taps
    if positions.address:
        buffer = plan.own.planes + rank() * plane * step
        move(positions, tile.image, rank() * plane, rank() * planes, tile.first, tile.pixels, buffer, step, 1)
    for term in range(geometry.terms if mask.address else 0):
        view = View(mask.address + term * term_stride, mask.mover, mask.image, mask.channel, mask.pixel)
        buffer = plan.own.planes + ((rank() + term) * geometry.groups * geometry.taps + plane) * step
        move(view, tile.image, plane, planes, tile.first, tile.pixels, buffer, step, 1)


@kernel
def _move_result(plan: Sampling, view: View, tile: Tile, filters: Range) -> None:
    """Read these filters' outputs into ``own.result``, or write them from there."""
    outputs, padded, step = plan.geometry.outputs, plan.tiling.padded, plan.tiling.output_step
    index, together = filters.first, filters.end - filters.first if outputs == padded else 1
    while index < filters.end:
        buffer = plan.own.result + index * padded
        move(view, tile.image, index * outputs, together * outputs, tile.first, tile.pixels, buffer, 1, step)
        index += together


@kernel
def _close_gaps(plan: Sampling, pixels: int) -> None:
    """Remove the padding from ``own.result``, or tiny filters would be written one value at a time."""
    geometry, tiling, own = plan
    for index in range(1, geometry.filters):
        for output in range(geometry.outputs):
            source = own.result + (index * tiling.padded + output)
            target = own.result + (index * geometry.outputs + output)
            for pixel in range(pixels):
                target[pixel * tiling.output_step] = source[pixel * tiling.output_step]


@kernel
def _to_prefetch(view: View, image: int, first: int) -> taps.Prefetch:
    """Describe the tile of ``view`` that starts at pixel ``first``."""
    plane = view.channel if view.pixel <= view.channel else taps.lane_count() * view.channel
    return taps.Prefetch(view.address + image * view.image + first * view.pixel, plane, view.pixel)
