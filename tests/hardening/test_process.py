"""Memory that runs out, forks, threads and long runs."""

import pytest
from support import process
from support.cases import OPERATORS


@pytest.mark.parametrize("kind", process.KINDS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_result_too_large_for_memory_raises_and_the_process_lives(operator, kind, worker):
    worker(process.too_large, operator, kind)


@pytest.mark.parametrize("threads", [None, 2])
def test_a_forked_data_loader_worker_after_the_parent_made_calls(threads, worker):
    worker(process.forked_loader, threads)


def test_eight_threads_at_once_give_the_same_bits_as_one(worker):
    worker(process.eight_threads)


@pytest.mark.parametrize(("theirs", "ours"), [(1, 4), (3, None), (3, 1)])
def test_pytorchs_thread_count_is_unchanged(theirs, ours, worker):
    assert worker(process.thread_counts, theirs, ours) == theirs


@pytest.mark.parametrize(
    "operators",
    [
        pytest.param(OPERATORS, id="mixed"),
        *(pytest.param([op], id=op, marks=pytest.mark.slow) for op in OPERATORS),
    ],
)
def test_ten_thousand_calls_leak_nothing(operators, worker):
    grown = worker(process.growth, operators, 10_000)
    # An object or 200 bytes lost by each call of one operator would exceed these bounds.
    assert grown["bytes"] < 256 << 10 and grown["objects"] < 500, grown
    assert grown["arrays in cycles"] == 0 and grown["threads"] <= 0 and grown["files"] <= 0, grown
