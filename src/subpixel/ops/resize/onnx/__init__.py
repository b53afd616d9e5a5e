"""Resize, where the standard node gives our values; otherwise the taps are spelled out."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, cast

import numpy as np

from subpixel.core.graph import Attribute, Graph, Size, Value, refusal
from subpixel.ops.resize.axes import output_shape, resized_axes, stored
from subpixel.ops.resize.nearest import torch_image
from subpixel.ops.resize.onnx import labels, picks, taps
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import axis_taps, copies_equal_lengths

_FROM_SCALE = ("asymmetric", "half_pixel", "pytorch_half_pixel")  # a position is one division by the scale
_PROBES = (8, 8192)  # lengths at which to try a whole scale; PyTorch has a kernel for each


def forward(g: Graph, input: Value, options: Resize) -> Value:
    if options.mode == "label":
        return labels.elected(g, input, options)
    is_nearest = options.mode == "nearest"
    if not is_nearest and "int" in input.dtype:
        raise refusal(f"mode={options.mode!r} on {input.dtype}", "runtimes round differently; resize floats")
    options = _simplified(input.shape, options)
    if not options.axes:
        return g.Identity(input)
    # Runtimes have no Resize for masks of other integers, or of truth values.
    has_kernel = "float" in input.dtype or input.dtype in ("uint8", "int8", "int32")
    if all(isinstance(size, int) for size in (*(input.shape[axis] for axis in options.axes), *options.sizes)):
        shape = tuple(1 if n is None else n for n in input.shape)
        fixed = [output_shape(shape, options)[axis] for axis in options.axes]
        options = _with_sizes(options, fixed) if options.scales_by_lengths else options
        if _foreign_option(options) or not has_kernel or not _node_is_exact(shape, options):
            return taps.from_tables(g, input, shape, options)
        return _node(g, input, options, fixed)

    lengths = _lengths(g, input, options)
    if is_nearest and has_kernel and _whole_scales_are_exact(len(input.shape), options):
        return _node(g, input, options, lengths)
    if is_nearest:
        options = _with_sizes(options, lengths) if options.scales_by_lengths else options
        return picks.nearest(g, input, lengths, options)
    if options.scales_by_lengths and not all(float(scale).is_integer() for scale in options.scales or [0.5]):
        options = _with_sizes(options, lengths)
    if options.mode == "area" and options.library.area == "touched":
        return taps.area(g, input, lengths, options)
    if foreign := _foreign_option(options):
        remedy = "fix the size of the resized axes, and export with dynamo=True"
        raise refusal(f"resizing with {foreign} at a dynamic size", remedy)
    return _node(g, input, options, lengths)


def _with_sizes(options: Resize, lengths: Sequence[Size]) -> Resize:
    sizes = cast(Sequence[int], tuple(lengths))  # as in any exported call, some may be dynamic
    return options._replace(sizes=sizes, scales=(), keep_aspect_ratio_policy="stretch")


def _simplified(shape: Sequence[int | None], options: Resize) -> Resize:
    """Restate the options in the terms of today's standard, without the axes that stay as they are."""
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
    sways_picks = options.mode == "nearest" and options.is_torch and before != after
    return options if sways_picks and kept else simple


def _foreign_option(options: Resize) -> str | None:
    """Name the option, if any, that the standard node lacks."""
    coordinates = options.coordinate_transformation_mode
    if options.mode not in ("nearest", "linear", "cubic"):
        return f"mode={options.mode!r}"
    if coordinates == "tf_half_pixel_for_nn":
        return f"coordinate_transformation_mode={coordinates!r}"
    if options.is_torch and options.antialias and coordinates == "align_corners":
        return "PyTorch's antialias and align_corners"
    if options.library.rounds_lengths and not all(float(scale).is_integer() for scale in options.scales):
        return "like='opencv' and fractional scales"
    return None


def _node_is_exact(shape: tuple[int, ...], options: Resize) -> bool:
    """Say whether the node gives our values at this shape, also in a runtime that computes in float32."""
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
    """Say whether the node gives a library's nearest picks at any size. With scales, size does not matter.

    That ends where float32 loses half pixels, which a signal may reach but an image does not.
    """
    if len(options.scales) < 2 or _foreign_option(options):
        return False
    if options.coordinate_transformation_mode not in _FROM_SCALE[:2]:
        return False
    # These find the scale from the lengths. Pillow's sum and XLA's reciprocal err differently at each.
    if options.like.startswith(("pillow", "jax")) or (options.scales_by_lengths and min(options.scales) < 1):
        return False
    if not all(scale in (0.125, 0.25, 0.5) or (scale % 1 == 0 and scale <= 32) for scale in options.scales):
        return False
    for n in _PROBES:
        for axis, scale in zip(options.axes, options.scales, strict=True):
            shape = tuple(n if other == axis else 1 for other in range(rank))
            if not _node_is_exact(shape, options._replace(axes=(axis,), scales=(scale,))):
                return False
    return True


def _lengths(g: Graph, input: Value, options: Resize) -> Sequence[Size]:
    """Find the length of each resized axis of the result."""
    if options.keep_aspect_ratio_policy != "stretch":
        given = [g.tensor(input.length(axis)) for axis in options.axes]
        ratios = list(zip(options.sizes, given, strict=True))
        extreme = g.Min if options.keep_aspect_ratio_policy == "not_larger" else g.Max
        return [functools.reduce(extreme, [(2 * n * a + b) // (2 * b) for a, b in ratios]) for n in given]
    lengths: list[Size] = [*options.sizes]
    for axis, scale in zip(options.axes, options.scales, strict=False):
        scale = stored(scale, options)
        dtype = "float64" if options.library.float64_scales or scale * 256 % 1 == 0 else "float32"
        product = g.vector([input.length(axis)]).to(dtype) * scale
        rounded = g.Round(product) if options.library.rounds_lengths else g.Floor(product)
        lengths.append(g.Gather(rounded.to("int64"), 0))
    return lengths


def _node(g: Graph, input: Value, options: Resize, lengths: Sequence[Size]) -> Value:
    """Write the Resize node, whose result has ``lengths`` on the resized axes."""
    coordinates, policy = options.coordinate_transformation_mode, options.keep_aspect_ratio_policy
    if coordinates == "half_pixel_symmetric":
        g.require_opset(19, f"coordinate_transformation_mode={coordinates!r}")
    frame, count = _Frame.of(input, options), len(options.axes)
    attributes: dict[str, Attribute] = {"antialias": 1} if options.antialias else {}
    roi, scales, sizes = options.roi, None, None
    if policy != "stretch":
        moved = [frame.added + frame.order.index(axis) for axis in frame.axes]
        attributes |= {"keep_aspect_ratio_policy": policy, "axes": moved}
        sizes = g.vector(options.sizes)
    else:
        roi = roi and [*frame.filled(roi[:count], 0.0), *frame.filled(roi[count:], 1.0)]
        ignores_scales = coordinates in ("align_corners", "tf_crop_and_resize") and not options.antialias
        if options.sizes or ignores_scales:
            sizes = g.vector(frame.sizes(lengths))
        else:
            scales = _scales(g, frame, options, lengths)
    if attributes:
        g.require_opset(18, f"resizing with {next(iter(attributes))}")
    absent = g.tensor([], "float32") if g.opset < 13 else None  # roi and scales were not optional
    result = g.Resize(
        frame.enter(g, input),
        g.tensor(roi, "float32") if roi else absent,
        *([scales] if sizes is None else [absent, sizes]),
        coordinate_transformation_mode=coordinates,
        cubic_coeff_a=float(options.cubic_coeff_a),
        exclude_outside=int(options.exclude_outside and (options.mode == "cubic" or options.antialias)),
        extrapolation_value=float(options.extrapolation_value),
        mode=options.mode,
        nearest_mode=options.nearest_mode,
        **attributes,
    )
    result = frame.leave(g, result)
    if scales is None or not any(scale * 256 % 1 for scale in options.scales):
        return result
    # In float32, n·scale can reach a whole number that it is just short of.
    return g.Slice(result, [0] * count, g.vector(lengths), frame.axes)


class _Frame(NamedTuple):
    """Reorders axes for the node, since ONNX Runtime filters only the last two of four in every mode."""

    shape: list[Size]
    axes: list[int]  # that are resized
    order: list[int]
    added: int  # leading axes of length 1

    @classmethod
    def of(cls, input: Value, options: Resize) -> "_Frame":
        rank, is_plane = len(input.shape), options.mode != "nearest" and len(options.axes) <= 2
        order = sorted(range(rank), key=lambda axis: is_plane and axis in options.axes)
        return cls(input.lengths(), list(options.axes), order, max(4 - rank, 0) * is_plane)

    def enter(self, g: Graph, x: Value) -> Value:
        x = x if self.order == sorted(self.order) else g.Transpose(x, perm=self.order)
        return g.Unsqueeze(x, axes=range(self.added)) if self.added else x

    def leave(self, g: Graph, x: Value) -> Value:
        x = g.Squeeze(x, axes=range(self.added)) if self.added else x
        return x if self.order == sorted(self.order) else g.Transpose(x, perm=np.argsort(self.order).tolist())

    def filled(self, entries: Sequence[float], other: float) -> list[float]:
        """List one of ``entries`` for each resized axis, and ``other`` for the rest."""
        moved = [entries[self.axes.index(a)] if a in self.axes else other for a in self.order]
        return [other] * self.added + moved

    def sizes(self, lengths: Sequence[Size]) -> list[Size]:
        """List one of ``lengths`` for each resized axis, and the input's for the rest."""
        moved = [lengths[self.axes.index(a)] if a in self.axes else self.shape[a] for a in self.order]
        return [*[1] * self.added, *moved]


def _scales(g: Graph, frame: _Frame, options: Resize, lengths: Sequence[Size]) -> Value:
    scales = g.tensor(frame.filled([_rounded_up(scale, options) for scale in options.scales], 1.0), "float32")
    if not (copies_equal_lengths(options) and any(1 < scale < 1.5 for scale in options.scales)):
        return scales
    before, after = (g.vector(frame.sizes(each)) for each in ([frame.shape[a] for a in frame.axes], lengths))
    return g.Where(before.eq(after), 1, scales)  # PyTorch copies an axis that keeps its length


def _rounded_up(scale: float, options: Resize) -> float:
    """Find a scale in float32 that gives at least our length."""
    exact, narrow = stored(scale, options), np.float32(scale)
    return float(narrow if float(narrow) >= exact else np.nextafter(narrow, np.float32(math.inf)))
