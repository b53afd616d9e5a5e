"""Compare reverse mode with a method that gives Jacobian columns, and find the entry at fault.

A random projection of the Jacobian is cheap and sees every entry. Entries are only computed one by
one for a pair of argument and result whose projections disagree.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from subpixel.testing.comparison import Difference, Tolerance, unravel, worst
from subpixel.testing.subject import Subject, Tensors, floats, probes, pull_back

BLOCK = 1024  # a longer side of a Jacobian is first halved down to this, towards the larger error

Slopes = Callable[[str, Tensor], Tensors]
"""From an argument's name and a direction to each result's derivative along it."""


class Fault(NamedTuple):
    argument: str
    position: int  # in the flattened argument
    result: str
    result_index: tuple[int, ...]
    difference: Difference


def quotients(subject: Subject, low: float, high: float) -> Slopes:
    """Make a function that takes finite differences between the steps ``low`` and ``high``."""

    def along(name: str, direction: Tensor) -> Tensors:
        before, after = (floats(subject({name: subject.values[name] + t * direction})) for t in (low, high))
        return {key: (after[key] - before[key]).detach() / (high - low) for key in after}

    return along


def tangents(subject: Subject, name: str, direction: Tensor) -> dict[str, Tensor | None]:
    """Differentiate along ``direction`` in forward mode. A result that carries no tangent gets None."""
    with forward_ad.dual_level():
        # A backward pass differentiates for its arguments, and must not detach the dual to do so.
        primal = subject.values[name].clone().requires_grad_(subject.order > 0)
        results = floats(subject({name: forward_ad.make_dual(primal, direction)}))
        return {key: forward_ad.unpack_dual(result).tangent for key, result in results.items()}


def one_hot(like: Tensor, position: int) -> Tensor:
    return _only(torch.ones_like(like), range(position, position + 1))


def find_fault(subject: Subject, slopes: Slopes, tolerance: Tolerance) -> Fault | None:
    """Return the worst entry of the first block where reverse mode and ``slopes`` disagree."""
    leaves = subject.leaves(subject.variables)
    results = floats(subject(leaves))
    directions = probes(leaves)
    along = {name: slopes(name, direction) for name, direction in directions.items()}
    for result, weights in probes(results, len(leaves)).items():
        for argument, gradient in pull_back(results, {result: weights}, leaves).items():
            block = _Block(slopes, results, leaves, argument, result, directions[argument], weights)
            gap = _gap(gradient * block.direction, weights * along[argument][result])
            if gap > tolerance.atol / 4 and (fault := block.worst_entry(tolerance)).difference.failed:
                return fault
    return None


class _Block(NamedTuple):
    """The Jacobian of one result for one argument."""

    slopes: Slopes
    results: Tensors
    leaves: Tensors
    argument: str
    result: str
    direction: Tensor
    weights: Tensor

    def reverse(self, weights: Tensor) -> Tensor:
        leaf = {self.argument: self.leaves[self.argument]}
        return pull_back(self.results, {self.result: weights}, leaf)[self.argument]

    def forward(self, direction: Tensor) -> Tensor:
        return self.slopes(self.argument, direction)[self.result]

    def gap(self, rows: range, columns: range) -> float:
        weights, direction = _only(self.weights, rows), _only(self.direction, columns)
        return _gap(self.reverse(weights) * direction, weights * self.forward(direction))

    def worst_entry(self, tolerance: Tolerance) -> Fault:
        rows, columns = range(self.weights.numel()), range(self.direction.numel())
        while len(columns) > BLOCK:
            columns = max(_halves(columns), key=lambda half: self.gap(rows, half))
        while len(rows) > BLOCK:
            rows = max(_halves(rows), key=lambda half: self.gap(half, columns))
        by_rows = torch.stack([_part(self.reverse(one_hot(self.weights, i)), columns) for i in rows])
        by_columns = torch.stack([_part(self.forward(one_hot(self.direction, j)), rows) for j in columns], 1)
        difference = worst(by_rows, by_columns, tolerance)
        i, j = difference.at
        return Fault(self.argument, columns[j], self.result, unravel(rows[i], self.weights), difference)


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first.detach().sum() - second.detach().sum()).abs().nan_to_num(torch.inf))


def _halves(span: range) -> tuple[range, range]:
    return span[: len(span) // 2], span[len(span) // 2 :]


def _part(tensor: Tensor, span: range) -> Tensor:
    return tensor.detach().reshape(-1)[span.start : span.stop].clone()


def _only(tensor: Tensor, span: range) -> Tensor:
    """Copy ``tensor`` with zeros outside a span of its flattened elements."""
    kept = tensor.new_zeros(tensor.numel())
    kept[span.start : span.stop] = _part(tensor, span)
    return kept.view(tensor.shape)
