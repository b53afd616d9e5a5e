"""Errors that a program written for SciPy catches."""

import functools
from typing import cast

from subpixel.ops.public import Function, with_own_code


class ArgumentError(ValueError, TypeError, RuntimeError):
    """A bad argument. SciPy raises each of these three for one or another, and most often the last."""


def raises_as_scipy(function: Function) -> Function:
    """Turn the function's complaints about its arguments into :class:`ArgumentError`."""

    @functools.wraps(function)
    def checked(*args: object, **kwargs: object) -> object:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if type(error) not in (TypeError, ValueError):  # a framework's own, such as JAX's for a tracer
                raise
            raise ArgumentError(*error.args).with_traceback(error.__traceback__) from error.__cause__

    return cast(Function, with_own_code(checked, function.__name__))
