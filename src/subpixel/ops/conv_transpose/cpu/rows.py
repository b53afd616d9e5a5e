"""Kernels for any size of kernel and stride, which need no tables.

One row of the input meets one row of the kernel in a small product, for one output channel at a time.
"""

from typing import Any

from subpixel.cpu.kernels.bridge import kernel
from subpixel.cpu.kernels.copy import add_rows, clear
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Matrix, add_transposed_product, multiply, panel_width
from subpixel.cpu.records import View
from subpixel.ops.conv_transpose.cpu.columns import inside


@kernel
def _pieces(total: int, size: int) -> int:
    return (total + size - 1) // size


@kernel
def _piece(index: int, total: int, size: int) -> tuple[int, int]:
    """Its start and its length."""
    return index * size, min(size, total - index * size)


@kernel
def _weights(r: Any, output: int) -> View:
    """Those of one output of a group, as (any, channel, tap)."""
    weight = r.weight
    return View(weight.address + output * weight.channel, weight.mover, 0, weight.image, weight.pixel)


@kernel
def _landing(across: Any, x: int, tap: int, taps: int) -> tuple[int, int, int]:
    """Of some taps of one input, the first that lands in the result, where it does, and how many do."""
    left, begin, end = inside(across, x)
    begin = max(begin, tap)
    return begin - tap, left + begin * across.dilation, min(end, tap + taps) - begin


@kernel
def _add_row(r: Any, down: Any, across: Any, image: int, output: int, y: int, row: int) -> None:
    """Add to ``r.line`` what row ``y`` of the input gives with this row of the kernel."""
    first, weight = output // r.outputs * r.channels, _weights(r, output % r.outputs)
    terms, weights = Matrix(r.terms, r.span, panel_width()), Matrix(r.weights, r.span, panel_width())
    for part in range(_pieces(across.n, r.block)):
        x, pixels = _piece(part, across.n, r.block)
        for stretch in range(_pieces(across.kernel, r.span)):
            tap, taps = _piece(stretch, across.kernel, r.span)
            for block in range(_pieces(r.channels, r.block)):
                channel, depth = _piece(block, r.channels, r.block)
                move(r.input, image, first + channel, depth, y * across.n + x, pixels, r.inputs, 1, r.block)
                move(weight, 0, first + channel, depth, row * across.kernel + tap, taps, r.weights, r.span, 1)
                multiply(terms, r.inputs, r.block, weights, pixels, taps, depth, block)
            for pixel in range(pixels):
                begin, place, count = _landing(across, x + pixel, tap, taps)
                source = r.terms + (pixel * r.span + begin)
                if across.dilation == 1 and count > 0:
                    add_rows(r.line + place, 0, source, 0, 1, count)
                else:
                    for index in range(count):
                        r.line[place + index * across.dilation] += source[index]


@kernel
def spread(r: Any, down: Any, across: Any, task: int) -> None:
    """One row of one channel of the result."""
    outputs = r.groups * r.outputs
    image, y, output = task // outputs // down.m, task // outputs % down.m, task % outputs
    if r.bias.address:
        move(r.bias, 0, output, 1, 0, across.m, r.line, across.m, 1)
    else:
        clear(r.line, across.m)
    # The rows of input and kernel that meet here. Try each of those that take the longer steps.
    inputs, taps, by_input = (down.n, down.stride), (down.kernel, down.dilation), down.stride > down.dilation
    (count, step), (others, other_step) = (inputs, taps) if by_input else (taps, inputs)
    place = y + down.padding
    for index in range(max(-(((others - 1) * other_step - place) // step), 0), min(place // step + 1, count)):
        other, rest = divmod(place - index * step, other_step)
        if rest == 0:
            _add_row(
                r, down, across, image, output, index if by_input else other, other if by_input else index
            )
    move(r.result, image, output, 1, y * across.m, across.m, r.line, across.m, 1)


@kernel
def _read_terms(r: Any, across: Any, start: int, x: int, pixels: int, tap: int, taps: int) -> None:
    """What these taps of these pixels meet in the row of the result's gradient that is at ``start``."""
    grad = View(start, r.result.mover, r.result.pixel, 0, across.dilation * r.result.pixel)
    for pixel in range(pixels):
        begin, place, count = _landing(across, x + pixel, tap, taps)
        if count < taps:
            clear(r.terms + pixel * r.span, taps)
        if count > 0:
            move(grad, place, 0, 1, 0, count, r.terms + (pixel * r.span + begin), r.span, 1)


@kernel
def _row_start(r: Any, across: Any, image: int, output: int, y: int) -> int:
    grad = r.result
    return grad.address + image * grad.image + output * grad.channel + y * across.m * grad.pixel


@kernel
def gather(r: Any, down: Any, across: Any, task: int) -> None:
    """A block of pixels and channels in one row of the input's gradient."""
    task, block = divmod(task, _pieces(r.channels, r.block))
    task, group = divmod(task, r.groups)
    task, part = divmod(task, _pieces(across.n, r.block))
    image, y = divmod(task, down.n)
    (channel, channels), (x, pixels) = _piece(block, r.channels, r.block), _piece(part, across.n, r.block)
    channel, (top, low, high) = group * r.channels + channel, inside(down, y)
    sums, weights = Matrix(r.inputs, r.block, panel_width()), Matrix(r.weights, r.block, panel_width())
    clear(r.inputs, r.block * r.block)
    for output in range(r.outputs):
        for row in range(low, high):
            start = _row_start(r, across, image, group * r.outputs + output, top + row * down.dilation)
            for stretch in range(_pieces(across.kernel, r.span)):
                tap, taps = _piece(stretch, across.kernel, r.span)
                _read_terms(r, across, start, x, pixels, tap, taps)
                tap += row * across.kernel
                move(_weights(r, output), 0, channel, channels, tap, taps, r.weights, 1, r.block)
                multiply(sums, r.terms, r.span, weights, pixels, channels, taps, 1)
    move(r.input, image, channel, channels, y * across.n + x, pixels, r.inputs, 1, r.block)


@kernel
def correlate(r: Any, down: Any, across: Any, task: int) -> None:
    """A block of channels and taps in one row of the weight's gradient, for one output."""
    task, stretch = divmod(task, _pieces(across.kernel, r.span))
    task, row = divmod(task, down.kernel)
    output, block = divmod(task, _pieces(r.channels, r.block))
    (channel, channels), (tap, taps) = (
        _piece(block, r.channels, r.block),
        _piece(stretch, across.kernel, r.span),
    )
    channel += output // r.outputs * r.channels
    sums, terms = Matrix(r.weights, r.span, panel_width()), Matrix(r.terms, r.span, panel_width())
    clear(r.weights, channels * r.span)
    for image in range(r.images):
        for y in range(down.n):
            place = y * down.stride + row * down.dilation - down.padding
            for part in range(_pieces(across.n, r.block) if 0 <= place < down.m else 0):
                x, pixels = _piece(part, across.n, r.block)
                _read_terms(r, across, _row_start(r, across, image, output, place), x, pixels, tap, taps)
                move(r.input, image, channel, channels, y * across.n + x, pixels, r.inputs, 1, r.block)
                add_transposed_product(sums, r.inputs, r.block, terms, channels, taps, pixels)
    tap += row * across.kernel
    move(_weights(r, output % r.outputs), 0, channel, channels, tap, taps, r.weights, r.span, 1)
