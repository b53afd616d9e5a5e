"""PyTorch's ``ConvTranspose2d``, with Paddle's conveniences."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from subpixel.core.annotations import DataFormat
from subpixel.nn import parts
from subpixel.ops import arguments as check
from subpixel.ops import conv_transpose
from subpixel.ops.arguments import IntOrPair, Padding

Activation = Literal[
    "elu", "gelu", "hardswish", "leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu", "softplus", "swish",
    "tanh",
]  # fmt: skip
# Each is the module of torch.nn with that name, in lower case and without underscores. Swish is SiLU.
_LAYERS = {name.lower(): getattr(nn, name) for name in nn.modules.activation.__all__} | {"swish": nn.SiLU}


class ConvTranspose2d(nn.ConvTranspose2d):
    """:func:`subpixel.conv_transpose2d` with its weight and bias: ``torch.nn.ConvTranspose2d``.

    Args:
        in_channels, out_channels: the channels of the input and of the result.
        kernel_size: None infers it from ``input_size`` and ``output_size``, on each axis as
            ``(output − (input − 1)·stride + p0 + p1 − 1) // dilation + 1``. A named padding counts
            as 0 there.
        stride, padding, output_padding, groups, dilation, data_format: as for the function.
        bias: whether the layer learns a bias.
        padding_mode: only ``"zeros"``, as in PyTorch.
        device, dtype: those of the parameters.
        activation: applied after the bias: a name such as ``"relu"``, a module or a function.
        input_size: the height and width that the layer is built for.
        output_size: the height and width of the result, unless a call gives another.
    """

    padding: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair | None = None,
        stride: IntOrPair = 1,
        padding: Padding | conv_transpose.PaddingName = 0,
        output_padding: IntOrPair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: IntOrPair = 1,
        padding_mode: Literal["zeros"] = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | Callable[[Tensor], Tensor] | None = None,
        input_size: IntOrPair | None = None,
        output_size: IntOrPair | None = None,
        data_format: DataFormat = "NCHW",
    ) -> None:
        check.choice("padding_mode", padding_mode, ("zeros",))
        groups = parts.divisor("groups", groups, in_channels=in_channels, out_channels=out_channels)
        stride, dilation = check.pair("stride", stride), check.pair("dilation", dilation)
        extra = check.pair("output_padding", output_padding, 0)
        form = conv_transpose.padding_form(padding, check.is_nhwc(data_format))
        conv_transpose.check_dilation(dilation, form)
        source = None if input_size is None else check.pair("input_size", input_size)
        target = None if output_size is None else check.pair("output_size", output_size)
        if target is not None and extra != (0, 0):
            raise ValueError("give either output_size or output_padding, not both")
        if kernel_size is None:
            kernel_size = _inferred_kernel(source, target, stride, form, dilation)
        kernel = check.pair("kernel_size", kernel_size)
        window = kernel, stride, 0, extra
        super().__init__(in_channels, out_channels, *window, groups, bias, dilation, "zeros", device, dtype)
        self.padding = parts.shortest_padding(form)
        self.activation = _activation(activation)
        self.output_size = target
        self.data_format = data_format
        if source is not None:  # sizes that cannot work are refused now, not at the first call
            probe = torch.empty(1, in_channels, *source, device="meta")
            weight = self.weight.detach().to("meta", torch.float32)
            conv_transpose.conv_transpose2d(
                probe, weight, None, stride, self.padding, extra, groups, dilation, output_size=target
            )

    def forward(self, input: Tensor, output_size: IntOrPair | None = None) -> Tensor:
        """Convolve ``input``, which may lack the batch axis. ``output_size`` may be the whole shape."""
        window = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        result = _convolve(
            input, self.weight, self.bias, window, (output_size, self.output_size), self.data_format
        )
        return result if self.activation is None else self.activation(result)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle. Format 2 may hold a dilation beside ``padding="same"``, which it never applied."""
        super().__setstate__(state | {"dilation": (1, 1)} if state["padding"] == "same" else state)

    def __prepare_scriptable__(self) -> nn.Module:
        window = self.kernel_size, self.stride, self.padding, self.output_padding
        channels = self.in_channels, self.out_channels
        arguments: Any = (*channels, *window, self.groups, self.bias is not None, self.dilation)
        plain: dict[str, object] = {"activation": None, "output_size": None, "data_format": "NCHW"}
        plain |= parts.plain_padding(self.padding)
        return parts.for_torchscript(self, lambda: nn.ConvTranspose2d(*arguments), **plain)

    def extra_repr(self) -> str:
        more = parts.describe(self, output_size=None, data_format="NCHW")
        return super().extra_repr() + (f", {more}" if more else "")


@torch.fx.wrap
def _convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, window: Any, sizes: Any, data_format: DataFormat
) -> Tensor:
    """Run the layer as one node of ``torch.fx``. ``sizes`` are the call's ``output_size`` and the layer's."""
    stride, padding, extra, groups, dilation = window
    size = sizes[1] if sizes[0] is None else sizes[0]
    if check.is_sequence(size) and len(size) == input.ndim:
        size = size[-3:-1] if data_format == "NHWC" else size[-2:]
    extra = extra if size is None else 0
    arguments = input, weight, bias, stride, padding, extra, groups, dilation
    return conv_transpose.conv_transpose2d(*arguments, output_size=size, data_format=data_format)


def _inferred_kernel(
    source: tuple[int, int] | None,
    target: tuple[int, int] | None,
    stride: tuple[int, int],
    padding: str | tuple[int, ...],
    dilation: tuple[int, int],
) -> tuple[int, ...]:
    if source is None or target is None:
        raise ValueError("give kernel_size, or both input_size and output_size to infer it")
    cropped = (0, 0) if isinstance(padding, str) else (padding[0] + padding[1], padding[2] + padding[3])
    smallest = tuple((source[axis] - 1) * stride[axis] + 1 - cropped[axis] for axis in (0, 1))
    if target[0] < smallest[0] or target[1] < smallest[1]:
        raise ValueError(f"output_size must be at least {smallest} for input_size {source}, got {target}")
    return tuple((target[axis] - smallest[axis]) // dilation[axis] + 1 for axis in (0, 1))


def _activation(value: object) -> Callable[[Tensor], Tensor] | None:
    if isinstance(value, str):
        return _LAYERS[check.choice("activation", value.lower(), get_args(Activation)).replace("_", "")]()
    if value is not None and (isinstance(value, type) or not callable(value)):
        raise TypeError(f"activation must be a name, a module instance or a function, got {value!r}")
    return value
