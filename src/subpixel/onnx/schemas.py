"""What a node must look like: by ONNX's schema, or in another domain by its converter's signature."""

import inspect
import types
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from onnx import AttributeProto, NodeProto, defs

from subpixel.onnx.converters.table import CONTEXT, CONVERTERS, Converter
from subpixel.onnx.functions import STANDARD, defined_since

OLDEST_OPSET, NEWEST_OPSET = 7, 29  # other versions of an operator may mean something else
_OPENMMLAB = ("mmcv", "mmdeploy")
_ATTRIBUTE_TYPES: dict[object, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    list[int]: AttributeProto.INTS,
    list[float]: AttributeProto.FLOATS,
}


class Schema(NamedTuple):
    operator: str  # its key among the converters
    types: Mapping[str, Collection[int]]  # of each attribute
    defaults: Mapping[str, AttributeProto]
    required: Collection[str]
    min_inputs: int
    max_inputs: float
    max_outputs: int


def schema_of(node: NodeProto, opset: int | None) -> Schema | None:
    """Return the schema of a node's operator, or None if that is not supported at this opset."""
    if node.domain in STANDARD and not node.op_type.startswith("MMCV"):  # early mmcv gave no domain
        return _standard(node.op_type, opset)
    # These two write many of the same operators, each under its own name.
    domains = _OPENMMLAB if node.domain in (*_OPENMMLAB, *STANDARD) else (node.domain,)
    keys = (f"{domain}.{node.op_type}" for domain in domains)
    return next((_from_signature(key, CONVERTERS[key]) for key in keys if key in CONVERTERS), None)


def _standard(operator: str, opset: int | None) -> Schema | None:
    if opset is None or operator not in CONVERTERS:
        return None
    since = defined_since(operator, opset)
    is_outdated = opset < OLDEST_OPSET and since != defined_since(operator, OLDEST_OPSET)
    if since is None or is_outdated or since > NEWEST_OPSET:
        return None
    schema = defs.get_schema(operator, opset)
    declared: dict[str, Any] = schema.attributes
    return Schema(
        operator,
        {name: [entry.type.value] for name, entry in declared.items()},
        {name: entry.default_value for name, entry in declared.items() if entry.default_value.type},
        [name for name, entry in declared.items() if entry.required],
        schema.min_input,
        schema.max_input,
        schema.max_output,
    )


def _from_signature(operator: str, converter: Converter) -> Schema:
    """Derive a schema from a converter's signature. It lists no defaults, since the function has them."""
    parameters = converter.parameters.values()
    attributes = [p for p in parameters if p.kind == p.KEYWORD_ONLY and p.name not in CONTEXT]
    inputs = [p for p in parameters if p.kind != p.KEYWORD_ONLY]
    result = inspect.signature(converter.function).return_annotation
    return Schema(
        operator,
        {p.name: _types_of(p.annotation) for p in attributes},
        {},
        [p.name for p in attributes if p.default is p.empty],
        sum(p.default is p.empty for p in inputs),
        float("inf") if inputs[-1].kind == inputs[-1].VAR_POSITIONAL else len(inputs),
        len(get_args(result)) or 1,
    )


def _types_of(annotation: object) -> list[int]:
    options = get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else [annotation]
    kinds = (type(get_args(option)[0]) if get_origin(option) is Literal else option for option in options)
    return [_ATTRIBUTE_TYPES[kind] for kind in kinds if kind is not types.NoneType]
