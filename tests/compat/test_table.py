"""The table of targets agrees with their files, and what pickles name stays where it was."""

import pickle
import pkgutil

import pytest
import torch
from support.modules import patched

from subpixel.compat.hooks.table import TARGETS


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.file)
def test_a_targets_file_has_what_its_row_promises(target):
    file = target.load()
    assert not target.edits or callable(file.edit)
    assert bool(target.surrounds) == hasattr(file, "surround")
    assert bool(target.supplies) == (hasattr(file, "FUNCTIONS") or hasattr(file, "EXTRAS"))
    assert bool(target.marker) == bool(target.supplies and target.kind == "repository")
    assert not target.marker or target.marker in file.FUNCTIONS


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("extensions.dcnv2_layers", "DCN DCNv2 dcn_v2_conv dcn_v2_pooling _pool"),
        ("extensions.correlation_sampler", "SpatialCorrelationSampler"),
        ("extensions.old_torchvision", "new_empty_tensor output_size"),
        ("report", "Report Replaced Left"),
    ],
)
def test_paths_in_stored_pickles_still_load(module, names):
    for name in names.split():
        found = pkgutil.resolve_name(f"subpixel.compat.{module}:{name}")
        assert pickle.dumps(found, 0).startswith(f"csubpixel.compat.{module}\n{name}\n".encode())


def test_a_stand_in_takes_keywords_and_refuses_a_short_call():
    with patched():
        from MultiScaleDeformableAttention import ms_deform_attn_backward as backward
    value, levels = torch.tensor([2.0, 4]).view(1, 2, 1, 1), (torch.tensor([[1, 2]]), torch.tensor([0]))
    arguments = value, *levels, torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
    grads = backward(*arguments, im2col_step=64, grad_output=torch.ones(1, 1, 1))
    assert [grad.flatten()[0].item() for grad in grads] == [0.5, 4, 3]
    with pytest.raises(TypeError, match="grad_output"):
        backward(*arguments)
