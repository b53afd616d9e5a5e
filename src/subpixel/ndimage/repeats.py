"""Small warps by new numbers, as in an augmentation. All but their program would take longer than SciPy."""

import math
from collections.abc import Callable, Sequence

from subpixel.core import cache
from subpixel.core.floats import keyed
from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.cpu import memory
from subpixel.frameworks import adapters, shortcut
from subpixel.ndimage import in_place
from subpixel.ndimage.arrays import PARTS, Arrays
from subpixel.ops.sample.record import WARP

Warp = Callable[[Array, Sampler], Array | None]


def warped(arrays: Arrays, dtype: str, axes: Sequence[int], options: Sampler) -> Array | None:
    """Return the input with ``axes`` resampled, or None unless one program on its own memory does that."""
    adapter = shortcut.ADAPTERS.get(type(arrays.input)) if adapters.is_concrete() else None
    if not (state := adapter and adapter.describe([arrays.input])):
        return None
    examples = WARP.without_numbers(options)
    key = warped, state, dtype, examples, keyed(examples.fill), *axes
    return (cache.get(key) or cache.put(key, _prepared(arrays, dtype, axes, options)))(arrays.input, options)


def _prepared(arrays: Arrays, dtype: str, axes: Sequence[int], options: Sampler) -> Warp:
    given, adapter = arrays.input.shape, shortcut.ADAPTERS[type(arrays.input)]
    shape = [options.size[axes.index(axis)] if axis in axes else n for axis, n in enumerate(given)]
    is_small = all(0 < math.prod(each) <= in_place.PIECE for each in (given, shape))
    if not is_small or {dtype, arrays.dtype} & {"bool", *PARTS}:
        return lambda input, options: None
    views = arrays.in_memory(arrays.input, result := arrays.empty(shape, dtype))
    if not (program := views and in_place.warp_program(views[1], views[0], axes, options)):
        return lambda input, options: None
    address, kind, is_tensor = adapter.address, result.dtype, arrays.library == "torch"

    def warp(input: Array, options: Sampler) -> Array:
        out = input.new_empty(shape, dtype=kind) if is_tensor else memory.empty(shape, kind)
        program.run([address(out), address(input)], options)
        return out

    return cache.holding(warp, program)
