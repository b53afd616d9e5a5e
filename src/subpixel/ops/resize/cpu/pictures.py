"""Resize pictures: planes, or pixels of up to four channels, read and written in their own dtype.

Columns come first, a few rows at a time, into a ring of rows from which the result's are summed. Across,
each output pixel has a *slot* of four lanes, which a step fills with as many taps as fit.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from subpixel.cpu.kernels.bridge import inlined, kernel, primitive
from subpixel.cpu.kernels.copy import address_of
from subpixel.cpu.kernels.move import HELD_AS, decoded, encoded
from subpixel.cpu.kernels.vector import (
    F32,
    I8,
    I16,
    I32,
    Cell,
    Pointer,
    Value,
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
from subpixel.ops.resize.cpu.sums import Sum, result_of

# For each of the parts of a sum.
_COMBINED_BY: list[Callable[[Value, Value], Value]] = [operator.add, operator.or_, operator.and_]


def _rows_at_once() -> int:
    return build.isa.block_vectors


@inlined
def rows_at_once() -> Value:
    return constant(_rows_at_once())


def _steps(lines: Sequence[Value], starts: Sequence[Value], count: int) -> list[list[Value]]:
    """[step][row], from one load for each slot."""
    stored, channels, _ = build.traits
    kind, advance = HELD_AS[stored], 4 // channels * channels
    size = 16 if kind == I8 else 4
    windows = [joined([(Pointer.at(line, kind) + start).load(size) for start in starts]) for line in lines]
    if kind != I8:
        return [[decoded(window, stored) for window in windows]]
    zeros, found = constant(0, I8, windows[0].lanes), []
    for step in range(count):
        places = [16 * (lane // 4) + step * advance + lane % 4 for lane in range(build.lanes)]
        picks = [pick for place in places for pick in (place, *[zeros.lanes] * 3)]
        found.append([_as_ints(shuffle(window, zeros, picks)).to(F32) for window in windows])
    return found


def _as_ints(value: Value) -> Value:
    return Value(build.builder.bitcast(value.raw, constant(0, I32, value.lanes // 4).raw.type))


def _pixels(sums: list[list[Value]]) -> list[Value]:
    """The vectors of ``lanes`` pixels, from the parts of the sums in four vectors of their slots."""
    kinds = zip(zip(*sums, strict=True), _COMBINED_BY, strict=False)
    return [result_of(*parts) for parts in zip(*(_combined(*kind) for kind in kinds), strict=True)]


def _combined(sums: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Sequence[Value]:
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


@primitive
def _across(p: Any, ring: Pointer, rounding: Value) -> None:
    """Resample the rows at ``p.lines``."""
    (stored, channels, _), lanes = build.traits, build.lanes
    slots, taps, rows = lanes // 4, 4 // channels, _rows_at_once()
    lines, spreading = (
        [p.lines[row] for row in range(rows)],
        [i // 4 * taps + i % 4 * taps // 4 for i in range(lanes)],
    )
    for unit in cases(*[(n, p.unit.equals(n)) for n in ((2, 3, 4) if stored == "uint8" else ())], (1, None)):
        for block in loop(0, p.blocks):
            found = []
            for vector in (4 * block + index for index in range(4)):
                starts = [p.starts[vector * slots + slot] for slot in range(slots)]
                sums = [Sum(lanes) for _ in lines]
                for first in loop(0, p.steps, unit):
                    loaded = _steps(lines, [start + first * (taps * channels) for start in starts], unit)
                    for step, values in enumerate(loaded):
                        weight = (p.across + (vector * p.steps + first + step) * (slots * taps)).load(
                            slots * taps
                        )
                        weight = shuffle(weight, weight, spreading)
                        for total, value in zip(sums, values, strict=True):
                            _add(total, value, weight)
                found.append([[total.result()] if taps == 1 else total.parts for total in sums])
            pixels = [_pixels([sums[row] for sums in found]) for row in range(rows)]
            _keep(p, ring + block * channels * lanes, pixels, rounding)


@primitive
def _across_windows(p: Any, ring: Pointer, rounding: Value) -> None:
    """The same for one channel, when a vector's taps lie close together."""
    (stored, channels, _), lanes = build.traits, build.lanes
    if channels > 1 or lanes < 8:
        return
    lines = [Pointer.at(p.lines[row], HELD_AS[stored]) for row in range(_rows_at_once())]
    for count in up_to(p.windows, 3):
        for block in loop(0, p.blocks):
            start, sums = p.starts[block * lanes], [Sum(lanes) for _ in lines]
            firsts = (p.starts + block * lanes).load(lanes).to(I32) - start.to(I32)
            rows = [
                [decoded((x + start + k * lanes).load(lanes), stored) for k in range(count)] for x in lines
            ]
            for tap in loop(0, p.steps):
                picks, weight = firsts + tap.to(I32), (p.across + (block * p.steps + tap) * lanes).load(lanes)
                for total, vectors in zip(sums, rows, strict=True):
                    value, *others = (permuted(vector, picks & (lanes - 1)) for vector in vectors)
                    for k, other in enumerate(others, 1):
                        value = select(picks >= k * lanes, other, value)
                    _add(total, value, weight)
            _keep(p, ring + block * lanes, [[total.result()] for total in sums], rounding)


def _add(total: Sum, value: Value, weight: Value) -> None:
    """A float without weight may be infinite."""
    skips = "float" in build.traits.stored or build.traits.keeps_flat
    total.add(value, weight, weight.equals(0) if skips else None)


def _keep(p: Any, ring: Pointer, rows: list[list[Value]], rounding: Value) -> None:
    stored = build.traits.stored
    for rounds in cases(*[(True, rounding > 0)] * stored.startswith("uint"), (False, None)):
        for row, vectors in enumerate(rows):
            for index, value in enumerate(vectors):
                if rounds:
                    value = minimum(maximum(floor(value + 0.5), 0), 2 ** HELD_AS[stored].width - 1)
                (ring + row * p.line + index * build.lanes).store(value)


def _stored(sums: list[Value]) -> Value:
    if build.traits.stored != "uint8":
        return encoded(joined(sums), build.traits.stored)
    whole = joined([(value + 0.5).to(I32) for value in sums])  # these clamps become saturating packs
    return minimum(maximum(whole, 0), 255).to(I8)


@primitive
def _down(p: Any, target: Value, width: Value, taps: Value) -> None:
    """Write the sum of the rows at ``p.lines``, with the weights at ``p.shares``."""
    lanes, length = build.lanes, width * build.traits.channels
    out = Pointer.at(target, HELD_AS[build.traits.stored])
    is_long = length >= 4 * lanes
    ways = [((known, 4), is_long & taps.equals(known)) for known in (2, 4)]
    for known, vectors in cases(*ways, ((0, 4), is_long), ((0, 1), None)):
        terms = [(Pointer.at(p.lines[tap], F32), p.shares[tap]) for tap in range(known)]
        for start in loop(0, length, vectors * lanes):
            at = minimum(start, length - vectors * lanes)
            sums = [Sum(lanes) for _ in range(vectors)]
            for line, weight in terms or ((Pointer.at(p.lines[t], F32), p.shares[t]) for t in loop(0, taps)):
                for index, total in enumerate(sums):
                    total.add((line + at + index * lanes).load(lanes), weight)
            if build.isa.vector_bytes < 64:  # a store of a whole cache line does not wait for it
                ((out + at).of(I8) + 1024).prefetch()
            (out + at).store(_stored([total.result() for total in sums]))


@inlined
def _readable(p: Any, line: Value, row: Value) -> Value:
    """Loads run past a row's end, so the array's last bytes are read from a copy."""
    address = Cell(line)
    with when(line + p.source_bytes + p.slack > p.source_end):
        copy = p.spare + row * (p.source_bytes + p.slack)
        copy.copy_from(Pointer.at(line, I8), p.source_bytes)
        address.value = copy.address()
    return address.value


@primitive
def _split(f: Any, target: Value) -> None:
    stored, channels, _ = build.traits
    for start in loop(0, f.width if channels > 1 else 0, 16):
        at = minimum(start, f.width - 16)
        pixels = (f.row.of(HELD_AS[stored]) + at * channels).load(16 * channels)
        for channel in range(channels):
            plane = Pointer.at(target + channel * f.target_channel, HELD_AS[stored])
            (plane + at).store(shuffle(pixels, pixels, range(channel, 16 * channels, channels)))


@kernel
def _band(f: Any, task: int) -> tuple[int, int, int, int]:
    """The addresses of a task's source and target, and its first and last row."""
    picture, band = task // f.bands, task % f.bands
    source, target = f.source + picture * f.source_picture, f.target + picture * f.target_picture
    return source, target, band * f.height // f.bands, (band + 1) * f.height // f.bands


@kernel
def resize(f: Any, p: Any, task: int) -> None:
    source, target, top, bottom = _band(f, task)
    origin, last = p.ranks[p.firsts[top]], p.ranks[p.firsts[bottom - 1] + p.taps] - 1
    ready = origin
    for y in range(top, bottom):
        first, taps = p.firsts[y], 0
        while ready < p.ranks[first + p.taps]:
            for row in range(rows_at_once()):
                p.lines[row] = _readable(p, source + p.needed[min(ready + row, last)] * f.source_row, row)
            ring = p.ring + ((ready - origin) & p.mask) * p.line
            _across_windows(p, ring, f.rounds) if p.windows else _across(p, ring, f.rounds)
            ready += rows_at_once()
        for tap in range(p.taps):
            p.lines[taps] = address_of(p.ring + ((p.ranks[first + tap] - origin) & p.mask) * p.line)
            p.shares[taps] = p.down[y * p.taps + tap]
            taps += p.shares[taps] != 0
        _down(p, address_of(f.row) if f.target_channel else target + y * f.target_row, f.width, taps)
        if f.target_channel:
            _split(f, target + y * f.target_row)


@primitive
def _halve_row(h: Any, target: Value, source: Value) -> None:
    channels, pixels = build.traits.channels, 2 * build.lanes // (1 + (build.traits.channels > 2))
    size = pixels * channels
    for rounds in cases((True, h.rounds > 0), (False, None)):
        for start in loop(0, h.width, pixels):
            at, sums = minimum(start, h.width - pixels) * channels, []
            for line in (source, source + h.source_row):
                both = (Pointer.at(line, I8) + 2 * at).load(2 * size)
                left, right = (
                    shuffle(both, both, [i + (i // channels + side) * channels for i in range(size)]).to(
                        I16, False
                    )
                    for side in (0, 1)
                )
                sums.append((left + right + 1) >> 1 if rounds else left + right)
            total = (sums[0] + sums[1] + 1) >> 1 if rounds else (sums[0] + sums[1] + 2) >> 2
            (Pointer.at(target, I8) + at).store(total.to(I8))


@kernel
def halve(f: Any, task: int) -> None:
    """The means of two by two bytes, which integers hold exactly."""
    source, target, top, bottom = _band(f, task)
    for y in range(top, bottom):
        row = address_of(f.row) if f.target_channel else target + y * f.target_row
        _halve_row(f, row, source + 2 * y * f.source_row)
        if f.target_channel:
            _split(f, target + y * f.target_row)
