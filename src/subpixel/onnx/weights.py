"""Which stored tensors can train, and which of those belong to a layer."""

import enum
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from subpixel.onnx.converters.table import Role
from subpixel.onnx.nodes import Node
from subpixel.onnx.reading import DTYPES

# The inputs that are the weight and the bias.
_AFFINE = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), (1, 2)),
    **dict.fromkeys(("DeformConv", "com.microsoft.ConvTransposeWithDynamicPads"), (1, 3)),
    "mmcv.MMCVDeformConv2d": (2, 3),
    "mmcv.MMCVModulatedDeformConv2d": (3, 4),
}
_INSTANCE_NORMS = ("InstanceNormalization", "mmdeploy.TRTInstanceNormalization")
_NORMS = tuple(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS"))
_PRODUCTS = ("Einsum", "MatMul")
_REARRANGING = ("Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_SELECTING = (*_REARRANGING, "Clip", "Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Where")


def differentiable(nodes: list[Node], outputs: list[str], *roles: Role) -> set[str]:
    """Return the tensors that a gradient of the outputs can reach, through inputs of these roles."""
    sources: defaultdict[str, list[str]] = defaultdict(list)
    for node in nodes:
        if node.operator != "Cast" or DTYPES[node.attributes["to"]].is_floating_point:
            for name in filter(None, node.outputs):
                sources[name] += (source for _, source, role in node.roles() if role in roles)
    return _reached(outputs, sources)


def is_weight_like(tensor: Tensor) -> bool:
    """Say whether an unmarked tensor may be a weight: scalars belong to formulas, and infinities to masks."""
    return _has_gradient(tensor) and tensor.ndim > 0 and bool(torch.stack(tensor.aminmax()).isfinite().all())


def _has_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1 and tensor.numel() > 0


def trainable_among(
    nodes: list[Node],
    outputs: list[str],
    constants: Mapping[str, Tensor],
    weights: set[str],
    marks: Mapping[str, bool],
) -> dict[str, Tensor]:
    """Return the constants that may be learned: weights, marked ones, slopes, and sources of a setting."""
    direct = differentiable(nodes, outputs, Role.DATA)
    reached = differentiable(nodes, outputs, Role.DATA, Role.SETTING)
    slopes = {node.inputs[1] for node in nodes if node.operator == "PRelu"}
    known = weights | slopes | {name for name, is_parameter in marks.items() if is_parameter}
    floats = {name: tensor for name, tensor in constants.items() if name in reached and _has_gradient(tensor)}
    known |= {name for name in floats.keys() - direct if is_weight_like(floats[name])}
    return {name: tensor for name, tensor in floats.items() if name in known}


def _reached(starts: Collection[str], steps: Mapping[str, list[str]]) -> set[str]:
    """Return the names that ``steps`` lead to from ``starts``, those included. The steps may form cycles."""
    reached, pending = set(starts), list(starts)
    while pending:
        new = set(steps.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached


def _data(node: Node) -> list[str]:
    return [name for _, name, role in node.roles() if role is Role.DATA]


class _Form(enum.Enum):
    """What a stored tensor must be, to be a weight in some place."""

    ANY = enum.auto()
    VECTOR = enum.auto()  # one value a channel, unlike a table of positions or anchors
    MATRIX = enum.auto()  # unlike the fixed vector of a weighted sum
    TABLE = enum.auto()  # of several rows and columns

    def fits(self, tensor: Tensor) -> bool:
        axes = sum(length > 1 for length in tensor.shape)
        fitting = {_Form.VECTOR: axes <= 1, _Form.MATRIX: tensor.ndim > 1, _Form.TABLE: axes > 1}
        return fitting.get(self, True)


def of_layers(nodes: list[Node], inputs: Collection[str], weights: Mapping[str, Tensor]) -> set[str]:
    """Return those of ``weights`` that a layer reads, as they are or through nodes that read no input."""
    flow = _Flow(nodes, inputs)
    forms: defaultdict[str, set[_Form]] = defaultdict(set)
    for node in nodes:
        for name, form in flow.places(node):
            forms[name].add(form)
    for node in reversed(nodes):
        if flow.varying.isdisjoint(node.outputs):
            asked = {form for name in node.outputs for form in forms[name]}
            for name in _data(node):
                forms[name] |= asked
    return {name for name, tensor in weights.items() if any(form.fits(tensor) for form in forms[name])}


class _Flow:
    """Traces where each tensor comes from, to recognise the layers. Ask it about the nodes in order."""

    def __init__(self, nodes: list[Node], inputs: Collection[str]) -> None:
        results: defaultdict[str, list[str]] = defaultdict(list)
        for node in nodes:
            if node.operator not in ("Shape", "Size", "SequenceLength"):
                for name in node.inputs[:1] if node.operator == "CastLike" else node.inputs:
                    results[name] += filter(None, node.outputs)
        made_by = {name: node.operator for node in nodes for name in node.outputs}
        self.varying = _reached(inputs, results)  # with the inputs' values, not just with their shapes
        selections = {
            name: [result for result in names if made_by[result] in _SELECTING]
            for name, names in results.items()
        }
        self._tokens = _reached(inputs, selections)  # parts of an input, unlike indices that the model finds
        self._makers: dict[str, Node | None] = dict.fromkeys(inputs)  # looking through rearrangements
        self._unbiased: set[str] = set()  # results of a layer that has had no bias yet
        for node in nodes:
            maker = self._makers.get(node.inputs[0], node) if node.operator in _REARRANGING else node
            self._makers.update(dict.fromkeys(node.outputs, maker))
        # Exporters spell group normalisation as a fixed InstanceNormalization of a reshaped tensor.
        scaled = (self._makers.get(name) for node in nodes if self._scales(node) for name in node.inputs)
        reshaped = {node.outputs[0] for node in nodes if node.operator == "Reshape"}
        self._grouped = {
            node.outputs[0]
            for node in scaled
            if node and node.operator == "InstanceNormalization" and node.inputs[0] in reshaped
        }

    def places(self, node: Node) -> Iterator[tuple[str, _Form]]:
        """Yield the inputs of ``node`` that are a layer's weight, if they are stored in the right form."""
        operator, inputs = node.operator, node.inputs
        if operator in _AFFINE:
            weight, bias = _AFFINE[operator]
            yield inputs[weight], _Form.ANY
            if len(inputs) > bias and inputs[bias]:
                yield inputs[bias], _Form.VECTOR
            else:
                self._unbiased.update(node.outputs)
        elif operator in (*_NORMS, "PRelu") and node.outputs[0] not in self._grouped:
            yield from ((name, _Form.ANY) for name in _data(node) if name != inputs[0])
        elif operator in _PRODUCTS and not self.varying.issuperset(inputs):
            if self.varying.isdisjoint(inputs):  # a layer on learned queries, or a table's outer product
                yield inputs[-1], _Form.TABLE
            else:
                yield from ((name, _Form.MATRIX) for name in inputs)
            self._unbiased.update(node.outputs)
        elif operator == "Gather" and inputs[1] in self._tokens:
            yield inputs[0], _Form.TABLE  # an embedding of an input's tokens
        elif self._scales(node):
            yield from ((name, _Form.ANY) for name in inputs)
            self._unbiased.update(node.outputs)
        elif operator == "Add":
            for result, name in (inputs, inputs[::-1]):
                if (maker := self._makers.get(result)) and maker.outputs[0] in self._unbiased:
                    yield name, _Form.VECTOR

    def _scales(self, node: Node) -> bool:
        """Say whether ``node`` is the gain of a normalisation that is spelled out."""
        if node.operator != "Mul" or self.varying.issuperset(node.inputs):
            return False
        return any(self._is_normalised(name) for name in node.inputs)

    def _is_normalised(self, name: str) -> bool:
        if self._made_by(name, *_INSTANCE_NORMS):
            return True
        if (product := self._made_by(name, "Mul")) and self.varying.issuperset(product.inputs):
            return any(self._divides_by_root(factor) for factor in product.inputs)
        return self._divides_by_root(name)

    def _divides_by_root(self, name: str) -> bool:
        quotient = self._made_by(name, "Div", "Reciprocal")
        return quotient is not None and self._made_by(quotient.inputs[-1], "Sqrt") is not None

    def _made_by(self, name: str, *operators: str) -> Node | None:
        """Return the node that computes a varying tensor, if it is one of ``operators``."""
        node = self._makers.get(name)
        return node if node and node.operator in operators and name in self.varying else None
