"""torch.export, and the operators that saved programs hold."""

import subprocess
import sys

import pytest
import torch
from support.cases import BASIC, SAMPLERS, VARIANTS, each
from support.evaluation import assert_close, evaluate, tensors
from support.models import KERNELS, EveryOperator, arguments, train, train_reference
from support.peers import needs, older
from torch.utils._python_dispatch import TorchDispatchMode

import subpixel as sp
import subpixel.nn
from subpixel.frameworks.torch import operators

CONV = "SymInt[] stride, SymInt[] padding, SymInt[] dilation"
DEFORM = "Tensor input, Tensor offset, Tensor? mask, Tensor weight"
ATTENTION = (
    "Tensor value, Tensor sampling_locations, Tensor attention_weights, Tensor spatial_shapes, str backend"
)
AGGREGATE = (
    f"Tensor input, Tensor offset, Tensor mask, SymInt[] kernel_size, {CONV}, float offset_scale, "
    "bool remove_center, str backend"
)
ROI = (
    "Tensor boxes, Tensor? jet, Tensor? selector, SymInt[] output_size, float spatial_scale, "
    "SymInt sampling_ratio, bool aligned, str mode, bool position_sensitive, bool channels_last, str backend"
)
RESIZE = (
    "int[] axes, SymInt[] sizes, float[] scales, str mode, str coordinate_transformation_mode, "
    "str nearest_mode, float cubic_coeff_a, bool exclude_outside, bool antialias, float[] roi, "
    "float extrapolation_value, str keep_aspect_ratio_policy, str like, str backend"
)
INPUT = "SymInt[] input_size, bool input_channels_last"

# A stored format. Only new operators, and trailing arguments with defaults, may ever be added.
SCHEMAS = {
    "deform_conv2d": f"({DEFORM}, Tensor? bias, {CONV}, str convention, str backend) -> Tensor",
    "deform_conv2d_backward": f"(Tensor grad, {DEFORM}, {CONV}, str convention, str backend, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    "conv_transpose2d": f"(Tensor input, Tensor weight, Tensor? bias, {CONV}, SymInt groups, "
    "str backend) -> Tensor",
    "conv_transpose2d_backward": f"(Tensor grad, Tensor input, Tensor weight, {CONV}, SymInt groups, "
    "str backend, bool[] wanted) -> (Tensor, Tensor)",
    "deform_attention": f"({ATTENTION}) -> Tensor",
    "deform_attention_backward": f"(Tensor grad, {ATTENTION}, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    "deform_aggregate": f"({AGGREGATE}) -> Tensor",
    "deform_aggregate_backward": f"(Tensor grad, {AGGREGATE}, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    "roi_align": f"(Tensor input, {ROI}) -> Tensor",
    "roi_align_backward": f"(Tensor grad, {ROI}, {INPUT}) -> Tensor",
    "roi_align3d": f"(Tensor input, {ROI}) -> Tensor",
    "roi_align3d_backward": f"(Tensor grad, {ROI}, {INPUT}) -> Tensor",
    "stop_gradient": "(Tensor input) -> Tensor",
    "resize": f"(Tensor input, {RESIZE}) -> Tensor",
    "resize_backward": f"(Tensor grad, {RESIZE}, {INPUT}) -> Tensor",
}

LOAD_AND_RUN = """
import torch
import subpixel.nn
torch.save(torch.export.load("model.pt2").module()(*torch.load("arguments.pt")), "results.pt")
"""
SAMPLER = (
    "Tensor input, Tensor? positions, Tensor? matrix, str verb, SymInt[] size, str mode, str border, "
    "float fill, str like, float[] numbers, float[] origin, int[] orders, str backend"
)
for name in ("deform_conv1d", "deform_conv3d", "deform_conv1d_backward", "deform_conv3d_backward"):
    SCHEMAS[name] = SCHEMAS[name.replace("1d", "2d").replace("3d", "2d")]
for name, listed in {
    "correlate": "Tensor a, Tensor b, Tensor? centres, int[] radius, int[] dilation, SymInt groups",
    "forward_warp": "Tensor input, Tensor flow, Tensor? weight, str reduce",
}.items():
    SCHEMAS[name] = f"({listed}, int[] orders, str backend) -> Tensor"
    SCHEMAS[f"{name}_backward"] = (
        f"(Tensor grad, {listed}, int[] orders, str backend, bool[] wanted) -> (Tensor, Tensor, Tensor)"
    )
for sampler in SAMPLERS:
    SCHEMAS[sampler] = f"({SAMPLER}) -> Tensor"
    SCHEMAS[f"{sampler}_backward"] = f"(Tensor grad, {SAMPLER}, bool[] wanted) -> (Tensor, Tensor, Tensor)"


@pytest.mark.parametrize("name", SCHEMAS)
def test_schema(name):
    assert str(getattr(torch.ops.subpixel, name).default._schema) == f"subpixel::{name}{SCHEMAS[name]}"


def export(strict):
    """Export with the batch, the map's size and the numbers of boxes and queries left open."""
    if older("torch", "2.6"):  # it wants every bound on the sizes stated, so they stay fixed
        return torch.export.export(EveryOperator(), arguments(3, (8, 5), 4), strict=strict)
    free = torch.export.Dim.DYNAMIC
    image, samples = {0: free, 2: free, 3: free}, {0: free, 1: free}
    shapes = (image, image, image, None, None, {0: free}, samples, samples, samples, None)
    return torch.export.export(EveryOperator(), arguments(), dynamic_shapes=shapes, strict=strict)


@pytest.fixture(scope="module")
def program():
    return export(strict=False)


@pytest.mark.parametrize("form", ["plain", "strict", "decomposed"])
def test_an_exported_program_trains_on_the_kernels_at_other_sizes(form, program, kernel_calls):
    if form != "plain":
        program = export(strict=True) if form == "strict" else program.run_decompositions()
    arrays = arguments(3, (8, 5), 4, requires_grad=True)
    actual = train(program.module(), arrays)
    assert set(kernel_calls) == KERNELS
    assert_close(actual, train_reference(arrays))


def test_a_saved_program_loads_in_a_fresh_process(program, tmp_path):
    arrays = arguments(3, (8, 5), 4, requires_grad=True)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(arrays, tmp_path / "arguments.pt")
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "results.pt"), train_reference(arrays)[0])


@pytest.mark.slow
@needs("torch", "2.9")
def test_a_package_of_aot_inductor_runs_every_operator(tmp_path, kernel_calls):
    arrays = arguments()
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(EveryOperator(), arrays), package_path=str(tmp_path / "model.pt2")
    )
    with sp.backend("reference"):
        expected = EveryOperator()(*arrays)
    assert_close(tuple(torch._inductor.aoti_load_package(path)(*arrays)), expected)
    assert set(kernel_calls) == {name for name in KERNELS if name.endswith("forward")}


@each(BASIC)
def test_an_empty_list_may_come_as_none(case):
    """That is how AOTInductor hands one over, though PyTorch's dispatcher would refuse it from Python."""
    with Recording() as recording:
        evaluate(case)
    for operator, args in recording.calls:
        name = operator.name().removeprefix("subpixel::")
        binding = operators.BINDINGS[name.removesuffix("_backward")][name.endswith("_backward")]
        handed = [None if isinstance(arg, list) and not arg else arg for arg in args]
        with torch.no_grad():
            expected = operator(*args)
            assert_close(binding._kernel(*handed), expected)
            assert_close(binding._autograd(torch.DispatchKeySet(torch.DispatchKey.CPU), *handed), expected)


class Recording(TorchDispatchMode):
    """Keeps the calls of subpixel's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "subpixel":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@each({**BASIC, "roi_align-max": VARIANTS["roi_align-max"].to(layout="channels_last")})
def test_opcheck(case):
    with Recording() as recording:
        evaluate(case)
    first_calls = dict(reversed(recording.calls))
    assert len(first_calls) == 2  # forward and backward
    for operator, args in first_calls.items():
        fresh = [
            a.detach().clone().requires_grad_(a.is_floating_point()) if torch.is_tensor(a) else a
            for a in args
        ]
        if case.options.get("mode") == "max":
            fresh[3].requires_grad_(False)  # the selector only picks samples
        torch.library.opcheck(operator, tuple(fresh))


def test_decomposing_gives_boxes_no_gradient():
    class Pool(torch.nn.Module):
        def forward(self, image, boxes):
            return sp.roi_align(image, boxes, 2)

    image, boxes = tensors(BASIC["roi_align"])
    pool = torch.export.export(Pool(), (image, boxes)).run_decompositions().module()
    assert not pool(image, boxes.requires_grad_()).requires_grad


def test_the_number_of_boxes_may_depend_on_the_data():
    """As after a score threshold or non-maximum suppression."""

    class Head(torch.nn.Module):
        def forward(self, image, boxes, scores):
            kept = boxes[scores > 0]
            pooled = sp.roi_align(image, [kept[:, 1:]], 3) + sp.roi_align(image, kept, 3, mode="max")
            return sp.interpolate(sp.conv_transpose2d(pooled, torch.ones(4, 2, 2, 2), stride=2), size=5)

    image, boxes = tensors(BASIC["roi_align"])
    head = torch.export.export(Head(), (image, boxes, torch.ones(3))).module()
    for scores in torch.tensor([[1.0, 1, 1], [0, 1, 0], [0, 0, 0]]):
        with sp.backend("reference"):
            expected = Head()(image, boxes, scores)
        assert_close(head(image, boxes, scores), expected)
