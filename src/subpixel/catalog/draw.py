"""Seeded values for the catalog's arrays."""

import zlib

import numpy as np


def generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def between_pixels(rng: np.random.Generator, shape: tuple[int, ...], low: int, high: int) -> np.ndarray:
    """Positions from ``low`` to ``high`` that stay clear of the integers, even in bfloat16."""
    return rng.integers(low, high, shape) + rng.uniform(0.15, 0.85, shape)


def normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    """float32 values, which are quick to draw for a workload and exact in float64."""
    return rng.standard_normal(shape, dtype=np.float32) * np.float32(scale)
