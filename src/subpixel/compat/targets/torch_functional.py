"""``grid_sample`` and ``interpolate`` of ``torch.nn.functional``.

Each checks its arguments, warns and defers to ``__torch_function__`` in Python, and then calls a kernel. Only
the names of those kernels change in its code. So all else stays PyTorch's, every reference to the function
follows, and TorchScript, which reads the source, sees no change.
"""

import functools
import inspect
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing

from subpixel.compat.hooks import counters, edits, router
from subpixel.compat.hooks.errors import Declined, Function, with_own_code
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.report import Left
from subpixel.compat.targets import torch_functional_gains as gains
from subpixel.frameworks.torch import internals
from subpixel.frameworks.torch.composite import is_autocast
from subpixel.frameworks.torch.layout import with_contiguous_gradient
from subpixel.frameworks.torch.private import find
from subpixel.ops.resize.interpolate import Mode, interpolate
from subpixel.ops.sample.grid import MODES, PADDING_MODES, grid_sample
from subpixel.settings import choice

# For each kernel's name: its module, our replacement, and the test of whether a call gains by that.
Kernels = dict[str, tuple[ModuleType, Function, Function]]
Gradients = tuple[Tensor | None, ...]
Scales = Sequence[float] | None

_FLOATS, _HALVES = (torch.float32, torch.float64), (torch.float16, torch.bfloat16)
_QUICKER = "a call that PyTorch runs as quickly, such as a small one"
_LONGEST = 2**16  # of the axes that are searched for ties


def edit(module: ModuleType) -> None:
    """Route the kernels of both functions, once ``torch`` is imported."""
    native, part = find("torch._C._nn"), functools.partial
    nearest, linear, cubic, averaged, area = (
        part(gains.of_resizing, kind) for kind in ("nearest", "linear", "cubic", "averaged", "area")
    )
    resizers: Kernels = {
        "upsample_linear1d": (native, part(_resize, "linear", False), linear),
        "upsample_bilinear2d": (native, part(_resize, "bilinear", False), linear),
        "upsample_trilinear3d": (native, part(_resize, "trilinear", False), linear),
        "upsample_bicubic2d": (native, part(_resize, "bicubic", False), cubic),
        "_upsample_bilinear2d_aa": (native, part(_resize, "bilinear", True), averaged),
        "_upsample_bicubic2d_aa": (native, part(_resize, "bicubic", True), averaged),
        "_upsample_lanczos2d_aa": (native, part(_resize, "lanczos", True), averaged),
    }
    for rank in (1, 2, 3):
        resizers[f"upsample_nearest{rank}d"] = native, part(_nearest, "nearest"), nearest
        resizers[f"_upsample_nearest_exact{rank}d"] = native, part(_nearest, "nearest-exact"), nearest
        resizers[f"adaptive_avg_pool{rank}d"] = F, _area, area
    _route_kernels("grid_sample", {"grid_sampler": (torch, _sample, gains.of_sampling)})
    _route_kernels("interpolate", resizers)


def _route_kernels(name: str, kernels: Kernels) -> None:
    """Put a routed function beside each kernel in its module, and make PyTorch's code name that instead."""
    function, name = inspect.unwrap(getattr(F, name)), f"{F.__name__}.{name}"
    code, names = getattr(function, "__code__", None), {}
    if code is None or getattr(function, "__globals__", None) is not vars(F):
        counters.left(name, "something else has replaced it")
        return
    quicker = counters.tally(name, _QUICKER)
    for kernel, (owner, ours, gain) in kernels.items():
        if kernel in code.co_names and hasattr(owner, kernel):
            names[kernel] = f"_subpixel_{kernel}"
            # It stays for good, since a call may be under way when the patch is undone.
            theirs = _kernel(owner, kernel)
            routed = router.route(theirs, _on_plain_tensors(ours, gain), _PlainTensors(), name)
            setattr(owner, names[kernel], _unless_slower(routed, owner, kernel, gain, quicker))
    edits.undo_functional.callback(setattr, function, "__code__", code)
    function.__code__ = code.replace(co_names=tuple(names.get(each, each) for each in code.co_names))


def _kernel(owner: ModuleType, name: str) -> Function:
    """Make a function that looks the kernel up at each call, as PyTorch's code does."""
    return with_own_code(lambda *args: getattr(owner, name)(*args), name)


def _unless_slower(routed: Function, owner: ModuleType, name: str, gain: Function, kept: Left) -> Function:
    """Hand a plain tensor back at once if it would not gain: the router takes longer than a tiny kernel."""

    def call(*args: object) -> object:
        is_plain = type(args[0]) in internals.PLAIN_TYPES and not (is_compiling() or is_tracing())
        if not is_plain or _gains(gain, args):
            return routed(*args)
        kept.calls += edits.state.active
        return getattr(owner, name)(*args)

    return with_own_code(call, name)


def _gains(gain: Function, args: Sequence[object]) -> bool:
    """Say whether subpixel is forced or quicker. Odd arguments count as that, and meet their checks later."""
    try:
        return choice.backend != "auto" or bool(gain(*args))
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError):
        return True


class _PlainTensors(Original):
    """The policy for these kernels: subpixel takes only ordinary tensors, outside compiled code."""

    refusals = (TypeError, ValueError)

    def why_left(self, arguments: Sequence[object]) -> str | None:
        if is_compiling():
            return "being compiled or exported"
        if _is_called_by_us():
            return router.UNREPORTED
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if why := super().why_left(tensors) if tensors else "not a tensor":
            return why
        for tensor in tensors:
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return "a subclass of Tensor with operators of its own"
            if torch.overrides.has_torch_function((tensor,)) or internals.dispatch_modes():
                return "under vmap, another transform or a dispatch mode"
            if tensor.is_nested or tensor.layout != torch.strided or not tensor.numel():
                return "an empty, sparse or nested tensor"
            if not internals.is_plain(_plain(tensor)):
                return "under vmap, another transform or a dispatch mode"
        return None


def _plain(tensor: Tensor) -> Tensor:
    """View a subclass that only carries metadata as a plain tensor.

    Its ``__torch_function__`` has had the call already, and gives the kernel's result its type and metadata.
    """
    return tensor if type(tensor) in internals.PLAIN_TYPES else Tensor.as_subclass(tensor, Tensor)


def _on_plain_tensors(function: Function, gain: Function) -> Function:
    def call(*args: object) -> object:
        plain = [_plain(each) if isinstance(each, Tensor) else each for each in args]
        if not _gains(gain, plain):
            raise Declined(_QUICKER)
        return function(*plain)

    return call


def _is_called_by_us() -> bool:
    """Say whether subpixel called the function, as its own kernel or as a peer, and so means the original."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, router.__name__, F.__name__):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("subpixel.")


def _check_dtype(input: Tensor) -> None:
    if input.dtype not in _FLOATS:
        raise Declined(f"{input.dtype}, where subpixel's results would differ")


def _sample(input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    """Replace ``torch.grid_sampler``, which takes its modes as numbers."""
    if not (isinstance(input, Tensor) and isinstance(grid, Tensor) and isinstance(aligned, bool)):
        raise Declined("arguments of unusual types")
    if is_autocast(input) and (input.is_cpu or torch.float32 in (input.dtype, grid.dtype)):
        input, grid = [tensor.float() if tensor.dtype in _HALVES else tensor for tensor in (input, grid)]
    _check_dtype(input)
    name = MODES[mode]
    ranks = (4,) if name == "bicubic" else (4, 5)
    if input.ndim not in ranks or (grid.dtype, grid.shape[:1]) != (input.dtype, input.shape[:1]):
        raise Declined("arguments that PyTorch does not take")
    if grid.is_cpu and not math.isfinite(grid.detach().sum()):  # on a GPU, looking would stall the queue
        raise Declined("a grid with NaN or infinity")
    return grid_sample(with_contiguous_gradient(input), grid, name, PADDING_MODES[padding], aligned)


def _resize(
    mode: Mode, antialias: bool, input: Tensor, size: Any, aligned: bool | None, scales: Scales
) -> Tensor:
    """Replace a resizing kernel, which takes either a size or a scale for each axis."""
    lengths = _lengths(input, size, scales)
    if aligned is not None and not isinstance(aligned, bool):
        raise Declined("arguments of unusual types")
    if antialias and lengths[-1] == 1:
        raise Declined("an antialiased result one pixel wide, where subpixel's would differ")
    if scales and any(n == m and s != 1 for n, m, s in zip(input.shape[2:], lengths, scales, strict=True)):
        raise Declined("a scale_factor that keeps a length, where subpixel's gradient would differ")
    follows = mode in ("bilinear", "trilinear") or (input.ndim == 4 and mode.startswith("nearest"))
    result = interpolate(input, size, scales, mode, aligned, None, antialias, data_format="NCHW")
    return _laid_out(result, _is_channels_last(input), None if follows else False)


def _nearest(mode: Mode, input: Tensor, size: Any, scales: Scales) -> Tensor:
    """Replace a nearest kernel, where it is certain which pixels PyTorch would pick."""
    lengths = _lengths(input, size, scales)
    if not input.is_cpu:
        raise Declined("nearest on a GPU, where PyTorch picks other pixels")
    for n, m, scale in zip(input.shape[2:], lengths, scales or [0] * len(lengths), strict=True):
        if m > _LONGEST or _has_ties(n, m, scale or m / n, mode == "nearest-exact"):
            raise Declined("nearest at a ratio where rounding picks the pixel")
    return _resize(mode, False, input, size, None, scales)


def _area(input: Tensor, size: Any) -> Tensor:
    """Replace the adaptive average pooling behind the mode ``area``."""
    if max(_lengths(input, size, None)) == 1:
        raise Declined("area to one pixel, which is a plain mean")
    if input.ndim == 3 and _is_channels_last(input.detach().unsqueeze(2)):
        raise Declined("area of a channels-last signal")
    last = input.ndim == 4 and _is_channels_last(input)
    return _laid_out(interpolate(input, size, mode="area", data_format="NCHW"), last, last)


def _lengths(input: Tensor, size: Any, scales: Scales) -> Sequence[int]:
    """Work out the result's spatial lengths, and decline dtypes and sizes that are not ordinary."""
    _check_dtype(input)
    kinds = (int, np.integer) if scales is None else (int, float)
    if not all(isinstance(each, kinds) and not isinstance(each, bool) for each in scales or size):
        raise Declined("sizes or scales that are not plain numbers")
    if scales is not None and not all(0 < scale < 2**31 for scale in scales):
        raise Declined("arguments that PyTorch does not take")
    lengths = size or [int(n * scale) for n, scale in zip(input.shape[2:], scales or (), strict=True)]
    if min(lengths) < 1:
        raise Declined("an empty result")
    return lengths


@functools.lru_cache(1024)
def _has_ties(n: int, m: int, scale: float, centred: bool) -> bool:
    """Say whether PyTorch's kernels, which round in several ways, may pick different pixels from n to m."""
    outputs, step = np.arange(m) + 0.5 * centred, 1 / scale
    single = np.float32(step)
    ways = [outputs * float(single), outputs.astype(np.float32) * single]
    if m in (n, 2 * n):
        ways.append(outputs * (n / m))
    return any((np.floor(way) != np.floor(outputs * step)).any() for way in ways)


def _is_channels_last(tensor: Tensor) -> bool:
    """Say whether PyTorch takes the strides for channels-last."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) not in (4, 5) or not (least := strides[1]):
        return False
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _laid_out(result: Tensor, last: bool, gradient_last: bool | None) -> Tensor:
    """Make a result channels-last or contiguous, and its input's gradient too; None follows the incoming."""

    def arrange(gradients: Gradients, incoming: Gradients) -> Gradients | None:
        if incoming[0] is None:
            return None
        axis = -1 if (_is_channels_last(incoming[0]) if gradient_last is None else gradient_last) else 1
        return tuple(g if g is None else g.movedim(1, axis).contiguous().movedim(axis, 1) for g in gradients)

    if result.grad_fn is not None:
        result.grad_fn.register_hook(arrange)
    if _is_channels_last(result) == last:
        return result
    channels_last = torch.channels_last if result.ndim == 4 else torch.channels_last_3d
    return result.clone(memory_format=channels_last if last else torch.contiguous_format)
