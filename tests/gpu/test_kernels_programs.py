"""A call like an earlier one runs that call's program, on other memory and other values."""

import pytest
import torch
from support.gpu import DEVICE, assert_close, channels_last, derivatives, deterministic, randn, scattered
from support.gpu_cases import aggregation, attention, convolution, depthwise, pooling, warping

import subpixel as sp
from subpixel.gpu.program import Program

pytestmark = pytest.mark.usefixtures("poisoned")


def resizing(**options):
    return lambda x: sp.resize(x, (5, 2), **options), [randn(1, 2, 3, 4)]


CASES = {
    "convolution": convolution,
    "batch": lambda: convolution(4, 4, 2, batch=2, kernel=(1, 1)),
    "depthwise": depthwise,
    "aggregation": aggregation,
    "attention": attention,
    "average": lambda: pooling(sampling_ratio=1, box_grad=True),
    "maximum": lambda: pooling(sampling_ratio=1, mode="max", box_grad=True),
    "flow": lambda: warping(size=(3, 4)),
    "matrix": lambda: warping(size=(3, 4), by="matrix"),
    "splat": lambda: (lambda values, at: sp.splat(values, at, (3, 4)), [randn(2, 2, 5), 1 + randn(1, 5, 2)]),
    "spline": lambda: warping(1, (5,), mode="spline3"),
    "cubic": lambda: resizing(mode="cubic"),
    "crop": lambda: resizing(
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        roi=(-1, 0, 1, 1),
        extrapolation_value=3,
    ),
}


def assert_replays(call, earlier, tensors, planned):
    derivatives("triton", call, earlier)
    planned.clear()
    assert_close(derivatives("triton", call, tensors), derivatives("reference", call, tensors))
    assert not planned


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "form",
    [
        torch.clone,
        lambda tensor: scattered(tensor.half()),
        pytest.param(
            lambda t: channels_last(t.float()) if t.ndim == 4 else t.float(), marks=pytest.mark.slow
        ),
    ],
    ids=["plain", "scattered-half", "channels-last"],
)
def test_every_operator(name, form, planned):
    (call, earlier), (_, tensors) = CASES[name](), CASES[name]()
    assert_replays(call, [*map(form, earlier)], [*map(form, tensors)], planned)


def test_deterministic_mode_has_programs_of_its_own(planned):
    call, tensors = attention()
    derivatives("triton", call, tensors)
    with deterministic():
        planned.clear()
        derivatives("triton", call, tensors)
        assert planned
        assert_replays(call, tensors, attention()[1], planned)


def test_arguments_that_share_memory_in_one_call_need_not_in_the_next(planned):
    def expect(offset, mask):
        with sp.backend("reference"):
            expected = sp.deform_aggregate(image, offset, mask, 1, data_format="NCHW")
        with sp.backend("triton"):
            assert_close([sp.deform_aggregate(image, offset, mask, 1, data_format="NCHW")], [expected])

    image, both, other = (randn(1, channels, 2, 4).to(DEVICE) for channels in (2, 5, 5))
    for first, start in (both, 2), (other, 2), (both, 4), (both, 0):
        expect(first[:, :2], both[:, start : start + 1])
    expect(other[:, 1:3], other[:, 3:4])
    assert len(planned) == 2  # In one call the two arguments start at the same address.


def test_levels_on_the_host_are_read_again(planned, monkeypatch):
    def parameter(program, tensor):
        """Without a GPU, pretend that the integers lie on another device than the program."""
        with monkeypatch.context() as patch:
            patch.setattr(program, "device", program.device if tensor.is_floating_point() else None)
            return stand_in(program, tensor)

    stand_in = Program.parameter
    monkeypatch.setattr(Program, "parameter", parameter)
    tensors = [tensor.to(DEVICE) for tensor in attention()[1]]
    for levels in [(3, 4), (1, 2)], [(2, 1), (2, 6)]:
        with sp.backend("reference"):
            expected = sp.deform_attention(tensors[0], levels, *tensors[1:])
        with sp.backend("triton"):
            assert_close([sp.deform_attention(tensors[0], levels, *tensors[1:])], [expected])
    assert len(planned) == 1


def test_freed_memory_is_refused_after_a_program_was_planned(planned):
    image = randn(1, 2, 3, 4).to(DEVICE)
    with sp.backend("triton"):
        sp.resize(image, 5)
        image.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="input has no memory"):
            sp.resize(image, 5)
