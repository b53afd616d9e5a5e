"""How a replacement turns a call down: to hand it to the original, or as a compiled operator would."""

import functools
from collections.abc import Callable
from typing import Any

from subpixel.ops.public import with_own_code

Function = Callable[..., Any]


class Declined(Exception):
    """A replacement raises this to leave a valid call to the original. The message goes into the report."""


# One that ``torch.compile`` traces returns this instead, since older releases cannot follow the ``raise``.
UNSUPPORTED = Declined()


class Mismatch(ValueError, RuntimeError):
    """Arguments do not fit together. subpixel raises the first base for that, compiled code the second."""


class WrongType(TypeError, RuntimeError):
    """Compiled operators raise the first base for what is not a tensor, and the second for a wrong dtype."""


def as_compiled(function: Function) -> Function:
    """Wrap ``function`` so that an ``except`` clause written for a compiled operator catches its errors."""

    @functools.wraps(function)
    def compiled(*args: object, **kwargs: object) -> object:
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            raise Mismatch(*error.args).with_traceback(error.__traceback__) from None
        except (TypeError, AttributeError) as error:  # the second, from using something else as a tensor
            raise WrongType(*error.args).with_traceback(error.__traceback__) from None

    return with_own_code(compiled, compiled.__name__)
