"""Box suppression: the standard's, and that of mmcv and mmdeploy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from subpixel.compat.operators import suppression
from subpixel.compat.operators.rotated import nms_rotated
from subpixel.onnx.converters.table import Fixed, Ints, converts, scalar
from subpixel.onnx.converters.traced import refuse_tracing


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Fixed,
    scores: Fixed,
    limit: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
    *,
    center_point_box: Literal[0, 1],
) -> Tensor:
    refuse_tracing("NonMaxSuppression")
    first, second = boxes.detach().cpu().split(2, -1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = torch.minimum(first, second), torch.maximum(first, second)
    most, overlap = scalar(limit) or 0, scalar(iou_threshold) or 0.0
    rows = [
        (image, label, box)
        for image, label, order in _ranked(scores, scalar(score_threshold))
        for box in _suppress(lows[image], highs[image], order, most, overlap)
    ]
    return _table(rows, 3, boxes)


def _ranked(scores: Tensor, threshold: float | None) -> Iterator[tuple[int, int, Tensor]]:
    """Yield each image and class of (N, classes, K) scores, and its boxes above the threshold, best first."""
    for image, classes in enumerate(scores.detach().cpu()):
        for label, score in enumerate(classes):
            order = score.argsort(descending=True, stable=True)
            yield image, label, order if threshold is None else order[score[order] > threshold]


def _table(rows: Sequence[tuple[int, ...]], columns: int, like: Tensor) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device=like.device).reshape(-1, columns)


def _suppress(lows: Tensor, highs: Tensor, order: Tensor, limit: int, threshold: float) -> Ints:
    """Keep boxes greedily in ``order``, dropping those that overlap a kept one by more than ``threshold``."""
    areas = (highs - lows).prod(-1)
    kept: Ints = []
    while len(order) and len(kept) < limit:
        best, order = order[0], order[1:]
        kept.append(int(best))
        sides = torch.minimum(highs[best], highs[order]) - torch.maximum(lows[best], lows[order])
        shared = sides.clamp(min=0).prod(-1)
        order = order[~(shared / (areas[best] + areas[order] - shared) > threshold)]
    return kept


@converts("mmcv.NonMaxSuppression")
def hard(boxes: Fixed, scores: Fixed, *, iou_threshold: float, offset: Literal[0, 1] = 0) -> Tensor:
    refuse_tracing("NonMaxSuppression")
    return suppression.nms(boxes, scores, iou_threshold, offset)


@converts("mmcv.SoftNonMaxSuppression")
def soft(
    boxes: Fixed,
    scores: Fixed,
    *,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: Literal[0, 1, 2] = 1,
    offset: Literal[0, 1] = 0,
) -> tuple[Tensor, Tensor]:
    refuse_tracing("SoftNonMaxSuppression")
    rows = boxes.new_empty(len(boxes), 5)
    kept = suppression.soft_nms(boxes, scores, rows, iou_threshold, sigma, min_score, method, offset)
    return rows[: len(kept)], kept.to(boxes.device)


def _check_shared(boxes: Tensor, scores: Tensor, columns: int) -> None:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], columns):
        shapes = f"{tuple(boxes.shape)} and {tuple(scores.shape)}"
        raise ValueError(f"boxes and scores must be (N, K, {columns}) and (N, classes, K), got {shapes}")


def _rotated(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Run rotated NMS that keeps a box whose overlap equals the threshold, which mmcv drops on the CPU."""
    above = torch.tensor(threshold, dtype=torch.float32).nextafter(torch.tensor(2.0, dtype=torch.float32))
    return nms_rotated(boxes.float(), scores, above.item())


@converts("mmdeploy.NMSRotated")
def rotated(boxes: Fixed, scores: Fixed, *, iou_threshold: float, score_threshold: float) -> Tensor:
    refuse_tracing("NMSRotated")
    _check_shared(boxes, scores, 5)
    near, ranks = boxes.detach().cpu(), scores.detach().cpu()
    rows = [
        (image, label, box)
        for image, label, order in _ranked(ranks, score_threshold)
        for box in order[_rotated(near[image, order], ranks[image, label, order], iou_threshold)].tolist()
    ]
    return _table(rows, 3, boxes)


@converts("mmdeploy.NMSMatch")
def match(boxes: Fixed, scores: Fixed, iou_threshold: float, score_threshold: float) -> Tensor:
    """Return a row for each dropped box: its image, its class, the kept box that drops it, and itself."""
    refuse_tracing("NMSMatch")
    _check_shared(boxes, scores, 4)
    rows: list[tuple[int, ...]] = []
    for image, label, _ in _ranked(scores, None):
        score = scores[image, label]
        groups = suppression.nms_match(torch.column_stack([boxes[image], score]), scalar(iou_threshold))
        for best, *dropped in groups:
            rows += [(image, label, best, box) for box in dropped if score[best] > scalar(score_threshold)]
    return _table(rows, 4, boxes)


def _batched(columns: int, keep: Callable[[Tensor, Tensor, float], Tensor]) -> Callable[..., object]:
    def convert(
        boxes: Tensor,
        scores: Tensor,
        *,
        num_classes: int,
        background_label_id: int = -1,
        iou_threshold: float,
        score_threshold: float,
        topk: int = -1,
        keep_topk: int,
        is_normalized: Literal[0, 1] = 0,
        clip_boxes: Literal[0, 1] = 1,
        return_index: Literal[0, 1] = 0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each image's best boxes with their scores, labels and indices, padded with 0 and −1."""
        refuse_tracing("A batched NMS")
        shapes = [(*scores.shape[:2], count, columns) for count in (1, num_classes)]
        if scores.shape[2:] != (num_classes,) or boxes.shape not in shapes:
            raise ValueError(
                f"boxes and scores must be (N, K, 1 or {num_classes}, {columns}) and (N, K, {num_classes}), "
                f"got {tuple(boxes.shape)} and {tuple(scores.shape)}"
            )
        boxes, count = boxes.expand(-1, -1, num_classes, -1), keep_topk if keep_topk >= 0 else scores.shape[1]
        near, ranks = boxes.detach().cpu(), scores.detach().cpu()
        kept: list[list[tuple[int, int]]] = [[] for _ in ranks]
        for image, label, order in _ranked(ranks.mT, score_threshold):
            if label != background_label_id:
                order = order[: topk if topk > 0 else None]
                order = order[keep(near[image, order, label], ranks[image, order, label], iou_threshold)]
                kept[image] += [(box, label) for box in order.tolist()]
        found = boxes.new_zeros(len(kept), count, columns + 1)
        places = torch.full((2, len(kept), count), -1, dtype=torch.int32, device=boxes.device)
        for image, rows in enumerate(kept):
            pairs = _table(rows, 2, boxes).T
            pairs = pairs[:, scores[image, pairs[0], pairs[1]].argsort(descending=True, stable=True)[:count]]
            box, score = boxes[image, pairs[0], pairs[1]], scores[image, pairs[0], pairs[1]]
            found[image, : len(box)] = torch.column_stack([box.clamp(0, 1) if clip_boxes else box, score])
            places[:, image, : len(box)] = pairs
        return found, places[1], places[0]

    return convert


converts("mmdeploy.TRTBatchedNMS")(_batched(4, suppression.nms))
converts("mmdeploy.TRTBatchedRotatedNMS")(_batched(5, _rotated))
