"""What the code around a call relies on: layouts, storage, views, traces, counters and stored backends."""

import contextlib
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.cases import BASIC, VARIANTS, each, functional, sampled
from support.evaluation import assert_close, assert_kernels_ran, tensors
from support.peers import needs
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import subpixel as sp

WITH_IMAGES = {name: case for name, case in BASIC.items() if case.images}


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with sp.backend(request.param):
        yield


@pytest.mark.parametrize("heads", [1, 2])
def test_batch_norm_before_attention_at_batch_1(heads, backend):
    norm, other = torch.nn.BatchNorm2d(8).double(), torch.randn(1, 8, 2, 2).double()
    locations, weights = torch.rand(1, 3, heads, 2, 2, 2).double(), torch.rand(1, 3, heads, 2, 2).double()

    def attend(x):
        value = torch.cat([level.flatten(2).transpose(1, 2) for level in (norm(x), other)], 1)
        return sp.deform_attention(value.unflatten(2, (heads, -1)), [(4, 4), (2, 2)], locations, weights)

    assert torch.autograd.gradcheck(attend, torch.randn(1, 8, 4, 4).double().requires_grad_())


@each(VARIANTS)
@pytest.mark.parametrize("watched", [False, True])
def test_every_storage_stays_resizable(case, watched):
    arrays = tensors(case, "float32", requires_grad=True)
    levels = {key: torch.tensor(value) for key, value in case.options.items() if key == "spatial_shapes"}
    with FlopCounterMode(display=False) if watched else contextlib.nullcontext():  # through the dispatcher
        result = functional(case.changed(**levels))(*arrays)
        grad = torch.ones_like(result)
        grads = torch.autograd.grad(result, [array for array in arrays if array.requires_grad], grad)
    for tensor in (*arrays, *levels.values(), result, grad, *grads):
        tensor.untyped_storage().resize_(0)


@each(BASIC)
def test_a_freed_storage_is_refused_by_name(case):
    for name in case.arrays:
        fresh = case.to("torch", "float32")
        fresh.run()
        fresh.arrays[name].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match=f"{name} has no memory"):
            fresh.run()


@each(WITH_IMAGES)
@pytest.mark.parametrize("layout", ["NHWC", "channels_last"])
def test_results_can_be_edited_in_place(case, layout, backend):
    case = case.to("torch", layout=layout)
    result, trainable = case.run(), torch.ones((), dtype=torch.float64, requires_grad=True)
    assert result._base is None
    result += trainable
    result.sum().backward()
    assert trainable.grad == result.numel()
    case.run().detach_()

    image = case.arrays[sampled(case)].requires_grad_()
    checkpoint(lambda x: case.run(**{sampled(case): x}), image, use_reentrant=True).relu_().sum().backward()
    assert_close(image.grad, torch.autograd.grad(case.run().relu().sum(), image)[0])


BOXES = torch.tensor([[0, 0.5, 0.5, 3, 3.5]])


FROM_SHAPES = {
    "interpolate": lambda x: sp.interpolate(x, (2 * x.shape[2], 2 * x.shape[3])),
    "recomputed": lambda x: sp.interpolate(x, scale_factor=1.6, recompute_scale_factor=True),
    "resize": lambda x: sp.resize(x, (x.shape[3] + 1, 3), mode="cubic"),
    "whole shape": lambda x: sp.resize(x[..., :2, :3], x.shape[2:], mode="linear"),
    "scales": lambda x: sp.resize(x, scales=8 / x.shape[2], mode="linear"),
    "bins": lambda x: sp.roi_align(x, BOXES, (x.shape[2] - 1, 2), x.shape[3] / 4, x.shape[2] // 2),
    "output_size": lambda x: sp.conv_transpose2d(
        x[..., ::2, ::2], torch.ones(2, 1, 3, 3), None, 2, 1, output_size=x.shape[2:]
    ),
    "same, transposed": lambda x: sp.conv_transpose2d(x, torch.ones(2, 1, 3, 3), stride=2, padding="same"),
    "same": lambda x: sp.deform_conv2d(
        x, x[:, :1, ::2, ::2].repeat(1, 18, 1, 1), torch.ones(1, 2, 3, 3), None, 2, "same"
    ),
    "levels": lambda x: sp.deform_attention(
        x.flatten(2).transpose(1, 2)[:, :, None],
        [x.shape[2:]],
        torch.full((1, 1, 1, 1, 1, 2), 0.3),
        torch.ones(1, 1, 1, 1, 1),
    ),
}


@pytest.mark.parametrize("function", FROM_SHAPES.values(), ids=FROM_SHAPES)
def test_a_trace_follows_sizes_taken_from_shapes(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Converting a tensor", torch.jit.TracerWarning, "subpixel")
        saved, other = io.BytesIO(), torch.randn(1, 2, 5, 6)
        torch.jit.save(torch.jit.trace(function, torch.randn(1, 2, 4, 4)), saved)
        traced = torch.jit.load(io.BytesIO(saved.getvalue()))
    assert_close(traced(other), function(other), 1e-6)


@each(VARIANTS)
def test_fx_records_one_node(case):
    arrays = tensors(case)

    class Call(torch.nn.Module):
        def forward(self, arrays):
            return functional(case)(*[arrays[index] for index in range(len(case.arrays))])

    traced = torch.fx.symbolic_trace(Call())
    assert [node.target for node in traced.graph.nodes].count(case.function) == 1
    assert_close(pickle.loads(pickle.dumps(traced))(arrays), functional(case)(*arrays), 0)


def count(function, *arguments, backward=False):
    with FlopCounterMode(display=False) as counter:
        result = function(*arguments)
        if backward:
            result.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("backward", [False, True])
def test_convolutions_count_as_pytorchs(backward):
    x, offset = torch.randn(1, 4, 5, 5, requires_grad=True), torch.zeros(1, 18, 3, 3)
    ours, theirs = sp.nn.ConvTranspose2d(4, 2, 3), torch.nn.ConvTranspose2d(4, 2, 3)
    assert (
        count(ours, x, backward=backward) == count(theirs, x, backward=backward) == 3600 * (1 + 2 * backward)
    )
    ours, theirs = sp.nn.DeformConv2d(4, 2, 3), torch.nn.Conv2d(4, 2, 3)
    assert count(ours, x, offset, backward=backward) == count(theirs, x, backward=backward)


@each(BASIC)
def test_every_operator_is_counted(case):
    with torch.inference_mode():
        found = count(functional(case), *tensors(case))
    assert found == 0 if case.operator == "interpolate" else found > 0  # PyTorch counts none for its own


def test_a_counter_that_precedes_the_first_call(python):
    script = """
import torch, subpixel as sp
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    sp.conv_transpose2d(torch.ones(1, 4, 5, 5), torch.ones(4, 2, 3, 3))
print(counter.get_total_flops())
"""
    assert python("-c", script).stdout.strip() == "3600"


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arrays):
        return self.function(*arrays)


@each(BASIC)
def test_an_exported_program_obeys_the_backend_where_it_runs(case, kernel_calls):
    arrays = tensors(case, requires_grad=True)
    with sp.backend("reference"):
        program = torch.export.export(Module(functional(case)), arrays).module()
        expected = program(*arrays)
    expected.sum().backward()
    assert not kernel_calls
    result = program(*arrays)
    with sp.backend("reference"):
        result.sum().backward()
    assert_kernels_ran(kernel_calls, case)
    assert_close(result, expected)


@needs("torch", "2.9")
@pytest.mark.parametrize("exporter", ["export", "strict", "onnx"])
@pytest.mark.filterwarnings("ignore")
def test_export_with_a_scale_taken_from_a_dynamic_size(exporter):
    modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")]
    modes += [{"mode": "bilinear", "align_corners": True}, {"recompute_scale_factor": True}]

    def enlarged(x, interpolate=sp.interpolate):
        return [interpolate(x, scale_factor=16 / x.shape[2], **options) for options in modes]

    arguments = Module(enlarged).eval(), (torch.randn(1, 2, 6, 9),)
    shapes = (({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},),)
    if exporter == "onnx":
        program = torch.onnx.export(*arguments, dynamic_shapes=shapes, verbose=False, optimize=False)
    else:
        program = torch.export.export(*arguments, dynamic_shapes=shapes, strict=exporter == "strict").module()
    for size in ((6, 9), (8, 5), (7, 11), (15, 4), (40, 33)):
        x = torch.randn(1, 2, *size)
        assert_close(program(x), enlarged(x, F.interpolate), 1e-5, where=str(size))
    x = torch.randn(1, 2, 17, 130)  # PyTorch picks the pixels of a larger image by other arithmetic
    assert_close(program(x)[:2], enlarged(x, F.interpolate)[:2], 0)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.filterwarnings("ignore")
def test_quantised_tensors(mode):
    x = torch.quantize_per_tensor(torch.rand(1, 2, 4, 5), 0.01, 3, torch.quint8)
    expected = F.interpolate(x, (7, 6), mode=mode)
    assert torch.equal(sp.interpolate(x, (7, 6), mode=mode), expected)
    last = sp.interpolate(x.permute(0, 2, 3, 1), (7, 6), mode=mode, data_format="NHWC")
    assert torch.equal(last.permute(0, 3, 1, 2), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.int64])
@pytest.mark.parametrize("shape", [(4, 3, 5), (2, 4, 3, 5)])
def test_unbatched_complex_and_integer_transposed_convolution(dtype, shape):
    def draw(*shape):
        return (
            torch.randint(9, shape)
            if dtype == torch.int64
            else torch.randn(shape, dtype=dtype).requires_grad_()
        )

    arrays, options = (draw(*shape), draw(4, 3, 3, 2), draw(6)), (2, 1, 1, 2)
    results = sp.conv_transpose2d(*arrays, *options), F.conv_transpose2d(*arrays, *options)
    torch.testing.assert_close(*results)
    if dtype != torch.int64:
        torch.testing.assert_close(*(torch.autograd.grad(y.abs().sum(), arrays) for y in results))


@pytest.mark.parametrize(
    "order", [(0, 2, 1), (0, 3, 1, 2), (0, 3, 2, 1), (3, 2, 0, 1), (0, 1, 3, 2), (0, 4, 1, 2, 3)]
)
def test_interpolate_has_pytorchs_layout(order):
    x = torch.randn([3, 4, 5, 6, 2][: len(order)]).permute(order)
    assert sp.interpolate(x, scale_factor=2).stride() == F.interpolate(x, scale_factor=2).stride()


@pytest.mark.parametrize(
    ("mode", "rank"), [("nearest", 4), ("bicubic", 4), ("area", 4), ("area", 5), ("linear", 3)]
)
def test_interpolate_follows_autocast_as_pytorch_does(mode, rank):
    x = torch.randn([2] * rank).bfloat16()
    with torch.autocast("cpu"):
        assert sp.interpolate(x, 3, mode=mode).dtype == F.interpolate(x, 3, mode=mode).dtype


def test_torchscript_compiles_the_originals_of_the_functions():
    def function(x: torch.Tensor, weight: torch.Tensor, boxes: torch.Tensor):
        y = sp.interpolate(sp.conv_transpose2d(x, weight, stride=2), scale_factor=0.5, mode="bilinear")
        return sp.roi_align(sp.deform_conv2d(y, x, weight[:, :, :1, :1]), boxes, 2)

    arrays = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 2, 2), BOXES
    assert_close(torch.jit.script(function)(*arrays), function(*arrays), 1e-5)
