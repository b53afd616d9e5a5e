"""Sampling at any position, its transpose, and warping."""

from collections.abc import Sequence

from subpixel.core.annotations import ArrayT, DataFormat, NDArray
from subpixel.core.record import Array
from subpixel.core.taps import BORDERS, Border, Mode, Sampler
from subpixel.ops import arguments as check
from subpixel.ops.fills import filled
from subpixel.ops.public import deferred, other_format, public
from subpixel.ops.sample import checks
from subpixel.ops.sample.record import SAMPLE, SPLAT, WARP


@public(other_format)
def sample(
    input: ArrayT | NDArray,
    positions: ArrayT | NDArray,
    *,
    mode: Mode = "linear",
    border: Border = "constant",
    fill: float = 0.0,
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
            ``"bicubic"`` are other names of the second and the third, at any rank.
        border: around ``a b c d``, ``"constant"`` has ``fill``; ``"clamp"`` is ``a a | a b c d | d d``;
            ``"mirror"`` is ``c b | a b c d | c b``; ``"reflect"`` is ``b a | a b c d | d c``; and
            ``"wrap"`` is ``c d | a b c d | a b``.
        fill: the value beyond a constant border. Any other border refuses it.
        prefilter: with False, step 2 is left out: ``input`` holds the spline's coefficients already, as a
            control grid does. The other modes have no prefilter.
        data_format: ``"NCHW"``, or ``"NHWC"`` for channels last at any rank, in input and the result.
            If it is left out for input that looks channels-last, that is an error.

    Returns:
        (N, C, ...) with the middle axes of ``positions``, and the kind, dtype and memory layout of ``input``.
    """
    nhwc = check.is_nhwc(data_format)
    framework, positions = checks.arrays("input", input, "positions", positions, mode == "nearest")
    rank = len(checks.spatial("input", input, nhwc))
    checks.points("positions", positions, rank, "input", input)
    check.refuse_unstated_channels_last("input", input.shape, rank, data_format)
    (kernel, like), value = checks.mode(mode, prefilter), checks.fill(border, fill)
    options = Sampler("sample", mode=kernel, border=border, fill=value, like=like, orders=(0,) * rank)
    return filled(deferred(framework, SAMPLE, (input, positions, None), options, nhwc), "fill", fill)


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
        mode, border, prefilter: as for :func:`sample`. What falls beyond a constant border is lost.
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
    (kernel, like), border = checks.mode(mode, prefilter), check.choice("border", border, BORDERS)
    options = Sampler("splat", lengths, kernel, border, like=like, orders=(0,) * len(lengths))
    return deferred(framework, SPLAT, (values, positions, None), options, nhwc)


@public(other_format)
def warp(
    input: ArrayT | NDArray,
    flow: ArrayT | NDArray | None = None,
    *,
    matrix: ArrayT | NDArray | Sequence[Array] | None = None,
    size: int | Sequence[int] | None = None,
    mode: Mode = "linear",
    border: Border = "constant",
    fill: float = 0.0,
    prefilter: bool = True,
    data_format: DataFormat = check.UNSTATED,
) -> ArrayT:
    """:func:`sample` at ``index + flow`` or at ``matrix @ [*index, 1]``, for each index of the result.

    No array of positions is built. Indices, flows and matrices are in the order of the array's axes,
    (z, y, x): optical flow is usually stored as (x, y), and needs its components swapped.

    >>> sp.warp(np.array([[[10.0, 20.0, 40.0]]]), matrix=[[1, 0.5]], border="clamp")
    array([[[15., 30., 40.]]])

    Args:
        input: (N, C, ...) with one to three spatial axes.
        flow: ``(N, rank, *size)``, in pixels. Either N may be 1.
        matrix: (rank, rank + 1), or (rank + 1, rank + 1) for a projective map, whose last row gives the
            divisor. It may have a batch axis in front, or be nested lists.
        size: the spatial shape of the result; by default the input's.
        mode, border, fill, prefilter: as for :func:`sample`.
        data_format: as for :func:`sample`, for input, flow and the result.

    Returns:
        ``(N, C, *size)``, with the kind, dtype and memory layout of ``input``.
    """
    nhwc = check.is_nhwc(data_format)
    if (flow is None) == (matrix is None):
        raise ValueError(f"give either flow or matrix, got {'neither' if flow is None else 'both'}")
    is_listed = isinstance(matrix, (list, tuple))
    name, where = ("flow", flow) if matrix is None else ("matrix", None if is_listed else matrix)
    framework, where = checks.arrays("input", input, name, where, mode == "nearest")
    lengths = checks.spatial("input", input, nhwc)
    rank = len(lengths)
    check.refuse_unstated_channels_last("input", input.shape, rank, data_format)
    numbers: tuple[float, ...] = ()
    lengths = lengths if size is None else checks.size(size, rank, 0)
    if flow is not None:
        flow = checks.flow(framework, where, lengths, nhwc)
    elif is_listed:
        matrix, numbers = None, checks.listed_matrix(matrix, rank)
    else:
        checks.matrix_shape(tuple(where.shape), rank)
        matrix = where if where.ndim == 3 else where[None]
    if not is_listed:
        checks.batch(name, flow if matrix is None else matrix, "input", input)
    (kernel, like), value = checks.mode(mode, prefilter), checks.fill(border, fill)
    options = Sampler("warp", lengths, kernel, border, value, like, numbers=numbers, orders=(0,) * rank)
    return filled(deferred(framework, WARP, (input, flow, matrix), options, nhwc), "fill", fill)
