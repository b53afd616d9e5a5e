"""Correlation: the cost volumes of optical flow, stereo and matching."""

from collections.abc import Sequence

from subpixel.core.annotations import ArrayT, DataFormat, NDArray
from subpixel.ops import arguments as check
from subpixel.ops.correlate.record import MOST_REACH, MOST_TAPS, OPERATOR, Correlation, count_taps
from subpixel.ops.public import deferred, other_format, public

Radius = int | Sequence[int | Sequence[int]]


@public(other_format)
def correlate(
    a: ArrayT | NDArray,
    b: ArrayT | NDArray,
    centres: ArrayT | NDArray | None = None,
    *,
    radius: Radius,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    data_format: DataFormat = "NCHW",
) -> ArrayT:
    """Take the dot product of each pixel of ``a`` with ``b``, on a regular window around a centre.

    1. On each axis, the taps lie at ``centre + i·dilation``, for i from −before to after.
    2. ``b`` is sampled there linearly. Pixels outside it count as 0.
    3. Each sample is multiplied by the pixel of ``a``, and summed over a group's channels. Nothing is scaled.

    A huge or infinite centre gives zeros, and a NaN centre gives NaN. Neither passes a gradient on.

    >>> sp.correlate(np.ones((1, 1, 2)), np.array([[[10.0, 20.0]]]), radius=1)
    array([[[ 0., 10.],
            [10., 20.],
            [20.,  0.]]])

    Args:
        a: ``(N, C, *Q)``, with one to three spatial axes.
        b: ``(N, C, *S)``, with as many.
        centres: ``(N, rank, *Q)``: positions in ``b``, in pixels and in the order of the array's axes,
            (z, y, x). By default each pixel's own index is its centre, and nothing is interpolated.
        radius: a number, or one entry for each axis, which is a number or (before, after). Stereo with 48
            disparities is ``(0, (47, 0))``. A window has at most 65536 taps.
        dilation: the step between taps, as a number or one for each axis.
        groups: a divisor of C. Each group of adjacent channels has a window of results.
        data_format: ``"NCHW"``, or ``"NHWC"`` for channels last at any rank, in all arrays and the result.

    Returns:
        ``(N, groups·taps, *Q)``, with groups slowest and taps in row-major order. It has the kind, dtype and
        memory layout of ``a``.
    """
    framework = check.float_arrays({"a": a, "b": b}, {"centres": centres})
    nhwc, rank = check.is_nhwc(data_format), a.ndim - 2
    if not 1 <= rank <= 3:
        raise ValueError(f"a must have 3 to 5 axes (N, C, one to three spatial), got shape {tuple(a.shape)}")
    batch, channels, *size = check.image("a", a, nhwc, rank)
    other = check.image("b", b, nhwc, rank)
    for length in other[2:]:
        if length == 0:
            raise ValueError(f"b must have at least one pixel on each spatial axis, got {other[2:]}")
    if other[:2] != (batch, channels):
        raise ValueError(
            f"b has shape {tuple(b.shape)}, expected a batch of {batch} and {channels} channels like a"
        )
    if centres is not None:
        shape = (batch, *size, rank) if nhwc else (batch, rank, *size)
        check.shape("centres", centres, shape, "a component for each axis, at each pixel of a")
    groups = check.integer("groups", groups, 1)
    if channels % groups != 0:
        raise ValueError(f"groups must divide the {channels} channels of a, got {groups}")
    sides, steps = checked_window(radius, dilation, rank)
    options = Correlation(sides, steps, groups, (0,) * rank)
    return deferred(framework, OPERATOR, (a, b, centres), options, nhwc)


def checked_window(radius: object, dilation: object, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Check a window. Return its taps before and after the centre on each axis, and its dilations."""
    axes = list(radius) if check.is_sequence(radius) else [radius] * rank
    pairs = [list(axis) if check.is_sequence(axis) else [axis, axis] for axis in axes]
    if [len(pair) for pair in pairs] != [2] * rank:
        raise ValueError(
            f"radius must be an integer or have {rank} entries, each an integer or (before, after), "
            f"got {radius!r}"
        )
    sides = tuple([int(check.integer("radius", side, 0)) for pair in pairs for side in pair])
    steps = tuple([int(step) for step in check.per_axis("dilation", dilation, rank)])
    if count_taps(sides) > MOST_TAPS:
        raise ValueError(f"radius {radius!r} makes {count_taps(sides)} taps, expected at most {MOST_TAPS}")
    if max([side * steps[index // 2] for index, side in enumerate(sides)]) > MOST_REACH:
        raise ValueError(f"radius {radius!r} times dilation {dilation!r} must be at most {MOST_REACH}")
    return sides, steps
