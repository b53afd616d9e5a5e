"""RoI Align of volumes exports as RoiAlign on their planes."""

import io

import onnx
import pytest
import torch
from support.onnx_graphs import DYNAMO, in_onnxruntime
from torch.export import Dim

import subpixel as sp

pytestmark = DYNAMO
OPTIONS = [
    {"sampling_ratio": 2, "aligned": True, "spatial_scale": 0.3},
    {"sampling_ratio": 3, "spatial_scale": 0.5},
    {"sampling_ratio": 2, "mode": "max"},
    {"sampling_ratio": 2, "mode": "onnx_max", "aligned": True},
    {"sampling_ratio": 1, "position_sensitive": True},
]


class Pools(torch.nn.Module):
    def __init__(self, options):
        super().__init__()
        self.layers = torch.nn.ModuleList(sp.nn.RoIAlign3d((2, 1, 3), **each) for each in options)
        self.eval()

    def forward(self, volume, boxes):
        return [layer(volume, boxes) for layer in self.layers]


def inputs(batch, size, count):
    """Boxes of which some are padding, and many thin or partly outside."""
    low = torch.rand(count, 3) * 9 - 3
    index = torch.randint(-1, batch, (count, 1))
    return torch.randn(batch, 6, *size), torch.cat([index, low, low + 9 * torch.rand(count, 3) ** 2], 1)


def test_the_file_gives_our_values_at_any_size():
    model, dynamic = Pools(OPTIONS), (dict.fromkeys((0, 2, 3, 4), Dim.DYNAMIC), {0: Dim.DYNAMIC})
    file = torch.onnx.export(
        model, inputs(2, (4, 5, 6), 3), dynamo=True, dynamic_shapes=dynamic, verbose=False
    )
    onnx.checker.check_model(file.model_proto, full_check=True)
    for run in in_onnxruntime(file.model_proto), sp.onnx.load(file.model_proto):
        for arguments in inputs(3, (5, 4, 7), 40), inputs(1, (1, 2, 3), 9):
            torch.testing.assert_close(list(run(*arguments)), model(*arguments))


def test_what_cannot_be_exported_is_refused_by_name():
    arguments = inputs(2, (4, 5, 6), 3)
    with pytest.raises(torch.onnx.OnnxExporterError, match="roi_align3d with adaptive sampling"):
        torch.onnx.export(Pools([{}]), arguments, dynamo=True, verbose=False)
    with pytest.raises(NotImplementedError, match="roi_align3d with dynamo=False"):
        torch.onnx.export(Pools(OPTIONS[:1]), arguments, io.BytesIO(), dynamo=False)
