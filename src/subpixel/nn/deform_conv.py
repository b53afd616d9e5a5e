"""Deformable convolution layers: torchvision's, and mmcv's that predict their own offsets, at any rank."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subpixel.core.annotations import DataFormat
from subpixel.frameworks.torch import internals
from subpixel.nn import parts
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair, Padding, PaddingName
from subpixel.ops.deform_conv import CONVENTIONS, FUNCTIONS, Convention


class _Convolution(nn.Module):
    """The weight, the bias and the window, without a rule for where the offsets come from."""

    _rank = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: tuple[IntOrPair, IntOrPair, Padding | PaddingName, IntOrPair, int],
        bias: bool,
        convention: Convention,
        data_format: DataFormat,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        kernel_size, stride, padding, dilation, groups = window
        self.groups = parts.divisor("groups", groups, in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels = int(in_channels), int(out_channels)
        self.kernel_size = check.per_axis("kernel_size", kernel_size, self._rank)
        self.stride = check.per_axis("stride", stride, self._rank)
        self.padding = parts.shortest_padding(check.padding_form(padding, self._rank))
        self.dilation = check.per_axis("dilation", dilation, self._rank)
        self.convention = check.choice("convention", convention, CONVENTIONS)
        self.data_format = parts.data_format(data_format)
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(self.out_channels)) if bias else None

    def _offset_groups(self, deform_groups: int, deformable_groups: int | None) -> int:
        if deformable_groups is not None:
            if deform_groups != 1:
                raise ValueError("give either deform_groups or its old name deformable_groups, not both")
            deform_groups = deformable_groups
        return parts.divisor("deform_groups", deform_groups, in_channels=self.in_channels)

    def _reset_modulated(self) -> None:
        """Initialise the weight and bias as mmcv does for a modulated convolution."""
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _check_input(self, input: Tensor) -> None:
        # The function would take any multiple of the channels as more groups.
        parts.check_channels(input, self.data_format, self.in_channels, (self._rank + 2,))

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        convolve, window = FUNCTIONS[self._rank], (self.stride, self.padding, self.dilation)
        arguments = input, offset, self.weight, self.bias, *window, mask
        return convolve(*arguments, convention=self.convention, data_format=self.data_format)

    def extra_repr(self) -> str:
        always = ("in_channels", "out_channels", "kernel_size", "stride", "convention")
        text = parts.describe(
            self, *always, padding=(0,) * self._rank, dilation=(1,) * self._rank, groups=1, data_format="NCHW"
        )
        return f"{text}, bias={self.bias is not None}"


class _Plain(_Convolution):
    """A deformable convolution that is given its offsets."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: Padding | PaddingName = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        convention: Convention = "torchvision",
        data_format: DataFormat = "NCHW",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, window, bias, convention, data_format, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        self._check_input(input)
        return self._convolve(input, offset, mask)


class DeformConv2d(_Plain):
    """:func:`subpixel.deform_conv2d` with its weight and bias: torchvision's ``DeformConv2d``.

    Args:
        in_channels, out_channels: the channels of the input and of the result.
        kernel_size: an int, or one for each axis.
        stride, padding, dilation, convention, data_format: as for the function.
        groups: the number of weight groups, which divides both counts of channels.
        bias: whether the layer learns a bias.
        device, dtype: those of the parameters.
    """

    def __prepare_scriptable__(self) -> nn.Module:
        from torchvision.ops import DeformConv2d as Original

        window = self.kernel_size, self.stride, self.padding, self.dilation
        arguments = self.in_channels, self.out_channels, *window, self.groups, self.bias is not None
        plain = {"convention": "torchvision", "data_format": "NCHW", **parts.plain_padding(self.padding)}
        return parts.for_torchscript(self, lambda: Original(*arguments), **plain)


class _Pack(_Convolution):
    """A deformable convolution with ``conv_offset``, a plain one that predicts its offsets."""

    _version = 2  # mmcv's mark for checkpoints that have the key ``conv_offset``

    def _add_predictor(self, per_tap: int, deform_groups: int, deformable_groups: int | None) -> None:
        self.deform_groups = self._offset_groups(deform_groups, deformable_groups)
        if self.padding != "same" and len(self.padding) != self._rank:
            raise ValueError(f"padding must be the same on opposite sides, got {self.padding}")
        channels = per_tap * self.deform_groups * math.prod(self.kernel_size)
        padding = 0 if self.padding == "same" else self.padding
        layer, window = getattr(nn, f"Conv{self._rank}d"), (self.kernel_size, self.stride, padding)
        placement = {"device": self.weight.device, "dtype": self.weight.dtype}
        self.conv_offset = layer(self.in_channels, channels, *window, self.dilation, **placement)

    def _predict(self, x: Tensor) -> Tensor:
        self._check_input(x)
        x = x.movedim(self._rank + 1, 1) if self.data_format == "NHWC" else x
        if self.padding == "same":
            x = _padded_to_same(x, self.kernel_size, self.stride, self.dilation)
        found = self.conv_offset(x)
        return found.movedim(1, self._rank + 1) if self.data_format == "NHWC" else found

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Load mmcv's old checkpoints too, where the predictor of ``conv2`` is its sibling ``conv2_offset``.

        PyTorch shows a module only the keys below its own name, and has listed those as unexpected. Their
        values are in the dicts of the ``load_state_dict`` that is calling.
        """
        unexpected = rest[3]
        for part in ("weight", "bias"):
            old, new = f"{prefix[:-1]}_offset.{part}", f"{prefix}conv_offset.{part}"
            if old in unexpected and new not in state_dict:
                states = [state_dict, *internals.caller_locals("torch.nn", "local_state_dict", "state_dict")]
                if holders := [state for state in states if isinstance(state, Mapping) and old in state]:
                    state_dict[new] = holders[0][old]
                    unexpected.remove(old)
        super()._load_from_state_dict(state_dict, prefix, *rest)


@torch.fx.wrap
def _padded_to_same(x: Tensor, *window: tuple[int, ...]) -> Tensor:
    sides = check.window_padding("same", x.shape[2:], *window)
    return F.pad(x, [side for first in range(len(sides) - 2, -1, -2) for side in sides[first : first + 2]])


class _OffsetPack(_Pack):
    """Version 1: it predicts offsets."""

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
        bias: bool = False,
        im2col_step: int = 32,
        *,
        deformable_groups: int | None = None,
        convention: Convention = "mmcv",
        data_format: DataFormat = "NCHW",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, window, bias, convention, data_format, device, dtype)
        self._add_predictor(self._rank, deform_groups, deformable_groups)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        parts.init_zero(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:
        return self._convolve(x, self._predict(x), None)


class _ModulatedPack(_Pack):
    """Version 2: it predicts offsets, and then the logits of a mask."""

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
        deformable_groups: int | None = None,
        convention: Convention = "mmcv",
        data_format: DataFormat = "NCHW",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, window, bias, convention, data_format, device, dtype)
        self._add_predictor(self._rank + 1, deform_groups, deformable_groups)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset_modulated()
        parts.init_zero(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:
        taps = self.conv_offset.out_channels // (self._rank + 1)
        axis = 1 if self.data_format == "NCHW" else self._rank + 1
        offset, logits = self._predict(x).split([self._rank * taps, taps], axis)
        return self._convolve(x, offset, logits.sigmoid())


class DeformConv2dPack(_OffsetPack):
    """Deformable convolution v1 that predicts its offsets: mmcv's layer of this name (``DCN``).

    A fresh layer is a plain convolution. It takes the arguments of :class:`DeformConv2d`, with the same
    padding on opposite sides, and these:

    Args:
        deform_groups: the number of groups of input channels that have offsets of their own.
        deformable_groups: mmcv's old name for ``deform_groups``.
        im2col_step: has no effect, since any batch size works.
    """


class ModulatedDeformConv2dPack(_ModulatedPack):
    """Deformable convolution v2 that predicts offsets and mask: mmcv's layer of this name (``DCNv2``).

    The first two thirds of the prediction are the offsets, and the sigmoid of the rest is the mask.
    A fresh layer is therefore half a plain convolution. The arguments are as for :class:`DeformConv2dPack`.
    """


class DeformConv1d(_Plain):
    """:func:`subpixel.deform_conv1d` with its weight and bias, and the arguments of :class:`DeformConv2d`."""

    _rank = 1


class DeformConv1dPack(_OffsetPack):
    """:class:`DeformConv2dPack` for signals."""

    _rank = 1


class ModulatedDeformConv1dPack(_ModulatedPack):
    """:class:`ModulatedDeformConv2dPack` for signals. The last half of the prediction is for the mask."""

    _rank = 1


class DeformConv3d(_Plain):
    """:func:`subpixel.deform_conv3d` with its weight and bias, and the arguments of :class:`DeformConv2d`."""

    _rank = 3


class DeformConv3dPack(_OffsetPack):
    """:class:`DeformConv2dPack` for volumes."""

    _rank = 3


class ModulatedDeformConv3dPack(_ModulatedPack):
    """:class:`ModulatedDeformConv2dPack` for volumes. The last quarter of the prediction is for the mask."""

    _rank = 3


def rename_old_keys(parent: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Rename mmcv's old keys. In pickles of format 1, the parent of a Pack holds this as a hook."""
    for name, child in parent.named_children():
        if isinstance(child, _Pack) and not hasattr(parent, f"{name}_offset"):
            for part in ("weight", "bias"):
                old, new = f"{prefix}{name}_offset.{part}", f"{prefix}{name}.conv_offset.{part}"
                if old in state and new not in state:
                    state[new] = state.pop(old)
