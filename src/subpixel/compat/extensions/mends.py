"""Changes to the Python code around a compiled module, where that would keep the stand-in from being used."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from subpixel.compat import attention, edits, routing, tally
from subpixel.compat.errors import as_compiled
from subpixel.compat.extensions import convolution, dcnv3
from subpixel.compat.extensions import old_torchvision as old
from subpixel.compat.extensions.finder import StandIn, is_served, switch
from subpixel.compat.libraries import Library, Target

_BASICSR = "basicsr.ops.dcn.deform_conv_ext"


def old_torchvision(ops: Any) -> None:
    for owner, name, value in (
        (ops, "_new_empty_tensor", old.new_empty_tensor),
        (ops.misc, "_NewEmptyTensorOp", old.NewEmptyTensorOp),
        (ops.misc, "_output_size", old.output_size),
    ):
        if not hasattr(owner, name):
            edits.set_attribute(owner, name, value)


def grounding_dino(module: ModuleType) -> None:
    """It calls ``_C`` only for CUDA tensors."""
    if module.__name__.startswith("groundingdino."):  # and not a copy in another package
        _bind(module, "_C", "groundingdino._C")
    _route(module, "multi_scale_deformable_attn_pytorch", attention.attend)


def hub_internimage(module: ModuleType) -> None:
    """The copies for the Hugging Face Hub never find their kernel. The others keep this as a reference."""
    if vars(module).get("has_cuda_kernel") is False:
        _route(module, "dcnv3_core_pytorch", dcnv3.dcnv3_core_pytorch)


def _route(module: ModuleType, name: str, ours: Callable[..., Any]) -> None:
    """For plain PyTorch code, which keeps the calls that it keeps in transformers."""
    replacements = SimpleNamespace(ours=ours, abilities=lambda module, name: routing.Original())
    routing.edit(module, Library(None, (Target(".*", name, "ours"),)), replacements)


def centernet(module: ModuleType) -> None:
    """Its ``autograd.Function`` classes have instance methods, which PyTorch no longer runs."""
    if isinstance(vars(module).get("_backend"), StandIn):
        layers = importlib.import_module(f"{__package__}.dcnv2_layers")
        for name, ours in (
            ("DCNv2Function", layers.convolution_function),
            ("DCNv2PoolingFunction", layers.pooling_function),
        ):
            if isinstance(vars(module).get(name), type):
                edits.rebind(vars(module)[name], lambda *args, ours=ours, **kwargs: ours(*args, **kwargs))


def basicsr(module: ModuleType) -> None:
    compiled = _bind(module, "deform_conv_ext", _BASICSR)
    _unguard(module, compiled, "deform_conv", convolution.deform_conv)
    _unguard(module, compiled, "modulated_deform_conv", convolution.modulated_deform_conv)


def detectron2(module: ModuleType) -> None:
    if "_C" not in vars(module):
        tally.left(module.__name__, "it disabled its layers at import, before patch()")
    compiled = importlib.import_module("detectron2._C")
    _unguard(module, compiled, "deform_conv", convolution.deform_conv)
    _unguard(module, compiled, "modulated_deform_conv", convolution.modulated_deform_conv)


def detectron2_rotated(module: ModuleType) -> None:
    """The backward operator is given no input, and would have to pool again."""
    compiled = importlib.import_module("detectron2._C")
    if is_served(compiled):
        ours = importlib.import_module(f"{__package__}.detectron2")
        _unguard(module, compiled, "roi_align_rotated", ours.roi_align_rotated)


def _bind(module: ModuleType, name: str, compiled: str) -> ModuleType:
    """The compiled module. If importing it failed before ``patch()``, its name was left unbound."""
    if name not in vars(module):
        edits.set_attribute(module, name, importlib.import_module(compiled))
    return vars(module)[name]


def _unguard(module: ModuleType, compiled: ModuleType, name: str, ours: Callable[..., Any]) -> None:
    """Go round ``name = Function.apply``, which refuses tensors that are not on a GPU."""
    alias: Any = vars(module).get(name)
    if is_served(compiled) and isinstance(getattr(alias, "__self__", None), type):
        switched = switch(compiled, alias, tally.counted(f"{module.__name__}.{name}", as_compiled(ours)))
        switched.__module__, switched.__qualname__ = module.__name__, name  # for pickle
        edits.rebind(alias, switched)
        edits.set_attribute(alias.__self__, "apply", staticmethod(switched))


@contextlib.contextmanager
def _swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def any_gpu() -> contextlib.AbstractContextManager[None]:
    """DCNv4 looks up GPU 0 in a table of seven kinds at import, for a number that it never uses."""
    with contextlib.suppress(ImportError):  # then the module will say so itself
        if is_served(importlib.import_module("DCNv4.ext")):
            return _swapped(torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(major=8, minor=0))
    return contextlib.nullcontext()


def optional_build() -> contextlib.AbstractContextManager[None]:
    """With ``BASICSR_JIT``, BasicSR builds its three modules at import."""
    if os.environ.get("BASICSR_JIT") != "True":
        return contextlib.nullcontext()
    builder = importlib.import_module("torch.utils.cpp_extension")
    build = builder.load

    def load(name: str, *args: Any, **kwargs: Any) -> ModuleType:
        if name == "deform_conv" and edits.state.replace_extensions:
            return importlib.import_module(_BASICSR)
        try:
            return build(name, *args, **kwargs)
        except Exception as error:
            warnings.warn(
                f"BasicSR's {name} failed to build ({error}); subpixel stands in for it", stacklevel=2
            )
            return importlib.import_module(_BASICSR) if name == "deform_conv" else StandIn(name)

    return _swapped(builder, "load", load)


def only_if_compiled() -> contextlib.AbstractContextManager[None]:
    """detectron2 falls back to pycocotools if importing its own COCO evaluation fails."""
    if isinstance(importlib.import_module("detectron2._C"), StandIn):
        tally.left("detectron2's fast COCO evaluation", "pycocotools does it instead")
        raise ImportError(
            "detectron2's fast COCO evaluation needs its compiled module, for which subpixel stands in"
        )
    return contextlib.nullcontext()
