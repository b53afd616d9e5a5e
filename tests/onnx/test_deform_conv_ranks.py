"""Deformable convolution of signals and volumes, to ONNX and from it."""

import numpy as np
import onnx
import pytest
import torch
from support.convolutions import by_grid_sample, convolution
from support.onnx_graphs import DYNAMO, make_model, run_onnxruntime

import subpixel as sp
from subpixel.ops.deform_conv import FUNCTIONS


class Calls(torch.nn.Module):
    def forward(self, input, offset, mask, weight, bias):
        rank = input.ndim - 2
        function, last = FUNCTIONS[rank], [x.movedim(1, -1) for x in (input, offset, mask)]
        uneven = {"stride": (2, 1, 1)[:rank], "padding": (0, 4, 0, 0, 1, 1)[: 2 * rank]}
        uneven["dilation"] = (2, 1, 2)[:rank]
        return (
            function(input, offset, weight, bias, padding="same", mask=mask),
            function(*last[:2], weight, None, 1, "same", 1, last[2], convention="mxnet", data_format="NHWC"),
            function(input, offset, weight, padding="same", convention="mxnet"),
            function(input, offset[:, :, ::2], weight, **uneven),
        )


def inputs(size, batch):
    _, arrays = convolution(size, (3, 1, 2)[: len(size)], 6, 4, 2, 3, batch, padding="same")
    arrays[1][0, 0, 0], arrays[1][0, 1, 1] = 1e30, -torch.inf
    return tuple(array.float() for array in arrays)


@DYNAMO
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("rank", "node"), [(1, "DeformConv"), (3, "Gather")])
def test_exports_run_at_other_sizes(rank, node):
    free = dict.fromkeys((0, *range(2, rank + 2)), torch.export.Dim.DYNAMIC)
    model = torch.onnx.export(
        Calls().eval(), inputs((7, 4, 5)[:rank], 2), dynamic_shapes=[free] * 3 + [None] * 2, verbose=False
    ).model_proto
    onnx.checker.check_model(model, full_check=True)
    assert node in [each.op_type for each in model.graph.node]
    others = inputs((10, 1, 3)[:rank], 3)
    expected = Calls()(*others)
    for results in run_onnxruntime(model, *others), sp.onnx.load(model)(*others):
        torch.testing.assert_close(tuple(results), expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("rank", [1, 3])
def test_the_importer_takes_any_rank(rank, kernel_calls):
    _, arrays = convolution((6, 4, 5)[:rank], (2,) * rank, 6, 4, 2, 3, stride=2)
    input, offset, mask, weight, bias = (array.float() for array in arrays)
    pads = [1] + [0] * (2 * rank - 1)  # in front of the first axis, which leaves its result as long
    node = onnx.helper.make_node(
        "DeformConv", list("xwobm"), ["y"], group=2, offset_group=3, strides=[2] * rank, pads=pads
    )
    constants = dict(zip("wobm", map(np.asarray, (weight, offset, bias, mask)), strict=True))
    actual = sp.onnx.load(make_model([node], {"x": input.numpy()}, **constants))(input)
    torch.testing.assert_close(actual, by_grid_sample(input, offset, weight, bias, 2, pads, mask=mask))
    assert kernel_calls[f"cpu.deform_conv{rank}d.forward"]
