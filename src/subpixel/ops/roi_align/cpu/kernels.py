"""RoI Align's kernel, which takes a task's boxes in turn. ``records`` explains its words.

In the backward pass a task owns its slab, so no two tasks add to one place.
"""

import math

from subpixel.cpu.kernels.bridge import inlined_kernel, kernel, pointer_at, row_of
from subpixel.cpu.kernels.copy import clear, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.records import Reals, View
from subpixel.ops.roi_align.cpu.averages import average, average_layer, fetch, list_ranges, spread
from subpixel.ops.roi_align.cpu.maxima import pool_maximum
from subpixel.ops.roi_align.cpu.records import GIVES_ZEROS, Buffers, Job, Mode, Pooling
from subpixel.ops.roi_align.cpu.taps import Bins, Box, Grid, Taps, covered, list_taps

_FEW, _CACHED = 8, 1 << 18  # channels, and the reals of a map that stays in the cache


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
def _move_slab(view: View, image: int, channel: int, channels: int, slab: Reals, at: int, end: int) -> None:
    while at < end:
        move(view, image, channel, channels, at, min(end - at, 512), slab + at * channels, 1, channels)
        at += 512


@kernel
def _read_box(plan: Pooling, box: Box, view: View, image: int, channel: int, count: int, slab: Reals) -> None:
    """Copy ``count`` channels of the pixels that a box covers into the slab."""
    (front, back), (top, bottom) = covered(box.z, box.layers), covered(box.y, box.rows)
    left, right = covered(box.x, box.columns)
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
    ranges = list_ranges(plan.own, box.x, columns, step == channels) if by_lines else 0
    if step <= _FEW and plan.height * plan.width * step > _CACHED and not by_lines and plan.mode == Mode.AVG:
        fetch(Grid(box.y, box.x, rows, columns), slab, plan.width, step)
    for layer in range(layers.first, layers.end):
        if by_lines and not plan.own.in_band[layer]:
            continue
        place = bin + (layer - layers.first) * count
        if plan.backward:
            move(plan.pooled, number, channel, channels, place, count, tile, 1, channels)
        if by_lines:
            average_layer(plan, box, unit, layer, ranges, channels, slab, step)
        elif plan.mode != Mode.AVG:
            for at in range(count):
                row, column = (rows.first, columns.first) if alone else (at // bins_x, at % bins_x)
                pool_maximum(plan, box, (layer, row, column), tile + at * channels, channels, slab, step)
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
            list_taps(plan, z, number, 2, plan.depth, boxes.bins_z, layers)
        if by_lines and not _keep_band(plan, z, layers, near, far):
            continue
        list_taps(plan, box.y, number, 1, plan.height, boxes.bins_y, rows)
        list_taps(plan, box.x, number, 0, plan.width, boxes.bins_x, columns)
        if reads and not whole:
            _read_box(plan, box, view, image, channel, channels, slab)
        if plan.mode != Mode.AVG and not whole:
            _read_box(plan, box, selector, image, channel, channels, own.selector_slab)
        _pool_box(plan, box, unit, number, bin, channel, channels, slab, step, by_lines)
    if plan.backward and not plan.in_place:
        _move_slab(view, image, channel, channels, slab, first, end)
