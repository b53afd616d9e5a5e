"""Export as DeformConv. Runtimes have that in two dimensions only, so volumes go through GridSample."""

import itertools
import math
from typing import Any, NamedTuple

from onnxscript import opset18 as op
from onnxscript import opset19, opset20

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Size, Value
from subpixel.ops.deform_conv.record import DeformConv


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
        """Those of one output pixel."""
        return self.offset_groups * math.prod(self.kernel)

    def positions(self, dtype: Any) -> Value:
        """(samples, rank, *result): where each sample lies at zero offset."""
        axes = zip(self.kernel, self.dilations, self.padding[::2], strict=True)
        taps = itertools.product(*[[i * step - low for i in range(count)] for count, step, low in axes])
        return v.tap_positions([*taps] * self.offset_groups, self.strides, self.result, dtype)

    def by_sample(self, offset: Value) -> Value:
        return v.reshape(offset, self.batch, self.samples, len(self.kernel), *self.result)


def forward(
    input: Value, offset: Value, mask: Value | None, weight: Value, bias: Value | None, options: DeformConv
) -> Value:
    rank = len(options.stride)
    name, clamps = f"deform_conv{rank}d", options.convention == "mxnet"
    v.require_opset(*((20, f"{name} as GridSample") if rank == 3 else (19, f"{name} as DeformConv")))
    channels, offsets, per_group, *kernel = v.fixed(
        f"channel count or kernel size of {name}", (input.shape[1], offset.shape[1], *weight.shape[1:])
    )
    sizes = _Sizes(
        v.length(offset, 0),
        channels,
        channels // per_group,
        offsets // (rank * math.prod(kernel)),
        kernel,
        [v.length(offset, 2 + axis) for axis in range(rank)],
        v.fixed("stride", options.stride),
        v.fixed("padding", options.padding),
        v.fixed("dilation", options.dilation),
    )
    dtype = v.common_type(input, offset, mask, weight, bias, wide=clamps or rank == 3)
    image, moves, mask, matrix, bias = (v.cast(x, dtype) for x in (input, offset, mask, weight, bias))
    if clamps:
        moves, mask = _with_mxnet_border(input, moves, mask, sizes, dtype)
    if rank == 3:
        outputs = v.length(weight, 0)
        columns = _columns(image, [v.length(input, axis) for axis in (2, 3, 4)], moves, mask, sizes, dtype)
        result = op.MatMul(
            op.Reshape(matrix, v.constant([sizes.groups, -1, per_group * math.prod(kernel)])), columns
        )
        result = v.reshape(result, sizes.batch, outputs, *sizes.result)
        result = result if bias is None else op.Add(result, v.reshape(bias, outputs, 1, 1, 1))
    else:
        result = (_deform_conv if rank == 2 else _in_one_row)(image, moves, mask, matrix, bias, sizes)
    return v.restore(result, dtype, input)


def _deform_conv(
    input: Value, offset: Value, mask: Value | None, weight: Value, bias: Value | None, sizes: _Sizes
) -> Value:
    return opset19.DeformConv(
        input,
        weight,
        offset,
        bias,
        mask,
        dilations=sizes.dilations,
        group=sizes.groups,
        kernel_shape=sizes.kernel,
        offset_group=sizes.offset_groups,
        pads=sizes.padding[::2] + sizes.padding[1::2],
        strides=sizes.strides,
    )


def _in_one_row(
    input: Value, offset: Value, mask: Value | None, weight: Value, bias: Value | None, sizes: _Sizes
) -> Value:
    """A signal as an image, whose samples do not move along y."""
    row = v.constant([2])
    input, offset, mask, weight = (
        x if x is None else op.Unsqueeze(x, row) for x in (input, offset, mask, weight)
    )
    pairs = op.Pad(offset, v.constant([0, 0, 1, 0, 0, 0, 0, 0]))
    offset = v.reshape(pairs, sizes.batch, 2 * sizes.samples, 1, *sizes.result)
    sizes = sizes._replace(
        kernel=[1, *sizes.kernel],
        strides=[1, *sizes.strides],
        padding=[0, 0, *sizes.padding],
        dilations=[1, *sizes.dilations],
    )
    return op.Squeeze(_deform_conv(input, offset, mask, weight, bias, sizes), row)


def _columns(
    input: Value, lengths: list[Size], offset: Value, mask: Value | None, sizes: _Sizes, dtype: Any
) -> Value:
    """The samples of a volume, as (N, groups, a group's channels × taps, output pixels)."""
    maps, taps = v.times(sizes.batch, sizes.offset_groups), math.prod(sizes.kernel)
    pixels = v.times(v.times(*sizes.result[:2]), sizes.result[2])
    positions = op.Add(sizes.by_sample(offset), sizes.positions(dtype))
    positions = op.Transpose(v.reshape(positions, maps, 1, taps, 3, pixels), perm=[0, 1, 2, 4, 3])
    places = op.Div(op.Add(positions, v.constant(0.5, dtype)), op.Cast(v.vector(lengths), to=dtype))
    grid = v.as_grid(op.Gather(places, v.constant([2, 1, 0]), axis=4), dtype)
    images = v.reshape(input, maps, sizes.channels // sizes.offset_groups, *lengths)
    samples = opset20.GridSample(images, grid, align_corners=0, mode="linear", padding_mode="zeros")
    if mask is not None:
        samples = op.Mul(samples, v.reshape(mask, maps, 1, 1, taps, pixels))
    return v.reshape(samples, sizes.batch, sizes.groups, sizes.channels // sizes.groups * taps, pixels)


def _with_mxnet_border(
    input: Value, offset: Value, mask: Value | None, sizes: _Sizes, dtype: Any
) -> tuple[Value, Value]:
    """An offset and a mask that give MXNet's rule: 0 outside [0, n), and the edge pixel from n − 1 on."""
    rank, moves, to_first = len(sizes.kernel), sizes.by_sample(offset), op.Neg(sizes.positions(dtype))
    to_end = op.Add(to_first, v.reshape(op.Cast(op.Shape(input, start=2), to=dtype), rank, *[1] * rank))
    outside = op.Or(op.Less(moves, to_first), op.GreaterOrEqual(moves, to_end))
    inside = op.ReduceMin(op.Cast(op.Not(outside), to=dtype), v.constant([2]), keepdims=0)
    moves = op.Max(op.Min(moves, op.Sub(to_end, v.constant(1, dtype))), to_first)
    mask = inside if mask is None else op.Mul(inside, mask)
    return v.reshape(moves, sizes.batch, rank * sizes.samples, *sizes.result), mask
