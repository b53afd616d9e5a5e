"""Export through GridSample."""

from typing import Any

import numpy as np
from onnxscript import evaluator, ir, values

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Value
from subpixel.core.taps import Sampler
from subpixel.ops.sample import graph


def forward(input: Value, positions: Value | None, matrix: Value | None, options: Sampler) -> Value:
    size = v.vector(options.size) if options.verb == "warp" else None
    where = [None if value is None else _described(value) for value in (positions, matrix)]
    return graph.write(_Graph(), _described(input), where[0], where[1], size, options)


def _described(value: Value) -> graph.Input:
    return graph.Input(
        value, value.dtype.numpy().name, [n if isinstance(n, int) else n.value for n in value.shape]
    )


class _Graph:
    def __init__(self) -> None:
        self.opset: int = evaluator.default().opset.version

    def __call__(self, op: str, *inputs: Value, **attributes: Any) -> Value:
        return values.Opset("", self.opset)[op](*inputs, **attributes)

    def constant(self, numbers: Any, dtype: str = "int64") -> Value:
        return v.constant(numbers, _type(dtype))

    def cast(self, value: Value, dtype: str) -> Value:
        return self("Cast", value, to=_type(dtype))


def _type(name: str) -> Any:
    return ir.DataType.from_numpy(np.dtype(name))
