"""Forward warping on the sampler's Triton kernel, with PyTorch's operations around it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from subpixel.core.layout import is_channels_last
from subpixel.core.record import Array
from subpixel.gpu import buffers, program
from subpixel.ops.forward_warp.passes import Passes
from subpixel.ops.forward_warp.record import ForwardWarp
from subpixel.ops.sample import gpu as sampler


def forward(out: Tensor, input: Tensor, flow: Tensor, weight: Array, options: ForwardWarp) -> None:
    _Passes(input, flow, weight, options).forward(out)


def backward(
    grads: Sequence[Array], grad: Tensor, input: Tensor, flow: Tensor, weight: Array, options: ForwardWarp
) -> None:
    _Passes(input, flow, weight, options).backward(grads, grad)


class _Passes(Passes):
    def room(self) -> Tensor:
        batch, channels, *size = self.input.shape
        real = buffers.sum_dtype(buffers.operand_dtype([self.input], [self.flow, self.weight]))
        if is_channels_last(self.input.stride()):
            return program.scratch((batch, *size, channels + self.is_mean), real).movedim(-1, 1)
        return program.scratch((batch, channels + self.is_mean, *size), real)

    def warp(self, out: Tensor, image: Tensor) -> None:
        sampler.forward(out, image, self.flow, None, self.sampler)

    def warp_backward(self, grads: Sequence[Array], grad: Tensor, image: Tensor) -> None:
        sampler.backward(grads, grad, image, self.flow, None, self.sampler)

    def weigh(self, values: Tensor) -> None:
        program.call(_weigh, values, self.input, self.weight)

    def split(self, d_input: Array, d_weight: Array, d_values: Tensor) -> None:
        program.call(_split, d_input, d_weight, d_values, self.input, self.weight)

    def divide(self, out: Tensor, sums: Tensor) -> None:
        program.call(_divide, out, sums[:, :-1], sums[:, -1:])

    def turn_into_gradient(self, sums: Tensor, grad: Tensor) -> None:
        program.call(_turn_into_gradient, sums[:, :-1], sums[:, -1:], grad)


def _scale(target: Tensor, source: Tensor, weight: Tensor | None, real: torch.dtype) -> None:
    target.copy_(source) if weight is None else torch.mul(source, weight.to(real), out=target)


def _weigh(values: Tensor, input: Tensor, weight: Tensor | None) -> None:
    _scale(values[:, : input.shape[1]], input, weight, values.dtype)
    values[:, input.shape[1] :] = 1 if weight is None else weight


def _split(d_input: Array, d_weight: Array, d_values: Tensor, input: Tensor, weight: Tensor | None) -> None:
    own = d_values[:, : input.shape[1]]
    if d_input is not None:
        _scale(d_input, own, weight, own.dtype)
    if d_weight is not None:
        own.mul_(input)
        d_weight.copy_(d_values.sum(1, keepdim=True))


def _divide(target: Tensor, source: Tensor, divisor: Tensor) -> None:
    torch.div(source, divisor, out=target).masked_fill_(divisor == 0, 0)


def _turn_into_gradient(totals: Tensor, divisor: Tensor, grad: Tensor) -> None:
    _divide(totals, totals, divisor)
    weighted = totals.mul_(grad).sum(1, keepdim=True)
    _divide(totals, grad, divisor)
    _divide(weighted, weighted.neg_(), divisor)
    divisor.copy_(weighted)
