"""Correlation and forward warping: what the shared suite's small calls do not reach."""

import numpy as np
import pytest
import torch
from support import oracles
from support.cases import each, make, without
from support.evaluation import assert_close, assert_identical, evaluate, reference, widen
from support.peers import require

import subpixel as sp
import subpixel.nn


def test_taps_are_in_row_major_order_within_each_group():
    b = np.arange(1.0, 13).reshape(1, 2, 2, 3)
    result = sp.correlate(np.ones((1, 2, 1, 1)), b, radius=((0, 1), (1, 1)), dilation=(1, 2), groups=2)
    assert result.ravel().tolist() == [0, 1, 3, 0, 4, 6, 0, 7, 9, 0, 10, 12]


@each(
    {
        "several tiles": make("correlate", 0, 1, 3, (2, 300), to=(3, 290), spread=None, radius=(1, (5, 2))),
        "several chunks": make("correlate", 0, 1, 2, (90,), spread=None, radius=80),
        "beyond a tile": make("correlate", 0, 1, 2, (600,), to=(900,), spread=None, radius=2, dilation=290),
        "many channels": make("correlate", 0, 1, 150, (3, 5), spread=None, groups=2),
        "bundles": make("correlate", 0, 1, 150, (5, 13), spread=0.2, radius=2, groups=2),
        "bundles in a volume": make("correlate", 0, 1, 3, (3, 2, 8), spread=0.1),
        "dilated": make("correlate", 0, 1, 17, (4, 9), radius=(0, 2), dilation=(5, 3)),
    }
)
def test_correlation_of_sizes_that_split_the_work(case, kernels):
    assert_close(kernels.evaluate(case, "float32"), evaluate(case, function=oracles.correlate), 1e-5)


def test_own_indices_as_centres_change_nothing(backend):
    case = make("correlate", radius=(2, 1))
    on_pixels = case.changed(centres=np.zeros((2, 1, 1, 1)) + np.indices((5, 6)))
    assert_close(backend.forward(on_pixels), backend.forward(without(case, "centres")))


def test_correlation_has_the_same_bits_on_any_number_of_threads(threads):
    case, runs = make("correlate", 0, 1, 32, (40, 50), radius=2, spread=0.3), []
    for count in (1, 5):
        threads(count)
        runs.append(evaluate(case, "numpy", "float32"))
    assert_identical(*runs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("operator", ["correlate", "forward_warp"])
def test_a_wild_position_is_outside(operator, dtype, backend):
    case = make(operator, **({"reduce": "mean"} if operator == "forward_warp" else {}))
    (name,), wild = case.coordinates, [np.nan, np.inf, -np.inf, 1e30, 2.0**31, -(2.0**32)]
    positions = case.arrays[name].copy()
    positions[0, 1, 2] = 1000
    expected = {key: widen(array) for key, array in reference(case.changed(**{name: positions})).items()}
    if operator == "correlate":
        expected["output"][0, :, 2, 0] = np.nan
    positions[0, 1, 2] = wild
    assert_close(backend.evaluate(case.changed(**{name: positions}), dtype), expected, 1e-5)


def test_forward_warp_is_splat_at_index_plus_flow(backend):
    case = make("forward_warp")
    input, flow, weight = case.arrays.values()
    assert_close(
        backend.forward(case), sp.splat(input * weight, np.moveaxis(flow + np.indices((5, 6)), 1, -1), (5, 6))
    )


def test_a_mean_is_zero_where_nothing_lands(backend):
    arrays = {"input": [[[8.0, 2, np.inf]]], "flow": [[[1.0, 0, 0]]], "weight": [[[1e-30, 3e-30, 0]]]}
    case = make("forward_warp", reduce="mean").changed(**{name: np.array(x) for name, x in arrays.items()})
    assert_close(backend.forward(case, "float32"), np.array([[[0, 3.5, 0]]]), 1e-6)


def test_the_pyramid_matches_torchvision():
    block = require("torchvision").models.optical_flow.raft.CorrBlock(num_levels=3, radius=2)
    layer, generator = sp.nn.CorrelationPyramid(3, 2), torch.Generator().manual_seed(0)
    shapes = (2, 5, 9, 11), (2, 5, 9, 11), (2, 2, 9, 11), (2, block.out_channels, 9, 11)
    *leaves, grad = (
        torch.randn(x, generator=generator, dtype=torch.float64).requires_grad_() for x in shapes
    )
    fmap1, fmap2, coords = leaves[0], leaves[1], 4 + 3 * leaves[2]
    block.build_pyramid(fmap1, fmap2)
    results = layer(fmap1, layer.build(fmap2), coords), block.index_pyramid(coords)
    ours, theirs = ([x, *torch.autograd.grad(x, leaves, grad, retain_graph=True)] for x in results)
    assert_close(ours, theirs, 1e-6)  # torchvision takes its square root in float32
    assert layer.out_channels == block.out_channels
    with pytest.raises(ValueError, match="num_levels"):
        layer.build(fmap2[..., :3])
    with pytest.raises(ValueError, match="pyramid"):
        layer(fmap1, fmap2, coords)
