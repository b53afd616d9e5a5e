"""Arithmetic on shapes, done in Python rather than in tensors.

A graph computes sizes with ordinary operators. Keeping those few integers out of tensors saves a GPU
from stalling on each, and lets ``torch.export`` follow a dynamic size through them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from subpixel.onnx.reading import DTYPES

MAX_LENGTH = 16  # a longer constant is data
INTEGERS = (torch.int32, torch.int64)
_FAR = 2**62  # an index beyond any axis, which is safe to negate and to add to


@dataclass(frozen=True)
class Sizes:
    """A small tensor, held as Python's numbers or PyTorch's symbolic ones."""

    array: np.ndarray  # of objects
    dtype: torch.dtype

    @classmethod
    def of(cls, numbers: object, dtype: torch.dtype = torch.int64) -> "Sizes":
        return cls(np.array(numbers, dtype=object), dtype)

    def tolist(self) -> Any:
        return self.array.tolist()

    def tensor(self, device: torch.device) -> torch.Tensor:
        return torch.tensor(self.tolist(), dtype=self.dtype, device=device).reshape(self.array.shape)


Value = torch.Tensor | list[torch.Tensor] | None  # a tensor, a sequence or an empty optional
Held = Value | Sizes  # a value as the running graph holds it


def as_tensor(value: Held, device: torch.device) -> Any:
    """Turn :class:`Sizes` into a tensor on ``device``, and return any other value as it is."""
    return value.tensor(device) if isinstance(value, Sizes) else value


def is_known(condition: bool | torch.SymBool) -> bool:
    """Say whether ``condition`` holds at every size. Asking does not fix a dynamic size."""
    return statically_known_true(condition)


def slices(
    shape: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Iterator[tuple[int, slice]]:
    """Yield the axes of a Slice node, each with its Python slice."""
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        start, end, step = (max(-_FAR, min(n, _FAR)) if isinstance(n, int) else n for n in bounds)
        if step < 0 and is_known(start < -shape[axis]):  # ONNX clamps this start to the first element
            start = 0
        yield range(len(shape))[axis], slice(start, end, step)


def _slice(x: np.ndarray, *bounds: np.ndarray | None, **attributes: list[int]) -> np.ndarray:
    lists: list[Any] = [None if bound is None else bound.tolist() for bound in bounds]
    for axis, part in slices(x.shape, *lists, **attributes):
        x = x[(slice(None),) * axis + (part,)]
    return x


def _axes(axes: np.ndarray | list[int] | None) -> Any:
    return None if axes is None else tuple(np.ravel(axes).tolist())


def _divide(a: int, b: int) -> int:
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


def _reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape)])


_RULES: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.frompyfunc(_divide, 2, 1),
    "Neg": np.negative,
    "Cast": lambda x, **_: x,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis: np.take(x, indices.astype(np.int64), axis),
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, _axes(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes)),
}
_TESTS: dict[str, Callable[..., np.ndarray]] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Cast": lambda x: x,
    "Identity": lambda x: x,
}


def _condition(operator: str, inputs: Sequence[Sizes]) -> Sizes | None:
    """Evaluate a test on fixed sizes. Return None for a dynamic size, which must stay so in a tensor."""
    if not all(x.array.size == 1 and isinstance(x.array.item(), int) for x in inputs):
        return None
    outcome = _TESTS[operator](*(x.array.astype(np.int64) for x in inputs))
    return Sizes.of(outcome.astype(bool).tolist(), torch.bool)


def compute(operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Sizes | None:
    """Compute a node in Python if its inputs are :class:`Sizes` and a rule is exact. Else return None."""
    if not inputs or not isinstance(inputs[0], Sizes):
        return None
    if not all(x is None or isinstance(x, Sizes) for x in inputs):
        return None
    dtype = DTYPES[attributes["to"]] if operator == "Cast" else inputs[0].dtype
    if operator in _TESTS and (dtype == torch.bool or operator not in _RULES):
        return _condition(operator, inputs)
    if operator not in _RULES or dtype not in INTEGERS or inputs[0].dtype not in INTEGERS:
        return None
    result = Sizes.of(_RULES[operator](*(x and x.array for x in inputs), **attributes), dtype)
    limits = torch.iinfo(dtype)
    overflows = any(isinstance(n, int) and not limits.min <= n <= limits.max for n in result.array.flat)
    return None if overflows else result
