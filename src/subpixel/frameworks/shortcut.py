"""Spare a repeated call its argument checks, which take longer than a small kernel.

This is for functions whose checks read no values of an array. A call's key holds its other arguments with
their types, the state of the framework, and last each array's (shape, strides, dtype, soundness). The cache
maps it to a function of the arrays, and what that holds. A call that is ``elastic`` also serves the next ones
that differ from it in their shapes, under a key without those.
"""

from collections.abc import Callable, Sequence
from typing import Any

from subpixel.core import cache
from subpixel.core.call import Call
from subpixel.core.floats import keyed
from subpixel.core.record import Array
from subpixel.cpu import threads

ADAPTERS: dict[type, Any] = {}
"""By the exact class of an array. ``frameworks.numpy`` says what each must have."""

SEQUENCES: set[type] = {tuple, list}
_SCALARS = frozenset({int, float, bool, str, type(None)})
_MOST_SEEN = 1 << 12

_seen: dict[int, int] = {}  # how often, by the hash of a key


def identify(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Array]]:
    """The key of a call, or None if it is too unusual to have one; and its arrays."""
    parts, arrays = [function, *kwargs], []
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind in _SCALARS:
            parts += kind, keyed(value) if kind is float else value
        elif kind in ADAPTERS:
            parts.append(kind)
            arrays.append(value)
        elif kind in SEQUENCES and _SCALARS.issuperset(kinds := (*map(type, value),)):
            parts += kinds, *value
        else:
            return None, arrays
    state = ADAPTERS[type(arrays[0])].describe(arrays) if arrays else None
    return state and (*parts, *state), arrays


def attempt(key: Any, arrays: Sequence[Array]) -> Array | None:
    """The result, if an earlier call has shown the way."""
    if known := cache.get(key):
        return known[0](arrays)
    if len(_seen) > _MOST_SEEN:
        _seen.clear()
    digest = hash(key)
    _seen[digest] = times = _seen.get(digest, 0) + 1
    if times < 3 and (known := cache.get(_without_shape(key))):
        return known[0](arrays[0], *key[-1][:2])
    return None


def learn(key: Any, call: Call, arrays: Sequence[Array], result: Array) -> None:
    """After a call that `attempt` did not serve."""
    is_repeated = _seen.get(hash(key), 0) > 1
    if not (is_repeated or call.elastic):
        return
    framework: Any = call.framework
    program = framework.program(call)
    if is_repeated:
        run = None
        if program and (views := _places(call, arrays, framework.address)):
            run = _replayer(call, [index for index in views if index is not None], result, program)
        picks = _places(call, arrays, id)
        if run := framework.finished(call, picks, run) or (_runner(call, picks) if picks else None):
            cache.put(key, (run, program))
    elif program and len(arrays) == 1 and (run := _stretcher(call, key[-1], result)):
        cache.put(_without_shape(key), (run,))


def _places(call: Call, arrays: Sequence[Array], identity: Any) -> list[int | None] | None:
    """Which array each operand is. None if one was converted, given twice, or read as an option."""
    places = {identity(array): index for index, array in enumerate(arrays)}
    picks = [None if array is None else places.get(identity(array), -1) for array in call.arrays]
    return picks if sorted(index for index in picks if index is not None) == [*range(len(arrays))] else None


def _without_shape(key: Any) -> Any:
    return key[:-1], len(key[-1][0]), key[-1][2:]


def _runner(call: Call, picks: Sequence[int | None]) -> Callable[..., Array]:
    framework, operator, _, *rest = call

    def run(arrays: Sequence[Array]) -> Array:
        operands = tuple([None if index is None else arrays[index] for index in picks])
        return framework.run(Call(framework, operator, operands, *rest))

    return run


def _replayer(call: Call, picks: Sequence[int], result: Array, program: Any) -> Callable[..., Array]:
    framework: Any = call.framework
    allocate, address = framework.allocator(result), framework.address

    def run(arrays: Sequence[Array]) -> Array:
        out, start = allocate(arrays[0])
        program.replay([start, *[address(arrays[index]) for index in picks]])
        return out

    return run


def _stretcher(call: Call, layout: Any, result: Array) -> Any:
    framework: Any = call.framework
    unit, order = framework.stride_unit(result), (0, 3, 1, 2) if call.nhwc else range(result.ndim)

    def seen(shape: Sequence[int], strides: Sequence[int]) -> tuple[list[int], list[int]]:
        return [shape[axis] for axis in order], [strides[axis] * unit for axis in order]

    target, dtype = seen(*framework.describe([result])[-1][:2]), framework.dtype_name(result)
    if framework.finished(call, None, seen) is not seen:  # autograd records it
        return None
    elastic = call.operator.module("cpu").Elastic.of(
        call.options, threads.count(), target, seen(*layout[:2]), dtype
    )
    allocate, address = framework.allocator(result), framework.address

    def run(array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array | None:
        if not (found := elastic.program(*seen(shape, strides), address(array))):
            return None
        out, start = allocate(array)
        found[0].replay([start, *found[1]])
        return out

    return elastic and run
