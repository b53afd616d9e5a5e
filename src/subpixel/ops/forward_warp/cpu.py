"""Forward warping on the sampler's CPU kernels."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from subpixel.core.layout import is_channels_last
from subpixel.core.record import Array, Shape
from subpixel.core.taps import Sampler
from subpixel.cpu import memory, threads, views
from subpixel.cpu.program import Program
from subpixel.ops.forward_warp.passes import Passes
from subpixel.ops.forward_warp.record import ForwardWarp
from subpixel.ops.sample import cpu as sampler


def forward(
    program: Program,
    out: np.ndarray,
    input: np.ndarray,
    flow: np.ndarray,
    weight: Array,
    options: ForwardWarp,
) -> None:
    Passes(_Engine(program, input, flow, weight), input, flow, weight, options).forward(out)


def backward(
    program: Program,
    grads: Sequence[Array],
    grad: np.ndarray,
    input: np.ndarray,
    flow: np.ndarray,
    weight: Array,
    options: ForwardWarp,
) -> None:
    Passes(_Engine(program, input, flow, weight), input, flow, weight, options).backward(grads, grad)


class _Engine:
    library: ModuleType = np

    def __init__(self, program: Program, *operands: Array) -> None:
        self.program, self.real = program, views.real_type(operands)

    def scratch(self, shape: Shape, channels_last: bool) -> np.ndarray:
        if not channels_last:
            return self.program.scratch(shape, self.real)
        return np.moveaxis(self.program.scratch((shape[0], *shape[2:], shape[1]), self.real), -1, 1)

    def is_channels_last(self, array: np.ndarray) -> bool:
        return is_channels_last(array.strides) or array.dtype != self.real  # as it is once converted

    def converted(self, array: np.ndarray) -> np.ndarray:
        self._copy(array, reals := self.scratch(array.shape, True), False)
        return reals

    def write(self, target: np.ndarray, source: np.ndarray) -> None:
        self._copy(target, source, True)

    def _copy(self, array: np.ndarray, reals: np.ndarray, writes: bool) -> None:
        flat = self.program.flat(array)
        self.program.add(views.copying(flat, memory.address(reals), self.real, threads.count(), writes))

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        @functools.wraps(function)
        def quietly(*real_arguments: object) -> None:
            with np.errstate(all="ignore"):
                function(*real_arguments)

        self.program.call(quietly, *arguments)

    def warp(self, out: np.ndarray, image: np.ndarray, flow: np.ndarray, options: Sampler) -> None:
        sampler.forward(self.program, out, image, flow, None, options)

    def warp_backward(
        self, grads: Sequence[Array], grad: np.ndarray, image: np.ndarray, flow: np.ndarray, options: Sampler
    ) -> None:
        sampler.backward(self.program, grads, grad, image, flow, None, options)
