"""Plan the resizing of pictures."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import isa, memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.resize import tables
from subpixel.ops.resize.axes import HALF, ResizedAxis
from subpixel.ops.resize.cpu import long_axes, records
from subpixel.ops.resize.cpu.records import AxisFilter, DenseAxis, Filter, FixedPoint, PictureTraits
from subpixel.ops.resize.options import Resize

_MOST_VALUES = 1 << 20  # of the ring
_CHUNK_BYTES = 8 << 10  # of transposed pixels, which must stay in the first cache
_ONE = Fraction(1)

Axes = tuple[ResizedAxis, ResizedAxis]  # the rows and the columns


class PictureView(NamedTuple):
    address: int
    picture: int  # strides, in bytes
    row: int
    channel: int  # 0, if the channels of a pixel lie together

    def last_row(self, pictures: int, height: int) -> int:
        """Return the address of the row that is last in memory."""
        return self.address + max((pictures - 1) * self.picture, 0) + max((height - 1) * self.row, 0)


class PictureAxes(NamedTuple):
    """Sorts an array's axes by their roles, from the outermost in memory, except those of length 1."""

    outer: list[int]
    down: int
    across: int
    inner: list[int]

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], resized: Sequence[int]) -> "PictureAxes | None":
        order = [axis for axis, length in enumerate(shape) if length > 1 or axis in resized]
        order.sort(key=lambda axis: -abs(strides[axis]))
        last = max(map(order.index, resized))
        if last == 0 or not {*resized} <= {*order[last - 1 : last + 1]}:
            return None
        return cls(order[: last - 1], order[last - 1], order[last], order[last + 1 :])

    def counts(self, shape: Sequence[int]) -> list[int]:
        """Return the number of pictures and the number of their channels."""
        return [math.prod([shape[axis] for axis in axes]) for axes in (self.outer, self.inner)]

    def view(
        self, address: int, shape: Sequence[int], strides: Sequence[int], size: int
    ) -> PictureView | None:
        picture, channel = _stride(shape, strides, self.outer), 0
        if _stride(shape, strides, [self.across, *self.inner]) != size:
            channel = _stride(shape, strides, self.inner) or 0
            if strides[self.across] != size or not channel or shape[self.across] < 16:
                return None
        return None if picture is None else PictureView(address, picture, strides[self.down], channel)


def _stride(shape: Sequence[int], strides: Sequence[int], axes: list[int]) -> int | None:
    """Return the stride of these axes merged into one, or None if they cannot be merged."""
    for axis, following in itertools.pairwise(axes):
        if strides[axis] != shape[following] * strides[following]:
            return None
    return strides[axes[-1]] if axes else 0


def takes(options: Resize, size: int) -> bool:
    """Say whether the kernels can serve. Other cubic filters could have sums beyond 32-bit integers."""
    is_cropped = options.coordinate_transformation_mode == "tf_crop_and_resize"
    return size <= 4 and not is_cropped and -2 <= options.cubic_coeff_a <= 0


def pays(rows: Sequence[int], columns: Sequence[int], pictures: int, channels: int, size: int) -> bool:
    """Say whether these kernels are the quickest. Each axis is given as (n, m, the filter's width)."""
    (height, new_height, down), (width, new_width, across) = rows, columns
    is_long = max(height, new_height * down, new_width * across) > long_axes.LONG
    if is_long or min(width, new_width) * channels < 16:
        return False
    rows_at_once = isa.current().lanes(4) if size == 1 else 4  # `fixed_point` takes a row for each lane.
    ring = max((down + 4) * width, (down + rows_at_once) * new_width) * channels
    if channels > 4 or ring > _MOST_VALUES:
        return False
    if max(down, across) > tables.LONG_SUM * {1: 64, 2: 2, 4: 1}[size]:  # narrow types need less accuracy
        return False
    if size == 4 and channels == 1 and pictures > 16 and (new_width > width or across > 2):
        return False  # `blend` is quicker at many planes of floats, unless most of their pixels are skipped
    # Over many floats, `blend` is quicker at long filters.
    return size < 4 or across <= 8 or pictures * channels * height * width < 1 << 20


def windows(width: int, step: float, channels: int) -> int:
    """Count the vectors of a row that hold all taps of a vector of outputs; 0 if permuting does not pay."""
    lanes = isa.current().lanes(4)
    count = ceil_div(math.ceil((lanes - 1) * step) + width, lanes)
    return count if channels == 1 and lanes >= 8 and count <= 3 and count * width <= 12 else 0


def plan(program: Program, target: np.ndarray, source: np.ndarray, options: Resize) -> bool:
    """Return False, and plan nothing, if other kernels serve these arrays better."""
    shape, strides, dtype = source.shape, source.strides, source.dtype
    changing = tables.changing_axes(shape, options) if takes(options, dtype.itemsize) else []
    if not 0 < len(changing) <= 2:
        return False
    axes = {axis.axis: axis for axis in changing}
    if not (layout := PictureAxes.of(shape, strides, [*axes])):
        return False
    rows, columns = axes.get(layout.down) or _identity(layout.down, shape[layout.down]), axes[layout.across]
    (pictures, channels), size = layout.counts(shape), dtype.itemsize
    lines = [(axis.n, axis.m, tables.filter_width(axis, options)) for axis in (rows, columns)]
    out, input = (layout.view(memory.address(x), x.shape, x.strides, size) for x in (target, source))
    if not (out and input) or input.channel or not pays(lines[0], lines[1], pictures, channels, size):
        return False

    traits = PictureTraits(views.stored_name(dtype), channels, tables.keeps_flat(options, size, changing))
    planner = PicturePlanner(program, shape, options, threads.count(), pictures, traits, size)
    rounds_between = len(axes) == 2 and tables.rounds_each_pass(options, dtype)
    if rounds_between and tables.pass_order(changing, options)[0] is rows:
        row = columns.n * channels * size
        between = PictureView(program.take(pictures * rows.m * row), rows.m * row, row, 0)
        planner.add(between, input, (rows, _identity(columns.axis, columns.n)))
        input, rows = between, _identity(rows.axis, rows.m)
    planner.add(out, input, (rows, columns))
    return True


def _identity(axis: int, length: int) -> ResizedAxis:
    return ResizedAxis(axis, length, length, _ONE, Fraction(0), _ONE)


class Lengths(NamedTuple):
    """Holds what an elastic program learns of its source only when it is called."""

    height: int
    width: int
    row_bytes: int
    end: int


class _Across(NamedTuple):
    """Says how the columns are resampled: in fixed point, from windows, or else in slots."""

    steps: int  # of an output's sum
    taps: int = 1  # in a step
    steps_per_load: int = 1
    rows: int = 4  # that are resampled together, at most
    windows: int = 0
    is_fixed_point: bool = False


@dataclass
class PicturePlanner:
    program: Program
    shape: Sequence[int]
    options: Resize
    threads: int
    pictures: int
    traits: PictureTraits
    itemsize: int
    pillow_mode: str = ""  # of the images whose rows are listed, if they are not arrays

    def add(
        self,
        out: PictureView,
        source: PictureView,
        axes: Axes,
        lengths: Lengths | None = None,
        is_elastic: bool = False,
    ) -> None:
        """Add a launch. An elastic one gets its ``lengths`` in each call, and they may be twice these."""
        (rows, columns), channels = axes, self.traits.channels
        pictures = records.Pictures(
            source=source.address, source_picture=source.picture, source_row=source.row,
            target=out.address, target_picture=out.picture, target_row=out.row,
            target_channel=out.channel, height=rows.m, width=columns.m,
            rounds=tables.rounds_each_pass(self.options, self.traits.stored), bands=1, row=0,
            is_listed=bool(self.pillow_mode),
        )  # fmt: skip
        if lengths:
            return self._blend(pictures, axes, lengths, is_elastic)
        can_halve = self.traits.stored in ("uint8", "float32") and columns.m >= 2 * isa.current().lanes(4)
        if can_halve and all(map(self._halves, axes)):
            effort = rows.m * columns.m * channels // 3
            return self._launch("halving:halve", pictures, effort, work.Private(), self.traits)
        row_bytes = columns.n * channels * self.itemsize
        end = source.last_row(self.pictures, rows.n) + row_bytes
        self._blend(pictures, axes, Lengths(rows.n, columns.n, row_bytes, end), is_elastic=False)

    def _blend(self, pictures: records.Pictures, axes: Axes, lengths: Lengths, is_elastic: bool) -> None:
        """Add the filtering launch. Its tables are built now, or if it is elastic in every call."""
        rows, columns = axes
        lanes, channels, size = isa.current().lanes(4), self.traits.channels, self.itemsize
        take, growth, own = self.program.take if is_elastic else self._keep, 1 + is_elastic, work.Private()
        (down, by_row), (across, by_column) = self._weights(rows, take), self._weights(columns, take)
        way = self._way_across(columns, across.width, by_column.taps, bool(pictures.rounds))
        count, steps, blocks = way.windows, way.steps, ceil_div(columns.m, lanes)
        fixed = _fixed_point(columns.m, steps, channels, take) if way.is_fixed_point else FixedPoint()
        ranks, needed = (take(8 * (growth * rows.n + 1)) for _ in range(2))
        starts, weights = take(8 * blocks * lanes), take(4 * blocks * lanes * steps * way.taps)
        built = records.PictureTables(
            ranks, needed, starts, across=weights, fixed_point=fixed, channels=channels,
            pixels=blocks * lanes, slots=lanes if count else lanes // 4, taps=way.taps, steps=steps,
            is_elastic=is_elastic, weights=0,
        )  # fmt: skip
        given = down._replace(n=lengths.height), by_row, across._replace(n=lengths.width), by_column, built
        name, private = f"{__package__}.picture_tables:tabulate", 8 * (2 + max(down.width, across.width))
        launch = work.prepare(name, views.FLOAT32, 1, given, workers=1, private=private)
        self.program.add(launch) if is_elastic else work.run(launch)

        slack = (count * lanes if count else 4 * steps) * size + 32
        line, ring = blocks * lanes * channels | 16, 1 << (by_row.taps + way.rows - 1).bit_length()
        effort = min(rows.n, rows.m * by_row.taps) * (steps + 2) * (2 if count else 4) * blocks
        job = records.PictureBlending(
            source_bytes=lengths.row_bytes, slack=slack, source_end=lengths.end,
            taps=by_row.taps, firsts=by_row.firsts, down=by_row.weights, ranks=ranks, needed=needed,
            starts=starts, across=weights, fixed_point=fixed, blocks=blocks, steps=steps,
            steps_per_load=way.steps_per_load, has_alpha=self.pillow_mode in ("RGBA", "LA"), windows=count,
            is_padded=self.pillow_mode in ("RGB", "YCbCr", "HSV") and columns.m >= 2 * lanes,
            spare=own.take(way.rows * (growth * columns.n * channels * size + slack)),
            rows=own.take(8 * ring), row_weights=own.take(4 * ring),
            ring=own.take(4 * ring * line), ring_step=line, ring_mask=ring - 1,
            # Each of four outputs may add its taps and a load to a full chunk, and the last reads on.
            pairs=own.take((fixed.chunk_pairs + 5 * (steps + 8)) * channels * 4 * lanes * way.is_fixed_point),
        )  # fmt: skip
        effort += rows.m * line * (by_row.taps + 2) // lanes
        traits = self.traits._replace(is_fixed_point=way.is_fixed_point)
        self._launch("pictures:resize", pictures, effort, own, traits, job)

    def _way_across(self, columns: ResizedAxis, width: int, taps: int, rounds: bool) -> _Across:
        """Choose the kernel for the columns, whose filter has this ``width`` and at most so many ``taps``."""
        channels = self.traits.channels
        count = windows(width, float(columns.step), channels) if width else 0
        is_quick = count > 0 and width == 2  # Then integers gain little, and settle ties less exactly.
        if self._has_integer_weights(rounds) and not is_quick:
            return _Across(steps=taps // 2 + 1, rows=isa.current().lanes(4), is_fixed_point=True)
        if count:
            return _Across(steps=taps, windows=count)
        steps = ceil_div(taps, 4 // channels)
        per_load = ceil_div(steps, ceil_div(steps, 4)) if self.itemsize == 1 else 1
        return _Across(steps=steps + -steps % per_load, taps=4 // channels, steps_per_load=per_load)

    def _launch(
        self,
        name: str,
        pictures: records.Pictures,
        effort: int,
        own: work.Private,
        traits: PictureTraits,
        *job: object,
    ) -> None:
        """Cut the pictures into bands, and add the launch. ``effort`` is that of one picture."""
        workers = views.workers(self.threads, self.pictures * effort)
        bands = 1 if workers == 1 else max(min(ceil_div(4 * workers, self.pictures), pictures.height // 8), 1)
        row = own.take(pictures.width * traits.channels * self.itemsize)
        name, given = f"{__package__}.{name}", (pictures._replace(bands=bands, row=row), *job)
        real, tasks = views.FLOAT32, self.pictures * bands
        launch = work.prepare(name, real, tasks, given, workers=workers, private=own.size, traits=traits)
        self.program.add(launch)

    def _has_integer_weights(self, rounds: bool) -> bool:
        """Only a library that has them gets them, and not for an area, whose weights must stay equal."""
        is_opencvs = self.options.like == "opencv" and self.traits.channels < 4  # Four are no quicker.
        is_filter = self.options.mode != "area" and not self.traits.keeps_flat
        return self.itemsize == 1 and is_filter and (rounds or is_opencvs)

    def _keep(self, size: int) -> int:
        return self.program.table(memory.empty((ceil_div(size, 8),), np.int64))

    def _halves(self, axis: ResizedAxis) -> bool:
        options = self.options
        is_mean = options.mode == "area" or (options.mode == "linear" and not options.antialias)
        return is_mean and axis.n == 2 * axis.m and (axis.origin, axis.step) == (HALF, 2)

    def _weights(self, axis: ResizedAxis, take: Callable[[int], int]) -> tuple[AxisFilter, DenseAxis]:
        """Make room for an axis's weights. Fill them in now if the filter's width is only a loose bound."""
        numbers = self.program.keep(np.zeros(2))
        line, floor, part = long_axes.filter_of(axis, self.options, numbers)
        if line.filter not in (Filter.TOUCHED, Filter.LINEAR, Filter.CUBIC, Filter.LANCZOS):
            line = line._replace(width=0)
        whole = () if line.width or axis.step is _ONE else tables.axis_taps(tuple(self.shape), self.options)
        if (known := next((table for table in whole if table.axis == axis.axis), None)) is None:
            if axis.step is _ONE or not line.width:  # the identity
                line = line._replace(filter=Filter.TOUCHED, width=1)
            taps = min(line.width, axis.n)
            room = take(8 * axis.m), take(4 * axis.m * taps)
            return line, DenseAxis(floor, part, self.options.antialias, taps, *room)
        firsts = np.minimum.accumulate(known.index[known.starts[:-1]][::-1])[::-1]
        taps = int((known.index[known.starts[1:] - 1] - firsts).max()) + 1
        firsts, weights = np.minimum(firsts, axis.n - taps), np.zeros((axis.m, taps), np.float32)
        outputs = known.outputs
        weights[outputs, known.index - firsts[outputs]] = known.weight
        return line, DenseAxis(0, 0, False, taps, self.program.table(firsts), self.program.table(weights))


def _fixed_point(outputs: int, steps: int, channels: int, take: Callable[[int], int]) -> FixedPoint:
    """Make room for the tables. Chunks overlap by a filter's width, so each holds several such widths."""
    return FixedPoint(
        summary=take(8 * len(records.FixedPointSummary._fields)),
        loads=take(8 * outputs * (steps // 2 + 1)),
        chunks=take(8 * len(records.Chunk._fields) * (outputs // 4 + 2)),
        chunk_pairs=max(_CHUNK_BYTES // (channels * isa.current().vector_bytes), 3 * steps),
    )
