"""In float32, an index costs a position none of its fraction, and long sums keep their accuracy."""

import numpy as np
import pytest
from support.cases import make
from support.evaluation import assert_close, evaluate, reference, widen
from support.peers import require

import subpixel as sp
from subpixel.catalog import Case

COLUMNS = pytest.mark.parametrize("column", [1000, 3_000_000])
TENTH = float(np.float32(0.1))


def spike(column, *shape):
    """A row of zeros, with a 1 after ``column``. Just beyond that column a sample is its own fraction."""
    row = np.zeros(column + 4)
    row[column + 1] = 1
    return row.reshape(*shape, -1)


@COLUMNS
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_convolution_keeps_the_fraction_of_an_offset(rank, column, backend):
    ones = (1,) * (rank + 1)
    offset = np.zeros((1, rank, *ones[2:], 2))
    offset[:, -1] = TENTH
    arrays = {"input": spike(column, *ones), "offset": offset, "weight": np.ones((1, *ones))}
    found = backend.evaluate(
        Case(getattr(sp, f"deform_conv{rank}d"), "", arrays, {"stride": column}),
        "float32",
        grad=np.ones((*ones, 2)),
    )
    assert_close(widen(found["output"]).ravel(), np.array([0, TENTH]), 1e-7)
    assert_close(widen(found["input"]).ravel()[column : column + 2], np.array([1 - TENTH, TENTH]), 1e-7)


@COLUMNS
@pytest.mark.parametrize("scale", [1, 0.7])
def test_aggregation_keeps_the_fraction_of_an_offset(scale, column, backend):
    """The last of three taps lies ``scale·column`` beyond the middle one, which is at ``column``."""
    place = column + scale * (column + TENTH)
    input, offset, mask = np.zeros((1, 1, 2 * column + 2, 1)), np.zeros((1, 1, 2, 6)), np.zeros((1, 1, 2, 3))
    input[0, 0, int(place) + 1], offset[..., 4], mask[..., 2] = 1, TENTH, 1
    options = {"kernel_size": (1, 3), "dilation": column, "offset_scale": scale}
    case = Case(sp.deform_aggregate, "", {"input": input, "offset": offset, "mask": mask}, options)
    assert backend.forward(case, "float32")[0, 0, 0, 0] == pytest.approx(place % 1, abs=2e-7)


@COLUMNS
def test_attention_does_not_round_a_location_times_the_width(column, backend):
    width = column + 7
    x = np.random.default_rng(0).uniform(0.01, 0.99, 64).astype(np.float32).astype(np.float64)
    locations = np.stack([x, np.full(64, 0.5)], 1).reshape(1, 64, 1, 1, 1, 2)
    arrays = {
        "value": (np.arange(width) % 2.0).reshape(1, width, 1, 1),
        "sampling_locations": locations,
        "attention_weights": np.ones((1, 64, 1, 1, 1)),
    }
    found = backend.forward(
        Case(sp.deform_attention, "", arrays, {"spatial_shapes": [(1, width)]}), "float32"
    )
    assert_close(found.ravel(), 1 - np.abs((x * width - 0.5) % 2 - 1), 1e-6)


def test_attention_at_the_centre_of_a_pixel_has_the_slope_to_the_right(backend):
    """Models start there. Some of these locations are a little short of the centre, but round to it."""
    x = ((np.arange(49) + 0.5) / 50).astype(np.float32)
    rounds_to_it = x * np.float32(50) - np.float32(0.5) == np.arange(49)
    assert (rounds_to_it & (x.astype(np.float64) * 50 - 0.5 < np.arange(49))).any()
    arrays = {
        "value": (np.arange(50.0) ** 2).reshape(1, 50, 1, 1),
        "sampling_locations": np.stack([x, np.full(49, 0.5)], 1).reshape(1, 49, 1, 1, 1, 2),
        "attention_weights": np.ones((1, 49, 1, 1, 1)),
    }
    case = Case(sp.deform_attention, "", arrays, {"spatial_shapes": [(1, 50)]})
    slopes = widen(backend.evaluate(case, "float32", grad=np.ones((1, 49, 1)))["sampling_locations"])[..., 0]
    assert_close(slopes.ravel()[rounds_to_it], 50 * (2.0 * np.arange(49) + 1)[rounds_to_it], 1e-6)


@pytest.mark.parametrize(
    ("options", "column"),
    [
        ({}, 1000),
        ({}, 30_000),
        ({"sampling_ratio": 1}, 3_000_000),
        ({"mode": "max", "sampling_ratio": 1}, 3_000_000),
    ],
    ids=str,
)
def test_a_far_box_keeps_the_fractions_of_its_samples(options, column, backend):
    arrays = {"input": spike(column, 1, 1, 1), "boxes": np.array([[0, column, 0, column + 1, 1.0]])}
    found = backend.forward(Case(sp.roi_align, "", arrays, {"output_size": (1, 7), **options}), "float32")
    assert_close(found.ravel(), (np.arange(7) + 0.5) / 7, 2e-7)


@pytest.mark.parametrize(
    ("convention", "values", "slopes"),
    [
        ("torchvision", [0, 0, 10, 10, 40, 0, 0], [10, 10, 10, 10, -40, 0, 0]),
        ("mmcv", [0, 0, 10, 10, 40, 0, 0], [0, 0, 10, 10, -40, 0, 0]),
        ("mxnet", [0, 0, 0, 10, 40, 0, 0], [0, 0, 0, 10, 0, 0, 0]),
    ],
)
def test_a_tiny_offset_that_the_sum_rounds_away_leaves_a_sample_on_its_pixel(
    convention, values, slopes, backend
):
    """Around −1, 0, 2 and 3 on the row [10, 20, 40]. Only beside 0 does the offset survive the sum."""
    sides = [(-1, -1), (-1, 1), (0, -1), (0, 1), (2, -1), (3, -1), (3, 1)]
    offset = np.zeros((7, 2, 1, 5))
    for image, (place, side) in enumerate(sides):
        offset[image, 1, 0, place + 1] = side * 1e-20
    arrays = {
        "input": np.tile([10.0, 20, 40], (7, 1, 1, 1)),
        "offset": offset,
        "weight": np.ones((1, 1, 1, 1)),
    }
    case = Case(sp.deform_conv2d, "", arrays, {"padding": (0, 1), "convention": convention})
    found, moved = backend.evaluate(case, "float32", grad=np.ones((7, 1, 1, 5))), offset[:, 1] != 0
    assert_close(widen(found["output"])[:, 0][moved], np.array(values, float), 1e-7)
    assert_close(widen(found["offset"])[:, 1][moved], np.array(slopes, float), 1e-7)


def test_the_first_steps_of_training_have_torchvisions_slopes(backend):
    """Offsets start at 0, and are then so small that the pixel's index rounds some of them away."""
    case = make("deform_conv2d", batch=1, channels=1, size=(6, 70), kernel=3, stride=1, padding=1, dilation=1)
    case = case.changed(offset=1e-6 * np.random.default_rng(0).standard_normal(case.arrays["offset"].shape))
    expected = evaluate(case, "torch", "float32", function=require("torchvision").ops.deform_conv2d)
    assert_close(backend.evaluate(case, "float32"), expected, 1e-5)


@pytest.mark.parametrize(
    ("size", "ratio"), [((1400, 1400), 0), ((1, 2_000_000), 0), ((3, 3), 4096), ((120, 120, 120), 0)], ids=str
)
def test_a_bin_averages_millions_of_samples(size, ratio, kernel_calls):
    input = np.full((1, 1, *size), 0.1, np.float32)
    boxes = np.array([[0, *[0] * len(size), *size[::-1]]], np.float32)
    function = sp.roi_align if len(size) == 2 else sp.roi_align3d
    output, pullback = sp.vjp(
        function, input=input, boxes=boxes, output_size=1, sampling_ratio=ratio, data_format="NCHW"
    )
    assert output.item() == pytest.approx(0.1, rel=2e-6)
    assert pullback(np.ones_like(output))["input"].sum(dtype=np.float64) == pytest.approx(1, rel=1e-6)
    assert kernel_calls[f"cpu.{function.__name__}.forward"]


@pytest.mark.parametrize("operator", ["deform_conv2d", "conv_transpose2d"])
def test_gradients_of_weight_and_bias_sum_a_million_pixels(operator, kernel_calls):
    case = make(operator, batch=1, channels=1, size=(1000, 1000), outputs=2, kernel=1, stride=1, padding=0)
    case = case.changed(input=np.abs(case.arrays["input"]))
    output, pullback = sp.vjp(case.function, **case.to("numpy", "float32").arrays, **case.options)
    found, wanted = pullback(np.full_like(output, 0.25)), reference(case, grad=np.full(output.shape, 0.25))
    for name in ("weight", "bias"):
        assert_close(found[name], wanted[name], 1e-5)
    assert kernel_calls[f"cpu.{operator}.backward"]
