"""Export as DeformConv. Runtimes have that in two dimensions only, so volumes go through Gather."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from subpixel.core.graph import Graph, Size, Value, common_dtype, fixed
from subpixel.ops.deform_conv.record import DeformConv

TRACE_THE_REFERENCE = True  # a trace fixes no kernel size, and its opset may lack DeformConv


class _Sizes(NamedTuple):
    batch: Size
    channels: int
    groups: int
    offset_groups: int
    kernel: list[int]
    result: list[Size]
    strides: list[int]
    padding: list[int]
    dilations: list[int]

    @property
    def samples(self) -> int:
        """The number of samples of one output pixel."""
        return self.offset_groups * math.prod(self.kernel)

    def pixels(self, g: Graph, axis: int) -> Value:
        """Place each tap on one axis at zero offset. This broadcasts to (taps, *result)."""
        taps = [tap[axis] * self.dilations[axis] for tap in itertools.product(*map(range, self.kernel))]
        return g.tap_pixels(np.subtract(taps, self.padding[2 * axis]), self.strides[axis], self.result, axis)

    def moves(self, g: Graph, offset: Value) -> list[Value]:
        """Take the offsets apart by axis, each as (N × offset groups, taps, *result)."""
        shape = self.batch * self.offset_groups, math.prod(self.kernel), len(self.kernel), *self.result
        moves = offset.reshape(*shape)
        return [g.Gather(moves, axis, axis=2) for axis in range(len(self.kernel))]


def forward(
    g: Graph,
    input: Value,
    offset: Value,
    mask: Value | None,
    weight: Value,
    bias: Value | None,
    options: DeformConv,
) -> Value:
    rank = len(options.stride)
    name, clamps = f"deform_conv{rank}d", options.convention == "mxnet"
    if rank < 3:
        g.require_opset(19, f"{name} as DeformConv")
    channels, offsets, per_group, *kernel = fixed(
        f"channel count or kernel size of {name}", (input.shape[1], offset.shape[1], *weight.shape[1:])
    )
    sizes = _Sizes(
        batch=offset.length(0),
        channels=channels,
        groups=channels // per_group,
        offset_groups=offsets // (rank * math.prod(kernel)),
        kernel=kernel,
        result=offset.lengths(2),
        strides=fixed("stride", options.stride),
        padding=fixed("padding", options.padding),
        dilations=fixed("dilation", options.dilation),
    )
    dtype = common_dtype(input, offset, mask, weight, bias, wide=clamps or rank == 3)
    image, offset, weight = input.to(dtype), offset.to(dtype), weight.to(dtype)
    mask, bias = (None if x is None else x.to(dtype) for x in (mask, bias))
    if clamps:
        offset, mask = _with_mxnet_border(g, input, offset, mask, sizes)
    if rank < 3:
        return _deform_conv(g, image, offset, mask, weight, bias, sizes).to(input.dtype)
    outputs, matrix = weight.length(0), g.Reshape(weight, [sizes.groups, -1, per_group * math.prod(kernel)])
    result = g.MatMul(matrix, _columns(g, image, offset, mask, sizes))
    result = result.reshape(sizes.batch, outputs, *sizes.result)
    return (result if bias is None else result + bias.reshape(outputs, 1, 1, 1)).to(input.dtype)


def _deform_conv(
    g: Graph,
    input: Value,
    offset: Value,
    mask: Value | None,
    weight: Value,
    bias: Value | None,
    sizes: _Sizes,
) -> Value:
    """Write the node. A signal becomes an image of one row, whose samples do not move along y."""
    row = 2 - len(sizes.kernel)
    if row:
        input, offset, weight = (g.Unsqueeze(x, axes=[2]) for x in (input, offset, weight))
        mask = None if mask is None else g.Unsqueeze(mask, axes=[2])
        pairs = g.Pad(offset, [0, 0, 1, 0, 0, 0, 0, 0])
        offset = pairs.reshape(sizes.batch, 2 * sizes.samples, 1, *sizes.result)
    result = g.DeformConv(
        *(input, weight, offset, bias, mask),
        dilations=[1] * row + sizes.dilations,
        group=sizes.groups,
        kernel_shape=[1] * row + sizes.kernel,
        offset_group=sizes.offset_groups,
        pads=[0] * row + sizes.padding[::2] + [0] * row + sizes.padding[1::2],
        strides=[1] * row + sizes.strides,
    )
    return g.Squeeze(result, axes=[2]) if row else result


def _columns(g: Graph, input: Value, offset: Value, mask: Value | None, sizes: _Sizes) -> Value:
    """Sample a volume, as (N, groups, a group's channels × taps, output pixels)."""
    maps, taps, lengths = sizes.batch * sizes.offset_groups, math.prod(sizes.kernel), input.lengths(2)
    pixels = sizes.result[0] * sizes.result[1] * sizes.result[2]
    moves = enumerate(sizes.moves(g, offset))
    axes = [g.linear_taps(sizes.pixels(g, axis), move, lengths[axis]) for axis, move in moves]
    images = g.channels_last(input.reshape(maps, sizes.channels // sizes.offset_groups, *lengths), 3, frame=0)
    mask = None if mask is None else mask.reshape(maps, taps, *sizes.result)
    samples = g.blend(images, g.arange(maps).reshape(maps, 1, 1, 1, 1), axes, mask)
    samples = g.Transpose(samples, perm=[0, 5, 1, 2, 3, 4])
    return samples.reshape(sizes.batch, sizes.groups, sizes.channels // sizes.groups * taps, pixels)


def _with_mxnet_border(
    g: Graph, input: Value, offset: Value, mask: Value | None, sizes: _Sizes
) -> tuple[Value, Value]:
    """Change the offset and mask to give MXNet's rule: 0 outside [0, n), and the edge pixel from n − 1 on."""
    moves, outside = [], []
    for axis, move in enumerate(sizes.moves(g, offset)):
        pixels = sizes.pixels(g, axis)
        to_first, to_end = ((end - pixels).to(offset.dtype) for end in (0, input.length(2 + axis)))
        outside.append((move < to_first) | (move >= to_end))
        moves.append(g.Unsqueeze(g.Max(g.Min(move, to_end - 1), to_first), axes=[2]))
    inside = g.Not(functools.reduce(g.Or, outside)).to(offset.dtype)
    inside = inside.reshape(sizes.batch, sizes.samples, *sizes.result)
    offset = g.Concat(*moves, axis=2).reshape(sizes.batch, len(moves) * sizes.samples, *sizes.result)
    return offset, inside if mask is None else inside * mask
