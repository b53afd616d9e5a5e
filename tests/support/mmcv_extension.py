"""The part of a compiled ``mmcv._ext`` that mmdet's layers need, on torchvision's kernels.

It reads buffers as mmcv's kernels do. A real one takes a compiler and many minutes to build.
"""

import torch
import torchvision  # noqa: F401  # registers its operators

KERNELS = torch.ops.torchvision


def _start(tensor, channels, like):
    """The start of each image's buffer."""
    shape = (len(like), channels, *like.shape[2:])
    return tensor.flatten(1)[:, : channels * like[0, 0].numel()].view(shape)


def _operands(input, weight, bias, offset, mask, like, options):
    taps = options["deformable_group"] * weight[0, 0].numel()
    bias = bias.to(input.dtype) if options["with_bias"] else input.new_zeros(len(weight))
    window = [options[f"{name}_{axis}"] for name in ("stride", "pad", "dilation") for axis in "hw"]
    tensors = (
        input,
        weight,
        _start(offset.contiguous(), 2 * taps, like),
        _start(mask.contiguous(), taps, like),
        bias,
    )
    return *tensors, *window, options["group"], options["deformable_group"], True


def modulated_deform_conv_forward(input, weight, bias, _, offset, mask, output, __, **options):
    output.copy_(KERNELS.deform_conv2d(*_operands(input, weight, bias, offset, mask, output, options)))


def modulated_deform_conv_backward(input, weight, bias, _, offset, mask, __, *gradients, **options):
    d_input, d_weight, d_bias, d_offset, d_mask, grad = gradients
    operands = _operands(input, weight, bias, offset, mask, grad, options)
    found = KERNELS._deform_conv2d_backward(
        *[x.double() if torch.is_tensor(x) else x for x in (grad, *operands)]
    )
    d_input.copy_(found[0]), d_weight.copy_(found[1])
    for whole, part in ((d_offset, found[2]), (d_mask, found[3])):
        whole.copy_(
            torch.nn.functional.pad(part.flatten(1), (0, whole[0].numel() - part[0].numel())).view(
                whole.shape
            )
        )
    if options["with_bias"]:
        d_bias.copy_(found[4])


def roi_align_forward(input, rois, output, _, __, *, spatial_scale, sampling_ratio, aligned, **options):
    output.copy_(KERNELS.roi_align(input, rois, spatial_scale, *output.shape[2:], sampling_ratio, aligned))


def roi_align_backward(grad, rois, _, __, d_input, *, spatial_scale, sampling_ratio, aligned, **options):
    sizes = *grad.shape[2:], *d_input.shape
    d_input.copy_(KERNELS._roi_align_backward(grad, rois, spatial_scale, *sizes, sampling_ratio, aligned))
