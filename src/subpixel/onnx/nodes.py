"""Nodes and subgraphs, and how they run. They hold only data, so that they pickle."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from subpixel.onnx.converters.control import Body, Declared
from subpixel.onnx.converters.table import CONVERTERS, Role
from subpixel.onnx.sizes import Held, as_tensor, compute


@dataclass
class Node:
    """A checked node."""

    operator: str
    name: str
    inputs: list[str]  # "" is an omitted one
    outputs: list[str]
    attributes: dict[str, Any]
    numbers: dict[int, object] = field(default_factory=dict)  # constant inputs as Python values, by slot

    @property
    def graphs(self) -> dict[str, "Graph"]:
        return {key: value for key, value in self.attributes.items() if isinstance(value, Graph)}

    def reads(self) -> list[str]:
        """Return the inputs that are given, and what the subgraphs capture."""
        captures = (name for graph in self.graphs.values() for name in graph.captures)
        return [*filter(None, self.inputs), *captures]

    def roles(self) -> Iterator[tuple[int, str, Role]]:
        """Yield the slot, name and role of each input that is given."""
        converter = CONVERTERS[self.operator]
        return ((slot, name, converter.role(slot)) for slot, name in enumerate(self.inputs) if name)

    def run(self, values: dict[str, Held], training: bool, device: torch.device) -> None:
        """Read the inputs from ``values``, and add the outputs to it."""
        try:
            results = self._results(values, training, device)
        except Exception as error:
            _note(error, f"in the ONNX {self.operator} node {self.name!r}")
            raise
        for slot, name in enumerate(self.outputs):
            if name:
                values[name] = results[slot]

    def _results(self, values: dict[str, Held], training: bool, device: torch.device) -> Sequence[Held]:
        inputs: list[Any] = [values[name] if name else None for name in self.inputs]
        if not self.numbers and (known := compute(self.operator, inputs, self.attributes)):
            return (known,)
        converter = CONVERTERS[self.operator]
        for slot, _, role in self.roles():
            if role is Role.NUMBERS:
                inputs[slot] = inputs[slot].tolist()
            elif role is not Role.PASSED:
                inputs[slot] = as_tensor(inputs[slot], device)
        for slot, numbers in self.numbers.items():
            inputs[slot] = numbers
        context = {"training": training, "device": device}
        wanted = {key: value for key, value in context.items() if key in converter.parameters}
        bodies = {key: graph.bound(values, training, device) for key, graph in self.graphs.items()}
        results = converter.function(*inputs, **(self.attributes | bodies), **wanted)
        return results if isinstance(results, tuple) else (results,)


@dataclass
class Graph:
    """A branch, or the body of a loop. Its stored tensors are the module's, and it captures them."""

    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]
    declared: list[Declared]
    # The rest follows from the nodes, once they are final.
    captures: list[str] = field(default_factory=list)
    last_reads: list[set[str]] = field(default_factory=list)
    foreign_statistics: set[str] = field(default_factory=set)

    def bound(self, values: dict[str, Held], training: bool, device: torch.device) -> Body:
        captured = {name: values[name] for name in self.captures}
        return Body(functools.partial(self._run, training, device), captured, self.declared)

    def _run(
        self, training: bool, device: torch.device, captured: dict[str, Held], inputs: Sequence[Held]
    ) -> list[Held]:
        values = captured | dict(zip(self.inputs, inputs, strict=True))
        run(self.nodes, self.last_reads, self.foreign_statistics, values, training, device)
        return [values[name] for name in self.outputs]


def settle(nodes: list[Node], outputs: list[str], foreign_statistics: set[str]) -> list[set[str]]:
    """Complete the subgraphs of ``nodes``. Returns, for each node, the tensors that can be freed after it."""
    later, finished = {"", *outputs}, []
    for node in reversed(nodes):
        for graph in node.graphs.values():
            graph.last_reads = settle(graph.nodes, graph.outputs, foreign_statistics)
            graph.foreign_statistics = foreign_statistics
            read = {*graph.outputs, *(name for inner in graph.nodes for name in inner.reads())}
            graph.captures = sorted(read.difference(graph.inputs, *(inner.outputs for inner in graph.nodes)))
        finished.append({*node.reads(), *node.outputs} - later)
        later.update(node.reads())
    return finished[::-1]


def run(
    nodes: list[Node],
    last_reads: list[set[str]],
    foreign_statistics: Collection[str],
    values: dict[str, Any],
    training: bool,
    device: torch.device,
) -> None:
    """Run the nodes in turn, on ``values``."""
    for node, finished in zip(nodes, last_reads, strict=True):
        for name in node.inputs:
            if name in foreign_statistics:
                values[name] = values[name].detach().clone()  # training updates it, and it is not ours
        node.run(values, training, device)
        for name in finished:
            del values[name]


def _note(error: Exception, note: str) -> None:
    if hasattr(error, "add_note"):  # from Python 3.11
        error.add_note(note)
    else:
        error.args = (f"{error}\n{note}",)
