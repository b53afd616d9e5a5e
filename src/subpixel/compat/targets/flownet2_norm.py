"""FlowNet2's ``channelnorm_cuda``: the 2-norm over the channels, whatever degree is asked for."""

from torch import Tensor

from subpixel.compat.hooks.stand_ins import by_name
from subpixel.compat.operators import passes
from subpixel.compat.operators.tensors import wide
from subpixel.ops import arguments as check


def forward(input: Tensor, output: Tensor, norm_deg: int) -> int:
    """Fill ``output``, which has one channel."""
    passes.write({"output": output}, [wide(input).square().sum(1, keepdim=True).sqrt().to(input.dtype)])
    return 1


def backward(input: Tensor, output: Tensor, grad_output: Tensor, grad_input: Tensor, norm_deg: int) -> int:
    """Fill ``grad_input``."""
    check.shape("grad_output", grad_output, tuple(output.shape), "the result's")
    passes.write({"grad_input": grad_input}, [(grad_output / (wide(output) + 1e-9) * input).to(input.dtype)])
    return 1


FUNCTIONS = by_name(forward, backward)
