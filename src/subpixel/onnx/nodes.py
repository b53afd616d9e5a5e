"""A graph's nodes: whether they are supported, and how one runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, defs

from subpixel.onnx.converters.table import CONVERTERS, Role
from subpixel.onnx.functions import STANDARD, opset_of
from subpixel.onnx.reading import DTYPES, read_attribute, type_name
from subpixel.onnx.sizes import Sizes, compute

OLDEST_OPSET, NEWEST_OPSET = 7, 29  # other versions of an operator may mean something else


@dataclass
class Node:
    """A checked node. It holds only data, so that it pickles."""

    operator: str
    name: str
    inputs: list[str]  # "" is an omitted one
    outputs: list[str]
    attributes: dict[str, Any]
    numbers: dict[int, Any] = field(default_factory=dict)  # constant inputs as Python values, by slot

    def roles(self) -> Iterator[tuple[int, str, Role]]:
        """The slot, name and role of each input that is given."""
        converter = CONVERTERS[self.operator]
        return ((slot, name, converter.role(slot)) for slot, name in enumerate(self.inputs) if name)

    def run(self, values: dict[str, Any], training: bool, device: torch.device) -> None:
        """Read the inputs from ``values``, and add the outputs to it."""
        try:
            results = self._results(
                [values[name] if name else None for name in self.inputs], training, device
            )
        except Exception as error:
            error.add_note(f"in the ONNX {self.operator} node {self.name!r}")
            raise
        for slot, name in enumerate(self.outputs):
            if name:
                values[name] = results[slot]

    def _results(self, inputs: list[Any], training: bool, device: torch.device) -> Sequence[Any]:
        if not self.numbers and (known := compute(self.operator, inputs, self.attributes)):
            return (known,)
        converter = CONVERTERS[self.operator]
        for slot, _, role in self.roles():
            if role is Role.NUMBERS:
                inputs[slot] = inputs[slot].tolist()
            elif isinstance(inputs[slot], Sizes):
                inputs[slot] = inputs[slot].tensor(device)
        for slot, numbers in self.numbers.items():
            inputs[slot] = numbers
        context = {"training": training, "device": device}
        wanted = {key: value for key, value in context.items() if key in converter.parameters}
        results = converter.function(*inputs, **self.attributes, **wanted)
        return results if isinstance(results, tuple) else (results,)


def check(model: onnx.ModelProto, protos: list[onnx.NodeProto], folder: Path | None) -> list[Node]:
    """The nodes in runnable form, or one error that lists everything unsupported."""
    opset = opset_of(model)
    newest = defs.onnx_opset_version()
    if opset is not None and opset > newest:
        raise NotImplementedError(f"opset {opset} is not supported: the onnx package knows up to {newest}")
    ranks = _stored_ranks(model.graph)
    problems = Counter(_type_problems(model.graph, {name for proto in protos for name in proto.input}))
    nodes = []
    for proto in protos:
        schema = _schema(proto, opset)
        if opset is None or schema is None:
            prefix = "" if proto.domain in STANDARD else f"{proto.domain}."
            known = not prefix and proto.op_type in CONVERTERS
            problems[f"operator {prefix}{proto.op_type}" + (f" at opset {opset}" if known else "")] += 1
            continue
        node, faults = _parse(proto, schema, opset, ranks, folder)
        problems.update(f"{proto.op_type} with {fault}" for fault in faults)
        nodes.append(node)
    if problems:
        lines = (f"\n  - {what}" + (f" ({n} nodes)" if n > 1 else "") for what, n in sorted(problems.items()))
        raise NotImplementedError("the model needs what subpixel does not support:" + "".join(lines))
    return nodes


def _stored_ranks(graph: onnx.GraphProto) -> dict[str, int]:
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.input, *graph.value_info)}
    ranks.update((tensor.name, len(tensor.dims)) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.output:
            ranks[node.output[0]] = len(node.attribute[0].t.dims)
    return ranks


def _type_problems(graph: onnx.GraphProto, used: set[str]) -> Iterator[str]:
    for value in graph.input:
        kind, code = value.type.WhichOneof("value"), value.type.tensor_type.elem_type
        if kind not in (None, "tensor_type"):
            yield f"input {value.name!r} of {kind}"
        elif code and code not in DTYPES:
            yield f"input {value.name!r} of type {type_name(code)}"
    for tensor in graph.initializer:
        if tensor.name in used and tensor.data_type not in DTYPES:
            yield f"initializer {tensor.name!r} of type {type_name(tensor.data_type)}"
    for sparse in graph.sparse_initializer:
        if sparse.values.name in used:
            yield f"sparse initializer {sparse.values.name!r}"


def _schema(proto: onnx.NodeProto, opset: int | None) -> defs.OpSchema | None:
    if opset is None or proto.domain not in STANDARD or proto.op_type not in CONVERTERS:
        return None
    try:
        schema = defs.get_schema(proto.op_type, opset)
    except defs.SchemaError:
        return None
    is_outdated = opset < OLDEST_OPSET and (
        defs.get_schema(proto.op_type, OLDEST_OPSET).since_version != schema.since_version
    )
    return None if is_outdated or schema.since_version > NEWEST_OPSET else schema


def _parse(
    proto: onnx.NodeProto, schema: defs.OpSchema, opset: int, ranks: dict[str, int], folder: Path | None
) -> tuple[Node, list[str]]:
    """A node, and what is unsupported about it."""
    converter, faults = CONVERTERS[proto.op_type], []
    declared: dict[str, Any] = schema.attributes
    given = {name: entry.default_value for name, entry in declared.items() if entry.default_value.type}
    given.update((attribute.name, attribute) for attribute in proto.attribute)
    attributes = {}
    for name, attribute in given.items():
        if name not in declared or name not in converter.parameters:
            faults.append(f"attribute {name}")
        elif attribute.type != declared[name].type.value:
            faults.append(f"attribute {name} of type {AttributeProto.AttributeType.Name(attribute.type)}")
        elif attribute.type == AttributeProto.TENSOR and attribute.t.data_type not in DTYPES:
            faults.append(f"a {name} of type {type_name(attribute.t.data_type)}")
        else:
            attributes[name] = read_attribute(attribute, folder)
            if not converter.accepts(name, attributes[name]):
                faults.append(f"{name}={attributes[name]!r}")
    faults += [
        f"no attribute {name}" for name, entry in declared.items() if entry.required and name not in given
    ]

    inputs, outputs = _without_trailing_blanks(proto.input), _without_trailing_blanks(proto.output)
    if not schema.min_input <= len(inputs) <= schema.max_input or len(outputs) > schema.max_output:
        faults.append(f"{len(inputs)} inputs and {len(outputs)} outputs")
    context = {"opset": opset, "outputs": len(outputs)}
    if converter.objection and not faults:
        known = {slot: ranks[name] for slot, name in enumerate(inputs) if name in ranks}
        faults += filter(None, [converter.objection({**attributes, **context, "ranks": known})])

    attributes.update((key, value) for key, value in context.items() if key in converter.parameters)
    if "seed" in attributes:  # the node's own stream, which is that of ONNX's reference
        attributes["seed"] = np.random.RandomState(attributes["seed"] % 2**32)
    if proto.op_type == "ConstantOfShape" and "value" in attributes:
        attributes["value"] = Sizes.of(attributes["value"].tolist(), attributes["value"].dtype)
    return Node(proto.op_type, proto.name or outputs[0], inputs, outputs, attributes), faults


def _without_trailing_blanks(names: Sequence[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept
