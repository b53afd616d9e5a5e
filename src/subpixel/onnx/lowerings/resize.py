"""Resize, where the standard node gives our values; otherwise the taps are spelled out."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from onnxscript import ir, opset19
from onnxscript import opset18 as op

from subpixel.geometry.options import Resize
from subpixel.geometry.resize import axis_taps, output_shape
from subpixel.geometry.resize_axes import TORCH, resized_axes
from subpixel.onnx.lowerings import taps
from subpixel.onnx.lowerings import values as v
from subpixel.onnx.lowerings.values import Size, Value

_FROM_SCALE = ("asymmetric", "half_pixel", "pytorch_half_pixel")  # a position is one division by the scale
_PROBES = (8, 8192)  # lengths at which to try a whole scale; PyTorch has a kernel for each


def resize(input: Value, options: Resize) -> Value:
    if options.mode != "nearest" and input.dtype == ir.DataType.UINT8:
        raise v.refusal(f"mode={options.mode!r} on uint8", "runtimes round differently; resize floats")
    options = _simplified(input.shape, options)
    if not options.axes:
        return op.Identity(input)
    sizes = [*(input.shape[axis] for axis in options.axes), *options.sizes]
    if all(isinstance(size, int) for size in sizes):
        shape = [n if isinstance(n, int) else 1 for n in input.shape]
        if _foreign_option(options) or not _node_is_exact(shape, options):
            return taps.from_tables(input, axis_taps(shape, options), options)
        return _node(input, options, [output_shape(shape, options)[axis] for axis in options.axes])

    lengths = _lengths(input, options)
    if options.keep_aspect_ratio_policy != "stretch" and taps.has_own_picks(options):
        raise v.refusal(f"keep_aspect_ratio_policy with like={options.like!r}", "fix the image size")
    if options.mode == "area":
        return taps.area(input, lengths, options)
    if taps.has_own_picks(options) and not _whole_scales_are_exact(len(input.shape), options):
        return taps.nearest(input, lengths, options)
    if foreign := _foreign_option(options):
        raise v.refusal(f"resizing with {foreign} at a dynamic size", "fix the size of the resized axes")
    return _node(input, options, lengths)


def _simplified(shape: Sequence[Size], options: Resize) -> Resize:
    """Equal options in the terms of today's standard, without the axes that stay as they are."""
    coordinates = options.coordinate_transformation_mode
    # Half a pixel further on is another rounding. Other libraries have no picks of their own for it.
    renamed = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}.get(options.nearest_mode)
    if coordinates == "tf_half_pixel_for_nn" and options.mode == "nearest" and renamed and not options.scales:
        options = options._replace(
            coordinate_transformation_mode="half_pixel", nearest_mode=renamed, like="onnx"
        )
    if coordinates.startswith("tf_") or options.keep_aspect_ratio_policy != "stretch":
        return options
    if options.scales:
        kept = [i for i, scale in enumerate(options.scales) if scale != 1]
    else:
        pairs = enumerate(zip(options.axes, options.sizes, strict=True))
        kept = [i for i, (axis, m) in pairs if not (isinstance(m, int) and m == shape[axis])]
    return options._replace(
        axes=[options.axes[i] for i in kept],
        sizes=[options.sizes[i] for i in kept if options.sizes],
        scales=[options.scales[i] for i in kept if options.scales],
    )


def _foreign_option(options: Resize) -> str | None:
    """The option, if any, that the standard node lacks."""
    coordinates = options.coordinate_transformation_mode
    if options.mode not in ("nearest", "linear", "cubic"):
        return f"mode={options.mode!r}"
    if coordinates == "tf_half_pixel_for_nn":
        return f"coordinate_transformation_mode={coordinates!r}"
    if options.like in TORCH and options.antialias and coordinates == "align_corners":
        return "PyTorch's antialias and align_corners"
    if options.like == "opencv" and not all(float(scale).is_integer() for scale in options.scales):
        return "like='opencv' and fractional scales"
    return None


def _node_is_exact(shape: Sequence[int], options: Resize) -> bool:
    """Whether the node gives our values at this shape, also in a runtime that computes in float32."""
    axes = resized_axes(shape, options)
    if any(axis.m == axis.n and axis.scale != 1 for axis in axes):  # some copy, and some resample
        return False
    if options.mode != "nearest":
        return True
    standard = options._replace(like="onnx")
    if options.scales and any(float(np.float32(scale)) != scale for scale in options.scales):
        return False
    ours, theirs = ([(t.axis, t.index.tolist()) for t in axis_taps(shape, o)] for o in (options, standard))
    for axis in axes:
        divides_exactly = Fraction(float(np.float32(axis.scale))) == axis.scale
        if not (divides_exactly and options.coordinate_transformation_mode in _FROM_SCALE):
            positions = float(axis.origin) + float(axis.step) * np.arange(axis.origin == 0, axis.m)
            positions += 0.5 * options.nearest_mode.startswith("round")
            if (np.abs(positions - positions.round()) < 1e-6 * axis.n).any():
                return False
    return ours == theirs


def _whole_scales_are_exact(rank: int, options: Resize) -> bool:
    """Whether the node gives a library's nearest picks at any size. With scales, size does not matter."""
    if not options.scales or options.like == "pillow" or _foreign_option(options):
        return False
    if not all(scale in (0.125, 0.25, 0.5) or (scale % 1 == 0 and scale <= 32) for scale in options.scales):
        return False
    for n in _PROBES:
        for axis, scale in zip(options.axes, options.scales, strict=True):
            shape = [n if other == axis else 1 for other in range(rank)]
            if not _node_is_exact(shape, options._replace(axes=[axis], scales=[scale])):
                return False
    return True


def _lengths(input: Value, options: Resize) -> list[Size]:
    """The length of each resized axis of the result, before any aspect policy."""
    lengths = list(options.sizes)
    for axis, scale in zip(options.axes, options.scales, strict=False):
        exact = op.Mul(
            v.scalar(v.length(input, axis), v.DOUBLE), v.constant(taps.stored(scale, options), v.DOUBLE)
        )
        lengths.append(op.Cast((op.Round if options.like == "opencv" else op.Floor)(exact), to=v.INT64))
    return lengths


def _node(input: Value, options: Resize, lengths: list[Size]) -> Value:
    coordinates, axes, rank = options.coordinate_transformation_mode, list(options.axes), len(input.shape)
    if coordinates == "half_pixel_symmetric":
        v.require_opset(19, f"coordinate_transformation_mode={coordinates!r}")
    # ONNX Runtime filters only the last two of four axes in every mode, so move a lone plane there.
    order = list(range(rank))
    if options.mode != "nearest" and len(axes) <= 2:
        order.sort(key=lambda axis: axis in axes)
    added = 4 - rank if options.mode != "nearest" and len(axes) <= 2 and rank < 4 else 0

    def per_axis(entries: Sequence[Size], others: Sequence[Size], new: Size) -> list[Size]:
        return [new] * added + [entries[axes.index(a)] if a in axes else others[a] for a in order]

    shape = [v.length(input, axis) for axis in range(rank)]
    ones, roi, scales, sizes, policy = [1.0] * rank, None, None, None, {}
    if options.roi:
        starts, ends = options.roi[: len(axes)], options.roi[len(axes) :]
        roi = [*per_axis(starts, [0.0] * rank, 0.0), *per_axis(ends, ones, 1.0)]
    from_lengths = coordinates in ("align_corners", "tf_crop_and_resize") and not options.antialias
    if options.keep_aspect_ratio_policy != "stretch":
        moved = [added + order.index(axis) for axis in axes]
        policy = {"axes": moved, "keep_aspect_ratio_policy": options.keep_aspect_ratio_policy}
        roi, sizes = list(options.roi), v.vector(options.sizes)
    elif options.sizes or from_lengths:
        sizes = v.vector(per_axis(lengths, shape, 1))
    else:
        scales = v.constant(per_axis([_rounded_up(s, options) for s in options.scales], ones, 1.0), v.FLOAT)
        copies = options.like in TORCH and (options.mode == "linear" or options.antialias)
        if copies and any(1 < scale < 1.5 for scale in options.scales):  # an axis that keeps its length
            before = v.vector(per_axis([shape[axis] for axis in axes], shape, 1))
            kept = op.Equal(before, v.vector(per_axis(lengths, shape, 1)))
            scales = op.Where(kept, v.constant(1, v.FLOAT), scales)

    x = input if order == sorted(order) else op.Transpose(input, perm=order)
    result = (opset19 if coordinates == "half_pixel_symmetric" else op).Resize(
        op.Unsqueeze(x, v.constant(range(added))) if added else x,
        v.constant(roi, v.FLOAT) if roi else None,
        scales,
        sizes,
        antialias=int(options.antialias),
        coordinate_transformation_mode=coordinates,
        cubic_coeff_a=options.cubic_coeff_a,
        exclude_outside=int(options.exclude_outside and (options.mode == "cubic" or options.antialias)),
        extrapolation_value=options.extrapolation_value,
        mode=options.mode,
        nearest_mode=options.nearest_mode,
        **policy,
    )
    result = op.Squeeze(result, v.constant(range(added))) if added else result
    result = result if order == sorted(order) else op.Transpose(result, perm=np.argsort(order).tolist())
    if scales is not None and any(scale * 256 % 1 for scale in options.scales):
        # In float32, n·scale can reach a whole number that it is just short of.
        result = op.Slice(result, v.constant([0] * len(axes)), v.vector(lengths), v.constant(axes))
    return result


def _rounded_up(scale: float, options: Resize) -> float:
    """A scale in float32 that gives at least our length."""
    stored, narrow = taps.stored(scale, options), np.float32(scale)
    return float(narrow if float(narrow) >= stored else np.nextafter(narrow, np.float32(math.inf)))
