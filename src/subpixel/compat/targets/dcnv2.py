"""DCNv2's ``_ext``, and the copy of it in CenterNet."""

from types import ModuleType
from typing import Any

from torch import Tensor

from subpixel.compat.hooks import edits
from subpixel.compat.hooks.stand_ins import StandIn, by_name
from subpixel.compat.operators import convolution, passes
from subpixel.compat.operators.psroi_pool import Pooling, Settings
from subpixel.core.call import Call


def edit(module: ModuleType) -> None:
    """Replace CenterNet's ``autograd.Function`` classes, whose instance methods PyTorch no longer runs."""
    if isinstance(vars(module).get("_backend"), StandIn):
        from subpixel.compat.extensions import dcnv2_layers as layers  # which adds its rows to the report

        functions = {
            "DCNv2Function": layers.convolution_function,
            "DCNv2PoolingFunction": layers.pooling_function,
        }
        for name, ours in functions.items():
            if isinstance(vars(module).get(name), type):
                # The lambda is a new object, so that undoing finds only these names.
                edits.rebind(vars(module)[name], lambda *args, ours=ours, **kwargs: ours(*args, **kwargs))


def _bind(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int,
    stride_h: int, stride_w: int, pad_h: int, pad_w: int, dilation_h: int, dilation_w: int,
    deformable_group: int,
) -> Call:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    return convolution.binder(window, 1, deformable_group)(input, offset, weight, mask, bias)


def dcn_v2_psroi_pooling_forward(
    input: Tensor, rois: Tensor, offset: Tensor, *settings: Any
) -> tuple[Tensor, Tensor]:
    """Return the pooled values, and the number of samples in each."""
    pooling = Pooling(input, rois, offset, Settings(*settings))
    return pooling.forward(), pooling.counts()


def dcn_v2_psroi_pooling_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, count: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    """Return the gradients of the input and the offset."""
    return tuple(Pooling(input, rois, offset, Settings(*settings)).backward(grad_output))


dcn_v2_forward, dcn_v2_backward = passes.pair(
    "dcn_v2", _bind, gradients=("input", "offset", "mask", "weight", "bias"), grad_after="mask"
)
FUNCTIONS = by_name(
    dcn_v2_forward, dcn_v2_backward, dcn_v2_psroi_pooling_forward, dcn_v2_psroi_pooling_backward
)
EXTRAS = {"dcn_v2": StandIn("_ext.dcn_v2")}  # CenterNet imports this, for the classes that ``edit`` replaces
