"""Derivatives of any order for the convolutions and the deformable gathers.

Dot an operator's result with an incoming gradient ``g`` to get a scalar ``S(g, input, ...)``. The
forward operator is the gradient of S for ``g``, and the backward operator is its gradient for the
other slots. So every derivative of either, in either mode, is a product with the Hessian of S,
which is symmetric: one rule, :meth:`Form.hessian_product`, serves all four.

S is linear in every slot but the positions. Along a linear slot, its derivative is S with the
tangent in that slot. Along the positions, it is S with a *jet* for a mask: four coefficients, for
the bilinear sample, its two slopes and its mixed derivative. All higher derivatives of a bilinear
sample are zero, so jets stay at four terms.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Slots = Sequence[Any]  # tensors, or None for what is absent, zero or not wanted
POSITION, MASK = 2, 3  # among (g, input, position, mask, ...)


@dataclass(frozen=True)
class Form:
    """An operator ``forward(*slots, *extra, *settings)`` with its backward operator."""

    forward: Any
    backward: Any
    slots: int  # how many leading tensors the backward operator differentiates
    has_bias: bool = False  # one more tensor follows: the bias, which backward does not take,
    has_constant: bool = False  # or one without a gradient, which it does
    components: Callable[[Tensor], Sequence[Tensor]] | None = None  # splits positions in two

    def gradient(self, point: Slots, rest: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        """The gradient of S at ``point = (g, *slots)``; ``rest`` is the constant and the settings."""
        found: list[Any] = [None] * len(point)
        if wanted[0]:
            found[0] = self.forward(*point[1:], *[None] * self.has_bias, *rest)
        if any(wanted[1:]):
            grads = self.backward(*point, *rest, list(wanted[1:]))
            found[1:] = [grad if want else None for grad, want in zip(grads, wanted[1:], strict=True)]
        return found

    def hessian_product(
        self, point: Slots, rest: Sequence[Any], tangents: Slots, wanted: Sequence[bool]
    ) -> list[Any]:
        """The gradient of S's derivative along ``tangents``."""
        terms, tangents = [], list(tangents)
        if self.components is not None and tangents[POSITION] is not None:
            u, v = (part.to(_wide(part)) for part in self.components(tangents[POSITION]))
            jet = _moved(point[MASK], tangents[MASK], u, v)
            term = self.gradient(_with(point, MASK, jet), rest, wanted)
            if wanted[MASK]:
                term[MASK] = _moved_adjoint(term[MASK], u, v, point[MASK].ndim > u.ndim)
            terms.append(term)
            tangents[POSITION] = tangents[MASK] = None
        for slot, tangent in enumerate(tangents):
            if tangent is not None:
                terms.append(self.gradient(_with(point, slot, tangent), rest, _with(wanted, slot, False)))
        return [total([term[slot] for term in terms]) for slot in range(len(point))]


class ForwardRules:
    def __init__(self, form: Form) -> None:
        self.form, self.count = form, form.slots + form.has_bias + form.has_constant

    def save(self, tensors: Slots, settings: Sequence[Any]) -> tuple[Slots, Any]:
        return tensors[: self.count - self.form.has_bias], settings

    def vjp(self, saved: Slots, settings: Any, grads: Slots, wanted: Sequence[bool]) -> Slots:
        slots, (grad,) = self.form.slots, grads
        point, rest = (grad, *saved[:slots]), (*saved[slots:], *settings)
        found = self.form.gradient(point, rest, (False, *wanted[:slots]))[1:]
        if self.form.has_bias and wanted[slots]:
            found.append(grad.sum((0, 2, 3), dtype=_wide(grad)))
        return found

    def jvp(self, saved: Slots, settings: Any, tangents: Slots) -> Slots:
        slots = self.form.slots
        point, rest = (None, *saved[:slots]), (*saved[slots:], *settings)
        found = self.form.hessian_product(point, rest, (None, *tangents[:slots]), (True, *[False] * slots))[0]
        if self.form.has_bias and tangents[slots] is not None:
            found = total([found, tangents[slots][:, None, None]])
        return [found]


class BackwardRules:
    def __init__(self, form: Form) -> None:
        self.form, self.count = form, 1 + form.slots + form.has_constant

    def save(self, tensors: Slots, settings: Sequence[Any]) -> tuple[Slots, Any]:
        return tensors, settings

    def vjp(self, saved: Slots, settings: Any, grads: Slots, wanted: Sequence[bool]) -> Slots:
        given = [grad if computed else None for grad, computed in zip(grads, settings[-1], strict=True)]
        return self._product(saved, settings, (None, *given), wanted)

    def jvp(self, saved: Slots, settings: Any, tangents: Slots) -> Slots:
        return self._product(saved, settings, tangents, (False, *settings[-1]))[1:]

    def _product(self, saved: Slots, settings: Any, tangents: Slots, wanted: Sequence[bool]) -> Slots:
        size = 1 + self.form.slots
        rest = (*saved[size:], *settings[:-1])
        return self.form.hessian_product(saved[:size], rest, tangents[:size], wanted[:size])


def total(terms: Slots) -> Tensor | None:
    """The sum of the terms that are not None."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _with(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return *items[:index], item, *items[index + 1 :]


def _moved(mask: Tensor | None, mask_tangent: Tensor | None, u: Tensor, v: Tensor) -> Tensor:
    """The jet for a step (u, v) of the positions together with a step of the mask."""
    zero = torch.zeros_like(u)
    if mask is not None and mask.ndim > u.ndim:
        jet = torch.stack([zero, mask[0] * u, mask[0] * v, mask[1] * v + mask[2] * u])
        return jet if mask_tangent is None else jet + mask_tangent
    slopes = (u, v) if mask is None else (mask * u, mask * v)
    return torch.stack([zero if mask_tangent is None else mask_tangent, *slopes, zero])


def _moved_adjoint(grad: Tensor, u: Tensor, v: Tensor, mask_is_jet: bool) -> Tensor:
    """The mask's gradient, from that of the jet which :func:`_moved` made of it."""
    first = grad[1] * u + grad[2] * v
    return torch.stack([first, grad[3] * v, grad[3] * u, torch.zeros_like(first)]) if mask_is_jet else first
