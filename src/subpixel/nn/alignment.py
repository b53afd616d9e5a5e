"""Flow-guided deformable alignment, from BasicVSR++."""

import math

import torch
from torch import Tensor, nn

from subpixel.core.annotations import DataFormat
from subpixel.nn import parts
from subpixel.nn.deform_conv import _Convolution
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair, PaddingName
from subpixel.ops.deform_conv import Convention


class SecondOrderDeformableAlignment(_Convolution):
    """Aligns the features of two earlier frames: BasicSR's and mmagic's layer of this name.

    It is a modulated deformable convolution. The first half of its offset groups follow ``flow_1`` and the
    second half ``flow_2``, each give or take a predicted residue. It takes the arguments of
    :class:`ModulatedDeformConv2dPack`, with a stride of 1, and these:

    Args:
        max_residue_magnitude: the largest residue, in pixels.
        convention: the default is BasicSR's. mmagic trains with ``"mmcv"``, which gives the same values.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair | PaddingName = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
        *,
        max_residue_magnitude: float = 10,
        deformable_groups: int | None = None,
        convention: Convention = "torchvision",
        data_format: DataFormat = "NCHW",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, window, bias, convention, data_format, device, dtype)
        self.deform_groups = self._offset_groups(deform_groups, deformable_groups)
        self.max_residue_magnitude = check.real("max_residue_magnitude", max_residue_magnitude)
        samples, width = self.deform_groups * math.prod(self.kernel_size), self.out_channels
        if samples % 2 != 0:
            raise ValueError(f"deform_groups must be even, half for each flow, got {self.deform_groups}")
        if self.stride != (1, 1):
            raise ValueError(f"stride must be 1, since the result has the size of the flows, got {stride!r}")

        def convolution(inputs: int, outputs: int) -> nn.Conv2d:
            return nn.Conv2d(inputs, outputs, 3, padding=1, device=device, dtype=dtype)

        layers: list[nn.Module] = []
        for inputs in (3 * width + 4, width, width):
            layers += [convolution(inputs, width), nn.LeakyReLU(0.1, inplace=True)]
        self.conv_offset = nn.Sequential(*layers, convolution(width, 3 * samples))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset_modulated()
        parts.init_zero(self.conv_offset[-1])

    def forward(self, x: Tensor, extra_feat: Tensor, flow_1: Tensor, flow_2: Tensor) -> Tensor:
        """Align ``x`` by (N, 2, H, W) flows in pixels, **x first**. ``extra_feat`` has 3·out_channels."""
        self._check_input(x)
        parts.check_channels(extra_feat, self.data_format, 3 * self.out_channels, name="extra_feat")
        parts.check_channels(flow_1, self.data_format, 2, name="flow_1")
        parts.check_channels(flow_2, self.data_format, 2, name="flow_2")
        nhwc, half = self.data_format == "NHWC", self.deform_groups * math.prod(self.kernel_size) // 2
        guides = [guide.movedim(3, 1) if nhwc else guide for guide in (extra_feat, flow_1, flow_2)]
        residue, logits = self.conv_offset(torch.cat(guides, 1)).split([4 * half, 2 * half], 1)
        flows = torch.cat([flow.flip(1).repeat(1, half, 1, 1) for flow in guides[1:]], 1)
        offset, mask = self.max_residue_magnitude * residue.tanh() + flows, logits.sigmoid()
        return self._convolve(x, *[each.movedim(1, 3) if nhwc else each for each in (offset, mask)])
