"""`subpixel.ndimage` copies neither its input nor its result, whatever their dtypes and layouts."""

import tracemalloc

import numpy as np
import pytest
import torch
from support import programs
from support.peers import require

import subpixel as sp
from subpixel.cpu import memory
from subpixel.ndimage import in_place

RANDOM = np.random.default_rng(0)
VOLUME = RANDOM.integers(-1000, 1000, (90, 100, 110), np.int16)
POINTS = RANDOM.uniform(-2, 100, (3, 500))


@pytest.fixture(autouse=True)
def _two_threads():
    """Each thread has scratch memory of its own."""
    sp.set_num_threads(2)
    yield
    sp.set_num_threads(None)


@pytest.fixture
def scipy():
    return require("scipy.ndimage")


def peak(function, *arguments, **options):
    """The result of a second call, and the most memory that it held."""
    function(*arguments, **options)
    memory.release()
    tracemalloc.start()
    try:
        return function(*arguments, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["plain", "flipped", "fortran", "mapped"])
def test_a_few_points_need_little_memory(form, scipy, tmp_path):
    volume = {"flipped": VOLUME[::-1, :, ::-1], "fortran": np.asfortranarray(VOLUME)}.get(form, VOLUME)
    if form == "mapped":
        VOLUME.astype(">i2").tofile(tmp_path / "volume")
        volume = np.memmap(tmp_path / "volume", ">i2", "r", shape=VOLUME.shape)
    found, held = peak(sp.ndimage.map_coordinates, volume, POINTS, "f4", 1)
    np.testing.assert_allclose(found, scipy.map_coordinates(volume, POINTS, "f4", 1), atol=1e-4)
    assert found.dtype == "f4" and held < VOLUME.nbytes / 8
    points = POINTS.T[None].astype("f4")
    found, held = peak(sp.sample, volume[None, None], points, mode="nearest")
    np.testing.assert_array_equal(
        found, sp.sample(np.array(volume[None, None], "i2"), points, mode="nearest")
    )
    assert held < VOLUME.nbytes / 8


def test_a_tensor_is_neither_converted_nor_copied(scipy, monkeypatch):
    dtypes = []
    programs.watch(lambda program, step: dtypes.append(program.parameters[1].dtype), monkeypatch.setattr)
    output = torch.zeros(500)
    kept = output.clone().requires_grad_() * output
    assert sp.ndimage.map_coordinates(torch.from_numpy(VOLUME), POINTS, output, 1) is output
    np.testing.assert_allclose(output, scipy.map_coordinates(VOLUME, POINTS, "f4", 1), atol=1e-4)
    assert dtypes == [np.int16]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        kept.sum().backward()


def test_a_differentiated_call_converts_only_what_it_reads(scipy, monkeypatch):
    monkeypatch.setattr(in_place, "PIECE", 20_000)
    volume, points, kept = torch.from_numpy(VOLUME), torch.tensor(POINTS, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
        found = sp.ndimage.map_coordinates(volume, points, "f8", 1, cval=0.5)
    assert max(kept) < VOLUME.nbytes / 8
    np.testing.assert_allclose(found.detach(), scipy.map_coordinates(VOLUME, POINTS, "f8", 1, cval=0.5))
    ends = [scipy.map_coordinates(VOLUME, POINTS + step, "f8", 1) for step in (1e-7, -1e-7)]
    slopes = torch.autograd.grad(found.sum(), points)[0].sum(0)
    np.testing.assert_allclose(slopes, (ends[0] - ends[1]) / 2e-7, atol=1e-3)

    zoom = torch.compile(
        lambda x: sp.ndimage.zoom(x, (0.05, 0.05, 1), "f4", 0), backend="eager", fullgraph=True
    )
    np.testing.assert_array_equal(zoom(volume), scipy.zoom(VOLUME, (0.05, 0.05, 1), "f4", 0))


def test_a_traced_call_converts_only_what_it_reads(scipy, monkeypatch, quick_compiler):
    monkeypatch.setattr(in_place, "PIECE", 20_000)
    zoom = require("jax").jit(lambda x: sp.ndimage.zoom(x, 0.06, "f4", 1)).lower(VOLUME).compile()
    np.testing.assert_allclose(zoom(VOLUME), scipy.zoom(VOLUME, 0.06, "f4", 1), atol=1e-3)
    assert zoom.memory_analysis().temp_size_in_bytes < VOLUME.nbytes / 8


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_output_array_is_written_where_it_lies(order, scipy, monkeypatch):
    monkeypatch.setattr(in_place, "PIECE", 20_000)
    volume, output = VOLUME[:45, :50, :55], np.empty(VOLUME.shape, ">f4", order)
    points = np.indices(VOLUME.shape) / 2.1
    for name, argument in ("zoom", 2), ("map_coordinates", points):
        found, held = peak(getattr(sp.ndimage, name), volume, argument, output, 1, "mirror")
        np.testing.assert_allclose(
            found, getattr(scipy, name)(volume, argument, "f4", 1, "mirror"), atol=1e-4
        )
        assert found is output and held < output.nbytes / 8


def test_the_default_zoom_needs_no_more_memory_than_scipys_on_one_thread(scipy):
    sp.set_num_threads(1)
    ours, theirs = (peak(each.zoom, VOLUME[:40], 0.3)[1] for each in (sp.ndimage, scipy))
    assert ours <= theirs + 256_000  # SciPy's buffer for lines, which tracemalloc does not see


def test_a_spline_needs_no_more_memory_than_scipys(scipy):
    (found, ours), (expected, theirs) = (
        peak(each.zoom, VOLUME, 0.3, mode="nearest") for each in (sp.ndimage, scipy)
    )
    np.testing.assert_array_equal(found, expected)
    assert ours <= theirs


@pytest.mark.parametrize("axes", [(0, 1), (0, 2), (1, 2)])
def test_planes_are_filtered_a_few_at_a_time(axes, scipy, monkeypatch):
    monkeypatch.setattr(in_place, "PIECE", 20_000)
    volume = VOLUME[:50, :60].astype("f8")
    found, held = peak(sp.ndimage.rotate, volume, 20, axes, False)
    np.testing.assert_allclose(found, scipy.rotate(volume, 20, axes, False), atol=1e-9)
    assert held < 1.7 * volume.nbytes
