"""Calls of ``forward_warp``."""

from functools import partial
from typing import Any

import numpy as np

from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, between_pixels, generator, normal, off_grid
from subpixel.ops.forward_warp import forward_warp

_case = partial(Case, forward_warp, coordinates=("flow",), images=("input", "flow", "weight", "output"))


def _sample(name: str, shape: tuple[int, ...], weighted: bool, **options: Any) -> Case:
    rng, (batch, _, *size) = generator(name), shape
    arrays = {"input": normal(rng, *shape), "flow": between_pixels(rng, (batch, len(size), *size), -2, 2)}
    return _case(
        name, arrays | ({"weight": rng.uniform(0.5, 2, (batch, 1, *size))} if weighted else {}), options
    )


def _workload(name: str, shape: tuple[int, ...], weighted: bool, **options: Any) -> Workload:
    def build() -> Case:
        rng, index = generator(name), np.indices(shape[2:], np.float32)[None]
        # A smooth flow that keeps clear of whole pixels, around which a mean has steep slopes.
        flow = np.floor(5 * np.sin(index[:, ::-1] / 37)) + rng.uniform(0.2, 0.8, index.shape).astype(
            np.float32
        )
        weight = {"weight": np.exp(normal(rng, 1, 1, *shape[2:], scale=0.5))} if weighted else {}
        return _case(name, {"input": normal(rng, *shape), "flow": flow, **weight}, options)

    return Workload(name, build)


def _build(rng: np.random.Generator, image: np.ndarray, **options: Any) -> Built:
    batch, _, *size = image.shape
    flow, weight = off_grid(rng, (batch, len(size), *size), 1), rng.uniform(0.5, 2, (batch, 1, *size))
    return {"input": image, "flow": flow, "weight": weight}, options


def _draw(dice: Dice) -> dict[str, Any]:
    rank = dice.pick(1, 2, 2, 2, 2, 3)
    return {
        "size": dice.size(rank, 7 if rank < 3 else 4),
        "channels": dice.width(),
        "reduce": dice.pick("sum", "mean"),
        "without": dice.some("weight"),
    }


_SUM = _sample("sum", (2, 3, 4, 5), False)

_SAMPLES = Samples(
    samples=(_SUM, _sample("weighted_mean", (1, 2, 4, 4), True, reduce="mean")),
    bad_calls=(
        refused(_SUM, "input_of_rank_2", input=np.zeros((4, 5))),
        refused(_SUM, "integer_input", TypeError, input=np.zeros((2, 3, 4, 5), np.uint8)),
        refused(_SUM, "flow_of_another_size", flow=np.zeros((2, 2, 4, 4))),
        refused(_SUM, "unknown_reduction", reduce="max"),
        refused(
            _sample("weighted", (2, 3, 4, 5), True), "weight_for_each_channel", weight=np.ones((2, 3, 4, 5))
        ),
    ),
    workloads=(
        _workload("3×544×960", (1, 3, 544, 960), False),
        _workload("64×136×240, softmax splatting", (1, 64, 136, 240), True, reduce="mean"),
    ),
    build=_build,
    draw=_draw,
    variants={"mean": {"reduce": "mean"}},
    model={"reduce": "mean"},
    wide={"without": ("weight",)},
)

SAMPLES = (_SAMPLES,)
