"""StyleGAN2's bias and activation, as rosinality's port and BasicSR build it."""

import torch
from torch import Tensor
from torch.nn import functional

from subpixel.compat.hooks.stand_ins import by_name
from subpixel.ops import arguments as check

_LINEAR, _LEAKY_RELU = 1, 3


def fused_bias_act(
    input: Tensor, bias: Tensor, refer: Tensor, act: int, grad: int, alpha: float, scale: float
) -> Tensor:
    """Return the activation, or its derivative of order ``grad`` at the result ``refer``, times the input.

    An empty tensor stands for none.
    """
    if act not in (_LINEAR, _LEAKY_RELU) or grad not in (0, 1, 2):
        raise ValueError(f"act must be 1 or 3 and grad 0, 1 or 2, got {act} and {grad}")
    if bias.numel():
        check.float_arrays({"input": input, "bias": bias})
        check.shape("bias", bias.flatten(), tuple(input.shape[1:2]), "one for each channel of input")
        input = input + bias.reshape(-1, *[1] * (input.ndim - 2))
    if grad == 2:
        return input.new_zeros(input.shape)
    if act == _LEAKY_RELU and grad == 0:
        input = functional.leaky_relu(input, alpha)
    elif act == _LEAKY_RELU:
        check.shape("refer", refer, tuple(input.shape), "that of input")
        input = torch.where(refer > 0, input, input * alpha)
    return (input * scale).contiguous()


FUNCTIONS = by_name(fused_bias_act)
