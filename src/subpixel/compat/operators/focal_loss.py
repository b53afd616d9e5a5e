"""mmcv's sigmoid focal loss, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.compat.operators.tensors import wide
from subpixel.ops import arguments as check


def sigmoid_focal_loss(
    input: Tensor, target: Tensor, gamma: float = 2.0, alpha: float = 0.25, weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """Compute the focal loss of (N, C) logits for (N,) classes, where class C is the background.

    ``weight`` scales a row by the entry of its class. ``"mean"`` divides the sum by N, not by N·C.
    """
    check.choice("reduction", reduction, ("none", "mean", "sum"))
    check.rank("input", input, 2, "N, classes")
    rows, classes = input.shape
    check.shape("target", target, (rows,), "one class a row of input")
    if target.dtype != torch.long:
        raise TypeError(f"target must hold int64 classes, got {target.dtype}")
    logits = wide(input)
    positive = target[:, None] == torch.arange(classes, device=input.device)
    margin = torch.where(positive, logits, -logits)
    loss = -torch.exp(gamma * F.logsigmoid(-margin)) * F.logsigmoid(margin)
    loss = torch.where(positive, alpha * loss, (1 - alpha) * loss)
    if weight is not None:
        check.shape("weight", weight, (classes,), "one value a class")
        if ((target < 0) | (target >= classes)).any():
            raise ValueError(f"with weight, target must be from 0 to {classes - 1}: the background has none")
        loss = loss * weight.detach()[target, None]
    if reduction != "none":
        loss = loss.sum() / (rows if reduction == "mean" else 1)
    return loss.to(input.dtype)
