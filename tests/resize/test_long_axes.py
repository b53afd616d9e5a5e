"""Long axes get no tables: a kernel computes the weights as it goes. The reference applies the tables."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.cases import make
from support.evaluation import assert_close, evaluate, incoming, reference
from support.wild import check_streams
from support.worker import Worker

import subpixel as sp
from subpixel.core import cache
from subpixel.cpu import memory
from subpixel.ops.resize import COORDINATE_MODES, cpu, nearest
from subpixel.ops.resize.cpu import long_axes


@pytest.fixture
def streams(monkeypatch):
    """Takes every axis for long, and cuts it into many bands. Lists the passes of the kernel."""
    seen, stream = [], long_axes._stream
    for name, value in (("LONG", 0), ("TOO_LONG", 0), ("_BAND", 5), ("_GROUP", 3), ("_PICKS", 9)):
        monkeypatch.setattr(long_axes, name, value)
    monkeypatch.setattr(long_axes, "_stream", lambda *a, **k: seen.append(k["backward"]) or stream(*a, **k))
    monkeypatch.setattr(nearest, "_BLOCK", 7)
    cache.clear()
    yield seen
    cache.clear()


@pytest.mark.parametrize("seed", range(60))
def test_random_calls_match_the_tables(seed, streams):
    random = np.random.default_rng(seed)
    size, to = random.integers(1, 40, (2, 2)).tolist()
    to[0] += to[0] == size[0]
    if seed % 2:
        mode = str(random.choice(["nearest", "nearest-exact", "area", "bilinear", "bicubic", "lanczos"]))
        smooth = mode == "lanczos" or (mode.startswith("bi") and bool(random.integers(2)))
        case = make("interpolate", seed, size=size, to=to, mode=mode, antialias=smooth)
    else:
        target = {"sizes": to} if seed % 4 else {"sizes": None, "scales": (np.add(to, 0.3) / size).tolist()}
        flags = dict(zip(("antialias", "exclude_outside"), (random.random(2) < 0.5).tolist(), strict=True))
        coordinates, mode = str(random.choice(COORDINATE_MODES[:-1])), str(random.choice(["linear", "cubic"]))
        case = make(
            "resize",
            seed,
            size=size,
            mode=mode,
            coordinate_transformation_mode=coordinates,
            **target,
            **flags,
        )
    case = case.to(layout=["NCHW", "channels_last", "NHWC"][seed % 3])
    assert_close(evaluate(case, "numpy"), reference(case))
    assert True in streams and (False in streams or "nearest" in mode)


@pytest.mark.parametrize("like", ["onnx", "torch", "pillow"])
def test_bytes(like, streams):
    image = np.random.default_rng(0).integers(256, size=(2, 30, 17), dtype=np.uint8)
    found = sp.resize(image, (11, 40), mode="cubic", like=like)
    with sp.backend("reference"):
        assert np.abs(found - sp.resize(image, (11, 40), mode="cubic", like=like).astype(int)).max() <= 1
    assert streams


@pytest.mark.parametrize(
    ("mode", "like"),
    [
        *[("area", like) for like in ("onnx", "torch", "opencv", "pillow")],
        *[(mode, "pillow") for mode in ("hamming", "mks2013", "mks2021")],
        ("lanczos", "opencv"),
        ("lanczos5", "jax"),
    ],
)
def test_every_filter_matches_its_table(mode, like, streams, random):
    pairs = [*random.integers(1, 50, (12, 2)).tolist(), (1001, 1000), (24, 8), (49, 1), (6, 18)]
    for turn, (n, m) in enumerate(pairs):
        target = {"scales": [(m + 0.3) / n]} if turn < 4 else {"sizes": [m]}
        assert_matches_the_table(random.random((4, n)), mode=mode, like=like, **target)
    image = random.uniform(-30_000, 30_000, (2, 30, 17)).astype(np.int16)
    found = sp.resize(image, (11, 40), mode=mode, like=like).astype(float)
    with sp.backend("reference"):
        assert np.abs(found - sp.resize(image, (11, 40), mode=mode, like=like)).max() <= 1
    assert {False, True} == set(streams)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "side", [(0.1, 0.8), (1.3, -0.2), (1, 0), (1 / 3, 1 / 3), (2, 3), (0, 1e300), (1e-30, 2 / 3)]
)
def test_crops_match_their_tables(side, mode, streams, random):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "mode": mode}
    roi = side[0], -0.1, side[1], 0.9
    for sizes in (1, 5), (9, 1), (61, 30):
        assert_matches_the_table(random.random((23, 12)), sizes=sizes, roi=roi, **crop)
    assert streams


def assert_matches_the_table(array, **options):
    found, pullback = sp.vjp(sp.resize, array, **options)
    tensor, grad = torch.tensor(array, requires_grad=True), incoming(found.shape)
    with sp.backend("reference"):
        expected = sp.resize(tensor, **options)
    expected.backward(torch.tensor(grad))
    assert_close((found, pullback(grad)["input"]), (expected, tensor.grad), 1e-12, where=str(options))


def test_behind_guard_pages():
    worker = Worker()
    try:
        assert worker(check_streams, range(40)) > 100
    finally:
        worker.close()


@pytest.mark.parametrize("mode", ["linear", "nearest", "area"])
def test_sound_takes_little_memory_beyond_its_result(mode):
    signal = torch.randn(1, 1, 960_000, dtype=torch.float64)
    expected = F.interpolate(signal, 2_650_001, mode=mode)
    if mode == "linear":  # PyTorch finds the pixel in float32
        positions = (np.arange(2_650_001) + 0.5) * 960_000 / 2_650_001 - 0.5
        expected = np.interp(positions, np.arange(960_000), signal[0, 0])[None, None]
    sp.interpolate(signal[..., :200_000].numpy(), 300_000, mode=mode)  # compiles
    tracemalloc.start()
    found = sp.interpolate(signal.numpy(), 2_650_001, mode=mode)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.3 * found.nbytes
    assert_close(found, expected, 1e-8)


def peak_memory(function):
    cache.clear()
    memory.release()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize(
    ("shape", "dtype", "sizes", "options"),
    [
        *[
            ([2_000_000], "f4", [700_001], {"mode": "area", "like": like})
            for like in ("onnx", "opencv", "pillow")
        ],
        *[([2_000_000], "f4", [3], {"mode": mode}) for mode in ("area", "linear", "nearest", "hamming")],
        ([2_000_000], "f4", [1_500_001], {}),
        (
            [2_000_000],
            "f4",
            [700_001],
            {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (1, 0)},
        ),
        ([3000, 3000], "f2", [16, 16], {"mode": "area"}),
        ([260, 260, 260], "f2", [240, 240, 240], {"mode": "area"}),
        ([3000, 3000], "f2", [1, 1], {"mode": "area"}),
    ],
    ids=str,
)
def test_each_pass_takes_at_most_twice_the_input(shape, dtype, sizes, options):
    signal = np.ones(shape, dtype)
    result, pullback = sp.vjp(sp.resize, signal, sizes, **options)
    pullback(result)  # compiles
    assert peak_memory(lambda: sp.resize(signal, sizes, **options)) < 2 * signal.nbytes
    assert peak_memory(lambda: pullback(result)) < 2 * signal.nbytes


@pytest.mark.parametrize("layout", ["NCHW", "channels_last", "NHWC"])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_large_volume_of_a_narrow_type_goes_in_slabs(layout, batch, monkeypatch):
    monkeypatch.setattr(cpu, "_WHOLE", 0)
    cache.clear()
    for to in (19, 4, 9), (3, 11, 2):
        case = make("interpolate", 0, batch, size=(30, 7, 6), to=to, mode="trilinear").to(layout=layout)
        assert_close(evaluate(case, "numpy", "float16"), reference(case), 4e-3)


def test_nearest_skips_no_sample_beyond_what_float32_counts():
    signal = np.arange(2**23 + 999, dtype=np.uint32).astype(np.uint8)
    for like in "torch", "jax":
        assert np.array_equal(sp.resize(signal, [2 * len(signal)], like=like), signal.repeat(2))


def test_caches_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(cache, "BUDGET", 8 << 20)
    signals = np.zeros((20, 9000), np.float32)
    sp.vjp(sp.resize, signals, [20_000], mode="linear")[1](np.zeros((20, 20_000), np.float32))  # compiles
    cache.clear()
    tracemalloc.start()
    for size in range(20_000, 20_040):
        result, pullback = sp.vjp(sp.resize, signals, [size], mode="linear")
        pullback(result)
    del result, pullback
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1 << 20 < kept < 10 << 20
