"""Kernels for a stride that leaves gaps in the result, where no tap lands."""

from subpixel.cpu.kernels.bridge import inlined, kernel
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import I8, Pointer, Value
from subpixel.cpu.records import View
from subpixel.ops.conv_transpose.cpu.records import Compact, ConvAxis, Filling


@inlined
def _clear_bytes(address: Value, count: Value) -> None:
    Pointer.at(address, I8).clear(count)


@kernel
def fill(plan: Filling, task: int) -> None:
    """Write zeros to a piece of the result, or the bias by repeating a short pattern of it."""
    pieces = (plan.length + plan.piece - 1) // plan.piece
    segment, first = task // pieces, task % pieces * plan.piece
    count, out, channels = min(plan.piece, plan.length - first), plan.result, plan.channels
    if not plan.bias.address:
        _clear_bytes(out.address + segment * out.image + first * out.pixel, count * out.pixel)
        return
    channel = segment % plan.segments * channels
    move(plan.bias, 0, channel, channels, 0, plan.period // channels, plan.pattern, 1, channels)
    repeats, rest = divmod(count, plan.period)
    move(out, segment, 0, repeats, first, plan.period, plan.pattern, 0, 1)
    move(out, segment, repeats, 1, first, rest, plan.pattern, 0, 1)


@kernel
def copy(plan: Compact, down: ConvAxis, across: ConvAxis, task: int) -> None:
    """Copy one row either way: ``result[y, x * stride + tap * dilation - padding] = compact[y, x, tap]``."""
    image, row = divmod(task, down.input * down.kernel)
    y = row // down.kernel * down.stride + row % down.kernel * down.dilation - down.padding
    width, array, pixels, stride = across.input * across.kernel, plan.result, across.input, across.stride
    line = plan.compact + (image * plan.image_step + row * width * plan.pixel_step)
    for tap in range(across.kernel):
        start = tap * across.dilation - across.padding
        first = min(max(-(start // stride), 0), pixels)
        end = min(max(-((start - across.result) // stride), first), pixels) if 0 <= y < down.result else first
        for x in range(pixels if end - first < pixels else 0):  # a cropped tap has a gradient of 0
            for channel in range(plan.channels if plan.reads and not first <= x < end else 0):
                line[(x * across.kernel + tap) * plan.pixel_step + channel * plan.channel_step] = 0
        if first < end:
            address = array.address + (y * across.result + start) * array.pixel
            strided = View(address, array.mover, array.image, array.channel, stride * array.pixel)
            tile = line + (first * across.kernel + tap) * plan.pixel_step
            step = across.kernel * plan.pixel_step
            move(strided, image, 0, plan.channels, first, end - first, tile, plan.channel_step, step)
