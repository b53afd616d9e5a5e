"""Sort the boxes by image and cut them into jobs. Being a kernel, this lets one plan serve any boxes."""

from typing import Any

from subpixel.cpu.kernels.bridge import kernel


@kernel
def _owner(a: Any, box: int) -> int:
    """The box's image. After the images come the boxes that give zeros, and then those that give NaN."""
    row = a.rows + (2 * a.rank + 1) * box
    if row[0] < 0:
        return a.images
    is_sound = row[0] < a.images
    for column in range(1, 2 * a.rank + 1):
        is_sound &= row[column] == row[column]
    return int(row[0]) if is_sound else a.images + 1


@kernel
def _covered(a: Any, first: int, last: int) -> float:
    """The cost of reading these boxes one by one, in pixels. That of a row is most of it."""
    total = 0.0
    for index in range(first, last):
        corner, pixels = a.rows + ((2 * a.rank + 1) * a.order[index] + 1), 1.0
        for axis in range(a.rank):
            pixels *= abs((corner[a.rank + axis] - corner[axis]) * a.scale[0]) + (2 if axis else 16)
        total += pixels
    return total


@kernel
def _put(job: Any, image: int, first: int, last: int, whole: bool, near: int) -> Any:
    job[0], job[1], job[2], job[3], job[4] = image, first, last, whole, near
    return job + 5


@kernel
def sort(a: Any, task: int) -> None:
    columns, ends = 2 * a.rank + 1, a.ends
    for owner in range(a.images + 3):
        ends[owner] = 0
    for box in range(a.boxes):
        for column in range(columns):
            at = box * a.box_step + column * a.column_step
            a.rows[box * columns + column] = a.doubles[at] if a.is_double else a.singles[at]
        ends[_owner(a, box) + 1] += 1
    for owner in range(a.images + 1):
        ends[owner + 1] += ends[owner]
    for box in range(a.boxes):
        owner = _owner(a, box)
        a.order[ends[owner]] = box
        ends[owner] += 1

    job, first = a.jobs, 0
    for image in range(a.images):
        count = ends[image] - first
        whole = not _covered(a, first, ends[image]) < a.pixels * min(a.pieces, count)
        for piece in range(a.pieces):
            start, stop = first + count * piece // a.pieces, first + count * (piece + 1) // a.pieces
            for band in range(a.bands):
                job = _put(job, image, start, stop, whole, band * a.band)
        first = ends[image]
    job = _put(job, -1, first, ends[a.images], False, 0)
    _put(job, -2, ends[a.images], a.boxes, False, 0)
