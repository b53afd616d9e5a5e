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


def shrinking(rank, is_projective):
    """A matrix for each of two items, one of which shrinks only slightly."""
    matrix = torch.eye(rank + 1, dtype=torch.float64).repeat(2, 1, 1)
    matrix[:, :rank, :rank] *= torch.tensor([2.3, 1.2]).reshape(2, 1, 1)
    matrix[:, :rank] += randn(2, rank, rank + 1) / 9
    matrix[:, rank, :rank] = 0.02
    return matrix[:, : rank + is_projective]


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "arrange"), [(2, torch.clone), (11, channels_last)])
def test_a_flow_with_a_matrix_and_a_fill_for_each_channel(channels, arrange):
    def call(input, flow, matrix):
        return sp.warp(input, flow, matrix=matrix, size=(5, 6), fill=range(channels))

    assert_matches(call, [arrange(randn(2, channels, 9, 10)), randn(1, 2, 5, 6), shrinking(2, channels == 2)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "mode", "order"),
    [((9, 10), "linear", 1), ((9,), "cubic", 2), ((5, 4, 6), "linear", 0)],
)
def test_antialiasing(size, mode, order):
    def call(input, matrix):
        return sp.warp(input, matrix=matrix, size=4, mode=mode, fill=0.5, antialias=True)

    assert_matches(call, [randn(2, 1, *size), shrinking(len(size), len(size) == 2)], order)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "channels", "dtype"),
    [
        ((9, 17), 9, torch.int16),
        ((5, 6, 7), 1, torch.uint8),
        ((9, 17), 1, torch.bool),
        ((40,), 2, torch.int64),
    ],
)
def test_labels_win_as_on_the_cpu(size, channels, dtype):
    """Flows of quarters make many ties."""
    call, (image, flow) = warping(channels, size, mode="label", fill=1)
    labels = image.round().to(torch.int8).to(dtype).movedim(1, -1).contiguous().movedim(-1, 1)
    assert_matches(call, [labels, (4 * flow).round().float() / 4], order=0)
