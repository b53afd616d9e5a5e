"""Correlation on a GPU. With centres, the dot products at the stops pass through scratch memory."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from subpixel.core.program import ceil_div
from subpixel.core.record import Array
from subpixel.gpu import buffers, plans, program, tables
from subpixel.gpu.copying import copy
from subpixel.gpu.launch import launch
from subpixel.gpu.scatter import Sink, sum_into
from subpixel.ops.correlate import window
from subpixel.ops.correlate.gpu import kernels
from subpixel.ops.correlate.gpu.kernels import Size, Steps, Work
from subpixel.ops.correlate.record import Correlation

_PLANAR, _WIDE = plans.Tile(128, 1, all_registers=True), plans.Tile(8, 32, all_registers=True)
_MANY = 16  # from this many channels in a group on, threads may run across them
_STOPS = 9  # that share a load of a
_ROWS = 32  # that one program blends


def forward(out: Tensor, a: Tensor, b: Tensor, centres: Array, options: Correlation) -> None:
    call, out = _Call(a, b, centres, options), buffers.flat(out, 2)
    if centres is None:
        call.dot(out)
    else:
        call.dot(dots := call.for_each_stop())
        call.blend(out, dots)


def backward(
    grads: Sequence[Array], grad: Tensor, a: Tensor, b: Tensor, centres: Array, options: Correlation
) -> None:
    call, grad = _Call(a, b, centres, options), buffers.flat(grad, 2)
    d_a, d_b, d_centres = (None if each is None else buffers.flat(each, 2) for each in grads)
    if centres is not None:
        stops = call.for_each_stop()
        if d_centres is not None:
            call.dot(stops)
            call.blend(d_centres, stops, grad)
        if d_a is not None or d_b is not None:
            call.blend(stops, grad, spreads=True)
        grad = stops
    if d_a is not None:
        call.weigh(own := call.room(d_a), grad, call.b)
        _finish(d_a, own)
    if d_b is not None and centres is None:
        call.weigh(own := call.room(d_b), grad, call.a, mirrored=True)
        _finish(d_b, own)
    elif d_b is not None:
        total = call.room(d_b, call.real)
        sum_into(total, lambda sink: call.weigh(call.a, grad, total, sink))
        _finish(d_b, total)


def _finish(target: Tensor, written: Tensor) -> None:
    if written is not target:
        copy(target, written)


def _steps(*arrays: Tensor | None) -> list[Steps | None]:
    return [None if array is None else Steps(*array.stride()) for array in arrays]


def _corner_table(axes: list[window.AxisStops], groups: int, spreads: bool) -> np.ndarray:
    """List the stop at each corner of each tap; or the tap that has each stop at each corner, or else −1."""
    (firsts, corners), stops = window.blended(axes), math.prod(len(axis.offsets) for axis in axes)
    table = (np.arange(groups)[:, None, None] * stops + firsts[:, None] + corners).reshape(-1, len(corners))
    if not spreads:
        return table
    inverse = np.full((groups * stops, len(corners)), -1, np.int64)
    np.put_along_axis(inverse, table, np.arange(len(table))[:, None], 0)
    return inverse


class _Call:
    """Holds the arrays as (image, channel, pixel), and adds the launches."""

    def __init__(self, a: Tensor, b: Tensor, centres: Array, options: Correlation) -> None:
        self.options, self.axes = options, window.axes(options, centres is not None)
        self.sizes = [Size(*window.in_volume(tuple(each.shape[2:]))) for each in (a, b)]
        self.real = buffers.sum_dtype(buffers.operand_dtype([a, b], [centres]))
        self.constants = {
            "RANK": a.ndim - 2,
            "REAL": tl.float64 if self.real == torch.float64 else tl.float32,
        }
        self.run = a.shape[1] // options.groups
        self.stops = math.prod(len(axis.offsets) for axis in self.axes)
        # Neighbouring pixels read neighbouring addresses of a plane only if their windows move together.
        self.is_wide = self.run >= _MANY and (centres is not None or a.stride(1) == b.stride(1) == 1)
        self.tile = _WIDE if self.is_wide else _PLANAR
        self.a, self.b = (self._readable(buffers.flat(each, 2)) for each in (a, b))
        self.centres = None if centres is None else buffers.flat(centres, 2)

    def room(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return ``like`` if the kernels can use it, and else scratch memory in its place."""
        (images, channels, pixels), dtype = like.shape, dtype or like.dtype
        if like.dtype == dtype and not (self.is_wide and like.stride(1) != 1):
            return like
        if self.is_wide:
            return program.scratch((images, pixels, channels), dtype).transpose(1, 2)
        return program.scratch(like.shape, dtype)

    def _readable(self, array: Tensor) -> Tensor:
        _finish(usable := self.room(array), array)
        return usable

    def for_each_stop(self) -> Tensor:
        return program.scratch((len(self.a), self.options.groups * self.stops, self.a.shape[2]), self.real)

    def _offsets(self, sign: int) -> Tensor:
        key = __name__, *map(tuple, self.options[:2]), self.centres is None, sign
        return tables.upload(key, lambda: [sign * window.offsets(self.axes).astype(np.int32)])[0]

    def _grid(self, work: Work, tile: plans.Tile) -> plans.Grid:
        tiles = ceil_div(math.prod(work.own), tile.rows)
        return plans.Grid(len(self.a) * work.groups * tiles * work.parts, tile)

    def dot(self, out: Tensor) -> None:
        work = Work(
            self.sizes[0],
            self.sizes[1],
            self.options.groups,
            self.run,
            self.stops,
            ceil_div(self.stops, _STOPS),
        )
        arrays = out, self.a, self.b, self.centres
        grid, rest = self._grid(work, self.tile), (self._offsets(1), *_steps(*arrays), work)
        launch(kernels.dot, grid, *arrays, *rest, **self.constants, BLOCK=_STOPS)

    def weigh(
        self, own: Tensor, grad: Tensor, other: Tensor, sink: Sink | None = None, mirrored: bool = False
    ) -> None:
        sign, block = -1 if mirrored else 1, 4 if self.is_wide else 8
        parts, sizes = ceil_div(self.run, block * self.tile.channels), self.sizes[::sign]
        work = Work(sizes[0], sizes[1], self.options.groups, self.run, self.stops, parts)
        arrays = own, grad, other if sink is None else None, sink, self.centres, self._offsets(sign)
        grid, steps = self._grid(work, self.tile), _steps(own, grad, other, self.centres)
        launch(kernels.weigh, grid, *arrays, *steps, work, **self.constants, BLOCK=block, MIRRORED=mirrored)

    def blend(self, out: Tensor, source: Tensor, grad: Tensor | None = None, spreads: bool = False) -> None:
        *shape, groups, orders = self.options
        build = functools.partial(_corner_table, self.axes, groups, spreads)
        (table,) = tables.upload((__name__, *map(tuple, shape), groups, spreads), lambda: [build()])
        work = Work(
            self.sizes[0],
            self.sizes[1],
            1,
            _ROWS,
            len(table),
            ceil_div(len(table), _ROWS) if grad is None else 1,
        )
        arrays, orders = (out, source, grad, self.centres), tuple(min(order, 2) for order in orders)
        marks_nan = grad is None and not spreads and not any(orders)
        constants = {
            "REAL": self.constants["REAL"],
            "ORDERS": orders,
            "RANK": len(orders),
            "MARKS_NAN": marks_nan,
        }
        launch(kernels.blend, self._grid(work, _PLANAR), *arrays, table, *_steps(*arrays), work, **constants)
