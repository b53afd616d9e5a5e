"""Arrays past 2³¹ elements are right to their last element, forward and backward."""

import psutil
import pytest
from support import large
from support.cases import OPERATORS

CALLS = [
    pytest.param(operator, layout == "channels_last", id=f"{operator}-{layout}")
    for operator in OPERATORS
    for layout in (["contiguous"] if operator == "deform_attention" else ["contiguous", "channels_last"])
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(psutil.virtual_memory().total < 24e9, reason="needs a machine with 24 GB"),
]


@pytest.mark.parametrize(("operator", "channels_last"), CALLS)
def test_a_batch_past_2_to_the_31(operator, channels_last, fresh_worker):
    assert min(fresh_worker(large.many_images, operator, channels_last)) > 2**31


@pytest.mark.parametrize(("operator", "channels_last"), CALLS)
def test_one_image_past_2_to_the_31(operator, channels_last, fresh_worker):
    assert fresh_worker(large.one_image, operator, channels_last)[0] > 2**31
