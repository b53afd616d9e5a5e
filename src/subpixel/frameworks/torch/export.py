"""How the default exporter to ONNX, ``torch.onnx.export(dynamo=True)``, learns to translate our operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import evaluator, ir, values

from subpixel.core.graph import Attribute, Graph, Value
from subpixel.core.record import OPERATORS, Operator
from subpixel.frameworks.torch import internals, translation


def translation_table() -> dict[Callable[..., Any], Callable[..., Any]]:
    """The ONNX translation of each operator, as ``custom_translation_table`` of ``torch.onnx.export``.

    The exporter normally finds them by itself. Pass this should it report that one is missing.
    """
    return {
        getattr(torch.ops.subpixel, name).default: _translation(operator)
        for name, operator in OPERATORS.items()
        if "onnx" in operator.backends
    }


@functools.cache
def _translation(operator: Operator) -> Callable[..., object]:
    def translate(*arguments: Any) -> object:
        graph, count = _DynamoGraph(), len(operator.operands)
        operands = [None if array is None else graph.operand(array) for array in arguments[:count]]
        options = translation.replaced(arguments[count:], ir.Value, lambda size: Value(graph, size, "int64"))
        return translation.translate(graph, operator, [*operands, *options])

    return translate


def teach_exporter() -> None:
    """Add the translations to the table of the export up the call stack.

    PyTorch builds that table before it calls the model, and has no public way to add to it afterwards. Its
    ``torch.onnx.ops.symbolic`` is no substitute: that cannot see the opset, nor serve
    :func:`translation_table`. Should a release hide the table, the export fails for want of a
    translation, and passing :func:`translation_table` mends it.
    """
    for registry in internals.caller_locals("torch.onnx", "registry"):
        if hasattr(registry, "register_op"):
            for target, function in translation_table().items():
                if not registry.is_registered(target):  # the user's own translation wins
                    registry.register_op(target, function)
            return


class _DynamoGraph(Graph):
    """Writes through onnxscript, whose evaluator the exporter has replaced with one that records."""

    def __init__(self) -> None:
        self.opset = evaluator.default().opset.version

    def operand(self, array: Any) -> Value:
        shape = tuple(n if isinstance(n, int) else None for n in array.shape)
        example = tuple(n if isinstance(n, int) else n.value for n in array.shape)
        return Value(self, array, array.dtype.numpy().name, shape, example)

    def write_node(self, name: str, inputs: Sequence[object], attributes: dict[str, Attribute]) -> object:
        return values.Opset("", self.opset)[name](*inputs, **attributes)

    def write_constant(self, numbers: np.ndarray, dtype: str) -> object:
        return self.write_node("Constant", [], {"value": ir.tensor(numbers.astype(dtype))})

    def write_cast(self, handle: object, dtype: str) -> object:
        return self.write_node("Cast", [handle], {"to": ir.DataType.from_numpy(np.dtype(dtype))})
