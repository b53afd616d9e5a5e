"""mmcv's operators, with its signatures and dtypes.

Most are an ``autograd.Function`` that can be differentiated once, and some want the batch to be a multiple of
``im2col_step``. Replacing its ``apply``, and not only the compiled kernel below it, lifts both limits.
"""

import dataclasses
import functools
import importlib
import inspect
import math
from types import ModuleType
from typing import Literal, NoReturn

from torch import Tensor

from subpixel.compat.hooks import counters, edits, router, stand_ins
from subpixel.compat.hooks.errors import Function, as_compiled
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.operators import attention, convolution, focal_loss, masked_conv, roi_pool, rotated
from subpixel.compat.operators.carafe import carafe
from subpixel.compat.operators.roi_align import check_safe, has_columns, pool
from subpixel.compat.targets import mmcv_ext
from subpixel.core.window import conv_size
from subpixel.frameworks.torch import internals
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.ops import arguments as check
from subpixel.ops import deform_conv
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.deform_attention import deform_attention
from subpixel.ops.deform_conv.record import DeformConv

_EXT = "mmcv._ext"


def edit(module: ModuleType) -> None:
    """Route the functions of ``mmcv._ext`` with mmcv itself, and the classes of each module of its ops."""
    if module.__name__ == "mmcv":
        return _route_kernels()
    router.replace(module, "multi_scale_deformable_attn_pytorch", attention.attend, Original())
    for name, ours in (_REPLACED | _SUPPLIED).items():
        if getattr(vars(module).get(name), "__module__", None) == module.__name__:
            original = abilities(module.ext_module)
            if name in _SUPPLIED and original.works:
                counters.left(f"mmcv.ops.{name}", "its compiled kernel works")
            else:
                router.replace(module, name, ours, original)


def _unsupplied(name: str) -> Function:
    """Make a function that raises, for any name: mmcv asks the stand-in for every operator at import."""
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        reason = "does not supply it" if edits.state.active else "has been undone"
        raise NotImplementedError(
            f"mmcv's operator {name} needs a compiled mmcv, and subpixel.patch() {reason}"
        )

    return refuse


EXTRAS = {
    "__getattr__": _unsupplied,
    "get_compiler_version": lambda: "n/a",  # for mmcv.utils.collect_env
    "get_compiling_cuda_version": lambda: "n/a",
}


def _route_kernels() -> None:
    """Route those functions of a working ``mmcv._ext`` that we replace, or all of its stand-in."""
    try:
        extension = importlib.import_module(_EXT)
    except ModuleNotFoundError:  # the program has blocked it in ``sys.modules``
        extension = stand_ins.supply(_EXT)
    original = abilities(extension)
    for name, ours in (mmcv_ext.REPLACED | ({} if original.works else mmcv_ext.SUPPLIED)).items():
        if not original.works:  # it stays routed, since mmcv keeps the stand-in from one patch() to the next
            routed = router.route(_unsupplied(name), as_compiled(ours), router.Policy(), f"{_EXT}.{name}")
            setattr(extension, name, functools.update_wrapper(routed, ours))
        elif hasattr(extension, name):
            policy = dataclasses.replace(original, crash_check=functools.partial(_check_safe, ours))
            routed = router.route(getattr(extension, name), as_compiled(ours), policy, f"{_EXT}.{name}")
            edits.set_attribute(extension, name, routed)


def abilities(extension: object) -> Original:
    """Say whether this ``mmcv._ext`` works, and for which devices it has no kernels."""
    if isinstance(extension, stand_ins.StandIn):
        return Original(works=False)
    version = getattr(extension, "get_compiling_cuda_version", lambda: "")()
    return Original(lacks=("meta", "mps", "xpu", *["cuda"] * (version == "not available")))


def _check_safe(ours: Function, refusal: Exception, /, *args: object, **kwargs: object) -> None:
    """Raise the refusal unless the tensors are large enough for mmcv's kernel, which checks little."""
    try:
        given = inspect.signature(ours).bind(*args, **kwargs).arguments
    except TypeError:  # the kernel refuses it likewise, or is of a version with other arguments
        return
    result = given.get("output", given.get("grad_output", given.get("gradOutput")))
    image = given.get("input", given.get("grad_input"))
    if not (isinstance(image, Tensor) and isinstance(result, Tensor) and image.ndim == result.ndim == 4):
        raise refusal
    if "rois" in given:
        rois, size = given["rois"], (given["aligned_height"], given["aligned_width"])
        buffers = [result, *[given[name] for name in ("argmax_y", "argmax_x") if given["pool_mode"] == 0]]
        if not has_columns(rois, 5) or any(x.shape != (len(rois), image.shape[1], *size) for x in buffers):
            raise refusal
        return check_safe(image, rois, given["spatial_scale"])
    divisors = "group", "deformable_group", "stride_h", "stride_w", "im2col_step"
    if any(given.get(name, 1) < 1 for name in divisors):
        raise refusal
    if "mask" in given:  # the convolution without one checks its shapes
        groups, (batch, channels) = given["deformable_group"], image.shape[:2]
        samples = groups * given["kernel_h"] * given["kernel_w"] * math.prod(result.shape[2:])
        for name, each in {"offset": 2, "grad_offset": 2, "mask": 1, "grad_mask": 1}.items():
            if name in given and (len(given[name]) < batch or given[name].shape[1:].numel() < each * samples):
                raise refusal
        if channels < groups or channels % groups:
            raise refusal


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
    pool_mode: Literal["avg", "max"] = "avg", aligned: bool = True,
) -> Tensor:  # fmt: skip
    mode = check.choice("pool_mode", pool_mode, ("avg", "max"))
    return pool(input, rois, output_size, spatial_scale, sampling_ratio, aligned, mode)


def _attention(
    value: Tensor, value_spatial_shapes: Tensor, value_level_start_index: Tensor, sampling_locations: Tensor,
    attention_weights: Tensor, im2col_step: object,
) -> Tensor:  # fmt: skip
    """Attend as the compiled kernel does: by the levels' start indices, and with no slope outside them."""
    shapes, starts = value_spatial_shapes, value_level_start_index
    if all(isinstance(each, Tensor) and internals.is_plain(each) for each in (shapes, starts)):
        value, shapes = attention.packed(value, shapes, starts)
    locations = attention.flat_outside(sampling_locations, shapes)
    return deform_attention(value, shapes, locations, attention_weights)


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
    "CARAFEFunction": carafe,
    "CARAFENaiveFunction": carafe,
}
