"""Small repositories, written here, that import compiled modules in the ways that the real ones do."""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.resources
import importlib.util
import inspect
import pickle
import pkgutil
import runpy
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from support.modules import randomise, with_gradients
from support.peers import require
from torch.testing import assert_close

import subpixel
from subpixel.compat.hooks.stand_ins import StandIn

BINARY = importlib.machinery.EXTENSION_SUFFIXES[0]
MSDA = "MultiScaleDeformableAttention"
DCN_V2 = "import _ext\ndef convolve(*args): return _ext.dcn_v2_forward(*args)"
GUARDED = """
    import torch
    try:
        {statement}
    except ImportError:
        pass

    class Plain(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            raise NotImplementedError("no GPU")

    class Modulated(Plain):
        pass

    deform_conv, modulated_deform_conv = Plain.apply, Modulated.apply
"""
load = importlib.import_module


def one_sample():
    """Arguments of attention, for a result of 3."""
    locations, weights = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
    value = torch.tensor([2.0, 4]).view(1, 2, 1, 1)
    return value, torch.tensor([[1, 2]]), torch.tensor([0]), locations, weights, 64


def test_a_script_trains_through_its_own_function(write, python):
    script = f"""
        import sys
        assert "torch" not in sys.modules
        import {MSDA} as kernels, torch

        class Attend(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *tensors):
                ctx.save_for_backward(*tensors)
                return kernels.ms_deform_attn_forward(*tensors, 64)

            @staticmethod
            @torch.autograd.function.once_differentiable
            def backward(ctx, grad):
                value, *others = kernels.ms_deform_attn_backward(*ctx.saved_tensors, grad, 64)
                return value, None, None, *others

        value = torch.tensor([2.0, 4]).view(1, 2, 1, 1)
        at = torch.full((1, 1, 1, 1, 1, 2), 0.5, requires_grad=True)
        result = Attend.apply(value, torch.tensor([[1, 2]]), torch.tensor([0]), at, torch.ones(1, 1, 1, 1, 1))
        result.backward()
        print(result.item(), at.grad.flatten()[0].item())
    """
    write("train", script)
    assert python("-m", "subpixel", "run", "train.py").stdout.split() == ["3.0", "4.0"]


def test_an_absent_module_is_supplied_until_unpatch(write):
    subpixel.patch()
    module = load(MSDA)
    assert module.ms_deform_attn_forward(*one_sample()).item() == 3
    assert {row.name: row.calls for row in subpixel.patch_report().replaced}[
        f"{MSDA}.ms_deform_attn_forward"
    ] == 1
    assert pickle.loads(pickle.dumps(module.ms_deform_attn_forward)) is module.ms_deform_attn_forward
    assert importlib.reload(module) is module
    with pytest.raises(ImportError, match="No code object"):
        runpy.run_module(MSDA)
    assert not hasattr(module, "other")
    with pytest.raises(AttributeError, match=f"{MSDA} does not supply other"):
        module.other()
    subpixel.unpatch()
    assert importlib.util.find_spec(MSDA) is None
    assert module.ms_deform_attn_forward(*one_sample()).item() == 3


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ("built for another PyTorch", BINARY),
        ("raise ImportError('undefined symbol')", ".py"),
        ("def __bootstrap__():\n  import what_eggs_need\n__bootstrap__()", ".py"),
    ],
)
def test_a_module_that_fails_to_load_is_stood_in_for(write, text, suffix):
    write(MSDA, text, suffix)
    subpixel.patch()
    with pytest.warns(UserWarning, match=f"{MSDA} failed to load"):
        assert load(MSDA).ms_deform_attn_forward(*one_sample()).item() == 3


@pytest.mark.parametrize("early", [False, True])
def test_a_working_module_is_left_alone_unless_asked(write, early):
    write(MSDA, "def ms_deform_attn_forward(*args): return 'theirs'\nother = 1")
    if early:
        load(MSDA)
    subpixel.patch()
    module = load(MSDA)
    theirs = module.ms_deform_attn_forward
    assert theirs.__module__ == MSDA and MSDA in [row.name for row in subpixel.patch_report().left]
    subpixel.patch(replace_extensions=True)
    assert module.ms_deform_attn_forward(*one_sample()).item() == 3 and module.other == 1
    subpixel.patch()
    assert module.ms_deform_attn_forward() == "theirs"
    subpixel.unpatch()
    assert load(MSDA).ms_deform_attn_forward is theirs


@pytest.mark.parametrize("name", ["DCNv3", "dcn_v2"])
def test_a_programs_own_file_keeps_its_name_and_errors(write, name):
    subpixel.patch(replace_extensions=True)
    for text, error in ("import not_installed", ModuleNotFoundError), ("1 / 0", ZeroDivisionError):
        with pytest.raises(error):
            load(write(name, text))
        assert name not in sys.modules
    module = load(write(name, "layer = 'mine'"))
    assert module.layer == "mine" and importlib.util.find_spec(name).origin == module.__file__


def test_a_folder_of_the_same_name_keeps_its_modules(write, tmp_path):
    write("DCNv3.layers", "name = 'mine'")
    (tmp_path / "DCNv3" / "__init__.py").unlink()
    subpixel.patch()
    assert load("DCNv3.layers").name == "mine" and callable(load("DCNv3").dcnv3_forward)


def seen_of(name):
    """What the standard library tells of a package, before and after importing it. Then it is forgotten."""

    def described(spec):
        names = "name", "origin", "cached", "has_location", "parent"
        return [getattr(spec, each) for each in names], list(spec.submodule_search_locations)

    spec = importlib.util.find_spec(name)
    seen = [described(spec), pkgutil.get_data(name, "data.txt"), runpy.run_module(name)["ran"]]
    if spec.origin is not None:
        kind = spec.loader.__class__
        assert isinstance(spec.loader, kind)
        seen += [kind, spec.loader.get_source(name), spec.loader.is_package(name)]
        if kind is importlib.machinery.SourceFileLoader:
            assert spec.loader == pickle.loads(pickle.dumps(spec.loader)) in {spec.loader}
    module = load(name)
    seen += [described(module.__spec__), type(module.__loader__), module.__file__, list(module.__path__)]
    seen += [importlib.resources.files(name).joinpath("data.txt").read_text()]
    seen += [
        [each.name for each in pkgutil.iter_modules(module.__path__)],
        importlib.reload(module) is module,
    ]
    if spec.origin is not None:
        seen += [type(module), module.runs, inspect.getsource(module), pickle.dumps(module.Layer())]
    for each in [each for each in sys.modules if each.partition(".")[0] == name.partition(".")[0]]:
        del sys.modules[each]
    return seen


@pytest.mark.parametrize("form", ["folder", "zip", "namespace"])
@pytest.mark.parametrize("name", ["DCNv3", MSDA, "dcn_v2", "DCNv4.ext", "_ext", "ops.dcnv3_func"])
def test_a_programs_own_package_is_found_and_loaded_as_without_the_patch(
    write, tmp_path, monkeypatch, name, form
):
    write(f"{name}.__init__", "runs = globals().get('runs', 0) + 1\nclass Layer: pass")
    write(f"{name}.__main__", "ran = __name__, __package__")
    write(f"{name}.data", "numbers", ".txt")
    if form == "namespace":
        tmp_path.joinpath(*name.split("."), "__init__.py").unlink()
    elif form == "zip":
        monkeypatch.syspath_prepend(
            shutil.make_archive(tmp_path / "all", "zip", tmp_path, name.split(".")[0])
        )
    expected = seen_of(name)
    subpixel.patch()
    assert seen_of(name) == expected


def test_a_programs_own_module_runs_by_name(write, python):
    write("DCNv3", "print(__spec__.name, __file__, __loader__.get_source(__spec__.name))")
    assert python("-m", "subpixel", "run", "-m", "DCNv3").stdout == python("-m", "DCNv3").stdout


def test_common_names_go_only_to_those_who_want_them(write):
    subpixel.patch()
    assert isinstance(load(write("dcn_v2", DCN_V2))._ext, StandIn)
    for statement in ("import _ext", "import _C", "from . import _ext", "from . import _C"):
        with pytest.raises(ImportError):
            load(write(f"unrelated.m{len(statement)}", statement))
    assert not any(map(importlib.util.find_spec, ["_ext", "_C", "unrelated._ext"]))
    for name in ("detectron2._C", "groundingdino._C", "DCNv4.ext"):  # no package is made up
        with pytest.raises(ModuleNotFoundError):
            load(name)


def test_two_modules_called_ext(write):
    write("_ext", "owner = 'someone else'")
    subpixel.patch()
    assert isinstance(load(write("dcn_v2", DCN_V2))._ext, StandIn)
    assert load("_ext").owner == "someone else" and load("_ext").__spec__.name == "_ext"


@pytest.mark.parametrize(("text", "suffix"), [("", BINARY), ("raise ImportError('undefined symbol')", ".py")])
def test_a_broken_ext_is_stood_in_for_only_where_it_is_wanted(write, text, suffix):
    write("_ext", text, suffix)
    subpixel.patch()
    with pytest.warns(UserWarning, match="_ext failed to load"):
        assert isinstance(load(write("dcn_v2", DCN_V2))._ext, StandIn)
    with pytest.raises(ImportError):
        load("_ext")


def test_a_working_ext(write):
    write("_ext", "def dcn_v2_forward(*args): return 'theirs'")
    subpixel.patch()
    assert load(write("dcn_v2", DCN_V2)).convolve() == "theirs"


@pytest.mark.parametrize("pkg_resources", ["as installed", "later", "earlier"])
def test_dcnv3_has_a_version(monkeypatch, write, pkg_resources):
    """Recent setuptools has no ``pkg_resources``."""
    if pkg_resources != "as installed":
        monkeypatch.delitem(sys.modules, "pkg_resources", raising=False)
        text = """
            from types import SimpleNamespace as Distribution
            working_set = []
            def get_distribution(name): raise LookupError(name)
        """
        write("pkg_resources", text)
    if pkg_resources == "earlier":
        load("pkg_resources")
    found = importlib.util.find_spec("pkg_resources")
    subpixel.patch()
    text = "import DCNv3, pkg_resources\nversion = float(pkg_resources.get_distribution('DCNv3').version)"
    assert load(write("ops.dcnv3_func", text)).version == 1.1
    assert importlib.metadata.version("DCNv3") == "1.1"
    assert (importlib.util.find_spec("pkg_resources") is None) == (found is None)
    subpixel.unpatch()
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("DCNv3")


def test_the_hubs_internimage_swaps_its_paddings(write):
    text = """
        def dcnv3_core_pytorch(
            input, offset, mask, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w,
            group, group_channels, offset_scale, remove_center,
        ):
            return "theirs"
    """
    subpixel.patch()
    hub = load(write("hub.dcnv3_func", text + "\n        has_cuda_kernel = False"))
    x = torch.randn(1, 3, 3, 2)
    arguments = x, torch.zeros(1, 3, 5, 2), torch.ones(1, 3, 5, 1), 1, 1, 1, 1, 1, 0, 1, 1, 1, 2, 1.0, 0
    assert_close(hub.dcnv3_core_pytorch(*arguments), F.pad(x, (0, 0, 1, 1)))
    assert load(write("ops.dcnv3_func", text)).dcnv3_core_pytorch(*arguments) == "theirs"

    # Like the ``grid_sample`` that it is written with, it has a slope one pixel outside the map.
    offset = torch.zeros(1, 5, 5, 2, requires_grad=True)
    result = hub.dcnv3_core_pytorch(x, offset, torch.ones(1, 5, 5, 1), *[1] * 9, 2, 1.0, 0)
    assert_close(result, F.pad(x, (0, 0, 1, 1, 1, 1)))
    assert_close(torch.autograd.grad(result.sum(), offset)[0][0, 1:4, 0, 0], x[0, :, 0].sum(1))


def test_dcnv4_imports_without_a_gpu(write):
    text = (
        "import torch\nfrom DCNv4 import ext\nassert torch.cuda.get_device_properties(0).major in (7, 8, 9)"
    )
    write("DCNv4.functions.flash_deform_attn_func", text)
    write("DCNv4.__init__", "from .functions import flash_deform_attn_func")
    before = torch.cuda.get_device_properties
    subpixel.patch()
    assert callable(load("DCNv4").ext.flash_deform_attn_backward)
    assert torch.cuda.get_device_properties is before


@pytest.mark.parametrize("early", [False, True])
def test_grounding_dino(write, early):
    text = """
        try:
            from groundingdino import _C
        except ImportError:
            pass

        def multi_scale_deformable_attn_pytorch(
            value, value_spatial_shapes, sampling_locations, attention_weights
        ):
            return "theirs"
    """
    name = write("groundingdino.models.GroundingDINO.ms_deform_attn", text)
    if early:
        load(name)
    subpixel.patch()
    value, shapes, _, locations, weights, _ = one_sample()
    assert load(name).multi_scale_deformable_attn_pytorch(value, shapes, locations, weights).item() == 3
    assert load(name)._C.ms_deform_attn_forward(*one_sample()).item() == 3


def test_fairmot_gets_layers(write):
    convolve = require("torchvision").ops.deform_conv2d
    x = torch.randn(2, 4, 6, 5)
    subpixel.patch()
    module = load("dcn_v2")
    layer = module.DCN(4, 3, kernel_size=(3, 3), stride=2, padding=1, dilation=1, deformable_groups=2)
    assert list(layer.state_dict()) == ["weight", "bias", "conv_offset_mask.weight", "conv_offset_mask.bias"]
    assert_close(layer(x), F.conv2d(x, layer.weight, None, 2, 1) / 2)
    found = with_gradients(randomise(layer)(x), layer.parameters())
    with pytest.raises(NotImplementedError, match="DCNPooling"):
        module.DCNPooling()
    subpixel.unpatch()
    predicted = layer.conv_offset_mask(x)
    expected = convolve(x, predicted[:, :36], layer.weight, layer.bias, 2, 1, 1, predicted[:, 36:].sigmoid())
    assert_close(found, with_gradients(expected, layer.parameters()), rtol=1e-4, atol=1e-4)


def test_centernets_functions_have_instance_methods(write):
    text = """
        from ._ext import dcn_v2 as _backend

        class DCNv2Function:
            def forward(self): _backend.dcn_v2_cuda_forward()

        class DCNv2PoolingFunction: pass
    """
    write("networks.DCNv2.dcn_v2_func", text)
    write("networks.DCNv2.dcn_v2", "from .dcn_v2_func import DCNv2Function, DCNv2PoolingFunction")
    subpixel.patch()
    module, x, weight = load("networks.DCNv2.dcn_v2"), torch.randn(1, 2, 4, 4), torch.randn(3, 2, 3, 3)
    found = module.DCNv2Function(1, 1)(
        x, torch.zeros(1, 18, 4, 4), torch.ones(1, 9, 4, 4), weight, torch.zeros(3)
    )
    assert_close(found, F.conv2d(x, weight, padding=1))
    pool = pickle.loads(pickle.dumps(module.DCNv2PoolingFunction(1.0, 1, 2, True, sample_per_part=1)))
    assert_close(pool(x, torch.tensor([[0.0, 1, 1, 2, 2]]), x.new()), F.avg_pool2d(x[..., :2, :2], 2))


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    ("name", "statement"),
    [
        ("basicsr.ops.dcn.deform_conv", "from . import deform_conv_ext"),
        ("detectron2.layers.deform_conv", "from detectron2 import _C"),
    ],
)
def test_guards_against_cpu_tensors(write, name, statement, early):
    write(name, GUARDED.format(statement=statement))
    user = write("user", f"from {name} import deform_conv, modulated_deform_conv")
    if early:
        load(user)
    subpixel.patch()
    x, weight = torch.randn(3, 4, 5, 5, requires_grad=True), torch.randn(2, 2, 3, 3, requires_grad=True)
    offset, mask = torch.zeros(3, 36, 5, 5), torch.ones(3, 18, 5, 5)
    for found in (
        load(user).deform_conv(x, offset, weight, 1, 1, 1, 2, 2, 2),
        load(user).modulated_deform_conv(x, offset, mask, weight, None, 1, 1, 1, 2, 2),
    ):
        expected = F.conv2d(x, weight, padding=1, groups=2)
        assert_close(*(with_gradients(y, [x, weight]) for y in (found, expected)), rtol=1e-4, atol=1e-4)
    subpixel.unpatch()
    with pytest.raises(NotImplementedError, match="no GPU"):
        load(user).deform_conv(x)


def test_basicsr_builds_at_import(write, monkeypatch):
    def build(name, sources):
        raise OSError("CUDA_HOME is not set")

    monkeypatch.setattr("torch.utils.cpp_extension.load", build)
    text = "from torch.utils.cpp_extension import load\n{}_ext = load('{}', sources=['src/{}.cpp'])"
    subpixel.patch()
    with pytest.warns(UserWarning, match="failed to build"):
        dcn = load(write("basicsr.ops.dcn.deform_conv", text.format(*["deform_conv"] * 2, "deform_conv_ext")))
        other = load(
            write("basicsr.ops.fused_act.fused_act", text.format("fused_act", "fused", "fused_bias_act"))
        )
    assert callable(dcn.deform_conv_ext.deform_conv_backward_parameters)
    assert callable(other.fused_act_ext.fused_bias_act)


def test_detectron2_evaluates_with_pycocotools_and_pools_once(write, kernel_calls):
    subpixel.patch()
    with pytest.raises(ImportError, match="COCO"):
        load(write("detectron2.evaluation.fast_eval_api", "from detectron2 import _C"))
    compiled = load("detectron2._C")
    assert not compiled.has_cuda() and compiled.get_cuda_version() and compiled.get_compiler_version()
    with pytest.raises(NotImplementedError, match="COCOevalAccumulate"):
        compiled.COCOevalAccumulate()

    text = "import torch\nclass Align(torch.autograd.Function): pass\nroi_align_rotated = Align.apply"
    align = load(write("detectron2.layers.roi_align_rotated", text)).roi_align_rotated
    x = torch.ones(1, 1, 6, 6, requires_grad=True)
    align(x, torch.tensor([[0.0, 3, 3, 2, 2, 45]]), (2, 2), 1.0, 2).sum().backward()
    assert x.grad.sum().item() == pytest.approx(4)
    assert kernel_calls == {"cpu.deform_attention.forward": 1, "cpu.deform_attention.backward": 1}


@pytest.mark.slow
def test_a_working_detectron2_keeps_its_operators_unless_asked(write, python):
    text = """
        import torch
        deform_conv_forward = print
        library = torch.library.Library("detectron2", "DEF")
        library.define("box_iou_rotated(Tensor _0, Tensor _1) -> Tensor")
        library.impl("box_iou_rotated", lambda a, b: torch.tensor(7.0), "CompositeImplicitAutograd")
    """
    write("detectron2._C", text)
    write("detectron2.evaluation.fast_eval_api", "from detectron2 import _C")
    code = """
import subpixel, torch
for step in (subpixel.patch, lambda: subpixel.patch(replace_extensions=True), subpixel.unpatch):
    step()
    import detectron2.evaluation.fast_eval_api
    print(torch.ops.detectron2.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5)).item())
"""
    assert python("-c", code).stdout.split() == ["7.0", "1.0", "7.0"]


def test_detr_takes_torchvision_for_an_old_one(write):
    ops = require("torchvision").ops
    subpixel.patch()
    from torchvision.ops import _new_empty_tensor
    from torchvision.ops.misc import _NewEmptyTensorOp, _output_size

    x = torch.zeros(0, 3, 4, 5, requires_grad=True)
    assert _output_size(2, x, None, 1.5) == [6, 7] and _output_size(2, x, (2, 2), None) == (2, 2)
    for resize in (_new_empty_tensor, _NewEmptyTensorOp.apply):
        y = resize(x, [0, 3, 6, 7])
        assert y.shape == (0, 3, 6, 7) and torch.autograd.grad(y.sum(), x)[0].shape == x.shape
    subpixel.unpatch()
    assert not hasattr(ops.misc, "_NewEmptyTensorOp")
