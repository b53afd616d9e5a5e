"""The RoI Align layers, against torchvision's."""

import pytest
import torch
from support.modules import with_gradients
from support.peers import needs, require
from torch.testing import assert_close

from subpixel import nn

SHAPES = [(200, 256), (250, 180)]


def pyramid():
    sizes = {"0": 64, "skipped": 5, "1": 32, "2": 16, "3": 8}
    return {name: torch.randn(2, 3, size, size, requires_grad=True) for name, size in sizes.items()}


def boxes_of_all_sizes(count):
    corner = torch.rand(count, 2) * 60
    return torch.cat([corner, corner + 2 ** (torch.rand(count, 1) * 6 + 2) * (torch.rand(count, 2) + 0.5)], 1)


def test_roi_align_is_torchvisions():
    x, boxes = pyramid()["1"], [boxes_of_all_sizes(4), boxes_of_all_sizes(2)]
    layers = nn.RoIAlign((3, 2), 0.125, 2, True), require("torchvision").ops.RoIAlign((3, 2), 0.125, 2, True)
    ours, theirs = (with_gradients(layer(x, boxes), [x]) for layer in layers)
    assert_close(ours, theirs)
    assert_close(layers[0](x, torch.cat(boxes), boxes_num=[4, 2]), theirs[0])


@pytest.mark.parametrize("names", [["3", "0", "1", "2"], ["1", "2"], ["2"]])
@pytest.mark.parametrize("counts", [(30, 20), (0, 25)])
def test_multi_scale_is_torchvisions(names, counts):
    maps, boxes = pyramid(), [boxes_of_all_sizes(count) for count in counts]
    boxes[1][0] = torch.tensor([50.0, 10, 20, 40])  # a negative area
    boxes[1][1] = torch.tensor([8.0, 8, 64, 64])  # exactly on the border between two levels
    layers = [
        library.MultiScaleRoIAlign(names, 3, 2, canonical_scale=56)
        for library in (nn, require("torchvision").ops)
    ]
    used = [maps[name] for name in names]
    assert_close(*(with_gradients(layer(maps, boxes, SHAPES), used) for layer in layers))
    assert layers[0].scales == layers[1].scales


@needs("torch", "2.6")
def test_one_exported_program_serves_any_boxes():
    layer, maps = nn.MultiScaleRoIAlign(["0", "1", "2", "3"], 3, 2, canonical_scale=56), pyramid()
    any_count = {0: torch.export.Dim.DYNAMIC}
    dynamic = dict.fromkeys(maps), [any_count, any_count], [(None, None)] * 2
    example = maps, [boxes_of_all_sizes(3), boxes_of_all_sizes(4)], SHAPES
    program = torch.export.export(layer, example, dynamic_shapes=dynamic)
    boxes = [boxes_of_all_sizes(30), boxes_of_all_sizes(11)]
    assert_close(program.module()(maps, boxes, SHAPES), layer(maps, boxes, SHAPES))


def test_compiles_for_any_size():
    torch.compiler.reset()
    layer = nn.MultiScaleRoIAlign(["0", "1", "2", "3"], 3, 2, canonical_scale=56)
    inputs = pyramid(), [boxes_of_all_sizes(9), boxes_of_all_sizes(14)], SHAPES
    assert_close(torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(*inputs), layer(*inputs))


def test_multi_scale_channels_last_nan_and_box_gradients():
    maps, boxes = pyramid(), [boxes_of_all_sizes(9).requires_grad_(), boxes_of_all_sizes(3)]
    boxes[1][2, 0] = torch.nan
    expected = nn.MultiScaleRoIAlign(["0", "1"], 2, 2)(maps, boxes, SHAPES)
    assert expected.isnan().flatten(1).all(1).tolist() == [False] * 11 + [True]
    layer = nn.MultiScaleRoIAlign(["0", "1"], 2, 2, box_grad=True, data_format="NHWC")
    actual = layer({name: x.movedim(1, -1) for name, x in maps.items()}, boxes, SHAPES)
    assert_close(actual, expected.movedim(1, -1), equal_nan=True)
    assert torch.autograd.grad(actual[:9].sum(), boxes[0])[0].abs().sum(1).all()


@pytest.mark.parametrize(
    ("names", "boxes", "shapes", "message"),
    [
        (["9"], [torch.ones(1, 4)], SHAPES, "featmap_names"),
        (["0"], [torch.ones(1, 5)], SHAPES, r"boxes\[0\]"),
        (["0"], [torch.ones(1, 4)] * 3, SHAPES, "2 images"),
        (["0"], [torch.ones(1, 4)], [], "image_shapes"),
    ],
)
def test_bad_arguments(names, boxes, shapes, message):
    with pytest.raises(ValueError, match=message):
        nn.MultiScaleRoIAlign(names, 2, 2)(pyramid(), boxes, shapes)


def test_volumes_of_equal_planes_pool_as_torchvisions_images():
    x, corners = pyramid()["1"], boxes_of_all_sizes(6)
    boxes = torch.cat([corners[:, :2], torch.full((6, 1), 3), corners[:, 2:], torch.full((6, 1), 30)], 1)
    layer, volume = nn.RoIAlign3d((4, 3, 2), 0.125, 2, True), x[:, :, None].expand(-1, -1, 5, -1, -1)
    expected = require("torchvision").ops.roi_align(x, list(corners.split(4)), (3, 2), 0.125, 2, True)
    expected = with_gradients(expected[:, :, None].expand(-1, -1, 4, -1, -1), [x])
    assert_close(with_gradients(layer(volume, boxes.split(4)), [x]), expected)
    assert_close(layer(volume, boxes, boxes_num=[4, 2]), expected[0])
    with pytest.raises(ValueError, match="output_size"):
        nn.RoIAlign3d((3, 2))
