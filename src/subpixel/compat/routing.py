"""Which calls subpixel takes, and which stay with the original.

A program that worked before ``patch()`` must work after it. So the original keeps whatever is being
recorded or measured, and gets back whatever our checks refuse.
"""

import functools
import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import subpixel.frameworks.torch.operators  # noqa: F401  # not in the middle of someone's trace
from subpixel.compat import edits
from subpixel.compat.libraries import Library
from subpixel.frameworks.torch import flops
from subpixel.frameworks.torch.adapter import is_special
from subpixel.ops.arguments import OutOfBounds


class Original(NamedTuple):
    """What the library's own implementation can do here."""

    works: bool = True
    lacks: tuple[str, ...] = ()  # device types without a kernel


def edit(module: ModuleType, library: Library, replacements: Any) -> None:
    """Redirect each of the library's targets that the module has."""
    if module.__name__ == library.gate:
        replacements.prepare(module)
    for target in library.targets:
        owner, _, name = target.name.rpartition(".")
        found = getattr(vars(module).get(owner) if owner else module, "__dict__", {}).get(name)
        if found is None or not re.fullmatch(target.module, module.__name__.partition(".")[2]):
            continue
        ours, original = getattr(replacements, target.ours), replacements.abilities(module, target.name)
        if target.only_if_broken and original.works:
            continue
        if isinstance(found, type):
            _redirect_apply(module, found, route(found.apply, ours, original))  # type: ignore[attr-defined]
        elif not edits.is_redirected(found) and edits.same_parameters(found, ours):
            edits.redirect(inspect.unwrap(found), functools.partial(route, ours=ours, original=original))


def _redirect_apply(module: ModuleType, function: Any, routed: Callable[..., Any]) -> None:
    for name, value in list(vars(module).items()):
        if getattr(value, "__self__", None) is function:  # ``name = Function.apply``
            routed.__module__, routed.__name__, routed.__qualname__ = (
                module.__name__,
                name,
                name,
            )  # for pickle
            edits.rebind(value, routed)
    edits.set_attribute(function, "apply", staticmethod(routed))


def route(theirs: Callable[..., Any], ours: Callable[..., Any], original: Original) -> Callable[..., Any]:
    """A function that picks by its first tensor. ``ours`` may decline by returning None.

    It goes back to ``theirs`` after ``unpatch()``, wherever a reference to it has been kept.
    """

    def routed(*args: Any, **kwargs: Any) -> Any:
        tensors = [
            value for value in (*args, *kwargs.values()) if isinstance(value, (Tensor, torch.fx.Proxy))
        ]
        if not (tensors and _takes_over(tensors, original)):
            return theirs(*args, **kwargs)
        try:
            result = ours(*args, **kwargs)
        except (TypeError, ValueError) as refusal:
            if not original.works or isinstance(refusal, OutOfBounds):
                raise
            try:
                return theirs(*args, **kwargs)
            except Exception as error:  # it is a bad call, and our message names the argument
                raise refusal from error
        return theirs(*args, **kwargs) if result is None else result

    routed.__doc__, routed.__wrapped__ = theirs.__doc__, theirs  # type: ignore[attr-defined]
    return routed


def _takes_over(tensors: list[Any], original: Original) -> bool:
    if not edits.state.active:
        return False
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return not original.works
    if is_special(tensors[0]):
        return False
    device = tensors[0].device.type
    if not original.works or device in original.lacks:
        return True
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        return False
    if not torch.compiler.is_compiling() and flops.running_counters():
        return False
    return device == "cpu" or (device == "cuda" and edits.state.cuda)
