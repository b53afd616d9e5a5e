"""Values and slopes at whole pixels and at the border, where libraries disagree and training starts."""

import numpy as np
import pytest
from support import oracles
from support.cases import functional, make
from support.evaluation import assert_close, assert_identical, derivatives, evaluate, tensors

import subpixel as sp
from subpixel.catalog import Case

ROW = np.array([10.0, 20, 40])
POSITIONS = np.array([-1.5, -1, -0.5, 0, 1, 2, 2.5, 3])
FADING = [0, 0, 5, 10, 20, 40, 20, 0]
RULES = {  # values and slopes
    "torchvision": (FADING, [0, 10, 10, 10, 20, -40, -40, 0]),
    "mmcv": (FADING, [0, 0, 10, 10, 20, -40, -40, 0]),
    "mxnet": ([0, 0, 0, 10, 20, 40, 40, 0], [0, 0, 0, 10, 20, 0, 0, 0]),
}

both_axes = pytest.mark.parametrize("axis", [0, 1], ids=["y", "x"])


def row_along(axis, batch):
    return np.tile(ROW.reshape((1, 1, 3, 1) if axis == 0 else (1, 1, 1, 3)), (batch, 1, 1, 1))


def offsets(component):
    offset = np.zeros((len(POSITIONS), 2, 1, 1))
    offset[:, component, 0, 0] = POSITIONS
    return offset


@both_axes
@pytest.mark.parametrize("convention", RULES)
def test_deform_conv(convention, axis, backend):
    arrays = {"input": row_along(axis, 8), "offset": offsets(axis), "weight": np.ones((1, 1, 1, 1))}
    case = Case(sp.deform_conv2d, "", arrays, {"stride": 3, "convention": convention})
    result = backend.evaluate(case, "float32", grad=np.ones)
    assert_identical((result["output"].ravel(), result["offset"][:, axis].ravel()), RULES[convention])


@both_axes
def test_deform_aggregate(axis, backend):
    arrays = {"input": row_along(axis, 8), "offset": offsets(1 - axis), "mask": np.ones((8, 1, 1, 1))}
    case = Case(sp.deform_aggregate, "", arrays, {"kernel_size": 1, "stride": 3, "data_format": "NCHW"})
    result = backend.evaluate(case, "float32", grad=np.ones)
    assert_identical((result["output"].ravel(), result["offset"][:, 1 - axis].ravel()), RULES["mmcv"])


@both_axes
def test_deform_attention(axis, backend):
    """A fourth pixel, of 0, makes the locations exact and changes no value."""
    locations = np.full((1, 8, 1, 1, 1, 2), 0.5)
    locations[0, :, 0, 0, 0, 1 - axis] = (POSITIONS + 0.5) / 4
    arrays = {
        "value": np.append(ROW, 0).reshape(1, 4, 1, 1),
        "sampling_locations": locations,
        "attention_weights": np.ones((1, 8, 1, 1, 1)),
    }
    case = Case(sp.deform_attention, "", arrays, {"spatial_shapes": [(4, 1) if axis == 0 else (1, 4)]})
    result = backend.evaluate(case, "float32", grad=np.ones)
    slopes = result["sampling_locations"][..., 1 - axis].ravel() / 4
    assert_identical((result["output"].ravel(), slopes), RULES["torchvision"])


@both_axes
def test_roi_align(axis, backend):
    boxes = np.zeros((9, 5))
    boxes[:, 2 - axis] = boxes[:, 4 - axis] = np.append(POSITIONS, 3.5) + 0.5
    options = {"output_size": 1, "sampling_ratio": 1, "aligned": True}
    case = Case(sp.roi_align, "", {"input": row_along(axis, 1), "boxes": boxes}, options)
    assert_identical(backend.forward(case, "float32").ravel(), [0, 10, 10, 10, 20, 40, 40, 40, 0])


def on_the_grid(case, step):
    """``case`` with offsets rounded to multiples of ``step``, so that many taps lie on a border."""
    return case.changed(offset=np.round(case.arrays["offset"] / step) * step)


@pytest.mark.parametrize("step", [0.5, 1, 100], ids=["halves", "integers", "zeros"])
def test_slopes_at_whole_pixels_are_torchvisions(step, backend):
    case = on_the_grid(make("deform_conv2d", size=(3, 4), kernel=3, offset_groups=2), step)
    operators = oracles.require("torchvision").ops
    assert_close(backend.evaluate(case), evaluate(case, function=operators.deform_conv2d))


@pytest.mark.parametrize("convention", [*RULES, "aggregate", "attention"])
def test_higher_orders_at_whole_pixels_match_the_reference(convention, kernels):
    if convention == "attention":
        case = make("deform_attention", batch=1, size=(2, 4), queries=12)
        case = case.changed(sampling_locations=np.round(case.arrays["sampling_locations"] * 8) / 8)
    elif convention == "aggregate":
        case = on_the_grid(make("deform_aggregate", batch=1, size=(3, 4)), 1)
    else:
        case = on_the_grid(make("deform_conv2d", batch=1, size=(3, 4), convention=convention), 1)
    order = 3 if kernels.name == "cpu" else 2
    with kernels.running(case.operator):
        actual = derivatives(functional(case), tensors(case, requires_grad=True), order)
    with sp.backend("reference"):
        assert_close(actual, derivatives(functional(case), tensors(case, requires_grad=True), order))
