"""The sampler on a GPU. Splatting is sampling with the image and the samples in each other's place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from subpixel.core import taps
from subpixel.core.program import ceil_div
from subpixel.core.taps import Sampler
from subpixel.gpu import buffers, plans, program, tables
from subpixel.gpu.launch import launch
from subpixel.gpu.scatter import Sink, sum_into
from subpixel.ops.sample import probes
from subpixel.ops.sample.gpu import records
from subpixel.ops.sample.gpu.kernel import visit
from subpixel.ops.sample.gpu.records import Axes, Counts, Numbers, Steps, Work
from subpixel.ops.sample.reference import rounded
from subpixel.reference import splines

_PLANAR, _WIDE = plans.Tile(128, 1, all_registers=True), plans.Tile(16, 8, all_registers=True)
_MANY = 8  # from this many channels on, threads run across those that lie together
_PROGRAMS = 2048  # enough to fill any GPU


class _Slopes(NamedTuple):
    """Says where the kernel writes the gradients that are wanted."""

    positions: Any = None
    matrix: Any = None  # a sum for each tile


def forward(out: Tensor, input: Tensor, positions: Any, matrix: Any, options: Sampler) -> None:
    call = _Call(input, out, positions, matrix, options)
    if options.verb != "splat":
        call.run(_flat(out), call.coefficients(input))
    elif options.is_filtered:
        values = _flat(input)
        parts = [program.scratch(values.shape, values.dtype) for _ in range(2)]
        program.call(_split_by_finiteness, *parts, values)
        program.call(_write_splatted, out, *[call.scattered(out, part) for part in parts], options)
    else:
        call.scatter(out, _flat(input))


def backward(
    grads: Sequence[Any], grad: Tensor, input: Tensor, positions: Any, matrix: Any, options: Sampler
) -> None:
    call, (d_input, d_positions, d_matrix) = _Call(input, grad, positions, matrix, options), grads
    is_splat, rank, each, sums = options.verb == "splat", len(options.orders), None, None
    image, rows = (grad, _flat(input)) if is_splat else (input, _flat(grad))
    if d_positions is not None:
        each = call.for_each_item(d_positions := _components(d_positions, options))
    if d_matrix is not None:  # a sum for each tile, of as many as the smaller tile would make
        tiles = ceil_div(rows.shape[2], _WIDE.rows)
        sums = program.scratch((len(grad), (rank + 1) ** 2, tiles), call.real)
        program.call(Tensor.zero_, sums)
    slopes = None if each is None and sums is None else _Slopes(each, sums)
    read = call.coefficients(image) if is_splat or slopes is not None else None

    if d_input is not None and not is_splat and options.is_filtered:
        total = call.scattered(d_input, rows, read, slopes)
        program.call(_write_transposed, d_input, total, input, options)
    elif d_input is not None and not is_splat:
        call.scatter(d_input, rows, read, slopes)
    elif slopes is not None:
        call.run(rows, read, slopes=slopes)
    if d_input is not None and is_splat:
        call.run(values := call.for_each_item(d_input := _flat(d_input)), read)
        _add_up(d_input, values)
    if each is not None:
        _add_up(d_positions, each)
    if sums is not None:
        program.call(_add_up_tiles, d_matrix, sums.unflatten(1, (rank + 1, -1))[:, : d_matrix.shape[1]])


class _Call:
    def __init__(self, input: Tensor, out: Tensor, positions: Any, matrix: Any, options: Sampler) -> None:
        self.options, self.items, rank = options, out.shape[0], len(options.orders)
        self.size = tuple((out if options.verb == "splat" else input).shape[2:])
        self.flow = self.fills = None
        if options.has_fills:
            fills = np.array(options.fills, np.float64)
            (self.fills,) = tables.upload((fills.tobytes(), "fills"), lambda: [fills])
        if matrix is None and not options.numbers:
            self.positions = _components(positions, options)
            self.source = (
                records.GRID
                if options.is_grid
                else records.FLOW
                if options.verb == "warp"
                else records.POINTS
            )
        else:
            if matrix is None:
                listed = np.reshape(options.numbers, (1, -1, rank + 1))
                (matrix,) = tables.upload((listed.tobytes(), rank), lambda: [listed])
            self.positions, self.flow = matrix, None if positions is None else _flat(positions)
            self.source = records.AFFINE if matrix.shape[1] == rank else records.PROJECTIVE
        described = max(input.itemsize, out.itemsize), not input.is_floating_point()
        given = self.positions.itemsize if self.positions.is_floating_point() else 8
        self.real = torch.float64 if options.sums_in_float64(*described) else torch.float32
        self.precise = options.places_in_float64(self.size, *described, given)

    def coefficients(self, image: Tensor) -> Tensor:
        """Return what the kernel reads: the image itself, or the coefficients of its spline."""
        if not self.options.is_filtered:
            return image
        shape = *image.shape[:2], *[n + 2 * self.options.margin for n in self.size]
        program.call(
            _write_coefficients, result := program.scratch(shape, self.real), image, self.options, self.fills
        )
        return result

    def for_each_item(self, target: Tensor) -> Tensor:
        """Return the target; or if several items share it, scratch memory with a part for each."""
        is_own = target.shape[0] == self.items
        return target if is_own else program.scratch((self.items, *target.shape[1:]), self.real)

    def scatter(self, target: Tensor, rows: Tensor, image: Any = None, slopes: Any = None) -> None:
        if target.dtype == self.real:
            sum_into(target, lambda sink: self.run(rows, image, sink, slopes))
        else:
            program.call(_write, target, self.scattered(target, rows, image, slopes))

    def scattered(self, like: Tensor, rows: Tensor, image: Any = None, slopes: Any = None) -> Tensor:
        """Return the sums in scratch memory, with a spline's margins and before its prefilter."""
        margin = self.options.margin
        shape = (*like.shape[:2], *[n + 2 * margin for n in self.size])
        total = program.scratch(shape, self.real, None if margin else like.stride())
        self.scatter(total, rows, image, slopes)
        return total

    def run(self, rows: Tensor, image: Any, sink: Sink | None = None, slopes: Any = None) -> None:
        """Add a launch of the kernel. With neither a sink nor slopes, it writes ``rows``."""
        each, sums = slopes or _Slopes()
        own, of_flow = (sums, each) if self.source >= records.AFFINE else (each, None)
        places = self.positions, own, self.flow, of_flow
        arrays = rows, image, None if sink is None else sink.total, *places
        layouts = tuple([None if x is None else (x.shape, x.stride()) for x in arrays])
        facts = self.items, self.size, self.source, self.real == torch.float64, self.precise
        on_cpu = program.current().device.type == "cpu"
        grid, traits, described = _plan(self.options, *facts, rows.dtype, on_cpu, layouts)
        if rows.dtype == torch.bool:
            rows, image = rows.view(torch.uint8), image.view(torch.uint8)
        fills = float(self.options.fill), float(self.options.outside)
        launch(visit, grid, rows, image, sink, *places, self.fills, *described, *fills, **traits)


def _plan(
    options: Sampler,
    items: int,
    size: tuple[int, ...],
    source: int,
    double: bool,
    precise: bool,
    dtype: torch.dtype,
    on_cpu: bool,
    layouts: tuple[Any, ...],
) -> tuple[plans.Grid, dict[str, Any], tuple[Any, ...]]:
    rows, image, sink, _, slopes, _, flow_slopes = layouts
    (_, channels, count), axes = rows[0], taps.axes(options, size)
    pixels = [layout[1] for layout in (image or sink, sink or image)]
    wide = channels >= _MANY and pixels[0][1] == pixels[1][1] == 1
    tile = _WIDE if wide else _PLANAR
    tiles, blocks = ceil_div(count, tile.rows), ceil_div(channels, tile.channels)
    share = blocks if slopes or flow_slopes else max(ceil_div(blocks, ceil_div(_PROGRAMS, items * tiles)), 4)
    work = Work(count, tiles, channels, ceil_div(blocks, share), share * tile.channels)

    counts, numbers = [], []
    for index, axis in enumerate(axes):
        length, steps = options.size[index] if options.size else 1, [each[2 + index] for each in pixels]
        widest = probes.widest(size, length) if options.antialiases else 1
        counts.append(Counts._make((axis.n, axis.first, *axis.extension, length, *steps, widest)))
        origin = options.origin[index] if options.start else axis.origin
        limits = axis.lowest, axis.highest, *axis.fold, axis.floor, axis.ceiling
        numbers.append([origin, axis.scale, axis.shift, *limits, options.slack(size)])
    exact = np.array(numbers, np.float64)
    rough = exact.astype(np.float32)
    rests = np.subtract(exact, rough, out=np.zeros_like(exact), where=np.isfinite(exact))
    floats = [
        tuple(Numbers(*row) for row in table.tolist()) for table in (rough, rests[: len(axes) * precise])
    ]

    orders = tuple(axis.order for axis in axes)
    polynomials = [taps.polynomials(options.mode, order + term) for order in orders for term in (0, 1)]
    is_integer = not dtype.is_floating_point and dtype != torch.bool
    lowest, highest = (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if is_integer else (0, 1)
    traits = {
        "RANK": len(axes),
        "TAPS": taps.TAPS[options.mode],
        "SOURCE": source,
        "DOUBLE": double,
        "PRECISE": precise,
        "DROPS_NAN": options.drops_nan,
        "ORDERS": orders,
        "POLYNOMIALS": tuple(np.ravel(polynomials).tolist()),
        "LIMITS": (*taps.integer_limits(lowest, highest, double), highest),
        "COPIES": options.copies,
        "FUSES": source == records.GRID and taps.fuses_grid(len(axes), on_cpu),
        "LEVEL": not any(orders),
        "VOTES": options.votes,
        "PROBES": options.antialiases,
    }
    described = [
        None if each is None else Steps._make((*each[1][:3], items // each[0][0])) for each in layouts
    ]
    grid = plans.Grid(items * tiles * work.parts, tile)
    return grid, traits, (*described, Axes(tuple(counts), *floats), work)


def _write(target: Tensor, total: Tensor) -> None:
    target.copy_(total if target.is_floating_point() else rounded(total, target.dtype))


def _write_coefficients(target: Tensor, image: Tensor, options: Sampler, fills: Tensor | None) -> None:
    fills = None if fills is None else fills.to(target.dtype)
    target.copy_(splines.coefficients(image.to(target.dtype), options, fills))


def _write_transposed(target: Tensor, total: Tensor, image: Tensor, options: Sampler) -> None:
    _write(target, splines.transposed(total, options, image.isfinite()))


def _split_by_finiteness(finite: Tensor, others: Tensor, values: Tensor) -> None:
    is_finite = values.isfinite()
    finite.copy_(torch.where(is_finite, values, 0))
    others.copy_(torch.where(is_finite, 0, values))


def _write_splatted(target: Tensor, finite: Tensor, others: Tensor, options: Sampler) -> None:
    _write(target, splines.splatted(finite, others, options))


def _flat(array: Tensor) -> Tensor:
    """Merge the spatial axes. A dense array, as every destination is, is never copied."""
    return array[..., None] if array.ndim == 2 else buffers.flat(array, 2)


def _components(positions: Tensor, options: Sampler) -> Tensor:
    if options.verb == "warp":
        return _flat(positions)
    return (positions[:, None] if positions.ndim == 2 else buffers.flat(positions, 1, -2)).transpose(1, 2)


def _add_up(target: Tensor, each: Tensor) -> None:
    if each is not target:
        program.call(_add_up_tiles, target, each[..., None])


def _add_up_tiles(target: Tensor, each: Tensor) -> None:
    target.copy_(each.unflatten(0, (target.shape[0], -1)).sum((1, -1)))
