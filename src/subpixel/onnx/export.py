"""Export: how ``torch.onnx.export`` learns to translate our operators."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from subpixel.frameworks.torch.adapter import call_operator


def translation_table() -> dict[Callable[..., Any], Callable[..., Any]]:
    """The ONNX translation of each operator, for a program that ``torch.export`` made earlier.

    Pass it to ``torch.onnx.export`` as ``custom_translation_table``. Exporting a module needs no table.
    """
    from subpixel.onnx.lowerings import TRANSLATIONS  # onnxscript is slow to import

    return {getattr(torch.ops.subpixel, name).default: function for name, function in TRANSLATIONS.items()}


def run(operator: str, arrays: Sequence[torch.Tensor | None], options: Any) -> torch.Tensor:
    """Call an operator during an export, having told the running exporter how to translate it."""
    if (registry := _running_registry()) is not None:
        for target, function in translation_table().items():
            if not registry.is_registered(target):  # the user's own translation wins
                registry.register_op(target, function)
    return call_operator(operator, arrays, options)


def _running_registry() -> Any:
    """The table of translations that belongs to the export up the call stack, if there is one.

    PyTorch builds it before it calls the model, and has no public way to add to it afterwards. Its
    ``torch.onnx.ops.symbolic`` is no substitute: that cannot see the opset, nor serve
    :func:`translation_table`. Should a release hide the table, the export fails for want of a
    translation, and passing :func:`translation_table` mends it.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch.onnx."):
            registry = frame.f_locals.get("registry")
            if hasattr(registry, "register_op"):
                return registry
        frame = frame.f_back
    return None
