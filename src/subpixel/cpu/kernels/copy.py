"""Whole-array copies, and the row operations that the other kernels share."""

from subpixel.cpu.kernels.bridge import inlined, kernel, primitive
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import I8, Pointer, Value, build, constant, loop, size_of, spans
from subpixel.cpu.records import Copy, Sum


@kernel
def copy(job: Copy, task: int) -> None:
    """Copy a tile of pixels: ``dense[image, slice, pixel, c] = array[image, slice * width + c, pixel]``.

    If the view is one that writes, the values go the other way.
    """
    tiles = (job.pixels + job.tile - 1) // job.tile
    image, first = task // tiles, task % tiles * job.tile
    count, length = min(job.tile, job.pixels - first), job.pixels + job.spare
    slices, width, step = job.channels // job.width, job.width, job.step
    for index in range(slices):
        dense = job.dense + (image * slices + index) * length * step
        move(job.array, image, index * width, width, first, count, dense + first * step, 1, step)
        if job.spare and first == 0:
            clear(dense + job.pixels * step, width)


@kernel
def add_up(job: Sum, image: int) -> None:
    """Compute ``array[image] = sum(part[image] for part in parts)``, adding into the first part."""
    size = job.channels * job.step
    total = job.parts + image * size
    add_rows(total, 0, total + job.images * size, job.images * size, job.number - 1, size)
    move(job.array, image, 0, job.channels, 0, job.pixels, total, job.step, 1)


@inlined
def clear(target: Pointer, count: Value) -> None:
    target.clear(count * size_of(target.kind))


@primitive
def fill_rows(target: Pointer, step: Value, source: Pointer, rows: Value, count: Value) -> None:
    """Set ``target[row * step :][:count] = source[:count]`` for each row."""
    for row in loop(0, rows):
        for span in spans(count, 4):
            for at, lanes in span:
                (target + row * step + at).store((source + at).load(lanes))


@primitive
def add_rows(
    target: Pointer, step: Value, source: Pointer, source_step: Value, rows: Value, count: Value
) -> None:
    """Add ``source[row * source_step :][:count]`` to ``target[row * step :][:count]`` for each row."""
    for row in loop(0, rows):
        for span in spans(count, 4):
            for at, lanes in span:
                place = target + row * step + at
                place.store(place.load(lanes) + (source + row * source_step + at).load(lanes))


@inlined
def fetch(address: Value, size: Value) -> None:
    """Ask for these bytes ahead of their use."""
    for at in loop(0, size, 64):
        Pointer.at(address + at, I8).prefetch(far=True)


@inlined
def address_of(pointer: Pointer) -> Value:
    return pointer.address()


@inlined
def real_size() -> Value:
    return constant(size_of(build.real))
