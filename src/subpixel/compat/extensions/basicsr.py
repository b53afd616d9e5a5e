"""BasicSR's ``deform_conv_ext``, which writes into its caller's tensors and adds to their gradients.

detectron2 and mmcv have the same functions. Those without a mask give the window with the width first.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.compat.extensions import passes
from subpixel.compat.extensions.convolution import binder
from subpixel.ops import arguments as check

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]
# As in the original, what it sums over samples or images is added, and the rest overwritten.
_write = functools.partial(passes.write, added=("grad_input", "grad_weight", "grad_bias"))


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    *numbers: Any,
) -> int:
    call, _ = _settings(numbers, "im2col_step", width_first=True)
    _write({"output": output}, [passes.forward(call, input, offset, weight)])
    return 1


def deform_conv_backward_input(
    input: Tensor, offset: Tensor, grad_output: Tensor, grad_input: Tensor, grad_offset: Tensor,
    weight: Tensor, columns: Tensor, *numbers: Any,
) -> int:  # fmt: skip
    call, _ = _settings(numbers, "im2col_step", width_first=True)
    grads = passes.backward(call, grad_output, input, offset, weight, wanted=[0, 1])
    _write({"grad_input": grad_input, "grad_offset": grad_offset}, grads)
    return 1


def deform_conv_backward_parameters(
    input: Tensor, offset: Tensor, grad_output: Tensor, grad_weight: Tensor, columns: Tensor, ones: Tensor,
    *numbers: Any,
) -> int:  # fmt: skip
    call, (scale, _) = _settings(numbers, "scale", "im2col_step", width_first=True)
    check.float_arrays({"grad_weight": grad_weight})
    # There is no weight among the arguments, and its gradient does not depend on it.
    (grad,) = passes.backward(call, grad_output, input, offset, torch.zeros_like(grad_weight), wanted=[2])
    _write({"grad_weight": grad_weight}, [grad * check.real("scale", scale)])
    return 1


def modulated_deform_conv_forward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, output: Tensor,
    columns: Tensor, *numbers: Any,
) -> None:  # fmt: skip
    call, (with_bias,) = _settings(numbers, "with_bias")
    _write(
        {"output": output}, [passes.forward(call, input, offset, weight, mask, bias if with_bias else None)]
    )


def modulated_deform_conv_backward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, columns: Tensor,
    grad_input: Tensor, grad_weight: Tensor, grad_bias: Tensor, grad_offset: Tensor, grad_mask: Tensor,
    grad_output: Tensor, *numbers: Any,
) -> None:  # fmt: skip
    call, (with_bias,) = _settings(numbers, "with_bias")
    check.float_arrays({"input": input, "mask": mask, "bias": bias})
    grads = passes.backward(call, grad_output, input, offset, weight, mask, *[bias] * bool(with_bias))
    buffers = {"grad_input": grad_input, "grad_offset": grad_offset, "grad_weight": grad_weight}
    _write(buffers | {"grad_mask": grad_mask} | ({"grad_bias": grad_bias} if with_bias else {}), grads)


def _settings(numbers: Sequence[Any], *last: str, width_first: bool = False) -> tuple[Any, Sequence[Any]]:
    if len(numbers) != 10 + len(last):
        raise TypeError(
            f"expected the window's 8 numbers, groups, deformable_groups and {' and '.join(last)} "
            f"after the tensors, got {len(numbers)} arguments"
        )
    return binder([numbers[index ^ width_first] for index in range(8)], *numbers[8:10]), numbers[10:]
