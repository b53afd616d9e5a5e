"""A row-sparse push against the dense all-reduce that it replaces, between real processes on loopback."""

import json
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from subpixel.distributed import KVStore
from subpixel.sparse import row_sparse

RANKS = 3
WIDTH = 64
WARM_UPS = 3  # until the allocator reuses the buffers of a round


def measure(rows: int = 1_000_000, repeats: int = 11, optimizer: bool = True) -> dict[str, float]:
    """Time, in median seconds, each rank's push of its own 1% of a table's rows, and an all-reduce.

    The push includes a step of SGD or, without ``optimizer``, replacing the value. The all-reduce includes
    nothing else. A repeat takes as long as its slowest rank.
    """
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run_rank, (Path(folder), rows, repeats, optimizer), nprocs=RANKS)
        return json.loads((Path(folder) / "medians.json").read_text())


def join_on_loopback(rank: int, size: int, folder: Path) -> None:
    """Start the default process group, meeting in a file and listening on this machine only."""
    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n in ("lo", "lo0"))
    meeting = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", meeting, timedelta(minutes=5), world_size=size, rank=rank)


def _run_rank(rank: int, folder: Path, rows: int, repeats: int, optimizer: bool) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    join_on_loopback(rank, RANKS, folder)
    medians = race(rank, rows, repeats, optimizer)
    if rank == 0:
        (folder / "medians.json").write_text(json.dumps(medians))
    dist.barrier()
    os._exit(0)  # In PyTorch 2.4, destroying a Gloo group can wait forever.


def race(rank: int, rows: int, repeats: int, optimizer: bool) -> dict[str, float]:
    """Do one rank's part of `measure`, in the default process group."""
    torch.manual_seed(rank)
    ids = torch.randperm(rows)[: rows // 100]
    gradient = row_sparse(ids, torch.randn(len(ids), WIDTH), (rows, WIDTH))
    dense = gradient.to_dense()

    store = KVStore()
    store.init("table", torch.zeros(rows, WIDTH))
    if optimizer:
        store.set_optimizer(lambda parameters: torch.optim.SGD(parameters, lr=1.0))
    contestants: dict[str, Callable[[], object]] = {
        "subpixel": lambda: store.push("table", gradient),
        "dense all-reduce": lambda: dist.all_reduce(dense),
    }

    for contestant in contestants.values():
        contestant()
    difference = store.pull("table").add_(dense, alpha=1 if optimizer else -1).abs_().max().item()
    if not difference <= 1e-5:
        raise AssertionError(f"the push and the all-reduce differ by {difference}")

    seconds = torch.zeros(len(contestants), WARM_UPS + repeats, dtype=torch.float64)
    for repeat in range(WARM_UPS + repeats):
        for position, contestant in enumerate(contestants.values()):
            dist.barrier()
            start = time.perf_counter()
            contestant()
            seconds[position, repeat] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(contestants, map(statistics.median, seconds[:, WARM_UPS:].tolist()), strict=True))
