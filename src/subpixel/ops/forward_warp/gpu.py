"""Forward warping on the sampler's Triton kernel."""

from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from subpixel.core.layout import is_channels_last
from subpixel.core.record import Array, Shape
from subpixel.core.taps import Sampler
from subpixel.gpu import buffers, program
from subpixel.gpu.copying import copy
from subpixel.ops.forward_warp.passes import Passes
from subpixel.ops.forward_warp.record import ForwardWarp
from subpixel.ops.sample import gpu as sampler


def forward(out: Tensor, input: Tensor, flow: Tensor, weight: Array, options: ForwardWarp) -> None:
    Passes(_Engine(input, flow, weight), input, flow, weight, options).forward(out)


def backward(
    grads: Sequence[Array], grad: Tensor, input: Tensor, flow: Tensor, weight: Array, options: ForwardWarp
) -> None:
    Passes(_Engine(input, flow, weight), input, flow, weight, options).backward(grads, grad)


class _Engine:
    library: ModuleType = torch

    def __init__(self, input: Tensor, *others: Array) -> None:
        self.real = buffers.sum_dtype(buffers.operand_dtype([input], [*others]))

    def scratch(self, shape: Shape, channels_last: bool) -> Tensor:
        if not channels_last:
            return program.scratch(shape, self.real)
        return program.scratch((shape[0], *shape[2:], shape[1]), self.real).movedim(-1, 1)

    def is_channels_last(self, array: Tensor) -> bool:
        return is_channels_last(array.stride())

    def converted(self, array: Tensor) -> Tensor:
        copy(reals := self.scratch(array.shape, self.is_channels_last(array)), array)
        return reals

    def write(self, target: Tensor, source: Tensor) -> None:
        copy(target, source)

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        program.call(function, *arguments)

    def warp(self, out: Tensor, image: Tensor, flow: Tensor, options: Sampler) -> None:
        sampler.forward(out, image, flow, None, options)

    def warp_backward(
        self, grads: Sequence[Array], grad: Tensor, image: Tensor, flow: Tensor, options: Sampler
    ) -> None:
        sampler.backward(grads, grad, image, flow, None, options)
