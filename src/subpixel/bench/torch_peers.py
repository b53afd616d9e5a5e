"""Each operator as PyTorch users call it today, and the floors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from subpixel.bench import grid_sample


class Peer(NamedTuple):
    """``function`` takes our operator's keyword arguments. One without ``channels_last`` has only NCHW."""

    name: str
    function: Callable[..., Tensor]
    channels_last: bool = True


def _torchvision(name: str) -> Peer:
    def function(data_format: str, **arguments: Any) -> Tensor:
        import torchvision

        return getattr(torchvision.ops, name)(**arguments)

    return Peer("torchvision", function, channels_last=False)


def _interpolate(data_format: str, **arguments: Any) -> Tensor:
    return functional.interpolate(**arguments)


def _resize(
    input: Tensor, sizes: tuple[int, int], mode: str, antialias: bool, like: str, data_format: str
) -> Tensor:
    mode = mode if mode == "nearest" else f"bi{mode}"
    return functional.interpolate(input, sizes, mode=mode, antialias=antialias)


def _conv_transpose2d(data_format: str, **arguments: Any) -> Tensor:
    return functional.conv_transpose2d(**arguments)


TORCH_PEERS = {
    "deform_conv2d": _torchvision("deform_conv2d"),
    "roi_align": _torchvision("roi_align"),
    "resize": Peer("torch", _resize),
    "interpolate": Peer("torch", _interpolate),
    "conv_transpose2d": Peer("torch", _conv_transpose2d),
    "deform_attention": Peer("grid_sample", grid_sample.deform_attention),
    "deform_aggregate": Peer("grid_sample", grid_sample.deform_aggregate),
}


def plain_convolution(input: Tensor, weight: Tensor, bias: Tensor, padding: int, data_format: str) -> Tensor:
    """The floor of a deformable convolution."""
    return functional.conv2d(input, weight, bias, padding=padding, groups=input.shape[1] // weight.shape[1])


def copying(size: int, device: torch.device) -> Callable[[], list[Tensor]]:
    """The floor of the other operators: a copy of ``size`` bytes into memory that already exists."""
    source, destination = torch.ones(2, size // 4, device=device)
    return lambda: [destination.copy_(source)]
