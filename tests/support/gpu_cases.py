"""Tiny calls of each operator, as (function, tensors), that the interpreter runs quickly."""

import torch

import subpixel as sp
from support.gpu import randn


def convolution(
    channels=3, outputs=2, groups=1, offset_groups=1, kernel=(1, 2), size=(3, 4), batch=1, **options
):
    """A call and its input, offset, mask, weight and bias."""
    input, weight = randn(batch, channels, *size), randn(outputs, channels // groups, *kernel)
    window = {name: options[name] for name in ("stride", "padding", "dilation") if name in options}
    shape = torch.nn.functional.conv2d(input, weight, groups=groups, **window).shape[2:]
    taps = offset_groups * kernel[0] * kernel[1]

    def call(input, offset, mask, weight, bias):
        return sp.deform_conv2d(input, offset, weight, bias, mask=mask, **options)

    return call, [input, randn(batch, 2 * taps, *shape), randn(batch, taps, *shape), weight, randn(outputs)]


def aggregation(channels=3, groups=1, size=(3, 4), batch=1):
    def call(input, offset, mask):
        return sp.deform_aggregate(input, offset, mask, (2, 1), offset_scale=0.7, data_format="NCHW")

    shape = size[0] - 1, size[1]
    return call, [
        randn(batch, channels, *size),
        randn(batch, 4 * groups, *shape),
        randn(batch, 2 * groups, *shape),
    ]


def attention(channels=3, heads=1, queries=5, points=1, batch=1):
    def call(value, locations, weights):
        return sp.deform_attention(value, [(3, 4), (1, 2)], locations, weights)

    samples = batch, queries, heads, 2, points
    return call, [randn(batch, 14, heads, channels), 0.5 + 0.4 * randn(*samples, 2), randn(*samples)]


def depthwise(**options):
    return convolution(outputs=3, groups=3, **options)


def volume_pooling(boxes=((1, -1.6, 0.7, 0.4, 2.2, 3.3, 2.6),), channels=3, size=(2, 1, 2), **options):
    def call(input, boxes):
        return sp.roi_align3d(input, boxes, size, **options)

    return call, [randn(2, channels, 3, 4, 5), torch.tensor(boxes, dtype=torch.float64)]


def pooling(boxes=((0, 0.3, 1.2, 4.1, 4.4), (1, -2.6, 2.1, 2.2, 6.3)), channels=3, size=(2, 3), **options):
    def call(input, boxes):
        return sp.roi_align(input, boxes, size, **options)

    return call, [randn(2, channels, 5, 6), torch.tensor(boxes, dtype=torch.float64)]


def warping(channels=3, size=(9, 17), by="flow", **options):
    def call(input, where):
        return sp.warp(input, **{by: where}, **options)

    where = (
        2 * randn(2, len(size), *size)
        if by == "flow"
        else torch.eye(len(size) + 1) + randn(len(size) + 1) / 99
    )
    return call, [randn(2, channels, *size), where]
