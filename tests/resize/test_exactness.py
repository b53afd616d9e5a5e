"""What rounding must not touch: flat regions, long sums, copied bits, and pixels without weight."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.peers import require

import subpixel as sp
from subpixel.ops.resize import LIBRARIES

FLAT = [
    *[("area", like) for like in ("onnx", "torch", "opencv", "pillow")],
    ("linear", "opencv"),
    ("linear", "pillow"),
    ("lanczos", "pillow"),
]
# Between them they reach the kernels for pictures, small planes, wide pixels and shuffled columns.
SHAPES = [(1, 1, 37, 50), (1, 3, 41, 23), (40, 1, 7, 6), (1, 19, 13, 11), (1, 1, 5, 900)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("mode", "like"), FLAT)
def test_a_flat_region_stays_exactly_flat(mode, like, dtype, run_anywhere, random):
    is_slow = run_anywhere.backend == "triton"
    for turn, shape in enumerate([(1, 2, 13, 11)] if is_slow else SHAPES * 4):
        sizes = [int(random.integers(max(n // 9, 1), 2 * n)) for n in shape[2:]]
        level = np.dtype(dtype).type(random.choice([0.1, 255, -1 / 3, 1e30, random.random()]))
        is_rough = np.zeros(shape, bool)
        is_rough[..., : shape[2] // 4, : shape[3] // 4] = True
        image = np.where(is_rough, random.random(shape), level).astype(dtype)
        if turn % 2:
            image = np.moveaxis(np.moveaxis(image, 1, -1).copy(), -1, 1)
        found = run_anywhere(sp.resize, image, sizes, mode=mode, like=like)
        with sp.backend("reference"):
            is_reached = np.isnan(sp.resize(np.where(is_rough, np.nan, 0), sizes, mode=mode, like=like))
            expected = sp.resize(image.astype(np.float64), sizes, mode=mode, like=like)
        assert (found[~is_reached] == level).all(), (shape, sizes)
        assert_allclose(found, expected, 0, 1e-6 * max(abs(level), 1))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "float32"])
def test_the_slivers_that_opencv_drops_do_not_darken_a_flat_region(dtype, run):
    found = run(
        sp.resize,
        np.full((1001, 1001), 255 if dtype == "uint8" else 2047, dtype),
        1000,
        mode="area",
        like="opencv",
    )
    assert (found == (255 if dtype == "uint8" else 2047)).all()


@pytest.mark.parametrize("like", ["onnx", "torch", "opencv", "pillow"])
def test_halving_keeps_every_level(like, run, random):
    for shape in (1, 1, 30, 40), (1, 3, 30, 40), (1, 24, 9, 9), (99, 1, 3, 4):
        levels = random.random((shape[0], *shape[2:], shape[1]), np.float32).transpose(0, 3, 1, 2)
        image = levels.transpose(0, 2, 3, 1).repeat(2, 1).repeat(2, 2).transpose(0, 3, 1, 2)
        assert_array_equal(run(sp.resize, image, scales=0.5, mode="area", like=like), levels)


def test_long_signals_and_volumes_stay_flat(run):
    for shape, size in ((1, 1, 300_007), 777), ((1, 1, 300_007), 2), ((1, 2, 9, 20, 31), (4, 7, 13)):
        assert (run(sp.interpolate, np.full(shape, 0.1), size, mode="area") == 0.1).all()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_jax_keeps_a_flat_region_and_its_gradient(backend):
    jax, image = require("jax"), np.full((7, 30), 0.1, np.float32)
    with sp.backend(backend):
        found, pullback = jax.vjp(jax.jit(lambda x: sp.resize(x, (3, 11), mode="area")), image)
    assert (found == image[0, 0]).all()
    assert_allclose(pullback(np.ones((3, 11), np.float32))[0], 33 / 210, 1e-6)


LONG = [
    ((1, 1, 400_000), (1,)),
    ((1, 16, 30_000), (2,)),
    ((1, 1, 30_000, 20), (1, 20)),
    ((1, 16, 120, 120), (1, 1)),
    ((1, 1, 3, 200, 200), (1, 1, 2)),
]


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("shape", "size"), LONG, ids=str)
def test_long_sums_are_accurate_in_both_directions(shape, size, is_last, run, random):
    def laid_out(array):
        return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if is_last else array

    large = laid_out(np.float32(0.1) + (random.random(shape) < 0.01).astype(np.float32))
    for mode in "area", "linear":
        found = run(sp.resize, large, size, mode=mode, like="jax")
        assert_allclose(found, run(sp.resize, large.astype(np.float64), size, mode=mode, like="jax"), 6e-7)
    blocks = [length for n, m in zip(shape[2:], size, strict=True) for length in (m, n // m)]
    sums = large.reshape(*shape[:2], *blocks).sum(tuple(range(3, 2 + len(blocks), 2)), np.float64)
    assert_allclose(run(sp.interpolate, large, size, mode="area"), sums * sums.size / large.size, 6e-7)
    for mode in "nearest", "area":
        small = laid_out(np.zeros(sums.shape, np.float32))
        gradient = run.with_gradient(
            sp.resize, small, lambda _: large, shape[2:], mode=mode, data_format="NCHW"
        )[1]
        assert_allclose(gradient, sums, 6e-7)


def test_a_long_sum_carries_its_rounding_errors_and_its_infinities(run_anywhere):
    rows = np.full((2, 200), 0.1, np.float32)
    rows[:, 0] = 2.0**19, np.inf
    found = run_anywhere(sp.resize, rows, [1], mode="area")
    assert_allclose(found[:, 0], rows.mean(1, np.float64), 1e-6)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "bool", "float16", "float32", "float64"])
def test_nearest_copies_bits(dtype, run_anywhere, random):
    size = np.dtype(dtype).itemsize
    bits = random.integers(2 if dtype == "bool" else 256, size=(5, 20, size), dtype=np.uint8).view(
        f"u{size}"
    )[..., 0]
    if dtype.startswith("float"):  # signalling and quiet NaNs with payloads, and -0.0
        bits[0] = np.array(np.inf, dtype).view(bits.dtype) + np.arange(20, dtype=bits.dtype) * 53
        bits[1, :3] = np.array([-0.0, np.nan, -np.nan], dtype).view(bits.dtype)
    found = run_anywhere(sp.resize, bits.view(dtype), (10, 60))
    assert_array_equal(found.view(bits.dtype), bits.repeat(2, 0).repeat(3, 1))


@pytest.mark.parametrize("like", LIBRARIES)
@pytest.mark.parametrize("coordinates", [None, "half_pixel"])
def test_a_mask_stays_on_its_image(like, coordinates):
    options = {"like": like, "coordinate_transformation_mode": coordinates}
    own_ties = {{"torch": "f8", "pillow": "u2"}.get(like)}  # these are compared with their libraries
    for n, m in (2, 41), (14, 46), (26, 22), (4, 6), (2, 7), (2, 164), (14, 184), (26, 176):
        picks = sp.resize(np.arange(n, dtype=np.float32)[None], (1, m), **options)
        for dtype in sorted({"u1", "u2", "i8", "f8"} - own_ties):
            mask = np.arange(n, dtype=dtype)[None, :, None].repeat(3, 2)
            assert_array_equal(sp.resize(mask, (1, m), data_format="HWC", **options)[..., 1], picks)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("mode", ["linear", "cubic", "lanczos"])
def test_a_pixel_that_is_hit_exactly_is_copied_whatever_its_neighbours(mode, value, run_anywhere):
    for dtype, shape in [("f4", (1, 33)), ("f4", (3, 33)), ("f8", (3, 33))][
        run_anywhere.backend == "triton" :
    ]:
        image = np.ones(shape, dtype)
        image[:, [0, 7, 32]] = value
        for coordinates, crop in (
            ("align_corners", {}),
            ("tf_crop_and_resize", {"roi": (0, 1), "extrapolation_value": value}),
        ):
            found = run_anywhere(
                sp.resize, image, [65], mode=mode, coordinate_transformation_mode=coordinates, **crop
            )
            assert_array_equal(found[:, ::2], image)
        assert_array_equal(run_anywhere(sp.resize, image, shape, mode=mode), image)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_takes_a_mask():
    traced = torch.jit.trace(lambda x: sp.interpolate(x, (46, 22)), torch.ones(1, 1, 3, 3, dtype=torch.int64))
    mask = torch.arange(14 * 26).reshape(1, 1, 14, 26) + 2**53
    assert torch.equal(traced(mask), sp.interpolate(mask, (46, 22)))
