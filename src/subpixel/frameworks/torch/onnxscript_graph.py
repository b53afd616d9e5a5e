"""The graph of the default exporter to ONNX, ``torch.onnx.export(dynamo=True)``."""

from collections.abc import Sequence

import numpy as np
from onnxscript import evaluator, ir, values

from subpixel.core.graph import Attribute, Graph, Value


class OnnxScriptGraph(Graph):
    """Writes through onnxscript, whose evaluator the exporter has replaced with one that records."""

    def __init__(self) -> None:
        self.opset = evaluator.default().opset.version

    def argument(self, given: object) -> object:
        """Turn the exporter's values in an operator's argument into ours. A size is a scalar."""
        if isinstance(given, (list, tuple)):
            return [Value(self, x, "int64") if isinstance(x, ir.Value) else x for x in given]
        if not isinstance(given, ir.Value):
            return given
        shape = tuple(n if isinstance(n, int) else None for n in given.shape)
        example = tuple(n if isinstance(n, int) else n.value for n in given.shape)
        return Value(self, given, given.dtype.numpy().name, shape, example)

    def write_node(self, name: str, inputs: Sequence[object], attributes: dict[str, Attribute]) -> object:
        return values.Opset("", self.opset)[name](*inputs, **attributes)

    def write_constant(self, numbers: np.ndarray, dtype: str) -> object:
        return self.write_node("Constant", [], {"value": ir.tensor(numbers.astype(dtype))})

    def write_cast(self, handle: object, dtype: str) -> object:
        return self.write_node("Cast", [handle], {"to": ir.DataType.from_numpy(np.dtype(dtype))})
