"""The one place that sends a call either to subpixel or to the original.

A program that worked before ``patch()`` must work after it. So the original gets back whatever our checks
refuse, to serve it or to raise its own error.
"""

import functools
import inspect
from collections.abc import Sequence
from types import ModuleType
from typing import ClassVar

from subpixel.compat.hooks import counters, edits
from subpixel.compat.hooks.errors import Declined, Function
from subpixel.frameworks.adapters import is_concrete
from subpixel.ops.public import with_own_code

UNREPORTED = ""  # as a reason: the original keeps the call, and the report does not mention it


class Policy:
    """Decides which calls the original keeps. With this base class it keeps none while the patch lasts."""

    refusals: ClassVar[tuple[type[Exception], ...]] = ()  # the errors of ours that hand a call back

    def why_left(self, arguments: Sequence[object]) -> str | None:
        """Say why the original keeps a call with these arguments, or return None if subpixel takes it."""
        return None

    def check_safe(self, refusal: Exception, /, *args: object, **kwargs: object) -> None:
        """Raise if the call that subpixel has refused would crash the original."""


def route(theirs: Function, ours: Function, policy: Policy, name: str) -> Function:
    """Make a function that calls ``ours`` or ``theirs`` as the policy says, and is ``name`` in the report.

    After ``unpatch()`` it calls ``theirs``, wherever a reference to it has been kept.
    """
    ours, refusals = counters.counted(name, ours), policy.refusals

    def routed(*args: object, **kwargs: object) -> object:
        why = policy.why_left((*args, *kwargs.values())) if edits.state.active else UNREPORTED
        if why is None:
            try:
                result = ours(*args, **kwargs)
                if not isinstance(result, Declined):
                    return result
                why = "subpixel lacks this form of it"
            except refusals as refusal:
                policy.check_safe(refusal, *args, **kwargs)
                why = "subpixel refused the arguments: " + (str(refusal) if is_concrete() else "")
            except Declined as reason:
                why = str(reason)
        if why:
            counters.left(name, why, 1 if is_concrete() else 0)
        return theirs(*args, **kwargs)  # out here, so that its traceback does not show our refusal

    routed.__doc__, vars(routed)["__wrapped__"] = theirs.__doc__, theirs
    return with_own_code(routed, name.rpartition(".")[2])


def replace(module: ModuleType, name: str, ours: Function, policy: Policy) -> None:
    """Route a function, a ``Class.method`` or an ``autograd.Function`` of the module, if it has that name."""
    owner, _, attribute = name.rpartition(".")
    found = getattr(vars(module).get(owner) if owner else module, "__dict__", {}).get(attribute)
    label = f"{module.__name__.rpartition('.')[0] or module.__name__}.{name}"
    routed = functools.partial(route, ours=ours, policy=policy, name=label)
    if isinstance(found, type):
        edits.replace_apply(module, found, routed(found.apply))  # type: ignore[attr-defined]
    elif found is not None and not edits.is_redirected(found) and edits.same_parameters(found, ours, label):
        edits.redirect(inspect.unwrap(found), routed)
