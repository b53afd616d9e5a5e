"""Importing the peers, and describing the machine."""

import contextlib
import ctypes
import importlib
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from subpixel import __version__, patch, unpatch

# What each optional contestant needs.
PACKAGES = {
    "torchvision": ("torchvision",),
    "onnxruntime": ("onnx", "onnxruntime"),
    "openvino": ("openvino",),
    "opencv": ("cv2",),
    "jax": ("jax",),
    "scipy": ("scipy.ndimage",),
    "SimpleITK": ("SimpleITK",),
    "volresample": ("volresample",),
    "fast_image_resize": ("cykooz_resizer",),
    "pic-scale": ("pic_scale",),
    "transformers": ("transformers", "scipy.optimize"),  # its detectors' losses need SciPy
}


def load(name: str) -> ModuleType:
    """Import a peer with its telemetry off. Both inference runtimes report their use by default."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    if name == "openvino":
        # Older releases ignore the variable, but use a stub when this package cannot be imported.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    module = importlib.import_module(name)
    if name == "onnxruntime":
        module.disable_telemetry_events()
    return module


def why_missing(peer: str) -> str | None:
    try:
        for name in PACKAGES[peer]:
            load(name)
    except (ImportError, OSError, RuntimeError) as error:  # the last two: built for another PyTorch
        return str(error)
    return None


@contextlib.contextmanager
def patched(**options: bool) -> Iterator[None]:
    patch(**options)
    try:
        yield
    finally:
        unpatch()


def keep_freed_memory() -> None:
    """Stop glibc from unmapping large freed blocks, whose pages each call would fault in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def describe(device: torch.device) -> dict[str, str]:
    """Return the hardware and the versions that the figures depend on."""
    facts = {
        "CPU": f"{_cpu_name()} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": str(torch.get_num_threads()),
    }
    if device.type == "cuda":
        facts["GPU"] = torch.cuda.get_device_name(device)
    facts |= {"system": platform.system(), "Python": platform.python_version(), "subpixel": __version__}
    compiler = "triton" if device.type == "cuda" else "llvmlite"
    for package in (
        compiler,
        "torch",
        *PACKAGES,
        "pillow",
        "cykooz-resizer",
        "opencv-python",
        "opencv-python-headless",
    ):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
