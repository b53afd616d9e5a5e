"""mmcv's RoI pooling, focal loss and masked convolution in plain PyTorch, which detectors also need."""

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair


def roi_pool(input: Tensor, rois: Tensor, output_size: IntOrPair, spatial_scale: float = 1.0) -> Tensor:
    """The maximum over the pixels that each bin touches; 0 for a bin that touches none.

    A box spans ``x1·scale`` to ``(x2 + 1)·scale``. torchvision's ``roi_pool`` rounds it first.
    """
    return pick(input, rois, roi_pool_argmax(input, rois, output_size, spatial_scale))


def pick(input: Tensor, rois: Tensor, argmax: Tensor) -> Tensor:
    """The pixels that ``argmax`` numbers in each box's image, and 0 where it is −1."""
    images = rois[:, 0].long().to(input.device)[:, None, None, None]
    channels = torch.arange(input.shape[1], device=input.device)[:, None, None]
    return torch.where(argmax >= 0, input.flatten(2)[images, channels, argmax.clamp(min=0)], 0).contiguous()


def roi_pool_argmax(input: Tensor, rois: Tensor, output_size: IntOrPair, spatial_scale: float) -> Tensor:
    """The pixel that each bin of :func:`roi_pool` takes, numbered row by row, or −1."""
    check.float_arrays({"input": input})
    check.rank("input", input, 4, "N, C, H, W")
    check.rank("rois", rois, 2, "K, 5")
    check.shape("rois", rois, (len(rois), 5), "image index, x1, y1, x2, y2")
    bins = check.pair("output_size", output_size)
    batch, channels, height, width = input.shape
    rois = rois.detach().to("cpu", torch.promote_types(rois.dtype, torch.float32))
    if not ((rois[:, 0] >= 0) & (rois[:, 0] < batch)).all():
        raise ValueError(f"rois must have image indices from 0 to {batch - 1}")
    top, bottom = _bin_edges(rois[:, 2], rois[:, 4], spatial_scale, bins[0], height)
    left, right = _bin_edges(rois[:, 1], rois[:, 3], spatial_scale, bins[1], width)
    filled = (bottom > top)[:, :, None] & (right > left)[:, None, :]

    planes = input.flatten(2)
    images = rois[:, 0].long()
    winners = torch.zeros(len(rois), channels, *bins, dtype=torch.long, device=input.device)
    for box in filled.flatten(1).any(1).nonzero()[:, 0].tolist():
        rows, columns = _bin_pixels(top[box], bottom[box]), _bin_pixels(left[box], right[box])
        pixels = (rows[:, None, :, None] * width + columns[None, :, None, :]).flatten(2).to(input.device)
        best = planes[int(images[box])].detach()[:, pixels].argmax(3, keepdim=True)
        winners[box] = pixels.expand(channels, -1, -1, -1).gather(3, best)[..., 0]
    return torch.where(filled[:, None].to(input.device), winners, -1)


def _bin_edges(low: Tensor, high: Tensor, scale: float, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """The first pixel of each bin and the one after its last, as (K, bins). A reversed box has none."""
    start = low * scale
    length = (high + 1) * scale - start
    edges = torch.arange(bins + 1) * (length / bins)[:, None] + start[:, None]
    edges = torch.where((length > 0)[:, None], edges, 0).nan_to_num().clamp(0, size)
    return edges[:, :-1].floor().long(), edges[:, 1:].ceil().long()


def _bin_pixels(first: Tensor, end: Tensor) -> Tensor:
    """The pixels of each bin, with the last repeated up to the longest bin's count."""
    steps = torch.arange(int((end - first).max()))
    return torch.minimum(first[:, None] + steps, end[:, None] - 1).clamp(min=0)


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Focal loss of (N, C) logits for (N,) classes, where class C is the background.

    ``weight`` scales a row by the entry of its class. ``"mean"`` divides the sum by N, not by N·C.
    """
    check.choice("reduction", reduction, ("none", "mean", "sum"))
    check.rank("input", input, 2, "N, classes")
    rows, classes = input.shape
    check.shape("target", target, (rows,), "one class a row of input")
    if target.dtype != torch.long:
        raise TypeError(f"target must hold int64 classes, got {target.dtype}")
    logits = input.to(torch.promote_types(input.dtype, torch.float32))
    positive = target[:, None] == torch.arange(classes, device=input.device)
    margin = torch.where(positive, logits, -logits)
    loss = -torch.exp(gamma * F.logsigmoid(-margin)) * F.logsigmoid(margin)
    loss = torch.where(positive, alpha * loss, (1 - alpha) * loss)
    if weight is not None:
        check.shape("weight", weight, (classes,), "one value a class")
        if ((target < 0) | (target >= classes)).any():
            raise ValueError(f"with weight, target must be from 0 to {classes - 1}: the background has none")
        loss = loss * weight.detach()[target, None]
    if reduction != "none":
        loss = loss.sum() / (rows if reduction == "mean" else 1)
    return loss.to(input.dtype)


def masked_conv2d(
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    padding: IntOrPair = 0,
    stride: IntOrPair = 1,
) -> Tensor:
    """The convolution of one image where ``mask`` is positive, and 0 elsewhere. mmcv's has no gradient."""
    check.float_arrays({"features": features, "weight": weight, "bias": bias})
    _, channels, height, width = check.image("features", features, False)
    check.shape("features", features, (1, channels, height, width), "one image")
    check.shape("mask", mask, (1, height, width), "one value a pixel of features")
    check.rank("weight", weight, 4, "O, C, kh, kw")
    check.shape("weight", weight, (len(weight), channels, *weight.shape[2:]), "all channels, in one group")
    if check.pair("stride", stride) != (1, 1):
        raise ValueError(f"stride must be 1, got {stride}")
    (kernel_h, kernel_w), (pad_h, pad_w) = weight.shape[2:], check.pair("padding", padding, 0)
    size = height + 2 * pad_h - kernel_h + 1, width + 2 * pad_w - kernel_w + 1
    rows, columns = (mask[0] > 0).nonzero().T
    windows = _windows(features, rows, columns, kernel_h, kernel_w, pad_h, pad_w)
    output = features.new_zeros(1, len(weight), *size)
    masked_col2im(bias[:, None].addmm(weight.flatten(1), windows), rows, columns, output, *size, len(weight))
    return output


def _windows(
    image: Tensor, tops: Tensor, lefts: Tensor, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int
) -> Tensor:
    padded = F.pad(image[0], (pad_w, kernel_w, pad_h, kernel_h))
    rows = torch.arange(kernel_h, device=image.device)[:, None, None] + tops
    columns = torch.arange(kernel_w, device=image.device)[:, None] + lefts
    pixels = (rows * padded.shape[2] + columns).flatten().expand(len(padded), -1)
    return padded.flatten(1).gather(1, pixels).view(len(padded) * kernel_h * kernel_w, len(tops))


def masked_im2col(
    im: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    col: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    """Fill ``col``, (C·kh·kw, count), with the windows of one image for the given output pixels."""
    shape = (im.shape[1] * kernel_h * kernel_w, len(mask_h_idx))
    if col.shape != shape:
        raise ValueError(f"weight must have the {im.shape[1]} channels of features, in one group")
    col.copy_(_windows(im.detach(), mask_h_idx, mask_w_idx, kernel_h, kernel_w, pad_h, pad_w))


def masked_col2im(
    col: Tensor, mask_h_idx: Tensor, mask_w_idx: Tensor, im: Tensor, height: int, width: int, channels: int
) -> None:
    """Put the (channels, count) results at their pixels of ``im``."""
    if ((mask_h_idx >= height) | (mask_w_idx >= width)).any():
        raise ValueError(f"mask is set outside the {height}×{width} result: the padding is too small for it")
    im[0][:, mask_h_idx, mask_w_idx] = col.to(im.dtype)
