"""Calls under ``torch.jit.trace``, on which the TorchScript exporter to ONNX is built too.

A size that was taken from a shape is a tensor there, and the trace must follow it.
"""

import functools
import linecache
import typing
from typing import Any

import torch
from torch import Tensor

from subpixel.core.record import Operator, Step
from subpixel.frameworks.torch import operators, schema, torchscript_graph
from subpixel.rules.hessian import Slots


def run(step: Step, point: Slots) -> Tensor:
    operator, arguments = step.operator, (*point[1:], step.options)
    if "host" in operator.backends and operator.module("host").serves(*arguments):
        return operator.module("host").forward(*arguments)  # the trace then runs without subpixel
    if torch.onnx.is_in_onnx_export():
        return torchscript_graph.record(step, point)
    flat = list(schema.pack(step, point))
    traced = tuple(index for index in range(len(operator.operands), len(flat)) if _is_traced(flat[index]))
    if not traced:
        return operators.BINDINGS[operator.name][0].op(*flat)
    for index in traced:
        values = flat[index]
        flat[index] = torch.stack([*map(_number, values)]) if isinstance(values, tuple) else _number(values)
    return _scripted(operator, traced)(*flat)


def _is_traced(option: Any) -> bool:
    return any(isinstance(value, Tensor) for value in (option if isinstance(option, tuple) else [option]))


def _number(value: Any) -> Tensor:
    return (
        value.cpu().double()
        if isinstance(value, Tensor)
        else torch.full((), value, dtype=torch.float64, device="cpu")
    )


@functools.cache
def _scripted(operator: Operator, traced: tuple[int, ...]) -> Any:
    """Script the operator with tensors for some options, whose present values a trace would store."""
    parameters, arguments = [], []
    for index, argument in enumerate(torch.parse_schema(f"subpixel::f{operator.schemas[0]}").arguments):
        name, kind = argument.name, argument.type.annotation_str
        parameters.append(f"{name}: {'Tensor' if index in traced else kind}")
        element = kind.removeprefix("List[").removesuffix("]")
        converted = (
            f"{kind}({name})" if element == kind else f"[{element}(value) for value in {name}.unbind()]"
        )
        arguments.append(converted if index in traced else name)
    name = "_".join(map(str, (operator.name, *traced)))
    lines = [f"def {name}({', '.join(parameters)}):\n", f"    return op({', '.join(arguments)})\n"]
    linecache.cache[f"<{name}>"] = (0, None, lines, name)  # TorchScript reads the source
    names = vars(typing) | {
        "__name__": __name__,
        "op": getattr(torch.ops.subpixel, operator.name),
        "Tensor": Tensor,
    }
    exec(compile("".join(lines), f"<{name}>", "exec"), names)
    return torch.jit.script(names[name])
