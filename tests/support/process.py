"""What the operators must survive in a process. Each function runs in a `support.worker`."""

import gc
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import subpixel as sp
from support.cases import BASIC, OPERATORS, make
from support.evaluation import assert_close, assert_identical, convert, evaluate, reference

KINDS = ("numpy", "torch")


def _sizeable(operator, seed=0):
    """Large enough for the kernels to share it among threads."""
    more = {"roi_align": {"boxes": 60}, "deform_attention": {"queries": 300}, "resize": {"sizes": (50, 70)}}
    return make(operator, seed, batch=2, channels=16, size=(40, 48), **more.get(operator, {}))


def too_large(operator, kind):
    """Ask for petabytes, with arguments that take no memory; then make an ordinary call."""

    def vast(*shape):
        one = convert(np.zeros(1), kind, "float32")
        return one.expand(shape) if kind == "torch" else np.broadcast_to(one, shape)

    image = vast(1, 1, 3, 3)
    for n in (2**24 + 1, 2**30 - 1):
        calls = {
            "deform_conv2d": lambda n: (image, vast(1, 2, n, n), vast(1, 1, 1, 1), None, 1, (n - 3) // 2),
            "deform_conv1d": lambda n: (vast(1, 1, n), vast(1, 1, n), vast(n, 1, 1)),
            "deform_conv3d": lambda n: (vast(1, 1, 1, 1, n), vast(1, 3, 1, 1, n), vast(n, 1, 1, 1, 1)),
            "deform_aggregate": lambda n: (vast(1, n, n, 1), vast(1, n, n, 2), vast(1, n, n, 1), 1),
            "deform_attention": lambda n: (
                vast(1, 1, 1, n),
                [(1, 1)],
                vast(1, n, 1, 1, 1, 2),
                vast(1, n, 1, 1, 1),
            ),
            "roi_align": lambda n: (image, vast(8, 5), n),
            "roi_align3d": lambda n: (image[None], vast(8, 7), (1, n, n)),
            "conv_transpose2d": lambda n: (image, vast(1, 4, 1, 1), None, n // 2),
            "interpolate": lambda n: (vast(2, 4, 3, 3), n, None, "bicubic"),
            "resize": lambda n: (vast(2, 4, 3, 3), (n, n)),
            "sample": lambda n: (image, vast(1, n, n, 2)),
            "grid_sample": lambda n: (image, vast(1, n, n, 2)),
            "warp": lambda n: (vast(1, n, 5), vast(n, 1, 5)),
            "correlate": lambda n: (vast(n, 1, 2**20), vast(n, 1, 3)),
            "forward_warp": lambda n: (vast(1, n, n), vast(1, 1, n)),
            "splat": lambda n: (image, vast(1, 3, 3, 2), n),
        }
        if n > 2**29 and operator in ("deform_conv2d", "deform_aggregate", "sample", "grid_sample"):
            continue  # NumPy cannot describe the offsets
        before = psutil.Process().memory_info().rss
        with pytest.raises(MemoryError if kind == "numpy" else RuntimeError, match=r"alloc|memory|overflow"):
            getattr(sp, operator)(*calls[operator](n), **({"radius": 9} if operator == "correlate" else {}))
        assert psutil.Process().memory_info().rss < before + (100 << 20)
    assert_close(evaluate(BASIC[operator], kind, "float32"), reference(BASIC[operator]), 1e-4)


class _Calls(torch.utils.data.Dataset):
    calls = tuple(itertools.product(OPERATORS, KINDS))

    def __len__(self):
        return len(self.calls)

    def __getitem__(self, index):
        operator, kind = self.calls[index]
        results = evaluate(_sizeable(operator), kind, "float32")
        return os.getpid(), {name: np.asarray(array).tolist()[:2] for name, array in results.items()}


def forked_loader(threads):
    """The parent's calls start both thread pools, which a forked child then inherits dead."""
    torch.set_num_threads(2)
    sp.set_num_threads(threads)
    try:
        dataset = _Calls()
        expected = [dataset[index][1] for index in range(len(dataset))]
        loader = torch.utils.data.DataLoader(
            dataset, None, num_workers=2, collate_fn=tuple, multiprocessing_context="fork", timeout=240
        )
        pids, found = zip(*loader, strict=True)
        assert len(set(pids) - {os.getpid()}) == 2
        for results, wanted in zip(found, expected, strict=True):
            assert_close(
                *({name: np.array(x) for name, x in side.items()} for side in (results, wanted)), 1e-5
            )
        assert dataset[0][1] == expected[0] and torch.get_num_threads() == 2
    finally:
        sp.set_num_threads(None)


def eight_threads():
    """Each thread has its own data, and goes through the operators in its own order."""
    torch.set_num_threads(2)
    start = threading.Barrier(8)

    def calls(thread, together=True):
        cases = {
            operator: _sizeable(operator, thread) for operator in np.roll(OPERATORS, thread // 2).tolist()
        }
        if together:
            start.wait()
        return {operator: evaluate(case, KINDS[thread % 2], "float32") for operator, case in cases.items()}

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(calls, range(8)))
    assert_identical(found, [calls(thread, together=False) for thread in range(8)])
    assert torch.get_num_threads() == 2


def thread_counts(theirs, ours):
    """PyTorch's counts after our calls."""
    torch.set_num_threads(theirs)
    sp.set_num_threads(ours)
    try:
        before = torch.__config__.parallel_info()
        for operator, kind in itertools.product(OPERATORS, KINDS):
            evaluate(_sizeable(operator), kind, "float32")
        assert torch.__config__.parallel_info() == before
        return torch.get_num_threads()
    finally:
        sp.set_num_threads(None)
        torch.set_num_threads(2)


def _arrays_in_cycles():
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    count = sum(isinstance(held, (np.ndarray, torch.Tensor)) for held in gc.get_referents(*gc.garbage))
    gc.garbage.clear()
    gc.collect()
    return count


def growth(operators, count):
    """What ``count`` calls, each with its backward pass, leave behind after a warm-up.

    The collector runs only at the end, to find the arrays that cycles kept alive until then.
    """
    cases = [make(operator, size=(4 + n, 5)) for operator in operators for n in range(3)]
    calls = itertools.cycle(itertools.product(cases, KINDS))
    process = psutil.Process()

    def usage_after(more):
        for case, kind in itertools.islice(calls, more):
            evaluate(case, kind, "float32", grad=np.ones)
        arrays = _arrays_in_cycles()
        sys._clear_type_cache()  # it holds up to 4,096 attribute names, and fills slowly
        counts = sys.getallocatedblocks(), process.num_threads(), process.num_fds()
        heap = psutil.heap_info()  # exact, where the resident size moves by a megabyte at a time
        return np.array([arrays, heap.heap_used + heap.mmap_used, *counts])

    usage_after(200)
    gc.disable()
    try:
        before = usage_after(1000)
        grown = usage_after(count) - before
    finally:
        gc.enable()
    return dict(
        zip(("arrays in cycles", "bytes", "objects", "threads", "files"), grown.tolist(), strict=True)
    )
