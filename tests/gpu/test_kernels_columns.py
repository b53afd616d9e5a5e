"""Deformable convolution by chunks of columns, at any rank."""

import pytest
import torch
from support.convolutions import convolution
from support.gpu import DEVICE, FLOATS, assert_matches, derivatives, deterministic, run, scattered

from subpixel.core import cache
from subpixel.gpu import gather, plans
from subpixel.ops.deform_conv import gpu
from subpixel.ops.deform_conv.record import DeformConv

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("rows", [2, 11], ids=["parts-of-an-image", "several-images"])
@pytest.mark.parametrize("dtype", FLOATS[::2], ids=str)
def test_chunks_make_one_result(rows, dtype, monkeypatch):
    chunks = gpu._chunks
    monkeypatch.setattr(gpu, "_chunks", lambda images, pixels, most: chunks(images, pixels, rows))
    call, tensors = convolution((5,), (1,), batch=3)
    assert_matches(call, [tensor.to(dtype) for tensor in tensors])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_types_groups_and_strides(dtype):
    call, tensors = convolution((40,), (2,), channels=38, outputs=4, groups=2, batch=2)
    assert_matches(call, [scattered(tensor.to(dtype)) for tensor in tensors])


@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone(wanted):
    assert_matches(*convolution((4,), (2,), channels=6, groups=2, offset_groups=3), wanted=[wanted])


def test_deterministic_mode_ignores_the_order_of_programs(monkeypatch):
    call, tensors = convolution((2, 2, 3), (1, 1, 2))
    tensors = [tensor.float() for tensor in tensors]
    with deterministic():
        expected = assert_matches(call, tensors)
        cache.clear()
        monkeypatch.setattr(plans, "launches", lambda count: [(first, 1) for first in reversed(range(count))])
        assert all(map(torch.equal, derivatives("triton", call, tensors), expected))


def test_autocast_does_not_reach_the_products():
    left, right, actual = torch.randn(3, 1, 4, 4, device=DEVICE)
    with torch.autocast(DEVICE):
        gpu._product(actual, left, right)
    assert torch.equal(actual, left @ right)


def test_a_depthwise_volume():
    assert_matches(*convolution((2, 2, 3), (1, 2, 2), channels=4, outputs=4, groups=4, offset_groups=2))


def test_columns_are_bounded_and_the_host_reads_no_value(monkeypatch):
    sizes = []
    monkeypatch.setattr(plans, "launches", lambda programs: [])
    monkeypatch.setattr(gather, "launch", lambda kernel, plan, tensor, *_, **__: sizes.append(tensor.nbytes))
    shapes = [(2, channels, 40, 40, 40) for channels in (32, 81, 27)] + [(32, 32, 3, 3, 3)]
    tensors = [torch.empty(shape, device="meta") for shape in shapes]
    options = DeformConv((1,) * 3, (1,) * 6, (1,) * 3, "torchvision")
    run(gpu.forward, tensors[0], *tensors, None, options)
    run(gpu.backward, tensors, tensors[0], *tensors, options)
    assert max(sizes) <= gpu.CHUNK_BYTES and sum(sizes) == 2 * 27 * tensors[0].nbytes
