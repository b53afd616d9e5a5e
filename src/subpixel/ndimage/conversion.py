"""Differentiable sampling into another dtype than the image's.

An operator keeps its image's dtype, so something must be converted first. That is the image, or if it is
large and the taps are few, only the pixels that they read.
"""

import math

from subpixel.core import taps
from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.frameworks import adapters
from subpixel.ndimage import by_taps, in_place
from subpixel.ops.sample import checks

_TAP = 128  # so many pixels are converted in about the time that one tap is found


def run(call: Call, dtype: str, widest: str) -> Array:
    """Return the result for the image as ``dtype``. ``widest`` is the widest float that the device has."""
    framework, operator, (image, points, matrix), options, nhwc = call[:5]
    if framework.dtype_name(image) != dtype:
        if _has_few_taps(call, widest):
            if adapters.is_concrete():
                return by_taps.run(call.arrays, operator.name, dtype, nhwc, *options)
            import subpixel.ndimage.compiled as compiled

            return compiled.by_taps(call.arrays, operator.name, dtype, nhwc, *options)
        image = framework.cast(image, dtype)
    if points is not None:
        points = checks.positions(framework, "coordinates", points, "input", image)
    if matrix is not None:
        matrix = checks.positions(framework, "matrix", matrix, "input", image)
    return framework.run(Call(framework, operator, (image, points, matrix), options, nhwc))


def _has_few_taps(call: Call, widest: str) -> bool:
    framework, options = call.framework, call.options
    operands: Array = call.operands()
    is_filtered = options.mode in taps.POLES and options.like == "scipy"  # PyTorch 2.4 traces no property.
    if is_filtered or framework.NAME == "numpy":
        return False
    # A GPU would wait for the tables, and a saved program must serve any number of points.
    if framework.NAME == "torch" and (
        not operands[0].is_cpu or framework.is_exporting() or adapters.is_tracing()
    ):
        return False
    size, results = math.prod(operands[0].shape), math.prod(call.operator.result_shape(operands, options))
    if widest == "float32" and (size >= 2**31 or (options.verb == "warp" and options.mode == "nearest")):
        return False  # indices would overflow, or ties fall otherwise than in the kernels
    reads = results * taps.TAPS[options.mode] ** len(options.orders)
    return reads > 0 and size > max(in_place.PIECE, _TAP * reads)
