"""PyTorch's ``interpolate``, as a case of resizing."""

import math
import sys
from collections.abc import Sequence
from typing import Literal, get_args

from subpixel.core.annotations import ArrayT, DataFormat
from subpixel.core.record import Array
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check
from subpixel.ops.public import public
from subpixel.ops.resize import checked_scales, checked_sizes, resize_call
from subpixel.ops.resize.libraries import CONVENTIONS
from subpixel.ops.resize.options import Resize

Mode = Literal["nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic", "lanczos"]
MODE_NAMES = get_args(Mode)
# For each of PyTorch's modes: the filter, and the ranks of input that it takes.
MODES = {
    "nearest": ("nearest", (3, 4, 5)),
    "nearest-exact": ("nearest", (3, 4, 5)),
    "area": ("area", (3, 4, 5)),
    "linear": ("linear", (3,)),
    "bilinear": ("linear", (4,)),
    "trilinear": ("linear", (5,)),
    "bicubic": ("cubic", (4,)),
    "lanczos": ("lanczos", (4,)),
}

sys.modules["subpixel.ops.interpolate"] = sys.modules[__name__]  # where pickles of format 1 look


@public(scripted=f"{__package__}.scriptable:interpolate")
def interpolate(
    input: ArrayT,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    data_format: DataFormat = check.UNSTATED,
) -> ArrayT:
    """Resize the spatial axes of a batch, as ``torch.nn.functional.interpolate`` does.

    The nearest modes pick the pixels that PyTorch picks on a CPU for contiguous float32 input. The gradient
    is always the exact transpose of the result. PyTorch's function itself serves quantised tensors
    and most calls under ``torch.jit.trace``.

    >>> sp.interpolate(np.ones((1, 3, 8, 8)), scale_factor=2, mode="bilinear").shape
    (1, 3, 16, 16)

    Args:
        input: (N, C, ...) with one to three spatial axes. Any dtype for the nearest modes; otherwise
            floats, or uint8, uint16 or int16, which are rounded and clamped.
        size: the new length of each spatial axis, or one for all.
        scale_factor: in place of ``size``; a length n becomes floor(n·scale_factor).
        mode: ``"nearest"``, ``"nearest-exact"`` or ``"area"``; ``"linear"`` for one spatial axis;
            ``"bilinear"``, ``"bicubic"`` or ``"lanczos"`` for two; ``"trilinear"`` for three.
        align_corners: for the linear modes and bicubic, align the centres of the corner pixels rather
            than their outer edges.
        recompute_scale_factor: place the samples by the ratio of the lengths, not by ``scale_factor``.
        antialias: widen the filter when shrinking. For bilinear and bicubic; lanczos requires it.
        data_format: ``"NCHW"`` if channels precede the spatial axes, ``"NHWC"`` if they come last.

    Returns:
        An array with the kind, dtype and memory layout of ``input``.
    """
    framework = adapters.of("input", input)
    nhwc = check.is_nhwc(data_format)
    arguments = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    is_traced = framework.NAME == "torch" and adapters.is_tracing()
    is_special = framework.NAME == "torch" and framework.is_special(input)
    if is_special or (is_traced and mode not in ("nearest", "nearest-exact")):
        return _by_pytorch(input, nhwc, *arguments)
    kind, aligned, recompute, antialias = _checked(input.shape, *arguments)
    array: Array = _autocast(input, mode) if framework.NAME == "torch" else input
    if framework.NAME != "torch":  # PyTorch's function takes a tensor of any shape
        check.refuse_unstated_channels_last("input", input.shape, input.ndim - 2, data_format)

    axes = tuple(range(1, array.ndim - 1) if nhwc else range(2, array.ndim))
    if framework.NAME == "torch" and size is None and not adapters.is_concrete() and framework.is_exporting():
        from subpixel.ops.resize import symbolic

        given = scale_factor if isinstance(scale_factor, (list, tuple)) else [scale_factor] * len(axes)
        if len(given) == len(axes) and symbolic.any_is_symbolic(given):
            if recompute or aligned or kind == "area":  # then only the lengths matter
                size = symbolic.lengths(array, axes, given)
            elif antialias or not (array.is_floating_point() or kind == "nearest"):
                return _by_pytorch(array, nhwc, *arguments)
            else:
                return symbolic.scaled(array, axes, given, mode)  # type: ignore[return-value]
    sizes: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()
    if size is not None:
        sizes = checked_sizes("size", size, array.shape, axes, "torch", kind)
    else:
        scales = checked_scales("scale_factor", scale_factor, len(axes))
    if is_traced:
        from subpixel.ops.resize import symbolic

        if symbolic.is_traced_alike(array, scales if mode == "nearest" else ()):
            return _by_pytorch(array, nhwc, *arguments)
        return symbolic.traced_nearest(array, axes, sizes, scales, mode, recompute)  # type: ignore[return-value]
    if size is None and (recompute or adapters.is_concrete()):
        low = 0 if kind in CONVENTIONS["torch"].may_empty else 1
        lengths = [_scaled(array.shape[axis], scales[i], low) for i, axis in enumerate(axes)]
        if recompute:
            sizes, scales = tuple(lengths), ()

    coordinates = "asymmetric" if mode == "nearest" else "align_corners" if aligned else "half_pixel"
    options = Resize(
        axes,
        sizes,
        scales,
        mode=kind,
        coordinate_transformation_mode=coordinates,
        nearest_mode="floor" if mode == "nearest" else "round_prefer_ceil",
        cubic_coeff_a=-0.5 if antialias else -0.75,
        exclude_outside=antialias,
        antialias=antialias,
        like="torch",
    )
    return resize_call(framework, array, options, nhwc, scale_factor is None)


def _checked(
    shape: Sequence[int], size: object, scale_factor: object, mode: str, align_corners: bool | None,
    recompute: bool | None, antialias: bool,
) -> tuple[str, bool, bool, bool]:  # fmt: skip
    """Return the mode as ``resize`` names it, and the three flags without None."""
    kind, ranks = MODES[check.choice("mode", mode, MODE_NAMES)]
    if len(shape) not in ranks:
        expected = ranks[0] if len(ranks) == 1 else "3 to 5"
        raise ValueError(f"input must have {expected} axes for mode {mode!r}, got shape {tuple(shape)}")
    aligned = align_corners is not None and check.flag("align_corners", align_corners)
    if (align_corners is not None and kind in ("nearest", "area")) or (aligned and kind == "lanczos"):
        raise ValueError(f"align_corners goes with the linear modes and 'bicubic', not with {mode!r}")
    antialias = antialias is not None and checked_antialias(antialias, mode)
    if mode == "lanczos" and not antialias:
        raise ValueError("mode 'lanczos' requires antialias=True")
    recompute = recompute is not None and check.flag("recompute_scale_factor", recompute)
    if (size is None) == (scale_factor is None):
        raise ValueError("give exactly one of size and scale_factor")
    if recompute and size is not None:
        raise ValueError("recompute_scale_factor goes with scale_factor, not with size")
    return kind, aligned, recompute, antialias


def checked_antialias(antialias: bool, mode: str) -> bool:
    if check.flag("antialias", antialias) and mode not in ("bilinear", "bicubic", "lanczos"):
        raise ValueError(f"antialias goes with 'bilinear', 'bicubic' and 'lanczos', not with {mode!r}")
    return bool(antialias)


def _by_pytorch(input: Array, nhwc: bool, *arguments: object) -> Array:
    function = sys.modules["torch"].nn.functional.interpolate
    if not nhwc:
        return function(input, *arguments)
    return function(input.movedim(input.ndim - 1, 1), *arguments).movedim(1, input.ndim - 1)


def _autocast(input: Array, mode: str) -> Array:
    """Widen as PyTorch's autocast does: for area in 3-D on a CPU, and all but area and lanczos on a GPU."""
    torch = sys.modules["torch"]
    is_half = input.dtype in (torch.float16, torch.bfloat16)
    if not is_half or (device := input.device.type) not in ("cpu", "cuda", "xpu"):
        return input
    widened = (mode == "area" and input.ndim == 5) if device == "cpu" else mode not in ("area", "lanczos")
    return input.float() if widened and torch.is_autocast_enabled(device) else input


def _scaled(length: int, scale: float, low: int) -> int:
    if adapters.is_concrete() and isinstance(length, int) and not low <= length * scale <= check.LIMIT:
        raise ValueError(
            f"scale_factor {scale} takes an axis of length {length} to {length * scale:g}, "
            f"expected from {low} to {check.LIMIT}"
        )
    return math.floor(length * scale)
