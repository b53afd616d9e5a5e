"""`subpixel.sparse` against plain dense arithmetic."""

import itertools
import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from subpixel import sparse
from subpixel.sparse import row_sparse

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.uint8, torch.int8, torch.int32, torch.int64]
OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
PAIRS = list(itertools.product([False, True], repeat=2))
SHAPE = (6, 3)


def coo(ids, values, shape=SHAPE):
    """A COO tensor as other code makes them: unchecked and uncoalesced."""
    return torch.sparse_coo_tensor(
        torch.tensor([ids], dtype=torch.int64), values, shape, check_invariants=False
    )


def draw(shape, dtype):
    return (torch.randn(shape) * 50).to(dtype) if dtype in FLOATS else torch.randint(256, shape).to(dtype)


def scattered(ids, values, shape=SHAPE):
    dense = torch.zeros(shape, dtype=torch.float64 if values.is_floating_point() else torch.int64)
    for row, value in zip(ids, values, strict=True):
        dense[row] += value
    return dense.to(values.dtype)


def make(ids, is_sparse, dtype=torch.float32, shape=SHAPE):
    """An operand, and its dense equivalent."""
    if not is_sparse:
        dense = draw(shape, dtype)
        return dense, dense.clone()
    values = draw((len(ids), *shape[1:]), dtype)
    return coo(ids, values, shape), scattered(ids, values, shape)


def rows_of(tensor):
    assert tensor.is_coalesced() and tensor.sparse_dim() == 1
    return tensor.indices()[0].tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_row_sparse_sorts_and_sums(dtype):
    values = draw((4, 3), dtype)
    result = row_sparse([4, 1, 4, 0], values, SHAPE)
    assert rows_of(result) == [0, 1, 4] and result.dtype == dtype
    assert torch.equal(result.to_dense(), scattered([4, 1, 4, 0], values))


def test_half_precision_repeats_are_summed_in_float32():
    ones, ids = torch.ones(4096, 1, dtype=torch.float16), [0] * 4096
    assert row_sparse(ids, ones, (2, 1)).values().item() == 4096
    assert sparse.add(torch.zeros(2, 1).half(), coo(ids, ones, (2, 1)))[0].item() == 4096


def test_row_sparse_takes_lists_and_arrays_and_copies_them():
    assert row_sparse([], [], SHAPE).values().shape == (0, 3)
    assert row_sparse([1], [[0.5, 1, 2]], SHAPE).dtype == torch.float32
    assert rows_of(row_sparse([10**12], [[1]], (10**13, 1))) == [10**12]
    backwards = row_sparse(np.arange(2, dtype=np.uint16)[::-1], np.eye(2)[::-1], np.array([2, 2]))
    assert torch.equal(backwards.to_dense(), torch.eye(2).double())
    ids, values = torch.tensor([1, 2]), torch.ones(2, 3)
    result = row_sparse(ids, values, SHAPE)
    ids.fill_(99), values.zero_()
    assert rows_of(result) == [1, 2] and result.values().eq(1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": [6]}, ValueError, r"indices must lie in \[0, 6\), got 6"),
        ({"indices": [-1]}, ValueError, "indices must lie"),
        ({"indices": [[1]]}, ValueError, "indices must have one axis"),
        ({"indices": [1.0]}, TypeError, "indices must hold integers"),
        ({"indices": [True]}, TypeError, "indices"),
        ({"indices": [2**70]}, TypeError, "indices"),
        ({"indices": None}, TypeError, "indices"),
        ({"values": torch.ones(2, 3)}, ValueError, r"values has shape \(2, 3\), expected \(1, 3\)"),
        ({"values": []}, ValueError, "values has shape"),
        ({"values": torch.ones(1, 3, dtype=torch.int16)}, TypeError, "values must have a dtype"),
        ({"values": torch.ones(1, 3).to_sparse(1)}, TypeError, "values must be dense"),
        ({"shape": ()}, ValueError, "shape"),
        ({"shape": (6, -3)}, ValueError, "shape"),
        ({"shape": (2**62, 3)}, ValueError, "shape"),
        ({"shape": (6.0, 3)}, TypeError, "shape"),
    ],
)
def test_row_sparse_refuses(change, error, message):
    with pytest.raises(error, match=message):
        row_sparse(**{"indices": [1], "values": torch.ones(1, 3), "shape": SHAPE, **change})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_mix_of_operands_and_destinations(name, dtype):
    for kinds, target in itertools.product(PAIRS, [None, "a", "b", "dense", "sparse"]):
        (a, dense_a), (b, dense_b) = make([4, 1, 4], kinds[0], dtype), make([5, 4, 0], kinds[1], dtype)
        is_sparse = any(kinds) if name == "multiply" else all(kinds)
        fresh = {"dense": draw(SHAPE, dtype), "sparse": make([2], True, dtype)[0]}
        out = {None: None, "a": a, "b": b, **fresh}[target]
        if out is not None and out.is_sparse and not is_sparse:
            with pytest.raises(TypeError, match="out is row-sparse"):
                getattr(sparse, name)(a, b, out)
            continue
        result = getattr(sparse, name)(a, b, out=out)
        assert result.is_sparse == is_sparse if out is None else result is out
        assert result.dtype == dtype and torch.equal(result.to_dense(), OPERATIONS[name](dense_a, dense_b))
        assert a is out or torch.equal(a.to_dense(), dense_a)
        assert b is out or torch.equal(b.to_dense(), dense_b)
        if result.is_sparse:
            held = [ids for ids, kind in zip(({1, 4}, {0, 4, 5}), kinds, strict=True) if kind]
            assert rows_of(result) == sorted((set.intersection if name == "multiply" else set.union)(*held))


@settings(max_examples=100)
@given(st.data())
def test_any_shape_and_rows(data):
    shape = tuple(data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=4)))
    ids = st.lists(st.integers(0, shape[0] - 1), max_size=6) if shape[0] else st.just([])
    (a, dense_a), (b, dense_b) = (
        make(data.draw(ids), data.draw(st.booleans()), torch.int8, shape) for _ in "ab"
    )
    for name, operation in OPERATIONS.items():
        assert torch.equal(getattr(sparse, name)(a, b).to_dense(), operation(dense_a, dense_b))


def test_rows_that_are_not_stored_are_not_multiplied():
    result = sparse.multiply(torch.full(SHAPE, torch.inf), row_sparse([1], torch.ones(1, 3), SHAPE))
    assert rows_of(result) == [1] and result.values().isposinf().all()


def test_pytorchs_own_empty_tensors_count_as_row_sparse():
    empty, (b, dense_b) = torch.zeros(SHAPE).to_sparse(), make([1], True)
    assert torch.equal(sparse.add(empty, b).to_dense(), dense_b)
    assert rows_of(sparse.add(b, b, out=empty)) == [1]


@pytest.mark.parametrize("name", OPERATIONS)
def test_out_may_overlap_the_operands(name):
    for view in (lambda x: x[:4], lambda x: x[1:], lambda x: x[:4].T):
        memory = torch.randn(5, 4)
        a, b = memory[:4], coo([2, 0], memory[:2], (4, 4))
        assert b._values().data_ptr() == memory.data_ptr()
        expected = OPERATIONS[name](a, b.to_dense())
        assert torch.equal(getattr(sparse, name)(a, b, out=view(memory)), expected)


class Allocations(TorchDispatchMode):
    """Records which operators are given, or return, a large dense tensor."""

    def __init__(self):
        super().__init__()
        self.large = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(isinstance(x, torch.Tensor) and not x.is_sparse and x.numel() > 100 for x in (*args, result)):
            self.large.add(function.overloadpacket.__name__)
        return result


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
def test_work_in_place_touches_only_the_stored_rows(dtype):
    table = torch.ones(3, 1000, dtype=dtype).T
    update = row_sparse([7, 900], torch.full((2, 3), 2, dtype=dtype), table.shape)
    alias = table.detach()
    with Allocations() as seen:
        sparse.add(table, update, out=table)
        sparse.add(update, table, out=alias)
        sparse.subtract(table, update, out=table)
        sparse.multiply(table, update, out=update)
        sparse.add(update, update, out=update)
    assert seen.large == {"index_select", "index_copy_"}
    assert table.sum() == 3000 + 12 and update.values().eq(12).all()


@pytest.mark.parametrize("kinds", PAIRS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_first_and_second_gradients(name, kinds):
    def function(x, y):
        a = row_sparse([2, 1, 2], x, (3, 2)) if kinds[0] else x
        b = row_sparse([0, 2, 0], y, (3, 2)) if kinds[1] else y
        result = getattr(sparse, name)(a, b)
        return sparse.add(torch.zeros(3, 2).double(), sparse.multiply(result, result))

    inputs = [torch.randn(3, 2, dtype=torch.float64, requires_grad=True) for _ in "xy"]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_gradients_in_every_float_type_and_through_out(name, dtype):
    def gradients(kinds, target, build, operation):
        torch.manual_seed(1)
        x, y, weight = (torch.randint(-3, 4, (3, 2)).to(dtype).requires_grad_() for _ in range(3))
        a = build([2, 1, 2], x, (3, 2)) if kinds[0] else x.clone()
        b = build([0, 2, 0], y, (3, 2)) if kinds[1] else y.clone()
        first = operation(b, b, None).to_dense()  # so `b` has several gradients to sum
        result = operation(a, b, {None: None, "a": a, "new": torch.ones(3, 2, dtype=dtype)}[target])
        return torch.autograd.grad(((result.to_dense() + first) * weight).sum(), (x, y))

    for kinds, target, build in itertools.product(PAIRS, [None, "a", "new"], [row_sparse, coo]):
        if target == "a" and kinds[0] and (build is coo or (name != "multiply" and not kinds[1])):
            continue  # PyTorch's constructor needs its result unchanged; a dense sum needs a dense `out`
        expected = gradients(kinds, None, scattered, lambda a, b, _: OPERATIONS[name](a, b))
        actual = gradients(kinds, target, build, getattr(sparse, name))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_float16_gradients_of_many_uses_and_passes_add_up():
    leaf = row_sparse([1], torch.ones(1, 3).half(), (4, 3)).requires_grad_()
    for _ in range(2):
        sparse.add(sparse.add(leaf, leaf), leaf).values().sum().backward()
    assert leaf.grad.to_dense().sum(1).tolist() == [0, 18, 0, 0]


def test_float16_gradients_pass_through_pytorchs_cast():
    leaf = row_sparse([1], torch.ones(1, 3), (4, 3)).requires_grad_()
    sparse.multiply(leaf.half(), leaf.half()).values().sum().backward()
    assert leaf.grad.to_dense().sum(1).tolist() == [0, 6, 0, 0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradients_reach_a_dense_tensor_that_was_made_sparse(dtype):
    dense = torch.tensor([[0.0, 0], [1, 2]], dtype=dtype, requires_grad=True)
    rows = dense.to_sparse(1)
    sparse.multiply(rows, rows).values().sum().backward()
    assert dense.grad.tolist() == [[0, 0], [2, 4]]


def test_a_sparse_leaf_gets_a_gradient_on_its_own_rows():
    leaf = row_sparse([1], torch.ones(1, 3), SHAPE).requires_grad_()
    sparse.subtract(make([0, 1], True)[0], leaf).values().sum().backward()
    assert rows_of(leaf.grad.coalesce()) == [1] and leaf.grad.coalesce().values().eq(-1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": np.ones(SHAPE)}, TypeError, "a must be a PyTorch tensor"),
        ({"a": torch.ones(SHAPE).bool()}, TypeError, "a must have a dtype"),
        ({"b": torch.ones(3)}, ValueError, r"b has shape \(3,\), expected \(6, 3\)"),
        ({"b": torch.ones(SHAPE).half()}, TypeError, "b has dtype torch.float16"),
        ({"b": torch.ones(SHAPE, device="meta")}, ValueError, "b is on device meta"),
        ({"b": torch.ones(SHAPE).to_sparse()}, ValueError, "b has 2 sparse dimensions"),
        ({"b": coo([1, 6], torch.ones(2, 3))}, ValueError, "indices of b must lie"),
        ({"b": coo([-1], torch.ones(1, 3))}, ValueError, "indices of b must lie"),
        ({"out": torch.ones(3, 6)}, ValueError, "out has shape"),
        ({"out": torch.ones(SHAPE).double()}, TypeError, "out has dtype"),
        ({"out": torch.ones(3).expand(SHAPE)}, ValueError, "out is expanded"),
        ({"out": torch.ones(SHAPE, requires_grad=True)}, RuntimeError, "leaf Variable"),
    ],
)
def test_arithmetic_refuses_and_writes_nothing(change, error, message):
    for name in OPERATIONS:
        arguments = {"a": torch.ones(SHAPE), "b": make([1], True)[0], "out": torch.ones(SHAPE), **change}
        with pytest.raises(error, match=message):
            getattr(sparse, name)(**arguments)
        assert arguments["out"].eq(1).all()
