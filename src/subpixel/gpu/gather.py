"""Launching the kernels of the deformable operators. Images are viewed as (N, ..., runs, run)."""

from typing import Any

import torch
from torch import Tensor

from subpixel.core.program import ceil_div
from subpixel.gpu import buffers, device, gather_kernels, program
from subpixel.gpu.gather_kernels import Chunk, Work
from subpixel.gpu.launch import launch
from subpixel.gpu.plans import BUSY_THREADS, Grid, Tile
from subpixel.gpu.scatter import Sink, accumulate, unit_of
from subpixel.gpu.taps import Sampling, Slopes

THREADS, ADDING_WARPS = 128, 1
LANES, ADDING_LANES = 8, 4  # the most threads that share a row; and of those that add vectors


def forward(
    out: Tensor, image: Tensor, sampling: Sampling, dtype: torch.dtype, weight: Any = None, bias: Any = None
) -> None:
    """Sum each row's samples. Runs are groups; ``weight`` is (taps..., groups, run), and ``bias`` alike."""
    image, weight = buffers.pack(image, dtype), None if weight is None else buffers.pack(weight, dtype)
    bias = None if bias is None else buffers.pack(bias, dtype, buffers.sum_dtype(dtype))
    with buffers.filled(out, dtype) as result:
        _Launch(image, sampling).launch(gather_kernels.forward, result, weight, bias)


def backward(
    d_image: Tensor | None,
    slopes: Slopes,
    grad: Tensor,
    image: Tensor,
    sampling: Sampling,
    dtype: torch.dtype,
    weight: Any = None,
    d_weight: Any = None,
) -> None:
    """Fill the gradients, which are viewed as `forward` views their arguments."""
    grad, image = buffers.pack(grad, dtype), buffers.pack(image, dtype)
    weight = None if weight is None else buffers.pack(weight, dtype)

    def run(sink: Sink) -> None:
        work = _Launch(image, sampling, sink=sink, weighted=weight is not None)
        if d_weight is None or sink.second_pass:
            return work.spread(grad, weight, None, sink, slopes, weighs=False)
        # A sum for each tile of pixels, added up in a fixed order.
        partial = program.scratch(
            (work.tiles // sampling.taps.window.groups, *weight.shape), sink.total.dtype
        )
        work.spread(grad, weight, partial, sink, slopes, weighs=True)
        with buffers.filled(d_weight, dtype, partial.dtype) as total:
            program.call(_add_up, total, partial)

    accumulate(d_image, grad, run)


def _add_up(total: Tensor, partial: Tensor) -> None:
    torch.sum(partial, 0, out=total)


def build(columns: Tensor, image: Tensor, sampling: Sampling, chunk: Chunk) -> None:
    """Fill the (weight groups, pixels, width) ``columns`` from a packed image."""
    _Launch(image, sampling, chunk, len(columns)).launch(gather_kernels.forward, columns, None, None)


def consume(
    columns: Tensor,
    image: Tensor,
    sampling: Sampling,
    chunk: Chunk,
    sink: Sink,
    slopes: Slopes,
    rebuild: bool,
) -> None:
    """Use the gradient that ``columns`` holds. With ``rebuild``, leave the columns themselves there."""
    _Launch(image, sampling, chunk, len(columns), sink).spread(columns, None, None, sink, slopes, rebuild)


class _Launch:
    """The programs of one launch: over all pixels, or over a ``chunk`` of columns in weight ``groups``.

    A backward program is one warp, whose threads pool their slopes without waiting for others. With
    weights it is larger, so that there are few partial sums.
    """

    def __init__(
        self,
        image: Tensor,
        sampling: Sampling,
        chunk: Chunk | None = None,
        groups: int = 1,
        sink: Sink | None = None,
        weighted: bool = False,
    ) -> None:
        window, has_columns = sampling.taps.window, chunk is not None
        chunk = chunk or Chunk(0, image.shape[0], 0, window.pixels)
        unit = buffers.vector(image.dtype) if sink is None else unit_of(sink)
        units = image.shape[-2] * image.shape[-1] // (window.groups * unit)
        lanes = min(1 << (units - 1).bit_length(), LANES if sink is None or unit == 1 else ADDING_LANES)
        threads = THREADS if sink is None or weighted else ADDING_WARPS * device.target().warp_size
        tile = Tile(threads // lanes, lanes * unit, threads, all_registers=True)
        pixels = chunk.images * chunk.pixels

        self.tiles = (
            ceil_div(pixels, tile.rows) * window.groups
            if weighted
            else ceil_div(pixels * window.groups, tile.rows)
        )
        share = ceil_div(window.taps, ceil_div(BUSY_THREADS, self.tiles * threads))
        parts = ceil_div(units, lanes) if sink is None and not has_columns else ceil_div(window.taps, share)
        levels = 1 if sampling.shapes is None else sampling.shapes.shape[0]
        work = Work(units, units * window.groups // groups, parts, share, levels)
        self.grid, self.sources = Grid(self.tiles * parts, tile), (image, sampling.shapes)
        self.described = sampling.taps, chunk, work, sampling.scale
        self.constants = {"UNIT": unit, "TERMS": sampling.terms, "COLUMNS": has_columns}

    def launch(self, kernel: Any, rows: Tensor, *arguments: Any, **constants: Any) -> None:
        launch(
            kernel, self.grid, rows, *self.sources, *arguments, *self.described, **self.constants, **constants
        )

    def spread(
        self, grad: Tensor, weight: Any, partial: Any, sink: Sink, slopes: Slopes, weighs: bool
    ) -> None:
        sloped = (slopes.offset.present or slopes.mask.present) and not sink.second_pass
        wanted = {"SCATTERS": sink.wanted, "SLOPED": sloped, "WEIGHS": weighs}
        self.launch(gather_kernels.backward, grad, weight, partial, sink, slopes, **wanted)
