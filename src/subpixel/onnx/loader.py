"""Loads an ONNX model as a trainable PyTorch module."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

import onnx
import torch
from torch import Tensor

from subpixel.onnx.checking import check
from subpixel.onnx.converters.table import CONVERTERS, Role
from subpixel.onnx.marks import Borrowing, borrowings, read_marks
from subpixel.onnx.module import OnnxModule
from subpixel.onnx.names import FreeNames
from subpixel.onnx.nodes import Node
from subpixel.onnx.order import inputs_of
from subpixel.onnx.reading import read_tensor, unwrapped
from subpixel.onnx.sizes import Held, as_tensor
from subpixel.onnx.sources import Source, read_model
from subpixel.onnx.subgraphs import linked, walk
from subpixel.onnx.weights import differentiable, is_weight_like, of_layers, trainable_among

_CPU = torch.device("cpu")
_LAYERS = (
    *("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"),
    *("com.microsoft.ConvTransposeWithDynamicPads", "mmcv.MMCVDeformConv2d"),
    "mmcv.MMCVModulatedDeformConv2d",
)


def load(
    path_or_model: Source,
    outputs: Sequence[str] | None = None,
    *,
    trainable: Literal["learned", "layers", "all"] = "learned",
) -> OnnxModule:
    """Load an ONNX model as a PyTorch module that runs at any size, trains and pickles.

    The module starts in eval mode, and is called with the graph's inputs, in order or by name. It
    returns one tensor, or a tuple for several. A sequence is a list, and an empty optional is None.

    Args:
        path_or_model: a file's path, its bytes, or an ``onnx.ModelProto``. External data is read
            only from the folder of the path, or of the file that it links to.
        outputs: names of the main graph's tensors to return in place of its outputs. Nodes and weights
            that they do not depend on are left out, supported or not.
        trainable: which stored tensors are parameters. ``"learned"`` takes those that the file marks as
            parameters, as PyTorch's default exporter does, and where it has no marks the layers' weights.
            ``"layers"`` ignores marks, and takes the weights and biases of convolutions, linear layers,
            normalisations, PRelu and embeddings. ``"all"`` takes anchors and tables too: any float tensor
            but scalars, scales, shapes and running statistics. The ``state_dict`` has the same keys each way.

    Raises:
        NotImplementedError: listing every operator, attribute and type that is not supported.
        ValueError: if the model is damaged, its external data is missing, or an output is unknown.

    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) {y = Relu(x)}'
    >>> sp.onnx.load(onnx.parser.parse_model(text))(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    if trainable not in ("learned", "layers", "all"):
        raise ValueError(f"trainable must be 'learned', 'layers' or 'all', got {trainable!r}")
    model, path = read_model(path_or_model)
    graph = model.graph
    inputs, names = inputs_of(graph), _output_names(graph, outputs)
    nodes, stored = check(model, names, path)

    used = _read_by(nodes, names)
    constants = {name: read_tensor(tensor, path) for name, tensor in stored.items() if name in used}
    marks = read_marks(model)
    borrowed = list(borrowings(graph, marks))
    nodes, weights, recomputed = _fold(nodes, names, constants, marks)
    frozen_reads = _separate(nodes, constants, weights, names)
    copies = _unmerge(nodes, constants, marks, borrowed, weights)
    if trainable == "learned":  # a marked parameter is one tensor, in all of its roles
        foreign = {(entry.reader, entry.parameter) for entry in borrowed}
        for node, slot, name in frozen_reads:
            if marks.get(name) and (node.outputs[0], name) not in foreign:
                node.inputs[slot] = name
    kept = _read_by(nodes, names).keys() - recomputed
    constants = {name: tensor for name, tensor in constants.items() if name in kept}

    # Every state_dict holds the weights. What else is learned, an older one lacks.
    flow = list(linked(nodes))
    candidates = trainable_among(flow, names, constants, weights.union(copies), marks)
    layers = of_layers(flow, inputs, candidates)
    learned = {name for name in candidates if marks.get(name, name in layers)}
    every = weights | {copy for copy, original in copies.items() if original in weights}
    trained = {"learned": learned, "layers": layers & (every | learned), "all": every}[trainable]
    additions = {name: copies.get(name) if name in every else None for name in (learned | every) - weights}
    holders = {value.name: unwrapped(value.type)[0] for value in graph.input}
    return OnnxModule(nodes, inputs, names, constants, trained, learned | every, additions, holders)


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
    nodes: list[Node], outputs: list[str], constants: dict[str, Tensor], marks: dict[str, bool]
) -> tuple[list[Node], set[str], set[str]]:
    """Move what depends on no input or weight into ``constants``, with the ``marks`` of what it came from.

    Returns the other nodes, the weights, and the constants that those nodes compute again, because they
    depend on a parameter that is no weight, such as a learned scalar.
    """
    flow = list(linked(nodes))
    trainable = differentiable(flow, outputs, Role.DATA)
    reached = differentiable(flow, outputs, Role.DATA, Role.SETTING)
    recomputed: set[str] = set()

    def is_weight(name: str) -> bool:
        return name in trainable and is_weight_like(constants[name])

    weights = set(filter(is_weight, constants))
    layers = (node for node in walk(nodes) if node.operator in _LAYERS)
    layer_weights = {name for node in layers for name in node.inputs[1:]}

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
        values: dict[str, Held] = {name: constants[name] for name in given}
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
        is_learned = any(marks.get(name) for name in given)
        if is_learned or (given and all(name in marks for name in given)):
            marks.update(dict.fromkeys(results, is_learned))
        if is_learned and weights.isdisjoint([*given, *results]) and not reached.isdisjoint(results):
            recomputed.update(results)
            return False
        return True

    return [node for node in nodes if not folds(node, may_not_run=False)], weights, recomputed


def _is_whole_number(tensor: Tensor) -> bool:
    """Say whether it is one whole number, like a hard swish's 3 and 6, which some exporters give an axis."""
    return tensor.numel() == 1 and tensor.item() % 1 == 0


def _separate(
    nodes: list[Node], constants: dict[str, Tensor], weights: set[str], outputs: list[str]
) -> list[tuple[Node, int, str]]:
    """Give a constant's other roles copies, which training a weight or a statistic cannot change.

    Returns the node, slot and weight of each copy that never changes.
    """
    frozen_reads = []
    readers = _read_by(nodes, outputs)
    free = FreeNames(lambda name: name in readers or name in constants)
    for node in walk(nodes):
        for slot, name, role in list(node.roles()):
            if name not in constants:
                continue
            if role is Role.NUMBERS:
                if constants[name].is_floating_point() or constants[name].dtype == torch.bool:
                    node.numbers[slot], node.inputs[slot] = constants[name].tolist(), ""
            elif (role in (Role.FIXED, Role.SETTING) and name in weights) or (
                role is Role.STATISTIC and readers[name] > 1
            ):
                copy = free.like(name)
                constants[copy], node.inputs[slot] = constants[name].clone(), copy
                if role is not Role.STATISTIC:
                    frozen_reads.append((node, slot, name))
    return frozen_reads


def _unmerge(
    nodes: list[Node],
    constants: dict[str, Tensor],
    marks: dict[str, bool],
    borrowed: Iterable[Borrowing],
    weights: set[str],
) -> dict[str, str]:
    """Give a node that borrows a parameter a copy, and mark that. Returns what each is a copy of."""
    makers = {name: node for node in nodes for name in node.outputs}
    readers = Counter(name for node in walk(nodes) for name in set(node.inputs))
    free = FreeNames(lambda name: name in readers or name in makers or name in constants)
    copies: dict[tuple[str, tuple[str, ...]], str] = {}
    for reader, parameter, owners, lost in borrowed:
        node, key = makers.get(reader), (parameter, owners)
        if node is None or parameter not in node.inputs or (parameter in weights and readers[parameter] == 1):
            continue  # the last reader keeps a weight, which has its key in a state_dict
        if key not in copies:
            copies[key] = free.like(lost or parameter)
            constants[copies[key]] = constants[parameter].clone()
            if lost or not owners:
                marks[copies[key]] = bool(lost)
        node.inputs = [copies[key] if name == parameter else name for name in node.inputs]
        readers[parameter] -= 1
    return {copy: parameter for (parameter, _), copy in copies.items()}
