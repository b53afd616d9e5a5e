"""Makes Triton's interpreter faster, without changing what it computes.

It spends most of its time on types: for every operation it builds the same few anew. Here Triton's own code
works out each answer once, and so still raises its errors, and the answer is remembered by the types' names.
"""

import importlib.util
import os

import numpy as np

from support.peers import TRITON, older


def speed_up():
    if (
        os.environ.get("TRITON_INTERPRET") != "1"
        or not importlib.util.find_spec("triton")
        or older("triton", TRITON)
    ):
        return
    import triton.language as tl
    from triton.runtime import interpreter

    # The interpreter computes its overflow checks and then ignores them.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    _remember(interpreter, "_get_np_dtype", lambda kind: kind.name)
    _remember(tl.block_type, "with_element_ty", lambda kind, element: (kind.name, element.name))
    # Each call of a function such as tl.sum would patch its module again. A kernel's launch still does.
    _remember(interpreter, "_patch_lang", lambda f: f.__module__.startswith("triton.") and f.__module__)
    _remember_block_types(tl.block_type)
    _remember_shapes(tl.tensor)
    _remember_broadcasts(interpreter, tl.tensor)


def _remember(owner, name, key_of):
    """Cache a function's results, for the arguments that have a key."""
    function, known = getattr(owner, name), {}

    def remembered(*arguments):
        if not (key := key_of(*arguments)):
            return function(*arguments)
        if key not in known:
            known[key] = function(*arguments)
        return known[key]

    setattr(owner, name, remembered)


def _remember_block_types(block_type):
    build, known = block_type.__init__, {}

    def remembered(self, element_ty, shape):
        key = (element_ty.name, *[getattr(length, "value", length) for length in shape])
        if key not in known:
            build(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    block_type.__init__ = remembered


def _remember_shapes(tensor):
    build, known = tensor.__init__, {}

    def remembered(self, handle, type):
        if type.name not in known:
            build(self, None, type)
            known[type.name] = dict(vars(self))
        self.__dict__ = {**known[type.name], "handle": handle}

    tensor.__init__ = remembered


def _remember_broadcasts(interpreter, tensor):
    semantic, known = interpreter.interpreter_semantic, {}
    broadcast = semantic.broadcast_impl_value

    def stretched(value, kind, shape):
        if value.type.name == kind.name:
            return value
        data, element = value.handle.data, value.handle.dtype.scalar
        if value.type.is_block():
            return tensor(interpreter.TensorHandle(np.broadcast_to(data, shape), element), kind)
        return tensor(
            interpreter.TensorHandle(np.full(shape, data, interpreter._get_np_dtype(element)), element), kind
        )

    def remembered(left, right):
        key = left.type.name, right.type.name
        if key not in known:
            results = broadcast(left, right)
            known[key] = results[0].type, results[1].type, [int(length) for length in results[0].shape]
            return results
        left_type, right_type, shape = known[key]
        return stretched(left, left_type, shape), stretched(right, right_type, shape)

    semantic.broadcast_impl_value = remembered
