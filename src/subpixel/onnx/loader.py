"""Import: from an ONNX model to a trainable module."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import onnx
import torch
from torch import Tensor

from subpixel.onnx.checking import check
from subpixel.onnx.converters.table import CONVERTERS, Role
from subpixel.onnx.module import OnnxModule
from subpixel.onnx.names import FreeNames
from subpixel.onnx.nodes import Node
from subpixel.onnx.order import inputs_of
from subpixel.onnx.reading import read_tensor, unwrapped
from subpixel.onnx.sizes import as_tensor
from subpixel.onnx.sources import Source, read_model
from subpixel.onnx.subgraphs import linked, walk
from subpixel.onnx.weights import differentiable, of_layers

_CPU = torch.device("cpu")
_LAYERS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu")


def load(
    path_or_model: Source,
    outputs: Sequence[str] | None = None,
    *,
    trainable: Literal["all", "layers"] = "all",
) -> torch.nn.Module:
    """Load an ONNX model as a PyTorch module that runs at any size, trains and pickles.

    The module starts in eval mode, and is called with the graph's inputs, in order or by name. It
    returns one tensor, or a tuple for several. A sequence is a list, and an empty optional is None.
    Float weights are its parameters, whether they are initializers or ``Constant`` nodes, in branches
    and loops too. Scalars, scales, shapes and running statistics are not.

    Args:
        path_or_model: a file's path, its bytes, or an ``onnx.ModelProto``. External data is read
            only from the folder of the path.
        outputs: names of the main graph's tensors to return in place of its outputs. Nodes and weights
            that they do not depend on are left out, supported or not.
        trainable: ``"all"``; or ``"layers"``, for only the weights and biases of convolutions, linear
            layers, normalisations, PRelu and embeddings. Anchors, position tables and frozen scales
            are then buffers. The ``state_dict`` has the same keys either way.

    Raises:
        NotImplementedError: listing every operator, attribute and type that is not supported.
        ValueError: if the model is damaged, its external data is missing, or an output is unknown.
    """
    if trainable not in ("all", "layers"):
        raise ValueError(f"trainable must be 'all' or 'layers', got {trainable!r}")
    model, path = read_model(path_or_model)
    graph = model.graph
    inputs, names = inputs_of(graph), _output_names(graph, outputs)
    nodes, stored = check(model, names, path)

    used = _read_by(nodes, names)
    constants = {name: read_tensor(tensor, path) for name, tensor in stored.items() if name in used}
    nodes, weights = _fold(nodes, constants, differentiable(list(linked(nodes)), names))
    _separate(nodes, constants, weights, names)
    used = _read_by(nodes, names)
    constants = {name: tensor for name, tensor in constants.items() if name in used}
    trained = weights
    if trainable == "layers":
        candidates = {name: constants[name] for name in weights if name in used}
        trained = of_layers(list(linked(nodes)), inputs, candidates)
    holders = {value.name: unwrapped(value.type)[0] for value in graph.input}
    return OnnxModule(nodes, inputs, names, constants, trained, weights - trained, holders)


def _output_names(graph: onnx.GraphProto, outputs: Sequence[str] | None) -> list[str]:
    if outputs is None:
        return [value.name for value in graph.output]
    if not isinstance(outputs, (list, tuple)) or not all(isinstance(name, str) for name in outputs):
        raise TypeError(f"outputs must be a list of tensor names, got {outputs!r}")
    known = {name for node in graph.node for name in node.output if name}
    known.update(value.name for value in (*graph.input, *graph.initializer))
    if not outputs or not known.issuperset(outputs):
        unknown = [name for name in outputs if name not in known]
        raise ValueError(f"outputs must name one or more tensors of the graph; it has none called {unknown}")
    return list(outputs)


def _read_by(nodes: list[Node], outputs: list[str]) -> Counter[str]:
    readers = Counter(outputs)
    for node in walk(nodes):
        readers.update([*node.inputs, *(name for graph in node.graphs.values() for name in graph.outputs)])
    return readers


def _fold(
    nodes: list[Node], constants: dict[str, Tensor], trainable: set[str]
) -> tuple[list[Node], set[str]]:
    """Move what depends on no input or weight into ``constants``. Returns the other nodes and the weights."""

    def is_weight(name: str) -> bool:
        tensor = constants[name]
        if name not in trainable or not tensor.is_floating_point() or tensor.dtype.itemsize == 1:
            return False
        # A scalar is part of a formula, and an infinity part of a mask.
        return tensor.ndim > 0 and tensor.numel() > 0 and bool(torch.stack(tensor.aminmax()).isfinite().all())

    weights = set(filter(is_weight, constants))
    layer_weights = {name for node in walk(nodes) if node.operator in _LAYERS for name in node.inputs[1:]}

    def folds(node: Node, may_not_run: bool) -> bool:
        for graph in node.graphs.values():
            graph.nodes = [inner for inner in graph.nodes if not folds(inner, may_not_run=True)]
        given = [name for name in node.inputs if name]
        # Exporters store equal weights once, and give the other users an Identity of it.
        is_copy = node.operator == "Identity"
        if (
            not all(name in constants for name in given)
            or (not is_copy and not weights.isdisjoint(given))
            or "training" in CONVERTERS[node.operator].parameters
            or node.graphs
        ):
            return False
        values: dict[str, Any] = {name: constants[name] for name in given}
        try:
            node.run(values, training=False, device=_CPU)
        except Exception:
            if may_not_run and node.operator != "Constant":  # it is a fault only if the branch is taken
                return False
            raise
        results = {name: as_tensor(values[name], _CPU) for name in node.outputs if name}
        if not all(isinstance(value, Tensor) for value in results.values()):
            return False
        for name, value in results.items():
            is_fresh = node.operator in ("Constant", "ConstantOfShape")
            constants[name] = value if is_fresh else value.clone(memory_format=torch.contiguous_format)
            if is_weight(name) and (
                name in layer_weights
                or (is_copy and given[0] in weights)
                or (node.operator == "Constant" and not _is_whole_number(value))
            ):
                weights.add(name)
        return True

    return [node for node in nodes if not folds(node, may_not_run=False)], weights


def _is_whole_number(tensor: Tensor) -> bool:
    """Such as the 3 and 6 of a hard swish, which some exporters write with an axis."""
    return tensor.numel() == 1 and tensor.item() % 1 == 0


def _separate(nodes: list[Node], constants: dict[str, Tensor], weights: set[str], outputs: list[str]) -> None:
    """Give a constant's other roles copies, which training a weight or a statistic cannot change."""
    readers = _read_by(nodes, outputs)
    free = FreeNames(lambda name: name in readers or name in constants)
    for node in walk(nodes):
        for slot, name, role in list(node.roles()):
            if name not in constants:
                continue
            if role is Role.NUMBERS:
                if constants[name].is_floating_point() or constants[name].dtype == torch.bool:
                    node.numbers[slot], node.inputs[slot] = constants[name].tolist(), ""
            elif (role is Role.FIXED and name in weights) or (role is Role.STATISTIC and readers[name] > 1):
                copy = free.like(name)
                constants[copy], node.inputs[slot] = constants[name].clone(), copy
