"""Resizing against the reference and the CPU kernels."""

import functools

import pytest
import torch
from support.gpu import DEVICE, FLOATS, assert_matches, channels_last, derivatives, randn, scattered

import subpixel as sp

pytestmark = pytest.mark.usefixtures("poisoned")
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (-0.3, 0.2, 0.8, 1.4)}


@pytest.mark.parametrize(
    "options",
    [
        {"sizes": (19, 4), "mode": "nearest"},
        {"sizes": (3, 31), "mode": "linear"},
        {"scales": (0.5, 1.3), "mode": "cubic", "antialias": True},
        {"sizes": (3, 2, 9), "axes": (0, 3, 1), "mode": "linear"},
        {"sizes": (7, 8), "mode": "cubic"},
        {"sizes": (6, 5), "mode": "linear", "extrapolation_value": 2.5, **CROP},
        {"sizes": (3, 11), "mode": "area", "like": "opencv"},
        {"sizes": (9, 5), "mode": "lanczos"},
    ],
    ids=["nearest", "linear", "antialias", "any axes", "unchanged", "crop", "area", "lanczos"],
)
@pytest.mark.parametrize("layout", [torch.clone, channels_last, scattered])
def test_modes_and_layouts(options, layout, kernel_calls):
    assert_matches(functools.partial(sp.resize, **options), [layout(randn(2, 3, 7, 8))])
    assert kernel_calls["gpu.resize.forward"] == kernel_calls["gpu.resize.backward"] == 1


def test_second_order():
    assert_matches(lambda x: sp.interpolate(x, 5, mode="area") ** 2, [randn(1, 2, 7)], order=2)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "cubic"])
def test_floats(dtype, mode):
    assert_matches(lambda x: sp.resize(x, (9, 5), mode=mode), [randn(1, 2, 7, 8, dtype=dtype)])


@pytest.mark.parametrize("like", ["onnx", "torch", "pillow"])
@pytest.mark.parametrize("sizes", [(5, 13), (23, 17)])
def test_bytes(like, sizes):
    def call(image):
        return sp.resize(image, sizes, mode="cubic", like=like)

    image = torch.randint(256, (1, 2, 19, 11), dtype=torch.uint8)
    (ours,), (theirs,) = (derivatives(backend, call, [image], 0) for backend in ("triton", "reference"))
    differences = (ours.int() - theirs.int()).abs()  # a sum within rounding of a half may go either way
    assert ours.dtype == torch.uint8 and differences.max() <= 1 and differences.float().mean() < 0.01


@pytest.mark.parametrize("like", ["onnx", "pillow"])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.int16], ids=str)
def test_16_bit_integers(dtype, like, kernel_calls):
    limits, options = torch.iinfo(dtype), {"sizes": (9, 13), "mode": "cubic", "like": like}
    for _ in range(3):  # on a GPU, the last call is a replay
        image = torch.randint(limits.min, limits.max + 1, (1, 2, 11, 7)).to(dtype)
        with sp.backend("triton"):
            ours = sp.resize(channels_last(image.to(DEVICE)), **options).cpu()
        differences = (ours.int() - sp.resize(image, **options).int()).abs()
        assert ours.dtype == dtype and differences.max() <= 2 and differences.float().mean() < 0.05
    assert kernel_calls["gpu.resize.forward"]


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.int8, torch.uint16, torch.int32, torch.int64, torch.complex64, torch.complex128],
    ids=str,
)
def test_nearest_copies_any_dtype(dtype):
    image = torch.randint(100, (2, 3, 5, 4))
    rows, columns = torch.tensor([1, 3, 5]), torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])
    padded = torch.cat([image, torch.full((2, 3, 1, 4), 7)], 2)  # row 5 is outside
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (0.25, 0, 1.25, 1)}
    with sp.backend("triton"):
        out = sp.resize(image.to(DEVICE, dtype), (3, 8), extrapolation_value=7, **crop)
    assert torch.equal(out.cpu(), padded[:, :, rows][..., columns].to(dtype))


def test_half_gradients_are_summed_in_float32():
    input = torch.ones(1, 1, 1, 1, dtype=torch.float16, device=DEVICE, requires_grad=True)
    with sp.backend("triton"):
        out = sp.interpolate(input, 64, mode="bilinear")
    out.backward(torch.ones_like(out))
    assert input.grad.item() == 4096
