"""Forward-Warp's ``forward_warp_cuda``. Its flow is (N, H, W, 2), with x first."""

import math

import torch
from torch import Tensor

from subpixel.compat.hooks.stand_ins import by_name
from subpixel.compat.operators import motion, passes
from subpixel.ops import arguments as check

_BILINEAR, _NEAREST = 0, 1


def _landings(im0: Tensor, flow: Tensor, mode: int) -> tuple[Tensor, ...]:
    """Check the arguments. Return the x and the y at which each pixel lands, in at least float32."""
    check.float_arrays({"im0": im0, "flow": flow})
    batch, _, *size = check.image("im0", im0, False)
    check.shape("flow", flow, (batch, *size, 2), "x and y, at each pixel of im0")
    if mode not in (_BILINEAR, _NEAREST):
        raise ValueError(f"interpolation_mode must be 0 for bilinear or 1 for nearest, got {mode!r}")
    axes = [torch.arange(length, device=flow.device, dtype=torch.float32) for length in reversed(size)]
    return (flow.detach().permute(0, 3, 1, 2) + torch.stack(torch.meshgrid(*axes, indexing="xy"))).unbind(1)


def _nearest(x: Tensor, y: Tensor) -> Tensor:
    """Return (N, 1, H·W) indices of the nearest pixels, with halves rounded up, and H·W for outside."""
    height, width = x.shape[1:]
    inside = (x > -0.5) & (x < width - 0.5) & (y > -0.5) & (y < height - 0.5)
    index = (y + 0.5).floor().long() * width + (x + 0.5).floor().long()
    return index.where(inside, height * width).flatten(1)[:, None]


def _pick(image: Tensor, index: Tensor) -> Tensor:
    """Gather pixels. The index after the last one gives 0."""
    pixels = torch.nn.functional.pad(image.flatten(2), (0, 1))
    return pixels.gather(2, index.expand(-1, image.shape[1], -1)).view(image.shape)


def forward(im0: Tensor, flow: Tensor, interpolation_mode: int) -> Tensor:
    """Splat the pixels whose four corners land inside. In the nearest mode, the last to land is kept."""
    x, y = _landings(im0, flow, interpolation_mode)
    height, width = im0.shape[2:]
    if interpolation_mode == _BILINEAR:
        inside = (x >= 0) & (x < width - 1) & (y >= 0) & (y < height - 1)
        return motion.splat(im0, flow.permute(0, 3, 1, 2).where(inside[:, None], math.inf))
    index, count = _nearest(x, y), height * width
    sources = torch.arange(count, device=im0.device).expand_as(index)
    last = index.new_full((len(index), 1, count + 1), count)
    return _pick(im0, last.scatter_reduce(2, index, sources, "amax", include_self=False)[..., :count])


def backward(grad_output: Tensor, im0: Tensor, flow: Tensor, interpolation_mode: int) -> list[Tensor]:
    """Return the gradients of the image and the flow. As in the original, an overwritten pixel has one."""
    if interpolation_mode == _BILINEAR:
        return passes.recomputed(forward, grad_output, im0, flow, interpolation_mode, wanted=(0, 1))
    check.shape("grad_output", grad_output, tuple(im0.shape), "the result's")
    return [_pick(grad_output, _nearest(*_landings(im0, flow, interpolation_mode))), torch.zeros_like(flow)]


FUNCTIONS = by_name(forward, backward)
