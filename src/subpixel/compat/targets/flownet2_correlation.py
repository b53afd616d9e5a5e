"""FlowNet2's ``correlation_cuda``, whose results go into tensors that arrive empty."""

import operator
from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from subpixel.compat.hooks import counters, edits, stand_ins
from subpixel.compat.operators import motion, passes
from subpixel.ops import arguments as check

_SETTINGS = operator.attrgetter("pad_size", "kernel_size", "max_displacement", "stride1", "stride2")


def edit(module: ModuleType) -> None:
    """Make a copy's ``Function`` with an ``__init__`` callable again, which PyTorch no longer allows."""
    old, compiled = vars(module).get("CorrelationFunction"), vars(module).get("correlation_cuda")
    if "__init__" in getattr(old, "__dict__", ()) and stand_ins.is_served(compiled):
        ours = counters.counted("correlation_cuda.forward", _correlate)
        edits.set_attribute(old, "__call__", lambda self, *inputs: ours(*inputs, *_SETTINGS(self)))


def _correlate(
    input1: Tensor, input2: Tensor, pad_size: int, kernel_size: int, max_displacement: int, stride1: int,
    stride2: int, corr_multiply: int = 1,
) -> Tensor:  # fmt: skip
    """Average products over the channels and the kernel. Like the original, it ignores ``corr_multiply``."""
    _, channels, *lengths = motion.check_pair(input1, input2)
    reach, step = check.integer("max_displacement", max_displacement, 0), check.integer("stride1", stride1, 1)
    half = (check.integer("kernel_size", kernel_size, 1) - 1) // 2
    margin = reach - check.integer("pad_size", pad_size, 0)
    size = [-((2 * (margin + half) - length) // step) for length in lengths]
    radius = reach // check.integer("stride2", stride2, 1)
    volume = motion.cost_volume(input1, input2, radius=radius, dilation=stride2)
    sums = motion.window_sums(volume, [margin - half] * 2, size, [2 * half + 1] * 2, [step] * 2)
    return sums / (channels * kernel_size**2)


def _fill(buffers: dict[str, Tensor], results: Sequence[Tensor]) -> int:
    for buffer, result in zip(buffers.values(), results, strict=True):
        buffer.resize_(result.shape)
    passes.write(buffers, results)
    return 1


def forward(
    input1: Tensor, input2: Tensor, rbot1: Tensor, rbot2: Tensor, output: Tensor, *numbers: int
) -> int:
    """Fill ``output``. ``rbot1`` and ``rbot2`` are the original's scratch space."""
    return _fill({"output": output}, [_correlate(input1, input2, *numbers)])


def backward(
    input1: Tensor, input2: Tensor, rbot1: Tensor, rbot2: Tensor, grad_output: Tensor, grad_input1: Tensor,
    grad_input2: Tensor, *numbers: int,
) -> int:  # fmt: skip
    """Fill the gradients of both inputs."""
    grads = passes.recomputed(_correlate, grad_output, input1, input2, *numbers, wanted=(0, 1))
    return _fill({"grad_input1": grad_input1, "grad_input2": grad_input2}, grads)


FUNCTIONS = stand_ins.by_name(forward, backward)
