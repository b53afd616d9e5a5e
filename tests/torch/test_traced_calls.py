"""A traced program calls the operators without the public functions' checks."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from subpixel.catalog import OPERATORS

NAMES = [name for name, operator in OPERATORS.items() if len(operator.samples[0].arrays) > 1]


@pytest.mark.parametrize("name", NAMES)
def test_arrays_that_do_not_fit_are_refused(name):
    case = OPERATORS[name].samples[0].to("torch", "float32")
    names, arrays = zip(*case.arrays.items(), strict=True)
    program = make_fx(lambda *given: case.run(**dict(zip(names, given, strict=True))))(*arrays)
    torch.testing.assert_close(program(*arrays), case.run(), rtol=0, atol=0)
    axis = 0 if name in ("conv_transpose2d", "correlate") else -1
    short = arrays[1].narrow(axis, 0, arrays[1].shape[axis] - 1)
    with pytest.raises(ValueError, match=f"{name} cannot take arrays of shapes"):
        program(arrays[0], short, *arrays[2:])
