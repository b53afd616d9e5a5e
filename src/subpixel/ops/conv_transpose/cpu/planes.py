"""Kernels with vectors across pixels, for any number of channels.

Split into phases, all three passes have stride 1. Tiles have a margin of zeros, so loops have no borders.
"""

import math
from typing import Any

from subpixel.cpu.kernels.bridge import inlined, kernel, primitive
from subpixel.cpu.kernels.copy import address_of, clear, fetch, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Lines, add_dots
from subpixel.cpu.kernels.vector import Cell, Pointer, Value, build, constant, fma, loop, pieces, up_to
from subpixel.cpu.records import View


@inlined
def _block_size(count: Value) -> Value:
    """Of about equal blocks that fit the registers."""
    blocks = (count + (build.isa.block_rows - 1)) // build.isa.block_rows
    return (count + blocks - 1) // blocks


@primitive
def _sum_terms(
    p: Any, parts: Any, target: Pointer, source: Pointer, weights: Pointer, rows: Value, count: Value
) -> None:
    """Fill ``count`` vectors in every phase of a block of ``rows`` channels."""
    lanes, phases = build.lanes, p.target.down * p.target.across
    for height in up_to(rows, build.isa.block_rows):
        for phase in loop(0, phases):
            first, last, out = parts.phases[phase], parts.phases[phase + 1], target + phase * p.target.plane
            for start, width in pieces(count, 4 if height <= 2 else build.isa.block_vectors):
                spots = [p.spots[start + v] for v in range(width)]
                sums = [[Cell(weights[row].spread(lanes)) for _ in spots] for row in range(height)]
                for term in loop(first, last):
                    factors = [(source + spot + parts.reach[term]).load(lanes) for spot in spots]
                    for row, cells in enumerate(sums):
                        weight = (weights + term * height)[height + row]
                        for cell, factor in zip(cells, factors, strict=True):
                            cell.value = fma(weight, factor, cell.value)
                for row, cells in enumerate(sums):
                    for cell, spot in zip(cells, spots, strict=True):
                        (out + row * phases * p.target.plane + spot).store(cell.value)


@kernel
def _move_rows(
    p: Any, side: Any, image: int, channel: int, channels: int, y: int, x: int, tile: Any, reads: int
) -> None:
    """Between the array and ``tile``, which is laid out as ``Planes.woven``."""
    array, top, left = side.array, y + side.top, (x + side.left) * side.across
    pitch, plane = p.pitch * side.across, side.plane * side.across
    begin, end = max(left, 0), min(left + side.columns * side.across, side.width)
    for phase in range(side.down):
        low = min(max(-top, 0), side.rows)
        high = max(min((side.height - phase + side.down - 1) // side.down - top, side.rows), low)
        for index in range(channels * reads):  # with one tile across, the margins at the sides stay zeros
            start, kept = tile + (index * side.down + phase) * plane, low if p.tiles_across > 1 else high
            if low > 0:
                clear(start, low * pitch)
            if kept < side.rows:
                clear(start + kept * pitch, (side.rows - kept) * pitch)
        if low == high or begin >= end:
            continue
        pixel = ((top + low) * side.down + phase) * side.width + begin
        address = array.address + image * array.image + channel * array.channel + pixel * array.pixel
        start, row = tile + (phase * plane + low * pitch + begin - left), side.down * side.width * array.pixel
        if channels == 1 or abs(array.pixel) <= abs(array.channel):
            rows = View(address, array.mover, array.channel, row, array.pixel)
            for index in range(channels):
                move(rows, index, 0, high - low, 0, end - begin, start + index * side.down * plane, pitch, 1)
        else:
            rows = View(address, array.mover, row, array.channel, array.pixel)
            for index in range(high - low):
                fetch(
                    address + (index + 1) * row,
                    (end - begin) * array.pixel * (2 * channels * array.channel > array.pixel),
                )
                move(rows, index, 0, channels, 0, end - begin, start + index * pitch, side.down * plane, 1)


@kernel
def _move_tile(p: Any, side: Any, job: int, channel: int, channels: int, reads: int) -> None:
    x, y = job % p.tiles_across * p.target.columns, job // p.tiles_across % p.tiles_down * p.target.rows
    image, size, plane = job // p.tiles_across // p.tiles_down, real_size(), side.plane * side.across
    woven = View(address_of(p.woven), p.reader if reads else p.writer, plane * size, size, side.across * size)
    chunks = (channels + side.chunk - 1) // side.chunk
    for chunk in range(chunks):
        first, last = chunk * channels // chunks, (chunk + 1) * channels // chunks
        tile = side.tile + first * side.down * plane
        rows = p.woven if side.across > 1 else tile
        for step in range(2):
            if step != reads:
                _move_rows(p, side, image, channel + first, last - first, y, x, rows, reads)
            elif side.across > 1:
                for index in range((last - first) * side.down):
                    length = side.rows * p.pitch
                    move(woven, index, 0, side.across, 0, length, tile + index * plane, side.plane, 1)


@kernel
def _part(parts: Any, index: int, targets: int) -> tuple[int, int, int, int]:
    """The first group and the number of groups; the first target within each, and their number."""
    group, first = index // parts.splits * parts.bundle, index % parts.splits * parts.share
    return group, min(parts.bundle, parts.groups - group), first, min(parts.share, targets - first)


@kernel
def _vectors(p: Any, job: int) -> int:
    left = (p.target.height + p.target.down - 1) // p.target.down
    return p.covering[min(left - job // p.tiles_across % p.tiles_down * p.target.rows, p.target.rows)]


@primitive
def _pack_block(w: Any, packed: Pointer, weight: Pointer, rows: Value, depth: Value) -> None:
    for height in up_to(rows, build.isa.block_rows):
        packed.store(constant(0, build.real, height))
        for term in loop(0, depth):
            first = weight + w.places[term]
            for row in range(height):
                (packed + term * height + (height + row)).store(first[row * w.target_step])


@kernel
def pack(parts: Any, w: Any, task: int) -> None:
    """One block in each group of a part."""
    first_group, groups, first, count = _part(parts, task // w.blocks, w.targets)
    size = _block_size(count)
    target, rows = first + task % w.blocks * size, min(size, count - task % w.blocks * size)
    for group in range(first_group, first_group + groups * (rows > 0)):
        packed = parts.packed + (group * w.targets + target) * (parts.depth + 1)
        _pack_block(w, packed, w.weight + (group * w.group_step + target * w.target_step), rows, parts.depth)
        if w.bias.address:
            move(w.bias, 0, group * w.targets + target, rows, 0, 1, packed, 1, 1)


@kernel
def _mend(p: Any, parts: Any, job: int, phase: int, out: Any, source: Any, weights: Any, step: int) -> None:
    """Sum one plane's NaNs again without the margin, if a weight that is not finite has met its zeros."""
    first, last, side, is_finite = parts.phases[phase], parts.phases[phase + 1], p.source, True
    for term in range(first, last):
        is_finite &= abs(weights[(term + 1) * step]) < math.inf
    top = job // p.tiles_across % p.tiles_down * p.target.rows + side.top
    left = job % p.tiles_across * p.target.columns + side.left
    for spot in range(0 if is_finite else p.target.rows * p.pitch):
        if spot % p.pitch >= p.target.columns or out[spot] == out[spot]:
            continue
        total = weights[0]
        for term in range(first, last):
            plane, place = parts.reach[term] // side.plane, parts.reach[term] % side.plane + spot
            y = (top + place // p.pitch) * side.down + plane // side.across % side.down
            x = (left + place % p.pitch) * side.across + plane % side.across
            if 0 <= y < side.height and 0 <= x < side.width:
                total += weights[(term + 1) * step] * source[parts.reach[term] + spot]
            if total != total:
                break
        out[spot] = total


@kernel
def convolve(p: Any, parts: Any, task: int) -> None:
    """One tile of one part."""
    jobs, source, target = p.images * p.tiles_down * p.tiles_across, p.source, p.target
    job, (first_group, groups, first, count) = task % jobs, _part(parts, task // jobs, target.group)
    _move_tile(p, source, job, first_group * source.group, groups * source.group, 1)
    size, vectors, phases = _block_size(count), _vectors(p, job), target.down * target.across
    for group in range(groups):
        pixels = source.tile + group * source.group * source.down * source.across * source.plane
        for block in range((count + size - 1) // size):
            channel = (first_group + group) * target.group + first + block * size
            out = target.tile + (group * count + block * size) * phases * target.plane
            weights, rows = parts.packed + channel * (parts.depth + 1), min(size, count - block * size)
            _sum_terms(p, parts, out, pixels, weights, rows, vectors)
            for index in range(rows * phases):  # a weight that is not finite spoils every pixel of its plane
                plane = out + index * target.plane
                if not abs(plane[0]) < math.inf:
                    _mend(p, parts, job, index % phases, plane, pixels, weights + index // phases, rows)
    _move_tile(p, target, job, first_group * target.group + first, groups * count, 0)


@kernel
def correlate(p: Any, parts: Any, sums: Any, task: int) -> None:
    """One team's share of one part of the weight's gradient. The input takes the target's place."""
    jobs, source, target = p.images * p.tiles_down * p.tiles_across, p.source, p.target
    team, (first_group, groups, first, count) = (
        task % sums.teams,
        _part(parts, task // sums.teams, target.group),
    )
    channel = first_group * target.group + first
    out = sums.start + (team * parts.groups * target.group + channel) * parts.depth
    clear(out, groups * count * parts.depth)
    for job in range(team * jobs // sums.teams, (team + 1) * jobs // sums.teams):
        _move_tile(p, source, job, first_group * source.group, groups * source.group, 1)
        _move_tile(p, target, job, channel, groups * count, 1)
        for group in range(groups):
            grad = source.tile + group * source.group * source.down * source.across * source.plane
            add_dots(
                out + group * count * parts.depth,
                parts.depth,
                target.tile + group * count * target.plane,
                target.plane,
                count,
                Lines(grad, parts.reach, parts.depth),
                p.spots,
                _vectors(p, job),
            )
