"""Plan a product that reads its weights where they lie.

That needs *columns* in the weights' own order of (channel, tap). The pixels that fill whole vectors are held
in panels. Each of the others has a row, which ends in zeros.
"""

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import isa, memory, threads, views, work
from subpixel.cpu.deformable.records import Panels, UnpackedProduct
from subpixel.cpu.memory import unaliased
from subpixel.cpu.program import Program
from subpixel.cpu.records import View

_CHUNK = 2048  # bytes of a row
_TILE = 128
NO_PANELS = Panels(views.ABSENT, 0, 0)


def as_matrix(weight: np.ndarray) -> np.ndarray | None:
    """View (output, channel, tap) weights as (1, output, column), if each output's are dense."""
    (rows, channels, taps), size = weight.shape, weight.itemsize
    if not (weight[0].flags.c_contiguous or weight[0].flags.f_contiguous):
        return None
    return memory.borrowed(
        memory.address(weight), (1, rows, channels * taps), weight.dtype, (0, weight.strides[0], size)
    )


def panels_for(program: Program, weight: np.ndarray, pixels: int, real: np.dtype) -> Panels:
    """Take room for as many of the pixels as fill whole vectors."""
    size, depth, width = real.itemsize, weight[0].size, _panel_width(real)
    (channel, tap), whole = _steps(weight), pixels - pixels % isa.current().lanes(size)
    start = program.take(ceil_div(whole, width) * depth * width * size)
    view = View(start, views.real_mover(real, True), tap * width * size, channel * width * size, size)
    return Panels(view, depth * width, whole)


def rows_for(program: Program, weight: np.ndarray, pixels: int, real: np.dtype) -> View:
    """Take room for pixels that have a row each, which are written as (pixel, channel, tap)."""
    size, (channel, tap) = real.itemsize, _steps(weight)
    step = unaliased(weight[0].size + 16) * size
    return View(program.take(pixels * step), views.real_mover(real, True), step, channel * size, tap * size)


def _steps(weight: np.ndarray) -> tuple[int, int]:
    """Return the steps from channel to channel and from tap to tap among an output's weights."""
    return (weight.shape[2], 1) if weight[0].flags.c_contiguous else (1, weight.shape[1])


def _panel_width(real: np.dtype) -> int:
    return isa.current().block_vectors * isa.current().lanes(real.itemsize)


def multiply(
    program: Program, result: np.ndarray, matrix: np.ndarray, panels: Panels, rest: View, bias: View,
    real: np.dtype,
) -> None:  # fmt: skip
    """Plan ``result = matrix @ columns.T + bias``."""
    (images, rows, pixels), depth, size = result.shape, matrix.shape[2], real.itemsize
    total, lanes, own = images * pixels, isa.current().lanes(size), work.Private()
    workers = views.workers(threads.count(), (total + 4) * matrix.size // lanes)
    width, chunk = _panel_width(real), _CHUNK // size
    tile = ceil_div(total, width * ceil_div(total, _TILE)) * width
    chunk = ceil_div(depth, 16 * ceil_div(depth, chunk)) * 16
    task_outputs = min(max(rows // (8 * workers) // 6, 1), 16) * 6
    pixel_starts = np.arange(total - panels.pixels + 1, dtype=np.int64) * (rest.image // size)
    vector_starts = np.arange(0, chunk + 2 * lanes, lanes, dtype=np.int64)
    record = UnpackedProduct(
        weight=views.view(matrix, real), in_place=matrix.dtype == real, panels=panels,
        columns=rest.address, result=views.view(result, real, True), bias=bias, outputs=rows, depth=depth,
        image_pixels=pixels, pixels=total, task_outputs=task_outputs, tile=tile, chunk=chunk,
        pixel_starts=program.table(pixel_starts), vector_starts=program.table(vector_starts),
        sums=own.take(task_outputs * tile * size), staging=own.take(6 * chunk * size),
    )  # fmt: skip
    tasks = ceil_div(rows, task_outputs) * ceil_div(total, tile)
    name = "subpixel.cpu.deformable.unpacked:multiply"
    program.add(work.prepare(name, real, tasks, (record,), workers=workers, private=own.size))
