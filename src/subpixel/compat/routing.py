"""Which calls subpixel takes, and which stay with the original.

A program that worked before ``patch()`` must work after it. So the original keeps whatever is being
recorded or measured, and gets back whatever our checks refuse, to serve it or to raise its own error.
Where its kernels are missing, its Python code still runs its checks, and then calls our stand-ins for them.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import subpixel.frameworks.torch.operators  # noqa: F401  # not in the middle of someone's trace
from subpixel.compat import edits, tally
from subpixel.compat.libraries import Library
from subpixel.frameworks.torch import flops, releases
from subpixel.frameworks.torch.adapter import is_special

REFUSED = "subpixel refused the arguments: "
_REFUSALS = TypeError, ValueError, IndexError, AttributeError  # the last two precede the checks, as for None


class Original(NamedTuple):
    """What the library's own implementation can do here."""

    works: bool = True
    lacks: tuple[str, ...] = ()  # device types without a kernel
    screen: Callable[..., None] | None = None  # one of ``hazards``


def edit(module: ModuleType, library: Library, replacements: Any) -> None:
    """Redirect each of the library's targets that the module has."""
    if library.prepared and re.fullmatch(library.prepared, module.__name__):
        replacements.prepare(module)
    for target in library.targets:
        owner, _, name = target.name.rpartition(".")
        found = getattr(vars(module).get(owner) if owner else module, "__dict__", {}).get(name)
        if found is None or not re.fullmatch(target.module, module.__name__.partition(".")[2]):
            continue
        ours, original = getattr(replacements, target.ours), replacements.abilities(module, target.name)
        label = f"{module.__name__.rpartition('.')[0] or module.__name__}.{target.name}"
        routed = functools.partial(route, ours=ours, original=original, name=label)
        if target.only_if_broken and original.works:
            tally.left(label, "its compiled kernel works")
        elif isinstance(found, type):
            _redirect_apply(module, found, routed(found.apply))  # type: ignore[attr-defined]
        elif not edits.is_redirected(found) and edits.same_parameters(found, ours, label):
            edits.redirect(inspect.unwrap(found), routed)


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


def route(
    theirs: Callable[..., Any],
    ours: Callable[..., Any],
    original: Original,
    name: str = "",
    may_decline: bool = True,
) -> Callable[..., Any]:
    """A function that picks by its first tensor. With ``may_decline``, ``ours`` does so by returning None.

    The report has it under ``name``. It goes back to ``theirs`` after ``unpatch()``, wherever a reference to
    it has been kept.
    """
    name = name or edits.full_name(theirs)
    ours = tally.counted(name, ours, may_decline=may_decline)

    def routed(*args: Any, **kwargs: Any) -> Any:
        tensors = [
            value for value in (*args, *kwargs.values()) if isinstance(value, (Tensor, torch.fx.Proxy))
        ]
        if not (tensors and edits.state.active):
            return theirs(*args, **kwargs)
        if why := why_not(tensors, original):
            return leave(why, args, kwargs)
        try:
            result = ours(*args, **kwargs)
            if result is not None or not may_decline:
                return result
            why = "subpixel lacks this form of it"
        except _REFUSALS as refusal:
            if original.works and original.screen is not None:
                original.screen(refusal, *args, **kwargs)
            why = REFUSED + ("" if torch.compiler.is_compiling() else str(refusal))
        return leave(why, args, kwargs)  # out here, so that its traceback does not show our refusal

    def leave(why: str, args: Any, kwargs: Any) -> Any:
        tally.left(name, why, 0 if torch.compiler.is_compiling() else 1)
        return theirs(*args, **kwargs)

    routed.__doc__, routed.__wrapped__ = theirs.__doc__, theirs  # type: ignore[attr-defined]
    return routed


def why_not(tensors: Sequence[Any], original: Original) -> str | None:
    """Why the original keeps a call, or None if subpixel takes it."""
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return "being traced by torch.fx" if original.works else None
    if is_special(tensors[0]):
        return "a quantised, MKL-DNN or distributed tensor"
    device = tensors[0].device.type
    if not original.works or device in original.lacks:
        return None
    if releases.is_exporting() or torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        return "being traced or exported"
    if not torch.compiler.is_compiling() and flops.running_counters():
        return "FLOPs are being counted"
    if device == "cuda":
        return None if edits.state.cuda else "CUDA tensors, without --cuda or patch(cuda=True)"
    return None if device == "cpu" else f"subpixel has no kernels for {device} tensors"
