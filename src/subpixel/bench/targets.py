"""The kinds of speed target."""

import dataclasses
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from subpixel.bench.results import FLOOR, JAX, OURS, TRAINING, Row

Ratio = Callable[[Row, str], float | None]


@dataclasses.dataclass(frozen=True)
class Target:
    """``ratio`` of each row in a phase (None: in any), combined, must be at least or at most ``bound``."""

    label: str
    phase: str | None
    ratio: Ratio
    combine: Callable[[Sequence[float]], float]
    bound: float
    at_most: bool = False
    without: tuple[str, ...] = ()
    only: str = ""  # text that a row's name must contain

    def covers(self, name: str) -> bool:
        return name not in self.without and self.only in name

    def on(self, rows: str) -> "Target":
        return dataclasses.replace(self, label=f"{rows}: {self.label}", only=rows)


def over(name: str) -> Ratio:
    """A contestant's time divided by that of our float32 call."""
    return lambda row, layout: row.speedup(layout, [name])


def to_floor(row: Row, layout: str) -> float | None:
    return 1 / ratio if (ratio := row.speedup(layout, [FLOOR])) else None


def memory_over(name: str) -> Ratio:
    def ratio(row: Row, layout: str) -> float | None:
        others = row.memory.get(name)
        return row.memory[OURS][layout] / others.get(layout, max(others.values())) if others else None

    return ratio


def mean(phase: str, peer: str | None, bound: float) -> Target:
    label = f"{phase}, mean, over {peer or 'the fastest peer'}"
    return Target(label, phase, over(peer) if peer else Row.speedup, geometric_mean, bound)


def worst(phase: str | None, bound: float) -> Target:
    return Target(
        f"{phase or 'either phase'}, worst row, over the fastest peer", phase, Row.speedup, min, bound
    )


def ceiling(label: str, phase: str | None, ratio: Ratio, bound: float) -> Target:
    return Target(label, phase, ratio, max, bound, at_most=True)


def _on_jax(row: Row, layout: str) -> float | None:
    return 1 / ratio if (ratio := row.speedup(layout, [JAX])) else None


ON_JAX = Target("training on JAX, worst row, over PyTorch", TRAINING, _on_jax, min, 0.8)
