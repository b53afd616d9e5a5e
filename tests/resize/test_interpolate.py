"""``interpolate`` against PyTorch's function."""

import itertools
import platform

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from support.evaluation import assert_strictly_close, incoming
from support.peers import older

import subpixel as sp

HAS_LANCZOS = "lanczos" in F.interpolate.__doc__
FORMS = [
    *((rank, {"mode": mode}) for rank in (1, 2, 3) for mode in ("nearest", "nearest-exact", "area")),
    *(
        (rank, {"mode": mode, "align_corners": corners})
        for rank, mode in [(1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear")]
        for corners in (None, True)
    ),
    *(
        (2, {"mode": mode, "align_corners": corners, "antialias": True})
        for mode in ("bilinear", "bicubic")
        for corners in (False, True)
    ),
    *([(2, {"mode": "lanczos", "antialias": True})] if HAS_LANCZOS else []),
]
each_form = pytest.mark.parametrize(
    ("rank", "options"), FORMS, ids=["-".join(map(str, (rank, *form.values()))) for rank, form in FORMS]
)


def torchs(array, *args, **options):
    return F.interpolate(torch.from_numpy(array), *args, **options).numpy()


@each_form
def test_matches_torch(rank, options, run_anywhere, random):
    for turn in range(1 if run_anywhere.backend == "triton" else 24):
        input = random.standard_normal((2, 3, *random.integers(2, 10, rank)))
        if turn % 3 == 0:
            target = {"size": random.integers(1, 14, rank).tolist()}
        else:
            factors = random.choice([0.5, 0.7, 1.0, 1.024, 1.25, 2.0, 2.05, 3.3], rank).tolist()
            target = {"scale_factor": factors, "recompute_scale_factor": turn % 3 == 1 or None}
        result = run_anywhere(sp.interpolate, input, **target, **options)
        expected = torchs(input, **target, **options)
        if "antialias" in options and result.shape[3] == 1:
            # PyTorch 2.14 is wrong for a result one pixel wide, and right for its transpose.
            swapped = {name: v[::-1] if isinstance(v, list) else v for name, v in target.items()}
            expected = torchs(input.swapaxes(2, 3).copy(), **swapped, **options).swapaxes(2, 3)
        assert_strictly_close(result, expected, 0, 1e-12, err_msg=f"{input.shape} {target}")


@each_form
def test_gradient_matches_torch(rank, options, run_anywhere, random):
    input, size = random.standard_normal((2, 3, *(7, 4, 3)[:rank])), (3, 9, 5)[:rank]
    tensor = torch.tensor(input, requires_grad=True)
    expected = F.interpolate(tensor, size, **options)
    expected.backward(torch.from_numpy(incoming(expected.shape)))
    _, gradient = run_anywhere.with_gradient(sp.interpolate, input, incoming, size, **options)
    assert_allclose(gradient, tensor.grad, 0, 1e-12)


@each_form
def test_channels_last_format(rank, options, run, random):
    input, size = random.standard_normal((2, 5, *(7, 4, 3)[:rank])), (3, 9, 5)[:rank]
    result = run(sp.interpolate, np.moveaxis(input, 1, -1).copy(), size, data_format="NHWC", **options)
    assert result.flags.c_contiguous
    assert_allclose(np.moveaxis(result, -1, 1), torchs(input, size, **options), 0, 1e-12)


@each_form
def test_uint8_works_in_every_mode(rank, options, run_anywhere, random):
    input, size = random.integers(64, 192, (1, 3, *(7, 4, 3)[:rank]), np.uint8), (3, 9, 5)[:rank]
    result = run_anywhere(sp.interpolate, input, size, **options)
    assert result.dtype == np.uint8
    # Each pass rounds by up to a half, and a filter with negative lobes magnifies that.
    assert np.abs(result - torchs(input.astype(np.float64), size, **options)).max() <= 0.65 * rank


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
@pytest.mark.parametrize("leading", [(), (1,), (130,), (1, 1)], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_picks_the_pixels_that_torch_picks(mode, leading, dtype, run):
    """Its kernels for small and large images, and for float64, settle ties in different ways."""
    fused = (
        platform.machine() not in ("x86_64", "AMD64") or torch.backends.cpu.get_cpu_capability() != "DEFAULT"
    )
    if mode == "nearest-exact" and not fused:
        pytest.skip("PyTorch's picks here assume a fused multiply-add")
    for n, m in itertools.product((2, 4, 6, 14, 20, 26), (6, 22, 23, 41, 46, 47, 55)):
        input = np.tile(np.arange(n, dtype=dtype), (1, 1, *leading, 1))
        size = (*leading, m)
        assert_array_equal(run(sp.interpolate, input, size, mode=mode), torchs(input, size, mode=mode))
    for n, factor in itertools.product((3, 4, 10), (0.7, 1.04, 1.25, 2.04, 2.2)):
        input = np.tile(np.arange(n, dtype=dtype), (1, 1, *leading, 1))
        options = {"scale_factor": (*(1.0,) * len(leading), factor), "mode": mode}
        assert_array_equal(run(sp.interpolate, input, **options), torchs(input, **options))


def test_one_value_serves_all_axes(run, random):
    input = random.standard_normal((1, 2, 3, 4, 5))
    assert_array_equal(run(sp.interpolate, input, np.int64(6)), torchs(input, 6))
    assert_array_equal(run(sp.interpolate, input, None, 2), torchs(input, None, 2))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "area"])
def test_second_derivatives(mode):
    input = torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: sp.interpolate(x, (5, 2), mode=mode).sin(), input)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: sp.interpolate(x, scale_factor=1.5, mode="bilinear"),
        lambda x: sp.interpolate(x, scale_factor=1.5, recompute_scale_factor=True),
        lambda x: sp.interpolate(x, (x.shape[3] + 1, 2 * x.shape[2]), mode="bicubic", antialias=True),
        lambda x: sp.resize(x, scales=(0.7, 2), mode="cubic"),
        lambda x: sp.resize(x, scales=(1.5, 0.7), like="opencv"),
        lambda x: sp.resize(x, (20, 30), mode="linear", keep_aspect_ratio_policy="not_larger"),
    ],
    ids=["scales", "recomputed", "sizes", "float32 scales", "rounded scales", "aspect"],
)
def test_one_graph_serves_all_sizes(call):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        call, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(1) or graph
    )
    for size in (10, 7), (5, 13), (9, 11):
        input = torch.randn(2, 3, *size)
        assert torch.equal(compiled(input), call(input))
    assert len(graphs) == 1 or older("torch", "2.9")  # which may compile again for another rounding
