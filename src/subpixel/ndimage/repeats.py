"""Small warps by new numbers, as in an augmentation. All but their program would take longer than SciPy.

Any checked call that needs only one program finds it by `warped`. A shift or a rotation may skip its checks
too, if it differs from an earlier one in nothing but its numbers and its pixels.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from subpixel.core import cache
from subpixel.core.floats import keyed
from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.cpu import memory
from subpixel.frameworks import adapters, shortcut
from subpixel.ndimage import in_place, rotation
from subpixel.ndimage.arrays import PARTS, Arrays
from subpixel.ops.sample.record import WARP

Warp = Callable[[Array, Sampler], Array]
Attempt = tuple[
    Array | None, Hashable
]  # the result; or else any key under which `warped` is to leave its work


def shifted(input: Array, shift: Array, *others: object) -> Attempt:
    """Repeat a shift that moves every axis. One that leaves some alone has another program."""
    if not adapters.is_concrete():
        return None, None
    steps = shift.tolist() if type(shift) is np.ndarray and shift.size <= 3 else shift
    if not (
        type(steps) in (list, tuple) and len(steps) <= 3 and {*map(type, steps)} == {float} and all(steps)
    ):
        return None, None
    key = _key(input, shifted, len(steps), *others)
    if not (known := cache.get(key)):
        return None, key
    (warp, options), width = known, len(steps) + 1
    numbers = [*options.numbers]
    numbers[width - 1 :: width] = [-step for step in steps]  # the matrix's last column
    return warp(input, options._replace(numbers=tuple(numbers))), None


def rotated(input: Array, angle: object, axes: object, reshape: bool, *others: object) -> Attempt:
    """Repeat a rotation that keeps the shape."""
    if not (adapters.is_concrete() and type(angle) is float and math.isfinite(angle)):
        return None, None
    key = _key(input, rotated, *axes, *others) if reshape is False and type(axes) is tuple else None
    if not (known := cache.get(key)):
        return None, key
    warp, options = known
    first, second = rotation.matrix(angle, options.size, options.size, angle)
    return warp(input, options._replace(numbers=(*first, *second))), None


def _key(input: Array, function: object, *others: object) -> Hashable:
    kinds = (*map(type, others),)
    if not (shortcut.SCALARS.issuperset(kinds) and (state := _state(input))):
        return None
    return function, state, kinds, *[keyed(x) if type(x) is float else x for x in others]


def _state(input: Array) -> Hashable:
    adapter = shortcut.ADAPTERS.get(type(input))
    return adapter.describe([input]) if adapter else None


def warped(arrays: Arrays, dtype: str, axes: Sequence[int], options: Sampler, call: Hashable) -> Array | None:
    """Return the input with ``axes`` resampled, or None unless one program on its own memory does that.

    ``call`` is the key from an `Attempt`, or None.
    """
    if not (adapters.is_concrete() and (state := _state(arrays.input))):
        return None
    examples = WARP.without_numbers(options)
    key = warped, state, dtype, examples, keyed(examples.fill), *axes
    (warp,) = cache.get(key) or cache.put(key, (_prepared(arrays, dtype, axes, options),))
    if warp and call:
        cache.put(call, (warp, options))
    return warp and warp(arrays.input, options)


def _prepared(arrays: Arrays, dtype: str, axes: Sequence[int], options: Sampler) -> Warp | None:
    given, adapter = arrays.input.shape, shortcut.ADAPTERS[type(arrays.input)]
    shape = [options.size[axes.index(axis)] if axis in axes else n for axis, n in enumerate(given)]
    is_small = all(0 < math.prod(each) <= in_place.PIECE for each in (given, shape))
    if not is_small or {dtype, arrays.dtype} & {"bool", *PARTS}:
        return None
    views = arrays.in_memory(arrays.input, result := arrays.empty(shape, dtype))
    if not (program := views and in_place.warp_program(views[1], views[0], axes, options)):
        return None
    address, kind, is_tensor = adapter.address, result.dtype, arrays.library == "torch"

    def warp(input: Array, options: Sampler) -> Array:
        out = input.new_empty(shape, dtype=kind) if is_tensor else memory.empty(shape, kind)
        program.run([address(out), address(input)], options)
        return out

    return cache.holding(warp, program)
