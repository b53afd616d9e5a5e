"""Box suppression."""

from typing import Literal

import torch
from torch import Tensor

from subpixel.frameworks.torch.releases import is_exporting
from subpixel.onnx.converters.table import Fixed, Ints, converts, scalar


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
    if torch.jit.is_tracing() or is_exporting():  # a trace would keep the example's boxes for every input
        raise NotImplementedError("NonMaxSuppression cannot be traced or exported again")
    first, second = boxes.detach().cpu().split(2, -1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = torch.minimum(first, second), torch.maximum(first, second)
    rows = []
    for image, classes in enumerate(scores.detach().cpu()):
        for label, score in enumerate(classes):
            order = score.argsort(descending=True, stable=True)
            if score_threshold is not None:
                order = order[score[order] > scalar(score_threshold)]
            kept = _suppress(
                lows[image], highs[image], order, scalar(limit) or 0, scalar(iou_threshold) or 0.0
            )
            rows += [(image, label, box) for box in kept]
    return torch.tensor(rows, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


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
