import pytest
from support.cases import OPERATORS
from support.scaling import peak_bytes, training_step


@pytest.mark.parametrize("operator", OPERATORS)
def test_memory_grows_no_faster_than_the_work(operator):
    usual, tenfold = (peak_bytes(training_step(operator, factor, side=40)) for factor in (1, 10))
    assert usual < tenfold <= 10.5 * usual
