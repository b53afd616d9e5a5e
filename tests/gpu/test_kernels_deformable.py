"""The three deformable operators against the reference and the CPU kernels."""

import pytest
import torch
from support.gpu import (
    DEVICE,
    FLOATS,
    assert_close,
    assert_matches,
    channels_last,
    derivatives,
    randn,
    run,
    scattered,
)
from support.gpu_cases import aggregation, attention, convolution, depthwise

import subpixel as sp
from subpixel.ops.deform_attention import gpu as deform_attention
from subpixel.ops.deform_attention.record import DeformAttention

pytestmark = pytest.mark.usefixtures("poisoned")
INF, NAN = torch.inf, torch.nan


EVERY = pytest.mark.parametrize("make", [convolution, depthwise, aggregation, attention])


@pytest.mark.parametrize(
    "sizes",
    [
        {"kernel": (3, 2), "size": (5, 6), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)},
        {"channels": 6, "outputs": 4, "groups": 2, "offset_groups": 3, "kernel": (1, 1)},
        {"channels": 19, "outputs": 7, "kernel": (1, 1), "size": (13, 11), "batch": 2},
        {"channels": 35, "outputs": 131, "kernel": (1, 1), "size": (5, 7)},
        {"channels": 2, "outputs": 4, "groups": 2, "size": (1, 3)},
        {"channels": 34, "outputs": 34, "groups": 34, "offset_groups": 2, "size": (6, 7), "batch": 2},
    ],
    ids=["window", "groupings", "shares", "wide", "multiplier", "depthwise"],
)
def test_convolution(sizes, kernel_calls):
    assert_matches(*convolution(**sizes))
    assert kernel_calls["gpu.deform_conv2d.forward"] == kernel_calls["gpu.deform_conv2d.backward"] == 1


def test_convolution_without_mask_or_bias():
    call, (input, offset, _, weight, _) = convolution()
    assert_matches(lambda x, offset, weight: call(x, offset, None, weight, None), [input, offset, weight])


def test_aggregation(kernel_calls):
    def call(input, offset, mask):
        return sp.deform_aggregate(
            input, offset, mask, (3, 2), (2, 1), 1, (1, 2), offset_scale=1.3, remove_center=True
        )

    assert_matches(call, [randn(1, 5, 4, 34), randn(1, 3, 4, 20), randn(1, 3, 4, 10)])
    assert kernel_calls["gpu.deform_aggregate.forward"] == kernel_calls["gpu.deform_aggregate.backward"] == 1


def test_attention(kernel_calls):
    assert_matches(*attention(channels=17, heads=2, queries=33, points=2))
    assert_matches(*attention(batch=2))
    assert kernel_calls["gpu.deform_attention.forward"] == kernel_calls["gpu.deform_attention.backward"] == 2


@EVERY
def test_second_order(make):
    assert_matches(*make(), order=2)


@pytest.mark.parametrize("make", [convolution, attention])
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_dtypes(make, dtype):
    call, tensors = make()
    assert_matches(call, [tensor.to(dtype) for tensor in tensors])


@pytest.mark.parametrize("make", [convolution, depthwise])
@pytest.mark.parametrize("order", [(2, 1, 1, 2, 1), (3, 2, 3, 1, 2), (1, 0, 2, 3, 1)], ids=str)
def test_mixed_dtypes(make, order):
    call, tensors = make(kernel=(1, 1))
    assert_matches(call, [tensor.to(FLOATS[i]) for tensor, i in zip(tensors, order, strict=True)])


@pytest.mark.parametrize("make", [convolution, aggregation])
def test_channels_last(make):
    call, tensors = make(channels=4, batch=2)
    assert_matches(call, [channels_last(tensor) if tensor.ndim == 4 else tensor for tensor in tensors])


@EVERY
def test_any_strides(make):
    call, tensors = make()
    assert_matches(call, [scattered(tensor) for tensor in tensors])


@pytest.mark.parametrize("make", [convolution, depthwise])
@pytest.mark.parametrize("wanted", range(4))
def test_one_gradient_alone(make, wanted):
    assert_matches(*make(kernel=(1, 1)), wanted=[wanted])


@pytest.mark.parametrize("convention", ["torchvision", "mmcv", "mxnet"])
def test_borders(convention):
    """Every pair of positions on, near and far beyond the borders of a 3×3 map."""
    places = torch.tensor([-INF, -1.5, -1, -0.5, 0, 1, 2, 2.5, 3, 1e30], dtype=torch.float64)
    shifts = places - torch.arange(10)
    offset = torch.stack(torch.meshgrid(shifts, shifts, indexing="ij"))[None]

    def call(input, offset, mask, weight):
        return sp.deform_conv2d(input, offset, weight, padding=(0, 7, 0, 7), mask=mask, convention=convention)

    tensors = [randn(1, 2, 3, 3), offset, randn(1, 1, 10, 10), randn(1, 2, 1, 1)]
    assert all(result.isfinite().all() for result in assert_matches(call, tensors, order=2))


def test_attention_has_the_slope_of_grid_sample_at_minus_one():
    locations = torch.tensor([[-0.125, 0.4], [0.3, -0.25]], dtype=torch.float64).view(1, 2, 1, 1, 1, 2)
    tensors = [randn(1, 8, 1, 3), locations, randn(1, 2, 1, 1, 1)]

    def ours(value, locations, weights):
        return sp.deform_attention(value, [(2, 4)], locations, weights)

    def theirs(value, locations, weights):
        image, grid = value.view(1, 2, 4, 3).movedim(3, 1), 2 * locations.view(1, 2, 1, 2) - 1
        samples = torch.nn.functional.grid_sample(image, grid, align_corners=False)
        return samples[..., 0].mT * weights.view(1, 2, 1)

    actual = derivatives("triton", ours, tensors)
    assert_close(actual, derivatives("cpu", theirs, tensors))
    assert actual[2].any()
    assert_matches(ours, tensors, order=2)


@EVERY
def test_nan_offset_spoils_only_what_it_feeds(make):
    call, tensors = make()
    tensors[1].view(-1)[1] = NAN
    (out,) = assert_matches(call, tensors, order=0)
    assert out.isnan().any() and not out.isnan().all()


def test_infinite_pixel_is_not_read_by_outside_samples():
    call, (input, offset, *rest) = convolution()
    (out,) = assert_matches(call, [input.fill_(INF), offset.fill_(-9), *rest], order=0)
    assert out.isfinite().all()


def test_half_gradients_are_summed_in_float32():
    """Nine samples of one pixel: in float16, 2048 + 1 is 2048."""
    value = torch.ones(1, 1, 1, 1, dtype=torch.float16, device=DEVICE, requires_grad=True)
    weights = torch.tensor([2048.0] + [1.0] * 8, device=DEVICE).view(1, 9, 1, 1, 1)
    with sp.backend("triton"):
        out = sp.deform_attention(
            value, [(1, 1)], torch.full((1, 9, 1, 1, 1, 2), 0.5, device=DEVICE), weights
        )
    out.backward(torch.ones_like(out))
    assert value.grad.item() == 2056


@pytest.mark.parametrize(
    "shapes", [[(3, 4), (9, 9)], [(3, 4), (1, 1)], [(-3, -4), (1, 2)], [(2**40, 2**40), (0, 2)]], ids=str
)
def test_shapes_that_the_host_never_checked_give_nan(shapes):
    value, locations, weights = (tensor.to(DEVICE) for tensor in attention()[1])
    arguments = value, locations, weights, torch.tensor(shapes, device=DEVICE), DeformAttention()
    out, d_value = value.new_zeros(1, 5, 3), torch.empty_like(value)
    run(deform_attention.forward, out, *arguments)
    run(deform_attention.backward, [d_value, None, None], torch.ones_like(out), *arguments)
    assert out.isnan().all() and d_value.isfinite().all()


def test_inputs_are_not_written():
    call, tensors = convolution(channels=4)
    tensors = [channels_last(tensor) if tensor.ndim == 4 else tensor for tensor in tensors]
    copies = [tensor.clone() for tensor in tensors]
    derivatives("triton", call, tensors, wanted=[0, 3])
    assert all(map(torch.equal, tensors, copies))
