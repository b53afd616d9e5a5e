"""What all modules promise: a fixed checkpoint format, copies, compilation and export."""

import copy
import pickle
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from support.modules import randomise, with_gradients

from subpixel import nn


class Case(NamedTuple):
    build: object
    inputs: object
    operator: str
    state: dict


def image(*shape):
    return torch.randn(*shape, requires_grad=True)


def linear(name, rows, columns):
    return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}


def attention_inputs():
    shapes = torch.tensor([[3, 4], [2, 2]])
    return image(5, 2, 8), None, image(16, 2, 8), None, None, None, torch.rand(2, 5, 2, 2), shapes


def pyramid_inputs():
    boxes = [torch.tensor([[1.0, 2, 9, 8], [0, 0, 30, 28]]), torch.tensor([[4.0, 3, 25, 20]])]
    return {"a": image(2, 3, 16, 16), "b": image(2, 3, 8, 8)}, boxes, [(32, 32), (30, 31)]


GATE = {"center_feature_scale_proj_weight": (2, 8), "center_feature_scale_proj_bias": (2,)}
CASES = {
    "ConvTranspose2d": Case(
        lambda: nn.ConvTranspose2d(4, 6, 3, 2, "same_upper", groups=2, activation="tanh"),
        lambda: (image(2, 4, 3, 5),),
        "conv_transpose2d",
        {"weight": (4, 3, 3, 3), "bias": (6,)},
    ),
    "CorrelationPyramid": Case(
        lambda: nn.CorrelationPyramid(2, 1),
        lambda: (image(2, 4, 3, 5), [image(2, 4, 5, 4), image(2, 4, 2, 2)], image(2, 2, 3, 5)),
        "correlate",
        {},
    ),
    "DCNv3": Case(
        lambda: nn.DCNv3(8, group=2, center_feature_scale=True),
        lambda: (image(2, 4, 5, 8),),
        "deform_aggregate",
        GATE
        | {"dw_conv.0.weight": (8, 1, 3, 3), "dw_conv.0.bias": (8,)}
        | {"dw_conv.1.1.weight": (8,), "dw_conv.1.1.bias": (8,)}
        | linear("offset", 36, 8)
        | linear("mask", 18, 8)
        | linear("input_proj", 8, 8)
        | linear("output_proj", 8, 8),
    ),
    "DCNv4": Case(
        lambda: nn.DCNv4(8, group=2, dw_kernel_size=5, center_feature_scale=True),
        lambda: (image(2, 20, 8), (4, 5)),
        "deform_aggregate",
        GATE
        | {"offset_mask_dw.weight": (8, 1, 5, 5), "offset_mask_dw.bias": (8,)}
        | linear("offset_mask", 56, 8)
        | linear("value_proj", 8, 8)
        | linear("output_proj", 8, 8),
    ),
    "DeformConv2d": Case(
        lambda: nn.DeformConv2d(4, 6, (3, 2), groups=2),
        lambda: (image(2, 4, 5, 5), image(2, 12, 3, 4), image(2, 6, 3, 4)),
        "deform_conv2d",
        {"weight": (6, 2, 3, 2), "bias": (6,)},
    ),
    "DeformConv2dPack": Case(
        lambda: nn.DeformConv2dPack(4, 6, 3, padding=1, deform_groups=2),
        lambda: (image(2, 4, 5, 5),),
        "deform_conv2d",
        {"weight": (6, 4, 3, 3), "conv_offset.weight": (36, 4, 3, 3), "conv_offset.bias": (36,)},
    ),
    "ModulatedDeformConv2dPack": Case(
        lambda: nn.ModulatedDeformConv2dPack(4, 6, 3, 2, 1, groups=2),
        lambda: (image(2, 4, 5, 5),),
        "deform_conv2d",
        {
            "weight": (6, 2, 3, 3),
            "bias": (6,),
            "conv_offset.weight": (27, 4, 3, 3),
            "conv_offset.bias": (27,),
        },
    ),
    "MultiScaleDeformableAttention": Case(
        lambda: nn.MultiScaleDeformableAttention(8, 2, 2, 3, dropout=0.0),
        attention_inputs,
        "deform_attention",
        linear("sampling_offsets", 24, 8)
        | linear("attention_weights", 12, 8)
        | linear("value_proj", 8, 8)
        | linear("output_proj", 8, 8),
    ),
    "MultiScaleRoIAlign": Case(
        lambda: nn.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=16, canonical_level=2),
        pyramid_inputs,
        "roi_align",
        {},
    ),
    "RoIAlign": Case(
        lambda: nn.RoIAlign((2, 3), 0.5, -1, True),
        lambda: (image(2, 3, 8, 8), torch.tensor([[1.0, 1, 2, 12, 9]])),
        "roi_align",
        {},
    ),
    "RoIAlign3d": Case(
        lambda: nn.RoIAlign3d((2, 1, 3), 0.5, -1, True),
        lambda: (image(2, 3, 4, 5, 6), torch.tensor([[1.0, 1, 2, 0, 11, 9, 7]])),
        "roi_align3d",
        {},
    ),
    "Upsample": Case(
        lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), lambda: (image(2, 3, 4, 6),), "resize", {}
    ),
}


def convolutions(rank):
    operator, kernel, size, taps = f"deform_conv{rank}d", (2,) * rank, (3,) * rank, 2**rank

    def predictor(channels):
        return {"conv_offset.weight": (channels, 4, *kernel), "conv_offset.bias": (channels,)}

    def case(name, state, *more):
        return name, Case(
            lambda: getattr(nn, name)(4, 6, 2),
            lambda: (image(2, 4, *size), *[image(2, channels, *kernel) for channels in more]),
            operator,
            {"weight": (6, 4, *kernel)} | state,
        )

    yield case(f"DeformConv{rank}d", {"bias": (6,)}, rank * taps, taps)
    yield case(f"DeformConv{rank}dPack", predictor(rank * taps))
    yield case(f"ModulatedDeformConv{rank}dPack", {"bias": (6,)} | predictor((rank + 1) * taps))


CASES["SecondOrderDeformableAlignment"] = Case(
    lambda: nn.SecondOrderDeformableAlignment(4, 2, 3, padding=1, deform_groups=2),
    lambda: tuple(image(2, channels, 4, 5) for channels in (4, 6, 2, 2)),
    "deform_conv2d",
    {"weight": (2, 4, 3, 3), "bias": (2,)}
    | {
        f"conv_offset.{index}.{name}": shape
        for index, inputs, outputs in ((0, 10, 2), (2, 2, 2), (4, 2, 2), (6, 2, 54))
        for name, shape in (("weight", (outputs, inputs, 3, 3)), ("bias", (outputs,)))
    },
)
CASES = dict(sorted([*CASES.items(), *convolutions(1), *convolutions(3)]))
every_module = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def built(case):
    module = case.build()
    return randomise(module) if case.state else module


def leaves(module, inputs):
    tensors = [x for x in torch.utils._pytree.tree_leaves(inputs) if getattr(x, "requires_grad", False)]
    return [*tensors, *module.parameters()]


def test_the_cases_cover_the_public_names():
    assert list(CASES) == nn.__all__


@every_module
def test_checkpoint_format(case):
    assert {name: tuple(value.shape) for name, value in case.build().state_dict().items()} == case.state


@every_module
def test_copies_compute_the_same(case):
    module, inputs = built(case), case.inputs()
    expected = module(*inputs)
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert torch.equal(twin(*inputs), expected)
        assert repr(twin) == repr(module)


@every_module
def test_compiles_as_one_graph(case, kernel_calls):
    torch.compiler.reset()
    module, inputs = built(case), case.inputs()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    actual = with_gradients(compiled(*inputs), leaves(module, inputs))
    assert kernel_calls[f"cpu.{case.operator}.forward"]
    torch.testing.assert_close(actual, with_gradients(module(*inputs), leaves(module, inputs)))


@every_module
def test_exports(case):
    module, inputs = built(case), case.inputs()
    program = torch.export.export(module, inputs)
    assert f"subpixel.{case.operator}" in str(program.graph)
    others = case.inputs()
    torch.testing.assert_close(program.module()(*others), module(*others))


@every_module
def test_builds_and_runs_without_memory(case):
    inputs = case.inputs()
    with torch.device("meta"):
        module = case.build()
    on_meta = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), inputs)
    assert module(*on_meta).shape == case.build()(*inputs).shape


def test_import_registers_every_operator_and_needs_no_peer():
    code = f"""
import sys, torch, subpixel.nn
for name in {sorted({case.operator for case in CASES.values()})}:
    getattr(torch.ops.subpixel, name)
assert not {{"torchvision", "mmcv", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
