"""Exported files are valid, and give our values in ONNX Runtime and when imported again."""

import collections
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.exporting import MOSTLY_TORCHSCRIPT, Calls, export
from support.onnx_graphs import DYNAMO, in_onnxruntime, run_onnxruntime

import subpixel as sp
from subpixel.core.record import OPERATORS
from subpixel.ops.resize import COORDINATE_MODES, NEAREST_MODES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IMAGE = (0, 2, 3)  # the dynamic axes


def assert_same_values(model, calls, inputs, tolerance=2e-5, runtime=True):
    expected = dict(zip(calls, Calls(calls)(inputs), strict=True))
    imported = sp.onnx.load(model)(*inputs)
    results = {"import": imported if len(calls) > 1 else [imported]}
    if runtime:
        results["ONNX Runtime"] = run_onnxruntime(model, *inputs)
    wrong = []
    for runner, outputs in results.items():
        for (name, want), got in zip(expected.items(), outputs, strict=True):
            if (got.shape, got.dtype) != (want.shape, want.dtype):
                wrong.append(f"{runner}, {name}: {got.shape} {got.dtype}, not {want.shape} {want.dtype}")
            elif not torch.allclose(got, want, rtol=tolerance, atol=tolerance):
                wrong.append(f"{runner}, {name}: off by {(got - want).abs().max()}")
    assert not wrong, "\n".join([f"at {tuple(inputs[0].shape)}:", *wrong])


def operators(model):
    assert {node.domain for node in model.graph.node} == {""}
    return collections.Counter(node.op_type for node in model.graph.node)


def deform_inputs(batch=2, height=9, width=8):
    shapes = [(batch, channels, height, width) for channels in (6, 3 * 12, 3 * 6)]
    input, offset, mask = (torch.randn(shape) for shape in shapes)
    return [input, 2 * offset, mask, torch.randn(4, 3, 2, 3), torch.randn(4)]


def halved(array):
    return array[:, :, ::2]


def nhwc(array):
    return array.permute(0, 2, 3, 1)


SIDES = (1, 0, 3, 1)
DEFORM = {
    "v1": lambda x, o, m, w, b: sp.deform_conv2d(x, o, w, padding=(0, 1, 1, 1)),
    "v2": lambda x, o, m, w, b: sp.deform_conv2d(x, halved(o), w, b, (2, 1), SIDES, (1, 2), halved(m)),
    "mask only": lambda x, o, m, w, b: sp.deform_conv2d(
        x, o, w, None, 1, SIDES, (1, 2), m, convention="mmcv"
    ),
    "mxnet": lambda x, o, m, w, b: sp.deform_conv2d(x, o, w, b, 1, SIDES, (1, 2), convention="mxnet"),
    "mxnet on pixels": lambda x, o, m, w, b: sp.deform_conv2d(
        x, halved(o).round(), w, b, (2, 1), SIDES, (1, 2), halved(m), convention="mxnet"
    ),
    "nhwc": lambda x, o, m, w, b: sp.deform_conv2d(
        nhwc(x), nhwc(o), w, b, 1, SIDES, (1, 2), data_format="NHWC"
    ),
}
AGGREGATE = {
    "aggregate": lambda x, o, m, w, b: sp.deform_aggregate(nhwc(x), nhwc(o), nhwc(m), 3, 1, 1),
    "stretched": lambda x, o, m, w, b: sp.deform_aggregate(
        x, halved(o), halved(m), (2, 3), (2, 1), SIDES, (1, 2), offset_scale=1.5, data_format="NCHW"
    ),
    "no centre": lambda x, o, m, w, b: sp.deform_aggregate(
        x, o[:, :32], m[:, :16], 3, 1, 1, remove_center=True, data_format="NCHW"
    ),
}


def test_deformable_convolution_and_aggregation():
    calls = {**DEFORM, **AGGREGATE}
    model = export(calls, deform_inputs(), [IMAGE, IMAGE, IMAGE, (), ()])
    assert operators(model)["DeformConv"] == len(DEFORM)
    for size in [(2, 9, 8), (3, 6, 11), (1, 1, 2)]:
        assert_same_values(model, calls, deform_inputs(*size))


@DYNAMO
def test_an_offset_keeps_its_fraction_on_a_long_axis():
    """Float32 holds the last positions to 1/64 of a pixel, and the pixels alternate between 0 and 1."""
    calls = {
        "aggregate": lambda x, o: sp.deform_aggregate(
            x, o[:, :2], o[:, 2:] + 1, 1, (1, 50_000), data_format="NCHW"
        ),
        "volume": lambda x, o: sp.deform_conv3d(
            x[None], o.roll(2, 1)[:, :, None], torch.ones(1, 1, 1, 1, 1), stride=(1, 1, 50_000)
        ),
    }
    x, offset = torch.arange(200_002.0).reshape(1, 1, 1, -1) % 2, torch.zeros(1, 3, 1, 5)
    offset[:, 0] = 0.1
    for result in run_onnxruntime(export(calls, [x, offset]), x, offset):
        torch.testing.assert_close(result.ravel(), torch.full((5,), 0.1), rtol=0, atol=1e-7)


def test_transposed_convolution():
    def call(*arguments, **options):
        return lambda x, w, b: sp.conv_transpose2d(x, w, b, *arguments, groups=2, **options)

    calls = {
        "plain": call(2),
        "uneven": call((2, 3), (1, 0, 2, 1), (1, 2), dilation=(2, 1)),
        "beyond the stride": call(1, 0, 2, dilation=3),
        "same_lower": call(2, "same_lower"),
        "short kernel": call(5, "same_upper"),
        "same": call(2, "same"),
        "sized": lambda x, w, b: sp.conv_transpose2d(
            x, w, None, 2, 1, output_size=[2 * n for n in x.shape[2:]]
        ),
    }
    weights = [torch.randn(4, 3, 3, 3), torch.randn(6)]
    model = export(calls, [torch.randn(2, 4, 5, 6), *weights], [IMAGE, (), ()])
    assert operators(model)["ConvTranspose"] == len(calls)
    for shape in [(2, 4, 5, 6), (3, 4, 8, 3)]:
        assert_same_values(model, calls, [torch.randn(shape), *weights])


def roi_inputs(batch, height, width, count):
    corners = torch.rand(count, 2) * 12 - 3
    images = torch.arange(count)[:, None] % (batch + 1) - 1  # −1 pads
    boxes = torch.cat([images, corners, corners + torch.rand(count, 2) * 12], 1)
    return [torch.randn(batch, 12, height, width), boxes]


@pytest.mark.parametrize("opset", [None, 11, 13, 16, 18], ids=lambda n: f"torchscript-{n}" if n else "dynamo")
def test_roi_align(opset):
    def call(*arguments, **options):
        return lambda x, boxes: sp.roi_align(x, boxes, (2, 3), *arguments, **options)

    calls = {
        "adaptive": call(0.7),
        "aligned": call(0.5, 2, True),
        "onnx_max": call(1.0, 2, mode="onnx_max"),
        "adaptive onnx_max": call(1.0, 0, True, mode="onnx_max"),
        "max": call(1.0, 3, mode="max"),
        "aligned max": call(1.0, 2, True, mode="max"),
        "position-sensitive": call(0.8, -1, True, position_sensitive=True),
        "list": lambda x, boxes: sp.roi_align(x, [boxes[:, 1:]], 2),
        "nhwc": lambda x, boxes: sp.roi_align(nhwc(x), boxes, 3, data_format="NHWC"),
    }
    model = export(calls, roi_inputs(2, 9, 8, 7), [IMAGE, (0,)], dynamo=opset is None, opset=opset)
    assert operators(model)["RoiAlign"] == len(calls) + (4 if opset in (11, 13) else 0)
    for size in [(2, 9, 8, 7), (3, 5, 13, 40), (1, 4, 4, 0)]:
        x, boxes = roi_inputs(*size)
        boxes[::4, 3], boxes[::5, 4] = boxes[::4, 1] + 0.3, boxes[::5, 2] + 0.1  # under a pixel
        assert_same_values(model, calls, [x, boxes])


def test_thin_aligned_boxes_below_opset_16():
    """Their bins' lengths are whole numbers, at which one rounding would add a sample."""
    calls = {ratio: lambda x, b, ratio=ratio: sp.roi_align(x, b, (2, 3), 1, ratio, True) for ratio in (0, 2)}
    low = torch.rand(200, 2) * 20
    extents = torch.tensor([[9, 0.4], [0.7, 4], [0, 5], [-2, -0.5], [0.2, 0.9]]).repeat(40, 1)
    inputs = [torch.randn(1, 2, 32, 32), torch.cat([torch.zeros(200, 1), low, low + extents], 1)]
    assert_same_values(export(calls, inputs, dynamo=False, opset=11), calls, inputs)


def attention_inputs(batch, queries, levels):
    locations = torch.rand(batch, queries, 2, len(levels), 4, 2) * 1.6 - 0.3
    locations[0, 0, 0, 0, 0] = torch.inf
    value = torch.randn(batch, sum(h * w for h, w in levels), 2, 3)
    return [value, torch.tensor(levels), locations, torch.rand(locations.shape[:-1])]


def test_deformable_attention():
    calls, rows = {"attention": sp.deform_attention}, (0, 1)
    model = export(calls, attention_inputs(2, 5, [(4, 6), (2, 3)]), [rows, (), rows, rows])
    assert operators(model)["GridSample"] == 2
    assert_same_values(model, calls, attention_inputs(3, 7, [(5, 3), (1, 1)]))


def interpolation(**options):
    return lambda x: sp.interpolate(x, **options)


def resizing(**options):
    return lambda x: sp.resize(x, **options)


def placed(coordinates, **options):
    return resizing(coordinate_transformation_mode=coordinates, **options)


STANDARD = {
    "double": interpolation(scale_factor=2),
    "triple, exact": interpolation(scale_factor=(3, 0.5), mode="nearest-exact"),
    "bilinear": interpolation(size=(7, 30), mode="bilinear"),
    "computed size": lambda x: sp.interpolate(x, [2 * n + 1 for n in x.shape[2:]], mode="bicubic"),
    "inexact scale": interpolation(scale_factor=(0.7, 1.3), mode="bilinear"),
    "aligned": interpolation(scale_factor=1.7, mode="bicubic", align_corners=True),
    "recomputed": interpolation(scale_factor=0.6, mode="bilinear", recompute_scale_factor=True),
    "antialias": interpolation(size=(5, 33), mode="bicubic", antialias=True),
    "float32 scale": resizing(scales=(0.7, 2.5), mode="linear"),
    "pillow": resizing(sizes=(6, 9), mode="linear", like="pillow"),
    "tensorflow": resizing(sizes=(17, 9), mode="cubic", like="tensorflow"),
    "symmetric": placed("half_pixel_symmetric", scales=(1.75, 0.75), mode="linear"),
    "crop": placed("tf_crop_and_resize", sizes=(5, 6), mode="linear", roi=(0.1, -0.2, 0.8, 1.3)),
    "policy": resizing(sizes=(11, 11), mode="linear", keep_aspect_ratio_policy="not_larger"),
    "nhwc": lambda x: sp.resize(nhwc(x), (6, 5), mode="cubic", data_format="NHWC"),
    "hwc": lambda x: sp.resize(nhwc(x)[0], (8, 5), mode="cubic", data_format="NHWC"),
    "one axis": lambda x: sp.interpolate(x[:, :, 0], 9, mode="linear"),
}
SPELLED_OUT = {
    "torch's picks": interpolation(size=(46, 22)),
    "torch's picks, large": interpolation(size=(46, 122)),
    "torch's exact picks": interpolation(size=(41, 41), mode="nearest-exact"),
    "torch's exact picks, large": interpolation(size=(141, 41), mode="nearest-exact"),
    "torch's float64 picks": lambda x: sp.interpolate(x.double(), (46, 122)),
    "torch's shortcut": interpolation(scale_factor=(2.05, 1.1)),
    "area": interpolation(size=(3, 17), mode="area"),
    "opencv's picks": resizing(scales=(1.5, 0.7), like="opencv"),
    "pillow's picks": resizing(sizes=(21, 39), like="pillow"),
    "tensorflow's picks": resizing(sizes=(41, 39), like="tensorflow"),
}
ONLY_AT_FIXED_SIZES = {
    "mode='lanczos'": interpolation(size=(5, 33), mode="lanczos", antialias=True),
    "antialias and align_corners": interpolation(size=5, mode="bilinear", antialias=True, align_corners=True),
    "like='opencv' and fractional scales": resizing(scales=(0.55, 1.3), mode="linear", like="opencv"),
    "tf_half_pixel_for_nn": placed("tf_half_pixel_for_nn", sizes=(9, 9), mode="linear"),
}
SHAPES = [(2, 3, 14, 26), (1, 3, 10, 20), (3, 3, 2, 3), (1, 3, 70, 90)]


@pytest.mark.parametrize(
    ("calls", "nodes"), [(STANDARD, len(STANDARD)), (SPELLED_OUT, 0)], ids=["node", "taps"]
)
def test_resize_at_dynamic_sizes(calls, nodes):
    model = export(calls, [torch.randn(SHAPES[0])], [IMAGE])
    assert operators(model)["Resize"] == nodes
    for shape in SHAPES:
        assert_same_values(model, calls, [torch.randn(shape)], 1e-4)


@pytest.mark.parametrize("opset", [11, 13, 19])
def test_resize_with_the_torchscript_exporter(opset):
    """``interpolate`` is PyTorch's own there, so ``resize`` stands in for it."""
    newer = ["pillow", "symmetric", "policy"] if opset == 19 else []
    calls = {name: STANDARD[name] for name in ["float32 scale", "crop", "tensorflow", *newer]} | {
        "nhwc": lambda x: sp.resize(nhwc(x), (6, 5), mode="linear", data_format="NHWC"),
        "hwc": lambda x: sp.resize(nhwc(x)[0], (8, 5), mode="linear", data_format="NHWC"),
        "computed size": lambda x: sp.resize(x, [2 * n + 1 for n in x.shape[2:]], mode="cubic"),
        "the example's size": resizing(sizes=SHAPES[0][2:], mode="linear"),
        "inexact scale": resizing(scales=(0.7, 1.3), mode="linear", like="torch"),
        "double": resizing(scales=(2, 2), like="torch"),
        "area": resizing(sizes=(3, 17), mode="area", like="torch"),
    }
    model = export(calls, [torch.randn(SHAPES[0])], [IMAGE], dynamo=False, opset=opset)
    assert operators(model)["Resize"] == len(calls) - 1
    for shape in SHAPES:
        assert_same_values(model, calls, [torch.randn(shape)], 1e-4)


def test_the_torchscript_exporter_folds_fixed_lengths_exactly():
    """It divides integers in float32, which these products exceed."""
    calls = {
        "policy": resizing(sizes=(1, 9_001), axes=(2, 3), keep_aspect_ratio_policy="not_smaller"),
        "area": resizing(sizes=(1, 9_001), mode="area", like="torch"),
        "exact": resizing(sizes=(1, 9_001)),
        "scales": resizing(scales=(1, 0.7)),
        "torch": resizing(scales=(1, 0.7), like="torch"),
    }
    inputs = [torch.randn(1, 1, 1, 12_340)]
    assert_same_values(export(calls, inputs, dynamo=False, opset=13), calls, inputs)


@MOSTLY_TORCHSCRIPT
def test_nearest_picks_are_the_same_for_many_pairs_of_lengths(dynamo):
    calls = {
        "torch": lambda x, size: sp.interpolate(x, size.shape),
        "torch, exact": lambda x, size: sp.interpolate(x, size.shape, mode="nearest-exact"),
        "torch, float64": lambda x, size: sp.interpolate(x.double(), size.shape, mode="nearest-exact"),
        "opencv": lambda x, size: sp.resize(x, size.shape, like="opencv"),
        "pillow": lambda x, size: sp.resize(x, size.shape, like="pillow"),
        "tensorflow": lambda x, size: sp.resize(x, size.shape, like="tensorflow"),
    }
    calls |= {
        "onnx": lambda x, size: sp.resize(x, size.shape),
        "resize like torch": lambda x, size: sp.resize(x, size.shape, like="torch"),
        "jax": lambda x, size: sp.resize(x, size.shape, like="jax"),
        "one image": lambda x, size: sp.resize(x[0, 0], scales=(2.05, 1), like="torch"),
        "mask": lambda x, size: sp.interpolate(x.long() + 2**53, scale_factor=2),
        "kept by opencv": lambda x, size: sp.resize(x, scales=(1.1, 0.99), like="opencv"),
    }
    assert_same_picks(calls, dynamo)


def assert_same_picks(calls, dynamo):
    example = [torch.ones(2, 1, 5, 6), torch.ones(7, 8)]
    model = export(calls, example, [IMAGE, (0, 1)], dynamo=dynamo, opset=None if dynamo else 11)
    run = in_onnxruntime(model)
    sizes = torch.cat([torch.randint(1, 130, (300, 4)), torch.randint(1, 9, (40, 4))]) + torch.tensor(
        [2, 2, 0, 0]
    )
    for height, width, *size in sizes.tolist():
        inputs = torch.arange(float(height * width)).reshape(1, 1, height, width), torch.ones(size)
        for (name, call), got in zip(calls.items(), run(*inputs), strict=True):
            assert torch.equal(got, call(*inputs)), (name, height, width, size)
    return model


@MOSTLY_TORCHSCRIPT
def test_exact_nearest_picks_in_every_coordinate_mode(dynamo):
    def call(coordinates, rounding, scales=None, **options):
        options |= {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        if coordinates == "tf_crop_and_resize":
            options |= {"roi": (0.1, 4 / 3, 0.9, -0.25), "extrapolation_value": -1}
        return lambda x, size: sp.resize(
            x, None if scales else size.shape, scales, data_format="NCHW", **options
        )

    calls = {mode: call(mode, NEAREST_MODES[index % 4]) for index, mode in enumerate(COORDINATE_MODES)}
    calls["float32 scales"] = call("half_pixel_symmetric", "round_prefer_floor", (0.7, 1.2))
    calls["float64 scales"] = call("asymmetric", "ceil", (0.4, 5 / 3), like="torch")
    calls["whole scales"] = call("align_corners", "floor", (2, 3))
    calls["halved by lengths"] = call("half_pixel", "round_prefer_ceil", (0.5, 2), like="tensorflow")
    calls["policy"] = call("half_pixel", "round_prefer_floor", keep_aspect_ratio_policy="not_smaller")
    assert_same_picks(calls, dynamo)


@pytest.mark.filterwarnings("ignore")
def test_nearest_picks_with_the_torchscript_exporter():
    calls = {
        "sizes": lambda x, size: sp.interpolate(x, size.shape),
        "exact": lambda x, size: sp.interpolate(x, size.shape, mode="nearest-exact"),
        "scales": lambda x, size: sp.interpolate(x, scale_factor=(0.7, 2.04)),
        "recomputed": lambda x, size: sp.interpolate(x, scale_factor=1.3, recompute_scale_factor=True),
        "mask": lambda x, size: sp.interpolate(x[0].long() + 2**53, 41, mode="nearest-exact"),
        "double": lambda x, size: sp.interpolate(x, scale_factor=2),
    }
    assert operators(assert_same_picks(calls, dynamo=False))["Resize"] == 1


@pytest.mark.slow
def test_lengths_from_a_dynamic_scale_are_pythons():
    def call(**options):
        return lambda x: sp.interpolate(x, scale_factor=16 / x.shape[2], **options)

    def network(x):
        features = F.max_pool2d(F.conv2d(call(mode="bilinear")(x), torch.ones(2, 1, 3, 3), padding=1), 2)
        return features.flatten(2).transpose(1, 2)

    calls = {
        "nearest": call(),
        "exact": call(mode="nearest-exact"),
        "area": call(mode="area"),
        "network": network,
    }
    run = in_onnxruntime(export(calls, [torch.randn(2, 1, 6, 9)], [IMAGE]))
    for height in range(2, 110):
        x = torch.randn(1, 1, height, 3 * height - height % 2)
        torch.testing.assert_close(run(x), [call(x) for call in calls.values()], rtol=1e-5, atol=1e-5)


def test_exported_areas_keep_flat_regions_infinities_and_long_sums():
    calls = {"dynamic": interpolation(size=(3, 2), mode="area")}
    x = torch.full((1, 2, 7, 90_001), 0.1)
    x[0, 1, :3], x[0, 1, 6, 9] = torch.rand(3, 90_001), torch.inf
    fixed = {
        "long": resizing(sizes=(3, 2), mode="area"),
        "short": lambda x: sp.resize(x[..., :23], 5, mode="area"),
    }
    for each, dynamic in (calls, [(2, 3)]), (fixed, ()):
        for found, call in zip(run_onnxruntime(export(each, [x], dynamic), x), each.values(), strict=True):
            torch.testing.assert_close(found, call(x), rtol=3e-7, atol=0)
            assert (found[0, 0] == x[0, 0, 0, 0]).all()


def test_resize_at_fixed_sizes():
    calls = {
        **STANDARD,
        **SPELLED_OUT,
        **ONLY_AT_FIXED_SIZES,
        "exact ties": resizing(
            sizes=(46, 22), coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        ),
        "same length": resizing(scales=(1.05, 1.02), mode="cubic"),
        "nearest crop": placed(
            "tf_crop_and_resize", sizes=(9, 6), roi=(-0.5, 0, 1.5, 0.5), extrapolation_value=7
        ),
        "uint8": lambda x: sp.interpolate((x.abs() * 50).to(torch.uint8), scale_factor=2),
        "unchanged": interpolation(scale_factor=1),
    }
    model = export(calls, [torch.randn(SHAPES[0])], [(0,)])
    assert operators(model)["Resize"] >= len(STANDARD)
    assert_same_values(model, calls, [torch.randn(3, *SHAPES[0][1:])], 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-2), (torch.float64, 1e-12)])
def test_other_and_mixed_float_types(dtype, tolerance):
    calls = {
        "mixed": lambda x, o, m, w, b: DEFORM["v2"](x, o.float(), m, w, b),
        "mxnet": DEFORM["mxnet"],
        "aggregate": AGGREGATE["stretched"],
        "roi": lambda x, o, m, w, b: sp.roi_align(x, torch.tensor([[1, 1.3, 0.4, 9.1, 7.7]]), 2, 0.7),
        "transpose": lambda x, o, m, w, b: sp.conv_transpose2d(x[:, :4], w.float(), stride=2),
    }
    inputs = [array.to(dtype) for array in deform_inputs()]
    # ONNX Runtime lacks some of these kernels for float64.
    assert_same_values(export(calls, inputs), calls, inputs, tolerance, runtime=dtype == torch.float16)


@DYNAMO
def test_a_program_exported_earlier_needs_only_the_table(tmp_path):
    calls = {"deform": DEFORM["v2"], "aggregate": AGGREGATE["aggregate"]}
    calls["resize"] = lambda x, *_: sp.interpolate(x, [n + 3 for n in x.shape[2:]], mode="bilinear")
    shapes = ([dict.fromkeys(IMAGE, torch.export.Dim.DYNAMIC)] * 3 + [None, None],)
    torch.export.save(
        torch.export.export(Calls(calls), (deform_inputs(),), dynamic_shapes=shapes), tmp_path / "a.pt2"
    )
    table = sp.onnx.translation_table()
    assert len(table) == len(OPERATORS)
    program = torch.export.load(tmp_path / "a.pt2")
    model = torch.onnx.export(program, custom_translation_table=table, verbose=False).model_proto
    assert_same_values(model, calls, deform_inputs(3, 5, 7))


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pack = sp.nn.ModulatedDeformConv2dPack(3, 8, 3, padding=1)
        self.dcn = sp.nn.DCNv4(8, group=2)
        self.up = torch.nn.Sequential(sp.nn.ConvTranspose2d(8, 4, 2, 2), sp.nn.Upsample(scale_factor=2))
        self.pool = sp.nn.RoIAlign(2, 0.5)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.2)

    def forward(self, x, boxes):
        return self.pool(self.up(self.dcn(nhwc(self.pack(x[:, :3]))).permute(0, 3, 1, 2)), boxes)


def test_a_network_of_our_modules_whatever_the_backend():
    calls = torch.nn.ModuleDict({"layers": Layers()})
    with sp.backend("reference"):
        model = export(calls, roi_inputs(2, 9, 8, 7), [IMAGE, (0,)])
    assert {"DeformConv", "ConvTranspose", "Resize", "RoiAlign"} <= set(operators(model))
    assert_same_values(model, calls, roi_inputs(3, 5, 6, 11))


@DYNAMO
def test_a_translation_of_the_user_wins():
    from onnxscript import opset18

    sp.onnx.translation_table()
    table = {torch.ops.subpixel.resize.default: lambda x, *options: opset18.Neg(x)}
    model = export(
        {"same": interpolation(scale_factor=1)}, [torch.ones(1, 1, 2)], custom_translation_table=table
    )
    assert operators(model) == {"Neg": 1}


@pytest.mark.parametrize("opset", [17, 19, 23])
def test_other_opsets(opset):
    calls = {"aggregate": AGGREGATE["aggregate"], "resize": lambda x, *_: STANDARD["bilinear"](x)}
    calls["the rest"] = lambda x, o, m, w, b: (
        DEFORM["v2"](x, o, m, w, b) if opset >= 19 else sp.conv_transpose2d(o[:, :4], w, b[:3])
    )
    assert_same_values(export(calls, deform_inputs(), opset=opset), calls, deform_inputs())


@pytest.mark.parametrize("opset", [17, 18])
@DYNAMO
def test_deform_conv_is_refused_below_opset_19(opset, tmp_path):
    with pytest.raises(torch.onnx.OnnxExporterError, match="needs opset_version=19"):
        export({"v1": DEFORM["v1"]}, deform_inputs(), opset=opset, f=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


REFUSED = {
    **ONLY_AT_FIXED_SIZES,
    "mode='max' and adaptive sampling": lambda x: sp.roi_align(x, torch.zeros(1, 5), 2, mode="max"),
    "mode='linear' on uint8": lambda x: sp.resize(x.to(torch.uint8), (4, 4), mode="linear"),
    "a dynamic output_size": lambda x: sp.roi_align(x, torch.zeros(1, 5), x.shape[2:]),
}


@pytest.mark.parametrize("name", REFUSED)
@DYNAMO
def test_what_onnx_cannot_express_is_refused_by_name(name):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"subpixel cannot export .*{name}"):
        export({name: REFUSED[name]}, [torch.randn(SHAPES[0])], [IMAGE])


@pytest.mark.parametrize(
    ("call", "opset", "complaint"),
    [
        (resizing(sizes=(5, 6), mode="lanczos"), 20, "mode='lanczos' at a dynamic size"),
        (STANDARD["pillow"], 17, "antialias to ONNX: it needs opset_version=18"),
        (STANDARD["policy"], 17, "keep_aspect_ratio_policy to ONNX: it needs opset_version=18"),
        (REFUSED["a dynamic output_size"], 20, "a dynamic output_size"),
        (lambda x: sp.roi_align(x, torch.zeros(1, 5), 2, 4 / x.shape[2]), 20, "number in spatial_scale"),
        (lambda x: sp.resize(x, scales=(4 / x.shape[2], 1)), 20, "number in scales"),
    ],
)
def test_the_torchscript_exporter_fixes_no_length_and_writes_no_invalid_node(call, opset, complaint):
    with pytest.raises(NotImplementedError, match=f"subpixel cannot export .*{complaint}"):
        export({"": call}, [torch.randn(SHAPES[0])], [IMAGE], dynamo=False, opset=opset)


@DYNAMO
def test_the_first_export_of_a_process_needs_no_import():
    code = """
import torch, subpixel as sp
class Model(torch.nn.Module):
    def forward(self, x):
        return sp.interpolate(x, scale_factor=2)
program = torch.onnx.export(Model().eval(), (torch.ones(1, 1, 2, 2),), dynamo=True, verbose=False)
print([node.op_type for node in program.model_proto.graph.node])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "['Resize']", done.stderr
