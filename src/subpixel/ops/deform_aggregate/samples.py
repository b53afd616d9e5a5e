"""Calls of ``deform_aggregate``."""

from functools import partial
from typing import Any

import numpy as np

from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, between_pixels, generator, normal, off_grid, pair, window_size
from subpixel.ops.deform_aggregate import deform_aggregate

_case = partial(
    Case,
    deform_aggregate,
    coordinates=("offset",),
    images=("input", "offset", "mask", "output"),
    default_format="NHWC",
)


def _sample(name: str, input: tuple[int, ...], mask: tuple[int, ...], **options: Any) -> Case:
    """Build a call of these shapes. ``offset_scale`` must keep the regular grid on whole pixels."""
    rng = generator(name)
    offset = between_pixels(rng, (*mask[:3], 2 * mask[3]), -2, 2) / options.get("offset_scale", 1)
    return _case(name, {"input": normal(rng, *input), "offset": offset, "mask": normal(rng, *mask)}, options)


def _workload(name: str, side: int, channels: int, groups: int) -> Workload:
    def build() -> Case:
        rng = generator(name)
        arrays = {
            "input": normal(rng, 2, side, side, channels),
            "offset": normal(rng, 2, side, side, 18 * groups, scale=2),
            "mask": normal(rng, 2, side, side, 9 * groups, scale=1 / 3),
        }
        return _case(name, arrays, {"kernel_size": 3, "padding": 1})

    return Workload(name, build)


def _build(rng: np.random.Generator, image: np.ndarray, groups: int = 1, **options: Any) -> Built:
    options = {"kernel_size": (2, 3), "padding": 1, "data_format": "NCHW", **options}
    size = window_size(image, options["kernel_size"], options)
    taps = groups * (np.prod(pair(options["kernel_size"])) - options.get("remove_center", 0))
    offset = off_grid(rng, (len(image), 2 * taps, *size), 1.5) / options.get("offset_scale", 1)
    mask = rng.standard_normal((len(image), taps, *size))
    return {"input": image, "offset": offset, "mask": mask}, options


def _draw(dice: Dice) -> dict[str, Any]:
    kernel, groups = dice.integers(1, dice.rarely(3, 4)), dice.integer(1, dice.rarely(3, 4))
    return {
        "channels": groups * dice.width(),
        "kernel_size": kernel,
        "groups": groups,
        "offset_scale": dice.rarely(dice.pick(1, 0.5, 2.0), 1, -2.0, 2.0**40),
        "remove_center": kernel != [1, 1] and dice.pick(False, True),
        **dice.window(kernel),
    }


_GROUPS = _sample("groups", (2, 3, 4, 6), (2, 3, 4, 18), kernel_size=3, padding=1)

_SAMPLES = Samples(
    samples=(
        _GROUPS,
        _sample("remove_center", (1, 4, 4, 3), (1, 2, 2, 8), kernel_size=3, remove_center=True),
        _sample("scaled", (1, 5, 5, 2), (1, 3, 3, 9), kernel_size=3, padding=1, dilation=2, offset_scale=1.5),
        _sample(
            "per_axis", (1, 5, 4, 9), (1, 3, 3, 6), kernel_size=(2, 3), stride=(2, 1), padding=(1, 0, 0, 1)
        ),
    ),
    bad_calls=(
        refused(_GROUPS, "input_of_rank_3", input=np.zeros((2, 12, 6))),
        refused(_GROUPS, "integer_offset", TypeError, offset=np.zeros((2, 3, 4, 36), np.int32)),
        refused(_GROUPS, "too_few_offsets", offset=np.zeros((2, 3, 4, 18))),
        refused(_GROUPS.changed(stride=2), "mask_at_input_size", mask=_GROUPS.arrays["mask"]),
        refused(
            _GROUPS, "groups_do_not_divide", mask=np.zeros((2, 3, 4, 36)), offset=np.zeros((2, 3, 4, 72))
        ),
        refused(_GROUPS, "stride_0", stride=0),
        refused(_GROUPS, "kernel_size_0", kernel_size=0),
        refused(_GROUPS, "no_tap_left", remove_center=True, kernel_size=1),
        refused(_GROUPS, "nan_scale", offset_scale=np.nan),
    ),
    workloads=(_workload("56×56×64, 4 groups", 56, 64, 4), _workload("14×14×256, 16 groups", 14, 256, 16)),
    build=_build,
    draw=_draw,
    variants={"scaled": {"groups": 2, "offset_scale": 1.5, "remove_center": True}},
    model={"kernel_size": 3, "groups": 4},
    wide={"kernel_size": 1, "padding": 0},
)

SAMPLES = (_SAMPLES,)
