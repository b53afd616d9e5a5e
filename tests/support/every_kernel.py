"""Calls that reach every CPU kernel and vector width, with NumPy alone.

Run as a script, it writes their results and the instruction set's name to the file that it is given.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import subpixel as sp
from subpixel.cpu import isa


def calls(every):
    """(operator, arrays by name, options). Unless ``every``, without those that are dearest to compile."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def offsets(*shape):  # exact in float32 beside any pixel, and never on one
        return ((rng.integers(-24, 24, shape) + 0.5) / 8).astype(np.float32)

    for channels, outputs, filters, groups, dtype in [
        (83, 77, 1, 1, "f4"),
        (32, 20, 2, 4, "f4"),
        (87, 87, 87, 3, "f4"),
        (12, 36, 12, 2, "f4"),
        *[(19, 13, 1, 1, "f8")] * every,
    ]:
        arrays = {
            "input": normal(2, channels, 11, 19),
            "offset": offsets(2, 18 * groups, 11, 19),
            "mask": normal(2, 9 * groups, 11, 19),
            "weight": normal(outputs, channels // filters, 3, 3),
            "bias": normal(outputs),
        }
        yield sp.deform_conv2d, {name: array.astype(dtype) for name, array in arrays.items()}, {"padding": 1}
    for channels, outputs, groups, size in (83, 35, 1, (3, 4)), (3, 7, 1, (9, 31)), (37, 1, 37, (5, 6)):
        arrays = {"input": normal(1, channels, *size), "weight": normal(channels, outputs, 4, 4)}
        yield sp.conv_transpose2d, arrays, {"stride": 2, "padding": 1, "groups": groups}
    if every:
        yield (
            sp.conv_transpose2d,
            {"input": normal(1, 3, 2, 7), "weight": normal(3, 2, 3, 70)},
            {"stride": 200},
        )
    arrays = {"input": normal(1, 9, 12, 64), "offset": offsets(1, 9, 12, 72), "mask": normal(1, 9, 12, 36)}
    yield sp.deform_aggregate, arrays, {"kernel_size": 3, "padding": 1}
    boxes = np.array([[0, 1.3, 2.2, 14.6, 11.1], [1, -3.1, 4.4, 9.7, 25.3]], np.float32)
    for mode in ("avg", "max"):
        yield sp.roi_align, {"input": normal(2, 95, 17, 18)}, {"boxes": boxes, "output_size": 3, "mode": mode}
    for mode in ("nearest", "bilinear", "bicubic"):
        for image in (normal(1, 3, 21, 37), normal(5, 9, 6, 7), normal(1, 9, 7, 23).transpose(0, 3, 1, 2)):
            for scale in (2.5, 0.6):
                yield sp.interpolate, {"input": image}, {"scale_factor": scale, "mode": mode}
    for image in (normal(1, 5, 19, 23), *[normal(1, 19, 23, n).transpose(0, 3, 1, 2) for n in (3, 37)]):
        for mode in ("linear", "spline3")[: 1 + every]:
            yield sp.warp, {"input": image, "flow": offsets(1, 2, 19, 23)}, {"mode": mode}
    if every:
        pair = {"a": normal(1, 158, 7, 21), "b": normal(1, 158, 6, 19)}
        centres = np.indices((7, 21), np.float32) + offsets(1, 2, 7, 21) / 4
        yield sp.correlate, pair, {"radius": 2, "groups": 2}
        yield sp.correlate, pair | {"centres": centres}, {"radius": 2, "groups": 2}
        arrays = {"input": normal(1, 31, 7, 21), "flow": offsets(1, 2, 7, 21)}
        arrays["weight"] = np.exp(normal(1, 1, 7, 21) / 4)
        yield sp.forward_warp, arrays, {"reduce": "sum"}
        # A pixel on which almost nothing lands would magnify the rounding errors of its mean's gradient.
        yield sp.forward_warp, arrays | {"flow": arrays["flow"] / 8}, {"reduce": "mean"}


def incoming(shape, dtype):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def results(every):
    for operator, arrays, options in calls(every):
        output, pullback = sp.vjp(operator, **arrays, **options)
        yield {"output": output, **pullback(incoming(output.shape, output.dtype))}


def every_half(dtype):
    """Each 16-bit value beside the next, as two rows."""
    bits = np.arange(2**16 + 1).astype(np.uint16)
    return np.stack([bits[:-1], bits[1:]]).view(dtype)


def midpoints(dtype):
    """Has a kernel widen every value and round every tie."""
    return sp.resize(every_half(dtype), sizes=(1,), axes=(0,), mode="linear")[0]


if __name__ == "__main__":
    found = {
        "isa": isa.current().name,
        "results": list(results(sys.argv[2] == "True")),
        "midpoints": midpoints(np.float16),
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps(found))
