"""Plan a warp by a diagonal matrix, as in a zoom or a shift. Each axis then has taps of its own."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from subpixel.core import cache, first_use, taps
from subpixel.core.program import assign, ceil_div
from subpixel.core.taps import Sampler
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import OPTIONS, Program
from subpixel.ops.sample.cpu import bits, prefilter
from subpixel.ops.sample.cpu.plan import as_reals, listed_matrix
from subpixel.ops.sample.cpu.records import AxisTaps, OuterAxis
from subpixel.ops.sample.cpu.separable_records import BLOCK, BLOCKS, Separable

_SAVING = 150_000  # nanoseconds that this way must save, since the tables for new numbers cost about as much
_RING_BYTES = 128 << 10
_LONGEST_ROW = 1 << 14  # values
_RUN = 1024  # channels, that make a row of a good length
_WIDE = 16  # channels that lie together, and fill vectors by themselves


class _Roles(NamedTuple):
    """The axes of (N, C, ...) that the kernels take for planes, rows and columns."""

    planes: int
    rows: int
    columns: int
    depth: int  # the channels, if they lie together within each column; and otherwise 1


def plan(
    program: Program,
    out: np.ndarray,
    image: np.ndarray,
    matrix: np.ndarray | None,
    options: Sampler,
    general: Callable[[Program], None],
) -> None:
    """Plan a warp by a matrix. ``general`` plans the kernel that serves a matrix which is not diagonal."""
    rank, out = image.ndim - 2, out.reshape(*out.shape[:2], *options.size)
    out, image = _with_short_runs(out, image)
    rows = len(options.numbers) // (rank + 1) if matrix is None else matrix.shape[1]
    is_one = matrix is None or (len(matrix) == 1 and matrix.dtype != memory.BFLOAT16)
    is_plain = options.like in ("", "raw", "scipy", "scipy_raw") and not any(options.orders)
    is_served = rows == rank and is_one and is_plain and math.isfinite(options.fill)
    if not (is_served and pays(out, image, options)):
        return general(program)
    if matrix is None:
        matrix = listed_matrix(program, options)

    def plan_for(branch: Program, is_diagonal: bool) -> None:
        if not is_diagonal:
            return general(branch)
        spoiled = _plan_by_axes(branch, out, image, matrix, options)
        if options.mode != "nearest":  # Only the general kernel leaves out a NaN whose weight is 0.
            branch.branch(
                np.ndarray.item, spoiled, lambda again, is_spoiled: general(again) if is_spoiled else None
            )

    program.branch(_is_diagonal, matrix, plan_for)


def _with_short_runs(out: np.ndarray, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """View one item whose many channels lie together as several items, so that rows fit the cache."""
    channels = out.shape[1]
    if channels > _RUN and len(out) == len(image) == 1 and out.strides[1] == out.itemsize:
        for run in range(_RUN, 4 * _WIDE, -1):
            if channels % run == 0:
                return out.reshape(-1, run, *out.shape[2:]), image.reshape(-1, run, *image.shape[2:])
    return out, image


def _is_diagonal(matrix: np.ndarray) -> bool:
    return all(
        math.isfinite(entry) if j in (i, len(row) - 1) else entry == 0
        for i, row in enumerate(matrix[0].tolist())
        for j, entry in enumerate(row)
    )


def _roles(out: np.ndarray, image: np.ndarray) -> _Roles | None:
    """Let the columns be the result's quickest axis, and the rows the image's quickest other one."""

    def quickest(array: np.ndarray, axes: list[int]) -> int:
        return min(axes, key=lambda axis: (array.shape[axis] == 1, abs(array.strides[axis]), -axis))

    spatial, channels, depth = [*range(2, out.ndim)], out.shape[1], 1
    columns = quickest(out, [1, *spatial])
    if columns == 1 and (channels < _WIDE or len(spatial) == 3):
        columns, depth = out.ndim - 1, channels
        if any(array.strides[-1] != channels * array.strides[1] for array in (out, image)):
            return None
    spare = [1, 0] if columns > 1 and depth == 1 else [0]
    left = [*[axis for axis in spatial if axis != columns], *spare][:2]
    if len(left) < 2:
        return None
    rows = quickest(image, left)
    return _Roles(left[left[0] == rows], rows, columns, depth)


def _has_columns_last(out: np.ndarray, image: np.ndarray, roles: _Roles) -> bool:
    """Say whether the result has fewer rows to transpose, and the input's rows can be read one at a time."""
    planes, rows, columns, _ = roles
    is_fewer = out.shape[planes] * out.shape[rows] < 0.8 * image.shape[planes] * image.shape[rows]
    return is_fewer and columns > 1 and abs(image.strides[columns]) < abs(image.strides[rows])


def pays(out: np.ndarray, image: np.ndarray, options: Sampler) -> bool:
    """Compare rough times in nanoseconds. The separable kernels read whole rows or planes."""
    if (roles := _roles(out, image)) is None or len(image) != len(out):
        return False
    count, planes = taps.TAPS[options.mode], roles.planes
    if max(image.shape[roles.columns], out.shape[roles.columns]) * roles.depth > _LONGEST_ROW:
        return False
    if sum(options.size) * count * 16 > max(out.size, image.size) or out.shape[roles.rows] < BLOCK // 2:
        return False  # the tables would be larger than the arrays, or the vectors mostly empty
    general = out.size * (1.5 / out.shape[1] + 0.3 * count ** len(options.size))
    if options.is_filtered:  # The prefilter reads all, but has less to do after an axis has shrunk.
        return general + max(image.size - out.size, 0) > _SAVING
    read: float = image.size * min(out.shape[planes] * count / image.shape[planes], 1)
    if _has_columns_last(out, image, roles):
        read *= min(out.shape[roles.rows] * count / image.shape[roles.rows], 1) / 2
    return general - 0.3 * (read + out.size) > _SAVING


def _plan_by_axes(
    program: Program, out: np.ndarray, image: np.ndarray, matrix: np.ndarray, options: Sampler
) -> np.ndarray:
    """Plan the tables, a spline's prefilter and the kernel. Return a flag for results that are not finite."""
    is_whole = image.dtype.kind in "biu" or out.dtype.kind in "iu"
    is_double = options.sums_in_float64(max(image.itemsize, out.itemsize), is_whole)
    real: np.dtype = views.FLOAT64 if is_double else views.FLOAT32
    held, count = functools.partial(as_reals, real), taps.TAPS[options.mode]
    if options.copies and image.dtype.newbyteorder("=") == out.dtype.newbyteorder("="):
        held = functools.partial(bits.carriers, image.dtype)
        image, out, real = bits.carried(image), bits.carried(out), views.real_type([image])

    spoiled = program.scratch((1,), np.dtype(np.int64))
    pixels, weights = (program.scratch((sum(options.size), count), kind) for kind in (spoiled.dtype, real))
    program.note("The matrix is diagonal, so the axes are resampled one after the other.")
    program.call(_write_taps, pixels, weights, matrix, image.shape[2:], OPTIONS)
    program.call(assign, spoiled, 0)
    left = {}
    for axis, size in enumerate(options.size, 2):
        first, n = sum(options.size[: axis - 2]), image.shape[axis] + 2 * options.margin
        left[axis] = AxisTaps(memory.address(pixels[first:]), memory.address(weights[first:]), count, n, size)
    if options.is_filtered:
        early = {axis: left.pop(axis) for axis in [*left] if out.shape[axis] <= image.shape[axis]}
        image = prefilter.coefficients(program, image, options, real, early)
    fill = program.derived(lambda options: held([options.fill]))
    program.add(_launch(program, out, image, left, real, options, fill, spoiled))
    return spoiled


def _launch(
    program: Program,
    out: np.ndarray,
    image: np.ndarray,
    resampled: Mapping[int, AxisTaps],
    real: np.dtype,
    options: Sampler,
    fill: int,
    spoiled: np.ndarray,
) -> work.Launch:
    """Prepare the kernel that blends the ``resampled`` axes, and copies the others."""
    roles, count = _roles(out, image), taps.TAPS[options.mode] if resampled else 1
    assert roles is not None

    def axis_taps(axis: int) -> AxisTaps:
        n = out.shape[axis]
        same = program.table(np.arange(n, dtype=np.int64))
        return resampled.get(axis) or AxisTaps(same, same, int(axis != roles.columns), n, n)

    def view(array: np.ndarray, writes: bool) -> views.View:
        plane, row, column = (array.strides[axis] for axis in roles[:3])
        return views.view(array, real, writes)._replace(image=plane, channel=row, pixel=column // roles.depth)

    planes, rows, columns = map(axis_taps, roles[:3])
    others = [axis for axis in (0, 1) if axis not in roles[:3] and (axis == 0 or roles.depth == 1)]
    outer = [OuterAxis(out.shape[axis], image.strides[axis], out.strides[axis]) for axis in others]
    volumes = math.prod(axis.length for axis in outer)
    workers = views.workers(threads.count(), max(out.size, image.size // 4))
    length, size, own = columns.size * roles.depth, real.itemsize, work.Private()
    is_last = columns.taps > 0 and _has_columns_last(out, image, roles)
    line_step = memory.unaliased(columns.n * roles.depth)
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
        fill=fill,
        checks=options.mode != "nearest",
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
    return work.prepare(
        name, real, tasks, (job,), workers=workers, private=own.size, zeroed=zeroed, traits=count
    )


def _shares(planes: AxisTaps, rows: AxisTaps, row_bytes: int, tasks: int) -> tuple[int, int]:
    """Return the rows and the planes of a task, such that a volume has at least so many tasks if it can."""
    bands = ceil_div(rows.size, max(_RING_BYTES // (planes.taps * row_bytes), BLOCK))
    runs = min(ceil_div(tasks, bands), ceil_div(planes.size, 4 * planes.taps - 3))
    bands = max(bands, min(ceil_div(tasks, runs), ceil_div(rows.size, BLOCK)))
    return ceil_div(rows.size, bands), ceil_div(planes.size, runs)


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
