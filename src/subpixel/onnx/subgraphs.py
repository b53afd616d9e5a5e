"""How a node is wired to its subgraphs."""

from collections.abc import Iterator
from typing import NamedTuple

from subpixel.onnx.nodes import Node


class _Wiring(NamedTuple):
    fed: list[str]  # the node's inputs that go to the body
    carried: int = 0  # how many of those, from the first, each trip gives to the next
    own_inputs: int = 0  # what the body takes before them: the trip's number, and the condition
    own_outputs: int = 0  # what it gives before the node's outputs: the condition


def _wiring(node: Node) -> _Wiring:
    if node.operator == "Loop":
        return _Wiring(node.inputs[2:], len(node.inputs) - 2, 2, 1)
    if node.operator == "Scan":
        fed = node.inputs[node.attributes["opset"] < 9 :]
        return _Wiring(fed, len(fed) - node.attributes["num_scan_inputs"])
    return _Wiring([] if node.operator == "If" else node.inputs)


def misfits(node: Node, outputs: int) -> Iterator[str]:
    """Describe each way in which a node contradicts its subgraphs. ``outputs`` counts omitted ones too."""
    fed, carried, own_inputs, own_outputs = _wiring(node)
    if "" in fed or (node.operator == "If" and not node.inputs[0]):
        yield "omits an input that is required"
    if node.operator == "Scan" and not 0 <= carried < len(fed):
        yield f"has num_scan_inputs={node.attributes['num_scan_inputs']} and {len(fed)} inputs"
    if outputs < carried:
        yield f"carries {carried} values, but has {outputs} outputs"
    for key, graph in node.graphs.items():
        found = len(graph.inputs), len(graph.outputs)
        wanted = own_inputs + len(fed), own_outputs + outputs
        if found != wanted:
            yield "needs its {} to have {} inputs and {} outputs, not {} and {}".format(key, *wanted, *found)
    for key, entries in node.attributes.items():
        if key.endswith(("axes", "directions")):
            count = outputs - carried if "output" in key else len(fed) - carried
            if len(entries) != count or (key.endswith("directions") and not {0, 1}.issuperset(entries)):
                yield f"has {key}={entries} for {count} tensors"


def walk(nodes: list[Node]) -> Iterator[Node]:
    """Yield the nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in node.graphs.values():
            yield from walk(graph.nodes)


def linked(nodes: list[Node]) -> Iterator[Node]:
    """Flatten the subgraphs into one data flow, with an Identity for each way into, around and out of one."""

    def links(sources: list[str], targets: list[str]) -> Iterator[Node]:
        return (Node("Identity", b, [a], [b], {}) for a, b in zip(sources, targets, strict=False) if b)

    for node in nodes:
        if not node.graphs:
            yield node
        for graph in node.graphs.values():
            fed, carried, own_inputs, own_outputs = _wiring(node)
            inputs, outputs = graph.inputs[own_inputs:], graph.outputs[own_outputs:]
            yield from links(fed, inputs)
            yield from linked(graph.nodes)
            yield from links(outputs[:carried], inputs)
            yield from links(fed[:carried], node.outputs)  # after no trips
            yield from links(outputs, node.outputs)
