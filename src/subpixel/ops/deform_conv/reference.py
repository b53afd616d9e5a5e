"""Deformable convolution: sample every tap, then one matrix product a weight group."""

import math

from array_api_compat import array_namespace

from subpixel.ops.deform_conv.record import BORDERS, DeformConv
from subpixel.reference.arrays import Array, count, move_axis, widen
from subpixel.reference.sampling import Position, group_maps, sample


def forward(
    input: Array, offset: Array, mask: Array | None, weight: Array, bias: Array | None, options: DeformConv
) -> Array:
    xp, dtype = array_namespace(input), input.dtype
    input, offset, mask, weight, bias = widen(input, offset, mask, weight, bias)
    (batch, _, *size), (outputs, inputs, *kernel) = offset.shape, weight.shape
    rank, taps = len(size), math.prod(kernel)
    groups, offset_groups = input.shape[1] // inputs, offset.shape[1] // (rank * taps)

    offset = move_axis(xp.reshape(offset, (batch, offset_groups, *kernel, rank, *size)), 2 + rank, 0)
    position = []
    for axis in range(rank):
        origins = count(size[axis], input, rank - 1 - axis) * options.stride[axis] - options.padding[2 * axis]
        places = origins + count(kernel[axis], input, 2 * rank - 1 - axis) * options.dilation[axis]
        position.append(Position(places, offset[axis, ...]))
    samples = sample(group_maps(input, offset_groups, 2 * rank), position, BORDERS[options.convention])
    if mask is not None:
        samples = samples * xp.reshape(mask, (*offset.shape[1:], 1))

    samples = xp.reshape(move_axis(samples, -1, 2), (batch, groups, inputs * taps, math.prod(size)))
    result = xp.reshape(weight, (groups, outputs // groups, inputs * taps)) @ samples
    result = result if bias is None else result + xp.reshape(bias, (groups, outputs // groups, 1))
    return xp.astype(xp.reshape(result, (batch, outputs, *size)), dtype, copy=False)
