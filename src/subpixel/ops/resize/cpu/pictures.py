"""Resize pictures: planes, or pixels of up to four channels, read and written in their own dtype.

Columns come first, a few rows at a time, into a ring of rows from which the result's are summed. Across,
each output pixel has a *slot* of four lanes, which a step fills with as many taps as fit.
"""

import operator
from collections.abc import Callable, Sequence

from subpixel.cpu.kernels.bridge import inlined, kernel, primitive
from subpixel.cpu.kernels.copy import address_of
from subpixel.cpu.kernels.move import HELD_AS, decoded, encoded
from subpixel.cpu.kernels.vector import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    constant,
    floor,
    joined,
    loop,
    maximum,
    minimum,
    permuted,
    select,
    shuffle,
    transposed,
    up_to,
    when,
)
from subpixel.ops.resize.cpu import fixed_point
from subpixel.ops.resize.cpu.records import PictureBlending, Pictures
from subpixel.ops.resize.cpu.sums import Sum, result_of

# For each of the parts of a sum.
_COMBINED_BY: list[Callable[[Value, Value], Value]] = [operator.add, operator.or_, operator.and_]


def _rows() -> int:
    return build.lanes if build.traits.is_fixed_point else build.isa.block_vectors


@inlined
def rows_at_once() -> Value:
    return constant(_rows())


def _steps(lines: Sequence[Value], starts: Sequence[Value], count: int) -> list[list[Value]]:
    """Return the values of ``count`` steps as [step][row], from one load for each slot."""
    stored, channels, *_ = build.traits
    kind, advance = HELD_AS[stored], 4 // channels * channels
    size = 16 if kind == I8 else 4
    windows = [joined([(Pointer.at(line, kind) + start).load(size) for start in starts]) for line in lines]
    if kind != I8:
        return [[decoded(window, stored) for window in windows]]
    zeros, found = constant(0, I8, windows[0].lanes), []
    for step in range(count):
        places = [16 * (lane // 4) + step * advance + lane % 4 for lane in range(build.lanes)]
        picks = [pick for place in places for pick in (place, *[zeros.lanes] * 3)]
        found.append([shuffle(window, zeros, picks).as_vector_of(I32).to(F32) for window in windows])
    return found


def _combined(sums: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Sequence[Value]:
    """Combine the lanes that have taps of one pixel, in four vectors of slots."""
    channels, lanes = build.traits.channels, build.lanes
    if channels == 1:
        a, b, c, d = transposed(sums)
        return [combine(combine(a, b), combine(c, d))]
    if channels == 2:
        low, high = ([i // 4 * 4 + i % 4 // 2 * lanes + i % 2 + tap for i in range(lanes)] for tap in (0, 2))
        return [combine(shuffle(a, b, low), shuffle(a, b, high)) for a, b in (sums[:2], sums[2:])]
    if channels == 4:
        return sums
    picks = [[i // 3 * 4 + i % 3 - v * lanes for i in range(v * lanes, (v + 1) * lanes)] for v in range(3)]
    return [shuffle(sums[v], sums[v + 1], picks[v]) for v in range(3)]


def _pixels(sums: list[list[Value]]) -> list[Value]:
    """Combine the parts of the sums in four vectors of slots into the vectors of ``lanes`` pixels."""
    kinds = zip(zip(*sums, strict=True), _COMBINED_BY, strict=False)
    return [result_of(*parts) for parts in zip(*(_combined(*kind) for kind in kinds), strict=True)]


@primitive
def _across(job: PictureBlending, ring: Pointer, rounding: Value) -> None:
    """Resample the columns of the rows at ``job.rows`` into the ring."""
    (stored, channels, *_), lanes = build.traits, build.lanes
    slots, taps, rows = lanes // 4, 4 // channels, _rows()
    lines, units = [job.rows[row] for row in range(rows)], (2, 3, 4) if stored == "uint8" else ()
    if build.traits.is_fixed_point:
        return fixed_point.across(job, ring, lines, rounding)
    spreading = [i // 4 * taps + i % 4 * taps // 4 for i in range(lanes)]
    ways = [((n, 0), as_value(job.steps_per_load).equals(n)) for n in units]
    ways += [((1, 2), as_value(job.steps).equals(2))] * (
        stored == "float32" and taps == 1
    )  # linear, unrolled
    for unit, known in cases(*ways, ((1, 0), None)):
        for block in loop(0, job.blocks):
            found = []
            for vector in (4 * block + index for index in range(4)):
                starts = [job.starts[vector * slots + slot] for slot in range(slots)]
                sums = [Sum(lanes) for _ in lines]
                for first in range(known) if known else loop(0, job.steps, unit):
                    loaded = _steps(lines, [start + first * (taps * channels) for start in starts], unit)
                    for step, values in enumerate(loaded):
                        weights = job.across + (vector * job.steps + first + step) * (slots * taps)
                        weight = weights.load(slots * taps)
                        weight = shuffle(weight, weight, spreading)
                        for total, value in zip(sums, values, strict=True):
                            _add(total, value, weight)
                found.append([[total.result()] if taps == 1 else total.parts for total in sums])
            pixels = [_pixels([sums[row] for sums in found]) for row in range(rows)]
            _store_in_ring(job, ring + block * channels * lanes, pixels, rounding)


@primitive
def _across_windows(job: PictureBlending, ring: Pointer, rounding: Value) -> None:
    """Do as ``_across`` does for one channel, by permutations, when a vector's taps lie close together."""
    (stored, channels, *_), lanes = build.traits, build.lanes
    if channels > 1 or lanes < 8 or build.traits.is_fixed_point:
        return
    lines = [Pointer.at(job.rows[row], HELD_AS[stored]) for row in range(build.isa.block_vectors)]
    for count in up_to(as_value(job.windows), 3):
        for block in loop(0, job.blocks):
            start, sums = job.starts[block * lanes], [Sum(lanes) for _ in lines]
            firsts = (job.starts + block * lanes).load(lanes).to(I32) - start.to(I32)
            offsets = range(0, count * lanes, lanes)
            rows = [[decoded((line + start + at).load(lanes), stored) for at in offsets] for line in lines]
            for tap in loop(0, job.steps):
                picks = firsts + tap.to(I32)
                weight = (job.across + (block * job.steps + tap) * lanes).load(lanes)
                for total, vectors in zip(sums, rows, strict=True):
                    value, *others = (permuted(vector, picks & (lanes - 1)) for vector in vectors)
                    for k, other in enumerate(others, 1):
                        value = select(picks >= k * lanes, other, value)
                    _add(total, value, weight)
            _store_in_ring(job, ring + block * lanes, [[total.result()] for total in sums], rounding)


def _add(total: Sum, value: Value, weight: Value) -> None:
    """Add a tap, but skip one of weight 0 if its value may be infinite or would count against flatness."""
    if build.traits.keeps_flat:
        total.add(value, weight, weight.equals(0))
    else:
        total.add(select(weight.equals(0), 0, value) if "float" in build.traits.stored else value, weight)


def _store_in_ring(job: PictureBlending, ring: Pointer, rows: list[list[Value]], rounding: Value) -> None:
    stored = build.traits.stored
    for rounds in cases(*[(True, rounding > 0)] * stored.startswith("uint"), (False, None)):
        for row, vectors in enumerate(rows):
            for index, value in enumerate(vectors):
                if rounds:
                    value = minimum(maximum(floor(value + 0.5), 0), 2 ** HELD_AS[stored].width - 1)
                (ring + row * job.ring_step + index * build.lanes).store(value)


def _stored(sums: list[Value]) -> Value:
    if build.traits.stored != "uint8":
        return encoded(joined(sums), build.traits.stored)
    whole = joined([(value + 0.5).to(I32) for value in sums])  # these clamps become saturating packs
    return minimum(maximum(whole, 0), 255).to(I8)


def _padded(sums: list[Value]) -> Value:
    """Return six vectors of three channels as pixels of four bytes, the last of which is 255."""
    first, second, size = _stored(sums[:4]), _stored(2 * sums[4:]), 8 * build.lanes
    pixels = shuffle(first, second, [at // 4 * 3 + min(at % 4, 2) for at in range(size)])
    return (pixels.as_vector_of(I32) | (-1 << 24)).as_vector_of(I8)


@primitive
def _down(job: PictureBlending, target: Value, width: Value, taps: Value) -> None:
    """Write the sum of the rows at ``job.rows``, with the weights at ``job.row_weights``."""
    lanes, length = build.lanes, width * build.traits.channels
    out = Pointer.at(target, HELD_AS[build.traits.stored])

    def term(tap: Value | int) -> tuple[Pointer, Value]:
        return Pointer.at(job.rows[tap], F32), job.row_weights[tap]

    is_long, may_be_padded = length >= 4 * lanes, build.traits.is_fixed_point and build.traits.channels == 4
    # Each way has its number of taps if that is known, its vectors of sums, and its vectors of the result.
    ways = [((0, 6, 8), as_value(job.is_padded) > 0)] * may_be_padded
    ways += [((known, 4, 4), is_long & taps.equals(known)) for known in (2, 4)]
    for known, vectors, written in cases(*ways, ((0, 4, 4), is_long), ((0, 1, 1), None)):
        terms = [term(tap) for tap in range(known)]
        for start in loop(0, length, written * lanes):
            at = minimum(start, length - written * lanes)
            place, sums = at if vectors == written else (at >> 2) * 3, [Sum(lanes) for _ in range(vectors)]
            for line, weight in terms or map(term, loop(0, taps)):
                for index, total in enumerate(sums):
                    total.add((line + place + index * lanes).load(lanes), weight)
            if build.isa.vector_bytes < 64:  # a store of a whole cache line does not wait for it
                ((out + at).of(I8) + 1024).prefetch()
            (out + at).store((_stored if vectors == written else _padded)([each.result() for each in sums]))


@inlined
def _readable(pictures: Pictures, job: PictureBlending, source: Value, row: Value, copy: Pointer) -> Value:
    """Return the address of a row. Loads run past its end, so the last bytes of the memory are copied."""
    line, end = Cell(source + row * pictures.source_row), Cell(as_value(job.source_end))
    with when(as_value(pictures.is_listed) > 0):  # Pillow keeps a large image in several blocks.
        table = Pointer.at(source, I64)
        line.value, following = table[row], table[minimum(row + 1, job.source_end - 1)]
        end.value = line.value + select(
            following.equals(line.value + job.source_bytes), 2 * job.source_bytes, 0
        )
    with when((line.value + job.source_bytes + job.slack > end.value) | (job.has_alpha > 0)):
        copy.copy_from(Pointer.at(line.value, I8), as_value(job.source_bytes))
        line.value = copy.address()
    if build.traits[:2] == ("uint8", 4):
        for at in loop(0, job.source_bytes * job.has_alpha, 2 * build.lanes):
            (copy + at).store(_premultiplied((copy + at).load(2 * build.lanes)))
    return line.value


def _premultiplied(pixels: Value) -> Value:
    """Return ``round(colour * alpha / 255)``, beside the alpha itself."""
    picks = [at | 3 if at % 4 < 3 else pixels.lanes for at in range(pixels.lanes)]
    alphas = shuffle(pixels, constant(-1, I8, pixels.lanes), picks)
    products = pixels.to(I16, signed=False) * alphas.to(I16, signed=False) + 128
    return ((products + (products >> 8)) >> 8).to(I8)


@primitive
def split_into_planes(pictures: Pictures, target: Value) -> None:
    stored, channels, *_ = build.traits
    for start in loop(0, pictures.width if channels > 1 else 0, 16):
        at = minimum(start, pictures.width - 16)
        pixels = (pictures.row.of(HELD_AS[stored]) + at * channels).load(16 * channels)
        for channel in range(channels):
            plane = Pointer.at(target + channel * pictures.target_channel, HELD_AS[stored])
            (plane + at).store(shuffle(pixels, pixels, range(channel, 16 * channels, channels)))


@inlined
def _listed(table: Value, row: Value) -> Value:
    return Pointer.at(table, I64)[row]


@kernel
def band_of(pictures: Pictures, task: int) -> tuple[int, int, int, int]:
    """Return the addresses of a task's source and target, its first row and the end of its rows."""
    picture, band = task // pictures.bands, task % pictures.bands
    source = pictures.source + picture * pictures.source_picture
    target = pictures.target + picture * pictures.target_picture
    height, bands = pictures.height, pictures.bands
    return source, target, band * height // bands, (band + 1) * height // bands


@kernel
def resize(pictures: Pictures, job: PictureBlending, task: int) -> None:
    """Compute one band of one picture's rows:

    for each row of the source that is needed:
        ring[row, x] = sum(weight * source[row, column] for each tap of x)
    target[y, x] = sum(weight * ring[row, x] for each tap of y)
    """
    source, target, top, bottom = band_of(pictures, task)
    origin, last = job.ranks[job.firsts[top]], job.ranks[job.firsts[bottom - 1] + job.taps] - 1
    ready, rounds = origin, pictures.rounds
    for y in range(top, bottom):
        first, taps = job.firsts[y], 0
        while ready < job.ranks[first + job.taps]:
            for row in range(rows_at_once()):
                copy = job.spare + row * (job.source_bytes + job.slack)
                job.rows[row] = _readable(pictures, job, source, job.needed[min(ready + row, last)], copy)
            ring = job.ring + ((ready - origin) & job.ring_mask) * job.ring_step
            _across_windows(job, ring, rounds) if job.windows else _across(job, ring, rounds)
            ready += rows_at_once()
        for tap in range(job.taps):
            place = (job.ranks[first + tap] - origin) & job.ring_mask
            job.rows[taps] = address_of(job.ring + place * job.ring_step)
            job.row_weights[taps] = job.down[y * job.taps + tap]
            taps += job.row_weights[taps] != 0
        out = address_of(pictures.row) if pictures.target_channel else target + y * pictures.target_row
        _down(job, _listed(target, y) if pictures.is_listed else out, pictures.width, taps)
        if pictures.target_channel:
            split_into_planes(pictures, target + y * pictures.target_row)
