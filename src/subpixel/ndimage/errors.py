"""Errors that a program written for SciPy catches."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
Result = TypeVar("Result")


class ArgumentError(ValueError, TypeError, RuntimeError):
    """A bad argument. SciPy raises each of these three for one or another, and most often the last."""


def raises_as_scipy(function: Callable[P, Result]) -> Callable[P, Result]:
    """Turn the function's complaints about its arguments into :class:`ArgumentError`."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if type(error) not in (TypeError, ValueError):  # a framework's own, such as JAX's for a tracer
                raise
            raise ArgumentError(*error.args).with_traceback(error.__traceback__) from error.__cause__

    # torch.compile's limit on recompiling goes by the code object.
    checked.__code__ = checked.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return checked
