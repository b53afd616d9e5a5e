"""Export through GridSample by the TorchScript exporter, from opset 16 on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from subpixel.core.taps import Sampler
from subpixel.frameworks.torch import adapter
from subpixel.ops.sample import graph


def forward(input: Tensor, positions: Tensor | None, matrix: Tensor | None, options: Sampler) -> Tensor:
    graph.check(options, adapter.dtype_name(input))
    if any(isinstance(number, Tensor) for number in (options.fill, *options.numbers)):
        raise NotImplementedError(
            "subpixel cannot export a traced fill, or a list of traced numbers as matrix, to ONNX: "
            "make fill a number, and matrix one tensor"
        )
    size, arrays = adapter.integers(list(options.size)), (input, positions, matrix)
    # A trace does not say which lengths are dynamic. An example's batch above 1 counts as not shared.
    facts = [None if x is None else (adapter.dtype_name(x), _shape(x, x is matrix)) for x in arrays]
    fixed = options._replace(size=tuple(map(int, options.size)))
    return _Node.apply(input, positions, matrix, size, _Facts(facts, fixed))


def _shape(array: Tensor, is_matrix: bool) -> list[int | None]:
    items, *others = map(int, array.shape)
    return [items if items > 1 else None, *[n if is_matrix or n > graph.LONG else None for n in others]]


class _Facts:
    """Passes through the exporter whole, which would take a tuple apart."""

    def __init__(self, arrays: list[Any], options: Sampler) -> None:
        self.arrays, self.options = arrays, options


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, positions: Any, matrix: Any, size: Tensor, facts: _Facts) -> Tensor:
        return getattr(torch.ops.subpixel, facts.options.verb)(
            input, positions, matrix, *facts.options, "auto"
        )

    @staticmethod
    def symbolic(context: Any, input: Any, positions: Any, matrix: Any, size: Any, facts: _Facts) -> Any:
        values = zip((input, positions, matrix), facts.arrays, strict=True)
        image, *where = (known and graph.Input(value, *known) for value, known in values)
        return graph.write(_Graph(context), image, where[0], where[1], size, facts.options)


class _Graph:
    def __init__(self, context: Any) -> None:
        self._context, self.opset = context, context.opset

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        typed = {f"{name}_{'s' if isinstance(x, str) else 'i'}": x for name, x in attributes.items()}
        return self._context.op(op, *inputs, **typed)

    def constant(self, numbers: Any, dtype: str = "int64") -> Any:
        return self._context.op("Constant", value_t=torch.from_numpy(np.array(numbers, dtype)))

    def cast(self, value: Any, dtype: str) -> Any:
        return self("Cast", value, to=torch.onnx.JitScalarType.from_dtype(getattr(torch, dtype)).onnx_type())
