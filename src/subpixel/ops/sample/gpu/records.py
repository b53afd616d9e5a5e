"""What the host passes to the sampler's kernel. Steps count elements."""

from typing import Any, NamedTuple

POINTS, GRID, FLOW, AFFINE, PROJECTIVE = range(5)


class Numbers(NamedTuple):
    """The floats of a ``core.taps.AxisRule``."""

    origin: float
    scale: float
    shift: float
    lowest: float
    highest: float
    period: float
    base: float
    turn_up: float
    turn_down: float
    floor: float
    ceiling: float
    slack: float  # see ``Sampler.slack``


class Counts(NamedTuple):
    """Its integers."""

    n: int
    first: int
    period: int
    turn: int
    blank: bool
    size: int  # of the result, for a flow or a matrix
    step: int  # in the image,
    sink_step: int  # and in its gradient
    widest: int  # see ``probes.widest``


class Axes(NamedTuple):
    """Triton passes floats as float32, so a float64 comes as that and the rest."""

    counts: Any  # [axis]
    numbers: Any
    rests: Any


class Steps(NamedTuple):
    """Of an array of (item, channel, position). For a matrix, (item, row, column)."""

    item: int
    channel: int
    position: int
    sharing: int  # consecutive items that have the same one


class Work(NamedTuple):
    """How a launch is cut into programs."""

    length: int  # positions of an item
    tiles: int  # of an item
    channels: int
    parts: int  # programs that share a tile's channels
    share: int  # the channels of each
