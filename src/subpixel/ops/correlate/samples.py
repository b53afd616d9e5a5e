"""Calls of ``correlate``."""

from functools import partial
from typing import Any

import numpy as np

from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, between_pixels, generator, normal, off_grid
from subpixel.ops.correlate import correlate

_case = partial(Case, correlate, coordinates=("centres",), images=("a", "b", "centres", "output"))


def _sample(name: str, a: tuple[int, ...], b: tuple[int, ...] | None = None, **options: Any) -> Case:
    """Build a call of these shapes. It has centres if ``b`` has a size of its own."""
    rng = generator(name)
    arrays = {"a": normal(rng, *a), "b": normal(rng, *a[:2], *(b or a[2:]))}
    if b:
        arrays["centres"] = between_pixels(rng, (a[0], len(b), *a[2:]), -1, min(b))
    return _case(name, arrays, options)


def _workload(name: str, shape: tuple[int, ...], moves: bool = False, **options: Any) -> Workload:
    def build() -> Case:
        rng = generator(name)
        arrays = {"a": normal(rng, *shape), "b": normal(rng, *shape)}
        if moves:  # a smooth flow, with a little noise
            index = np.indices(shape[2:], np.float32)
            arrays["centres"] = (
                index + 3 * np.sin(index[::-1] / 11) + normal(rng, shape[0], *index.shape, scale=0.1)
            )
        return _case(name, arrays, options)

    return Workload(name, build)


def _build(
    rng: np.random.Generator, image: np.ndarray, to: Any = None, spread: float | None = 1.5, **options: Any
) -> Built:
    """``to`` is the size of b. Centres lie about ``spread`` from their pixels; with None there are none."""
    size = image.shape[2:]
    arrays = {"a": image, "b": rng.standard_normal((*image.shape[:2], *(to or size)))}
    if spread is not None:
        arrays["centres"] = np.indices(size) + off_grid(rng, (len(image), len(size), *size), spread)
    return arrays, {"radius": 1, **options}


def _draw(dice: Dice) -> dict[str, Any]:
    rank, groups = dice.pick(1, 2, 2, 2, 3), dice.pick(1, 1, 2, 3)
    size, most = dice.size(rank, 7 if rank < 3 else 3), {1: dice.rarely(3, 80), 2: 2, 3: 1}[rank]
    return {
        "size": size,
        "to": dice.pick(size, dice.size(rank, 7 if rank < 3 else 3)),
        "channels": groups * dice.width(),
        "groups": groups,
        "spread": dice.pick(None, None, 0.1, 1.5),
        "radius": [dice.integers(0, most) for _ in size],
        "dilation": dice.pick(1, [dice.rarely(dice.integer(1, 3), 7, 2**20) for _ in size]),
    }


_CENTRES = _sample("centres", (2, 3, 3, 4), (4, 5), radius=1)

_SAMPLES = Samples(
    samples=(
        _CENTRES,
        _sample("stereo", (1, 4, 2, 5), radius=(0, (3, 0)), groups=2),
        _sample("dilated_volume", (1, 2, 2, 1, 2), (3, 3, 4), radius=((1, 0), 0, (0, 1)), dilation=(1, 1, 2)),
    ),
    bad_calls=(
        refused(_CENTRES, "b_of_other_channels", b=np.zeros((2, 4, 4, 5))),
        refused(_CENTRES, "b_of_rank_3", b=np.zeros((2, 3, 5))),
        refused(_CENTRES, "integer_centres", TypeError, centres=np.zeros((2, 2, 3, 4), np.int32)),
        refused(_CENTRES, "centres_at_the_size_of_b", centres=np.zeros((2, 2, 4, 5))),
        refused(_CENTRES, "groups_do_not_divide", groups=2),
        refused(_CENTRES, "negative_radius", radius=-1),
        refused(_CENTRES, "three_radii", radius=(1, 1, 1)),
        refused(_CENTRES, "too_many_taps", radius=128),
        refused(_CENTRES, "dilation_0", dilation=0),
        refused(_CENTRES, "too_far", dilation=2**29),
    ),
    workloads=(
        _workload("PWC-Net, 32×112×256", (1, 32, 112, 256), radius=4),
        _workload("PWC-Net, 4×196×7×16", (4, 196, 7, 16), radius=4),
        _workload("RAFT, 256×55×128", (1, 256, 55, 128), True, radius=4),
        _workload("stereo, 96×40×180, 8 groups", (1, 96, 40, 180), radius=(0, (47, 0)), groups=8),
    ),
    build=_build,
    draw=_draw,
    variants={"shifts": {"spread": None, "radius": ((1, 0), 1), "dilation": (1, 2), "groups": 2}},
    model={"radius": 2},
    wide={"radius": 0, "groups": 64},
)

SAMPLES = (_SAMPLES,)
