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

import torch

from subpixel import deform_conv2d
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
        return [deform_conv2d(**arrays, padding=1)]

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


def _time_first_calls() -> dict[str, float]:
    """Time the first calls here. Importing Numba and getting kernels count, but importing PyTorch not."""
    arrays = {name: tensor.requires_grad_() for name, tensor in _arguments(64, 32).items()}
    start = time.perf_counter()
    result = deform_conv2d(**arrays, padding=1)  # type: ignore[arg-type]
    forward = time.perf_counter() - start
    result.sum().backward()
    return {"first call": forward, "first call and its gradients": time.perf_counter() - start}


if __name__ == "__main__":
    print(json.dumps(_time_first_calls()))
