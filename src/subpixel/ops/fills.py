"""Fills that only a 64-bit integer holds. Options and kernels hold a fill as a float."""

from collections.abc import Callable

from subpixel.core.call import Adapter, Call
from subpixel.core.record import Array
from subpixel.ops import arguments as check

_LIMITS = {"int64": (-(2**63), 2**63 - 1), "uint64": (0, 2**64 - 1)}


def long_integer(fill: object, dtype: str, copies: bool) -> int | None:
    """Return a checked fill as an int, if ``dtype`` holds it and float64 may round it.

    An operator that ``copies`` pixels reaches the largest integer by clipping.
    """
    if dtype not in _LIMITS:
        return None
    number, (lowest, highest) = check.unwrapped("fill", fill), _LIMITS[dtype]
    return int(number) if abs(number) > 2**52 and lowest <= number <= highest - copies else None


def exactly(framework: Adapter, run: Callable[[float], Array], fill: int) -> Array:
    """Return ``run(fill)``, with all the bits of the fill wherever the result is just that.

    Those are the places that follow the fill from 0 to a float near it, which no pixel does.
    """
    rest = fill % next(2**bits for bits in range(1, 12) if abs(fill) <= 2 ** (53 + bits))
    result, near = run(float(fill - rest)), (fill - rest + 2**63) % 2**64 - 2**63
    dtype = framework.dtype_name(result)
    if not rest or dtype not in _LIMITS:  # JAX may have narrowed it
        return result
    signed = framework.cast(result, "int64")  # PyTorch has no arithmetic on uint64
    is_fill = (signed == near) & (framework.cast(run(0.0), "int64") == 0)
    return framework.cast(signed + is_fill * rest, dtype)


def filled(call: Call, option: str, fill: object) -> Array:
    """Return the call, or else its result if its ``option`` cannot hold the ``fill`` that the user gave."""
    framework, operator, arrays, options, nhwc, unbatched = call[:6]
    if not getattr(options, option):
        return call
    whole = long_integer(fill, framework.dtype_name(arrays[0]), options.mode == "nearest")

    def run(near: float) -> Array:
        changed = [near if name == option else options[i] for i, name in enumerate(options._fields)]
        return framework.run(
            type(call)(framework, operator, arrays, type(options)(*changed), nhwc, unbatched)
        )

    return call if whole is None else exactly(framework, run, whole)
