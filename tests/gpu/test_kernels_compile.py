"""The kernels compile for NVIDIA's and AMD's GPUs, into the instructions that they are meant to."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SHARED_BYTES = {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
PRODUCTS = {"deform_conv.forward", "deform_conv.backward", "deform_conv.backward_weight"}
KERNELS = PRODUCTS | {
    "gather.forward",
    "gather.backward",
    "roi_align.forward",
    "roi_align.backward",
    "resize.pass",
    "sample.visit",
}


@pytest.fixture(scope="module")
def compiled():
    """A report on each variant for each target."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def reports(target):
        command = [sys.executable, "-m", "support.gpu_compile", target]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    with ThreadPoolExecutor() as pool:
        return [report for found in pool.map(reports, SHARED_BYTES) for report in found]


def having(compiled, **labels):
    chosen = [report for report in compiled if labels.items() <= report.items()]
    assert chosen, labels
    return chosen


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_every_kernel_fits_the_shared_memory(compiled, target):
    reports = having(compiled, target=target)
    assert {report["kernel"] for report in reports} == KERNELS
    assert max(report["shared"] for report in reports) <= SHARED_BYTES[target]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_convolutions_use_tensor_cores(compiled, dtype):
    operand = "f16" if dtype == "float16" else "bf16"
    for kernel in PRODUCTS:
        for report in having(compiled, kernel=kernel, dtype=dtype):
            assert report["products"] and all(
                operand in name and "f32" in name for name in report["products"]
            ), report


def test_tf32_only_where_pytorch_allows_it(compiled):
    for report in having(compiled, dtype="float32"):
        assert any("tf32" in name or "xf32" in name for name in report["products"]) == report["tf32"], report
    assert {report["kernel"] for report in having(compiled, tf32=True)} == PRODUCTS


def test_atomics_are_never_in_half_precision(compiled):
    for dtype in ("float16", "bfloat16"):
        for report in having(compiled, dtype=dtype):
            scatters = report["has_sink"]
            expected = ["f32", "i32", "i64"] if report["deterministic"] else ["f32"] if scatters else []
            assert report["atomics"] == expected, report


def test_addresses_are_64_bit(compiled):
    assert not [report for report in compiled if report["narrow_addresses"]]
    assert having(compiled, family="huge sizes")


def test_samples_come_in_wide_loads(compiled):
    for kernel in ("deform_conv.forward", "gather.forward", "roi_align.forward"):
        assert all(report["vector_loads"] for report in having(compiled, kernel=kernel, dtype="float32"))


def test_new_shapes_compile_nothing(compiled):
    assert not [report for report in compiled if report["family"] == "other shapes"]
