"""The CPU kernels as a custom call of XLA, on XLA's own buffers. The handler is made with ctypes.

The structures are the leading fields of those in jaxlib's ``include/xla/ffi/api/c_api.h``. XLA only ever
appends to one, and says how large it is.
"""

import ctypes
import functools
import json
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import jax
import numpy as np

from subpixel.core import cache, first_use
from subpixel.core.layout import memory_order
from subpixel.core.record import OPERATORS, Array, Like, Operand, Step
from subpixel.cpu import memory, program, threads
from subpixel.frameworks.jax import gate, numbers
from subpixel.rules.hessian import Slots

_TARGET = "subpixel"
_API_VERSION = 0, 1  # the oldest with all that is used here
_METADATA, _INTERNAL_ERROR = 1, 13
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_DTYPES = dict(enumerate(map(np.dtype, _NAMES.split()), 1))
_DTYPES |= {15: np.dtype("complex64"), 16: memory.BFLOAT16, 18: np.dtype("complex128")}


def takes(dtype: np.dtype) -> bool:
    return dtype.name == "bfloat16" or dtype.name in [known.name for known in _DTYPES.values()]


def call(step: Step, nhwc: bool, point: Slots, results: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
    """Run a step as a custom call. With ``nhwc``, images cross channels-last, which saves XLA a copy."""
    operands = (Operand("result", image=True), *step.operator.operands)
    point = point[: 2 + len(OPERATORS[step.operator.name].operands)]  # the rest is for the reference
    given = [slot for slot, item in enumerate(point) if item is not None and not isinstance(item, Like)]
    wanted = [slot for slot, want in enumerate(step.wanted) if want]
    arrays = [point[slot] for slot in given]
    orders = [
        memory_order(array.ndim, nhwc and operands[slot].image and array.ndim != operands[slot].jet_rank)
        for slot, array in zip((*given, *wanted), (*arrays, *results), strict=True)
    ]
    # These transposes cancel the caller's. Declaring layouts instead would leave XLA copying the results.
    stored = [
        jax.ShapeDtypeStruct([result.shape[axis] for axis in order], result.dtype)
        for result, order in zip(results, orders[len(given) :], strict=True)
    ]
    first_use.run(_register)
    described = [step.operator.name, step.options, given, wanted, orders]
    found = jax.ffi.ffi_call(_TARGET, stored)(
        *map(jax.lax.transpose, arrays, orders),
        step=json.dumps(described, default=lambda placeholder: {"index": placeholder.index}),
    )
    return [*map(jax.lax.transpose, found, map(_inverse, orders[len(given) :]))]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _structure(**fields: type) -> Any:
    header = [("struct_size", c_size_t), ("extension", c_void_p)]
    return type("Structure", (ctypes.Structure,), {"_fields_": header + list(fields.items())})


class _Text(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))


class _Extension(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", c_void_p))


class _Metadata(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("version", _structure(major=c_int, minor=c_int)),
        ("traits", c_uint32),
    )


_Buffer = _structure(dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _structure(size=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Attributes = _structure(size=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_Text)))
_Error = _structure(message=c_char_p, code=c_int)
_Api = _structure(
    version=_structure(major=c_int, minor=c_int),
    internal=c_void_p,
    create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_Error)),
)
_Frame = _structure(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    arguments=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)
_PART_SIZES = ctypes.sizeof(_Buffers), ctypes.sizeof(_Attributes)


@ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
def _handler(pointer: "ctypes._Pointer[ctypes.Structure]") -> int | None:
    """Run one call, on a thread of XLA's. Return None, or the address of an XLA error if it fails."""
    frame = pointer.contents
    try:
        sizes = frame.struct_size, frame.arguments.struct_size, frame.attributes.struct_size
        if frame.extension and (extension := _Extension.from_address(frame.extension)).type == _METADATA:
            metadata = _Metadata.from_address(extension.metadata)
            metadata.version.struct_size, metadata.traits = ctypes.sizeof(metadata.version), 0
            metadata.version.major, metadata.version.minor = _API_VERSION
        elif sizes[0] < ctypes.sizeof(_Frame) or sizes[1:] != _PART_SIZES:
            raise RuntimeError(
                "this release of XLA has another call frame; use subpixel.backend('reference')"
            )
        else:
            _execute(frame)
    except BaseException as error:  # an exception cannot cross XLA
        message = f"{type(error).__name__}: {error}".encode(errors="replace")
        return frame.api.contents.create_error(_Error(ctypes.sizeof(_Error), None, message, _INTERNAL_ERROR))
    return None


def _execute(frame: ctypes.Structure) -> None:
    text = frame.attributes.items[0].contents
    described = ctypes.string_at(text.start, text.length)
    name, _, given, wanted, orders = _decoded(described)
    point: list[Array] = [None] * (2 + len(OPERATORS[name].operands))  # The last slot is for the numbers.
    results = point.copy()
    order = iter(orders)
    for lined, slots, buffers in ((point, given, frame.arguments), (results, wanted, frame.results)):
        for index, slot in enumerate(slots):
            lined[slot] = _array(buffers.items[index].contents, next(order))
    words, _ = point.pop(), results.pop()
    step = _step(described, b"" if words is None else words.tobytes())
    operands = [result if item is None else item for item, result in zip(point[1:], results[1:], strict=True)]
    step.operator.check(operands, step.options, results[0] if step.is_forward else point[0])
    threads.use_own("JAX")
    with memory.lent_scratch():
        program.fill(step, results, point)


_decoded = cache.cached(json.loads)


@cache.cached
def _step(described: bytes, words: bytes) -> Step:
    name, fields, _, wanted, _ = _decoded(described)
    operator = OPERATORS[name]
    flags = tuple(slot in wanted for slot in range(1 + len(operator.operands)))
    return Step(operator, numbers.restored(operator, fields, words), "cpu", flags)


def _array(buffer: ctypes.Structure, order: Sequence[int]) -> np.ndarray:
    array = memory.borrowed(buffer.data, buffer.dims[: buffer.rank], _DTYPES[buffer.dtype])
    return array.transpose(_inverse(order))


@functools.cache
def _register() -> None:
    error = _Error(ctypes.sizeof(_Error), None, b"Python is shutting down", _INTERNAL_ERROR)
    entry = gate.before(_handler, error, _Frame.api.offset, _Api.create_error.offset, jax.device_count("cpu"))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(ctypes.c_void_p(entry)), platform="cpu")
