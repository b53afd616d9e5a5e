"""Pack weights into the panels that the tile product reads, and unpack their gradient.

A product's columns run tap by tap, channels innermost. Plain panels are [column][output] and
transposed ones [output][column]. A task is one product.
"""

from subpixel.cpu.deformable.records import Packing, Product, Sampling
from subpixel.cpu.kernels.bridge import kernel, row_of
from subpixel.cpu.kernels.copy import add_rows, address_of, clear, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import panel_width, whole_blocks
from subpixel.cpu.records import View


@kernel
def repack(plan: Sampling, job: Packing, task: int) -> None:
    """Pack one product's weights. If ``job.copies`` is not 0, unpack the sum of so many gradients instead:

    for output, channel, tap:
        packed[output // width, tap * channels + channel, output % width] = weight[output, channel, tap]
    """
    product, weight = row_of(Product, plan.tiling.products, task), job.weight
    taps, all_outputs, width = plan.geometry.taps, plan.geometry.outputs, plan.tiling.panel
    channels, depth = product.channels, product.channels * taps
    size, row_bytes = whole_blocks(depth) * width, width * real_size()
    for index in range((all_outputs + width - 1) // width):
        output, outputs = index * width, min(width, all_outputs - index * width)
        start = weight.address + (product.filter * all_outputs + output) * weight.image
        start += product.first_channel * weight.channel
        panel = job.staging + size if job.transposed else job.packed + product.packed + index * size
        for copy in range(1, job.copies):
            add_rows(panel, 0, panel + copy * job.packed_size, 0, 1, size)
        if job.copies == 0 and outputs < width:
            clear(panel, size)

        # Where taps are innermost in memory, transpose whole rows and reorder those in between.
        is_staged = weight.channel == taps * weight.pixel and taps > 1
        whole = View(start, weight.mover, 0, weight.image, weight.pixel)
        by_tap = View(start, weight.mover, weight.pixel, weight.image, weight.channel)
        if is_staged:
            by_tap = View(address_of(job.staging), job.real_mover, row_bytes, real_size(), taps * row_bytes)
        if is_staged and job.copies == 0:
            move(whole, 0, 0, outputs, 0, depth, job.staging, 1, width)
        for tap in range(taps):
            move(by_tap, tap, 0, outputs, 0, channels, panel + tap * channels * width, 1, width)
        if is_staged and job.copies:
            move(whole, 0, 0, outputs, 0, depth, job.staging, 1, width)

        plain, wide = View(address_of(panel), job.real_mover, 0, real_size(), row_bytes), panel_width()
        for number in range((depth + wide - 1) // wide if job.transposed else 0):
            target = job.packed + product.transposed + (number * all_outputs + output) * wide
            columns = min(wide, depth - number * wide)
            if columns < wide:
                clear(target, outputs * wide)
            move(plain, 0, 0, outputs, number * wide, columns, target, wide, 1)
