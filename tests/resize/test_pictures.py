"""PIL images in and out."""

import io
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.peers import needs, require

import subpixel as sp
from subpixel.core import cache
from subpixel.ops.resize import LIBRARIES
from subpixel.ops.resize.cpu import pillow

BYTES = ["L", "RGB", "RGBX", "RGBa", "La", "CMYK", "YCbCr", "HSV", "LAB"]
WORDS = {"I;16": "<u2", "I;16L": "<u2", "I;16B": ">u2", "I;16N": "=u2"}
FILTERS = {"area": "BOX", "bilinear": "BILINEAR", "bicubic": "BICUBIC", "lanczos": "LANCZOS"}
pytestmark = needs("pillow", "13.0")


@pytest.fixture
def Image():
    return require("PIL.Image")


@pytest.fixture
def picture(Image, random):
    def make(mode, size=(29, 22)):
        if mode == "F":
            return Image.fromarray(random.random(size[::-1], np.float32))
        if mode == "I":  # beyond what float32 holds
            return Image.fromarray(random.integers(-(2**29), 2**29, size[::-1], np.int32))
        image = Image.frombytes(mode, size, random.bytes(4 * size[0] * size[1]))
        if mode.startswith("P"):
            image.putpalette(random.bytes(768))
        return image

    return make


def bands(image):
    """As Pillow holds them: the array of a LAB image has other signs."""
    return np.stack([np.asarray(band, float) for band in image.split()])


@pytest.mark.parametrize("mode", ["1", "P", "PA", "LA", "RGBA", "I", "F", *BYTES, *WORDS])
def test_nearest_gives_pillows_image(mode, picture, Image, random, kernel_calls):
    image = picture(mode)
    image.info["dpi"] = 72, 72
    for h, w in random.integers(1, 50, (6, 2)).tolist():
        assert sp.resize(image, (h, w), like="pillow") == image.resize((w, h), Image.NEAREST)
    assert kernel_calls["cpu.resize.forward"]


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("mode", ["I", "F", *BYTES])
def test_blended_modes(mode, filter, picture, Image, random):
    image = picture(mode)
    for h, w in random.integers(1, 50, (3, 2)).tolist():
        found = sp.resize(image, (h, w), mode=filter, like="pillow")
        assert (found.mode, found.size) == (mode, (w, h))
        expected = image.resize((w, h), Image.Resampling[FILTERS[filter]])
        assert_allclose(bands(found), bands(expected), 0, 6e-7 if mode == "F" else 1)


@pytest.mark.parametrize("mode", WORDS)
def test_16_bits_in_either_byte_order(mode, picture, Image):
    image = picture(mode)
    found = sp.resize(image, (9, 40), mode="bicubic", like="pillow")
    expected = Image.fromarray(np.asarray(image).astype("<u2")).resize((40, 9))
    assert found.mode == mode
    assert_allclose(
        np.frombuffer(found.tobytes(), WORDS[mode]).reshape(9, 40), np.asarray(expected, int), 0, 2
    )


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize(("mode", "premultiplied"), [("LA", "La"), ("RGBA", "RGBa")])
def test_colours_are_weighed_by_alpha(mode, premultiplied, filter, picture, Image):
    image = picture(mode)
    found = sp.resize(image, (13, 40), mode=filter, like="pillow")
    expected = image.resize((40, 13), Image.Resampling[FILTERS[filter]])
    assert found.mode == mode and np.mean(bands(found) != bands(expected)) < 0.02
    assert_allclose(*(bands(each.convert(premultiplied)) for each in (found, expected)), 0, 2)

    same = sp.resize(image, (22, 29), mode=filter, like="pillow")
    assert same == image and same is not image


@pytest.mark.parametrize("like", LIBRARIES)
@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_a_transparent_pixel_lends_no_colour(mode, filter, like, Image):
    image = Image.new(mode, (29, 22))
    image.paste("white", (5, 4, 18, 15))
    *colours, alpha = bands(sp.resize(image, (13, 40), mode=filter, like=like))
    assert ((alpha > 0) & (alpha < 255)).any() and all((colour[alpha > 0] == 255).all() for colour in colours)


@pytest.mark.parametrize("like", ["onnx", "pillow"])
@pytest.mark.parametrize(
    ("mode", "key", "ink"), [("RGB", (255, 0, 255), (9, 200, 9)), ("L", 7, 99), ("I;16", 7, 999)]
)
def test_a_colour_that_is_named_transparent_is_not_blended(mode, key, ink, like, Image):
    image, cover = Image.new(mode, (29, 22), key), np.zeros((22, 29))
    image.paste(Image.new(mode, (13, 11), ink), (5, 4))
    image.info["transparency"], cover[4:15, 5:18] = key, 1
    found = sp.resize(image, (13, 40), mode="cubic", like=like)
    shown = sp.resize(cover, (13, 40), mode="cubic", like=like)[..., None] >= 0.5
    assert_array_equal(np.atleast_3d(found), np.where(shown, ink, key))
    assert (found.mode, found.info) == (mode, image.info)


def test_the_value_beyond_a_crop_is_not_divided_by_alpha(Image):
    crop = {
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "roi": (0, 0, 1, 2),
        "extrapolation_value": 99,
    }
    found = sp.resize(Image.new("LA", (3, 2), (255, 51)), (2, 5), mode="linear", **crop)
    assert np.asarray(found)[1].tolist() == [[255, 51]] * 3 + [[99, 99]] * 2


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("mode", ["1", "P", "PA"])
def test_indices_and_bits_are_never_blended(mode, filter, picture, Image):
    image = picture(mode)
    assert sp.resize(image, (13, 40), mode=filter, like="pillow") == image.resize((40, 13), Image.NEAREST)
    with pytest.raises(ValueError, match=f"input is an image of mode '{mode}'"):
        sp.resize(image, (13, 40), mode=filter)


@pytest.mark.parametrize("format", ["PNG", "GIF", "JPEG", "quantised"])
def test_files_keep_their_palette_and_transparency(format, picture, Image):
    file = io.BytesIO()
    if format == "quantised":  # alpha in the palette
        image = picture("RGBA").quantize(20)
    else:
        picture("RGB" if format == "JPEG" else "P").save(file, format, transparency=3)
        image = Image.open(file)
    found, expected = sp.resize(image, (30, 17), like="pillow"), image.resize((17, 30), Image.NEAREST)
    assert found == expected and found.info is not image.info
    assert found.convert("RGBA") == expected.convert("RGBA")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ({"sizes": 8}, (8, 8)),
        ({"scales": (0.5, 2)}, (58, 11)),
        ({"sizes": 8, "axes": -1}, (8, 22)),
        ({"sizes": [8], "data_format": "NHWC"}, (8, 22)),
        ({"sizes": (5, 8), "data_format": "HWC"}, (8, 5)),
        ({"sizes": 11, "keep_aspect_ratio_policy": "not_larger"}, (11, 8)),
    ],
    ids=str,
)
def test_the_axes_are_height_and_width(arguments, size, picture):
    assert sp.resize(picture("RGB"), mode="bilinear", **arguments).size == size


def test_bad_calls(picture, Image):
    for image, arguments, named in [
        (picture("RGB"), {"sizes": (4, 5, 3)}, "sizes"),
        (picture("RGB"), {"sizes": 4, "axes": 2}, "axes"),
        (picture("RGB"), {"sizes": (0, 4)}, "sizes"),
        (Image.new("RGB", (0, 3)), {"sizes": 4}, "sizes"),
    ]:
        with pytest.raises(ValueError, match=named):
            sp.resize(image, **arguments)
    assert sp.resize(Image.new("RGBA", (0, 3)), scales=2, mode="area", like="pillow").size == (0, 6)
    with pytest.raises(MemoryError):
        sp.resize(picture("RGB"), 2 * 10**9, mode="bilinear")


def test_arrays_do_not_load_pillow():
    code = """if True:
        import sys, numpy, subpixel
        with subpixel.backend("reference"):
            subpixel.resize(numpy.ones((3, 3)), 2, mode="area", like="pillow")
        sys.exit("PIL" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def small_blocks(Image):
    """Pillow then keeps even a small image in several blocks, with gaps between its rows."""
    before = Image.core.get_block_size(), Image.core.get_alignment()
    Image.core.set_block_size(4096), Image.core.set_alignment(32)
    yield
    Image.core.set_block_size(before[0]), Image.core.set_alignment(before[1])


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("mode", ["L", "LA", "La", "RGB", "RGBA", "RGBX", "CMYK", "YCbCr"])
def test_bytes_are_read_where_they_lie(mode, in_blocks, picture, Image, random, request, monkeypatch):
    if in_blocks:
        request.getfixturevalue("small_blocks")
    for filter in ("bilinear", "bicubic", "lanczos"):
        image, size = picture(mode, (int(random.choice([96, 131])), 77)), random.integers(17, 60, 2).tolist()
        if mode in ("L", "RGBA") and not in_blocks:  # This one borrows the memory of an array.
            image = Image.fromarray(np.array(image))
        with monkeypatch.context() as patch:
            patch.setattr(pillow, "resized", lambda *_: None)
            copied = sp.resize(image, size, mode=filter, like="pillow")
        with monkeypatch.context() as patch:
            patch.delattr(Image.Image, "tobytes")
            found = [sp.resize(image, size, mode=filter, like="pillow") for _ in range(3)]
        assert found == [copied] * 3
        expected = image.resize(size[::-1], Image.Resampling[FILTERS[filter]])
        assert (bands(copied) != bands(expected)).mean() < 0.007


def test_the_weights_of_bytes_keep_every_level_of_a_flat_image():
    levels = np.arange(256, dtype=np.uint8)[:, None, None].repeat(997, 1).repeat(3, 2)
    for mode in ("linear", "cubic", "lanczos"):
        for width in (17, 300, 1500):
            found = sp.resize(levels, (256, width), mode=mode, like="pillow", data_format="HWC")
            assert (found == levels[:, :1]).all()


def test_a_repeated_call_skips_its_checks_and_still_looks_at_each_image(picture, Image, monkeypatch):
    def shrunk(image):
        return sp.resize(image, (20, 24), mode="bilinear", like="pillow")

    images = [picture(mode, size) for mode in ("RGB", "L", "P", "F") for size in ((50, 70), (9, 31))]
    images.append(images[0].copy())
    images[-1].info["transparency"] = images[0].getpixel((3, 3))
    expected = [cache.clear() or shrunk(image) for image in images]
    shrunk(images[0])
    with monkeypatch.context() as patch:
        patch.delattr("subpixel.ops.resize.pictures.outline")
        assert [shrunk(image) for image in images] == expected
    with pytest.raises(ValueError, match="empty axis"):
        shrunk(Image.new("RGB", (0, 5)))
