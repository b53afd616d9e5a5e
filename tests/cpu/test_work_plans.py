"""Each model-sized call has work for 16 threads, within the promised memory."""

import tracemalloc

import numpy as np
import pytest

import subpixel as sp
from subpixel.catalog import OPERATORS
from subpixel.cpu import memory, native, work
from subpixel.cpu.records import Header

THREADS = 16
MAIN = {"forward", "backward", "merge", "pool", "resample", "pick", "gather", "dot", "scatter"}
MAIN |= {"convolve", "correlate", "spread", "multiply", "resize"}
ROWS = [
    pytest.param(row, id=f"{name}-{row.name}")
    for name, op in OPERATORS.items()
    for row in op.workloads
    if not row.name.endswith("r, random") and "bicubic, " not in row.name  # planned as their neighbours are
]


@pytest.fixture
def launches(monkeypatch):
    """(kernel, workers, tasks) of every launch."""
    seen, start = [], work._start

    def recorded(launch, words, scratch):
        (name,) = (key[0] for key, loaded in native._loaded.items() if loaded[1] is launch.entry)
        seen.append((name.rpartition(":")[2], launch.workers, words[Header._fields.index("tasks")]))
        start(launch, words, scratch)

    monkeypatch.setattr(work, "_start", recorded)
    sp.set_num_threads(THREADS)
    yield seen
    sp.set_num_threads(None)
    memory.release()


@pytest.mark.parametrize("row", ROWS)
def test_sixteen_threads_are_fed_within_the_memory_bound(row, launches):
    case = row.build().to("numpy", "float32")

    is_whole = next(iter(case.arrays.values())).dtype.kind != "f"

    def step():
        if is_whole:
            return [case.run()]
        output, pullback = sp.vjp(case.function, **case.arrays, **case.options)
        return [output, *pullback(output).values()]

    expected = step()  # compiles
    memory.release()
    launches.clear()
    tracemalloc.start()
    results = step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    produced = sum(array.nbytes for array in results)
    size = produced + sum(array.nbytes for array in case.arrays.values())
    assert peak - produced <= 2 * size + THREADS * 16e6
    heavy = [launch for launch in launches if launch[0] in MAIN]
    assert len(heavy) >= 2 - is_whole
    if case.operator.startswith("deform_conv"):
        assert all(workers == THREADS for _, workers, _ in heavy), heavy
    else:  # the smallest of these are not worth waking every thread for
        assert all(workers >= THREADS // 2 for _, workers, _ in heavy), heavy
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
