"""The Python side of DCNv2: ``dcn_v2`` for FairMOT, which has no copy, and CenterNet's two functions.

Pickled models name the two classes, the two ``dcn_v2`` functions and ``_pool`` by this module's path.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from subpixel.compat.hooks import counters
from subpixel.compat.hooks.errors import as_compiled
from subpixel.compat.operators.convolution import modulated_deform_conv
from subpixel.compat.operators.psroi_pool import Pooling, Settings
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair


@functools.partial(counters.counted, "dcn_v2.dcn_v2_conv")
def dcn_v2_conv(
    input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, stride: IntOrPair,
    padding: IntOrPair, dilation: IntOrPair, deformable_groups: int,
) -> Tensor:  # fmt: skip
    """Convolve with an offset and a mask, in one group."""
    return modulated_deform_conv(
        input, offset, mask, weight, bias, stride, padding, dilation, 1, deformable_groups
    )


@functools.partial(counters.counted, "dcn_v2.dcn_v2_pooling")
@as_compiled
def dcn_v2_pooling(
    input: Tensor, rois: Tensor, offset: Tensor, spatial_scale: float, pooled_size: int, output_dim: int,
    no_trans: bool, group_size: int = 1, part_size: int | None = None, sample_per_part: int = 4,
    trans_std: float = 0.0,
) -> Tensor:  # fmt: skip
    """Run deformable, position-sensitive RoI pooling."""
    sizes = output_dim, group_size, pooled_size, pooled_size if part_size is None else part_size
    return Pooling(
        input, rois, offset, Settings(no_trans, spatial_scale, *sizes, sample_per_part, trans_std)
    ).forward()


class DCNv2(nn.Module):
    """A modulated deformable convolution whose caller gives the offset and the mask."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: IntOrPair, stride: IntOrPair,
        padding: IntOrPair, dilation: IntOrPair = 1, deformable_groups: int = 1,
    ) -> None:  # fmt: skip
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.deformable_groups = deformable_groups
        self.kernel_size, self.stride = check.pair("kernel_size", kernel_size), check.pair("stride", stride)
        self.padding, self.dilation = check.pair("padding", padding, 0), check.pair("dilation", dilation)
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight[0].numel())
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        taps = self.deformable_groups * math.prod(self.kernel_size)
        if (offset.shape[1], mask.shape[1]) != (2 * taps, taps):  # the original asserts this
            raise AssertionError(
                f"offset and mask have {offset.shape[1]} and {mask.shape[1]} channels, "
                f"expected {2 * taps} and {taps}"
            )
        return self._convolve(input, offset, mask)

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return dcn_v2_conv(input, offset, mask, self.weight, self.bias, *window, self.deformable_groups)


class DCN(DCNv2):
    """A ``DCNv2`` that predicts its offset and, in the last third of the channels, its mask's logits."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        channels = 3 * self.deformable_groups * math.prod(self.kernel_size)
        # Like the original's, it is not dilated.
        self.conv_offset_mask = nn.Conv2d(
            self.in_channels, channels, self.kernel_size, self.stride, self.padding
        )
        self.init_offset()

    def init_offset(self) -> None:
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset_mask(input)
        offset, logits = predicted.split(predicted.shape[1] // 3 * 2, 1)
        return self._convolve(input, offset, logits.sigmoid())


def convolution_function(
    stride: int, padding: int, dilation: int = 1, deformable_groups: int = 1
) -> Callable[..., Tensor]:
    """Replace CenterNet's ``DCNv2Function``, which is built with settings and called with tensors."""
    return functools.partial(
        dcn_v2_conv, stride=stride, padding=padding, dilation=dilation, deformable_groups=deformable_groups
    )


def pooling_function(*args: object, **kwargs: object) -> Callable[..., Tensor]:
    """Replace its ``DCNv2PoolingFunction`` likewise. Layers keep the result, so it must pickle."""
    return functools.partial(_pool, args, kwargs)


def _pool(
    args: tuple[object, ...], kwargs: dict[str, object], data: Tensor, rois: Tensor, offset: Tensor
) -> Tensor:
    return dcn_v2_pooling(data, rois, offset, *args, **kwargs)
