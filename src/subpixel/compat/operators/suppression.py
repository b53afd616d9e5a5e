"""Non-maximum suppression, hard and soft, for libraries whose compiled part is missing."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from subpixel.compat.operators.tensors import wide
from subpixel.ops import arguments as check

NAIVE, LINEAR, GAUSSIAN = range(3)  # mmcv's numbers for the soft methods


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int = 0) -> Tensor:
    """List the boxes that no better kept box overlaps by more than the threshold, best first."""
    kept = [best for best, _ in _groups(boxes, scores, offset, lambda overlap: overlap > iou_threshold)]
    return torch.tensor(kept, dtype=torch.long, device=boxes.device)


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """For (x1, y1, x2, y2, score) rows, list each kept box with those that it drops, all best first."""
    check.rank("dets", dets, 2, "K, 5")
    groups = _groups(dets[:, :4], dets[:, 4], 0, lambda overlap: overlap >= iou_threshold)
    return [[best, *dropped.tolist()] for best, dropped in groups]


def _groups(
    boxes: Tensor, scores: Tensor, offset: int, drops: Callable[[np.ndarray], np.ndarray]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each box that is kept, best first, with the boxes whose overlap with it ``drops`` them."""
    corners, score = _arrays(boxes, scores)
    left = np.argsort(-score, kind="stable")
    while left.size:
        best, left = left[0], left[1:]
        dropped = drops(_overlaps(corners[:, best], corners[:, left], offset))
        yield int(best), left[dropped]
        left = left[~dropped]


def soft_nms(
    boxes: Tensor, scores: Tensor, dets: Tensor, iou_threshold: float, sigma: float, min_score: float,
    method: int, offset: int,
) -> Tensor:  # fmt: skip
    """Keep the best box, lower the scores of those it overlaps, drop any below ``min_score``; repeat.

    Returns the kept indices, and writes their boxes and final scores to the first rows of ``dets``.
    As in mmcv, the first box fills the gap that the best leaves, and the last boxes those of the dropped.
    That order settles ties.
    """
    corners, score = _arrays(boxes, scores)
    left = np.arange(len(score))
    kept = []
    while left.size:
        place = score[left].argmax()
        best, left[place] = left[place], left[0]
        left = left[1:]
        kept.append(best)
        overlap = np.nan_to_num(_overlaps(corners[:, best], corners[:, left], offset))
        if method == GAUSSIAN:
            score[left] *= np.exp(-(overlap**2) / sigma)
        else:
            score[left] *= np.where(overlap >= iou_threshold, 1 - overlap if method == LINEAR else 0, 1)
        stays = ~(score[left] < min_score)
        count = np.count_nonzero(stays)
        left[:count][~stays[:count]] = left[count:][stays[count:]][::-1]
        left = left[:count]
    index = np.array(kept, np.int64)
    dets[: len(index)] = torch.from_numpy(np.column_stack([corners[:, index].T, score[index]]))
    return torch.from_numpy(index)


def _arrays(boxes: Tensor, scores: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Copy the boxes, as (4, K), and the scores to NumPy in at least float32."""
    check.rank("scores", scores, 1, "K")
    check.shape("boxes", boxes, (len(scores), 4), "x1, y1, x2, y2 for each score")
    return wide(boxes.T).numpy(force=True).copy(), wide(scores).numpy(force=True).copy()


def _overlaps(box: np.ndarray, others: np.ndarray, offset: int) -> np.ndarray:
    """Measure intersection over union. ``offset`` is 1 where a box includes its last pixel."""

    def area(sides: np.ndarray) -> np.ndarray:
        return sides[0] * sides[1]

    with np.errstate(all="ignore"):
        sides = np.minimum(others[2:], box[2:, None]) - np.maximum(others[:2], box[:2, None]) + offset
        shared = area(np.maximum(sides, 0))
        return shared / (area(box[2:] - box[:2] + offset) + area(others[2:] - others[:2] + offset) - shared)
