"""A model's local functions, spelled out in its graph.

The onnx package's inliner does the copying, and names the tensors. It ignores the defaults of
attributes, takes a body's nodes to be in order, and skips a function of another opset. So each call
first gets its defaults, and a copy of the function that is made for the attributes it then has.
"""

import copy
from collections.abc import Collection, Iterable

import onnx
import onnx.inliner
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, defs

from subpixel.onnx.order import given_to, in_order, nested, subgraphs

STANDARD = ("", "ai.onnx")
Key = tuple[str, str, str]  # domain, name and overload


def opset_of(owner: ModelProto | FunctionProto) -> int | None:
    """Return the version of the standard operators that a model or function imports, if any."""
    return max((entry.version for entry in owner.opset_import if entry.domain in STANDARD), default=None)


def inlined(original: ModelProto) -> ModelProto:
    """Return a copy of the model, with the body of a function in place of each call."""
    model = copy.deepcopy(original)
    del model.functions[:]
    functions = {(f.domain, f.name, f.overload): f for f in original.functions}
    overloads: dict[tuple[Key, frozenset[str]], str] = {}

    def prepare(nodes: Iterable[NodeProto], given: frozenset[str], callers: tuple[Key, ...]) -> None:
        for node in nodes:
            for index, attribute in reversed(list(enumerate(node.attribute))):
                if attribute.ref_attr_name and attribute.ref_attr_name not in given:
                    del node.attribute[index]
            key = (node.domain, node.op_type, node.overload)
            if key in callers:
                raise RuntimeError(f"{node.op_type} calls itself")
            if key in functions:
                present = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in functions[key].attribute_proto if a.name not in present)
                node.overload = overload(key, frozenset(a.name for a in node.attribute), callers)
            for attribute in node.attribute:
                for graph in (attribute.g, *attribute.graphs):
                    prepare(graph.node, given, callers)

    def overload(key: Key, given: frozenset[str], callers: tuple[Key, ...]) -> str:
        if (key, given) not in overloads:
            function = copy.deepcopy(functions[key])
            _sort(function, function.input)
            _adopt_opsets(function, model)
            prepare(function.node, given, (*callers, key))
            function.overload = overloads[key, given] = str(len(overloads))
            model.functions.append(function)
        return overloads[key, given]

    prepare(model.graph.node, frozenset(), ())
    return onnx.inliner.inline_local_functions(model)


def _sort(owner: FunctionProto | GraphProto, given: Collection[str]) -> None:
    ordered = copy.deepcopy(in_order(owner.node, given))
    del owner.node[:]
    owner.node.extend(ordered)
    for node in owner.node:
        for graph in subgraphs(node):
            _sort(graph, given_to(graph))


def _adopt_opsets(function: FunctionProto, model: ModelProto) -> None:
    """Give a function the model's opset, if its operators mean the same in both."""
    own, outer = opset_of(function), opset_of(model)
    operators = {node.op_type for node in nested(function.node) if node.domain in STANDARD}
    if own and outer and all(defined_since(name, own) == defined_since(name, outer) for name in operators):
        for entry in function.opset_import:
            if entry.domain in STANDARD:
                entry.version = outer


def defined_since(operator: str, opset: int) -> int | None:
    """Return the opset in which a standard operator got the meaning that it has in ``opset``, if any."""
    try:
        return defs.get_schema(operator, opset).since_version
    except defs.SchemaError:
        return None
