"""Each PyTorch operator of subpixel as standard ONNX nodes: exactly, or not at all."""

from collections.abc import Callable
from typing import Any

from subpixel.geometry import options
from subpixel.onnx.lowerings import convolutions, grids, resize, roi_align


def _translation(lower: Callable[..., Any], kind: Any) -> Callable[..., Any]:
    """Adapt ``lower(*arrays, options)`` to an operator's arguments: arrays, option fields, backend."""

    def translate(*arguments: Any) -> Any:
        count = len(arguments) - len(kind._fields) - 1
        return lower(*arguments[:count], kind(*arguments[count:-1]))

    return translate


TRANSLATIONS = {
    "conv_transpose2d": _translation(convolutions.conv_transpose2d, options.ConvTranspose),
    "deform_aggregate": _translation(grids.deform_aggregate, options.DeformAggregate),
    "deform_attention": _translation(grids.deform_attention, options.DeformAttention),
    "deform_conv2d": _translation(convolutions.deform_conv2d, options.DeformConv),
    "resize": _translation(resize.resize, options.Resize),
    "roi_align": _translation(roi_align.roi_align, options.RoIAlign),
}
