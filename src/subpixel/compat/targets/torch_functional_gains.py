"""Say which calls of ``grid_sample`` and ``interpolate`` are quicker on subpixel, with the patch's own cost.

Each function takes the arguments of PyTorch's kernel. The limits count values, and were measured on two
threads. More threads shorten PyTorch's kernel but not our Python, so the limits grow with them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_FEWEST = {"nearest": 1 << 20, "linear": 1 << 18, "cubic": 1 << 14, "averaged": 1 << 16}
_VECTOR = 4  # channels. From so many on, PyTorch's kernels for channels-last run at the speed of memory
_FEW_PIXELS = 1 << 9  # of a map on which most cubic samples are near the border


def of_resizing(kind: str, input: Tensor, size: Sequence[int] | None, *others: Sequence[float]) -> bool:
    """``kind`` is a key of ``_FEWEST``, or else "area". The scales come last."""
    shape, given = input.shape, input.numel()
    made = shape[0] * shape[1] * math.prod(size) if size else given * math.prod(others[-1])
    if shape[1] >= _VECTOR and input.stride(1) == 1 and kind in ("nearest", "linear", "area"):
        return kind == "linear" and made >= given and _reaches(made, 1 << 20)
    if kind in ("area", "averaged"):
        return _reaches(max(given, made), _FEWEST["averaged"])
    if kind == "nearest" and len(shape) == 4 and made < given:  # Both kernels only wait for the memory.
        return False
    return _reaches(made, _FEWEST[kind])


def of_sampling(input: Tensor, grid: Tensor, mode: int, *_: object) -> bool:
    """The modes are bilinear, nearest and bicubic. PyTorch's nearest one is as quick as ours."""
    shape = input.shape
    made = grid.numel() // (len(shape) - 2) * shape[1]
    if len(shape) == 5:
        return _reaches(made, 1 << 14)
    if mode == 2:
        return _reaches(made, 1 << 14) and (shape[1] >= _VECTOR or shape[2] * shape[3] > _FEW_PIXELS)
    # A gradient must be contiguous, as PyTorch's is, and that copy can cost more than the samples.
    copies = input.requires_grad and made < input.numel() and not input.is_contiguous()
    fewest = 1 << 18
    if shape[1] < 2 * _VECTOR:
        fewest = 1 << 19 if input.requires_grad or grid.requires_grad else 1 << 20
    return mode == 0 and _reaches(made, fewest) and not copies


def _reaches(values: float, fewest: int) -> bool:
    return values >= fewest and 2 * values >= fewest * torch.get_num_threads()
