"""What a file says about which of its tensors were learned.

ONNX's ``training_info`` names the tensors that a step updates. PyTorch's default exporter writes the kind of
each stored tensor, from which tensors its optimizer computed one, and which call each node came from.
Its TorchScript exporter tells only what is in no ``state_dict``. Other exporters write nothing of the kind.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from subpixel.onnx.order import defined

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_SOURCES = "pkg.onnxscript.optimizer.folded_from"
_CALL = "pkg.torch.onnx.fx_node"
_DYNAMO_IR = 10  # the TorchScript exporter writes earlier versions of the format


def read_marks(model: ModelProto) -> dict[str, bool]:
    """Map each tensor of the main graph that the file marks to whether it is a parameter."""
    graph = model.graph
    if updated := {binding.key for info in model.training_info for binding in info.update_binding}:
        return {name: name in updated for name in defined(graph)}
    kinds, sources = _kinds(graph), _sources(graph)
    if not kinds and model.producer_name == "pytorch" and model.ir_version < _DYNAMO_IR and graph.initializer:
        # The module's state became the initializers. A frozen module has none, and weights in Constant nodes.
        return {name: False for node in graph.node if node.op_type == "Constant" for name in node.output}
    marks = {name: any(kinds.get(part) for part in parts) for name, parts in sources.items() if kinds}
    marks.update(kinds)
    return {tensor.name: marks[tensor.name] for tensor in graph.initializer if tensor.name in marks}


class Borrowing(NamedTuple):
    """A node reads a parameter in place of another tensor, as the exporter stores equal tensors once."""

    reader: str  # the node's first output
    parameter: str
    owners: tuple[str, ...]  # the parameters of the call that the node came from
    lost: str | None  # the one of those that it stands for, if the file holds that in no other form


def borrowings(graph: GraphProto, marks: dict[str, bool]) -> Iterator[Borrowing]:
    """Yield the reads of parameters that the exported program did not make."""
    targets = {argument: target for argument, kind, target in _signature(graph) if kind == "PARAMETER"}
    sources, stored = _sources(graph), {tensor.name for tensor in graph.initializer}
    held = stored.union(*(sources.get(name, ()) for name in stored))
    known = {*defined(graph), *(argument for argument, _, _ in _signature(graph))}
    readers = Counter(name for node in graph.node for name in set(node.input))
    for node in graph.node:
        if not targets or not (call := _notes(node).get(_CALL)):
            continue
        arguments = re.findall(r"%(\w+)", call)[1:]
        # An argument that the optimizer removed may be a view of the parameter.
        removed = [name for name in arguments if name not in known and not name.startswith("scalar_tensor")]
        if len(removed) > len(set(node.input).difference(stored, arguments, [""])):
            continue
        owners = tuple(targets[name] for name in arguments if name in targets)
        for name in dict.fromkeys(node.input):
            is_own = name in arguments or not {name, *sources.get(name, ())}.isdisjoint(owners)
            if marks.get(name) and readers[name] > 1 and not is_own:
                lost = [owner for owner in reversed(owners) if owner not in held]
                alike = [owner for owner in lost if owner.rpartition(".")[2] == name.rpartition(".")[2]]
                yield Borrowing(node.output[0], name, owners, next(iter(alike + lost), None))


def _notes(owner: GraphProto | NodeProto | TensorProto | ValueInfoProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in owner.metadata_props}


def _noted(graph: GraphProto, key: str) -> dict[str, str]:
    """Map the name of each tensor that has metadata under ``key`` to that metadata."""
    notes = ((value.name, _notes(value)) for value in (*graph.initializer, *graph.input, *graph.value_info))
    return {name: entries[key] for name, entries in notes if key in entries}


def _signature(graph: GraphProto) -> list[tuple[str, str, str]]:
    """List the argument, kind and name of each tensor that the exported program stored."""
    pattern = r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'"
    return re.findall(pattern, _notes(graph).get(_SIGNATURE, ""), re.MULTILINE)


def _kinds(graph: GraphProto) -> dict[str, bool]:
    kinds = {name: kind for _, kind, name in _signature(graph)} | _noted(graph, _KIND)
    return {name: kind == "PARAMETER" for name, kind in kinds.items() if kind != "USER_INPUT"}


def _sources(graph: GraphProto) -> dict[str, list[str]]:
    return {name: re.findall(r"'([^']*)'", listed) for name, listed in _noted(graph, _SOURCES).items()}
