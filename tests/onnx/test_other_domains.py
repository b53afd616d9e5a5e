"""Nodes of mmcv, mmdeploy and ONNX Runtime, against torchvision, plain PyTorch and ONNX Runtime."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from support.onnx_graphs import DYNAMO, make_model, normal, run_onnxruntime
from support.peers import require

import subpixel as sp

X = normal(2, 4, 7, 6)
ROIS = np.float32([[1, 1, 2, 9, 11], [0, -2, 0.5, 6.2, 4], [1, 3, 2, 3.5, 2.5]])
TURNED = np.float32([[1, 5, 6, 4, 6, 0.4], [0, 6, 7, 5, 3, -2.0]])


@pytest.fixture
def vision():
    return require("torchvision").ops


def model_of(name, inputs, outputs=1, stored=(), **attributes):
    """One node, whose inputs in the slots ``stored`` are initializers."""
    domain, _, operator = name.rpartition(".")
    arrays, results = {f"x{slot}": x for slot, x in enumerate(inputs)}, [f"y{i}" for i in range(outputs)]
    node = helper.make_node(operator, list(arrays), results, "mine", domain=domain, **attributes)
    constants = {f"x{slot}": arrays.pop(f"x{slot}") for slot in stored}
    model = make_model([node], arrays, results, 13, **constants)
    model.opset_import.extend([helper.make_opsetid(domain, 1)] if domain else [])
    return model


def run(name, inputs, outputs=1, **attributes):
    return sp.onnx.load(model_of(name, inputs, outputs, **attributes))(*map(torch.tensor, inputs))


def assert_as(oracle, name, inputs, fixed=(), **attributes):
    """The same values, and gradients for the float inputs that are not ``fixed``, after pickling."""
    module = pickle.loads(pickle.dumps(sp.onnx.load(model_of(name, inputs, **attributes))))
    tensors = [torch.tensor(x) for x in inputs]
    free = [
        x.requires_grad_() for slot, x in enumerate(tensors) if x.is_floating_point() and slot not in fixed
    ]
    found, expected = (
        [y, *torch.autograd.grad(y.sin().sum(), free)] for y in (module(*tensors), oracle(*tensors))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("domain", "padding"), [("mmcv.", [2, 1]), ("mmdeploy.", [2, 2, 1, 1]), ("", [2, 1])]
)
def test_deformable_convolutions(vision, domain, padding, kernel_calls):
    offset, mask, weight, bias = normal(2, 24, 5, 6), normal(2, 12, 5, 6), normal(6, 2, 3, 2), normal(6)
    options = {"stride": [2, 1], "padding": padding, "dilation": [1, 2], "groups": 2, "deform_groups": 2}

    def oracle(x, offset, mask, weight, bias=None):
        return vision.deform_conv2d(x, offset, weight, bias, (2, 1), (2, 1), (1, 2), mask)

    for inputs in [X, offset, mask, weight, bias], [X, offset, mask, weight]:
        assert_as(oracle, f"{domain}MMCVModulatedDeformConv2d", inputs, **options)
    name, options = f"{domain}MMCVDeformConv2d", options | {"bias": 0, "im2col_step": 32}
    assert_as(lambda x, offset, w: oracle(x, offset, None, w), name, [X, offset, weight], **options)
    assert kernel_calls["cpu.deform_conv2d.backward"] == 3


def test_weights_and_biases_train_but_offsets_and_masks_do_not():
    inputs = [X, normal(2, 2, 7, 6), normal(2, 1, 7, 6), normal(3, 4, 1, 1), normal(3)]
    for name, given, expected in [
        ("mmcv.MMCVModulatedDeformConv2d", inputs, ["x3", "x4"]),
        ("mmdeploy.MMCVDeformConv2d", [*inputs[:2], inputs[3]], ["x2"]),
        (
            "com.microsoft.ConvTransposeWithDynamicPads",
            [X, normal(4, 3, 2, 2), np.int64([0] * 4), normal(3)],
            ["x1", "x3"],
        ),
    ]:
        options = {"stride": 1, "padding": 0} if "MMCV" in name else {}  # as a layer that was given numbers
        module = sp.onnx.load(model_of(name, given, stored=range(1, len(given)), **options))
        module(torch.tensor(X)).sum().backward()
        assert [key for key, weight in module.named_parameters() if weight.grad.any()] == expected


@DYNAMO
def test_a_model_exports_again_as_standard_onnx():
    inputs = [np.float32([[0, 1, 2, 9, 11], [1, 0, 3, 30, 31]]), *MAPS[1:]]
    options = {"featmap_strides": [4.0, 8.0], "finest_scale": 8, "output_height": 2, "output_width": 2}
    module = sp.onnx.load(model_of("mmdeploy.MMCVMultiLevelRoiAlign", inputs, **options))
    tensors = tuple(map(torch.tensor, inputs))
    again = torch.onnx.export(module, tensors, verbose=False).model_proto
    torch.testing.assert_close(run_onnxruntime(again, *inputs), [module(*tensors)])


@pytest.mark.filterwarnings("ignore")
def test_a_node_whose_steps_depend_on_its_boxes_refuses_tracing():
    for name, inputs, options in [
        ("mmcv.MMCVRoIAlignRotated", [X, TURNED], POOLING),
        ("com.microsoft.CropAndResize", [X, normal(1, 4), np.int32([0]), np.int32([2, 2])], {}),
        ("mmcv.NonMaxSuppression", [BOXES[0], SCORES[0, 0]], {"iou_threshold": 0.5}),
    ]:
        with pytest.raises(NotImplementedError, match="cannot be traced"):
            torch.jit.trace(sp.onnx.load(model_of(name, inputs, **options)), tuple(map(torch.tensor, inputs)))


@pytest.mark.parametrize(("mode", "padding", "aligned"), [(0, 0, 0), (1, 1, 1), (2, 2, 0)])
def test_grid_samplers(mode, padding, aligned):
    names = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    inputs = [X, normal(2, 3, 5, 2)]

    def oracle(x, grid):
        return F.grid_sample(x, grid, *names, bool(aligned))

    for name in "mmcv.grid_sampler", "mmdeploy.grid_sampler":
        assert_as(oracle, name, inputs, interpolation_mode=mode, padding_mode=padding, align_corners=aligned)
    options = {"mode": names[0], "padding_mode": names[1], "align_corners": aligned} if mode else {}
    assert_as(oracle, "com.microsoft.GridSample", inputs, **options)


@pytest.mark.parametrize("aligned", [None, 0, 1])
def test_bicubic_interpolation(aligned):
    def oracle(x):
        return F.interpolate(x, scale_factor=(2, 1.5), mode="bicubic", align_corners=bool(aligned))

    assert_as(oracle, "mmdeploy.TRTBicubicInterpolate", [X], scale_factor=[2.0, 1.5], align_corners=aligned)


def test_adaptive_pooling():
    assert_as(
        lambda x, _: F.adaptive_avg_pool2d(x, (3, 4)), "mmdeploy.AdaptiveAvgPool2d", [X, np.int64([3, 4])]
    )


def attend(value, shapes, starts, locations, weights):
    total = 0
    for level, ((height, width), start) in enumerate(zip(shapes.tolist(), starts.tolist(), strict=True)):
        maps = value[:, start : start + height * width].permute(0, 2, 3, 1).reshape(-1, 4, height, width)
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        read = F.grid_sample(maps, grid, align_corners=False)
        total = total + (read * weights[:, :, :, level].transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return total.reshape(len(value), 8, -1).mT


ATTENTION = [
    *(normal(2, 16, 2, 4), np.int64([[3, 4], [2, 2]]), np.int64([0, 12])),
    *(0.5 + 0.3 * normal(2, 5, 2, 2, 3, 2), normal(2, 5, 2, 2, 3)),
]


def test_deformable_attention():
    assert_as(attend, "mmdeploy.MMCVMultiScaleDeformableAttention", ATTENTION, im2col_step=64)


def read_at(x, rows, columns):
    """Bilinear samples at positions in pixels."""
    grid = torch.stack([(2 * columns + 1) / x.shape[3] - 1, (2 * rows + 1) / x.shape[2] - 1], -1)
    return F.grid_sample(x, grid, align_corners=False)


DCNV3 = {"kernel_h": 3, "kernel_w": 3, "stride_h": 2, "stride_w": 1, "pad_h": 1, "pad_w": 0, "dilation_h": 1}
DCNV3 |= {"dilation_w": 2, "group": 2, "group_channels": 2, "offset_scale": 1.5, "im2col_step": 256}


@pytest.mark.parametrize("remove_center", [None, 1])
def test_dcnv3(remove_center):
    taps = [(j, i) for j in (-1, 0, 1) for i in (-1, 0, 1) if i or j or not remove_center]

    def oracle(x, offset, mask):
        offset, mask, groups = offset.unflatten(3, (2, -1, 2)), mask.unflatten(3, (2, -1)), [0, 0]
        for group, (tap, (j, i)) in itertools.product(range(2), enumerate(taps)):
            dx, dy = offset[:, :, :, group, tap].unbind(3)
            rows, columns = (
                2 * torch.arange(4)[:, None] + 1.5 * (i + dy),
                torch.arange(2) + 2 + 1.5 * (2 * j + dx),
            )
            read = read_at(x.permute(0, 3, 1, 2).chunk(2, 1)[group], rows, columns)
            groups[group] = groups[group] + read * mask[:, None, :, :, group, tap]
        return torch.cat(groups, 1).permute(0, 2, 3, 1)

    inputs = [normal(2, 7, 6, 4), normal(2, 4, 2, 4 * len(taps)), normal(2, 4, 2, 2 * len(taps))]
    assert_as(oracle, "mmdeploy.TRTDCNv3", inputs, remove_center=remove_center, **DCNV3)


@pytest.mark.parametrize("name", ["mmcv.MMCVCARAFE", "mmcv.MMCVCARAFENaive"])
def test_carafe(name):
    def oracle(x, masks):
        windows = F.interpolate(F.unfold(x, 3, padding=1).unflatten(2, (7, 6)), scale_factor=2)
        return (windows.unflatten(1, (2, 2, 9)) * masks.unflatten(1, (2, 1, 9))).sum(3).flatten(1, 2)

    assert_as(oracle, name, [X, normal(2, 18, 14, 12)], kernel_size=3, group_size=2, scale_factor=2.0)


POOLING = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": 2}


@pytest.mark.parametrize("aligned", [0, 1])
def test_roi_align(vision, aligned):
    def mean(x, rois):
        return vision.roi_align(x, rois, (2, 3), 0.5, 2, bool(aligned))

    def largest(x, rois):
        return F.max_pool2d(vision.roi_align(x, rois, (4, 6), 0.5, 1, bool(aligned)), 2)

    assert_as(mean, "mmcv.MMCVRoiAlign", [X, ROIS], [1], aligned=aligned, mode="avg", **POOLING)
    assert_as(largest, "mmdeploy.MMCVRoiAlign", [X, ROIS], [1], aligned=aligned, mode="max", **POOLING)


def test_deformable_roi_pooling(vision):
    def oracle(x, rois, offset):
        """Every bin of a box has the same offset, so the box moves."""
        move = 0.25 * offset[:, :, 0, 0] * (rois[:, 3:] - rois[:, 1:3])
        return vision.roi_align(x, rois + F.pad(move.repeat(1, 2), (1, 0)), (2, 3), 0.5, 2, True)

    inputs = [X, ROIS, np.tile(normal(3, 2, 1, 1), (2, 3))]
    options = {
        "pooled_height": 2,
        "pooled_width": 3,
        "spatial_scale": 0.5,
        "sampling_ratio": 2.0,
        "gamma": 0.25,
    }
    assert_as(oracle, "mmcv.MMCVDeformRoIPool", inputs, [1, 2], **options)


def pool_turned(x, rois, scale, clockwise):
    """For aligned boxes that lie inside the map."""
    cx, cy, width, height = (scale * rois[:, 1:5]).T[..., None, None]
    angle = (-1 if clockwise else 1) * rois[:, 5, None, None]
    v, u = height * ((torch.arange(4)[:, None] + 0.5) / 4 - 0.5), width * ((torch.arange(6) + 0.5) / 6 - 0.5)
    rows, columns = v * angle.cos() - u * angle.sin() + cy - 0.5, v * angle.sin() + u * angle.cos() + cx - 0.5
    return F.avg_pool2d(read_at(x[rois[:, 0].long()], rows, columns), 2)


@pytest.mark.parametrize(("domain", "clockwise"), [("mmcv", 0), ("mmdeploy", 1)])
def test_rotated_roi_align(domain, clockwise):
    name, options = f"{domain}.MMCVRoIAlignRotated", POOLING | {"aligned": 1, "clockwise": clockwise}
    assert_as(lambda x, rois: pool_turned(x, rois, 0.5, clockwise), name, [X, TURNED], [1], **options)


MAPS = [normal(2, 4, n, n) for n in (16, 8, 4)]
LEVELS = {"output_height": 2, "output_width": 3, "sampling_ratio": 2, "finest_scale": 4, "aligned": 1}
LEVELS |= {"featmap_strides": [2.0, 4.0, 8.0]}


@pytest.mark.parametrize("growth", [1.0, 1.25])
def test_each_box_is_pooled_from_the_level_of_its_size(vision, growth):
    sides, levels = np.float32([[8, 8], [2, 1], [20, 13], [7.9, 8]]), [1, 0, 2, 0]
    images, centres = np.float32([[0], [1], [1], [0]]), np.full((4, 2), 16, "f4")

    def upright(_, *maps):
        rois = torch.tensor(np.hstack([images, centres - growth * sides / 2, centres + growth * sides / 2]))
        pairs = zip(rois[:, None], levels, strict=True)
        return torch.cat([vision.roi_align(maps[n], roi, (2, 3), 0.5 / 2**n, 2, True) for roi, n in pairs])

    def turned(rois, *maps):
        pairs = zip((rois * torch.tensor([1, 1, 1, growth, growth, 1]))[:, None], levels, strict=True)
        return torch.cat([pool_turned(maps[n], roi, 0.5 / 2**n, True) for roi, n in pairs])

    options = LEVELS | {"roi_scale_factor": growth}
    rois = np.hstack([images, centres - sides / 2, centres + sides / 2])
    assert_as(upright, "mmdeploy.MMCVMultiLevelRoiAlign", [rois, *MAPS], [0], pool_mode=1, **options)
    rois = np.hstack([images, centres, sides, np.full((4, 1), 0.1, "f4")])
    assert_as(turned, "mmdeploy.MMCVMultiLevelRotatedRoiAlign", [rois, *MAPS], [0], clockwise=1, **options)


@pytest.mark.parametrize("size", [(3, 5), (1, 4), (13, 1)])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_crop_and_resize(mode, size):
    rois = np.float32([[0, 0, 1, 1], [0.9, 0.7, 0.1, 0.2], [-0.3, 0.2, 0.8, 1.4], [0.1, 0.3, 1, 1]])
    inputs = [X, rois, np.int32([1, 0, 1, 1]), np.int32(size)]
    model = model_of(
        "com.microsoft.CropAndResize", inputs, stored=[1, 2, 3], mode=mode, extrapolation_value=2.0
    )
    module, x = sp.onnx.load(model), torch.tensor(X, requires_grad=True)
    torch.testing.assert_close([module(x)], run_onnxruntime(model, X))
    (gradient,) = torch.autograd.grad(module(x).sum(), x)  # it is affine in the image
    torch.testing.assert_close((gradient * x).sum(), (module(x) - module(0 * x)).sum(), rtol=1e-4, atol=1e-4)


def test_conv_transpose_with_dynamic_pads():
    inputs = [X, normal(4, 3, 3, 2), np.int64([1, 0, 2, 1]), normal(6)]
    options = {"strides": [2, 3], "group": 2, "output_padding": [1, 0]}
    model = model_of("com.microsoft.ConvTransposeWithDynamicPads", inputs, **options)
    torch.testing.assert_close(
        [sp.onnx.load(model)(*map(torch.tensor, inputs))], run_onnxruntime(model, *inputs)
    )


def test_the_nodes_around_those_in_a_detector():
    indices = np.int64([[3, 0, 3], [1, 2, 0]])
    assert_as(lambda x, at: x[torch.arange(2)[:, None], at], "mmdeploy.GatherTopk", [X, indices])
    inputs = [X, np.ones(4, "f4"), np.zeros(4, "f4")]
    assert_as(
        lambda x, *_: F.instance_norm(x, eps=0.1),
        "mmdeploy.TRTInstanceNormalization",
        inputs,
        [1, 2],
        epsilon=0.1,
    )

    def priors(anchors, *_):
        return torch.cat([anchors + torch.tensor([x, y, x, y]) for y in (0, 4) for x in (0, 8, 16)])

    inputs = [normal(3, 4), np.zeros(2, "i8"), np.zeros(3, "i8")]
    assert_as(priors, "mmdeploy.GridPriorsTRT", inputs, stride_h=4, stride_w=8)


CORNERS = 4 * abs(normal(2, 30, 2))
BOXES = np.concatenate([CORNERS, CORNERS + 2 + abs(normal(2, 30, 2, seed=1))], 2)
SCORES = np.random.default_rng(0).random((2, 3, 30), "f4")
# The same boxes, as a centre, swapped sides and a quarter turn.
QUARTERED = np.dstack(
    [
        (BOXES[..., :2] + BOXES[..., 2:]) / 2,
        BOXES[..., :1:-1] - BOXES[..., 1::-1],
        np.full((2, 30), math.pi / 2),
    ]
).astype("f4")


def kept_by(vision, image, label, most=30):
    boxes, scores = torch.tensor(BOXES[image]), torch.tensor(SCORES[image, label])
    best = scores.topk(most).indices
    return [box for box in best[vision.nms(boxes[best], scores[best], 0.25)].tolist() if scores[box] > 0.5]


def test_suppression(vision):
    inputs = [BOXES[0], SCORES[0, 0]]
    expected = vision.nms(*map(torch.tensor, inputs), 0.25)
    assert torch.equal(run("mmcv.NonMaxSuppression", inputs, iou_threshold=0.25, offset=0), expected)
    rows, kept = run("mmcv.SoftNonMaxSuppression", inputs, 2, iou_threshold=0.25, method=0, min_score=1e-6)
    assert torch.equal(kept, expected) and torch.equal(rows, torch.tensor(np.column_stack(inputs))[kept])

    expected = [[n, c, box] for n in range(2) for c in range(3) for box in kept_by(vision, n, c)]
    assert (
        run("mmdeploy.NMSRotated", [QUARTERED, SCORES], iou_threshold=0.25, score_threshold=0.5).tolist()
        == expected
    )
    halves = [np.float32([[[0, 0, 2, 2, 0], [0, 0, 2, 1, 0]]]), np.float32([[[0.9, 0.8]]])]
    assert len(run("mmdeploy.NMSRotated", halves, iou_threshold=0.5, score_threshold=0.0)) == 2

    boxes = np.float32([[[0, 0, 4, 4], [0, 0, 4, 3], [9, 9, 11, 11], [9, 9, 11, 10.5]]])
    inputs = [boxes, np.float32([[[0.1, 0.9, 0.3, 0.2]]]), np.float32([0.5]), np.float32([0.4])]
    assert run("mmdeploy.NMSMatch", inputs).tolist() == [[0, 0, 1, 0]]


@pytest.mark.parametrize("count", [4, 20])
@pytest.mark.parametrize(("name", "boxes"), [("TRTBatchedNMS", BOXES), ("TRTBatchedRotatedNMS", QUARTERED)])
def test_batched_suppression(vision, name, boxes, count):
    options = {"num_classes": 3, "background_label_id": 1, "iou_threshold": 0.25, "score_threshold": 0.5}
    options |= {"topk": 9, "keep_topk": count, "is_normalized": 0, "clip_boxes": 0, "return_index": 1}
    inputs = [boxes[:, :, None], SCORES.transpose(0, 2, 1)]
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    rows, labels, indices = sp.onnx.load(model_of(f"mmdeploy.{name}", inputs, 3, **options))(*tensors)
    for n in range(2):
        best = sorted((SCORES[n, c, box], c, box) for c in (0, 2) for box in kept_by(vision, n, c, 9))
        best, blank = best[::-1][:count], max(count - len(best), 0)
        assert rows[n].tolist() == [[*boxes[n, i], s] for s, _, i in best] + [[0] * rows.shape[2]] * blank
        assert (
            torch.stack([labels[n], indices[n]], 1).tolist()
            == [[c, i] for _, c, i in best] + [[-1, -1]] * blank
        )
    rows.sum().backward()
    assert labels.dtype == torch.int32 and tensors[1].grad.sum() == (labels >= 0).sum()


@pytest.mark.parametrize(
    ("name", "count", "attributes", "message"),
    [
        ("mmcv.MMCVCornerPool", 1, {}, "operator mmcv.MMCVCornerPool"),
        ("com.microsoft.grid_sampler", 2, {}, "operator com.microsoft.grid_sampler"),
        ("mmcv.grid_sampler", 3, {}, "grid_sampler with 3 inputs and 1 outputs"),
        ("mmcv.grid_sampler", 2, {"padding_mode": 3}, "grid_sampler with padding_mode=3"),
        ("mmcv.grid_sampler", 2, {"padding_mode": "zeros"}, "with attribute padding_mode of type STRING"),
        ("mmcv.MMCVDeformConv2d", 3, {"pads": [1, 1]}, "MMCVDeformConv2d with attribute pads"),
        ("mmcv.MMCVRoiAlign", 2, {"output_height": 2}, "MMCVRoiAlign with no attribute output_width"),
    ],
)
def test_what_is_not_supported_is_refused_at_load(name, count, attributes, message):
    with pytest.raises(NotImplementedError, match=message):
        sp.onnx.load(model_of(name, [X] * count, **attributes))


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        (
            "mmcv.MMCVDeformConv2d",
            [X, normal(2, 2, 7, 6), normal(3, 4, 1, 1)],
            {"deform_groups": 2},
            "contradict",
        ),
        ("mmdeploy.TRTDCNv3", [X, X, X], DCNV3, "group_channels=2 contradict"),
        ("mmdeploy.MMCVMultiLevelRoiAlign", [ROIS, X], LEVELS, "featmap_strides"),
        ("mmdeploy.MMCVMultiLevelRoiAlign", [TURNED, *MAPS], LEVELS, "rois has shape"),
        ("mmcv.MMCVCARAFE", [X, X], {"kernel_size": 1, "group_size": 1, "scale_factor": 1.5}, "scale_factor"),
        (
            "com.microsoft.CropAndResize",
            [X, normal(1, 4), np.int32([2]), np.int32([2, 2])],
            {},
            "batch_indices",
        ),
        ("mmdeploy.NMSRotated", [BOXES, SCORES], {"iou_threshold": 0.5, "score_threshold": 0.0}, "boxes and"),
        (
            "mmdeploy.MMCVMultiScaleDeformableAttention",
            [*ATTENTION[:2], np.int64([4, 0]), *ATTENTION[3:]],
            {},
            "level_start_index",
        ),
    ],
)
def test_a_node_that_contradicts_its_inputs_is_named(name, inputs, attributes, message):
    with pytest.raises(ValueError, match=rf"(?s){message}.*in the ONNX {name} node 'mine'"):
        run(name, inputs, **attributes)
