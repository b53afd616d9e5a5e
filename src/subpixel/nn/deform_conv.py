"""Deformable convolution layers: torchvision's, and mmcv's that predict their own offsets."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from subpixel.nn import parts
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair, Padding
from subpixel.ops.deform_conv import CONVENTIONS, deform_conv2d


class _Convolution(nn.Module):
    """The weight, the bias and the window, without a rule for where the offsets come from."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair,
        padding: Padding,
        dilation: IntOrPair,
        groups: int,
        bias: bool,
        convention: str,
        data_format: str,
    ) -> None:
        super().__init__()
        self.groups = parts.divisor("groups", groups, in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels = int(in_channels), int(out_channels)
        self.kernel_size = check.pair("kernel_size", kernel_size)
        self.stride = check.pair("stride", stride)
        self.padding = parts.shortest_padding(check.padding(padding))
        self.dilation = check.pair("dilation", dilation)
        self.convention = check.choice("convention", convention, CONVENTIONS)
        self.data_format = parts.data_format(data_format)
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(self.out_channels)) if bias else None

    def _check_input(self, input: Tensor) -> None:
        # The function would take any multiple of the channels as more groups.
        if input.ndim != 4 or input.shape[self.data_format.index("C")] != self.in_channels:
            raise ValueError(
                f"input has shape {tuple(input.shape)}, expected {self.data_format} "
                f"with {self.in_channels} channels"
            )

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        return deform_conv2d(
            input,
            offset,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            mask,
            convention=self.convention,
            data_format=self.data_format,
        )

    def extra_repr(self) -> str:
        always = ("in_channels", "out_channels", "kernel_size", "stride", "convention")
        text = parts.describe(self, *always, padding=(0, 0), dilation=(1, 1), groups=1, data_format="NCHW")
        return f"{text}, bias={self.bias is not None}"


class DeformConv2d(_Convolution):
    """:func:`subpixel.deform_conv2d` with its weight and bias: torchvision's ``DeformConv2d``."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: Padding = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        convention: str = "torchvision",
        data_format: str = "NCHW",
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, bias, convention, data_format)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        self._check_input(input)
        return self._convolve(input, offset, mask)


class _Pack(_Convolution):
    """A deformable convolution with ``conv_offset``, a plain one that predicts its offsets."""

    _version = 2  # mmcv's mark for checkpoints that have the key ``conv_offset``

    def _add_predictor(self, per_tap: int, deform_groups: int, deformable_groups: int | None) -> None:
        if deformable_groups is not None:
            if deform_groups != 1:
                raise ValueError("give either deform_groups or its old name deformable_groups, not both")
            deform_groups = deformable_groups
        if len(self.padding) != 2:
            raise ValueError(f"padding must be the same on opposite sides, got {self.padding}")
        self.deform_groups = parts.divisor("deform_groups", deform_groups, in_channels=self.in_channels)
        channels = per_tap * self.deform_groups * math.prod(self.kernel_size)
        padding = self.padding[0], self.padding[1]
        self.conv_offset = nn.Conv2d(
            self.in_channels, channels, self.kernel_size, self.stride, padding, self.dilation
        )
        _watch_parents()

    def _predict(self, x: Tensor) -> Tensor:
        self._check_input(x)
        if self.data_format == "NHWC":
            return self.conv_offset(x.movedim(-1, 1)).movedim(1, -1)
        return self.conv_offset(x)


class DeformConv2dPack(_Pack):
    """Deformable convolution v1 that predicts its offsets: mmcv's layer of this name (``DCN``).

    A fresh layer is a plain convolution. ``im2col_step`` has no effect: any batch size works.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
        *,
        deformable_groups: int | None = None,
        convention: str = "mmcv",
        data_format: str = "NCHW",
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, bias, convention, data_format)
        self._add_predictor(2, deform_groups, deformable_groups)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        parts.init_zero(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:
        return self._convolve(x, self._predict(x), None)


class ModulatedDeformConv2dPack(_Pack):
    """Deformable convolution v2 that predicts offsets and mask: mmcv's layer of this name (``DCNv2``).

    The first two thirds of the prediction are the offsets, and the sigmoid of the rest is the mask.
    A fresh layer is therefore half a plain convolution.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
        *,
        deformable_groups: int | None = None,
        convention: str = "mmcv",
        data_format: str = "NCHW",
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, bias, convention, data_format)
        self._add_predictor(3, deform_groups, deformable_groups)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        parts.init_zero(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:
        taps = self.conv_offset.out_channels // 3
        offset, logits = self._predict(x).split([2 * taps, taps], self.data_format.index("C"))
        return self._convolve(x, offset, logits.sigmoid())


@functools.cache
def _watch_parents() -> None:
    """From now on, let every module that adopts a Pack load mmcv's old key names.

    Old checkpoints hold the predictor of ``conv2`` as its sibling ``conv2_offset``. PyTorch shows a
    module only the keys below its own name, so it takes the parent to rename them.
    """

    def adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(child, _Pack) and not any(isinstance(other, _Pack) for other in parent.children()):
            parent.register_load_state_dict_pre_hook(rename_old_keys)

    nn.modules.module.register_module_module_registration_hook(adopt)


def rename_old_keys(parent: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A ``load_state_dict`` hook. Pickled models refer to it by this name."""
    for name, child in parent.named_children():
        if isinstance(child, _Pack) and not hasattr(parent, f"{name}_offset"):
            for part in ("weight", "bias"):
                old, new = f"{prefix}{name}_offset.{part}", f"{prefix}{name}.conv_offset.{part}"
                if old in state and new not in state:
                    state[new] = state.pop(old)
