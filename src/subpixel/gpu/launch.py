"""Starting a kernel on the current device and stream, in as many launches as it takes.

Triton compiles a kernel anew whenever an integer becomes 1 or a multiple of 16, and for those in tuples
offers no way to turn that off. So kernels are compiled for stand-ins that are neither, and started with
the real integers. A launch's integers are all int32, or all int64, and addresses follow them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from subpixel.gpu import device, plans, tape

INTERPRETED = tl.constexpr(device.INTERPRETED)
NARROW = 2**30  # int32 serves while every integer, tensor and count of rows is below this

# The first two arguments of every kernel are the number of the launch's first program, and a tensor.
kernel = triton.jit
_compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def device_function(function: Callable[..., Any]) -> Any:
    """``triton.jit`` for what kernels call. The interpreter runs a bare function many times faster."""
    return function if INTERPRETED else triton.jit(function)


def launch(function: Any, plan: plans.Plan, *arguments: Any, **constants: Any) -> None:
    """Run the programs of ``plan``. The kernel's constants follow its other parameters, ``TILE`` first."""
    kinds: list[Any] = []
    wide = _survey(arguments, kinds) or plan.programs * plan.tile.rows >= NARROW
    constants = {"TILE": plan.tile, **constants}
    for first, count in plans.launches(plan.programs):
        if device.INTERPRETED:
            tape.do(_interpret, function, count, wide, constants, first, *arguments)
            continue
        index = device.index()
        key = function.fn, index, wide, *constants.values(), *kinds
        if key not in _compiled:
            _compiled[key] = _compile(function, (first, *arguments), wide, constants)
        run, before, after = _compiled[key]
        run(count, 1, 1, device.stream(index), *before, first, *arguments, *after)
        if tape.current.recorder:
            tape.current.recorder.launched(run, count, (*before, first, *arguments, *after))


def _survey(values: Sequence[Any], kinds: list[Any]) -> bool:
    """Whether int32 is too narrow. Lists in ``kinds`` what else the compiled code depends on."""
    wide = False
    for value in values:
        kind = type(value)
        if kind is int:
            wide |= abs(value) >= NARROW
        elif isinstance(value, tuple):
            wide |= _survey(value, kinds)
            kinds.append(len(value))
        elif isinstance(value, Tensor):
            wide |= value.untyped_storage().nbytes() >= NARROW * value.itemsize
            kinds += value.dtype, value.data_ptr() % plans.VECTOR_BYTES == 0
        else:
            kinds.append(kind)
    return wide


def _compile(function: Any, arguments: Sequence[Any], wide: bool, constants: Any) -> tuple[Any, ...]:
    """Triton's launcher, and what it takes before and after the arguments, as in ``JITFunction.run``.

    Multiplications and additions are not fused: a position must round as it does on the CPU, because
    slopes jump at integers and values at borders.
    """
    tile, target = constants["TILE"], device.target()
    settings = {"num_warps": max(tile.threads // target.warp_size, 1), "num_stages": 1}
    if target.backend == "cuda" and tile.roomy:
        settings["maxnreg"] = 255
    stand_ins = _with_integers(tuple(arguments), lambda _: 2**40 + 3 if wide else 3)
    code = function.warmup(*stand_ins, grid=(1,), enable_fp_fusion=False, **settings, **constants)
    run, after = code.run, [constants[name] for name in function.arg_names[len(arguments) :]]
    return run, (code.function, code.packed_metadata, None, None, None), after


def _interpret(function: Any, count: int, wide: bool, constants: Any, *arguments: Any) -> None:
    from triton.runtime.interpreter import TensorHandle

    def widened(value: int) -> Any:
        return tl.tensor(TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)

    with np.errstate(all="ignore"):  # NumPy would warn about infinities in unused lanes
        function[(count,)](*(_with_integers(arguments, widened) if wide else arguments), **constants)


def _with_integers(value: Any, change: Callable[[int], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(functools.partial(_with_integers, change=change), value))
    return change(value) if type(value) is int else value
