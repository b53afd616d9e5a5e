"""On a Dask array the result is lazy, and is that of the whole array."""

import functools
import os
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.ndimage
from support.peers import require

from subpixel import ndimage as nd

dask, da = require("dask"), require("dask.array")
MODES = ["constant", "grid-constant", "nearest", "mirror", "reflect", "grid-mirror", "wrap", "grid-wrap"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _on_this_thread():
    with dask.config.set(scheduler="synchronous"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "It is recommended to use mode")
        yield


def noise(*shape):
    return np.random.default_rng(0).uniform(-1000, 1000, shape)


def assert_as_whole(name, image, chunks, *arguments, peer=nd, tolerance=1e-6, **options):
    lazy = getattr(nd, name)(da.from_array(image, chunks), *arguments, **options)
    wanted = getattr(peer, name)(image, *arguments, **options)
    assert isinstance(lazy, da.Array) and (lazy.shape, lazy.dtype) == (wanted.shape, wanted.dtype)
    found = lazy.compute()
    assert found.dtype == wanted.dtype
    if tolerance and options.get("order") != 0:
        np.testing.assert_allclose(found, wanted, 0, tolerance)
    else:
        np.testing.assert_array_equal(found, wanted)
    return lazy


def watched(image, chunks):
    """A Dask array, and the list of the chunks that have been read from it."""
    reads = []

    def read(chunk, block_id=None):
        reads.append(block_id)
        return chunk

    return da.from_array(image, chunks).map_blocks(read, meta=image[(slice(0),) * image.ndim]), reads


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", [3, *map(slow, (0, 1, 2, 4, 5))])
def test_scipy_on_the_whole_array(order, mode):
    image, options = noise(300, 170), {"order": order, "mode": mode, "cval": 7.5, "peer": scipy.ndimage}
    for name, *arguments in [
        ("shift", (-130.3, 41.7)),
        ("rotate", 23.4),
        ("affine_transform", [[1.21, 0.13], [-0.34, 0.97]], (-351.234, 70.123), (250, 200)),
    ]:
        assert assert_as_whole(name, image, (70, 45), *arguments, **options).npartitions > 1
    assert_as_whole("zoom", image, (70, 45), (0.77, 1.3), grid_mode=True, **options)


@pytest.mark.parametrize(
    ("order", "mode"),
    [
        (0, "mirror"),
        (0, "grid-wrap"),
        (1, "constant"),
        (1, "wrap"),
        *[slow(i, m) for i in (0, 1) for m in MODES],
    ],
)
def test_ties_and_borders_fall_as_in_the_whole_array(order, mode):
    image, options = noise(41, 36), {"order": order, "mode": mode, "cval": 7.5}
    for name, *arguments in [
        *[("rotate", angle) for angle in (30, 45, 90)],
        *[("shift", step) for step in ((0.5, -20.5), (80, -70), 0.1 * 3 * 10)],
        *[("zoom", factor) for factor in (81 / 41, (0.44, 0.61))],
        ("affine_transform", [0.1, -0.7], (0.3, 35), (420, 60)),
    ]:
        assert_as_whole(name, image, (17, 14), *arguments, **options)


@pytest.mark.parametrize("seed", [*range(8), *map(slow, range(8, 400))])
def test_random_calls(seed):
    random = np.random.default_rng(seed)
    rank = 2 if seed < 20 else 1 + seed % 4
    order = int(random.choice([0, 1, 3] if seed < 20 else range(6)))
    shape = random.permutation([random.integers(150, 300), *random.choice([1, 2, 5, 23], rank - 1)])
    cuts = [np.unique([0, n, *random.integers(0, n, random.integers(4 + n // 40))]) for n in shape]
    chunks = tuple(tuple(np.diff(cut).tolist()) for cut in cuts)
    options = {"order": order, "mode": str(random.choice(MODES)), "cval": -3.0, "prefilter": seed % 5 > 0}
    offset = (random.uniform(-1.5, 1.5, rank) * shape * random.choice([0.1, 1, 3])).round(random.integers(3))
    calls = [
        ("zoom", random.choice([0.6, 1, 1.5, 2.3], rank)),
        ("shift", offset * random.integers(2, size=rank)),
        ("affine_transform", random.choice([-1.5, 0, 0.3, 1, 7], rank), offset),
        *[("rotate", random.choice([30, -77.7, 180]), random.permutation(rank)[:2], seed % 2)]
        * (rank in (2, 3)),
        *[("affine_transform", random.normal(size=(rank, rank)).round(1), offset)] * (rank < 4),
        *[("affine_transform", random.normal(size=(rank, 1)), offset, (200,))] * (rank in (2, 3)),
    ]
    name, *arguments = calls[random.integers(len(calls))]
    options |= {"grid_mode": bool(random.integers(2))} if name == "zoom" else {}
    assert_as_whole(name, noise(*shape), chunks, *arguments, **options)


@pytest.mark.parametrize("order", [0, slow(1), slow(3)])
def test_more_than_three_axes(order):
    image, options = noise(3, 100, 4, 12), {"order": order, "peer": scipy.ndimage}
    assert_as_whole("zoom", image, (1, 30, 4, 5), (2, 0.75, 1.5, 1.25), mode="mirror", **options)
    turned = assert_as_whole("rotate", image, (1, 30, 3, 5), 12.3, (1, 3), prefilter=False, **options)
    assert (turned.chunks[0], turned.chunks[2]) == ((1, 1, 1), (3, 1))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "output", "cval"),
    [
        ("i2", None, -1e6),
        slow("f8", "u1", 2.5),
        slow("u1", "f4", np.nan),
        slow("?", None, 1),
        slow(">f4", ">i4", 3),
        slow("i8", None, 2**60 + 1),
        slow("c16", None, 1 + 2j),
    ],
)
def test_dtypes(order, dtype, output, cval):
    image = (noise(40, 30) % 200 * (noise(40, 30) > 0)).astype(dtype)
    for mode in "constant", "grid-constant":
        options = {"output": output, "order": order, "mode": mode, "cval": cval, "tolerance": 0}
        assert_as_whole("shift", image, 12, (29.5, -0.25), **options)
    assert_as_whole("zoom", image, 12, 1, output=output, tolerance=0)


@pytest.mark.parametrize(("order", "mode"), [(0, "reflect"), (1, "constant"), slow(1, "wrap")])
def test_chunks_with_more_positions_than_are_held_at_once(order, mode):
    assert_as_whole("rotate", noise(420, 2, 400), (300, 2, 300), 45, (0, 2), order=order, mode=mode)


def test_a_large_fill_does_not_reach_the_middle():
    options = {"mode": "grid-constant", "cval": 1e30}
    found = nd.shift(da.from_array(noise(900), 100), 0.3, **options)[200:700].compute()
    np.testing.assert_allclose(found, scipy.ndimage.shift(noise(900), 0.3, **options)[200:700], 0, 1e-6)


@pytest.mark.parametrize(
    ("mode", "step", "read"),
    [
        ("constant", 50, {0}),
        ("constant", 500, set()),
        ("grid-constant", 500, set()),
        ("nearest", 500, {0}),
        ("mirror", 550, {4, 5}),
        ("wrap", 50, {0, 9}),
        ("grid-wrap", 50, {0, 9}),
    ],
)
def test_a_chunk_reads_only_what_it_needs(mode, step, read):
    source, reads = watched(noise(1000), 100)
    lazy = nd.shift(source, step + 0.25, mode=mode)
    assert not reads and lazy.chunks == source.chunks
    lazy.blocks[0].compute()
    assert sorted(reads) == [(number,) for number in sorted(read)]


def test_chunks_stay_small_at_any_scale():
    volume = da.zeros((2048,) * 3, chunks=256)
    for call in lambda x: nd.zoom(x, 0.01), lambda x: nd.zoom(x, 0.5), lambda x: nd.rotate(x, 30):
        lazy = call(volume)
        graph = lazy.dask.layers[lazy.name]
        assert lazy.npartitions <= 8 * volume.npartitions and len(graph) <= 40 * lazy.npartitions
        assert max(len(task[1]) for key, task in graph.items() if key[0] == lazy.name and task[1:]) <= 27
    enlarged = nd.zoom(da.zeros((10, 10, 10)), 50)
    assert 2**20 <= np.prod(enlarged.chunksize) <= 2**21


def test_strong_shrinking_skips_chunks():
    source, reads = watched(noise(10000), 100)
    found = nd.zoom(source, 0.0005, order=1).compute()
    np.testing.assert_allclose(found, scipy.ndimage.zoom(noise(10000), 0.0005, order=1), 0, 1e-6)
    assert len(reads) <= 10


def test_names_follow_the_arguments():
    source = da.from_array(noise(50, 50), 20)
    calls = [{}, {"order": 1}, {"cval": 1}, {"mode": "wrap"}, {"output": "f4"}, {"prefilter": False}]
    first, second = ([nd.rotate(source, 10, **options) for options in calls] for _ in range(2))
    assert [set(x.dask) for x in first] == [set(x.dask) for x in second]
    assert len({x.name for x in (*first, nd.rotate(source, 10 + 1e-9), nd.rotate(source + 1, 10))}) == 8
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(first[1])).compute(), first[1].compute())


def test_empty_arrays_and_chunks():
    assert_as_whole("zoom", noise(0, 4), 2, 2)
    assert_as_whole("zoom", noise(4, 4), 2, 0.01)
    assert_as_whole("shift", noise(4, 20), ((2, 0, 2), (0, 9, 0, 11)), (0, 1.5), order=1)


def test_refusals_read_nothing():
    source, reads = watched(noise(8, 8), 4)
    for message, call in {
        "would load whole": lambda: nd.map_coordinates(source, [[1.0], [1.0]]),
        "output must be a dtype": lambda: nd.shift(source, 1, np.empty((8, 8))),
        "unknown shape": lambda: nd.zoom(source[source[:, 0] > 0], 2),
        "plain NumPy chunks": lambda: nd.zoom(da.ma.masked_less(source, 0), 2),
        "positions finite": lambda: nd.shift(source, np.nan),
        "more axes": lambda: nd.affine_transform(source, np.ones((2, 4)), 0, (2, 2, 2, 2)),
        "order must be": lambda: nd.zoom(source, 2, order=7),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not reads


@pytest.mark.slow
def test_other_arrays_do_not_import_dask():
    code = "import sys, subpixel.ndimage as nd; nd.zoom([1.0, 2.0], 2); assert 'dask' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_zarr_store_larger_than_the_memory_of_a_worker(tmp_path):
    """The volume is a product of three lines, so SciPy's zoom of each line gives all the right values."""
    distributed, zarr, limit = require("distributed"), require("zarr"), 800 << 20
    lines = [np.random.default_rng(n).uniform(1, 2, n) for n in (640, 512, 384)]

    def product(lines, chunks):
        z, y, x = (da.from_array(line, (own,)) for line, own in zip(lines, chunks, strict=True))
        return z[:, None, None] * y[:, None] * x

    product(lines, [128] * 3).to_zarr(tmp_path / "in.zarr", compressors=None)
    assert zarr.open_array(tmp_path / "in.zarr").nbytes > limit
    lazy = nd.zoom(da.from_zarr(tmp_path / "in.zarr"), 0.6, mode="mirror")
    place = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, memory_limit=limit, **place) as cluster,
        distributed.Client(cluster) as client,
    ):
        workers = client.run(os.getpid)
        client.compute(lazy.to_zarr(tmp_path / "out.zarr", compressors=None, compute=False)).result()
        assert client.run(os.getpid) == workers  # none was restarted for lack of memory
    wanted = product([scipy.ndimage.zoom(line, 0.6, mode="mirror") for line in lines], lazy.chunks)
    assert abs(da.from_zarr(tmp_path / "out.zarr") - wanted).max().compute() < 1e-6
