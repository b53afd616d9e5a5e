"""RoI Align's kernels. ``records`` explains their words.

A box's samples form a grid, so each axis gets its own list of taps for each bin, and samples that share a
pixel are merged. In the backward pass a task owns its slab, so no two tasks add to one place.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from subpixel.cpu.kernels import vector
from subpixel.cpu.kernels.bridge import inlined, inlined_kernel, kernel, pointer_at, primitive, row_of
from subpixel.cpu.kernels.copy import clear, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import Cell, Pointer, Span, Value, build, constant, fma, loop, select, when
from subpixel.cpu.records import Ints, Reals, View
from subpixel.ops.roi_align.cpu.records import GIVES_ZEROS, Buffers, Job, Mode, Pooling, Run

_MOST_SAMPLES = 2.0**40  # of a bin on one axis; beyond that a box counts as infinite
_NEAR = 2.0**-10  # a sample that is this near a jump of its value may be meant to lie on it
_FEW, _CACHED = 8, 1 << 18  # channels, and the reals of a map that stays in the cache
_LONG = 1024  # a bin with more taps is summed in float64


class Taps(NamedTuple):
    """One axis of a box. For the max modes nothing is merged: a sample is two taps, and a run of
    samples outside the map is one sample at pixel −1."""

    starts: Ints  # [bin + 1]
    pixels: Ints
    weights: Reals
    plain: Reals  # the weights without the jet; for an average, what rounding took from them


class Bins(NamedTuple):
    first: int
    end: int


class Box(NamedTuple):
    """The taps of the box in hand, and the bins of it that a task pools."""

    z: Taps
    y: Taps
    x: Taps
    layers: Bins
    rows: Bins
    columns: Bins


class Grid(NamedTuple):
    """Some bins along two axes, with their taps."""

    y: Taps
    x: Taps
    rows: Bins
    columns: Bins


class Candidate(NamedTuple):
    """A value that may be a bin's maximum: the weighted sum of some of a sample's corners, or of none."""

    corners: Ints
    weights: Reals
    first: int
    end: int


@kernel
def _rounded(value: float, single: bool) -> float:
    return np.float64(np.float32(value)) if single else value  # type: ignore[return-value]


@inlined_kernel
def _add_tap(taps: Taps, first: int, used: int, pixel: int, weight: float, plain: float, mode: int) -> int:
    """Add a tap to the bin that starts at ``first``, or merge it with a recent one. Return the new end."""
    place = used
    for earlier in range(max(used - 3, first), used if mode == Mode.AVG else 0):
        if taps.pixels[earlier] == pixel:
            place = earlier
    if place == used:
        taps.pixels[used] = pixel
        used += 1
    else:
        weight = weight + taps.weights[place] + taps.plain[place]
    taps.weights[place] = weight
    taps.plain[place] = weight - taps.weights[place] if mode == Mode.AVG else plain
    return used


@kernel
def _list_taps(plan: Pooling, taps: Taps, box: int, axis: int, size: int, bins: int, wanted: Bins) -> None:
    """Fill ``taps`` for one axis, where 0 is x. Positions are float64, so a far box keeps their fractions.

    Ties decide how many samples there are and which count, so that follows torchvision's rounding.
    """
    boxes, rank = plan.boxes, plan.boxes.rank
    corner = boxes.rows + ((2 * rank + 1) * box + 1 + axis)
    single, shift = boxes.in_float32 != 0, 0.5 * boxes.aligned
    scale = _rounded(boxes.scale[0], single)
    start = _rounded(_rounded(corner[0] * scale, single) - shift, single)
    end = _rounded(_rounded(corner[rank] * scale, single) - shift, single)
    length = _rounded(end - start, single)
    finite, stretches = abs(length) < math.inf, boxes.aligned != 0 or length >= 1
    extent = _rounded((length if stretches else 1.0) / bins, single)
    grid = float(boxes.sampling_ratio) if boxes.sampling_ratio else np.ceil(extent)
    count = int(grid) if finite and 0 < grid <= _MOST_SAMPLES else 0
    exact_start = corner[0] * boxes.scale[0] - shift
    exact_length = corner[rank] * boxes.scale[0] - shift - exact_start
    exact_length = exact_length if boxes.aligned else max(exact_length, 1.0)
    exact_extent = exact_length / bins
    jet = boxes.jets + 3 * (rank * box + rank - 1 - axis)
    value, by_low, by_high = (jet[0], jet[1], jet[2]) if boxes.has_jets else (1.0, 0.0, 0.0)
    share = 1.0 / count if plan.mode == Mode.AVG else 1.0

    used = 0
    for bin in range(wanted.first, wanted.end):
        taps.starts[bin] = first = used
        origin = exact_start + bin * exact_extent
        low, high = 0, count
        if boxes.sampling_ratio == 0 and count > 8:  # keep to the samples on the map, and a few beside it
            low = int(min(max((-1 - origin) / exact_extent * grid - 3, 0.0), grid - 1))
            high = int(min(max((size - origin) / exact_extent * grid + 3, 1.0), grid))
        for sample in range(low, high):
            if used + 2 > plan.own.capacity:
                break
            at = tested = origin + (sample + 0.5) * exact_extent / grid
            if boxes.has_jets:  # One division puts a sample on a whole pixel exactly, where its slope jumps.
                at = exact_start + (bin * grid + sample + 0.5) * exact_length / (bins * grid)
            if min(abs(tested + 1), abs(tested - size)) < _NEAR and count <= 65536:
                tested = _rounded(_rounded((sample + 0.5) * extent, single) / grid, single)
                tested = _rounded(_rounded(start + _rounded(bin * extent, single), single) + tested, single)
            if not -1 <= tested <= size:
                if plan.mode != Mode.AVG and (used == first or taps.pixels[used - 1] >= 0):
                    taps.pixels[used] = taps.pixels[used + 1] = -1
                    used += 2
                continue
            clamped = min(max(at, 0.0), size - 1.0)
            pixel = int(clamped)
            fraction, slope = clamped - pixel, 0.0
            if boxes.has_jets and 0 <= at < size - 1:
                along = (bin + (sample + 0.5) / grid) / bins if stretches else 0.0
                slope = scale * (by_low * (1 - along) + by_high * along)
            for side in range(2):
                plain = fraction if side else 1 - fraction
                weight = (value * plain + (slope if side else -slope)) * share
                used = _add_tap(taps, first, used, min(pixel + side, size - 1), weight, plain, plan.mode)
    taps.starts[wanted.end] = used


def _bin_pixels(
    grid: Grid, row: Value, column: Value, slab: Pointer, row_step: Value, step: Value
) -> Iterator[tuple[Pointer, Value]]:
    y, x = grid.y, grid.x
    first, end = x.starts[column], x.starts[column + 1]
    for i in loop(y.starts[row], y.starts[row + 1]):
        line, weight = slab + y.pixels[i] * row_step, y.weights[i]
        for j in loop(first, end):
            yield line + x.pixels[j] * step, weight * x.weights[j]


def _bins(grid: Grid, tile: Pointer, channels: Value) -> Iterator[tuple[Value, Value, Pointer, Span]]:
    rows, columns = grid.rows, grid.columns
    for row in loop(rows.first, rows.end):
        for column in loop(columns.first, columns.end):
            place = (row - rows.first) * (columns.end - columns.first) + column - columns.first
            for span in vector.spans(channels, 8):
                yield row, column, tile + place * channels, span


@primitive
def average(grid: Grid, tile: Pointer, channels: Value, slab: Pointer, width: Value, step: Value) -> None:
    """Set each ``tile[bin, :]`` to the sum of ``y.weight * x.weight * slab[y.pixel, x.pixel, :]``."""
    for row, column, out, span in _bins(grid, tile, channels):
        y, x = grid.y.starts, grid.x.starts
        taps = (y[row + 1] - y[row]) * (x[column + 1] - x[column])
        for kind in vector.cases((build.real, taps <= _LONG), (vector.F64, None)):
            sums = [Cell(constant(0, kind, lanes)) for _, lanes in span]
            for pixel, weight in _bin_pixels(grid, row, column, slab, width * step, step):
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    cell.value = fma((pixel + at).load(lanes).to(kind), weight.to(kind), cell.value)
            for cell, (at, _) in zip(sums, span, strict=True):
                (out + at).store(cell.value.to(build.real))


@primitive
def _fetch(grid: Grid, slab: Pointer, width: Value, step: Value) -> None:
    """Ask for all of a box's pixels at once. The sums over few channels would wait for each in turn."""
    y, x = grid.y, grid.x
    for i in loop(y.starts[grid.rows.first], y.starts[grid.rows.end]):
        line = slab + y.pixels[i] * width * step
        for j in loop(x.starts[grid.columns.first], x.starts[grid.columns.end], 2):
            (line + x.pixels[j] * step).prefetch()


@primitive
def spread(grid: Grid, tile: Pointer, channels: Value, slab: Pointer, width: Value, step: Value) -> None:
    """Add ``y.weight * x.weight * tile[bin, :]`` to the slab, which is the adjoint of :func:`average`."""
    for row, column, source, span in _bins(grid, tile, channels):
        values = [(source + at).load(lanes) for at, lanes in span]
        for pixel, weight in _bin_pixels(grid, row, column, slab, width * step, step):
            for value, (at, lanes) in zip(values, span, strict=True):
                (pixel + at).store(fma(value, weight, (pixel + at).load(lanes)))


@kernel
def _list_runs(own: Buffers, x: Taps, columns: Bins, joined: bool) -> int:
    """List the pixels that ``x`` touches, with neighbours ``joined`` in one run, and count the runs."""
    left, right = _covered(x, columns)
    for pixel in range(left, right):
        own.touched[pixel] = 0
    for index in range(x.starts[columns.end]):
        own.touched[x.pixels[index]] = 1
    count = 0
    for pixel in range(left, right):
        if own.touched[pixel] and joined and pixel > left and own.touched[pixel - 1]:
            own.runs[2 * count - 1] += 1  # the latest run gets one more pixel
        elif own.touched[pixel]:
            own.runs[2 * count], own.runs[2 * count + 1] = Run(first=pixel, pixels=1)
            count += 1
    return count


@kernel
def _average_layer(
    plan: Pooling, box: Box, unit: Taps, layer: int, runs: int, channels: int, slab: Reals, step: int
) -> None:
    """Average a layer of a volume over z and y into a line, and then along that; backward, the reverse."""
    tile, line, along_line = plan.own.tile, plan.own.line, Grid(unit, box.x, Bins(0, 1), box.columns)
    layers = Bins(layer, layer + 1)
    for row in range(box.rows.first, box.rows.end):
        if plan.backward:
            for index in range(runs):
                run = row_of(Run, plan.own.runs, index)
                clear(line + run.first * channels, run.pixels * channels)
            spread(along_line, tile, channels, line, 0, channels)
        for index in range(runs):  # the pixels of a run count as the channels of one
            run = row_of(Run, plan.own.runs, index)
            left, length = run.first, run.pixels * channels
            into_line = Grid(box.z, box.y, layers, Bins(row, row + 1))
            part, pixels = line + left * channels, slab + left * step
            if plan.backward:
                spread(into_line, part, length, pixels, plan.height, plan.width * step)
            else:
                average(into_line, part, length, pixels, plan.height, plan.width * step)
        if not plan.backward:
            average(along_line, tile, channels, line, 0, channels)
        tile = tile + (box.columns.end - box.columns.first) * channels


def _values(candidate: Candidate, slab: Pointer, span: Span) -> list[Value]:
    """Sum a candidate's corners without fusing, so that near ties fall as in the other backends."""
    sums = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
    for k in loop(candidate.first, candidate.end):
        pixel, weight = slab + candidate.corners[k], candidate.weights[k]
        for cell, (at, lanes) in zip(sums, span, strict=True):
            cell.value += weight * (pixel + at).load(lanes)
    return [cell.value for cell in sums]


@inlined
def update_argmax(candidate: Candidate, number: Value, own: Buffers, channels: Value) -> None:
    """Record a candidate in the channels in which it is the first, the largest or the first NaN."""
    for span in vector.spans(channels, 4):
        for new, (at, lanes) in zip(_values(candidate, own.selector_slab, span), span, strict=True):
            maximum, argmax = (own.maximum + at).load(lanes), (own.argmax + at).load(lanes)
            wins = (new > maximum) | (new.is_nan() & ~maximum.is_nan()) | number.equals(0)
            (own.maximum + at).store(select(wins, new, maximum))
            (own.argmax + at).store(select(wins, number, argmax))


@inlined
def apply_argmax(
    winner: Candidate, number: Value, own: Buffers, channels: Value, tile: Pointer, slab: Pointer, back: Value
) -> None:
    """Where ``argmax`` is ``number``, set that to −1 and write the result, or pass its gradient ``back``."""
    for span in vector.spans(channels, 4):
        wins = [(own.argmax + at).load(lanes).equals(number) for at, lanes in span]
        with when(~(~functools.reduce(operator.or_, wins)).all()):
            held = [(won, (tile + at).load(lanes), at) for won, (at, lanes) in zip(wins, span, strict=True)]
            for won, _, at in held:
                (own.argmax + at).store(select(won, -1, (own.argmax + at).load(won.lanes)))
            with when(back.equals(0)):
                for new, (won, old, at) in zip(_values(winner, slab, span), held, strict=True):
                    (tile + at).store(select(won, new, old))
            for k in loop(winner.first, winner.end * back):
                pixel, weight = slab + winner.corners[k], winner.weights[k]
                for won, grad, at in held:
                    (pixel + at).store((pixel + at).load(grad.lanes) + select(won, weight * grad, 0))


@kernel
def _list_corners(plan: Pooling, box: Box, h: int, i: int, j: int, step: int, with_jet: bool) -> bool:
    """List the corners of the sample at these taps of z, y and x, and return whether it is inside."""
    z, y, x = box.z, box.y, box.x
    by_z, by_y, by_x = (z.weights, y.weights, x.weights) if with_jet else (z.plain, y.plain, x.plain)
    inside = min(z.pixels[h], y.pixels[i], x.pixels[j]) >= 0
    for side in range(plan.boxes.rank - 1 if inside else 0):
        for k in range(4):
            row = z.pixels[h + side] * plan.height + y.pixels[i + k // 2]
            plan.own.corners[4 * side + k] = (row * plan.width + x.pixels[j + k % 2]) * step
            plan.own.corner_weights[4 * side + k] = by_z[h + side] * by_y[i + k // 2] * by_x[j + k % 2]
    return inside


@kernel
def _pool_maximum(
    plan: Pooling, box: Box, bin: tuple[int, int, int], tile: Reals, channels: int, slab: Reals, step: int
) -> None:
    """Pool one bin in the max modes, forward or backward. Candidates are numbered by taps and corner."""
    z, y, x = box.z.starts + bin[0], box.y.starts + bin[1], box.x.starts + bin[2]
    own, corners = plan.own, 1 << plan.boxes.rank
    summed = 1 if plan.mode == Mode.ONNX_MAX else corners
    deep, high, wide = z[1] - z[0], y[1] - y[0], x[1] - x[0]
    for h in range(0, deep, 2):
        for i in range(0, high, 2):
            for j in range(0, wide, 2):
                inside, first = _list_corners(plan, box, z[0] + h, y[0] + i, x[0] + j, channels, False), 0
                while first < (corners if inside else 1):
                    candidate = Candidate(own.corners, own.corner_weights, first, first + summed * inside)
                    update_argmax(candidate, ((h * high + i) * wide + j) * 8 + first, own, channels)
                    first += summed
    if not plan.backward:
        clear(tile, channels)
    for channel in range(channels if min(deep, high, wide) else 0):
        number = own.argmax[channel]
        if plan.selects_itself:
            tile[channel] = own.maximum[channel]
        elif number >= 0:
            line, first = number // 8 // wide, number % 8
            h, i, j = z[0] + line // high, y[0] + line % high, x[0] + number // 8 % wide
            inside = _list_corners(plan, box, h, i, j, step, True)
            candidate = Candidate(own.corners, own.corner_weights, first, first + summed * inside)
            apply_argmax(candidate, number, own, channels, tile, slab, plan.backward)


@kernel
def _keep_band(plan: Pooling, z: Taps, layers: Bins, near: int, far: int) -> bool:
    """Drop the taps that are other bands' work, fill ``in_band``, and return whether any layer is left.

    Backward, a band adds to its own planes. Forward, it computes the layers that start in it.
    """
    used, end, has_work = 0, 0, False
    for layer in range(layers.first, layers.end):
        first, end, z.starts[layer] = end, z.starts[layer + 1], used
        lowest = z.pixels[first] if first < end else 0
        for index in range(first, end):
            lowest = min(lowest, z.pixels[index])
        starts_here = not plan.backward and near <= lowest < far
        for index in range(first, end if plan.backward or starts_here else first):
            if near <= z.pixels[index] < far + plan.tasks.halo:
                z.pixels[used], z.weights[used] = z.pixels[index], z.weights[index]
                used += 1
        plan.own.in_band[layer] = in_band = starts_here or used > z.starts[layer]
        has_work |= in_band
    z.starts[layers.end] = used
    return has_work


@kernel
def _covered(taps: Taps, bins: Bins) -> tuple[int, int]:
    """Return the first and the end of the pixels that have taps."""
    low, high = 1 << 62, 0
    for index in range(taps.starts[bins.end]):
        if taps.pixels[index] >= 0:
            low, high = min(low, taps.pixels[index]), max(high, taps.pixels[index] + 1)
    return min(low, high), high


@kernel
def _move_slab(view: View, image: int, channel: int, channels: int, slab: Reals, at: int, end: int) -> None:
    while at < end:
        move(view, image, channel, channels, at, min(end - at, 512), slab + at * channels, 1, channels)
        at += 512


@kernel
def _read_box(plan: Pooling, box: Box, view: View, image: int, channel: int, count: int, slab: Reals) -> None:
    """Copy ``count`` channels of the pixels that a box covers into the slab."""
    (front, back), (top, bottom) = _covered(box.z, box.layers), _covered(box.y, box.rows)
    left, right = _covered(box.x, box.columns)
    for plane in range(front, back):
        for row in range(plane * plan.height + top, plane * plan.height + bottom):
            _move_slab(view, image, channel, count, slab, row * plan.width + left, row * plan.width + right)


@kernel
def _taps_at(own: Buffers, axis: int, first_bin: int) -> Taps:
    """Return the memory for one axis's taps."""
    room = own.capacity
    weights = own.tap_weights + 2 * axis * room
    return Taps(own.tap_starts + (first_bin + axis), own.tap_pixels + axis * room, weights, weights + room)


@kernel
def _task_bins(bin: int, bins: int, alone: bool) -> Bins:
    return Bins(bin % bins, bin % bins + 1) if alone else Bins(0, bins)


@kernel
def _of_bin(view: View, bin: int, bins: int) -> View:
    """View the channels that one of the position-sensitive bins reads."""
    return View(view.address + bin * view.channel, view.mover, view.image, bins * view.channel, view.pixel)


@inlined_kernel
def _fill(plan: Pooling, job: Job, layers: Bins, count: int, bin: int, channel: int, channels: int) -> None:
    """Write zeros or NaNs for boxes without an image, to ``count`` bins of each layer from ``bin`` on."""
    gives_zeros = job.image == GIVES_ZEROS
    for index in range(count * channels):
        plan.own.tile[index] = 0 if gives_zeros else math.nan
    for index in range(job.first, job.end):
        for layer in range(layers.end - layers.first):
            number, place = plan.tasks.order[index], bin + layer * count
            move(plan.pooled, number, channel, channels, place, count, plan.own.tile, 1, channels)


@inlined_kernel
def _pool_box(
    plan: Pooling, box: Box, unit: Taps, number: int, bin: int, channel: int, channels: int, slab: Reals,
    step: int, by_lines: bool,
) -> None:  # fmt: skip
    """Pool a box whose taps are listed, a layer at a time, into the result from ``bin`` on; or backward."""
    layers, rows, columns, tile = box.layers, box.rows, box.columns, plan.own.tile
    count, bins_x = (rows.end - rows.first) * (columns.end - columns.first), plan.boxes.bins_x
    alone = plan.position_sensitive != 0
    runs = _list_runs(plan.own, box.x, columns, step == channels) if by_lines else 0
    if step <= _FEW and plan.height * plan.width * step > _CACHED and not by_lines and plan.mode == Mode.AVG:
        _fetch(Grid(box.y, box.x, rows, columns), slab, plan.width, step)
    for layer in range(layers.first, layers.end):
        if by_lines and not plan.own.in_band[layer]:
            continue
        place = bin + (layer - layers.first) * count
        if plan.backward:
            move(plan.pooled, number, channel, channels, place, count, tile, 1, channels)
        if by_lines:
            _average_layer(plan, box, unit, layer, runs, channels, slab, step)
        elif plan.mode != Mode.AVG:
            for at in range(count):
                row, column = (rows.first, columns.first) if alone else (at // bins_x, at % bins_x)
                _pool_maximum(plan, box, (layer, row, column), tile + at * channels, channels, slab, step)
        elif plan.backward:
            spread(Grid(box.y, box.x, rows, columns), tile, channels, slab, plan.width, step)
        else:
            average(Grid(box.y, box.x, rows, columns), tile, channels, slab, plan.width, step)
        if not plan.backward:
            move(plan.pooled, number, channel, channels, place, count, tile, 1, channels)


@kernel
def pool(plan: Pooling, task: int) -> None:
    """Pool one job's boxes in one block of channels, and if position-sensitive only in one bin:

    for box, bin, and each of the bin's taps in z, y and x:
        pooled[box, :, bin] += z.weight * y.weight * x.weight * image[:, z.pixel, y.pixel, x.pixel]

    The backward pass adds the other way. The max modes keep only the taps of each channel's largest sample.
    """
    boxes, tasks, own = plan.boxes, plan.tasks, plan.own
    blocks, alone = (plan.channels + tasks.block - 1) // tasks.block, plan.position_sensitive != 0
    bins = boxes.bins_z * boxes.bins_y * boxes.bins_x if alone else 1
    channel, bin = task % blocks * tasks.block, task // blocks % bins
    job = row_of(Job, tasks.jobs, task // blocks // bins)
    if job.first == job.end and not plan.backward:
        return
    channels, image, area = min(tasks.block, plan.channels - channel), job.image, plan.height * plan.width
    layers = _task_bins(bin // (boxes.bins_y * boxes.bins_x), boxes.bins_z, alone)
    rows, columns = _task_bins(bin // boxes.bins_x, boxes.bins_y, alone), _task_bins(bin, boxes.bins_x, alone)
    count = (rows.end - rows.first) * (columns.end - columns.first)
    if image < 0:
        _fill(plan, job, layers, count, bin, channel, channels)
        return

    view, selector = _of_bin(plan.image, bin, bins), _of_bin(plan.selector, bin, bins)
    whole, near, far = job.reads_whole != 0, job.first_plane, min(job.first_plane + tasks.band, plan.depth)
    first, end = near * area, min(far + tasks.halo, plan.depth) * area
    slab, step = own.slab + -first * channels, channels  # it holds the pixels from `first` on
    if plan.in_place:
        slab = pointer_at(plan.image.address + image * view.image, slab) + channel
        step = view.pixel // real_size()
    if plan.backward and step == channels:
        clear(slab + first * step, (end - first) * channels)
    elif plan.backward:
        for pixel in range(first, end):
            clear(slab + pixel * step, channels)
    reads = not (plan.backward or plan.in_place or plan.selects_itself)
    if whole and reads:
        _move_slab(view, image, channel, channels, slab, first, end)
    if whole and plan.mode != Mode.AVG:
        _move_slab(selector, image, channel, channels, own.selector_slab, first, end)

    unit = Taps(own.unit, own.unit, own.one, own.one)  # one bin, which is pixel 0
    unit.starts[0], unit.starts[1], unit.weights[0] = 0, 1, 1
    z = _taps_at(own, 2, boxes.bins_x + boxes.bins_y) if boxes.rank == 3 else unit
    box = Box(z, _taps_at(own, 1, boxes.bins_x), _taps_at(own, 0, 0), layers, rows, columns)
    by_lines = boxes.rank == 3 and plan.mode == Mode.AVG
    for index in range(job.first, job.end):
        number = tasks.order[index]
        if boxes.rank == 3:
            _list_taps(plan, z, number, 2, plan.depth, boxes.bins_z, layers)
        if by_lines and not _keep_band(plan, z, layers, near, far):
            continue
        _list_taps(plan, box.y, number, 1, plan.height, boxes.bins_y, rows)
        _list_taps(plan, box.x, number, 0, plan.width, boxes.bins_x, columns)
        if reads and not whole:
            _read_box(plan, box, view, image, channel, channels, slab)
        if plan.mode != Mode.AVG and not whole:
            _read_box(plan, box, selector, image, channel, channels, own.selector_slab)
        _pool_box(plan, box, unit, number, bin, channel, channels, slab, step, by_lines)
    if plan.backward and not plan.in_place:
        _move_slab(view, image, channel, channels, slab, first, end)
