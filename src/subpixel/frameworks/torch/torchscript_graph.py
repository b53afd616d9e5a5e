"""The graph of the TorchScript exporter to ONNX, and how a traced call gets there. Needs no onnxscript."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subpixel.core.graph import Attribute, Graph, Value, refusal
from subpixel.core.record import Operator, Step
from subpixel.frameworks.torch import export, schema
from subpixel.rules.hessian import Slots


def record(step: Step, point: Slots) -> Tensor:
    """Run a call in the TorchScript exporter's trace, as one node that the exporter has us translate."""
    operator, count = step.operator, len(step.operator.operands)
    if getattr(operator.module("onnx"), "TRACE_THE_REFERENCE", False):
        return operator.module("reference").forward(*point[1:], step.options)
    for (name, kind), option in zip(operator.options.__annotations__.items(), step.options, strict=True):
        if kind not in (int, Sequence[int]) and _tensors([option]):
            raise refusal(f"a traced number in {name}", "use plain numbers, or one tensor for a matrix")
    arguments = schema.pack(step._replace(backend="auto"), point)
    # Inside the node, shapes and traced sizes can no longer be read as the example's numbers.
    examples = [tuple(map(int, tensor.shape)) for tensor in _tensors(arguments)]
    call = _TracedCall(operator, arguments, _replaced(arguments[count:], int), examples)
    return _Node.apply(call, *_tensors(arguments[:count]), *[n.long() for n in _tensors(arguments[count:])])


def _replaced(arguments: Sequence[object], new: Callable[[Tensor], object]) -> list[object]:
    """Replace each tensor, also within lists, from first to last."""
    return [
        _replaced(x, new) if isinstance(x, (list, tuple)) else new(x) if isinstance(x, Tensor) else x
        for x in arguments
    ]


def _tensors(arguments: Sequence[object]) -> list[Tensor]:
    found: list[Tensor] = []
    _replaced(arguments, found.append)
    return found


@dataclass
class _TracedCall:
    """This passes through the exporter whole, which would take a tuple apart."""

    operator: Operator
    arguments: Sequence[object]  # of the PyTorch operator, with tensors for sizes that the trace follows
    options: Sequence[object]  # the last of those, with the example's sizes
    examples: Sequence[tuple[int, ...]]  # the shape of each tensor among the arguments


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, call: _TracedCall, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        operands = _replaced(call.arguments[: len(call.operator.operands)], lambda _: next(given))
        return getattr(torch.ops.subpixel, call.operator.name)(*operands, *call.options)

    @staticmethod
    def symbolic(context: Any, call: _TracedCall, *handles: object) -> object:
        graph, given = TorchScriptGraph(context), zip(handles, call.examples, strict=True)

        def value(tensor: Tensor) -> Value:
            handle, example = next(given)
            dtype = str(tensor.dtype).removeprefix("torch.") if example else "int64"
            return Value(graph, handle, dtype, (None,) * len(example), example)

        return export.translate(graph, call.operator, _replaced(call.arguments, value))


class TorchScriptGraph(Graph):
    """Writes through the context that the exporter hands to a ``symbolic`` function."""

    def __init__(self, context: Any) -> None:
        self.write, self.opset = context.op, context.opset

    def write_node(self, name: str, inputs: Sequence[object], attributes: dict[str, Attribute]) -> object:
        typed = {
            f"{key}_{'s' if isinstance(x, str) else 'f' if isinstance(x, float) else 'i'}": x
            for key, x in attributes.items()
        }
        absent = torch.OptionalType.ofTensor()
        handles = [self.write("prim::Constant").setType(absent) if x is None else x for x in inputs]
        return self.write(name, *handles, **typed)

    def write_constant(self, numbers: np.ndarray, dtype: str) -> object:
        return self.write("Constant", value_t=torch.from_numpy(numbers).to(getattr(torch, dtype)))

    def write_cast(self, handle: object, dtype: str) -> object:
        code = torch.onnx.JitScalarType.from_dtype(getattr(torch, dtype)).onnx_type()
        return self.write("Cast", handle, to_i=code)
