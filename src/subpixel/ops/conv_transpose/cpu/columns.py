"""Kernels for small maps: products of every pixel with the weights as they lie in memory."""

from typing import Any

from subpixel.cpu.kernels.bridge import kernel, pointer_at
from subpixel.cpu.kernels.copy import add_rows, address_of, clear, fill_rows, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Matrix, multiply, multiply_panel, panel_width
from subpixel.cpu.records import View


@kernel
def _panel(c: Any, index: int, outputs: int, taps: int) -> tuple[int, int, int]:
    """Where it starts among a channel's weights, in bytes; its first column among the products; its width."""
    wide, size = panel_width(), c.itemsize
    if c.is_run:
        return index * wide * size, index * wide, min(wide, outputs * taps - index * wide)
    return index * c.weight.pixel, index * c.block, outputs


@kernel
def _turn(c: Any, step: int, panels: int, chunks: int) -> tuple[int, int]:
    """A panel and a chunk of the channels. With few pixels memory is the limit, so go along its rows."""
    if c.in_place:
        return step % panels, step // panels
    return step // chunks, step % chunks


@kernel
def _multiply(c: Any, input: Any, pixels: int, start: int, outputs: int, taps: int) -> None:
    wide, row, size = panel_width(), c.weight.image, c.itemsize
    panels = (outputs * taps + wide - 1) // wide if c.is_run else taps
    weight = View(start, c.weight.mover, 1, row, size)
    chunks = (c.channels + c.depth - 1) // c.depth
    for step in range(panels * chunks):
        index, chunk = _turn(c, step, panels, chunks)
        (offset, column, width), channel = _panel(c, index, outputs, taps), chunk * c.depth
        depth, right = min(c.depth, c.channels - channel), Matrix(c.panel, wide, 0)
        if c.in_place and width == wide:
            right = Matrix(pointer_at(start + offset + channel * row, c.panel), row // size, 0)
        else:
            move(weight, offset, channel, depth, 0, width, c.panel, wide, 1)
        index, later = _turn(c, step + 1, panels, chunks)
        ahead = start + _panel(c, index, outputs, taps)[0] + later * c.depth * row
        products = Matrix(c.products + column, c.product_step, 0)
        next_one = Matrix(pointer_at(ahead, c.panel), row, 0)
        multiply_panel(products, input + channel, c.input_step, right, pixels, width, depth, chunk, next_one)


@kernel
def inside(axis: Any, index: int) -> tuple[int, int, int]:
    """Where an input's first tap lands; the first and the last tap that land in the result."""
    start, dilation = index * axis.stride - axis.padding, axis.dilation
    return start, max(-(start // dilation), 0), min((axis.m - start + dilation - 1) // dilation, axis.kernel)


@kernel
def spread(c: Any, down: Any, across: Any, task: int) -> None:
    """One block of outputs, for a bundle of images."""
    bundles, blocks = (c.images + c.bundle - 1) // c.bundle, (c.outputs + c.block - 1) // c.block
    first, group = task % bundles * c.bundle, task // bundles // blocks
    images, output = min(c.bundle, c.images - first), task // bundles % blocks * c.block
    outputs, pixels, taps = min(c.block, c.outputs - output), down.n * across.n, down.kernel * across.kernel
    input = c.input + (first * pixels * c.input_step + group * c.channels)
    weight = c.weight.address + group * c.channels * c.weight.image + output * c.weight.channel
    _multiply(c, input, images * pixels, weight, outputs, taps)

    output, size = output + group * c.outputs, real_size()
    turning = View(address_of(c.products), c.reader, c.product_step * size, taps * size, size)
    for image in range(images):
        if c.bias.address:
            move(c.bias, 0, output, outputs, 0, down.m * across.m, c.sums, 1, c.block)
        else:
            clear(c.sums, down.m * across.m * c.block)
        for y in range(down.n):
            top, low, high = inside(down, y)
            for x in range(across.n):
                left, begin, end = inside(across, x)
                pixel = image * pixels + y * across.n + x
                source = c.turned if c.taps_inner else c.products + pixel * c.product_step
                if c.taps_inner:
                    move(turning, pixel, 0, outputs, 0, taps, c.turned, 1, c.block)
                for tap in range(low, high):
                    place = (top + tap * down.dilation) * across.m + left + begin * across.dilation
                    terms, step = source + (tap * across.kernel + begin) * c.block, across.dilation * c.block
                    add_rows(c.sums + place * c.block, step, terms, c.block, end - begin, outputs)
        move(c.result, first + image, output, outputs, 0, down.m * across.m, c.sums, 1, c.block)


@kernel
def gather(g: Any, down: Any, across: Any, task: int) -> None:
    """The columns of one row of the input: what its taps meet in the result's gradient."""
    (top, low, high), taps = inside(down, task % down.n), down.kernel * across.kernel
    image = g.grad + task // down.n * down.m * across.m * g.outputs
    for x in range(across.n):
        (left, begin, end), pixel = inside(across, x), task * across.n + x
        if (high - low) * (end - begin) < taps or high < low:
            clear(g.window, taps * g.outputs)
        for i in range(low, high):
            for j in range(begin, end):
                place = (top + i * down.dilation) * across.m + left + j * across.dilation
                fill_rows(
                    g.window + (i * across.kernel + j) * g.outputs, 0, image + place * g.outputs, 1, g.outputs
                )
        move(g.columns, pixel, 0, g.outputs, 0, taps, g.window, 1, g.outputs)
        clear(pointer_at(g.columns.address + pixel * g.columns.image, g.window) + taps * g.outputs, 16)


@kernel
def correlate(o: Any, task: int) -> None:
    shares, total = (o.channels + o.share - 1) // o.share, o.images * o.pixels
    channel, term = task % shares * o.share, task // shares * o.chunk
    channels, terms = min(o.share, o.channels - channel), min(o.chunk, o.depth - term)
    for image in range(o.images):
        move(o.input, image, channel, channels, 0, o.pixels, o.left + image * o.pixels, total, 1)
    sums, columns = (
        Matrix(o.sums, o.chunk + 16, panel_width()),
        Matrix(o.columns + term, o.step, panel_width()),
    )
    multiply(sums, o.left, total, columns, channels, terms, total, False)
    move(o.grad, 0, channel, channels, term, terms, o.sums, sums.row, 1)
