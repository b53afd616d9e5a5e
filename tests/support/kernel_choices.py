"""Random calls for the CPU kernels that only some shapes reach, against the reference and behind guard pages.

Each function returns the kernels that were launched. It runs in a `support.worker`, or else under
`support.planning`, where there are no values to check.
"""

import contextlib
import math
from unittest import mock

import ml_dtypes
import numpy as np
import torch

import subpixel as sp
from subpixel.core import cache
from subpixel.core.draw import Dice
from subpixel.cpu import deformable, work
from subpixel.ops.conv_transpose import cpu as transposed
from subpixel.ops.sample.cpu.squares import picture_plan
from support import guards

ERRORS = {"float32": 3e-6, "float64": 1e-14, "float16": 1e-3, "bfloat16": 8e-3}


@contextlib.contextmanager
def launches():
    names, prepare = set(), work.prepare
    cache.clear()

    def noting(name, *arguments, **options):
        names.add(name.rpartition(".")[2])
        return prepare(name, *arguments, **options)

    with mock.patch.object(work, "prepare", noting):
        yield names


@contextlib.contextmanager
def fenced(dice):
    sp.set_num_threads(dice.pick(1, 2, 5))
    with (
        guards.Fence(dice.pick("start", "end")).around_kernels(),
        mock.patch("subpixel.cpu.views._GRAIN", 64),
    ):
        cache.clear()
        yield
    sp.set_num_threads(None)


def laid_out(dice, array, dtype):
    """Contiguous or channels-last, and sometimes a crop of a larger array."""
    order = dice.pick((0, 1, 2, 3), (0, 2, 3, 1))
    margins = dice.pick((0, 0, 0, 0), (0, 0, 0, 0), (0, 0, 2, 3))
    whole = np.zeros(np.add(array.shape, margins)[list(order)], getattr(ml_dtypes, dtype, dtype))
    view = whole.transpose(np.argsort(order))[tuple(map(slice, array.shape))]
    view[...] = array
    return view


def assert_near(got, wanted, dtype, label):
    wanted = wanted.detach().numpy()
    allowed = ERRORS[dtype] * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=allowed, err_msg=str(label))


def in_float64(arrays):
    return {
        name: torch.from_numpy(array.astype(np.float64)).requires_grad_() for name, array in arrays.items()
    }


def transposed_convolution(strategy, seed, checks=True):
    dice = Dice(np.random.default_rng(seed))
    groups = dice.pick(1, 1, 2, 5) if strategy != "backward columns" else 1
    channels, outputs = (dice.pick(1, 2, 3, 7, 16, 21, 70 if groups == 1 else 5) for _ in range(2))
    if strategy == "depthwise":
        groups, channels, outputs = dice.pick(16, 19, 48, 101), 1, 1
    kernel, stride, dilation = dice.integers(1, 5), dice.integers(1, 4), dice.pick([1, 1], [1, 1], [2, 3])
    size = dice.pick(
        dice.integers(1, 9), dice.integers(5, 20), [2, 230] if strategy == "planes" else [16, 16]
    )
    if strategy == "windows" and seed % 2:  # tall enough to be cut into pieces and bands
        size, channels = [dice.integer(30, 90), dice.integer(3, 12)], min(channels, 7)
    if strategy == "rows" and seed % 4 == 1:  # more pixels and taps than one product takes
        size, kernel = [2, dice.pick(3, 53)], [2, dice.pick(40, 300)]
        channels, outputs, stride = min(channels, 3), min(outputs, 3), [stride[0], dice.pick(1, 7, 310)]
    lengths = [
        (n - 1) * s + d * (k - 1) + 1 for n, s, d, k in zip(size, stride, dilation, kernel, strict=True)
    ]
    options = {
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "padding": [dice.integer(0, min((length - 1) // 2, 4)) for length in lengths for _ in range(2)],
        "output_padding": [dice.integer(0, s - 1) for s in stride],
    }
    dtype, normal = (
        dice.pick(*["float32"] * 4, "float16", "bfloat16", "float64" if seed > 99 else "float32"),
        dice.rng.standard_normal,
    )
    arrays = {
        "input": laid_out(dice, normal((dice.integer(1, 3), groups * channels, *size)), dtype),
        "weight": laid_out(dice, normal((groups * channels, outputs, *kernel)), dtype),
    }
    if dice.pick(False, True):
        arrays["bias"] = normal(groups * outputs).astype(arrays["input"].dtype)
    sides, extra = np.reshape(options["padding"], (2, 2)).sum(1), options["output_padding"]
    grad = laid_out(dice, normal((len(arrays["input"]), groups * outputs, *(lengths - sides + extra))), dtype)
    if seed % 5 == 0:
        grad[0, 0, -1, -1] = math.inf

    chosen = [kind for kind in transposed.STRATEGIES if kind.name == strategy]
    with (
        launches() as names,
        fenced(dice),
        mock.patch.object(transposed, "STRATEGIES", chosen),
        mock.patch.object(transposed.windows.WindowsStrategy, "cost", lambda _: math.inf if chosen else 0),
        mock.patch.object(transposed.windows, "_PIECE_BYTES", 0),
    ):
        result, pullback = sp.vjp(sp.conv_transpose2d, **arrays, **options)
        grads = pullback(grad)
    if not checks:
        return names
    leaves = in_float64(arrays)
    with sp.backend("reference"):
        wanted = sp.conv_transpose2d(**leaves, **options)
    wanted.backward(torch.from_numpy(grad.astype(np.float64)))
    assert_near(result, wanted, dtype, (seed, options))
    for name in ("input", "weight"):
        assert_near(grads[name], leaves[name].grad, dtype, (seed, name, options))
    return names


def depthwise_upsampling(seed, checks=True):
    """Planes are then written in place, and pixels of channels by four taps. Some weights are infinite."""
    dice = Dice(np.random.default_rng(seed))
    channels, normal, down = dice.pick(1, 3, 16, 19, 48), dice.rng.standard_normal, dice.pick(1, 2, 2, 3)
    size, kernel = [dice.integer(2, 40), dice.pick(16, 17, 35, 70)], [2 * down, dice.pick(2, 4, 4, 6)]
    arrays = {
        "input": laid_out(dice, normal((dice.integer(1, 2), channels, *size)), "float32"),
        "weight": normal((channels, 1, *kernel), np.float32),
        "bias": normal(channels, np.float32),
    }
    if seed % 4 == 0:
        arrays["weight"][-1, 0, 0, 0] = math.inf
    options = {
        "stride": (down, 2),
        "padding": (dice.integer(0, down - 1), kernel[1] // 2 - 1),
        "groups": channels,
    }
    with launches() as names, fenced(dice):
        result = sp.conv_transpose2d(**arrays, **options)
    if checks:
        with sp.backend("reference"):
            assert_near(result, sp.conv_transpose2d(**in_float64(arrays), **options), "float32", seed)
    return names


def nearest_shrinking(seed, checks=True):
    dice = Dice(np.random.default_rng(seed))
    size, dtype = dice.integers(2, 50), dice.pick("float32", "float32", "float16", "float64")
    sizes = [dice.integer(1, size[0] - 1), dice.pick(size[1], dice.integer(1, size[1]))]
    outer = dice.pick(1, 2, 40), dice.pick(1, 2, 3, 8, 13, 70)
    image, grad = (laid_out(dice, dice.rng.standard_normal((*outer, *n)), dtype) for n in (size, sizes))
    with launches() as names, fenced(dice):
        found = sp.vjp(sp.resize, image, sizes, mode="nearest", data_format="NCHW")[1](grad)["input"]
    if checks:
        leaf = in_float64({"input": image})["input"]
        with sp.backend("reference"):
            result = sp.resize(leaf, sizes, mode="nearest", data_format="NCHW")
        result.backward(torch.from_numpy(grad.astype(np.float64)))
        np.testing.assert_array_equal(found, leaf.grad.numpy(), err_msg=str(seed))
    return names


def small_map(seed, checks=True):
    dice = Dice(np.random.default_rng(seed))
    groups, kernel, size, batch = (
        dice.pick(1, 1, 3),
        dice.pick(1, 2, 3),
        dice.integers(3, 7),
        dice.integer(1, 3),
    )
    channels, outputs, normal = groups * dice.pick(7, 48, 131), dice.pick(149, 160), dice.rng.standard_normal
    dtype, places = dice.pick("float32", "float32", "float16"), [n + 3 - kernel for n in size]
    arrays = {
        "input": laid_out(dice, normal((batch, channels, *size)), dtype),
        "offset": laid_out(
            dice, dice.rng.integers(-9, 9, (batch, 2 * groups * kernel**2, *places)) / 4, dtype
        ),
        "weight": laid_out(dice, normal((outputs, channels, kernel, kernel)), dtype),
        "bias": normal(outputs).astype(dtype),
    }
    with launches() as names, fenced(dice), mock.patch.object(deformable, "_MANY_WEIGHTS", 0):
        result = sp.deform_conv2d(**arrays, padding=1)
    if not checks:
        return names
    with sp.backend("reference"):
        assert_near(result, sp.deform_conv2d(**in_float64(arrays), padding=1), dtype, seed)
    return names


def _with_ties(image, sizes, options, nudge):
    """Round the reference's floats, with all exact halves going one way. Simple ratios have many."""
    by_axis = image.dtype == np.uint8 and options["like"] in ("torch", "pillow")
    result, limits = image.astype(np.float64), np.iinfo(image.dtype)
    for size in [(image.shape[-2], sizes[1]), sizes] if by_axis else [sizes]:
        with sp.backend("reference"):
            result = np.clip(np.round(sp.resize(result, size, **options) + nudge), limits.min, limits.max)
    return result


def picture(dtype, channels, seed, checks=True):
    dice = Dice(np.random.default_rng([seed, channels]))
    size, mode = (
        dice.integers(16, 90),
        dice.pick("linear", "linear", "cubic", "lanczos", "area", "hamming", "nearest"),
    )
    sizes = dice.pick(
        dice.integers(16, 90),
        [dice.integer(1, 9), dice.integer(16, 20)],
        [dice.pick(1, 2) * size[0], 2 * size[1]],
    )
    options = {"mode": mode, "like": dice.pick("onnx", "torch", "opencv", "pillow")}
    if seed % 8 == 0:
        size, sizes, options = [2 * n for n in size], size, options | {"mode": "linear", "antialias": False}
    elif mode in ("linear", "cubic"):
        placing = dice.pick("half_pixel", "half_pixel", "align_corners", "asymmetric")
        options |= {"antialias": dice.pick(False, True), "coordinate_transformation_mode": placing}
    shape, is_whole = (dice.integer(1, 2), channels, *size), "int" in dtype
    values = (
        dice.rng.integers(0, np.iinfo(dtype).max + 1, shape) if is_whole else dice.rng.standard_normal(shape)
    )
    if not is_whole and options["mode"] == "linear":
        values[0, 0, 5, 7] = math.inf
    image = laid_out(dice, values, dtype)[:, :, :: dice.pick(1, 1, 1, -1)]
    if dice.pick(False, False, True):
        image = image[0]
    with launches() as names, fenced(dice):
        result = sp.resize(image, sizes, **options)
    if not checks:
        return names
    with sp.backend("reference"):
        wanted = sp.resize(image if is_whole else image.astype(np.float64), sizes, **options)
    if is_whole:
        ends = [wanted, *(_with_ties(image, sizes, options, nudge) for nudge in (-1e-9, 1e-9) if seed % 8)]
        errors = np.abs(result - np.clip(result, np.min(ends, 0), np.max(ends, 0)).astype(int))
        assert errors.max() <= (2 if seed % 8 else 0) and errors.mean() < 0.02, (seed, options)
    else:
        assert_near(result, torch.from_numpy(wanted), dtype, (seed, options))
    return names


def wide_picture(seed, checks=True):
    """Rows of bytes that take several chunks, with filters that overlap widely or skip most pixels."""
    dice, antialias = Dice(np.random.default_rng(seed)), seed % 3 > 0
    size, height = (dice.integer(16, 40), dice.integer(700, 2600)), dice.integer(8, 50)
    sizes = height, dice.pick(dice.integer(16, 60), dice.integer(60, 700), 3 * size[1] // dice.pick(1, 2, 7))
    options = {"mode": dice.pick("linear", "cubic", *["lanczos"] * antialias), "antialias": antialias}
    options |= {"like": "pillow" if antialias else dice.pick("torch", "opencv"), "data_format": "HWC"}
    image = dice.rng.integers(0, 256, (*size, seed % 4 + 1), np.uint8)
    with launches() as names, fenced(dice):
        result = sp.resize(image, sizes, **options)
    if checks:
        with sp.backend("reference"):
            errors = np.abs(result.astype(int) - sp.resize(image, sizes, **options))
        assert errors.max() <= 2 and errors.mean() < 0.05, (seed, options, errors.max(), errors.mean())
    return names


def doubled_picture(seed, checks=True):
    dice = Dice(np.random.default_rng(seed))
    shape = dice.integer(1, 9), dice.integer(2, 90), seed % 4 + 1
    image = dice.rng.integers(0, 256, shape).astype(("uint8", "int16", "float32")[seed % 3])
    with launches() as names, fenced(dice):
        result = sp.resize(image, scales=(2, 2), data_format="HWC")
    assert not checks or np.array_equal(result, image.repeat(2, 0).repeat(2, 1)), seed
    return names


def small_maps(seed, checks=True):
    """Positions are eighths of a pixel, and the lengths powers of two for a grid, so ties are exact."""
    dice = Dice(np.random.default_rng(seed))
    is_grid, aligned, mode = seed % 3 > 0, dice.pick(False, True), dice.pick("bilinear", "nearest")
    size = [dice.pick(2, 4, 16) + aligned if is_grid else dice.integer(2, 19) for _ in range(2)]
    batch, channels = dice.pick(5, 6, 41), dice.pick(1, 1, 2, 8)
    places = dice.pick([1, 1], [3, 3], [9, 9], [16, 16], [23, 29])
    image = dice.rng.standard_normal((batch, channels, *size), np.float32)
    positions = np.float32(dice.rng.integers(-8 * 40, 8 * 40, (batch, *places, 2)) / dice.pick(8, 64))
    if is_grid:
        options = {"padding_mode": dice.pick("zeros", "border", "reflection"), "align_corners": aligned}
        function, positions = sp.grid_sample, positions / 16
    else:
        function, options = sp.sample, dice.pick({}, {"fill": 2.5}, {"border": "clamp"})
        options = options | {"data_format": "NCHW"}
    grad = laid_out(dice, dice.rng.standard_normal((batch, channels, *places)), "float32")
    if seed % 4 == 0:
        positions[0, 0, 0, 0], positions[1, -1, -1, 1], positions[2, 0, 0] = np.nan, np.inf, -1e30
    if seed % 5 == 0:
        positions = np.moveaxis(np.moveaxis(positions, -1, 1).copy(), 1, -1)
    spoiled = image.copy()
    spoiled[0, 0, 0, 0], spoiled[3, 0, -1, 1], spoiled[4, 0, 1, :2] = np.nan, np.inf, (3e38, -3e38)
    with launches() as names, fenced(dice):
        result, pullback = sp.vjp(function, image, positions, mode=mode, **options)
        grads, with_gaps = pullback(grad), function(spoiled, positions, mode=mode, **options)
    if not checks:
        return names
    leaves = in_float64({"input": image, "positions": positions, "spoiled": spoiled})
    with sp.backend("reference"):
        wanted, gaps = (
            function(leaves[x], leaves["positions"], mode=mode, **options) for x in ("input", "spoiled")
        )
    wanted.backward(torch.from_numpy(grad.astype(np.float64)))
    assert_near(result, wanted, "float32", seed)
    for found, name in zip(grads.values(), ("input", "positions"), strict=True):
        assert_near(found, leaves[name].grad, "float32", (seed, name))
    assert_near(with_gaps[:4], gaps[:4], "float32", seed)
    assert_near(with_gaps[4:], gaps[4:], "float32", seed)
    return names


def warped_picture(seed, checks=True):
    """The bits must be those of the sampler's general kernel, and near the reference's."""
    dice = Dice(np.random.default_rng(seed))
    mode, channels, batch = dice.pick("linear", "nearest"), dice.integer(1, 4), dice.pick(1, 1, 3)
    dtype = "uint8" if mode == "linear" else dice.pick("uint8", "uint8", "int16", "float32")
    image = laid_out(dice, dice.rng.integers(0, 256, (batch, channels, *dice.integers(2, 50))), dtype)
    matrix = np.eye(3) + dice.rng.standard_normal((dice.pick(1, batch), 3, 3)) * [[0.3, 0.3, 5]] * [
        [1],
        [1],
        [0.02],
    ]
    if seed % 7 == 0:
        matrix[0, seed % 2, seed % 3] = dice.pick(np.nan, np.inf, 1e30)
    options = dice.pick({}, {"border": "clamp"}, {"fill": 300.5}, {"fill": [9, 127.5, -3, 77][:channels]}) | {
        "matrix": matrix[:, : dice.pick(2, 2, 3)],
        "size": dice.pick(dice.integers(1, 40), [3, 300]),
        "mode": mode,
        "data_format": "NCHW",
    }
    with launches() as names, fenced(dice):
        result = sp.warp(image, **options)
    if not checks:
        return names
    with launches() as others, mock.patch.object(picture_plan, "form_of", lambda *_: None):
        np.testing.assert_array_equal(result, sp.warp(image, **options), str(seed))
    assert "kernels:gather" in others
    with sp.backend("reference"):
        np.testing.assert_allclose(result, sp.warp(image, **options), 0, mode == "linear", err_msg=str(seed))
    return names
