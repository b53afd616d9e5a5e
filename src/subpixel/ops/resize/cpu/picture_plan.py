"""Plan the resizing of pictures."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from subpixel.cpu import isa, memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.resize.axes import HALF, Axis
from subpixel.ops.resize.cpu import long_axes
from subpixel.ops.resize.cpu.records import Band, Blend, Filter, Frame, Line, Tables, Traits
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import (
    LONG_SUM,
    axis_taps,
    changing_axes,
    filter_width,
    keeps_flat,
    pass_order,
    rounds_each_pass,
)

_MOST_VALUES = 1 << 20  # of the ring
_ONE = Fraction(1)


class Place(NamedTuple):
    address: int
    picture: int  # strides, in bytes
    row: int
    channel: int  # 0, if the channels of a pixel lie together


class Roles(NamedTuple):
    """An array's axes, from the outermost in memory, without those of length 1."""

    outer: list[int]
    down: int
    across: int
    inner: list[int]

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], resized: Sequence[int]) -> "Roles | None":
        order = [axis for axis, length in enumerate(shape) if length > 1 or axis in resized]
        order.sort(key=lambda axis: -abs(strides[axis]))
        last = max(map(order.index, resized))
        if last == 0 or not {*resized} <= {*order[last - 1 : last + 1]}:
            return None
        return cls(order[: last - 1], order[last - 1], order[last], order[last + 1 :])

    def counts(self, shape: Sequence[int]) -> list[int]:
        """Of the pictures and of their channels."""
        return [math.prod([shape[axis] for axis in axes]) for axes in (self.outer, self.inner)]

    def place(self, address: int, shape: Sequence[int], strides: Sequence[int], size: int) -> Place | None:
        picture, channel = _stride(shape, strides, self.outer), 0
        if _stride(shape, strides, [self.across, *self.inner]) != size:
            channel = _stride(shape, strides, self.inner) or 0
            if strides[self.across] != size or not channel or shape[self.across] < 16:
                return None
        return None if picture is None else Place(address, picture, strides[self.down], channel)


def _stride(shape: Sequence[int], strides: Sequence[int], axes: list[int]) -> int | None:
    """Of these axes as one, if they can be."""
    for axis, following in itertools.pairwise(axes):
        if strides[axis] != shape[following] * strides[following]:
            return None
    return strides[axes[-1]] if axes else 0


def takes(options: Resize, size: int) -> bool:
    """Another cubic filter could have sums that 32-bit integers do not hold."""
    is_cropped = options.coordinate_transformation_mode == "tf_crop_and_resize"
    return size <= 4 and not is_cropped and -2 <= options.cubic_coeff_a <= 0


def pays(rows: Sequence[int], columns: Sequence[int], pictures: int, channels: int, size: int) -> bool:
    """Each axis is (n, m, the filter's width)."""
    (height, new_height, down), (width, new_width, across) = rows, columns
    if (
        min(width, new_width) * channels < 16
        or max(height, new_height * down, new_width * across) > long_axes.LONG
    ):
        return False
    if channels > 4 or (down + 4) * max(width, new_width) * channels > _MOST_VALUES:
        return False
    if max(down, across) > LONG_SUM * {1: 64, 2: 2, 4: 1}[size]:  # narrow types need less accuracy
        return False
    # Over many floats, `blend` is quicker at long filters.
    return size < 4 or across <= 8 or pictures * channels * height * width < 1 << 20


def windows(width: int, step: Any, channels: int) -> int:
    """How many vectors of a row hold all taps of a vector of outputs, if permuting those pays; else 0."""
    lanes = isa.current().lanes(4)
    count = -(-(math.ceil((lanes - 1) * step) + width) // lanes)
    return count if channels == 1 and lanes >= 8 and count <= 3 and count * width <= 12 else 0


def plan(program: Program, target: np.ndarray, source: np.ndarray, options: Resize) -> bool:
    """Return False, and plan nothing, if other kernels serve these arrays better."""
    shape, strides, dtype = source.shape, source.strides, source.dtype
    if not takes(options, dtype.itemsize) or not 0 < len(changing := changing_axes(shape, options)) <= 2:
        return False
    axes = {axis.axis: axis for axis in changing}
    if not (roles := Roles.of(shape, strides, [*axes])):
        return False
    rows, columns = axes.get(roles.down) or _identity(roles.down, shape[roles.down]), axes[roles.across]
    (pictures, channels), size = roles.counts(shape), dtype.itemsize
    lines = [(axis.n, axis.m, filter_width(axis, options)) for axis in (rows, columns)]
    out, input = (roles.place(memory.address(x), x.shape, x.strides, size) for x in (target, source))
    if not (out and input) or input.channel or not pays(lines[0], lines[1], pictures, channels, size):
        return False

    traits = Traits(views.stored_name(dtype), channels, keeps_flat(options, size, changing))
    planner = Planner(program, shape, options, threads.count(), pictures, traits, size)
    if planner.rounds and len(axes) == 2 and pass_order(changing, options)[0] is rows:
        row = columns.n * channels * size
        between = Place(program.take(pictures * rows.m * row), rows.m * row, row, 0)
        planner.add(between, input, rows, _identity(columns.axis, columns.n))
        input, rows = between, _identity(rows.axis, rows.m)
    planner.add(out, input, rows, columns)
    return True


def _identity(axis: int, length: int) -> Axis:
    return Axis(axis, length, length, _ONE, Fraction(0), _ONE)


class Lengths(NamedTuple):
    """What an elastic program learns of its source only when it is called."""

    height: int
    width: int
    row_bytes: int
    end: int


class Planner:
    def __init__(
        self,
        program: Program,
        shape: Sequence[int],
        options: Resize,
        threads: int,
        pictures: int,
        traits: Traits,
        size: int,
    ) -> None:
        self.program, self.shape, self.options, self.threads = program, shape, options, threads
        self.pictures, self.traits, self.size = pictures, traits, size
        self.rounds, self.lanes = rounds_each_pass(options, traits.stored), isa.current().lanes(4)

    def add(self, target: Place, source: Place, rows: Axis, columns: Axis) -> None:
        """Add a launch, whose tables are built now."""
        frame, row_bytes = (
            (*source[:3], *target, rows.m, columns.m),
            columns.n * self.traits.channels * self.size,
        )
        if self.size == 1 and columns.m >= 2 * self.lanes and self._halves(rows) and self._halves(columns):
            self._launch("halve", frame, rows.m * columns.m * self.traits.channels // 8, work.Private())
            return
        end = source.address + reach(source, self.pictures, rows.n) + row_bytes
        self._blend(frame, rows, columns, Lengths(rows.n, columns.n, row_bytes, end), is_elastic=False)

    def add_elastic(self, target: Place, source: Place, rows: Axis, columns: Axis, lengths: Lengths) -> None:
        """Add launches for centred pixels and any source with the same filters, up to twice as long."""
        self._blend((*source[:3], *target, rows.m, columns.m), rows, columns, lengths, is_elastic=True)

    def _blend(self, frame: Any, rows: Axis, columns: Axis, lengths: Lengths, is_elastic: bool) -> None:
        lanes, channels, size, own = self.lanes, self.traits.channels, self.size, work.Private()
        take, growth = self.program.take if is_elastic else self._keep, 1 + is_elastic
        (down, by_row), (across, by_column) = self._line(rows, take), self._line(columns, take)
        count = windows(across.width, float(columns.step), channels) if across.width else 0
        taps, blocks = 1 if count else 4 // channels, -(-columns.m // lanes)
        steps = -(-by_column.taps // taps)
        unit = -(-steps // -(-steps // 4)) if size == 1 and not count else 1
        steps += -steps % unit
        ranks, needed = (take(8 * (growth * rows.n + 1)) for _ in range(2))
        tables = Tables(
            ranks, needed, take(8 * blocks * lanes), take(4 * blocks * lanes * steps * taps),
            channels, blocks * lanes, lanes if count else lanes // 4, taps, steps, is_elastic, 0,
        )  # fmt: skip
        records = down._replace(n=lengths.height), by_row, across._replace(n=lengths.width), by_column, tables
        name, private = f"{__package__}.picture_tables:tabulate", 8 * (3 + max(down.width, across.width))
        launch = work.prepare(name, views.FLOAT32, 1, records, workers=1, private=private)
        self.program.add(launch) if is_elastic else work.run(launch)

        slack = (count * lanes if count else 4 * steps) * size + 16
        line, ring = blocks * lanes * channels | 16, 1 << (by_row.taps + 3).bit_length()
        effort = min(rows.n, rows.m * by_row.taps) * (steps + 2) * (2 if count else 4) * blocks
        record = Blend(
            lengths.row_bytes, slack, lengths.end, by_row.taps, by_row.firsts, by_row.weights, *tables[:4],
            blocks, steps, unit, count, line, ring - 1,
            own.take(4 * (growth * columns.n * channels * size + slack)),
            own.take(8 * ring), own.take(4 * ring), own.take(4 * ring * line),
        )  # fmt: skip
        self._launch("resize", frame, effort + rows.m * line * (by_row.taps + 2) // lanes, own, record)

    def _launch(self, name: str, fields: Any, effort: int, own: work.Private, *records: Any) -> None:
        """``effort`` is that of one picture."""
        workers, (height, width) = views.workers(self.threads, self.pictures * effort), fields[-2:]
        bands = 1 if workers == 1 else max(min(-(-4 * workers // self.pictures), height // 8), 1)
        frame = Frame._make([*fields, self.rounds, bands, own.take(width * self.traits.channels * self.size)])
        options: dict[str, Any] = {"workers": workers, "private": own.size, "traits": self.traits}
        name, tasks = f"{__package__}.pictures:{name}", self.pictures * bands
        self.program.add(work.prepare(name, views.FLOAT32, tasks, (frame, *records), **options))

    def _keep(self, size: int) -> int:
        return self.program.table(memory.empty((-(-size // 8),), np.int64))

    def _halves(self, axis: Axis) -> bool:
        options = self.options
        is_mean = options.mode == "area" or (options.mode == "linear" and not options.antialias)
        return is_mean and axis.n == 2 * axis.m and (axis.origin, axis.step) == (HALF, 2)

    def _line(self, axis: Axis, take: Any) -> tuple[Line, Band]:
        """The band is filled here for the filters whose width is only a loose bound on their taps."""
        numbers = self.program.keep(np.zeros(3))
        line, floor, part = long_axes.line_of(axis, self.options, numbers)
        if line.filter not in (Filter.TOUCHED, Filter.LINEAR, Filter.CUBIC, Filter.LANCZOS):
            line = line._replace(width=0)
        tables = () if line.width or axis.step is _ONE else axis_taps(tuple(self.shape), self.options)
        if (known := next((table for table in tables if table.axis == axis.axis), None)) is None:
            if axis.step is _ONE or not line.width:  # the identity
                line = line._replace(filter=Filter.TOUCHED, width=1)
            taps = min(line.width, axis.n)
            return line, Band(
                floor, part, self.options.antialias, taps, take(8 * axis.m), take(4 * axis.m * taps)
            )
        firsts = np.minimum.accumulate(known.index[known.starts[:-1]][::-1])[::-1]
        taps = int((known.index[known.starts[1:] - 1] - firsts).max()) + 1
        firsts, weights = np.minimum(firsts, axis.n - taps), np.zeros((axis.m, taps), np.float32)
        outputs = np.repeat(np.arange(axis.m), np.diff(known.starts))
        weights[outputs, known.index - firsts[outputs]] = known.weight
        return line, Band(0, 0, False, taps, self.program.table(firsts), self.program.table(weights))


def reach(source: Place, pictures: int, height: int) -> int:
    """From the address to the row that is last in memory."""
    return max((pictures - 1) * source.picture, 0) + max((height - 1) * source.row, 0)
