"""Whether the Triton kernels can run on a device. Importing this does not import Triton."""

import contextlib
import functools
import importlib
import os
import warnings

import torch

from subpixel.core import first_use
from subpixel.frameworks.torch import internals
from subpixel.gpu.program import Program

OLDEST_TRITON = (3, 5)  # the first with comprehensions in kernels
OLDEST_GPU = 70  # before it, NVIDIA's atomics take no memory order


def why_not(device: torch.device, forced: bool) -> str | None:
    """Say why the kernels cannot run on a device, or return None. A faulty installation warns once."""
    kind = device.type
    if kind == "meta":
        return None
    if kind not in ("cpu", "cuda"):
        return f"cannot take tensors on device {kind}: it needs a GPU"
    if (fault := _fault(device)) and not forced:
        _warn_once(f"subpixel runs its slower reference on the GPU, since its own backend {fault}")
    return fault


@functools.cache
def _fault(device: torch.device) -> str | None:
    try:
        triton = first_use.run(importlib.import_module, "triton")
    except ImportError:
        return "needs the triton package"
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return "needs Triton {}.{} or later, as PyTorch 2.9 brings; found {}".format(
            *OLDEST_TRITON, triton.__version__
        )
    if triton.knobs.runtime.interpret:
        return None
    if device.type == "cpu" and os.environ.get("SUBPIXEL_TRITON_HOST_TENSORS") != "1":
        return "cannot take tensors on device cpu: it needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    gpu = first_use.module("subpixel.gpu.device")
    try:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            target = gpu.target()  # Triton builds its driver now, with the C compiler and Python.h
    except Exception as error:  # each step of that build has an error of its own
        return f"cannot start Triton, which needs a C compiler and Python.h ({_cause(error)})"
    if target.backend == "cuda" and target.arch < OLDEST_GPU:
        return f"needs a GPU of compute capability {OLDEST_GPU / 10} or later, found {target.arch / 10}"
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    try:
        return None if first_use.run(_transposes, device) else "gives wrong values on this GPU"
    except Exception as error:  # as from an assembler that is older than the GPU
        return f"cannot compile for this GPU ({_cause(error)})"


def _transposes(device: torch.device) -> bool:
    """Run one small kernel, on a stream of its own so as not to wait for the user's work."""
    expected = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    program = Program(device, internals.allocator(device))
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        tensors = [
            torch.empty(3, 2, dtype=torch.float32, device=device).T,
            expected.pin_memory().to(device, non_blocking=True),
        ]
        program.write(importlib.import_module("subpixel.gpu.copying").copy, *map(program.parameter, tensors))
        program.finish()
        program.run(tensors)
        found = tensors[0].to("cpu", non_blocking=True)
    stream.record_event().synchronize()
    return torch.equal(found, expected)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
