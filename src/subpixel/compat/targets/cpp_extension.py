"""The modules that StyleGAN2's descendants and BasicSR build at import, with ``cpp_extension.load``."""

import functools
import os
import warnings
from collections.abc import Sequence
from types import ModuleType

from subpixel.compat.hooks import counters, edits, stand_ins

# The names are common, so one of the source files must fit too.
_STAND_INS = {
    ("upfirdn2d", "upfirdn2d.cpp"): "upfirdn2d_ext",
    ("fused", "fused_bias_act.cpp"): "fused_act_ext",
    ("deform_conv", "deform_conv_ext.cpp"): "basicsr.ops.dcn.deform_conv_ext",
}


def edit(module: ModuleType) -> None:
    """Have ``load`` return a stand-in if the build of one of these modules fails. Others are left alone."""
    build = module.load

    @functools.wraps(build)
    def load(name: str, sources: str | Sequence[str], *args: object, **kwargs: object) -> object:
        paths = sources if isinstance(sources, (list, tuple)) else [sources]
        ours = next(filter(None, (_STAND_INS.get((name, os.path.basename(str(p)))) for p in paths)), None)
        if ours is None or not edits.state.active:
            return build(name, sources, *args, **kwargs)
        if not edits.state.replace_extensions:
            try:
                built = build(name, sources, *args, **kwargs)
            except Exception as error:  # a missing compiler fails in many ways
                warnings.warn(f"{name} failed to build ({error}); subpixel stands in for it", stacklevel=2)
            else:
                counters.left(name, "its compiled module works")
                return built
        return stand_ins.supply(ours)

    edits.rebind(build, load)
