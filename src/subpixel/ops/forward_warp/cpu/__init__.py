"""Forward warping on the sampler's CPU kernels."""

from collections.abc import Sequence

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.core.record import Array
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.cpu.records import View
from subpixel.ops.forward_warp.cpu.records import Weighting
from subpixel.ops.forward_warp.passes import Passes
from subpixel.ops.forward_warp.record import ForwardWarp
from subpixel.ops.sample import cpu as sampler

_TILE = 8192  # values


def forward(
    program: Program,
    out: np.ndarray,
    input: np.ndarray,
    flow: np.ndarray,
    weight: Array,
    options: ForwardWarp,
) -> None:
    _Passes(program, input, flow, weight, options).forward(out)


def backward(
    program: Program,
    grads: Sequence[Array],
    grad: np.ndarray,
    input: np.ndarray,
    flow: np.ndarray,
    weight: Array,
    options: ForwardWarp,
) -> None:
    _Passes(program, input, flow, weight, options).backward(grads, grad)


class _Passes(Passes):
    def __init__(
        self, program: Program, input: np.ndarray, flow: np.ndarray, weight: Array, options: ForwardWarp
    ) -> None:
        super().__init__(input, flow, weight, options)
        self.program, self.real = program, views.real_type((input, flow, weight))

    def room(self) -> np.ndarray:
        batch, channels, *size = self.input.shape
        return np.moveaxis(self.program.scratch((batch, *size, channels + self.is_mean), self.real), -1, 1)

    def warp(self, out: np.ndarray, image: np.ndarray) -> None:
        sampler.forward(self.program, out, image, self.flow, None, self.sampler)

    def warp_backward(self, grads: Sequence[Array], grad: np.ndarray, image: np.ndarray) -> None:
        sampler.backward(self.program, grads, grad, image, self.flow, None, self.sampler)

    def weigh(self, values: np.ndarray) -> None:
        self._launch("weigh", values, self._view(self.input))

    def split(self, d_input: Array, d_weight: Array, d_values: np.ndarray) -> None:
        self._launch("split", d_values, self._view(self.input), d_input, d_weight)

    def divide(self, out: np.ndarray, sums: np.ndarray) -> None:
        self._launch("divide", sums, self._view(out, True))

    def turn_into_gradient(self, sums: np.ndarray, grad: np.ndarray) -> None:
        self._launch("turn_into_gradient", sums, self._view(grad))

    def _view(self, array: Array, writes: bool = False) -> View:
        return views.view(None if array is None else self.program.flat(array), self.real, writes)

    def _launch(
        self, kernel: str, values: np.ndarray, array: View, d_input: Array = None, d_weight: Array = None
    ) -> None:
        (images, step, pixels), own = self.program.flat(values).shape, work.Private()
        channels, tile, size = self.input.shape[1], max(_TILE // step // 16, 4) * 16, self.real.itemsize
        record = Weighting(
            values=memory.address(values), array=array, weight=self._view(self.weight),
            d_input=self._view(d_input, True), d_weight=self._view(d_weight, True), channels=channels,
            step=step, pixels=pixels, tile=tile, by_channel=own.take(tile * channels * size),
            by_pixel=own.take(tile * size),
        )  # fmt: skip
        name, workers = f"{__name__}.kernels:{kernel}", views.workers(threads.count(), values.size)
        tasks = images * ceil_div(pixels, tile)
        self.program.add(work.prepare(name, self.real, tasks, (record,), workers=workers, private=own.size))
