"""Compiled kernels are kept on disk, and no state of that folder stops a call."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support.peers import posix

import subpixel as sp
from subpixel.cpu import cache, native
from subpixel.cpu.deformable import records

SCRIPT = """
import sys, numpy as np, subpixel as sp
doubled = sp.interpolate(np.array([[[[1, 2], [3, 4]]]], np.float32), scale_factor=(1, 2))
assert doubled.tolist() == [[[[1, 1, 2, 2], [3, 3, 4, 4]]]]
print("compiled" if "subpixel.cpu.kernels" in sys.modules else "loaded")
"""


def start(folder, stderr=subprocess.PIPE):
    environment = os.environ | {"SUBPIXEL_CACHE_DIR": str(folder)}
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, stderr=stderr
    )


def outcome(process):
    printed, complaints = process.communicate()
    assert process.returncode == 0 and not complaints, complaints
    return printed.decode().strip()


def test_processes_may_compile_at_once_and_later_ones_load(tmp_path):
    assert "compiled" in [outcome(process) for process in [start(tmp_path), start(tmp_path)]]
    assert [path.suffix for path in tmp_path.iterdir()] == [".kernel"] * 2  # one launches the other
    assert outcome(start(tmp_path)) == "loaded"


def test_a_damaged_entry_is_replaced(tmp_path):
    outcome(start(tmp_path))
    entry = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 4] ^= 0xFF
    entry.write_bytes(damaged)
    assert outcome(start(tmp_path)) == "compiled"
    assert outcome(start(tmp_path)) == "loaded"


@pytest.mark.parametrize("length", [0, 10, 32, 40])
def test_a_truncated_entry_is_a_miss(length, tmp_path):
    cache.write(entry := tmp_path / "some.kernel", b"some machine code")
    assert cache.read(entry) == b"some machine code"
    entry.write_bytes(entry.read_bytes()[:length])
    assert cache.read(entry) is None


def test_an_edit_misses_only_if_the_kernel_imports_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    sources = {
        "__init__": "",
        "kernel": "from elsewhere import (\n    helper as other,\n)\n",
        "helper": "def late():\n    from elsewhere.constants import FAR\n",
        "constants": "import elsewhere.deepest\nFAR = 1\n",
        "deepest": "pass\n",
        "planner": "from elsewhere import kernel\n",
    }
    (tmp_path / "elsewhere").mkdir()
    for name, source in sources.items():
        (tmp_path / "elsewhere" / f"{name}.py").write_text(source)
    for name in ("planner", "kernel", "helper", "constants", "deepest"):
        before = cache.entry_name("key", ["elsewhere.kernel"])
        (tmp_path / "elsewhere" / f"{name}.py").write_text(sources[name] + "edited = True")
        cache._scanned.cache_clear(), cache._source.cache_clear()
        assert (cache.entry_name("key", ["elsewhere.kernel"]) == before) == (name == "planner"), name

    before = cache.entry_name("key", ["elsewhere.kernel"])
    for file in (tmp_path / "elsewhere").iterdir():  # as git checks them out on Windows
        if file.is_file():
            file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode())
    cache._scanned.cache_clear(), cache._source.cache_clear()
    assert cache.entry_name("key", ["elsewhere.kernel"]) == before


def test_an_entry_covers_the_compiler_the_records_and_the_constants_but_no_planner():
    def covered(kernel, *kinds):
        modules = cache.with_imports(native.Kernel(kernel, "f", None, kinds).modules())
        return {module.removeprefix("subpixel.") for module in modules}

    assert {"cpu.kernels.compiler", "cpu.kernels.move", "cpu.kernels.vector", "cpu.isa"} <= covered("move")
    assert "cpu.deformable.records" in covered("subpixel.cpu.kernels.copy:copy", records.Traits)
    assert "core.taps" in covered("subpixel.ops.sample.cpu.kernels:gather")
    deformable = covered("subpixel.cpu.deformable.kernels:forward")
    assert {"core.borders", "cpu.deformable.taps", "cpu.kernels.product"} <= deformable
    assert not {"cpu.deformable", "cpu.deformable.plan", "cpu.views", "cpu.work"} & deformable


def test_no_writable_folder_is_needed(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder inside a file
    assert outcome(start(tmp_path / "file" / "cache")) == "compiled"


@posix
def test_a_terminal_gets_one_line_of_notice(tmp_path):
    ours, theirs = os.openpty()
    assert outcome(start(tmp_path, stderr=theirs)) == "compiled"
    (line,) = os.read(ours, 4096).decode().splitlines()
    assert "compiling" in line
    os.close(ours), os.close(theirs)


def test_a_new_shape_compiles_nothing():
    rng = np.random.default_rng(0)

    def train(batch, channels, outputs, size, kernel, groups):
        shapes = (batch, channels, size, size), (batch, 2 * groups * kernel**2, size, size)
        arrays = [rng.standard_normal(s, np.float32) for s in (*shapes, (outputs, channels, kernel, kernel))]
        output, pullback = sp.vjp(sp.deform_conv2d, *arrays, padding=kernel // 2)
        pullback(output)

    train(1, 4, 4, 5, 3, 1)
    train(1, 32, 8, 40, 3, 4)  # narrow offset groups have a variant of their own
    before = set(native._loaded)
    for shape in [(3, 65, 7, 9, 1, 5), (1, 32, 40, 30, 5, 4), (2, 3, 130, 12, 3, 1)]:
        train(*shape)
    # That one sums the bands of an image.
    assert {key[0] for key in set(native._loaded) - before} <= {"subpixel.cpu.deformable.accumulators:merge"}
