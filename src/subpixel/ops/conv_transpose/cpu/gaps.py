"""Kernels for a stride that leaves gaps in the result, where no tap lands."""

from typing import Any

from subpixel.cpu.kernels.bridge import inlined, kernel
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import I8, Pointer, Value
from subpixel.cpu.records import View


@inlined
def _clear_bytes(address: Value, count: Value) -> None:
    Pointer.at(address, I8).clear(count)


@kernel
def fill(f: Any, task: int) -> None:
    """Write zeros to a piece of the result, or the bias by repeating a short pattern of it."""
    pieces = (f.length + f.piece - 1) // f.piece
    run, first = task // pieces, task % pieces * f.piece
    count, out = min(f.piece, f.length - first), f.result
    if not f.bias.address:
        _clear_bytes(out.address + run * out.image + first * out.pixel, count * out.pixel)
        return
    move(
        f.bias, 0, run % f.runs * f.channels, f.channels, 0, f.period // f.channels, f.pattern, 1, f.channels
    )
    repeats, rest = divmod(count, f.period)
    move(out, run, 0, repeats, first, f.period, f.pattern, 0, 1)
    move(out, run, repeats, 1, first, rest, f.pattern, 0, 1)


@kernel
def copy(c: Any, down: Any, across: Any, task: int) -> None:
    """Move one row of the compact array to or from its places in the result."""
    image, row = divmod(task, down.n * down.kernel)
    y = row // down.kernel * down.stride + row % down.kernel * down.dilation - down.padding
    width, array = across.n * across.kernel, c.result
    line = c.compact + (image * c.image_step + row * width * c.pixel_step)
    for tap in range(across.kernel):
        start = tap * across.dilation - across.padding
        begin = min(max(-(start // across.stride), 0), across.n)
        end = min(max(-((start - across.m) // across.stride), begin), across.n) if 0 <= y < down.m else begin
        for x in range(across.n if end - begin < across.n else 0):  # a cropped tap has a gradient of 0
            for channel in range(c.channels if c.reads and not begin <= x < end else 0):
                line[(x * across.kernel + tap) * c.pixel_step + channel * c.channel_step] = 0
        if begin < end:
            address = array.address + (y * across.m + start) * array.pixel
            places = View(address, array.mover, array.image, array.channel, across.stride * array.pixel)
            tile, step = line + (begin * across.kernel + tap) * c.pixel_step, across.kernel * c.pixel_step
            move(places, image, 0, c.channels, begin, end - begin, tile, c.channel_step, step)
