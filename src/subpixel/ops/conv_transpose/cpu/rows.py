"""Kernels for any size of kernel and stride, which need no tables.

One row of the input meets one row of the kernel in a small product, for one output channel at a time.
In the plain loops, ``at(pixel, tap)`` is ``pixel * stride + tap * dilation - padding`` on each axis.
"""

from subpixel.cpu.kernels.bridge import kernel
from subpixel.cpu.kernels.copy import add_rows, clear
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Matrix, add_transposed_product, multiply, panel_width
from subpixel.cpu.records import View
from subpixel.ops.conv_transpose.cpu.columns import taps_inside
from subpixel.ops.conv_transpose.cpu.records import ConvAxis, KernelRows


@kernel
def _pieces(total: int, size: int) -> int:
    return (total + size - 1) // size


@kernel
def _piece(index: int, total: int, size: int) -> tuple[int, int]:
    """Return the start and the length of one of the pieces."""
    return index * size, min(size, total - index * size)


@kernel
def _weights(weight: View, output: int) -> View:
    """View the weights of one output of a group as (any, channel, tap)."""
    return View(weight.address + output * weight.channel, weight.mover, 0, weight.image, weight.pixel)


@kernel
def _landing(across: ConvAxis, x: int, tap: int, taps: int) -> tuple[int, int, int]:
    """Return which of these taps of pixel ``x`` first lands in the result, where it does, and how many do."""
    left, first, end = taps_inside(across, x)
    first = max(first, tap)
    return first - tap, left + first * across.dilation, min(end, tap + taps) - first


@kernel
def _add_row(plan: KernelRows, across: ConvAxis, image: int, output: int, y: int, row: int) -> None:
    """Add to ``plan.line`` what row ``y`` of the input gives with this row of the kernel."""
    first, weight = output // plan.outputs * plan.channels, _weights(plan.weight, output % plan.outputs)
    block, span, inputs, width = plan.block, plan.span, plan.inputs, across.input
    columns, right = Matrix(plan.columns, span, panel_width()), Matrix(plan.weights, span, panel_width())
    for pixel_piece in range(_pieces(width, block)):
        x, pixels = _piece(pixel_piece, width, block)
        for tap_piece in range(_pieces(across.kernel, span)):
            tap, taps = _piece(tap_piece, across.kernel, span)
            for channel_piece in range(_pieces(plan.channels, block)):
                channel, depth = _piece(channel_piece, plan.channels, block)
                move(plan.input, image, first + channel, depth, y * width + x, pixels, inputs, 1, block)
                move(weight, 0, first + channel, depth, row * across.kernel + tap, taps, right.start, span, 1)
                multiply(columns, inputs, block, right, pixels, taps, depth, channel_piece)
            for pixel in range(pixels):
                skipped, place, count = _landing(across, x + pixel, tap, taps)
                source = plan.columns + (pixel * span + skipped)
                if across.dilation == 1 and count > 0:
                    add_rows(plan.line + place, 0, source, 0, 1, count)
                else:
                    for index in range(count):
                        plan.line[place + index * across.dilation] += source[index]


@kernel
def spread(plan: KernelRows, down: ConvAxis, across: ConvAxis, task: int) -> None:
    """Compute one row of one output: ``result[at(pixel, tap)] += input[pixel, :] @ weight[:, tap]``."""
    outputs, width = plan.groups * plan.outputs, across.result
    image, y, output = task // outputs // down.result, task // outputs % down.result, task % outputs
    if plan.bias.address:
        move(plan.bias, 0, output, 1, 0, width, plan.line, width, 1)
    else:
        clear(plan.line, width)
    # Find the rows of input and kernel that meet here, by trying each of those that take the longer steps.
    inputs, taps = (down.input, down.stride), (down.kernel, down.dilation)
    by_input, place = down.stride > down.dilation, y + down.padding
    (count, step), (others, other_step) = (inputs, taps) if by_input else (taps, inputs)
    for index in range(max(-(((others - 1) * other_step - place) // step), 0), min(place // step + 1, count)):
        other, rest = divmod(place - index * step, other_step)
        if rest == 0:
            _add_row(plan, across, image, output, index if by_input else other, other if by_input else index)
    move(plan.result, image, output, 1, y * width, width, plan.line, width, 1)


@kernel
def _read_columns(
    plan: KernelRows, across: ConvAxis, start: int, x: int, pixels: int, tap: int, taps: int
) -> None:
    """Set ``columns[pixel, tap] = d_result[at(pixel, tap)]``, from the row whose address is ``start``."""
    grad = View(start, plan.result.mover, plan.result.pixel, 0, across.dilation * plan.result.pixel)
    for pixel in range(pixels):
        skipped, place, count = _landing(across, x + pixel, tap, taps)
        if count < taps:
            clear(plan.columns + pixel * plan.span, taps)
        if count > 0:
            move(grad, place, 0, 1, 0, count, plan.columns + (pixel * plan.span + skipped), plan.span, 1)


@kernel
def _row_start(grad: View, across: ConvAxis, image: int, output: int, y: int) -> int:
    return grad.address + image * grad.image + output * grad.channel + y * across.result * grad.pixel


@kernel
def gather(plan: KernelRows, down: ConvAxis, across: ConvAxis, task: int) -> None:
    """Compute part of a row: ``d_input[pixel, :] += weight[:, o, tap] * d_result[o, at(pixel, tap)]``."""
    block, span, outputs, grad = plan.block, plan.span, plan.outputs, plan.result
    task, channel_piece = divmod(task, _pieces(plan.channels, block))
    task, group = divmod(task, plan.groups)
    task, pixel_piece = divmod(task, _pieces(across.input, block))
    image, y = divmod(task, down.input)
    channel, channels = _piece(channel_piece, plan.channels, block)
    x, pixels = _piece(pixel_piece, across.input, block)
    channel, (top, first_row, end_row) = group * plan.channels + channel, taps_inside(down, y)
    sums, weights = Matrix(plan.inputs, block, panel_width()), Matrix(plan.weights, block, panel_width())
    clear(plan.inputs, block * block)
    for output in range(outputs):
        for row in range(first_row, end_row):
            start = _row_start(grad, across, image, group * outputs + output, top + row * down.dilation)
            for tap_piece in range(_pieces(across.kernel, span)):
                tap, taps = _piece(tap_piece, across.kernel, span)
                _read_columns(plan, across, start, x, pixels, tap, taps)
                tap += row * across.kernel
                move(_weights(plan.weight, output), 0, channel, channels, tap, taps, plan.weights, 1, block)
                multiply(sums, plan.columns, span, weights, pixels, channels, taps, 1)
    move(plan.input, image, channel, channels, y * across.input + x, pixels, plan.inputs, 1, block)


@kernel
def correlate(plan: KernelRows, down: ConvAxis, across: ConvAxis, task: int) -> None:
    """Compute a block of one output: ``d_weight[:, tap] += input[pixel, :] * d_result[at(pixel, tap)]``."""
    block, span, width = plan.block, plan.span, across.input
    task, tap_piece = divmod(task, _pieces(across.kernel, span))
    task, row = divmod(task, down.kernel)
    output, channel_piece = divmod(task, _pieces(plan.channels, block))
    channel, channels = _piece(channel_piece, plan.channels, block)
    tap, taps = _piece(tap_piece, across.kernel, span)
    channel += output // plan.outputs * plan.channels
    sums, columns = Matrix(plan.weights, span, panel_width()), Matrix(plan.columns, span, panel_width())
    clear(plan.weights, channels * span)
    for image in range(plan.images):
        for y in range(down.input):
            place = y * down.stride + row * down.dilation - down.padding
            for pixel_piece in range(_pieces(width, block) if 0 <= place < down.result else 0):
                x, pixels = _piece(pixel_piece, width, block)
                start = _row_start(plan.result, across, image, output, place)
                _read_columns(plan, across, start, x, pixels, tap, taps)
                move(plan.input, image, channel, channels, y * width + x, pixels, plan.inputs, 1, block)
                add_transposed_product(sums, plan.inputs, block, columns, channels, taps, pixels)
    tap += row * across.kernel
    move(_weights(plan.weight, output % plan.outputs), 0, channel, channels, tap, taps, plan.weights, span, 1)
