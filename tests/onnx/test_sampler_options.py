"""The sampler's labels, fills, antialiasing and unfiltered splines through both exporters."""

import functools

import pytest
import torch
from support.exporting import MOSTLY_TORCHSCRIPT, export
from support.onnx_graphs import in_onnxruntime

import subpixel as sp

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

LISTED = [[2.5, 0.25, -1.0], [-0.25, 1.25, 0.5]]
warp = functools.partial(sp.warp, size=(4, 5))
CALLS = {
    "fills": lambda x, flow, m: warp(x, flow, fill=(1, 2, 3)),
    "fills for the nearest": lambda x, flow, m: warp((9 * x).short(), flow, mode="nearest", fill=(1, -2, 3)),
    "flow and matrix": lambda x, flow, m: warp(x, flow, matrix=m, border="mirror"),
    "flow and a listed matrix": lambda x, flow, m: warp(x, flow, matrix=LISTED),
    "control grid": lambda x, flow, m: warp(x, flow, mode="spline2", prefilter=False, fill=1),
    "labels": lambda x, flow, m: warp((2 * x).char(), (2 * flow).round() / 2, mode="label", fill=1),
    "long labels": lambda x, flow, m: warp(
        x.long().to(torch.uint64), (2 * flow).round() / 2, mode="label"
    ).long(),
    "masks at points": lambda x, flow, m: sp.sample(
        x > 0, 2 + flow.movedim(1, -1), mode="label", border="wrap"
    ),
    "antialias": lambda x, flow, m: warp(x, flow, matrix=m, antialias=True, fill=0.5),
    "cubic antialias": lambda x, flow, m: warp(
        x, matrix=LISTED, antialias=True, mode="cubic", border="clamp"
    ),
    "one plane": lambda x, flow, m: warp(x[0, 0], matrix=m[0], data_format="HWC"),
}


def arguments(items, size, scale):
    matrix = torch.diag(torch.tensor([scale, 1.3, 1])) + torch.randn(items, 3, 3) * torch.tensor(
        [[0.2], [0.2], [0.01]]
    )
    return [torch.randn(items, 3, *size), torch.randn(items, 2, 4, 5), matrix]


@MOSTLY_TORCHSCRIPT
def test_the_graphs_give_the_operators_values(dynamo):
    draws = arguments(2, (9, 7), 2.0), arguments(3, (20, 6), 4.5), arguments(2, (6, 8), 0.5)
    calls = {
        name: call for name, call in CALLS.items() if dynamo or name != "long labels"
    }  # uint64 needs dynamo
    with sp.backend("reference"):
        runtime = in_onnxruntime(export(calls, draws[0], [(0, 2, 3), (0,), (0,)], dynamo=dynamo, opset=18))
        for inputs in draws:
            for (name, call), found in zip(calls.items(), runtime(*inputs), strict=True):
                torch.testing.assert_close(found, call(*inputs), msg=f"{name}: {{}}".format)
