"""`subpixel.ndimage` against SciPy."""

import inspect
import math

import numpy as np
import pytest
import torch
from support.peers import older, require

import subpixel as sp

MODES = ("constant", "grid-constant", "nearest", "mirror", "reflect", "grid-mirror", "wrap", "grid-wrap")
NAMES = ("affine_transform", "map_coordinates", "rotate", "shift", "zoom")
IMAGE = np.random.default_rng(0).standard_normal((7, 9))

OLD_SCIPY = older("scipy", "1.17")  # 1.15 breaks ties on a diagonal otherwise, and clamps in a zoom by 1

pytestmark = pytest.mark.filterwarnings("ignore:It is recommended")


@pytest.fixture
def scipy():
    return require("scipy.ndimage")


@pytest.fixture
def compare(scipy):
    def expected(name, image, *arguments, **options):
        """SciPy's result, except that a position on the border is inside however SciPy rounds it."""
        function = getattr(scipy, name)
        result = function(image, *arguments, **options)
        if options.get("mode", "constant") not in ("constant", "wrap") or not result.size:
            return result
        covered = {"order": 1, "mode": "grid-constant", "cval": 0, "output": float}
        inside = function(np.ones(np.shape(image)), *arguments, **options | covered) > 1 - 1e-12
        return np.where(inside, function(image, *arguments, **options | {"mode": "mirror"}), result)

    def run(name, *arguments, backend="reference", **options):
        if name == "rotate" and options.get("order") == 0 and arguments[1] % 90 == 45 and OLD_SCIPY:
            return
        want = expected(name, *arguments, **options)
        with sp.backend(backend):
            got = getattr(sp.ndimage, name)(*arguments, **options)
        label = f"{name} of {np.shape(arguments[0])} with {arguments[1:]}, {options}"
        assert (got.shape, got.dtype, got.flags.c_contiguous) == (want.shape, want.dtype, True), label
        if want.dtype.kind in "iu":  # where the exact value is a half, rounding errors decide
            exact = expected(name, *arguments, **options | {"output": float})
            np.testing.assert_array_less(
                abs(got - want.astype(float)), 0.5 + (abs(exact % 1 - 0.5) < 1e-9), label
            )
        else:
            narrow = {np.asarray(arguments[0]).dtype.char, want.dtype.char} & {"f", "F"}
            scale = np.nanmax(abs(np.asarray(arguments[0], complex)), initial=1)
            np.testing.assert_allclose(got, want, 0, (2e-5 if narrow else 1e-10) * scale, err_msg=label)

    return run


def draw(seed, name, rank, order, dtype):
    """The arguments of a call. In half of them, many positions are ties or lie on the border."""
    random = np.random.default_rng([seed, rank, order, NAMES.index(name)])

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def numbers(spread, *shape):
        values = spread * random.standard_normal(shape)
        return np.round(2 * values) / 2 if seed // len(MODES) % 2 else values

    mode, prefilter = MODES[seed % len(MODES)], pick(True, True, True, False)
    options = {"order": order, "mode": mode, "prefilter": prefilter, "cval": pick(0, 3)}
    shape = [pick(1, 2, 3, *range(4, 12, 2)) for _ in range(rank)]
    if order > 1 and prefilter and mode in ("reflect", "grid-mirror"):
        shape = random.integers(17, 20, rank)  # SciPy 1.17 errs on shorter axes
    image = (250 * random.random(shape)).astype(dtype)
    image = pick(image, np.asfortranarray(image), image[::-1], np.repeat(image, 2, -1)[..., ::2])
    if name == "map_coordinates":
        arguments = [numbers(pick(3, 40), rank, *pick([30], [2, 3, 2, 4])).astype(pick("f4", "f8", "i4"))]
    elif name == "shift":
        arguments = [pick(numbers(3, rank) * random.integers(2, size=rank), float(numbers(3)))]
    elif name == "zoom":
        arguments = [pick(0.5, 1, 2, [pick(1, 3, random.uniform(0.3, 2)) for _ in range(rank)])]
        options["grid_mode"] = pick(False, True)
    elif name == "rotate":
        axes = random.permutation(rank)[:2] - pick(0, rank)
        arguments = [pick(15 * random.integers(-30, 30), random.uniform(-400, 400)), axes, pick(False, True)]
    else:
        square, offset = numbers(1, rank, rank), numbers(4, rank)
        homogeneous = np.block([[square, offset[:, None]], [np.zeros(rank), 1]])
        matrix = pick(square, homogeneous, homogeneous[:rank], abs(numbers(1, rank)) + 0.5)
        arguments = [matrix, offset, pick(None, tuple(random.integers(1, 9, rank)))]
    return [image, *arguments], options


def test_names_and_signatures(scipy):
    def bare(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert sorted(sp.ndimage.__all__) == sorted([*NAMES, "spline_filter", "spline_filter1d"])
    for name in sp.ndimage.__all__:
        assert bare(getattr(sp.ndimage, name)) == bare(getattr(scipy, name))


@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize("name", NAMES)
def test_the_reference(compare, name, order):
    for seed in range(2 * len(MODES)):
        rank, dtype = seed % 3 + 1 + (name == "rotate"), ("f8", "f8", "f4", "i2", "u1")[seed % 5]
        arguments, options = draw(seed, name, rank, order, dtype)
        compare(name, *arguments, **options)


QUICK = [(2, 0, "f8"), (2, 3, "f8"), (3, 1, "i2")]
OTHERS = [(rank, order, ("f8", "f4")[rank % 2]) for rank in (1, 2, 3) for order in range(6)]


@pytest.mark.parametrize(
    ("rank", "order", "dtype"),
    [*QUICK, *[pytest.param(*variant, marks=pytest.mark.slow) for variant in OTHERS if variant not in QUICK]],
)
def test_the_kernels(compare, kernel_calls, rank, order, dtype):
    for name in NAMES:
        for seed in range(2 * len(MODES) * (rank > 1 or name != "rotate")):
            arguments, options = draw(seed, name, rank, order, dtype)
            compare(name, *arguments, backend="cpu", **options)
    assert kernel_calls["cpu.sample.forward"] + kernel_calls["cpu.warp.forward"] > 3 * len(MODES)


def test_a_large_volume_in_fortran_order(compare):
    volume = np.asfortranarray(np.random.default_rng(0).integers(-999, 999, (70, 5, 64), np.int16))
    compare("shift", volume, (0.5, 1.5, -2.5), order=1, backend="cpu")


def test_right_angles_are_exact():
    for turns in range(-5, 6):
        with sp.backend("cpu"):
            np.testing.assert_array_equal(
                sp.ndimage.rotate(IMAGE, 90 * turns, order=0), np.rot90(IMAGE, turns)
            )


def test_ties_at_every_whole_degree(compare):
    for angle in range(-90, 91):
        compare("rotate", IMAGE[:, :7], angle, order=0, backend="cpu")


@pytest.mark.parametrize("mode", ["reflect", "grid-mirror"])
def test_a_reflected_spline_goes_through_the_pixels_of_a_short_axis(mode):
    image = IMAGE[:2, :3]
    np.testing.assert_allclose(
        sp.ndimage.map_coordinates(image, np.indices((2, 3)), mode=mode), image, atol=1e-13
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_coordinate(mode):
    for backend in ("cpu", "reference"):
        with sp.backend(backend):
            result = sp.ndimage.map_coordinates(IMAGE, [[math.nan, 2], [1, 3]], mode=mode, cval=7)
        np.testing.assert_allclose(
            result, [math.nan if mode in ("nearest", "grid-constant") else 7, IMAGE[2, 3]]
        )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_nan_marks_what_is_outside(compare, backend):
    compare("rotate", IMAGE, 20, cval=math.nan, backend=backend)
    compare("shift", IMAGE, (1.5, 2), order=0, mode="grid-constant", cval=math.nan, backend=backend)


def test_further_axes_that_are_left_alone(compare):
    array = np.random.default_rng(0).standard_normal((2, 5, 3, 6, 4))
    compare("zoom", array, (1, 1.5, 1, 0.7, 1), mode="mirror")
    compare("zoom", array, (2, 1, 1, 2, 2), order=1, mode="nearest", grid_mode=True)
    compare("shift", array, (0, 0.3, -1.2, 2, 0), mode="grid-constant", cval=2)
    compare("rotate", array, 33, (3, 1), prefilter=False)
    matrix = np.eye(5)
    matrix[1, 3], matrix[3, 1] = 0.2, -0.3
    compare("affine_transform", array, matrix, (0, 0.1, 0, 0.2, 0), (2, 4, 3, 7, 4))


@pytest.mark.parametrize(("rank", "result_rank"), [(3, 2), (3, 1), (2, 1), (1, 3), (2, 4)])
def test_a_matrix_between_ranks(compare, rank, result_rank):
    random = np.random.default_rng(0)
    image, matrix = random.standard_normal((6,) * rank), random.random((rank, result_rank))
    compare("affine_transform", image, matrix, 0.3, (4,) * result_rank)


@pytest.mark.parametrize("given", ["f4", "f8", "u1", "i2", "i8", ">f8", "?"])
def test_output_dtypes(compare, given):
    for output in (np.float32, "float64", np.dtype("i1"), np.uint16, int):
        image = (abs(IMAGE) * 80).round().astype(given)
        compare("shift", image, (0.3, 1.4), output=output)
        compare("zoom", image, 1, output=float if image.dtype.kind == "f" or OLD_SCIPY else output)


def test_an_output_array_is_filled_and_returned(scipy):
    output = np.zeros((8, 10), np.float32)[::2]
    assert sp.ndimage.affine_transform(IMAGE, [0.9, 0.8], output=output) is output
    np.testing.assert_allclose(
        output, scipy.affine_transform(IMAGE, np.diag([0.9, 0.8]), 0, (4, 10)), atol=1e-6
    )
    image = IMAGE.copy()
    sp.ndimage.shift(image, 1.5, output=image)
    np.testing.assert_allclose(image, scipy.shift(IMAGE, 1.5), atol=1e-12)
    assert not np.shares_memory(sp.ndimage.zoom(image, 1), image)


def test_complex_numbers(compare):
    image = IMAGE + 1j * IMAGE[::-1]
    compare("rotate", image, 25, cval=1 - 2j)
    compare("shift", image.astype(np.complex64), 0.4, mode="grid-constant", cval=2j)
    compare("map_coordinates", image, [[1.5, 2], [0.3, 20]], output=np.complex64)
    with pytest.warns(UserWarning, match="promoting"):
        assert sp.ndimage.zoom(image, 2, np.float32).dtype == np.complex64


def test_booleans(compare):
    mask = IMAGE > 0
    compare("rotate", mask, 25, order=0)
    compare("shift", mask, 0.5, order=1, cval=True)
    assert sp.ndimage.zoom(np.ones((7, 9), bool), 2.3, mode="mirror").all()


def test_whatever_else_scipy_takes(scipy):
    def ours_and_theirs(name, *arguments, **options):
        ours, theirs = (getattr(each, name)(*arguments, **options) for each in (sp.ndimage, scipy))
        assert (type(ours), ours.dtype) == (type(theirs), theirs.dtype)
        np.testing.assert_allclose(ours, theirs, atol=1e-6)

    matrix, points = np.array([[0.9, 0.1], [-0.2, 1.1]]), np.array([[1.5, 2, 3], [0.25, 4, 7]])
    with pytest.warns(PendingDeprecationWarning):
        ours_and_theirs("affine_transform", np.matrix(IMAGE), np.matrix(matrix), 0.313)
        ours_and_theirs("map_coordinates", IMAGE, np.matrix(points))
    ours_and_theirs(
        "affine_transform", IMAGE, torch.tensor(matrix), torch.tensor([0.5, 0.25]), torch.Size([3, 4])
    )
    ours_and_theirs("map_coordinates", IMAGE, torch.tensor(points))
    ours_and_theirs("map_coordinates", IMAGE, list(torch.tensor(points)))
    ours_and_theirs("shift", IMAGE, torch.tensor([0.5, 1.25]))
    ours_and_theirs("zoom", IMAGE, (True, 2), torch.empty(7, 18))
    ours_and_theirs("zoom", IMAGE, {"y": 2, "x": 1.5}.values(), order=True)
    ours_and_theirs("rotate", IMAGE, 20, {0: "y", 1: "x"}.keys(), output=">f4")
    ours_and_theirs("zoom", IMAGE.astype(">f8"), 1, output=np.dtype(">f4"))
    np.testing.assert_array_equal(
        sp.ndimage.shift(IMAGE, (n / 2 for n in (1, 2))), sp.ndimage.shift(IMAGE, (0.5, 1))
    )


def test_lists_and_empty_arrays(compare):
    compare("shift", [[1.0, 2, 3], [4, 5, 7]], [0.5, True])
    compare("zoom", IMAGE, np.float32(1.5))
    compare("zoom", IMAGE, (0, 2))
    compare("shift", np.zeros((0, 3)), 1)
    compare("map_coordinates", IMAGE, np.zeros((2, 0, 3)))
    compare("rotate", np.zeros((4, 5, 0)), 30)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_grid_mode_warns_of_the_older_modes(mode):
    with pytest.warns(UserWarning, match=f"mode = grid-{mode} instead of {mode}") as caught:
        sp.ndimage.zoom(IMAGE, 2, mode=mode, grid_mode=True)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "arguments", "options", "complaint"),
    [
        ("shift", (IMAGE, 1), {"order": 6}, "order must be from 0 to 5"),
        ("shift", (IMAGE, 1), {"mode": "clamp"}, "mode must be one of"),
        ("shift", (IMAGE, 1), {"cval": 1j}, "cval must be a real number"),
        ("shift", (IMAGE, 1), {"output": np.zeros(3)}, "output has shape"),
        ("shift", (IMAGE, 1), {"output": np.broadcast_to(0.0, (7, 9))}, "output is read-only"),
        ("shift", (IMAGE, 1), {"output": "colour"}, "output must be a dtype"),
        ("shift", (IMAGE, 1), {"output": str}, "output must hold numbers"),
        ("shift", (IMAGE * 1j, 1), {"output": IMAGE.copy()}, "output must be complex"),
        ("shift", (IMAGE, (1, 2, 3)), {}, "shift must be a number or 2"),
        ("shift", (IMAGE, "1"), {}, "shift must hold real numbers"),
        ("shift", (3.0, 1), {}, "input must have at least one axis"),
        ("shift", (["a"], 1), {}, "input must hold numbers"),
        ("shift", (np.ma.masked_less(IMAGE, 0), 1), {}, "input is a masked array"),
        ("affine_transform", (np.ones((2,) * 4), np.ones((4, 4))), {}, "at most 3"),
        ("affine_transform", (np.ones((2,) * 4), np.eye(4)[[0, 1, 3, 2]]), {"prefilter": False}, "at most 3"),
        ("zoom", (IMAGE, -1), {}, "zoom"),
        ("zoom", (IMAGE, 1e10), {}, "zoom"),
        ("zoom", (IMAGE, 1e308), {}, "zoom"),
        ("zoom", (IMAGE, math.nan), {}, "zoom must be finite"),
        ("rotate", (IMAGE[0], 1), {}, "at least 2 axes"),
        ("rotate", (IMAGE, math.inf), {}, "angle must be finite"),
        ("rotate", (IMAGE, (1, 2)), {}, "angle must be a number"),
        *[
            ("rotate", (IMAGE, 1, axes), {}, "axes must be")
            for axes in (0, (0, 2), (1, -1), (0, 0.5), (0, 1, 1))
        ],
        ("map_coordinates", (IMAGE, [1, 2]), {}, "coordinates has shape"),
        ("map_coordinates", (IMAGE, np.ones((3, 4))), {}, "coordinates has shape"),
        ("map_coordinates", (IMAGE, [[1], [2, 3]]), {}, "coordinates must be an array"),
        ("map_coordinates", (IMAGE, [[1j], [2]]), {}, "coordinates must hold real"),
        ("map_coordinates", (np.ones((2,) * 4), np.ones((4, 1))), {}, "at most 3"),
        ("map_coordinates", (np.ones((0, 2)), np.ones((2, 1))), {}, "input must have 1 to"),
        ("affine_transform", (IMAGE, 2), {}, "matrix must be a vector or a matrix"),
        ("affine_transform", (IMAGE, np.ones((3, 2))), {}, "matrix has shape"),
        ("affine_transform", (IMAGE, np.ones((2, 2, 2))), {}, "matrix must be a number"),
        ("affine_transform", (IMAGE, [[1, 0], [1]]), {}, "matrix must have rows"),
        ("affine_transform", (IMAGE, np.ones((3, 3))), {}, "matrix must have the last row"),
        ("affine_transform", (IMAGE, np.eye(2), 0, (3, -1)), {}, "output_shape"),
        ("affine_transform", (IMAGE, np.ones((2, 4)), 0, (10**4,) * 4), {}, "output_shape"),
        ("affine_transform", (IMAGE, [1, 2], 0, (3,)), {}, "output_shape"),
    ],
)
def test_bad_calls_name_the_argument(name, arguments, options, complaint):
    with pytest.raises(RuntimeError, match=complaint) as caught:  # which is what SciPy mostly raises
        getattr(sp.ndimage, name)(*arguments, **options)
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, TypeError)


def test_it_needs_neither_a_framework_nor_scipy(python):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "scipy"]))
import subpixel as sp
assert "subpixel.ndimage" not in sys.modules
print(sp.ndimage.rotate([[1.0, 2], [3, 4]], 90).round(9).tolist())
"""
    assert python("-c", script).stdout.strip() == "[[2.0, 4.0], [1.0, 3.0]]"


def test_the_benchmark_compares_every_function_and_order(scipy):
    from subpixel.bench import ndimage
    from subpixel.bench.race import Pace

    with sp.backend("reference"):
        rows = list(ndimage.measure(Pace(rounds=1, turn=0, budget=0, fewest=1), side=4))
    assert [(set(row.seconds), row.left_out) for row in rows] == [({"scipy", "subpixel"}, {})] * 10
