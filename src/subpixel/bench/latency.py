"""Fixed costs: a tiny call, compiling at first use, and starting a later process.

Run as a script, this prints what its own first calls cost.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import subpixel as sp
from subpixel import ndimage
from subpixel.bench.race import Contestant, Pace, race
from subpixel.bench.results import FORWARD, OURS, Row
from subpixel.core.record import Array

TINY, COLD, WARM = "Tiny call (1×8×8×8)", "Empty cache", "Later process"


def _arguments(channels: int, side: int) -> dict[str, torch.Tensor]:
    return {
        "input": torch.randn(1, channels, side, side),
        "offset": 2 * torch.randn(1, 18, side, side),
        "mask": torch.rand(1, 9, side, side),
        "weight": torch.randn(channels, channels, 3, 3),
        "bias": torch.randn(channels),
    }


def tiny_call(pace: Pace) -> dict[str, float]:
    """Time a deformable convolution with almost nothing to compute, in seconds."""

    def call(arrays: dict[str, Array]) -> list[Array]:
        return [sp.deform_conv2d(**arrays, padding=1)]

    tensors = _arguments(8, 8)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    kinds: dict[str, dict[str, Array]] = {"PyTorch": tensors, "NumPy": arrays}
    row = Row("deform_conv2d", TINY, FORWARD)
    contestants = [Contestant(OURS, kind, functools.partial(call, arrays)) for kind, arrays in kinds.items()]
    race(row, contestants, pace, torch.device("cpu"))
    if row.failed:
        raise RuntimeError(f"the tiny call gave different results: {row.left_out}")
    return {f"{TINY}, {kind}": seconds for kind, seconds in row.seconds[OURS].items()}


def first_calls() -> dict[str, float]:
    """Time the first calls of a process with an empty cache, and of the process after it, in seconds."""
    seconds: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as cache:
        for process in (COLD, WARM):
            printed = subprocess.check_output(
                [sys.executable, "-m", __name__], env=os.environ | {"SUBPIXEL_CACHE_DIR": cache}
            )
            seconds |= {f"{process}, {call}": value for call, value in json.loads(printed).items()}
    return seconds


def _train(function: Callable[..., torch.Tensor], *arguments: object, **options: object) -> None:
    leaves = [x.clone().requires_grad_() if isinstance(x, torch.Tensor) else x for x in arguments]
    function(*leaves, **options).sum().backward()


def _usual_calls() -> list[Callable[[], object]]:
    """Return calls of the other operators. Those that models train through include their gradients."""
    randn, maps, last = torch.randn, torch.randn(1, 64, 32, 32), functools.partial(torch.randn, 1, 32, 32)
    photograph, box = torch.zeros(1, 120, 160, 3, dtype=torch.uint8), torch.tensor([[0.0, 2, 3, 20, 25]])
    value, locations = randn(1, 1024, 8, 32), randn(1, 100, 8, 1, 4, 2)
    return [
        lambda: _train(sp.deform_aggregate, last(64), last(72), last(36), 3, padding=1),
        lambda: _train(sp.deform_attention, value, [(32, 32)], locations, randn(1, 100, 8, 1, 4)),
        lambda: _train(sp.roi_align, maps, boxes=box, output_size=7),
        lambda: _train(sp.conv_transpose2d, maps, randn(64, 32, 4, 4), stride=2, padding=1),
        lambda: _train(sp.interpolate, maps, scale_factor=2, mode="bilinear"),
        lambda: _train(sp.grid_sample, maps, randn(1, 32, 32, 2), align_corners=False),
        lambda: sp.interpolate(maps, scale_factor=2),
        lambda: sp.resize(photograph, (48, 64), mode="linear", antialias=True, data_format="NHWC"),
        lambda: sp.sample(randn(1, 1, 16, 16, 16), randn(1, 100, 3)),
        lambda: sp.warp(randn(1, 3, 32, 32), randn(1, 2, 32, 32), mode="cubic"),
        lambda: sp.splat(randn(1, 3, 100), randn(1, 100, 2), (32, 32)),
        lambda: ndimage.zoom(randn(32, 32).numpy(), 1.5),
    ]


def _time_first_calls() -> dict[str, float]:
    """Time the first calls here. Getting the kernels counts, but importing PyTorch does not."""
    arrays, others = {name: x.requires_grad_() for name, x in _arguments(64, 32).items()}, _usual_calls()
    start = time.perf_counter()
    result = sp.deform_conv2d(**arrays, padding=1)  # type: ignore[arg-type]
    seconds = {"first call": time.perf_counter() - start}
    result.sum().backward()
    seconds["first call and its gradients"] = time.perf_counter() - start
    with sp.backend("cpu"):
        for call in others:
            call()
    return seconds | {f"{1 + len(others)} usual calls": time.perf_counter() - start}


if __name__ == "__main__":
    print(json.dumps(_time_first_calls()))
