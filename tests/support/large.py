"""Calls past 2³¹ elements, in float16. Each runs in a `support.worker`.

The arguments are zeros, which take no memory until written, around a small call's values. The
results must be that small call's, which the reference computes, and zeros.
"""

import numpy as np

import subpixel as sp
from subpixel.catalog import OPERATORS
from support.cases import SAMPLERS, make, sampled, without
from support.evaluation import assert_close, incoming, reference, widen

PAST = 2**31 + 2**24
CHANNELS = 64


def _small(operator, size, channels=CHANNELS, **choices):
    case = without(make(operator, batch=1, channels=channels, size=size, **choices), "bias")
    # 64ths are exact in float16, and in float32 when thousands of pixels are added.
    return case.changed(**{name: widen(np.float16(np.round(x * 64) / 64)) for name, x in case.arrays.items()})


def _zeros(shape, channels_last):
    if channels_last and (len(shape) >= 4 or shape[1] >= CHANNELS):
        return np.moveaxis(np.zeros((shape[0], *shape[2:], shape[1]), np.float16), -1, 1)
    return np.zeros(shape, np.float16)


def _ending_in(tail, shape, channels_last):
    array = _zeros(shape, channels_last)
    array[_end(tail)] = tail
    return array


def _end(tail):
    return tuple(slice(-n, None) for n in tail.shape)


def _check(name, array, tail):
    assert_close(array[_end(tail)], tail, 4e-3, where=name)
    array[_end(tail)] = 0
    bits = array.ravel("K").view(np.uint16)
    for start in range(0, bits.size, 2**24):
        assert not (bits[start : start + 2**24] & 0x7FFF).any(), f"{name} is not 0 near element {start}"


def _compare(small, arrays, options, channels_last, units=None):
    """Return the sizes of the large input and result. ``units`` scale gradients to the small call's."""
    expected = reference(small)
    output, pullback = sp.vjp(small.function, **arrays, **{**small.options, **options})
    _check("output", output, widen(expected["output"]))
    shape = output.shape
    del output
    grad = _ending_in(incoming(expected["output"].shape), shape, channels_last)
    for name in small.differentiable:  # one at a time, to save memory
        others = {other: "null" for other in small.differentiable if other != name}
        _check(name, pullback(grad, req=others)[name], widen(expected[name]) / (units or {}).get(name, 1))
    return arrays[sampled(small)].size, int(np.prod(shape))


def many_images(operator, channels_last):
    """A batch whose input and result both pass 2³¹ elements."""
    small, batch = _small(operator, (64, 64), **OPERATORS[operator].wide), PAST // 2**18
    arrays = {
        name: np.float16(x) if name == "weight" else _ending_in(x, (batch, *x.shape[1:]), channels_last)
        for name, x in small.arrays.items()
    }
    if "boxes" in arrays:
        arrays["boxes"] = np.float32(
            np.column_stack([np.arange(batch), small.arrays["boxes"][[0] * batch, 1:]])
        )
    return _compare(small, arrays, {}, channels_last)


def one_image(operator, channels_last):
    """A single image past 2³¹ elements, whose last pixels feed the result's last."""
    side = 5824
    shift, extra = side - 8, {}
    if operator in ("deform_conv2d", "deform_aggregate"):
        kernel = {"kernel" if operator == "deform_conv2d" else "kernel_size": 3}
        small = _small(operator, (8, 8), stride=8, padding=0, **kernel)
        small = small.changed(offset=small.arrays["offset"].clip(-2, 2) + 3)
        options = {"stride": shift}
        extra = {
            name: _ending_in(x, (*x.shape[:2], 2, 2), False)
            for name, x in small.arrays.items()
            if name in ("offset", "mask")
        }
    elif operator == "deform_conv1d":  # A longer signal would be copied to float64, in 17 GB.
        return _one_convolved(operator, (side**2 // 17,), 17 * CHANNELS, channels_last)
    elif operator == "deform_conv3d":
        return _one_convolved(operator, (324,) * 3, CHANNELS, channels_last)
    elif operator == "deform_attention":
        return _one_pyramid(side)
    elif operator == "roi_align":
        small, options = _small(operator, (8, 8), spatial_scale=1, output_size=2), {}
        small = small.changed(boxes=np.array([[0, 1.5, 2.25, 8, 7.75]]))
        extra = {"boxes": np.float32(small.arrays["boxes"] + [0, shift, shift, shift, shift])}
    elif operator == "roi_align3d":
        small, side = _small(operator, (4, 4, 4), spatial_scale=1, output_size=2), 324
        small = small.changed(boxes=np.array([[0, 1.5, 0.25, 0.5, 4, 3.75, 3.5]]))
        input = _ending_in(small.arrays["input"], (1, CHANNELS, side, side, side), channels_last)
        boxes = np.float32(small.arrays["boxes"] + [0, *[side - 4] * 6])
        return _compare(small, {"input": input, "boxes": boxes}, {}, channels_last)
    elif operator == "conv_transpose2d":
        small, options = _small(operator, (8, 8), kernel=1, stride=1), {"padding": (shift, 0, shift, 0)}
    elif operator in SAMPLERS:
        return _one_sampled(operator, side, channels_last)
    elif operator == "correlate":
        small, options = _small(operator, (8, 8)), {}
        small = small.changed(centres=np.abs(small.arrays["centres"]) + 1)
        b = _ending_in(small.arrays["b"], (1, CHANNELS, side, side), channels_last)
        arrays = {
            "a": np.float16(small.arrays["a"]),
            "b": b,
            "centres": np.float32(small.arrays["centres"] + shift),
        }
        return b.size, _compare(small, arrays, options, channels_last)[1]
    elif operator == "forward_warp":
        small = _small(operator, (8, 8), without=["weight"])
        small = small.changed(flow=np.abs(small.arrays["flow"]))
        input = _ending_in(small.arrays["input"], (1, CHANNELS, side, side), channels_last)
        flow = np.full((1, 2, side, side), -9999, np.float16)
        flow[..., -8:, -8:] = small.arrays["flow"]
        return _compare(small, {"input": input, "flow": flow}, {}, channels_last)
    elif operator == "interpolate":
        small, options = _small(operator, (8, 8), scale_factor=0.125), {}
    else:
        small = _small(operator, (8, 8), sizes=None, scales=0.125, mode="cubic", antialias=False)
        options = {}
    arrays = {name: np.float16(x) for name, x in small.arrays.items()} | extra
    arrays["input"] = _ending_in(small.arrays["input"], (1, CHANNELS, side, side), channels_last)
    return _compare(small, arrays, options, channels_last)


def _one_convolved(operator, size, channels, channels_last):
    small = _small(operator, (8,) * len(size), channels, stride=8, padding=0, kernel=3)
    small = small.changed(offset=small.arrays["offset"].clip(-2, 2) + 3)
    sizes = {"input": size, "offset": (2,) * len(size), "mask": (2,) * len(size)}
    arrays = {
        name: _ending_in(x, (*x.shape[:2], *sizes.get(name, x.shape[2:])), channels_last)
        for name, x in small.arrays.items()
    }
    return _compare(small, arrays, {"stride": size[0] - 8}, channels_last)


def _one_sampled(operator, side, channels_last):
    """The image is the result of ``splat``, which has as many values. Positions are float64."""
    small = _small(operator, (8, 8), **({"to": (8, 8)} if operator in ("warp", "splat") else {}))
    (image, pixels), (name, where) = small.arrays.items()
    arrays, options = {image: _ending_in(pixels, (1, CHANNELS, side, side), channels_last)}, {}
    if operator == "grid_sample":
        where = np.abs(where)  # clear of the small image's first pixels, which the large one continues
        arrays[name] = (where + 1) * (8 / side) + 1 - 16 / side
        small = small.changed(grid=where)
        return _compare(small, arrays, options, channels_last, {"grid": 8 / side})
    small = small.changed(**{name: (where := np.abs(where))})
    if operator == "splat":
        arrays[name], options = np.full((1, side, side, 2), -9.0, np.float32), {"size": side}
        arrays[name][:, -8:, -8:] = where + side - 8
    else:
        arrays[name] = where + side - 8
    return _compare(small, arrays, options, channels_last)


def _one_pyramid(side):
    """A vast first level, which no query reads, in front of the small call's level."""
    small = _small("deform_attention", (8, 8), heads=1, levels=1)
    value, locations, weights = small.arrays.values()
    arrays = {
        "value": _ending_in(value, (1, side**2 + 64, 1, CHANNELS), False),
        "sampling_locations": np.float16(np.concatenate([np.full_like(locations, 9), locations], 3)),
        "attention_weights": np.float16(np.concatenate([weights, weights], 3)),
    }
    return _compare(small, arrays, {"spatial_shapes": [(side, side), (8, 8)]}, False)
