"""The column kernels, which serve deformable convolution at any rank."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.convolutions import convolution
from support.gpu import DEVICE, FLOATS, assert_matches, derivatives, deterministic, scattered

from subpixel.gpu import plans
from subpixel.ops.deform_conv import gpu
from subpixel.ops.deform_conv.gpu import columns
from subpixel.ops.deform_conv.record import DeformConv

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("convention", ["mxnet", pytest.param("torchvision", marks=pytest.mark.slow)])
def test_images(convention, monkeypatch):
    calls = []
    for name in ("forward", "backward"):
        step = getattr(columns, name)
        monkeypatch.setattr(gpu, name, lambda *a, step=step, **jet: calls.append(step(*a, **jet)))
    call, tensors = convolution((2, 4), (1, 2), stride=(1, 2), padding=(0, 1), convention=convention)
    tensors[1] = (2 * tensors[1]).round() / 2
    assert_matches(call, tensors, order=2)
    assert len(calls) > 2


@pytest.mark.parametrize("rows", [2, 11], ids=["parts-of-an-image", "several-images"])
def test_chunks_make_one_result(rows, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", rows * (4 + 2) * 8)
    assert_matches(*convolution((5,), (1,), batch=3))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_types_groups_and_strides(dtype):
    call, tensors = convolution((40,), (2,), channels=38, outputs=4, groups=2, batch=2)
    assert_matches(call, [scattered(tensor.to(dtype)) for tensor in tensors])


@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone(wanted):
    assert_matches(*convolution((4,), (2,), channels=6, groups=2, offset_groups=3), wanted=[wanted])


def test_deterministic_mode_ignores_the_order_of_programs(monkeypatch):
    call, tensors = convolution((2, 2, 3), (1, 1, 2))
    tensors = [tensor.float() for tensor in tensors]
    with deterministic():
        expected = assert_matches(call, tensors)
        monkeypatch.setattr(plans, "launches", lambda count: [(first, 1) for first in reversed(range(count))])
        assert all(map(torch.equal, derivatives("triton", call, tensors), expected))


def test_autocast_does_not_reach_the_products():
    left, right = torch.randn(2, 1, 4, 4, device=DEVICE)
    with torch.autocast(DEVICE):
        actual = columns._product(left, right)
    assert torch.equal(actual, left @ right)


def test_columns_are_bounded_and_the_host_reads_no_value(monkeypatch):
    sizes = []
    monkeypatch.setattr(columns, "launch", lambda kernel, plan, tensor, *_, **__: sizes.append(tensor.nbytes))
    shapes = [(2, channels, 40, 40, 40) for channels in (32, 81, 27)] + [(32, 32, 3, 3, 3)]
    tensors = [torch.empty(shape, device="meta") for shape in shapes]
    options = DeformConv((1,) * 3, (1,) * 6, (1,) * 3, "torchvision")
    gpu.forward(tensors[0], *tensors, None, options)
    gpu.backward(tensors, tensors[0], *tensors, options)
    assert max(sizes) <= columns.CHUNK_BYTES and sum(sizes) == 2 * 27 * tensors[0].nbytes


@pytest.mark.parametrize(
    "arguments",
    [
        "sm_90 float32",
        *[
            pytest.param(f"{target} float32 float16 bfloat16 float64", marks=pytest.mark.slow)
            for target in ("sm_80", "sm_90", "gfx942")
        ],
    ],
)
def test_they_compile_once_with_wide_addresses_and_loads(arguments):
    done = subprocess.run(
        [sys.executable, "-m", "support.compile_columns", *arguments.split()],
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert {report["kernel"] for report in reports} == {"deform_conv.build", "deform_conv.consume"}
    for report in reports:
        assert report["family"] != "other shapes" and not report["narrow_addresses"], report
        assert report["vector_loads"] and not {"f16", "bf16"} & set(report["atomics"]), report
