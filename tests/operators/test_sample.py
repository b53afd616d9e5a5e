"""The sampler against SciPy, PyTorch and OpenCV, and its own promises."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import oracles
from support.cases import each, make
from support.evaluation import assert_close, assert_identical, convert, evaluate, incoming, reference, widen
from support.peers import require

import subpixel as sp
from subpixel.core.taps import BORDERS, MODES, TAPS
from subpixel.cpu import native
from subpixel.ops.sample import cpu
from subpixel.ops.sample.cpu import plan
from subpixel.ops.sample.samples import KERNELS

SCIPY = dict(zip(BORDERS, ("grid-constant", "nearest", "mirror", "reflect", "grid-wrap"), strict=True))
# Each pair is a kernel to compile. Every mode is quick to try on a signal.
RANKS_AND_MODES = [
    pytest.param(rank, mode, marks=() if rank == 1 or (rank, mode) in KERNELS else pytest.mark.slow)
    for rank, mode in itertools.product((1, 2, 3), MODES)
    if mode != "cubic"
]
on_kernels = pytest.mark.parametrize("backend", ["cpu-numpy", "reference", "triton"], indirect=True)


def with_positions(case, positions):
    return case.changed(positions=np.asarray(positions, float))


@on_kernels
@pytest.mark.parametrize(("rank", "mode"), RANKS_AND_MODES)
def test_sample_matches_scipy(rank, mode, backend):
    """Axes are long enough for SciPy's prefilter, which is inexact on short ones under ``reflect``."""
    rng, ndimage = np.random.default_rng(rank), require("scipy.ndimage")
    for border in BORDERS:
        fill = 1.5 * (border == "constant")
        case = make(
            "sample", batch=1, channels=1, size=(19, 18, 20)[:rank], mode=mode, border=border, fill=fill
        )
        points = np.concatenate(
            [rng.uniform(low, high, (40, rank)) for low, high in ((4, 13), (-3, 22), (-60, 70))]
        )
        image = case.arrays["input"][0, 0]
        expected = ndimage.map_coordinates(image, points.T, None, TAPS[mode] - 1, SCIPY[border], fill)
        assert_close(backend.forward(with_positions(case, points[None]))[0, 0], expected, 1e-10, where=border)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("border", BORDERS)
def test_warp_matches_opencv(mode, border):
    """OpenCV may round positions to 32nds, so these are 32nds, and no ties."""
    cv2, rng = require("cv2"), np.random.default_rng(0)
    names = dict(zip(BORDERS, ("CONSTANT", "REPLICATE", "REFLECT_101", "REFLECT", "WRAP"), strict=True))
    flag, edge = (
        getattr(cv2, f"INTER_{mode.upper()}"),
        {"borderMode": getattr(cv2, f"BORDER_{names[border]}")},
    )
    image, options = rng.uniform(0, 255, (21, 34, 3)).astype("f4"), {"mode": mode, "border": border}
    flow = np.float32(2 * rng.integers(-99, 99, (21, 34, 2)) + 1) / 32
    y, x = np.moveaxis(flow, -1, 0) + np.indices((21, 34), "f4")
    matrix = np.array([[0.75, -0.5, 3.125], [0.25, 1.25, -6.875]])
    for image in (image, image.astype("u1"))[: 1 + (mode == "linear")]:  # noqa: B020
        expected = [
            cv2.remap(image, x, y, flag, **edge),
            cv2.warpAffine(
                image, matrix[::-1, [1, 0, 2]], (40, 17), flags=flag | cv2.WARP_INVERSE_MAP, **edge
            ),
        ]
        actual = [
            sp.warp(image[None], flow[None], data_format="NHWC", **options)[0],
            sp.warp(image[None], matrix=matrix.astype("f4"), size=(17, 40), data_format="NHWC", **options)[0],
        ]
        for ours, theirs in zip(actual, expected, strict=True):
            assert ours.dtype == image.dtype
            np.testing.assert_allclose(widen(ours), theirs, 0, 1 if image.dtype == "u1" else 1e-3)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample_takes_pytorchs_side_of_every_tie_and_kink(mode, padding_mode, torch_backend):
    steps = np.arange(-20, 21) / 8
    grid = np.stack(np.meshgrid(steps, steps[::3]), -1)[None]
    for size, aligned in ((4, 8), False), ((5, 9), True), ((1, 2), False), ((2, 1), True):
        options = {"mode": mode, "padding_mode": padding_mode, "align_corners": aligned}
        case = make("grid_sample", batch=1, channels=2, size=size, **options).changed(grid=grid)
        assert_close(
            torch_backend.evaluate(case), evaluate(case, function=oracles.grid_sample), where=str(size)
        )


@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
@pytest.mark.parametrize(("channels", "layout"), [(1, "NCHW"), (7, "NCHW"), (3, "last"), (21, "last")])
def test_nearest_pixels_are_read_and_added_to_directly(padding_mode, channels, layout, monkeypatch):
    direct, load = set(), native.kernel
    monkeypatch.setattr(
        native, "kernel", lambda *k: direct.add(getattr(k[2], "unweighted", None)) or load(*k)
    )
    monkeypatch.setattr("subpixel.cpu.views._GRAIN", 1)
    generator = torch.Generator().manual_seed(channels)
    x = torch.randn(1, channels, 17, 33, generator=generator)
    x = (x if layout == "NCHW" else x.contiguous(memory_format=torch.channels_last)).requires_grad_()
    grid = torch.randint(-80, 81, (1, 29, 31, 2), generator=generator) / 64  # many are ties
    results = [f(x, grid, "nearest", padding_mode, True) for f in (sp.grid_sample, F.grid_sample)]
    grad = torch.randint(-9, 10, results[0].shape, generator=generator).float()
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, x, grad)) for y in results], rtol=0, atol=0)
    assert direct - {None} == {True}


def test_a_bicubic_volume_is_bicubic_in_each_plane():
    case = make("grid_sample", size=(4, 5, 6), mode="bicubic", align_corners=True).to("torch")
    volume, grid = case.arrays.values()
    grid[..., 2] = -1 / 3
    expected = F.grid_sample(volume[:, :, 1], grid[..., :2].flatten(1, 2), "bicubic", align_corners=True)
    assert_close(case.run().flatten(2, 3), expected)


@on_kernels
@pytest.mark.parametrize("mode", ["linear", "spline3"])
@pytest.mark.parametrize("border", BORDERS)
def test_splat_is_the_transpose_of_sample(mode, border, backend):
    case = make("splat", to=(4, 3), mode=mode, border=border)
    (values, positions), image = case.arrays.values(), incoming((2, 4, 4, 3))
    with sp.backend("reference"):
        samples = sp.sample(image, positions, mode=mode, border=border)
    assert_close((backend.forward(case) * image).sum((2, 3)), (samples * values).sum((2, 3)))


@pytest.mark.parametrize("by", ["flow", "affine", "projective"])
@pytest.mark.parametrize("size", [(9,), (5, 6), (3, 4, 5)], ids=len)
def test_warp_is_sample_at_the_positions_that_it_describes(size, by, kernels):
    def by_definition(input, size, flow=None, matrix=None, **options):
        index = convert(np.indices(size))
        if matrix is not None:
            sums = torch.einsum("nij,j...->ni...", matrix, torch.cat([index, torch.ones_like(index[:1])]))
        positions = index + flow if by == "flow" else sums if by == "affine" else sums[:, :-1] / sums[:, -1:]
        return sp.sample(input, positions.movedim(1, -1), **options)

    for items in (2, 1):
        case = make("warp", size=size, to=[n + 2 for n in size], by=by, items=items, fill=0.5)
        assert_close(kernels.evaluate(case), reference(case, function=by_definition))


@pytest.mark.parametrize("channels", [2, 3, 7, 11])
@pytest.mark.parametrize("spread", [0, 30], ids=["smooth", "scattered"])
def test_how_the_positions_lie_chooses_the_plan_and_changes_no_value(spread, channels, monkeypatch):
    plans, plan = set(), cpu.add_launches
    monkeypatch.setattr(cpu, "_LOOKED_AT", 0)
    monkeypatch.setattr(cpu, "add_launches", lambda *task: plans.add(task[1].neighbours) or plan(*task))
    case = make("warp", channels=channels, size=(37, 53), border="mirror")
    noise = np.random.default_rng(0).integers(-spread, spread + 1, case.arrays["flow"].shape)
    case = case.changed(flow=case.arrays["flow"] % 1 + noise)
    assert_close(evaluate(case, "numpy"), reference(case))
    assert plans == {spread == 0}


def test_every_form_of_a_matrix_and_a_flow():
    case = make("warp", by="affine", items=1)
    expected, (image, matrix) = reference(case), case.arrays.values()
    output, pullback = sp.vjp(sp.warp, image, matrix=matrix[0])
    assert_close(pullback(incoming(output.shape))["matrix"], expected["matrix"][0])
    output, pullback = sp.vjp(sp.warp, image, matrix=matrix[0].tolist())
    assert_close(
        {"output": output, **pullback(incoming(output.shape))}, {n: expected[n] for n in ("output", "input")}
    )

    case = make("warp")
    expected, (image, flow) = reference(case), case.arrays.values()
    output, pullback = sp.vjp(sp.warp, np.moveaxis(image, 1, -1), flow, data_format="NHWC")
    assert_close(pullback(np.moveaxis(incoming(image.shape), 1, -1))["flow"], expected["flow"])


@pytest.mark.parametrize("operator", ["sample", "splat", "warp"])
@pytest.mark.parametrize(("batch", "items"), [(1, 3), (3, 1)])
def test_a_batch_of_one_is_shared(operator, batch, items, backend):
    def repeated(**arguments):
        arrays = {name: arguments[name].expand(3, *x.shape[1:]) for name, x in case.arrays.items()}
        return case.function(**arguments | arrays)

    case = make(operator, batch=batch, items=items, channels=9)
    assert_close(backend.evaluate(case), reference(case, function=repeated))


@on_kernels
@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "spline3"])
def test_wild_positions(mode, border, backend):
    far = [1e9, -3e11, 2.0**63, 1e30, -3e38]
    fill = 7.0 * (border == "constant")
    case = make("sample", batch=1, channels=1, mode=mode, border=border, fill=fill)
    points = [[2, 3], [np.nan, 3], [2, np.nan], *[[2, x] for x in far], [np.inf, 3], [2, -np.inf]]
    for dtype in ("float32", "float64"):
        found, image = (
            backend.forward(with_positions(case, [points]), dtype)[0, 0],
            case.arrays["input"][0, 0],
        )
        assert_close(found[:3], [image[2, 3], np.nan, np.nan] * np.ones(3), 1e-5)
        allowed = [fill] if border == "constant" else image.ravel()
        assert (np.abs(found[3:, None] - allowed).min(1) < 1e-5).all(), found


def test_nearest_rounds_a_half_up(backend):
    case = make("sample", batch=1, channels=1, size=(4,), mode="nearest", fill=-1.0)
    case = with_positions(
        case.changed(input=np.arange(4.0)[None, None]), [[[-0.51], [-0.5], [0.5], [1.5], [3.5]]]
    )
    assert_identical(backend.forward(case)[0, 0], np.array([-1.0, 0, 1, 2, -1]))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64"])
def test_integers_are_rounded_and_clipped(dtype, torch_backend):
    limits = np.iinfo("int32" if dtype == "int64" else dtype)
    image = np.random.default_rng(0).choice([limits.min, limits.max, 3, 100], (1, 2, 30)).astype(dtype)
    points = np.linspace(-3, 32, 281)[None, :, None]
    with sp.backend("reference"):
        exact = sp.sample(image.astype(float), points, mode="cubic", fill=9)
    with torch_backend.running("sample", ["forward"]):
        found = sp.sample(torch.from_numpy(image), torch.from_numpy(points), mode="cubic", fill=9).numpy()
    assert found.dtype == dtype and exact.max() > limits.max
    assert np.abs(found - exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).max() <= 0.51


def test_planes_of_bytes_are_interleaved_first_and_give_the_same_bytes(threads):
    threads(3)
    rng = np.random.default_rng(0)
    image, flow = rng.integers(256, size=(2, 3, 263, 251), dtype="u1"), rng.normal(0, 2, (1, 2, 263, 251))
    found = sp.warp(image, flow := np.float32(np.round(4 * flow) / 4))
    assert any(key[0].endswith(":interleave") for key in native._loaded)
    with sp.backend("reference"):
        np.testing.assert_array_equal(found, sp.warp(image, flow))


@pytest.mark.parametrize("channels", [2, 3])
def test_few_planes_are_interleaved_for_scattered_positions(channels, threads, monkeypatch):
    threads(3)
    rng, copies, interleaved = np.random.default_rng(0), [], plan.Planner.interleaved
    monkeypatch.setattr(plan.Planner, "interleaved", lambda *given: copies.append(1) or interleaved(*given))
    image = rng.standard_normal((2, channels, 263, 251), "f4")
    flow = np.float32(rng.integers(-400, 400, (2, 2, 263, 251)) / 4)
    found = sp.warp(image, flow)
    assert copies
    with sp.backend("reference"):
        assert_close(found, sp.warp(image, flow), 1e-6)


@each({name: make(name, batch=1, channels=1, size=(2, 3000)) for name in ("sample", "warp")})
def test_positions_are_never_narrowed(case, backend):
    """Past 256, bfloat16 holds not even every whole number."""
    case = case.changed(input=incoming((1, 1, 2, 3000)))
    dtypes = {name: "float32" if name == "positions" else "bfloat16" for name in case.arrays}
    case = case.changed(**{name: widen(convert(x, "numpy", dtypes[name])) for name, x in case.arrays.items()})
    assert_close(backend.evaluate(case, dtypes), reference(case), 2**-7)
