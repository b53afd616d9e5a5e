"""Turns a model's nodes into runnable ones, or raises one error that lists all that is not supported."""

import contextlib
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Error as ProtobufError
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, defs

from subpixel.onnx import order
from subpixel.onnx.converters.control import Declared
from subpixel.onnx.converters.table import CONVERTERS
from subpixel.onnx.functions import STANDARD, opset_of
from subpixel.onnx.names import FreeNames
from subpixel.onnx.nodes import Graph, Node
from subpixel.onnx.reading import DTYPES, read_attribute, type_name, unwrapped
from subpixel.onnx.schemas import Schema, schema_of
from subpixel.onnx.sizes import Sizes
from subpixel.onnx.subgraphs import misfits

_INFERENCE_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ProtobufError,
    RuntimeError,
    ValueError,
)
_HOLDERS: tuple[list[str], ...] = ([], ["sequence"], ["optional"], ["optional", "sequence"])


def check(
    model: onnx.ModelProto, outputs: list[str], path: Path | None
) -> tuple[list[Node], dict[str, TensorProto]]:
    """Return the nodes that ``outputs`` need, in order, and the initializers of every graph.

    A subgraph's tensor is renamed if its name is in use, so that a name means one tensor in the whole model.
    """
    opset, newest = opset_of(model), defs.onnx_opset_version()
    if opset is not None and opset > newest:
        raise NotImplementedError(f"opset {opset} is not supported: the onnx package knows up to {newest}")
    checked = _check(model.graph, opset, outputs, path)
    typed = _with_scan_types(model)  # only now, so that inference sees no malformed subgraph that is needed
    return checked if typed is model else _check(typed.graph, opset, outputs, path)


def _check(
    graph: GraphProto, opset: int | None, outputs: list[str], path: Path | None
) -> tuple[list[Node], dict[str, TensorProto]]:
    names = {name: name for name in order.defined(graph)}
    reader = _Reader(opset, path, FreeNames(names.__contains__))
    protos = order.needed(graph, outputs)
    nodes = reader.nodes(graph, protos, outputs, ChainMap(names), ChainMap())
    if problems := sorted(reader.problems.items()):
        lines = (f"\n  - {what}" + (f" ({n} nodes)" if n > 1 else "") for what, n in problems)
        raise NotImplementedError("the model needs what subpixel does not support:" + "".join(lines))
    order.check_reads(graph, protos, outputs, ())
    return nodes, reader.stored


class _Reader:
    """Reads a graph and those inside it. ``names`` and ``ranks`` have a map for each graph on the way."""

    def __init__(self, opset: int | None, path: Path | None, free: FreeNames) -> None:
        self._opset, self._path, self._free = opset, path, free
        self.problems: Counter[str] = Counter()
        self.stored: dict[str, TensorProto] = {}

    def nodes(
        self,
        graph: GraphProto,
        protos: list[NodeProto],
        outputs: list[str],
        names: ChainMap[str, str],
        ranks: ChainMap[str, int],
    ) -> list[Node]:
        ranks = ranks.new_child(dict.fromkeys(names.maps[0], 0) | _stored_ranks(graph))
        used = {*outputs, *(name for proto in protos for name in order.reads(proto))}
        self.problems.update(_type_problems(graph, used))
        self.stored.update((names[tensor.name], tensor) for tensor in graph.initializer)
        return [node for proto in protos if (node := self._node(proto, names, ranks))]

    def _node(self, proto: NodeProto, names: ChainMap[str, str], ranks: ChainMap[str, int]) -> Node | None:
        opset, schema = self._opset, schema_of(proto, self._opset)
        if schema is None:
            prefix = "" if proto.domain in STANDARD else f"{proto.domain}."
            known = not prefix and proto.op_type in CONVERTERS
            self.problems[f"operator {prefix}{proto.op_type}" + (f" at opset {opset}" if known else "")] += 1
            return None
        node, faults = _parse(proto, schema, opset, ranks, self._path)
        self.problems.update(f"{proto.op_type} with {fault}" for fault in faults)
        node.inputs, node.outputs = ([names.get(n, n) for n in side] for side in (node.inputs, node.outputs))
        graphs = {key: value for key, value in node.attributes.items() if isinstance(value, GraphProto)}
        node.attributes.update((key, self._subgraph(graph, names, ranks)) for key, graph in graphs.items())
        if graphs and not faults:
            if misfit := next(misfits(node, len(proto.output)), None):
                raise order.malformed(f"the {node.operator} node {node.name!r} {misfit}")
            if node.operator == "Loop":
                node.attributes["steady"] = _is_steady(graphs["body"])
        return node

    def _subgraph(self, graph: GraphProto, outer: ChainMap[str, str], ranks: ChainMap[str, int]) -> Graph:
        own, outputs = order.defined(graph), [value.name for value in graph.output]
        if repeated := [name for name, count in Counter(own).items() if count > 1]:
            raise order.malformed(f"graph {graph.name!r} gives {repeated} more than once")
        if "" in own or "" in outputs:
            raise order.malformed(f"an input or output of graph {graph.name!r} has no name")
        names = outer.new_child({name: self._free.like(name) for name in own})
        protos = order.needed(graph, outputs)
        nodes = self.nodes(graph, protos, outputs, names, ranks)
        order.check_reads(graph, protos, outputs, outer)
        inputs, outputs = ([names[name] for name in side] for side in (order.inputs_of(graph), outputs))
        return Graph(nodes, inputs, outputs, [_declared(value.type.tensor_type) for value in graph.output])


def _is_steady(body: GraphProto) -> bool:
    """Say whether a loop's condition depends on nothing that changes from trip to trip."""
    condition, (number, _, *carried) = body.output[0].name, order.inputs_of(body)
    protos = order.needed(body, [condition])
    read = {condition, *(name for proto in protos for name in order.reads(proto))}
    return read.isdisjoint([number, *carried]) and all(p.op_type != "Dropout" for p in order.nested(protos))


def _declared(tensor: onnx.TypeProto.Tensor) -> Declared:
    return DTYPES.get(tensor.elem_type), [max(axis.dim_value, 0) for axis in tensor.shape.dim]


def _with_scan_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Infer any types of scan outputs that the model leaves out: a loop of no trips needs them."""
    for node in order.nested(model.graph.node):
        if node.op_type in ("Loop", "Scan"):
            first = max(len(node.input) - 1, 1) if node.op_type == "Loop" else 0
            scanned = (value for body in order.subgraphs(node) for value in body.output[first:])
            if not all(value.type.tensor_type.HasField("shape") for value in scanned):
                with contextlib.suppress(*_INFERENCE_ERRORS):  # the loop may never need them
                    return onnx.shape_inference.infer_shapes(model)
                break
    return model


def _stored_ranks(graph: onnx.GraphProto) -> dict[str, int]:
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.input, *graph.value_info)}
    ranks.update((tensor.name, len(tensor.dims)) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.output:
            ranks[node.output[0]] = len(node.attribute[0].t.dims)
    return ranks


def _type_problems(graph: onnx.GraphProto, used: set[str]) -> Iterator[str]:
    for value in graph.input:
        holders, inner = unwrapped(value.type)
        kind, code = inner.WhichOneof("value"), inner.tensor_type.elem_type
        if holders not in _HOLDERS:
            yield f"input {value.name!r} of {' of '.join(holders)}"
        elif kind not in (None, "tensor_type"):
            yield f"input {value.name!r} of {kind}"
        elif code and code not in DTYPES:
            yield f"input {value.name!r} of type {type_name(code)}"
    for tensor in graph.initializer:
        if tensor.name in used and tensor.data_type not in DTYPES:
            yield f"initializer {tensor.name!r} of type {type_name(tensor.data_type)}"
    for sparse in graph.sparse_initializer:
        if sparse.values.name in used:
            yield f"sparse initializer {sparse.values.name!r}"


def _parse(
    proto: onnx.NodeProto, schema: Schema, opset: int | None, ranks: Mapping[str, int], path: Path | None
) -> tuple[Node, list[str]]:
    """Convert a node, and return it with a list of what is unsupported about it."""
    converter, faults, given = CONVERTERS[schema.operator], [], dict(schema.defaults)
    given.update((attribute.name, attribute) for attribute in proto.attribute)
    attributes = {}
    for name, attribute in given.items():
        if name not in schema.types or name not in converter.parameters:
            faults.append(f"attribute {name}")
        elif attribute.type not in schema.types[name]:
            faults.append(f"attribute {name} of type {AttributeProto.AttributeType.Name(attribute.type)}")
        elif attribute.type == AttributeProto.TENSOR and attribute.t.data_type not in DTYPES:
            faults.append(f"a {name} of type {type_name(attribute.t.data_type)}")
        else:
            attributes[name] = read_attribute(attribute, path)
            if not converter.accepts(name, attributes[name]):
                faults.append(f"{name}={attributes[name]!r}")
    faults += [f"no attribute {name}" for name in schema.required if name not in given]

    inputs, outputs = _without_trailing_blanks(proto.input), _without_trailing_blanks(proto.output)
    if proto.op_type == "Loop":  # its count and condition may both be omitted
        inputs += [""] * (2 - len(inputs))
    if not schema.min_inputs <= len(inputs) <= schema.max_inputs or len(outputs) > schema.max_outputs:
        faults.append(f"{len(inputs)} inputs and {len(outputs)} outputs")
    elif schema.operator != proto.op_type and "" in inputs[: schema.min_inputs]:
        faults.append("an omitted input that is required")
    context = {"opset": opset, "outputs": len(outputs)}
    if converter.objection and not faults:
        known = {slot: ranks[name] for slot, name in enumerate(inputs) if name in ranks}
        faults += filter(None, [converter.objection({**attributes, **context, "ranks": known})])

    attributes.update((key, value) for key, value in context.items() if key in converter.parameters)
    if "seed" in attributes:  # the node's own stream, which is that of ONNX's reference
        attributes["seed"] = np.random.RandomState(attributes["seed"] % 2**32)
    if proto.op_type == "ConstantOfShape" and "value" in attributes:
        attributes["value"] = Sizes.of(attributes["value"].tolist(), attributes["value"].dtype)
    return Node(schema.operator, order.label(proto), inputs, outputs, attributes), faults


def _without_trailing_blanks(names: Sequence[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept
