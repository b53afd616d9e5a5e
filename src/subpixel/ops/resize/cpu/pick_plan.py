"""Plan the passes of nearest resizing, which only copy pixels."""

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import isa, memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.resize.cpu.plan import PlanePass, shuffling
from subpixel.ops.resize.cpu.records import DOUBLED_SIZES, Band, Picking, Placing, Shuffles
from subpixel.ops.resize.tables import AxisTaps


def picking(program: Program, target: np.ndarray, source: np.ndarray, step: PlanePass) -> None:
    """Plan a pass in which each output copies one input."""
    (_, source_columns, rows, columns), item, outer = step.sizes, step.inner * source.itemsize, step.outer
    column_picks, shuffles, plane = _picked(step.columns), Shuffles(), source.strides[0]
    if isinstance(step.rows, int):  # each row is then a plane of its own
        outer, rows, plane = rows, 1, source.strides[1]
    doubles = item in DOUBLED_SIZES and columns * item >= 96 and columns == 2 * source_columns
    doubles = doubles and np.array_equal(column_picks, np.arange(columns) // 2)
    if isinstance(step.columns, int):
        item, source_columns, columns = item * columns, 1, 1
    elif item in (1, 2, 4) and not doubles:
        whole = Band(*np.array([[0], [columns], [0], [source_columns]]))
        shuffles = shuffling(program, step.columns, whole, views.FLOAT32)
    job = Picking(
        source=memory.address(source), source_plane=plane, source_row=source.strides[1],
        target=memory.address(target), shuffles=shuffles, doubles=doubles, is_zen=isa.current().is_zen,
        rows=program.table(_picked(step.rows)), columns=program.table(column_picks),
        target_rows=rows, target_columns=columns, pixel_bytes=item, total_rows=outer * rows,
        inner_columns=int(np.argmax(np.append(column_picks[: columns - 1] == source_columns - 1, True))),
        task_rows=4 * max(min((32 << 10) // (columns * item), outer * rows // 32), 1),
    )  # fmt: skip
    effort = max(target.nbytes // 4, 2 * target.size // step.inner // (1 + 7 * bool(shuffles.chunks)))
    launch(program, job, views.workers(threads.count(), effort))


def placing(program: Program, target: np.ndarray, source: np.ndarray, step: PlanePass) -> None:
    """Plan a pass in which no output has more than one input, and the others are zeros."""
    (_, _, height, width), item, outer = step.sizes, step.inner * source.itemsize, step.outer
    if isinstance(step.rows, int):
        outer, height, rows, plane = height, 1, np.zeros(1, np.int64), source.strides[1]
    else:
        rows, plane = np.where(step.rows.counts > 0, _picked(step.rows), -1), source.strides[0]
    if isinstance(step.columns, int):
        item, width, columns = item * width, 1, np.zeros((1, 2), np.int64)
    else:
        columns = np.stack([step.columns.index, step.columns.outputs], 1, dtype=np.int64) * item
    job = Placing(
        source=memory.address(source), source_plane=plane, source_row=source.strides[1],
        target=memory.address(target), rows=program.table(rows), columns=program.table(columns),
        placed=len(columns), target_rows=height, row_bytes=width * item, pixel_bytes=item,
        total_rows=outer * height, task_rows=max((64 << 10) // (width * item), 1),
    )  # fmt: skip
    launch(program, job, views.workers(threads.count(), target.nbytes // 8 + 2 * source.size // step.inner))


def launch(program: Program, job: Picking | Placing, workers: int) -> None:
    name = f"{__package__}.pick:{'pick' if isinstance(job, Picking) else 'place'}"
    tasks = ceil_div(job.total_rows, job.task_rows)
    program.add(work.prepare(name, views.FLOAT32, tasks, (job,), workers=workers))


def _picked(axis: AxisTaps | int) -> np.ndarray:
    """Return the input that each output copies. An output beyond a crop copies the first."""
    if isinstance(axis, int):
        return np.zeros(1, np.int64)
    index = np.zeros(axis.m, np.int64)
    index[axis.counts > 0] = axis.index
    return index
