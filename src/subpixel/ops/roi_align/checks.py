"""The argument checks of RoI Align, at either rank."""

import math
from collections.abc import Callable
from typing import Literal, get_args

from subpixel.core.call import Adapter, Framework
from subpixel.core.record import Array
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check
from subpixel.ops.roi_align.record import RoIAlign

Mode = Literal["avg", "max", "onnx_max"]
MODES = get_args(Mode)
MAX_SAMPLING_RATIO = 4096


def features(
    input: Array, boxes: object, boxes_num: object, data_format: str, rank: int
) -> tuple[Framework, bool]:
    """Check the feature map. Return its framework, and whether its channels are last."""
    framework = check.float_arrays(
        {"input": input}, others=[boxes_num, *(boxes if isinstance(boxes, (list, tuple)) else [boxes])]
    )
    nhwc, axes = check.is_nhwc(data_format), "H, W" if rank == 2 else "D, H, W"
    check.rank("input", input, rank + 2, f"N, {axes}, C" if nhwc else f"N, C, {axes}")
    if rank == 3 or framework.NAME != "torch":  # torchvision's function takes any shape
        check.refuse_unstated_channels_last("input", input.shape, rank, data_format)
    return framework, nhwc


def options(
    input: Array, output_size: object, scale: object, ratio: object, aligned: object, mode: str,
    sensitive: object, nhwc: bool,
) -> RoIAlign:  # fmt: skip
    channels, size = (input.shape[-1], input.shape[1:-1]) if nhwc else (input.shape[1], input.shape[2:])
    checked = RoIAlign(
        output_size=check.per_axis("output_size", output_size, len(size)),
        spatial_scale=check.real("spatial_scale", scale),
        sampling_ratio=max(check.integer("sampling_ratio", ratio), 0),
        aligned=check.flag("aligned", aligned),
        mode=check.choice("mode", mode, MODES),
        position_sensitive=check.flag("position_sensitive", sensitive),
        channels_last=nhwc,
    )
    if checked.sampling_ratio > MAX_SAMPLING_RATIO:
        raise ValueError(f"sampling_ratio must be at most {MAX_SAMPLING_RATIO}, got {ratio}")
    check.has_pixels(size[-2], size[-1])
    if size[0] == 0:
        raise ValueError(f"input must be at least one pixel deep, got {tuple(size)}")
    if checked.position_sensitive and channels % math.prod(checked.output_size) != 0:
        raise ValueError(
            f"input has {channels} channels; position_sensitive with output_size "
            f"{checked.output_size} expects a multiple of {math.prod(checked.output_size)}"
        )
    return checked


def operands(
    framework: Adapter, input: Array, boxes: object, boxes_num: object, box_grad: object, mode: str
) -> tuple[Array | None, ...]:
    rows = _box_rows(framework, input, boxes, boxes_num)
    if not check.flag("box_grad", box_grad):
        rows = framework.stop_gradient(rows)
    indices(framework.values, input, rows)
    return input, rows, None, None if mode == "avg" else framework.stop_gradient(input)


def _box_rows(framework: Adapter, input: Array, boxes: object, boxes_num: object) -> Array:
    """Turn any form of boxes into rows of an index and two corners, in at least float32."""
    width, names = (4, "x1, y1, x2, y2") if input.ndim == 4 else (6, "x1, y1, z1, x2, y2, z2")
    if isinstance(boxes, (list, tuple)):
        if boxes_num is not None:
            raise ValueError(f"boxes_num goes with one (K, {width}) array of boxes, not with a list")
        count = input.shape[0]
        if (isinstance(count, int) or type(count).__name__ != "_DimExpr") and len(boxes) > count:
            raise ValueError(f"boxes lists {len(boxes)} images, but input has {count}")
        parts = []
        for n, part in enumerate(boxes):  # a closure over `input` would leak out of PyTorch 2.4's transforms
            parts.append(_rows(framework, input, f"boxes[{n}]", part, width, names))
        labelled = framework.label_parts(parts, input)
        return labelled if parts else labelled.reshape(0, width + 1)
    if boxes_num is None:
        meaning = f"image index, {names}; {width} columns need boxes_num"
        return _rows(framework, input, "boxes", boxes, width + 1, meaning)
    corners = _rows(framework, input, "boxes", boxes, width, f"{names}, since boxes_num is given")
    counts = check.integer_array(framework, "boxes_num", boxes_num)
    check.shape("boxes_num", counts, (input.shape[0],), "one count an image")
    known = framework.values(counts)
    if known is not None and ((known < 0).any() or known.sum() != corners.shape[0]):
        raise ValueError(
            f"boxes_num must be counts that add up to the {corners.shape[0]} boxes, got {known.tolist()}"
        )
    return framework.label_runs(corners, counts)


def _rows(framework: Adapter, input: Array, name: str, array: Array, columns: int, meaning: str) -> Array:
    check.companion(framework, name, array, "input", input)
    if array.ndim != 2 or array.shape[1] != columns:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, expected (K, {columns}): {meaning}")
    dtype = framework.dtype_name(array)
    if dtype not in check.FLOATS and not dtype.startswith(("int", "uint")):
        raise TypeError(f"{name} must hold floats or integers, got {dtype}")
    if dtype in ("float32", "float64"):
        return array
    may_round = "int" in dtype and adapters.is_concrete()
    is_long = may_round and any(type(n) is int and n > 2**24 for n in input.shape)  # too long for float32
    is_double = is_long or framework.dtype_name(input) == "float64"
    return framework.cast(array, "float64" if is_double else "float32")


def indices(values: Callable[[Array], Array | None], input: Array, boxes: Array, *others: object) -> None:
    """Check that each box names an image of the batch, if ``values`` can read the boxes."""
    rows, images = values(boxes), input.shape[0]
    if rows is not None and isinstance(images, int) and False in (valid := rows[:, 0] < images).tolist():
        box = int(valid.argmin())
        raise ValueError(f"boxes: box {box} has image index {rows[box, 0]:g}, expected one below {images}")
