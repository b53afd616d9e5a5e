"""The kernels built for each instruction set, whatever the host's is."""

import collections
import functools
import os
import pickle
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from support import every_kernel

import subpixel as sp
from subpixel.cpu import isa, native
from subpixel.cpu.deformable import records
from subpixel.cpu.kernels import compiler


@functools.cache
def expected(every):
    found = []
    for operator, arrays, options in every_kernel.calls(every):
        leaves = {name: torch.from_numpy(array).double().requires_grad_() for name, array in arrays.items()}
        options = {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        with sp.backend("reference"):
            output = operator(**leaves, **options)
        output.backward(
            torch.from_numpy(every_kernel.incoming(output.shape, next(iter(arrays.values())).dtype))
        )
        found.append({"output": output.detach().numpy()} | {k: v.grad.numpy() for k, v in leaves.items()})
    return found


def assert_midpoints(got, dtype):
    with np.errstate(all="ignore"):
        wide = every_kernel.every_half(dtype).astype(np.float32)
        wanted = (wide[0] * 0.5 + wide[1] * 0.5).astype(dtype)
        np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))


# Every other test runs the machine's own set, and the slow suite has all kernels for all sets.
@pytest.mark.parametrize(
    ("name", "every"),
    [
        ("avx2" if isa.current().name == "avx512" else "avx512", False),
        *[pytest.param(name, True, marks=pytest.mark.slow) for name in isa.KNOWN],
    ],
)
def test_each_instruction_set_matches_the_reference(name, every, tmp_path):
    script = [sys.executable, every_kernel.__file__, tmp_path / "found", str(every)]
    subprocess.run(script, env=os.environ | {"SUBPIXEL_ISA": name}, check=True)
    found = pickle.loads((tmp_path / "found").read_bytes())
    assert found["isa"] == name
    for results, wanted in zip(found["results"], expected(every), strict=True):
        assert results.keys() == wanted.keys()
        for key, array in results.items():
            tolerance = 20 * np.finfo(array.dtype).eps * np.abs(wanted[key]).max()
            np.testing.assert_allclose(array, wanted[key], rtol=0, atol=tolerance, err_msg=key)
    assert_midpoints(found["midpoints"], np.float16)


def test_every_bfloat16_is_widened_and_rounded_exactly():
    assert_midpoints(every_kernel.midpoints(ml_dtypes.bfloat16), ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("name", "fma"),
    [
        ("avx512", r"vfmadd\d+ps.*%zmm"),
        ("avx2", r"vfmadd\d+ps.*%ymm"),
        ("neon", r"fmla\s+v\d+\.4s"),
    ],
)
def test_the_tile_product_stays_in_full_width_registers(name, fma):
    target = isa.named(name, "linux")
    machine = isa.machine(target)
    kinds = records.Sampling, records.Operands
    module = compiler.build(
        "subpixel.cpu.deformable.kernels:forward", "f", records.Traits("matrix", 4), kinds, target
    )
    product = re.search(r"^subpixel_multiply\w+:(.*?)func_end", machine.emit_assembly(module), re.S | re.M)[1]
    loops = collections.defaultdict(str)
    for block in re.split(r"^\.LBB\w+:|^\s+(?:j|b\.|cbn?z)\w*\s.*$", product, flags=re.M):
        loops[len(re.findall(fma, block))] = block
    assert max(loops) == target.unroll * target.block_rows * target.block_vectors
    assert not re.search(r"mm\d+.*%rsp|%rsp.*mm\d+|q\d+, \[sp", loops[max(loops)]), "a vector is spilled"


def test_avx2_kernels_keep_old_lanes_without_masked_stores(monkeypatch):
    """Those take AMD's processors many times as long as plain ones."""
    built, load = [], native.kernel
    monkeypatch.setattr(native, "kernel", lambda *kernel: built.append(kernel) or load(*kernel))
    image, grid = torch.rand(1, 1, 6, 6), torch.rand(1, 3, 3, 2, requires_grad=True)
    sp.sample(image.double(), grid.double()).sum().backward()
    name, real, traits, arguments = next(kernel for kernel in built if kernel[0].endswith(":dot"))
    target = isa.named("avx2", "linux")
    module = compiler.build(name, real.char, traits, tuple(map(type, arguments)), target)
    code = isa.machine(target).emit_assembly(module)
    assert "vblendvpd" in code and "vmaskmov" not in code


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("SUBPIXEL_ISA", "mmx")
    with pytest.raises(ValueError, match=r"SUBPIXEL_ISA must be one of .*avx2"):
        isa.current.__wrapped__()
