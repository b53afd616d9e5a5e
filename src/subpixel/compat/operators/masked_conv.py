"""mmcv's masked convolution, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair


def masked_conv2d(
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    padding: IntOrPair = 0,
    stride: IntOrPair = 1,
) -> Tensor:
    """Convolve one image where ``mask`` is positive, and give 0 elsewhere. mmcv's has no gradient."""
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
    """Gather the windows with these corners in the padded image, as the columns of a matrix."""
    padded = F.pad(image[0], (pad_w, kernel_w, pad_h, kernel_h))
    rows = torch.arange(kernel_h, device=image.device)[:, None, None] + tops
    columns = torch.arange(kernel_w, device=image.device)[:, None] + lefts
    pixels = (rows * padded.shape[2] + columns).flatten().expand(len(padded), -1)
    return padded.flatten(1).gather(1, pixels).view(len(padded) * kernel_h * kernel_w, len(tops))


def masked_im2col(
    im: Tensor, mask_h_idx: Tensor, mask_w_idx: Tensor, col: Tensor, kernel_h: int, kernel_w: int, pad_h: int,
    pad_w: int,
) -> None:  # fmt: skip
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
