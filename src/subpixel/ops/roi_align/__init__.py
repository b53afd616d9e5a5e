"""RoI Align."""

from collections.abc import Sequence
from typing import Any

from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.public import public
from subpixel.ops.roi_align.record import OPERATOR, RoIAlign

MODES = ("avg", "max", "onnx_max")
MAX_SAMPLING_RATIO = 4096


@public(scripted="torchvision.ops:roi_align")
def roi_align(
    input: Array,
    boxes: Array | Sequence[Array],
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: str = "avg",
    position_sensitive: bool = False,
    boxes_num: Array | Sequence[int] | None = None,
    box_grad: bool = False,
    data_format: str = check.UNSTATED,
) -> Array:
    """Pool each box of a feature map to a fixed grid of bins, without rounding coordinates.

    For y, with PH bins (x alike):

    1. The box starts at ``y1·spatial_scale``, less 0.5 if ``aligned``. Its length is
       ``(y2 − y1)·spatial_scale``, and at least 1 unless ``aligned``.
    2. Each bin has g evenly spaced samples: ``sampling_ratio``, or else ``ceil(length / PH)``.
    3. A sample outside [−1, H] is 0. Any other is clamped to the map and read bilinearly.
    4. The bin's samples are pooled by ``mode``. A bin without samples is 0.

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
    framework = check.float_arrays(
        {"input": input}, others=[boxes_num, *(boxes if isinstance(boxes, (list, tuple)) else [boxes])]
    )
    nhwc = check.is_nhwc(data_format)
    images, channels, height, width = check.image("input", input, nhwc)
    if framework.KIND != "a PyTorch tensor" and (
        doubt := check.channels_last_doubt(input.shape, 2, data_format)
    ):
        check.warn(doubt)
    options = RoIAlign(
        check.pair("output_size", output_size),
        check.real("spatial_scale", spatial_scale),
        max(check.integer("sampling_ratio", sampling_ratio), 0),
        check.flag("aligned", aligned),
        check.choice("mode", mode, MODES),
        check.flag("position_sensitive", position_sensitive),
        nhwc,
    )
    if options.sampling_ratio > MAX_SAMPLING_RATIO:
        raise ValueError(f"sampling_ratio must be at most {MAX_SAMPLING_RATIO}, got {sampling_ratio}")
    check.has_pixels(height, width)
    bins = options.output_size[0] * options.output_size[1]
    if options.position_sensitive and channels % bins != 0:
        raise ValueError(
            f"input has {channels} channels; position_sensitive with output_size "
            f"{options.output_size} expects a multiple of {bins}"
        )

    rows = _box_rows(framework, input, boxes, boxes_num)
    if not check.flag("box_grad", box_grad):
        rows = framework.stop_gradient(rows)
    _check_indices(framework.values(rows), images)
    selector = None if mode == "avg" else framework.stop_gradient(input)
    return Call(framework, OPERATOR, (input, rows, None, selector), options, nhwc)


def _box_rows(framework: Any, input: Array, boxes: Any, boxes_num: Any) -> Array:
    """Any form of boxes as (K, 5), in at least float32."""

    def rows(name: str, array: Array, columns: int, meaning: str) -> Array:
        check.companion(framework, name, array, "input", input)
        if array.ndim != 2 or array.shape[1] != columns:
            raise ValueError(f"{name} has shape {tuple(array.shape)}, expected (K, {columns}): {meaning}")
        dtype = framework.dtype_name(array)
        if dtype not in check.FLOATS and not dtype.startswith(("int", "uint")):
            raise TypeError(f"{name} must hold floats or integers, got {dtype}")
        return array if dtype in ("float32", "float64") else framework.cast(array, "float32")

    if isinstance(boxes, (list, tuple)):
        if boxes_num is not None:
            raise ValueError("boxes_num goes with one (K, 4) array of boxes, not with a list")
        if type(input.shape[0]).__name__ != "_DimExpr" and len(boxes) > input.shape[0]:
            raise ValueError(f"boxes lists {len(boxes)} images, but input has {input.shape[0]}")
        parts = [rows(f"boxes[{n}]", part, 4, "x1, y1, x2, y2") for n, part in enumerate(boxes)]
        return framework.label_parts(parts, input)
    if boxes_num is None:
        return rows("boxes", boxes, 5, "image index, x1, y1, x2, y2; four columns need boxes_num")
    corners = rows("boxes", boxes, 4, "x1, y1, x2, y2, since boxes_num is given")
    counts = check.integer_array(framework, "boxes_num", boxes_num)
    check.shape("boxes_num", counts, (input.shape[0],), "one count an image")
    known = framework.values(counts)
    if known is not None and ((known < 0).any() or known.sum() != corners.shape[0]):
        raise ValueError(
            f"boxes_num must be counts that add up to the {corners.shape[0]} boxes, got {known.tolist()}"
        )
    return framework.label_runs(corners, counts)


def _check_indices(rows: Any, images: int) -> None:
    if rows is not None and isinstance(images, int) and not (valid := rows[:, 0] < images).all():
        box = int(valid.argmin())
        raise check.OutOfBounds(
            f"boxes: box {box} has image index {rows[box, 0]:g}, expected one below {images}"
        )
