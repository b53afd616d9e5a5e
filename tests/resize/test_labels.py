"""``mode="label"`` against a count in exact fractions."""

import collections
import functools
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from support.exporting import export
from support.onnx_graphs import run_onnxruntime
from support.peers import require

import subpixel as sp

HALF = Fraction(1, 2)
ROUNDINGS = {
    "round_prefer_floor": lambda p: math.ceil(p - HALF),
    "round_prefer_ceil": lambda p: math.floor(p + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
label = functools.partial(sp.resize, mode="label")


def positions(n, m, scale, coordinates):
    if coordinates == "align_corners":
        return [Fraction(o * (n - 1), max(m - 1, 1)) for o in range(m)]
    return [o / scale if coordinates == "asymmetric" else (o + HALF) / scale - HALF for o in range(m)]


def counted(labels, places, nearest_mode="round_prefer_floor"):
    """The definition, for a list of positions on each axis."""
    axes = []
    for n, line in zip(labels.shape, places, strict=True):
        line = [min(max(p, 0), n - 1) for p in line]
        taps = [[(i, 1 - abs(p - i)) for i in {math.floor(p), math.ceil(p)}] for p in line]
        axes.append(list(zip(taps, map(ROUNDINGS[nearest_mode], line), strict=True)))
    found = []
    for output in itertools.product(*axes):
        totals = collections.Counter()
        for taps in itertools.product(*[taps for taps, _ in output]):
            totals[labels[tuple(i for i, _ in taps)]] += math.prod(weight for _, weight in taps)
        best = [key for key, total in totals.items() if total == max(totals.values())]
        nearest = labels[tuple(i for _, i in output)]
        found.append(nearest if nearest in best else min(best))
    return np.array(found, labels.dtype).reshape([len(line) for line in places])


def expected(labels, sizes, coordinates="half_pixel", nearest_mode="round_prefer_floor"):
    pairs = zip(labels.shape, sizes, strict=True)
    return counted(labels, [positions(n, m, Fraction(m, n), coordinates) for n, m in pairs], nearest_mode)


def noise(random, shape, dtype=np.uint8, count=4):
    """Labels from both ends of the dtype, whose order a wrong sign would change."""
    if dtype is bool:
        return random.random(shape) < 0.5
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([high, low, high // 2 + 1, 1, high - 1, 7][:count], dtype)[
        random.integers(count, size=shape)
    ]


def regions(random, shape, dtype=np.uint8):
    """Runs of one label, of any length."""
    cuts = [np.cumsum(random.random(n) < 0.15) for n in shape]
    return noise(random, [cut[-1] + 1 for cut in cuts], dtype, 6)[np.ix_(*cuts)]


def assert_same(found, wanted):
    np.testing.assert_array_equal(found, wanted, strict=True)


def test_examples(run_anywhere):
    assert run_anywhere(label, np.array([0, 0, 9], np.uint8), 6).tolist() == [0, 0, 0, 0, 9, 9]
    for block, winner in ([[7, 2], [2, 9]], 2), ([[7, 2], [2, 7]], 7), ([[7, 2], [3, 4]], 7):
        assert run_anywhere(label, np.array(block, np.uint8), 1).item() == winner
    block = np.array([3, 2, 2, 2, 1, 1, 1, 3], np.uint8).reshape(2, 2, 2)  # the nearest is not among the best
    assert run_anywhere(label, block, (1, 1, 1)).item() == 1


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.uint64, *map(slow, "hHiIq")])
def test_dtypes(run_anywhere, random, dtype):
    labels = noise(random, (4, 6, 20), dtype)
    assert_same(run_anywhere(label, labels, (2, 3, 10)), expected(labels, (2, 3, 10)))


@pytest.mark.parametrize("make", [noise, regions])
@pytest.mark.parametrize("seed", [*range(6), *map(slow, range(6, 60))])
def test_random_calls(run, seed, make):
    random = np.random.default_rng(seed)
    rank, dtype = (
        (2 + seed % 2, np.uint8) if seed < 6 else (1 + seed % 4, random.choice(["i1", "u2", "i4", "u8"]))
    )
    shape = [*random.integers(1, 6, rank - 1), random.choice([3, 9, 36, 70])]
    sizes = [
        int(random.choice([n, 2 * n, -(-n // 2), -(-3 * n // 2), random.integers(1, n + 3)])) for n in shape
    ]
    coordinates = str(random.choice(["half_pixel", "half_pixel", "align_corners", "asymmetric"]))
    rounding, labels = str(random.choice([*ROUNDINGS])), make(random, shape, dtype)
    found = run(label, labels, sizes, coordinate_transformation_mode=coordinates, nearest_mode=rounding)
    assert_same(found, expected(labels, sizes, coordinates, rounding))


def test_ties_between_weights_that_floats_would_round(run_anywhere, random):
    """Here 3/4 · 2/3 is a half, and so is 5/6 · 3/5."""
    for shape, sizes in ((5, 7), (10, 21)), ((7, 11), (21, 15)):
        labels = noise(random, shape, count=2)
        assert_same(run_anywhere(label, labels, sizes), expected(labels, sizes))


@pytest.mark.parametrize(
    ("like", "scales"),
    [
        ("onnx", (0.5, 0.7, 0.7)),
        ("onnx", (0.7, 0.7, 0.7)),
        slow("torch", (0.7, 0.7, 0.7)),
        ("torch", (1, 0.7, 0.7)),
    ],
)
def test_totals_of_more_bits_than_a_float_or_an_integer_has(run_anywhere, random, like, scales):
    labels = noise(random, (6, 11, 11), count=3)
    found = run_anywhere(label, labels, scales=scales, like=like)
    exact = [Fraction(float(np.float32(scale)) if like == "onnx" else scale) for scale in scales]
    places = [positions(*each, "half_pixel") for each in zip(labels.shape, found.shape, exact, strict=True)]
    assert_same(
        found, counted(labels, places, "round_prefer_floor" if like == "onnx" else "round_prefer_ceil")
    )


@pytest.mark.parametrize("rank", [1, slow(4), slow(5)])
def test_ranks(run_anywhere, random, rank):
    labels, sizes = noise(random, (4, 3, 2, 2, 4)[:rank]), (2, 4, 1, 3, 2)[:rank]
    assert_same(run_anywhere(label, labels, sizes), expected(labels, sizes))


@pytest.mark.parametrize("channels", [1, 3, 40])
@pytest.mark.parametrize("make", [noise, regions])
def test_layouts(random, channels, make):
    labels = make(random, (2, channels, 4, 14))
    wanted, last = expected(labels, (2, channels, 3, 9)), np.ascontiguousarray(labels.transpose(0, 2, 3, 1))
    assert_same(label(last, (3, 9), data_format="NHWC"), wanted.transpose(0, 2, 3, 1))
    assert_same(label(last[0], (3, 9), data_format="HWC"), wanted[0].transpose(1, 2, 0))
    for view in (
        last.transpose(0, 3, 1, 2),
        np.asfortranarray(labels),
        labels[::-1, :, ::-1].copy()[::-1, :, ::-1],
        labels[..., ::-1].copy()[..., ::-1],
        labels.repeat(2, 3)[..., ::2],
        labels.astype(">u2"),
    ):
        np.testing.assert_array_equal(label(view, (3, 9)), wanted)


@pytest.mark.parametrize("sizes", [(33, 70, 131), (10, 20, 40), (20, 40, 80), (31, 17, 9)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_volumes_of_many_tasks(random, sizes, dtype):
    labels = regions(random, (20, 40, 80), dtype)
    with sp.backend("reference"):
        wanted = label(labels, sizes)
    assert_same(label(labels, sizes), wanted)


@pytest.mark.parametrize("roi", [("-0.25", "0.1", "0.75", "1.5"), ("1", "0.9", "0", "0.1")])
def test_crops(run_anywhere, random, roi):
    labels, sizes, sides = regions(random, (5, 41)), (9, 33), [*map(Fraction, roi)]
    places = [
        [(n - 1) * (start + (end - start) * Fraction(o, m - 1)) for o in range(m)]
        for n, m, start, end in zip(labels.shape, sizes, sides[:2], sides[2:], strict=True)
    ]
    wanted = counted(labels, places)
    wanted[[not 0 <= p <= 4 for p in places[0]]] = wanted[:, [not 0 <= p <= 40 for p in places[1]]] = 99
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 99}
    assert_same(run_anywhere(label, labels, sizes, roi=[*map(float, roi)], **crop), wanted)


@pytest.mark.parametrize("like", ["torch", "opencv", "pillow", "jax", "tensorflow"])
def test_libraries_keep_the_positions_of_linear_and_never_antialias(random, like):
    labels = noise(random, (8, 12))
    assert_same(label(labels, (2, 6), like=like), expected(labels, (2, 6), nearest_mode="round_prefer_ceil"))


@pytest.mark.parametrize("mode", ["1", "L", "P", "I", "I;16"])
def test_pil_images(random, mode):
    image = require("PIL.Image").fromarray(noise(random, (8, 10))).convert(mode)
    image.info["transparency"] = 1
    for like, rounding in ("onnx", "round_prefer_floor"), ("pillow", "round_prefer_ceil"):
        found = label(image, (4, 15), like=like)
        assert (found.mode, found.getpalette(), found.info) == (mode, image.getpalette(), image.info)
        assert_same(np.asarray(found), expected(np.asarray(image), (4, 15), nearest_mode=rounding))


def test_refusals():
    labels, images = np.zeros((4, 4), np.uint8), require("PIL.Image")
    with pytest.raises(TypeError, match="input must hold integers or bool"):
        label(labels.astype(float), 2)
    for option in "antialias", "exclude_outside":
        with pytest.raises(ValueError, match=option):
            label(labels, 2, **{option: True})
    for mode in "RGB", "F", "LA":
        with pytest.raises(ValueError, match="one whole number a pixel"):
            label(images.new(mode, (4, 4)), 2)
    with pytest.raises(ValueError, match="at most 12 axes"):
        label(np.zeros((2,) * 13, np.uint8), (1,) * 13)


def test_nothing_to_count(run_anywhere, random):
    labels = noise(random, (3, 9))
    assert_same(run_anywhere(label, labels, (3, 9)), labels)
    assert_same(run_anywhere(label, labels, (1, 3)), labels[1:2, 1::3])
    assert_same(run_anywhere(label, labels[:1, :1], (2, 3)), np.full((2, 3), labels[0, 0]))
    assert run_anywhere(label, labels[:0], 4, axes=1).shape == (0, 4)


@pytest.mark.parametrize("backend", ["cpu", slow("reference")])
def test_jax_without_64_bits(random, backend):
    jax, labels = require("jax"), noise(random, (2, 11, 11))
    for options in {"sizes": (7, 22)}, {"scales": (0.7, 0.7)}:
        call = functools.partial(label, axes=(-2, -1), **options)
        wanted = call(labels)
        with sp.backend(backend):
            assert_same(np.asarray(jax.jit(jax.vmap(call))(labels)), wanted)
            assert_same(np.asarray(call(jax.numpy.asarray(labels))), wanted)


@pytest.mark.parametrize("transform", ["vmap", slow("compile"), slow("export")])
def test_pytorch_transforms(random, transform):
    class Model(torch.nn.Module):
        def forward(self, labels):
            return sp.resize(labels, (3, 10), axes=(-2, -1), mode="label")

    labels = torch.from_numpy(noise(random, (2, 6, 5)))
    call = {
        "vmap": lambda: torch.vmap(Model()),
        "compile": lambda: torch.compile(Model(), fullgraph=True, backend="aot_eager"),
        "export": lambda: torch.export.export(Model(), (labels,)).module(),
    }[transform]()
    assert_same(call(labels).numpy(), expected(labels.numpy(), (2, 3, 10)))


def test_each_name_of_a_filter_serves_any_number_of_axes(random):
    volume = random.random((3, 4, 5))
    for name, mode in ("bilinear", "linear"), ("trilinear", "linear"), ("bicubic", "cubic"):
        for sizes in (7,), (2, 7), (4, 2, 7):
            assert_same(sp.resize(volume, sizes, mode=name), sp.resize(volume, sizes, mode=mode))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export(random, dynamo):
    crop = {
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "roi": (-0.5, 1),
        "extrapolation_value": 1,
    }
    calls = {
        "volume": lambda x, *_: label(x, (2, 3, 4)),
        "scales": lambda _, x, __: label(x, scales=(0.7, 0.7)),
        "crop": lambda _, __, x: label(x, (7,), **crop),
    }
    inputs = [noise(random, (4, 6, 8), dtype) for dtype in (np.uint8, np.int64, bool)]
    tensors = [*map(torch.from_numpy, inputs)]
    if not dynamo:  # a trace does not say which sizes are fixed
        with pytest.raises(Exception, match="mode='label' at a dynamic size"):
            export(calls, tensors, dynamo=False)
        return
    found = run_onnxruntime(export(calls, tensors), *inputs)
    for result, call in zip(found, calls.values(), strict=True):
        assert_same(result.numpy(), call(*inputs))
