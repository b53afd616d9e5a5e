"""The errors of compiled operators, so that an ``except`` clause written for one holds for its stand-in."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Mismatch(ValueError, RuntimeError):
    """subpixel raises the first for arguments that do not fit together, and compiled operators the second."""


class WrongType(TypeError, RuntimeError):
    """Compiled operators raise the first for what is not a tensor, and the second for a dtype."""


def as_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """``function``, with refusals that are also what a compiled operator raises."""

    @functools.wraps(function)
    def compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            raise Mismatch(*error.args).with_traceback(error.__traceback__) from None
        except (TypeError, AttributeError) as error:  # the second, from using something else as a tensor
            raise WrongType(*error.args).with_traceback(error.__traceback__) from None

    # torch.compile's limit on recompiling goes by the code object.
    compiled.__code__ = compiled.__code__.replace(co_name=compiled.__name__)  # type: ignore[attr-defined]
    return compiled
