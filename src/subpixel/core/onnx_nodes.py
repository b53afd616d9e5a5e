"""Helpers for writing ONNX nodes. A size is an int if it is fixed, or else a scalar in the graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import evaluator, ir
from onnxscript import opset18 as op

Value = Any  # a tensor in the graph under construction
Size = Any

BOOL, INT64, FLOAT, DOUBLE = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE


def refusal(what: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"subpixel cannot export {what} to ONNX: {remedy}")


def require_opset(version: int, what: str) -> None:
    """The exporter itself would write a node that its opset lacks, and so an invalid file."""
    if evaluator.default().opset.version < version:
        raise refusal(what, f"it needs opset_version={version} or later")


def fixed(name: str, sizes: Sequence[Size]) -> list[int]:
    """Sizes that become attributes or decide the form of the graph."""
    if not all(isinstance(size, int) for size in sizes):
        raise refusal(f"a dynamic {name}", "make it a fixed size")
    return list(sizes)


def constant(numbers: Any, dtype: Any = INT64) -> Value:
    return op.Constant(value=ir.tensor(np.asarray(numbers, dtype.numpy())))


def scalar(size: Size, dtype: Any = INT64) -> Value:
    return constant(size, dtype) if isinstance(size, (int, float)) else cast(size, dtype)


def vector(sizes: Sequence[Size]) -> Value:
    if all(isinstance(size, int) for size in sizes):
        return constant(sizes)
    return op.Concat(*(op.Reshape(scalar(size), constant([1])) for size in sizes), axis=0)


def length(x: Value, axis: int) -> Size:
    """The size of an axis of an operator's argument."""
    known = x.shape[axis]
    return known if isinstance(known, int) else op.Gather(op.Shape(x), constant(axis))


def times(a: Size, b: Size) -> Size:
    return a * b if isinstance(a, int) and isinstance(b, int) else op.Mul(scalar(a), scalar(b))


def reshape(x: Value, *sizes: Size) -> Value:
    return op.Reshape(x, vector(sizes), allowzero=1)


def arange(count: Size, dtype: Any = INT64) -> Value:
    return op.Cast(op.Range(constant(0), scalar(count), constant(1)), to=dtype)


def cast(x: Value | None, dtype: Any) -> Value:
    return x if x is None or x.dtype == dtype else op.Cast(x, to=dtype)


def common_type(*arrays: Value | None, wide: bool = False) -> Any:
    """The type to compute in. Arguments that agree keep theirs, unless it must be ``wide``."""
    dtypes = {array.dtype for array in arrays if array is not None}
    if len(dtypes) == 1 and not wide:
        return dtypes.pop()
    return DOUBLE if DOUBLE in dtypes else FLOAT


def restore(result: Value, dtype: Any, like: Value) -> Value:
    """A result that was computed in ``dtype``, in the type of ``like``."""
    return result if dtype == like.dtype else op.Cast(result, to=like.dtype)


def tap_positions(
    taps: Sequence[Sequence[float]], steps: Sequence[int], size: Sequence[Size], dtype: Any
) -> Value:
    """(K, rank, *size): the position of each tap at each output pixel, given those at the first pixel."""
    rank = len(size)
    positions = constant(np.reshape(taps, (-1, rank, *[1] * rank)), dtype)
    for axis, step in enumerate(np.diag(steps)):
        indices = reshape(arange(size[axis], dtype), size[axis], *[1] * (rank - 1 - axis))
        positions = op.Add(positions, op.Mul(indices, constant(step.reshape(rank, *[1] * rank), dtype)))
    return positions


def as_grid(locations: Value, dtype: Any) -> Value:
    """GridSample's grid, where 0 and 1 were the outer edges. Beyond −1 and 2, even one pixel gives 0."""
    near = op.Clip(locations, constant(-1, dtype), constant(2, dtype))
    return op.Sub(op.Add(near, near), constant(1, dtype))


def grid_sample(images: Value, locations: Value, dtype: Any) -> Value:
    """Sample at (x, y), where 0 and 1 are the outer edges."""
    return op.GridSample(images, as_grid(locations, dtype), align_corners=0, padding_mode="zeros")
