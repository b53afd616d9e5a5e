"""The variants of the sampler's kernel that its options choose compile for GPUs that are not there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import os, torch, triton
from support.gpu_compile import Driver, JITFunction, randn, sp

driver = Driver()
triton.runtime.driver.set_active(driver)
JITFunction.warmup = lambda function, *args, **kwargs: driver.compile(function, *args, **kwargs)
os.environ["SUBPIXEL_TRITON_HOST_TENSORS"] = "1"

def warping(**options):
    return lambda input, flow, matrix: sp.warp(input, flow, matrix=matrix, fill=(1, 2), **options)

for target, rank in ("sm_90", 2), ("sm_80", 3), ("gfx942", 2):
    size = (4,) * rank
    image, *where = [x.float() for x in (randn(1, 2, *size), randn(1, rank, *size), randn(3, rank + 1))]
    driver.run(target, warping(), [image, *where], family="flow and matrix")
    driver.run(target, warping(antialias=True), [image, *where], family="antialias")
    driver.run(target, warping(mode="label"), [image.short(), *where], family="label")
"""


@pytest.mark.slow
def test_each_compiles():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert len({(report["target"], report["family"]) for report in reports}) == 9
    assert not [report for report in reports if report["spills"] and report["target"] != "gfx942"]
