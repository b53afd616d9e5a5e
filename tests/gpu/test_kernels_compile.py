"""The kernels compile for NVIDIA's and AMD's GPUs, into the instructions that they are meant to."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(3600)
TARGETS = {"sm_75", "sm_80", "sm_90", "gfx942", "gfx1100"}
PACKED = {"gather_kernels.forward", "gather_kernels.backward", "roi_align.forward"}
KERNELS = PACKED | {"copying.transpose", "roi_align.backward", "resize.pass", "resize.vote", "sample.visit"}
KERNELS |= {"correlate.dot", "correlate.weigh", "correlate.blend"}


@pytest.fixture(scope="module", params=["some", pytest.param("all", marks=pytest.mark.slow)])
def compiled(request):
    """A report on each variant for each target."""
    done = subprocess.run(
        [sys.executable, "-m", "support.gpu_compile", request.param],
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def having(compiled, **labels):
    chosen = [report for report in compiled if labels.items() <= report.items()]
    assert chosen, labels
    return chosen


def test_every_kernel_fits_every_gpu(compiled):
    assert {report["kernel"] for report in having(compiled, target="sm_90")} == KERNELS
    assert {report["target"] for report in compiled} == TARGETS
    assert max(report["shared"] for report in compiled) <= 48 * 1024


def test_programs_have_their_threads_at_either_width_of_warp(compiled):
    assert not [report for report in compiled if report["spare_threads"]]


def test_no_kernel_spills_registers(compiled):
    assert not [report for report in compiled if report["spills"]]


def test_atomics_are_never_in_half_precision(compiled):
    for dtype in ("float16", "bfloat16"):
        for report in having(compiled, dtype=dtype):
            expected = ["f32", "i32", "i64"] if report["deterministic"] else ["f32"]
            assert report["atomics"] == (expected if report["has_sink"] else []), report


def test_huge_tensors_have_64_bit_addresses(compiled):
    assert not [report for report in having(compiled, family="huge sizes") if report["narrow_addresses"]]


def test_samples_come_and_go_in_vectors(compiled):
    for report in having(compiled, target="sm_90", dtype="float32", deterministic=False):
        if report["family"] in ("convolution", "attention", "average"):
            assert report["vector_loads"] or report["kernel"] not in PACKED, report
            assert report["vector_atomics"] == report["has_sink"], report


def test_new_shapes_compile_nothing(compiled):
    assert not [report for report in compiled if report["family"] == "other shapes"]
