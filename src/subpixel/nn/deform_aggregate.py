"""DCNv3 (InternImage) and DCNv4 (FlashInternImage)."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subpixel.core.annotations import DataFormat
from subpixel.nn import parts
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair, Padding
from subpixel.ops.deform_aggregate import deform_aggregate

Activation = Literal["GELU", "ReLU", "SiLU"]
Norm = Literal["LN", "BN"]


class _Aggregation(nn.Module):
    """What DCNv3 and DCNv4 share: the window, and the gate between the result and its input."""

    def __init__(
        self,
        channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair,
        pad: Padding,
        dilation: IntOrPair,
        group: int,
        offset_scale: float,
        center_feature_scale: bool,
        remove_center: bool,
        data_format: DataFormat,
    ) -> None:
        super().__init__()
        self.group = parts.divisor("group", group, channels=channels)
        self.channels = int(channels)
        self.kernel_size = check.pair("kernel_size", kernel_size)
        self.stride = check.pair("stride", stride)
        self.pad = check.padding(pad)
        self.dilation = check.pair("dilation", dilation)
        self.offset_scale = check.real("offset_scale", offset_scale)
        self.center_feature_scale = check.flag("center_feature_scale", center_feature_scale)
        self.remove_center = check.flag("remove_center", remove_center)
        self.data_format = parts.data_format(data_format)
        self._taps = math.prod(self.kernel_size) - self.remove_center
        if self._taps == 0:
            raise ValueError("remove_center leaves no tap of a kernel_size of 1")
        if self.center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.empty(self.group, self.channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.empty(self.group))

    def reset_parameters(self) -> None:
        for gate in self.parameters(recurse=False):
            nn.init.zeros_(gate)

    def _depthwise(self, size: IntOrPair) -> nn.Conv2d:
        height, width = check.pair("dw_kernel_size", size)
        if height % 2 == 0 or width % 2 == 0:
            raise ValueError(f"dw_kernel_size must be odd, got {size}")
        padding = height // 2, width // 2
        return nn.Conv2d(self.channels, self.channels, (height, width), 1, padding, groups=self.channels)

    def _channels_last(self, input: Tensor, ranks: tuple[int, ...]) -> Tensor:
        parts.check_channels(input, self.data_format, self.channels, ranks)
        return input.movedim(1, input.ndim - 1) if self.data_format == "NCHW" else input

    def _restored(self, result: Tensor) -> Tensor:
        return parts.channels_first(result) if self.data_format == "NCHW" else result

    def _at_centres(self, image: Tensor) -> Tensor:
        """Pick the pixel of an NHWC ``image`` at the centre of each window."""
        top, bottom, left, right = self.pad
        rows, columns = (self.dilation[axis] * (self.kernel_size[axis] - 1) for axis in (0, 1))
        margins = (left - columns // 2, right - (columns + 1) // 2, top - rows // 2, bottom - (rows + 1) // 2)
        if margins != (0, 0, 0, 0):
            image = F.pad(image, (0, 0, *margins))
        return image if self.stride == (1, 1) else image[:, :: self.stride[0], :: self.stride[1]]

    def _aggregate(self, value: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        arguments = value, offset, mask, self.kernel_size, self.stride, self.pad, self.dilation
        return deform_aggregate(*arguments, offset_scale=self.offset_scale, remove_center=self.remove_center)

    def _gated(self, result: Tensor, value: Tensor, features: Tensor) -> Tensor:
        if not self.center_feature_scale:
            return result
        logits = F.linear(
            features, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
        )
        share = logits.sigmoid().repeat_interleave(self.channels // self.group, 3)
        return (1 - share) * result + share * self._at_centres(value)

    def extra_repr(self) -> str:
        always = ("channels", "kernel_size", "pad", "group", "offset_scale")
        return parts.describe(
            self, *always, stride=(1, 1), dilation=(1, 1), remove_center=False, data_format="NHWC"
        )


class _ChannelsLast(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        return image.movedim(1, 3)


class DCNv3(_Aggregation):
    """InternImage's layer: :func:`subpixel.deform_aggregate` with softmax weights, on (N, H, W, C).

    Offsets and weights are predicted at the centre of each window, so any stride and padding work.

    Args:
        channels: those of the input and of the result.
        kernel_size, stride, dilation, offset_scale, remove_center, data_format: as for the function.
        dw_kernel_size: the odd size of the depthwise convolution from which offsets and weights are
            predicted. By default it is ``kernel_size``, rounded up to be odd.
        pad: the function's ``padding``, in numbers.
        group: the number of groups of channels that have offsets and weights of their own.
        act_layer: ``"GELU"``, ``"ReLU"`` or ``"SiLU"``, after the depthwise convolution and its norm.
        norm_layer: ``"LN"`` for layer norm or ``"BN"`` for batch norm.
        center_feature_scale: whether a learnt gate mixes each window's centre into its result.
        device, dtype: those of the parameters.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: IntOrPair = 3,
        dw_kernel_size: IntOrPair | None = None,
        stride: IntOrPair = 1,
        pad: Padding = 1,
        dilation: IntOrPair = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: Activation = "GELU",
        norm_layer: Norm = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
        *,
        data_format: DataFormat = "NHWC",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = (kernel_size, stride, pad, dilation)
        super().__init__(
            channels, *window, group, offset_scale, center_feature_scale, remove_center, data_format
        )
        if dw_kernel_size is None:
            dw_kernel_size = [size | 1 for size in self.kernel_size]
        if check.choice("norm_layer", norm_layer, get_args(Norm)) == "LN":
            norm = nn.Sequential(_ChannelsLast(), nn.LayerNorm(self.channels, eps=1e-6))
        else:
            norm = nn.Sequential(nn.BatchNorm2d(self.channels), _ChannelsLast())
        activation = getattr(nn, check.choice("act_layer", act_layer, get_args(Activation)))()
        self.dw_conv = nn.Sequential(self._depthwise(dw_kernel_size), norm, activation)
        self.offset = nn.Linear(self.channels, 2 * self.group * self._taps)
        self.mask = nn.Linear(self.channels, self.group * self._taps)
        self.input_proj = nn.Linear(self.channels, self.channels)
        self.output_proj = nn.Linear(self.channels, self.channels)
        self.to(device, dtype).reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        parts.init_zero(self.offset)
        parts.init_zero(self.mask)
        parts.init_xavier(self.input_proj)
        parts.init_xavier(self.output_proj)

    def forward(self, input: Tensor) -> Tensor:
        image = self._channels_last(input, (4,))
        value = self.input_proj(image)
        features = self._at_centres(self.dw_conv(image.movedim(3, 1)))
        mask = parts.split_last(self.mask(features), self.group).softmax(4).flatten(3)
        result = self._aggregate(value, self.offset(features), mask)
        return self._restored(self.output_proj(self._gated(result, value, features)))


class DCNv4(_Aggregation):
    """FlashInternImage's layer: as :class:`DCNv3`, with one predictor and no softmax.

    It takes (N, H·W, C) tokens, as the original does, or an (N, H, W, C) image. Any kernel size and
    any number of channels a group work. The arguments are as for :class:`DCNv3`, but for these:

    Args:
        dw_kernel_size: None leaves the depthwise convolution out.
        output_bias: whether the output projection has a bias.
        without_pointwise: whether to leave out the value and output projections.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: IntOrPair = 3,
        stride: IntOrPair = 1,
        pad: Padding = 1,
        dilation: IntOrPair = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: IntOrPair | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        *,
        data_format: DataFormat = "NHWC",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = (kernel_size, stride, pad, dilation)
        super().__init__(
            channels, *window, group, offset_scale, center_feature_scale, remove_center, data_format
        )
        self.without_pointwise = check.flag("without_pointwise", without_pointwise)
        self.offset_mask_dw = None if dw_kernel_size is None else self._depthwise(dw_kernel_size)
        # Checkpoints round the predictor's width up to a multiple of 8.
        self.offset_mask = nn.Linear(self.channels, (3 * self.group * self._taps + 7) // 8 * 8)
        if not self.without_pointwise:
            self.value_proj = nn.Linear(self.channels, self.channels)
            self.output_proj = nn.Linear(self.channels, self.channels, bias=output_bias)
        self.to(device, dtype).reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        parts.init_zero(self.offset_mask)
        if not self.without_pointwise:
            parts.init_xavier(self.value_proj)
            parts.init_xavier(self.output_proj)

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Run on an image or on tokens. ``shape`` is the tokens' (H, W), which is a square by default."""
        image = _as_image(self._channels_last(input, (3, 4)), shape)
        value = image if self.without_pointwise else self.value_proj(image)
        if self.offset_mask_dw is not None:
            image = self.offset_mask_dw(image.movedim(3, 1)).movedim(1, 3)
        predicted = self.offset_mask(self._at_centres(image))[..., : 3 * self.group * self._taps]
        offset, mask = parts.split_last(predicted, self.group).split([2 * self._taps, self._taps], 4)
        result = self._aggregate(value, offset.flatten(3), mask.flatten(3))
        result = self._gated(result, value, result)
        if not self.without_pointwise:
            result = self.output_proj(result)
        return self._restored(_with_rank(result, input.ndim))


@torch.fx.wrap
def _as_image(input: Tensor, shape: Sequence[int] | None) -> Tensor:
    if input.ndim == 4:
        return input
    tokens: Any = input.shape[1]
    if shape is None:
        side = tokens**0.5 + 0.5
        shape = side.long() if isinstance(side, Tensor) else int(side)  # type: ignore[assignment]
    height, width = check.pair("shape", shape)
    if not torch.jit.is_tracing() and height * width != tokens:
        raise ValueError(f"shape must be the (H, W) of the {tokens} tokens of input, got {shape}")
    return input.reshape(input.shape[0], height, width, input.shape[2])


@torch.fx.wrap
def _with_rank(image: Tensor, rank: int) -> Tensor:
    return image.flatten(1, 2) if rank == 3 else image
