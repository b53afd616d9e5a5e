"""Plan one of the sampler's three verbs: tables, layouts and each thread's share.

Plans depend on shapes and the thread count alone, which is why results repeat bit for bit.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from subpixel.core import taps
from subpixel.core.taps import Sampler
from subpixel.cpu import memory, views, work
from subpixel.cpu.program import Program
from subpixel.ops.sample.cpu import bits, prefilter
from subpixel.ops.sample.cpu.records import (
    PLANE,
    TILE,
    Buffers,
    Counts,
    Geometry,
    Interleaving,
    Numbers,
    Pixels,
    Rows,
    Slabs,
    Slopes,
    Source,
    Traits,
)

TASK = 8 * TILE  # the most positions of a task that reads
_MANY = 8  # from this many channels on, vectors across them repay a copy of the image
_COPIED = 2**16  # pixels that a task interleaves, and the fewest bytes of a photograph that repay it
_LARGE = 2**29  # bytes of an image, below which offsets and indices fit 32 bits
_WINDOW_BYTES = 2 << 20


class Arrays(NamedTuple):
    image: Any  # (image, channel, ...)
    rows: Any  # (item, channel, position)
    positions: Any  # (item, component, position); a matrix as (item, row, column)
    slopes: Any = None  # like the positions; for a matrix (item, task, row·column) in float64


class Problem(NamedTuple):
    verb: str
    options: Sampler
    is_matrix: bool
    items: int
    threads: int
    neighbours: bool | None  # whether successive positions lie close together, if that is known
    unfiltered: bool = False  # whether a spline's image is its coefficients, margins included


def add_verb(program: Program, problem: Problem, arrays: Arrays) -> None:
    planner = _Planner(problem, program, arrays)
    planner.scatter() if problem.verb == "scatter" else planner.read()


def task_length(items: int, count: int, threads: int) -> int:
    return max(min(TASK, items * count // (4 * threads) // TILE * TILE), TILE)


class _Planner:
    def __init__(self, problem: Problem, program: Program, arrays: Arrays) -> None:
        self.problem, self.program, self.options = problem, program, problem.options
        options, (image, rows, positions, _) = problem.options, arrays
        self.rank, self.taps = image.ndim - 2, taps.TAPS[options.mode]
        if positions is None:
            listed = program.derived(lambda options: np.array(options.numbers, np.float64))
            shape = 1, len(options.numbers) // (self.rank + 1), self.rank + 1
            positions = memory.borrowed(listed, shape, views.FLOAT64)
        size = [n - 2 * options.margin * problem.unfiltered for n in image.shape[2:]]
        self.axes, self.slack = taps.axes(options, size), options.slack(size) * problem.is_matrix
        self.filters = options.is_filtered and not problem.unfiltered

        described = max(image.itemsize, rows.itemsize), image.dtype.kind in "biu" or rows.dtype.kind in "iu"
        given = 8 if positions.dtype.kind in "iu" else positions.itemsize
        self.precise = options.places_in_float64(size, *described, given)
        self.real: np.dtype = views.FLOAT64 if options.sums_in_float64(*described) else views.FLOAT32
        is_same = image.dtype.newbyteorder("=") == rows.dtype.newbyteorder("=")
        constants = functools.partial(_constants, self.real, problem.verb == "dot")
        if problem.verb == "gather" and options.copies and is_same:
            constants = functools.partial(bits.constants, image.dtype)
            image, rows, self.real = bits.carried(image), bits.carried(rows), constants(options).dtype
        self.constants = program.derived(constants) if options.fill else program.table(constants(options))
        self.arrays = arrays._replace(image=image, rows=rows, positions=positions)
        self.samples = problem.items * rows.shape[2] * self.taps**self.rank
        effort = 2 * self.samples * (1 + image.shape[1] // 4) + 12 * problem.items * rows.shape[2]
        self.workers = views.workers(problem.threads, effort + image.size // 4 * (problem.verb == "scatter"))
        self.own = work.Private()

    def is_dense_work(self, image: np.ndarray) -> bool:
        """Whether a change of layout pays."""
        is_few = self.taps**self.rank <= 4 and self.problem.verb != "scatter"
        if self.problem.neighbours and is_few:
            return False
        fewest = 2 if self.problem.neighbours is False and self.problem.verb != "scatter" else _MANY
        return image.shape[1] >= fewest and self.samples * image.shape[1] >= image.size

    def read(self) -> None:
        image, verb = self.arrays.image, self.problem.verb
        if self.filters:
            image = prefilter.coefficients(self.program, image, self.options, self.real, self.problem.threads)
        run = _run(image)
        if run == 1 and image.dtype == self.real and image.flags.c_contiguous and self.is_dense_work(image):
            if image.itemsize == 4 and image.shape[1] <= 3 and image.size >= _COPIED * len(image):
                copy = self.interleaved(image)
            else:
                copy = prefilter.taken(self.program, image.shape, self.real, channels_last=True)
                self.program.add(
                    views.copying(
                        self.program.flat(image), memory.address(copy), self.real, self.problem.threads
                    )
                )
            image, run = copy, _run(copy)
        elif image.itemsize == 1 and image.shape[1] == 3 and image.flags.c_contiguous:
            image = self.interleaved(image) if self.samples >= image.size >= _COPIED * len(image) else image
            run = _run(image)
        overrun = -(-(-self.taps * run * image.itemsize % 4) // (max(run, 1) * image.itemsize))
        strided = run == 1 and image.strides[-1] != image.itemsize
        geometry = self.geometry(image.strides[2:], image.shape[-1] if strided else overrun)
        sharing = self.problem.items // len(image)
        pixels = Pixels(
            memory.address(image), image.strides[0], image.strides[1], sharing, image.shape[1], run
        )
        rows = self.rows(run, image.shape[1], writes=verb == "gather")
        records: list[Any] = [geometry, pixels, rows, self.buffers(rows, run)]
        if verb == "dot":
            slopes, is_matrix = self.arrays.slopes, self.problem.is_matrix
            array = views.view(None if is_matrix else slopes, self.real, True)
            records.append(Slopes(array, memory.address(slopes) * is_matrix))
        self.program.note(f"Vectors run across {'positions' if run else 'channels'}.")
        self.launch(verb, self.tasks(rows), records, image.dtype, image.strides[2:])

    def interleaved(self, image: np.ndarray) -> np.ndarray:
        copy = prefilter.taken(self.program, image.shape, image.dtype, channels_last=True)
        addresses, pixels = (memory.address(image), memory.address(copy)), math.prod(image.shape[2:])
        job = Interleaving(*addresses, pixels, _COPIED // image.itemsize, image.shape[1], image.itemsize)
        name, tasks = f"{__package__}.kernels:interleave", len(image) * -(-job.pixels // job.share)
        self.program.add(work.prepare(name, views.FLOAT32, tasks, (job,), workers=self.workers))
        return copy

    def scatter(self) -> None:
        image = result = self.arrays.image
        if self.filters:
            shape = (*image.shape[:2], *[axis.n for axis in self.axes])
            image = prefilter.taken(self.program, shape, self.real, not result.flags.c_contiguous)
        (images, channels, n, *others), size = image.shape, self.real.itemsize
        planar, plane = image.flags.c_contiguous, math.prod(others)
        run = int(planar and not self.is_dense_work(image))
        in_place = image.dtype == self.real and bool(run) == planar
        parts = 1 if in_place and not planar else -(-channels // (_MANY if run else 32))
        share = -(-channels // parts)
        parts = -(-channels // share)

        jobs, workers = images * parts, self.workers
        wanted = 1 if jobs % workers == 0 or jobs >= 4 * workers else -(-2 * workers // jobs)
        count = min(max(wanted, 1 if in_place else min(n * plane * share * size // _WINDOW_BYTES, 4)), n)
        window = -(-n // count) * plane * size  # of one channel
        steps = [
            math.prod(image.shape[3 + axis :]) * size * (1 if run else share) for axis in range(self.rank)
        ]
        channel_step = size if not run else n * plane * size if in_place else window
        pixels = Pixels(
            memory.address(image) * in_place,
            image.strides[0],
            channel_step,
            self.problem.items // images,
            channels,
            run,
        )
        geometry, rows = self.geometry(steps, 0), self.rows(run, share, writes=False)
        own = self.buffers(rows, run)
        slabs = Slabs(
            array=views.view(self.program.flat(image), self.real, True),
            window=0,
            number=count,
            parts=parts,
            plane=plane,
            spans=self.program.take(16 * self.problem.items * -(-rows.length // rows.tile)),
            picks=self.own.take(16 * PLANE),
        )
        if count > 1:
            self.launch("survey", self.tasks(rows), [geometry, rows, own, slabs], self.real, steps)
        slabs = slabs._replace(window=self.own.take(0 if in_place else window * share))
        self.launch("scatter", jobs * count, [geometry, pixels, rows, own, slabs], self.real, steps)
        if self.filters:
            prefilter.transposed(self.program, image, result, self.options, self.real, self.problem.threads)

    def tasks(self, rows: Rows) -> int:
        return self.problem.items * -(-rows.length // (rows.tile * rows.tiles))

    def launch(self, name: str, tasks: int, records: Any, stored: np.dtype, steps: Sequence[int]) -> None:
        verb, derives = self.problem.verb, any(self.options.orders)
        span = sum(axis.n * max(abs(step), 1) for axis, step in zip(self.axes, steps, strict=True))
        is_rounded = stored.kind in "iu" and self.real == views.FLOAT32 and self.taps > 1  # so flat anyway
        may_round = self.options.is_grid and self.taps > 2  # as PyTorch's bicubic sum does, which is quicker
        traits = Traits(
            verb=verb,
            rank=self.rank,
            taps=self.taps,
            stored=views.stored_name(stored),
            precise=self.precise,
            large=span >= _LARGE,
            direct=self.taps == 1 and self.options.border in ("constant", "clamp") and not derives,
            level=verb == "gather" and not (derives or is_rounded or may_round),
        )
        options: dict[str, Any] = {"workers": self.workers, "private": self.own.size, "traits": traits}
        self.program.add(work.prepare(f"{__package__}.kernels:{name}", self.real, tasks, records, **options))

    def geometry(self, steps: Sequence[int], overrun: int) -> Geometry:
        """Plain positions keep ``overrun`` pixels away from the end of the last axis."""
        options, positions, numbers, counts, polynomials = self.options, self.arrays.positions, [], [], []
        for index, axis in enumerate(self.axes):
            end = axis.n - (overrun if index == self.rank - 1 else 0)
            low, high = (
                -axis.first - 0.49 * (self.taps % 2),
                end - axis.first - self.taps + 1 - 0.51 * (self.taps % 2),
            )
            unfolded = (0, axis.n - 1) if axis.fold.period else (low, high)
            plain = (
                max(low, axis.lowest, axis.floor, unfolded[0]),
                min(high, axis.highest, axis.ceiling, unfolded[1]),
            )
            if self.problem.verb != "dot" and not axis.order:  # only a slope differs at the lower end itself
                plain = math.nextafter(plain[0], -math.inf), plain[1]
            limits = axis.lowest, axis.highest, *axis.fold, axis.floor, axis.ceiling, *plain
            numbers.append(Numbers(axis.origin, axis.scale, axis.shift, *limits, self.slack))
            size = options.size[index] if options.size else 1
            counts.append(Counts(axis.n, steps[index], axis.order, axis.first, *axis.extension, size))
            orders = axis.order, axis.order + 1
            polynomials.append(
                [np.multiply(taps.polynomials(options.mode, order), axis.scale**order) for order in orders]
            )
        if self.problem.is_matrix:
            source = Source.AFFINE if positions.shape[1] == self.rank else Source.PROJECTIVE
        else:
            source = (
                Source.FLOW if options.verb == "warp" else Source.GRID if options.is_grid else Source.POINTS
            )
        below = sum(steps[:-2]) * (self.taps - 1) + steps[-2:][0] * (self.taps + 1)
        table = np.array(numbers, np.float64)
        return Geometry(
            numbers=self.program.derived(functools.partial(_with_origin, table))
            if options.origin
            else self.program.table(table),
            counts=self.program.table(np.array(counts, np.int64)),
            polynomials=self.program.table(np.array(polynomials, self.real)),
            constants=self.constants,
            source=source,
            fuses=taps.fuses_grid(self.rank, on_cpu=True),
            to_even=options.is_grid,
            drops_nan=options.drops_nan,
            positions=views.view(positions, views.FLOAT64 if self.precise else views.FLOAT32),
            sharing=self.problem.items // len(positions),
            below=below * (self.problem.neighbours is not False),
        )

    def rows(self, run: int, channels: int, writes: bool) -> Rows:
        array, problem = self.arrays.rows, self.problem
        block = min(channels, _MANY if run else 64)
        tile = TILE if self.taps * self.rank <= 8 and block <= 32 else TILE // 2
        return Rows(
            array=views.view(array, self.real, writes),
            sharing=problem.items // len(array),
            in_place=array.dtype == self.real
            and array.strides[2 if run else 1] == array.itemsize
            and min(array.strides) >= 0
            and array.flags.aligned,
            length=array.shape[2],
            tile=tile,
            tiles=task_length(problem.items, array.shape[2], problem.threads) // tile,
            block=block,
        )

    def buffers(self, rows: Rows, run: int) -> Buffers:
        take, planes, size = self.own.take, self.rank * PLANE, self.real.itemsize
        return Buffers(
            matrix=take(8 * (self.rank + 1) ** 2),
            given=take(8 * planes),
            positions=take(8 * planes),
            weights=take(2 * self.taps * planes * size),
            starts=take(8 * PLANE),
            offsets=take(8 * self.taps * planes),
            instead=take(PLANE * size),
            absent=take(4 * PLANE),
            lists=take(4 * PLANE),
            values=take(rows.block * (PLANE if run else rows.tile) * size),
            dots=take(planes * size),
        )


def _constants(real: np.dtype, finds_slopes: bool, options: Sampler) -> np.ndarray:
    """Return the value of a missing pixel, and the results at an outside position and at a NaN one."""
    with np.errstate(over="ignore"):
        return np.array([options.fill, 0.0 if finds_slopes else options.outside, math.nan], real)


def _with_origin(numbers: np.ndarray, options: Sampler) -> np.ndarray:
    table = numbers.copy()
    table[:, Numbers._fields.index("origin")] = options.origin
    return table


def _run(image: np.ndarray) -> int:
    """See ``Pixels.run``."""
    channels, size = image.shape[1], image.itemsize
    if channels == 1 or image.strides[1] != size:
        return 1
    return channels if channels <= 4 and image.strides[-1] == channels * size else 0
