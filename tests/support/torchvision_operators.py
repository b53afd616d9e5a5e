"""Direct calls of ``torch.ops.torchvision``, to compare a working extension with its stand-in."""

import torch

from support.modules import with_gradients
from support.peers import older


def results():
    generator, raw = torch.Generator().manual_seed(0), torch.ops.torchvision

    def randn(*shape):
        return torch.randn(*shape, generator=generator).requires_grad_()

    x, rois, grad = randn(2, 6, 5, 4), torch.tensor([[1, 0.3, 1.2, 7, 6.5]]), randn(1, 6, 2, 3).detach()
    pooled, channels = raw.ps_roi_align(x, rois, 0.5, 2, 3, -1)
    found = [
        with_gradients(raw.roi_align(x, rois, 0.5, 2, 3, -1, True), [x]),
        raw._roi_align_backward(grad, rois, 0.5, 2, 3, *x.shape, 2, False),
        [*with_gradients(pooled, [x]), channels],
        raw._ps_roi_align_backward(grad[:, :1], rois, channels, 0.5, 2, 3, 2, *x.shape),
    ]
    if not older("torchvision", "0.29"):
        found.append(raw.box_iou_rotated(*[randn(4, 5).detach().abs() * torch.tensor([1, 1, 4, 4, 90])] * 2))
    tensors = x, randn(4, 3, 3, 2), randn(2, 36, 3, 4), randn(2, 18, 3, 4), randn(4)
    for use_mask in (False, True):
        arguments = *tensors, 2, 1, 1, 1, 1, 2, 2, 3, use_mask
        result = raw.deform_conv2d(*arguments)
        with torch.no_grad():
            found += [result, raw._deform_conv2d_backward(result, *arguments)]
    return [*found, with_gradients(result, tensors)]
