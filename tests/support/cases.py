"""Seeded calls of every operator, at any size.

Sampling positions stay clear of whole pixels, where slopes jump, so that finite differences and
narrower types agree with float64.
"""

import dataclasses

import numpy as np
import pytest

from subpixel import catalog

OPERATORS = tuple(catalog.OPERATORS)


def make(operator, seed=0, batch=2, channels=4, size=(5, 6), **choices):
    """A call of ``operator`` on NCHW images. ``choices`` go to its builder below, or else are options."""
    random = np.random.default_rng(seed)
    arrays, options = BUILDERS[operator](random, random.standard_normal((batch, channels, *size)), **choices)
    model = catalog.OPERATORS[operator].samples[0]
    return dataclasses.replace(model, name=str(seed), arrays=arrays, options=options)


def without(case, *names):
    """``case`` less some optional arrays."""
    return dataclasses.replace(case, arrays={n: a for n, a in case.arrays.items() if n not in names})


def sampled(case):
    """The name of the array that ``case`` reads pixels from."""
    return next(iter(case.arrays))


def functional(case):
    """``case`` as a plain function of all its arrays, which PyTorch can trace."""
    function, names, options = case.function, tuple(case.arrays), case.options
    return lambda *arrays: function(**dict(zip(names, arrays, strict=True)), **options)


def each(cases):
    """Run a test for every entry of a dict of cases."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


def sides(padding):
    """An int, a pair or four sides as (top, bottom, left, right)."""
    return tuple(np.repeat(padding, 4 // np.size(padding)).tolist())


def pair(value):
    return tuple(np.broadcast_to(value, 2).tolist())


def off_grid(random, shape, spread):
    """Normal numbers, moved at least 0.05 away from every multiple of a half."""
    return (np.floor(2 * spread * random.standard_normal(shape)) + random.uniform(0.1, 0.9, shape)) / 2


def _window(image, kernel, options):
    padded = image.shape[2:] + np.reshape(sides(options["padding"]), (2, 2)).sum(1)
    span = np.multiply(options.get("dilation", 1), np.subtract(pair(kernel), 1)) + 1
    return (padded - span) // options.get("stride", 1) + 1


def _deform_conv2d(random, image, outputs=3, kernel=(3, 2), groups=1, offset_groups=1, **options):
    options = {"padding": 1, **options}
    size, taps = _window(image, kernel, options), offset_groups * np.prod(pair(kernel))
    weight = random.standard_normal((outputs * groups, image.shape[1] // groups, *pair(kernel)))
    return {
        "input": image,
        "offset": off_grid(random, (len(image), 2 * taps, *size), 1.5),
        "mask": random.uniform(-0.5, 1.5, (len(image), taps, *size)),
        "weight": weight / np.sqrt(weight[0].size),
        "bias": random.standard_normal(len(weight)),
    }, options


def _deform_aggregate(random, image, groups=1, **options):
    options = {"kernel_size": (2, 3), "padding": 1, "data_format": "NCHW", **options}
    size = _window(image, options["kernel_size"], options)
    taps = groups * (np.prod(pair(options["kernel_size"])) - options.get("remove_center", 0))
    offset = off_grid(random, (len(image), 2 * taps, *size), 1.5) / options.get("offset_scale", 1)
    mask = random.standard_normal((len(image), taps, *size))
    return {"input": image, "offset": offset, "mask": mask}, options


def _deform_attention(random, image, heads=2, queries=3, points=2, levels=2):
    batch, channels, height, width = image.shape
    shapes = [(-(-height // 2**level), -(-width // 2**level)) for level in range(levels)]
    samples, extent = (batch, queries, heads, levels, points), np.array(shapes)[:, None, ::-1]
    pixels = np.floor(random.uniform(-0.2, 1.2, (*samples, 2)) * extent) + off_grid(
        random, (*samples, 2), 0.2
    )
    return {
        "value": random.standard_normal((batch, sum(h * w for h, w in shapes), heads, channels)),
        "sampling_locations": pixels / extent,
        "attention_weights": random.standard_normal(samples),
    }, {"spatial_shapes": shapes}


def _roi_align(random, image, boxes=3, **options):
    options = {"output_size": (2, 3), "spatial_scale": 0.5, **options}
    count, extent = boxes if len(image) else 0, np.array(image.shape[:1:-1]) / options["spatial_scale"]
    low = random.uniform(-0.3, 0.7, (count, 2)) * extent
    high = low + random.uniform(0.05, 1, (count, 2)) * extent
    # Indices are truncated, so the half keeps them in place under finite differences.
    index = random.integers(max(len(image), 1), size=count) + 0.5 * options.get("box_grad", False)
    return {"input": image, "boxes": np.column_stack([index, low, high])}, options


def _conv_transpose2d(random, image, outputs=3, kernel=(3, 2), **options):
    weight = random.standard_normal((image.shape[1], outputs, *pair(kernel))) / np.sqrt(image.shape[1])
    bias = random.standard_normal(outputs * options.get("groups", 1))
    return {"input": image, "weight": weight, "bias": bias}, {"stride": 2, **options}


def _interpolate(random, image, to=None, **options):
    target = {"scale_factor": (1.5, 2.0)} if to is None else {"size": to}
    return {"input": image}, {"mode": "bilinear", **target, **options}


def _resize(random, image, **options):
    return {"input": image}, {"sizes": (3, 8), "mode": "cubic", "antialias": True, **options}


BUILDERS = {operator: globals()[f"_{operator}"] for operator in OPERATORS}

# Each operator once, and then the modes that take other code paths.
BASIC = {operator: make(operator) for operator in OPERATORS}
VARIANTS = {
    **BASIC,
    "deform_conv2d-v1": without(
        make("deform_conv2d", batch=1, groups=2, offset_groups=2, stride=(2, 1), convention="mxnet"),
        "mask",
        "bias",
    ),
    "roi_align-box_grad": make("roi_align", box_grad=True, aligned=True),
    "roi_align-max": make("roi_align", box_grad=True, mode="max", sampling_ratio=2),
    "roi_align-onnx_max": make("roi_align", box_grad=True, mode="onnx_max"),
    "roi_align-sensitive": make("roi_align", channels=12, box_grad=True, position_sensitive=True),
    "interpolate-nearest": make("interpolate", mode="nearest-exact"),
    "resize-crop": make(
        "resize",
        mode="linear",
        antialias=False,
        coordinate_transformation_mode="tf_crop_and_resize",
        roi=(0.1, -0.2, 1.1, 0.9),
        extrapolation_value=7.0,
    ),
    "conv_transpose2d-grouped": make("conv_transpose2d", groups=2, padding=(1, 0, 2, 1), dilation=(1, 2)),
    "deform_aggregate-scaled": make("deform_aggregate", groups=2, offset_scale=1.5, remove_center=True),
}


def draw(operator, seed):
    """A small call of ``operator`` with random sizes and options."""
    random = np.random.default_rng([seed, 1])

    def ints(low, high, count=None):
        return random.integers(low, high + 1, count).tolist()

    def pick(*choices):
        return choices[random.integers(len(choices))]

    kernel, size = ints(1, 3, 2), ints(1, 7, 2)
    window = {"stride": ints(1, 3, 2), "dilation": ints(1, 2, 2), "padding": ints(0, 2, 4)}
    roomy = [n + (k - 1) * d for n, k, d in zip(size, kernel, window["dilation"], strict=True)]
    groups, other_groups, width = ints(1, 3), ints(1, 3), pick(1, 2, 3, 5, 8, 9)
    if operator == "deform_conv2d":
        choices = {"channels": int(np.lcm(groups, other_groups)) * width, "size": roomy, "kernel": kernel}
        choices |= {"groups": groups, "offset_groups": other_groups, "outputs": pick(1, 2, 5, 17), **window}
    elif operator == "deform_aggregate":
        choices = {
            "channels": groups * width,
            "size": roomy,
            "kernel_size": kernel,
            "groups": groups,
            **window,
        }
        choices |= {
            "offset_scale": pick(1, 0.5, 2.0),
            "remove_center": kernel != [1, 1] and pick(False, True),
        }
    elif operator == "deform_attention":
        choices = {"channels": width, "size": size, "heads": groups, "levels": other_groups}
        choices |= {"queries": ints(1, 9), "points": ints(1, 5)}
    elif operator == "roi_align":
        choices = {"channels": width, "size": ints(1, 12, 2), "output_size": kernel, "boxes": ints(1, 5)}
        choices |= {"sampling_ratio": pick(-1, 0, 1, 2, 3), "aligned": pick(False, True)}
        choices |= {"spatial_scale": pick(1, 0.25, 0.3, 2.0)}
    elif operator == "conv_transpose2d":
        choices = {
            "channels": groups * width,
            "size": [n + 4 for n in size],
            "kernel": ints(1, 4, 2),
            **window,
        }
        choices |= {"groups": groups, "outputs": pick(1, 2, 5, 17)}
        choices["output_padding"] = [
            ints(0, max(p) - 1) for p in zip(window["stride"], window["dilation"], strict=True)
        ]
    elif operator == "interpolate":
        choices = {"channels": width, "size": size, "to": ints(1, 12, 2)}
        choices["mode"] = pick("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    else:
        choices = {"channels": width, "size": size, "sizes": ints(1, 12, 2), "mode": pick("linear", "cubic")}
        choices |= {"antialias": pick(False, True), "exclude_outside": pick(False, True)}
    case = make(operator, seed, ints(1, 3), **choices)
    optional = ("mask", "bias") if operator.endswith("2d") else ()
    return without(case, *(name for name in optional if pick(False, True)))
