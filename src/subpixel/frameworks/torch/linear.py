"""Derivatives of any order for resize and RoI Align: a linear map and its adjoint, each the
derivative of the other. Neither keeps the input alive unless the boxes need a gradient.

The backward operator takes the forward's settings, then the input's size and layout.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.frameworks.torch.internals import varies
from subpixel.frameworks.torch.multilinear import Slots, total
from subpixel.geometry.layout import is_channels_last
from subpixel.geometry.options import Resize

_EXTRAPOLATION = Resize._fields.index("extrapolation_value")


class ResizeRules:
    count = 1

    def __init__(self, forward: Any, backward: Any, transposed: bool) -> None:
        self._forward, self._backward, self._transposed = forward, backward, transposed

    def save(self, tensors: Slots, settings: Sequence[Any]) -> tuple[Slots, Any]:
        if not self._transposed:
            settings = (*settings, list(tensors[0].shape), is_channels_last(tensors[0].stride()))
        return tensors[1:], settings

    def apply(self, transposed: bool, tensor: Tensor, constants: Slots, state: Sequence[Any]) -> Tensor:
        if transposed:
            return self._backward(tensor, *constants, *state)
        return self._forward(tensor, *constants, *self.linear_part(state[:-2]))

    def linear_part(self, settings: Sequence[Any]) -> Sequence[Any]:
        return *settings[:_EXTRAPOLATION], 0.0, *settings[_EXTRAPOLATION + 1 :]

    def vjp(self, saved: Slots, state: Any, grads: Slots, wanted: Sequence[bool]) -> Slots:
        return [self.apply(not self._transposed, grads[0], saved, state) if wanted[0] else None]

    def jvp(self, saved: Slots, state: Any, tangents: Slots) -> Slots:
        return [None if tangents[0] is None else self.apply(self._transposed, tangents[0], saved, state)]


class RoIAlignRules(ResizeRules):
    """The tensors are (input or gradient, boxes, jet, selector).

    On each axis the samples' weights are piecewise linear in the box's two corners. A *jet* of shape
    (K, 2, 3) makes the kernels use, for y and for x, a combination of those weights and their two
    slopes. So a step of the boxes is one more call an axis, and a slope dotted with the incoming
    gradient is a forward call and a sum.
    """

    count = 4

    def save(self, tensors: Slots, settings: Sequence[Any]) -> tuple[Slots, Any]:
        constants, state = super().save(tensors, settings)
        moves = any(tensor is not None and varies(tensor) for tensor in tensors[1:3])
        return (*constants, tensors[0] if moves else None), state

    def linear_part(self, settings: Sequence[Any]) -> Sequence[Any]:
        return settings

    def vjp(self, saved: Slots, state: Any, grads: Slots, wanted: Sequence[bool]) -> Slots:
        boxes, jet, selector, operand = saved
        found = [*super().vjp(saved[:3], state, grads, wanted), None, None]
        if not (wanted[1] or wanted[2]):
            return found
        image, pooled = (grads[0], operand) if self._transposed else (operand, grads[0])
        image = image.to(torch.promote_types(image.dtype, boxes.dtype))
        units = torch.eye(3, dtype=boxes.dtype, device=boxes.device).expand(boxes.shape[0], 3, 3)
        jet = _plain_jet(boxes) if jet is None else jet

        def dot(axis: int, term: int) -> Tensor:
            constants = boxes, _replaced(jet, axis, units[:, term]), selector
            return (self.apply(False, image, constants, state) * pooled).sum((1, 2, 3))

        (y1, y2), (x1, x2) = ((dot(axis, 1), dot(axis, 2)) for axis in (0, 1))
        if wanted[1]:
            y, x = jet[:, 0, 0], jet[:, 1, 0]
            found[1] = torch.stack([torch.zeros_like(x1), x * x1, y * y1, x * x2, y * y2], 1)
        if wanted[2]:
            found[2] = torch.stack([dot(0, 0), y1, y2, dot(1, 0), x1, x2], 1).reshape(jet.shape)
        return found

    def jvp(self, saved: Slots, state: Any, tangents: Slots) -> Slots:
        boxes, jet, selector, operand = saved
        terms = list(super().jvp(saved[:3], state, tangents))
        step, jet_step = tangents[1:3]
        if step is None and jet_step is None:
            return terms
        jet = _plain_jet(boxes) if jet is None else jet
        for axis, low, high in ((0, 2, 4), (1, 1, 3)):
            moved = None if jet_step is None else jet_step[:, axis]
            if step is not None:
                slopes = torch.stack([torch.zeros_like(step[:, 0]), step[:, low], step[:, high]], 1)
                moved = total([moved, slopes * jet[:, axis, :1]])
            constants = boxes, _replaced(jet, axis, moved), selector
            terms.append(self.apply(self._transposed, operand, constants, state))
        return [total(terms)]


def _plain_jet(boxes: Tensor) -> Tensor:
    return torch.eye(1, 3, dtype=boxes.dtype, device=boxes.device).expand(boxes.shape[0], 2, 3)


def _replaced(jet: Tensor, axis: int, terms: Any) -> Tensor:
    return torch.stack([jet[:, 0], terms] if axis else [terms, jet[:, 1]], 1)
