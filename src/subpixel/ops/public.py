"""What every public operator does around its own argument checks."""

import functools
import inspect
import itertools
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.frameworks import adapters, shortcut

P = ParamSpec("P")
Result = TypeVar("Result")

Mistake = Callable[[dict[str, Any]], tuple[dict[str, Any], str] | None]
"""From a refused call's arguments: a correction that may apply, and what to say if it does."""

BINDERS: dict[Callable[..., Array], Callable[..., Any]] = {}


def public(
    *mistakes: Mistake, scripted: str = "", reads_values: bool = False
) -> Callable[[Callable[P, Any]], Callable[P, Array]]:
    """Make an operator of a function that checks its arguments and returns a ``Call``, or else the result.

    ``torch.fx`` records the operator as one node. An error names those of ``mistakes`` that explain it.
    TorchScript, which cannot read the checks, compiles the function named ``scripted`` in its place.
    A repeated call skips the checks, unless the function ``reads_values`` of its operands.
    """

    def decorate(bind: Callable[P, Any]) -> Callable[P, Array]:
        @functools.wraps(bind)
        def operator(*args: P.args, **kwargs: P.kwargs) -> Array:
            key = None
            if not reads_values and adapters.is_concrete():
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
                shortcut.learn(key, call, arrays, result)
            return result

        with_own_code(operator, bind.__name__)
        if scripted:
            vars(operator)["__prepare_scriptable__"] = lambda: _scriptable(pkgutil.resolve_name(scripted))
        BINDERS[operator] = bind
        return operator

    return decorate


def with_own_code(wrapper: Callable[P, Result], name: str) -> Callable[P, Result]:
    """Give a wrapper a named code object of its own: profilers and the limit on recompiling go by that."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    return wrapper


def _scriptable(function: Any) -> Any:
    """Under ``patch()``, that is a copy of the original."""
    return getattr(function, "__prepare_scriptable__", lambda: function)()


def _traced(bind: Callable[..., Any], args: Any, kwargs: Any) -> Array:
    with warnings.catch_warnings():  # the checks compare traced sizes, but the result does not depend on that
        warnings.simplefilter("ignore", sys.modules["torch"].jit.TracerWarning)
        call = bind(*args, **kwargs)
        return call.framework.run(call) if isinstance(call, Call) else call


def _explanation(bind: Callable[..., Any], args: Any, kwargs: Any, mistakes: Sequence[Mistake]) -> str:
    """The fewest mistakes whose correction makes the call valid."""
    bound = inspect.signature(bind).bind(*args, **kwargs)
    bound.apply_defaults()
    possible = [found for mistake in mistakes if (found := mistake(bound.arguments))]
    for count in range(1, len(possible) + 1):
        for chosen in itertools.combinations(possible, count):
            try:
                bind(
                    **bound.arguments
                    | {name: value for changes, _ in chosen for name, value in changes.items()}
                )
            except (TypeError, ValueError):
                continue
            return "".join(f". {advice}" for _, advice in chosen)
    return ""


def other_format(arguments: dict[str, Any]) -> tuple[dict[str, Any], str] | None:
    given = arguments["data_format"]
    if not isinstance(given, str) or given not in ("NCHW", "NHWC"):
        return None
    other = "NHWC" if given == "NCHW" else "NCHW"
    return {"data_format": other}, f"The shapes would fit data_format={other!r}"


def forgotten_padding(arguments: dict[str, Any]) -> tuple[dict[str, Any], str] | None:
    if not isinstance(arguments["padding"], int) or arguments["padding"] != 0:
        return None
    advice = "No padding was given: the shapes would fit padding='same', which is padding=1 for a 3×3 kernel"
    return {"padding": "same"}, advice


def kernel_first(order: tuple[int, ...], remedy: str = "") -> Mistake:
    """A weight in Flax's and Keras's order, which ``order`` turns into ours."""

    def mistake(arguments: dict[str, Any]) -> tuple[dict[str, Any], str] | None:
        weight = arguments["weight"]
        if getattr(weight, "ndim", None) != len(order):
            return None
        axes = "DHWIO"[-len(order) :]
        advice = (
            f"The weight looks like a Flax or Keras kernel in {axes} order: transpose it by {order}{remedy}"
        )
        return {"weight": adapters.of("weight", weight).permute(weight, order)}, advice

    return mistake
