"""Every kind of derivative, on a PyTorch that seems to lack some private names."""

import importlib
import pkgutil
import warnings
from unittest import mock

import torch

import subpixel
from support.cases import VARIANTS, functional
from support.evaluation import assert_close, derivatives, tensors
from support.peers import require


def _export_a_symbolic_scale():
    """Only this needs ``torch._check``, so nothing else looks it up."""
    from support.exporting import export

    def resize(image):
        return subpixel.interpolate(image, scale_factor=16 / image.shape[2], mode="bilinear")

    model = export({"resize": resize}, [torch.rand(1, 2, 5, 7)], [(2, 3)])
    session = require("onnxruntime").InferenceSession(model.SerializeToString())
    image = torch.rand(1, 2, 8, 6)
    assert_close(session.run(None, {model.graph.input[0].name: image.numpy()}), [resize(image)], 1e-5)


def derivatives_without(names):
    """In a fresh process. PyTorch itself needs these names, so they are hidden from our look-up alone."""
    resolve = pkgutil.resolve_name

    def hiding(path):
        if path in names:
            raise AttributeError(path)
        return resolve(path)

    def everything(case):
        function, arrays = functional(case), tensors(case, requires_grad=True)
        plain = tuple(array.detach() for array in arrays)
        with torch.autograd.forward_ad.dual_level():
            dual = function(*[torch.autograd.forward_ad.make_dual(array, array.sin()) for array in plain])
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        gradient = torch.func.grad(lambda *arrays: function(*arrays).sin().sum())
        slope = torch.func.jvp(gradient, plain, plain)
        stacks = [torch.stack([array, array]) for array in plain]
        return derivatives(function, arrays, 2), tangent, slope, torch.vmap(gradient)(*stacks)

    with mock.patch.object(pkgutil, "resolve_name", hiding), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        passes = set()
        importlib.import_module("support.programs").watch(lambda program, step: passes.add(step.is_forward))
        for name in ("deform_conv2d", "deform_attention", "roi_align-box_grad", "interpolate"):
            case = VARIANTS[name].to(layout="NHWC")
            found = everything(case)
            with subpixel.backend("reference"):
                assert_close(found, everything(case), 1e-10)
        if names == ["torch._check"]:
            _export_a_symbolic_scale()
        subpixel.patch(functional=True)
        with subpixel.backend("cpu"):
            assert torch.nn.functional.interpolate(torch.ones(1, 1, 2, 2), 4).sum() == 16
        subpixel.unpatch()
    return passes, [str(warning.message) for warning in caught if "subpixel" in str(warning.message)]
