"""RoI Align under ``jit``, where the number of samples is not known."""

import functools
import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.evaluation import assert_close, incoming
from support.peers import require

import subpixel as sp

jax = require("jax")
jnp = jax.numpy

FEATURES = np.random.default_rng(0).standard_normal((2, 3, 40, 90)).astype(np.float32)


@pytest.fixture(autouse=True, params=["cpu", "reference"])
def backend(request):
    with sp.backend(request.param):
        yield


def compare(features, boxes, tolerance=2e-5, **options):
    """Check the result and the gradient against PyTorch's, and return the result."""
    function = functools.partial(sp.roi_align if features.ndim == 4 else sp.roi_align3d, **options)
    tensor = torch.tensor(features, requires_grad=True)
    expected = function(tensor, torch.tensor(boxes, dtype=torch.float32))
    grad = incoming(expected.shape).astype(np.float32)
    expected.backward(torch.from_numpy(grad))

    @jax.jit
    def step(features, boxes):
        result, pullback = jax.vjp(lambda features: function(features, boxes), features)
        return result, *pullback(grad)

    results = step(features, np.array(boxes, np.float32))
    assert_close(results, (expected, tensor.grad), tolerance)
    return np.asarray(results[0])


@pytest.mark.parametrize("mode", ["avg", "max", pytest.param("onnx_max", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("quick_compiler")
def test_adaptive_sampling_has_no_cap(mode):
    boxes = [
        [0, 0.3, 0.1, 88.2, 39.6],
        [1, -300.2, -200.7, 400.1, 300.4],
        [1, 0, 0, 1e9, 30],
        [0, 5, 5, 5, 5],
        [0, 9, 9, 2, 3],
        [1, 0, 0, np.inf, 9],
        [-1, 0, 0, 9, 9],
        [0, np.nan, 0, 9, 9],
    ]
    result = compare(FEATURES, boxes, output_size=(1, 2), aligned=True, mode=mode)
    assert not result[3:7].any()
    assert np.isnan(result[7]).all()


@pytest.mark.parametrize("scale", [1.0, 0.1])
def test_bins_of_whole_pixels_get_torchvisions_sample_count(scale):
    """A reciprocal or a fused product in place of the division would add a sample to some."""
    lengths = 7 * np.arange(1, 13)
    boxes = np.array([[0, start, 0, start + n, 21] for n in lengths for start in (0, 1, 3)]) / scale
    result = compare(FEATURES, boxes, output_size=7, spatial_scale=scale, aligned=True)
    tensors = torch.from_numpy(FEATURES), torch.tensor(boxes, dtype=torch.float32)
    assert_close(result, require("torchvision.ops").roi_align(*tensors, 7, scale, aligned=True), 2e-5)


@pytest.mark.parametrize("options", [{}, {"mode": "max"}], ids=str)
@pytest.mark.parametrize("backend", ["reference"], indirect=True)
@pytest.mark.usefixtures("quick_compiler")
def test_boxes_in_several_chunks(options, monkeypatch):
    monkeypatch.setattr(importlib.import_module("subpixel.ops.roi_align.reference"), "CHUNK", 1200)
    random = np.random.default_rng(1)
    corners = np.sort(random.uniform(-1, 8, (23, 2, 2)), axis=1).reshape(23, 4)
    boxes = np.column_stack([random.integers(2, size=23), corners])
    assert "scan" in str(
        jax.make_jaxpr(lambda x, b: sp.roi_align(x, b, 2, **options))(FEATURES[..., :5, :5], boxes)
    )
    compare(FEATURES[..., :5, :5], boxes, output_size=2, **options)


@pytest.mark.usefixtures("quick_compiler")
def test_a_non_finite_pixel_spoils_only_its_bins():
    features = FEATURES.copy()
    features[0, 1, 2, 2] = np.inf
    boxes = jnp.array([[0, 0, 0, 20, 20], [1, 0, 0, 20, 20]])
    spoiled = ~np.isfinite(sp.roi_align(jnp.asarray(features), boxes, 2))
    assert np.argwhere(spoiled).tolist() == [[0, 1, 0, 0]]


@pytest.mark.usefixtures("quick_compiler")
def test_a_bad_index_raises_where_it_can_be_read_and_is_nan_under_jit():
    features, boxes = (
        jnp.asarray(FEATURES),
        jnp.array([[0, 1, 1, 5, 5], [2, 1, 1, 5, 5], [np.nan, 1, 1, 5, 5]]),
    )
    with pytest.raises(ValueError, match="box 1"):
        sp.roi_align(features, boxes, 1)
    result = jax.jit(sp.roi_align, static_argnums=2)(features, boxes, 1)
    assert np.isnan(result).reshape(3, 3).tolist() == [[False] * 3, [True] * 3, [True] * 3]


@pytest.mark.usefixtures("quick_compiler")
def test_every_form_of_boxes():
    rows = np.array([[0, 1, 2, 8, 9], [1, 3, 1, 20, 7], [1, 0, 0, 4, 4]])
    expected = sp.roi_align(FEATURES, rows, 2)
    features, corners = jnp.asarray(FEATURES), jnp.asarray(rows[:, 1:])
    assert_close(sp.roi_align(features, [corners[:1], corners[1:]], 2), expected, 1e-5)
    assert_close(sp.roi_align(features, corners, 2, boxes_num=[1, 2]), expected, 1e-5)
    traced = jax.jit(lambda counts: sp.roi_align(features, corners, 2, boxes_num=counts))
    assert_close(traced(jnp.array([1, 2])), expected, 1e-5)
    assert sp.roi_align(features, [], 2, mode="max").shape == (0, 3, 2, 2)


@pytest.mark.usefixtures("quick_compiler")
def test_boxes_get_no_gradient_unless_asked():
    gradient = jax.grad(lambda boxes: sp.roi_align(jnp.asarray(FEATURES), boxes, 2).sum())
    assert not gradient(jnp.array([[0, 1.2, 2.3, 8.1, 9.4]])).any()


@pytest.mark.usefixtures("quick_compiler")
def test_shard_map():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("boxes",))
    whole, split = jax.sharding.PartitionSpec(), jax.sharding.PartitionSpec("boxes")
    function = functools.partial(sp.roi_align, output_size=2, mode="max")
    boxes = np.array([[1, 1.2, 2.3, 8.1, 9.4]], np.float32)
    sharded = jax.shard_map(function, mesh=mesh, in_specs=(whole, split), out_specs=split)
    assert_close(jax.jit(sharded)(FEATURES, boxes), function(FEATURES, boxes), 1e-5)


TRAIN = """
import jax, numpy as np, subpixel as sp

random = np.random.default_rng(0)
features = random.standard_normal((2, 256, 100, 152), np.float32)
corner, size = random.uniform(0, 500, (512, 2)), random.uniform(32, 290, (512, 2))
boxes = np.column_stack([random.integers(2, size=512), corner, corner + size]).astype(np.float32)
loss = lambda features, boxes: (sp.roi_align(features, boxes, 7, 1 / 8, aligned=True) ** 2).sum() / 2
gradient = np.asarray(jax.jit(jax.grad(loss))(features, boxes))
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])

result, pullback = sp.vjp(sp.roi_align, features, boxes, 7, 1 / 8, aligned=True)
np.testing.assert_allclose(gradient, pullback(result)["input"], atol=1e-4)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_512_adaptive_boxes_train_within_2_gb():
    finished = subprocess.run([sys.executable, "-c", TRAIN], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    assert int(finished.stdout) * 1024 < 2e9


@pytest.mark.parametrize("mode", ["avg", pytest.param("max", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("quick_compiler")
def test_adaptive_sampling_of_a_volume(mode):
    boxes = [
        [0, 0.3, 0.1, 1.2, 8.2, 9.6, 37.1],
        [1, -30.2, -20.7, -9.4, 40.1, 30.4, 1e9],
        [-1, 0, 0, 0, 9, 9, 9],
    ]
    compare(FEATURES.reshape(2, 3, 40, 10, 9), boxes, output_size=(3, 1, 2), aligned=True, mode=mode)
