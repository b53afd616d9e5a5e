"""Deformable convolution: fused kernels for images, and columns for signals and volumes."""

import math
from typing import Any

import torch
from torch import Tensor

from subpixel.gpu import buffers, gather, taps
from subpixel.gpu.launch import launch
from subpixel.gpu.scatter import Sink, accumulate
from subpixel.ops.deform_conv.gpu import columns, kernels, plans
from subpixel.ops.deform_conv.record import BORDERS, DeformConv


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
    if input.ndim != 4:
        return columns.forward(out, input, offset, mask, weight, bias, options, jet)
    dtype = buffers.operand_dtype([input, weight], [offset, mask, bias])
    sizes, described = _describe(input, offset, mask, weight, options, dtype, jet, slopes=jet)
    image = buffers.runs_last(input, sizes.run)
    if _is_depthwise(sizes):
        return gather.forward(out, image, described, dtype, weight=_per_channel(weight, sizes), bias=bias)
    wide = buffers.sum_dtype(dtype)
    with buffers.written_as(out, dtype) as result:
        launch(
            kernels.forward,
            plans.conv_forward(sizes),
            result,
            buffers.layout_of(result),
            buffers.pack(image, dtype),
            _pack_weight(weight, sizes, dtype),
            described.offset.data if bias is None else bias.to(wide).contiguous(),
            bias is not None,
            described,
            _channels(sizes, dtype),
            **_product_settings(dtype),
        )


def backward(
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None],
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    options: DeformConv,
    jet: bool = False,
) -> None:
    if input.ndim != 4:
        return columns.backward(gradients, grad, input, offset, mask, weight, options, jet)
    d_input, d_offset, d_mask, d_weight = gradients
    dtype = buffers.operand_dtype([grad, input, weight], [offset, mask])
    sizes, described = _describe(input, offset, mask, weight, options, dtype, jet, slopes=True)
    image = buffers.runs_last(input, sizes.run)
    d_image = None if d_input is None else buffers.runs_last(d_input, sizes.run)
    with taps.slopes(d_offset, d_mask, described, taps.from_channels(described.window)) as slopes:
        if _is_depthwise(sizes):
            return gather.backward(
                d_image,
                slopes,
                buffers.runs_last(grad, sizes.run),
                image,
                described,
                dtype,
                weight=_per_channel(weight, sizes),
                d_weight=None if d_weight is None else _per_channel(d_weight, sizes),
            )
        grad = buffers.pack(buffers.runs_last(grad, sizes.outputs // sizes.groups), dtype)
        sloped = slopes.offset.present or slopes.mask.present
        image = buffers.pack(image, dtype) if sloped or d_weight is not None else grad  # else never read
        if d_weight is not None:
            _weight_gradient(_by_tap(d_weight, sizes), grad, image, described, sizes)
        if sloped or d_image is not None:
            weight, channels = _pack_weight(weight, sizes, dtype), _channels(sizes, dtype)

            def run(sink: Sink) -> None:
                arguments = grad, image, weight, sink, slopes, described, channels
                launch(kernels.backward, plans.conv_backward(sizes), *arguments, **_product_settings(dtype))

            accumulate(d_image, dtype, grad.device, run)


def _weight_gradient(
    d_weight: Tensor, grad: Tensor, image: Tensor, described: taps.Taps, sizes: plans.ConvSizes
) -> None:
    dtype = image.dtype
    plan, count = plans.conv_weight(sizes)
    shape = (*d_weight.shape[:-2], *(buffers.padded(length, dtype) for length in d_weight.shape[-2:]))
    partial = grad.new_empty((count, *shape), dtype=buffers.sum_dtype(dtype))
    shares = kernels.Shares(count, sizes.images * plans.blocks(sizes.pixels, plan.tile.pixels))
    arguments = partial, grad, image, described, _channels(sizes, dtype), shares
    launch(kernels.backward_weight, plan, *arguments, **_product_settings(dtype))
    d_weight.copy_(buffers.unpadded(partial.sum(0) if count > 1 else partial[0], d_weight))


def _describe(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    options: DeformConv,
    dtype: torch.dtype,
    jet: bool,
    slopes: bool,
) -> tuple[plans.ConvSizes, taps.Taps]:
    height, width = weight.shape[2:]
    border = BORDERS[options.convention].for_kernels(slopes)
    window = taps.sliding_window(input, offset, height * width, options)
    window = window._replace(minor=width, x_first=False, closed=border.includes_low, clamped=border.clamps)
    (images, channels), (outputs, group_channels) = input.shape[:2], weight.shape[:2]
    depthwise = group_channels == 1 and outputs == channels
    run = channels // window.groups if depthwise else math.gcd(group_channels, channels // window.groups)
    groups = channels // group_channels
    sizes = plans.ConvSizes(images, window.pixels, channels, outputs, groups, window.groups, window.taps, run)
    return sizes, taps.describe(offset, mask, window, taps.from_channels(window), dtype, jet)


def _is_depthwise(sizes: plans.ConvSizes) -> bool:
    """Whether there is no matrix product: it is then an aggregation with a weight for each channel."""
    return sizes.groups == sizes.channels == sizes.outputs


def _per_channel(weight: Tensor, sizes: plans.ConvSizes) -> Tensor:
    """A depthwise weight viewed as (kh, kw, runs, run)."""
    return weight[:, 0].permute(1, 2, 0).unflatten(2, (-1, sizes.run))


def _by_tap(weight: Tensor, sizes: plans.ConvSizes) -> Tensor:
    """The weight viewed as (kh, kw, groups, a group's runs, run, a group's outputs)."""
    return weight.unflatten(1, (-1, sizes.run)).unflatten(0, (sizes.groups, -1)).permute(4, 5, 0, 2, 3, 1)


def _pack_weight(weight: Tensor, sizes: plans.ConvSizes, dtype: torch.dtype) -> Tensor:
    return buffers.pack(_by_tap(weight, sizes), dtype, axes=2)


def _channels(sizes: plans.ConvSizes, dtype: torch.dtype) -> kernels.Channels:
    outputs, runs, vector = sizes.outputs // sizes.groups, sizes.channels // sizes.run, buffers.vector(dtype)
    return kernels.Channels(
        sizes.groups,
        outputs,
        runs,
        runs // sizes.groups,
        runs // sizes.offset_groups,
        plans.blocks(sizes.run, vector),
        plans.blocks(outputs, vector),
    )


def _product_settings(dtype: torch.dtype) -> dict[str, Any]:
    """TF32 follows PyTorch's setting for matrix products, as torchvision's deformable convolution does."""
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.version.hip is None
    # A convolution's positions are plain sums, which fusing cannot change.
    return {"PRECISION": "tf32" if allowed and dtype == torch.float32 else "ieee", "enable_fp_fusion": True}
