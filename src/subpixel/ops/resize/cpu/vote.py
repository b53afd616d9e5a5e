"""``mode="label"``: each output gets the label with the greatest total weight among its taps.

A row is written by three means, each only where the one before cannot tell. Where all the source's rows hold
one label, that is repeated. Elsewhere a vector of outputs is counted in float32. And an output whose best
totals are too close for float32 is counted again alone, with the weights as they were given.
"""

import functools
import operator
from collections.abc import Iterator

from llvmlite import ir

from subpixel.cpu.kernels.bridge import kernel, primitive, row_of
from subpixel.cpu.kernels.vector import (
    F64,
    I1,
    I8,
    I32,
    I64,
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    constant,
    lanes_of,
    loop,
    maximum,
    minimum,
    permuted,
    select,
    when,
)
from subpixel.ops.resize.cpu.records import RUN_BYTES, VoteAxis, Voting

_SIGN = -(2**63)


def _label_kind() -> ir.Type:
    return ir.IntType(8 * build.traits.itemsize)


def _bits(condition: Value) -> Value:
    """Return an integer that has a bit for each lane."""
    return Value(build.builder.bitcast(condition.raw, ir.IntType(condition.lanes))).to(I64, False)


def _first_bit(bits: Value) -> Value:
    return Value(build.builder.cttz(bits.raw, I1(0)))


def _until(stop: Value) -> Iterator[Cell]:
    """Repeat the body, which moves the cell on from 0, until that reaches ``stop``."""
    place, going = Cell(constant(0)), Cell(constant(1))
    for turn in loop(0, going):
        yield place
        going.value = select(place.value < stop, turn + 2, turn)


def _key(job: Voting, label: Value) -> Value:
    """Map a label to an integer of its own width whose signed order is that of the labels."""
    shift = label.kind.width - 8 * build.traits.itemsize
    return (label << shift) + (as_value(job.is_unsigned).to(label.kind) << label.kind.width - 1)


def _label(job: Voting, key: Value) -> Value:
    shift = key.kind.width - 8 * build.traits.itemsize
    return (key + (as_value(job.is_unsigned).to(key.kind) << key.kind.width - 1)) >> shift


class _Row:
    """The source's rows that one row of the result reads, with their weights. The nearest is the first."""

    def __init__(self, job: Voting, low: Pointer) -> None:
        self.job, self.columns = job, row_of(VoteAxis, job.axes, as_value(job.outer_axes))
        self.rows, self.shares = [low], [constant(1, build.real)]
        for voter in range(build.traits.rank - 1):
            step, entry = row_of(VoteAxis, job.axes, job.voters[voter]).step, job.places[job.voters[voter]]
            is_high, shares = job.nearest.of(I32)[entry] > 0, (job.low_shares[entry], job.high_shares[entry])
            offsets = select(is_high, step, 0), select(is_high, 0, step)
            shares = select(is_high, shares[1], shares[0]), select(is_high, shares[0], shares[1])
            self.rows = [row + offset for offset in offsets for row in self.rows]
            self.shares = [share * other for share in shares for other in self.shares]

    def fill_run(self, target: Pointer, column: Cell) -> None:
        """Write the outputs from ``column`` on whose taps all have one label, and move past them."""
        job, kind, lanes = self.job, _label_kind(), RUN_BYTES // build.traits.itemsize
        start, length = job.lowest[column.value], as_value(job.length)
        label, end = self.rows[0].of(kind)[start].spread(lanes), Cell(length)
        for wanted in loop(start, end, lanes):
            at = minimum(wanted, length - lanes)
            alike = [(row.of(kind) + at).load(lanes).equals(label) for row in self.rows]
            others = _bits(~functools.reduce(operator.and_, alike)) >> (wanted - at)
            with when(others > 0):
                end.value = wanted + _first_bit(others)
        stop = job.reached[end.value]
        for at in loop(column.value, stop, 2 * lanes):
            (target + at).store(label.spread(2 * lanes))
        column.value = maximum(column.value, stop)

    def taps(self, column: Value) -> list[Value]:
        """Load the labels of a vector of outputs: for each row, the low column's and the high one's."""
        job, kind, lanes, size = self.job, _label_kind(), build.lanes, build.traits.itemsize
        wide, step = I64 if size == 8 else I32, self.columns.step
        offsets = job.offsets + self.columns.first + column
        lines = [(row + side).of(kind) for row in self.rows for side in (0, step)]
        cells = [Cell(constant(0, wide, lanes)) for _ in lines]
        counts = [(count, as_value(job.windows).equals(count)) for count in (1, 2) if size < 8]
        for windows in cases(*counts, (0, None)):
            if windows:
                start = minimum(job.lowest[column], job.length - step // size - windows * lanes)
                picks = ((offsets.load(lanes) - start * size).to(I32)) // size
            else:
                places = [offsets[lane] for lane in range(lanes)]
            for cell, line in zip(cells, lines, strict=True):
                if not windows:
                    cell.value = lanes_of([(line.of(I8) + at).of(kind)[0] for at in places]).to(wide, False)
                    continue
                loaded = [(line + start + i * lanes).load(lanes).to(I32, False) for i in range(windows)]
                parts = [permuted(part.bits_as(build.real), picks & lanes - 1) for part in loaded]
                cell.value = select(picks < lanes, parts[0], parts[-1]).bits_as(I32)
        return [cell.value for cell in cells]

    def count(self, target: Pointer, column: Value) -> Value:
        """Write a vector of outputs. Returns a bit for each that is too close to call."""
        job, lanes, entry, taps = self.job, build.lanes, self.columns.first + column, self.taps(column)
        sides = [(shares + entry).load(lanes) for shares in (job.low_shares, job.high_shares)]
        nearest = select((job.nearest.of(I32) + entry).load(lanes) > 0, taps[1], taps[0])
        half, margin, is_nearest = job.limits[0], job.limits[1], [tap.equals(nearest) for tap in taps]

        # Between two labels, the total of one decides.
        held = [
            _sum([select(same, share, 0) for same, share in zip(is_nearest[i::2], self.shares, strict=True)])
            for i in (0, 1)
        ]
        held_in_all, other = held[0] * sides[0] + held[1] * sides[1], taps[0]
        for same, tap in zip(is_nearest[1:], taps[1:], strict=True):
            other = select(same, other, tap)
        of_two = [same | tap.equals(other) for same, tap in zip(is_nearest, taps, strict=True)]
        wins = held_in_all >= half + margin
        is_clear = wins | (functools.reduce(operator.and_, of_two) & (held_in_all < half - margin))
        winner, unclear = Cell(select(wins, nearest, other)), Cell(_bits(~is_clear))

        if build.traits.rule != "half":
            with when(unclear.value > 0):
                # The first tap with a label gets its whole total, and later ones less.
                weights = [share * side for share in self.shares for side in sides]
                totals = []
                for i, tap in enumerate(taps):
                    later = [select(tap.equals(taps[j]), weights[j], 0) for j in range(i + 1, len(taps))]
                    totals.append(_sum([weights[i], *later]))
                bar = functools.reduce(maximum, totals) - margin
                top = 2 ** (nearest.kind.width - 1)
                pairs = [(total >= bar, _key(job, tap)) for total, tap in zip(totals, taps, strict=True)]
                least = functools.reduce(minimum, [select(is_best, key, top - 1) for is_best, key in pairs])
                most = functools.reduce(maximum, [select(is_best, key, -top) for is_best, key in pairs])
                winner.value = select(held_in_all >= bar, nearest, _label(job, least))
                unclear.value = select(margin > 0, _bits(least < most), 0)
        (target + column).store(winner.value.to(_label_kind()))
        return unclear.value


def _sum(terms: list[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def _recount(job: Voting, low: Pointer, column: Value) -> Value:
    """Return the label of one output. The last axis's taps are neighbours in the order of the sums."""
    bits, rule = build.traits.bits, build.traits.rule
    number = ir.IntType(bits) if bits else F64
    keys, products, zero = job.keys, job.products.of(number), constant(0, number)
    (job.places + job.outer_axes).store(row_of(VoteAxis, job.axes, as_value(job.outer_axes)).first + column)
    keys.store(job.offsets[job.places[job.outer_axes]])  # first they are offsets
    products.store(constant(1, number))
    nearest_tap = Cell(constant(0))
    for voter in loop(0, job.rank):
        step, entry = row_of(VoteAxis, job.axes, job.voters[voter]).step, job.places[job.voters[voter]]
        weights = [(job.weights.of(I64 if bits else F64))[2 * entry + side].to(number) for side in (0, 1)]
        nearest = job.nearest.of(I32)[entry].to(I64)
        nearest_tap.value = 2 * nearest_tap.value + nearest
        steps = [select(job.repeats[entry] > 0, nearest, side) * step for side in (0, 1)]
        for done in loop(0, constant(1) << voter):
            tap = (constant(1) << voter) - 1 - done
            offset, product = keys[tap], products[tap]
            for side in (0, 1):
                (keys + (2 * tap + side)).store(offset + steps[side])
                (products + (2 * tap + side)).store(product * weights[side])
    taps, following = constant(1) << job.rank, Cell(constant(~_SIGN))
    for tap in loop(0, taps):
        (keys + tap).store(key := _key(job, (low + keys[tap]).of(_label_kind())[0].to(I64, False)))
        following.value = minimum(following.value, key)

    winner, best = Cell(_key(job, constant(0))), Cell(zero)
    for is_done in _until(constant(1)):  # the labels, in ascending order
        key, total = following.value, Cell(zero)
        following.value = constant(~_SIGN)
        has_more = Cell(constant(0, I1))
        for tap in loop(0, taps):
            total.value += select(keys[tap].equals(key), products[tap], zero)
            following.value = minimum(following.value, select(keys[tap] > key, keys[tap], ~_SIGN))
            has_more.value |= keys[tap] > key
        wins = total.value >= (0.5 if rule == "half" else best.value)
        if rule in ("nearest", "lowest"):
            is_favoured = key.equals(keys[nearest_tap.value]) & int(rule == "nearest")
            wins = (total.value > best.value) | (wins & is_favoured)
        winner.value, best.value = select(wins, key, winner.value), select(wins, total.value, best.value)
        is_done.value = (~has_more.value).to(I64, False)
    return _label(job, winner.value).to(_label_kind())


def _write_row(job: Voting, target: Pointer, low: Pointer) -> None:
    """Write a row, and up to two runs' bytes or one vector of labels after it."""
    row, columns = _Row(job, low), as_value(job.columns)
    for column in _until(columns):
        with when(as_value(job.has_runs) > 0):
            row.fill_run(target, column)
        first = column.value
        with when(first < columns):
            unclear = row.count(target, first) if build.traits.rank else constant(-1)
            with when(~unclear.equals(0)):
                for lane in loop(0, minimum(columns - first, build.lanes)):
                    with when((unclear >> lane & 1) > 0):
                        (target + first + lane).store(_recount(job, low, first + lane))
            column.value = first + build.lanes


@primitive
def _write_rows(job: Voting, first: Value, end: Value) -> None:
    line = as_value(job.columns) * build.traits.itemsize
    rest, last = Cell(first), as_value(job.outer_axes) - 1
    for back in loop(0, job.outer_axes):
        axis = row_of(VoteAxis, job.axes, last - back)
        (job.places + (last - back)).store(axis.first + rest.value % (axis.end - axis.first))
        rest.value //= axis.end - axis.first
    for row in loop(first, end):
        offset, target = Cell(constant(0)), job.target + row * line
        for index in loop(0, job.outer_axes):
            offset.value += job.offsets[job.places[index]]
        has_room = (end - 1 - row) * line >= 4 * RUN_BYTES  # in the rows that this task writes next
        written = Pointer.at(select(has_room, target.address(), job.row.address()), _label_kind())
        _write_row(job, written, job.source + offset.value)
        with when(~has_room):
            target.copy_from(job.row, line)
        carries = Cell(as_value(job.outer_axes))
        for back in loop(0, carries):
            axis, place = row_of(VoteAxis, job.axes, last - back), job.places[last - back] + 1
            (job.places + (last - back)).store(select(place < axis.end, place, axis.first))
            carries.value = select(place < axis.end, 0, carries.value)


@kernel
def vote(job: Voting, task: int) -> None:
    """Write some rows of the result."""
    _write_rows(job, task * job.task_rows, min((task + 1) * job.task_rows, job.rows))
