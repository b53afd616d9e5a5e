"""Calls of ``conv_transpose2d``."""

from functools import partial
from typing import Any

import numpy as np

from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, generator, normal, pair
from subpixel.ops.conv_transpose import conv_transpose2d


def _case(
    name: str, input: tuple[int, ...], weight: tuple[int, ...], bias: bool = True, **options: Any
) -> Case:
    rng = generator(name)
    groups = options.get("groups", 1)
    arrays = {
        "input": normal(rng, *input),
        "weight": normal(rng, *weight, scale=(weight[0] / groups) ** -0.5),
    }
    if bias:
        arrays["bias"] = normal(rng, weight[1] * groups)
    return Case(conv_transpose2d, name, arrays, options, images=("input", "output"))


def _workload(name: str, weight: tuple[int, ...], **options: Any) -> Workload:
    return Workload(name, partial(_case, name, (2, weight[0], 64, 64), weight, stride=2, **options))


def _build(
    rng: np.random.Generator, image: np.ndarray, outputs: int = 3, kernel: Any = (3, 2), **options: Any
) -> Built:
    weight = rng.standard_normal((image.shape[1], outputs, *pair(kernel))) / np.sqrt(image.shape[1])
    bias = rng.standard_normal(outputs * options.get("groups", 1))
    return {"input": image, "weight": weight, "bias": bias}, {"stride": 2, **options}


def _draw(dice: Dice) -> dict[str, object]:
    window, groups = dice.window([1, 1]), dice.integer(1, 3)
    limits = map(max, window["stride"], window["dilation"])
    return window | {
        "channels": groups * dice.width(),
        "size": dice.integers(5, 11),
        "kernel": dice.integers(1, 4),
        "groups": groups,
        "outputs": dice.pick(1, 2, 5, 17),
        "output_padding": [dice.integer(0, limit - 1) for limit in limits],
        "without": dice.some("bias"),
    }


_DOUBLE = _case("double", (2, 3, 3, 4), (3, 2, 4, 4), stride=2, padding=1)

_SAMPLES = Samples(
    samples=(
        _DOUBLE,
        _case("pointwise", (2, 4, 3, 3), (4, 2, 1, 1), bias=False),
        _case("kernel_2", (1, 4, 3, 2), (4, 3, 2, 2), stride=2),
        _case(
            "groups", (1, 4, 3, 3), (4, 3, 2, 3), stride=(2, 1), groups=2, dilation=(1, 2), output_padding=1
        ),
        _case("depthwise", (2, 3, 3, 3), (3, 1, 4, 4), stride=2, padding=1, groups=3),
        _case("output_size", (1, 2, 3, 3), (2, 2, 3, 3), stride=3, padding=(1, 0, 2, 1), output_size=(10, 7)),
        _case("same_upper", (1, 2, 3, 4), (2, 3, 3, 3), bias=False, stride=2, padding="same_upper"),
    ),
    bad_calls=(
        refused(_DOUBLE, "input_of_rank_2", input=np.zeros((3, 4))),
        refused(_DOUBLE, "integer_weight", TypeError, weight=np.zeros((3, 2, 4, 4), np.int32)),
        refused(_DOUBLE, "channels_swapped", weight=np.zeros((2, 3, 4, 4))),
        refused(_DOUBLE, "long_bias", bias=np.zeros(3)),
        refused(_DOUBLE, "groups_do_not_divide", groups=2),
        refused(_DOUBLE, "stride_0", stride=0),
        refused(_DOUBLE, "output_padding_too_large", output_padding=2),
        refused(_DOUBLE, "output_size_out_of_range", output_size=(8, 8)),
        refused(_DOUBLE, "all_cropped", padding=4),
        refused(_DOUBLE, "unknown_padding", padding="full"),
    ),
    workloads=tuple(
        _workload(name + suffix, weight, bias=not suffix, **options)
        for suffix in ("", ", no bias")  # a bias sends PyTorch's depthwise case down a far slower path
        for name, weight, options in (
            ("256→128, kernel 2", (256, 128, 2, 2), {}),
            ("128→64, kernel 4", (128, 64, 4, 4), {"padding": 1}),
            ("depthwise 64, kernel 4", (64, 1, 4, 4), {"padding": 1, "groups": 64}),
        )
    ),
    build=_build,
    draw=_draw,
    variants={"grouped": {"groups": 2, "padding": (1, 0, 2, 1), "dilation": (1, 2)}},
    model={"kernel": 4, "padding": 1, "outputs": 64},
    wide={"kernel": 1, "stride": 1, "groups": 8, "outputs": 8},
)

SAMPLES = (_SAMPLES,)
