"""Plan a product that reads its weights where they lie.

That needs *columns* in the weights' own order: for each pixel a row of (channel, tap), which ends in zeros.
"""

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import isa, memory, threads, views, work
from subpixel.cpu.deformable.records import UnpackedProduct
from subpixel.cpu.memory import unaliased
from subpixel.cpu.program import Program
from subpixel.cpu.records import View

_CHUNK = 4096  # bytes of a row
_TILE = 96


def as_matrix(weight: np.ndarray) -> np.ndarray | None:
    """View (output, channel, tap) weights as (1, output, column), if each output's are dense."""
    (rows, channels, taps), size = weight.shape, weight.itemsize
    if not (weight[0].flags.c_contiguous or weight[0].flags.f_contiguous):
        return None
    return memory.borrowed(
        memory.address(weight), (1, rows, channels * taps), weight.dtype, (0, weight.strides[0], size)
    )


def columns(program: Program, weight: np.ndarray, pixels: int, real: np.dtype) -> View:
    """Take room for the columns, which are to be written as (pixel, channel, tap)."""
    step = unaliased(weight[0].size + 16) * real.itemsize
    strides = (weight.shape[2], 1) if weight[0].flags.c_contiguous else (1, weight.shape[1])
    return View(
        program.take(pixels * step), views.real_mover(real, True), step, *[n * real.itemsize for n in strides]
    )


def multiply(
    program: Program, result: np.ndarray, matrix: np.ndarray, filled: View, bias: View, real: np.dtype
) -> None:
    """Plan ``result = matrix @ filled.T + bias``."""
    (images, rows, pixels), depth, size = result.shape, matrix.shape[2], real.itemsize
    total, lanes, own = images * pixels, isa.current().lanes(size), work.Private()
    workers = views.workers(threads.count(), (total + 4) * matrix.size // lanes)
    tile, chunk = ceil_div(total, 4 * ceil_div(total, _TILE)) * 4, _CHUNK // size
    chunk = ceil_div(depth, 16 * ceil_div(depth, chunk)) * 16
    task_outputs = min(max(rows // (8 * workers) // 6, 1), 16) * 6
    table = np.concatenate(
        [np.arange(total) * (filled.image // size), np.arange(0, chunk + 2 * lanes, lanes)], dtype=np.int64
    )
    record = UnpackedProduct(
        weight=views.view(matrix, real), in_place=matrix.dtype == real, columns=filled.address,
        result=views.view(result, real, True), bias=bias, outputs=rows, depth=depth, image_pixels=pixels,
        pixels=total, task_outputs=task_outputs, tile=tile, chunk=chunk,
        pixel_starts=program.table(table), vector_starts=memory.address(table[total:]),
        sums=own.take(task_outputs * tile * size), staging=own.take(6 * chunk * size),
    )  # fmt: skip
    tasks = ceil_div(rows, task_outputs) * ceil_div(total, tile)
    name = "subpixel.cpu.deformable.unpacked:multiply"
    program.add(work.prepare(name, real, tasks, (record,), workers=workers, private=own.size))
