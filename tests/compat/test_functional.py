"""``patch(functional=True)`` against the same program without it."""

import inspect
import io
import pickle
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.modules import patched, with_gradients
from support.peers import require
from torch.nn.functional import grid_sample, interpolate
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import subpixel as sp
from subpixel.compat.targets import torch_functional
from subpixel.ops.resize import host


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Upsample(scale_factor=2.0, mode="bilinear")

    def forward(self, x, grid):
        return grid_sample(self.up(x), grid, align_corners=False) + interpolate(x, [3, 3])


@pytest.fixture(autouse=True)
def every_size(monkeypatch):
    """PyTorch would keep calls as small as most of these."""
    monkeypatch.setattr(torch_functional, "_gains", lambda *_: True)


@pytest.fixture
def inputs():
    return torch.randn(2, 3, 4, 5).requires_grad_(), torch.randn(2, 3, 3, 2).requires_grad_()


def outcome(call):
    """The results and their strides, or the error; and the warnings, with the place that they name."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            results = call()
            results = list(results) if isinstance(results, (list, tuple)) else [results]
            facts = [
                (type(x), [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1]) for x in results
            ]
        except Exception as error:
            results, facts = [], (type(error), str(error))
    return results, (facts, [(str(w.message), w.category, w.filename, w.lineno) for w in caught])


def assert_as_before(call, **tolerances):
    expected, facts = outcome(call)
    with patched(functional=True):
        found, found_facts = outcome(call)
    assert found_facts == facts
    assert_close(found, expected, equal_nan=True, **tolerances)
    return expected


@pytest.mark.parametrize("kind", [torch.Tensor, type("Subclass", (torch.Tensor,), {})])
def test_pytorch_keeps_the_calls_in_which_it_is_as_quick(kind, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    small, large = (torch.randn(1, 8, n, n).as_subclass(kind) for n in (16, 192))
    grid, last = torch.rand(1, 192, 192, 2), large.contiguous(memory_format=torch.channels_last)
    for call, is_taken in (
        (lambda: interpolate(small, scale_factor=2, mode="bilinear"), False),
        (lambda: interpolate(large, scale_factor=2, mode="bilinear"), True),
        (lambda: interpolate(large, (384, 384)), True),
        (lambda: interpolate(last, (384, 384)), False),
        (lambda: interpolate(large.repeat(1, 16, 1, 1), (96, 96)), False),
        (lambda: interpolate(large, 5, mode="area"), True),
        (lambda: grid_sample(large, grid[:, :9], align_corners=True), False),
        (lambda: grid_sample(large, grid, align_corners=True), True),
        (lambda: grid_sample(large, grid, "nearest", align_corners=True), False),
    ):
        assert_as_before(call, rtol=1e-4, atol=1e-4)
        report = sp.patch_report()
        assert sum(row.calls for row in report.replaced) == is_taken
        assert sum(row.calls for row in report.left if "as quickly" in row.why) == (not is_taken)
    assert_as_before(lambda: interpolate(small, "large"))
    with sp.backend("cpu"):
        assert_as_before(lambda: interpolate(small, 32))
    assert sum(row.calls for row in sp.patch_report().replaced) == 1


def test_it_is_off_by_default_and_follows_the_latest_patch(inputs, kernel_calls):
    def ran():
        kernel_calls.clear()
        Model()(*inputs).sum().backward()
        return kernel_calls.total()

    def seen():
        return [
            (inspect.signature(f), inspect.getsource(f), pickle.dumps(f)) for f in (grid_sample, interpolate)
        ]

    before, code = seen(), interpolate.__code__
    with patched():
        assert not ran()
        for _ in range(2):
            sp.patch(functional=True)
            assert ran() == 6 and seen() == before
        sp.patch()
        assert not ran() and interpolate.__code__ is code
        sp.patch(functional=True)
    assert not ran() and interpolate.__code__ is code
    with pytest.raises(TypeError, match="functional"):
        sp.patch(functional="yes")


def scrambled(dice, x):
    order = dice.choice([[*range(x.ndim)], [0, *range(2, x.ndim), 1], dice.sample(range(x.ndim), x.ndim)])
    x = x.permute(order).clone(memory_format=torch.contiguous_format)
    x = x.permute([order.index(axis) for axis in range(x.ndim)])
    return dice.choice([x, x, x, x[:, :1].expand(x.shape), torch.cat([x, x], -1)[..., ::2]])


def random_call(dice):
    rank, dtype = dice.choice([1, 2, 2, 2, 3]), dice.choice([torch.float32, torch.float64])
    size = [dice.randint(1, 9) for _ in range(rank)]
    arrays = [torch.randn(2, dice.choice([1, 3, 5]), *size, dtype=dtype)]
    if dice.random() < 0.25:
        arrays.append(torch.randn(2, *size[::-1], rank, dtype=dtype))
        modes = (
            dice.choice(["bilinear", "nearest", "bicubic"]),
            dice.choice(["zeros", "border", "reflection"]),
        )
        function, options = grid_sample, (*modes, dice.choice([None, True, False]))
    else:
        linear = ["linear", dice.choice(["bilinear", "bicubic"]), "trilinear"][rank - 1]
        mode = dice.choice(["nearest", "nearest-exact", "area", linear, linear, linear])
        lengths = [dice.choice([n, 2 * n, dice.randint(1, 47)]) for n in size]
        target = dice.choice([(lengths, None), (None, dice.choice([0.5, 1.024, 1.5, 2, 2.05, 3]))])
        aligned = dice.choice([None, True]) if mode == linear else None
        function, options = (
            interpolate,
            (*target, mode, aligned, None, mode[0] == "b" and dice.random() < 0.3),
        )
    arrays, seed = [scrambled(dice, array).requires_grad_() for array in arrays], dice.random()

    def call():
        result = function(*arrays, *options)
        incoming = torch.arange(result.numel(), dtype=dtype).cos().view(result.shape)
        return [result, *torch.autograd.grad(result, arrays, scrambled(random.Random(seed), incoming))]

    return call


def test_random_calls_have_the_same_values_layouts_warnings_and_errors(kernel_calls):
    dice = random.Random(0)
    calls = [random_call(dice) for _ in range(300)]
    expected = [outcome(call) for call in calls]
    with patched(functional=True):
        for call, (results, facts) in zip(calls, expected, strict=True):
            found = outcome(call)
            assert found[1] == facts
            assert_close(found[0], results, rtol=1e-4, atol=2e-4)
    assert kernel_calls["cpu.resize.backward"] > 150 and kernel_calls["cpu.grid_sample.backward"] > 40


def test_nearest_picks_the_same_pixels_in_every_layout(kernel_calls):
    def call():
        results = []
        for n, m in [(2, 82), (6, 74), (14, 46), (26, 22), (20, 41), (13, 25), (4, 12)]:
            for rows, form in (
                (2, torch.channels_last),
                (130, torch.channels_last),
                (130, torch.contiguous_format),
            ):
                x = torch.arange(n * 1.0).repeat(1, 4, rows, 1).to(memory_format=form).requires_grad_()
                for mode in ("nearest", "nearest-exact"):
                    y = interpolate(x, (rows, m), mode=mode)
                    results += [y, *torch.autograd.grad(y, x, y.detach())]
        return results

    assert len(assert_as_before(call, rtol=0, atol=0)) == 84 and kernel_calls


class Tagged(torch.Tensor):
    seen = ()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen += (function,)
        return super().__torch_function__(function, types, args, kwargs)


def _quantised(x):
    return interpolate(torch.quantize_per_tensor(x, 0.1, 9, torch.quint8), 7, mode="bilinear").dequantize()


LEFT = {
    "uint8": lambda x, grid: interpolate((x * 50).byte(), 7, mode="bilinear"),
    "int64": lambda x, grid: interpolate(x.long(), 7),
    "integer image": lambda x, grid: grid_sample(x.int(), grid),
    "bfloat16": lambda x, grid: Model()(x.bfloat16(), grid.bfloat16()),
    "mixed types": lambda x, grid: grid_sample(x.double(), grid),
    "shared grid": lambda x, grid: grid_sample(x, grid[:1]),
    "three components": lambda x, grid: grid_sample(x, x[..., :3]),
    "NaN": lambda x, grid: grid_sample(x, grid.sqrt(), padding_mode="border"),
    "array": lambda x, grid: grid_sample(x.numpy(), grid),
    "integer flag": lambda x, grid: interpolate(x, 3, mode="bilinear", align_corners=1),
    "float size": lambda x, grid: interpolate(x, 3.0),
    "tensor size": lambda x, grid: interpolate(x, [torch.tensor(3), 4]),
    "negative size": lambda x, grid: interpolate(x, -3, mode="area"),
    "NaN scale": lambda x, grid: interpolate(x, scale_factor=torch.nan),
    "wrong mode": lambda x, grid: interpolate(x, 3, mode="linear"),
    "empty": lambda x, grid: Model()(x[:0], grid[:0]),
    "meta": lambda x, grid: Model()(x.to("meta"), grid.to("meta")),
    "quantised": lambda x, grid: _quantised(x),
    "subclass with operators": lambda x, grid: (
        Model()(TwoTensor(x, x.clone()), TwoTensor(grid, grid.clone())).a
    ),
    "vmap": lambda x, grid: torch.vmap(Model())(x[:, None], grid[:, None]),
    "torch.func.grad": lambda x, grid: torch.func.grad(lambda x: Model()(x, grid).sum())(x),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_pytorch_keeps(name, inputs, kernel_calls):
    def call():
        return LEFT[name](*[tensor.detach() for tensor in inputs])

    outcome(call)  # some warnings come only once
    assert_as_before(call, rtol=0, atol=0)
    assert not kernel_calls


def test_overrides_see_pytorchs_functions_and_nothing_more(inputs, kernel_calls):
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            Tagged.seen += (function,)
            return function(*args, **kwargs or {})

    def seen():
        Tagged.seen = ()
        assert type(Model()(inputs[0].as_subclass(Tagged), inputs[1])) is Tagged
        with Watching():
            Model()(*inputs)
        return Tagged.seen

    expected = seen()
    with patched(functional=True):
        assert seen() == expected
    assert kernel_calls.total() == 6 and expected.count(interpolate) == 4


def test_autocast_checkpoints_edits_in_place_and_other_derivatives(inputs, kernel_calls):
    x, grid = inputs

    def call():
        with torch.autocast("cpu"):
            mixed = grid_sample(x.bfloat16(), grid, align_corners=True)
        kept = checkpoint(Model(), x, grid, use_reentrant=False)
        edited = interpolate(x, 6, mode="bicubic").relu_()
        (slope,) = torch.autograd.grad(interpolate(x, 6, mode="bilinear").sin().sum(), x, create_graph=True)
        with torch.autograd.forward_ad.dual_level():
            dual = interpolate(torch.autograd.forward_ad.make_dual(x, x.cos()), 6, mode="bilinear")
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return [
            *with_gradients(mixed, inputs),
            *with_gradients(kept, inputs),
            *with_gradients(edited, [x]),
            *with_gradients(slope, [x]),
            tangent,
            interpolate(x, 3).detach_(),
            *torch.autograd.functional.jacobian(Model(), inputs, vectorize=True),
        ]

    outcome(call)
    assert len(assert_as_before(call, rtol=1e-4, atol=1e-4)) == 14
    assert kernel_calls["cpu.grid_sample.backward"] >= 3


def _onnx(model, inputs):
    file = io.BytesIO()
    torch.onnx.export(model, inputs, file, dynamo=False, opset_version=16)
    return [node.op_type for node in require("onnx").load_from_string(file.getvalue()).graph.node]


RECORDERS = {
    "script": lambda model, inputs: [n.kind() for n in torch.jit.script(model).inlined_graph.nodes()],
    "trace": lambda model, inputs: [n.kind() for n in torch.jit.trace(model, inputs).inlined_graph.nodes()],
    "fx": lambda model, inputs: [n.target for n in torch.fx.symbolic_trace(model).graph.nodes],
    "export": lambda model, inputs: [n.target for n in torch.export.export(model, inputs).graph.nodes],
    "onnx": _onnx,
}


@pytest.mark.parametrize("name", RECORDERS)
@pytest.mark.filterwarnings("ignore")
def test_recorded_programs_are_the_same(name, inputs):
    with patched(functional=True):  # first, since TorchScript keeps what it has compiled
        found = RECORDERS[name](Model(), inputs)
    assert found == RECORDERS[name](Model(), inputs)


def test_one_compiled_graph(inputs):
    graphs, expected = [], with_gradients(Model()(*inputs), inputs)
    torch.compiler.reset()
    model = torch.compile(Model(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with patched(functional=True):
        for _ in range(3):
            assert_close(with_gradients(model(*inputs), inputs), expected)
            Model()(*inputs)
    assert len(graphs) == 1 and "subpixel" not in graphs[0].code


def test_subpixels_own_calls_reach_pytorch(inputs, kernel_calls, monkeypatch):
    from subpixel.bench import torch_peers
    from subpixel.core import backends

    x, grid = inputs
    expected = with_gradients(Model()(x, grid), inputs)
    with patched(functional=True):
        torch_peers.grid_sample(input=x, grid=grid, align_corners=False)
        torch_peers.interpolate("NCHW", input=x, size=3)
        assert not kernel_calls
        # As on a GPU, where resizing runs on PyTorch's kernel.
        monkeypatch.setattr(host, "serves", host.agrees)
        monkeypatch.setattr(backends, "_ORDER", {"auto": ("host", "cpu")})
        monkeypatch.setattr("subpixel.frameworks.torch.internals.HAS_SHORTCUT", False)
        with torch.device("cpu"):
            assert_close(with_gradients(Model()(x, grid), inputs), expected)
    assert kernel_calls["cpu.resize.forward"] == 1  # the other is PyTorch's


def test_a_function_that_someone_else_replaced_is_left(monkeypatch):
    monkeypatch.setattr(F, "grid_sample", lambda *arguments: "theirs")
    with patched(functional=True):
        assert F.grid_sample() == "theirs"
        assert "grid_sample: something else has replaced it" in str(sp.patch_report())
