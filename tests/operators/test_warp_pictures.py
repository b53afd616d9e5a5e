"""``warp`` of one picture, as a data loader calls it."""

import numpy as np
import pytest
import torch
from support.evaluation import assert_close, assert_identical
from support.peers import require

import subpixel as sp
from subpixel.ops.sample import checks

MATRIX = np.array([[0.9, 0.25, -1.125], [-0.25, 1.25, 0.5]])
PIXELS = np.random.default_rng(0).integers(0, 256, (9, 12, 4), np.uint8)
FLOW = np.random.default_rng(1).uniform(-1, 1, (2, 7, 8))


@pytest.mark.parametrize("kind", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("data_format", ["CHW", "HWC"])
@pytest.mark.parametrize("has_channels", [True, False])
def test_one_picture_is_a_batch_of_one(kind, data_format, has_channels):
    convert = require("jax.numpy").asarray if kind == "jax" else torch.tensor if kind == "torch" else np.array
    planes = np.float32(PIXELS.transpose(2, 0, 1)[: 3 if has_channels else 1]).copy()
    expected = sp.warp(planes[None], FLOW[None], matrix=MATRIX, size=(7, 8))[0]

    def arranged(array):
        return (
            array[0]
            if len(array) == 1
            else array
            if data_format == "CHW"
            else np.moveaxis(array, 0, -1).copy()
        )

    for _ in range(4):  # by the last, it is a repeated call
        arrays = convert(arranged(planes)), convert(arranged(FLOW))
        for matrix in MATRIX, MATRIX.tolist():
            found = sp.warp(*arrays, matrix=matrix, size=(7, 8), data_format=data_format)
            assert type(found) is type(arrays[0]) and np.asarray(found).flags.c_contiguous
            assert_close(found, arranged(expected), 1e-5)


def test_gradients_have_the_shapes_of_one_picture():
    plane, flow = np.float64(PIXELS[..., 0]), np.moveaxis(FLOW, 0, -1)
    result, pullback = sp.vjp(sp.warp, plane, flow, matrix=MATRIX, size=(7, 8), data_format="HWC")
    tensors = [torch.tensor(x, requires_grad=True) for x in (plane, flow, MATRIX)]
    sp.warp(*tensors[:2], matrix=tensors[2], size=(7, 8), data_format="HWC").sum().backward()
    assert_close([*pullback(np.ones_like(result)).values()], [x.grad for x in tensors])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("uint8", {}),
        ("uint8", {"mode": "label"}),
        ("uint8", {"mode": "nearest"}),
        pytest.param("float32", {"border": "reflect"}, marks=pytest.mark.slow),
        pytest.param("float64", {"antialias": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize(("data_format", "channels"), [("HWC", 3), ("CHW", 3), ("HWC", 1)])
def test_new_sizes_and_matrices_plan_nothing_and_give_the_same_bits(
    dtype, options, data_format, channels, planned
):
    rng = np.random.default_rng(0)
    for number in range(12):
        height, width = rng.integers(2, 70, 2)
        whole = rng.integers(0, 256, (height, width + number % 3, channels)).astype(dtype)
        image = whole[:, :width] if data_format == "HWC" else whole.transpose(2, 0, 1).copy()[..., :width]
        matrix = np.vstack([MATRIX * rng.uniform(0.5, 2), [0.01, 0, 1]])[: 3 if number % 5 == 4 else 2]
        own = {
            "matrix": matrix.tolist() if number % 3 == 1 else matrix,
            "size": rng.integers(2, 40, 2).tolist(),
            **options,
        }
        if "border" not in options:
            own["fill"] = rng.integers(0, 256, channels if number % 4 else ()).tolist()
        expected = sp.warp(image[None], data_format=f"N{data_format}", **own)[0]
        planned.clear()
        found = sp.warp(torch.from_numpy(image) if number % 2 else image, data_format=data_format, **own)
        assert not planned
        np.testing.assert_array_equal(found, expected)


def test_other_layouts_and_tensors_with_gradients_take_the_usual_way():
    image = np.float64(PIXELS)
    assert sp.warp(image.astype(">f8"), matrix=MATRIX, mode="nearest", data_format="HWC").dtype == np.float64
    for view in (
        image[::-1],
        image[:, ::2],
        image[..., :3],
        image[..., ::-1],
        image[:1],
        image.transpose(1, 0, 2),
    ):
        found = sp.warp(view, matrix=MATRIX, data_format="HWC")
        assert_identical(found, sp.warp(view[None], matrix=MATRIX, data_format="NHWC")[0])
    assert sp.warp(
        torch.tensor(image), matrix=torch.tensor(MATRIX, requires_grad=True), data_format="HWC"
    ).grad_fn
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.tensor(image), torch.tensor(image))
        assert_close(*torch.autograd.forward_ad.unpack_dual(sp.warp(dual, matrix=MATRIX, data_format="HWC")))
    assert "launch" in sp.explain(sp.warp, image, matrix=MATRIX, data_format="HWC")


@pytest.mark.parametrize("mode", ["nearest", "label"])
def test_a_mask_of_booleans(mode):
    mask, options = PIXELS[..., 0] > 127, {"matrix": MATRIX, "mode": mode, "fill": True, "data_format": "HWC"}
    found = sp.warp(torch.from_numpy(mask), **options)
    assert found.dtype == torch.bool
    np.testing.assert_array_equal(found, sp.warp(np.uint8(mask), **options))


def test_a_numpy_matrix_is_copied_whatever_its_strides_and_dtype():
    image, matrix = torch.rand(1, 1, 5, 6, requires_grad=True), np.array([[0, 1, 0], [1, 0, 1]], ">i2")[::-1]
    result = sp.warp(image, matrix=matrix)
    matrix[:] = 0
    result.sum().backward()
    assert_identical(result[..., :4, :], image[..., 1:, :])
    assert image.grad[0, 0].sum(1).tolist() == [0, 6, 6, 6, 6]


@pytest.mark.parametrize(
    "mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "LAB", "I", "I;16", "I;16B", "F"]
)
def test_an_image_of_any_mode_moves_as_in_pillow(mode):
    pil = require("PIL.Image")
    image = pil.frombytes(
        mode, (12, 9), np.float32(PIXELS[..., 0]).tobytes() if mode == "F" else PIXELS.tobytes()
    )
    image.info["dpi"] = 72, 72
    if mode == "P":
        image.putpalette(PIXELS.tobytes()[:300])
    found = sp.warp(image, matrix=[[0, 1, 0], [-1, 0, 11]], size=(12, 9), mode="nearest")
    expected = image.transpose(pil.Transpose.ROTATE_90)
    assert (found.mode, found.size, found.info) == (mode, (9, 12), image.info)
    assert (found.tobytes(), found.getpalette()) == (expected.tobytes(), expected.getpalette())


@pytest.mark.slow
def test_an_image_is_blended_as_its_array_is():
    image = require("PIL.Image").fromarray(PIXELS[..., :3])
    options = {"flow": np.moveaxis(FLOW, 0, -1), "matrix": MATRIX, "size": (7, 8), "fill": (124, 116, 104)}
    assert_identical(
        np.array(sp.warp(image, **options)), sp.warp(np.array(image), data_format="HWC", **options)
    )


def test_transparent_colours_do_not_bleed():
    pil, half = require("PIL.Image"), [[1, 0, 0], [0, 1, 0.5]]
    image = pil.fromarray(np.uint8([[[255, 0, 0, 255], [0, 255, 0, 0], [255, 0, 0, 255]]]))
    assert np.array(sp.warp(image, matrix=half, fill=(0, 0, 255, 0))).tolist() == [[[255, 0, 0, 128]] * 3]
    keyed = pil.fromarray(np.uint8([[200, 9, 9, 100]]))
    keyed.info["transparency"] = 9
    assert np.array(sp.warp(keyed, matrix=half, fill=9)).tolist() == [[200, 9, 100, 100]]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda pil: pil.new("P", (4, 4)), {}, "cannot be blended"),
        (lambda pil: pil.new("RGB", (4, 4)), {"mode": "label"}, "one band"),
        (lambda pil: pil.new("RGB", (4, 4)), {"fill": (1, 2)}, "each of the 3 channels"),
        (lambda pil: pil.new("L", (0, 4)), {}, "input must have 1 to"),
        (lambda _: PIXELS, {}, "pass data_format='HWC'"),
        (lambda _: PIXELS[None], {"data_format": "HWC"}, "for a batch, pass 'NHWC'"),
        (lambda _: PIXELS, {"data_format": "HWC", "matrix": np.stack([MATRIX] * 2)}, "input is one image"),
        (lambda _: PIXELS, {"data_format": "HWC", "flow": np.zeros((2, 9, 12))}, r"expected \(9, 12, 2\)"),
    ],
)
def test_mistakes_are_named(make, options, message):
    with pytest.raises(ValueError, match=message):
        sp.warp(make(require("PIL.Image")), **{"matrix": MATRIX, **options})


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("size", [None, (5, 21)])
@pytest.mark.parametrize(("data_format", "channels"), [("HWC", (3,)), ("CHW", (3,)), ("HWC", ())])
def test_later_pictures_of_any_size_skip_the_checks(convert, size, data_format, channels, monkeypatch):
    rng, checked, pixels = np.random.default_rng(0), [], checks.pixels
    options = {"size": size, "fill": (1, 2, 3) if channels else 7}
    monkeypatch.setattr(checks, "pixels", lambda *given: checked.append(1) or pixels(*given))
    for number, lengths in enumerate([(9, 12), *[rng.integers(2, 40, 2) for _ in range(5)], *[(9, 12)] * 5]):
        shape = (*lengths, *channels) if data_format == "HWC" else (*channels, *lengths)
        image, matrix = rng.integers(0, 256, shape, np.uint8), MATRIX * rng.uniform(0.5, 2)
        checked.clear()
        found = sp.warp(convert(image), matrix=convert(matrix), data_format=data_format, **options)
        assert not checked or number in (0, 7)  # the third call of one size gets a key of its own
        with sp.backend("reference"):
            expected = sp.warp(image, matrix=matrix.tolist(), data_format=data_format, **options)
        np.testing.assert_allclose(found, expected, 0, 1)
    if channels:
        with pytest.raises(ValueError, match="each of the 4 channels"):
            sp.warp(
                convert(np.zeros((4, 4, 4), np.uint8)),
                matrix=convert(MATRIX),
                data_format=data_format,
                **options,
            )
