"""``DCNv4.ext``. Its operators take positions and weights packed into one tensor."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from subpixel.compat.extensions import attention, dcnv3, passes
from subpixel.core.call import Call
from subpixel.ops import arguments as check

__all__ = ["dcnv4_backward", "dcnv4_forward", "flash_deform_attn_backward", "flash_deform_attn_forward"]


def dcnv4_forward(
    input: Tensor, offset_mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int,
    offset_scale: float, im2col_step: int, remove_center: int, d_stride: int, block_thread: int,
    softmax: bool,
) -> Tensor:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    call = functools.partial(_aggregate, window, group, group_channels, offset_scale, remove_center, softmax)
    return passes.forward(call, input, offset_mask)


def dcnv4_backward(
    input: Tensor, offset_mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int,
    offset_scale: float, im2col_step: int, grad_output: Tensor, remove_center: int, d_stride: int,
    block_thread: int, softmax: bool,
) -> list[Tensor]:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    call = functools.partial(_aggregate, window, group, group_channels, offset_scale, remove_center, softmax)
    return passes.backward(call, grad_output, input, offset_mask)


def _aggregate(
    window: Sequence[int], group: int, group_channels: int, offset_scale: float, remove_center: Any,
    softmax: bool, input: Tensor, offset_mask: Tensor,
) -> Call:  # fmt: skip
    """Each group has its offsets and then its weights. Padding follows the last group."""
    check.float_arrays({"input": input, "offset_mask": offset_mask})
    check.rank("offset_mask", offset_mask, 4, "N, Ho, Wo, 3·group·taps and padding")
    rows, columns = check.pair("kernel_size", window[:2])
    taps = rows * columns - check.flag("remove_center", remove_center)
    used = 3 * check.integer("group", group, 1) * taps
    if offset_mask.shape[3] < used:
        raise ValueError(f"offset_mask has {offset_mask.shape[3]} channels, expected at least {used}")
    offset, mask = offset_mask[..., :used].unflatten(3, (group, 3 * taps)).split([2 * taps, taps], 4)
    mask = passes.wide(mask).softmax(4) if softmax else mask
    return dcnv3.bind(window, group, group_channels, offset_scale, remove_center, input, offset, mask)


def flash_deform_attn_forward(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor, sampling_loc_attn: Tensor,
    im2col_step: int, K: int, d_stride: int, block_thread: int,
) -> Tensor:  # fmt: skip
    call = functools.partial(_attend, spatial_shapes, level_start_index, K)
    return passes.forward(call, value, sampling_loc_attn)


def flash_deform_attn_backward(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor, sampling_loc_attn: Tensor,
    grad_output: Tensor, im2col_step: int, K: int, d_stride: int, block_thread: int,
) -> list[Tensor]:  # fmt: skip
    call = functools.partial(_attend, spatial_shapes, level_start_index, K)
    return passes.backward(call, grad_output, value, sampling_loc_attn)


def _attend(shapes: Tensor, starts: Tensor, points: int, value: Tensor, packed: Tensor) -> Call:
    """Each head has its locations and then the logits of its weights."""
    check.float_arrays({"value": value, "sampling_loc_attn": packed})
    levels, count = len(shapes), len(shapes) * check.integer("K", points, 1)
    check.shape("sampling_loc_attn", packed, (*packed.shape[:3], 3 * count), "N, queries, heads, 3·levels·K")
    locations, logits = packed.split([2 * count, count], 3)
    weights = passes.wide(logits).softmax(3).unflatten(3, (levels, points))
    return attention.bind(shapes, starts, value, locations.unflatten(3, (levels, points, 2)), weights)
