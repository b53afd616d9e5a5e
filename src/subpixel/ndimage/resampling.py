"""One call of a SciPy function, as calls of the sampler."""

import math
import numbers
import operator
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, get_args

import numpy as np

from subpixel.core import taps
from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.frameworks import adapters
from subpixel.ndimage import conversion, in_place, repeats
from subpixel.ndimage.arrays import PARTS, REALS, Arrays, Number, plain
from subpixel.ops import arguments as check
from subpixel.ops import fills
from subpixel.ops.sample import checks, reference
from subpixel.ops.sample.record import SAMPLE, WARP

Mode = Literal[
    "constant", "grid-constant", "nearest", "mirror", "reflect", "grid-mirror", "wrap", "grid-wrap"
]
_ORDERS = ("nearest", "linear", "spline2", "spline3", "spline4", "spline5")
_BORDERS = {
    "constant": taps.CUT,
    "grid-constant": "constant",
    "nearest": "clamp",
    "mirror": "mirror",
    "reflect": "reflect",
    "grid-mirror": "reflect",
    "wrap": taps.CYCLE,
    "grid-wrap": "wrap",
}
_MODES = get_args(Mode)
_IN_FLOAT32 = ("float32", "float16", "bfloat16", "complex64")

Row = Sequence[Number]
Rows = Sequence[Row]  # a matrix, with the offset as its last column


class Resampling:
    """Checks the arguments that all the functions have. ``others`` have a say in the framework."""

    key: Hashable = None  # under which `repeats` is to remember the call

    def __init__(
        self,
        input: Array,
        output: Array,
        order: int,
        mode: str,
        cval: object,
        prefilter: bool,
        others: object,
    ) -> None:
        self.arrays = arrays = Arrays(input, others)
        self.shape = arrays.input.shape
        if arrays.library != "numpy":
            self.shape = tuple([operator.index(n) for n in self.shape])
        if not self.shape:
            raise ValueError("input must have at least one axis")
        order = check.integer("order", int(order) if isinstance(order, (bool, np.bool_)) else order)
        if not 0 <= order <= 5:
            raise ValueError(f"order must be from 0 to 5, got {order}")
        self.mode, self.border = _ORDERS[order], _BORDERS[check.choice("mode", mode, _MODES)]
        self.blurs = order > 1 and not prefilter
        self.fills = _fills(cval, arrays.dtype in PARTS)
        if output is not None and arrays.library == "numpy" and adapters.is_tensor(output):
            output = output.numpy()  # as in SciPy, its memory is filled
        is_array = hasattr(output, "shape") and not isinstance(output, (type, np.dtype))
        self.buffer = output if is_array else None
        self.is_swapped = False  # whether the result is to have its bytes in the other order
        self.dtype = self._dtype(output)
        copies = order == 0 and self.dtype == arrays.dtype
        self.long_fill = fills.long_integer(cval, self.dtype, copies) if "constant" in mode else None
        if self.mode == "nearest":
            self._prepare_to_copy()

    def _dtype(self, output: Array) -> str:
        arrays = self.arrays
        if output is None:
            return arrays.dtype
        if self.buffer is not None:
            if arrays.library == "jax":
                raise TypeError("output must be a dtype, for JAX arrays cannot be filled")
            check.companion(arrays.framework, "output", output, "input", arrays.input)
            dtype = arrays.framework.dtype_name(output)
            if arrays.library == "numpy" and not output.flags.writeable:
                raise ValueError("output is read-only")
        elif isinstance(output, getattr(sys.modules.get("torch"), "dtype", ())):
            dtype = str(output).removeprefix("torch.")
        else:
            try:
                dtype, self.is_swapped = np.dtype(output).name, not np.dtype(output).isnative
            except TypeError as error:
                raise TypeError(f"output must be a dtype or an array, got {output!r}") from error
        if dtype not in REALS and dtype not in PARTS:
            raise TypeError(f"output must hold numbers of up to 64 bits, got {dtype}")
        if arrays.dtype in PARTS and dtype not in PARTS:
            if self.buffer is not None or isinstance(output, str):
                raise TypeError(f"output must be complex like input, got {dtype}")
            warnings.warn("promoting specified output dtype to complex", stacklevel=5)
            return np.promote_types(dtype, np.complex64).name
        return dtype

    def _prepare_to_copy(self) -> None:
        """Keep the nearest pixel exact for the pairs of dtypes that would not be so by way of float64."""
        arrays, pair = self.arrays, (self.arrays.dtype, self.dtype)
        if pair == ("bool", "bool"):
            self.fills = [float(abs(self.fills[0]) >= 1)]
        elif pair in (("int64", "uint64"), ("uint64", "int64")):
            signed, limit = arrays.cast(arrays.input, "int64"), 0 if self.dtype == "uint64" else 2**63 - 1
            arrays.input = arrays.cast(arrays.xp.where(signed < 0, limit, signed), self.dtype)
            arrays.dtype = self.dtype

    def copied(self) -> Array:
        arrays = self.arrays
        self._fits(self.shape)
        if self.buffer is not None:
            return self._delivered(arrays.input)
        copy = arrays.input.clone() if arrays.library == "torch" else arrays.input.astype(arrays.dtype)
        return self._delivered(copy)

    def at_points(self, coordinates: Array) -> Array:
        """Read the input at ``coordinates``, which has an array for each of its axes."""
        framework, shape, rank = self.arrays.framework, tuple(coordinates.shape[1:]), len(self.shape)
        if rank > 3:
            raise ValueError(f"input must have at most 3 axes to be read at coordinates, got {self.shape}")
        self._fits(shape)

        def compute(image: Array, fill: float, dtype: str) -> Array:
            points = framework.permute(coordinates.reshape(1, rank, math.prod(shape)), (0, 2, 1))
            image = image[None, None]
            checks.spatial("input", image, False)
            call = Call(framework, SAMPLE, (image, points, None), self._options("sample", (), fill, rank))
            return conversion.run(call, dtype, self.arrays.widest).reshape(shape)

        def write(out: np.ndarray, image: np.ndarray, where: np.ndarray, fill: float) -> None:
            in_place.sample(out, image, where, self._options("sample", (), fill, rank))

        return self._result(write, compute, coordinates, shape)

    def by_axis(self, scales: Row, offsets: Row, shape: Sequence[int], origin: Sequence[float] = ()) -> Array:
        """Read at (index + origin) · scale + offset on each axis."""
        rank = len(shape)
        rows: list[list[Number]] = [[0.0] * rank + [offset] for offset in offsets]
        for axis, row in enumerate(rows):
            row[axis] = scales[axis]
        return self.by_matrix(rows, shape, origin)

    def by_matrix(self, rows: Rows, shape: Sequence[int], origin: Sequence[float] = ()) -> Array:
        rank, fewer = len(self.shape), len(self.shape) - len(shape)
        if fewer < 0:
            return self.at_points(self._positions(rows, shape))
        rows, size = [[*[0.0] * fewer, *row] for row in rows] if fewer else rows, [*[1] * fewer, *shape]
        axes = [i for i in range(rank) if not self._stays(i, rows, size, origin)] or [rank - 1]
        if len(axes) > 3:
            others = [rows[i][j] for i in range(rank) for j in range(rank) if i != j]
            if not fewer and all(isinstance(entry, float) and entry == 0 for entry in others):
                return self.in_turns(axes, rows, size, origin)
            raise ValueError(
                f"input of shape {self.shape} would be resampled along the axes {axes}, and at most 3 can "
                "be, unless the matrix is diagonal. An axis is left alone if plain numbers map it to itself, "
                "with prefilter=True or an order below 2"
            )
        return self._in_some_axes(axes, rows, size, origin, fewer)

    def in_turns(
        self, axes: list[int], rows: Rows, size: Sequence[int], origin: Sequence[float] = ()
    ) -> Array:
        """Resample any number of ``axes`` by a diagonal matrix, up to three at a time.

        Those that shrink go first, so that the arrays in between are small.
        """
        self._fits(tuple(size))
        left = sorted(axes, key=lambda axis: size[axis] / max(self.shape[axis], 1))
        while len(left) > 3:
            count = min(max(sum([size[i] < self.shape[i] for i in left]), len(left) - 3), 3)
            self.advance(sorted(left[:count]), rows, size, origin)
            left = left[count:]
        return self._in_some_axes(sorted(left), rows, size, origin)

    def advance(self, axes: list[int], rows: Rows, size: Sequence[int], origin: Sequence[float] = ()) -> None:
        """Resample some axes, without rounding, and let the result take the input's place."""
        arrays = self.arrays
        wanted = self.buffer, self.dtype, self.is_swapped, self.long_fill, self.fills[0]
        self.buffer, self.is_swapped = None, False
        if self.mode != "nearest":
            self.dtype, self.long_fill = self._real(), None
            if arrays.dtype in PARTS:
                self.dtype = "complex64" if self.dtype == "float32" else "complex128"
        arrays.input = self._in_some_axes(axes, rows, size, origin)
        arrays.dtype, self.shape = self.dtype, tuple(arrays.input.shape)
        self.buffer, self.dtype, self.is_swapped, self.long_fill, self.fills[0] = wanted

    def _in_some_axes(
        self, axes: list[int], rows: Rows, size: Sequence[int], origin: Sequence[float], fewer: int = 0
    ) -> Array:
        """Resample ``axes``, given a row, a length and an origin for every axis."""
        if (rank := len(rows)) == len(axes):
            return self.in_axes(axes, rows, size, origin, fewer)
        rows = [[rows[i][j] for j in (*axes, rank)] for i in axes]
        return self.in_axes(axes, rows, [size[i] for i in axes], [origin[i] for i in axes if origin], fewer)

    def _stays(self, axis: int, rows: Rows, size: Sequence[int], origin: Sequence[float]) -> bool:
        """Say whether the axis is mapped to itself, and so can count among the channels."""
        offset, unmoved = rows[axis][-1], -origin[axis] if origin else 0.0
        if not isinstance(offset, float) or offset != unmoved:
            return False
        line = [*rows[axis][:-1], *[row[axis] for row in rows]]
        if self.blurs or size[axis] != self.shape[axis] or not _are_floats(line):
            return False
        unit = [float(i == axis) for i in range(len(rows))]
        return line == [*unit, *unit]

    def _positions(self, rows: Rows, shape: Sequence[int]) -> Array:
        """List the positions for a result with more axes than the input, which no warp can give."""
        check.integer("the product of output_shape", math.prod(shape), 0)
        indices = [self.arrays.floats("index", index) for index in np.indices(shape, sparse=True)]
        return self.arrays.xp.stack(
            [sum([index * row[i] for i, index in enumerate(indices)], row[-1]) for row in rows]
        )

    def in_axes(
        self, axes: list[int], rows: Rows, size: Sequence[int], origin: Sequence[float] = (), fewer: int = 0
    ) -> Array:
        """Resample ``axes`` to ``size``. The result lacks the first ``fewer`` axes, which have length 1."""
        arrays, entries = self.arrays, [entry for row in rows for entry in row]
        is_listed = _are_floats(entries)
        if is_listed and self.buffer is None and self.long_fill is None and not (fewer or self.is_swapped):
            options = self._options("warp", size, self.fills[0], len(axes), entries, origin)
            if (result := repeats.warped(arrays, self.dtype, axes, options, self.key)) is not None:
                return result
        framework, rank = arrays.framework, len(self.shape)
        shape = [size[axes.index(i)] if i in axes else self.shape[i] for i in range(rank)]
        before = [i for i in range(axes[-1]) if i not in axes]
        order = [*before, *axes, *range(axes[-1] + 1, rank)]
        outer, inner = math.prod([shape[i] for i in before]), math.prod(shape[axes[-1] + 1 :])
        lengths, nhwc = [self.shape[i] for i in axes], inner > 1
        matrix = None if is_listed else arrays.floats("matrix", entries).reshape(1, len(axes), len(axes) + 1)

        def compute(image: Array, fill: float, dtype: str) -> Array:
            image = framework.permute(image, order)
            image = image.reshape((outer, *lengths, inner) if nhwc else (inner, outer, *lengths))
            checks.spatial("input", image, nhwc)
            options = self._options("warp", size, fill, len(axes), entries if is_listed else (), origin)
            call = Call(framework, WARP, (image, None, matrix), options, nhwc)
            result = conversion.run(call, dtype, arrays.widest)
            result = result.reshape([shape[i] for i in order])
            return framework.permute(result, [order.index(i) for i in range(rank)]).reshape(shape[fewer:])

        def write(out: np.ndarray, image: np.ndarray, where: Array, fill: float) -> None:
            options = self._options("warp", size, fill, len(axes), entries if is_listed else (), origin)
            in_place.warp(out[(None,) * fewer], image, where, axes, options)

        self._fits(tuple(shape[fewer:]))
        return self._result(write, compute, matrix, tuple(shape[fewer:]))

    def _options(
        self, verb: str, size: Sequence[int], fill: float, rank: int, entries: Row = (), origin: Row = ()
    ) -> Sampler:
        like = "scipy_raw" if self.blurs else "scipy"
        return Sampler(
            verb, tuple(size), self.mode, self.border, fill, like, tuple(entries), tuple(origin), (0,) * rank
        )

    def _fits(self, shape: tuple[int, ...]) -> None:
        if self.buffer is not None:
            check.shape("output", self.buffer, shape, "the shape of the result")

    def _result(
        self, write: Callable[..., None], compute: Callable[..., Array], where: Array, shape: tuple[int, ...]
    ) -> Array:
        def run(fill: float) -> Array:
            self.fills[0] = fill
            result = self._in_place(write, where, shape)
            return self._delivered(self._run(compute, shape)) if result is None else result

        if self.long_fill is None:
            return run(self.fills[0])
        buffer, self.buffer = self.buffer, None
        result = fills.exactly(self.arrays.framework, run, self.long_fill)
        self.buffer = buffer
        return self._delivered(result)

    def _in_place(
        self, write: Callable[..., None], where: Array | None, shape: tuple[int, ...]
    ) -> Array | None:
        """Return the result if the kernels can ``write`` it from the arrays' own memory, or else None."""
        arrays, out = self.arrays, self.buffer
        if 0 in shape or not all(0 < n <= check.LIMIT for n in self.shape):
            return None
        is_alike = out is None and self.dtype == arrays.dtype != "bool" and not self.is_swapped
        is_small = max(math.prod(shape), math.prod(self.shape)) <= in_place.PIECE
        if is_alike and is_small and arrays.library != "jax":  # the operator is quicker to call
            return None
        if not (views := arrays.in_memory(arrays.input, where, out)):
            return None
        image, where, target = views
        if out is None or any(x is not None and np.may_share_memory(target, x) for x in (image, where)):
            dtype = self._numpy_dtype() if self.is_swapped and arrays.library == "numpy" else self.dtype
            out = arrays.empty(shape, dtype)
            target = (arrays.in_memory(out) or [])[0]
        elif arrays.library == "torch":
            out[:0] = 0  # PyTorch checks that it may be written, and counts it as changed
        if self.dtype not in PARTS:
            write(target, image, where, self.fills[0])
        else:
            write(target.real, image.real, where, self.fills[0])
            if arrays.dtype in PARTS:
                write(target.imag, image.imag, where, self.fills[1])
            else:
                target.imag = 0
        if arrays.library == "jax":
            sharding = arrays.input.sharding if arrays.input.committed else None
            return sys.modules["jax"].device_put(out, sharding)
        return out if self.buffer is None or out is self.buffer else self._delivered(out)

    def _numpy_dtype(self) -> np.dtype:
        is_swapped = self.is_swapped and self.arrays.library == "numpy"
        return np.dtype(self.dtype).newbyteorder() if is_swapped else np.dtype(self.dtype)

    def _real(self) -> str:
        """Return the float type that is precise enough for both the input and the result."""
        is_narrow = self.arrays.dtype in (*_IN_FLOAT32, "bool", "int8", "uint8", "int16", "uint16")
        return "float32" if is_narrow and self.dtype in _IN_FLOAT32 else self.arrays.widest

    def _run(self, compute: Callable[[Array, float, str], Array], shape: tuple[int, ...]) -> Array:
        """Convert dtypes around ``compute``, which takes a real image, its fill and the result's dtype."""
        arrays, given, wanted = self.arrays, self.arrays.dtype, self.dtype
        if 0 in self.shape and 0 in shape:
            return arrays.input.reshape(shape)
        if given == wanted and given not in PARTS and (given != "bool" or self.mode == "nearest"):
            return compute(arrays.input, self.fills[0], given)
        real = self._real()
        parts = (arrays.input.real, arrays.input.imag) if given in PARTS else (arrays.input,)
        results = [compute(part, self.fills[i], real) for i, part in enumerate(parts)]
        if given in PARTS:
            return arrays.complex(*results)
        if wanted == "bool":
            return in_place.is_true(results[0], 8 if real == "float64" else 4)
        if wanted in check.INTEGERS:
            return reference.rounded(results[0], getattr(arrays.xp, wanted))
        return results[0]

    def _delivered(self, result: Array) -> Array:
        if self.buffer is not None:
            self.buffer[...] = result
            return self.buffer
        if self.arrays.library == "numpy":
            return np.ascontiguousarray(result, self._numpy_dtype())
        result = self.arrays.cast(result, self.dtype)
        return result.contiguous() if self.arrays.library == "torch" else result


def _are_floats(entries: Row) -> bool:
    return False not in [isinstance(entry, float) for entry in entries]


def _fills(cval: Array, is_complex: bool) -> list[float]:
    """Return the fill of the real part, and for complex input that of the imaginary part."""
    if type(cval) is float and not is_complex:
        return [plain(cval)]
    value = cval
    if not isinstance(cval, (float, int)) and getattr(cval, "ndim", None) == 0:
        if getattr(cval, "requires_grad", False):
            raise TypeError("cval gets no gradient: give a number")
        value = cval.item()
    if not isinstance(value, (float, int, numbers.Complex if is_complex else numbers.Real)):
        raise TypeError(f"cval must be a {'' if is_complex else 'real '}number, got {cval!r}")
    parts = (value.real, value.imag) if is_complex else (value,)
    return [plain(part) for part in parts]
