"""The prefilter, which turns pixels into the coefficients of the B-spline through them.

For a pole z it is 1 / ((1 − zS)(1 − z/S)), with S the shift by one pixel. That is the product, over
m = 1, 2, 4, …, of (1 + zᵐSᵐ)(1 + zᵐ/Sᵐ): a few symmetric steps, and no recursion.

The filter would spread a NaN or an infinity over the whole image. So along each axis such a *gap* is first
bridged with the nearest finite pixel of its line, or the mean of the two nearest, and afterwards put back. A
margin serves for that only if the line has no such pixel.
"""

import math

from array_api_compat import array_namespace, device

from subpixel.core import taps
from subpixel.core.taps import Extension, Sampler
from subpixel.reference.arrays import Array, count, take
from subpixel.reference.loops import loops_for


def extended(index: Array, n: int, extension: Extension) -> Array:
    """Return the pixel that each index reads. Under a blank border that is the nearest one."""
    xp = array_namespace(index)
    if not extension.period:
        return xp.where(index < 0, 0, xp.where(index >= n, n - 1, index))
    index = index % extension.period
    return xp.where(index < n, index, extension.turn - index)


def coefficients(image: Array, options: Sampler, fills: Array | None = None) -> Array:
    """Return the coefficients of an (N, C, ...) image and its margins. ``fills`` has one for each channel."""
    xp, fill = array_namespace(image), options.fill if fills is None else _by_channel(fills, image)
    for axis in range(image.ndim - 1, 1, -1):
        image = _with_margins(image, axis, options, fill)
        if options.verb == "splat":  # the image is a gradient, whose NaN must reach all that it depends on
            image = _filtered(image, axis, options)
            continue
        finite, numbers = xp.isfinite(image), xp.reshape(image, (math.prod(image.shape),))
        before, after = (take(numbers, index, 0) for index in _bridges(finite, axis, options.margin))
        bridged = xp.where(finite, image, before / 2 + after / 2)
        image = xp.where(finite, _filtered(bridged, axis, options), image)
    return image


def transposed(grad: Array, options: Sampler, finite: Array | None = None) -> Array:
    """Apply the transpose of :func:`coefficients`. ``finite`` marks the finite pixels; None means all."""
    xp = array_namespace(grad)
    if finite is not None:
        fills = [math.isfinite(fill) for fill in options.fills]
        fill = _by_channel(xp.asarray(fills, device=device(grad)), grad) if len({*fills}) > 1 else fills[0]
        for axis in range(2, grad.ndim):
            finite = _with_margins(finite, axis, options, fill)
    for axis in range(2, grad.ndim):
        if finite is None:
            grad = _filtered_transposed(grad, axis, options)
        else:
            bridged = _filtered_transposed(xp.where(finite, grad, 0.0), axis, options)
            halves = xp.reshape(xp.where(finite, 0.0, bridged / 2), (-1,))
            total = xp.reshape(xp.where(finite, bridged, grad), (-1,))
            for index in _bridges(finite, axis, options.margin):
                total = loops_for(grad).added(total, xp.reshape(index, (-1,)), halves)
            grad, finite = xp.reshape(total, grad.shape), _inner(finite, axis, options.margin)
        grad = _without_margins(grad, axis, options)
    return grad


def splatted(finite_sums: Array, other_sums: Array, options: Sampler) -> Array:
    """Finish ``splat``, from what its finite values and its others have added to the coefficients.

    The others are not filtered, and so spoil only the pixels that their taps reach.
    """
    for axis in range(2, other_sums.ndim):
        other_sums = _without_margins(other_sums, axis, options)
    return transposed(finite_sums, options) + other_sums


def _by_channel(values: Array, image: Array) -> Array:
    return array_namespace(image).reshape(values, (-1, *[1] * (image.ndim - 2)))


def _with_margins(image: Array, axis: int, options: Sampler, fill: Array) -> Array:
    if not options.margin:
        return image
    xp, n = array_namespace(image), image.shape[axis]
    index = count(n + 2 * options.margin, image) - options.margin
    image = take(image, extended(index, n, Extension()), axis)
    if options.border == "constant":
        inside = xp.reshape((index >= 0) & (index < n), (-1, *[1] * (image.ndim - 1 - axis)))
        image = xp.where(inside, image, fill)
    return image


def _without_margins(grad: Array, axis: int, options: Sampler) -> Array:
    """Apply the transpose of :func:`_with_margins`."""
    xp, margin, n = array_namespace(grad), options.margin, grad.shape[axis]
    if margin and options.border == "clamp":
        index = count(n, grad, grad.ndim - 1 - axis)
        for edge, beyond in (margin, index <= margin), (n - 1 - margin, index >= n - 1 - margin):
            total = xp.sum(xp.where(beyond, grad, 0.0), axis=axis, keepdims=True)
            grad = xp.where(index == edge, total, grad)
    return _inner(grad, axis, margin)


def _inner(array: Array, axis: int, margin: int) -> Array:
    return array[(*[slice(None)] * axis, slice(margin, array.shape[axis] - margin))]


def _bridges(finite: Array, axis: int, margin: int) -> list[Array]:
    """Return two flat indices of each pixel's nearest finite one along ``axis``. They differ at a tie."""
    xp, loops, n = array_namespace(finite), loops_for(finite), finite.shape[axis]
    index = count(n, finite, finite.ndim - 1 - axis)
    finite = finite & (index >= margin) & (index < n - margin)
    before = index - loops.running_max(xp.where(finite, index, -n), axis)
    backwards = xp.flip(xp.where(finite, n - 1 - index, -n), axis=axis)
    after = n - 1 - index - xp.flip(loops.running_max(backwards, axis), axis=axis)
    own = xp.reshape(count(math.prod(finite.shape), finite), finite.shape)
    step, has_none = math.prod(finite.shape[axis + 1 :]), (before >= n) & (after >= n)
    return [
        own + step * xp.where(has_none, -index, xp.where(is_before, -before, after))
        for is_before in (before <= after, before < after)
    ]


def _filtered_transposed(grad: Array, axis: int, options: Sampler) -> Array:
    """Apply the filter's transpose, which differs from it only at a mirror's two ends."""
    xp, n = array_namespace(grad), grad.shape[axis]
    index = count(n, grad, grad.ndim - 1 - axis)
    ends = ((index == 0) | (index == n - 1)) & (taps.filter_border(options.border) == "mirror")
    grad = _filtered(xp.where(ends, 2 * grad, grad), axis, options)
    return xp.where(ends, grad / 2, grad)


def _filtered(image: Array, axis: int, options: Sampler) -> Array:
    n = image.shape[axis]
    index, extension = count(n, image), taps.extension(taps.filter_border(options.border), n)
    for pole in taps.POLES[options.mode]:
        for step in range((taps.horizon(pole, image.dtype.itemsize) - 1).bit_length()):
            before, after = (
                take(image, extended(index + side * 2**step, n, extension), axis) for side in (-1, 1)
            )
            share = pole ** (2**step)
            image = image + (before + after - 2 * image) * (share / (1 + share) ** 2)  # a constant stays
    return image
