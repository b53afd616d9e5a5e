"""RoI Align on a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.core.program import ceil_div
from subpixel.gpu import buffers, program
from subpixel.gpu.copying import copy
from subpixel.gpu.launch import launch
from subpixel.gpu.plans import Grid, Tile
from subpixel.gpu.scatter import Sink, accumulate, unit_of
from subpixel.ops.roi_align.gpu import kernels
from subpixel.ops.roi_align.gpu.geometry import Pooling
from subpixel.ops.roi_align.record import RoIAlign, parts

# In the wide tile a thread holds 16 channels, which share the work of placing a sample.
NARROW, WIDE = Tile(16, 32, all_registers=True), Tile(8, 128, threads=64, all_registers=True)


def forward(
    out: Tensor, input: Tensor, boxes: Tensor, jet: Tensor | None, selector: Tensor | None, options: RoIAlign
) -> None:
    dtype = buffers.operand_dtype([input, selector], [boxes, jet])
    image = buffers.pack(_runs_last(input, options), dtype)
    chooser = image if selector is input else _packed(selector, options, dtype)
    result = out if out.dtype == dtype else program.scratch(out.shape, dtype)
    _run(kernels.forward, result, (image, chooser), input, boxes, jet, options, buffers.vector(dtype))
    if result is not out:
        copy(out, result)


def backward(
    gradients: Sequence[Tensor],
    grad: Tensor,
    boxes: Tensor,
    jet: Tensor | None,
    selector: Tensor | None,
    options: RoIAlign,
) -> None:
    (d_input,) = gradients
    dtype = buffers.operand_dtype([grad, selector], [d_input, boxes, jet])
    if not (grad.dtype == dtype and grad.movedim(1, -1).is_contiguous()):
        grad = buffers.contiguous(grad, dtype)
    chooser = _packed(selector, options, dtype)

    def run(sink: Sink) -> None:
        _run(kernels.backward, grad, (sink, chooser), d_input, boxes, jet, options, unit_of(sink))

    accumulate(_runs_last(d_input, options), grad, run)


def _packed(selector: Tensor | None, options: RoIAlign, dtype: torch.dtype) -> Tensor | None:
    return None if selector is None else buffers.pack(_runs_last(selector, options), dtype)


def _runs_last(image: Tensor, options: RoIAlign) -> Tensor:
    """View the image as (N, ..., runs, run), where a run is the channels that one bin reads."""
    return buffers.runs_last(image, parts(options)).mT


def _run(
    kernel: Any,
    pooled: Tensor,
    arrays: Any,
    image: Tensor,
    boxes: Tensor,
    jet: Any,
    options: RoIAlign,
    unit: int,
) -> None:
    """Launch a kernel with one program for each box, tile of bins and block of channels."""
    (count, channels, *bins), (images, _, *size) = pooled.shape, image.shape
    (depth, height, width), (layers, rows, columns) = [1, *size][-3:], [1, *bins][-3:]
    boxes = buffers.contiguous(boxes, buffers.sum_dtype(pooled.dtype))
    pooling = Pooling(
        boxes,
        boxes if jet is None else buffers.contiguous(jet, boxes.dtype),
        jet is not None,
        images,
        depth,
        height,
        width,
        channels,
        buffers.padded(channels, pooled.dtype) // unit,
        layers,
        rows,
        columns,
        options.sampling_ratio,
        bool(options.aligned),
        bool(options.position_sensitive),
        options.mode == "onnx_max",
    )
    is_wide = options.mode == "avg" and channels > 2 * NARROW.channels and boxes.dtype == torch.float32
    tile = WIDE if is_wide else NARROW
    layout = kernels.Layout(channels, math.prod(bins), pooled.is_contiguous())
    grid = Grid(count * ceil_div(layout.bins, tile.rows) * ceil_div(channels, tile.channels), tile)
    arguments = pooled, layout, *arrays, pooling, float(options.spatial_scale)
    launch(kernel, grid, *arguments, UNIT=unit, RANK=len(size), JET=jet is not None)
