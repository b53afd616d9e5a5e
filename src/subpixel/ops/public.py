"""What every public operator does around its own argument checks."""

import functools
import inspect
import itertools
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.frameworks import adapters, shortcut

Function = TypeVar("Function", bound=Callable[..., object])
Arguments = dict[str, Any]
Correction = tuple[Arguments, str]  # other values for some arguments, and the advice to give if they fit
Mistake = Callable[[Arguments], Correction | None]  # it looks at the arguments of a call that was refused

BINDERS: dict[Callable[..., Array], Callable[..., Any]] = {}
"""For each public operator, the function that checks its arguments."""

deferred: Callable[..., Array] = Call
"""``Call``, typed as the array that the caller of a :func:`public` function gets in its place."""


def public(*mistakes: Mistake, scripted: str = "") -> Callable[[Function], Function]:
    """Make an operator of a function that checks its arguments and returns a ``Call``, or else the result.

    ``torch.fx`` records the operator as one node. An error names those of ``mistakes`` that explain it.
    TorchScript, which cannot read the checks, compiles the function named ``scripted`` in its place.
    A repeated call skips all checks but the call's ``check_values``.
    """

    def decorate(bind: Function) -> Function:
        @functools.wraps(bind)
        def operator(*args: object, **kwargs: object) -> Array:
            if (result := shortcut.recall(bind, args, kwargs)) is not None:
                return result
            key, arrays = shortcut.identify(bind, args, kwargs)
            if key and (result := shortcut.attempt(key, arrays)) is not None:
                return result
            try:
                if adapters.is_tracing():
                    return _traced(bind, args, kwargs)
                call = bind(*args, **kwargs)
            except (TypeError, ValueError) as error:
                if (proxy := adapters.proxy_among((args, kwargs))) is not None:
                    return proxy.tracer.create_proxy("call_function", operator, args, kwargs)
                if isinstance(error, ValueError) and adapters.is_concrete():
                    error.args = (f"{error}{_explanation(bind, args, kwargs, mistakes)}",)
                raise
            if not isinstance(call, Call):
                return call
            result = call.framework.run(call)
            if key:
                shortcut.learn(bind, args, kwargs, key, call, result)
            return result

        with_own_code(operator, bind.__name__)
        if scripted:
            vars(operator)["__prepare_scriptable__"] = lambda: _scriptable(pkgutil.resolve_name(scripted))
        BINDERS[operator] = bind
        return cast(Function, operator)

    return decorate


def with_own_code(wrapper: Function, name: str) -> Function:
    """Give a wrapper a named code object of its own: profilers and the limit on recompiling go by that."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    return wrapper


def _scriptable(function: object) -> object:
    """Return what TorchScript compiles for ``function``. Under ``patch()`` it is a copy of the original."""
    return getattr(function, "__prepare_scriptable__", lambda: function)()


def _traced(bind: Callable[..., object], args: Sequence[object], kwargs: Arguments) -> Array:
    with warnings.catch_warnings():  # the checks compare traced sizes, but the result does not depend on that
        warnings.simplefilter("ignore", sys.modules["torch"].jit.TracerWarning)
        call = bind(*args, **kwargs)
        return call.framework.run(call) if isinstance(call, Call) else call


def _explanation(
    bind: Callable[..., object], args: Sequence[object], kwargs: Arguments, mistakes: Sequence[Mistake]
) -> str:
    """Return the advice for the fewest mistakes whose correction makes the call valid."""
    bound = inspect.signature(bind).bind(*args, **kwargs)
    bound.apply_defaults()
    possible = [found for mistake in mistakes if (found := mistake(bound.arguments))]
    for count in range(1, len(possible) + 1):
        for chosen in itertools.combinations(possible, count):
            corrected = {name: value for changes, _ in chosen for name, value in changes.items()}
            try:
                bind(**bound.arguments | corrected)
            except (TypeError, ValueError):
                continue
            return "".join(f". {advice}" for _, advice in chosen)
    return ""


def other_format(arguments: Arguments) -> Correction | None:
    given = arguments["data_format"]
    if not isinstance(given, str) or given not in ("NCHW", "NHWC"):
        return None
    other = "NHWC" if given == "NCHW" else "NCHW"
    return {"data_format": other}, f"The shapes would fit data_format={other!r}"


def forgotten_padding(arguments: Arguments) -> Correction | None:
    if not isinstance(arguments["padding"], int) or arguments["padding"] != 0:
        return None
    advice = "No padding was given: the shapes would fit padding='same', which is padding=1 for a 3×3 kernel"
    return {"padding": "same"}, advice


def kernel_first(order: tuple[int, ...], remedy: str = "") -> Mistake:
    """Describe the mistake of a weight in Flax's and Keras's order, which ``order`` turns into ours."""

    def mistake(arguments: Arguments) -> Correction | None:
        weight = arguments["weight"]
        if getattr(weight, "ndim", None) != len(order):
            return None
        advice = f"The weight looks like a Flax or Keras kernel in {'DHWIO'[-len(order) :]} order"
        advice += f": transpose it by {order}{remedy}"
        return {"weight": adapters.of("weight", weight).permute(weight, order)}, advice

    return mistake
