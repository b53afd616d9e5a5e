"""What is particular to RoI Align."""

import numpy as np
import pytest
import torch
from support import oracles
from support.cases import make
from support.evaluation import assert_close, assert_identical, convert, evaluate, reference, widen

import subpixel as sp
from subpixel.catalog import Case

COUNTING = np.arange(16.0).reshape(1, 1, 4, 4)
every_mode = pytest.mark.parametrize("mode", ["avg", "max", "onnx_max"])


def one_bin(image, corners, **options):
    arrays = {"input": image, "boxes": np.array([[0.0, *corners]])}
    return Case(sp.roi_align, "", arrays, {"output_size": 1, **options})


def with_box(case, row):
    """``case`` with one more box, placed second."""
    return case.changed(boxes=np.insert(case.arrays["boxes"], 1, row, axis=0))


@pytest.mark.parametrize(
    ("image", "corners", "options", "expected"),
    [
        (COUNTING, (1, 1, 2, 2), {}, 7.5),
        (COUNTING, (1, 1, 2, 2), {"aligned": True}, 5),
        (COUNTING, (1, 1, 1.4, 1.4), {"aligned": True}, 3.5),
        (COUNTING, (1, 1, 1, 1), {"aligned": True}, 0),
        (COUNTING, (1, 1, 1, 1), {"aligned": True, "sampling_ratio": 2}, 2.5),
        (COUNTING, (1, 1, 3, 3), {"mode": "max"}, 12.5),
        (COUNTING * 0 + 1, (1, 1, 2, 2), {"mode": "max"}, 1),
        (COUNTING * 0 + 1, (1, 1, 2, 2), {"mode": "onnx_max"}, 0.25),
        (COUNTING * 0 - 1e5, (1, 1, 3, 3), {"mode": "max"}, -1e5),
        (COUNTING * 0 - 1, (1, 1, 7, 3), {"mode": "max"}, 0),  # samples outside compete as 0
        (COUNTING * 0 - 1, (1, 1, 2, 2), {"mode": "onnx_max", "aligned": True}, 0),  # so do zero weights
    ],
)
def test_a_bin_worked_by_hand(image, corners, options, expected, backend):
    assert_close(backend.forward(one_bin(image, corners, **options)).item(), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_boxes_get_the_slope_from_the_right_at_whole_pixels(dtype, backend):
    """Bins of a seventh have no exact size, yet some of their samples lie exactly on pixels."""
    image = np.random.default_rng(0).standard_normal((1, 1, 20, 20))
    boxes = np.array([[0, 1, 2, 3 + n, 18 - n] for n in range(0, 16, 2)], float)
    options = {"output_size": 7, "sampling_ratio": 2, "aligned": True, "box_grad": True}
    case = Case(sp.roi_align, "", {"input": image, "boxes": boxes}, options)
    expected = reference(case.changed(boxes=boxes + np.array([0, 1, 1, 1, 1]) * 1e-9))
    assert_close(backend.evaluate(case, dtype)["boxes"], expected["boxes"], 1e-4)


def test_the_first_of_tied_samples_takes_the_gradient(backend):
    expected = np.zeros((1, 1, 4, 4))
    expected[..., :2, :2] = 0.25
    result = backend.evaluate(one_bin(np.ones((1, 1, 4, 4)), (0, 0, 3, 3), mode="max"), grad=np.ones)
    assert_identical(result["input"], expected)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_forms_of_boxes_mean_the_same(kind):
    rows = np.array([[0, 1, 2, 8, 7], [0, 0, 0, 3, 9], [2, 4, 1, 11, 6]], float)
    case = make("roi_align", batch=3).changed(boxes=rows).to(kind, "float32")
    corners, as_kind = case.arrays["boxes"][:, 1:], torch.from_numpy if kind == "torch" else np.asarray
    for form in [
        {"boxes": [corners[:2], corners[:0], corners[2:]]},
        {"boxes": (corners[:2], corners[:0], corners[2:])},
        {"boxes": corners, "boxes_num": [2, 0, 1]},
        {"boxes": corners, "boxes_num": as_kind(np.array([2, 0, 1], np.int32))},
        {"boxes": as_kind(rows.astype(np.int64))},
        {"boxes": as_kind(rows.astype(np.uint8))},
        {"boxes": convert(rows, kind, "bfloat16")},
        {"output_size": [np.int64(2), np.int32(3)], "spatial_scale": np.float32(0.5)},
    ]:
        assert_identical(case.run(**form), case.run(), where=str(form))
    assert case.run(boxes=[]).shape == (0, 4, 2, 3)


def test_half_precision_lists_keep_large_image_indices():
    image = torch.arange(260.0).reshape(260, 1, 1, 1)
    boxes = [torch.tensor([[0, 0, 1, 1]], dtype=torch.bfloat16)] * 260
    assert_identical(sp.roi_align(image, boxes, 1), image)


def test_boxes_get_a_gradient_only_on_request(torch_backend):
    case = make("roi_align").to("torch", requires_grad=True)
    boxes = case.arrays["boxes"].requires_grad_()
    with torch_backend.running("roi_align"):
        case.run().sum().backward()
        assert boxes.grad is None
        assert not case.run(input=case.arrays["input"].detach()).requires_grad


def test_listed_and_counted_boxes_get_their_gradients():
    case = make("roi_align", box_grad=True)
    case.arrays["boxes"][:, 0] = 0, 1, 1
    expected = evaluate(case, grad=np.ones)["boxes"]
    assert not expected[:, 0].any()
    case = case.to("torch")
    corners = case.arrays["boxes"][:, 1:].requires_grad_()
    for form in ({"boxes": [corners[:1], corners[1:]]}, {"boxes": corners, "boxes_num": (1, 2)}):
        assert_close(torch.autograd.grad(case.run(**form).sum(), corners)[0], expected[:, 1:])


@pytest.mark.parametrize("ratio", [-1, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_empty_and_reversed_boxes_are_torchvisions(aligned, ratio, backend):
    boxes = np.array(
        [[0, 3, 3, 3, 3], [1, 2, 3, 9, 3], [0, 9, 2, 1, 7], [1, 10, 9, 1, 0.5], [0, 4, 4, 3.5, 3.5]]
    )
    if aligned and ratio < 0:  # torchvision raises for the third box, which is reversed on one axis only
        assert not backend.forward(one_bin(COUNTING, boxes[2, 1:] / 4, aligned=True)).any()
        boxes = np.delete(boxes, 2, axis=0)
    case = make("roi_align", aligned=aligned, sampling_ratio=ratio).changed(boxes=boxes)
    expected = {
        name: array.nan_to_num() for name, array in evaluate(case, function=oracles.roi_align).items()
    }
    assert_close(backend.evaluate(case), expected)


def test_an_empty_position_sensitive_box_is_zero_rather_than_nan(backend):
    case = one_bin(COUNTING + 1, (1, 1, 1, 1), aligned=True, position_sensitive=True)
    assert not any(array.any() for array in backend.evaluate(case).values())


@every_mode
@pytest.mark.parametrize(
    ("row", "value"),
    [
        ([-1, 1, 1, 8, 8], 0),
        ([-np.inf, 1, 1, 8, 8], 0),
        ([0, 1, 1, np.inf, 8], 0),
        ([0, -np.inf, -np.inf, np.inf, np.inf], 0),
        ([0, 1e30, 1e30, 2e30, 2e30], 0),
        ([0, 1, np.nan, 8, 8], np.nan),
        ([0, 1, 1, np.nan, 8], np.nan),
    ],
    ids=["padding", "infinite-index", "infinite-side", "infinite", "far-away", "nan-start", "nan-end"],
)
def test_a_void_box_leaves_the_others_alone(row, value, mode, backend):
    case = make("roi_align", channels=2, boxes=2, mode=mode, box_grad=backend.name != "triton")
    expected = reference(case, grad=np.ones)
    actual = {name: widen(a) for name, a in backend.evaluate(with_box(case, row), grad=np.ones).items()}
    assert_close(actual["output"], np.insert(widen(expected["output"]), 1, value, axis=0))
    assert_close(actual["input"], expected["input"])
    if "boxes" in expected:
        assert_close(np.delete(actual["boxes"], 1, axis=0), expected["boxes"])
        assert np.isnan(value) or not actual["boxes"][1].any()


def test_a_padding_box_has_no_gradient_even_if_its_incoming_one_is_nan(backend):
    case = with_box(make("roi_align", channels=2, boxes=2, box_grad=True), [-1, 1, 1, 8, 8])
    expected = backend.evaluate(case, grad=np.ones)
    grad = np.ones(expected["output"].shape)
    grad[1] = np.nan
    actual = backend.evaluate(case, grad=grad)
    assert_close(actual, expected)
    assert not widen(actual["boxes"])[1].any()


@every_mode
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_vast_box_costs_no_more_than_the_map(mode, dtype, backend):
    """Its 10^18 samples lie one a pixel, and those at 0.5, 1.5, 2.5 and 3.5 are on the map."""
    case = one_bin(np.ones((1, 1, 4, 4)), (0, 0, 2.0**30, 2.0**30), mode=mode)
    result = backend.evaluate(case, dtype, grad=np.ones)
    expected = 16 / 2.0**60 if mode == "avg" else 1
    assert result["output"].item() == pytest.approx(expected, rel=1e-5, abs=0)
    assert result["input"].sum().item() == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("index", [2, 1e30, np.inf, np.nan])
def test_an_index_out_of_range_names_the_box(index, kind):
    with pytest.raises(ValueError, match=r"boxes.*box 1 .*below 2"):
        with_box(make("roi_align"), [index, 1, 1, 8, 8]).to(kind).run()


@pytest.mark.parametrize("index", [2, 1e30, np.nan])
def test_an_index_that_cannot_be_read_gives_nan(index, torch_backend):
    case = make("roi_align")
    expected = np.insert(widen(reference(case)["output"]), 1, np.nan, axis=0)
    case = with_box(case, [index, 1, 1, 8, 8]).to("torch")
    with torch_backend.running("roi_align", ["forward"]):
        assert_close(torch.vmap(lambda boxes: case.run(boxes=boxes))(case.arrays["boxes"][None])[0], expected)
