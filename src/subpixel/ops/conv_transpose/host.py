"""PyTorch's own kernel, for other devices than the CPU, and for the calls at which it is faster there."""

# mypy: disable-error-code="valid-type"

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit.annotations import BroadcastingList2

from subpixel.cpu import isa
from subpixel.ops.conv_transpose.record import ConvTranspose

_FEWEST = 2**23  # multiplications


def serves(*arguments: object) -> bool:
    return True


def is_faster(input: Tensor, weight: Tensor, bias: Tensor | None, options: ConvTranspose) -> bool:
    """Return whether oneDNN beats our CPU kernels, as it does at some ordinary channels-last layers."""
    if input.dtype != torch.bfloat16 and (input.dtype != torch.float32 or input.stride(1) != 1):
        return False
    (channels, outputs, *kernel), pixels = weight.shape, input.numel() // input.shape[1]
    channels //= options.groups
    if input.dtype == torch.bfloat16:
        is_quick = min(channels, outputs) >= 32 and isa.multiplies_bfloat16()
    elif torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad):
        is_quick = 8 <= min(channels, outputs) < 64
    else:
        is_quick = min(channels, outputs) >= 64
        if not isa.current().is_zen:  # there we win the narrow ones
            is_quick |= channels >= 8 and outputs >= 16 and (outputs % 16 == 0 or channels < 32)
        is_quick &= pixels >= 8 * channels
    top, bottom, left, right = options.padding
    axes = zip(kernel, options.stride, (top, left), (bottom, right), input.shape[2:], strict=True)
    return (
        is_quick
        and (options.groups == 1 or channels % 8 == outputs % 8 == 0)
        and pixels * weight.numel() >= _FEWEST
        and pixels >= channels // 2  # with fewer, packing the weights takes longest
        and all(other is None or other.dtype == input.dtype for other in (weight, bias))
        and all(low - s < high <= low < k <= n + 1 and s <= k for k, s, low, high, n in axes)
        and max(options.dilation) == 1
        and input.numel() * outputs * options.stride[0] * options.stride[1] < channels * 2**30
        and has_quick_kernels()
    )


def has_quick_kernels() -> bool:
    mkldnn = torch.backends.mkldnn
    return isa.current().name in ("avx2", "avx512") and mkldnn.is_available() and bool(mkldnn.enabled)


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, options: ConvTranspose) -> Tensor:
    """Call PyTorch's function. Crop afterwards where its equal and short paddings cannot serve."""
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
    """Cast only if need be: a trace would keep a cast that does nothing, and with it the dtype."""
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
