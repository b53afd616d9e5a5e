"""The standard ONNX backend interface, on NumPy arrays. Pass this module to ``onnx.backend.test``.

>>> node = onnx.helper.make_node("Relu", ["x"], ["y"])
>>> sp.onnx.backend.run_node(node, [np.float32([-1, 2])])["y"]
array([0., 2.], dtype=float32)
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.backend.base import BackendRep, namedtupledict

from subpixel.onnx.loader import load
from subpixel.onnx.module import OnnxModule
from subpixel.onnx.reading import from_numpy, to_numpy
from subpixel.onnx.sizes import Value
from subpixel.onnx.sources import Source

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Inputs = np.ndarray | Sequence[object] | Mapping[str, object]
Outputs = tuple[Any, ...]  # each is an array, a list of arrays for a sequence, or None for an empty optional


class PreparedModel(BackendRep):
    """A loaded model, to run many times."""

    def __init__(self, module: OnnxModule, device: str) -> None:
        self._module, self._device = module.to(device), device
        self._results = namedtupledict("Outputs", module.output_names)

    def run(self, inputs: Inputs, **kwargs: object) -> Outputs:
        """Run on arrays given in order or by name. The results can be indexed either way too."""
        names = self._module.input_names
        if isinstance(inputs, Mapping):
            if set(inputs) != set(names):
                raise ValueError(f"inputs must have the keys {names}, got {tuple(inputs)}")
            inputs = [inputs[name] for name in names]
        arrays = [inputs] if isinstance(inputs, (np.ndarray, np.generic, torch.Tensor)) else inputs
        holders = itertools.chain((self._module._holders[name] for name in names), itertools.repeat(()))
        with torch.no_grad():
            results = self._module(*itertools.starmap(self._value, zip(arrays, holders, strict=False)))
        return self._results(*map(_arrays, results if isinstance(results, tuple) else (results,)))

    def _value(self, array: object, holders: Sequence[str]) -> Value:
        if array is None and "optional" in holders:
            return None
        if "sequence" in holders and isinstance(array, (list, tuple)):
            return [self._tensor(element) for element in array]
        return self._tensor(array)

    def _tensor(self, array: object) -> torch.Tensor:
        return (array if isinstance(array, torch.Tensor) else from_numpy(np.asarray(array))).to(self._device)


def _arrays(value: Value) -> Any:
    if isinstance(value, list):
        return [to_numpy(element) for element in value]
    return None if value is None else to_numpy(value)


def supports_device(device: str) -> bool:
    """Say whether ``device``, such as ``"CPU"`` or ``"CUDA:1"``, is present."""
    kind, _, index = device.upper().partition(":")
    count = {"CPU": 1, "CUDA": torch.cuda.device_count()}.get(kind, 0)
    return (index or "0").isdecimal() and int(index or "0") < count


def prepare(model: Source, device: str = "CPU", **kwargs: object) -> PreparedModel:
    """Load a model onto a device. Other keywords are the interface's, and have no effect."""
    if not supports_device(device):
        raise ValueError(f"device must be 'CPU' or a CUDA device that is present, got {device!r}")
    return PreparedModel(load(model), device.lower())


def is_compatible(model: Source, device: str = "CPU", **kwargs: object) -> bool:
    """Say whether the device is present, and everything in the model is supported."""
    try:
        load(model)
    except NotImplementedError:
        return False
    return supports_device(device)


def run_model(model: Source, inputs: Inputs, device: str = "CPU", **kwargs: object) -> Outputs:
    """Load a model and run it once."""
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Inputs, device: str = "CPU", outputs_info: object = None, **kwargs: Any
) -> Outputs:
    """Run one node, at the keyword ``opset_version`` or else the newest opset."""
    opset = onnx.helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
    taken, given = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (node.input, node.output)
    )
    if re.search("Sequence|Optional", node.op_type):  # elsewhere, a list is an array's numbers
        values = [inputs.get(entry.name) for entry in taken] if isinstance(inputs, Mapping) else inputs
        for entry, value in zip(taken, values, strict=False):
            if value is None:
                entry.type.optional_type.SetInParent()
            elif isinstance(value, list) and all(isinstance(x, (np.ndarray, torch.Tensor)) for x in value):
                entry.type.sequence_type.SetInParent()
    graph = onnx.helper.make_graph([node], "node", taken, given)
    return run_model(onnx.helper.make_model(graph, opset_imports=[opset]), inputs, device)
