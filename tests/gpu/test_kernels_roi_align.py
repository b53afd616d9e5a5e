"""RoI Align against the reference and the CPU kernels."""

import pytest
import torch
from support.gpu import DEVICE, FLOATS, assert_matches, channels_last, derivatives, randn, run, scattered
from support.gpu_cases import pooling, volume_pooling

import subpixel as sp
from subpixel.ops.roi_align import gpu as roi_align
from subpixel.ops.roi_align.record import RoIAlign

pytestmark = pytest.mark.usefixtures("poisoned")
MODES = pytest.mark.parametrize("mode", ["avg", "max", "onnx_max"])
INF, NAN = torch.inf, torch.nan


@MODES
@pytest.mark.parametrize(
    "options", [{}, {"sampling_ratio": 2, "aligned": True, "spatial_scale": 0.9}], ids=str
)
def test_modes(mode, options, kernel_calls):
    assert_matches(*pooling(mode=mode, **options), wanted=[0])
    assert kernel_calls["gpu.roi_align.forward"] == kernel_calls["gpu.roi_align.backward"] == 1


@MODES
def test_second_order_with_box_gradients(mode):
    boxes = [(1, -0.7, 1.2, 4.1, 1.9)]  # over the border, and so low that the least height binds
    assert_matches(*pooling(boxes, size=(2, 3), mode=mode, box_grad=True, spatial_scale=0.8), order=2)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_many_bins_and_channels(mode):
    boxes = [(1, 0.3, 1.2, 4.1, 4.4)]
    assert_matches(*pooling(boxes, channels=129 if mode == "avg" else 33, size=(4, 5), mode=mode), wanted=[0])


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_position_sensitive(mode):
    assert_matches(*pooling(channels=18, mode=mode, position_sensitive=True, sampling_ratio=1), wanted=[0])


@pytest.mark.parametrize(
    ("dtype", "boxes_dtype"), [*((d, torch.float32) for d in FLOATS), FLOATS[2::-2]], ids=str
)
def test_dtypes(dtype, boxes_dtype):
    call, (input, boxes) = pooling(sampling_ratio=1)
    assert_matches(call, [input.to(dtype), boxes.to(boxes_dtype)], wanted=[0])


def test_layouts():
    call, (input, boxes) = pooling(channels=4, sampling_ratio=1)
    assert_matches(call, [channels_last(input), boxes], wanted=[0])
    assert_matches(call, [scattered(input), scattered(boxes)], wanted=[0])
    call, _ = pooling(sampling_ratio=1, data_format="NHWC")
    assert_matches(call, [input, boxes], wanted=[0])


@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 1), ("max", 0)])
def test_odd_boxes(mode, ratio):
    boxes = [
        (0, 2, 2, 2, 2),
        (0, 4, 3, 1, 1),
        (-1, 1, 1, 3, 3),
        (0, 1, 1, INF, 3),
        (1, 1, NAN, 3, 3),
        (0, 9, 9, 11, 11),
    ]
    out, d_input = assert_matches(*pooling(boxes, mode=mode, sampling_ratio=ratio, aligned=True), wanted=[0])
    assert out[4].isnan().all() and (out[[2, 3, 5]] == 0).all() and d_input.isfinite().all()


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_box_far_wider_than_the_map(mode):
    """In float64 nothing is rounded, so every sample on the map must be found."""
    assert_matches(*pooling([(0, -1e9, 1.1, 3e9 + 0.4, 1.9)], size=(1, 2), mode=mode), wanted=[0])


def test_a_box_so_wide_that_float32_heaps_its_samples():
    """The samples near the map all round to x = 0, where the map is 1."""
    boxes, input = torch.tensor([[0, -(2.0**34), 1, 2.0**34, 2]]), torch.ones(1, 1, 4, 4)
    results = {
        mode: derivatives(
            "triton", lambda x, b, mode=mode: sp.roi_align(x, b, 1, mode=mode), [input, boxes], 0
        )[0]
        for mode in ("avg", "max")
    }
    assert results["max"].item() == 1
    assert 0 < results["avg"].item() <= 2.0**12 / 2.0**35


@pytest.mark.parametrize("mode", ["max", "onnx_max"])
def test_first_of_equal_maxima_and_first_nan_win(mode):
    call, (input, boxes) = pooling([(0, 0, 0, 4, 4)], size=2, mode=mode)
    input.fill_(1)[0, 0, 3, 3] = NAN
    assert_matches(call, [input, boxes], wanted=[0])


@pytest.mark.parametrize("index", [2, 1e30, NAN])
def test_an_image_index_that_the_host_never_checked_gives_nan(index):
    input, boxes = randn(2, 1, 3, 3).to(DEVICE), torch.tensor([[index, 0, 0, 2, 2]], device=DEVICE)
    options = RoIAlign((1, 1), 1.0, 0, False, "avg", False, False)
    out, d_input = input.new_zeros(1, 1, 1, 1), torch.empty_like(input)
    run(roi_align.forward, out, input, boxes, None, None, options)
    run(roi_align.backward, [d_input], torch.ones_like(out), boxes, None, None, options)
    assert out.isnan().all() and (d_input == 0).all()


@pytest.mark.parametrize("mode", ["avg", "max", pytest.param("onnx_max", marks=pytest.mark.slow)])
def test_a_volume_with_box_gradients(mode, kernel_calls):
    assert_matches(*volume_pooling(mode=mode, box_grad=True, spatial_scale=0.8, sampling_ratio=1))
    assert kernel_calls["gpu.roi_align3d.forward"] and kernel_calls["gpu.roi_align3d.backward"]


def test_a_volume_with_many_bins_in_half_precision_and_any_layout():
    call, (input, boxes) = volume_pooling(channels=8, size=(3, 2, 3), sampling_ratio=1)
    for volume in input.half().contiguous(memory_format=torch.channels_last_3d), scattered(input.bfloat16()):
        assert_matches(call, [volume, boxes.float()], wanted=[0])
