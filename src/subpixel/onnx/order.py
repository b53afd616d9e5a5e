"""The order in which a graph's nodes run, and which of them are needed."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

from onnx import GraphProto, NodeProto

MAX_DEPTH = 24  # of subgraphs. Protocol Buffers reads about 30
TOO_DEEP = f"the model nests subgraphs more than {MAX_DEPTH} deep"


def in_order(nodes: Sequence[NodeProto], given: Collection[str]) -> list[NodeProto]:
    """Sort each node after those that it reads. A node moves only if it must, and cycles come last."""
    unmade = {name for node in nodes for name in node.output}.difference(given)
    waiting, lacks, ordered = defaultdict(list), [], []
    for index, node in enumerate(nodes):
        lacks.append(unmade.intersection(reads(node)))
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


def needed(graph: GraphProto, outputs: Collection[str]) -> list[NodeProto]:
    """Return the nodes that ``outputs`` depend on, in order."""
    wanted, kept = set(outputs), []
    for node in reversed(in_order(graph.node, given_to(graph))):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(reads(node))
    return kept[::-1]


def reads(node: NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and what its subgraphs read from outside themselves."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = set(defined(graph))
        inside = (name for inner in graph.node for name in reads(inner))
        yield from (name for name in (*inside, *(value.name for value in graph.output)) if name not in own)


def given_to(graph: GraphProto) -> list[str]:
    """Return the names that a graph has before any node runs."""
    stored = [*(t.name for t in graph.initializer), *(t.values.name for t in graph.sparse_initializer)]
    return [*inputs_of(graph), *stored]


def inputs_of(graph: GraphProto) -> list[str]:
    """Return the inputs that have no stored value."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name not in stored]


def defined(graph: GraphProto) -> list[str]:
    """Return every name that a graph defines: its inputs, stored tensors and the outputs of its nodes."""
    return [*given_to(graph), *(name for node in graph.node for name in node.output if name)]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
    """Yield the nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            if depth == MAX_DEPTH:
                raise ValueError(f"{TOO_DEEP}, at node {label(node)!r}")
            yield from nested(graph.node, depth + 1)


def label(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")


def check_reads(graph: GraphProto, nodes: list[NodeProto], outputs: list[str], outer: Container[str]) -> None:
    """Raise unless each of the ordered ``nodes`` finds what it reads, in ``graph`` or in an ``outer`` one."""
    own, known = set(defined(graph)), set(given_to(graph))
    for node in nodes:
        if absent := [name for name in reads(node) if name not in own and name not in outer]:
            raise malformed(f"no earlier node gives {absent} to node {label(node)!r}, nor any later one")
        if missing := [name for name in reads(node) if name in own and name not in known]:
            raise malformed(f"node {label(node)!r} reads {missing} from a cycle")
        known.update(node.output)
    if missing := [name for name in outputs if name not in own and name not in outer]:
        raise malformed(f"no node gives the outputs {missing} of graph {graph.name!r}")


def malformed(fault: str) -> ValueError:
    return ValueError(f"the model is malformed: {fault}")
