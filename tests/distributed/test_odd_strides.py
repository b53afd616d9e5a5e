"""No result depends on how a tensor lies in memory, and every tensor that a user gets can be resized."""

import operator
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from subpixel import sparse
from subpixel.distributed import KVStore
from subpixel.distributed.entry import GRID_WIDTH, checksum

SHAPES = st.lists(st.sampled_from([1, 1, 2, 3]), min_size=1, max_size=3).map(tuple)
DTYPES = st.sampled_from([torch.float16, torch.float32, torch.float64])
OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


def scrambled(draw, tensor):
    """A copy with its axes in any order, gaps, an offset, and any stride on an axis of size 1."""
    strides, step = [0] * tensor.ndim, 1
    for axis in draw(st.permutations(range(tensor.ndim))):
        if tensor.shape[axis] == 1:
            strides[axis] = draw(st.sampled_from([1, 0, 2, 7]))
        else:
            strides[axis] = step * draw(st.sampled_from([1, 1, 2]))
            step = strides[axis] * max(tensor.shape[axis], 1)
    offset = draw(st.integers(0, 1))
    return tensor.new_full((offset + step,), 99).as_strided(tensor.shape, strides, offset).copy_(tensor)


def numbers(draw, shape, dtype, most=4):
    """Small positive integers, whose sums and products are exact; perhaps expanded along some axes."""
    held = [min(size, 1) if draw(st.integers(0, 4)) == 4 else size for size in shape]
    values = torch.randint(
        1, most + 1, held, generator=torch.Generator().manual_seed(draw(st.integers(0, 99)))
    )
    return scrambled(draw, values.to(dtype)).expand(shape)


def rows(draw, shape, dtype):
    """Ids and values, and the dense tensor that they stand for."""
    ids = scrambled(draw, torch.tensor(draw(st.lists(st.integers(0, shape[0] - 1), max_size=3))).long())
    values, dense = numbers(draw, (len(ids), *shape[1:]), dtype), torch.zeros(shape, dtype=dtype)
    for row, value in zip(ids.tolist(), values, strict=True):
        dense[row] += value
    return ids, values, dense


def operand(draw, shape, dtype, is_sparse=None):
    """A dense or row-sparse tensor, and its dense equivalent."""
    if not (draw(st.booleans()) if is_sparse is None else is_sparse):
        dense = numbers(draw, shape, dtype)
        return dense, dense.clone()
    ids, values, dense = rows(draw, shape, dtype)
    return torch.sparse_coo_tensor(scrambled(draw, ids[None]), values, shape, check_invariants=False), dense


def destination(draw, shape, dtype, may_be_sparse):
    kind = draw(st.sampled_from(["none", "dense", "sparse"][: 2 + may_be_sparse]))
    if kind == "dense":
        return scrambled(draw, torch.ones(shape, dtype=dtype))
    return operand(draw, shape, dtype, True)[0] if kind == "sparse" else None


def assert_resizable(*tensors):
    for tensor in tensors:
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            assert part.untyped_storage().resizable()


def assert_equal(result, expected):
    """Strides come first: with the wrong ones, PyTorch's `to_dense` writes out of bounds."""
    if result.is_sparse and result._nnz():
        assert result._values().stride() == torch.empty(result._values().shape).stride()
    assert torch.equal(result.to_dense(), expected)
    assert_resizable(result)


def test_one_row_that_was_a_column():
    result = sparse.row_sparse([0], torch.arange(8.0).view(4, 2)[:, :1].T, (2, 4))
    assert result.to_dense().tolist() == [[0, 2, 4, 6], [0, 0, 0, 0]]


@settings(max_examples=80)
@given(st.data(), SHAPES, DTYPES)
def test_construction_and_its_gradient(data, shape, dtype):
    ids, values, dense = rows(data.draw, shape, dtype)
    assert_equal(sparse.row_sparse(ids, values, shape), dense)
    assert_resizable(ids, values)
    incoming, dense_incoming = operand(data.draw, shape, dtype)
    (gradient,) = torch.autograd.grad(
        sparse.row_sparse(ids, values.requires_grad_(), shape), values, incoming
    )
    assert_equal(gradient, dense_incoming[ids])
    assert_equal(sparse.row_sparse(ids.numpy()[::-1], values.detach().numpy()[::-1], shape), dense)


def test_an_incoming_gradient_with_two_sparse_dimensions():
    values, shape = torch.ones(1, 2, 3, requires_grad=True), (2, 2, 3)
    row = torch.tensor([1.0, 2, 3]).as_strided((1, 3), (1, 1))
    incoming = torch.sparse_coo_tensor([[1], [0]], row, shape, check_invariants=False)
    (gradient,) = torch.autograd.grad(sparse.row_sparse([1], values, shape), values, incoming)
    assert gradient.tolist() == [[[1, 2, 3], [0, 0, 0]]]


@settings(max_examples=150)
@given(st.data(), SHAPES, DTYPES, st.sampled_from(list(OPERATIONS)))
def test_arithmetic_and_its_gradients(data, shape, dtype, name):
    (a, dense_a), (b, dense_b) = (operand(data.draw, shape, dtype) for _ in range(2))
    is_sparse = (any if name == "multiply" else all)([a.is_sparse, b.is_sparse])
    out = destination(data.draw, shape, dtype, is_sparse)
    leaves, dense_leaves = ([x.requires_grad_() for x in pair] for pair in ((a, b), (dense_a, dense_b)))
    result, expected = getattr(sparse, name)(a, b, out), OPERATIONS[name](dense_a, dense_b)
    assert_equal(result.detach(), expected)

    incoming, dense_incoming = operand(data.draw, shape, dtype, None if result.is_sparse else False)
    found = torch.autograd.grad(result, leaves, incoming)
    wanted = torch.autograd.grad(expected, dense_leaves, dense_incoming)
    for dense, gradient, truth in zip(dense_leaves, found, wanted, strict=True):
        assert_equal(gradient, truth * (dense != 0))  # only stored rows have a gradient
    assert_resizable(a, b)


@settings(max_examples=80)
@given(st.data(), SHAPES, DTYPES, st.sampled_from([None, {}, {"fused": True}, {"foreach": True}]))
def test_the_store(data, shape, dtype, options):
    (value, expected), store = operand(data.draw, shape, dtype), KVStore()
    if options is not None:
        store.set_optimizer(partial(torch.optim.SGD, lr=2, **options))
    store.init("w", value)
    if data.draw(st.booleans()):
        state = store.state_dict()
        state["w"]["value"], store = scrambled(data.draw, state["w"]["value"]), KVStore()
        if options is not None:
            store.set_optimizer(partial(torch.optim.SGD, lr=2, **options))
        store.load_state_dict(state)
        assert_resizable(state["w"]["value"])
    pushes, dense = zip(
        *(operand(data.draw, shape, dtype) for _ in range(data.draw(st.integers(1, 2)))), strict=True
    )
    store.push("w", pushes)
    expected = sum(dense) if options is None else expected - 2 * sum(dense)
    assert_equal(store.pull("w", destination(data.draw, shape, dtype, False)), expected)
    assert_equal(store.state_dict()["w"]["value"].to(dtype), expected)

    ids = rows(data.draw, shape, dtype)[0]
    pulled = store.row_sparse_pull("w", ids, destination(data.draw, shape, dtype, True))
    assert_equal(pulled, torch.zeros_like(expected).index_put_((ids,), expected[ids]))
    assert_resizable(value, ids, *pushes)


@settings(max_examples=40)
@given(st.data(), SHAPES | st.just((1, 5 * GRID_WIDTH)), DTYPES)
def test_a_checksum_depends_on_the_values_alone(data, shape, dtype):
    tensor, plain = operand(data.draw, shape, dtype)
    if tensor.is_sparse:
        parts = (
            x.clone(memory_format=torch.contiguous_format) for x in (tensor._indices(), tensor._values())
        )
        plain = torch.sparse_coo_tensor(*parts, shape, check_invariants=False)
    assert checksum(tensor) == checksum(plain)
    assert_resizable(tensor, plain)


def pull_rows(row_ids):
    store = KVStore()
    store.init("w", torch.tensor([5, 6, 7]))
    return store.row_sparse_pull("w", row_ids)


@pytest.mark.parametrize("form", [lambda x: x, list], ids=["array", "list"])
@pytest.mark.parametrize(
    ("name", "call", "array", "expected"),
    [
        ("indices", lambda x: sparse.row_sparse(x, [5, 7], (3,)), [0, 2], [5, 0, 7]),
        ("values", lambda x: sparse.row_sparse([1, 0], x, (2, 1)), [[0], [2]], [[2], [0]]),
        ("row_ids", pull_rows, [0, 2], [5, 0, 7]),
    ],
)
def test_masked_elements_are_never_used(name, call, array, expected, form):
    assert call(form(np.ma.masked_equal(array, 1))).to_dense().tolist() == expected
    with pytest.raises(TypeError, match=rf"^{name} has masked elements.*np.ma.filled"):
        call(form(np.ma.masked_equal(array, 2)))
