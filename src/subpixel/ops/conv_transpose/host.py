"""PyTorch's own kernel, for every device but the CPU."""

# mypy: disable-error-code="valid-type"

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit.annotations import BroadcastingList2

from subpixel.ops.conv_transpose.record import ConvTranspose


def serves(*arguments: Any) -> bool:
    return True


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, options: ConvTranspose) -> Tensor:
    """PyTorch pads both sides alike and extends by less than a stride; other cases crop afterwards."""
    dtype = torch.promote_types(input.dtype, weight.dtype)
    top, bottom, left, right = options.padding
    extra = top - bottom, left - right
    stride, dilation = options.stride, options.dilation
    operands = _as(input, dtype), _as(weight, dtype)
    bias = None if bias is None else _as(bias, dtype)
    follows_a_size = any(isinstance(side, Tensor) for side in options.padding)  # a trace would fix it here
    if not follows_a_size and 0 <= extra[0] < stride[0] and 0 <= extra[1] < stride[1]:
        result = F.conv_transpose2d(*operands, bias, stride, (top, left), extra, options.groups, dilation)
    else:
        result = F.conv_transpose2d(*operands, None, stride, 0, 0, options.groups, dilation)
        result = F.pad(result, (-left, -right, -top, -bottom))
        result = result if bias is None else result + bias[:, None, None]
    return _as(result, input.dtype)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A trace would keep even a cast that does nothing, and with it the dtype."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def scriptable(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: BroadcastingList2[int] = 1,
    padding: BroadcastingList2[int] = 0,
    output_padding: BroadcastingList2[int] = 0,
    groups: int = 1,
    dilation: BroadcastingList2[int] = 1,
) -> Tensor:
    return F.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
