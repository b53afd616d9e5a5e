"""Each resized axis: its output length, and where its outputs lie in the input."""

import functools
import math
import struct
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from subpixel.core.record import Array
from subpixel.ops.resize.options import Resize

MAX_LENGTH = 2**31 - 8
HALF, _ZERO = Fraction(1, 2), Fraction(0)


class ResizedAxis(NamedTuple):
    """Output o of m lies at exactly ``origin + o·step``, among input pixels centred at 0 … n − 1."""

    axis: int
    n: int
    m: int
    scale: Fraction
    origin: Fraction
    step: Fraction


def output_shape(input_shape: Sequence[int], options: Resize) -> tuple[int, ...]:
    """Return the shape of the result. PyTorch's symbolic sizes stay symbolic."""
    lengths = [input_shape[axis] for axis in options.axes]
    if len(options.scales):
        wanted = [_scaled(n, scale, options) for n, scale in zip(lengths, options.scales, strict=True)]
    elif options.keep_aspect_ratio_policy == "stretch":
        wanted = list(options.sizes)
    else:  # rounding is monotonic, so the extreme ratio gives the extreme length
        ratios = list(zip(options.sizes, lengths, strict=True))
        name = "min" if options.keep_aspect_ratio_policy == "not_larger" else "max"
        wanted = [_extreme(name, [(2 * n * a + b) // (2 * b) for a, b in ratios]) for n in lengths]

    shape, low = list(input_shape), 0 if options.mode in options.library.may_empty else 1
    for axis, n, m in zip(options.axes, lengths, wanted, strict=True):
        if isinstance(n, int) and isinstance(m, int) and n > 0 and not low <= m <= MAX_LENGTH:
            given = f"scales {tuple(options.scales)}" if options.scales else f"sizes {tuple(options.sizes)}"
            raise ValueError(
                f"{given} take an axis of length {n} to length {m}, expected from {low} to {MAX_LENGTH}"
            )
        shape[axis] = m
    return tuple(shape)


def resized_axes(input_shape: Sequence[int], options: Resize) -> list[ResizedAxis]:
    """Describe the axes of ``options`` that are not empty, in ascending order."""
    shape = output_shape(input_shape, options)
    lengths = [input_shape[axis] for axis in options.axes]
    if options.scales_by_lengths:
        scales = [Fraction(shape[axis], max(n, 1)) for axis, n in zip(options.axes, lengths, strict=True)]
    elif len(options.scales):
        scales = [Fraction(stored(scale, options)) for scale in options.scales]
    else:
        choose = min if options.keep_aspect_ratio_policy == "not_larger" else max
        ratios = [Fraction(m, max(n, 1)) for m, n in zip(options.sizes, lengths, strict=True)]
        scales = [choose(ratios)] * len(lengths)
    # By way of its shortest decimal, a roi of 0.1 is the tenth that the user meant: ties depend on it.
    roi = [Fraction(repr(float(side))) for side in options.roi]
    return sorted(
        ResizedAxis(axis, n, m, scale, *_origin_and_step(n, m, scale, roi[i :: len(scales)], options))
        for i, (axis, n, scale) in enumerate(zip(options.axes, lengths, scales, strict=True))
        if n > 0 and (m := shape[axis]) > 0
    )


def split(origin: Fraction, step: Fraction, outputs: Array) -> tuple[Array, Array]:
    """Return the exact floor and the fraction of ``origin + outputs·step``, for an ascending NumPy array."""
    denominator = math.lcm(origin.denominator, step.denominator)
    first, stride = int(origin * denominator), int(step * denominator)
    if max(abs(first) + abs(stride) * (int(outputs[-1]) + 1), denominator) >= 2**62:
        outputs = outputs.astype(object)  # Python's integers
    numerators = first + stride * outputs
    floor = (numerators // denominator).clip(-(2**40), 2**40)
    return floor.astype("int64"), (numerators % denominator / denominator).astype("float64")


def _origin_and_step(
    n: int, m: int, scale: Fraction, roi: list[Fraction], options: Resize
) -> tuple[Fraction, Fraction]:
    mode, zero = options.coordinate_transformation_mode, _ZERO
    if mode == "align_corners":
        step = Fraction(n - 1, m - 1) if m > 1 else zero
        # PyTorch's antialiasing takes the step of aligned corners, but measures it from pixel edges.
        return (step / 2 - HALF if options.antialias and options.is_torch else zero), step
    if mode == "tf_crop_and_resize":
        start, end = (side * (n - 1) for side in roi)
        return (start, (end - start) / (m - 1)) if m > 1 else ((start + end) / 2, zero)
    outputs, inputs = scale.as_integer_ratio()
    step = Fraction(inputs, outputs)
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and m == 1):
        return zero, step
    if mode == "tf_half_pixel_for_nn":
        return step / 2, step
    origin = Fraction(inputs - outputs, 2 * outputs)  # arithmetic on fractions is slow
    return (origin + (n - m * step) / 2 if mode == "half_pixel_symmetric" else origin), step


def stored(scale: float, options: Resize) -> float:
    """Return a scale as the library holds it: ONNX has only float32."""
    return float(scale) if options.library.float64_scales else _float32(min(scale, 2.0**100))


def _float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


def _scaled(n: int, scale: float, options: Resize) -> int:
    scale = min(stored(scale, options), 2.0**100)
    if scale.is_integer():
        return n * int(scale)
    if options.library.float64_scales:
        return round(n * scale) if options.library.rounds_lengths else math.floor(n * scale)
    # ONNX Runtime rounds the product to float32, which lifts 10 × 0.699999988 to 7. So add half a unit in
    # the last place, wherever float32 has fractions. This is written for symbolic lengths too.
    top, bottom = scale.as_integer_ratio()
    if bottom <= 256:
        return math.floor(n * scale)
    if not isinstance(n, int):
        reached = [_extreme("min", [math.floor(n * (scale / 2**exponent)), 1]) for exponent in range(23)]
        rest = sum(2.0 ** (exponent - 25) * flag for exponent, flag in enumerate(reached))
        return math.floor(n * scale + 2.0**-25 + rest)
    whole = n * top // bottom
    lifted = (n * top * 2**25 + bottom * 2 ** whole.bit_length()) // (bottom * 2**25)
    return whole if whole >= 2**23 else lifted


def _extreme(name: str, lengths: list[int]) -> int:
    if all(isinstance(length, int) for length in lengths):
        return min(lengths) if name == "min" else max(lengths)
    return functools.reduce(getattr(sys.modules["torch"], f"sym_{name}"), lengths)
