"""Calls of ``deform_conv2d``."""

from functools import partial
from typing import Any

import numpy as np

from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, between_pixels, generator, normal, off_grid, pair, window_size
from subpixel.ops.deform_conv import deform_conv2d

_case = partial(Case, deform_conv2d, coordinates=("offset",), images=("input", "offset", "mask", "output"))


def _sample(
    name: str,
    input: tuple[int, int, int, int],
    weight: tuple[int, int, int, int],
    size: tuple[int, int],
    offset_groups: int = 1,
    modulated: bool = True,
    **options: Any,
) -> Case:
    rng = generator(name)
    taps = offset_groups * weight[2] * weight[3]
    arrays = {
        "input": normal(rng, *input),
        "offset": between_pixels(rng, (input[0], 2 * taps, *size), -2, 2),
        "weight": normal(rng, *weight),
    }
    if modulated:
        arrays |= {"bias": normal(rng, weight[0]), "mask": rng.uniform(0.2, 1, (input[0], taps, *size))}
    return _case(name, arrays, options)


def _workload(
    name: str,
    batch: int,
    channels: tuple[int, int],
    size: tuple[int, int],
    kernel: int = 3,
    offset_groups: int = 1,
    groups: int = 1,
) -> Workload:
    def build() -> Case:
        rng = generator(name)
        taps, fan_in = offset_groups * kernel**2, channels[0] // groups
        arrays = {
            "input": normal(rng, batch, channels[0], *size),
            "offset": normal(rng, batch, 2 * taps, *size, scale=2),
            "weight": normal(rng, channels[1], fan_in, kernel, kernel, scale=fan_in**-0.5 / kernel),
            "bias": normal(rng, channels[1]),
            "mask": rng.random((batch, taps, *size), dtype=np.float32),
        }
        return _case(name, arrays, {"padding": kernel // 2})

    return Workload(name, build)


def _build(
    rng: np.random.Generator,
    image: np.ndarray,
    outputs: int = 3,
    kernel: Any = (3, 2),
    groups: int = 1,
    offset_groups: int = 1,
    **options: Any,
) -> Built:
    options = {"padding": 1, **options}
    size, taps = window_size(image, kernel, options), offset_groups * int(np.prod(pair(kernel)))
    weight = rng.standard_normal((outputs * groups, image.shape[1] // groups, *pair(kernel)))
    return {
        "input": image,
        "offset": off_grid(rng, (len(image), 2 * taps, *size), 1.5),
        "mask": rng.uniform(-0.5, 1.5, (len(image), taps, *size)),
        "weight": weight / np.sqrt(weight[0].size),
        "bias": rng.standard_normal(len(weight)),
    }, options


def _draw(dice: Dice) -> dict[str, Any]:
    kernel, (groups, offset_groups) = dice.integers(1, 3), dice.integers(1, 3)
    return {
        "channels": int(np.lcm(groups, offset_groups)) * dice.width(),
        "kernel": kernel,
        "groups": groups,
        "offset_groups": offset_groups,
        "outputs": dice.pick(1, 2, 5, 17),
        "without": dice.some("mask", "bias"),
        **dice.window(kernel),
    }


_V2 = _sample("v2", (2, 3, 4, 5), (4, 3, 3, 3), (4, 5), padding=1)

_SAMPLES = Samples(
    samples=(
        _V2,
        _sample("v1", (1, 2, 5, 4), (3, 2, 2, 3), (4, 2), modulated=False),
        _sample("groups", (1, 6, 5, 5), (4, 3, 2, 2), (2, 2), offset_groups=3, stride=2),
        _sample("depthwise", (2, 5, 3, 3), (5, 1, 3, 3), (3, 3), padding=1),
        _sample(
            "per_axis",
            (1, 2, 6, 5),
            (2, 2, 3, 2),
            (3, 4),
            stride=(2, 1),
            padding=(1, 0, 0, 1),
            dilation=(1, 2),
        ),
        _sample("mmcv", (1, 2, 3, 3), (2, 2, 3, 3), (3, 3), padding=1, convention="mmcv"),
        _sample("mxnet", (1, 2, 4, 4), (2, 2, 2, 2), (3, 3), modulated=False, convention="mxnet"),
    ),
    bad_calls=(
        refused(_V2, "input_of_rank_3", input=np.zeros((3, 4, 5))),
        refused(_V2, "integer_input", TypeError, input=np.zeros((2, 3, 4, 5), np.int32)),
        refused(_V2, "too_few_offsets", offset=np.zeros((2, 16, 4, 5))),
        refused(_V2.changed(stride=2), "offset_at_input_size", offset=np.zeros((2, 18, 4, 5))),
        refused(
            _V2.changed(stride=2, offset=np.zeros((2, 18, 2, 3))),
            "mask_at_input_size",
            mask=_V2.arrays["mask"],
        ),
        refused(
            _V2, "offset_groups_do_not_divide", offset=np.zeros((2, 36, 4, 5)), mask=np.zeros((2, 18, 4, 5))
        ),
        refused(_V2, "weight_groups_do_not_divide", weight=np.zeros((4, 2, 3, 3))),
        refused(_V2, "short_bias", bias=np.zeros(3)),
        refused(_V2, "stride_0", stride=0),
        refused(_V2, "fractional_stride", TypeError, stride=1.5),
        refused(_V2, "negative_padding", padding=-1),
        refused(_V2, "window_too_large", dilation=9),
        refused(_V2, "unknown_convention", convention="caffe"),
        refused(_V2, "unknown_format", data_format="CHWN"),
    ),
    workloads=(
        _workload("CenterNet", 2, (64, 64), (128, 128)),
        _workload("ResNet C3", 2, (128, 128), (100, 152)),
        _workload("ResNet C4", 2, (256, 256), (50, 76)),
        _workload("ResNet C5", 2, (512, 512), (25, 38)),
        _workload("ResNeXt C4", 1, (512, 512), (50, 76), groups=32),
        _workload("EDVR", 2, (64, 64), (96, 96), offset_groups=8),
        _workload("BasicVSR++", 1, (128, 64), (90, 160), offset_groups=16),
        _workload("BiRefNet", 1, (64, 256), (64, 64), kernel=7),
        _workload("Depthwise", 2, (96, 96), (56, 56), groups=96),
    ),
    build=_build,
    draw=_draw,
    variants={
        "v1": {
            "batch": 1,
            "groups": 2,
            "offset_groups": 2,
            "stride": (2, 1),
            "convention": "mxnet",
            "without": ("mask", "bias"),
        }
    },
    model={"kernel": 3, "outputs": 64},
    wide={"kernel": 1, "padding": 0, "groups": 8, "outputs": 8},
)

SAMPLES = (_SAMPLES,)
