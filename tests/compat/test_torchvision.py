import io
import pickle
import sys
import types

import pytest
import torch
from support.modules import assert_same_gradients, gradients_of, patched, with_gradients
from support.peers import require
from torch.testing import assert_close

import subpixel
from subpixel.compat.hooks import pytorch, router

torchvision = require("torchvision")
ops = torchvision.ops

ROIS = torch.tensor([[0, 1.2, 0.7, 9.5, 8.1], [1, -2.0, 3.3, 6.4, 15.0]])


class Deform(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = ops.DeformConv2d(8, 4, 3, 2, 1, groups=2)
        self.offset = torch.nn.Parameter(torch.randn(2, 36, 3, 4))
        self.mask = torch.nn.Parameter(torch.rand(2, 18, 3, 4))

    def forward(self, x):
        return self.conv(x, self.offset, self.mask)


class Pool(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.register_buffer("rois", ROIS.clone())

    def forward(self, x):
        return self.pool(x, self.rois)


@pytest.fixture(params=["DeformConv2d", "RoIAlign", "PSRoIAlign"])
def layer(request):
    return Deform() if request.param == "DeformConv2d" else Pool(getattr(ops, request.param)(2, 0.5, -1))


@pytest.fixture
def x():
    return torch.randn(2, 8, 6, 7, requires_grad=True)


def test_same_values_and_gradients(layer, x, kernel_calls):
    expected = with_gradients(layer(x), [x, *layer.parameters()])
    assert not kernel_calls
    with patched():
        assert_close(with_gradients(layer(x), [x, *layer.parameters()]), expected)
    assert sorted(key.rpartition(".")[2] for key in kernel_calls) == ["backward", "forward"]


@pytest.mark.parametrize("autocast", [False, True])
def test_same_dtype_and_layout(layer, x, autocast):
    x = x.contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", enabled=autocast):
        expected = layer(x)
        with patched():
            assert_close(layer(x), expected, check_stride=True)


def test_narrow_features_under_autocast(x):
    with torch.autocast("cpu"):
        expected = ops.roi_align(x.bfloat16(), ROIS, 2)
        with patched():
            assert_close(ops.roi_align(x.bfloat16(), ROIS, 2), expected)


def test_references_taken_earlier_follow_and_return(x, kernel_calls):
    from torchvision.ops import roi_align

    finders, code = list(sys.meta_path), roi_align.__code__
    with patched():
        subpixel.patch()
        roi_align(x, boxes=[ROIS[:, 1:]], output_size=(2, 3), aligned=True)
        assert pickle.loads(pickle.dumps(roi_align)) is roi_align
    subpixel.unpatch()
    roi_align(x, ROIS, 2)
    assert kernel_calls == {"cpu.roi_align.forward": 1}
    assert (sys.meta_path, roi_align.__code__) == (finders, code)
    assert not hasattr(roi_align, "__prepare_scriptable__")


def test_compiled_code_follows_the_patch(layer, x, kernel_calls):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    expected = compiled(x)
    with patched():
        assert_close(compiled(x), expected)
    compiled(x)
    assert kernel_calls.total() == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [lambda layer, x: torch.jit.script(layer), torch.jit.trace])
def test_torchscript_keeps_the_originals(layer, x, convert):
    expected, file = layer(x), io.BytesIO()
    with patched():
        torch.jit.save(convert(layer, x), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "torchvision::" in str(loaded.inlined_graph)
    assert_close(loaded(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_older_onnx_exporter(x):
    layer, file = Pool(ops.RoIAlign(2, 0.5, 2, aligned=True)), io.BytesIO()
    with patched():
        torch.onnx.export(layer, (x,), file, input_names=["x"], opset_version=16, dynamo=False)
    session = require("onnxruntime").InferenceSession(file.getvalue())
    assert_close(torch.from_numpy(session.run(None, {"x": x.detach().numpy()})[0]), layer(x))


@pytest.mark.filterwarnings("ignore")
def test_quantized_input_and_fx_proxies_keep_the_original(x):
    image, rois = (torch.quantize_per_tensor(t, 0.1, 30, torch.quint8) for t in (x[:1].detach(), ROIS[:1]))
    layer, expected = Pool(ops.RoIAlign(2, 0.5, 2)), ops.roi_align(image, rois, 2)
    with patched():
        assert torch.equal(ops.roi_align(image, rois, 2).int_repr(), expected.int_repr())
        assert_close(torch.fx.symbolic_trace(layer)(x), layer(x))


@pytest.mark.parametrize(
    ("device", "original", "cuda", "ours"),
    [
        ("cuda", pytorch.Original(), False, False),
        ("cuda", pytorch.Original(), True, True),
        ("cuda", pytorch.Original(lacks=("cuda",)), False, True),
        ("cuda", pytorch.Original(works=False), False, True),
        ("mps", pytorch.Original(), True, False),
    ],
)
def test_a_working_gpu_kernel_stays_unless_asked(device, original, cuda, ours):
    class Elsewhere(torch.Tensor):
        pass

    Elsewhere.device = types.SimpleNamespace(type=device)
    with patched(cuda=cuda):
        assert (
            router.route(lambda x: False, lambda x: True, original, "pool")(
                torch.ones(1).as_subclass(Elsewhere)
            )
            == ours
        )


def test_mask_rcnn(kernel_calls):
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, trainable_layers=5
    )
    few = {"box_batch_size_per_image": 12, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 4}
    model = detection.MaskRCNN(backbone, 3, min_size=96, max_size=128, box_score_thresh=0.0, **few)
    images = [torch.rand(3, 96, 128), torch.rand(3, 96, 100)]
    target = {
        "boxes": torch.tensor([[8.0, 10, 50, 60], [2, 3, 98, 95]]),
        "labels": torch.tensor([1, 2]),
    }
    targets = [target | {"masks": (torch.rand(2, *image.shape[1:]) > 0.5).byte()} for image in images]

    def run():
        torch.manual_seed(1)
        losses = model.train()(images, targets)
        gradients = gradients_of(model, sum(losses.values()))
        with torch.no_grad():
            return losses, gradients, model.eval()(images)

    losses, gradients, detections = run()
    with patched():
        actual = run()
    assert kernel_calls["cpu.roi_align.forward"] and kernel_calls["cpu.roi_align.backward"]
    assert all(len(found["boxes"]) for found in detections)
    assert_close(actual[0], losses, rtol=1e-4, atol=1e-5)
    assert_same_gradients(actual[1], gradients, 1e-3)
    assert_close(actual[2], detections, rtol=1e-3, atol=1e-3)
