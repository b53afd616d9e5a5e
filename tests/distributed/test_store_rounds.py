"""Rounds between three processes. Each `on_*` function runs on every rank."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.ranks import SIZE
from torch.optim import SGD, Adam

from subpixel.distributed import KVStore
from subpixel.distributed.channel import Channel
from subpixel.sparse import row_sparse

ROUNDS = 7
SMALL, LARGE = (2, 3), (1200, 1200)
ADD_TWICE = partial(SGD, lr=2, maximize=True)  # w += 2·sum


def ones(shape, dtype, make=ADD_TWICE):
    store = KVStore()
    store.init(3, torch.ones(shape, dtype=dtype))
    if make:
        store.set_optimizer(make)
    return store


def filled(ids, value, shape, dtype):
    return row_sparse(ids, torch.full((len(ids), *shape[1:]), value, dtype=dtype), shape)


def assert_rows(actual, column, dtype):
    """Row i of ``actual`` is exactly ``column[i]``, throughout."""
    assert actual.dtype == dtype
    assert torch.equal(actual.to_dense(), column.to(dtype)[:, None].expand(actual.shape))


def on_dense(rank, shape, dtype):
    store = ones(shape, dtype)
    assert (store.rank, store.num_workers) == (rank, SIZE)
    for t in range(1, ROUNDS + 1):
        store.push(3, torch.full(shape, rank + 1, dtype=dtype))
        assert_rows(store.pull(3), torch.tensor([1 + t * SIZE * (SIZE + 1)]), dtype)


def check_sparse_rounds(rank, shape, dtype, written):
    """Rank r pushes r + 1 in the rows ``written[r]``, then pulls random, repeated ids."""
    store, total = ones(shape, dtype), torch.zeros(shape[0])
    for writer, ids in enumerate(written):
        total[ids] += writer + 1
    torch.manual_seed(rank)
    for t in range(1, ROUNDS + 1):
        store.push(3, filled(written[rank], rank + 1, shape, dtype))
        ids = torch.randint(shape[0], (shape[0],))
        pulled = store.row_sparse_pull(3, ids)
        assert pulled.indices()[0].tolist() == sorted(set(ids.tolist()))
        assert_rows(pulled, torch.zeros(shape[0]).index_put_((ids,), 1 + 2 * t * total[ids]), dtype)
    assert_rows(store.pull(3), 1 + 2 * ROUNDS * total, dtype)


def on_sparse(rank, shape, dtype):
    check_sparse_rounds(rank, shape, dtype, [[writer % 2] for writer in range(SIZE)])


def on_overlapping(rank, shape, dtype):
    torch.manual_seed(0)
    sample = torch.randperm(shape[0])[: max(1, shape[0] * 3 // 10)]
    check_sparse_rounds(rank, shape, dtype, [sample[:: writer + 1] for writer in range(SIZE)])


def on_empty(rank, shape, dtype):
    store = ones(shape, dtype)
    for _ in range(ROUNDS):
        store.push(3, filled([], 0, shape, dtype))
        assert_rows(store.row_sparse_pull(3, range(shape[0])), torch.ones(1), dtype)
    assert_rows(store.row_sparse_pull(3, []), torch.zeros(1), dtype)
    assert store.state_dict()[3]["rounds"] == ROUNDS


def on_init(rank, shape, dtype):
    store = KVStore()
    torch.manual_seed(0)
    value = torch.randn(shape[::-1]).to(dtype).T
    store.init("dense", value + rank)
    store.init("sparse", row_sparse(range(shape[0]), value + rank, shape))
    assert torch.equal(store.pull("dense"), value)
    assert torch.equal(store.pull("sparse", torch.empty(shape, dtype=dtype)), value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [SMALL, LARGE], ids=str)
@pytest.mark.parametrize("check", [on_dense, on_sparse, on_overlapping, on_empty, on_init])
def test_mxnets_nightly_checks(ranks, check, shape, dtype):
    ranks.check(check, shape, dtype)


def on_any_mix(rank, dtype, make):
    shape = (5, 2)
    store, expected = ones(shape, dtype, make), torch.ones(shape, dtype=torch.float64)
    torch.manual_seed(0)
    for kinds in itertools.product(["dense", "sparse", "empty"], repeat=SIZE):
        pushes = []
        for kind in kinds:
            values = torch.randint(-2, 3, shape).to(dtype)
            ids = torch.randint(5, (1, 5 if kind == "sparse" else 0))
            uncoalesced = torch.sparse_coo_tensor(ids, values[: ids.numel()], shape, check_invariants=True)
            pushes.append(values.T.contiguous().T if kind == "dense" else uncoalesced)
        store.push(3, pushes[rank])
        total = sum(push.double().to_dense() for push in pushes)
        expected = expected + 2 * total if make else total
        assert torch.equal(store.pull(3), expected.long().to(dtype))


@pytest.mark.parametrize(
    ("dtype", "make"),
    [(torch.bfloat16, ADD_TWICE), (torch.float64, ADD_TWICE), (torch.float16, None), (torch.uint8, None)],
)
def test_ranks_mix_dense_sparse_and_empty_pushes(ranks, dtype, make):
    ranks.check(on_any_mix, dtype, make)


def on_odd_values(rank):
    store = KVStore()
    store.set_optimizer(ADD_TWICE)
    for key, shape in enumerate([(), (0, 3), (4, 0), (4,)]):
        store.init(key, torch.ones(shape))
        store.push(key, torch.ones(shape))
        if shape:
            store.push(key, filled(range(shape[0]), 1, shape, torch.float32))
        assert torch.equal(store.pull(key), torch.full(shape, 13.0 if shape else 7.0))
    store.push(0, torch.tensor([0.0, torch.inf, torch.nan][rank]))
    assert store.pull(0).isnan()

    store = ones((1, 1), torch.float16, None)
    value = torch.tensor([[[60000, 60000, -60000][rank]]]).half()
    for push in (value, value.to_sparse(1)):
        store.push(3, push)
        assert store.pull(3).item() == 60000  # a float16 sum would overflow


def test_scalars_empty_shapes_and_extreme_values(ranks):
    ranks.check(on_odd_values)


class Noisy(SGD):
    """Stands for an optimizer that rounds differently on another machine."""

    def step(self):
        super().step()
        self.param_groups[0]["params"][0].add_(torch.randn(()), alpha=1e-6)


def on_random_run(rank, name):
    make = {"none": None, "adam": Adam, "noisy": Noisy, "rows": partial(SGD, lr=0.1 + rank * 1e-7)}[name]
    store, history = ones((50, 7), torch.float32, make), []
    torch.manual_seed(rank)
    for _ in range(3):
        for push in (torch.randn(50, 7), row_sparse(torch.randint(50, (30,)), torch.randn(30, 7), (50, 7))):
            store.push(3, push)
            history.append(store.pull(3).numpy().tobytes())
    return history


@pytest.mark.parametrize("name", ["none", "adam", "noisy", "rows"])
def test_every_rank_sees_the_same_bits(ranks, name):
    first, *others = ranks.check(on_random_run, name)
    assert len(set(first)) == 6 and others == [first, first]


def on_large_step(rank, odd_one):
    """Rank 1 rounds differently, or changes rows behind the step's back."""

    def make(parameters):
        optimizer = SGD(parameters, lr=2.001 if (rank, odd_one) == (1, "rate") else 2)
        if (rank, odd_one) == (1, "hook"):
            optimizer.register_step_post_hook(lambda *_: parameters[0].data[7].add_(1))
        return optimizer

    store = ones((512, 512), torch.float32, make)
    store.push(3, filled(range(512), 1, (512, 512), torch.float32))
    return store.pull(3).unique().tolist()


@pytest.mark.parametrize("odd_one", ["rate", "hook"])
def test_every_rank_takes_rank_0s_result_of_a_large_step(ranks, odd_one):
    assert ranks.check(on_large_step, odd_one) == [[1 - 2 * SIZE]] * SIZE


def on_column(rank, make):
    """One row that was a column, so its first stride is odd; and afterwards all storage can be resized."""
    kept, row = [], torch.arange(8.0).view(4, 2)[:, :1].T
    store = KVStore()
    store.set_optimizer(lambda parameters: kept.extend(parameters) or make(parameters))
    store.init("w", row)
    for push in (row, torch.sparse_coo_tensor([[0]], row, (1, 4), check_invariants=False)):
        store.push("w", push)
    store.load_state_dict(store.state_dict())
    assert all(tensor.untyped_storage().resizable() for tensor in (row, *kept))
    return store.row_sparse_pull("w", [0]).to_dense().tolist()


@pytest.mark.parametrize("make", [ADD_TWICE, partial(ADD_TWICE, fused=True)], ids=["rows", "dense"])
def test_odd_strides_travel_and_storage_stays_resizable(ranks, make):
    assert ranks.check(on_column, make) == [[[0, 26, 52, 78]]] * SIZE


def on_counting(rank, make):
    store, sent = ones((10_000, 8), torch.float32, make), []
    backend = Channel._backend  # every transfer passes through it
    with mock.patch.object(Channel, "_backend", lambda self, x: sent.append(x.nbytes) or backend(self, x)):
        store.push(3, filled(range(10 * rank), 1, (10_000, 8), torch.float32))
    return sum(sent)


@pytest.mark.parametrize("make", [None, ADD_TWICE, Adam])
def test_a_sparse_push_moves_only_its_rows(ranks, make):
    headers, rows = 2 * SIZE * 512, 30 * (8 + 8 * 4)
    assert ranks.check(on_counting, make) == [headers + rows] * SIZE


def on_resume(rank, path):
    torch.manual_seed(rank)
    pushes = [torch.randn(SMALL).half() for _ in range(4)]
    store, resumed = ones(SMALL, torch.float16, Adam), KVStore()
    for push in pushes[:2]:
        store.push(3, push)
    if rank == 0:
        torch.save(store.state_dict(), path)
    store.barrier()
    resumed.set_optimizer(Adam)
    resumed.load_state_dict(torch.load(path))
    for push, target in itertools.product(pushes[2:], (store, resumed)):
        target.push(3, push)
    assert torch.equal(resumed.state_dict()[3]["value"], store.state_dict()[3]["value"])


def test_all_ranks_resume_from_the_file_of_rank_0(ranks, tmp_path):
    ranks.check(on_resume, tmp_path / "checkpoint.pt")


def on_subgroups(rank):
    pending = torch.ones(1)
    work = dist.all_reduce(pending, async_op=True) if rank == 0 else None  # the default group is busy
    ones(SMALL, torch.float32).barrier()
    (work or dist.all_reduce(pending, async_op=True)).wait()
    assert pending.item() == SIZE

    for members in ([0, 1], [1, 2], [2]):
        group = dist.new_group(members)
        if rank in members:
            store = KVStore(group)
            assert (store.rank, store.num_workers) == (members.index(rank), len(members))
            store.init("w", torch.tensor([rank]))
            assert store.pull("w").item() == members[0]
            store.push("w", row_sparse([0], [rank], (1,)))
            assert store.pull("w").item() == sum(members)
        else:
            with pytest.raises(TypeError, match="group that this rank belongs to"):
                KVStore(group)


def test_a_store_has_a_group_of_its_own_over_any_ranks(ranks):
    ranks.check(on_subgroups)
