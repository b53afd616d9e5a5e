"""How ``torch.onnx.export`` learns to translate our operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from subpixel.core.record import OPERATORS, Operator
from subpixel.frameworks.torch import internals, schema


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
def _translation(operator: Operator) -> Callable[..., Any]:
    def translate(*arguments: Any) -> Any:
        step, point = schema.unpack(operator, True, arguments)
        if operator.jet(point[1:]) is not None:
            raise NotImplementedError(
                f"subpixel cannot export a derivative of {operator.name} to ONNX: export the forward pass"
            )
        return operator.module("onnx").forward(*point[1:], step.options)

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
