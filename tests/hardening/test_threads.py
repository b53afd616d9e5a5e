"""Signals, forks and thread counts, each in a fresh process."""

import tracemalloc

import numpy as np
import pytest
from support.cases import make
from support.peers import posix

import subpixel as sp
from subpixel.cpu import memory

SIGNALLED = """
import signal, sys, numpy as np, subpixel as sp
sp.set_num_threads(8)
x, offset, weight = (np.ones(s, np.float32) for s in [(4, 64, 96, 96), (4, 18, 94, 94), (64, 64, 3, 3)])
expected = sp.deform_conv2d(x, offset, weight)
signal.signal(signal.SIGALRM, lambda *_: sys.exit(3))
stopped = 0
for delay in np.geomspace(2e-5, 2e-2, 60):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            sp.deform_conv2d(x, offset, weight)
    except SystemExit:
        stopped += 1
print(stopped, np.array_equal(sp.deform_conv2d(x, offset, weight), expected))
"""

FORKED = """
import os, signal, torch
{before}
torch.set_num_threads(2)
x = torch.randn(4, 64, 128, 128)
expected = torch.nn.functional.interpolate(x, scale_factor=2.0).numpy()
if (child := os.fork()) == 0:
    signal.alarm(100)
    import subpixel
    os._exit(0 if (subpixel.interpolate(x, scale_factor=2.0).numpy() == expected).all() else 1)
print(os.waitpid(child, 0)[1])
"""

COUNTED = """
import threading, numpy as np, subpixel as sp
sp.interpolate(np.ones((4, 64, 128, 128), np.float32), scale_factor=2.0)
print(threading.active_count())
"""


@posix
def test_an_exception_from_a_signal_handler_waits_for_the_workers(python):
    assert python("-c", SIGNALLED).stdout.split() == ["60", "True"]


@pytest.mark.parametrize("before", ["", "import subpixel"])
@posix
def test_a_child_of_a_process_that_ran_only_pytorch(before, python):
    assert python("-c", FORKED.format(before=before)).stdout.strip() == "0"


@pytest.mark.parametrize(("value", "threads"), [("1", 1), (" 3,1", 3)])
def test_omp_num_threads(value, threads, python):
    count = int(python("-c", COUNTED, OMP_NUM_THREADS=value).stdout)
    assert min(threads, 2) <= count <= threads


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("operator", "choices"),
    [
        ("roi_align", {"boxes": 3000, "output_size": 14}),
        ("roi_align", {"boxes": 3000, "output_size": 14, "mode": "max", "sampling_ratio": 1}),
        ("deform_conv2d", {"kernel": 1, "padding": 0, "outputs": 1}),
        ("deform_aggregate", {"kernel_size": 1, "padding": 0}),
        ("deform_attention", {"heads": 1, "levels": 1, "queries": 200_000}),
        ("conv_transpose2d", {"kernel": 2, "stride": 1, "outputs": 1}),
        ("interpolate", {"to": (700, 900)}),
    ],
    ids=str,
)
def test_few_channels_on_a_large_map_with_many_threads(operator, choices, dtype):
    case, threads = make(operator, batch=1, channels=3, size=(1500, 1500), **choices).to("numpy", dtype), 24
    if operator == "roi_align":  # small boxes, all over the map
        case.arrays["boxes"][:, 3:] = case.arrays["boxes"][:, 1:3] + 30

    def step():
        result, pullback = sp.vjp(case.function, **case.arrays, **case.options)
        return result, *pullback(result).values()

    sp.set_num_threads(threads)
    try:
        step()  # compiles
        memory.release()
        tracemalloc.start()
        produced = sum(array.nbytes for array in step())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        sp.set_num_threads(None)
        memory.release()
    size = produced + sum(np.asarray(array).nbytes for array in case.arrays.values())
    assert peak - produced <= 2 * size + threads * 16e6
