"""Where the sampler must be exact: copied pixels, flat regions, far indices, and values of weight 0."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.cases import make
from support.evaluation import assert_close, evaluate, reference, widen
from support.peers import older, require

import subpixel as sp
from subpixel.core.taps import BORDERS
from subpixel.cpu import isa

IDENTITY = [[1, 0, 0], [0, 1, 0]]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

every_path = pytest.mark.parametrize(
    "backend", ["cpu", "cpu-numpy", "cpu-jax", "reference", "reference-jax", "triton"], indirect=True
)
each_kernel = pytest.mark.parametrize("backend", ["cpu", "reference", "triton"], indirect=True)


def call(backend, function, *arrays, **options):
    """The result for NumPy arrays, which go to the backend as its own kind with their dtypes unchanged."""
    own = {"torch": torch.from_numpy, "numpy": np.asarray}.get(backend.kind) or require("jax.numpy").asarray
    options = {name: own(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    with backend.running(function.__name__, ["forward"]):
        return np.asarray(function(*map(own, arrays), **options))


def planes_or_pixels(image, channels):
    """One channel, or several that lie together. The kernels' vectors then run the other way."""
    return np.moveaxis(np.repeat(image[..., None], channels, -1), -1, 0)[None]


@every_path
def test_nearest_copies_the_bits_of_any_dtype(backend):
    rng, points = np.random.default_rng(0), np.array([3, 0.6, 40, 17, -2, math.nan], "f4")[None, :, None]
    for dtype in ("bool", *INTEGERS, "float32", "float64"):
        image = rng.integers(256, size=40 * np.dtype(dtype).itemsize, dtype="u1")
        image = (image % 2 if dtype == "bool" else image).view(dtype).reshape(1, 2, 20)
        if "float" in dtype:
            image[0, :, 3] = -0.0, np.finfo(dtype).tiny / (1 if backend.kind == "jax" else 4)
        top = np.iinfo(dtype).max if "int" in dtype else 1 if dtype == "bool" else 1e30
        for border, fill, beyond in ("constant", 1e30, [top, top]), ("wrap", 0, image[0, :, [0, 18]].T):
            found = call(backend, sp.sample, image, points, mode="nearest", border=border, fill=fill)
            expected = image[..., [3, 1, 0, 17, 0]].copy()
            expected[0][:, [2, 4]] = beyond
            assert found.dtype == dtype and found[..., :5].tobytes() == expected.tobytes(), (dtype, border)
            assert (np.isnan(found[..., 5]) if "float" in dtype else found[..., 5] == 0).all()


@each_kernel
def test_nearest_picks_the_same_pixels_for_every_dtype(backend):
    index, almost = np.arange(50)[None, None], np.float32(0.49999997)
    grid = np.linspace(-1, 1, 51, dtype="f4")[None, :, None]  # each is a tie, but for rounding
    calls = [
        (sp.warp, [], {"matrix": [[1, 0.49999999]], "border": "clamp"}),
        (sp.warp, [], {"matrix": np.array([[1, almost]], "f4")}),
        (sp.warp, [np.full((1, 1, 50), almost)], {}),
        (sp.grid_sample, [grid], {}),
    ]
    for function, arrays, options in calls:
        picks = [
            call(backend, function, index.astype(dtype), *arrays, mode="nearest", **options)
            for dtype in ("uint8", "int16", "int64", "float16", "float32", "float64")
        ]
        assert all((each == (index if function is sp.warp else picks[0])).all() for each in picks), options


@pytest.mark.parametrize("backend", ["cpu", "cpu-jax", "reference", "reference-jax"], indirect=True)
def test_an_index_costs_a_position_none_of_its_fraction(backend):
    """JAX has no float64 here, as by default."""
    length = 3_000_001 if backend.name == "cpu" else 300_001
    signal = (np.arange(length) % 2).astype("f4")[None, None]
    jax = require("jax")
    with (jax.experimental if older("jax", "0.8") else jax).enable_x64(False):
        for where in {"flow": np.full_like(signal, 0.1)}, {"matrix": np.array([[1, 0.1]], "f4")}:
            found = call(backend, sp.warp, signal, **where)
            np.testing.assert_allclose(found[..., :-1], abs(signal - 0.1)[..., :-1], atol=1e-7)
        points = np.array([2**24 + 1, 2**24 + 2, 2**30 + 3, -(2**30) - 1], "i4")[None, :, None]
        for mode in ("nearest", "linear"):
            found = call(backend, sp.sample, signal[..., :2], points, mode=mode, border="wrap")
            assert found.ravel().tolist() == [1, 0, 1, 1]


def test_a_projective_matrix_keeps_the_fraction_under_xla():
    """Under jit the matrix is a constant, which XLA may fold into its products."""
    jax, scipy = require("jax"), require("scipy.ndimage")
    signal, index = np.random.default_rng(0).random(50_000, "f4"), np.arange(50_000)
    with sp.backend("reference"):
        warp = jax.jit(lambda x: sp.warp(x, matrix=[[0.987, 0.7], [1e-7, 1.01]]))
        found = warp(signal[None, None])[0, 0]
    expected = scipy.map_coordinates(signal, [(0.987 * index + 0.7) / (1e-7 * index + 1.01)], order=1)
    np.testing.assert_allclose(found, expected, atol=3e-7)


@every_path
def test_a_fill_keeps_all_64_bits(backend):
    """The first pixel is the float64 that is nearest to the fill, and must not be taken for it."""
    for dtype, fill in ("int64", -(2**53) - 1), ("uint64", 2**64 - 2049):
        signal, points = np.array([[[int(float(fill)), 0]]], dtype), np.array([[[0], [1], [-3], [math.nan]]])
        expected = [int(float(fill)), 0, fill, 0]
        for mode in ("nearest", "linear")[: 1 + (dtype == "int64")]:
            assert call(backend, sp.sample, signal, points, mode=mode, fill=fill).ravel().tolist() == expected
    found = call(backend, sp.warp, signal, matrix=[[1, 1]], mode="nearest", fill=np.uint64(fill))
    assert found.dtype == dtype and found.ravel().tolist() == [0, fill]


@pytest.mark.parametrize("backend", ["cpu", "reference"], indirect=True)
@pytest.mark.parametrize("fill", [2**52 + 1, 2**62 + 1, 2**63 - 1])
def test_a_crop_keeps_them_too(fill, backend):
    crop = {
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "roi": (0, 2),
        "extrapolation_value": fill,
    }
    found = call(backend, sp.resize, np.array([[[3, 2**62]]]), sizes=(3,), mode="nearest", **crop)
    assert found.ravel().tolist() == [3, 2**62, fill]


def test_the_gpu_kernel_keeps_the_fraction_too(kernels):
    signal = (np.arange(1500) % 2).astype("f4")[None, None]
    found = call(kernels, sp.warp, signal, np.full_like(signal, 0.1))
    np.testing.assert_allclose(found[..., :-1], abs(signal - 0.1)[..., :-1], atol=1e-7)
    points = np.array([2**24 + 1, 2**40 + 2 - 2**20])[None, :, None]
    assert call(kernels, sp.sample, signal[..., :2], points, border="wrap").ravel().tolist() == [1, 0]


@each_kernel
@pytest.mark.parametrize("mode", ["linear", "cubic", "spline3"])
def test_a_flat_region_stays_exactly_flat(mode, backend):
    rng = np.random.default_rng(0)
    for dtype, channels in ("f4", 1), ("f4", 21), ("f8", 1):
        level = rng.uniform(1, 1000, 1).astype(dtype)[0]
        image = np.full((9, 90), level)
        image[:, 80:] = rng.standard_normal((9, 10))  # the spline's ripples die away before column 40
        points = rng.uniform([-3, -3], [12, 40], (1, 60, 2)).astype(dtype)
        points[:, :32] = points[:, :32] % 5 + 2  # whole vectors of positions that are clear of the border
        for options in ({"border": "clamp"}, {"border": "mirror"}, {"fill": float(level)}):
            found = call(backend, sp.sample, planes_or_pixels(image, channels), points, mode=mode, **options)
            assert (found == level).all(), (dtype, channels, options)


@each_kernel
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("channels", [1, 21])
def test_a_tap_of_weight_zero_does_not_count(mode, channels, backend):
    plane = np.random.default_rng(0).standard_normal((5, 23), "f4")
    plane[2, [4, 11, 12, 17]] = math.nan, math.inf, -math.inf, math.inf
    image = planes_or_pixels(plane, channels)
    np.testing.assert_array_equal(
        call(backend, sp.warp, image, matrix=IDENTITY, mode=mode, fill=math.nan), image
    )

    cos, sin = math.cos(math.pi), math.sin(math.pi)  # the sine is not quite 0
    matrix = [[cos, sin, 4], [-sin, cos, 22]]
    turned = call(backend, sp.warp, image, matrix=matrix, mode=mode, fill=math.nan)
    np.testing.assert_array_equal(turned, image[..., ::-1, ::-1])

    points = np.moveaxis(np.indices(plane.shape, "f4"), 0, -1)[None]
    np.testing.assert_array_equal(call(backend, sp.splat, image, points, size=plane.shape, mode=mode), image)


@each_kernel
def test_a_tap_with_a_weight_counts(backend):
    signal = np.array([[[1, 3, math.inf, 5, -3e38, 3e38, math.nan, 2]]], "f4")
    found = call(backend, sp.warp, signal, matrix=[[1, 0.5]], fill=math.nan).ravel()
    np.testing.assert_array_equal(
        np.delete(found, 4), np.float32([2, math.inf, math.inf, -1.5e38, *[math.nan] * 3])
    )


def test_a_slope_towards_nan_is_nan(torch_backend):
    case = make("sample", batch=1, channels=1, size=(4,))
    case = case.changed(input=np.array([[[1, 3, math.nan, 4]]]), positions=np.array([[[0.0], [1.0]]]))
    found = torch_backend.evaluate(case, grad=np.ones)
    assert_close(found["output"], np.array([[[1.0, 3]]]))
    assert_close(found["positions"], np.array([[[2], [math.nan]]]))


def with_gaps(channels=1):
    """A smooth image, and the same with a frame of NaN, a hole and an infinity."""
    y, x = np.indices((22, 25))
    smooth = 100 + np.sin(y / 4) + np.cos(x / 5)
    image = np.pad(smooth[2:-2, 2:-2], 2, constant_values=math.nan)
    image[9, 8], image[12:14, 15:18] = math.inf, math.nan
    return planes_or_pixels(smooth, channels), planes_or_pixels(image, channels)


@each_kernel
@pytest.mark.parametrize("border", BORDERS)
def test_under_a_spline_a_gap_spoils_only_the_results_whose_taps_reach_it(border, backend):
    ndimage, (smooth, image) = require("scipy.ndimage"), with_gaps()
    options = {"matrix": [[1, 0, 0.3], [0, 1, -0.4]], "mode": "spline3", "border": border}
    found = call(backend, sp.warp, image, **options)
    gaps = 1.0 * ~np.isfinite(image[0, 0])
    reached = ndimage.shift(gaps, (-0.3, 0.4), prefilter=False, mode="nearest") > 0
    np.testing.assert_array_equal(~np.isfinite(found[0, 0]), reached)
    expected = ndimage.shift(
        smooth[0, 0], (-0.3, 0.4), mode="grid-constant" if border == "constant" else "mirror"
    )
    np.testing.assert_allclose(found[0, 0][~reached], expected[~reached], atol=0.02)

    same = call(backend, sp.warp, image, **options | {"matrix": IDENTITY})
    assert np.isfinite(same).sum() > 200 and same[0, 0, 9, 8] == math.inf
    np.testing.assert_allclose(same[np.isfinite(same)], image[np.isfinite(same)], atol=1e-11)
    options["fill"] = 0.7 * (border == "constant")
    flat = call(backend, sp.warp, np.where(np.isfinite(image), 0.7, image), **options)
    assert (flat[0, 0][~reached] == 0.7).all()


@pytest.mark.parametrize(("border", "fill"), [("constant", math.nan), ("clamp", 0), ("wrap", 0)])
def test_derivatives_beside_a_gap_are_those_of_the_values(border, fill, kernels):
    image = with_gaps(2)[1][..., 2:, :-2]  # now two sides have no frame
    case = make(
        "warp", batch=1, channels=2, size=(20, 23), by="affine", mode="spline3", border=border, fill=fill
    )
    case = case.changed(input=image, matrix=np.array([[[1, 0, 0.3], [0, 1, -0.4]]]))
    expected = reference(case, grad=np.ones)
    kept = np.isfinite(widen(expected["output"]))
    found = kernels.evaluate(case, grad=1.0 * kept)
    assert_close(found, reference(case, grad=1.0 * kept))

    x, step = torch.tensor(image), torch.randn(image.shape, dtype=torch.float64)
    with sp.backend(kernels.name):
        warp = lambda x: case.function(x, matrix=torch.tensor(case.arrays["matrix"]), **case.options)[kept]  # noqa: E731
        change, tangent = warp(x + step) - warp(x), torch.func.jvp(warp, (x,), (step,))[1]
    assert_close([tangent, (found["input"] * step).sum()], [change, change.sum()])


@each_kernel
def test_a_nan_value_spoils_only_its_taps_in_a_splat_with_a_spline(backend):
    rng = np.random.default_rng(0)
    values, points = rng.standard_normal((1, 1, 30)), rng.uniform(0, 11, (1, 30, 2))
    values[0, 0, 7], points[0, 7] = 0, (4.5, 6.5)
    expected = call(backend, sp.splat, values, points, size=12, mode="spline3", border="clamp")
    values[0, 0, 7] = expected[0, 0, 3:7, 5:9] = math.nan
    assert_close(call(backend, sp.splat, values, points, size=12, mode="spline3", border="clamp"), expected)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", [1, 3, 11, 70])
def test_a_splat_onto_whole_pixels_keeps_each_gap_to_its_pixel(channels, data_format, kernel_calls):
    """Most vectors of positions are far from the border, and only some tiles and channels have a gap."""
    rng = np.random.default_rng(channels)
    points, values = rng.integers(2, 38, (1, 700, 2)), rng.standard_normal((1, 700, channels))
    values[0, [5, 300, 699], [0, -1, channels // 2]] = math.nan, math.inf, -math.inf
    expected = np.zeros((1, 40, 40, channels))
    np.add.at(expected[0], tuple(points[0].T), values[0])
    if data_format == "NCHW":
        values, expected = (np.moveaxis(array, -1, 1).copy() for array in (values, expected))
    for mode in ("linear", "cubic"):
        assert_close(sp.splat(values, points * 1.0, 40, mode=mode, data_format=data_format), expected)
    assert kernel_calls["cpu.splat.forward"] == 2


def test_a_position_of_zero_over_zero_is_outside(backend):
    case = make("warp", batch=1, channels=2, size=(4, 5), by="projective", fill=7.0)
    case = case.changed(matrix=np.array([[[1, 0, 0], [0, 1, 0], [0, -0.5, 1]]]))
    found = backend.evaluate(case)
    assert (widen(found["output"])[..., 2] == 7).all()
    assert all(np.isfinite(widen(array)).all() for array in found.values())
    assert_close(found, evaluate(case, "numpy"))


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("size", [(50, 50), (7, 37), (3, 5, 50)], ids=str)
def test_grid_sample_has_pytorchs_gradient_at_the_identity(size, padding_mode, torch_backend):
    """Each position is within rounding of a whole pixel, where the slope jumps."""
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT" or torch.cuda.is_available():
        pytest.skip("this compares with PyTorch's vector code for CPUs")
    if torch_backend.name == "cpu" and isa.current().name == "sse2":
        pytest.skip("that code fuses products and sums, which SSE2 cannot")
    dtypes = [torch.float32] if torch_backend.name == "triton" else [torch.float32, torch.float64]
    for dtype, aligned in ((dtype, aligned) for dtype in dtypes for aligned in (False, True)):
        image, theta = torch.rand(1, 1, *size, dtype=dtype), torch.eye(len(size) + 1, dtype=dtype)[None, :-1]
        grid = F.affine_grid(theta, image.shape, align_corners=aligned).requires_grad_()
        with torch_backend.running("grid_sample"):
            ours, theirs = (
                torch.autograd.grad(function(image, grid, "bilinear", padding_mode, aligned).sum(), grid)
                for function in (sp.grid_sample, F.grid_sample)
            )
        assert_close(ours, theirs, 1e-5, where=f"{dtype} {aligned}")


def test_channels_last_needs_its_data_format():
    photo = np.zeros((1, 50, 70, 3), "f4")
    for function, options in (sp.warp, {"matrix": IDENTITY}), (sp.sample, {"positions": np.zeros((1, 4, 2))}):
        with pytest.raises(ValueError, match=r"looks channels-last.*data_format"):
            function(photo, **options)
        with sp.backend("reference"):
            assert function(photo, **options, data_format="NCHW").shape[1] == 50
