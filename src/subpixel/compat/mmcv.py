"""mmcv's deformable convolutions, RoI Align and deformable attention, with its signatures and dtypes.

Each is an ``autograd.Function`` that can be differentiated once and wants the batch to be a
multiple of ``im2col_step``. Replacing its ``apply``, not the compiled kernel below, lifts both limits.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

import subpixel
from subpixel.compat import attention, detection, edits, mmcv_extension
from subpixel.compat.routing import Original, route, without_autocast
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair


def edit(module: ModuleType) -> None:
    if module.__name__ == "mmcv":
        mmcv_extension.provide(module)
        return
    part = module.__name__.rpartition(".")[2]
    original = mmcv_extension.abilities(module.ext_module)
    if part in SUPPLIED and original.works:
        return
    class_name, ours = (ACCELERATED | SUPPLIED)[part]
    function = getattr(module, class_name)
    routed = route(function.apply, ours, original)
    for name, value in list(vars(module).items()):
        if getattr(value, "__self__", None) is function:  # ``name = Function.apply``
            _publish(module, name, routed)
    edits.set_attribute(function, "apply", staticmethod(routed))
    if part == "multi_scale_deform_attn":
        name = "multi_scale_deformable_attn_pytorch"
        _publish(module, name, route(getattr(module, name), attention.attend, Original()))


def _publish(module: ModuleType, name: str, routed: Callable[..., Any]) -> None:
    routed.__module__, routed.__name__, routed.__qualname__ = module.__name__, name, name  # for pickle
    edits.rebind(getattr(module, name), routed)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    if bias is not False:
        raise ValueError(f"bias must be False in mmcv's deform_conv2d, got {bias!r}")
    return modulated_deform_conv2d(
        input, offset, None, weight, None, stride, padding, dilation, groups, deform_groups
    )


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    # We infer both group counts from the shapes, which must then agree with the counts given.
    for name, tensor in (("input", input), ("offset", offset), ("weight", weight)):
        check.rank(name, tensor, 4, "O, C/groups, kh, kw" if name == "weight" else "N, C, H, W")
    channels = (input.shape[0], groups * weight.shape[1], *input.shape[2:])
    check.shape("input", input, channels, f"groups = {groups} times the channels of weight")
    channels = (offset.shape[0], 2 * deform_groups * weight.shape[2] * weight.shape[3], *offset.shape[2:])
    check.shape("offset", offset, channels, f"2·kh·kw channels for each of deform_groups = {deform_groups}")

    input, weight = input.to(offset.dtype), weight.to(offset.dtype)  # mmcv's form of mixed precision
    with without_autocast(input):
        result = subpixel.deform_conv2d(
            input, offset, weight, bias, stride, padding, dilation, mask, convention="mmcv"
        )
    return result.contiguous()


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    mode = check.choice("pool_mode", pool_mode, ("avg", "max"))
    return subpixel.roi_align(input, rois, output_size, spatial_scale, sampling_ratio, aligned, mode=mode)


def deform_attention(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: Any,
) -> Tensor:
    return subpixel.deform_attention(value, value_spatial_shapes, sampling_locations, attention_weights)


Replacements = dict[str, tuple[str, Callable[..., Tensor]]]  # by module of mmcv.ops: its class, and ours

ACCELERATED: Replacements = {
    "deform_conv": ("DeformConv2dFunction", deform_conv2d),
    "modulated_deform_conv": ("ModulatedDeformConv2dFunction", modulated_deform_conv2d),
    "roi_align": ("RoIAlignFunction", roi_align),
    "multi_scale_deform_attn": ("MultiScaleDeformableAttnFunction", deform_attention),
}
SUPPLIED: Replacements = {  # only where there is no working extension
    "roi_pool": ("RoIPoolFunction", detection.roi_pool),
    "focal_loss": ("SigmoidFocalLossFunction", detection.sigmoid_focal_loss),
}
