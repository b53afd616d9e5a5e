"""Calls with random shapes, layouts and dtypes, for ``--random``. Importing this needs no framework."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from subpixel.bench.contests import CONTESTS
from subpixel.bench.results import FORWARD, LAYOUTS, NCHW, dimensions
from subpixel.catalog import OPERATORS, Case
from subpixel.core.draw import Dice

VALUES = 2**16, 2**21  # of an input, where its work allows. Smaller calls measure little but the fixed cost
_RESULT = 2**16  # the fewest values, where a choice decides that
_CHANNELS = (1, 2, 3, 3, 4, 5, 8, 13, 16, 21, 24, 32, 48, 64, 64, 96, 128, 200, 256, 512)
_DTYPES = (*["float32"] * 6, "float64", "float16", "bfloat16")
_PRODUCTS, _SAMPLES = 2**29, 2**20  # the most of a call, so that the slowest peer takes under a second

Choices = dict[str, Any]  # for ``Samples.make``


class Draw(NamedTuple):
    number: int
    operator: str
    choices: Choices
    dtype: str
    layout: str
    phase: str

    @property
    def name(self) -> str:
        rest = {key: value for key, value in self.choices.items() if value not in (None, False, [])}
        shape = dimensions((rest.pop("batch"), rest.pop("channels"), *rest.pop("size")))
        words = [key if value is True else f"{key} {_text(value)}" for key, value in rest.items()]
        return ", ".join([f"#{self.number}: {shape} {self.dtype}", *words])

    def build(self) -> Case:
        """Make the call's arrays, in float32 or uint8."""
        choices = dict(self.choices)
        is_smooth = choices.pop("smooth", False)
        case = OPERATORS[self.operator].make(self.number, **choices).to("numpy", "float32")
        if is_smooth:
            name, size = case.coordinates[0], choices["places"]
            lines = np.meshgrid(*[np.linspace(-0.9, 0.9, n, dtype=np.float32) for n in size], indexing="ij")
            case = case.changed(**{name: np.stack(lines[::-1], -1) + case.arrays[name] / (2 * max(size))})
        if self.operator == "roi_align3d":  # its peer takes only sorted boxes that lie on the volume
            boxes = case.arrays["boxes"][case.arrays["boxes"][:, 0].argsort()]
            extent = np.tile(choices["size"][::-1], 2) / case.options["spatial_scale"]
            boxes[:, 1:] = (boxes[:, 1:] + 0.3 * extent) / 2
            case = case.changed(boxes=boxes)
        if self.dtype == "uint8":
            case = case.changed(input=(128 + 20 * case.arrays["input"]).astype(np.uint8))
        return case


def _text(value: Any) -> str:
    return dimensions(value) if isinstance(value, (list, tuple)) else str(value)


def draws(count: int, seed: int, operators: Sequence[str], phases: Sequence[str]) -> Iterator[Draw]:
    """Yield calls, each drawn by the function of its operator's name. A longer run extends a shorter one."""
    for number in range(count):
        dice, operator = Dice(np.random.default_rng([seed, number])), operators[number % len(operators)]
        choices, layout, phase = globals()[operator](dice), dice.pick(*LAYOUTS), dice.pick(*phases)
        is_picture = choices["channels"] <= 4 and len(choices["size"]) == 2
        takes_bytes = CONTESTS[operator].bytes and phase == FORWARD and choices.get("mode") != "area"
        dtype = "uint8" if is_picture and takes_bytes and dice.pick(False, True) else dice.pick(*_DTYPES)
        layout = layout if OPERATORS[operator].samples[0].images else NCHW
        yield Draw(number, operator, choices, dtype, layout, phase)


def _between(dice: Dice, low: float, high: float) -> float:
    return math.exp(dice.rng.uniform(math.log(low), math.log(high)))


def _image(dice: Dice, channels: int, rank: int = 2, most: float = VALUES[1], fewest: float = 0) -> Choices:
    most = min(VALUES[1], most)
    pixels = _between(dice, min(max(VALUES[0], fewest), most), most) / channels
    batch = min(dice.pick(1, 1, 2, 4, 8), max(int(pixels / 4**rank), 1))
    size = [max(round((pixels / batch) ** (1 / rank) * _between(dice, 0.8, 1.25)), 2) for _ in range(rank)]
    if rank == 1:  # the peers' coordinates are too coarse for long signals
        pieces = -(-size[0] // 500)
        batch, size = batch * pieces, [size[0] // pieces]
    return {"batch": batch, "channels": channels, "size": size}


def _divisor(dice: Dice, channels: int, *candidates: int) -> int:
    return dice.pick(*[count for count in candidates if channels % count == 0])


def _convolution(dice: Dice, rank: int) -> Choices:
    channels, kernel = dice.pick(*_CHANNELS), 3 if rank == 3 else dice.pick(1, 3, 3, 3, 5)
    groups = _divisor(dice, channels, 1, 1, 1, 4, channels) if rank == 2 else 1
    outputs = channels // groups if groups > 1 else dice.pick(channels, dice.pick(*_CHANNELS))
    most = min(_PRODUCTS / outputs, _SAMPLES) / kernel**rank
    choices = {"outputs": outputs, "kernel": kernel, "padding": kernel // 2}
    if rank == 2:
        choices |= {
            "stride": dice.pick(1, 1, 2),
            "groups": groups,
            "offset_groups": _divisor(dice, channels, 1, 1, 2, 8),
        }
    return _image(dice, channels, rank, most) | choices


deform_conv1d, deform_conv2d, deform_conv3d = (partial(_convolution, rank=rank) for rank in (1, 2, 3))


def conv_transpose2d(dice: Dice) -> Choices:
    channels = dice.pick(*_CHANNELS)
    kernel, stride, padding = dice.pick(
        (2, 2, 0), (3, 2, 1), (4, 2, 1), (4, 2, 1), (3, 1, 1), (5, 2, 2), (8, 4, 2)
    )
    groups = _divisor(dice, channels, 1, 1, 1, 4, channels)
    outputs = channels // groups if groups > 1 else dice.pick(max(channels // 2, 1), dice.pick(*_CHANNELS))
    most = min(_PRODUCTS / kernel**2, 2 * VALUES[1] * channels / groups / stride**2) / outputs
    window = {"kernel": kernel, "stride": stride, "padding": padding, "without": dice.some("bias")}
    return _image(dice, channels, 2, most) | {"outputs": outputs, "groups": groups, **window}


def _boxes(dice: Dice, rank: int) -> Choices:
    channels, bins = dice.pick(*_CHANNELS), dice.pick(3, 7, 7, 14) if rank == 2 else dice.pick(3, 4, 7)
    return _image(dice, channels, rank) | {
        "boxes": math.ceil(_between(dice, _RESULT / 4, 2 * _RESULT) / channels / bins**rank),
        "output_size": (bins,) * rank,
        "sampling_ratio": dice.pick(-1, 2, 2) if rank == 2 else 2,
        "aligned": True,
    }


roi_align, roi_align3d = partial(_boxes, rank=2), partial(_boxes, rank=3)


def _scaled(dice: Dice, rank: int) -> tuple[Choices, list[int]]:
    scale = dice.pick(2, 2, 4, 0.5, _between(dice, 0.2, 1), _between(dice, 1, 3))
    image = _image(
        dice, dice.pick(3, dice.pick(*_CHANNELS)), rank, 2 * VALUES[1] / scale**rank, _RESULT / scale**rank
    )
    return image, [max(round(n * scale), 2) for n in image["size"]]


def resize(dice: Dice) -> Choices:
    (image, sizes), mode = _scaled(dice, 2), dice.pick("nearest", "linear", "linear", "cubic")
    antialias = mode != "nearest" and dice.pick(False, False, True)
    return image | {"sizes": sizes, "mode": mode, "antialias": antialias, "like": "torch"}


def interpolate(dice: Dice) -> Choices:
    rank = dice.pick(1, 2, 2, 3)
    (image, size), linear = _scaled(dice, rank), ("linear", "bilinear", "trilinear")[rank - 1]
    return image | {"to": size, "mode": dice.pick("nearest", "area", linear, linear), "antialias": False}


def deform_attention(dice: Dice) -> Choices:
    heads, width = dice.pick(1, 4, 8), dice.pick(8, 16, 21, 32, 64)
    levels, points = dice.integer(1, 4), dice.pick(2, 4, 8)
    image = _image(dice, width, 2, VALUES[1] / heads)
    samples = _between(dice, _SAMPLES / 4, 4 * _SAMPLES) / (image["batch"] * heads * width * levels * points)
    return image | {"heads": heads, "levels": levels, "points": points, "queries": math.ceil(samples)}


def deform_aggregate(dice: Dice) -> Choices:
    channels, kernel = dice.pick(*_CHANNELS), dice.pick(3, 3, 5)
    groups = _divisor(dice, channels, 1, 2, 4, max(channels // 16, 1))
    image = _image(dice, channels, 2, 2 * _SAMPLES / kernel**2)
    return image | {"groups": groups, "kernel_size": kernel, "padding": kernel // 2}


def grid_sample(dice: Dice) -> Choices:
    image, places = _scaled(dice, rank := dice.pick(2, 2, 2, 3))
    return image | {
        "places": dice.pick(image["size"], [min(pair) for pair in zip(image["size"], places, strict=True)]),
        "mode": dice.pick("nearest", "bilinear", "bilinear", "bicubic" if rank == 2 else "bilinear"),
        "align_corners": dice.pick(False, True),
        "smooth": dice.pick(False, True),
    }


def sample(dice: Dice) -> Choices:
    image = _image(dice, dice.pick(*_CHANNELS))
    side = (_between(dice, _RESULT, VALUES[1]) / image["batch"] / image["channels"]) ** 0.5
    return image | {"places": [math.ceil(side)] * 2}


def splat(dice: Dice) -> Choices:
    image = _image(dice, dice.pick(*_CHANNELS))
    return image | {"to": image["size"]}


def warp(dice: Dice) -> Choices:
    return _image(dice, dice.pick(3, dice.pick(*_CHANNELS))) | {"by": dice.pick("flow", "affine")}


def correlate(dice: Dice) -> Choices:
    radius, spread = dice.pick(1, 3, 4, 4), dice.pick(None, None, 0.3)
    channels = dice.pick(16, 32, 64, 96, 128, 256)
    # With centres, the peer holds a table of all pairs of pixels.
    most = 16 * _SAMPLES / (2 * radius + 1) ** 2 if spread is None else 4096 * channels
    return _image(dice, channels, 2, most) | {"radius": radius, "spread": spread}


def forward_warp(dice: Dice) -> Choices:
    image = _image(dice, dice.pick(3, dice.pick(*_CHANNELS)))
    return image | {"without": dice.some("weight")}
