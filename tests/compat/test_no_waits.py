"""What a model calls in every layer neither reads a GPU's tensors nor sends it a list."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from subpixel.compat.operators import attention
from subpixel.compat.targets import detectron2
from subpixel.ops.deform_attention import reference

SHAPES = torch.tensor([[2, 2], [1, 3], [2, 1]])


class NoTransfers(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "item", "new_tensor", "tensor", "cpu", "__bool__")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("starts", [[0, 4, 7], [5, 0, 3], [0, 0, 0]])
def test_levels_are_gathered_as_they_are_sliced(starts):
    value, starts = torch.randn(2, 9, 1, 2), torch.tensor(starts)
    with NoTransfers():
        found = attention.gathered(value, SHAPES, starts)
    torch.testing.assert_close(found, attention.packed(value, SHAPES, starts), rtol=0, atol=0)


@pytest.mark.parametrize("starts", [[-1, 4, 7], [0, 4, 8], [0, 4, 2**40]])
def test_levels_outside_the_value_give_nan_where_they_cannot_be_read(starts):
    value, shapes = attention.gathered(torch.randn(2, 9, 1, 2), SHAPES, torch.tensor(starts))
    samples = torch.rand(2, 3, 1, 3, 2, 2), torch.rand(2, 3, 1, 3, 2)
    assert reference.forward(value, *samples, shapes, None).isnan().all()


def test_attention_on_a_device_whose_values_cannot_be_read():
    with torch.device("meta"):
        value, locations, weights = (
            torch.ones(2, 9, 1, 2),
            torch.ones(2, 3, 1, 3, 2, 2),
            torch.ones(2, 3, 1, 6),
        )
        shapes, starts = SHAPES.to("meta"), torch.tensor([0, 4, 7])
    with NoTransfers():
        assert attention.ms_deform_attn_forward(value, shapes, starts, locations, weights, 1).shape == (
            2,
            3,
            2,
        )


def test_degrees_become_radians_on_the_device():
    boxes = torch.tensor([[1.0, 2, 3, 4, 180]])
    with NoTransfers():
        found = detectron2._in_radians("boxes", boxes, 5)
    torch.testing.assert_close(found, torch.tensor([[1, 2, 3, 4, torch.pi]]))
