"""RoI Align's kernels.

A box's samples form a grid, so each axis gets its own list of (pixel, weight) for each bin, and
samples that share a pixel are merged. A task works on one block of channels of one image, held
channels-last in a *slab*; in the backward pass it owns that slab, so no two tasks add to one place.

A volume is cut into *bands* of planes as well, and pooled one *layer* of bins at a time. Its averages take
two of an image's passes: over z and y into a line of pixels, and then along that line.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from subpixel.cpu.kernels.bridge import inlined, kernel, pointer_at, primitive
from subpixel.cpu.kernels.copy import clear, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import (
    F64,
    Cell,
    Pointer,
    Value,
    build,
    cases,
    constant,
    fma,
    loop,
    select,
    spans,
    when,
)
from subpixel.cpu.records import View
from subpixel.ops.roi_align.cpu.records import Mode

_MOST_SAMPLES = 2.0**40  # of a bin on one axis; beyond that a box counts as infinite
_NEAR = 2.0**-10  # a sample that is this near a jump of its value may be meant to lie on it
_LONG = 1024  # a bin with more taps is summed in float64


class Taps(NamedTuple):
    """One axis of a box. For the max modes nothing is merged: a sample is two entries, and a run of
    samples outside the map is one sample at pixel −1."""

    starts: Any  # [bin + 1]
    pixels: Any
    weights: Any
    plain: Any  # the weights without the jet; for an average, what rounding took from them


class Bins(NamedTuple):
    first: Any
    last: Any


class Terms(NamedTuple):
    """A contestant for a maximum: the weighted sum of some of a sample's corners, or of none."""

    places: Any
    weights: Any
    first: Any
    last: Any


class Box(NamedTuple):
    """The taps of the box in hand, and the bins of it that a task pools."""

    z: Taps
    y: Taps
    x: Taps
    layers: Bins
    rows: Bins
    columns: Bins


@kernel
def _rounded(value: float, narrow: bool) -> float:
    return np.float64(np.float32(value)) if narrow else value  # type: ignore[return-value]


@kernel
def _list_taps(a: Any, taps: Any, box: int, axis: int, size: int, bins: int, wanted: Any) -> None:
    """Axis 0 is x. Positions are float64, so that a far box keeps their fractions.

    Ties decide how many samples there are and which count, so that follows torchvision's rounding.
    """
    rank = a.boxes.rank
    corner = a.boxes.rows + ((2 * rank + 1) * box + 1 + axis)
    narrow, shift = a.boxes.narrow != 0, 0.5 * a.boxes.aligned
    scale = _rounded(a.boxes.scale[0], narrow)
    start = _rounded(_rounded(corner[0] * scale, narrow) - shift, narrow)
    end = _rounded(_rounded(corner[rank] * scale, narrow) - shift, narrow)
    length = _rounded(end - start, narrow)
    finite, stretches = abs(length) < math.inf, a.boxes.aligned != 0 or length >= 1
    extent = _rounded((length if stretches else 1.0) / bins, narrow)
    grid = float(a.boxes.ratio) if a.boxes.ratio else np.ceil(extent)
    count = int(grid) if finite and 0 < grid <= _MOST_SAMPLES else 0
    exact_start = corner[0] * a.boxes.scale[0] - shift
    exact_length = corner[rank] * a.boxes.scale[0] - shift - exact_start
    exact_extent = (exact_length if a.boxes.aligned else max(exact_length, 1.0)) / bins
    jet = a.boxes.jets + 3 * (rank * box + rank - 1 - axis)
    value, by_low, by_high = (jet[0], jet[1], jet[2]) if a.boxes.has_jets else (1.0, 0.0, 0.0)
    share = 1.0 / count if a.mode == Mode.AVG else 1.0

    used = 0
    for index in range(wanted.first, wanted.last):
        taps.starts[index] = begin = used
        origin = exact_start + index * exact_extent
        low, high = 0, count
        if a.boxes.ratio == 0 and count > 8:  # keep to the samples on the map, and a few on either side
            low = int(min(max((-1 - origin) / exact_extent * grid - 3, 0.0), grid - 1))
            high = int(min(max((size - origin) / exact_extent * grid + 3, 1.0), grid))
        for sample in range(low, high):
            if used + 2 > a.own.capacity:
                break
            at = tested = origin + (sample + 0.5) * exact_extent / grid
            if min(abs(at + 1), abs(at - size)) < _NEAR and count <= 65536:
                tested = _rounded(_rounded((sample + 0.5) * extent, narrow) / grid, narrow)
                tested = _rounded(_rounded(start + _rounded(index * extent, narrow), narrow) + tested, narrow)
            if not -1 <= tested <= size:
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
                    taps.pixels[used] = target
                    used += 1
                else:
                    weight = weight + taps.weights[place] + taps.plain[place]
                taps.weights[place] = weight
                taps.plain[place] = weight - taps.weights[place] if a.mode == Mode.AVG else plain
    taps.starts[wanted.last] = used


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
        taps = (y.starts[row + 1] - y.starts[row]) * (x.starts[column + 1] - x.starts[column])
        for kind in cases((build.real, taps <= _LONG), (F64, None)):
            sums = [Cell(constant(0, kind, lanes)) for _, lanes in span]
            for pixel, weight in _bin_taps(y, x, row, column, slab, width * step, step):
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    cell.value = fma((pixel + at).load(lanes).to(kind), weight.to(kind), cell.value)
            for cell, (at, _) in zip(sums, span, strict=True):
                (out + at).store(cell.value.to(build.real))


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
def _runs(a: Any, x: Any, columns: Any, joined: bool) -> int:
    """List the pixels that ``x`` touches, with neighbours ``joined`` in one run. Returns the count."""
    left, right = _reach(x, columns)
    for pixel in range(left, right):
        a.own.marks[pixel] = 0
    for index in range(x.starts[columns.last]):
        a.own.marks[x.pixels[index]] = 1
    count = 0
    for pixel in range(left, right):
        if a.own.marks[pixel] and joined and pixel > left and a.own.marks[pixel - 1]:
            a.own.runs[2 * count - 1] += 1
        elif a.own.marks[pixel]:
            a.own.runs[2 * count], a.own.runs[2 * count + 1] = pixel, 1
            count += 1
    return count


@kernel
def _by_lines(
    a: Any, box: Any, unit: Any, layer: int, runs: int, channels: int, slab: Any, step: int
) -> None:
    """The averages of one layer of a volume's bins, forward or backward."""
    tile, line, one, layers = a.own.tile, a.own.line, Bins(0, 1), Bins(layer, layer + 1)
    for row in range(box.rows.first, box.rows.last):
        if a.backward:
            for run in range(runs):
                clear(line + a.own.runs[2 * run] * channels, a.own.runs[2 * run + 1] * channels)
            spread(unit, box.x, one, box.columns, tile, channels, line, 0, channels)
        for run in range(runs):  # its pixels count as the channels of one
            left, length, rows = a.own.runs[2 * run], a.own.runs[2 * run + 1] * channels, Bins(row, row + 1)
            part, pixels = line + left * channels, slab + left * step
            if a.backward:
                spread(box.z, box.y, layers, rows, part, length, pixels, a.height, a.width * step)
            else:
                average(box.z, box.y, layers, rows, part, length, pixels, a.height, a.width * step)
        if not a.backward:
            average(unit, box.x, one, box.columns, tile, channels, line, 0, channels)
        tile = tile + (box.columns.last - box.columns.first) * channels


def _sum(terms: Any, slab: Pointer, span: Any) -> list[Value]:
    """Not fused, so that near ties fall as in the other backends."""
    sums = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
    for k in loop(terms.first, terms.last):
        pixel, weight = slab + terms.places[k], terms.weights[k]
        for cell, (at, lanes) in zip(sums, span, strict=True):
            cell.value += weight * (pixel + at).load(lanes)
    return [cell.value for cell in sums]


@inlined
def contest(terms: Any, number: Value, own: Any, channels: Value) -> None:
    """A contestant wins the channels in which it is the first, the largest or the first NaN."""
    for span in spans(channels, 4):
        for new, (at, lanes) in zip(_sum(terms, own.selector_slab, span), span, strict=True):
            best, winner = (own.best + at).load(lanes), (own.winners + at).load(lanes)
            wins = (new > best) | (new.is_nan() & ~best.is_nan()) | number.equals(0)
            (own.best + at).store(select(wins, new, best))
            (own.winners + at).store(select(wins, number, winner))


@inlined
def award(
    terms: Any, number: Value, own: Any, channels: Value, tile: Pointer, slab: Pointer, backward: Value
) -> None:
    """In the channels that a contestant won, it is the result, or takes the result's gradient.

    They then have no winner.
    """
    for span in spans(channels, 4):
        wins = [(own.winners + at).load(lanes).equals(number) for at, lanes in span]
        with when(~(~functools.reduce(operator.or_, wins)).all()):
            held = [(won, (tile + at).load(lanes), at) for won, (at, lanes) in zip(wins, span, strict=True)]
            for won, _, at in held:
                (own.winners + at).store(select(won, -1, (own.winners + at).load(won.lanes)))
            with when(backward.equals(0)):
                for new, (won, old, at) in zip(_sum(terms, slab, span), held, strict=True):
                    (tile + at).store(select(won, new, old))
            for k in loop(terms.first, terms.last * backward):
                pixel, weight = slab + terms.places[k], terms.weights[k]
                for won, grad, at in held:
                    (pixel + at).store((pixel + at).load(grad.lanes) + select(won, weight * grad, 0))


@kernel
def _list_corners(a: Any, box: Any, h: int, i: int, j: int, step: int, with_jet: bool) -> bool:
    """Of the sample at these entries of the lists of z, y and x, if it is inside."""
    z, y, x = box.z, box.y, box.x
    by_z, by_y, by_x = (z.weights, y.weights, x.weights) if with_jet else (z.plain, y.plain, x.plain)
    inside = min(z.pixels[h], y.pixels[i], x.pixels[j]) >= 0
    for side in range(a.boxes.rank - 1 if inside else 0):
        for k in range(4):
            row = z.pixels[h + side] * a.height + y.pixels[i + k // 2]
            a.own.places[4 * side + k] = (row * a.width + x.pixels[j + k % 2]) * step
            a.own.shares[4 * side + k] = by_z[h + side] * by_y[i + k // 2] * by_x[j + k % 2]
    return inside


@kernel
def _extreme(a: Any, box: Any, bin: Any, tile: Any, channels: int, slab: Any, step: int) -> None:
    """One bin in the max modes, forward or backward. Contestants are numbered by entries and corner."""
    z, y, x = box.z.starts + bin[0], box.y.starts + bin[1], box.x.starts + bin[2]
    own, corners = a.own, 1 << a.boxes.rank
    spanned = 1 if a.mode == Mode.ONNX_MAX else corners
    deep, high, wide = z[1] - z[0], y[1] - y[0], x[1] - x[0]
    for h in range(0, deep, 2):
        for i in range(0, high, 2):
            for j in range(0, wide, 2):
                inside, first = _list_corners(a, box, z[0] + h, y[0] + i, x[0] + j, channels, False), 0
                while first < (corners if inside else 1):
                    terms = Terms(own.places, own.shares, first, first + spanned * inside)
                    contest(terms, ((h * high + i) * wide + j) * 8 + first, own, channels)
                    first += spanned
    if not a.backward:
        clear(tile, channels)
    for channel in range(channels if min(deep, high, wide) else 0):
        number = own.winners[channel]
        if a.selects_itself:
            tile[channel] = own.best[channel]
        elif number >= 0:
            line, first = number // 8 // wide, number % 8
            h, i, j = z[0] + line // high, y[0] + line % high, x[0] + number // 8 % wide
            inside = _list_corners(a, box, h, i, j, step, True)
            terms = Terms(own.places, own.shares, first, first + spanned * inside)
            award(terms, number, own, channels, tile, slab, a.backward)


@kernel
def _keep_band(a: Any, z: Any, layers: Any, near: int, far: int) -> bool:
    """Drop the taps that are other bands' work, and note the layers that are due. Returns whether any is.

    Backward, a band adds to its own planes. Forward, it computes the layers that start in it.
    """
    used, end, any_due = 0, 0, False
    for layer in range(layers.first, layers.last):
        begin, end, z.starts[layer] = end, z.starts[layer + 1], used
        lowest = z.pixels[begin] if begin < end else 0
        for index in range(begin, end):
            lowest = min(lowest, z.pixels[index])
        starts_here = not a.backward and near <= lowest < far
        for index in range(begin, end if a.backward or starts_here else begin):
            if near <= z.pixels[index] < far + a.tasks.halo:
                z.pixels[used], z.weights[used] = z.pixels[index], z.weights[index]
                used += 1
        a.own.due[layer] = due = starts_here or used > z.starts[layer]
        any_due |= due
    z.starts[layers.last] = used
    return any_due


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
def _read_covered(a: Any, box: Any, view: Any, image: int, channel: int, channels: int, slab: Any) -> None:
    (front, back), (top, bottom) = _reach(box.z, box.layers), _reach(box.y, box.rows)
    left, right = _reach(box.x, box.columns)
    for plane in range(front, back):
        for row in range(plane * a.height + top, plane * a.height + bottom):
            _move_slab(view, image, channel, channels, slab, row * a.width + left, row * a.width + right)


@kernel
def _taps_at(a: Any, axis: int, first_bin: int) -> Taps:
    """The memory of one axis's lists."""
    room = a.own.capacity
    weights = a.own.list_weights + 2 * axis * room
    return Taps(a.own.starts + (first_bin + axis), a.own.lists + axis * room, weights, weights + room)


@kernel
def _span(bin: int, bins: int, alone: bool) -> Bins:
    return Bins(bin % bins, bin % bins + 1) if alone else Bins(0, bins)


@kernel
def pool(a: Any, task: int) -> None:
    """One job's boxes for one block of channels; if position-sensitive, for one bin as well."""
    blocks, b, alone = (a.channels + a.tasks.block - 1) // a.tasks.block, a.boxes, a.sensitive != 0
    bins = b.bins_z * b.bins_y * b.bins_x if alone else 1
    channel, bin, job = (
        task % blocks * a.tasks.block,
        task // blocks % bins,
        a.tasks.jobs + 5 * (task // blocks // bins),
    )
    if job[1] == job[2] and not a.backward:
        return
    channels, image, area = min(a.tasks.block, a.channels - channel), job[0], a.height * a.width
    layers = _span(bin // (b.bins_y * b.bins_x), b.bins_z, alone)
    rows, columns = _span(bin // b.bins_x, b.bins_y, alone), _span(bin, b.bins_x, alone)
    tile, count = a.own.tile, (rows.last - rows.first) * (columns.last - columns.first)
    if image < 0:  # boxes without an image: −1 gives zeros, −2 NaN
        for index in range(count * channels):
            tile[index] = 0 if image == -1 else math.nan
        for index in range(job[1], job[2]):
            for layer in range(layers.last - layers.first):
                move(
                    a.pooled,
                    a.tasks.order[index],
                    channel,
                    channels,
                    bin + layer * count,
                    count,
                    tile,
                    1,
                    channels,
                )
        return

    m, s = a.image, a.selector
    view = View(m.address + bin * m.channel, m.mover, m.image, bins * m.channel, m.pixel)
    selector = View(s.address + bin * s.channel, s.mover, s.image, bins * s.channel, s.pixel)
    whole, near, far = job[3] != 0, job[4], min(job[4] + a.tasks.band, a.depth)
    first, last = near * area, min(far + a.tasks.halo, a.depth) * area
    slab, step = a.own.slab + -first * channels, channels  # it holds the pixels from `first` on
    if a.in_place:
        slab, step = pointer_at(m.address + image * m.image, slab) + channel, m.pixel // real_size()
    if a.backward and step == channels:
        clear(slab + first * step, (last - first) * channels)
    elif a.backward:
        for pixel in range(first, last):
            clear(slab + pixel * step, channels)
    reads = not (a.backward or a.in_place or a.selects_itself)
    if whole and reads:
        _move_slab(view, image, channel, channels, slab, first, last)
    if whole and a.mode != Mode.AVG:
        _move_slab(selector, image, channel, channels, a.own.selector_slab, first, last)

    unit = Taps(a.own.unit, a.own.unit, a.own.one, a.own.one)  # one bin, which is pixel 0
    unit.starts[0], unit.starts[1], unit.weights[0] = 0, 1, 1
    z = _taps_at(a, 2, b.bins_x + b.bins_y) if b.rank == 3 else unit
    box = Box(z, _taps_at(a, 1, b.bins_x), _taps_at(a, 0, 0), layers, rows, columns)
    by_lines = b.rank == 3 and a.mode == Mode.AVG
    for index in range(job[1], job[2]):
        number = a.tasks.order[index]
        if b.rank == 3:
            _list_taps(a, z, number, 2, a.depth, b.bins_z, layers)
        if by_lines and not _keep_band(a, z, layers, near, far):
            continue
        _list_taps(a, box.y, number, 1, a.height, b.bins_y, rows)
        _list_taps(a, box.x, number, 0, a.width, b.bins_x, columns)
        if reads and not whole:  # few boxes: read only what each covers
            _read_covered(a, box, view, image, channel, channels, slab)
        if a.mode != Mode.AVG and not whole:
            _read_covered(a, box, selector, image, channel, channels, a.own.selector_slab)
        runs = _runs(a, box.x, columns, step == channels) if by_lines else 0
        for layer in range(layers.first, layers.last):
            if by_lines and not a.own.due[layer]:
                continue
            place = bin + (layer - layers.first) * count
            if a.backward:
                move(a.pooled, number, channel, channels, place, count, tile, 1, channels)
            if by_lines:
                _by_lines(a, box, unit, layer, runs, channels, slab, step)
            elif a.mode != Mode.AVG:
                for at in range(count):
                    row, column = (rows.first, columns.first) if alone else (at // b.bins_x, at % b.bins_x)
                    _extreme(a, box, (layer, row, column), tile + at * channels, channels, slab, step)
            elif a.backward:
                spread(box.y, box.x, rows, columns, tile, channels, slab, a.width, step)
            else:
                average(box.y, box.x, rows, columns, tile, channels, slab, a.width, step)
            if not a.backward:
                move(a.pooled, number, channel, channels, place, count, tile, 1, channels)
    if a.backward and not a.in_place:
        _move_slab(view, image, channel, channels, slab, first, last)
