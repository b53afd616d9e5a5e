"""Spare a repeated call its argument checks, which take longer than a small kernel.

A call's key holds its other arguments, and what the framework says of its arrays and its own state. The cache
maps that key to a function of the arrays. A call that is ``elastic`` also serves the next ones that differ
from it in the shape of the first array, under a key without that.

Even a key takes as long to make as a tiny kernel to run. So the latest repeated calls also have a *guard*,
which only tells whether another call would get the same key.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from subpixel.core import cache
from subpixel.core.call import Call
from subpixel.core.floats import keyed
from subpixel.core.record import Array, Role
from subpixel.core.source import Source
from subpixel.frameworks.compiling import is_concrete

ADAPTERS: dict[type, Any] = {}
"""By the exact class of an array. ``frameworks.numpy`` says what each must have."""

SEQUENCES: set[type] = {tuple, list}
SCALARS = frozenset({int, float, bool, str, type(None)})
_UNUSUAL = object()  # stands for a sequence that cannot be part of a key
_MOST_SEEN = 1 << 12
_MOST_GUARDS = 4  # for one function and shape of its first array

Args = tuple[Any, ...]
Keywords = dict[str, Any]
Key = tuple[object, tuple[object, ...], tuple[object, ...]]  # the signature, other arguments, and the state
Identity = tuple[Key | None, Sequence[Array]]

_seen: dict[int, int] = {}  # how often, by the hash of a key


def recall(function: object, args: Args, kwargs: Keywords) -> Array | None:
    """Return the result if the guard of a repeated call lets this one through, and otherwise None."""
    if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
        return None
    try:
        guarded = cache.get((recall, function, getattr((args or [*kwargs.values()])[0], "shape", None)), ())
    except (IndexError, RuntimeError, TypeError):  # no argument, a nested tensor, or a symbolic shape
        return None
    for find in guarded:
        if (repeat := find()) and (result := repeat(args, kwargs)) is not None:
            return result
    return None


def identify(function: object, args: Args, kwargs: Keywords) -> Identity:
    """Return the key of a call, or None if it is too unusual to have one; and its arrays."""
    if not is_concrete():  # torch.compile would trace this frame, and the whole cache with it.
        return None, ()
    values = (*args, *kwargs.values())
    # An adapter that is loaded later gives more calls a key.
    signature = (_identifier, function, len(ADAPTERS), *map(type, values), *kwargs)
    return (cache.get(signature) or cache.put(signature, _identifier([*map(type, values)])))(values)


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


def learn(function: object, args: Args, kwargs: Keywords, key: Key, call: Call, result: Array) -> None:
    """Leave a function for later calls like this one, which `attempt` did not serve."""
    arrays = [value for value in (*args, *kwargs.values()) if type(value) in ADAPTERS]
    is_repeated, framework = _seen.get(hash(key), 0) > 1, ADAPTERS[type(arrays[0])]
    if is_repeated and (picks := _picks(call, arrays)):
        repeat, guarded = _repeaters(args, kwargs, key, call, picks)
        cache.put(key, repeat)
        place = recall, function, getattr(arrays[0], "shape", None)
        cache.put(place, (weakref.ref(guarded), *cache.get(place, ()))[:_MOST_GUARDS])
    elif call.elastic and call.arrays[0] is arrays[0] and framework.runs_as_it_is(call):
        run = call.operator.module("cpu").for_any_size(call._replace(framework=framework), arrays, result)
        if run:
            cache.put(key if is_repeated else _without_shape(key, arrays[0]), run)


def _without_shape(key: Key, array: Array) -> tuple[object, ...]:
    return *key[:2], *ADAPTERS[type(array)].without_shape(key[2])


def _identifier(kinds: Sequence[type]) -> Callable[[Args], Identity]:
    """Write `identify` for arguments of these types. In the keys, a token stands for their signature."""
    owners = {ADAPTERS[kind] for kind in kinds if kind in ADAPTERS}
    if len(owners) != 1 or not {*ADAPTERS, *SCALARS, *SEQUENCES}.issuperset(kinds):
        return lambda values: (None, ())
    source = Source()
    arrays, others = _sorted(source, source.unpack("values", len(kinds)), kinds)
    source.lines += [
        f"arrays, others = ({', '.join(arrays)},), {others}",
        f"state = {source.name(_UNUSUAL)} not in others and {source.name(owners.pop().describe)}(arrays)",
        f"return ({source.name(object())}, others, state) if state else None, arrays",
    ]
    return source.function("values")


def _repeaters(
    args: Args, kwargs: Keywords, key: Key, call: Call, picks: list[int]
) -> tuple[Callable[[Sequence[Array]], Array], Callable[[Args, Keywords], Array | None]]:
    """Write two functions that repeat the call. The first keeps the second alive.

    One takes the arrays of a call that has the same key. The other takes the arguments of any call, and
    returns None unless they would get that key.
    """
    framework: Any = call.framework
    values, compute, check = (*args, *kwargs.values()), framework.prepare(call), call.check_values

    def finish(source: Source, arrays: Sequence[str], *parameters: str) -> Callable[..., Array]:
        pairs = zip(picks, call.arrays, strict=True)
        operands = ", ".join(arrays[pick] if pick < len(arrays) else source.name(x) for pick, x in pairs)
        if check:
            source.lines.append(f"{source.name(check)}({source.name(framework.plain_values)}, {operands})")
        source.lines.append(f"return {source.name(compute)}((None, {operands}))")
        return source.function(*parameters)

    source = Source()
    source.give_up_unless(f"len(args) == {len(args)}", f"[*kwargs] == {source.name([*kwargs])}")
    variables = source.unpack("args", len(args)) + source.unpack("kwargs.values()", len(kwargs))
    given = dict(zip(variables, values, strict=True))
    source.give_up_unless(*[f"type({name}) is {source.name(type(x))}" for name, x in given.items()])
    arrays, others = _sorted(source, variables, [*map(type, values)])
    source.give_up_unless(f"{others} == {source.name(key[1])}")
    if hasattr(framework, "add_guard"):
        framework.add_guard(source, {name: given[name] for name in arrays}, key[2])
    else:
        source.give_up_unless(
            f"{source.name(framework.describe)}([{', '.join(arrays)}]) == {source.name(key[2])}"
        )
    guarded, plain = finish(source, arrays, "args", "kwargs"), Source()
    return cache.holding(
        finish(plain, plain.unpack("arrays", len(arrays)), "arrays"), compute, guarded
    ), guarded


def _sorted(source: Source, variables: Sequence[str], kinds: Sequence[type]) -> tuple[list[str], str]:
    """Return the variables that are arrays, and the text of a tuple of the others as a key holds them."""
    arrays, others = [], ""
    for variable, kind in zip(variables, kinds, strict=True):
        if kind in ADAPTERS:
            arrays.append(variable)
        elif kind is float or kind in SEQUENCES:
            others += f"{source.name(keyed if kind is float else _typed)}({variable}), "
        else:
            others += f"{variable}, "
    return arrays, f"({others})"


def _typed(values: Sequence[Any], is_outer: bool = True) -> object:
    """Return the items' types and the items, if they are scalars or sequences of scalars."""
    kinds = (*map(type, values),)
    if SCALARS.issuperset(kinds):
        return *kinds, *values
    if not (is_outer and SEQUENCES.issuperset(kinds)):
        return _UNUSUAL
    rows = [_typed(row, is_outer=False) for row in values]
    return _UNUSUAL if _UNUSUAL in rows else (*kinds, *rows)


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
