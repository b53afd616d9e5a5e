"""The argument checks of the sampler's functions."""

import math
import sys
from collections.abc import Sequence

from subpixel.core import taps
from subpixel.core.call import Adapter, Call, Framework
from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check
from subpixel.ops.fills import filled, long_integer

_MODES = (*taps.MODES, *taps.SYNONYMS)
_READING_MODES = (*_MODES, "label")


def arrays(
    name: str, image: Array, where_name: str, where: Array, takes_bool: bool = False
) -> tuple[Framework, Array]:
    """Check an image and its positions. Return the framework and the positions."""
    framework = pixels(name, image, (where,), "nearest" if takes_bool else "")
    return framework, positions(framework, where_name, where, name, image)


def pixels(name: str, image: Array, others: Sequence[object], mode: str) -> Framework:
    """Check that an image has a dtype for ``mode``. Return its framework, in which ``others`` have a say."""
    framework = adapters.of(name, image, others)
    dtype = framework.dtype_name(image)
    if dtype not in check.INTEGERS and not (dtype == "bool" and mode in ("nearest", "label")):
        if mode == "label":
            raise TypeError(f"{name} must hold integers or booleans for mode='label', got {dtype}")
        if dtype not in check.FLOATS:
            more = "" if name == "values" else ", or booleans with mode='nearest' or 'label'"
            raise TypeError(f"{name} must hold floats or integers{more}, got {dtype}")
    check.unmasked(name, image)
    return framework


def positions(framework: Framework, where_name: str, where: Array, name: str, image: Array) -> Array:
    """Check and return points, a flow or a matrix. Those of an integer or boolean image get no gradient."""
    check.companion(framework, where_name, where, name, image)
    if (given := framework.dtype_name(where)) in check.INTEGERS:
        if framework.NAME == "numpy":  # `vjp` gives these a gradient, which needs floats
            where = framework.cast(where, "float64")
    elif given not in check.FLOATS:
        raise TypeError(f"{where_name} must hold floats or integers, got {given}")
    return where if framework.dtype_name(image) in check.FLOATS else framework.stop_gradient(where)


def spatial(name: str, image: Array, nhwc: bool) -> tuple[int, ...]:
    if not 3 <= image.ndim <= 5:
        axes = "N, one to three spatial axes, C" if nhwc else "N, C, one to three spatial axes"
        raise ValueError(f"{name} must have 3 to 5 axes ({axes}), got shape {tuple(image.shape)}")
    return _with_pixels(name, tuple(image.shape[1:-1] if nhwc else image.shape[2:]))


def _with_pixels(name: str, lengths: tuple[int, ...]) -> tuple[int, ...]:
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


def mode(name: str, prefilter: object, antialias: object = False, reads: bool = True) -> tuple[str, str]:
    """Return ``Sampler.mode`` and ``Sampler.like``. Only what ``reads`` an image has the label mode."""
    kernel = taps.SYNONYMS.get(check.choice("mode", name, _READING_MODES if reads else _MODES), name)
    is_raw = prefilter is not True and not check.flag("prefilter", prefilter) and kernel in taps.POLES
    if antialias is False or not check.flag("antialias", antialias):
        return ("linear", "label") if kernel == "label" else (kernel, "raw" if is_raw else "")
    if kernel in ("nearest", "label"):
        raise ValueError(f"antialias goes with a mode that blends, such as 'linear', not with {name!r}")
    return kernel, "raw antialias" if is_raw else "antialias"


def fills(border: str, value: Array, channels: int) -> tuple[float, ...]:
    """Check the border and the fill that goes with it. Return one number, or one for each channel."""
    check.choice("border", border, taps.BORDERS)
    if type(value) is float or not check.is_sequence(value):
        numbers = [check.fill_value("fill", value)]
    elif len(value) != channels and len(value) != 1:
        raise ValueError(f"fill must be a number, or one for each of the {channels} channels, got {value!r}")
    elif any(getattr(each, "requires_grad", False) for each in value):
        raise TypeError("fill is a tensor that would get no gradient: detach it")
    else:  # The keys of caches match a NaN only if it is the same object, and take −0.0 for 0.0.
        numbers = [check.fill_value("fill", each) for each in value]
        numbers = [math.nan if number != number else number + 0.0 for number in numbers]
    if border != "constant" and any(number != 0 for number in numbers):
        raise check.no_effect("fill", f"border='constant', not {border!r}")
    return tuple(numbers) or (0.0,)


def with_fills(options: Sampler, numbers: Sequence[float]) -> Sampler:
    """Put one fill, or one for each channel, into options that have none."""
    verb, size, mode, border, _, like, matrix, origin, orders = options
    if len(numbers) == 1 or all(number == numbers[0] for number in numbers):
        return Sampler(verb, size, mode, border, numbers[0], like, matrix, origin, orders)
    return Sampler(verb, size, mode, border, 0.0, f"{like} fills".strip(), matrix, tuple(numbers), orders)


def with_exact_fill(call: Call, fill: Array) -> Array:
    """Return the call, or else its result, with every bit of a fill that only a 64-bit integer holds."""
    is_listed = type(fill) is not float and check.is_sequence(fill)
    if not (is_listed or call.options.like == "label"):
        return filled(call, "fill", fill)
    dtype = call.framework.dtype_name(call.arrays[0])
    picks = call.options.like.startswith("label") or call.options.mode == "nearest"
    for each in fill if is_listed else [fill]:
        whole = long_integer(each, dtype, picks)
        if whole is not None and int(float(whole)) != whole:
            raise ValueError(
                f"fill must be a number that float64 holds, in a sequence or as a label, got {whole}"
            )
    return call


def flow(framework: Adapter, array: Array, lengths: Sequence[int], nhwc: bool, is_single: bool) -> Array:
    """``is_single`` says that it is the flow of one picture, and has no batch axis."""
    rank, shape = len(lengths), tuple(array.shape if is_single else array.shape[1:])
    first, last = (rank, *lengths), (*lengths, rank)
    if shape == (last if nhwc else first):
        return array
    if nhwc and shape == first and not is_single:  # only one order fits
        return framework.permute(array, (0, *range(2, rank + 2), 1))
    raise ValueError(
        f"flow has shape {tuple(array.shape)}, expected {'' if is_single else 'a batch of '}"
        f"{last if nhwc else first}: a component for each axis, at each pixel of the result"
    )


def one_picture(image: Array, data_format: str) -> tuple[int, ...]:
    """Check an image of the format "CHW" or "HWC". Return its channels, its height and its width."""
    shape = tuple(image.shape)
    if len(shape) not in (2, 3):
        raise ValueError(
            f"data_format {data_format!r} is for one image, of 2 or 3 axes, but input has shape {shape}: "
            f"for a batch, pass 'N{data_format}'"
        )
    channels, *lengths = (
        (1, *shape) if len(shape) == 2 else shape if data_format == "CHW" else (shape[2], *shape[:2])
    )
    return channels, *_with_pixels("input", tuple(lengths))


def _beside(tensor: Array, matrix: Array) -> Array:
    """Copy a NumPy matrix to the device of a tensor."""
    check.unmasked("matrix", matrix)
    if adapters.is_concrete() and matrix.dtype.kind not in "fiu":
        raise TypeError(f"matrix must hold floats or integers, got {matrix.dtype}")
    copy = matrix.astype("float32" if tensor.is_mps else "float64")
    return sys.modules["torch"].as_tensor(copy, device=tensor.device)


def matrix(framework: Framework, given: Array, image: Array, rank: int) -> tuple[Array, tuple[float, ...]]:
    """Return a matrix as a batch of arrays, or else as its numbers, row by row."""
    if given is None or isinstance(given, (list, tuple)):
        return None, () if given is None else listed_matrix(given, rank)
    if framework.NAME == "torch" and adapters.is_instance(given, "numpy", "ndarray"):
        given = _beside(image, given)
    given = positions(framework, "matrix", given, "input", image)
    matrix_shape(tuple(given.shape), rank)
    return given if given.ndim == 3 else given[None], ()


def batches(image: Array, flow: Array, matrices: Array, is_single: bool) -> None:
    """Check that the batches of a warp agree. One picture and its flow have none."""
    if is_single and matrices is not None and matrices.shape[0] != 1:
        raise ValueError(f"matrix has a batch of {matrices.shape[0]}, but input is one image")
    if not is_single and flow is not None:
        batch("flow", flow, "input", image)
    if not is_single and matrices is not None:
        batch("matrix", matrices, "input", image)
        if flow is not None:
            batch("matrix", matrices, "flow", flow)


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
