"""The functions of ``mmcv._ext``, with its names for their arguments.

Most write into their caller's tensors. As in mmcv, a gradient that is scattered is added to what is there.
"""

import importlib.util
import inspect
import math

import torch
from torch import Tensor

from subpixel.compat.hooks.errors import Function
from subpixel.compat.hooks.stand_ins import by_name
from subpixel.compat.operators import (
    attention,
    masked_conv,
    motion,
    passes,
    roi_align,
    roi_pool,
    rotated,
    suppression,
    sync_batch_norm,
)
from subpixel.compat.operators.carafe import carafe
from subpixel.compat.operators.focal_loss import sigmoid_focal_loss
from subpixel.compat.operators.tensors import check_rois, wide
from subpixel.compat.targets import basicsr, correlation_backend
from subpixel.ops import arguments as check


def _named(function: Function, names: str) -> Function:
    """Wrap ``function`` so that its arguments may also be given by these names."""
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names.split()]
    return passes.with_signature(function, function.__name__, parameters)


def buffer_start(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Cut a larger tensor to what a kernel reads: the start of each image. A contiguous one gives a view."""
    if tensor.shape == shape or tensor.ndim < 2 or min(shape[2:]) < 1:
        return tensor
    if tensor.shape[0] < shape[0] or math.prod(tensor.shape[1:]) < math.prod(shape[1:]):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, expected at least {shape} for these deformable groups"
        )
    return tensor[: shape[0]].flatten(1)[:, : math.prod(shape[1:])].reshape(shape)


def _starts(offset: Tensor, mask: Tensor, result: Tensor, numbers: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Cut the offset and the mask to size, since the modulated convolution checks neither."""
    check.float_arrays({"offset": offset, "mask": mask, "output": result})
    (batch, _, *size), taps = check.image("output", result, False), numbers[0] * numbers[1] * numbers[9]
    offset = buffer_start("offset", offset, (batch, 2 * taps, *size))
    return offset, buffer_start("mask", mask, (batch, taps, *size))


def _modulated_forward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, output: Tensor,
    columns: Tensor, *numbers: int,
) -> None:  # fmt: skip
    read = _starts(offset, mask, output, numbers)
    basicsr.modulated_deform_conv_forward(input, weight, bias, ones, *read, output, columns, *numbers)


def _modulated_backward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, columns: Tensor,
    grad_input: Tensor, grad_weight: Tensor, grad_bias: Tensor, grad_offset: Tensor, grad_mask: Tensor,
    grad_output: Tensor, *numbers: int,
) -> None:  # fmt: skip
    """Write the gradients. Those of a larger offset and mask go to the start of each image."""
    dense = grad_offset.contiguous(), grad_mask.contiguous()
    basicsr.modulated_deform_conv_backward(
        input, weight, bias, ones, *_starts(offset, mask, grad_output, numbers), columns,
        grad_input, grad_weight, grad_bias, *_starts(*dense, grad_output, numbers), grad_output, *numbers,
    )  # fmt: skip
    passes.write({"grad_offset": grad_offset, "grad_mask": grad_mask}, dense)


def ms_deform_attn_backward(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor, sampling_locations: Tensor,
    attention_weights: Tensor, grad_output: Tensor, grad_value: Tensor, grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor, im2col_step: int,
) -> None:  # fmt: skip
    """Add to ``grad_value``, and fill the gradients of the locations and the weights."""
    levels, samples = (value_spatial_shapes, value_level_start_index), (sampling_locations, attention_weights)
    grads = attention.ms_deform_attn_backward(value, *levels, *samples, grad_output, im2col_step)
    buffers = {"grad_value": grad_value, "grad_sampling_loc": grad_sampling_loc}
    passes.write(buffers | {"grad_attn_weight": grad_attn_weight}, grads, ["grad_value"])


def _mode(pool_mode: int) -> str:
    if pool_mode not in (0, 1):
        raise ValueError(f"pool_mode must be 0 for the maximum or 1 for the mean, got {pool_mode!r}")
    return "avg" if pool_mode else "max"


def roi_align_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor, aligned_height: int,
    aligned_width: int, spatial_scale: float, sampling_ratio: int, pool_mode: int, aligned: bool,
) -> None:  # fmt: skip
    """Fill ``output`` and, when pooling by the maximum, the positions of the maxima."""
    options = rois, (aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned, _mode(pool_mode)
    buffers, results = {"output": output}, [passes.forward(roi_align.bind, input, *options)]
    if not pool_mode:
        buffers |= {"argmax_y": argmax_y, "argmax_x": argmax_x}
        image = wide(input.detach())
        results += roi_align.argmax(roi_align.bind(image, *options), image)
    passes.write(buffers, results)


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, argmax_y: Tensor, argmax_x: Tensor, grad_input: Tensor,
    aligned_height: int, aligned_width: int, spatial_scale: float, sampling_ratio: int, pool_mode: int,
    aligned: bool,
) -> None:  # fmt: skip
    """Add to ``grad_input``, which does for the input too: pooling is linear once the maxima are picked."""
    options = rois, (aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned
    if _mode(pool_mode) == "avg":
        grads = passes.backward(roi_align.bind, grad_output, grad_input, *options)
    else:
        images = _images(rois, grad_input, grad_output, argmax_y=argmax_y, argmax_x=argmax_x)
        grads = passes.recomputed(roi_align.read_at, grad_output, grad_input, images, argmax_y, argmax_x)
    passes.write({"grad_input": grad_input}, grads, ["grad_input"])


def _images(rois: Tensor, grad_input: Tensor, grad_output: Tensor, **argmax: Tensor) -> Tensor:
    """Check all that a backward pass indexes with, and return the boxes' image indices."""
    check.float_arrays({"grad_input": grad_input, "grad_output": grad_output, "rois": rois})
    batch, channels, *_ = check.image("grad_input", grad_input, False)
    check_rois(rois)
    shape = len(rois), channels, *check.image("grad_output", grad_output, False)[2:]
    for name, tensor in argmax.items():
        check.shape(name, tensor, shape, "the result's")
    if not (rois[:, 0] < batch).all():
        raise ValueError(f"rois must have image indices below {batch}")
    return rois[:, 0].floor().long()


def roi_pool_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax: Tensor, pooled_height: int, pooled_width: int,
    spatial_scale: float,
) -> None:  # fmt: skip
    """Fill ``output``, and ``argmax`` with the number of the pixel that each bin took."""
    winners = roi_pool.roi_pool_argmax(input, rois, (pooled_height, pooled_width), spatial_scale)
    check.shape("argmax", argmax, tuple(winners.shape), "the result's")
    passes.write({"output": output}, [roi_pool.pick(input, rois, winners)])
    argmax.copy_(winners)


def roi_pool_backward(
    grad_output: Tensor, rois: Tensor, argmax: Tensor, grad_input: Tensor, pooled_height: int,
    pooled_width: int, spatial_scale: float,
) -> None:  # fmt: skip
    """Add each bin's gradient to the pixel of ``grad_input`` that ``argmax`` numbers."""
    images = _images(rois, grad_input, grad_output, argmax=argmax)
    if (images < 0).any() or (argmax >= grad_input.shape[2:].numel()).any():
        raise ValueError("rois and argmax must point into grad_input")
    grads = passes.recomputed(roi_pool.pick, grad_output, grad_input, rois, argmax.long())
    passes.write({"grad_input": grad_input}, grads, ["grad_input"])


def roi_align_rotated_forward(
    input: Tensor, rois: Tensor, output: Tensor, pooled_height: int, pooled_width: int, spatial_scale: float,
    sampling_ratio: int, aligned: bool, clockwise: bool,
) -> None:  # fmt: skip
    options = (pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned, clockwise
    passes.write({"output": output}, [rotated.roi_align_rotated(input, rois, *options)])


def _roi_align_rotated_backward(
    grad: Tensor, rois: Tensor, grad_input: Tensor, height: int, width: int, *options: object
) -> None:
    grads = passes.recomputed(rotated.roi_align_rotated, grad, grad_input, rois, (height, width), *options)
    passes.write({"grad_input": grad_input}, grads, ["grad_input"])


def deform_roi_pool_forward(
    input: Tensor, rois: Tensor, offset: Tensor, output: Tensor, pooled_height: int, pooled_width: int,
    spatial_scale: float, sampling_ratio: int, gamma: float,
) -> None:  # fmt: skip
    options = (pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma
    passes.write({"output": output}, [roi_pool.deform_roi_pool(input, rois, offset, *options)])


def deform_roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, grad_input: Tensor, grad_offset: Tensor,
    pooled_height: int, pooled_width: int, spatial_scale: float, sampling_ratio: int, gamma: float,
) -> None:  # fmt: skip
    """Add to ``grad_input`` and ``grad_offset``."""
    arguments = input, rois, offset, (pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma
    grads = passes.recomputed(roi_pool.deform_roi_pool, grad_output, *arguments, wanted=(0, 2))
    buffers = {"grad_input": grad_input, "grad_offset": grad_offset}
    passes.write(buffers, grads, added=buffers)


def carafe_naive_forward(
    features: Tensor, masks: Tensor, output: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> None:
    passes.write({"output": output}, [carafe(features, masks, kernel_size, group_size, scale_factor)])


def carafe_naive_backward(
    top_grad: Tensor, features: Tensor, masks: Tensor, bottom_grad: Tensor, mask_grad: Tensor,
    kernel_size: int, group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    grads = _carafe_gradients(top_grad, features, masks, kernel_size, group_size, scale_factor)
    buffers = {"bottom_grad": bottom_grad, "mask_grad": mask_grad}
    passes.write(buffers, grads, added=buffers)


@torch.no_grad()
def carafe_forward(
    features: Tensor, masks: Tensor, rfeatures: Tensor, routput: Tensor, rmasks: Tensor, output: Tensor,
    kernel_size: int, group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    """Fill ``output``, and ``rfeatures`` with the features, channels last, for the backward pass."""
    carafe_naive_forward(features, masks, output, kernel_size, group_size, scale_factor)
    last = features.movedim(1, 3)
    rfeatures.resize_(last.shape).copy_(last)


def carafe_backward(
    top_grad: Tensor, rfeatures: Tensor, masks: Tensor, rtop_grad: Tensor, rbottom_grad_hs: Tensor,
    rbottom_grad: Tensor, rmask_grad: Tensor, bottom_grad: Tensor, mask_grad: Tensor, kernel_size: int,
    group_size: int, scale_factor: int,
) -> None:  # fmt: skip
    check.rank("rfeatures", rfeatures, 4, "N, H, W, C")
    grads = _carafe_gradients(top_grad, rfeatures.movedim(3, 1), masks, kernel_size, group_size, scale_factor)
    passes.write({"bottom_grad": bottom_grad, "mask_grad": mask_grad}, grads)


def _carafe_gradients(grad: Tensor, features: Tensor, masks: Tensor, *options: int) -> list[Tensor]:
    return passes.recomputed(carafe, grad, features, masks, *options, wanted=(0, 1))


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    passes.write({"output": output}, [_focal_loss(input, target, weight, gamma, alpha)])


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Write the slope of each loss. The caller multiplies it by the incoming gradient."""
    slopes = passes.recomputed(_focal_loss, torch.ones_like(input), input, target, weight, gamma, alpha)
    passes.write({"grad_input": grad_input}, slopes)


def _focal_loss(input: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    return sigmoid_focal_loss(input, target, gamma, alpha, weight if weight.numel() else None, "none")


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """List the boxes that are kept. ``offset`` is 1 where a box includes its last pixel."""
    if importlib.util.find_spec("torchvision") is None:
        return suppression.nms(boxes, scores, iou_threshold, offset)
    import torchvision  # compiled if it can be; patch() supplies its operator otherwise

    dtype = torch.promote_types(torch.promote_types(boxes.dtype, scores.dtype), torch.float32)
    boxes = boxes.to(dtype)
    boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1)
    return torchvision.ops.nms(boxes, scores.to(dtype), iou_threshold)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    ious.copy_(rotated.box_iou_rotated(boxes1, boxes2, ("iou", "iof")[mode_flag], aligned).view_as(ious))


def nms_rotated(
    dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, labels: Tensor, iou_threshold: float,
    multi_label: bool,
) -> Tensor:  # fmt: skip
    """List the boxes that are kept. Like mmcv's kernels, it ignores the labels in the last column."""
    return rotated.nms_rotated(dets[:, :5] if multi_label else dets, scores, iou_threshold)


def _correlation_forward(input1: Tensor, input2: Tensor, output: Tensor, *numbers: int) -> None:
    passes.write({"output": output}, [motion.sample_by_numbers(input1, input2, *numbers)])


def _correlation_backward(
    grad_output: Tensor, input1: Tensor, input2: Tensor, grad_input1: Tensor, grad_input2: Tensor,
    *numbers: int,
) -> None:  # fmt: skip
    grads = correlation_backend.backward(input1, input2, grad_output, *numbers)
    passes.write({"grad_input1": grad_input1, "grad_input2": grad_input2}, grads)


_PATCH = "kH kW patchH patchW padH padW dilationH dilationW dilation_patchH dilation_patchW dH dW"
_WINDOW = "kW kH dW dH padW padH dilationW dilationH group deformable_group"
_MODULATED = (
    "kernel_h kernel_w stride_h stride_w pad_h pad_w dilation_h dilation_w group deformable_group with_bias"
)

# These also take the place of a compiled mmcv's.
REPLACED = by_name(roi_align_forward, roi_align_backward, ms_deform_attn_backward) | {
    "ms_deform_attn_forward": _named(
        attention.ms_deform_attn_forward,
        "value value_spatial_shapes value_level_start_index sampling_locations attention_weights im2col_step",
    ),
    "deform_conv_forward": _named(
        basicsr.deform_conv_forward, f"input weight offset output columns ones {_WINDOW} im2col_step"
    ),
    "deform_conv_backward_input": _named(
        basicsr.deform_conv_backward_input,
        f"input offset gradOutput gradInput gradOffset weight columns {_WINDOW} im2col_step",
    ),
    "deform_conv_backward_parameters": _named(
        basicsr.deform_conv_backward_parameters,
        f"input offset gradOutput gradWeight columns ones {_WINDOW} scale im2col_step",
    ),
    "modulated_deform_conv_forward": _named(
        _modulated_forward, f"input weight bias ones offset mask output columns {_MODULATED}"
    ),
    "modulated_deform_conv_backward": _named(
        _modulated_backward,
        "input weight bias ones offset mask columns grad_input grad_weight grad_bias grad_offset grad_mask "
        f"grad_output {_MODULATED}",
    ),
}

# A compiled mmcv keeps its own.
SUPPLIED: dict[str, Function] = by_name(
    roi_pool_forward, roi_pool_backward, roi_align_rotated_forward, deform_roi_pool_forward,
    deform_roi_pool_backward, carafe_forward, carafe_backward, carafe_naive_forward, carafe_naive_backward,
    sigmoid_focal_loss_forward, sigmoid_focal_loss_backward, nms, suppression.nms_match, nms_rotated,
    box_iou_rotated,
) | {
    "roi_align_rotated_backward": _named(  # mmcv's names for the tensors are not in the order of their roles
        _roi_align_rotated_backward,
        "rois grad_input grad_output pooled_height pooled_width "
        "spatial_scale sampling_ratio aligned clockwise",
    ),
    "correlation_forward": _named(_correlation_forward, f"input1 input2 output {_PATCH}"),
    "correlation_backward": _named(
        _correlation_backward, f"grad_output input1 input2 grad_input1 grad_input2 {_PATCH}"
    ),
    "softnms": suppression.soft_nms,
    "masked_im2col_forward": masked_conv.masked_im2col,
    "masked_col2im_forward": masked_conv.masked_col2im,
    "sync_bn_forward_mean": sync_batch_norm.forward_mean,
    "sync_bn_forward_var": sync_batch_norm.forward_var,
    "sync_bn_forward_output": sync_batch_norm.forward_output,
    "sync_bn_backward_param": sync_batch_norm.backward_param,
    "sync_bn_backward_data": sync_batch_norm.backward_data,
}  # fmt: skip
