import importlib
import types

import pytest
import torch
from support.modules import assert_same_gradients, gradients_of, patched, randomise, with_gradients
from support.peers import OWN_BACKBONE, require
from torch.testing import assert_close

from subpixel.compat.targets import transformers as target

SMALL = {"d_model": 32, "num_queries": 6, "num_labels": 3, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
STAGES = {
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 16, 32],
    "depths": [1, 1, 1, 1],
    "out_indices": [2, 3, 4],
}
LEVELS = [(3, 5), (2, 3)]


def deformable_detr(library):
    backbone = library.ResNetConfig(**STAGES)
    config = library.DeformableDetrConfig(
        backbone_config=backbone, encoder_layers=2, decoder_layers=2, **OWN_BACKBONE, **SMALL
    )
    return library.DeformableDetrForObjectDetection(config), 4


def rt_detr(library):
    encoder = {"encoder_in_channels": [16, 16, 32], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    config = library.RTDetrConfig(
        backbone_config=library.RTDetrResNetConfig(**STAGES), decoder_layers=2, **encoder, **SMALL
    )
    return library.RTDetrForObjectDetection(config), 2


def modeling(name):
    require("transformers")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


@pytest.mark.parametrize("build", [deformable_detr, rt_detr])
def test_same_outputs_and_gradients(build, kernel_calls):
    model, layers = build(require("transformers"))
    model = randomise(randomise(model, std=0.05), "sampling_offsets", "attention_weights").double().eval()
    pixels = torch.randn(2, 3, 64, 96, dtype=torch.float64)

    def run():
        output = model(pixel_values=pixels)
        result = torch.cat([output.logits, output.pred_boxes], -1)
        return result, gradients_of(model, result.sin().sum())

    expected = run()
    assert not kernel_calls
    with patched():
        actual = run()
    assert kernel_calls == {"cpu.deform_attention.forward": layers, "cpu.deform_attention.backward": layers}
    assert_close(actual[0], expected[0])
    assert_same_gradients(actual[1], expected[1], 1e-7)
    assert any("sampling_offsets" in name and value.any() for name, value in actual[1].items())


@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_file_imported_while_patched(autocast, kernel_calls):
    value = torch.randn(2, 21, 2, 4).to(torch.bfloat16 if autocast else torch.float32)
    arguments = value, LEVELS, torch.rand(2, 5, 2, 2, 3, 2), torch.rand(2, 5, 2, 2, 3).to(value.dtype)
    with torch.autocast("cpu", enabled=autocast):
        with patched():
            actual = modeling("mask2former").multi_scale_deformable_attention(*arguments)
        expected = modeling("mask2former").multi_scale_deformable_attention(*arguments)
    assert_close(actual, expected, check_stride=True)
    assert kernel_calls == {"cpu.deform_attention.forward": 1}


@pytest.mark.parametrize(
    ("points", "method", "calls"), [([3, 3], "default", 1), ([2, 4], "default", 1), ([2, 4], "discrete", 0)]
)
def test_a_point_count_for_each_level(points, method, calls, kernel_calls):
    module = modeling("rt_detr_v2")
    value, locations, weights = torch.randn(2, 21, 2, 4), torch.rand(2, 5, 2, 6, 2), torch.rand(2, 5, 2, 6)
    leaves = [x.requires_grad_() for x in ((value, weights, locations) if calls else (value, weights))]

    def run():
        result = module.multi_scale_deformable_attention_v2(value, LEVELS, locations, weights, points, method)
        return with_gradients(result, leaves)

    with patched():
        actual = run()
    assert_close(actual, run())
    assert kernel_calls["cpu.deform_attention.forward"] == calls


def test_a_form_that_subpixel_lacks_stays_in_one_compiled_graph(kernel_calls):
    attend = modeling("rt_detr_v2").multi_scale_deformable_attention_v2
    samples = torch.rand(2, 5, 2, 6, 2), torch.rand(2, 5, 2, 6)
    arguments = torch.randn(2, 21, 2, 4), LEVELS, *samples, [2, 4], "discrete"
    torch.compiler.reset()
    with patched():
        found = torch.compile(lambda: attend(*arguments), fullgraph=True, backend="eager")()
    assert_close(found, attend(*arguments))
    assert not kernel_calls


def test_an_unknown_signature_is_left_alone():
    module = types.ModuleType("transformers.models.future.modeling_future")
    module.multi_scale_deformable_attention = theirs = lambda value, locations: value
    code = theirs.__code__
    with patched(), pytest.warns(UserWarning, match="alone"):
        target.edit(module)
        assert theirs.__code__ is code
