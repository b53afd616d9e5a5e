"""The product of large weights with the columns of a few pixels, which would not repay packing them."""

from subpixel.cpu.deformable.records import UnpackedProduct
from subpixel.cpu.kernels.bridge import kernel, pointer_at
from subpixel.cpu.kernels.copy import clear, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Lines, Matrix, add_dots, multiply_rows, panel_width, whole_blocks


@kernel
def multiply(job: UnpackedProduct, task: int) -> None:
    """Compute some outputs for a tile of pixels, which may be of several images:

    for output, pixel:
        result[output, pixel] = bias[output] + dot(weight[output, :], columns[pixel, :])

    Vectors run across the pixels of the panels, and along the columns of the few pixels that are left.
    """
    tile, weight, each = job.tile, job.weight, job.image_pixels
    tiles = (job.pixels + tile - 1) // tile
    first, output = task % tiles * tile, task // tiles * job.task_outputs
    pixels, outputs = min(tile, job.pixels - first), min(job.task_outputs, job.outputs - output)
    in_panels, height = max(min(pixels, job.panels.pixels - first), 0), whole_blocks(1)
    starts, lanes = job.pixel_starts + (first + in_panels - job.panels.pixels), job.vector_starts[1]
    panel = pointer_at(job.panels.first.address, job.sums) + first // panel_width() * job.panels.size
    clear(job.sums, whole_blocks(outputs) * tile)
    if job.bias.address:
        move(job.bias, 0, output, outputs, 0, pixels, job.sums, tile, 1)
    for chunk in range((job.depth + job.chunk - 1) // job.chunk):
        column, depth = chunk * job.chunk, min(job.chunk, job.depth - chunk * job.chunk)
        right = Matrix(panel + column * panel_width(), panel_width(), job.panels.size)
        rest = Lines(job.columns + column, starts, pixels - in_panels)
        for index in range((outputs + height - 1) // height):
            row, rows = index * height, min(height, outputs - index * height)
            left, step, sums = job.staging, job.chunk, job.sums + row * tile
            if job.in_place and rows == height and depth % lanes == 0:
                left = pointer_at(weight.address + (output + row) * weight.channel, left) + column
                step = weight.channel // real_size()
            else:
                if rows < height or depth % lanes:
                    clear(left, height * step)
                move(weight, 0, output + row, rows, column, depth, left, step, 1)
            multiply_rows(Matrix(sums, tile, panel_width()), left, step, right, in_panels, depth)
            vectors = (depth + lanes - 1) // lanes
            add_dots(sums + in_panels, tile, left, step, rows, rest, job.vector_starts, vectors)
    for image in range(first // each, (first + pixels - 1) // each + 1):
        low, high = max(first, image * each), min(first + pixels, (image + 1) * each)
        sums = job.sums + (low - first)
        move(job.result, image, output, outputs, low - image * each, high - low, sums, tile, 1)
