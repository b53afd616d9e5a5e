"""Sampling at any position, its transpose, and warping."""

from collections.abc import Sequence
from typing import Literal, get_args

from subpixel.core import first_use
from subpixel.core.annotations import ArrayOrImageT, ArrayT, DataFormat, NDArray
from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.core.taps import BORDERS, Border, Mode, ReadingMode, Sampler
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check
from subpixel.ops.public import Arguments, Correction, deferred, other_format, public
from subpixel.ops.sample import checks
from subpixel.ops.sample.record import SAMPLE, SPLAT, WARP

Format = Literal[DataFormat, "CHW", "HWC"]
_FORMATS = get_args(Format)
_ELASTIC = "subpixel.ops.sample.cpu.elastic"
_PICTURES = "subpixel.ops.sample.pictures"


@public(other_format)
def sample(
    input: ArrayT | NDArray,
    positions: ArrayT | NDArray,
    *,
    mode: ReadingMode = "linear",
    border: Border = "constant",
    fill: float | Sequence[float] | NDArray = 0.0,
    prefilter: bool = True,
    data_format: DataFormat = check.UNSTATED,
) -> ArrayT:
    """Read a signal, an image or a volume at any positions.

    1. ``border`` extends the pixels without end.
    2. For a spline, a prefilter finds the coefficients of the spline through those pixels.
    3. On each axis, ``mode`` gives the nearest few pixels a weight. A sample is the sum over their products.

    A NaN position gives NaN. A huge or infinite one gives ``fill`` under the constant border, and a value of
    the image under the others. A pixel or a ``fill`` whose weight is 0 does not count, even if it is NaN.

    >>> sp.sample(np.array([[[10.0, 20.0, 40.0]]]), np.array([[[0.5], [1.25]]]))
    array([[[15., 25.]]])

    Args:
        input: (N, C, ...) with one to three spatial axes. Floats, or integers, whose result is rounded and
            clipped. The nearest mode copies pixels exactly, and takes booleans too.
        positions: (N, ..., rank), in pixels and in the order of the array's axes: (z, y, x). A whole number
            is a pixel's centre. Either N may be 1, and is then shared.
        mode: ``"nearest"``, with ties upwards; ``"linear"``; ``"cubic"``, Keys' kernel with a = −0.75; or
            ``"spline2"`` to ``"spline5"``, interpolating B-splines. ``"bilinear"``, ``"trilinear"`` and
            ``"bicubic"`` are other names of the second and the third, at any rank. ``"label"``, for integers
            and booleans, gives the value with the greatest total weight under the linear taps. A tie goes to
            the nearest pixel's if that is among the best, and else to the smallest.
        border: around ``a b c d``, ``"constant"`` has ``fill``; ``"clamp"`` is ``a a | a b c d | d d``;
            ``"mirror"`` is ``c b | a b c d | c b``; ``"reflect"`` is ``b a | a b c d | d c``; and
            ``"wrap"`` is ``c d | a b c d | a b``.
        fill: the value beyond a constant border, or one for each channel. Any other border refuses it.
        prefilter: with False, step 2 is left out: ``input`` holds the spline's coefficients already, as a
            control grid does. The other modes have no prefilter.
        data_format: ``"NCHW"``, or ``"NHWC"`` for channels last at any rank, in input and the result.
            If it is left out for input that looks channels-last, that is an error.

    Returns:
        (N, C, ...) with the middle axes of ``positions``, and the kind, dtype and memory layout of ``input``.
    """
    nhwc = check.is_nhwc(data_format)
    kernel, like = checks.mode(mode, prefilter)
    framework = checks.pixels("input", input, (positions,), mode)
    positions = checks.positions(framework, "positions", positions, "input", input)
    rank = len(checks.spatial("input", input, nhwc))
    checks.points("positions", positions, rank, "input", input)
    check.refuse_unstated_channels_last("input", input.shape, rank, data_format)
    options = Sampler("sample", (), kernel, border, 0.0, like, (), (), (0,) * rank)
    options = checks.with_fills(options, checks.fills(border, fill, input.shape[-1 if nhwc else 1]))
    return checks.with_exact_fill(Call(framework, SAMPLE, (input, positions, None), options, nhwc), fill)


@public(other_format)
def splat(
    values: ArrayT | NDArray,
    positions: ArrayT | NDArray,
    size: int | Sequence[int],
    *,
    mode: Mode = "linear",
    border: Border = "constant",
    prefilter: bool = True,
    data_format: DataFormat = "NCHW",
) -> ArrayT:
    """Add values into an image of zeros, each spread over the pixels that :func:`sample` would read for it.

    This is the exact transpose of :func:`sample` in its input, the prefilter of a spline included. A value
    at a NaN position is dropped.

    >>> sp.splat(np.array([[[8.0]]]), np.array([[[1.25]]]), size=4)
    array([[[0., 6., 2., 0.]]])

    Args:
        values: (N, C, ...), one for each position and channel.
        positions: (N, ..., rank), as for :func:`sample`. Either N may be 1.
        size: the spatial shape of the result, or one length for every axis.
        mode, border, prefilter: as for :func:`sample`, but for the label mode. What falls beyond a constant
            border is lost.
        data_format: ``"NCHW"`` or ``"NHWC"``, for values and the result.

    Returns:
        ``(N, C, *size)``, with the kind, dtype and memory layout of ``values``.
    """
    nhwc = check.is_nhwc(data_format)
    framework, positions = checks.arrays("values", values, "positions", positions)
    if positions.ndim < 2 or not 1 <= positions.shape[-1] <= 3:
        raise ValueError(
            f"positions has shape {tuple(positions.shape)}, expected (N, ..., 1 to 3 components)"
        )
    rank, places = positions.shape[-1], tuple(positions.shape[1:-1])
    if values.ndim != positions.ndim or tuple(values.shape[1:-1] if nhwc else values.shape[2:]) != places:
        raise ValueError(
            f"values has shape {tuple(values.shape)}, expected channels for each of the {places} positions"
        )
    lengths = checks.size(size, rank, 1)
    checks.points("positions", positions, len(lengths), "values", values)
    kernel, like = checks.mode(mode, prefilter, reads=False)
    check.choice("border", border, BORDERS)
    options = Sampler("splat", lengths, kernel, border, like=like, orders=(0,) * len(lengths))
    return deferred(framework, SPLAT, (values, positions, None), options, nhwc)


def _one_picture(arguments: Arguments) -> Correction | None:
    shape: Sequence[int] = getattr(arguments["input"], "shape", ())
    if len(shape) not in (2, 3) or arguments["data_format"] in ("CHW", "HWC"):
        return None
    other = "HWC" if shape[-1] <= 4 or len(shape) == 2 else "CHW"
    return {"data_format": other}, f"For one image without a batch axis, pass data_format={other!r}"


@public(other_format, _one_picture)
def warp(
    input: ArrayOrImageT | NDArray,
    flow: ArrayOrImageT | NDArray | None = None,
    *,
    matrix: ArrayOrImageT | NDArray | Sequence[Array] | None = None,
    size: int | Sequence[int] | None = None,
    mode: ReadingMode = "linear",
    border: Border = "constant",
    fill: float | Sequence[float] | NDArray = 0.0,
    prefilter: bool = True,
    antialias: bool = False,
    data_format: Format = check.UNSTATED,
) -> ArrayOrImageT:
    """:func:`sample` at ``matrix @ [*index, 1] + flow``, for each index of the result.

    Without a matrix that is ``index + flow``. No array of positions is built. Indices, flows and matrices are
    in the order of the array's axes, (z, y, x): optical flow is usually stored as (x, y), and needs its
    components swapped.

    >>> sp.warp(np.array([[[10.0, 20.0, 40.0]]]), matrix=[[1, 0.5]], border="clamp")
    array([[[15., 30., 40.]]])

    Args:
        input: (N, C, ...) with one to three spatial axes. Or a PIL image, which counts as a NumPy array of
            the format ``"HWC"``, and whose colours are weighed by their alpha.
        flow: ``(N, rank, *size)``, in pixels. Any N may be 1.
        matrix: (rank, rank + 1), or (rank + 1, rank + 1) for a projective map, whose last row gives the
            divisor. It may have a batch axis in front, or be nested lists. It may be a NumPy array whatever
            ``input`` is.
        size: the spatial shape of the result; by default the input's.
        mode, border, fill, prefilter: as for :func:`sample`.
        antialias: smooth where the matrix shrinks, and in the directions in which it does. The flow has no
            say in that. Not for the nearest and label modes.
        data_format: as for :func:`sample`, for input, flow and the result. With ``"CHW"`` or ``"HWC"`` those
            have no batch axis, and input may have no channel axis either.

    Returns:
        ``(N, C, *size)``, with the kind, dtype and memory layout of ``input``; or an image with its mode.
    """
    # For a tensor, torch.compile need not look further. Whoever has a PIL image has imported Pillow.
    is_image = not adapters.is_tensor(input) and adapters.is_instance(input, "PIL.Image", "Image")
    array: Array = first_use.module(_PICTURES).outline(input) if is_image else input
    check.choice("data_format", data_format, _FORMATS)
    is_single: bool = is_image or data_format in ("CHW", "HWC")
    nhwc: bool = is_image or data_format in ("NHWC", "HWC")
    if flow is None and matrix is None:
        raise ValueError("give a flow, a matrix or both, got neither")
    kernel, like = checks.mode(mode, prefilter, antialias)
    if matrix is None and antialias:
        raise check.no_effect("antialias", "a matrix")
    framework = checks.pixels("input", array, () if is_image else (flow, matrix), mode)
    if is_single:
        channels, *lengths = checks.one_picture(array, "HWC" if nhwc else "CHW")
    else:
        lengths, channels = [*checks.spatial("input", array, nhwc)], array.shape[-1 if nhwc else 1]
        check.refuse_unstated_channels_last("input", array.shape, len(lengths), data_format)
    rank = len(lengths)
    new_size = tuple(lengths) if size is None else checks.size(size, rank, 0)
    if flow is not None:
        flow = checks.positions(framework, "flow", flow, "input", array)
        flow = checks.flow(framework, flow, new_size, nhwc, is_single)
    matrices, numbers = checks.matrix(framework, matrix, array, rank)
    checks.batches(array, flow, matrices, is_single)
    options = Sampler("warp", new_size, kernel, border, 0.0, like, numbers, (), (0,) * rank)
    filled = checks.with_fills(options, checks.fills(border, fill, channels))
    elastic: Literal["", "fixed size", "same size"] = ""
    if is_single and flow is None and framework.NAME != "jax" and adapters.is_concrete():
        framework = first_use.module(_ELASTIC).for_pictures(framework)
        elastic = "" if matrices is None else "same size" if size is None else "fixed size"
    if is_image:

        def run(pixels: Array, fills: Sequence[float]) -> Array:
            own = checks.with_fills(options, fills)
            return framework.run(Call(framework, WARP, (pixels, flow, matrices), own, True, True))

        return first_use.module(_PICTURES).warped(input, filled, run)
    if array.ndim > 2 or adapters.is_concrete():
        kind = Call if array.ndim > 2 else _PlaneCall
        call = kind(framework, WARP, (array, flow, matrices), filled, nhwc, is_single, elastic)
        return checks.with_exact_fill(call, fill)
    array = array[..., None] if nhwc else array[None]
    call = Call(framework, WARP, (array, flow, matrices), filled, nhwc, True)
    result = checks.with_exact_fill(call, fill)
    return (framework.run(call) if isinstance(result, Call) else result).squeeze(-1 if nhwc else 0)


class _PlaneCall(Call):
    """A call on one image that has no channel axis. ``torch.compile`` cannot trace such a subclass."""

    __slots__ = ()

    def from_user(self, image: Array) -> Array:
        return image[None, None] if image.ndim == 2 else Call.from_user(self, image)

    def to_user(self, image: Array) -> Array:
        return image.squeeze(0).squeeze(0) if image.shape[1] == 1 else Call.to_user(self, image)
