"""Sort the boxes by image and cut them into jobs. Being a kernel, this lets one plan serve any boxes."""

from subpixel.cpu.kernels.bridge import kernel
from subpixel.cpu.records import Ints
from subpixel.ops.roi_align.cpu.records import GIVES_NAN, GIVES_ZEROS, Job, Sorting


@kernel
def _image_of(plan: Sorting, box: int) -> int:
    """Return the box's image. After the images come the boxes that give zeros, then those that give NaN."""
    row = plan.rows + (2 * plan.rank + 1) * box
    if row[0] < 0:
        return plan.images
    is_sound = row[0] < plan.images
    for column in range(1, 2 * plan.rank + 1):
        is_sound &= row[column] == row[column]
    return int(row[0]) if is_sound else plan.images + 1


@kernel
def _reading_cost(plan: Sorting, first: int, end: int) -> float:
    """Estimate the cost of reading these boxes one by one, in pixels. That of a row is most of it."""
    total = 0.0
    for index in range(first, end):
        corner, pixels = plan.rows + ((2 * plan.rank + 1) * plan.order[index] + 1), 1.0
        for axis in range(plan.rank):
            pixels *= abs((corner[plan.rank + axis] - corner[axis]) * plan.scale[0]) + (2 if axis else 16)
        total += pixels
    return total


@kernel
def _append(row: Ints, job: Job) -> Ints:
    row[0], row[1], row[2], row[3], row[4] = job
    return row + len(job)


@kernel
def sort(plan: Sorting, task: int) -> None:
    """Copy the boxes to ``rows``, list them in ``order`` by a counting sort, and then fill ``jobs``."""
    columns, ends = 2 * plan.rank + 1, plan.ends
    for image in range(plan.images + 3):
        ends[image] = 0
    for box in range(plan.boxes):
        for column in range(columns):
            at = box * plan.box_step + column * plan.column_step
            plan.rows[box * columns + column] = plan.doubles[at] if plan.is_double else plan.singles[at]
        ends[_image_of(plan, box) + 1] += 1
    for image in range(plan.images + 1):
        ends[image + 1] += ends[image]
    for box in range(plan.boxes):
        image = _image_of(plan, box)
        plan.order[ends[image]] = box
        ends[image] += 1

    row, first = plan.jobs, 0
    for image in range(plan.images):
        count = ends[image] - first
        reads_whole = not _reading_cost(plan, first, ends[image]) < plan.pixels * min(plan.pieces, count)
        for piece in range(plan.pieces):
            start, end = first + count * piece // plan.pieces, first + count * (piece + 1) // plan.pieces
            for band in range(plan.bands):
                row = _append(row, Job(image, start, end, reads_whole, band * plan.band))
        first = ends[image]
    row = _append(row, Job(GIVES_ZEROS, first, ends[plan.images], False, 0))
    _append(row, Job(GIVES_NAN, ends[plan.images], plan.boxes, False, 0))
