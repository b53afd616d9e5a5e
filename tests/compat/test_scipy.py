"""``scipy.ndimage`` under the patch. A forced CPU backend sends even these small calls to subpixel."""

import contextlib
import inspect
import pickle
import warnings

import numpy as np
import pytest
import torch
from support.modules import patched
from support.peers import needs, require

import subpixel
from subpixel.compat.operators import scipy_jobs, scipy_results, warm_up

ndimage = require("scipy.ndimage")
zoom = ndimage.zoom  # taken before any patch
NAMES = ("zoom", "shift", "rotate", "affine_transform", "map_coordinates", "spline_filter", "spline_filter1d")
IMAGE = np.random.default_rng(0).random((50, 52))


def served():
    return {row.name.rpartition(".")[2]: row.calls for row in subpixel.patch_report().replaced if row.calls}


def reasons():
    return [row.why for row in subpixel.patch_report().left if row.name.startswith("scipy")]


@contextlib.contextmanager
def forced():
    with patched(), subpixel.backend("cpu"):
        yield


@pytest.fixture(params=[patched, forced], ids=["small", "large"])
def either(request):
    return request.param


def outcome(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = type(error), str(error)
    return result, [(each.category, str(each.message), each.filename, each.lineno) for each in caught]


def assert_as_before(call, context, atol=1e-11):
    expected, warned = outcome(call)
    with context():
        result, warns = outcome(call)
    assert type(result) is type(expected) and warns == warned
    if isinstance(expected, tuple):
        assert result == expected
    else:
        assert (result.dtype, result.strides) == (expected.dtype, expected.strides)
        np.testing.assert_allclose(result, expected, rtol=0, atol=atol)


CALLS = {
    "zoom": lambda x, **options: zoom(x, 1.5, **options),
    "shift": lambda x, **options: ndimage.shift(x, (0.5, -1.3), **options),
    "rotate": lambda x, **options: ndimage.rotate(np.stack([x, x[::-1]], 1), 21, (2, 0), **options),
    "affine_transform": lambda x, **options: ndimage.affine_transform(
        x, [[0.5, 0.1], [-0.25, 0.7]], (0.25, 0.31), **options
    ),
    "map_coordinates": lambda x, **options: ndimage.map_coordinates(x, np.indices((40, 9)) * 0.7, **options),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("dtype", "order"),
    [
        ("f8", 3),
        ("u1", 1),
        *[pytest.param(*each, marks=pytest.mark.slow) for each in (("i2", 3), ("i4", 0), ("f8", 5))],
    ],
)
def test_values_and_integer_halves_are_scipys(name, dtype, order, monkeypatch, kernel_calls):
    monkeypatch.setattr(scipy_results, "_SLAB", 200)
    image = (IMAGE * 4).astype(dtype)
    for mode in ("nearest", "mirror", "grid-constant"):
        assert_as_before(lambda: CALLS[name](image, order=order, mode=mode), forced)  # noqa: B023
        assert served() == {name: 1}
    assert kernel_calls


def test_float32_is_rounded_once():
    mask = (IMAGE > 0.5).astype("f4")
    with forced():
        assert np.array_equal(ndimage.rotate(mask, 90).astype("u1"), np.rot90(mask))
    assert served() == {"rotate": 1}


@pytest.mark.parametrize("name", ["spline_filter", "spline_filter1d"])
def test_filters(name):
    assert_as_before(lambda: getattr(ndimage, name)(IMAGE, mode="reflect"), forced)
    assert set(served()) == {name}
    assert_as_before(lambda: getattr(ndimage, name)(IMAGE, output="f4"), forced, 1e-6)
    assert set(served()) == {name}
    for image, options in [(IMAGE * 99, {"output": int}), (np.where(IMAGE > 0.99, np.nan, IMAGE), {})]:
        assert_as_before(lambda: getattr(ndimage, name)(image, **options), forced, 0)  # noqa: B023
        assert not served()


def _into_itself():
    image = IMAGE.copy()
    return ndimage.shift(image, 1, image, order=1)


def _into_a_view():
    buffer = np.zeros((150, 78))
    assert zoom(IMAGE, 1.5, view := buffer[::2]) is view
    return buffer


ODD = {
    "tensor": lambda: zoom(torch.from_numpy(IMAGE), 2),
    "tensor with a gradient": lambda: zoom(torch.ones(3, 3, requires_grad=True), 2),
    "Dask array": lambda: zoom(require("dask.array").from_array(IMAGE, 20), 2),
    "JAX array": lambda: zoom(require("jax.numpy").arange(12).reshape(3, 4), 2, float),
    "masked array": lambda: zoom(np.ma.masked_less(IMAGE, 0.5), 2),
    "subclass": lambda: zoom(IMAGE.view(np.recarray), 2),
    "swapped bytes": lambda: zoom(IMAGE.astype(">f8"), 2),
    "view as output": _into_a_view,
    "input as output": _into_itself,
    "read-only output": lambda: ndimage.shift(IMAGE, 1, np.broadcast_to(0.0, IMAGE.shape)),
    "wrong output": lambda: zoom(IMAGE, 2, np.empty(3)),
    "float16": lambda: zoom(IMAGE.astype("f2"), 2),
    "float16 output": lambda: zoom(IMAGE, 2, "f2", order=1),
    "float16 coordinates": lambda: ndimage.map_coordinates(IMAGE, np.ones((2, 3), "f2")),
    "text": lambda: zoom(np.array(["a", "b"]), 2),
    "empty": lambda: zoom(IMAGE[:0], 2, mode="nearest"),
    "wrong mode": lambda: ndimage.rotate(np.ones((3, 3, 3)), 2, mode="edge"),
    "planes": lambda: ndimage.rotate(IMAGE.reshape(5, 10, 4, 13), np.float32(20), (3, 1), order=1),
    "planes of float16": lambda: ndimage.rotate(np.ones((3, 3, 3), "f2"), 20, order=1),
    "one axis twice": lambda: ndimage.rotate(np.ones((3, 3, 3)), 2, (1, 1)),
    "float order": lambda: zoom(IMAGE, 2, order=1.0),
    "no cval": lambda: zoom(IMAGE, 2, cval=None),
    "complex cval": lambda: zoom(IMAGE, 2, cval=1j),
    "warning": lambda: zoom(IMAGE, 2, grid_mode=True),
    "complex": lambda: zoom(IMAGE * (1 + 2j), 2, float, mode="nearest", grid_mode=True),
    "boolean": lambda: zoom(IMAGE > 0.2, 1.7, order=1),
    "boolean of numbers": lambda: zoom(np.full((3, 3), 256), 2, bool, 0).view("u1"),
    "short reflection": lambda: zoom(IMAGE[:3], 2, mode="reflect"),
    "cval that wraps": lambda: ndimage.shift((IMAGE * 99).astype("u1"), 2.5, float, 3, "grid-constant", -20),
    "0 in a diagonal": lambda: ndimage.affine_transform(IMAGE, [1, 0], 1),
    "four axes": lambda: ndimage.map_coordinates(IMAGE.reshape(5, 10, 4, 13), np.full((4, 2), 1.5)),
    "more axes in the result": lambda: ndimage.affine_transform(IMAGE[0], [[0.5, 0.25, 1]], 0, (3, 4, 5)),
}


@pytest.mark.parametrize("name", ODD)
def test_types_warnings_and_errors_are_scipys(name, either):
    outcome(ODD[name])  # imports may warn
    assert_as_before(ODD[name], either)


@pytest.mark.filterwarnings("ignore:The behavior of affine_transform")  # of older releases
def test_the_last_row_is_inside(either):
    ramp = np.arange(1.0, 9.0)[:, None] * np.ones(4)
    with either():
        for length in range(2, 60):
            for mode in ("constant", "wrap"):
                assert zoom(ramp, (length / 8, 1), order=1, mode=mode)[-1, 0] == pytest.approx(8)
        for matrix in ([0.14, 1], np.diag([0.14, 1])):  # 50 × 0.14 rounds to more than 7
            assert ndimage.affine_transform(ramp, matrix, 0, (51, 4), order=1)[-1, 0] == pytest.approx(8)
        assert ndimage.shift(ramp, (0.1 + 0.2 - 0.3, 0), order=1)[0, 0] == pytest.approx(1)


def test_a_nan_spoils_only_what_it_has_a_weight_in(either):
    image = IMAGE[:20, :20].copy()
    image[10, 10] = np.nan
    with either():
        assert np.isnan(ndimage.shift(image, 0.5)).sum() == 16
        assert np.isnan(ndimage.shift(image, 1, order=1)).sum() == 1
        assert np.isnan(ndimage.shift(image, 1, order=1, cval=np.nan)).sum() == 1 + 39
        assert np.isnan(ndimage.rotate(np.stack([image] * 3, 2), 90, order=1)).sum() == 3
        assert not np.isnan(ndimage.shift(IMAGE, 0, order=1, mode="grid-constant", cval=np.nan)).any()
        assert np.isnan(ndimage.map_coordinates(image, [[9, 9.5], [9.5, 9.5]], order=1)).tolist() == [0, 1]


def test_long_integers_are_copied(either):
    with either():
        for value in (2**53 + 1, -(2**60) - 1):
            assert ndimage.shift(np.full((2, 2), value), 0, order=0).tolist() == [[value] * 2] * 2


def test_a_nan_that_is_right_costs_no_second_run():
    image = np.where(IMAGE > 0.5, np.nan, IMAGE)
    with patched():
        assert np.isnan(ndimage.map_coordinates(image, IMAGE[:2] * 40, order=1)).any()
        assert np.isnan(ndimage.rotate(IMAGE[:9, :9], 20, order=1, cval=np.nan)).any()
    assert not served() and reasons() == [scipy_jobs.SMALL] * 2


def test_scipy_keeps_calls_until_they_repay_compiling_and_later_only_loading(monkeypatch, tmp_path):
    with forced():
        zoom(IMAGE, 8)
    monkeypatch.setenv("SUBPIXEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("subpixel.cpu.cache.CARRIED", tmp_path / "absent")
    monkeypatch.setattr(scipy_jobs.Job, "seconds", lambda *_: 0.1)
    monkeypatch.setattr(warm_up, "COMPILING", 0.45)
    for kept in (4, 1):
        monkeypatch.setattr(scipy_jobs, "_warm_up", warm_up.WarmUp())
        with patched():
            for _ in range(6):
                zoom(IMAGE, 8)
        assert served() == {"zoom": 6 - kept} and "too little work so far" in reasons()[0]


def test_the_functions_stay_the_same_objects_and_unpatch_restores_them():
    def facts():
        functions = [getattr(ndimage, name) for name in NAMES]
        return [(each, pickle.dumps(each), inspect.signature(each), each.__doc__) for each in functions]

    before, codes = facts(), [getattr(ndimage, name).__code__ for name in NAMES]
    with patched():
        assert facts() == before and "zoom_shift" in inspect.getsource(zoom)
    assert [getattr(ndimage, name).__code__ for name in NAMES] == codes


def test_a_scipy_whose_kernel_takes_other_arguments_is_left_alone(monkeypatch):
    names = inspect.unwrap(zoom).__globals__
    source = (
        "def shift(x, by, mode): return _nd_image.zoom_shift(x) if len(x) < 0 or _nd_image != REAL else x"
    )
    monkeypatch.setitem(names, "REAL", names["_nd_image"])
    monkeypatch.setitem(names, "shift", None)
    exec(source, names)
    with patched():
        assert names["shift"](IMAGE, 1, "nearest") is IMAGE
    assert reasons() == ["its code is not the one that subpixel knows"]


LIGHT = """
import sys, subpixel
subpixel.patch()
assert not {"numpy", "scipy", "torch", "llvmlite"} & set(sys.modules)
import numpy as np
from scipy.ndimage import zoom
zoom(np.ones((200, 200)), 2)
assert not {"subpixel.ndimage", "llvmlite"} & set(sys.modules)
with subpixel.backend("cpu"):
    zoom(np.ones((200, 200)), 2)
assert subpixel.patch_report().replaced[0].calls == 1 and "torch" not in sys.modules
"""


def test_a_short_script_loads_nothing_and_none_needs_pytorch(python):
    python("-c", LIGHT)


ARRAY_API = """
import subpixel, torch, scipy.ndimage
image = torch.rand(9, 9, dtype=torch.float64)
expected = scipy.ndimage.zoom(image, 2)
subpixel.patch()
with subpixel.backend("cpu"):
    torch.testing.assert_close(scipy.ndimage.zoom(image, 2), expected)
assert subpixel.patch_report().replaced[0].calls == 1
"""


@pytest.mark.slow
@needs("scipy", "1.17")
def test_scipys_array_api_mode_still_returns_tensors(python):
    python("-c", ARRAY_API, SCIPY_ARRAY_API="1")


SUITE = """
import contextlib, sys, pytest, subpixel

subpixel.patch()
files = [f"scipy.ndimage.tests.test_{name}" for name in ("interpolation", "splines", "datatypes")]
with subpixel.backend("cpu") if sys.argv[1] == "large" else contextlib.nullcontext():
    status = pytest.main(["-q", "-p", "no:cacheprovider", "-k", sys.argv[2], "--pyargs", *files])
report = subpixel.patch_report()
rows = report.replaced if sys.argv[1] == "large" else report.left
assert len({row.name for row in rows if row.calls}) == 7, report
assert sum(row.calls for row in rows) > int(sys.argv[3]), report
sys.exit(status)
"""


@needs("scipy", "1.17")
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(("large", "(3] or [3-) and not (int8 or int16 or int32 or int64)", "60"), id="cubic"),
        *[pytest.param((size, "", "700"), id=size, marks=pytest.mark.slow) for size in ("small", "large")],
    ],
)
def test_scipys_own_tests_pass(arguments, python):
    python("-c", SUITE, *arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_a_middling_call_is_served_once_its_shapes_repeat(monkeypatch):
    scipy_jobs._repeats.clear()
    monkeypatch.setattr(scipy_jobs, "_warm_up", warm_up.WarmUp())
    with patched():
        with subpixel.backend("cpu"):
            zoom(IMAGE, 2)
        for extra in range(12):
            zoom(IMAGE, 3 + extra / 50)
        assert served() == {"zoom": 1}
        for _ in range(scipy_jobs.REPEATS + 3):
            zoom(IMAGE, 2.9)
    assert served() == {"zoom": 4}
