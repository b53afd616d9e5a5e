"""The prefilter, which turns pixels into the coefficients of the B-spline through them.

For a pole z it is 1 / ((1 − zS)(1 − z/S)), with S the shift by one pixel. That is the product, over
m = 1, 2, 4, …, of (1 + zᵐSᵐ)(1 + zᵐ/Sᵐ): a few symmetric steps, and no recursion.
"""

from array_api_compat import array_namespace

from subpixel.core import taps
from subpixel.core.taps import Extension, Sampler
from subpixel.reference.arrays import Array, count, take


def extended(index: Array, n: int, extension: Extension) -> Array:
    """The pixel that each index reads. Under a blank border, the nearest."""
    xp = array_namespace(index)
    if not extension.period:
        return xp.where(index < 0, 0, xp.where(index >= n, n - 1, index))
    index = index % extension.period
    return xp.where(index < n, index, extension.turn - index)


def coefficients(image: Array, options: Sampler) -> Array:
    """Of an (N, C, ...) image and its margins."""
    xp, margin = array_namespace(image), options.margin
    for axis in range(2, image.ndim):
        if margin:
            n, index = image.shape[axis], count(image.shape[axis] + 2 * margin, image) - margin
            image = take(image, extended(index, n, Extension()), axis)
            if options.border == "constant":
                inside = xp.reshape((index >= 0) & (index < n), (-1, *[1] * (image.ndim - 1 - axis)))
                image = xp.where(inside, image, options.fill)
        image = _filtered(image, axis, options)
    return image


def transposed(grad: Array, options: Sampler) -> Array:
    """The transpose of :func:`coefficients`. The filter is symmetric, but for a mirror's two ends."""
    xp, margin = array_namespace(grad), options.margin
    for axis in range(2, grad.ndim):
        n = grad.shape[axis]
        index = count(n, grad, grad.ndim - 1 - axis)
        ends = ((index == 0) | (index == n - 1)) & (taps.filter_border(options.border) == "mirror")
        grad = _filtered(xp.where(ends, 2 * grad, grad), axis, options)
        grad = xp.where(ends, grad / 2, grad)
        if margin:
            for edge, beyond in (margin, index <= margin), (n - 1 - margin, index >= n - 1 - margin):
                if options.border == "clamp":
                    total = xp.sum(xp.where(beyond, grad, 0.0), axis=axis, keepdims=True)
                    grad = xp.where(index == edge, total, grad)
            grad = grad[(*[slice(None)] * axis, slice(margin, n - margin))]
    return grad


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
