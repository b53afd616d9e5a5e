"""The builder of ONNX graphs, on which each operator is written once for both of PyTorch's exporters.

``g.Gather(x, [1, 0], axis=1)`` adds a node, and so do Python's operators on a :class:`Value`. Nodes are
spelled as in the newest opset, except that ``axes`` is always a keyword. Dtypes go by their names.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from subpixel.core.taps import FAR

Size: TypeAlias = "int | Value"  # a fixed length, or an int64 scalar of the graph
Input: TypeAlias = "Value | ArrayLike | Sequence[Size] | None"
Attribute: TypeAlias = str | float | Sequence[int]
Taps: TypeAlias = "Sequence[tuple[Value, Value]]"  # the int64 indices and the weights of each

_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less"}
# Among the inputs of these nodes, plain numbers take the dtype of the others. Elsewhere they are int64.
_OF_ONE_DTYPE = {*_COMPARISONS, "Add", "Clip", "Concat", "Div", "Max", "Min", "Mod", "Mul", "Sub", "Where"}
# The opset from which a node takes its axes as an input, and no longer as an attribute.
_AXES_AS_INPUT = dict(ReduceSum=13, Squeeze=13, Unsqueeze=13, ReduceMax=18, ReduceMean=18, ReduceMin=18)  # noqa: C408


def refusal(what: str, remedy: str) -> NotImplementedError:
    """Make the error for a call that cannot be exported."""
    return NotImplementedError(f"subpixel cannot export {what} to ONNX: {remedy}")


def fixed(name: str, sizes: Sequence[Size | None]) -> list[int]:
    """Return sizes that become attributes or decide the form of the graph, and refuse dynamic ones."""
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(numbers) < len(sizes):
        raise refusal(f"a dynamic {name}", "make it a fixed size")
    return numbers


def common_dtype(*arrays: Value | None, wide: bool = False) -> str:
    """Choose the dtype to compute in. Arrays that agree keep theirs, unless it must be ``wide``."""
    dtypes = {array.dtype for array in arrays if array is not None}
    if len(dtypes) == 1 and not wide:
        return dtypes.pop()
    return "float64" if "float64" in dtypes else "float32"


def itemsize(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def _binary(name: str, reflected: bool = False) -> Callable[[Value, Input], Value]:
    return lambda a, b: a.graph.node(name, b, a) if reflected else a.graph.node(name, a, b)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. Only an operator's arguments, and their casts, know their shapes."""

    graph: Graph
    handle: object  # the exporter's own value
    dtype: str
    # None stands for a length that may be dynamic. A trace does not say which are, so there all may be.
    shape: tuple[int | None, ...] = ()
    # The lengths of a trace's example, or else the fixed lengths and the names of the dynamic ones. They may
    # guide the choice of nodes, but are never written into the graph.
    example: tuple[int | str | None, ...] = ()

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __radd__, __rsub__, __rmul__ = (_binary(name, reflected=True) for name in ("Add", "Sub", "Mul"))
    __lt__, __gt__, __ge__, eq = map(_binary, ("Less", "Greater", "GreaterOrEqual", "Equal"))
    __and__, __or__ = map(_binary, ("And", "Or"))

    def __neg__(self) -> Value:
        return self.graph.Neg(self)

    def __floordiv__(self, other: Size) -> Value:
        """Div alone would round towards zero, and the TorchScript exporter would fold it in float32."""
        return (self - self.graph.Mod(self, other)) / other

    def __bool__(self) -> NoReturn:
        raise TypeError("a value of an ONNX graph is not known during the export")

    def to(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        return replace(self, handle=self.graph.write_cast(self.handle, dtype), dtype=dtype)

    def reshape(self, *sizes: Input) -> Value:
        """Add a Reshape node. Each of ``sizes`` is one length, or a vector of several."""
        g = self.graph
        return g.Reshape(self, g.vector(sizes), **({"allowzero": 1} if g.opset >= 14 else {}))

    def length(self, axis: int) -> Size:
        known = self.shape[axis]
        return self.graph.Gather(self.graph.Shape(self), axis) if known is None else known

    def lengths(self, start: int = 0) -> list[Size]:
        """Return the length of each axis from ``start`` on."""
        return [self.length(axis) for axis in range(start, len(self.shape))]


class Graph(abc.ABC):
    """The graph under construction. A subclass for each exporter writes the nodes, and returns handles."""

    opset: int

    @abc.abstractmethod
    def write_node(self, name: str, inputs: Sequence[object], attributes: dict[str, Attribute]) -> object: ...

    @abc.abstractmethod
    def write_constant(self, numbers: np.ndarray, dtype: str) -> object: ...

    @abc.abstractmethod
    def write_cast(self, handle: object, dtype: str) -> object: ...

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return functools.partial(self.node, name)

    def node(self, name: str, *inputs: Input, **attributes: Attribute) -> Value:
        """Add a node in the form that the opset has. An input of None is left out."""
        if name in _AXES_AS_INPUT and self.opset >= _AXES_AS_INPUT[name]:
            inputs = (*inputs, attributes.pop("axes"))
        dtype = next((x.dtype for x in inputs[name == "Where" :] if isinstance(x, Value)), "int64")
        if name in ("Min", "Max") and dtype == "int64" and self.opset < 12:  # they took only floats
            a, b = inputs
            return self.Where(self.node("Less" if name == "Min" else "Greater", a, b), a, b)
        literal = dtype if name in _OF_ONE_DTYPE else "int64"
        handles = [None if x is None else self.tensor(x, literal).handle for x in inputs]
        dtype = "bool" if name in _COMPARISONS else "int64" if name == "Shape" else dtype
        return Value(self, self.write_node(name, handles, attributes), dtype)

    def require_opset(self, version: int, what: str) -> None:
        """Refuse a node that the opset lacks. The exporter itself would write an invalid file."""
        if self.opset < version:
            raise refusal(what, f"it needs opset_version={version} or later")

    def tensor(self, x: Input, dtype: str = "int64") -> Value:
        """Make a constant of plain numbers. A value of the graph stays as it is."""
        return x if isinstance(x, Value) else Value(self, self.write_constant(np.array(x), dtype), dtype)

    def vector(self, sizes: Sequence[Input]) -> Value:
        """Join sizes, or vectors of them, into one int64 vector.

        Cast this rather than a scalar to float64: the TorchScript exporter computes on scalars in float32.
        """
        if not any(isinstance(size, Value) for size in sizes):
            return self.tensor(np.array(sizes))
        return self.Concat(*(self.Reshape(x, [-1]) if isinstance(x, Value) else [x] for x in sizes), axis=0)

    def arange(self, count: Size, dtype: str = "int64") -> Value:
        return self.Range(0, count, 1).to(dtype)

    def indices(self, size: Sequence[Size], axis: int) -> Value:
        """Count along one axis of ``size``, in a shape that broadcasts to it."""
        return self.arange(size[axis]).reshape(size[axis], *[1] * (len(size) - 1 - axis))

    def tap_pixels(self, taps: ArrayLike, step: int, size: Sequence[Size], axis: int) -> Value:
        """Place each tap on one axis, given its pixel for the first output. This broadcasts to (K, *size)."""
        return self.indices(size, axis) * step + np.reshape(taps, (-1, *[1] * len(size)))

    def split(self, position: Value, far: float | Value = FAR) -> tuple[Value, Value]:
        """Clip to ``far`` on both sides, and return the int64 floor and the fraction. NaN gives 0 and NaN."""
        is_nan = self.IsNaN(position)
        near = self.Clip(self.Where(is_nan, 0, position), -far, far)
        whole = self.Floor(near)
        return whole.to("int64"), self.Where(is_nan, position, near - whole)

    def linear_taps(self, pixel: Value, offset: Value, n: Size) -> Taps:
        """Find the taps at ``pixel + offset``, on an axis of length ``n`` that then got a frame."""
        whole, fraction = self.split(offset)
        low = whole + (pixel + 1)
        return [(self.Clip(low, 0, n + 1), 1 - fraction), (self.Clip(low + 1, 0, n + 1), fraction)]

    def channels_last(self, images: Value, rank: int, frame: float | None = None) -> Value:
        """Move the channels last. A ``frame`` is the value of one more pixel on every side."""
        images = self.Transpose(images, perm=[0, *range(2, rank + 2), 1])
        if frame is None:
            return images
        return self.Pad(images, [0, *[1] * rank, 0] * 2, self.tensor(frame, images.dtype))

    def corners(self, maps: Value, numbers: Value, axes: Sequence[Taps], factor: Value | None = None) -> Taps:
        """Combine the taps of all axes, with indices among all the pixels of channels-last maps.

        ``numbers`` says which map each sample reads. Gathering these taps keeps every digit of a position,
        which GridSample cannot: its coordinates run from −1 to 1.
        """
        found: list[tuple[Value, Any]] = [(numbers, factor)]
        for axis, taps in enumerate(axes):
            n = self.Gather(self.Shape(maps), 1 + axis)
            found = [(row * n, share) for row, share in found]
            found = [(row + i, w if share is None else share * w) for row, share in found for i, w in taps]
        return found

    def blend(self, maps: Value, numbers: Value, axes: Sequence[Taps], factor: Value | None = None) -> Value:
        """Sum the weighted pixels at the :meth:`corners`, with a last axis for the channels."""
        pixels, corners = self.Flatten(maps, axis=len(axes) + 1), self.corners(maps, numbers, axes, factor)
        terms = (self.Gather(pixels, index) * self.Unsqueeze(weight, axes=[-1]) for index, weight in corners)
        return functools.reduce(self.Add, terms)
