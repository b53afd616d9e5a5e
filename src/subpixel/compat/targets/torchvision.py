"""torchvision's ``deform_conv2d``, ``roi_align`` and ``ps_roi_align``, and so its modules and models."""

import sys
from types import ModuleType

import torch
from torch import Tensor

from subpixel.compat.extensions import old_torchvision
from subpixel.compat.hooks import edits, router
from subpixel.compat.hooks.errors import Function, Mismatch
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.operators.roi_align import Boxes, check_safe, has_columns, pool
from subpixel.compat.targets import torchvision_ops
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.frameworks.torch.layout import with_contiguous_gradient
from subpixel.frameworks.torch.private import find
from subpixel.ops import deform_conv
from subpixel.ops.arguments import IntOrPair

_DISPATCH_KEYS = {"cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}


def edit(module: ModuleType) -> None:
    """Route the module's function. Supply the operators of a broken extension, and hide that it is broken."""
    name = module.__name__.rpartition(".")[2]
    if name == "ops":
        return _restore_old_names(module)
    if not _works():
        torchvision_ops.define()
        for check in ("_has_ops", "_assert_has_ops"):
            if name != "extension" and check in vars(module):
                edits.set_attribute(module, check, _has_stand_ins)
    if name in _REPLACED:
        ours, crash_check = _REPLACED[name]
        original = Original(works=_works(), lacks=_lacks(ours.__name__), crash_check=crash_check)
        router.replace(module, ours.__name__, ours, original)


def _restore_old_names(ops: ModuleType) -> None:
    """Give back the private names that DETR's descendants import."""
    for owner, name, value in (
        (ops, "_new_empty_tensor", old_torchvision.new_empty_tensor),
        (ops.misc, "_NewEmptyTensorOp", old_torchvision.NewEmptyTensorOp),
        (ops.misc, "_output_size", old_torchvision.output_size),
    ):
        if not hasattr(owner, name):
            edits.set_attribute(owner, name, value)


def _works() -> bool:
    """Say whether torchvision's compiled extension has loaded."""
    has_ops = find("_has_ops", sys.modules["torchvision.extension"])
    return has_ops() if has_ops else hasattr(torch.ops.torchvision, "roi_pool")


def _lacks(operator: str) -> tuple[str, ...]:
    """List the device types for which a working extension has no kernel of this operator."""
    has_kernel = find("torch._C._dispatch_has_kernel_for_dispatch_key")
    known = _DISPATCH_KEYS.items() if has_kernel and _works() else ()
    return tuple(device for device, key in known if not has_kernel(f"torchvision::{operator}", key))


def _has_stand_ins() -> bool:
    return True


def deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, stride: IntOrPair, padding: IntOrPair,
    dilation: IntOrPair, mask: Tensor | None,
) -> Tensor:  # fmt: skip
    """Convolve, with the dtype and the contiguous result and gradients of the original."""
    input, offset, weight, mask = map(with_contiguous_gradient, (input, offset, weight, mask))
    with without_autocast(input):  # the original picks its result's dtype itself
        result = deform_conv.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
    return result.contiguous()


def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: IntOrPair,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    return pool(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)


def ps_roi_align(
    input: Tensor, boxes: Boxes, output_size: IntOrPair, spatial_scale: float, sampling_ratio: int
) -> Tensor:
    return pool(input, boxes, output_size, spatial_scale, sampling_ratio, aligned=True, sensitive=True)


# Each of these takes subpixel's refusal and the call's arguments, and raises if the kernel would crash.
def _check_convolution(refusal: Exception, input: object, *arguments: object) -> None:
    _check_no_zero("stride", arguments[3])
    if has_columns(input, 0):
        raise Mismatch(f"input must have at least one channel, got shape {tuple(input.shape)}") from None


def _check_pooling(refusal: Exception, input: object, boxes: object, size: object, *options: object) -> None:
    check_safe(input, boxes, scale=options[0])


def _check_ps_pooling(
    refusal: Exception, input: object, boxes: object, size: object, *options: object
) -> None:
    _check_no_zero("output_size", size)
    check_safe(input, boxes, scale=options[0])


def _check_no_zero(name: str, lengths: object) -> None:
    """Refuse a 0 in an integer or a sequence of them, in any of the types that the originals take."""
    parts = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if 0 in (parts if isinstance(parts, (list, tuple)) else [parts]):
        raise Mismatch(f"{name} must be at least 1, got {lengths}") from None


_REPLACED: dict[str, tuple[Function, Function]] = {  # by module of ``torchvision.ops``
    "deform_conv": (deform_conv2d, _check_convolution),
    "roi_align": (roi_align, _check_pooling),
    "ps_roi_align": (ps_roi_align, _check_ps_pooling),
}
