"""Export as Gather nodes, which read the corners of each sample."""

import numpy as np

from subpixel.core.graph import Graph, Value, common_dtype, fixed
from subpixel.core.taps import FAR
from subpixel.ops.deform_aggregate.record import DeformAggregate, tap_places

TRACE_THE_REFERENCE = True  # a trace fixes no channel count


def forward(g: Graph, input: Value, offset: Value, mask: Value, options: DeformAggregate) -> Value:
    fixed("window of deform_aggregate", [size for option in options[:4] for size in option])
    dtype, taps = common_dtype(input, offset, mask, wide=True), tap_places(options)
    channels, weights = fixed("channel count of deform_aggregate", (input.shape[1], mask.shape[1]))
    count, groups = len(taps), weights // len(taps)
    batch, size, lengths = mask.length(0), mask.lengths(2), input.lengths(2)
    maps = batch * groups

    moves = offset.to(dtype).reshape(maps, count, 2, *size) * options.offset_scale
    places, axes = np.clip(taps, -FAR, FAR), []
    for axis, (whole, rest) in enumerate(zip(np.trunc(places).T, np.fmod(places, 1).T, strict=True)):
        move = g.Gather(moves, 1 - axis, axis=2)
        move = move + rest[:, None, None] if rest.any() else move
        axes.append(g.linear_taps(g.tap_pixels(whole, options.stride[axis], size, axis), move, lengths[axis]))
    images = g.channels_last(input.to(dtype).reshape(maps, channels // groups, *lengths), 2, frame=0)
    factor = mask.to(dtype).reshape(maps, count, *size)
    corners = g.corners(images, g.arange(maps).reshape(maps, 1, 1, 1), axes, factor)
    index, weight = (g.Transpose(g.Concat(*x, axis=1), perm=[0, 2, 3, 1]) for x in zip(*corners, strict=True))
    result = g.MatMul(g.Unsqueeze(weight, axes=[3]), g.Gather(g.Flatten(images, axis=3), index))
    return g.Transpose(result, perm=[0, 4, 1, 2, 3]).reshape(batch, channels, *size).to(input.dtype)
