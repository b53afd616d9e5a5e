"""Both passes as steps around the kernels of ``warp``, for the CPU and for a GPU.

The sum is the gradient of ``warp`` for its image, and its own gradient is ``warp``. What is splatted is the
input times the weight, which for a mean has the weight itself as one more channel.
"""

import abc
from collections.abc import Sequence

from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.ops.forward_warp.record import ForwardWarp


class _Dropping(Sampler):
    @property
    def drops_nan(self) -> bool:
        return True


class Passes(abc.ABC):
    """A subclass for each backend adds the steps to its program."""

    def __init__(self, input: Array, flow: Array, weight: Array, options: ForwardWarp) -> None:
        self.input, self.flow, self.weight, self.is_mean = input, flow, weight, options.reduce == "mean"
        self.sampler: Sampler = _Dropping("warp", tuple(input.shape[2:]), orders=tuple(options.orders))
        self.is_plain = weight is None and not self.is_mean

    def forward(self, out: Array) -> None:
        sums = self.room() if self.is_mean else out
        self.warp_backward((sums, None, None), self._values(), sums)
        if self.is_mean:
            self.divide(out, sums)

    def backward(self, grads: Sequence[Array], grad: Array) -> None:
        d_input, d_flow, d_weight = grads
        values = self._values() if self.is_mean or d_flow is not None else None
        if self.is_mean:
            sums = self.room()
            self.warp_backward((sums, None, None), values, sums)
            self.turn_into_gradient(sums, grad)
            grad = sums
        if d_flow is not None:
            self.warp_backward((None, d_flow, None), values, grad)
        if d_input is not None and self.is_plain:
            self.warp(d_input, grad)
        elif d_input is not None or d_weight is not None:
            self.warp(d_values := self.room() if values is None else values, grad)
            self.split(d_input, d_weight, d_values)

    def _values(self) -> Array:
        if self.is_plain:
            return self.input
        self.weigh(values := self.room())
        return values

    @abc.abstractmethod
    def room(self) -> Array:
        """Return scratch memory for what is splatted, in the type that sums run in."""

    @abc.abstractmethod
    def warp(self, out: Array, image: Array) -> None: ...

    @abc.abstractmethod
    def warp_backward(self, grads: Sequence[Array], grad: Array, image: Array) -> None: ...

    @abc.abstractmethod
    def weigh(self, values: Array) -> None:
        """Write what is splatted."""

    @abc.abstractmethod
    def split(self, d_input: Array, d_weight: Array, d_values: Array) -> None:
        """Write the gradients of :meth:`weigh` that are not None. This may spoil ``d_values``."""

    @abc.abstractmethod
    def divide(self, out: Array, sums: Array) -> None:
        """Write the mean. This may spoil the sums."""

    @abc.abstractmethod
    def turn_into_gradient(self, sums: Array, grad: Array) -> None:
        """Replace the sums by their gradient, given that of their mean."""
