"""RoI Align of volumes exports as RoiAlign on their planes."""

import pytest
import torch
from support.exporting import Calls, export
from support.onnx_graphs import in_onnxruntime

import subpixel as sp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
OPTIONS = [
    {"sampling_ratio": 2, "aligned": True, "spatial_scale": 0.3},
    {"sampling_ratio": 3, "spatial_scale": 0.5},
    {"sampling_ratio": 2, "mode": "max"},
    {"sampling_ratio": 2, "mode": "onnx_max", "aligned": True},
    {"sampling_ratio": 1, "position_sensitive": True},
]


def pools(options):
    return {str(each): sp.nn.RoIAlign3d((2, 1, 3), **each) for each in options}


def inputs(batch, size, count):
    """Boxes of which some are padding, and many thin or partly outside."""
    low = torch.rand(count, 3) * 9 - 3
    index = torch.randint(-1, batch, (count, 1))
    return torch.randn(batch, 6, *size), torch.cat([index, low, low + 9 * torch.rand(count, 3) ** 2], 1)


@pytest.mark.parametrize(("dynamo", "opset"), [(True, None), (False, 11), (False, 16)])
def test_the_file_gives_our_values_at_any_size(dynamo, opset):
    calls = pools(OPTIONS)
    model = export(calls, inputs(2, (4, 5, 6), 3), [(0, 2, 3, 4), (0,)], dynamo=dynamo, opset=opset)
    for run in in_onnxruntime(model), sp.onnx.load(model):
        for arguments in inputs(3, (5, 4, 7), 40), inputs(1, (1, 2, 3), 9), inputs(1, (2, 2, 3), 0):
            torch.testing.assert_close(tuple(run(*arguments)), Calls(calls)(arguments))


@pytest.mark.parametrize("dynamo", [True, False])
def test_what_cannot_be_exported_is_refused_by_name(dynamo):
    error = torch.onnx.OnnxExporterError if dynamo else NotImplementedError
    with pytest.raises(error, match="roi_align3d with adaptive sampling"):
        export(pools([{}]), inputs(2, (4, 5, 6), 3), dynamo=dynamo)
