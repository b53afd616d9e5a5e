"""The product of large weights with the columns of a few pixels, which would not repay packing them."""

from subpixel.cpu.deformable.records import UnpackedProduct
from subpixel.cpu.kernels.bridge import kernel, pointer_at
from subpixel.cpu.kernels.copy import clear, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Lines, add_dots, dot_rows


@kernel
def multiply(job: UnpackedProduct, task: int) -> None:
    """Compute some outputs for a tile of pixels, which may be of several images:

    for output, pixel:
        result[output, pixel] = bias[output] + dot(weight[output, :], columns[pixel, :])
    """
    tile, weight, each = job.tile, job.weight, job.image_pixels
    tiles = (job.pixels + tile - 1) // tile
    first, output = task % tiles * tile, task // tiles * job.task_outputs
    pixels, outputs = min(tile, job.pixels - first), min(job.task_outputs, job.outputs - output)
    if job.bias.address:
        move(job.bias, 0, output, outputs, 0, pixels, job.sums, tile, 1)
    else:
        clear(job.sums, outputs * tile)
    for chunk in range((job.depth + job.chunk - 1) // job.chunk):
        column, depth = chunk * job.chunk, min(job.chunk, job.depth - chunk * job.chunk)
        right, lanes = Lines(job.columns + column, job.pixel_starts + first, pixels), job.vector_starts[1]
        in_place = job.in_place and depth % lanes == 0
        height = outputs if in_place else dot_rows()
        for index in range((outputs + height - 1) // height):
            row, rows = index * height, min(height, outputs - index * height)
            left, step = job.staging, job.chunk
            if in_place:
                left = pointer_at(weight.address + output * weight.channel, left) + column
                step = weight.channel // real_size()
            else:
                if depth % lanes:
                    clear(left, rows * step)
                move(weight, 0, output + row, rows, column, depth, left, step, 1)
            vectors = (depth + lanes - 1) // lanes
            add_dots(job.sums + row * tile, tile, left, step, rows, right, job.vector_starts, vectors)
    for image in range(first // each, (first + pixels - 1) // each + 1):
        low, high = max(first, image * each), min(first + pixels, (image + 1) * each)
        sums = job.sums + (low - first)
        move(job.result, image, output, outputs, low - image * each, high - low, sums, tile, 1)
