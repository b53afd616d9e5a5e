"""Deformable convolution of any rank, as matrix products with columns of samples, a chunk at a time.

Channels come in *runs* that share a weight group and an offset group. A depthwise convolution has no
product: it is an aggregation with a weight for each channel.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.core.program import ceil_div
from subpixel.gpu import buffers, gather, program, taps
from subpixel.gpu.copying import copy
from subpixel.gpu.gather_kernels import Chunk
from subpixel.gpu.scatter import Sink, accumulate
from subpixel.ops.deform_conv.record import BORDERS, DeformConv

CHUNK_BYTES = 36 << 20  # of columns, unless the image itself is larger
_ALIGNED = 64  # pixels, so that every chunk's product starts on whole vectors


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
    call = _Call(input, offset, mask, weight, options, dtype, jet, slopes=jet)
    if call.is_depthwise:
        biases = None if bias is None else bias.unflatten(0, (-1, call.run))
        return gather.forward(
            call.runs(out), call.runs(input), call.sampling, dtype, call.by_tap(weight), biases
        )
    image = buffers.pack(call.runs(input), dtype)
    matrix = call.matrix(buffers.pack(call.by_tap(weight), dtype))
    program.current().note(f"Samples go to PyTorch's matrix product as columns (chunks: {len(call.chunks)}).")
    biases = None if bias is None else buffers.contiguous(bias, dtype).view(call.groups, 1, -1)
    space, result = call.space(), call.by_pixel(out)
    target = result if call.has_rows(result) else program.scratch(result.shape, dtype)
    for chunk in call.chunks:
        columns = space[:, : chunk.images * chunk.pixels]
        gather.build(columns, image, call.sampling, chunk)
        program.call(_product, _rows(target, chunk), columns, matrix.mT, biases)
    if target is not result:
        copy(result, target)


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
    call = _Call(input, offset, mask, weight, options, dtype, jet, slopes=True)
    sampling, slopes = call.sampling, call.sampling.slopes(d_offset, d_mask)
    d_image = None if d_input is None else call.runs(d_input)
    d_weight = None if d_weight is None else call.by_tap(d_weight)
    if call.is_depthwise:
        arrays = call.runs(grad), call.runs(input)
        return gather.backward(d_image, slopes, *arrays, sampling, dtype, call.by_tap(weight), d_weight)
    image, source = buffers.pack(call.runs(input), dtype), call.by_pixel(grad)
    source = source if call.has_rows(source) else buffers.contiguous(source, dtype)
    spreads = d_image is not None or d_offset is not None or d_mask is not None
    matrix = call.matrix(buffers.pack(call.by_tap(weight), dtype)) if spreads else None
    space, wide = call.space(), buffers.sum_dtype(dtype)

    def run(sink: Sink) -> None:
        builds = d_weight is not None and not sink.second_pass
        for chunk in call.chunks:
            rows, columns = _rows(source, chunk), space[:, : chunk.images * chunk.pixels]
            if spreads:
                program.call(_product, columns, rows, matrix)
                gather.consume(columns, image, sampling, chunk, sink, slopes, builds)
            else:
                gather.build(columns, image, sampling, chunk)
            if builds:
                step = _product if chunk is call.chunks[0] else _add_product
                program.call(step, call.matrix(total), rows.mT, columns)

    total: Any
    with contextlib.nullcontext() if d_weight is None else buffers.filled(d_weight, dtype, wide) as total:
        accumulate(d_image, image, run)


class _Call:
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
        (images, channels), (outputs, group_channels, *kernel) = input.shape[:2], weight.shape
        border = BORDERS[options.convention].for_kernels(slopes)
        window, axes, arrange = taps.sliding(input, offset, kernel, math.prod(kernel), options, border)
        self.sampling = taps.describe(offset, mask, window, axes, arrange, jet)
        self.dtype, self.groups = dtype, channels // group_channels
        self.is_depthwise = self.groups == channels == outputs
        self.run = channels // window.groups
        if not self.is_depthwise:
            self.run = math.gcd(self.run, group_channels)
            pitch = channels // self.run * buffers.padded(self.run, dtype)
            self.width = window.taps * pitch // self.groups
            elements = max(CHUNK_BYTES // dtype.itemsize, images * window.area * pitch)
            self.chunks = _chunks(images, window.pixels, max(elements // (window.taps * pitch), 1))

    def runs(self, image: Tensor) -> Tensor:
        return buffers.runs_last(image, self.run)

    def by_tap(self, weight: Tensor) -> Tensor:
        """View a weight as (outputs, taps..., runs, run). A depthwise one has no outputs."""
        return self.runs(weight.transpose(0, 1) if self.is_depthwise else weight)

    def matrix(self, packed: Tensor) -> Tensor:
        """View a packed weight as (groups, a group's outputs, the width of its columns)."""
        return packed.view(self.groups, -1, self.width)

    def space(self) -> Tensor:
        """Take scratch memory for the columns of any chunk, viewed as (groups, pixels, width)."""
        shape = self.groups, self.chunks[0].images * self.chunks[0].pixels, self.width
        return program.scratch(shape, self.dtype, (self.width, self.groups * self.width, 1))

    def by_pixel(self, result: Tensor) -> Tensor:
        """View the result as (images, pixels, groups, a group's outputs)."""
        return buffers.flat(result, 2).mT.unflatten(2, (self.groups, -1))

    def has_rows(self, view: Tensor) -> bool:
        """Say whether a product can take each chunk of that view where it lies."""
        joined = self.chunks[0].images == 1 or view.stride(0) == view.shape[1] * view.stride(1)
        return view.dtype == self.dtype and joined


def _chunks(images: int, pixels: int, most: int) -> list[Chunk]:
    """Cut the pixels into nearly equal chunks of up to about ``most``. None is larger than the first."""
    together = ceil_div(images, ceil_div(images, max(most // pixels, 1)))
    span = ceil_div(pixels, ceil_div(pixels, most))
    span = ceil_div(span, _ALIGNED) * _ALIGNED if span > 8 * _ALIGNED else span
    return [
        Chunk(image, min(together, images - image), pixel, min(span, pixels - pixel))
        for image in range(0, images, together)
        for pixel in range(0, pixels, span)
    ]


def _rows(view: Tensor, chunk: Chunk) -> Tensor:
    """View a chunk of the result as (groups, the chunk's pixels, a group's outputs)."""
    part = view[chunk.image : chunk.image + chunk.images, chunk.pixel : chunk.pixel + chunk.pixels]
    return part.flatten(0, 1).transpose(0, 1)


def _product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
    """Multiply into ``out``, which may be float32 for half operands. Autocast leaves ``out=`` alone."""
    if bias is not None:
        torch.baddbmm(bias, left, right, out=out)
    elif out.dtype == left.dtype:
        torch.bmm(left, right, out=out)
    elif _has_wide_products(left):
        torch.bmm(left, right, out.dtype, out=out)
    else:
        torch.bmm(left.to(out.dtype), right.to(out.dtype), out=out)


def _has_wide_products(halves: Tensor) -> bool:
    """Say whether PyTorch gives float32 results for such operands."""
    if not halves.is_cuda or torch.version.hip is not None:
        return False
    if halves.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(halves.device) >= (8, 0)


def _add_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    if out.dtype == left.dtype:
        torch.baddbmm(out, left, right, out=out)
    else:
        _product(term := torch.empty_like(out), left, right)
        out.add_(term)
