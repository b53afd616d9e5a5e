"""The sampler's kernel, on the paths that the suite of all backends leaves to its slow run."""

import pytest
import torch
from support.gpu import assert_matches, channels_last, randn, scattered
from support.gpu_cases import warping

import subpixel as sp

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("by", ["flow", "matrix"])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last, scattered])
def test_more_channels_and_positions_than_a_program_takes(arrange, by):
    call, (image, where) = warping(19 if arrange is channels_last else 5, by=by, fill=2.0)
    assert_matches(call, [arrange(image), where])


@pytest.mark.parametrize(
    ("size", "mode", "border"), [((7,), "spline5", "clamp"), ((3, 2, 4), "cubic", "reflect")]
)
def test_other_ranks_to_the_second_order(size, mode, border):
    call, tensors = warping(1, size, mode=mode, border=border)
    assert_matches(call, [tensor[:1] for tensor in tensors], order=1 + (len(size) == 1))


def test_half_precision_values_are_summed_in_float32():
    def call(values, positions):
        return sp.splat(values, positions, (2, 2))

    assert (
        assert_matches(call, [torch.ones(1, 1, 512).bfloat16(), torch.zeros(1, 512, 2)], order=0)[0].max()
        == 512
    )


def test_bytes_are_rounded_as_on_the_cpu():
    call, (image, flow) = warping(border="clamp")
    assert_matches(call, [(99 * image).abs().clamp(max=255).byte(), (2 * flow).round().float() / 2], order=0)


def test_a_listed_matrix():
    assert_matches(lambda input: sp.warp(input, matrix=[[0.1, 1, 0], [1, 0, 0.3]]), [randn(2, 1, 4, 5)])
