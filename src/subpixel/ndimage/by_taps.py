"""Sampling that copies the pixels under the taps, and then converts and weighs those."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from subpixel.core import taps
from subpixel.core.call import Call
from subpixel.core.record import OPERATORS, Array
from subpixel.frameworks import adapters
from subpixel.ops.sample import reference
from subpixel.ops.sample.record import SAMPLE


def run(arrays: tuple[Array, ...], name: str, dtype: str, nhwc: bool, *fields: Any) -> Array:
    """Run the operator ``name``, whose options have these ``fields``, without converting its image."""
    framework, options = adapters.of("input", arrays[0]), taps.Sampler(*fields)
    bare = options._replace(fill=0.0, numbers=(), origin=())  # so that JAX compiles nothing for new floats
    function = _jitted() if framework.NAME == "jax" else _run
    call, known = Call(framework, OPERATORS[name], (), bare, nhwc), reference.constants(dtype, (), options)
    return function(call, dtype, arrays, options.fill, known)


def _run(call: Call, dtype: str, arrays: tuple[Array, ...], fill: float, known: reference.Constants) -> Array:
    framework, operands = call.framework, call._replace(arrays=arrays).operands()
    nearest = taps.Sampler("sample", mode="nearest", border="clamp", orders=call.options.orders)

    def read(index: Array) -> Array:
        pixels = framework.run(Call(framework, SAMPLE, (operands[0], index, None), nearest))
        return framework.cast(pixels, dtype)

    return call.to_user(reference.by_taps(read, operands, call.options._replace(fill=fill), known))


@functools.cache
def _jitted() -> Callable[..., Array]:
    return sys.modules["jax"].jit(_run, static_argnums=(0, 1))
