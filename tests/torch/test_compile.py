"""torch.compile without graph breaks, by value."""

import importlib
import subprocess
import sys

import pytest
import torch
from support.cases import BASIC, functional
from support.evaluation import assert_close, tensors
from support.models import KERNELS, EveryOperator, arguments, train, train_reference
from support.peers import needs, older

import subpixel as sp
from subpixel import catalog


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """A cached graph would hide a change to the operators' derivative rules."""
    torch.compiler.reset()
    with torch._functorch.config.patch({} if older("torch", "2.5") else {"enable_autograd_cache": False}):
        yield


def test_inductor_trains_on_the_kernels_at_any_size_with_one_graph(kernel_calls):
    model = torch.compile(EveryOperator(), fullgraph=True, dynamic=True)
    for call, sizes in enumerate([(6, (7, 11), 8), (2, (5, 6), 3), (3, (12, 7), 9)]):
        arrays = arguments(*sizes, requires_grad=True)
        kernel_calls.clear()
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            actual = train(model, arrays)
        assert set(kernel_calls) == KERNELS
        assert_close(actual, train_reference(arrays), where=str(sizes))


def test_compiled_channels_last_results_keep_their_strides():
    arrays = list(arguments(requires_grad=True))
    arrays[0] = arrays[0].to(memory_format=torch.channels_last)
    actual = train(torch.compile(EveryOperator(), backend="aot_eager", fullgraph=True), arrays)
    expected = train(EveryOperator(), arrays)
    assert_close(actual, expected)
    assert [a.stride() for a in actual[0]] == [a.stride() for a in expected[0]]


def test_every_option_can_be_traced():
    cases = [(functional(case), tensors(case)) for case in catalog.SAMPLES]

    def run():
        return [function(*arrays) for function, arrays in cases]

    assert_close(torch.compile(run, backend="eager", fullgraph=True)(), run())


@pytest.mark.parametrize("transform", ["jvp", "vmap(grad)"])
def test_compiled_transforms(transform):
    *floats, shapes = arguments()
    tangents = tuple(torch.randn_like(array) for array in floats)
    model = EveryOperator()

    def loss(*values):
        return sum(output.sin().sum() for output in model(*values, shapes))

    def transformed(image, *others):
        if transform == "jvp":
            return torch.func.jvp(lambda *values: model(*values, shapes), (image, *others), tangents)[1]
        gradients = torch.func.grad(loss, tuple(range(len(floats))))
        return torch.vmap(lambda one: gradients(one, *others))(torch.stack([image, -image]))

    with sp.backend("reference"):
        expected = transformed(*floats)
    assert_close(torch.compile(transformed, backend="aot_eager", fullgraph=True)(*floats), expected)


def test_compiled_autocast_and_checkpointing(kernel_calls):
    def step(*arrays):
        with torch.autocast("cpu"):
            return torch.utils.checkpoint.checkpoint(EveryOperator(), *arrays, use_reentrant=False)

    arrays = [a.float() if a.is_floating_point() else a for a in arguments(requires_grad=True)]
    actual = train(torch.compile(step, backend="aot_eager", fullgraph=True), arrays)
    assert set(kernel_calls) == KERNELS
    expected = train(step, arrays)
    assert [a.dtype for a in actual[0]] == [a.dtype for a in expected[0]]
    assert_close(actual, expected, 2**-7)


def test_a_compiled_function_follows_the_forced_backend(kernel_calls):
    case = BASIC["deform_conv2d"]
    compiled, arrays = torch.compile(functional(case), backend="aot_eager", fullgraph=True), tensors(case)
    expected = compiled(*arrays)
    with sp.backend("reference"):
        assert_close(compiled(*arrays), expected)
    assert kernel_calls.total() == 1


def test_a_compiled_box_with_a_bad_index_is_nan():
    pool = torch.compile(
        lambda image, boxes: sp.roi_align(image, boxes, 1), backend="aot_eager", fullgraph=True
    )
    boxes = torch.tensor([[0.0, 0, 0, 2, 2], [1, 0, 0, 2, 2]])
    assert_close(pool(torch.ones(1, 1, 3, 3), boxes).ravel(), torch.tensor([1, torch.nan]))


def test_the_first_call_of_a_process_may_be_a_compiled_one():
    """The operators are then registered in the middle of a trace."""
    script = """
import torch, subpixel
double = torch.compile(lambda x: subpixel.interpolate(x, scale_factor=2), backend="eager", fullgraph=True)
assert double(torch.tensor([[[1.0, 2]]])).tolist() == [[[1, 1, 2, 2]]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_options_may_change_between_calls():
    """On the second call PyTorch turns the numbers that changed into symbols."""

    def run(image, boxes, weight, scale, n):
        return (
            sp.interpolate(image, scale_factor=scale, mode="bilinear"),
            sp.resize(image, scales=(scale, 2.0), mode="linear"),
            sp.interpolate(image, size=3 * n),
            sp.roi_align(image, boxes, n, scale, n),
            sp.conv_transpose2d(image, weight, stride=n, padding=n - 1),
        )

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    image, _, _, weight, _, boxes, *_ = arguments()
    for options in [(1.5, 2), (0.7, 3), (2.0, 4)]:
        assert_close(compiled(image, boxes, weight, *options), run(image, boxes, weight, *options))


def compiled_autograd(**options):
    module = importlib.import_module("torch._dynamo.compiled_autograd")
    return module._enable(torch.compile(backend="aot_eager", **options))


@needs("torch", "2.9")
@pytest.mark.filterwarnings("error:Dynamo")
def test_compiled_autograd_after_a_patched_call(kernel_calls):
    image, grid = tensors(BASIC["grid_sample"], requires_grad=True)

    def loss():
        return torch.nn.functional.grid_sample(image, grid, align_corners=False).sin().sum()

    expected = torch.autograd.grad(loss(), (image, grid))
    sp.patch(functional=True)
    try:
        with sp.backend("cpu"):  # PyTorch would keep so small a call.
            patched = loss()
        with compiled_autograd(fullgraph=True):
            patched.backward()
    finally:
        sp.unpatch()
    assert kernel_calls["cpu.grid_sample.backward"] == 1
    assert_close((image.grad, grid.grad), expected)


@pytest.mark.slow
@needs("torch", "2.9")
@pytest.mark.filterwarnings("error:Dynamo")
def test_compiled_autograd_after_eager_calls(kernel_calls):
    arrays = arguments(requires_grad=True)
    loss = sum(output.sin().sum() for output in EveryOperator()(*arrays))
    with compiled_autograd(fullgraph=True):
        loss.backward()
    assert set(kernel_calls) == KERNELS
    assert_close([array.grad for array in arrays[:-1]], train_reference(arrays)[1])


@pytest.mark.slow
@needs("torch", "2.9")
def test_compiled_autograd_follows_options_and_second_derivatives():
    image, positions = tensors(BASIC["sample"], requires_grad=True)
    for fill, mode in [(0.5, "linear"), (2.0, "linear"), (-0.0, "linear"), (2.0, "cubic")]:
        result = sp.sample(image, positions, mode=mode, fill=fill)
        loss = torch.autograd.grad(result.square().sum(), positions, create_graph=True)[0].square().sum()
        expected = torch.autograd.grad(loss, (image, positions), retain_graph=True)
        with compiled_autograd(dynamic=True):
            assert_close(torch.autograd.grad(loss, (image, positions)), expected)


def test_a_fill_of_nan_compiles_once():
    warp = torch.compile(lambda x, fill: sp.warp(x, x + 100, fill=fill), backend="aot_eager", fullgraph=True)
    for call in range(3):
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            assert warp(torch.ones(1, 2, 3, 4), float("nan")).isnan().all()


def test_traced_counts_that_cannot_be_right_spoil_every_box():
    pool = torch.compile(
        lambda counts: sp.roi_align(torch.ones(2, 1, 4, 4), torch.ones(2, 4), 2, boxes_num=counts),
        backend="eager",
        fullgraph=True,
    )
    assert [pool(torch.tensor(x)).isnan().all() for x in ([1, 1], [2, 1], [-1, 3])] == [False, True, True]
