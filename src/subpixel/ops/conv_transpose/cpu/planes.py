"""Kernels with vectors across pixels, for any number of channels.

Split into phases, all three passes have stride 1. Tiles have a margin of zeros, so loops have no borders.
A *job* is the number of a tile, among those of all images.
"""

import math

from subpixel.cpu.kernels.bridge import inlined, kernel, pointer_at, primitive
from subpixel.cpu.kernels.copy import address_of, clear, fetch, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Lines, add_dots
from subpixel.cpu.kernels.vector import (
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    constant,
    fma,
    loop,
    minimum,
    pieces,
    shuffle,
    up_to,
)
from subpixel.cpu.records import Reals, View
from subpixel.ops.conv_transpose.cpu.records import Packing, Parts, Phased, Planes, Sums


@inlined
def _block_size(channels: Value) -> Value:
    """Return the size of about equal blocks of channels that fit the registers."""
    blocks = (channels + (build.isa.block_rows - 1)) // build.isa.block_rows
    return (channels + blocks - 1) // blocks


@primitive
def _sum_terms(
    plan: Planes, parts: Parts, target: Pointer, source: Pointer, weights: Pointer, rows: Value, count: Value
) -> None:
    """Fill ``count`` vectors in every phase of a block of ``rows`` channels."""
    lanes, phases, plane = build.lanes, plan.target.stride_y * plan.target.stride_x, plan.target.plane
    for height in up_to(rows, build.isa.block_rows):
        for phase in loop(0, phases):
            first, end, out = parts.first_terms[phase], parts.first_terms[phase + 1], target + phase * plane
            for vector, width in pieces(count, 4 if height <= 2 else build.isa.block_vectors):
                starts = [plan.vector_starts[vector + v] for v in range(width)]
                sums = [[Cell(weights[row].spread(lanes)) for _ in starts] for row in range(height)]
                for term in loop(first, end):
                    factors = [(source + start + parts.offsets[term]).load(lanes) for start in starts]
                    for row, cells in enumerate(sums):
                        weight = (weights + term * height)[height + row]
                        for cell, factor in zip(cells, factors, strict=True):
                            cell.value = fma(weight, factor, cell.value)
                for row, cells in enumerate(sums):
                    for cell, start in zip(cells, starts, strict=True):
                        (out + row * phases * plane + start).store(cell.value)


@primitive
def _sum_row(
    plan: Planes, parts: Parts, target: Pointer, source: Pointer, weights: Pointer, phase: Value
) -> None:
    """Fill a row of the array itself, whose pixels are of this phase and the next in turn."""
    lanes, columns = build.lanes, as_value(plan.target.columns)
    for width in cases((4, columns >= 4 * lanes), (1, None)):
        for start in loop(0, columns, width * lanes):
            column = minimum(start, columns - width * lanes)
            sums = [[Cell(weights[0].spread(lanes)) for _ in range(width)] for _ in range(2)]
            for turn, cells in enumerate(sums):
                for term in loop(parts.first_terms[phase + turn], parts.first_terms[phase + turn + 1]):
                    pixels = source + column + parts.offsets[term]
                    for v, cell in enumerate(cells):
                        cell.value = fma(weights[term + 1], (pixels + v * lanes).load(lanes), cell.value)
            picks = [lane + side for lane in range(lanes) for side in (0, lanes)]
            for v, (even, odd) in enumerate(zip(*sums, strict=True)):
                place = target + 2 * column + 2 * v * lanes
                (place + 4 * plan.target.width).prefetch()
                place.store(shuffle(even.value, odd.value, picks))


@kernel
def _sum_in_place(plan: Planes, parts: Parts, job: int, first_group: int, groups: int) -> None:
    """Compute a tile of groups with one channel each straight into the array, without the target's tile."""
    source, target, array = plan.source, plan.target, plan.target.array
    image, top = job // plan.tiles_down, job % plan.tiles_down * target.rows * target.stride_y
    for group in range(groups):
        channel, tile = first_group + group, source.tile + group * source.channels * source.plane
        out = pointer_at(array.address + image * array.image + channel * array.channel, tile)
        weights = parts.packed + channel * (parts.terms + 1)
        for row in range(target.rows):
            y = top + row * target.stride_y
            for phase in range(min(target.stride_y, target.height - y)):
                line = out + (y + phase) * target.width
                _sum_row(plan, parts, line, tile + row * plan.pitch, weights, 2 * phase)


@kernel
def _are_finite(weights: Reals, count: int, step: int) -> bool:
    is_finite = True
    for index in range(count):
        is_finite &= abs(weights[index * step]) < math.inf
    return is_finite


@kernel
def _move_rows(
    plan: Planes, side: Phased, image: int, channel: int, count: int, y: int, x: int, tile: Reals, reads: int
) -> None:
    """Copy ``count`` channels between the array and ``tile``, which is laid out as ``plan.interleaved``."""
    array, top, left, phases = side.array, y + side.top, (x + side.left) * side.stride_x, side.stride_y
    pitch, plane = plan.pitch * side.stride_x, side.plane * side.stride_x
    first, end = max(left, 0), min(left + side.columns * side.stride_x, side.width)
    for phase in range(phases):
        low = min(max(-top, 0), side.rows)
        high = max(min((side.height - phase + phases - 1) // phases - top, side.rows), low)
        for index in range(count * reads):  # with one tile across, the margins at the sides stay zeros
            start, kept = tile + (index * phases + phase) * plane, low if plan.tiles_across > 1 else high
            if low > 0:
                clear(start, low * pitch)
            if kept < side.rows:
                clear(start + kept * pitch, (side.rows - kept) * pitch)
        if low == high or first >= end:
            continue
        pixel = ((top + low) * phases + phase) * side.width + first
        address = array.address + image * array.image + channel * array.channel + pixel * array.pixel
        start, row = tile + (phase * plane + low * pitch + first - left), phases * side.width * array.pixel
        if count == 1 or abs(array.pixel) <= abs(array.channel):
            rows = View(address, array.mover, array.channel, row, array.pixel)
            for index in range(count):
                move(rows, index, 0, high - low, 0, end - first, start + index * phases * plane, pitch, 1)
        else:
            rows = View(address, array.mover, row, array.channel, array.pixel)
            for index in range(high - low):
                ahead = address + (index + 1) * row
                fetch(ahead, (end - first) * array.pixel * (2 * count * array.channel > array.pixel))
                move(rows, index, 0, count, 0, end - first, start + index * pitch, phases * plane, 1)


@kernel
def _move_tile(plan: Planes, side: Phased, job: int, channel: int, channels: int, reads: int) -> None:
    """Read some channels of the array into the phases of its tile, or write them from there."""
    x = job % plan.tiles_across * plan.target.columns
    y = job // plan.tiles_across % plan.tiles_down * plan.target.rows
    image, size, plane = job // plan.tiles_across // plan.tiles_down, real_size(), side.plane * side.stride_x
    address, mover = address_of(plan.interleaved), plan.reader if reads else plan.writer
    interleaved = View(address, mover, plane * size, size, side.stride_x * size)
    chunks = (channels + side.chunk - 1) // side.chunk
    for chunk in range(chunks):
        first, end = chunk * channels // chunks, (chunk + 1) * channels // chunks
        tile = side.tile + first * side.stride_y * plane
        rows = plan.interleaved if side.stride_x > 1 else tile
        for stage in range(2):  # reading moves the rows and then splits them, and writing does the reverse
            if stage != reads:
                _move_rows(plan, side, image, channel + first, end - first, y, x, rows, reads)
            elif side.stride_x > 1:
                for index in range((end - first) * side.stride_y):
                    length = side.rows * plan.pitch
                    move(interleaved, index, 0, side.stride_x, 0, length, tile + index * plane, side.plane, 1)


@kernel
def _part(parts: Parts, index: int, targets: int) -> tuple[int, int, int, int]:
    """Return a part's first group and number of groups, and its first channel and their number in each."""
    group = index // parts.group_parts * parts.part_groups
    first = index % parts.group_parts * parts.part_channels
    groups = min(parts.part_groups, parts.groups - group)
    return group, groups, first, min(parts.part_channels, targets - first)


@kernel
def _vector_count(plan: Planes, job: int) -> int:
    height, rows = (plan.target.height + plan.target.stride_y - 1) // plan.target.stride_y, plan.target.rows
    return plan.vector_counts[min(height - job // plan.tiles_across % plan.tiles_down * rows, rows)]


@primitive
def _pack_block(packing: Packing, packed: Pointer, weight: Pointer, rows: Value, terms: Value) -> None:
    for height in up_to(rows, build.isa.block_rows):
        packed.store(constant(0, build.real, height))
        for term in loop(0, terms):
            first = weight + packing.offsets[term]
            for row in range(height):
                (packed + term * height + (height + row)).store(first[row * packing.target_step])


@kernel
def pack(parts: Parts, packing: Packing, task: int) -> None:
    """Copy the bias and the weights of one block of channels, in each group of a part, to ``packed``."""
    first_group, groups, first, count = _part(parts, task // packing.blocks, packing.targets)
    size = _block_size(count)
    target, rows = first + task % packing.blocks * size, min(size, count - task % packing.blocks * size)
    for group in range(first_group, first_group + groups * (rows > 0)):
        packed = parts.packed + (group * packing.targets + target) * (parts.terms + 1)
        weight = packing.weight + (group * packing.group_step + target * packing.target_step)
        _pack_block(packing, packed, weight, rows, parts.terms)
        if packing.bias.address:
            move(packing.bias, 0, group * packing.targets + target, rows, 0, 1, packed, 1, 1)


@kernel
def _fix_nans(
    plan: Planes, parts: Parts, job: int, phase: int, out: Reals, source: Reals, weights: Reals, step: int
) -> None:
    """Sum one plane's NaNs again without the margin, if a weight that is not finite has met its zeros."""
    first, end, side = parts.first_terms[phase], parts.first_terms[phase + 1], plan.source
    is_finite = _are_finite(weights + (first + 1) * step, end - first, step)
    top = job // plan.tiles_across % plan.tiles_down * plan.target.rows + side.top
    left = job % plan.tiles_across * plan.target.columns + side.left
    for pixel in range(0 if is_finite else plan.target.rows * plan.pitch):
        if pixel % plan.pitch >= plan.target.columns or out[pixel] == out[pixel]:
            continue
        total = weights[0]
        for term in range(first, end):
            plane, place = parts.offsets[term] // side.plane, parts.offsets[term] % side.plane + pixel
            y = (top + place // plan.pitch) * side.stride_y + plane // side.stride_x % side.stride_y
            x = (left + place % plan.pitch) * side.stride_x + plane % side.stride_x
            if 0 <= y < side.height and 0 <= x < side.width:
                total += weights[(term + 1) * step] * source[parts.offsets[term] + pixel]
            if total != total:
                break
        out[pixel] = total


@kernel
def convolve(plan: Planes, parts: Parts, task: int) -> None:
    """Compute one tile of one part of the target, which starts from the bias:

    for channel, phase, pixel, and each term of that phase:
        target[channel, phase, pixel] += packed[term, channel] * source[offsets[term] + pixel]
    """
    jobs, source, target = plan.images * plan.tiles_down * plan.tiles_across, plan.source, plan.target
    job, (first_group, groups, first, count) = task % jobs, _part(parts, task // jobs, target.channels)
    _move_tile(plan, source, job, first_group * source.channels, groups * source.channels, 1)
    packed = parts.packed + first_group * (parts.terms + 1)
    if plan.zips and _are_finite(packed, groups * (parts.terms + 1), 1):  # else the margin gives NaN
        _sum_in_place(plan, parts, job, first_group, groups)
        return
    size, vectors, phases = _block_size(count), _vector_count(plan, job), target.stride_y * target.stride_x
    for group in range(groups):
        tile = source.tile + group * source.channels * source.stride_y * source.stride_x * source.plane
        for block in range((count + size - 1) // size):
            channel = (first_group + group) * target.channels + first + block * size
            out = target.tile + (group * count + block * size) * phases * target.plane
            weights, rows = parts.packed + channel * (parts.terms + 1), min(size, count - block * size)
            _sum_terms(plan, parts, out, tile, weights, rows, vectors)
            for index in range(rows * phases):  # a weight that is not finite spoils every pixel of its plane
                plane = out + index * target.plane
                if not abs(plane[0]) < math.inf:
                    _fix_nans(plan, parts, job, index % phases, plane, tile, weights + index // phases, rows)
    _move_tile(plan, target, job, first_group * target.channels + first, groups * count, 0)


@kernel
def correlate(plan: Planes, parts: Parts, sums: Sums, task: int) -> None:
    """Sum one part of the weight's gradient over one team's tiles. The input takes the target's place:

    for channel, term, pixel:
        sums[team, channel, term] += target[channel, pixel] * source[offsets[term] + pixel]
    """
    jobs, source, target = plan.images * plan.tiles_down * plan.tiles_across, plan.source, plan.target
    team, terms = task % sums.teams, parts.terms
    first_group, groups, first, count = _part(parts, task // sums.teams, target.channels)
    channel = first_group * target.channels + first
    total = sums.start + (team * parts.groups * target.channels + channel) * terms
    clear(total, groups * count * terms)
    for job in range(team * jobs // sums.teams, (team + 1) * jobs // sums.teams):
        _move_tile(plan, source, job, first_group * source.channels, groups * source.channels, 1)
        _move_tile(plan, target, job, channel, groups * count, 1)
        for group in range(groups):
            grad = source.tile + group * source.channels * source.stride_y * source.stride_x * source.plane
            out, inputs = total + group * count * terms, target.tile + group * count * target.plane
            lines, vectors = Lines(grad, parts.offsets, terms), _vector_count(plan, job)
            add_dots(out, terms, inputs, target.plane, count, lines, plan.vector_starts, vectors)
