"""What is particular to deformable convolution."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import oracles
from support.cases import draw, make, without
from support.evaluation import assert_close, assert_identical, evaluate

from subpixel.core.draw import sides


def plain_convolution(input, offset, weight, padding, **options):
    top, bottom, left, right = sides(padding)
    groups = input.shape[1] // weight.shape[1]
    return (
        F.conv2d(F.pad(input, (left, right, top, bottom)), weight, groups=groups, **options)
        + 0 * offset.sum()
    )


@pytest.mark.parametrize("convention", ["torchvision", "mmcv", "mxnet"])
def test_zero_offsets_give_the_plain_convolution(convention, backend):
    for seed in backend.seeds(10):
        case = without(draw("deform_conv2d", seed), "mask")
        case = case.changed(offset=np.zeros_like(case.arrays["offset"]))
        actual = backend.evaluate(case.changed(convention=convention))
        expected = evaluate(case, function=plain_convolution)
        del actual["offset"], expected["offset"]
        assert_close(actual, expected, where=f"seed {seed}")


@pytest.mark.parametrize(
    "shapes",
    [
        {"channels": 3, "size": (2, 2), "kernel": 3},
        {"size": (1, 6), "kernel": 3},
        {"size": (6, 1), "kernel": 3},
        {"size": (1, 1), "kernel": 5, "padding": 2},
        {"batch": 1, "channels": 6, "size": (5, 5), "kernel": 3, "groups": 2, "offset_groups": 3},
        {"batch": 1, "channels": 6, "groups": 6, "outputs": 2, "offset_groups": 2},
        {"batch": 1, "size": (3, 3), "kernel": 1, "padding": 4, "stride": 5},
    ],
    ids=["below-kernel", "one-row", "one-column", "one-pixel", "crossed-groups", "depthwise", "wide-padding"],
)
def test_awkward_shapes(shapes, backend):
    case = make("deform_conv2d", **shapes)
    assert_close(backend.evaluate(case), evaluate(case, function=oracles.deform_conv2d))


@pytest.mark.parametrize("operator", ["deform_conv2d", "deform_aggregate", "conv_transpose2d"])
def test_padding_forms_mean_the_same(operator):
    for four, forms in {
        (1, 1, 1, 1): [1, np.int64(1), (1, 1), [1]],
        (1, 1, 2, 2): [(1, 2), [1, 2], np.array([1, 2])],
        (1, 0, 2, 3): [[1, 0, 2, 3], ((1, 0), (2, 3)), np.array([[1, 0], [2, 3]], np.int32)],
    }.items():
        case = make(operator, padding=four)
        for form in forms:
            assert_identical(case.run(padding=form), case.run(), where=repr(form))
