"""What the planners pass to the kernels. Every field is one 64-bit word, or a record of them.

A planner writes an address into a pointer field, and a kernel finds a pointer there. So such a field is
``Any`` to a type checker, and the rest of its annotation tells the compiler what it points to. An ``int``
field reaches a primitive as a ``Value``: see ``vector.as_value``. Steps within a tile count elements.
"""

import functools
from typing import Annotated, Any, NamedTuple

Address = Annotated[int, "address"]  # one that the kernel holds as a number; or a number that a call gives
Reals = Annotated[Any, "real"]  # the address of float32 or float64 values, as the kernel computes
Doubles = Annotated[Any, "float64"]
Ints = Annotated[Any, "int64"]
Bytes = Annotated[Any, "uint8"]
OwnReals = Annotated[Any, "real", "own"]  # an offset into each worker's private memory
OwnDoubles = Annotated[Any, "float64", "own"]
OwnBytes = Annotated[Any, "uint8", "own"]
OwnInts = Annotated[Any, "int64", "own"]

COUNTER_WORDS = 16  # the workers' task counters follow the records, on cache lines of their own


@functools.cache
def fields(record: Any) -> tuple[Any, ...]:
    """List the annotation of each word of a record."""
    kinds = record.__annotations__.values()
    return tuple(word for kind in kinds for word in (fields(kind) if hasattr(kind, "_fields") else [kind]))


class Header(NamedTuple):
    """Precedes the records of every launch."""

    arrivals: int
    post: int  # the address of a Post, if our own threads help
    thread_number: int  # a function that numbers the threads; if 0, they are numbered as they arrive
    tasks: int
    workers: int
    private: int
    private_size: int
    zeroed: int


class Post(NamedTuple):
    """Where one caller at a time announces its launches to our own threads."""

    pause: int  # the function that a thread calls while it waits
    entry: int = 0
    words: int = 0  # 0: there is no launch
    launches: int = 0
    inside: int = 0  # helpers in the launch
    calls: int = 0  # counted before the caller looks how many helpers are awake
    woken: int = 0  # helpers, ever
    left: int = 0


class View(NamedTuple):
    """An array of (image, channel, pixel) that a kernel reads or writes in tiles. Strides are bytes."""

    address: Address = 0  # 0: there is no such array
    mover: int = 0  # the function that converts and transposes, in the right direction
    image: int = 0
    channel: int = 0
    pixel: int = 0


class Copy(NamedTuple):
    """The argument of ``copy.copy``, which makes a channels-last copy of an array in reals."""

    array: View
    dense: Reals  # [image][slice][pixel][channel]
    width: int  # channels of a slice
    step: int
    spare: int  # whether each slice ends with a pixel of zeros
    channels: int
    pixels: int
    tile: int


class Sum(NamedTuple):
    """The argument of ``copy.add_up``, which writes the sum of several parts to an array."""

    array: View
    parts: Reals  # [part][image][channel][pixel]
    number: int
    images: int
    channels: int
    pixels: int
    step: int  # from channel to channel
