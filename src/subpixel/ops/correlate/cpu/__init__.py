"""Correlation on the CPU: ``shifts`` serves calls without centres, and ``windows`` those with them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.core.record import Array
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.correlate import window
from subpixel.ops.correlate.cpu.records import (
    BUNDLE,
    LARGEST_UNION,
    Padded,
    Shifts,
    Size,
    StopPattern,
    Windows,
)
from subpixel.ops.correlate.record import Correlation

_VECTOR = 16  # the most lanes of any processor
_TILE_BYTES = 64 << 10
_CHUNK = 144  # taps at a time: a multiple of the kernel's block, and of a transposing mover's


def forward(
    program: Program, out: np.ndarray, a: np.ndarray, b: np.ndarray, centres: Array, options: Correlation
) -> None:
    planner = _Planner(program, options, views.real_type((a, b, centres)))
    if centres is None:
        planner.shift("dot", out, a, b)
    else:
        _Windows(planner, out, a, b, centres).launch("dot", planner.channels_last(b), is_forward=True)


def backward(
    program: Program,
    grads: Sequence[Array],
    grad: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    centres: Array,
    options: Correlation,
) -> None:
    (d_a, d_b, d_centres), real = grads, views.real_type((a, b, centres))
    planner = _Planner(program, options, real)
    if centres is None:
        for target, source, mirrored in (d_a, b, False), (d_b, a, True):
            if target is not None:
                with program.section():
                    planner.shift("gather", target, grad, source, mirrored)
        return
    windows = _Windows(planner, grad, a, b, centres)
    if d_a is not None or d_centres is not None:
        with program.section():
            pixels = planner.channels_last(b)
            if d_a is not None:
                windows.launch("gather", pixels, d_a=d_a)
            if d_centres is not None:
                windows.launch("dot", pixels, d_centres=d_centres)
    if d_b is not None:
        total = target = program.flat(d_b)
        if not (target.dtype == real and target.swapaxes(1, 2).flags.c_contiguous):
            total = planner.room(target)
        windows.launch("scatter", total)
        if total is not target:
            program.add(views.copying(target, memory.address(total), real, threads.count(), writes=True))


class _Planner(NamedTuple):
    """Adds the launches and the copies of one pass to its program."""

    program: Program
    options: Correlation
    real: np.dtype

    def view(self, array: np.ndarray | None, writes: bool = False) -> views.View:
        return views.view(None if array is None else self.program.flat(array), self.real, writes)

    def launch(self, kernel: str, tasks: int, record: object, effort: int, private: int = 0) -> None:
        name, workers = f"{__name__}.{kernel}", views.workers(threads.count(), effort)
        self.program.add(
            work.prepare(name, self.real, tasks, (record,), workers=workers, private=private, zeroed=private)
        )

    def shift(
        self, kernel: str, result: np.ndarray, given: np.ndarray, source: np.ndarray, mirrored: bool = False
    ) -> None:
        """Plan a kernel of a call without centres."""
        groups, itemsize, own = self.options.groups, self.real.itemsize, work.Private()
        offsets = window.offsets(window.axes(self.options, False)) * (-1 if mirrored else 1)
        size, (images, channels) = Size(*window.in_volume(result.shape[2:])), source.shape[:2]
        run, chunk = channels // groups, min(len(offsets), _CHUNK)
        tiles = ceil_div(size.width, min(max(_TILE_BYTES // (run * itemsize), 4 * _VECTOR), 256))
        tile = ceil_div(ceil_div(size.width, tiles), _VECTOR) * _VECTOR
        beyond = max(-offsets[0, 2], -offsets[-1, 2], offsets[:, 2].max() + size.width - source.shape[-1], 0)
        record = Shifts(
            given=self.view(given), result=self.view(result, True),
            source=self._padded(source, min(int(beyond), tile, size.width)), size=size, groups=groups,
            run=run, offsets=self.program.table(offsets), taps=len(offsets), chunk=chunk, tile=tile,
            mirrored=mirrored, by_channel=own.take(run * tile * itemsize),
            by_tap=own.take(chunk * tile * itemsize), places=own.take(8 * chunk), slots=own.take(8 * chunk),
        )  # fmt: skip
        tasks = images * groups * size.depth * size.height * ceil_div(size.width, tile)
        self.launch(f"shifts:{kernel}", tasks, record, tasks * tile * run * len(offsets) // 8, own.size)

    def _padded(self, array: np.ndarray, gap: int) -> Padded:
        """Plan a copy with at least ``gap`` zeros around each line."""
        (images, channels), size = array.shape[:2], Size(*window.in_volume(array.shape[2:]))
        pitch, itemsize = gap + size.width, self.real.itemsize
        if pitch > 4 * _VECTOR:  # an odd number of cache lines spreads the channels over the cache's sets
            pitch = (ceil_div(pitch, _VECTOR) | 1) * _VECTOR
        rows, tail = images * size.depth * size.height, gap + _VECTOR
        parts = min(ceil_div(channels * pitch * itemsize, _TILE_BYTES), ceil_div(channels, _VECTOR))
        record = Padded(
            array=self.view(array), lines=self.program.take((rows * channels * pitch + tail) * itemsize),
            size=size, channels=channels, gap=gap, pitch=pitch, parts=parts, tasks=rows * parts, tail=tail,
        )  # fmt: skip
        self.launch("shifts:pad", record.tasks, record, array.size)
        return record

    def room(self, like: np.ndarray) -> np.ndarray:
        """Return scratch memory for channels-last reals, in the shape of an (image, channel, pixel) array."""
        images, channels, pixels = like.shape
        return self.program.scratch((images, pixels, channels), self.real).swapaxes(1, 2)

    def channels_last(self, array: np.ndarray) -> np.ndarray:
        """Return (image, channel, pixel) reals whose channels lie together. This may plan a copy."""
        flat, real = self.program.flat(array), self.real
        if views.is_usable(flat, real) and not any(stride % real.itemsize for stride in flat.strides):
            return flat
        copy = self.room(flat)
        self.program.add(views.copying(flat, memory.address(copy), real, threads.count()))
        return copy


class _Windows:
    """Plans the kernels of a call with centres."""

    def __init__(
        self, planner: _Planner, results: np.ndarray, a: np.ndarray, b: np.ndarray, centres: np.ndarray
    ) -> None:
        self.planner, self.options, self.size = planner, planner.options, b.shape[2:]
        self.results, self.a, self.centres = map(planner.program.flat, (results, a, centres))
        self.window = window.axes(self.options, True)

    def _axes(self) -> np.ndarray:
        rows = [StopPattern(length=1, first=0, last=0, stops=1, paired=0, dilation=1, order=0)] * 2
        each = zip(self.size, self.window, self.options.dilation, self.options.orders, strict=True)
        for n, (offsets, _, step), dilation, order in each:
            first, paired = offsets[0], step - 1
            rows.append(
                StopPattern(n, first, offsets[-1] - first, len(offsets), paired, dilation**paired, order)
            )
        return np.array(rows[-3:], np.int64)

    def launch(
        self, kernel: str, b: np.ndarray, is_forward: bool = False, d_a: Array = None, d_centres: Array = None
    ) -> None:
        planner, groups, own = self.planner, self.options.groups, work.Private()
        program = planner.program
        (images, channels, pixels), rank = self.a.shape, len(self.size)
        stops = math.prod(len(axis.offsets) for axis in self.window)
        firsts, corners = window.blended(self.window)
        run, effort = channels // groups, images * pixels * stops * groups * (4 + channels // groups // 8)
        workers = views.workers(threads.count(), effort)
        tile = 3 * _VECTOR if max(stops, run) <= 512 and images * pixels >= 192 * workers else _VECTOR
        bands = min(ceil_div(2 * workers, images), self.size[0]) if workers > 1 else 1
        is_scatter, size = kernel == "scatter", planner.real.itemsize
        record = Windows(
            a=planner.view(self.a), centres=planner.view(self.centres),
            results=planner.view(self.results, is_forward), d_a=planner.view(d_a, True),
            d_centres=planner.view(d_centres, True), b=memory.address(b),
            image_step=b[0].size if is_scatter else b.strides[0] // size,
            pixel_step=channels if is_scatter else b.strides[2] // size, axes=program.table(self._axes()),
            rank=rank, groups=groups, run=run, pixels=pixels, tile=tile, taps=len(firsts), stops=stops,
            firsts=program.table(firsts), corners=program.table(corners),
            bundles=all(axis.step == 1 for axis in self.window),
            marks_nan=is_forward and not any(self.options.orders), bands=bands, starts=own.take(3 * tile * 8),
            fractions=own.take(rank * tile * size), weights=own.take(len(corners) * tile * size),
            slopes=own.take(rank * tile * size), by_channel=own.take(tile * run * size),
            by_stop=own.take(stops * tile * size), by_tap=own.take(len(firsts) * tile * size),
            union=own.take(LARGEST_UNION * stops * BUNDLE * size), places=own.take(LARGEST_UNION * stops * 8),
            slots=own.take(LARGEST_UNION * stops * 8),
        )  # fmt: skip
        tasks = images * (bands if is_scatter else ceil_div(pixels, tile))
        planner.launch(f"windows:{kernel}", tasks, record, effort, own.size)
