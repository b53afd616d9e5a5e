"""The sampler through both exporters, against ONNX Runtime; and GridSample through the importer."""

import collections
import itertools
import math

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.exporting import MOSTLY_TORCHSCRIPT, Calls, export
from support.onnx_graphs import in_onnxruntime, make_model, normal

import subpixel as sp

BORDERS = ("constant", "clamp", "mirror", "reflect", "wrap")
PADDINGS = ("zeros", "border", "reflection")
EXPORTERS = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _no_compiling():
    """The graphs are the same on every backend, and the reference compiles no kernel for each mode."""
    with sp.backend("reference"):
        yield


def assert_same_values(model, calls, *draws, tolerance=1e-4):
    runtime = in_onnxruntime(model)
    for inputs in draws:
        for (name, call), got in zip(calls.items(), runtime(*inputs), strict=True):
            label = f"{name} at {tuple(inputs[0].shape)}"
            torch.testing.assert_close(
                got,
                call(*inputs),
                rtol=tolerance * got.is_floating_point(),
                atol=tolerance * got.is_floating_point(),
                equal_nan=True,
                msg=f"{label}: {{}}".format,
            )


def image_and_grid(items, size, places):
    return [torch.randn(items[0], 2, *size), 3 * torch.randn(items[1], *places, len(size)).tanh()]


@MOSTLY_TORCHSCRIPT
@pytest.mark.parametrize(("rank", "opset"), [(1, 18), (2, 18), (2, 20), (3, 20)])
def test_grid_sample_is_one_node(dynamo, rank, opset):
    modes = ("nearest", "bilinear", "bicubic")[: 2 if rank == 3 else 3]  # ONNX Runtime has no cubic volumes
    calls = {
        options: lambda x, grid, options=options: sp.grid_sample(x, grid, *options)
        for options in itertools.product(modes, PADDINGS, (False, True))
    }
    draws = [
        image_and_grid(items, size[:rank], places[:rank])
        for items, size, places in [
            ((2, 2), (5, 6, 7), (9, 4, 3)),
            ((3, 3), (8, 2, 3), (30, 1, 2)),
            ((1, 1), (1, 4, 1), (7, 2, 2)),
        ]
    ]
    model = export(calls, draws[0], [(0, *range(2, rank + 2)), range(rank + 1)], dynamo=dynamo, opset=opset)
    assert collections.Counter(node.op_type for node in model.graph.node)["GridSample"] == len(calls)
    assert_same_values(model, calls, *draws)


@pytest.mark.parametrize(("dynamo", "opset"), [(True, 18), (True, 22), (False, 16)])
def test_a_plain_grid_sample_needs_no_other_node(dynamo, opset):
    calls, inputs = {"plain": sp.grid_sample}, image_and_grid((2, 2), (5, 6), (3, 4))
    model = export(calls, inputs, [(0, 2, 3), (0, 1, 2)], dynamo=dynamo, opset=opset)
    assert [node.op_type for node in model.graph.node] == ["GridSample"]
    assert_same_values(model, calls, inputs)


def image_and_points(items, size, places):
    """Half of the positions are whole numbers or ties, and a few are wild."""
    points = 7 * torch.randn(items[1], *places, len(size))
    points = torch.where(torch.rand(points.shape) < 0.5, (2 * points).round() / 2, points)
    points.view(-1)[:7] = torch.tensor([math.nan, 1e30, 1e6 + 0.5, -math.inf, 0.49999997, 3e9, -3e9])
    return [torch.randn(items[0], 2, *size), points]


@MOSTLY_TORCHSCRIPT
@pytest.mark.parametrize(("rank", "opset"), [(1, 12), (2, 18), (3, 20)])
def test_sample_in_every_mode_and_border(dynamo, rank, opset):
    borders = [*[{"border": border} for border in BORDERS], {"fill": -2.5}]
    every = [
        {"mode": mode, **border}
        for mode in ("nearest", "linear", "cubic")[: 2 + (rank < 3)]
        for border in borders
    ]
    calls = {
        str(options): lambda x, points, options=options: sp.sample(x, points, **options)
        for options in [*every, {"mode": "nearest", "fill": math.nan}]
    }
    draws = [
        image_and_points(items, size[:rank], places)
        for items, size, places in [
            ((2, 2), (5, 6, 7), (9, 4, 3)),
            ((3, 3), (12, 2, 3), (30, 1, 2)),
            ((1, 1), (1, 4, 1), (7, 2, 2)),
        ]
    ]
    dynamic = [(0, *range(2, rank + 2)), range(4)]
    model = export(calls, draws[0], dynamic, dynamo=dynamo, opset=max(opset, 18 * dynamo))
    assert_same_values(model, calls, *draws)


@pytest.mark.parametrize(
    ("dynamo", "rank"),
    [
        (True, 2),
        *[(False, n) for n in (1, 2, 3)],
        *[pytest.param(True, n, marks=pytest.mark.slow) for n in (1, 3)],
    ],
)
def test_warp(dynamo, rank):
    def draw(items, *size):
        matrix = torch.eye(rank + 1) + 0.3 * torch.randn(items, rank + 1, rank + 1)
        matrix[:, rank] = torch.tensor([*[0.03] * rank, 1])
        flow = (4 * torch.randn(items, rank, *size[:rank])).round() / 2
        return [torch.randn(items, 2, *size[:rank]), flow, matrix]

    last, listed = (0, *range(2, rank + 2), 1), (0.7 * np.eye(rank, rank + 1) + 0.1).tolist()
    calls = {
        "flow": lambda x, flow, m: sp.warp(x, flow, border="mirror"),
        "ties": lambda x, flow, m: sp.warp(x, flow, mode="nearest", border="wrap"),
        "shared image": lambda x, flow, m: sp.warp(x[:1], flow, fill=1),
        "shared flow": lambda x, flow, m: sp.warp(
            x.permute(last), flow[:1].permute(last), data_format="NHWC"
        ),
        "affine": lambda x, flow, m: sp.warp(x, matrix=m[:, :rank], size=[2 * n for n in x.shape[2:]]),
        "projective": lambda x, flow, m: sp.warp(x, matrix=m[0], size=4, border="clamp"),
        "listed": lambda x, flow, m: sp.warp(x, matrix=listed, mode="nearest", border="reflect"),
    }
    axes = (0, *range(2, rank + 2))
    model = export(calls, draw(2, 5, 6, 7), [axes, axes, (0,)], dynamo=dynamo, opset=20)
    assert_same_values(model, calls, draw(2, 5, 6, 7), draw(3, 11, 1, 4), draw(1, 2, 3, 2))


@MOSTLY_TORCHSCRIPT
def test_dtypes_and_a_shared_batch(dynamo):
    def whole(dtype, fill):
        return lambda x, p: sp.sample((50 * x).abs().to(dtype), p, mode="nearest", fill=fill)

    calls = {
        "float16": lambda x, p: sp.sample(x.half(), p, mode="nearest"),
        "float64": lambda x, p: sp.sample(x.double(), p, mode="cubic", border="wrap"),
        "float64 positions": lambda x, p: sp.sample(x, p.double()),
        "uint8": whole(torch.uint8, 300),
        "int32": whole(torch.int32, -2.5),
        "int64": lambda x, p: sp.sample((50 * x).long() + 2**60, p, mode="nearest", fill=-3),
        "int64 image": lambda x, p: sp.grid_sample((50 * x).long() + 2**60, p[:, None, 3:] / 9.1, "nearest"),
        "whole positions": lambda x, p: sp.sample(x, p[:, 5:].long(), border="wrap"),
        "bool": lambda x, p: sp.sample(x > 0, p, mode="nearest", fill=True),
        "one position": lambda x, p: sp.sample(x, p[:, -1]),
        "float16 image": lambda x, p: sp.grid_sample(x.half(), p[:, None, 3:] / 9.1, "nearest"),
        "integer image": lambda x, p: sp.grid_sample((50 * x).short(), p[:, None, 3:] / 9.1, "nearest"),
    }
    inputs = image_and_points((2, 1), (5, 6), (40,))
    model = export(calls, inputs, [(0,), ()], dynamo=dynamo, opset=20)
    assert_same_values(model, calls, inputs, image_and_points((3, 1), (5, 6), (40,)))


@MOSTLY_TORCHSCRIPT
def test_positions_at_the_limits_of_float32(dynamo):
    calls = {
        "far": lambda x, flow: sp.warp(x, flow),
        "far by a matrix": lambda x, flow: sp.warp(x, matrix=[[1, 0.1]], mode="cubic", border="wrap"),
        "near the start": lambda x, flow: sp.sample(x, flow[:, 0, :1, None]),
        "almost a tie": lambda x, flow: sp.warp(x[..., :9], 0 * flow[..., :9] + 0.49999997, mode="nearest"),
        "0/0": lambda x, flow: sp.warp(x[..., :4], matrix=[[1, -2], [-0.5, 1]], fill=7),
    }
    inputs = [torch.arange(200_000.0)[None, None] % 2, torch.full((1, 1, 200_000), 0.1)]
    model = export(calls, [x[..., :20].clone() for x in inputs], [(2,), (2,)], dynamo=dynamo, opset=20)
    assert_same_values(model, calls, inputs, tolerance=1e-6)


def test_cubic_volumes_run_and_come_back():
    calls = {
        border: lambda x, p, border=border: sp.sample(x, p, mode="cubic", border=border) for border in BORDERS
    }
    inputs = image_and_points((1, 1), (3, 2, 4), (12,))
    model = export(calls, inputs, dynamo=False, opset=20)
    for results in in_onnxruntime(model)(*inputs), sp.onnx.load(model)(*inputs):
        for got, want in zip(results, Calls(calls)(inputs), strict=True):
            np.testing.assert_allclose(torch.as_tensor(got).detach(), want, atol=1e-4)


@EXPORTERS
@pytest.mark.parametrize(
    ("call", "opset", "complaint"),
    [
        (lambda x, p: sp.sample(x, p, mode="spline3"), 20, "mode='spline3'"),
        (lambda x, p: sp.sample(x, p, fill=math.inf), 20, "fill=inf"),
        (lambda x, p: sp.sample(x.to(torch.uint8), p), 20, "mode='linear' on an input of uint8"),
        (lambda x, p: sp.splat(x, p, 4), 20, "splat"),
        (lambda x, p: sp.ndimage.shift(x, (0, 0, 1, 1), order=1), 20, "subpixel.ndimage"),
        (lambda x, p: sp.grid_sample(x[None], torch.zeros(1, 1, 1, 1, 3)), 18, "opset_version=20"),
    ],
)
def test_the_rest_is_refused_by_name(dynamo, call, opset, complaint):
    with pytest.raises(Exception, match=f"subpixel cannot export .*{complaint}"):
        export({"": call}, image_and_grid((1, 1), (3, 3), (3, 3)), dynamo=dynamo, opset=opset)


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_the_importer_has_every_rank_and_mode(rank, mode):
    x, grid = normal(2, 2, *(3, 4, 2, 3, 2)[:rank]), normal(2, 3, *[1] * (rank - 1), rank) * 0.8
    for padding, aligned in zip(PADDINGS, (0, 1, rank % 2), strict=True):
        # The reference clamps a cubic sample's position, where ONNX Runtime and PyTorch clamp its taps.
        inputs = {"x": x, "grid": grid.clip(-1, 1) if (mode, padding) == ("cubic", "border") else grid}
        node = helper.make_node(
            "GridSample", inputs, ["y"], mode=mode, padding_mode=padding, align_corners=aligned
        )
        model = make_model([node], inputs, opset=20)
        got = sp.onnx.load(model)(*map(torch.from_numpy, inputs.values()))
        np.testing.assert_allclose(got, ReferenceEvaluator(model).run(None, inputs)[0], atol=1e-5)


def test_the_importer_runs_our_kernels(kernel_calls):
    inputs = {"x": normal(2, 3, 5, 6), "grid": normal(2, 4, 3, 2)}
    model = make_model([helper.make_node("GridSample", inputs, ["y"])], inputs)
    tensors = [torch.from_numpy(x).requires_grad_() for x in inputs.values()]
    with sp.backend("cpu"):
        result = sp.onnx.load(model)(*tensors)
        grads = torch.autograd.grad(result.sum(), tensors)
    expected = torch.nn.functional.grid_sample(*tensors, align_corners=False)
    torch.testing.assert_close([result, *grads], [expected, *torch.autograd.grad(expected.sum(), tensors)])
    assert kernel_calls["cpu.grid_sample.forward"] and kernel_calls["cpu.grid_sample.backward"]
