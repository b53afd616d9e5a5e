"""Write what a release stores, with the results that it gives: ``python tests/stored/write.py FOLDER``.

Run it once for each format, with that format's commit installed. Never write a folder again.
"""

import functools
import importlib
import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

import subpixel as sp

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.models import EveryOperator, arguments
from support.modules import patched, randomise

FUNCTIONS = [name for name in sp.__all__ if callable(getattr(sp, name))]


def layers():
    """Each public module, with arguments for it."""
    image, last, tokens = torch.randn(2, 4, 5, 6), torch.randn(2, 5, 6, 4), torch.randn(13, 2, 4)
    boxes = torch.tensor([[0, 1.0, 0.5, 9.0, 7.5], [1, 2.0, 3.0, 40.0, 38.0]])
    levels = {"0": torch.randn(2, 4, 8, 8), "1": torch.randn(2, 4, 4, 4)}
    attention = (tokens, *[None] * 5, torch.rand(2, 13, 2, 2), [(3, 3), (2, 2)])
    signal, volume, flows = torch.randn(2, 4, 7), torch.randn(2, 4, 3, 4, 3), torch.randn(2, 2, 2, 5, 6)
    with patched():
        fairmot = importlib.import_module("dcn_v2")
    return {
        "ConvTranspose2d": (sp.nn.ConvTranspose2d(4, 2, 3, 2, "same", activation="relu"), (image,)),
        "DCNv3": (sp.nn.DCNv3(4, group=2, center_feature_scale=True), (last,)),
        "DCNv3-BN": (sp.nn.DCNv3(4, group=1, norm_layer="BN", remove_center=True), (last,)),
        "DCNv4": (sp.nn.DCNv4(4, group=2, dw_kernel_size=3), (last,)),
        "DeformConv2d": (sp.nn.DeformConv2d(4, 2, 3, padding=1), (image, torch.randn(2, 18, 5, 6))),
        "DeformConv2dPack": (nn.Sequential(sp.nn.DeformConv2dPack(4, 2, 3, padding=1)), (image,)),
        "ModulatedDeformConv2dPack": (sp.nn.ModulatedDeformConv2dPack(4, 2, 3, deform_groups=2), (image,)),
        "MultiScaleDeformableAttention": (sp.nn.MultiScaleDeformableAttention(4, 2, 2, 2), attention),
        "MultiScaleRoIAlign": (
            sp.nn.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=32, canonical_level=3),
            (levels, [boxes[:1, 1:], boxes[1:, 1:]], [(32, 32), (32, 32)]),
        ),
        "RoIAlign": (sp.nn.RoIAlign(2, 0.5, aligned=True), (image, boxes)),
        "Upsample": (sp.nn.Upsample(scale_factor=1.5, mode="bicubic", antialias=True), (image,)),
        "imported": (sp.onnx.load(graph()), (image,)),
        "DeformConv1d": (sp.nn.DeformConv1d(4, 2, 3, padding="same"), (signal, torch.randn(2, 3, 7))),
        "DeformConv1dPack": (sp.nn.DeformConv1dPack(4, 2, 3, padding=1), (signal,)),
        "ModulatedDeformConv1dPack": (sp.nn.ModulatedDeformConv1dPack(4, 2, 3, stride=2), (signal,)),
        "DeformConv3d": (sp.nn.DeformConv3d(4, 2, 2), (volume, torch.randn(2, 24, 2, 3, 2))),
        "DeformConv3dPack": (sp.nn.DeformConv3dPack(4, 2, 2), (volume,)),
        "ModulatedDeformConv3dPack": (sp.nn.ModulatedDeformConv3dPack(4, 2, 2, groups=2), (volume,)),
        "RoIAlign3d": (sp.nn.RoIAlign3d(2, 0.5, 2), (volume, torch.tensor([[1, 0.5, 1, 0, 4, 6.5, 5]]))),
        "SecondOrderDeformableAlignment": (
            sp.nn.SecondOrderDeformableAlignment(4, 2, 3, padding=1, deform_groups=2),
            (image, torch.randn(2, 6, 5, 6), *flows),
        ),
        # Format 2 holds this one with dilation=2, which had no effect.
        "ConvTranspose2d-dilated": (sp.nn.ConvTranspose2d(4, 2, 3, 2, "same"), (image,)),
        "Upsample-narrow": (sp.nn.Upsample(scale_factor=2), (torch.randn(1, 6, 6, 3),)),
        "FairMOT-DCN": (fairmot.DCN(4, 2, (3, 3), 1, 1, deformable_groups=2), (image,)),
        "FairMOT-DCNv2": (
            fairmot.DCNv2(4, 2, 3, 1, 1),
            (image, torch.randn(2, 18, 5, 6), torch.rand(2, 9, 5, 6)),
        ),
        "CorrelationPyramid": (
            sp.nn.CorrelationPyramid(1, 1),
            (image, [torch.randn(2, 4, 6, 5)], 3 * flows[0]),
        ),
        "imported-subgraphs": (
            sp.onnx.load(onnx.parser.parse_model(SUBGRAPHS)),
            (torch.tensor(True), torch.tensor(3), torch.randn(4, 2), [torch.randn(2), torch.randn(2)]),
        ),
        "imported-sampler": (sp.onnx.load(onnx.parser.parse_model(SAMPLER)), (image, boxes[:, 1:])),
    }


# Both branches have a weight named w. The Loop reads from two graphs out, and one input is a sequence.
SUBGRAPHS = """
<ir_version: 10, opset_import: ["": 18]>
nested (bool deep, int64 n, float[N, 2] x, seq(float[2]) rows) => (float[N, 2] y)
<float[2] shift = {0.5, -0.25}, float gain = {1.5}, int64 first = {0}> {
    branched = If (deep) <
        then_branch = looping () => (float[N, 2] t) <float[2, 2] w = {0.3, -0.7, 0.9, 0.2}> {
            t = Loop (n, "", x) <body = trip (int64 i, bool go, float[N, 2] h) => (bool on, float[N, 2] new) {
                on = Identity (go)
                product = MatMul (h, w)
                bent = Tanh (product)
                new = Add (bent, shift)
            }>
        },
        else_branch = plain () => (float[N, 2] t) <float[2, 2] w = {1.5, 0.5, -0.5, 2.5}> {
            t = MatMul (x, w)
        }
    >
    start = SequenceAt (rows, first)
    last, y = Scan (start, branched) <
        num_scan_inputs = 1,
        body = step (float[2] total, float[2] row) => (float[2] next, float[2] scaled) {
            next = Add (total, row)
            scaled = Mul (next, gain)
        }
    >
}
"""

SAMPLER = """
<ir_version: 10, opset_import: ["": 20]>
sampler (float[N, 4, H, W] x, float[K, 4] boxes) => (float[K, 4, 2, 2] y)
<float[2, 2, 3] theta = {0.9, 0.1, 0, -0.1, 0.8, 0.1, 1.1, 0, 0.2, 0.2, 0.7, 0},
 int64[4] size = {2, 4, 5, 6}, int64[2] images = {0, 1}> {
    grid = AffineGrid (theta, size)
    moved = GridSample <mode = "cubic", padding_mode = "border"> (x, grid)
    y = RoiAlign <output_height = 2, output_width = 2, spatial_scale = 0.125> (moved, boxes, images)
}
"""


def graph():
    """A model with each thing that an imported module holds: weights, statistics, sizes, numbers, a seed."""
    random = np.random.default_rng(0)
    stored = {name: random.random(4, np.float32) + 0.5 for name in ("scale", "shift", "mean", "variance")}
    stored |= {"权重/0": random.random((4, 4, 2, 2), np.float32), "shape": np.array([0, -1])}
    stored |= {"scales": np.array([1, 1, 1.5, 2], np.float32), "ratio": np.float32(0.25)}
    nodes = [
        helper.make_node("ConvTranspose", ["x", "权重/0"], ["a"], strides=[2, 2]),
        helper.make_node("BatchNormalization", ["a", "scale", "shift", "mean", "variance"], ["b"]),
        helper.make_node("Resize", ["b", "", "scales"], ["c"], mode="linear"),
        helper.make_node("Dropout", ["c", "ratio"], ["d"], seed=3),
        helper.make_node("Shape", ["d"], ["size"]),
        helper.make_node("ConstantOfShape", ["size"], ["e"], value=numpy_helper.from_array(np.ones(1, "f"))),
        helper.make_node("Add", ["d", "e"], ["f"]),
        helper.make_node("Reshape", ["f", "shape"], ["y"]),
    ]
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    tensors = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    return helper.make_model(
        helper.make_graph(nodes, "stored", *ends, tensors), opset_imports=[helper.make_opsetid("", 19)]
    )


class Gradients(nn.Module):
    """Traced, this holds the backward operators."""

    def forward(self, *arrays):
        def loss(*floats):
            return sum(result.sin().sum() for result in EveryOperator()(*floats, arrays[-1]))

        return torch.func.grad(loss, tuple(range(len(arrays) - 1)))(*arrays[:-1])


class Options(nn.Module):
    """The options of the operators that :class:`EveryOperator` leaves at their defaults."""

    def forward(self, image, points):
        photo, crop = (255 * image.sigmoid()).byte(), {"coordinate_transformation_mode": "tf_crop_and_resize"}
        return (
            sp.ndimage.zoom(image, (1, 1, 1.6, 0.7), mode="reflect", grid_mode=True),
            sp.ndimage.rotate(image, 25, axes=(2, 3), order=2, cval=1.5),
            sp.ndimage.shift(image[0, 0], (0.3, -1.2), order=1, mode="wrap"),
            sp.ndimage.map_coordinates(image[0, 0], points[0].T, mode="nearest", prefilter=False),
            sp.sample(image, points, mode="nearest", border="wrap"),
            sp.warp(photo, matrix=[[0.9, 0.1, 0.3], [0, 1.1, -0.2], [0.01, 0, 1]], mode="cubic"),
            sp.grid_sample(image, points[:, None] / 4, "bicubic", "reflection"),
            sp.resize(image, (3, 4), mode="area"),
            sp.resize(photo, (7, 4), mode="lanczos", like="pillow"),
            sp.resize(image, scales=(1.4, 0.7), like="opencv"),
            sp.resize(image, 4, mode="linear", roi=(0.1, 0.2, 1.2, 0.9), extrapolation_value=2.0, **crop),
            sp.interpolate(image, (2, 4), mode="area"),
        )


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve = randomise(sp.nn.ModulatedDeformConv2dPack(4, 4, 3, padding=1))
        self.enlarge = sp.nn.ConvTranspose2d(4, 2, 2, 2)

    def forward(self, image, boxes):
        image = sp.interpolate(self.enlarge(self.convolve(image)), scale_factor=1.5, mode="bilinear")
        image = sp.warp(image, image[:, :2].tanh(), border="clamp")
        return sp.roi_align(image, boxes, 2, sampling_ratio=2)


def store():
    """A store's state after two rounds, and its values after a third."""
    kv = sp.distributed.KVStore()
    kv.set_optimizer(functools.partial(torch.optim.Adam, lr=0.1))
    pushes = {"dense": torch.randn(3, 2), "half": torch.randn(4).half(), "count": torch.arange(3)}
    for key, value in pushes.items():
        kv.init(key, value)
        kv.push(key, value)
        kv.push(key, value)
    state = kv.state_dict()
    for key, value in pushes.items():
        kv.push(key, value)
    return {"state": state, "pushes": pushes, "pulled": {key: kv.pull(key) for key in pushes}}


def export(module, inputs, path):
    """Save the module as an exported program, and return its results."""
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the writer's folders
    torch.export.save(program, path)
    return module(*inputs)


def main(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    modules, calls = {}, {}
    for name, (module, inputs) in layers().items():
        modules[name] = (randomise(module) if list(module.parameters()) else module).eval()
        calls[name] = {"state": module.state_dict(), "inputs": inputs, "result": module(*inputs).detach()}
    torch.save(modules, folder / "modules.pt")
    torch.save(calls, folder / "state_dicts.pt")
    functions = {name: getattr(sp, name) for name in FUNCTIONS}
    functions |= {f"ndimage.{name}": getattr(sp.ndimage, name) for name in sp.ndimage.__all__}
    functions["partial"] = functools.partial(sp.resize, sizes=(3, 4), mode="linear")
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions))
    torch.save(store(), folder / "store.pt")

    inputs = arguments(batch=1, size=(3, 4), count=2)
    traced = torch.fx.experimental.proxy_tensor.make_fx(Gradients())(*inputs)
    results = {"inputs": inputs}
    for name, module in (("forward", EveryOperator()), ("backward", traced)):
        results[name] = export(module, inputs, folder / f"{name}.pt2")
    inputs = torch.randn(1, 2, 5, 6).double(), 4 * torch.rand(1, 7, 2).double()
    results["options"] = inputs, export(Options(), inputs, folder / "options.pt2")

    module, inputs = Exported().eval(), (torch.randn(1, 4, 5, 6), torch.tensor([[0, 1.0, 2.0, 11.0, 9.5]]))
    model = torch.onnx.export(module, inputs, opset_version=20, verbose=False).model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")
    onnx.save(model, folder / "exported.onnx")
    torch.save(results | {"onnx": (inputs, module(*inputs).detach())}, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
