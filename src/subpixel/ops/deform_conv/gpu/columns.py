"""Deformable convolution of any rank, as matrix products with columns of samples, a chunk at a time."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.gpu import buffers
from subpixel.gpu.launch import launch
from subpixel.gpu.plans import GATHER, SPREAD, Plan, Tile, blocks
from subpixel.gpu.scatter import Sink, accumulate
from subpixel.ops.deform_conv.gpu import column_kernels as kernels
from subpixel.ops.deform_conv.gpu.column_kernels import Axis, Chunk, Layout, Planes, Taps
from subpixel.ops.deform_conv.record import BORDERS, DeformConv

CHUNK_BYTES = 32 << 20  # of columns and their product
_EXACT = SPREAD._replace(registers=255)  # deterministic sums hold more for each corner


def forward(
    out: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    options: DeformConv,
    jet: bool = False,
) -> None:
    dtype = buffers.operand_dtype([input, weight], [offset, mask, bias])
    work = _Columns(input, offset, mask, weight, options, dtype, jet, slopes=jet)
    image, matrix = buffers.pack(work.runs_last(input), dtype), work.matrix(weight)
    for chunk, target in work.chunks(out):
        columns = work.empty(chunk, image)
        work.launch(kernels.build, GATHER, chunk, columns, image)
        result = _product(work.by_group(columns), matrix.mT).transpose(0, 1).unflatten(0, target.shape[:2])
        if bias is None:
            target.copy_(result)
        else:
            torch.add(result, bias.unflatten(0, target.shape[2:]), out=target)


def backward(
    gradients: Sequence[Any],
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    options: DeformConv,
    jet: bool = False,
) -> None:
    d_input, d_offset, d_mask, d_weight = gradients
    dtype = buffers.operand_dtype([grad, input, weight], [offset, mask])
    work = _Columns(input, offset, mask, weight, options, dtype, jet, slopes=True)
    sloped = d_offset is not None or d_mask is not None
    reads = sloped or d_weight is not None
    image = buffers.pack(work.runs_last(input), dtype) if reads else grad.new_empty(1, dtype=dtype)
    matrix = work.matrix(weight)
    total = torch.zeros_like(matrix, dtype=work.wide)

    def run(sink: Sink) -> None:
        builds = d_weight is not None and not sink.second_pass
        tile = _EXACT if sink.fixed.dtype == torch.int64 else SPREAD
        for chunk, source in work.chunks(grad):
            rows = source.to(dtype).flatten(0, 1).transpose(0, 1)
            columns = work.empty(chunk, image) if builds else image
            if sloped or sink.wanted:
                d_columns = work.from_groups(_product(rows, matrix))
                work.launch(kernels.consume, tile, chunk, d_columns, columns, builds, image, sink, *slopes)
            else:
                work.launch(kernels.build, GATHER, chunk, columns, image)
            if builds:
                total.add_(_product(rows.mT, work.by_group(columns)))

    with contextlib.ExitStack() as stack:
        slopes = [
            work.planes(None if array is None else stack.enter_context(buffers.written_as(array, work.wide)))
            for array in (d_offset, d_mask)
        ]
        accumulate(None if d_input is None else work.runs_last(d_input), dtype, grad.device, run)
    if d_weight is not None:
        d_weight.flatten(2).copy_(total.reshape(len(weight), -1, weight.shape[1]).mT)


class _Columns:
    """The sizes of one call, and the forms of its arrays."""

    def __init__(
        self,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None,
        weight: Tensor,
        options: DeformConv,
        dtype: torch.dtype,
        jet: bool,
        slopes: bool,
    ) -> None:
        self.rank, self.dtype, self.wide = input.ndim - 2, dtype, buffers.sum_dtype(dtype)
        self.terms, self.count = 2**self.rank if jet else 1, math.prod(weight.shape[2:])
        self.groups = input.shape[1] // weight.shape[1]
        self.offset_groups = offset.shape[1] // (self.rank * self.count)
        self.run = input.shape[1] // self.offset_groups
        self.row = self.count, self.offset_groups, buffers.padded(self.run, dtype)
        self.offset = offset.to(self.wide)

        border, origins = BORDERS[options.convention].for_kernels(slopes), [-p for p in options.padding[::2]]
        vectors, sizes = self.row[2] // buffers.vector(dtype), [x.shape[2:] for x in (input, offset, weight)]
        self.taps = Taps(
            self.planes(self.offset),
            self.planes(None if mask is None else mask.to(self.wide)),
            Layout(self.count, self.offset_groups, vectors, border.includes_low, border.clamps),
            tuple(map(Axis, *sizes, options.stride, origins, options.dilation)),
        )

    def planes(self, array: Tensor | None) -> Planes:
        if array is None:
            return Planes(self.offset, 0, 0, 0, 0, False)
        view = array.flatten(-self.rank)
        term, image, channel, pixel = (0, *view.stride())[-4:]
        return Planes(view, term, image, channel, pixel, True)

    def runs_last(self, image: Tensor) -> Tensor:
        return image.movedim(1, -1).unflatten(-1, (-1, self.run))

    def matrix(self, weight: Tensor) -> Tensor:
        """(groups, a group's outputs, taps × a group's channels)."""
        return weight.to(self.dtype).movedim(1, -1).reshape(self.groups, len(weight) // self.groups, -1)

    def chunks(self, result: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        """Each chunk, with its part of ``result`` as (images, pixels, groups, a group's outputs)."""
        view = result.flatten(2).mT.unflatten(2, (self.groups, -1))
        most = max(CHUNK_BYTES // ((math.prod(self.row) + result.shape[1]) * self.wide.itemsize), 1)
        images, pixels = view.shape[:2]
        together, span = max(most // pixels, 1), blocks(pixels, blocks(pixels, most))
        for image in range(0, images, together):
            for pixel in range(0, pixels, span):
                part = view[image : image + together, pixel : pixel + span]
                yield Chunk(image, pixel, part.shape[1], part.shape[0] * part.shape[1]), part

    def empty(self, chunk: Chunk, image: Tensor) -> Tensor:
        return image.new_empty((chunk.rows, *self.row))

    def by_group(self, columns: Tensor) -> Tensor:
        """(groups, rows, taps × a group's channels): a view, if there is one group and no padding."""
        rows = len(columns)
        grouped = columns[..., : self.run].reshape(rows, self.count, self.groups, -1).movedim(2, 0)
        return grouped.reshape(self.groups, rows, -1)

    def from_groups(self, grouped: Tensor) -> Tensor:
        """The inverse of :meth:`by_group`."""
        columns = grouped.unflatten(2, (self.count, -1)).movedim(0, 2).reshape(-1, *self.row[:2], self.run)
        padding = self.row[2] - self.run
        return (torch.nn.functional.pad(columns, (0, padding)) if padding else columns).contiguous()

    def launch(self, kernel: Any, tile: Tile, chunk: Chunk, *arguments: Any) -> None:
        """A program for each tile of rows, offset group and tap."""
        plan = Plan(blocks(chunk.rows, tile.pixels) * self.offset_groups * self.count, tile)
        launch(kernel, plan, *arguments, self.taps, chunk, RANK=self.rank, TERMS=self.terms)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Matrix products whose sums and results are at least float32."""
    wide = buffers.sum_dtype(left.dtype)
    with torch.autocast("cuda" if left.is_cuda else "cpu", enabled=False):
        if left.dtype != wide and left.is_cuda and torch.version.hip is None:
            return torch.bmm(left, right, wide)
        return torch.bmm(left.to(wide), right.to(wide))
