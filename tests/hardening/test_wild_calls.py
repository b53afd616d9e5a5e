"""The kernels check no bounds, so they meet wild calls with every buffer between guard pages."""

import collections

import numpy as np
import pytest
from support import guards, wild
from support.cases import OPERATORS
from support.worker import Died


@pytest.mark.parametrize(("side", "access"), [("start", "read"), ("end", "read"), ("end", "write")])
def test_a_stray_access_is_fatal(side, access, fresh_worker):
    with pytest.raises(Died):
        fresh_worker(guards.stray, side, access)


def test_a_kernel_that_overruns_its_scratch_by_a_byte_is_caught(fresh_worker):
    with pytest.raises(Died):
        fresh_worker(wild.check_faulty, "overrun")


def test_a_kernel_that_leaves_an_element_unwritten_is_caught(worker):
    with pytest.raises(AssertionError, match="nan location mismatch"):
        worker(wild.check_faulty, "unwritten")


def test_fenced_memory_starts_as_nan_and_keeps_strides():
    array = np.arange(24.0).reshape(2, 3, 4)[::-1, :, ::2].T
    fence = guards.Fence("end")
    assert np.isnan(fence.empty_like(array)).all()
    copy = fence.read_only_copy(array)
    assert copy.strides == array.strides and (copy == array).all()


def test_terms_of_a_second_derivative_that_cancel_or_overflow_in_float16(worker):
    for trial in wild.cancelling_terms(), wild.draw("deform_aggregate", 520):
        assert set(trial.dtypes.values()) == {"float16"}
        assert worker(wild.check_trial, trial)["backward"]


@pytest.mark.parametrize(
    "seeds",
    [range(wild.FEW), pytest.param(range(wild.FEW, 1000), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
@pytest.mark.parametrize("operator", OPERATORS)
def test_wild_calls_stay_in_bounds_and_match_the_reference(operator, seeds, worker):
    entries = sum((worker(wild.check, operator, seed) for seed in seeds), collections.Counter())
    assert min(entries["forward"], entries["backward"]) >= len(seeds)
