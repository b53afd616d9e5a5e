"""Calls of ``deform_attention``."""

from functools import partial
from typing import Any

import numpy as np

from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, between_pixels, generator, normal, off_grid
from subpixel.ops.deform_attention import deform_attention

Levels = tuple[tuple[int, int], ...]


def _case(name: str, levels: Levels, width: int, locations: np.ndarray) -> Case:
    rng = generator(f"{name} values")
    batch, _, heads = locations.shape[:3]
    weights = np.exp(normal(rng, *locations.shape[:-1]))
    arrays = {
        "value": normal(rng, batch, sum(h * w for h, w in levels), heads, width),
        "sampling_locations": locations,
        "attention_weights": weights / weights.sum((-2, -1), keepdims=True),
    }
    return Case(
        deform_attention, name, arrays, {"spatial_shapes": levels}, coordinates=("sampling_locations",)
    )


def _sample(name: str, levels: Levels, batch: int, queries: int, heads: int, width: int, points: int) -> Case:
    rng = generator(name)
    per_level = [
        np.stack(
            [(between_pixels(rng, (batch, queries, heads, points), -2, n) + 0.5) / n for n in (w, h)], -1
        )
        for h, w in levels
    ]
    return _case(name, levels, width, np.stack(per_level, 3))


def _model(name: str, queries: int | None) -> Case:
    """Scatter points by two pixels around each query, which is a random place, or for None each pixel."""
    rng = generator(name)
    sides = (64, 32, 16, 8)
    if queries is None:
        grids = [(np.indices((n, n))[::-1].reshape(2, -1).T + 0.5) / n for n in sides]
        centres = np.stack([np.concatenate(grids)] * 2)
    else:
        centres = rng.random((2, queries, 2))
    spread = normal(rng, *centres.shape[:2], 8, len(sides), 4, 2, scale=2) / np.reshape(sides, (-1, 1, 1))
    locations = centres[:, :, None, None, None] + spread
    return _case(name, tuple((n, n) for n in sides), 32, locations.astype(np.float32))


def _build(
    rng: np.random.Generator,
    image: np.ndarray,
    heads: int = 2,
    queries: int = 3,
    points: int = 2,
    levels: int = 2,
) -> Built:
    batch, channels, height, width = image.shape
    shapes = [(-(-height // 2**level), -(-width // 2**level)) for level in range(levels)]
    samples, extent = (batch, queries, heads, levels, points), np.array(shapes)[:, None, ::-1]
    pixels = np.floor(rng.uniform(-0.2, 1.2, (*samples, 2)) * extent) + off_grid(rng, (*samples, 2), 0.2)
    return {
        "value": rng.standard_normal((batch, sum(h * w for h, w in shapes), heads, channels)),
        "sampling_locations": pixels / extent,
        "attention_weights": rng.standard_normal(samples),
    }, {"spatial_shapes": shapes}


def _draw(dice: Dice) -> dict[str, Any]:
    return {
        "channels": dice.width(),
        "size": dice.size(),
        "heads": dice.rarely(dice.integer(1, 3), 4, 5),
        "levels": dice.rarely(dice.integer(1, 3), 4, 5),
        "queries": dice.rarely(dice.integer(1, 9), 0, 15, 16, 17, 31, 33, 65),
        "points": dice.rarely(dice.integer(1, 5), 9, 17),
    }


_PYRAMID = _sample("pyramid", ((4, 5), (2, 3)), batch=2, queries=3, heads=2, width=3, points=2)

_SAMPLES = Samples(
    samples=(
        _PYRAMID,
        _sample("one_level", ((3, 4),), batch=1, queries=5, heads=1, width=9, points=3),
        _sample("thin_levels", ((1, 5), (4, 1), (1, 1)), batch=1, queries=4, heads=3, width=1, points=2),
    ),
    bad_calls=(
        refused(_PYRAMID, "value_of_rank_3", value=np.zeros((2, 26, 6))),
        refused(_PYRAMID, "integer_value", TypeError, value=np.zeros((2, 26, 2, 3), np.int32)),
        refused(_PYRAMID, "areas_do_not_add_up", spatial_shapes=((4, 5), (2, 2))),
        refused(_PYRAMID, "negative_level", spatial_shapes=((4, 5), (-2, -3))),
        refused(_PYRAMID, "fractional_level", TypeError, spatial_shapes=((4, 5), (1.5, 4))),
        refused(_PYRAMID, "one_level_short", sampling_locations=np.zeros((2, 3, 2, 1, 2, 2))),
        refused(_PYRAMID, "flat_weights", attention_weights=np.zeros((2, 3, 2, 4))),
    ),
    workloads=tuple(
        Workload(name, partial(_model, name, queries))
        for name, queries in (("300 queries", 300), ("a query per pixel", None))
    ),
    build=_build,
    draw=_draw,
    variants={},
    model={"channels": 32, "queries": 4096, "levels": 4, "points": 4},
    wide={"heads": 1, "queries": 4096, "levels": 1, "points": 1},
)

SAMPLES = (_SAMPLES,)
