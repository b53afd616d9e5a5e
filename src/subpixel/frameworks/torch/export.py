"""How ``torch.onnx.export`` learns to translate our operators."""

import functools
from collections.abc import Callable, Sequence

import torch

from subpixel.core.graph import Graph, refusal
from subpixel.core.record import OPERATORS, Operator
from subpixel.frameworks.torch import internals, schema


def translation_table() -> dict[Callable[..., object], Callable[..., object]]:
    """Return each operator's translation, for ``custom_translation_table`` of ``torch.onnx.export``.

    The exporter normally finds them by itself. Pass this should it report that one is missing.

    >>> all(operator.namespace == "subpixel" for operator in sp.onnx.translation_table())
    True
    """
    return {
        getattr(torch.ops.subpixel, name).default: _translation(operator)
        for name, operator in OPERATORS.items()
        if "onnx" in operator.backends
    }


@functools.cache
def _translation(operator: Operator) -> Callable[..., object]:
    def translation(*arguments: object) -> object:
        from subpixel.frameworks.torch.onnxscript_graph import OnnxScriptGraph  # only this needs onnxscript

        graph = OnnxScriptGraph()
        return translate(graph, operator, [*map(graph.argument, arguments)])

    return translation


def translate(graph: Graph, operator: Operator, arguments: Sequence[object]) -> object:
    """Write a call's nodes for either exporter, given the arguments of its operator in ``torch.ops``."""
    step, (_, *operands) = schema.unpack(operator, True, arguments)
    if operator.jet(operands) is not None:
        raise refusal(f"a derivative of {operator.name}", "export the forward pass")
    return operator.module("onnx").forward(graph, *operands, step.options).handle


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
