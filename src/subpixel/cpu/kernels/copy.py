"""Whole-array copies, and the row operations that the other kernels share."""

from typing import Any

from subpixel.cpu.kernels.bridge import inlined, kernel, primitive
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import I8, Pointer, Value, build, constant, loop, size_of, spans


@kernel
def copy(a: Any, task: int) -> None:
    tiles = (a.pixels + a.tile - 1) // a.tile
    image, first = task // tiles, task % tiles * a.tile
    count, length = min(a.tile, a.pixels - first), a.pixels + a.spare
    slices = a.channels // a.width
    for index in range(slices):
        dense = a.dense + (image * slices + index) * length * a.step
        move(a.array, image, index * a.width, a.width, first, count, dense + first * a.step, 1, a.step)
        if a.spare and first == 0:
            clear(dense + a.pixels * a.step, a.width)


@kernel
def add_up(a: Any, image: int) -> None:
    size = a.channels * a.step
    total = a.parts + image * size
    add_rows(total, 0, total + a.images * size, a.images * size, a.number - 1, size)
    move(a.array, image, 0, a.channels, 0, a.pixels, total, a.step, 1)


@inlined
def clear(target: Pointer, count: Value) -> None:
    target.clear(count * size_of(target.kind))


@primitive
def fill_rows(target: Pointer, step: Value, source: Pointer, rows: Value, count: Value) -> None:
    """Copy one row to many."""
    for row in loop(0, rows):
        for span in spans(count, 4):
            for at, lanes in span:
                (target + row * step + at).store((source + at).load(lanes))


@primitive
def add_rows(
    target: Pointer, step: Value, source: Pointer, source_step: Value, rows: Value, count: Value
) -> None:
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
