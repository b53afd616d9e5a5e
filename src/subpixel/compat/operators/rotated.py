"""RoI Align, IoU and NMS for rotated boxes, as mmcv and detectron2 define them.

A box is (cx, cy, w, h, radians). ``clockwise`` is the way that a positive angle turns it in an image whose y
points down. The defaults are mmcv's; detectron2's angles are all counter-clockwise, and in degrees.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from subpixel.compat.operators.tensors import is_known_finite
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.deform_attention import deform_attention
from subpixel.ops.roi_align import checks

# These bound the memory: each is the most that is held at once.
SAMPLES = 2**20
PAIRS = 2**22  # whose upright bounds are compared
CLIPPED = 2**15  # pairs whose intersection is measured
RIVALS = 256  # best boxes that NMS settles among themselves


def roi_align_rotated(
    input: Tensor, rois: Tensor, output_size: IntOrPair, spatial_scale: float = 1.0, sampling_ratio: int = 0,
    aligned: bool = True, clockwise: bool = False,
) -> Tensor:  # fmt: skip
    """Average the bins of (K, 6) rows: an image index, then a box. Only ``input`` gets a gradient.

    Each bin is one query of deformable attention, which sums its samples without storing them. Wild boxes
    give what they give in :func:`subpixel.roi_align`.
    """
    check.float_arrays({"input": input, "rois": rois})
    batch, channels, height, width = check.image("input", input, False)
    options = checks.options(input, output_size, spatial_scale, sampling_ratio, aligned, "avg", False, False)
    _check_rows("rois", rois, 6)
    rois = rois.detach().to(torch.float64 if torch.float64 in (input.dtype, rois.dtype) else torch.float32)
    if not (rois[:, 0] < batch).all():
        raise ValueError(f"rois must have image indices below {batch}")
    centre, sides = rois[:, [2, 1]] * options.spatial_scale, rois[:, [4, 3]] * options.spatial_scale
    if not aligned:
        sides = sides.clamp(min=1)
    elif rois.is_cpu and (sides < 0).any():  # the originals check only here
        raise ValueError("rois must not have a negative width or height")
    angle = -rois[:, 5] if check.flag("clockwise", clockwise) else rois[:, 5]
    bins, counts = _bins(
        centre - 0.5 * aligned, sides, angle, options.output_size, options.sampling_ratio, (height, width)
    )
    area = math.prod(options.output_size)
    images = torch.where(rois.isfinite().all(1), rois[:, 0].floor(), -1).long().repeat_interleave(area)
    totals = counts.prod(1)

    pixels = input.flatten(2).mT.contiguous()
    maps, places, parts = pixels.unbind(), [images[:0]], [pixels.flatten(0, 1)[:0]]
    recompute = torch.is_grad_enabled() and input.requires_grad and totals.sum() > 4 * SAMPLES
    finite = is_known_finite(input)
    for image, points, place in _batches(images, totals):
        operands = maps[image], (height, width), bins[place], counts[place], points, finite
        parts.append(checkpoint(_pool, *operands, use_reentrant=False) if recompute else _pool(*operands))
        places.append(place)
    blank = torch.where(rois.isnan().any(1), math.nan, 0).to(input.dtype).repeat_interleave(area)
    pooled = blank[:, None].expand(-1, channels).index_copy(0, torch.cat(places), torch.cat(parts))
    return pooled.view(len(rois), *options.output_size, channels).permute(0, 3, 1, 2).contiguous()


def _bins(
    centre: Tensor, sides: Tensor, angle: Tensor, shape: Sequence[int], ratio: int, size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Describe each bin by a row, and count its samples down and across. Every pair is (y, x).

    A row has five pairs: the box's centre, its cosine and sine, the bin's first sample in the box's frame,
    the step between samples, and the numbers that the mean is over.
    """
    length = sides / sides.new_tensor(shape)
    grid = torch.full_like(length, ratio) if ratio else length.ceil().clamp(min=0)
    cells = torch.cartesian_prod(*(torch.arange(n, device=sides.device) for n in shape))
    start = (-sides / 2)[:, None] + cells * length[:, None]
    turn = torch.stack([angle.cos(), angle.sin()], 1)
    centre, turn, step, grid = (pair[:, None] for pair in (centre, turn, length / grid, grid))
    first, count = torch.zeros_like(start), grid.expand_as(start)
    if not ratio:  # leave out the samples that cannot reach the map, so that it bounds the work
        reach = math.hypot(*size) / 2 + 2
        dy, dx = (centre.new_tensor(size) / 2 - centre).unbind(2)
        cos, sin = turn.unbind(2)
        nearest = torch.stack([dy * cos + dx * sin, dx * cos - dy * sin], 2) - reach
        first = ((nearest - start) / step).floor().clamp(min=0)
        end = torch.minimum(((nearest + 2 * reach - start) / step).ceil(), grid)
        count = (end - first).nan_to_num().clamp(0, 4 * reach + 2)  # a step is over half a pixel
    rows = torch.broadcast_tensors(centre, turn, start + (first + 0.5) * step, step, grid)
    return torch.stack(rows, 2).flatten(0, 1), count.long().flatten(0, 1)


def _batches(images: Tensor, totals: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """Yield (image, most samples, bins) for bins of one image whose counts are within a factor of two."""
    keys = torch.where(totals > 0, images * 64 + totals.float().log2().ceil().clamp(min=0).long(), -1)
    keys, order = keys.sort(stable=True)
    keys, lengths = keys.unique_consecutive(return_counts=True)
    for key, places in zip(keys.tolist(), order.split(lengths.tolist()), strict=True):
        if key >= 0:
            points = int(totals[places].max())
            yield from ((key // 64, points, part) for part in places.split(max(SAMPLES // points, 1)))


def _pool(
    pixels: Tensor, size: tuple[int, int], bins: Tensor, counts: Tensor, points: int, finite: bool
) -> Tensor:
    """Average each bin's samples of an (H·W, C) map, to (bins, C)."""
    (cy, cx), (cos, sin), (top, left), (down, across), grid = bins.permute(1, 2, 0)[..., None]
    index = torch.arange(points, device=bins.device)
    row = index // counts[:, 1:]
    v, u = top + row * down, left + (index - row * counts[:, 1:]) * across
    y, x = v * cos - u * sin + cy, v * sin + u * cos + cx
    read = (row < counts[:, :1]) & (y >= -1) & (y <= size[0]) & (x >= -1) & (x <= size[1])
    locations = torch.stack([_location(x, size[1], finite), _location(y, size[0], finite)], 2)
    locations = torch.where(read[..., None], locations, -2)[None, :, None, None]
    weights = (read / grid.prod(0))[None, :, None, None]
    with without_autocast(pixels):
        return deform_attention(pixels[None, :, None], [size], locations, weights)[0]


def _location(position: Tensor, length: int, finite: bool) -> Tensor:
    """Scale pixels to [0, 1]. Unless the map is finite, rounding must not move one to the pixel before."""
    position = position.clamp(0, length - 1)
    location = (position + 0.5) / length
    if finite:
        return location
    least = (position.floor() + 0.5) / length
    return location.maximum(least.nextafter(least + 1))


def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, mode: str = "iou", aligned: bool = False, clockwise: bool = True
) -> Tensor:
    """Measure the (N, M) overlaps of two sets of boxes, or if ``aligned`` those of the N pairs of rows.

    ``"iof"`` divides the intersection by the area of the first box. A box that is not finite, or whose area
    is below 1e-14, overlaps nothing. The result is at least float32, and has no gradient.
    """
    check.float_arrays({"boxes1": boxes1, "boxes2": boxes2})
    over_union = check.choice("mode", mode, ("iou", "iof")) == "iou"
    first, second = _prepared("boxes1", boxes1, clockwise), _prepared("boxes2", boxes2, clockwise)
    dtype = torch.promote_types(boxes1.dtype, torch.float32)
    if not check.flag("aligned", aligned):
        return _all_overlaps(first, second, over_union, dtype)
    check.shape("boxes2", boxes2, tuple(boxes1.shape), "a partner for each of boxes1, since aligned is set")
    parts = zip(first.split(CLIPPED, 1), second.split(CLIPPED, 1), strict=True)
    return torch.cat([_overlaps(one, other, over_union) for one, other in parts]).to(dtype)


def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float, clockwise: bool = True) -> Tensor:
    """List the boxes that no better kept box overlaps too much, best first, and earliest first in a tie.

    As in both libraries, an IoU equal to the threshold is too much on the CPU, and only there.
    """
    check.float_arrays({"boxes": boxes, "scores": scores})
    prepared, threshold = _prepared("boxes", boxes, clockwise), check.real("iou_threshold", iou_threshold)
    check.shape("scores", scores, (len(boxes),), "one for each box")
    dtype = torch.promote_types(boxes.dtype, torch.float32)

    def drops(better: Tensor, worse: Tensor) -> Tensor:
        overlaps = _all_overlaps(prepared[:, better], prepared[:, worse], True, dtype)
        return overlaps >= threshold if boxes.is_cpu else overlaps > threshold

    left = scores.argsort(descending=True, stable=True)
    kept = [left[:0]]
    while len(left):
        best, left = left[:RIVALS], left[RIVALS:]
        rivals = drops(best, best).triu(1)
        alive = ~rivals.any(0)
        while not torch.equal(alive, again := ~(rivals & alive[:, None]).any(0)):
            alive = again  # each round settles at least one more
        kept.append(best[alive])
        left = left[~drops(kept[-1], left).any(0)]
    return torch.cat(kept)


def _check_rows(name: str, boxes: Tensor, columns: int) -> None:
    meaning = "image index, " * (columns == 6) + "cx, cy, w, h, angle"
    check.rank(name, boxes, 2, f"K, {columns}")
    check.shape(name, boxes, (len(boxes), columns), meaning)


def _prepared(name: str, boxes: Tensor, clockwise: bool) -> Tensor:
    """Return (9, K): the centre, half sides, clockwise angle and upright bounds; NaN for no box."""
    _check_rows(name, boxes, 5)
    boxes = boxes.detach().to(torch.float32 if boxes.device.type == "mps" else torch.float64)
    x, y, w, h, angle = boxes.T
    usable = boxes.isfinite().all(1) & (w * h >= 1e-14)
    a, b, cos, sin = w.abs() / 2, h.abs() / 2, angle.cos().abs(), angle.sin().abs()
    wide, tall = a * cos + b * sin, a * sin + b * cos
    angle = angle if check.flag("clockwise", clockwise) else -angle
    return torch.stack([x, y, a, b, angle, x - wide, y - tall, x + wide, y + tall]).where(usable, math.nan)


def _all_overlaps(first: Tensor, second: Tensor, over_union: bool, dtype: torch.dtype) -> Tensor:
    """Measure the overlap of every pair of prepared boxes whose upright bounds meet. The others have 0."""
    result = first.new_zeros(first.shape[1], second.shape[1], dtype=dtype)
    rows = max(PAIRS // max(second.shape[1], 1), 1)
    for part, some in zip(result.split(rows), first.split(rows, 1), strict=True):
        left, top, right, bottom = some[5:, :, None]
        near = (left <= second[7]) & (top <= second[8]) & (right >= second[5]) & (bottom >= second[6])
        for i, j in near.nonzero().T.split(CLIPPED, 1):
            part[i, j] = _overlaps(some[:5, i], second[:5, j], over_union).to(dtype)
    return result


def _overlaps(first: Tensor, second: Tensor, over_union: bool) -> Tensor:
    """In the first box's frame, clamp the second's outline to it: what that encloses is the intersection.

    This is continuous in the boxes and finds no vertices, so shared edges and corners are no special case.
    """
    (x, y, a, b, angle), (x2, y2, a2, b2, angle2) = first[:5], second[:5]
    dx, dy, cos, sin = x2 - x, y2 - y, angle.cos(), angle.sin()
    cx, cy = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin = (angle2 - angle).cos(), (angle2 - angle).sin()
    u, v = torch.stack([a2, -a2, -a2, a2, a2]), torch.stack([b2, b2, -b2, -b2, b2])
    xs, ys = cx + u * cos - v * sin, cy + u * sin + v * cos

    # The part of each edge that lies between the sides, and the mean of its clamped height.
    within, run = xs.clamp(-a, a), xs.diff(dim=0)
    ends = [
        ys[:-1].lerp(ys[1:], ((end - xs[:-1]) / run).nan_to_num().clamp(0, 1))
        for end in (within[:-1], within[1:])
    ]
    low, high = torch.minimum(*ends), torch.maximum(*ends)
    floor, ceiling = low.clamp(-b, b), high.clamp(-b, b)
    below, above = (high.minimum(-b) - low).clamp(min=0), (high - low.maximum(b)).clamp(min=0)
    span = below + above + (ceiling - floor)
    mean = torch.where(
        span > 0, (b * (above - below) + (ceiling - floor) * (ceiling + floor) / 2) / span, floor
    )

    area, area2 = 4 * a * b, 4 * a2 * b2
    shared = -(mean * within.diff(dim=0)).sum(0)
    overlap = shared.minimum(area).minimum(area2)
    overlap = overlap / (area + area2 - overlap if over_union else area)
    return overlap.where(shared > 8 * torch.finfo(area.dtype).eps * area, 0)  # less is rounding
