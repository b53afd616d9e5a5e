"""Both passes as steps around the kernels of ``warp``, for the CPU and for a GPU.

The sum is the gradient of ``warp`` for its image, and its own gradient is ``warp``. The steps between them
are written in what NumPy and PyTorch have in common.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Protocol

from subpixel.core.program import assign
from subpixel.core.record import Array, Shape
from subpixel.core.taps import Sampler
from subpixel.ops.forward_warp.record import ForwardWarp
from subpixel.reference.arrays import DType


class _Dropping(Sampler):
    @property
    def drops_nan(self) -> bool:
        return True


class Engine(Protocol):
    """Adds steps to one backend's program."""

    real: DType  # the dtype to compute in
    library: ModuleType  # of the arrays that a step gets

    def scratch(self, shape: Shape, channels_last: bool) -> Array: ...
    def is_channels_last(self, array: Array) -> bool: ...
    def converted(self, array: Array) -> Array: ...
    def write(self, target: Array, source: Array) -> None: ...
    def call(self, function: Callable[..., object], *arguments: object) -> None: ...
    def warp(self, out: Array, image: Array, flow: Array, options: Sampler) -> None: ...
    def warp_backward(
        self, grads: Sequence[Array], grad: Array, image: Array, flow: Array, options: Sampler
    ) -> None: ...


class Passes:
    def __init__(
        self, engine: Engine, input: Array, flow: Array, weight: Array, options: ForwardWarp
    ) -> None:
        self.engine, self.flow, self.is_mean = engine, flow, options.reduce == "mean"
        self.sampler = _Dropping("warp", tuple(input.shape[2:]), orders=tuple(options.orders))
        self.is_plain, self.channels_last = (
            weight is None and not self.is_mean,
            engine.is_channels_last(input),
        )
        self.input = input if self.is_plain else self._reals(input)
        self.weight = None if weight is None else self._reals(weight)

    def forward(self, out: Array) -> None:
        if not self.is_mean:
            return self._splat(out, self._values())
        self._splat(sums := self._room(), self._values())
        with self._filled(out) as target:
            self._call(_divide, target, sums[:, :-1], sums[:, -1:])

    def backward(self, grads: Sequence[Array], grad: Array) -> None:
        engine, (d_input, d_flow, d_weight) = self.engine, grads
        values = self._values() if self.is_mean or d_flow is not None else None
        if self.is_mean:
            self._splat(sums := self._room(), values)
            self._call(_turn_into_gradient, sums, self._reals(grad))
            grad = sums
        if d_flow is not None:
            engine.warp_backward((None, d_flow, None), values, grad, self.flow, self.sampler)
        if d_input is None and d_weight is None:
            return
        if self.is_plain:
            return engine.warp(d_input, grad, self.flow, self.sampler)
        engine.warp(d_values := self._room(), grad, self.flow, self.sampler)
        if d_input is not None:
            with self._filled(d_input) as target:
                self._call(_scale, target, d_values[:, : d_input.shape[1]], self.weight)
        if d_weight is not None:
            with self._filled(d_weight) as target:
                self._call(_add_up_products, target, d_values, self.input)

    def _values(self) -> Array:
        """Plan what is splatted. For a mean, the weight is its last channel."""
        if self.is_plain:
            return self.input
        values = self._room()
        self._call(_scale, values[:, : self.input.shape[1]], self.input, self.weight)
        if self.is_mean:
            self.engine.call(assign, values[:, -1:], 1 if self.weight is None else self.weight)
        return values

    def _splat(self, out: Array, values: Array) -> None:
        self.engine.warp_backward((out, None, None), values, out, self.flow, self.sampler)

    def _room(self) -> Array:
        batch, channels, *size = self.input.shape
        return self.engine.scratch((batch, channels + self.is_mean, *size), self.channels_last)

    def _reals(self, array: Array) -> Array:
        return array if array.dtype == self.engine.real else self.engine.converted(array)

    @contextlib.contextmanager
    def _filled(self, target: Array) -> Iterator[Array]:
        if target.dtype == self.engine.real:
            yield target
        else:
            yield (reals := self.engine.scratch(target.shape, True))
            self.engine.write(target, reals)

    def _call(self, function: Callable[..., None], *arrays: Array) -> None:
        self.engine.call(function, self.engine.library, *arrays)


def _scale(xp: ModuleType, target: Array, source: Array, weight: Array) -> None:
    assign(target, source) if weight is None else xp.multiply(source, weight, out=target)


def _divide(xp: ModuleType, target: Array, source: Array, divisor: Array) -> None:
    xp.divide(source, divisor, out=target)
    is_empty = divisor == 0
    xp.copyto(target, 0, where=is_empty) if hasattr(xp, "copyto") else target.masked_fill_(is_empty, 0)


def _turn_into_gradient(xp: ModuleType, sums: Array, grad: Array) -> None:
    """Replace the sums of a mean by their gradient."""
    totals, divisor = sums[:, :-1], sums[:, -1:]
    share = xp.where(divisor == 0, 0.0, grad / divisor)
    _divide(xp, totals, totals, divisor)
    totals *= share
    divisor[:, 0] = -totals.sum(1)
    totals[...] = share


def _add_up_products(xp: ModuleType, target: Array, d_values: Array, input: Array) -> None:
    """Write the gradient of the weight, and spoil that of the values."""
    d_values[:, : input.shape[1]] *= input
    target[:, 0] = d_values.sum(1)
