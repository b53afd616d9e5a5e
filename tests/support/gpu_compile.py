"""Compile the Triton kernels for GPUs that are not there, and print a line of JSON about each.

Its argument is "some" or "all". It needs a process of its own, because Triton chooses between
compiling and interpreting at import.
The variants are not listed by hand: they are whatever real calls launch.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import subpixel as sp
from subpixel.core import cache
from subpixel.gpu import launch
from subpixel.gpu.scatter import Sink
from support import convolutions
from support.gpu import FLOATS, deterministic, randn
from support.gpu_cases import aggregation, attention, convolution, depthwise, pooling, volume_pooling, warping

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}


class Driver:
    """A device for each target, on which kernels are compiled but not started."""

    def __init__(self):
        self.target, self.labels, self.seen = None, {}, set()

    def get_current_device(self):
        return self.target

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self.target]

    def compile(self, function, *args, **kwargs):
        compiled = WARMUP(function, *args, **kwargs)
        code, source = compiled.asm["ptx" if "ptx" in compiled.asm else "amdgcn"], compiled.asm["ttir"]
        report = {
            "kernel": f"{function.fn.__module__.split('.')[2]}.{function.fn.__name__.lstrip('_')}",
            "target": self.target,
            "has_sink": any(isinstance(argument, Sink) for argument in args),
            "shared": compiled.metadata.shared,
            "spare_threads": compiled.metadata.num_warps * TARGETS[self.target].warp_size
            - kwargs["TILE"].threads,
            "spills": spills(compiled),
            "atomics": sorted(set(re.findall(r"tt\.atomic_rmw.*-> tensor<[\dx]+x(\w+)>", source))),
            "vector_atomics": "add.v4.f32" in code,
            "narrow_addresses": len(re.findall(r"tt\.addptr.*, tensor<[\dx]+xi32>", source)),
            "vector_loads": bool(re.search(r"ld\.global\.v[24]|load_dwordx[24]|load_b(64|128)", code)),
        }
        print(json.dumps(report | self.labels))
        return types.SimpleNamespace(run=lambda *_: None, function=0, packed_metadata=None)

    def run(self, target, call, tensors, dtype=None, exact=False, order=1, **labels):
        self.target, self.labels = target, {"dtype": str(dtype)[6:], "deterministic": exact, **labels}
        cache.clear()
        tensors = [tensor.to(dtype or tensor.dtype, copy=True) for tensor in tensors]
        leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        with sp.backend("triton"), deterministic(exact):
            results = [call(*tensors)]
            for _ in range(order if results[0].requires_grad else 0):
                total = sum(result.square().sum() for result in results if result is not None)
                results = torch.autograd.grad(total, leaves, create_graph=True, allow_unused=True)


def spills(compiled):
    """In bytes."""
    if "ptx" not in compiled.asm:
        return 4 * int(re.search(r"\.vgpr_spill_count: +(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()

        def dump(option):
            command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        return 0 if "STACK:0 " in dump("--dump-resource-usage") else 4 * dump("--dump-sass").count(" STL")


def resizing():
    """Passes from and to each dtype, with sums and without."""

    def call(input):
        passes = [sp.resize(input, sizes, mode="cubic") for sizes in ((5,), (5, 6, 7))]
        passes.append(sp.resize(input.repeat(1, 1, 20), [1], mode="area"))  # a long sum that keeps flat
        return sum(result.float().sum() for result in (*passes, sp.resize(input, 5)))

    return call, [randn(2, 3, 4)]


def voting(scales):
    """Two axes of scales in float32 need one int64 for a total, and three need several."""
    return lambda input: sp.resize(input, scales=scales, mode="label"), [randn(4, 5, 6)]


def correlation(channels=32, centres=True):
    """With centres and many channels, threads run across those."""
    arrays = [randn(1, channels, 3, 4), randn(1, channels, 3, 4), randn(1, 2, 3, 4)]
    return lambda *arrays: sp.correlate(*arrays, radius=1), arrays[: 2 + centres]


FAMILIES = {
    "convolution": lambda: convolution(channels=32),
    "attention": lambda: attention(channels=32),
    "average": lambda: pooling(channels=128),
    "resize": resizing,
    "sampler": warping,
    "depthwise": depthwise,
    "aggregation": aggregation,
    "maximum": lambda: pooling(mode="max"),
    "volume": volume_pooling,
    "signal": lambda: convolutions.convolution((3,), (2,)),
    "volume convolution": lambda: convolutions.convolution((3,) * 3, (2,) * 3, 32),
    "correlation": correlation,
    "shifts": lambda: correlation(centres=False),
}


def main(extent):
    driver, every = Driver(), extent == "all"
    triton.runtime.driver.set_active(driver)
    JITFunction.warmup = lambda function, *args, **kwargs: driver.compile(function, *args, **kwargs)
    os.environ["SUBPIXEL_TRITON_HOST_TENSORS"] = "1"

    # With "some", the targets and the other dtypes take turns.
    for number, (family, make) in enumerate(FAMILIES.items()):
        turns = [("sm_90", torch.float32, False)] * (number < 5 or family == "correlation")
        turns += [([*TARGETS][number % len(TARGETS)], FLOATS[(number + 2) % 4], number % 3 == 1)]
        everything = [(t, dtype, False) for t in TARGETS for dtype in FLOATS]
        everything += [(t, FLOATS[index % 4], True) for index, t in enumerate(TARGETS)]
        for target, dtype, exact in everything if every else turns:
            driver.run(target, *make(), dtype, exact, family=family)
    for dtype in (torch.int16, torch.uint8, torch.uint16)[: 3 if every else 1]:
        driver.run("sm_90", *resizing(), dtype, family="resize")
    for target, scales, dtype in [
        ("sm_90", (0.5, 2, 1.5), torch.uint8),
        ("gfx942", (0.7, 0.7, 0.7), torch.int64),
        ("sm_75", (0.7, 0.7), torch.bool),
    ][: 3 if every else 2]:
        driver.run(target, *voting(scales), dtype, family="labels")
    driver.run("sm_80", *attention(), torch.float32, order=2, family="jets")

    # Other shapes, options and layouts must find their kernels among those above.
    for call, tensors in [
        convolution(128, 16, 2, 4, (3, 3), (16, 1), 2, padding=1, convention="mxnet"),
        warping(1, (16, 1), border="wrap"),
        attention(48, 2, 16, 16),
        pooling(channels=256, size=1, sampling_ratio=1, position_sensitive=True),
    ]:
        driver.run("sm_90", call, tensors, torch.float32, family="other shapes")

    # Each of the sampler's ranks and modes is a variant.
    for target, (call, (image, where)), dtype in [
        ("sm_80", warping(16, (5,), mode="nearest"), torch.uint8),
        ("sm_90", warping(16, by="matrix", mode="cubic"), torch.float16),
        ("gfx942", warping(1, (3, 4, 5), mode="spline5"), torch.float64),
    ][: 3 if every else 2]:
        last = image.movedim(1, -1).to(dtype).contiguous().movedim(-1, 1)
        driver.run(target, call, [last, where], family="modes")

    launch.NARROW = 0
    for make in [*FAMILIES.values()][: None if every else 5]:
        driver.run("sm_80", *make(), torch.float32, family="huge sizes")


WARMUP = JITFunction.warmup
if __name__ == "__main__":
    main(sys.argv[1])
