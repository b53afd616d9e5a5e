"""Calls of deformable convolution, at each rank."""

import math
from functools import partial
from typing import Any

import numpy as np

from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, between_pixels, generator, normal, off_grid, pair, window_size
from subpixel.ops.deform_conv import FUNCTIONS


def _case(name: str, arrays: dict[str, Any], options: dict[str, Any]) -> Case:
    function = FUNCTIONS[arrays["input"].ndim - 2]
    return Case(function, name, arrays, options, ("offset",), ("input", "offset", "mask", "output"))


def _sample(
    name: str,
    input: tuple[int, ...],
    weight: tuple[int, ...],
    size: tuple[int, ...],
    offset_groups: int = 1,
    modulated: bool = True,
    **options: Any,
) -> Case:
    rng = generator(name)
    taps = offset_groups * math.prod(weight[2:])
    arrays = {
        "input": normal(rng, *input),
        "offset": between_pixels(rng, (input[0], len(size) * taps, *size), -2, 2),
        "weight": normal(rng, *weight),
    }
    if modulated:
        arrays |= {"bias": normal(rng, weight[0]), "mask": rng.uniform(0.2, 1, (input[0], taps, *size))}
    return _case(name, arrays, options)


def _workload(
    name: str,
    batch: int,
    channels: tuple[int, int],
    size: tuple[int, ...],
    kernel: int = 3,
    offset_groups: int = 1,
    groups: int = 1,
) -> Workload:
    def build() -> Case:
        rng, rank = generator(name), len(size)
        taps, fan_in = offset_groups * kernel**rank, channels[0] // groups
        arrays = {
            "input": normal(rng, batch, channels[0], *size),
            "offset": normal(rng, batch, rank * taps, *size, scale=2),
            "weight": normal(
                rng, channels[1], fan_in, *[kernel] * rank, scale=(fan_in * kernel**rank) ** -0.5
            ),
            "bias": normal(rng, channels[1]),
            "mask": rng.random((batch, taps, *size), dtype=np.float32),
        }
        return _case(name, arrays, {"padding": kernel // 2})

    return Workload(name, build)


def _at_rank(image: np.ndarray, rank: int) -> np.ndarray:
    """Put an image's pixels in one row for rank 1, or fold each row into a plane for rank 3."""
    if image.ndim == rank + 2:
        return image
    *outer, height, width = image.shape
    rows = max(n for n in range(1, math.isqrt(width) + 1) if width % n == 0)
    return image.reshape(*outer, *([height * width] if rank == 1 else [height, rows, width // rows]))


def _build(
    rank: int,
    rng: np.random.Generator,
    image: np.ndarray,
    outputs: int = 3,
    kernel: Any = None,
    groups: int = 1,
    offset_groups: int = 1,
    **options: Any,
) -> Built:
    image, options = _at_rank(image, rank), {"padding": 1, **options}
    kernel = pair((3, 2, 1)[:rank] if kernel is None else kernel, rank)
    size, taps = window_size(image, kernel, options), offset_groups * math.prod(kernel)
    weight = rng.standard_normal((outputs * groups, image.shape[1] // groups, *kernel))
    return {
        "input": image,
        "offset": off_grid(rng, (len(image), rank * taps, *size), 1.5),
        "mask": rng.uniform(-0.5, 1.5, (len(image), taps, *size)),
        "weight": weight / np.sqrt(weight[0].size),
        "bias": rng.standard_normal(len(weight)),
    }, options


def _draw(rank: int, dice: Dice) -> dict[str, Any]:
    most = 2 if rank == 3 else 3
    kernel = dice.integers(1, dice.rarely(most, 9 if rank == 1 else most + 1), rank)
    (groups, offset_groups), window = dice.integers(1, dice.rarely(most, 3)), dice.window(kernel)
    channels = math.lcm(groups, offset_groups) * min(dice.width(), 17)
    outputs = dice.rarely(dice.pick(1, 2, 5, 17), 3, 4, 7, 8, 9, 15, 16, 31, 33, 65)
    groups, outputs = dice.rarely((groups, outputs), (groups, outputs), (channels, 1 + (outputs > 8)))
    return window | {
        "channels": channels,
        "kernel": kernel,
        "groups": groups,
        "offset_groups": offset_groups,
        "outputs": outputs,
        "without": dice.some("mask", "bias"),
        **dice.rarely({}, {"convention": "mmcv"}, {"convention": "mxnet"}),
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
    build=partial(_build, 2),
    draw=partial(_draw, 2),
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


def _other_rank(first: Case, *others: Case, workload: Workload) -> Samples:
    """Derive the samples of another rank from ``first``, which has a kernel of 3 and a padding of 1."""
    rank, shapes = first.arrays["input"].ndim - 2, {name: x.shape for name, x in first.arrays.items()}
    (batch, taps, *size), weight = shapes["mask"], shapes["weight"]
    return _SAMPLES._replace(
        samples=(first, *others),
        bad_calls=(
            refused(first, "image", input=np.zeros((batch, weight[1], 4, 4))),
            refused(first, "integer_input", TypeError, input=np.zeros(shapes["input"], np.int32)),
            refused(first, "weight_of_an_image", weight=np.zeros((*weight[:2], 3, 3))),
            refused(first, "too_few_offsets", offset=np.zeros((batch, rank * taps - 1, *size))),
            refused(first.changed(stride=2), "offset_at_input_size", offset=np.zeros(shapes["offset"])),
            refused(first, "short_mask", mask=np.zeros((batch, taps - 1, *size))),
            refused(first, "short_bias", bias=np.zeros(1)),
            refused(first, "stride_of_two", stride=(1, 1)),
            refused(first, "four_sides", padding=(1, 1, 1, 1)),
            refused(first, "window_too_large", dilation=9),
            refused(first, "unknown_convention", convention="caffe"),
        ),
        workloads=(workload,),
        build=partial(_build, rank),
        draw=partial(_draw, rank),
        variants={"v1": _SAMPLES.variants["v1"] | {"stride": (2, 1, 1)[:rank]}},
    )


_SIGNALS = _other_rank(
    _sample("v2", (2, 3, 7), (4, 3, 3), (7,), padding=1),
    _sample("v1", (1, 6, 9), (4, 3, 2), (4,), 3, False, stride=2, padding=(1, 0), dilation=2),
    _sample("depthwise", (2, 5, 4), (5, 1, 3), (4,), padding=1, convention="mxnet"),
    workload=_workload("32×128×500, kernel 5", 32, (128, 128), (500,), kernel=5),
)
_VOLUMES = _other_rank(
    _sample("v2", (1, 2, 2, 3, 3), (3, 2, 3, 3, 3), (2, 3, 3), padding=1),
    _sample(
        "v1", (2, 6, 4, 3, 4), (4, 3, 2, 1, 2), (2, 3, 3), 3, False,
        stride=(2, 1, 1), padding=(1, 0, 0, 0, 0, 1), dilation=(1, 1, 2),
    ),
    _sample("depthwise", (1, 3, 3, 3, 4), (3, 1, 2, 2, 2), (2, 2, 3), convention="mxnet"),
    workload=_workload("1×32×32×32×32", 1, (32, 32), (32, 32, 32)),
)  # fmt: skip

SAMPLES = (_SAMPLES, _SIGNALS, _VOLUMES)
