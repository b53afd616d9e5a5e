"""How memory and Python's work grow. Calls are only planned, so every instruction set is covered."""

import itertools

import numpy as np
import pytest
from support.cases import OPERATORS
from support.planning import planning, python_steps
from support.scaling import allowed_bytes, peak_bytes, training_step

import subpixel as sp
from subpixel.cpu import isa

MACHINES = list(itertools.product(isa.KNOWN, (1, 2, 4, 16)))


@pytest.mark.parametrize("operator", OPERATORS)
def test_memory_grows_no_faster_than_the_work(operator):
    with planning(*MACHINES[0]):
        steps = [training_step(operator, factor, side=40) for factor in (1, 10)]
    for machine in MACHINES:
        with planning(*machine) as launches:
            usual = peak_bytes(steps[0])
            workers = min(launch.workers for launch in launches if launch.private)
            tenfold = peak_bytes(steps[1])
        # Of 16 threads, some wake only for the larger call, and bring buffers of their own.
        woken = max((launch.workers - workers) * launch.private for launch in launches) * (machine[1] == 16)
        assert usual < tenfold <= 10.5 * usual + woken, machine


def training(function, shapes, channels_last=False, **options):
    """The arrays, and a forward and backward pass on them."""
    arrays = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    if channels_last:
        arrays["input"] = np.zeros(np.take(shapes["input"], (0, 2, 3, 1)), np.float32).transpose(0, 3, 1, 2)

    def step():
        output, pullback = sp.vjp(function, **arrays, **options)
        return [output, *pullback(output).values()]

    return arrays.values(), step


def transposed(input, weight, **options):
    return training(sp.conv_transpose2d, {"input": input, "weight": weight}, **options)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ((2, 64, 80, 200), (64, 64, 4, 4), {"stride": 2}),
        ((1, 256, 40, 40), (256, 256, 3, 3), {"dilation": 64}),
        ((1, 21, 8, 8), (21, 21, 64, 64), {"stride": 32}),
        ((1, 3, 4, 4), (3, 1, 384, 384), {"stride": 384, "groups": 3}),
        ((1, 1, 1, 1), (1, 1, 1024, 1024), {}),
        ((1, 2, 2, 2), (2, 256, 64, 64), {"stride": 4}),
        ((1, 1024, 1, 1), (1024, 64, 7, 7), {"stride": 4, "groups": 1024}),
        ((1, 2, 14, 14), (2, 2, 2, 2), {"stride": 100}),
    ],
    ids=str,
)
def test_a_transposed_convolution_keeps_to_the_memory_bound(input, weight, options, channels_last):
    arrays, step = transposed(input, weight, channels_last=channels_last, **options)
    for name, threads in MACHINES:
        with planning(name, threads):
            assert peak_bytes(step) <= allowed_bytes(arrays, step(), threads), (name, threads)


@pytest.mark.parametrize("width", [14_000, 32_000])
def test_a_wide_picture_of_bytes_keeps_to_the_memory_bound(width):
    image = np.zeros((2, 16_000, 4), np.uint8)

    def step():
        return [sp.resize(image, (3, width), mode="linear", like="torch", data_format="HWC")]

    for name in isa.KNOWN:
        with planning(name, 1):
            assert peak_bytes(step) <= allowed_bytes([image], step(), 1), name


def deformable(channels, kernel, filters=1, groups=1):
    offset, weight = (1, 2 * groups * kernel**2, 1, 1), (channels, channels // filters, kernel, kernel)
    shapes = {"input": (1, channels, kernel, kernel), "offset": offset, "weight": weight}
    return training(sp.deform_conv2d, shapes)


def aggregation(groups, kernel):
    taps = groups * kernel**2
    shapes = {"input": (1, kernel, kernel, groups), "offset": (1, 1, 1, 2 * taps), "mask": (1, 1, 1, taps)}
    return training(sp.deform_aggregate, shapes, kernel_size=kernel)


def attention(heads, points):
    samples = 1, 1, heads, 1, points
    shapes = {"value": (1, 4, heads, 1), "sampling_locations": (*samples, 2), "attention_weights": samples}
    return training(sp.deform_attention, shapes, spatial_shapes=[(2, 2)])


VAST = {
    "transposed-kernel": lambda: transposed((1, 3, 4, 4), (3, 1, 384, 384), stride=384, groups=3),
    "transposed-row": lambda: transposed((1, 1, 1, 4), (1, 1, 1, 50_000)),
    "transposed-stride": lambda: transposed((1, 2, 1, 4), (2, 2, 1, 2), stride=50_000),
    "transposed-dilation": lambda: transposed((1, 2, 1, 4), (2, 2, 1, 2), dilation=50_000),
    "transposed-groups": lambda: transposed((1, 40_000, 3, 3), (40_000, 2, 2, 2), groups=20_000),
    "transposed-depthwise": lambda: transposed(
        (1, 16, 9000, 2), (16, 1, 4, 1), groups=16, channels_last=True
    ),
    "deformable-kernel": lambda: deformable(2, 150),
    "deformable-groups": lambda: deformable(40_000, 2, filters=20_000, groups=20_000),
    "aggregation-kernel": lambda: aggregation(1, 150),
    "aggregation-groups": lambda: aggregation(20_000, 2),
    "attention-points": lambda: attention(1, 20_000),
    "attention-heads": lambda: attention(20_000, 1),
}


@pytest.mark.parametrize("name", VAST)
def test_a_first_call_has_no_python_loop_over_taps_or_groups(name):
    step = VAST[name]()[1]
    for target in isa.KNOWN:
        with planning(target, 2):
            step()  # imports
        with planning(target, 2):
            assert python_steps(step) < 15_000, target
