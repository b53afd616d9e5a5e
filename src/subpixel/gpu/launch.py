"""Starting a kernel: on the tensors' device and its current stream, in as many launches as it takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from subpixel.gpu import plans

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

# The first two arguments of every kernel are the number of the launch's first program, and a tensor.
kernel = triton.jit(do_not_specialize=["first"])


def device_function(function: Callable[..., Any]) -> Any:
    """``triton.jit`` for what kernels call. The interpreter runs a bare function many times faster."""
    return function if INTERPRETED else triton.jit(function)


def launch(function: Any, plan: plans.Plan, tensor: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    """Run the programs of ``plan``. The kernel must pass each tuple of ``arguments`` through `plain`.

    Multiplications and additions are not fused unless ``enable_fp_fusion`` is given: a position
    must round as it does on the CPU, because slopes jump at integers and values at borders.
    """
    disguised = [_disguised(argument) if isinstance(argument, tuple) else argument for argument in arguments]
    warps = plan.tile.threads // (64 if torch.version.hip else 32)
    settings = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False, **constants}
    if not torch.version.hip and tensor.dtype != torch.float64:
        settings["maxnreg"] = plan.tile.registers
    # The interpreter computes with NumPy, which would warn about infinities in unused lanes.
    with torch.cuda.device(tensor.device) if tensor.is_cuda else np.errstate(all="ignore"):
        for first, count in plans.launches(plan.programs):
            function[(count,)](first, tensor, *disguised, TILE=plan.tile, **settings)


def _disguised(value: Any) -> Any:
    """Integers as 4·n + 3.

    Triton compiles a kernel anew whenever an integer in a tuple becomes 1 or a multiple of 16, and
    offers no way to turn that off. These are neither, so a new shape compiles nothing.
    """
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_disguised, value))
    return 4 * value + 3 if isinstance(value, int) and not isinstance(value, bool) else value


@device_function
def plain(values: tl.tuple) -> tl.tuple:
    """The members of a tuple argument as the host gave them."""
    return [value >> 2 if value.dtype.is_int_signed() else value for value in values]
