"""Seeded values for the operators' samples. Positions stay clear of whole pixels, where slopes jump."""

import zlib
from typing import Any, NamedTuple

import numpy as np


def generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def between_pixels(rng: np.random.Generator, shape: tuple[int, ...], low: int, high: int) -> np.ndarray:
    """Draw positions from ``low`` to ``high`` that stay clear of the integers, even in bfloat16."""
    return rng.integers(low, high, shape) + rng.uniform(0.15, 0.85, shape)


def normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    """Draw normal numbers in float32, which is quick for a workload and exact in float64."""
    return rng.standard_normal(shape, dtype=np.float32) * np.float32(scale)


def off_grid(rng: np.random.Generator, shape: tuple[int, ...], spread: float) -> np.ndarray:
    """Draw normal numbers, and move them at least 0.05 away from every multiple of a half."""
    return (np.floor(2 * spread * rng.standard_normal(shape)) + rng.uniform(0.1, 0.9, shape)) / 2


def pair(value: Any, rank: int = 2) -> tuple[int, ...]:
    return tuple(np.broadcast_to(value, rank).tolist())


def sides(padding: Any, rank: int = 2) -> tuple[int, ...]:
    """Expand a padding of one number, or of one for each axis, to all sides: (top, bottom, left, right)."""
    return tuple(np.repeat(padding, 2 * rank // np.size(padding)).tolist())


def window_size(image: np.ndarray, kernel: Any, options: dict[str, Any]) -> np.ndarray:
    rank = image.ndim - 2
    padded = image.shape[2:] + np.reshape(sides(options["padding"], rank), (rank, 2)).sum(1)
    span = np.multiply(options.get("dilation", 1), np.subtract(pair(kernel, rank), 1)) + 1
    return (padded - span) // options.get("stride", 1) + 1


class Dice(NamedTuple):
    """Small random choices. Both ends of a range are included.

    The tests of memory safety hand an operator's ``draw`` a subclass, whose choices go to extremes.
    """

    rng: np.random.Generator

    def integer(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def integers(self, low: int, high: int, count: int = 2) -> list[int]:
        return self.rng.integers(low, high + 1, count).tolist()

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def some(self, *names: str) -> list[str]:
        return [name for name in names if self.pick(False, True)]

    def rarely(self, usual: Any, *extremes: Any) -> Any:
        """Return ``usual``. Only the subclass takes ``extremes``, which a peer need not support."""
        return usual

    def size(self, rank: int = 2, longest: int = 7) -> list[int]:
        return self.integers(1, longest, rank)

    def width(self) -> int:
        """Pick a count of channels, on either side of a vector's length."""
        return self.pick(1, 2, 3, 5, 8, 9)

    def window(self, kernel: list[int]) -> dict[str, Any]:
        """Pick a stride, a dilation and a padding, and the size of an image with room for ``kernel``."""
        window = {
            "stride": self.integers(1, 3, len(kernel)),
            "dilation": self.integers(1, 2, len(kernel)),
            "padding": self.integers(0, 2, 2 * len(kernel)),
        }
        spans = zip(kernel, window["dilation"], strict=True)
        size = [self.integer(1, 7) + (k - 1) * d for k, d in spans]
        if len(kernel) == 3:  # about as many outputs as an image has
            size, window["padding"] = [min(n, 4) for n in size], [side % 2 for side in window["padding"]]
        return {"size": size, **window}
