"""What one rank does with a round's sum, and the argument checks: a store with no process group."""

import io
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam

from subpixel.distributed import KVStore, sgd
from subpixel.distributed.entry import checksum
from subpixel.sparse import row_sparse

SHAPE = (8, 3)
OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.1),
    "momentum": partial(SGD, lr=0.1, momentum=0.9, nesterov=True),
    "decay": partial(SGD, lr=0.1, weight_decay=0.1),
    "fused": partial(SGD, lr=0.1, fused=True),
    "adagrad": partial(Adagrad, lr=0.1, lr_decay=0.1),
    "adagrad with decay": partial(Adagrad, lr=0.1, weight_decay=0.1),
    "adam": partial(Adam, lr=0.1),
    "adamw": partial(AdamW, lr=0.1),
    "rmsprop": RMSprop,
    "sparse adam": partial(SparseAdam, lr=0.1),
}


def store_of(value, make=None):
    store = KVStore()
    if make:
        store.set_optimizer(make)
    store.init("w", value)
    return store


def gradients(dtype):
    """Sparse, dense and empty gradients, in every order."""
    rows = ([1, 5], None, [5, 2], [], None, [0])
    return [
        torch.randn(SHAPE).to(dtype)
        if ids is None
        else row_sparse(ids, torch.randn(len(ids), 3).to(dtype), SHAPE)
        for ids in rows
    ]


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_takes_any_push(name, dtype):
    start = torch.randn(SHAPE).to(dtype)
    store, master = store_of(start, OPTIMIZERS[name]), start.float().clone()
    optimizer = OPTIMIZERS[name]([master])
    for gradient in gradients(dtype):
        store.push("w", gradient)
        dense = gradient.to_dense().float()
        master.grad = dense.to_sparse(1) if name == "sparse adam" else dense
        optimizer.step()
        torch.testing.assert_close(store.state_dict()["w"]["value"], master)
    assert torch.equal(store.pull("w"), store.state_dict()["w"]["value"].to(dtype))


@pytest.mark.parametrize("name", ["sgd", "adagrad", "sparse adam"])
def test_optimizers_that_work_by_rows_get_rows(name):
    seen = []

    def make(parameters):
        optimizer = OPTIMIZERS[name](parameters)
        optimizer.register_step_pre_hook(lambda *_: seen.append(parameters[0].grad.indices().tolist()))
        return optimizer

    store_of(torch.ones(SHAPE), make).push("w", gradients(torch.float32)[0])
    assert seen == [[[1, 5]]]


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.filterwarnings("error:Detected call of")
def test_large_sparse_steps_of_sgd_equal_pytorchs_and_follow_a_schedule(dtype, hooked):
    schedules, start = [], torch.randn(3000, 7, 19).to(dtype)

    def make(parameters):
        optimizer = SGD(parameters, lr=0.1, maximize=dtype == torch.float64)
        if hooked:
            optimizer.register_step_pre_hook(
                lambda *_: setattr(parameters[0], "grad", parameters[0].grad * 2)
            )
        schedules.append(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.3))
        return optimizer

    store, master = store_of(start, make), start.to(torch.promote_types(dtype, torch.float32))
    optimizer = make([master])
    with mock.patch.object(sgd, "add_rows", wraps=sgd.add_rows) as kernel:
        for _ in range(2):
            gradient = row_sparse(
                torch.randperm(3000)[:2000], torch.randn(2000, 7, 19).to(dtype), start.shape
            )
            store.push("w", gradient)
            master.grad = gradient.to_dense().to(master.dtype)
            optimizer.step()
            for schedule in schedules:
                schedule.step()
    assert kernel.call_count == 2
    torch.testing.assert_close(store.state_dict()["w"]["value"], master)


@pytest.mark.parametrize("size", [1, 4083, 50_001])
def test_the_checksum_sees_single_bits_and_changes_that_cancel(size):
    value = torch.ones(size).half()
    for first, second in [(0, size - 1), *torch.randint(size, (20, 2)).tolist()]:
        changed = value.clone()
        changed.view(torch.int16)[first] += 1
        assert checksum(changed) != checksum(value) == checksum(value.clone())
        changed.view(torch.int16)[second] -= 1
        assert (checksum(changed) == checksum(value)) == (first == second)


def test_a_master_copy_keeps_steps_that_float16_would_lose():
    store = store_of(torch.ones(2).half(), partial(SGD, lr=2**-14))
    for _ in range(16):
        store.push("w", torch.ones(2).half())
        store.set_optimizer(partial(SGD, lr=2**-14))
    assert store.pull("w").tolist() == [1 - 2**-10] * 2


@pytest.mark.parametrize("initialised", [False, True])
@pytest.mark.parametrize("name", [None, "momentum", "adagrad", "adam", "sparse adam"])
def test_a_run_resumes_exactly(name, initialised):
    pushes, make = gradients(torch.float16), OPTIMIZERS.get(name)
    store = store_of(torch.randn(SHAPE).half(), make)
    for gradient in pushes[:3]:
        store.push("w", gradient)
    snapshot, then = store.state_dict(), store.pull("w")
    for gradient in pushes[3:]:
        store.push("w", gradient)

    snapshot = reloaded(snapshot)
    for _ in range(2):  # the second run shows that the first left the snapshot alone
        resumed = store_of(torch.zeros(SHAPE).half()) if initialised else KVStore()
        if make:
            resumed.set_optimizer(make)
        resumed.load_state_dict(snapshot)
        assert torch.equal(resumed.pull("w"), then)
        for gradient in pushes[3:]:
            resumed.push("w", gradient)
        assert torch.equal(
            resumed.state_dict()["w"]["value"].to_dense(), store.state_dict()["w"]["value"].to_dense()
        )


def test_an_optimizer_that_the_caller_kept_still_steers_after_loading():
    kept = []
    store = store_of(torch.zeros(1), lambda parameters: kept.append(SGD(parameters, lr=1)) or kept[-1])
    store.load_state_dict(store.state_dict())
    kept[0].param_groups[0]["lr"] = 5
    store.push("w", torch.ones(1))
    assert store.pull("w").item() == -5


def test_without_an_optimizer_the_sum_replaces_the_value():
    store, rows = store_of(torch.ones(SHAPE)), row_sparse([2, 6], torch.full((2, 3), 5.0), SHAPE)
    store.push("w", rows)
    assert torch.equal(store.pull("w"), rows.to_dense())
    assert store.row_sparse_pull("w", [6, 0]).values().tolist() == [[0] * 3, [5] * 3]
    store.push("w", [rows, torch.ones(SHAPE), rows, torch.ones(SHAPE)])
    assert torch.equal(store.pull("w"), 2 * rows.to_dense() + 2)
    store.push("w", [rows, rows])
    store.set_optimizer(partial(SGD, lr=1))
    store.push("w", rows)
    assert torch.equal(store.pull("w"), rows.to_dense())


def test_a_store_that_works_alone_takes_any_device():
    assert store_of(torch.ones(SHAPE, device="meta")).pull("w").is_meta


def test_integers_take_no_optimizer():
    store = store_of(torch.tensor(3), SGD)
    store.push("w", torch.tensor(2**60 + 1))
    assert store.pull("w").item() == 2**60 + 1


@pytest.mark.parametrize("make", [None, partial(SGD, lr=1)])
def test_the_store_shares_no_memory_with_its_caller(make):
    start = torch.ones(SHAPE)
    store = store_of(start, make)
    store.init("other", start)
    start.zero_()
    assert store.pull("w").eq(1).all()
    for gradient in gradients(torch.float32)[:2]:
        given = gradient.to_dense().clone()
        store.push("w", gradient)
        assert torch.equal(gradient.to_dense(), given)
        expected = store.pull("w").clone()
        store.push("other", row_sparse([0], torch.ones(1, 3), SHAPE))  # reuses the store's buffers
        for tensor in (
            gradient,
            store.pull("w"),
            store.row_sparse_pull("w", [1]),
            store.state_dict()["w"]["value"],
        ):
            (tensor.values() if tensor.is_sparse else tensor).fill_(7)
        assert torch.equal(store.pull("w"), expected)


def test_an_embedding_trains_through_the_store():
    embedding = torch.nn.Embedding(*SHAPE, sparse=True)
    expected = embedding.weight.detach() - torch.tensor([0, 2, 0, 1, 0, 0, 0, 0])[:, None]
    with torch.inference_mode():
        store = store_of(embedding.weight, partial(SGD, lr=1))
    embedding(torch.tensor([1, 3, 1])).sum().backward()
    store.push("w", embedding.weight.grad)
    assert store.pull("w", out=embedding.weight) is embedding.weight
    assert torch.equal(embedding.weight, expected) and not store.pull("w").requires_grad


@pytest.mark.parametrize(
    "ids", [[5, 1, 5], [[5.9], [1.0]], np.array([1, 5], np.uint8), torch.tensor([5, 1]).half()]
)
def test_row_ids_in_any_form_and_every_out(ids):
    value = torch.randn(SHAPE)
    store, expected = store_of(value), row_sparse([1, 5], value[[1, 5]], SHAPE)
    assert store.row_sparse_pull("w", ids).indices().tolist() == [[1, 5]]
    for out in (torch.nn.Parameter(torch.ones(SHAPE)), torch.ones(SHAPE).to_sparse(1)):
        assert store.row_sparse_pull("w", ids, out=out) is out
        assert torch.equal(out.to_dense(), expected.to_dense())


class Fails(SGD):
    def step(self):
        super().step()
        raise ArithmeticError("halfway")


def test_a_step_that_fails_leaves_the_old_value():
    store = store_of(torch.ones(SHAPE), Fails)
    with pytest.raises(ArithmeticError):
        store.push("w", torch.ones(SHAPE))
    assert store.pull("w").eq(1).all()


def saved(value, make=None):
    return store_of(value, make).state_dict()["w"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: KVStore(timeout=0), ValueError, "timeout"),
        (lambda s: KVStore(timeout="1"), TypeError, "timeout"),
        (lambda s: KVStore("dist_sync"), TypeError, "group"),
        (lambda s: s.init("w", torch.ones(1)), ValueError, "already"),
        (lambda s: s.init(3, torch.ones(1)), TypeError, "all integers or all strings"),
        (lambda s: s.init(["v"], torch.ones(1)), TypeError, "key must be"),
        (lambda s: s.init("v", [1.0]), TypeError, "value must be a PyTorch tensor"),
        (lambda s: s.push("v", torch.ones(SHAPE)), KeyError, "'v' is not initialised"),
        (lambda s: s.push("w", torch.ones(3)), ValueError, "value has shape"),
        (lambda s: s.push("w", [torch.ones(SHAPE), torch.ones(SHAPE).half()]), TypeError, "value has dtype"),
        (lambda s: s.push("w", []), ValueError, "value is an empty list"),
        (lambda s: s.pull("v"), KeyError, "not initialised"),
        (lambda s: s.pull("w", torch.ones(2, *SHAPE)), ValueError, "out has shape"),
        (lambda s: s.pull("w", torch.ones(SHAPE).to_sparse(1)), TypeError, "out is row-sparse"),
        (lambda s: s.row_sparse_pull("w", [8]), ValueError, "row_ids must lie"),
        (lambda s: s.row_sparse_pull("w", [-1]), ValueError, "row_ids must lie"),
        (lambda s: s.row_sparse_pull("w", [1, np.nan]), ValueError, "row_ids must lie"),
        (lambda s: s.row_sparse_pull("w", "1"), TypeError, "row_ids"),
        (lambda s: s.set_optimizer(SGD([torch.ones(1)])), TypeError, "make must be a function"),
        (lambda s: s.set_optimizer(lambda _: None), TypeError, "make must return"),
        (lambda s: s.set_optimizer(lambda _: SGD([torch.ones(1)])), ValueError, "just the parameters"),
        (lambda s: s.load_state_dict(None), TypeError, "state must be"),
        (lambda s: s.load_state_dict({}), ValueError, r"lacks the keys \['w'\]"),
        (lambda s: s.load_state_dict({"w": saved(torch.ones(3))}), ValueError, "has shape"),
        (lambda s: s.load_state_dict({"w": saved(torch.ones(SHAPE), Adam)}), ValueError, "optimizer Adam"),
        (lambda s: s.load_state_dict({"w": saved(torch.zeros(SHAPE)), "v": 1}), ValueError, r"state\['v'\]"),
    ],
)
def test_bad_calls_are_refused_and_change_nothing(call, error, message):
    store = store_of(torch.ones(SHAPE))
    with pytest.raises(error, match=message):
        call(store)
    assert (store.rank, store.num_workers, list(store.state_dict())) == (0, 1, ["w"])
    assert store.pull("w").eq(1).all()
