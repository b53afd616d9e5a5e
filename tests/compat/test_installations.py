"""Fresh processes, with compiled parts that are absent, broken or working."""

import importlib.machinery
import pathlib

import torch
from support import torchvision_operators
from support.peers import require
from support.refusals import REFUSED, error_of


def shadow(name, folder):
    """A package in ``folder`` that links to all of the installed one but its binaries."""
    package = folder / name
    package.mkdir()
    for entry in pathlib.Path(require(name).__path__[0]).iterdir():
        if entry.suffix in (".so", ".pyd"):
            (package / entry.name).write_bytes(b"built for another PyTorch")
        else:
            (package / entry.name).symlink_to(entry)
    return package


def test_patch_imports_nothing_and_covers_later_imports(python):
    require("torchvision")
    code = """
import sys, subpixel
subpixel.patch()
assert not {"torch", "torchvision", "mmcv", "transformers", "llvmlite"} & set(sys.modules)

import torch
from torchvision.ops import roi_align

def show():
    x, rois = torch.ones(1, 1, 4, 4, requires_grad=True), torch.tensor([[0.0, 1, 1, 3, 3]])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        roi_align(x, rois, 1)
    print(*{event.name for event in profile.events() if event.name.endswith("::roi_align")})

show()
subpixel.unpatch()
show()
"""
    assert python("-c", code).stdout.split() == ["subpixel::roi_align", "torchvision::roi_align"]


def test_extensions_that_fail_to_load(python, tmp_path):
    shadow("torchvision", tmp_path)
    (shadow("mmcv", tmp_path) / f"_ext{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_bytes(b"broken")
    code = """
import contextlib, sys, torch, subpixel
with contextlib.suppress(RuntimeError):
    import torchvision
subpixel.patch()
import mmcv.ops, torchvision
from torchvision import ops
assert not torchvision.extension._has_ops()

x = torch.arange(16.0).view(1, 1, 4, 4)
rois = torch.tensor([[0.0, 1, 1, 2, 2]])
assert ops.roi_align(x, rois, 1).item() == 7.5
assert mmcv.ops.roi_align(x, rois, 1).item() == ops.ps_roi_align(x, rois, 1).item() == 5
assert torch.equal(ops.deform_conv2d(x, torch.zeros(1, 2, 4, 4), torch.ones(1, 1, 1, 1)), x)
boxes, scores = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]]), torch.tensor([0.5, 0.9, 0.1])
assert mmcv.ops.nms(boxes, scores, 0.5)[1].tolist() == [1, 2]
assert ops.batched_nms(boxes, scores, torch.zeros(3), 0.5).tolist() == [1, 2]
assert torch.jit.script(ops.RoIAlign(1, 1.0, 2))(x, rois).item() == 7.5

sys.path.append(sys.argv[1])
from support import refusals, torchvision_operators
torch.save(torchvision_operators.results(), "results.pt")
for call in refusals.REFUSED.values():
    error = refusals.error_of(call)
    assert "custom C++ ops" not in str(error)
    print(*[kind.__name__ for kind in type(error).__mro__])
"""
    done = python("-c", code, str(pathlib.Path(__file__).parents[1]))
    assert "mmcv._ext failed to load" in done.stderr
    found = torch.load(tmp_path / "results.pt", weights_only=True)
    torch.testing.assert_close(found, torchvision_operators.results(), rtol=1e-4, atol=1e-4)
    for call, kinds in zip(REFUSED.values(), done.stdout.splitlines(), strict=True):
        expected = type(error_of(call))
        assert ("RuntimeError" if issubclass(expected, RuntimeError) else expected.__name__) in kinds.split()


def test_a_working_mmcv_keeps_its_other_operators(python, tmp_path):
    (shadow("mmcv", tmp_path) / "_ext.py").write_text("""
import torch
calls = []

def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda *args, **kwargs: calls.append(name) or torch.zeros(1, dtype=torch.long)
""")
    code = """
import torch, subpixel, mmcv.ops
from mmcv._ext import calls
from mmcv.ops import roi_align as taken_earlier

x, rois = torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 1, 1, 3, 3]])
subpixel.patch()
calls.clear()
assert taken_earlier(x, rois, 1).item() == mmcv.ops.RoIAlign(1)(x, rois).item() == 1
mmcv.ops.nms(rois[:, 1:], rois[:, 0], 0.5)
mmcv.ops.roi_pool(x, rois, 1)
subpixel.unpatch()
taken_earlier(x, rois, 1)
print(*calls)
"""
    assert python("-c", code).stdout.split() == ["nms", "roi_pool_forward", "roi_align_forward"]
