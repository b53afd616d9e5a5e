"""Antialiasing, written once for arrays, ONNX graphs and the CPU's vectors.

An output is the weighted mean of plain samples, its *probes*. They lie on a lattice around its position,
whose axes are the directions in which the result's axes run through the input there. Along an axis that
shrinks by s, probes are one pixel apart, and their weights are Pillow's filter stretched by s. Other axes
have one probe.

Scales and steps are rounded to 64ths. So a rotation that is off by rounding errors blurs nothing, and the
filter is constant between jumps: the derivative of the mean is the mean of the probes' derivatives.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from subpixel.core.record import Array

GRAIN = 64
INSET = 15 / 32
VAST = 2.0**30  # a scale from here on, as at a projective map's horizon, is not filtered
_WIDEST = {1: 256, 2: 32, 3: 8}  # by rank


class Functions(NamedTuple):
    """What the formulas need besides Python's operators."""

    where: Callable[[Array, Array, Array], Array]
    floor: Callable[[Array], Array]
    sqrt: Callable[[Array], Array]


class Footprint(NamedTuple):
    """Describes the probes along one axis of the result."""

    width: Array  # how far the filter is stretched, in steps
    inset: Array  # a factor for the steps that keeps all probes within the output's own area
    step: Sequence[Array]  # from one probe to the next, on each axis of the input


def widest(size: Sequence[Array], length: Array, larger: Callable[..., Array] = max) -> int:
    """Return the most by which the filter of a result's axis is stretched. Beyond that its probes spread.

    It suffices for fitting the whole image, of this ``size``, into ``length``, and bounds a call's time.
    """
    return larger(_WIDEST[len(size)], *[n // length + 1 for n in size])


def footprint(column: Sequence[Array], most: Array, is_linear: bool, use: Functions) -> Footprint:
    """``column`` is the derivative of the position along an axis of the result, and ``most`` its `widest`."""

    def rounded(value: Array) -> Array:
        return use.floor(value * GRAIN + 0.5) / GRAIN

    length = use.sqrt(sum([x * x for x in column[1:]], column[0] * column[0]))
    scale = rounded(length)
    shrinks = (scale > 1) & (scale < VAST)
    scale = use.where(shrinks, scale, 1.0)
    width = use.where(scale > most, most, scale)
    spacing = scale / width
    if is_linear:  # Below 2, three probes that move together are closer to Pillow than any on whole pixels.
        is_slight = shrinks & (scale < 2)
        spacing, width = use.where(is_slight, use.sqrt(scale - 1), spacing), use.where(is_slight, 2.0, width)
    else:  # The samples' own cubic adds to the blur, which matters only here.
        spacing = use.where((scale > 1.125) & (scale < 1.75), 15 / 16, spacing)
    # The area leaves (scale - 1) / 2 on each side. A little less is safe from the rounding.
    room = (scale - (1 + 1 / GRAIN)) * INSET
    inset = use.where(shrinks, room / (reach(width, is_linear, use) * spacing), 0.0)
    step = [use.where(shrinks, rounded(x / length * spacing), 0.0) for x in column]
    return Footprint(width, inset, step)


def reach(width: Array, is_linear: bool, use: Functions) -> Array:
    """Return how many probes on each side of the central one may have a weight."""
    return use.where(width > 1, -1 - use.floor(width * (-1 if is_linear else -2)), 0.0)


def weight(distance: Array, width: Array, is_linear: bool, use: Functions) -> Array:
    """Weigh the probe that is ``distance`` steps from the central one: by a triangle, or by Keys' cubic."""
    if is_linear:
        return use.where(width > distance, width - distance, 0.0)
    t = distance / width
    far = use.where(t < 2, ((2.5 - t * 0.5) * t - 4) * t + 2, 0.0)
    return use.where(t < 1, (t * 1.5 - 2.5) * t * t + 1, far)


def at_the_edge(
    offset: Array, inner: Array, to_first: Array, to_last: Array, use: Functions
) -> tuple[Array, Array]:
    """Shorten a probe's offset under a constant border. Also return whether the probe rests on the edge.

    ``to_first`` and ``to_last`` lead to the outer pixels. A probe stops there until its ``inner`` offset,
    which has the insets, is beyond too. So the fill does not tint an output whose own area lies within the
    image.
    """
    is_before, is_after = (offset < inner) & (offset < to_first), (offset > inner) & (offset >= to_last)
    rests = (is_before & (inner >= to_first)) | (is_after & (inner < to_last))
    edge = use.where(is_before, to_first, to_last)
    return use.where(rests, edge, use.where(is_before | is_after, inner, offset)), rests
