"""Exported correlation and forward warping, on ONNX Runtime and at other sizes than the example's."""

import pytest
import torch
from support.exporting import MOSTLY_TORCHSCRIPT, export
from support.peers import require

import subpixel as sp
import subpixel.nn

PYRAMID = sp.nn.CorrelationPyramid(2, 1)
CALLS = {
    "shifts": lambda a, b, flow: sp.correlate(a, b, radius=(1, (2, 0)), dilation=(2, 1), groups=2),
    "centres": lambda a, b, flow: sp.correlate(a, b, flow + 2, radius=1, dilation=(1, 2)),
    "signal": lambda a, b, flow: sp.correlate(a[:, :, 0], b[:, :, 0], flow[:, :1, 0], radius=2),
    "volume": lambda a, b, flow: sp.correlate(a[:, None], b[:, None], radius=((1, 0), 0, 1)),
    "pyramid": lambda a, b, flow: PYRAMID(a, PYRAMID.build(b), flow),
    "sum": lambda a, b, flow: sp.forward_warp(a, flow),
    "mean": lambda a, b, flow: sp.forward_warp(a, flow, a[:, :1].exp(), reduce="mean"),
    "warped signal": lambda a, b, flow: sp.forward_warp(a[:, :, 0], flow[:, :1, 0], reduce="mean"),
}


def inputs(batch, height, width):
    generator = torch.Generator().manual_seed(batch)
    shapes = (batch, 4, height, width), (batch, 4, height + 1, width - 1), (batch, 2, height, width)
    a, b, flow = (torch.randn(shape, generator=generator) for shape in shapes)
    flow[0, 0, 1, :3] = torch.tensor([torch.nan, torch.inf, -1e30])
    return [a, b, flow]


@MOSTLY_TORCHSCRIPT
def test_exported_values(dynamo):
    model = export(CALLS, inputs(2, 5, 6), [(0, 2, 3)] * 3, dynamo=dynamo, opset=18 if dynamo else 16)
    session = require("onnxruntime").InferenceSession(model.SerializeToString())
    for arrays in inputs(2, 5, 6), inputs(3, 4, 9):
        feed = {given.name: array.numpy() for given, array in zip(session.get_inputs(), arrays, strict=True)}
        for (name, call), found in zip(CALLS.items(), session.run(None, feed), strict=True):
            torch.testing.assert_close({name: torch.tensor(found)}, {name: call(*arrays)}, equal_nan=True)


def test_an_opset_that_cannot_scatter_sums_is_refused():
    with pytest.raises(NotImplementedError, match="opset_version=16"):
        export({"sum": CALLS["sum"]}, inputs(1, 3, 4), dynamo=False, opset=15)
