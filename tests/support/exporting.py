"""Export through either of PyTorch's exporters. One is slow to start, so a model holds many calls."""

import io

import onnx
import pytest
import torch

from support.onnx_graphs import DYNAMO

# Both write the same nodes, and the default exporter takes seconds to optimise a few hundred.
MOSTLY_TORCHSCRIPT = pytest.mark.parametrize(
    "dynamo", [pytest.param(True, marks=pytest.mark.slow), False], ids=["dynamo", "torchscript"]
)


class Calls(torch.nn.Module):
    """Each of a dict of calls takes all the inputs, and gives one output."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.eval()

    def forward(self, inputs):
        return tuple(call(*inputs) for call in self.calls.values())


def export(calls, inputs, dynamic=(), *, dynamo=True, opset=None, **options):
    """Return a valid ``ModelProto``. ``dynamic`` lists the dynamic axes of each input."""
    model, arguments, options = Calls(calls), (list(inputs),), {"opset_version": opset, **options}
    if dynamo:
        if DYNAMO.args[0]:
            pytest.skip(DYNAMO.kwargs["reason"])
        shapes = ([dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic],) if dynamic else None
        program = torch.onnx.export(model, arguments, dynamic_shapes=shapes, verbose=False, **options)
        exported = program.model_proto
    else:
        names, file = [f"input{index}" for index in range(len(inputs))], io.BytesIO()
        shapes = {name: {axis: f"{name}_{axis}" for axis in axes} for name, axes in zip(names, dynamic)}  # noqa: B905
        torch.onnx.export(
            model, arguments, file, dynamo=False, input_names=names, dynamic_axes=shapes, **options
        )
        exported = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(exported, full_check=True)
    return exported
