"""Gradients for NumPy users."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Literal, get_args

from subpixel import settings
from subpixel.core.annotations import NDArray
from subpixel.core.call import Call, NumPyAdapter
from subpixel.core.record import Array, Role, Shape
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check
from subpixel.ops.public import BINDERS, Arguments

Request = Literal["write", "add", "null"]
REQUESTS = get_args(Request)


def _is_numpy(value: object) -> bool:
    return adapters.is_instance(value, "numpy", "ndarray")


def vjp(fn: Callable[..., object], /, *args: object, **kwargs: object) -> tuple[NDArray, "_Pullback"]:
    """Call the operator ``fn`` on NumPy arrays; return its result and a function for its gradients.

    ``fn`` may be a ``functools.partial`` of an operator.

    ``pullback(dy, req=None, out=None)`` takes the gradient of the result and returns a dict of
    gradients by argument name, each with its argument's shape and dtype. ``req`` gives a request
    for any argument:

    - ``"write"``, the default: compute the gradient, into ``out[name]`` if that is given.
    - ``"add"``: add it to ``out[name]``.
    - ``"null"``: do not compute it; it is not in the dict.

    Boxes have a gradient only with ``box_grad=True``; a list of boxes gets a list. The pullback may
    be called many times. It keeps copies of what it needs, so the arguments and the result may be changed.

    >>> result, pullback = sp.vjp(sp.sample, np.array([[[10.0, 20.0]]]), np.array([[[0.25]]]))
    >>> pullback(np.ones_like(result))
    {'input': array([[[0.75, 0.25]]]), 'positions': array([[[10.]]])}
    """
    while isinstance(fn, functools.partial):
        args, kwargs = (*fn.args, *args), fn.keywords | kwargs
        fn = fn.func
    if not callable(fn) or fn not in BINDERS:
        names = ", ".join(operator.__name__ for operator in BINDERS)
        raise TypeError(f"fn must be one of subpixel's operators ({names}), got {fn!r}")
    bound = inspect.signature(fn).bind(*args, **kwargs)
    bound.apply_defaults()
    name, first = next(iter(bound.arguments.items()))
    framework = adapters.of(name, first, bound.arguments.values()) if _is_numpy(first) else None
    if framework is None or framework.NAME != "numpy":
        name = name if not _is_numpy(first) else "another argument"
        raise TypeError(
            f"vjp takes NumPy arrays, but {name} is not one; "
            "PyTorch and JAX differentiate the operators themselves"
        )
    if settings.choice.backend == "reference":
        raise RuntimeError("backend 'reference' has no gradients for NumPy: PyTorch or JAX derives them")
    call = BINDERS[fn](**bound.arguments)
    if framework.dtype_name(first) not in check.FLOATS:
        raise TypeError(f"{name} must be a float array to have a gradient, got {first.dtype}")
    if "cpu" not in call.operator.backends:
        raise RuntimeError(
            f"{call.operator.name} has no CPU kernels, and so no gradients for NumPy: use PyTorch or JAX"
        )
    result = call.framework.run(call)
    return result, _Pullback(framework, call, bound.arguments, result.shape)


class _Pullback:
    def __init__(self, framework: NumPyAdapter, call: Call, arguments: Arguments, shape: Shape) -> None:
        self._framework, self._shape = framework, shape
        self._operands = {
            operand.name: operand for operand in call.operator.operands if operand.name in arguments
        }
        self._arguments = {
            name: _outline(arguments[name])
            for name, operand in self._operands.items()
            if arguments[name] is not None
            and call.arrays[call.operator.operands.index(operand)] is not None
            and operand.role is not Role.CONSTANT
            and (operand.switch is None or arguments[operand.switch])
        }
        # A source is read only for the gradients of the positions.
        moves = any(self._operands[name].role is Role.POSITION for name in self._arguments)
        arrays = [
            _outline(array) if array is None or (operand.role is Role.SOURCE and not moves) else _copy(array)
            for operand, array in zip(call.operator.operands, call.arrays, strict=True)
        ]
        self._call = call._replace(arrays=tuple(arrays))

    def __call__(
        self, dy: NDArray, req: Mapping[str, Request] | None = None, out: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        call, out = self._call, self._by_name("out", out)
        if not _is_numpy(dy):
            raise TypeError(f"dy must be a NumPy array, got {type(dy).__name__}")
        check.float_arrays({"dy": dy})
        check.shape("dy", dy, self._shape, "the shape of the result")
        requests = self._requests(self._by_name("req", req), out)

        names = [operand.name for operand in call.operator.operands]
        computed = self._framework.gradients(call, dy, [name in requests for name in names])
        # All is checked and computed before the first buffer changes.
        grads = {}
        for name, grad in zip(names, computed, strict=True):
            if name not in requests:
                continue
            if self._operands[name].switch:
                grad = _like_rows(grad, self._arguments[name])
            elif grad.ndim > self._arguments[name].ndim:  # a matrix without its batch axis
                grad = grad[0]
            elif grad.shape != self._arguments[name].shape:  # a flow with its components first
                grad = grad.transpose(0, -1, *range(1, grad.ndim - 1))
            if name in out:
                for buffer, part in zip(_parts(out[name]), _parts(grad), strict=True):
                    buffer[...] = buffer + part if requests[name] == "add" else part
            grads[name] = out.get(name, grad)
        return grads

    def _by_name(self, label: str, given: Mapping[str, Array] | None) -> Mapping[str, Array]:
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            raise TypeError(f"{label} must be a dict by argument name, got {type(given).__name__}")
        for name, value in given.items():
            declined = isinstance(value, str) and value == "null" and name in self._operands
            if name in self._arguments or declined:
                continue
            if name in self._operands and (switch := self._operands[name].switch):
                raise ValueError(f"{label} names {name!r}, which have a gradient only with {switch}=True")
            raise ValueError(f"{label} names {name!r}, expected one of {tuple(self._arguments)}")
        return given

    def _requests(self, req: Mapping[str, str], out: Mapping[str, Array]) -> dict[str, str]:
        """Check the requests and their buffers, and return those other than "null"."""
        requests = {}
        for name, argument in self._arguments.items():
            request = check.choice(f"req[{name!r}]", req.get(name, "write"), REQUESTS)
            if request == "null":
                continue
            if name in out:
                _check_buffer(f"out[{name!r}]", out[name], argument)
            elif request == "add":
                raise ValueError(f"req[{name!r}] is 'add', which needs a buffer in out[{name!r}]")
            requests[name] = request
        return requests


def _outline(value: Array) -> Array:
    """View an array or a list of them, which keeps their shapes and dtypes but not their values."""
    if isinstance(value, (list, tuple)):
        return [*map(_outline, value)]
    return None if value is None else value.view()


def _copy(array: Array) -> Array:
    """Copy an array in its own memory order. An axis that is broadcast stays so."""
    import numpy as np

    if array.size == 0:  # its strides may be 0 though nothing is broadcast
        return array
    stored = np.asarray(array)[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to(stored.copy("K"), array.shape) if stored.size < array.size else stored.copy("K")


def _parts(value: Array) -> list[Array]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _check_buffer(label: str, buffers: Array, arguments: Array) -> None:
    if not isinstance(arguments, (list, tuple)):
        buffers = [buffers]
    if len(_parts(buffers)) != len(_parts(arguments)):
        raise ValueError(f"{label} must hold {len(_parts(arguments))} arrays, like the argument")
    for buffer, argument in zip(_parts(buffers), _parts(arguments), strict=True):
        if not _is_numpy(buffer):
            raise TypeError(f"{label} must be a NumPy array, got {type(buffer).__name__}")
        check.float_arrays({label: buffer})
        check.shape(label, buffer, argument.shape, "the shape of the argument")
        if not buffer.flags.writeable:
            raise ValueError(f"{label} is read-only")


def _like_rows(grad: Array, boxes: Array) -> Array:
    """Bring the gradient of (K, 5) rows into the form in which the boxes were given."""
    parts, start = [], 0
    for part in _parts(boxes):
        dtype = part.dtype if part.dtype.name in check.FLOATS else grad.dtype
        parts.append(grad[start : start + len(part), -part.shape[1] :].astype(dtype))
        start += len(part)
    return parts if isinstance(boxes, (list, tuple)) else parts[0]
