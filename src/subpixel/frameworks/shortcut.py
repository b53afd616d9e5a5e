"""Spare a repeated call its argument checks, which take longer than a small kernel.

A call's key holds its other arguments with their types, and what the framework says of its arrays and its own
state. The cache maps that key to a function of the arrays. A call that is ``elastic`` also serves the next
ones that differ from it in the shape of the first array, under a key without that.
"""

from collections.abc import Callable, Sequence
from typing import Any

from subpixel.core import cache
from subpixel.core.call import Call, picker
from subpixel.core.floats import keyed
from subpixel.core.record import Array, Role
from subpixel.frameworks.compiling import is_concrete

ADAPTERS: dict[type, Any] = {}
"""By the exact class of an array. ``frameworks.numpy`` says what each must have."""

SEQUENCES: set[type] = {tuple, list}
_EXACT = frozenset({int, bool, str, type(None)})
_SCALARS = _EXACT | {float}
_MOST_SEEN = 1 << 12

Key = tuple[tuple[object, ...], tuple[object, ...]]  # the other arguments, and then the framework's part


class _Signature:
    """Says where a call's arguments of each sort are. It stands for their types and keywords in a key."""

    def __init__(self, kinds: Sequence[type]) -> None:
        arrays, exact, self.floats, self.sequences = (
            [at for at, kind in enumerate(kinds) if kind in sort]
            for sort in (ADAPTERS, _EXACT, {float}, SEQUENCES)
        )
        self.arrays, self.exact = picker(arrays), picker(exact)
        owners = {ADAPTERS[kinds[at]] for at in arrays}
        is_usual = len(owners) == 1 and len(kinds) == len(arrays + exact + self.floats + self.sequences)
        self.adapter = owners.pop() if is_usual else None


_seen: dict[int, int] = {}  # how often, by the hash of a key


def identify(
    function: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Key | None, Sequence[Array]]:
    """Return the key of a call, or None if it is too unusual to have one; and its arrays."""
    if not is_concrete():  # torch.compile would trace this frame, and the whole cache with it.
        return None, ()
    values = (*args, *kwargs.values())
    # An adapter that is loaded later gives more calls a key.
    form = (_Signature, function, len(ADAPTERS), *map(type, values), *kwargs)
    signature = cache.get(form) or cache.put(form, _Signature([*map(type, values)]))
    if not signature.adapter:
        return None, ()
    parts, arrays = [signature, *signature.exact(values)], signature.arrays(values)
    for at in signature.floats:
        parts.append(keyed(values[at]))
    for at in signature.sequences:
        if not _add_sequence(parts, values[at], nested=True):
            return None, ()
    state = signature.adapter.describe(arrays)
    return state and (tuple(parts), state), arrays


def _add_sequence(parts: list[object], values: Sequence[Any], nested: bool) -> bool:
    """Return False unless it holds scalars, or if ``nested`` sequences of them."""
    parts.append(kinds := (*map(type, values),))
    if _SCALARS.issuperset(kinds):
        parts += values
        return True
    return nested and SEQUENCES.issuperset(kinds) and all(_add_sequence(parts, row, False) for row in values)


def attempt(key: Key, arrays: Sequence[Array]) -> Array | None:
    """Return the result if an earlier call has left a function for this key, and otherwise None."""
    if known := cache.get(key):
        return known(arrays)
    if len(_seen) > _MOST_SEEN:
        _seen.clear()
    digest = hash(key)
    _seen[digest] = times = _seen.get(digest, 0) + 1
    if times < 3 and (known := cache.get(_without_shape(key, arrays[0]))):
        return known(arrays)
    return None


def learn(key: Key, call: Call, arrays: Sequence[Array], result: Array) -> None:
    """Leave a function for later calls like this one, which `attempt` did not serve."""
    is_repeated, framework = _seen.get(hash(key), 0) > 1, ADAPTERS[type(arrays[0])]
    if is_repeated and (picks := _picks(call, arrays)):
        cache.put(key, _repeater(call, picks, len(arrays)))
    elif call.elastic and call.arrays[0] is arrays[0] and framework.runs_as_it_is(call):
        run = call.operator.module("cpu").for_any_size(call._replace(framework=framework), arrays, result)
        if run:
            cache.put(key if is_repeated else _without_shape(key, arrays[0]), run)


def _picks(call: Call, arrays: Sequence[Array]) -> list[int] | None:
    """Say where each operand is among the arrays, followed by the operands that every such call shares.

    Those are the absent ones, and sizes made from a list. The answer is None if an array was converted, given
    twice, or read as an option.
    """
    places, picks = {id(array): index for index, array in enumerate(arrays)}, []
    for index, (operand, array) in enumerate(zip(call.operator.operands, call.arrays, strict=True)):
        if (
            id(array) not in places
            and array is not None
            and not (operand.shared and operand.role is Role.CONSTANT)
        ):
            return None
        picks.append(places.get(id(array), len(arrays) + index))
    return picks if {*range(len(arrays))} <= {*picks} else None


def _repeater(call: Call, picks: list[int], count: int) -> Callable[[Sequence[Array]], Array]:
    framework: Any = call.framework
    compute, check, point_of = framework.prepare(call), call.check_values, picker([-1, *picks])
    shared = [array if pick >= count else None for pick, array in zip(picks, call.arrays, strict=True)]
    shared.append(None)

    def repeat(arrays: Sequence[Array]) -> Array:
        point = point_of((*arrays, *shared))
        if check:
            check(framework.plain_values, *point[1:])
        return compute(point)

    return cache.holding(repeat, compute)


def _without_shape(key: Key, array: Array) -> tuple[object, ...]:
    return key[0], *ADAPTERS[type(array)].without_shape(key[1])
