"""Launches, addresses and memory, at sizes that no test could compute."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.gpu import (
    DEVICE,
    assert_close,
    assert_matches,
    channels_last,
    derivatives,
    deterministic,
    randn,
    run,
)
from support.gpu_cases import attention, convolution, depthwise, pooling, warping
from torch.utils._python_dispatch import TorchDispatchMode

import subpixel as sp
from subpixel.core.taps import Sampler
from subpixel.gpu import launch, plans
from subpixel.gpu.gather_kernels import Chunk
from subpixel.ops.deform_aggregate import gpu as deform_aggregate
from subpixel.ops.deform_aggregate.record import DeformAggregate
from subpixel.ops.deform_attention import gpu as deform_attention
from subpixel.ops.deform_attention.record import DeformAttention
from subpixel.ops.deform_conv import gpu as deform_conv
from subpixel.ops.deform_conv.record import DeformConv
from subpixel.ops.resize import gpu as resize
from subpixel.ops.resize.options import Resize
from subpixel.ops.roi_align import gpu as roi_align
from subpixel.ops.roi_align.record import RoIAlign
from subpixel.ops.sample import gpu as sample

CONV = DeformConv((1, 1), (1, 1, 1, 1), (1, 1), "torchvision")


def linear(*sizes):
    return Resize(
        (2, 3), sizes, (), "linear", "half_pixel", "floor", -0.75, False, False, (), 0.0, "stretch", "onnx"
    )


def meta(*shape):
    """A tensor without values: reading one on the host, which on a GPU would wait for it, raises."""
    return torch.empty(shape, device="meta")


def train(module, out, tensors, *rest):
    extra = [None] if module is deform_conv else []
    run(module.forward, out, *tensors, *extra, *rest)
    run(module.backward, [meta(*tensor.shape) for tensor in tensors], out, *tensors, *rest)


def train_convolution(n, c, h, w, groups=1):
    tensors = meta(n, c, h, w), meta(n, 18, h, w), meta(n, 9, h, w), meta(c, c // groups, 3, 3)
    train(deform_conv, meta(n, c, h, w), tensors, CONV)


def train_aggregation(n, c, h, w):
    options = DeformAggregate((3, 3), (1, 1), (1, 1, 1, 1), (1, 1), 1.0, False)
    train(
        deform_aggregate, meta(n, c, h, w), (meta(n, c, h, w), meta(n, 18, h, w), meta(n, 9, h, w)), options
    )


def train_attention(n, c, h, w):
    tensors = meta(n, h * w, 1, c), meta(n, h * w, 1, 1, 4, 2), meta(n, h * w, 1, 1, 4)
    train(deform_attention, meta(n, h * w, c), tensors, meta(1, 2).long(), DeformAttention())


def train_roi_align(n, c, h, w):
    boxes, options = meta(n * h * w // 49, 5), RoIAlign((7, 7), 1.0, 0, False, "avg", False, False)
    run(roi_align.forward, meta(len(boxes), c, 7, 7), meta(n, c, h, w), boxes, None, None, options)
    run(roi_align.backward, [meta(n, c, h, w)], meta(len(boxes), c, 7, 7), boxes, None, None, options)


def train_resize(n, c, h, w):
    run(resize.forward, meta(n, c, h + 1, w - 1), meta(n, c, h, w), linear(h + 1, w - 1))
    run(resize.backward, [meta(n, c, h, w)], meta(n, c, h + 1, w - 1), linear(h + 1, w - 1))


def train_warp(n, c, h, w):
    options = Sampler("warp", (h, w), "linear", "constant", 0.0, "", (), (), (0, 0))
    image, flow = meta(n, c, h, w), meta(n, 2, h, w)
    run(sample.forward, meta(n, c, h, w), image, flow, None, options)
    run(sample.backward, [meta(n, c, h, w), meta(n, 2, h, w), None], image, image, flow, None, options)


def train_depthwise(n, c, h, w):
    train_convolution(n, c, h, w, groups=c)


EVERY = pytest.mark.parametrize(
    "step",
    [
        train_convolution,
        train_depthwise,
        train_aggregation,
        train_attention,
        train_roi_align,
        train_resize,
        train_warp,
    ],
)


@pytest.fixture
def launched(monkeypatch):
    """Collects the launches of each kernel in place of making them."""
    launched, launches = [], plans.launches
    monkeypatch.setattr(plans, "launches", lambda programs: launched.append(launches(programs)) or [])
    return launched


@given(st.integers(1, 2**34))
def test_launches_cover_the_programs_once(programs):
    launches = plans.launches(programs)
    assert [first for first, _ in launches] == [0] + [first + count for first, count in launches[:-1]]
    assert sum(count for _, count in launches) == programs


@EVERY
@pytest.mark.parametrize(
    "shape", [(8, 9, 1000, 110), (2**17, 8, 7, 7), (1, 2**17, 7, 7), (64, 16, 2**15, 2**12)], ids=str
)
def test_no_launch_passes_a_limit_and_the_host_reads_no_value(step, shape, launched):
    step(*shape)
    threads = 128
    assert len(launched) >= 2
    for launches in launched:
        assert launches and all(0 < count < 2**31 and count * threads < 2**32 for _, count in launches)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.itemsize)
        return result


@EVERY
@pytest.mark.parametrize("exact", [False, True], ids=["atomics", "deterministic"])
def test_no_buffer_outgrows_a_large_input(step, exact, launched):
    shape = (2, 64, 384, 384)
    with deterministic(exact), Allocations() as allocations:
        step(*shape)
    assert math.prod(shape) <= allocations.largest < 1.1 * math.prod(shape)


def test_tensors_of_2_gib_do_not_share_a_kernel_with_smaller_ones():
    """Triton's compiler for AMD asks for this range, and gives short tensors loads that reach no further."""
    from triton.backends.amd.compiler import HIPBackend

    examples = [launch._example(meta(length), wide=False) for length in (2**29 - 1, 2**29)]
    assert examples[0] != examples[1] and [*map(HIPBackend.is_within_2gb, examples)] == [True, False]


def test_several_launches_make_one_result(monkeypatch, poisoned):
    monkeypatch.setattr(plans, "MAX_BLOCKS", 2)
    assert_matches(*convolution(kernel=(1, 1), batch=3))


@pytest.mark.parametrize("make", [convolution, depthwise, attention, pooling, warping])
def test_wide_integers_give_the_same_result(make, monkeypatch, poisoned):
    call, tensors = make()
    wanted = [0] if make is pooling else None
    monkeypatch.setattr(launch, "NARROW", 0)
    assert_close(*[derivatives(backend, call, tensors, wanted=wanted) for backend in ("triton", "cpu")])


@pytest.mark.parametrize("operator", ["convolution", "aggregation", "roi_align", "resize", "warp"])
def test_addresses_pass_32_bits(operator, monkeypatch):
    """Only the last of the images is written, and only its programs run, so little memory is touched."""
    images, shape = 2**24 + 1, (8, 4, 4)
    input, out = (
        torch.empty((images, 4, 4, 8), dtype=torch.float16, device=DEVICE).movedim(3, 1) for _ in "io"
    )
    input[-1] = last = channels_last(randn(1, *shape, dtype=torch.float16))
    offset, mask = randn(1, 2, 4, 4).float(), randn(1, 1, 4, 4).float()
    taps = [tensor.to(DEVICE).expand(images, -1, -1, -1) for tensor in (offset, mask)]
    monkeypatch.setattr(plans, "launches", lambda programs: [(max(programs - 2, 0), min(programs, 2))])
    monkeypatch.setattr(
        deform_conv, "_chunks", lambda images, pixels, most: [Chunk(images - 1, 1, 0, pixels)]
    )
    with sp.backend("reference"):
        if operator == "convolution":
            weight = randn(8, 8, 1, 1).half()
            run(
                deform_conv.forward,
                out,
                input,
                *taps,
                weight.to(DEVICE),
                None,
                CONV._replace(padding=(0,) * 4),
            )
            expected = sp.deform_conv2d(last, offset, weight, mask=mask)
        elif operator == "aggregation":
            run(
                deform_aggregate.forward,
                out,
                input,
                *taps,
                DeformAggregate((1, 1), (1, 1), (0,) * 4, (1, 1), 1.0, False),
            )
            expected = sp.deform_aggregate(last, offset, mask, 1, data_format="NCHW")
        elif operator == "warp":
            run(
                sample.forward,
                out,
                input,
                taps[0],
                None,
                Sampler("warp", (4, 4), "linear", "wrap", 0.0, "", (), (), (0, 0)),
            )
            expected = sp.warp(last, offset, border="wrap")
        elif operator == "roi_align":
            boxes, out = torch.tensor([[images - 1, 0.5, 0.2, 3, 3]], device=DEVICE), out[-1:]
            run(
                roi_align.forward,
                out,
                input,
                boxes,
                None,
                None,
                RoIAlign((4, 4), 1.0, 1, False, "avg", False, True),
            )
            expected = sp.roi_align(last, [boxes[:, 1:].cpu()], 4, sampling_ratio=1)
        else:
            options = linear(4)._replace(axes=(3,), coordinate_transformation_mode="tf_half_pixel_for_nn")
            run(resize.forward, out, input, options)
            expected = sp.resize(
                last, 4, axes=3, mode="linear", coordinate_transformation_mode="tf_half_pixel_for_nn"
            )
    assert_close([out[-1:].cpu()], [expected])
