"""InternImage's ``DCNv3``, and the ``grid_sample`` code that its copies on the Hugging Face Hub run."""

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.compat.hooks import router, stand_ins
from subpixel.compat.hooks.errors import UNSUPPORTED, Declined
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.operators import passes
from subpixel.compat.operators.tensors import wide
from subpixel.compat.targets import pkg_resources
from subpixel.core.call import Call
from subpixel.frameworks.torch.composite import is_autocast
from subpixel.ops import arguments as check
from subpixel.ops.deform_aggregate import deform_aggregate
from subpixel.ops.public import BINDERS


def prepare(works: bool) -> None:
    """Give the stand-in a version, which InternImage looks up."""
    if not works:
        pkg_resources.declare_version()


def edit(module: ModuleType) -> None:
    """Route the ``grid_sample`` code of a copy that never finds its kernel. Others keep it as a reference."""
    if vars(module).get("has_cuda_kernel") is False:
        router.replace(module, "dcnv3_core_pytorch", dcnv3_core_pytorch, Original())


def bind(
    input: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int,
    offset_scale: float, im2col_step: int, remove_center: int = 0,
) -> Call:  # fmt: skip
    """Check the arguments of ``dcnv3_forward``, and return the operator's call."""
    check.float_arrays({"input": input, "offset": offset, "mask": mask})
    # DCNv4's scripts give the groups an axis of their own. The kernels see only the memory.
    offset, mask = (tensor.flatten(3) if tensor.ndim > 4 else tensor for tensor in (offset, mask))
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    call = BINDERS[deform_aggregate](
        input, offset, mask, *window, offset_scale=offset_scale, remove_center=remove_center
    )
    check.shape("input", input, (*input.shape[:3], group * group_channels), "group × group_channels")
    check.shape("mask", mask, (*mask.shape[:3], group * call.options.taps), f"group = {group} × the taps")
    return call


dcnv3_forward, dcnv3_backward = passes.pair(
    "dcnv3", bind, gradients=("input", "offset", "mask"), grad_after="offset_scale"
)
FUNCTIONS = stand_ins.by_name(dcnv3_forward, dcnv3_backward)


def dcnv3_core_pytorch(
    input: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int,
    offset_scale: float, remove_center: int,
) -> Tensor | Declined:  # fmt: skip
    """Replace the ``grid_sample`` form, which swaps the two paddings and raises for some kernels."""
    if remove_center and (kernel_h != kernel_w or kernel_h % 2 == 0):
        return UNSUPPORTED
    dtype = torch.promote_types(input.dtype, mask.dtype)
    input = wide(input.to(dtype)) if is_autocast(input) else input.to(dtype)
    if torch.is_grad_enabled() and offset.requires_grad:
        # One pixel outside the map it has a slope, and the kernel none. So that pixel joins the map.
        if min(pad_h, pad_w) < 1:
            return UNSUPPORTED
        input, pad_h, pad_w = F.pad(input, (0, 0, 1, 1, 1, 1)), pad_h - 1, pad_w - 1
    window = kernel_h, kernel_w, stride_h, stride_w, pad_w, pad_h, dilation_h, dilation_w
    return dcnv3_forward(input, offset, mask, *window, group, group_channels, offset_scale, 1, remove_center)
