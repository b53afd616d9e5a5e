"""``subpixel compile``, and the list of kernels that it builds."""

import functools
import importlib
import inspect
import os
import pkgutil
import struct

import numpy as np
import pytest

import subpixel
from subpixel.bench import usual
from subpixel.catalog import OPERATORS, RECORDS
from subpixel.cli import main
from subpixel.cpu import cache, isa, native
from subpixel.cpu.kernels.bridge import Native

POOLING = """
import sys, numpy as np, subpixel as sp
for height, width, channels in (200, 300, 64), (7, 10, 64), (1, 1, 1):
    image = np.ones((1, channels, height, width), np.float32)
    result, pullback = sp.vjp(sp.roi_align, image, np.array([[0, 0, 0, 1, 1]], np.float32), 2)
    assert (result == 1).all() and round(pullback(result)["input"].sum()) == result.size
print("compiled" if "subpixel.cpu.kernels" in sys.modules else "loaded")
"""


@functools.cache
def listed(name, dtypes):
    return set().union(*[usual.kernels(family, dtypes, isa.KNOWN[name]) for family in usual.FAMILIES])


def entry_points():
    """The functions in the source that take records and a task, and return nothing."""
    for module in pkgutil.walk_packages(subpixel.__path__, "subpixel.", onerror=lambda _: None):
        if "cpu" not in module.name.split("."):
            continue
        for name, each in vars(importlib.import_module(module.name)).items():
            if isinstance(each, Native) and not each.is_primitive and each.function.__module__ == module.name:
                *records, task, result = inspect.get_annotations(each.function).values()
                is_entry = records and all(hasattr(record, "_fields") for record in records)
                if is_entry and (task, result) == (int, None) and not name.startswith("_"):
                    yield f"{module.name}:{name}"


def test_no_kernel_of_the_source_is_left_out():
    assert {kernel.name for kernel in listed("avx2", ("float32", "uint8"))} == {
        "move",
        "help",
        "sequence",
        *entry_points(),
    }


@pytest.mark.parametrize(
    ("name", "dtypes", "draws"),
    [
        ("avx2", ("float32", "uint8"), 12),
        *[pytest.param(name, usual.DTYPES, 200, marks=pytest.mark.slow) for name in isa.KNOWN],
    ],
)
def test_fresh_calls_need_no_other_kernel(name, dtypes, draws):
    for family, samples in OPERATORS.items():
        # The sampler compiles each rare combination of options, so it gets new sizes only.
        is_sampler = RECORDS[family].package == RECORDS["sample"].package
        seeds = [seed % usual.DRAWS if is_sampler else 1000 + seed for seed in range(draws)]
        needed = usual.needed(usual.in_dtypes(usual.drawn(samples, seeds, sizes=1), dtypes), isa.KNOWN[name])
        assert needed and not needed - listed(name, dtypes), family

    random = np.random.default_rng(0)
    shapes = [random.integers(1, random.choice([4, 40, 200]), 1 + seed % 3) for seed in range(draws // 4)]
    assert not usual.needed(usual.of_ndimage(dtypes, shapes), isa.KNOWN[name]) - listed(name, dtypes)


def test_bfloat16_is_listed():
    found = usual.kernels("roi_align", ["bfloat16"], isa.current())
    assert native.Kernel("move", "f", ("bfloat16", True), ()) in found


def test_a_filled_cache_serves_every_size_and_is_only_read(python, tmp_path):
    folder, command = tmp_path / "cache", ("-m", "subpixel", "compile", "roi_align", "--dtype", "float32")
    printed = python(*command, "--jobs", "1", SUBPIXEL_CACHE_DIR=str(folder)).stdout
    entries = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert f"Compiling: {len(entries)} of {len(entries)}\n{len(entries)} kernels are ready" in printed
    assert python("-c", POOLING, SUBPIXEL_CACHE_DIR=str(folder)).stdout.strip() == "loaded"
    assert entries == {path: path.stat().st_mtime_ns for path in folder.iterdir()}

    min(entries, key=lambda path: path.stat().st_size).write_bytes(b"damaged")
    assert "; 1 were added" in python(*command, "--jobs", "1", SUBPIXEL_CACHE_DIR=str(folder)).stdout


@pytest.mark.parametrize(
    ("name", "system", "machine"), [("neon", "linux", 183), ("avx512", "linux", 62), ("avx2", "windows", 62)]
)
def test_any_host_compiles_for_any_target(name, system, machine):
    code = native.Kernel("help", "f", None, ()).compile(isa.named(name, system))
    assert struct.unpack_from("<4s14xH", code) == (b"\x7fELF", machine)


def test_the_named_target_is_the_one_that_its_processors_look_for():
    here, kernel = isa.current(), native.Kernel("help", "f", None, ())
    names = {kernel.entry_name(isa.named(name, system)) for name in isa.KNOWN for system in isa.SYSTEMS}
    assert len(names) == len(isa.KNOWN) * len(isa.SYSTEMS)
    assert here.borrowed or kernel.entry_name(here) == kernel.entry_name(isa.named(here.name, isa.SYSTEM))
    assert kernel.entry_name(here._replace(is_zen=not here.is_zen)) == kernel.entry_name(here)


def test_a_folder_that_cannot_be_written_is_refused_at_once(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["compile", "--output", str(tmp_path / "file" / "cache")]) == 2
    assert "--output cannot be written" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["blur"], ["--isa", "mmx"], ["--dtype", "f4"], ["--jobs", "0"]])
def test_bad_arguments_are_named(words, capsys):
    with pytest.raises(SystemExit):
        main(["compile", *words])
    assert words[-1] in capsys.readouterr().err


def test_a_damaged_carried_kernel_gives_way_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CARRIED", tmp_path / "carried")
    monkeypatch.setitem(os.environ, "SUBPIXEL_CACHE_DIR", str(tmp_path))
    cache.write(cache.CARRIED / "a.kernel", b"carried"), cache.write(tmp_path / "a.kernel", b"own")
    assert cache.find("a.kernel") == b"carried"
    (cache.CARRIED / "a.kernel").write_bytes(b"damaged")
    assert cache.find("a.kernel") == b"own"
