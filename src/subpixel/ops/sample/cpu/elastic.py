"""Warp one picture by a matrix without planning, since a data loader has a new size in every call.

The first picture of a kind is planned as usual. Later ones take its launch, and replace the lengths.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel import settings
from subpixel.core import cache, journal, taps
from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.cpu.records import View
from subpixel.frameworks import shortcut
from subpixel.ops.sample.cpu import plan, separable_plan
from subpixel.ops.sample.cpu.records import Geometry
from subpixel.ops.sample.cpu.squares.elastic import channels_of, launcher
from subpixel.ops.sample.record import WARP

_CHANNELS = 4  # the most of a picture
_BYTES = 1 << 26  # far below those from which offsets need 64 bits
_MATRIX_STRIDES = (0, 24, 8)


class ForPictures:
    """Stands in for the adapter of NumPy or PyTorch, and leaves to it what the launches here cannot do."""

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def run(self, call: Call) -> Array:
        result = _warped(self._adapter, call)
        return self._adapter.run(call._replace(framework=self._adapter)) if result is None else result


for_pictures = functools.cache(ForPictures)


def _warped(adapter: Any, call: Call) -> Array | None:
    """Return the result of a call on plain arrays that needs no gradient, or else None."""
    (input, _, matrix), options = call.arrays, call.options
    arrays = [array for array in (input, matrix) if array is not None]
    if any(type(x) not in shortcut.ADAPTERS or getattr(x, "requires_grad", False) for x in arrays):
        return None
    if journal.pages or settings.choice.backend not in ("auto", "cpu") or not adapter.describe(arrays):
        return None
    pixels = adapter.plain_values(input)
    if pixels is None or options.is_filtered or min(options.size) < 2:
        return None
    entries = np.reshape(options.numbers, (1, -1, 3)) if matrix is None else adapter.plain_values(matrix)
    if not (entries.dtype.kind in "fiu" and memory.address(entries) and memory.address(pixels)):
        return None
    entries = np.array(entries, np.float64, order="C")
    layout = entries.shape[1:], entries.strides[1:], entries.dtype
    if found := launcher(call, pixels.dtype, layout, pixels.shape, pixels.strides):
        program, lengths, shape = found
        result = adapter.empty_like(input, shape)
        program.run([*map(adapter.address, (result, input)), *lengths, memory.address(entries)], options)
        return result

    image, channels = _as_planes(pixels, call.nhwc), channels_of(call, pixels.shape)
    shape = (*options.size, *channels) if call.nhwc else (*channels, *options.size)
    if not _is_picture(image, call.nhwc) or math.prod(shape) * pixels.itemsize > _BYTES:
        return None
    result = adapter.empty_like(input, shape)
    out = _as_planes(adapter.plain_values(result), call.nhwc)
    if not (entries[0, 0, 1] or entries[0, 1, 0]) and separable_plan.pays(out, image, options):
        return None
    samples = out.reshape(*out.shape[:2], -1)
    is_precise = options.places_in_float64(image.shape[2:], image.itemsize, image.dtype.kind in "biu", 8)
    form = image.dtype, image.shape[1], call.nhwc, entries.shape, is_precise
    key = _Picture, options.mode, options.border, options.like, *form
    picture = cache.get(key) or cache.put(key, _Picture(samples, image, entries, options))
    picture.run(samples, image, entries, options)
    return result


def _as_planes(pixels: np.ndarray, nhwc: bool) -> np.ndarray:
    return pixels[None, None] if pixels.ndim == 2 else (pixels.transpose(2, 0, 1) if nhwc else pixels)[None]


def _is_picture(image: np.ndarray, nhwc: bool) -> bool:
    """Say whether it has few channels, and the layout of a contiguous picture or of a crop of one."""
    (_, channels, height, width), (_, channel, row, pixel), size = image.shape, image.strides, image.itemsize
    if nhwc:
        is_laid_out = pixel == channels * size and (channels == 1 or channel == size)
    else:
        is_laid_out = pixel == size and (channels == 1 or channel >= height * row)
    return (
        is_laid_out
        and 0 < channels <= _CHANNELS
        and min(height, width) > 1
        and width * pixel <= row <= _BYTES // height
        and image.dtype.kind in "biuf"
        and image.dtype.isnative
    )


class _Picture(plan.Planner):
    """Plans the gathering of one picture, and keeps the launch's records for others of its kind."""

    def __init__(self, samples: np.ndarray, image: np.ndarray, matrix: np.ndarray, options: Sampler) -> None:
        problem = plan.Problem(
            "gather", WARP.without_numbers(options), is_matrix=True, items=1, neighbours=True
        )
        super().__init__(problem, Program(), plan.Arrays(image, samples, matrix))
        self.read()
        self.arrays = plan.Arrays(*[np.empty(0)] * 3)  # A cache must not keep a user's picture alive.
        self.rows = functools.lru_cache(2048)(self._rows)
        self.fills = functools.lru_cache(16)(self._fills)

    def is_dense_work(self, image: np.ndarray) -> bool:
        return False

    def interleaved(self, image: np.ndarray) -> np.ndarray:
        return image

    def geometry(self, steps: Sequence[int], overrun: int) -> Geometry:
        self.overrun = overrun
        return super().geometry(steps, overrun)

    def launch(
        self, name: str, tasks: int, arguments: Sequence[Any], stored: np.dtype, steps: Sequence[int]
    ) -> None:
        self.records, self.compiled = arguments, self.traits(stored, steps)

    def _rows(self, n: int, is_last: bool) -> tuple[taps.AxisRule, Sequence[float]]:
        """Return an axis's rule, and its ``Numbers`` without the slack."""
        (axis,) = taps.axes(self.options._replace(orders=(0,)), [n])
        return axis, self.numbers(axis, n - self.overrun * is_last)[:-1]

    def _fills(self, fill: str, *fills: float) -> np.ndarray:
        """The fill is in hexadecimal, which tells −0.0 from 0.0."""
        return self.constants_of(self.options._replace(fill=float.fromhex(fill), origin=fills))

    def run(self, out: np.ndarray, image: np.ndarray, matrix: np.ndarray, options: Sampler) -> None:
        (geometry, pixels, samples, buffers), size, steps = self.records, image.shape[2:], image.strides[2:]
        rows = self.rows(size[0], False), self.rows(size[1], True)
        slack, count = options.slack(size), out.shape[2]
        numbers = np.array([(*row, slack) for _, row in rows], np.float64)
        counts = np.array(plan.counts([axis for axis, _ in rows], steps, size, options), np.int64)
        constants = self.fills(options.fill.hex(), *options.origin)
        geometry = geometry._replace(
            numbers=memory.address(numbers),
            counts=memory.address(counts),
            constants=memory.address(constants),
            positions=View(memory.address(matrix), geometry.positions.mover, *_MATRIX_STRIDES),
            below=self.below(steps),
        )
        pixels = pixels._replace(address=memory.address(image), channel_step=image.strides[1])
        samples = samples._replace(
            array=View(memory.address(out), samples.array.mover, *out.strides),
            length=count,
            tiles=plan.task_length(1, count) // samples.tile,
        )
        launch = work.prepare(
            f"{__package__}.kernels:gather",
            self.real,
            self.tasks(samples),
            (geometry, pixels, samples, buffers),
            workers=views.workers(threads.count(), self.effort(image, count)),
            private=self.own.size,
            traits=self.compiled,
        )
        work.run(launch)
