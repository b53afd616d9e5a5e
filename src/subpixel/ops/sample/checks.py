"""The argument checks of the sampler's functions."""

from collections.abc import Sequence

from subpixel.core import taps
from subpixel.core.call import Adapter, Framework
from subpixel.core.record import Array
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check

_MODES = (*taps.MODES, *taps.SYNONYMS)


def arrays(
    name: str, image: Array, where_name: str, where: Array | None, takes_bool: bool = False
) -> tuple[Framework, Array]:
    """Return the framework and the positions. Those of an integer or boolean image get no gradient."""
    framework = adapters.of(name, image, (where,))
    dtype = framework.dtype_name(image)
    if dtype not in check.FLOATS and dtype not in check.INTEGERS and not (dtype == "bool" and takes_bool):
        others = "" if name == "values" else ", or booleans with mode='nearest'"
        raise TypeError(f"{name} must hold floats or integers{others}, got {dtype}")
    check.unmasked(name, image)
    if where is None and where_name == "matrix":
        return framework, None
    check.companion(framework, where_name, where, name, image)
    if (given := framework.dtype_name(where)) in check.INTEGERS:
        if framework.NAME == "numpy":  # `vjp` gives these a gradient, which needs floats
            where = framework.cast(where, "float64")
    elif given not in check.FLOATS:
        raise TypeError(f"{where_name} must hold floats or integers, got {given}")
    return framework, where if dtype in check.FLOATS else framework.stop_gradient(where)


def spatial(name: str, image: Array, nhwc: bool) -> tuple[int, ...]:
    if not 3 <= image.ndim <= 5:
        axes = "N, one to three spatial axes, C" if nhwc else "N, C, one to three spatial axes"
        raise ValueError(f"{name} must have 3 to 5 axes ({axes}), got shape {tuple(image.shape)}")
    lengths = tuple(image.shape[1:-1] if nhwc else image.shape[2:])
    for n in lengths:
        if n == 0 or (type(n) is int and adapters.is_concrete() and n > check.LIMIT):
            raise ValueError(f"{name} must have 1 to {check.LIMIT} pixels on each axis, got {lengths}")
    return lengths


def batch(name: str, array: Array, other_name: str, other: Array) -> None:
    if array.shape[0] != other.shape[0] and array.shape[0] != 1 and other.shape[0] != 1:
        raise ValueError(
            f"{name} has a batch of {array.shape[0]}, expected 1 or the {other.shape[0]} of {other_name}"
        )


def points(name: str, array: Array, rank: int, other_name: str, other: Array) -> None:
    if array.ndim < 2 or array.shape[-1] != rank:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, expected (N, ..., {rank}) "
            f"for {other_name} of shape {tuple(other.shape)}"
        )
    batch(name, array, other_name, other)


def size(value: object, rank: int, low: int) -> tuple[int, ...]:
    lengths = tuple(value) if check.is_sequence(value) else (value,) * rank
    if len(lengths) != rank:
        raise ValueError(f"size must be an integer or {rank} of them, got {value!r}")
    return tuple([check.integer("size", n, low) for n in lengths])


def mode(name: str, prefilter: object) -> tuple[str, str]:
    """Return ``Sampler.mode`` and ``Sampler.like``."""
    kernel = taps.SYNONYMS.get(check.choice("mode", name, _MODES), name)
    return kernel, "raw" if not check.flag("prefilter", prefilter) and kernel in taps.POLES else ""


def fill(border: str, value: object) -> float:
    """Check the border and the fill that goes with it. Return the fill as a float."""
    check.choice("border", border, taps.BORDERS)
    number = check.fill_value("fill", value)
    if border != "constant" and number != 0:
        raise check.no_effect("fill", f"border='constant', not {border!r}")
    return number


def flow(framework: Adapter, array: Array, lengths: Sequence[int], nhwc: bool) -> Array:
    rank, shape = len(lengths), tuple(array.shape[1:])
    first, last = (rank, *lengths), (*lengths, rank)
    if shape == (last if nhwc else first):
        return array
    if nhwc and shape == first:  # only one order fits
        return framework.permute(array, (0, *range(2, rank + 2), 1))
    raise ValueError(
        f"flow has shape {tuple(array.shape)}, expected a batch of {last if nhwc else first}: "
        "a component for each axis, at each pixel of the result"
    )


def matrix_shape(shape: tuple[int, ...], rank: int) -> None:
    if len(shape) not in (2, 3) or shape[-2:] not in ((rank, rank + 1), (rank + 1, rank + 1)):
        raise ValueError(
            f"matrix has shape {shape}, expected {(rank, rank + 1)} or {(rank + 1, rank + 1)}, "
            "or a batch of those"
        )


def listed_matrix(rows: Array, rank: int) -> tuple[float, ...]:
    if not all(check.is_sequence(row) and len(row) == rank + 1 for row in rows):
        raise ValueError(f"matrix must have rows of {rank + 1} numbers, got {rows!r}")
    matrix_shape((len(rows), rank + 1), rank)
    if any(getattr(entry, "requires_grad", False) for row in rows for entry in row):
        raise TypeError("matrix is a list, whose tensors would get no gradient: stack them into one")
    return tuple([check.real("matrix", entry) for row in rows for entry in row])
