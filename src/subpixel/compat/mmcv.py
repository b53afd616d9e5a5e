"""mmcv's deformable convolutions, RoI Align and deformable attention, with its signatures and dtypes.

Each is an ``autograd.Function`` that can be differentiated once and wants the batch to be a
multiple of ``im2col_step``. Replacing its ``apply``, not the compiled kernel below, lifts both limits.
"""

from types import ModuleType
from typing import Any

from torch import Tensor

from subpixel.compat import mmcv_extension
from subpixel.compat.attention import attend
from subpixel.compat.detection import masked_conv2d, roi_pool, sigmoid_focal_loss
from subpixel.compat.extensions.attention import flat_outside, packed
from subpixel.compat.mmcv_kernels import buffer_start
from subpixel.compat.mmcv_sampling import carafe, deform_roi_pool
from subpixel.compat.rotated import roi_align_rotated
from subpixel.compat.routing import Original
from subpixel.core.window import conv_size
from subpixel.frameworks.torch.adapter import values
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.frameworks.torch.layout import with_contiguous_gradient
from subpixel.ops import arguments as check
from subpixel.ops import deform_attention as attention
from subpixel.ops import deform_conv
from subpixel.ops import roi_align as pooling
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.deform_conv.record import DeformConv

__all__ = [
    "attend",
    "carafe",
    "deform_roi_pool",
    "masked_conv2d",
    "roi_align_rotated",
    "roi_pool",
    "sigmoid_focal_loss",
]

prepare = mmcv_extension.provide


def abilities(module: ModuleType, name: str) -> Original:
    return mmcv_extension.abilities(module.ext_module) if name.endswith("Function") else Original()


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    if bias is not False:
        raise ValueError(f"bias must be False in mmcv's deform_conv2d, got {bias!r}")
    return _convolve(input, offset, None, weight, None, stride, padding, dilation, groups, deform_groups)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """mmcv checks neither offset nor mask. Of larger ones, as DyHead passes, it reads each image's start."""
    if input.ndim == weight.ndim == 4:
        window = DeformConv(
            check.pair("stride", stride), check.padding(padding), check.pair("dilation", dilation), ""
        )
        size, taps = conv_size(input.shape[2:], weight.shape[2:], window), weight.shape[2] * weight.shape[3]
        offset = buffer_start("offset", offset, (input.shape[0], 2 * deform_groups * taps, *size))
        mask = (
            None
            if mask is None
            else buffer_start("mask", mask, (input.shape[0], deform_groups * taps, *size))
        )
    return _convolve(input, offset, mask, weight, bias, stride, padding, dilation, groups, deform_groups)


def _convolve(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntOrPair,
    padding: IntOrPair,
    dilation: IntOrPair,
    groups: int,
    deform_groups: int,
) -> Tensor:
    # We infer both group counts from the shapes, which must then agree with the counts given.
    for name, tensor in (("input", input), ("offset", offset), ("weight", weight)):
        check.rank(name, tensor, 4, "O, C/groups, kh, kw" if name == "weight" else "N, C, H, W")
    channels = (input.shape[0], groups * weight.shape[1], *input.shape[2:])
    check.shape("input", input, channels, f"groups = {groups} times the channels of weight")
    channels = (offset.shape[0], 2 * deform_groups * weight.shape[2] * weight.shape[3], *offset.shape[2:])
    check.shape("offset", offset, channels, f"2·kh·kw channels for each of deform_groups = {deform_groups}")

    input, weight = input.to(offset.dtype), weight.to(offset.dtype)  # mmcv's form of mixed precision
    with without_autocast(input):
        result = deform_conv.deform_conv2d(
            input, offset, weight, bias, stride, padding, dilation, mask, convention="mmcv"
        )
    return result.contiguous()


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    mode = check.choice("pool_mode", pool_mode, ("avg", "max"))
    return pooling.roi_align(
        with_contiguous_gradient(input),
        rois,
        output_size,
        spatial_scale,
        sampling_ratio,
        aligned,
        mode=mode,
        data_format="NCHW",
    )


def deform_attention(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: Any,
) -> Tensor:
    shapes, starts = values(value_spatial_shapes), values(value_level_start_index)
    if shapes is not None and starts is not None:
        value = packed(value, shapes.tolist(), starts.tolist())
    locations = flat_outside(sampling_locations, value_spatial_shapes)
    return attention.deform_attention(value, value_spatial_shapes, locations, attention_weights)
