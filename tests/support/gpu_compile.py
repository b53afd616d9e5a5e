"""Compile the Triton kernels for GPUs that are not there, and print a line of JSON about each.

Its argument names the target. It needs a process of its own, because Triton chooses between
compiling and interpreting at import.
The variants are not listed by hand: they are whatever real calls launch.
"""

import json
import os
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import subpixel as sp
from subpixel.gpu import launch
from subpixel.gpu.scatter import Sink
from support.gpu import FLOATS, deterministic, randn
from support.gpu_cases import aggregation, attention, convolution, depthwise, pooling, volume_pooling, warping

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Driver:
    """A device for each target, on which kernels are compiled but not started."""

    def __init__(self):
        self.target, self.reports, self.labels = None, {}, {}

    def get_current_device(self):
        return self.target

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self.target]

    def compile(self, function, *args, grid, warmup, **kwargs):
        compiled = RUN(function, *args, grid=grid, warmup=True, **kwargs)
        if compiled.hash not in self.reports:
            code = compiled.asm["ptx" if "ptx" in compiled.asm else "amdgcn"]
            self.reports[compiled.hash] = {
                "kernel": f"{function.fn.__module__.split('.')[2]}.{function.fn.__name__.lstrip('_')}",
                "target": self.target,
                "has_sink": any(isinstance(argument, Sink) for argument in args),
                "shared": compiled.metadata.shared,
                "products": sorted(set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|v_mfma)\S*", code))),
                "atomics": sorted(
                    set(re.findall(r"tt\.atomic_rmw.*-> tensor<[\dx]+x(\w+)>", compiled.asm["ttir"]))
                ),
                "narrow_addresses": len(
                    re.findall(r"tt\.addptr.*, tensor<[\dx]+xi32>", compiled.asm["ttir"])
                ),
                "vector_loads": bool(re.search(r"ld\.global\.v[24]|load_dwordx[24]", code)),
                **self.labels,
            }

    def run(self, target, call, tensors, **labels):
        self.target, self.labels = target, labels
        torch.version.hip = "7" if target == "gfx942" else None
        torch.backends.cuda.matmul.fp32_precision = "tf32" if labels.get("tf32") else "ieee"
        tensors = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        with sp.backend("triton"), deterministic(labels.get("deterministic", False)):
            out = call(*tensors)
            if out.requires_grad:
                out.backward(out.detach())


def resizing():
    """Passes from and to each dtype, with sums and without."""

    def call(input):
        passes = [sp.resize(input, sizes, mode="cubic") for sizes in ((5,), (5, 6, 7))]
        return sum(result.sum() for result in (*passes, sp.resize(input, 5)))

    return call, [randn(2, 3, 4)]


FAMILIES = {
    "narrow": convolution,
    "wide": lambda: convolution(channels=32, outputs=128),
    "gather": attention,
    "average": pooling,
    "maximum": lambda: pooling(mode="max"),
    "resize": resizing,
    "sampler": warping,
}


def main(target):
    driver = Driver()
    triton.runtime.driver.set_active(driver)
    JITFunction.run = lambda function, *args, **kwargs: driver.compile(function, *args, **kwargs)
    os.environ["SUBPIXEL_TRITON_HOST_TENSORS"] = "1"

    for family, make in FAMILIES.items():
        kinds = [(dtype, False) for dtype in (FLOATS[1::2] if family == "sampler" else FLOATS)]
        kinds += {
            "narrow": [(torch.float32, True)],
            "wide": [(torch.float32, True)],
            "resize": [(torch.uint8, False)],
        }.get(family, [])
        for dtype, tf32 in kinds:
            call, tensors = make()
            for exact in (False, True):
                labels = {"family": family, "dtype": str(dtype)[6:], "tf32": tf32, "deterministic": exact}
                driver.run(target, call, [tensor.to(dtype) for tensor in tensors], **labels)

    call, tensors = volume_pooling(mode="max" if target == "sm_80" else "avg")
    labels = {"family": "volume", "dtype": "float32", "tf32": False, "deterministic": False}
    driver.run(target, call, [tensor.float() for tensor in tensors], **labels)

    # Other shapes, options and layouts must find their kernels among those above.
    for call, tensors in [
        convolution(16, 16, 2, 4, (3, 3), (16, 1), 2, padding=1, convention="mxnet"),
        depthwise(),
        warping(1, (16, 1), border="wrap"),
        aggregation(32, 2, (17, 16)),
        pooling(channels=16, size=1, sampling_ratio=1, position_sensitive=True, box_grad=True),
    ]:
        driver.run(target, call, [tensor.float() for tensor in tensors], family="other shapes")

    # Each of the sampler's ranks and modes is a variant. The targets share three between them.
    (call, (image, where)), dtype = [
        (warping(16, (5,), mode="nearest"), torch.uint8),
        (warping(16, by="matrix", mode="cubic"), torch.float16),
        (warping(1, (3, 4, 5), mode="spline5"), torch.float64),
    ][list(TARGETS).index(target)]
    driver.run(
        target, call, [image.movedim(1, -1).to(dtype).contiguous().movedim(-1, 1), where], family="modes"
    )

    # Past 2²⁹ a size reaches the kernels as a 64-bit integer. The targets share these between them.
    disguise = launch._disguised
    launch._disguised = lambda value: disguise(value) + 2**40 if type(value) is int else disguise(value)
    for make in list(FAMILIES.values())[list(TARGETS).index(target) :: len(TARGETS)]:
        call, tensors = make()
        driver.run(target, call, [tensor.float() for tensor in tensors], family="huge sizes")

    for report in driver.reports.values():
        print(json.dumps(report))


RUN = JITFunction.run
if __name__ == "__main__":
    main(sys.argv[1])
