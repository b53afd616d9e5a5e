"""Resize, where the standard node gives our values; otherwise the taps are spelled out."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from onnxscript import opset18 as op
from onnxscript import opset19

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Size, Value
from subpixel.ops.resize.axes import output_shape, resized_axes, stored
from subpixel.ops.resize.nearest import torch_image
from subpixel.ops.resize.onnx import picks, taps
from subpixel.ops.resize.options import TORCH, Resize
from subpixel.ops.resize.tables import axis_taps

_FROM_SCALE = ("asymmetric", "half_pixel", "pytorch_half_pixel")  # a position is one division by the scale
_PROBES = (8, 8192)  # lengths at which to try a whole scale; PyTorch has a kernel for each


def forward(input: Value, options: Resize) -> Value:
    if options.mode != "nearest" and input.dtype.is_integer():
        dtype = input.dtype.name.lower()
        raise v.refusal(f"mode={options.mode!r} on {dtype}", "runtimes round differently; resize floats")
    options = _simplified(input.shape, options)
    if not options.axes:
        return op.Identity(input)
    sizes = [*(input.shape[axis] for axis in options.axes), *options.sizes]
    if all(isinstance(size, int) for size in sizes):
        shape = tuple(n if isinstance(n, int) else 1 for n in input.shape)
        if options.scales_by_lengths:
            options = _with_sizes(options, [output_shape(shape, options)[axis] for axis in options.axes])
        if _foreign_option(options) or not _has_kernel(input) or not _node_is_exact(shape, options):
            return taps.from_tables(input, axis_taps(shape, options), options)
        return _node(input, options, [output_shape(shape, options)[axis] for axis in options.axes])

    if (
        options.mode == "nearest"
        and _has_kernel(input)
        and _whole_scales_are_exact(len(input.shape), options)
    ):
        return _node(input, options, _lengths(input, options))
    lengths = (
        _lengths(input, options) if options.keep_aspect_ratio_policy == "stretch" else _fitted(input, options)
    )
    if options.mode == "nearest":
        return picks.nearest(
            input, lengths, _with_sizes(options, lengths) if options.scales_by_lengths else options
        )
    if options.scales_by_lengths and not all(float(scale).is_integer() for scale in options.scales or [0.5]):
        options = _with_sizes(options, lengths)
    if options.mode == "area" and options.like in TORCH:
        return taps.area(input, lengths, options)
    if foreign := _foreign_option(options):
        raise v.refusal(f"resizing with {foreign} at a dynamic size", "fix the size of the resized axes")
    return _node(input, options, lengths)


def _with_sizes(options: Resize, lengths: Sequence[Size]) -> Resize:
    return options._replace(sizes=tuple(lengths), scales=(), keep_aspect_ratio_policy="stretch")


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
    simple = options.only(kept)
    before, after = (sorted(torch_image(len(shape), each)) for each in (options, simple))
    sways_picks = options.mode == "nearest" and options.like in TORCH and before != after
    return options if sways_picks and kept else simple


def _has_kernel(input: Value) -> bool:
    """Runtimes have no Resize for masks of other integers, or of truth values."""
    return input.dtype.is_floating_point() or input.dtype.name in ("UINT8", "INT8", "INT32")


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


def _node_is_exact(shape: tuple[int, ...], options: Resize) -> bool:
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
    """Whether the node gives a library's nearest picks at any size. With scales, size does not matter.

    That ends where float32 loses half pixels, which a signal may reach but an image does not.
    """
    if len(options.scales) < 2 or options.like.startswith("pillow") or _foreign_option(options):
        return False
    if options.coordinate_transformation_mode not in _FROM_SCALE[:2]:
        return False
    # These libraries find the scale from the lengths, and XLA's reciprocal errs differently at each.
    if options.like == "jax" or (options.scales_by_lengths and min(options.scales) < 1):
        return False
    if not all(scale in (0.125, 0.25, 0.5) or (scale % 1 == 0 and scale <= 32) for scale in options.scales):
        return False
    for n in _PROBES:
        for axis, scale in zip(options.axes, options.scales, strict=True):
            shape = tuple(n if other == axis else 1 for other in range(rank))
            if not _node_is_exact(shape, options._replace(axes=(axis,), scales=(scale,))):
                return False
    return True


def _lengths(input: Value, options: Resize) -> list[Size]:
    """The length of each resized axis of the result, before any aspect policy."""
    lengths = list(options.sizes)
    for axis, scale in zip(options.axes, options.scales, strict=False):
        is_wide = options.like in (*TORCH, "opencv") or stored(scale, options.like) * 256 % 1 == 0
        dtype = v.DOUBLE if is_wide else v.FLOAT
        product = op.Mul(
            v.scalar(v.length(input, axis), dtype), v.constant(stored(scale, options.like), dtype)
        )
        lengths.append(op.Cast((op.Round if options.like == "opencv" else op.Floor)(product), to=v.INT64))
    return lengths


def _fitted(input: Value, options: Resize) -> list[Size]:
    """The lengths after the aspect policy."""
    given, two = [v.scalar(v.length(input, axis)) for axis in options.axes], v.constant(2)
    ratios = list(zip(map(v.scalar, options.sizes), given, strict=True))
    extreme = op.Min if options.keep_aspect_ratio_policy == "not_larger" else op.Max
    return [
        extreme(*(op.Div(op.Add(op.Mul(op.Mul(two, n), a), b), op.Mul(two, b)) for a, b in ratios))
        for n in given
    ]


def _node(input: Value, options: Resize, lengths: list[Size]) -> Value:
    coordinates = options.coordinate_transformation_mode
    if coordinates == "half_pixel_symmetric":
        v.require_opset(19, f"coordinate_transformation_mode={coordinates!r}")
    frame = _Frame.of(input, options)
    roi, scales, sizes, policy = _targets(frame, options, lengths)
    result = (opset19 if coordinates == "half_pixel_symmetric" else op).Resize(
        frame.enter(input),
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
    result = frame.leave(result)
    if scales is None or not any(scale * 256 % 1 for scale in options.scales):
        return result
    # In float32, n·scale can reach a whole number that it is just short of.
    return op.Slice(result, v.constant([0] * len(frame.axes)), v.vector(lengths), v.constant(frame.axes))


class _Frame(NamedTuple):
    """The axes that the node sees. ONNX Runtime filters only the last two of four in every mode."""

    shape: list[Size]
    axes: list[int]  # that are resized
    order: list[int]
    added: int  # leading axes of length 1

    @classmethod
    def of(cls, input: Value, options: Resize) -> "_Frame":
        rank, is_plane = len(input.shape), options.mode != "nearest" and len(options.axes) <= 2
        order = sorted(range(rank), key=lambda axis: is_plane and axis in options.axes)
        shape = [v.length(input, axis) for axis in range(rank)]
        return cls(shape, list(options.axes), order, max(4 - rank, 0) * is_plane)

    def enter(self, x: Value) -> Value:
        x = x if self.order == sorted(self.order) else op.Transpose(x, perm=self.order)
        return op.Unsqueeze(x, v.constant(range(self.added))) if self.added else x

    def leave(self, x: Value) -> Value:
        x = op.Squeeze(x, v.constant(range(self.added))) if self.added else x
        return (
            x if self.order == sorted(self.order) else op.Transpose(x, perm=np.argsort(self.order).tolist())
        )

    def filled(self, entries: Sequence[Size], other: Size) -> list[Size]:
        """One of ``entries`` for each resized axis, and ``other`` for the rest."""
        return [other] * self.added + [
            entries[self.axes.index(a)] if a in self.axes else other for a in self.order
        ]

    def sizes(self, lengths: Sequence[Size]) -> Value:
        moved = [lengths[self.axes.index(a)] if a in self.axes else self.shape[a] for a in self.order]
        return v.vector([1] * self.added + moved)


def _targets(
    frame: _Frame, options: Resize, lengths: list[Size]
) -> tuple[list[float], Value, Value, dict[str, Any]]:
    """The node's roi, scales and sizes, and the attributes of an aspect policy."""
    if options.keep_aspect_ratio_policy != "stretch":
        moved = [frame.added + frame.order.index(axis) for axis in frame.axes]
        policy = {"axes": moved, "keep_aspect_ratio_policy": options.keep_aspect_ratio_policy}
        return list(options.roi), None, v.vector(options.sizes), policy
    starts, ends = options.roi[: len(frame.axes)], options.roi[len(frame.axes) :]
    roi = [*frame.filled(starts, 0.0), *frame.filled(ends, 1.0)] if options.roi else []
    from_lengths = options.coordinate_transformation_mode in ("align_corners", "tf_crop_and_resize")
    if options.sizes or (from_lengths and not options.antialias):
        return roi, None, frame.sizes(lengths), {}
    return roi, _scales(frame, options, lengths), None, {}


def _scales(frame: _Frame, options: Resize, lengths: list[Size]) -> Value:
    scales = v.constant(frame.filled([_rounded_up(scale, options) for scale in options.scales], 1.0), v.FLOAT)
    copies = options.like in TORCH and (options.mode == "linear" or options.antialias)
    if not (copies and any(1 < scale < 1.5 for scale in options.scales)):
        return scales
    kept = op.Equal(frame.sizes([frame.shape[axis] for axis in frame.axes]), frame.sizes(lengths))
    return op.Where(kept, v.constant(1, v.FLOAT), scales)  # PyTorch copies an axis that keeps its length


def _rounded_up(scale: float, options: Resize) -> float:
    """A scale in float32 that gives at least our length."""
    exact, narrow = stored(scale, options.like), np.float32(scale)
    return float(narrow if float(narrow) >= exact else np.nextafter(narrow, np.float32(math.inf)))
