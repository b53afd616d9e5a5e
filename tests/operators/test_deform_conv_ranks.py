"""Deformable convolution of signals and volumes."""

import numpy as np
import pytest
import torch
from support.cases import draw, make, without
from support.convolutions import by_grid_sample
from support.evaluation import assert_close, assert_identical, derivatives, evaluate, reference, tensors

import subpixel as sp
from subpixel.cpu import views
from subpixel.cpu.deformable import plan

OPERATORS = {1: "deform_conv1d", 3: "deform_conv3d"}
every_rank = pytest.mark.parametrize("rank", OPERATORS)
every_convention = pytest.mark.parametrize("convention", ["torchvision", "mmcv", "mxnet"])


def on_borders(case):
    """Offsets in halves, so that samples lie exactly on pixels and borders."""
    return case.changed(offset=np.round(case.arrays["offset"] * 2) / 2)


def with_axis(function, axis):
    """``function`` in place of the one with an axis fewer, whose samples do not move along the new one."""

    def call(input, offset, weight, mask, bias, **options):
        rank = input.ndim - 2
        parts = list(offset.unflatten(1, (-1, rank)).unbind(2))
        parts.insert(axis, torch.zeros_like(parts[0]))
        arrays = input, torch.stack(parts, 2).flatten(1, 2), weight, mask
        *arrays, mask = (array.unsqueeze(2 + axis) for array in arrays)
        padding = [options.pop("padding")] * rank
        padding.insert(axis, 0)
        return function(*arrays, bias, padding=padding, mask=mask, **options).squeeze(2 + axis)

    return call


@every_convention
def test_a_signal_is_an_image_of_one_row(convention, backend):
    case = on_borders(make("deform_conv1d", size=(5,), offset_groups=2, convention=convention))
    assert_close(backend.evaluate(case), reference(case, function=with_axis(sp.deform_conv2d, 0)))


@every_convention
@pytest.mark.parametrize("axis", range(3))
def test_a_flat_volume_is_an_image(axis, convention, kernels):
    case = on_borders(make("deform_conv2d", batch=1, size=(3, 4), kernel=2, convention=convention))
    with kernels.running("deform_conv3d"):
        actual = evaluate(case, function=with_axis(sp.deform_conv3d, axis))
    assert_close(actual, reference(case))


@every_rank
@every_convention
def test_borders_match_the_reference(rank, convention, kernels):
    for seed in kernels.seeds(8):
        case = on_borders(draw(OPERATORS[rank], seed)).changed(convention=convention)
        assert_close(kernels.evaluate(case), reference(case), where=f"seed {seed}")


@every_rank
@pytest.mark.parametrize("masked", [True, False])
def test_derivatives_up_to_the_last_term_of_a_jet(rank, masked, kernels):
    """The fourth is the first to use a volume's mixed derivative along all three axes as a coefficient."""
    case = make(OPERATORS[rank], batch=1, channels=2, size=(2,) * rank, kernel=1, padding=0, outputs=2)
    case = case if masked else without(case, "mask")
    with kernels.running(case.operator):
        actual = derivatives(case.positional, tensors(case, requires_grad=True), rank + 1)
    with sp.backend("reference"):
        expected = derivatives(case.positional, tensors(case, requires_grad=True), rank + 1)
    assert_close(actual, expected, 1e-10)


@pytest.mark.parametrize(
    "choices",
    [
        {"size": (9, 10, 11), "channels": 32, "outputs": 19, "kernel": 3},
        {"size": (7, 6, 9), "channels": 70, "outputs": 5, "kernel": 3, "stride": (1, 2, 1)},
        {"size": (12, 5, 6), "channels": 24, "offset_groups": 3, "groups": 2, "kernel": (3, 1, 3)},
        {"size": (1, 30, 7), "channels": 17, "groups": 17, "outputs": 1, "kernel": (1, 2, 3)},
        {"size": (3001,), "channels": 67, "outputs": 21, "kernel": 9, "dilation": 3},
    ],
    ids=["one-slice", "odd-blocks", "crossed-groups", "depthwise", "signal"],
)
def test_any_split_of_the_work(choices, threads, kernel_calls, monkeypatch):
    monkeypatch.setattr(views, "_GRAIN", 1)
    case = make(OPERATORS[len(choices["size"])], batch=1, **choices)
    case = case.changed(offset=case.arrays["offset"].astype(np.float16))  # float32 adds these exactly
    expected = evaluate(case, function=by_grid_sample)
    for count in (1, 3, 16):
        threads(count)
        actual = evaluate(case, "numpy", "float32")
        assert_close(actual, expected, 1e-5, where=f"{count} threads")
        assert_identical(evaluate(case, "numpy", "float32"), actual)
    assert kernel_calls[f"cpu.{case.operator}.backward"] == 6


def test_one_large_volume_feeds_sixteen_threads():
    size = (64, 128, 128)
    problem = plan.convolution((1, 32, *size), (32, 32, 3, 3, 3), size, (1,) * 3, (1,) * 6, (1,) * 3, 8, 1, 1)
    planes = 4 * 27 * 4 * int(np.prod(size))  # bytes of the offsets and the mask
    split = plan.plan_split(problem, views.FLOAT32, 16, True, True, 4 * planes).record
    assert split.teams * split.part_count >= 15


@every_rank
def test_a_nan_spoils_only_its_output_and_a_far_sample_is_zero(rank, backend):
    case = make(OPERATORS[rank], batch=1, size=(3,) * rank, kernel=1, padding=0)
    expected, offset = backend.forward(case).copy(), case.arrays["offset"].copy()
    for pixel, value in enumerate((np.nan, np.inf, -1e30)):
        offset.reshape(rank, -1)[pixel % rank, pixel] = value
        expected.reshape(3, -1)[:, pixel] = np.nan if np.isnan(value) else case.arrays["bias"]
    assert_close(backend.forward(case.changed(offset=offset)), expected)


@pytest.mark.parametrize(
    ("rank", "sides", "forms"),
    [
        (1, (1, 1), [1, (1,), [[1, 1]], "same"]),
        (1, (0, 2), [[0, 2], ((0, 2),)]),
        (3, (1, 1, 0, 0, 2, 2), [(1, 0, 2), np.array([1, 0, 2])]),
        (3, (1, 0, 2, 1, 0, 3), [((1, 0), (2, 1), (0, 3))]),
        (3, (1, 1, 0, 1, 0, 1), ["same"]),
        (3, (0,) * 6, [0, "valid"]),
    ],
)
def test_padding_forms_mean_the_same(rank, sides, forms):
    case = make(OPERATORS[rank], kernel=(3, 2, 2)[:rank], padding=sides)
    for form in forms:
        assert_identical(case.run(padding=form), case.run(), where=repr(form))


@every_rank
def test_errors_explain_common_mistakes(rank):
    case = make(OPERATORS[rank], size=(5,) * rank, channels=6, outputs=7, kernel=3)
    with pytest.raises(ValueError, match="padding='same'"):
        case.run(padding=0)
    with pytest.raises(ValueError, match="WIO order"):
        case.run(weight=np.moveaxis(case.arrays["weight"], (0, 1), (-1, -2)))


@every_rank
def test_an_operator_refuses_the_arrays_of_another_rank(rank):
    input, offset, mask, weight, bias = tensors(make("deform_conv2d"))
    sp.deform_conv2d(input, offset, weight, padding=1)  # registers the operators
    with pytest.raises(ValueError, match="cannot take arrays of shapes"):
        getattr(torch.ops.subpixel, OPERATORS[rank])(
            input, offset, mask, weight, bias, [1, 1], [1] * 4, [1, 1], "mmcv", "auto"
        )
