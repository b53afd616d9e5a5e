"""The sampling nodes that mmcv, mmdeploy and InternImage write.

Each computes what the PyTorch layer that was exported computes.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from subpixel.compat.operators.carafe import carafe
from subpixel.compat.operators.roi_pool import deform_roi_pool
from subpixel.compat.operators.rotated import roi_align_rotated
from subpixel.frameworks.torch.releases import is_exporting
from subpixel.onnx.converters.grids import grid_sample_node
from subpixel.onnx.converters.indexing import gather_nd
from subpixel.onnx.converters.layers import instance_norm
from subpixel.onnx.converters.sampling import deform_conv, pool_boxes, resize_node
from subpixel.onnx.converters.table import Fixed, Floats, Ints, converts
from subpixel.onnx.converters.traced import refuse_tracing
from subpixel.onnx.converters.widening import real
from subpixel.ops.deform_aggregate import deform_aggregate
from subpixel.ops.deform_attention import deform_attention
from subpixel.ops.sample.grid import MODES, PADDING_MODES

Flag = Literal[0, 1]


def _pair(value: int | Ints) -> Ints:
    return [value, value] if isinstance(value, int) else value


def _whole(name: str, number: float) -> int:
    """Convert an attribute that mmcv writes as a float to the integer that it stands for."""
    if number % 1:
        raise ValueError(f"{name} must be a whole number, got {number}")
    return int(number)


@converts("mmcv.MMCVModulatedDeformConv2d")
def modulated_deform_conv(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Ints = 1,
    padding: int | Ints = 0,
    dilation: int | Ints = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    sides = _pair(padding)
    pads = sides[::2] + sides[1::2] if len(sides) == 4 else 2 * sides  # mmdeploy's: top, bottom, left, right
    return deform_conv(
        x, weight, offset, bias, mask,
        dilations=_pair(dilation), group=groups, offset_group=deform_groups, pads=pads, strides=_pair(stride),
    )  # fmt: skip


@converts("mmcv.MMCVDeformConv2d")
def plain_deform_conv(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    *,
    stride: int | Ints = 1,
    padding: int | Ints = 0,
    dilation: int | Ints = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: Literal[0] = 0,
    im2col_step: int = 32,
) -> Tensor:
    return modulated_deform_conv(
        x, offset, None, weight,
        stride=stride, padding=padding, dilation=dilation, groups=groups, deform_groups=deform_groups,
    )  # fmt: skip


@converts("mmdeploy.TRTDCNv3")
def dcnv3(
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    *,
    kernel_h: int,
    kernel_w: int,
    stride_h: int = 1,
    stride_w: int = 1,
    pad_h: int = 0,
    pad_w: int = 0,
    dilation_h: int = 1,
    dilation_w: int = 1,
    group: int,
    group_channels: int,
    offset_scale: float = 1.0,
    im2col_step: int = 256,
    remove_center: Flag = 0,
) -> Tensor:
    taps = kernel_h * kernel_w - remove_center
    if x.shape[-1] != group * group_channels or mask.shape[-1] != group * taps:
        raise ValueError(
            f"group={group} and group_channels={group_channels} contradict the shapes of input "
            f"{tuple(x.shape)} and of mask {tuple(mask.shape)}, for {taps} taps"
        )
    return deform_aggregate(
        x, offset, mask, (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w),
        offset_scale=offset_scale, remove_center=bool(remove_center), data_format="NHWC",
    )  # fmt: skip


@converts("mmdeploy.MMCVMultiScaleDeformableAttention")
def attention(
    value: Tensor, shapes: Fixed, starts: Fixed, locations: Tensor, weights: Tensor, *, im2col_step: int = 64
) -> Tensor:
    result = deform_attention(value, shapes, locations, weights)
    if not (is_exporting() or starts.is_meta):
        areas = shapes.prod(1)
        if starts.tolist() != (expected := (areas.cumsum(0) - areas).tolist()):
            raise ValueError(f"level_start_index must be {expected} for these levels, got {starts.tolist()}")
    return result


@converts("mmcv.grid_sampler")
def grid_sampler(
    x: Tensor,
    grid: Tensor,
    *,
    interpolation_mode: Literal[0, 1, 2] = 0,
    padding_mode: Literal[0, 1, 2] = 0,
    align_corners: Flag = 0,
) -> Tensor:
    mode, padding = MODES[interpolation_mode], PADDING_MODES[padding_mode]
    return grid_sample_node(x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)


@converts("mmdeploy.TRTBicubicInterpolate")
def bicubic(x: Tensor, *, scale_factor: float | Floats, align_corners: Flag = 0) -> Tensor:
    return resize_node(
        x,
        scales=scale_factor if isinstance(scale_factor, list) else [scale_factor] * 2,
        mode="cubic",
        axes=[2, 3],
        coordinate_transformation_mode="align_corners" if align_corners else "half_pixel",
        opset=18,
    )


@converts("mmcv.MMCVCARAFE", "mmcv.MMCVCARAFENaive")
def reassemble(
    x: Tensor, masks: Tensor, *, kernel_size: int, group_size: int, scale_factor: float | int
) -> Tensor:
    return carafe(x, masks, kernel_size, group_size, _whole("scale_factor", scale_factor))


@converts("mmcv.MMCVRoiAlign", "mmcv.MMCVRoIAlign")
def upright_rois(
    x: Tensor,
    rois: Fixed,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    mode: Literal["avg", "max"] = "avg",
    aligned: Flag = 1,
) -> Tensor:
    return pool_boxes(x, rois, (output_height, output_width), spatial_scale, sampling_ratio, aligned, mode)


@converts("mmcv.MMCVRoIAlignRotated")
def rotated_rois(
    x: Tensor,
    rois: Fixed,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: Flag = 1,
    clockwise: Flag = 0,
) -> Tensor:
    refuse_tracing("Rotated RoI Align")
    size = output_height, output_width
    return roi_align_rotated(x, rois, size, spatial_scale, sampling_ratio, bool(aligned), bool(clockwise))


@converts("mmcv.MMCVDeformRoIPool")
def deformed_rois(
    x: Tensor,
    rois: Fixed,
    offset: Tensor | None = None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: float | int = 0,
    gamma: float = 0.1,
) -> Tensor:
    ratio = _whole("sampling_ratio", sampling_ratio)
    return deform_roi_pool(x, rois, offset, (pooled_height, pooled_width), spatial_scale, ratio, gamma)


def _by_level(
    pool: Callable[[Tensor, Tensor, float], Tensor],
    maps: Sequence[Tensor],
    rois: Tensor,
    columns: Literal[5, 6],
    strides: Floats,
    finest: int,
    growth: float,
) -> Tensor:
    """Pool each box from the map that its area picks, after its sides have grown by a positive ``growth``."""
    if len(strides) != len(maps) or not all(stride > 0 for stride in strides):
        raise ValueError(f"featmap_strides must have a positive stride for {len(maps)} maps, got {strides}")
    if rois.ndim != 2 or rois.shape[1] != columns:
        raise ValueError(f"rois has shape {tuple(rois.shape)}, expected (K, {columns})")
    images, first, second, angle = real(rois).split([1, 2, 2, columns - 5], 1)
    sides = second if columns == 6 else second - first
    levels = (sides.prod(1, keepdim=True).sqrt() / finest + 1e-6).log2().floor()
    levels = levels.nan_to_num().clamp(0, len(maps) - 1)
    if growth > 0 and growth != 1:
        more = sides * (growth - 1)
        first, second = (first, second + more) if columns == 6 else (first - more / 2, second + more / 2)
    # A negative image index gives zeros, so no shape depends on the boxes.
    parts = [
        pool(x, torch.cat([images.where(levels == level, -1), first, second, angle], 1), 1 / stride)
        for level, (x, stride) in enumerate(zip(maps, strides, strict=True))
    ]
    return sum(parts[1:], parts[0])


@converts("mmdeploy.MMCVMultiLevelRoiAlign")
def upright_levels(
    rois: Fixed,
    *maps: Tensor,
    output_height: int = 7,
    output_width: int = 7,
    pool_mode: Flag = 1,
    sampling_ratio: int = 2,
    roi_scale_factor: float = -1.0,
    finest_scale: int = 56,
    featmap_strides: Floats,
    aligned: Flag = 0,
) -> Tensor:
    def pool(x: Tensor, boxes: Tensor, scale: float) -> Tensor:
        size = output_height, output_width
        return pool_boxes(x, boxes, size, scale, sampling_ratio, aligned, "avg" if pool_mode else "max")

    return _by_level(pool, maps, rois, 5, featmap_strides, finest_scale, roi_scale_factor)


@converts("mmdeploy.MMCVMultiLevelRotatedRoiAlign")
def rotated_levels(
    rois: Fixed,
    *maps: Tensor,
    output_height: int = 7,
    output_width: int = 7,
    clockwise: Flag = 0,
    sampling_ratio: int = 2,
    roi_scale_factor: float = -1.0,
    finest_scale: int = 56,
    featmap_strides: Floats,
    aligned: Flag = 0,
) -> Tensor:
    def pool(x: Tensor, boxes: Tensor, scale: float) -> Tensor:
        return rotated_rois(
            x, boxes, output_height=output_height, output_width=output_width, spatial_scale=scale,
            sampling_ratio=sampling_ratio, aligned=aligned, clockwise=clockwise,
        )  # fmt: skip

    return _by_level(pool, maps, rois, 6, featmap_strides, finest_scale, roi_scale_factor)


# The rest stand beside those in every detector that mmdeploy exports for TensorRT.


@converts("mmdeploy.GatherTopk")
def gather_top(x: Tensor, indices: Fixed) -> Tensor:
    return gather_nd(x, indices[..., None], batch_dims=indices.ndim - 1)


@converts("mmdeploy.GridPriorsTRT")
def grid_priors(anchors: Tensor, rows: Fixed, columns: Fixed, *, stride_h: int, stride_w: int) -> Tensor:
    """Return the anchors of each cell, row by row. Only the lengths of ``rows`` and ``columns`` count."""
    y, x = (torch.arange(cells.shape[0], device=anchors.device) for cells in (rows, columns))
    shifts = torch.stack(torch.meshgrid(x * stride_w, y * stride_h, indexing="xy") * 2, 2)
    return (shifts[:, :, None].to(anchors.dtype) + anchors).flatten(0, 2)


@converts("mmdeploy.TRTInstanceNormalization")
def group_norm_core(x: Tensor, scale: Fixed, bias: Fixed, *, epsilon: float = 1e-5) -> Tensor:
    """Normalise as the middle of a group normalisation, whose learned scale and bias follow it."""
    return instance_norm(x, scale, bias, epsilon=epsilon)
