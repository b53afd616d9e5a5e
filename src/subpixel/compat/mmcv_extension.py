"""A stand-in for ``mmcv._ext``, mmcv's compiled part, so that ``mmcv.ops`` imports without it."""

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from subpixel.compat import edits, hazards, mmcv_kernels, tally
from subpixel.compat.errors import as_compiled
from subpixel.compat.routing import Original, route

NAME = "mmcv._ext"


class _StandIn(ModuleType):
    """Has every operator that mmcv asks for at import, as a function that raises."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            reason = "does not supply it" if edits.state.active else "has been undone"
            raise NotImplementedError(
                f"mmcv's operator {name} needs a compiled mmcv, and subpixel.patch() {reason}"
            )

        return missing

    def get_compiler_version(self) -> str:  # for mmcv.utils.collect_env
        return "n/a"

    get_compiling_cuda_version = get_compiler_version


class _NoFile:
    """A loader, for code that asks whether the extension has one."""


STAND_IN = _StandIn(NAME)  # one for good: mmcv's modules keep it from one patch() to the next
STAND_IN.__spec__ = ModuleSpec(NAME, _NoFile())  # type: ignore[arg-type]


def provide(mmcv: ModuleType) -> None:
    """Put the stand-in in place. If the real extension loads, route the kernels that subpixel replaces."""
    try:
        extension = importlib.import_module(NAME)
    except Exception as error:  # a mismatched binary fails in many ways
        if not (isinstance(error, ModuleNotFoundError) and error.name == NAME):
            warnings.warn(f"{NAME} failed to load ({error}); subpixel stands in for it", stacklevel=2)
        extension = sys.modules[NAME] = STAND_IN
        edits.on_undo(lambda: sys.modules.pop(NAME, None))
    if extension is STAND_IN:
        edits.set_attribute(mmcv, "_ext", STAND_IN)
        for name, ours in (mmcv_kernels.REPLACED | mmcv_kernels.SUPPLIED).items():
            edits.set_attribute(STAND_IN, name, tally.counted(f"{NAME}.{name}", as_compiled(ours)))
        return
    for name, ours in mmcv_kernels.REPLACED.items():
        if (theirs := getattr(extension, name, None)) is not None:
            original = abilities(extension)._replace(screen=functools.partial(_screen, ours))
            routed = route(theirs, as_compiled(ours), original, f"{NAME}.{name}", may_decline=False)
            edits.set_attribute(extension, name, routed)


def _screen(ours: Callable[..., Any], refusal: Exception, /, *args: Any, **kwargs: Any) -> None:
    try:
        given = inspect.signature(ours).bind(*args, **kwargs).arguments
    except TypeError:  # the kernel refuses it likewise, or is of a version with other arguments
        return
    hazards.mmcv_kernel(refusal, given)


def abilities(extension: Any) -> Original:
    if extension is STAND_IN:
        return Original(works=False)
    version = getattr(extension, "get_compiling_cuda_version", lambda: "")()
    return Original(lacks=("meta", "mps", "xpu", *["cuda"] * (version == "not available")))
