"""mmcv's operators, with its signatures and dtypes.

Most are an ``autograd.Function`` that can be differentiated once, and some want the batch to be a multiple of
``im2col_step``. Replacing its ``apply``, and not only the compiled kernel below it, lifts both limits.
"""

from types import ModuleType

from torch import Tensor

from subpixel.compat.hooks import counters, router
from subpixel.compat.hooks.errors import Function
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.operators import (
    attention,
    carafe,
    convolution,
    focal_loss,
    masked_conv,
    roi_pool,
    rotated,
)
from subpixel.compat.operators.roi_align import pool
from subpixel.compat.targets import mmcv_ext
from subpixel.core.window import conv_size
from subpixel.frameworks.torch.adapter import values
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.ops import arguments as check
from subpixel.ops import deform_conv
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.deform_attention import deform_attention
from subpixel.ops.deform_conv.record import DeformConv

EXTRAS = mmcv_ext.EXTRAS


def edit(module: ModuleType) -> None:
    """Route the functions of ``mmcv._ext`` with mmcv itself, and the classes of each module of its ops."""
    if module.__name__ == "mmcv":
        return mmcv_ext.route_kernels()
    router.replace(module, "multi_scale_deformable_attn_pytorch", attention.attend, Original())
    for name, ours in (_REPLACED | _SUPPLIED).items():
        if getattr(vars(module).get(name), "__module__", None) == module.__name__:
            original = mmcv_ext.abilities(module.ext_module)
            if name in _SUPPLIED and original.works:
                counters.left(f"mmcv.ops.{name}", "its compiled kernel works")
            else:
                router.replace(module, name, ours, original)


def _deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, stride: IntOrPair = 1, padding: IntOrPair = 0,
    dilation: IntOrPair = 1, groups: int = 1, deform_groups: int = 1, bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:  # fmt: skip
    if bias is not False:
        raise ValueError(f"bias must be False in mmcv's deform_conv2d, got {bias!r}")
    return _convolve(input, offset, None, weight, None, stride, padding, dilation, groups, deform_groups)


def _modulated_deform_conv2d(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None = None,
    stride: IntOrPair = 1, padding: IntOrPair = 0, dilation: IntOrPair = 1, groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:  # fmt: skip
    """Convolve. Of an offset or mask that is too large, as DyHead's, read each image's start as mmcv does."""
    if input.ndim == weight.ndim == 4:
        window = DeformConv(
            check.pair("stride", stride), check.padding(padding), check.pair("dilation", dilation), ""
        )
        size, taps = conv_size(input.shape[2:], weight.shape[2:], window), weight.shape[2] * weight.shape[3]
        offset = mmcv_ext.buffer_start("offset", offset, (input.shape[0], 2 * deform_groups * taps, *size))
        if mask is not None:
            mask = mmcv_ext.buffer_start("mask", mask, (input.shape[0], deform_groups * taps, *size))
    return _convolve(input, offset, mask, weight, bias, stride, padding, dilation, groups, deform_groups)


def _convolve(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None,
    stride: IntOrPair, padding: IntOrPair, dilation: IntOrPair, groups: int, deform_groups: int,
) -> Tensor:  # fmt: skip
    """Convolve in the offset's dtype, which is mmcv's form of mixed precision."""
    for name, tensor in (("input", input), ("offset", offset), ("weight", weight)):
        check.rank(name, tensor, 4, "O, C/groups, kh, kw" if name == "weight" else "N, C, H, W")
    convolution.check_groups(input, offset, weight, groups, deform_groups)
    input, weight = input.to(offset.dtype), weight.to(offset.dtype)
    with without_autocast(input):
        result = deform_conv.deform_conv2d(
            input, offset, weight, bias, stride, padding, dilation, mask, convention="mmcv"
        )
    return result.contiguous()


def _roi_align(
    input: Tensor, rois: Tensor, output_size: IntOrPair, spatial_scale: float = 1.0, sampling_ratio: int = 0,
    pool_mode: str = "avg", aligned: bool = True,
) -> Tensor:  # fmt: skip
    mode = check.choice("pool_mode", pool_mode, ("avg", "max"))
    return pool(input, rois, output_size, spatial_scale, sampling_ratio, aligned, mode)


def _attention(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor, sampling_locations: Tensor,
    attention_weights: Tensor, im2col_step: object,
) -> Tensor:  # fmt: skip
    """Attend as the compiled kernel does: by the levels' start indices, and with no slope outside them."""
    shapes, starts = values(value_spatial_shapes), values(value_level_start_index)
    if shapes is not None and starts is not None:
        value = attention.packed(value, shapes.tolist(), starts.tolist())
    locations = attention.flat_outside(sampling_locations, value_spatial_shapes)
    return deform_attention(value, value_spatial_shapes, locations, attention_weights)


_REPLACED: dict[str, Function] = {
    "DeformConv2dFunction": _deform_conv2d,
    "ModulatedDeformConv2dFunction": _modulated_deform_conv2d,
    "RoIAlignFunction": _roi_align,
    "MultiScaleDeformableAttnFunction": _attention,
}
_SUPPLIED: dict[str, Function] = {  # a compiled mmcv keeps its own
    "RoIPoolFunction": roi_pool.roi_pool,
    "DeformRoIPoolFunction": roi_pool.deform_roi_pool,
    "RoIAlignRotatedFunction": rotated.roi_align_rotated,
    "SigmoidFocalLossFunction": focal_loss.sigmoid_focal_loss,
    "MaskedConv2dFunction": masked_conv.masked_conv2d,
    "CARAFEFunction": carafe.carafe,
    "CARAFENaiveFunction": carafe.carafe,
}
