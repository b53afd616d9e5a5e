"""RoI Align's kernels.

A box's samples form a grid, so each axis gets its own list of (pixel, weight) for each bin, and
samples that share a pixel are merged. A task works on one block of channels of one image, held
channels-last in a *slab*; in the backward pass it owns that slab, so no two tasks add to one place.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from subpixel.cpu.kernels.bridge import kernel, pointer_at, primitive
from subpixel.cpu.kernels.copy import clear, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import Cell, Pointer, Value, build, constant, fma, loop, spans
from subpixel.cpu.records import View
from subpixel.ops.roi_align.cpu.records import Mode

_MOST_SAMPLES = 2.0**40  # of a bin on one axis; beyond that a box counts as infinite


class Taps(NamedTuple):
    """One axis of a box. For the max modes nothing is merged: a sample is two entries, and a run of
    samples outside the map is one sample at pixel −1."""

    starts: Any  # [bin + 1]
    pixels: Any
    weights: Any
    plain: Any  # the weights without the jet


@kernel
def _rounded(value: float, narrow: bool) -> float:
    return np.float64(np.float32(value)) if narrow else value  # type: ignore[return-value]


@kernel
def _list_taps(a: Any, taps: Any, box: int, axis: int, first_bin: int, last_bin: int) -> None:
    """Follows torchvision's arithmetic step by step, since ties decide which samples count."""
    size, bins = (a.width, a.boxes.bins_x) if axis else (a.height, a.boxes.bins_y)
    narrow, shift = a.boxes.narrow != 0, 0.5 * a.boxes.aligned
    scale = _rounded(a.boxes.scale[0], narrow)
    start = _rounded(_rounded(a.boxes.rows[5 * box + 2 - axis] * scale, narrow) - shift, narrow)
    end = _rounded(_rounded(a.boxes.rows[5 * box + 4 - axis] * scale, narrow) - shift, narrow)
    length = _rounded(end - start, narrow)
    finite, stretches = abs(length) < math.inf, a.boxes.aligned != 0 or length >= 1
    extent = _rounded((length if stretches else 1.0) / bins, narrow)
    grid = float(a.boxes.ratio) if a.boxes.ratio else np.ceil(extent)
    count = int(grid) if finite and 0 < grid <= _MOST_SAMPLES else 0
    narrow = narrow and count <= 65536
    jet = a.boxes.jets + (6 * box + 3 * axis)
    value, by_low, by_high = (jet[0], jet[1], jet[2]) if a.boxes.has_jets else (1.0, 0.0, 0.0)
    share = 1.0 / count if a.mode == Mode.AVG else 1.0

    used = 0
    for index in range(first_bin, last_bin):
        taps.starts[index] = begin = used
        origin = _rounded(start + _rounded(index * extent, narrow), narrow)
        low, high = 0, count
        if a.boxes.ratio == 0 and count > 8:  # keep to the samples on the map, and a few on either side
            low = int(min(max((-1 - origin) / extent * grid - 3, 0.0), grid - 1))
            high = int(min(max((size - origin) / extent * grid + 3, 1.0), grid))
        for sample in range(low, high):
            if used + 2 > a.own.capacity:
                break
            at = _rounded(origin + _rounded(_rounded((sample + 0.5) * extent, narrow) / grid, narrow), narrow)
            if not -1 <= at <= size:
                if a.mode != Mode.AVG and (used == begin or taps.pixels[used - 1] >= 0):
                    taps.pixels[used] = taps.pixels[used + 1] = -1
                    used += 2
                continue
            clamped = min(max(at, 0.0), size - 1.0)
            pixel = int(clamped)
            fraction, slope = clamped - pixel, 0.0
            if a.boxes.has_jets and 0 <= at < size - 1:
                along = (index + (sample + 0.5) / grid) / bins if stretches else 0.0
                slope = scale * (by_low * (1 - along) + by_high * along)
            for side in range(2):
                plain = fraction if side else 1 - fraction
                weight = (value * plain + (slope if side else -slope)) * share
                target, place = min(pixel + side, size - 1), used
                for earlier in range(max(used - 3, begin), used if a.mode == Mode.AVG else 0):
                    if taps.pixels[earlier] == target:
                        place = earlier
                if place == used:
                    taps.pixels[used], taps.weights[used], taps.plain[used] = target, weight, plain
                    used += 1
                else:
                    taps.weights[place] += weight
    taps.starts[last_bin] = used


def _bin_taps(y: Any, x: Any, row: Value, column: Value, slab: Pointer, row_step: Value, step: Value) -> Any:
    first, last = x.starts[column], x.starts[column + 1]
    for i in loop(y.starts[row], y.starts[row + 1]):
        line, weight = slab + y.pixels[i] * row_step, y.weights[i]
        for j in loop(first, last):
            yield line + x.pixels[j] * step, weight * x.weights[j]


def _bins(rows: Any, columns: Any, tile: Pointer, channels: Value) -> Any:
    for row in loop(rows.first, rows.last):
        for column in loop(columns.first, columns.last):
            place = (row - rows.first) * (columns.last - columns.first) + column - columns.first
            for span in spans(channels, 8):
                yield row, column, tile + place * channels, span


class Bins(NamedTuple):
    first: Any
    last: Any


@primitive
def average(
    y: Any,
    x: Any,
    rows: Any,
    columns: Any,
    tile: Pointer,
    channels: Value,
    slab: Pointer,
    width: Value,
    step: Value,
) -> None:
    for row, column, out, span in _bins(rows, columns, tile, channels):
        sums = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
        for pixel, weight in _bin_taps(y, x, row, column, slab, width * step, step):
            for cell, (at, lanes) in zip(sums, span, strict=True):
                cell.value = fma((pixel + at).load(lanes), weight, cell.value)
        for cell, (at, _) in zip(sums, span, strict=True):
            (out + at).store(cell.value)


@primitive
def spread(
    y: Any,
    x: Any,
    rows: Any,
    columns: Any,
    tile: Pointer,
    channels: Value,
    slab: Pointer,
    width: Value,
    step: Value,
) -> None:
    """The adjoint of :func:`average`."""
    for row, column, source, span in _bins(rows, columns, tile, channels):
        values = [(source + at).load(lanes) for at, lanes in span]
        for pixel, weight in _bin_taps(y, x, row, column, slab, width * step, step):
            for value, (at, lanes) in zip(values, span, strict=True):
                (pixel + at).store(fma(value, weight, (pixel + at).load(lanes)))


@kernel
def _choose(a: Any, y: Any, x: Any, row: int, column: int, channels: int) -> None:
    """Each channel's winner in one bin, as its two places in the lists; −1 where the winner is 0."""
    side = 1 if a.mode == Mode.ONNX_MAX else 2  # the pixels that one contestant spans on each axis
    for channel in range(channels):
        a.own.winners[channel] = -2
    for i in range(y.starts[row], y.starts[row + 1], 2):
        for j in range(x.starts[column], x.starts[column + 1], 2):
            inside = y.pixels[i] >= 0 and x.pixels[j] >= 0
            for corner in range(4 if inside and side == 1 else 1):
                top, left = i + corner // 2, j + corner % 2
                clear(a.own.values, channels)
                for k in range(side * side if inside else 0):
                    weight = y.plain[top + k // 2] * x.plain[left + k % 2]
                    place = y.pixels[top + k // 2] * a.width + x.pixels[left + k % 2]
                    pixel = a.own.selector_slab + place * channels
                    for channel in range(channels):
                        a.own.values[channel] += weight * pixel[channel]
                winner = top * a.own.capacity + left if inside else -1
                for channel in range(channels):
                    new, best = a.own.values[channel], a.own.best[channel]
                    wins = (new > best) | ((new != new) & (best == best)) | (a.own.winners[channel] == -2)
                    a.own.best[channel] = new if wins else best
                    a.own.winners[channel] = winner if wins else a.own.winners[channel]


@kernel
def _extremes(a: Any, y: Any, x: Any, rows: Any, columns: Any, channels: int, slab: Any, step: int) -> None:
    """The max modes, forward or backward."""
    tile = a.own.tile
    for row in range(rows.first, rows.last):
        for column in range(columns.first, columns.last):
            _choose(a, y, x, row, column, channels)
            for channel in range(channels):
                winner, total = a.own.winners[channel], 0.0
                for k in range(0 if winner < 0 else 1 if a.mode == Mode.ONNX_MAX else 4):
                    i, j = winner // a.own.capacity + k // 2, winner % a.own.capacity + k % 2
                    weight = y.weights[i] * x.weights[j]
                    pixel = slab + (y.pixels[i] * a.width + x.pixels[j]) * step
                    if a.backward:
                        pixel[channel] += weight * tile[channel]
                    else:
                        total += weight * pixel[channel]
                if not a.backward:
                    tile[channel] = total
            tile = tile + channels


@kernel
def _reach(taps: Any, bins: Any) -> tuple[int, int]:
    low, high = 1 << 62, 0
    for index in range(taps.starts[bins.last]):
        if taps.pixels[index] >= 0:
            low, high = min(low, taps.pixels[index]), max(high, taps.pixels[index] + 1)
    return min(low, high), high


@kernel
def _move_slab(view: Any, image: int, channel: int, channels: int, slab: Any, first: int, last: int) -> None:
    while first < last:
        move(
            view,
            image,
            channel,
            channels,
            first,
            min(last - first, 512),
            slab + first * channels,
            1,
            channels,
        )
        first += 512


@kernel
def pool(a: Any, task: int) -> None:
    """One job's boxes for one block of channels; if position-sensitive, for one bin as well."""
    blocks = (a.channels + a.tasks.block - 1) // a.tasks.block
    bins = a.boxes.bins_y * a.boxes.bins_x if a.sensitive else 1
    channel, bin, job = (
        task % blocks * a.tasks.block,
        task // blocks % bins,
        a.tasks.jobs + 4 * (task // blocks // bins),
    )
    channels, image, area = min(a.tasks.block, a.channels - channel), job[0], a.height * a.width
    rows, columns = Bins(0, a.boxes.bins_y), Bins(0, a.boxes.bins_x)
    if a.sensitive:
        rows, columns = (
            Bins(bin // a.boxes.bins_x, bin // a.boxes.bins_x + 1),
            Bins(bin % a.boxes.bins_x, bin % a.boxes.bins_x + 1),
        )
    count = (rows.last - rows.first) * (columns.last - columns.first)
    if image < 0:  # boxes without an image: −1 gives zeros, −2 NaN
        for index in range(count * channels):
            a.own.tile[index] = 0 if image == -1 else math.nan
        for index in range(job[1], job[2]):
            move(a.pooled, a.tasks.order[index], channel, channels, bin, count, a.own.tile, 1, channels)
        return

    m, s = a.image, a.selector
    view = View(m.address + bin * m.channel, m.mover, m.image, bins * m.channel, m.pixel)
    selector = View(s.address + bin * s.channel, s.mover, s.image, bins * s.channel, s.pixel)
    slab, step, whole = a.own.slab, channels, job[3] != 0
    if a.in_place:
        slab, step = pointer_at(m.address + image * m.image, slab) + channel, m.pixel // real_size()
    if a.backward and step == channels:
        clear(slab, area * channels)
    elif a.backward:
        for pixel in range(area):
            clear(slab + pixel * step, channels)
    reads = not a.backward and not a.in_place
    if whole and reads:
        _move_slab(view, image, channel, channels, slab, 0, area)
    if whole and a.mode != Mode.AVG:
        _move_slab(selector, image, channel, channels, a.own.selector_slab, 0, area)

    lists, room = a.own.lists + (a.boxes.bins_y + a.boxes.bins_x + 2), a.own.capacity
    y = Taps(a.own.lists, lists, a.own.list_weights, a.own.list_weights + room)
    x = Taps(
        a.own.lists + (a.boxes.bins_y + 1),
        lists + room,
        a.own.list_weights + 2 * room,
        a.own.list_weights + 3 * room,
    )
    for index in range(job[1], job[2]):
        box = a.tasks.order[index]
        _list_taps(a, y, box, 0, rows.first, rows.last)
        _list_taps(a, x, box, 1, columns.first, columns.last)
        if not whole and (reads or a.mode != Mode.AVG):  # few boxes: read only what each covers
            (top, bottom), (left, right) = _reach(y, rows), _reach(x, columns)
            for row in range(top, bottom):
                first, last = row * a.width + left, row * a.width + right
                _move_slab(view, image, channel, channels, slab, first, last if reads else 0)
                _move_slab(
                    selector,
                    image,
                    channel,
                    channels,
                    a.own.selector_slab,
                    first,
                    last if a.mode != Mode.AVG else 0,
                )
        if a.backward:
            move(a.pooled, box, channel, channels, bin, count, a.own.tile, 1, channels)
        if a.mode != Mode.AVG:
            _extremes(a, y, x, rows, columns, channels, slab, step)
        elif a.backward:
            spread(y, x, rows, columns, a.own.tile, channels, slab, a.width, step)
        else:
            average(y, x, rows, columns, a.own.tile, channels, slab, a.width, step)
        if not a.backward:
            move(a.pooled, box, channel, channels, bin, count, a.own.tile, 1, channels)
    if a.backward and not a.in_place:
        _move_slab(view, image, channel, channels, slab, 0, area)
