"""Long axes get no tables: a kernel computes the weights as it goes. The reference applies the tables."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.cases import make
from support.evaluation import assert_close, evaluate, reference
from support.wild import check_streams
from support.worker import Worker

import subpixel as sp
from subpixel.core import cache
from subpixel.ops.resize import COORDINATE_MODES, nearest
from subpixel.ops.resize.cpu import long_axes


@pytest.fixture
def streams(monkeypatch):
    """Takes every axis for long, and cuts it into many bands. Lists the passes of the kernel."""
    seen, stream = [], long_axes._stream
    for name, value in (("LONG", 0), ("TOO_LONG", 0), ("_BAND", 5), ("_GROUP", 3)):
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
    ("mode", "like", "streamed"),
    [
        ("lanczos", "opencv", True),
        ("lanczos5", "jax", True),
        ("area", "torch", True),
        ("area", "opencv", False),
        ("hamming", "pillow", False),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("int16", 1)])
def test_a_filter_that_the_kernel_lacks_keeps_its_table(mode, like, streamed, dtype, tolerance, streams):
    image = np.random.default_rng(0).uniform(-30_000, 30_000, (2, 30, 17)).astype(dtype)
    found = sp.resize(image, (11, 40), mode=mode, like=like).astype(float)
    with sp.backend("reference"):
        assert np.abs(found - sp.resize(image, (11, 40), mode=mode, like=like)).max() <= tolerance
    assert bool(streams) == streamed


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
