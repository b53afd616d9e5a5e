"""Compile the column kernels, as ``gpu_compile`` does the others. Arguments: the target, then the dtypes."""

import json
import os
import sys

import torch
import triton
from triton.runtime.jit import JITFunction

from subpixel.gpu import launch
from support.convolutions import convolution
from support.gpu_compile import Driver


def main(target, *dtypes):
    driver = Driver()
    triton.runtime.driver.set_active(driver)
    JITFunction.run = lambda function, *args, **kwargs: driver.compile(function, *args, **kwargs)
    os.environ["SUBPIXEL_TRITON_HOST_TENSORS"] = "1"

    def run(family, dtype, call, tensors, **labels):
        tensors = [tensor.to(getattr(torch, dtype)) for tensor in tensors]
        driver.run(target, call, tensors, family=family, dtype=dtype, **labels)

    for rank in (1, 3):
        call, tensors = convolution((3,) * rank, (2,) * rank)

        def slopes(*tensors, call=call):
            return torch.autograd.grad(call(*tensors).square().sum(), tensors[1], create_graph=True)[0]

        for dtype in dtypes:
            run("plain", dtype, call, tensors)
        other = convolution((16,) * rank, (1,) * rank, 32, 16, 2, 2, 2, padding=1, convention="mxnet")
        run("other shapes", dtypes[0], *other)
        if len(dtypes) > 1:
            run("exact", dtypes[0], call, tensors, deterministic=True)
            run("jets", dtypes[0], slopes, tensors)
    if len(dtypes) > 1:
        disguise = launch._disguised
        launch._disguised = lambda value: disguise(value) + 2**40 if type(value) is int else disguise(value)
        run("huge sizes", dtypes[0], call, tensors)
    for report in driver.reports.values():
        print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
