"""Ranks that disagree, stall or die. Each `on_*` function runs on every rank."""

import os
import signal
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.ranks import DIED
from torch.optim import SGD

from subpixel.distributed import KVStore
from subpixel.distributed.channel import Channel
from subpixel.sparse import row_sparse

SHAPE = (4, 3)
ONES = torch.ones(SHAPE)
LONG = "k" * 1000


def store_after_one_round(timeout=60, make=SGD):
    """Keys "a" and "b". With each push of ones, a value grows by 3; "a" stands at 3."""
    store = KVStore(timeout=timeout)
    store.set_optimizer(partial(make, lr=1, maximize=True))
    for key in "ab":
        store.init(key, torch.zeros(SHAPE))
    store.push("a", ONES)
    return store


def push_a(store):
    store.push("a", ONES)


def push_out_of_range(store):
    store.push("a", torch.sparse_coo_tensor([[4]], ONES[:1], SHAPE, check_invariants=False))


def init_c(store):
    store.init("c", ONES)


def load(store, value=3):
    state = store.state_dict()
    state["a"]["value"].fill_(value)
    store.load_state_dict(state)


# What ranks 0 and 2 do; what rank 1 does; what rank 1 raises; what all errors say.
DISAGREEMENTS = {
    "key": (
        push_a,
        lambda s: s.push("b", ONES),
        RuntimeError,
        r"rank 0, 2: push\('a'\).*\n.*rank 1: push\('b'\)",
    ),
    "unknown key": (push_a, lambda s: s.push("c", ONES), KeyError, "'c' is not initialised"),
    "shape": (push_a, lambda s: s.push("a", ONES[:2]), ValueError, r"shape \(2, 3\), expected \(4, 3\)"),
    "dtype": (push_a, lambda s: s.push("a", ONES.half()), TypeError, "dtype torch.float16, expected"),
    "rows": (push_a, push_out_of_range, ValueError, r"must lie in \[0, 4\)"),
    "call": (push_a, KVStore.barrier, RuntimeError, r"rank 1: barrier\(\)"),
    "init shape": (init_c, lambda s: s.init("c", ONES.T), RuntimeError, r"rank 1: .*\(3, 4\)"),
    "init dtype": (init_c, lambda s: s.init("c", ONES.int()), RuntimeError, "rank 1: .*int32"),
    "long key": (
        lambda s: s.init(LONG + "x", ONES),
        lambda s: s.init(LONG + "y", ONES),
        RuntimeError,
        "disagree",
    ),
    "checkpoint": (load, partial(load, value=4), RuntimeError, "rank 1: load_state_dict"),
}


def on_disagreement(rank, name):
    usual, odd, error, message = DISAGREEMENTS[name]
    store = store_after_one_round()
    with pytest.raises(error if rank == 1 else RuntimeError, match=message):
        (odd if rank == 1 else usual)(store)
    assert list(store.state_dict()) == ["a", "b"] and store.pull("a").eq(3).all()
    push_a(store)
    assert store.pull("a").eq(6).all()


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_ranks_that_disagree_all_raise_and_can_go_on(ranks, name):
    ranks.check(on_disagreement, name)


def on_device_that_cannot_travel(rank, ranks_with_it):
    """The meta device stands in for MPS and XPU: Gloo carries none of them."""
    store = store_after_one_round()
    value = ONES.to("meta") if rank in ranks_with_it else ONES
    state = store.state_dict()
    state["c"] = state["b"] | {"value": value}
    for call in (partial(store.init, "c", value), partial(store.load_state_dict, state)):
        with pytest.raises(ValueError if value.is_meta else RuntimeError, match=r"'c'.* on device meta.*CPU"):
            call()
    assert list(store.state_dict()) == ["a", "b"]
    with torch.device("meta"):  # nor does a default device reach the transfers
        init_c(store)
        push_a(store)
        store.push("a", ONES.to_sparse(1))
    assert store.pull("a").eq(9).all() and store.pull("c").eq(1).all()


@pytest.mark.parametrize("ranks_with_it", [(0, 1, 2), (1,)], ids=str)
def test_a_device_that_cannot_travel_is_refused_by_name_and_the_store_goes_on(ranks, ranks_with_it):
    ranks.check(on_device_that_cannot_travel, ranks_with_it)


def on_failing_step(rank):
    store = store_after_one_round()
    checkpoint = store.state_dict()
    step = mock.Mock(side_effect=MemoryError("no room")) if rank == 1 else SGD.step
    with mock.patch.object(SGD, "step", step), pytest.raises((RuntimeError, MemoryError), match="no room"):
        push_a(store)
    assert store.pull("a").eq(3 if rank == 1 else 6).all()
    with pytest.raises(RuntimeError, match=r"rank 1: .*after 1 rounds"):
        push_a(store)
    store.load_state_dict(checkpoint)
    push_a(store)
    assert store.pull("a").eq(6).all()

    if rank == 1:
        store.set_optimizer(torch.optim.Adam)
    with pytest.raises(RuntimeError, match=r"rank 1: .*Adam"):
        push_a(store)


def test_ranks_never_go_on_from_different_rounds_or_optimizers(ranks):
    ranks.check(on_failing_step)


def on_stall(rank):
    store = store_after_one_round()
    store._channel._timeout /= 120  # half a second, but only now that the ranks have met
    if rank != 1:
        with pytest.raises(RuntimeError, match=r"did not answer within 0\.5 s"):
            push_a(store)
    dist.barrier()  # the default group is unharmed
    with pytest.raises(RuntimeError, match="lost contact"):
        push_a(store)
    assert store.pull("a").eq(3).all()
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"within 0\.2 s"):
            KVStore(timeout=0.2)


def test_a_rank_that_stalls_runs_the_others_out_of_time(ranks):
    ranks.check(on_stall)
    ranks.in_step = False  # rank 0 has made one store more


def on_death(rank, victim, is_sparse, fatal_transfer):
    """The victim is killed as it is about to start a push's transfer number ``fatal_transfer``.

    Three headers come first and last. Between them is one all-reduce, or each rank's ids and then its rows.
    """
    store, transfers = store_after_one_round(), []
    store._channel._timeout /= 30
    backend = Channel._backend

    def dying(self, tensor):
        if rank == victim and len(transfers) == fatal_transfer:
            os.kill(os.getpid(), signal.SIGKILL)
        transfers.append(tensor)
        return backend(self, tensor)

    with mock.patch.object(Channel, "_backend", dying), pytest.raises(RuntimeError, match="one has died"):
        store.push("a", ONES.to_sparse(1) if is_sparse else ONES)
    with pytest.raises(RuntimeError, match="one has died"):
        store.barrier()
    return store.pull("a").unique().tolist(), store.state_dict()["a"]["rounds"]


@pytest.mark.parametrize(
    ("victim", "is_sparse", "fatal_transfer"),
    [(2, False, 0), (0, False, 3), (1, False, 4), (2, True, 8), (0, True, 9)],
    ids=["before", "dense data", "dense end", "sparse data", "sparse end"],
)
def test_survivors_of_a_killed_rank_hold_a_whole_round(ranks, victim, is_sparse, fatal_transfer):
    results = ranks.run(on_death, victim, is_sparse, fatal_transfer)
    assert results.pop(victim) == DIED
    assert all(result in (([3], 1), ([6], 2)) for result in results)
    assert sorted(ranks.close(grace=120)) == [-signal.SIGKILL, 0, 0]


def on_sudden_death(rank, is_sparse):
    """Rank 1 is killed at no chosen point, in a run of rounds that are mostly transfers."""
    store, ones = KVStore(), torch.ones(500, 500)
    store.set_optimizer(partial(SGD, lr=1, maximize=True))
    store.init("a", 0 * ones)
    push = partial(store.push, "a", row_sparse(range(500), ones, ones.shape) if is_sparse else ones)
    push()
    store._channel._timeout /= 30
    if rank == 1:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with pytest.raises(RuntimeError, match="one has died"):
        while True:
            push()
    rounds = store.state_dict()["a"]["rounds"]
    assert store.pull("a").eq(3 * rounds).all()
    return rounds


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_kill_in_the_middle_of_a_run_leaves_whole_rounds(ranks, is_sparse):
    first, victim, last = ranks.run(on_sudden_death, is_sparse)
    assert victim == DIED and abs(first - last) <= 1
    assert ranks.close(grace=120) == [0, -signal.SIGKILL, 0]
