"""Plan a warp by a diagonal matrix, as in a zoom or a shift. Each axis then has taps of its own."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from subpixel.core import cache, first_use, taps
from subpixel.core.program import assign, ceil_div
from subpixel.core.taps import Sampler
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import OPTIONS, Program
from subpixel.ops.sample.cpu import bits, prefilter
from subpixel.ops.sample.cpu.records import OuterAxis
from subpixel.ops.sample.cpu.separable_records import BLOCK, BLOCKS, AxisTaps, Separable

SAVING = 150_000  # nanoseconds that this way must save, since the tables for new numbers cost about as much
_RING_BYTES = 256 << 10
_LONGEST_ROW = 1 << 14  # values
_WIDE = 16  # channels that lie together, and fill a vector by themselves

# Plans the general kernel on an image, given whether that is the spline's coefficients.
General = Callable[[Program, np.ndarray, bool], None]


class Roles(NamedTuple):
    """The axes of (N, C, ...) that the kernel takes for planes, rows and columns."""

    planes: int
    rows: int
    columns: int
    depth: int  # the channels, if they lie together within each column; and otherwise 1


def plan(
    program: Program, out: np.ndarray, image: np.ndarray, matrix: np.ndarray | None, options: Sampler,
    general: General,
) -> None:  # fmt: skip
    """Plan a warp by a matrix. A large one looks whether the matrix is diagonal."""
    rank, out = image.ndim - 2, out.reshape(*out.shape[:2], *options.size)
    rows = len(options.numbers) // (rank + 1) if matrix is None else matrix.shape[1]
    is_one = matrix is None or (len(matrix) == 1 and matrix.dtype != memory.BFLOAT16)
    is_plain = math.isfinite(options.fill) and not any(options.orders)
    if not (rows == rank and is_one and is_plain and _pays(out, image, options)):
        return general(program, image, False)
    if matrix is None:
        listed = program.derived(lambda options: np.array(options.numbers, np.float64))
        matrix = memory.borrowed(listed, (1, rank, rank + 1), views.FLOAT64)

    def plan_for(branch: Program, is_diagonal: bool) -> None:
        if is_diagonal:
            _plan_by_axes(branch, out, image, matrix, options, general)
        else:
            general(branch, image, False)

    program.branch(_is_diagonal, matrix, plan_for)


def _is_diagonal(matrix: np.ndarray) -> bool:
    return all(
        math.isfinite(entry) if j in (i, len(row) - 1) else entry == 0
        for i, row in enumerate(matrix[0].tolist())
        for j, entry in enumerate(row)
    )


def _roles(out: np.ndarray, image: np.ndarray) -> Roles | None:
    """Let the columns be the result's quickest axis, and the rows the image's quickest other one."""

    def quickest(array: np.ndarray, axes: list[int]) -> int:
        return min(axes, key=lambda axis: (array.shape[axis] == 1, abs(array.strides[axis]), -axis))

    spatial, channels, depth = [*range(2, out.ndim)], out.shape[1], 1
    columns = quickest(out, [1, *spatial])
    if columns == 1 and (channels < _WIDE or len(spatial) == 3):
        columns = quickest(out, spatial)
        if any(array.strides[columns] != channels * array.strides[1] for array in (out, image)):
            return None
        depth = channels
    left = [axis for axis in spatial if axis != columns]
    spare = [axis for axis in (1, 0) if axis != columns and (axis == 0 or depth == 1)]
    if len(left := [*left, *spare][:2]) < 2:
        return None
    rows = quickest(image, left)
    return Roles(left[left[0] == rows], rows, columns, depth)


def _has_columns_last(out: np.ndarray, image: np.ndarray, roles: Roles) -> bool:
    """Whether the result has fewer rows to transpose, and the input's rows can be read one at a time."""
    planes, rows, columns, _ = roles
    is_fewer = out.shape[planes] * out.shape[rows] < 0.8 * image.shape[planes] * image.shape[rows]
    return is_fewer and columns > 1 and abs(image.strides[columns]) < abs(image.strides[rows])


def _pays(out: np.ndarray, image: np.ndarray, options: Sampler) -> bool:
    """Compare rough times in nanoseconds. The separable kernels read whole rows or planes."""
    if (roles := _roles(out, image)) is None or len(image) != len(out):
        return False
    count, planes = taps.TAPS[options.mode], roles.planes
    if max(image.shape[roles.columns], out.shape[roles.columns]) * roles.depth > _LONGEST_ROW:
        return False
    if sum(options.size) * count * 16 > out.size or out.shape[roles.rows] < BLOCK // 2:
        return False  # the tables would be larger than the result, or the vectors mostly empty
    read = image.size * min(out.shape[planes] * count / image.shape[planes], 1)
    if _has_columns_last(out, image, roles):
        read *= min(out.shape[roles.rows] * count / image.shape[roles.rows], 1) / 2
    separable = 0.3 * read + 0.3 * out.size
    general = out.size * (1.5 / out.shape[1] + 0.3 * count ** len(options.size))
    return general - separable > SAVING


def _plan_by_axes(
    program: Program,
    out: np.ndarray,
    input: np.ndarray,
    matrix: np.ndarray,
    options: Sampler,
    general: General,
) -> None:
    is_whole = input.dtype.kind in "biu" or out.dtype.kind in "iu"
    is_double = options.sums_in_float64(max(input.itemsize, out.itemsize), is_whole)
    real: np.dtype = views.FLOAT64 if is_double else views.FLOAT32
    image, fill = input, functools.partial(_fill, real)
    if options.is_filtered:
        image = prefilter.coefficients(program, input, options, real)
    elif options.copies and input.dtype.newbyteorder("=") == out.dtype.newbyteorder("="):
        fill = functools.partial(bits.constants, input.dtype)
        image, out, real = bits.carried(input), bits.carried(out), fill(options).dtype
    if (roles := _roles(out, image)) is None:
        return general(program, image, options.is_filtered)

    count, spoiled = taps.TAPS[options.mode], program.scratch((1,), np.dtype(np.int64))
    pixels, weights = (program.scratch((sum(options.size), count), kind) for kind in (spoiled.dtype, real))
    program.call(_write_taps, pixels, weights, matrix, input.shape[2:], OPTIONS)
    program.call(assign, spoiled, 0)

    def axis_taps(axis: int) -> AxisTaps:
        n, size = image.shape[axis], out.shape[axis]
        if axis < 2:
            same = program.table(np.arange(n, dtype=np.int64))
            return AxisTaps(same, same, taps=int(axis != roles.columns), n=n, size=size)
        first = sum(options.size[: axis - 2])
        return AxisTaps(memory.address(pixels[first:]), memory.address(weights[first:]), count, n, size)

    def view(array: np.ndarray, writes: bool) -> views.View:
        steps = [array.strides[axis] for axis in roles[:3]]
        return views.View(*views.view(array, real, writes)[:2], *steps[:2], steps[2] // roles.depth)

    planes, rows, columns = map(axis_taps, roles[:3])
    others = [axis for axis in (0, 1) if axis not in roles[:3] and (axis == 0 or roles.depth == 1)]
    outer = [OuterAxis(out.shape[axis], image.strides[axis], out.strides[axis]) for axis in others]
    volumes, workers = (
        math.prod(axis.length for axis in outer),
        views.workers(threads.count(), max(out.size, image.size // 4)),
    )
    length, size, is_last = columns.size * roles.depth, real.itemsize, _has_columns_last(out, image, roles)
    line_step, own = memory.unaliased(columns.n * roles.depth), work.Private()
    step = line_step if is_last else memory.unaliased(length)
    band, run = _shares(planes, rows, step * size, ceil_div(4 * workers, volumes) if workers > 1 else 1)
    slot, direct = (step, image) if is_last else (band * step, out)
    tile = BLOCK * roles.depth * size * (columns.taps > 0)  # bytes of a column
    given = own.take((columns.n + 1) * tile)
    ring = own.take((rows if is_last else planes).taps * slot * size)
    blocks = own.take((count if is_last else BLOCKS * BLOCK) * step * size)
    zeroed = own.size  # Lanes that hold no pixel must not hold subnormal numbers, which are slow.
    job = Separable(
        source=view(image, False),
        target=view(out, True),
        outer=program.table(np.array(outer, np.int64)),
        outer_axes=len(outer),
        planes=planes,
        rows=rows,
        columns=columns,
        depth=roles.depth,
        length=length,
        line_step=line_step,
        step=step,
        slot=slot,
        band=band,
        bands=ceil_div(rows.size, band),
        run=run,
        runs=ceil_div(planes.size, run),
        in_place=direct.dtype == real and view(direct, not is_last).pixel == size,
        real_mover=views.real_mover(real),
        fill=program.derived(fill),
        spoiled=memory.address(spoiled),
        given=given,
        blended=own.take(columns.size * tile),
        lines=own.take(max(BLOCK * line_step, length) * size),
        blocks=blocks,
        ring=ring,
        fill_row=own.take(step * size),
        held_blocks=own.take(8 * max(count, BLOCKS)),
        held_slots=own.take(8 * max(count, BLOCKS)),
        row_starts=own.take(8 * count),
        plane_starts=own.take(8 * count),
    )
    name = f"{__package__}.separable:{'columns_last' if is_last else 'columns_first'}"
    tasks = volumes * job.runs * job.bands
    program.note("The matrix is diagonal, so the axes are resampled one after the other.")
    program.add(
        work.prepare(
            name, real, tasks, (job,), workers=workers, private=own.size, zeroed=zeroed, traits=count
        )
    )

    def mend(branch: Program, is_spoiled: bool) -> None:
        """Only the general kernel leaves out a NaN or an infinity whose weight is 0."""
        if is_spoiled:
            general(branch, image, options.is_filtered)

    if count > 1:
        program.branch(np.ndarray.item, spoiled, mend)


def _shares(planes: AxisTaps, rows: AxisTaps, row_bytes: int, tasks: int) -> tuple[int, int]:
    """Return the rows and the planes of a task, such that a volume has at least so many tasks if it can."""
    bands = ceil_div(rows.size, max(_RING_BYTES // (planes.taps * row_bytes), BLOCK))
    runs = min(ceil_div(tasks, bands), ceil_div(planes.size, 4 * planes.taps - 3))
    bands = max(bands, min(ceil_div(tasks, runs), ceil_div(rows.size, BLOCK)))
    return ceil_div(rows.size, bands), ceil_div(planes.size, runs)


@np.errstate(over="ignore")
def _fill(real: np.dtype, options: Sampler) -> np.ndarray:
    return np.array([options.fill], real)


def _write_taps(
    pixels: np.ndarray, weights: np.ndarray, matrix: np.ndarray, size: tuple[int, ...], options: Sampler
) -> None:
    """Fill the tables with the taps of every axis, one axis after the other."""
    bare = options._replace(fill=0.0, numbers=tuple(matrix.ravel().tolist()))
    pixels[...], weights[...] = _taps(bare, size)


@cache.cached
@np.errstate(all="ignore")
def _taps(options: Sampler, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Find the pixels and weights by the reference's own steps. A tap that has no pixel reads the fill."""
    reference, rank = first_use.module("subpixel.ops.sample.reference"), len(size)
    matrix, pixels, weights = np.reshape(options.numbers, (rank, rank + 1)), [], []
    for axis, rule in enumerate(taps.axes(options, size)):
        index = np.arange(options.size[axis], dtype=np.float64) + (options.origin or [0.0] * rank)[axis]
        position = matrix[axis, rank] + index[:, None] * matrix[axis, axis]
        whole = position.round()
        position = np.where(abs(position - whole) <= options.slack(size), whole, position)
        found = reference.axis_taps(position, None, rule, options)
        pixels.append(np.where(found.exists & found.inside, found.pixel, rule.n))
        weights.append(found.weight)
    return np.concatenate(pixels), np.concatenate(weights)
