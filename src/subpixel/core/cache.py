"""The one cache of tables, plans and programs, for all frameworks. It is bounded in bytes."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

BUDGET = 128 << 20
_ENTRY = 64 << 10  # charged for the small objects of each entry
_ITEM = 64  # and for each item of a tuple or list
_SMALL = frozenset({int, float, bool, str, type(None)})

P = ParamSpec("P")
T = TypeVar("T")

# Each step on a dict is atomic, so threads need no lock, and a forked child inherits none.
_values: dict[Hashable, Any] = {}
_sizes: dict[Hashable, int] = {}

_estimate = 0  # of the sum of the sizes, which takes too long to find at each call

get = _values.get


def put(key: Hashable, value: T) -> T:
    """Keep ``value`` if it fits, at the cost of the oldest entries."""
    global _estimate
    size = _ENTRY + weigh(key, value)
    if size <= BUDGET:
        if _estimate + size > BUDGET:
            _estimate = _trimmed(BUDGET - max(size, BUDGET // 8))
        _values[key], _sizes[key] = value, size
        _estimate += size
    return value


def holding(function: T, *holdings: object) -> T:
    """Say what a function keeps alive, so that it counts when the function is cached."""
    vars(function)["holdings"] = holdings
    return function


def _trimmed(most: int) -> int:
    total = sum(list(_sizes.values()))
    for old in list(_sizes):
        if total <= most:
            break
        _values.pop(old, None)
        total -= _sizes.pop(old, 0)
    return total


def clear() -> None:
    _values.clear()
    _sizes.clear()


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """Keep a function's results by its positional arguments."""

    @functools.wraps(function)
    def lookup(*arguments: Any) -> T:
        value = get((function, arguments), lookup)
        return put((function, arguments), function(*arguments)) if value is lookup else value  # type: ignore[call-arg]

    return lookup  # type: ignore[return-value]


def weigh(*roots: Any) -> int:
    """Return the bytes of all that an entry keeps alive. What two entries share counts for both."""
    total, seen, left = 0, set(), list(roots)
    for item in left:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, (tuple, list)):
            total += _ITEM * len(item)
            if not _SMALL.issuperset(map(type, item)):
                left += [member for member in item if type(member) not in _SMALL]
        elif not isinstance(item, type):  # an array, or an object that lists what it holds
            total += getattr(item, "nbytes", 0)
            left += getattr(item, "holdings", ())
    return total
