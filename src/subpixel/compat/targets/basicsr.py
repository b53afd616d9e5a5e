"""BasicSR's ``deform_conv_ext``, which writes into its caller's tensors and adds to their gradients.

detectron2 and mmcv have the same functions. Those without a mask give the window with the width first.
"""

import functools
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from subpixel.compat.hooks import stand_ins
from subpixel.compat.operators import convolution, passes
from subpixel.ops import arguments as check

_COMPILED = "basicsr.ops.dcn.deform_conv_ext"
# As in the original, what it sums over samples or images is added, and the rest overwritten.
_write = functools.partial(passes.write, added=("grad_input", "grad_weight", "grad_bias"))


def edit(module: ModuleType) -> None:
    """Let the layers take CPU tensors."""
    bypass_device_checks(module, stand_ins.bind_import(module, "deform_conv_ext", _COMPILED))


def bypass_device_checks(module: ModuleType, compiled: ModuleType) -> None:
    """Go round the module's two ``autograd.Function`` classes, which refuse tensors that are not on a GPU."""
    stand_ins.bypass_function(module, "deform_conv", convolution.deform_conv, compiled)
    stand_ins.bypass_function(module, "modulated_deform_conv", convolution.modulated_deform_conv, compiled)


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor,
    *numbers: int,
) -> int:  # fmt: skip
    """Fill ``output``. Here and below, ``columns`` and ``ones`` are the original's scratch space."""
    bind, _ = _settings(numbers, "im2col_step", width_first=True)
    _write({"output": output}, [passes.forward(bind, input, offset, weight)])
    return 1


def deform_conv_backward_input(
    input: Tensor, offset: Tensor, grad_output: Tensor, grad_input: Tensor, grad_offset: Tensor,
    weight: Tensor, columns: Tensor, *numbers: int,
) -> int:  # fmt: skip
    """Add to ``grad_input``, and fill ``grad_offset``."""
    bind, _ = _settings(numbers, "im2col_step", width_first=True)
    grads = passes.backward(bind, grad_output, input, offset, weight, wanted=[0, 1])
    _write({"grad_input": grad_input, "grad_offset": grad_offset}, grads)
    return 1


def deform_conv_backward_parameters(
    input: Tensor, offset: Tensor, grad_output: Tensor, grad_weight: Tensor, columns: Tensor, ones: Tensor,
    *numbers: int,
) -> int:  # fmt: skip
    """Add the weight's gradient, times the number ``scale``, to ``grad_weight``."""
    bind, (scale, _) = _settings(numbers, "scale", "im2col_step", width_first=True)
    check.float_arrays({"grad_weight": grad_weight})
    # There is no weight among the arguments, and its gradient does not depend on it.
    (grad,) = passes.backward(bind, grad_output, input, offset, torch.zeros_like(grad_weight), wanted=[2])
    _write({"grad_weight": grad_weight}, [grad * check.real("scale", scale)])
    return 1


def modulated_deform_conv_forward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, output: Tensor,
    columns: Tensor, *numbers: int,
) -> None:  # fmt: skip
    """Fill ``output`` with the convolution that has a mask."""
    bind, (with_bias,) = _settings(numbers, "with_bias")
    result = passes.forward(bind, input, offset, weight, mask, bias if with_bias else None)
    _write({"output": output}, [result])


def modulated_deform_conv_backward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, columns: Tensor,
    grad_input: Tensor, grad_weight: Tensor, grad_bias: Tensor, grad_offset: Tensor, grad_mask: Tensor,
    grad_output: Tensor, *numbers: int,
) -> None:  # fmt: skip
    """Add to the gradients of input, weight and bias, and fill those of offset and mask."""
    bind, (with_bias,) = _settings(numbers, "with_bias")
    check.float_arrays({"input": input, "mask": mask, "bias": bias})
    tensors = [input, offset, weight, mask, bias][: 5 if with_bias else 4]
    grads = passes.backward(bind, grad_output, *tensors, wanted=range(len(tensors)))
    buffers = {"grad_input": grad_input, "grad_offset": grad_offset, "grad_weight": grad_weight}
    _write(buffers | {"grad_mask": grad_mask} | ({"grad_bias": grad_bias} if with_bias else {}), grads)


def _settings(
    numbers: Sequence[int], *last: str, width_first: bool = False
) -> tuple[passes.Binder, Sequence[int]]:
    """Make a binder of the first ten numbers. Return it with the others, whose names are ``last``."""
    if len(numbers) != 10 + len(last):
        raise TypeError(
            f"expected the window's 8 numbers, groups, deformable_groups and {' and '.join(last)} "
            f"after the tensors, got {len(numbers)} arguments"
        )
    window = [numbers[index ^ width_first] for index in range(8)]
    return convolution.binder(window, numbers[8], numbers[9]), numbers[10:]


FUNCTIONS = stand_ins.by_name(
    deform_conv_forward, deform_conv_backward_input, deform_conv_backward_parameters,
    modulated_deform_conv_forward, modulated_deform_conv_backward,
)  # fmt: skip
