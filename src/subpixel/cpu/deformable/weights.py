"""Pack weights into the panels that the tile product reads, and unpack their gradient.

A product's columns run tap by tap, channels innermost. Plain panels are [column][output] and
transposed ones [output][column]. A task is one product.
"""

from typing import Any

from subpixel.cpu.kernels.bridge import kernel
from subpixel.cpu.kernels.copy import add_rows, address_of, clear, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import panel_width, whole_blocks
from subpixel.cpu.records import View


@kernel
def repack(p: Any, w: Any, task: int) -> None:
    """Pack if ``w.copies`` is 0; otherwise sum that many packed gradients and unpack them."""
    product = p.tiling.products + 6 * task
    channels, depth = product[2], product[2] * p.problem.taps
    size, line = whole_blocks(depth) * p.tiling.panel, p.tiling.panel * real_size()
    weight = w.weight
    for index in range((p.problem.outputs + p.tiling.panel - 1) // p.tiling.panel):
        output, outputs = (
            index * p.tiling.panel,
            min(p.tiling.panel, p.problem.outputs - index * p.tiling.panel),
        )
        start = (
            weight.address
            + (product[0] * p.problem.outputs + output) * weight.image
            + product[1] * weight.channel
        )
        panel = w.spare + size if w.transposed else w.packed + product[4] + index * size
        for copy in range(1, w.copies):
            add_rows(panel, 0, panel + copy * w.packed_size, 0, 1, size)
        if w.copies == 0 and outputs < p.tiling.panel:
            clear(panel, size)

        # Where taps are innermost in memory, transpose whole rows and reorder those in between.
        staged = weight.channel == p.problem.taps * weight.pixel and p.problem.taps > 1
        whole = View(start, weight.mover, 0, weight.image, weight.pixel)
        taps = View(start, weight.mover, weight.pixel, weight.image, weight.channel)
        if staged:
            taps = View(address_of(w.spare), w.real_mover, line, real_size(), p.problem.taps * line)
        if staged and w.copies == 0:
            move(whole, 0, 0, outputs, 0, depth, w.spare, 1, p.tiling.panel)
        for tap in range(p.problem.taps):
            move(
                taps, tap, 0, outputs, 0, channels, panel + tap * channels * p.tiling.panel, 1, p.tiling.panel
            )
        if staged and w.copies:
            move(whole, 0, 0, outputs, 0, depth, w.spare, 1, p.tiling.panel)

        wide = panel_width()
        plain = View(address_of(panel), w.real_mover, 0, real_size(), line)
        for turn in range((depth + wide - 1) // wide if w.transposed else 0):
            target = w.packed + product[5] + (turn * p.problem.outputs + output) * wide
            columns = min(wide, depth - turn * wide)
            if columns < wide:
                clear(target, outputs * wide)
            move(plain, 0, 0, outputs, turn * wide, columns, target, wide, 1)
