"""``DCNv4.ext``. Its operators take positions and weights packed into one tensor."""

import contextlib
import importlib
from types import SimpleNamespace

import torch
from torch import Tensor

from subpixel.compat.hooks import edits, stand_ins
from subpixel.compat.operators import attention, passes
from subpixel.compat.operators.tensors import wide
from subpixel.compat.targets import internimage
from subpixel.core.call import Call
from subpixel.ops import arguments as check


def surround() -> contextlib.ExitStack:
    """Feign a GPU during an import that looks up GPU 0 in a table, for a number that it never uses."""
    undo = contextlib.ExitStack()
    with contextlib.suppress(ImportError):  # then the module will say so itself
        if stand_ins.is_served(importlib.import_module("DCNv4.ext")):
            gpu = SimpleNamespace(major=8, minor=0)
            edits.set_attribute(torch.cuda, "get_device_properties", lambda *_: gpu, until=undo)
    return undo


def _bind_dcn(
    input: Tensor, offset_mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int,
    offset_scale: float, im2col_step: int, remove_center: int, d_stride: int, block_thread: int,
    softmax: bool,
) -> Call:  # fmt: skip
    """Unpack ``offset_mask``, in which each group has its offsets and then its weights. Padding follows."""
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    check.float_arrays({"input": input, "offset_mask": offset_mask})
    check.rank("offset_mask", offset_mask, 4, "N, Ho, Wo, 3·group·taps and padding")
    rows, columns = check.pair("kernel_size", window[:2])
    taps = rows * columns - check.flag("remove_center", remove_center)
    used = 3 * check.integer("group", group, 1) * taps
    if offset_mask.shape[3] < used:
        raise ValueError(f"offset_mask has {offset_mask.shape[3]} channels, expected at least {used}")
    offset, mask = offset_mask[..., :used].unflatten(3, (group, 3 * taps)).split([2 * taps, taps], 4)
    mask = wide(mask).softmax(4) if softmax else mask
    return internimage.bind(
        input, offset, mask, *window, group, group_channels, offset_scale, 1, remove_center
    )


def _bind_attention(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor, sampling_loc_attn: Tensor,
    im2col_step: int, K: int, d_stride: int, block_thread: int,
) -> Call:  # fmt: skip
    """Unpack ``sampling_loc_attn``, in which each head has its locations and then its weights' logits."""
    packed, levels = sampling_loc_attn, len(spatial_shapes)
    check.float_arrays({"value": value, "sampling_loc_attn": packed})
    count = levels * check.integer("K", K, 1)
    check.shape("sampling_loc_attn", packed, (*packed.shape[:3], 3 * count), "N, queries, heads, 3·levels·K")
    locations, logits = packed.split([2 * count, count], 3)
    samples = locations.unflatten(3, (levels, K, 2)), wide(logits).softmax(3).unflatten(3, (levels, K))
    return attention.bind(value, spatial_shapes, level_start_index, *samples, im2col_step)


dcnv4_forward, dcnv4_backward = passes.pair(
    "dcnv4", _bind_dcn, gradients=("input", "offset_mask"), grad_after="im2col_step"
)
flash_deform_attn_forward, flash_deform_attn_backward = passes.pair(
    "flash_deform_attn",
    _bind_attention,
    gradients=("value", "sampling_loc_attn"),
    grad_after="sampling_loc_attn",
)
FUNCTIONS = stand_ins.by_name(
    dcnv4_forward, dcnv4_backward, flash_deform_attn_forward, flash_deform_attn_backward
)
