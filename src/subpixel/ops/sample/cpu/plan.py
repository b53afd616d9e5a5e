"""Plan one of the sampler's three kernels: tables, layouts and each thread's share.

Plans depend on shapes and the thread count alone, which is why results repeat bit for bit.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from subpixel.core import taps
from subpixel.core.program import ceil_div
from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.sample import probes
from subpixel.ops.sample.cpu import bits, prefilter, records
from subpixel.ops.sample.cpu.records import PLANE, TILE, Geometry, Numbers, Pixels, Samples, Source

TASK = 8 * TILE  # the most positions of a task that reads
_MANY = 8  # from this many channels on, vectors across them repay a copy of the image
_COPIED = 2**16  # pixels that a task interleaves, and the fewest bytes of a photograph that repay it
_LARGE = 2**29  # bytes of an image, below which offsets and indices fit 32 bits
_WINDOW_BYTES = 2 << 20


class Arrays(NamedTuple):
    image: np.ndarray  # (image, channel, ...)
    samples: np.ndarray  # (item, channel, position)
    positions: Array  # (item, component, position); a matrix as (item, row, column)
    flow: Array = None  # one that goes with a matrix
    slopes: Array = None  # like the positions or that flow
    sums: Array = None  # of a matrix's slopes: (item, task, row·column) in float64


class Problem(NamedTuple):
    """What decides a plan, besides the layouts of the arrays."""

    kernel: str  # "gather", "dot" or "scatter"
    options: Sampler
    is_matrix: bool
    items: int
    neighbours: bool | None  # whether successive positions lie close together, if that is known
    unfiltered: bool = False  # whether a spline's image is its coefficients, margins included


def add_launches(program: Program, problem: Problem, arrays: Arrays) -> None:
    planner = Planner(problem, program, arrays)
    planner.scatter() if problem.kernel == "scatter" else planner.read()


def listed_matrix(program: Program, options: Sampler) -> np.ndarray:
    """Return a stand-in for the matrix that each call lists in its options, as (1, row, column)."""
    columns = len(options.orders) + 1
    listed = program.derived(lambda options: np.array(options.numbers, np.float64))
    return memory.borrowed(listed, (1, len(options.numbers) // columns, columns), views.FLOAT64)


def task_length(items: int, count: int) -> int:
    return max(min(TASK, items * count // (4 * threads.count()) // TILE * TILE), TILE)


class Planner:
    """Adds the launches of one kernel to a program, with any copy or prefilter that it needs."""

    def __init__(self, problem: Problem, program: Program, arrays: Arrays) -> None:
        self.problem, self.program, self.options = problem, program, problem.options
        options, (image, samples, positions, *_) = problem.options, arrays
        self.rank, self.taps = image.ndim - 2, taps.TAPS[options.mode]
        if positions is None:
            positions = listed_matrix(program, options)
        self.size = size = [n - 2 * options.margin * problem.unfiltered for n in image.shape[2:]]
        self.axes, self.slack = taps.axes(options, size), options.slack(size) * problem.is_matrix
        self.filters = options.is_filtered and not problem.unfiltered

        is_whole = image.dtype.kind in "biu" or samples.dtype.kind in "iu"
        described = max(image.itemsize, samples.itemsize), is_whole
        given = 8 if positions.dtype.kind in "iu" else positions.itemsize
        self.float64_positions = options.places_in_float64(size, *described, given)
        self.real: np.dtype = views.FLOAT64 if options.sums_in_float64(*described) else views.FLOAT32
        is_same = image.dtype.newbyteorder("=") == samples.dtype.newbyteorder("=")
        held, self.is_unsigned = functools.partial(as_reals, self.real), image.dtype.kind in "bu"
        if problem.kernel == "gather" and options.picks and is_same:
            held = functools.partial(bits.carriers, image.dtype)
            image, samples = bits.carried(image), bits.carried(samples)
            self.real = views.real_type([image])
        self.constants_of = functools.partial(constants_of, held, problem.kernel == "dot")
        self.constants = constants(program, options, self.constants_of)
        self.by_positions = options.votes or options.antialiases  # these have no vectors across channels
        self.arrays = arrays._replace(image=image, samples=samples, positions=positions)
        self.tap_count = problem.items * samples.shape[2] * self.taps**self.rank
        self.workers = views.workers(threads.count(), self.effort(image, problem.items * samples.shape[2]))
        self.own = work.Private()

    def effort(self, image: np.ndarray, positions: int) -> int:
        """Estimate the vector operations for so many positions."""
        effort = positions * (2 * self.taps**self.rank * (1 + image.shape[1] // 4) + 12)
        effort += image.size // 4 * (self.problem.kernel == "scatter")
        return max(9 * effort, 32 * image.size) if self.options.antialiases else effort

    def is_dense_work(self, image: np.ndarray) -> bool:
        """Say whether a change of layout pays."""
        is_few = self.taps**self.rank <= 4 and self.problem.kernel != "scatter"
        if self.by_positions or (self.problem.neighbours and is_few):
            return False
        fewest = 2 if self.problem.neighbours is False and self.problem.kernel != "scatter" else _MANY
        return image.shape[1] >= fewest and self.tap_count * image.shape[1] >= image.size

    def read(self) -> None:
        image, kernel = self.arrays.image, self.problem.kernel
        if self.filters:
            image = prefilter.coefficients(self.program, image, self.options, self.real)
        together = 1 if self.options.votes else max(_interleaving(image), self.by_positions)
        is_planar = together == 1 and image.flags.c_contiguous
        is_rgb = image.itemsize == 1 and image.shape[1] == 3 and image.flags.c_contiguous
        if is_planar and image.dtype == self.real and self.is_dense_work(image):
            if image.itemsize == 4 and image.shape[1] <= 3 and image.size >= _COPIED * len(image):
                copy = self.interleaved(image)
            else:
                copy = prefilter.taken(self.program, image.shape, self.real, channels_last=True)
                flat = self.program.flat(image)
                self.program.add(views.copying(flat, memory.address(copy), self.real, threads.count()))
            image, together = copy, _interleaving(copy)
        elif is_rgb and not self.options.votes:
            image = self.interleaved(image) if self.tap_count >= image.size >= _COPIED * len(image) else image
            together = _interleaving(image)
        overrun = ceil_div(-self.taps * together * image.itemsize % 4, max(together, 1) * image.itemsize)
        strided = together == 1 and image.strides[-1] != image.itemsize and not self.options.votes
        geometry = self.geometry(image.strides[2:], image.shape[-1] if strided else overrun)
        pixels = Pixels(
            memory.address(image), item_step=image.strides[0], channel_step=image.strides[1],
            sharing=self.problem.items // len(image), channels=image.shape[1], interleaved=together,
        )  # fmt: skip
        samples = self.samples(together, image.shape[1], writes=kernel == "gather")
        arguments: list[object] = [geometry, pixels, samples, self.buffers(samples, together)]
        if kernel == "dot":
            sums = 0 if self.arrays.sums is None else memory.address(self.arrays.sums)
            arguments.append(records.Slopes(views.view(self.arrays.slopes, self.real, True), sums))
        self.program.note(f"Vectors run across {'positions' if together else 'channels'}.")
        self.launch(kernel, self.tasks(samples), arguments, image.dtype, image.strides[2:])

    def interleaved(self, image: np.ndarray) -> np.ndarray:
        copy = prefilter.taken(self.program, image.shape, image.dtype, channels_last=True)
        job = records.Interleaving(
            source=memory.address(image), target=memory.address(copy), pixels=math.prod(image.shape[2:]),
            share=_COPIED // image.itemsize, channels=image.shape[1], itemsize=image.itemsize,
        )  # fmt: skip
        name, tasks = f"{__package__}.kernels:interleave", len(image) * ceil_div(job.pixels, job.share)
        self.program.add(work.prepare(name, views.FLOAT32, tasks, (job,), workers=self.workers))
        return copy

    def scatter(self) -> None:
        image = result = self.arrays.image
        if self.filters:
            shape = (*image.shape[:2], *[axis.n for axis in self.axes])
            image = prefilter.taken(self.program, shape, self.real, not result.flags.c_contiguous)
        (images, channels, n, *others), size = image.shape, self.real.itemsize
        planar, plane = image.flags.c_contiguous, math.prod(others)
        together = int(self.by_positions or (planar and not self.is_dense_work(image)))
        in_place = image.dtype == self.real and bool(together) == planar
        parts = 1 if in_place and not planar else ceil_div(channels, _MANY if together else 32)
        share = ceil_div(channels, parts)
        parts = ceil_div(channels, share)

        jobs, workers = images * parts, self.workers
        wanted = 1 if jobs % workers == 0 or jobs >= 4 * workers else ceil_div(2 * workers, jobs)
        count = min(max(wanted, 1 if in_place else min(n * plane * share * size // _WINDOW_BYTES, 4)), n)
        count = 1 if self.options.antialiases else count
        window = ceil_div(n, count) * plane * size  # of one channel
        pixel_step = size if together else size * share
        steps = [math.prod(image.shape[3 + axis :]) * pixel_step for axis in range(self.rank)]
        channel_step = size if not together else n * plane * size if in_place else window
        pixels = Pixels(
            memory.address(image) * in_place, item_step=image.strides[0], channel_step=channel_step,
            sharing=self.problem.items // images, channels=channels, interleaved=together,
        )  # fmt: skip
        geometry, samples = self.geometry(steps, 0), self.samples(together, share, writes=False)
        own = self.buffers(samples, together)
        slabs = records.Slabs(
            array=views.view(self.program.flat(image), self.real, True),
            window=0,
            number=count,
            parts=parts,
            plane=plane,
            extents=self.program.take(16 * self.problem.items * ceil_div(samples.length, samples.tile)),
            picks=self.own.take(16 * PLANE),
        )
        if count > 1:
            self.launch("survey", self.tasks(samples), [geometry, samples, own, slabs], self.real, steps)
        slabs = slabs._replace(window=self.own.take(0 if in_place else window * share))
        self.launch("scatter", jobs * count, [geometry, pixels, samples, own, slabs], self.real, steps)
        if self.filters:
            prefilter.transposed(self.program, image, result, self.options)

    def tasks(self, samples: Samples) -> int:
        return self.problem.items * ceil_div(samples.length, samples.tile * samples.tiles)

    def launch(
        self, name: str, tasks: int, arguments: Sequence[object], stored: np.dtype, steps: Sequence[int]
    ) -> None:
        name, traits, size = f"{__package__}.kernels:{name}", self.traits(stored, steps), self.own.size
        self.program.add(
            work.prepare(name, self.real, tasks, arguments, workers=self.workers, private=size, traits=traits)
        )

    def traits(self, stored: np.dtype, steps: Sequence[int]) -> records.Traits:
        kernel, derives = self.problem.kernel, any(self.options.orders)
        span = sum(axis.n * max(abs(step), 1) for axis, step in zip(self.axes, steps, strict=True))
        is_rounded = stored.kind in "iu" and self.real == views.FLOAT32 and self.taps > 1  # so flat anyway
        may_round = self.options.is_grid and self.taps > 2  # as PyTorch's bicubic sum does, which is quicker
        return records.Traits(
            kernel=kernel,
            rank=self.rank,
            taps=self.taps,
            stored=views.stored_name(stored),
            float64_positions=self.float64_positions,
            wide_offsets=span >= _LARGE,
            unweighted=self.taps == 1 and self.options.border in ("constant", "clamp") and not derives,
            keeps_flat=kernel == "gather" and not (derives or is_rounded or may_round),
            adds_flow=self.arrays.flow is not None,
            has_fills=self.options.has_fills and kernel != "scatter",
            votes=self.options.votes,
            antialiases=self.options.antialiases,
        )

    def numbers(self, axis: taps.AxisRule, end: int) -> Numbers:
        """Describe an axis, on which the taps of interior positions stop short of pixel ``end``."""
        low = -axis.first - 0.49 * (self.taps % 2)
        high = end - axis.first - self.taps + 1 - 0.51 * (self.taps % 2)
        if axis.fold.period:
            low, high = max(low, 0), min(high, axis.n - 1)
        low, high = max(low, axis.lowest, axis.floor), min(high, axis.highest, axis.ceiling)
        if self.problem.kernel != "dot" and not axis.order:  # only a slope differs at the lower end itself
            low = math.nextafter(low, -math.inf)
        given = axis._asdict() | axis.fold._asdict() | {"interior_from": low, "interior_to": high}
        return Numbers._make({**given, "slack": self.slack}[name] for name in Numbers._fields)

    def geometry(self, steps: Sequence[int], overrun: int) -> Geometry:
        """Build the axes' tables. A load may run ``overrun`` pixels past its taps on the last axis."""
        options, positions, numbers, polynomials = self.options, self.arrays.positions, [], []
        for index, axis in enumerate(self.axes):
            numbers.append(self.numbers(axis, axis.n - overrun * (index == self.rank - 1)))
            orders = axis.order, axis.order + 1
            terms = [np.multiply(taps.polynomials(options.mode, n), axis.scale**n) for n in orders]
            polynomials.append(terms)
        source = Source.FLOW if options.verb == "warp" else Source.GRID if options.is_grid else Source.POINTS
        if self.problem.is_matrix:
            source = Source.AFFINE if positions.shape[1] == self.rank else Source.PROJECTIVE
        with_origin = functools.partial(_with_origin, table := np.array(numbers, np.float64))
        flow, kind = self.arrays.flow, views.FLOAT64 if self.float64_positions else views.FLOAT32
        return Geometry(
            numbers=self.program.derived(with_origin) if options.start else self.program.table(table),
            counts=self.program.table(np.array(counts(self.axes, steps, self.size, options), np.int64)),
            polynomials=self.program.table(np.array(polynomials, self.real)),
            constants=self.constants,
            source=source,
            fuses=taps.fuses_grid(self.rank, on_cpu=True),
            to_even=options.is_grid,
            drops_nan=options.drops_nan,
            positions=views.view(positions, kind),
            sharing=self.problem.items // len(positions),
            below=self.below(steps) * (self.problem.neighbours is not False),
            flow=views.view(flow, kind),
            flow_sharing=1 if flow is None else self.problem.items // len(flow),
            label_bias=-(2 ** (8 * self.real.itemsize - 1)) * self.is_unsigned,
        )

    def below(self, steps: Sequence[int]) -> int:
        return sum(steps[:-2]) * (self.taps - 1) + steps[-2:][0] * (self.taps + 1)

    def samples(self, together: int, channels: int, writes: bool) -> Samples:
        array, problem = self.arrays.samples, self.problem
        block = min(channels, _MANY if together else 64)
        tile = TILE if self.taps * self.rank <= 8 and block <= 32 else TILE // 2
        return Samples(
            array=views.view(array, self.real, writes),
            sharing=problem.items // len(array),
            in_place=array.dtype == self.real
            and array.strides[2 if together else 1] == array.itemsize
            and min(array.strides) >= 0
            and array.flags.aligned,
            length=array.shape[2],
            tile=tile,
            tiles=task_length(problem.items, array.shape[2]) // tile,
            block=block,
        )

    def buffers(self, samples: Samples, together: int) -> records.Buffers:
        take, planes, size = self.own.take, self.rank * PLANE, self.real.itemsize
        probed = PLANE * self.options.antialiases
        return records.Buffers(
            matrix=take(8 * (self.rank + 1) ** 2),
            given=take(8 * planes),
            positions=take(8 * planes),
            weights=take(2 * self.taps * planes * size),
            starts=take(8 * PLANE),
            offsets=take(8 * self.taps * planes),
            substitutes=take(PLANE * size),
            absent=take(4 * PLANE),
            lists=take(4 * PLANE),
            values=take(samples.block * (PLANE if together else samples.tile) * size),
            dots=take(planes * size),
            footprints=take(8 * self.rank * (self.rank + 3) * probed),
            shares=take((self.rank + 2) * probed * size),
            sums=take(max(2 * samples.block, self.rank) * probed * size),
        )


def counts(
    axes: Sequence[taps.AxisRule], steps: Sequence[int], size: Sequence[int], options: Sampler
) -> list[records.Counts]:
    """Return the rows of ``Geometry.counts``, for an image of this ``size`` without its margins."""
    rows = []
    for axis, step, length in zip(axes, steps, options.size or [1] * len(axes), strict=True):
        widest = probes.widest(size, length) if options.antialiases else 1
        rows.append(records.Counts(axis.n, step, axis.order, axis.first, *axis.extension, length, widest))
    return rows


def constants(program: Program, options: Sampler, build: Callable[[Sampler], np.ndarray]) -> int:
    """Return the address of a table that depends only on the fills."""
    return program.derived(build) if options.fill or options.has_fills else program.table(build(options))


def constants_of(
    held: Callable[[Sequence[float]], np.ndarray], finds_slopes: bool, options: Sampler
) -> np.ndarray:
    """Return ``Geometry.constants``. ``held`` turns numbers into the kernel's reals."""
    table = held([options.fill, 0.0 if finds_slopes else options.outside, math.nan, *options.fills])
    if options.has_fills and not (finds_slopes or any(options.orders)):
        table[records.Constant.OUTSIDE] = records.OWN_FILL
    return table


def as_reals(real: np.dtype, numbers: Sequence[float]) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.array(numbers, real)


def _with_origin(numbers: np.ndarray, options: Sampler) -> np.ndarray:
    table = numbers.copy()
    table[:, Numbers._fields.index("origin")] = options.origin
    return table


def _interleaving(image: np.ndarray) -> int:
    """Return ``Pixels.interleaved``."""
    channels, size = image.shape[1], image.itemsize
    if channels == 1 or image.strides[1] != size:
        return 1
    return channels if channels <= 4 and image.strides[-1] == channels * size else 0
