"""Forward warping: each pixel is pushed along its flow."""

from typing import Literal, get_args

from subpixel.core.annotations import ArrayT, DataFormat, NDArray
from subpixel.ops import arguments as check
from subpixel.ops.forward_warp.record import OPERATOR, ForwardWarp
from subpixel.ops.public import deferred, other_format, public
from subpixel.ops.sample.checks import spatial

Reduction = Literal["sum", "mean"]
_REDUCTIONS = get_args(Reduction)


@public(other_format)
def forward_warp(
    input: ArrayT | NDArray,
    flow: ArrayT | NDArray,
    weight: ArrayT | NDArray | None = None,
    *,
    reduce: Reduction = "sum",
    data_format: DataFormat = "NCHW",
) -> ArrayT:
    """:func:`splat` ``input · weight`` linearly at ``index + flow``. This is the transpose of :func:`warp`.

    No array of positions is built. What lands outside is lost, and so is a pixel whose flow is not finite.

    >>> sp.forward_warp(np.array([[[8.0, 2.0, 0.0]]]), np.array([[[1.25, 0.0, 0.0]]]))
    array([[[0., 8., 2.]]])

    Args:
        input: ``(N, C, *size)``, with one to three spatial axes.
        flow: ``(N, rank, *size)``, in pixels and in the order of the array's axes, (z, y, x). Optical flow is
            usually stored as (x, y), and needs its components swapped.
        weight: ``(N, 1, *size)``. None stands for ones.
        reduce: ``"sum"``; or ``"mean"``, which divides by the splat of the weight, and gives 0 where that is
            0. With ``weight=exp(metric)`` that is softmax splatting.
        data_format: ``"NCHW"``, or ``"NHWC"`` for channels last at any rank, in all arrays and the result.

    Returns:
        An array with the shape, kind, dtype and memory layout of ``input``.
    """
    framework = check.float_arrays({"input": input, "flow": flow}, {"weight": weight})
    nhwc = check.is_nhwc(data_format)
    size: tuple[int, ...] = spatial("input", input, nhwc)

    def per_pixel(count: int) -> tuple[int, ...]:
        return (input.shape[0], *size, count) if nhwc else (input.shape[0], count, *size)

    check.shape("flow", flow, per_pixel(len(size)), "a component for each axis, at each pixel of input")
    if weight is not None:
        check.shape("weight", weight, per_pixel(1), "one channel, at each pixel of input")
    options = ForwardWarp(check.choice("reduce", reduce, _REDUCTIONS), (0,) * len(size))
    return deferred(framework, OPERATOR, (input, flow, weight), options, nhwc)
