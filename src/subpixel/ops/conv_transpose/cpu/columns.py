"""Kernels for small maps: products of every pixel with the weights as they lie in memory.

The *columns* of an input pixel, as in im2col, are a value for each output and tap. In the plain loops,
``at(pixel, tap)`` is ``pixel * stride + tap * dilation - padding`` on each axis.
"""

from subpixel.cpu.kernels.bridge import kernel, pointer_at
from subpixel.cpu.kernels.copy import add_rows, address_of, clear, fill_rows, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Matrix, multiply, multiply_panel, panel_width
from subpixel.cpu.records import Reals, View
from subpixel.ops.conv_transpose.cpu.records import Columns, ConvAxis, Gathering, WeightProduct


@kernel
def _panel(plan: Columns, index: int, outputs: int, taps: int) -> tuple[int, int, int]:
    """Return a panel's offset in bytes among a channel's weights, its first column, and its width."""
    full, size = panel_width(), plan.itemsize
    if plan.is_contiguous:
        return index * full * size, index * full, min(full, outputs * taps - index * full)
    return index * plan.weight.pixel, index * plan.task_outputs, outputs


@kernel
def _panel_and_chunk(plan: Columns, step: int, panels: int, chunks: int) -> tuple[int, int]:
    """Return what a step multiplies. With few pixels memory is the limit, so steps go along its rows."""
    if plan.in_place:
        return step % panels, step // panels
    return step // chunks, step % chunks


@kernel
def _multiply(plan: Columns, input: Reals, pixels: int, start: int, outputs: int, taps: int) -> None:
    """Set ``plan.products`` to ``input`` times the weights whose address is ``start``."""
    full, row, size = panel_width(), plan.weight.image, plan.itemsize
    panels = (outputs * taps + full - 1) // full if plan.is_contiguous else taps
    weight = View(start, plan.weight.mover, 1, row, size)
    chunks = (plan.channels + plan.chunk - 1) // plan.chunk
    for step in range(panels * chunks):
        index, chunk = _panel_and_chunk(plan, step, panels, chunks)
        (offset, column, width), channel = _panel(plan, index, outputs, taps), chunk * plan.chunk
        depth, right = min(plan.chunk, plan.channels - channel), Matrix(plan.panel, full, 0)
        if plan.in_place and width == full:
            right = Matrix(pointer_at(start + offset + channel * row, plan.panel), row // size, 0)
        else:
            move(weight, offset, channel, depth, 0, width, plan.panel, full, 1)
        index, next_chunk = _panel_and_chunk(plan, step + 1, panels, chunks)
        address = start + _panel(plan, index, outputs, taps)[0] + next_chunk * plan.chunk * row
        products = Matrix(plan.products + column, plan.product_step, 0)
        ahead = Matrix(pointer_at(address, plan.panel), row, 0)
        multiply_panel(products, input + channel, plan.input_step, right, pixels, width, depth, chunk, ahead)


@kernel
def taps_inside(axis: ConvAxis, index: int) -> tuple[int, int, int]:
    """Return where an input's first tap lands, and the first and the end of the taps that hit the result."""
    start, step = index * axis.stride - axis.padding, axis.dilation
    return start, max(-(start // step), 0), min((axis.result - start + step - 1) // step, axis.kernel)


@kernel
def spread(plan: Columns, down: ConvAxis, across: ConvAxis, task: int) -> None:
    """Compute some outputs of some images, which start from the bias:

    products[pixel, output, tap] = input[pixel, :] @ weight[:, output, tap]
    result[at(pixel, tap), output] += products[pixel, output, tap]
    """
    batch, block = plan.task_images, plan.task_outputs
    batches, blocks = (plan.images + batch - 1) // batch, (plan.outputs + block - 1) // block
    first, group = task % batches * batch, task // batches // blocks
    images, output = min(batch, plan.images - first), task // batches % blocks * block
    outputs = min(block, plan.outputs - output)
    pixels, taps = down.input * across.input, down.kernel * across.kernel
    input = plan.input + (first * pixels * plan.input_step + group * plan.channels)
    weight = plan.weight.address + group * plan.channels * plan.weight.image + output * plan.weight.channel
    _multiply(plan, input, images * pixels, weight, outputs, taps)

    output, size = output + group * plan.outputs, real_size()
    products = View(address_of(plan.products), plan.reader, plan.product_step * size, taps * size, size)
    for image in range(images):
        if plan.bias.address:
            move(plan.bias, 0, output, outputs, 0, down.result * across.result, plan.sums, 1, block)
        else:
            clear(plan.sums, down.result * across.result * block)
        for y in range(down.input):
            top, first_row, end_row = taps_inside(down, y)
            for x in range(across.input):
                left, tap, end = taps_inside(across, x)
                pixel = image * pixels + y * across.input + x
                source = plan.transposed if plan.taps_inner else plan.products + pixel * plan.product_step
                if plan.taps_inner:
                    move(products, pixel, 0, outputs, 0, taps, plan.transposed, 1, block)
                for row in range(first_row, end_row):
                    place = (top + row * down.dilation) * across.result + left + tap * across.dilation
                    terms, step = source + (row * across.kernel + tap) * block, across.dilation * block
                    add_rows(plan.sums + place * block, step, terms, block, end - tap, outputs)
        move(plan.result, first + image, output, outputs, 0, down.result * across.result, plan.sums, 1, block)


@kernel
def gather(plan: Gathering, down: ConvAxis, across: ConvAxis, task: int) -> None:
    """Set ``columns[pixel, :, tap] = d_result[at(pixel, tap), :]`` for one row of the input."""
    grad, outputs, columns, window = plan
    (top, first_row, end_row), taps = taps_inside(down, task % down.input), down.kernel * across.kernel
    image = grad + task // down.input * down.result * across.result * outputs
    for x in range(across.input):
        (left, first, end), pixel = taps_inside(across, x), task * across.input + x
        if (end_row - first_row) * (end - first) < taps or end_row < first_row:
            clear(window, taps * outputs)
        for i in range(first_row, end_row):
            for j in range(first, end):
                place = (top + i * down.dilation) * across.result + left + j * across.dilation
                fill_rows(window + (i * across.kernel + j) * outputs, 0, image + place * outputs, 1, outputs)
        move(columns, pixel, 0, outputs, 0, taps, window, 1, outputs)
        clear(pointer_at(columns.address + pixel * columns.image, window) + taps * outputs, 16)


@kernel
def correlate(plan: WeightProduct, task: int) -> None:
    """Compute a block of ``d_weight[channel, term] = input[channel, :] @ columns[:, term]``."""
    blocks, total = (plan.channels + plan.task_channels - 1) // plan.task_channels, plan.images * plan.pixels
    channel, term = task % blocks * plan.task_channels, task // blocks * plan.task_terms
    channels = min(plan.task_channels, plan.channels - channel)
    terms, pixels = min(plan.task_terms, plan.terms - term), plan.pixels
    for image in range(plan.images):
        move(plan.input, image, channel, channels, 0, pixels, plan.inputs + image * pixels, total, 1)
    sums = Matrix(plan.sums, plan.task_terms + 16, panel_width())
    columns = Matrix(plan.columns + term, plan.column_step, panel_width())
    multiply(sums, plan.inputs, total, columns, channels, terms, total, False)
    move(plan.d_weight, 0, channel, channels, term, terms, plan.sums, sums.row, 1)
