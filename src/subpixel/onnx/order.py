"""The order in which a graph's nodes run, and which of them are needed."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from onnx import NodeProto


def in_order(nodes: Sequence[NodeProto], given: Collection[str]) -> list[NodeProto]:
    """Each node after those that it reads. A node moves only if it must, and cycles come last."""
    unmade = {name for node in nodes for name in node.output}.difference(given)
    waiting, lacks, ordered = defaultdict(list), [], []
    for index, node in enumerate(nodes):
        lacks.append(unmade.intersection(_reads(node)))
        for name in lacks[index]:
            waiting[name].append(index)
        ready = [] if lacks[index] else [index]
        for first in ready:  # it grows
            ordered.append(nodes[first])
            for name in nodes[first].output:
                unmade.discard(name)
                for reader in waiting.pop(name, ()):
                    lacks[reader].remove(name)
                    if not lacks[reader]:
                        ready.append(reader)
    return ordered + [node for node, names in zip(nodes, lacks, strict=True) if names]


def needed(nodes: Sequence[NodeProto], outputs: Collection[str]) -> list[NodeProto]:
    """Those of the ordered ``nodes`` that ``outputs`` depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(_reads(node))
    return kept[::-1]


def _reads(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
