"""The sampler's options under the frameworks' transforms, where no value can be looked at."""

import functools
import math

import numpy as np
import pytest
import torch
from support.evaluation import assert_close
from support.peers import require

import subpixel as sp

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
IMAGES, FLOWS = RNG.standard_normal((2, 9, 10, 3)), RNG.uniform(-1, 1, (2, 4, 5, 2))
MATRICES = np.array([[[2.3, 0.2, 0.1], [-0.3, 1.4, 0.4]], [[0.9, 0.1, 2.3], [0.2, 3.1, -1.7]]])
warp = functools.partial(sp.warp, size=(4, 5), data_format="HWC")


def augmented(image, flow, matrix):
    """What a data loader does to one picture and its mask."""
    moved = warp(image, flow, matrix=matrix, fill=(0.5, 0, -1), antialias=True)
    mask = warp(image[..., 0] > 0, flow, matrix=matrix, mode="label")
    return moved * mask[..., None]


def with_gradients(*arrays):
    """The results of a batch, and the gradients of their squares' sum, from PyTorch without a transform."""
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    result = torch.stack([*map(augmented, *tensors)])
    return [result, *torch.autograd.grad(result.square().sum(), tensors)]


def test_vmap_of_grad_in_pytorch():
    tensors = [*map(torch.tensor, (IMAGES, FLOWS, MATRICES))]
    gradients = torch.func.grad(lambda *x: augmented(*x).square().sum(), (0, 1, 2))
    found = [torch.vmap(augmented)(*tensors), *torch.vmap(gradients)(*tensors)]
    assert_close(found, with_gradients(IMAGES, FLOWS, MATRICES))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph(compiler):
    compiled = torch.compile(augmented, fullgraph=True, backend=compiler)
    image, flow = (torch.tensor(x[0], requires_grad=True) for x in (IMAGES, FLOWS))
    for matrix in torch.tensor(MATRICES[0]), MATRICES[1]:
        found, expected = (function(image, flow, matrix) for function in (compiled, augmented))
        assert_close(found, expected)
        assert_close(*[torch.autograd.grad(x.square().sum(), (image, flow)) for x in (found, expected)])


def test_an_exported_program(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, image, flow, matrix):
            return augmented(image, flow, matrix), warp(image, flow, fill=(1, math.nan, 2), mode="spline3")

    first, second = ([torch.tensor(x[item]) for x in (IMAGES, FLOWS, MATRICES)] for item in range(2))
    torch.export.save(torch.export.export(Model(), tuple(first)), tmp_path / "model.pt2")
    found = torch.export.load(tmp_path / "model.pt2").module()(*second)
    torch.testing.assert_close(found, Model()(*second), equal_nan=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_jit_vmap_and_grad_in_jax(backend):
    """In float32, so that the reference has no float64 for its positions."""
    jax = require("jax")
    arrays = [np.float32(x) for x in (IMAGES, FLOWS, MATRICES)]
    gradients = jax.grad(lambda *x: (augmented(*x) ** 2).sum(), (0, 1, 2))
    with sp.backend(backend):
        result, grads = jax.jit(jax.vmap(lambda *x: (augmented(*x), gradients(*x))))(*arrays)
        eager = warp(
            jax.numpy.asarray(arrays[0][0]), matrix=MATRICES[0].tolist(), fill=(1, 2, 3), antialias=True
        )
    assert_close([result, *grads], with_gradients(*map(np.float64, arrays)), 1e-5)
    assert_close(eager, warp(IMAGES[0], matrix=MATRICES[0], fill=(1, 2, 3), antialias=True), 1e-5)
