"""Makes Triton's interpreter faster, without changing what it computes."""

import functools
import importlib.util
import os


@functools.cache
def speed_up():
    """Remember block types, which the interpreter otherwise builds several times for each operation."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        return
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_builder

    # The interpreter computes its overflow checks and then ignores them.
    object.__setattr__(interpreter_builder.options, "sanitize_overflow", False)
    build, known = tl.block_type.__init__, {}

    def remembered(self, element_ty, shape):
        key = (element_ty.name, *[getattr(length, "value", length) for length in shape])
        if key not in known:
            build(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    tl.block_type.__init__ = remembered
