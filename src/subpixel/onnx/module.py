"""The PyTorch module that runs an imported graph."""

import itertools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from subpixel.onnx.converters.table import Role
from subpixel.onnx.nodes import Node
from subpixel.onnx.sizes import INTEGERS, MAX_LENGTH, Sizes


class OnnxModule(nn.Module):
    """An ONNX graph. Call it with the graph's inputs, in order.

    Attributes:
        input_names: the graph's inputs.
        output_names: the tensors returned.
    """

    def __init__(
        self,
        nodes: list[Node],
        input_names: list[str],
        output_names: list[str],
        constants: dict[str, Tensor],
        weights: Collection[str],
    ) -> None:
        super().__init__()
        self.input_names, self.output_names = tuple(input_names), tuple(output_names)
        self._nodes = nodes
        self._last_reads = _last_reads(nodes, output_names)
        self._sizes: dict[str, Sizes] = {}
        self._attributes: dict[str, str] = {}  # under which name each tensor is registered
        statistics = {name for node in nodes for _, name, role in node.roles() if role is Role.STATISTIC}
        self._foreign_statistics = statistics - constants.keys()
        for name, tensor in constants.items():
            if tensor.dtype in INTEGERS and tensor.ndim < 2 and tensor.numel() <= MAX_LENGTH:
                self._sizes[name] = Sizes.of(tensor.tolist(), tensor.dtype)
            elif name in weights:
                self.register_parameter(self._claim(name), nn.Parameter(tensor))
            else:
                self.register_buffer(self._claim(name), tensor, persistent=name in statistics)
        self.eval()

    def _claim(self, name: str) -> str:
        """A free attribute name that resembles a tensor's."""
        attribute = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while hasattr(self, attribute):
            attribute += "_"
        self._attributes[name] = attribute
        return attribute

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        if len(inputs) != len(self.input_names):
            raise TypeError(f"the model takes the inputs {self.input_names}, got {len(inputs)} arguments")
        values: dict[str, Any] = {name: getattr(self, stored) for name, stored in self._attributes.items()}
        for name, input in zip(self.input_names, inputs, strict=True):
            if not isinstance(input, Tensor):
                raise TypeError(f"input {name!r} must be a torch.Tensor, got {type(input).__name__}")
            values[name] = input
        first = next(itertools.chain(inputs, values.values()), None)
        device = torch.device("cpu") if first is None else first.device
        values.update(self._sizes)

        for node, finished in zip(self._nodes, self._last_reads, strict=True):
            for name in self._foreign_statistics.intersection(node.inputs):
                values[name] = values[name].detach().clone()  # training updates it, and it is not ours
            node.run(values, self.training, device)
            for name in finished:
                del values[name]
        results = (values[name] for name in self.output_names)
        tensors = tuple(value.tensor(device) if isinstance(value, Sizes) else value for value in results)
        return tensors[0] if len(tensors) == 1 else tensors

    def extra_repr(self) -> str:
        return f"inputs={self.input_names}, outputs={self.output_names}, nodes={len(self._nodes)}"


def _last_reads(nodes: list[Node], outputs: list[str]) -> list[set[str]]:
    """For each node, the tensors that can be freed after it."""
    later, finished = {"", *outputs}, []
    for node in reversed(nodes):
        finished.append({*node.inputs, *node.outputs} - later)
        later.update(node.inputs)
    return finished[::-1]
