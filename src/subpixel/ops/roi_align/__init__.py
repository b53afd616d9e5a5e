"""RoI Align, of images and of volumes."""

from collections.abc import Sequence

from subpixel.core.annotations import ArrayT, DataFormat, NDArray
from subpixel.core.record import Array
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.public import deferred, public
from subpixel.ops.roi_align import checks
from subpixel.ops.roi_align.record import IMAGES, VOLUMES


@public(scripted="torchvision.ops:roi_align")
def roi_align(
    input: ArrayT | NDArray,
    boxes: ArrayT | NDArray | Sequence[Array],
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: checks.Mode = "avg",
    position_sensitive: bool = False,
    boxes_num: ArrayT | NDArray | Sequence[int] | None = None,
    box_grad: bool = False,
    data_format: DataFormat = check.UNSTATED,
) -> ArrayT:
    """Pool each box of a feature map to a fixed grid of bins, without rounding coordinates.

    For y, with PH bins (x alike):

    1. The box starts at ``y1·spatial_scale``, less 0.5 if ``aligned``. Its length is
       ``(y2 − y1)·spatial_scale``, and at least 1 unless ``aligned``.
    2. Each bin has g evenly spaced samples: ``sampling_ratio``, or else ``ceil(length / PH)``.
    3. A sample outside [−1, H] is 0. Any other is clamped to the map and read bilinearly.
    4. The bin's samples are pooled by ``mode``. A bin without samples is 0.

    >>> sp.roi_align(np.ones((1, 3, 16, 16)), np.array([[0, 2.0, 2.0, 9.5, 12.0]]), 7).shape
    (1, 3, 7, 7)

    Args:
        input: (N, C, H, W).
        boxes: (K, 5) rows of (image index, x1, y1, x2, y2); or a list with an (L, 4) array for each
            image; or (K, 4), sorted by image, with ``boxes_num``. A negative index or an infinite
            coordinate gives zeros, and a NaN coordinate gives NaN. An index of N or more, or NaN,
            raises ``ValueError``; on a GPU or under tracing that box is NaN instead.
        output_size: an int or (PH, PW).
        spatial_scale: feature-map pixels per box unit.
        sampling_ratio: samples per bin and axis; 0 or less is adaptive.
        aligned: whether box coordinates put pixel centres at half-integers.
        mode: ``"avg"``; ``"max"``, the largest sample (mmcv's); or ``"onnx_max"``, the largest of
            weight × pixel over the four corners of all samples (ONNX's).
        position_sensitive: output channel c of bin (ph, pw) reads channel ``(c·PH + ph)·PW + pw``.
        boxes_num: the number of boxes of each image.
        box_grad: whether the boxes get a gradient.
        data_format: ``"NCHW"`` or ``"NHWC"``, for input and the result.

    Returns:
        A contiguous (K, C, PH, PW) array of the kind and dtype of ``input``; C is divided by
        PH·PW if ``position_sensitive``.
    """
    framework, nhwc = checks.features(input, boxes, boxes_num, data_format, 2)
    options = checks.options(
        input, output_size, spatial_scale, sampling_ratio, aligned, mode, position_sensitive, nhwc
    )
    operands = checks.operands(framework, input, boxes, boxes_num, box_grad, mode)
    return deferred(framework, IMAGES, operands, options, nhwc, check_values=checks.indices)


@public()
def roi_align3d(
    input: ArrayT | NDArray,
    boxes: ArrayT | NDArray | Sequence[Array],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: checks.Mode = "avg",
    position_sensitive: bool = False,
    boxes_num: ArrayT | NDArray | Sequence[int] | None = None,
    box_grad: bool = False,
    data_format: DataFormat = check.UNSTATED,
) -> ArrayT:
    """:func:`roi_align` for volumes. Each of z, y and x follows its rule, and samples are trilinear.

    >>> sp.roi_align3d(np.ones((1, 3, 8, 8, 8)), [np.array([[1.0, 1, 1, 6, 5, 4]])], 2).shape
    (1, 3, 2, 2, 2)

    Args:
        input: (N, C, D, H, W).
        boxes: (K, 7) rows of (volume index, x1, y1, z1, x2, y2, z2); or a list with an (L, 6) array for
            each volume; or (K, 6), sorted by volume, with ``boxes_num``.
        output_size: an int or (PD, PH, PW).
        spatial_scale: voxels per box unit, on every axis.
        sampling_ratio, aligned, mode, boxes_num, box_grad: as for :func:`roi_align`.
        position_sensitive: output channel c of bin (pd, ph, pw) reads channel
            ``((c·PD + pd)·PH + ph)·PW + pw``.
        data_format: ``"NCHW"``, or ``"NHWC"`` for channels last, in input and the result.

    Returns:
        A contiguous (K, C, PD, PH, PW) array of the kind and dtype of ``input``; C is divided by
        PD·PH·PW if ``position_sensitive``.
    """
    framework, nhwc = checks.features(input, boxes, boxes_num, data_format, 3)
    options = checks.options(
        input, output_size, spatial_scale, sampling_ratio, aligned, mode, position_sensitive, nhwc
    )
    operands = checks.operands(framework, input, boxes, boxes_num, box_grad, mode)
    return deferred(framework, VOLUMES, operands, options, nhwc, check_values=checks.indices)
