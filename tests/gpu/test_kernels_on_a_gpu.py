"""What only a real GPU shows: graphs, streams, devices, and that the host never waits."""

import pytest
import torch
from support.gpu import assert_close, derivatives
from support.gpu_cases import convolution
from torch.utils.checkpoint import checkpoint

import subpixel as sp
from subpixel.catalog import OPERATORS
from subpixel.frameworks.torch import internals, triton_support

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def layer():
    module = sp.nn.MultiScaleDeformableAttention(8, 2, 2, 2, batch_first=True).cuda().eval()
    places = torch.rand(1, 14, 2, 2, device="cuda")
    return lambda x: module(x, reference_points=places, spatial_shapes=[(3, 4), (1, 2)]), [
        torch.randn(1, 14, 8)
    ]


def counted_boxes():
    boxes = torch.tensor([[0.3, 1.2, 4.1, 4.4], [0, 0, 2, 3], [1, 1, 3, 2]], device="cuda")
    return lambda x: sp.roi_align(x, boxes, 2, boxes_num=[1, 2]), [torch.randn(2, 3, 5, 6)]


def training(name):
    if name in OPERATORS:
        case = OPERATORS[name].samples[0].to("torch", "float32", device="cuda")
        call, tensors = case.positional, [case.arrays[each] for each in case.differentiable]
    else:
        call, tensors = globals()[name]()
    tensors = [tensor.cuda().requires_grad_() for tensor in tensors]
    return lambda: [(y := call(*tensors)).detach(), *torch.autograd.grad(y.square().sum(), tensors)], tensors


EVERY = pytest.mark.parametrize("name", [*OPERATORS, "layer", "counted_boxes"])


@EVERY
def test_a_cuda_graph_captures_training(name):
    step, tensors = training(name)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        captured = step()
    tensors[0].detach().mul_(2)
    graph.replay()
    assert_close(captured, step())


@EVERY
def test_the_host_never_waits(name):
    step, _ = training(name)
    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [step() for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found[-1], expected)


def test_a_replay_follows_the_current_stream():
    step, tensors = training("deform_conv2d")
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        tensors[0].detach().mul_(2)
        found = step()
    torch.cuda.synchronize()
    assert_close(found, step())


def test_plain_tensors_skip_the_dispatcher():
    with torch.inference_mode():
        inferred = torch.ones(1, device="cuda")
    assert internals.is_eager([torch.ones(1, device="cuda"), inferred, torch.ones(1)], on_gpu=True)


def test_an_operator_refuses_tensors_on_two_devices():
    input, offset, mask, weight, bias = (tensor.cuda() for tensor in convolution()[1])
    options = (1, 1), (0,) * 4, (1, 1), "mmcv", "auto"
    with pytest.raises(ValueError, match="offset is on device cpu"):
        torch.ops.subpixel.deform_conv2d(input, offset.cpu(), mask, weight, bias, *options)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_start_on_the_device_of_their_tensors():
    call, tensors = convolution()
    for _ in range(3):
        actual = call(*[tensor.to("cuda:1") for tensor in tensors])
        assert_close([actual.cpu()], derivatives("reference", call, tensors, order=0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_forced_backend(reentrant, kernel_calls):
    call, tensors = convolution()
    leaves = [tensor.cuda().requires_grad_() for tensor in tensors]
    with sp.backend("reference"):
        checkpoint(call, *leaves, use_reentrant=reentrant).sum().backward()
    assert not kernel_calls
    assert_close([leaf.grad for leaf in leaves], torch.autograd.grad(call(*leaves).sum(), leaves))


def test_a_gpu_that_triton_cannot_compile_for_gets_the_reference(monkeypatch, kernel_calls):
    def refuse(*arguments):
        raise RuntimeError("ptxas fatal: Value 'sm_121a' is not defined")

    monkeypatch.setattr("subpixel.gpu.launch._compile", refuse)
    monkeypatch.setattr("subpixel.gpu.launch._compiled", {})
    monkeypatch.setattr(triton_support, "_fault", triton_support._fault.__wrapped__)
    with pytest.warns(UserWarning, match="cannot compile for this GPU.*sm_121a"):
        found = derivatives(None, *(case := convolution()))
    assert not kernel_calls
    assert_close(found, derivatives("reference", *case))


@pytest.mark.parametrize("name", [*OPERATORS, "layer"])
def test_a_repeated_call_plans_nothing_and_sees_new_values(name, planned):
    step, tensors = training(name)
    for _ in range(3):
        step()
    planned.clear()
    tensors[0].detach().mul_(2)
    found = step()
    assert not planned
    with sp.backend("reference"):
        assert_close(found, step())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_noticed_after_repeated_calls(dtype):
    call, tensors = convolution()
    tensors = [tensor.to("cuda", dtype).float() for tensor in tensors]
    expected = [call(*tensors) for _ in range(3)][-1]
    with torch.autocast("cuda", dtype):
        assert_close([call(*tensors) for _ in range(3)], [expected.to(dtype)] * 3)
    assert call(*tensors).dtype == torch.float32


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_trains(mode):
    convolve = sp.nn.ModulatedDeformConv2dPack(8, 8, 3, padding=1).cuda()
    image, boxes = torch.randn(2, 8, 9, 9, device="cuda"), torch.tensor([[1, 0.5, 1, 7, 8]], device="cuda")

    def loss(image):
        features = sp.resize(convolve(image), (14, 11), mode="lanczos")
        return sp.roi_align(sp.warp(features, features[:, :2].tanh()), boxes, 3).square().sum()

    compiled, leaves = torch.compile(loss, mode=mode, fullgraph=True), [convolve.weight, convolve.bias]
    for _ in range(4):
        found = [x.clone() for x in torch.autograd.grad(compiled(image.normal_()), leaves)]
        torch.testing.assert_close(found, [*torch.autograd.grad(loss(image), leaves)], rtol=1e-3, atol=1e-3)
