"""Each model-sized call has work for 16 threads, within the promised memory, on any instruction set."""

import numpy as np
import pytest
from support.planning import planning
from support.scaling import allowed_bytes, peak_bytes

import subpixel as sp
from subpixel.catalog import OPERATORS
from subpixel.cpu import isa

THREADS = 16
MAIN = {"forward", "backward", "merge", "pool", "resample", "pick", "gather", "dot", "scatter"}
MAIN |= {"convolve", "correlate", "spread", "multiply", "resize", "blend"}
ROWS = [
    pytest.param(row, id=f"{name}-{row.name}")
    for name, op in OPERATORS.items()
    for row in op.workloads
    if not row.name.endswith("r, random") and "bicubic, " not in row.name  # planned as their neighbours are
]


def is_whole(case):
    return next(iter(case.arrays.values())).dtype.kind != "f"


def step(case):
    if is_whole(case):
        return [case.run()]
    output, pullback = sp.vjp(case.function, **case.arrays, **case.options)
    return [output, *pullback(output).values()]


@pytest.mark.parametrize("row", ROWS)
def test_sixteen_threads_are_fed_within_the_memory_bound(row):
    case = row.build().to("numpy", "float32")
    for name in isa.KNOWN:
        with planning(name, THREADS) as launches:
            results = step(case)
            heavy = [launch for launch in launches if launch.kernel.partition(":")[2] in MAIN]
            assert peak_bytes(lambda: step(case)) <= allowed_bytes(case.arrays.values(), results, THREADS), (
                name
            )
        assert len(heavy) >= 2 - is_whole(case), name
        # The smallest of the others are not worth waking every thread for.
        fewest = THREADS if case.operator.startswith("deform_conv") else THREADS // 2
        assert all(launch.workers >= fewest for launch in heavy), (name, heavy)


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS)
def test_sixteen_threads_give_the_same_bits_again(row):
    case = row.build().to("numpy", "float32")
    sp.set_num_threads(THREADS)
    try:
        for got, wanted in zip(step(case), step(case), strict=True):
            np.testing.assert_array_equal(got, wanted)
    finally:
        sp.set_num_threads(None)
