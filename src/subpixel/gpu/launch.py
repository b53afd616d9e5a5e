"""Adding a kernel to the program, in as many launches as it takes.

Triton compiles a kernel anew whenever an integer becomes 1 or a multiple of 16, and for those in tuples
offers no way to turn that off. So kernels are compiled for examples that are neither, and started with
the real integers. A launch's integers are all int32, or all int64, and addresses follow them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from subpixel.gpu import device, plans, program

INTERPRETED = tl.constexpr(device.INTERPRETED)
NARROW = 2**30  # int32 serves while every integer, tensor and count of rows is below this

# The first two arguments of every kernel are the number of the launch's first program, and a tensor.
kernel = triton.jit
_compiled: dict[tuple[object, ...], tuple[Any, ...]] = {}


def device_function(function: Callable[..., Any]) -> Any:
    """Apply ``triton.jit`` to what kernels call. The interpreter runs a bare function many times faster."""
    return function if INTERPRETED else triton.jit(function)


def launch(function: Any, grid: plans.Grid, *arguments: object, **constants: object) -> None:
    """Add the programs of ``grid``. The kernel's constants follow its other parameters, ``TILE`` first."""
    kinds: list[object] = []
    wide = _survey(arguments, kinds) or grid.programs * grid.tile.rows >= NARROW
    constants, written = {"TILE": grid.tile, **constants}, program.current()
    for first, count in plans.launches(grid.programs):
        if device.INTERPRETED:
            written.call(_interpret, function, count, wide, constants, first, *arguments)
            continue
        key = function.fn, device.index(), wide, *constants.values(), *kinds
        if key not in _compiled:
            examples = _mapped((first, *arguments), functools.partial(_example, wide=wide))
            _compiled[key] = _compile(function, examples, constants)
        run, before, after = _compiled[key]
        written.note(f"launch {function.fn.__name__} (blocks: {count}, threads in each: {grid.tile.threads})")
        written.launch(run, count, device.stream_getter(), (*before, first, *arguments, *after))


def _survey(values: Sequence[object], kinds: list[object]) -> bool:
    """Return whether int32 is too narrow, and list in ``kinds`` what else the compiled code depends on."""
    wide = False
    for value in values:
        if type(value) is int:
            wide |= not -NARROW < value < NARROW
        elif isinstance(value, tuple):
            wide |= _survey(value, kinds)
            kinds.append(len(value))
        elif type(value) is Tensor:
            wide |= value.untyped_storage().nbytes() >= NARROW * value.itemsize
            kinds += _facts(value)
        else:
            kinds.append(type(value))
    return wide


def _facts(tensor: Tensor) -> tuple[torch.dtype, bool, bool]:
    """Return the fields of the tensor's `_Pointer`."""
    return (
        tensor.dtype,
        program.offset(tensor) % plans.VECTOR_BYTES == 0,
        tensor.untyped_storage().nbytes() < 2**31,
    )


@dataclasses.dataclass(frozen=True)
class _Pointer:
    """All that Triton asks of a tensor when it compiles a kernel."""

    dtype: torch.dtype
    is_aligned: bool
    is_short: bool  # On AMD, a tensor of under 2 GiB gets loads that cannot reach further.

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else self.dtype.itemsize % plans.VECTOR_BYTES

    def ptr_range(self) -> int:
        return 1 if self.is_short else 2**31


def _example(value: Any, wide: bool) -> object:
    """Return the one value that stands for all which share a compiled kernel."""
    if isinstance(value, Tensor):
        return _Pointer(*_facts(value))
    return {int: 2**40 + 3 if wide else 3, float: 0.5, bool: True, type(None): None}[type(value)]


def _compile(function: Any, examples: tuple[object, ...], constants: dict[str, Any]) -> tuple[Any, ...]:
    """Return Triton's launcher, and what ``JITFunction.run`` gives it before and after the arguments.

    Multiplications and additions are not fused: a position must round as it does on the CPU, because
    slopes jump at integers and values at borders.
    """
    tile, target = constants["TILE"], device.target()
    settings = {"num_warps": max(tile.threads // target.warp_size, 1), "num_stages": 1}
    if target.backend == "cuda" and tile.all_registers:
        settings["maxnreg"] = 255
    code = function.warmup(*examples, grid=(1,), enable_fp_fusion=False, **settings, **constants)
    run, after = code.run, [constants[name] for name in function.arg_names[len(examples) :]]
    return run, (code.function, code.packed_metadata, None, None, None), after


def _interpret(
    function: Any, count: int, wide: bool, constants: dict[str, object], *arguments: object
) -> None:
    from triton.runtime.interpreter import TensorHandle

    def widened(value: object) -> object:
        if type(value) is not int:
            return value
        return tl.tensor(TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)

    with np.errstate(all="ignore"):  # NumPy would warn about infinities in unused lanes
        function[(count,)](*(_mapped(arguments, widened) if wide else arguments), **constants)


def _mapped(value: Any, change: Callable[[Any], object]) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_mapped(item, change) for item in value])
    return change(value)
