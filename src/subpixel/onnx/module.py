"""The PyTorch module that runs an imported graph."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from subpixel.onnx.converters.table import Role
from subpixel.onnx.names import FreeNames, ascii_identifier, identifier
from subpixel.onnx.nodes import Node, run, settle
from subpixel.onnx.sizes import INTEGERS, MAX_LENGTH, Sizes, Value, as_tensor
from subpixel.onnx.subgraphs import walk


class OnnxModule(nn.Module):
    """An ONNX graph. Call it with the graph's inputs, in order or by name.

    Attributes:
        input_names: the graph's inputs.
        output_names: the tensors returned.
    """

    _holders: Mapping[str, Sequence[str]] = MappingProxyType({})  # older pickles have none of their own
    _additions: Mapping[str, str | Tensor] = MappingProxyType({})
    _version = 2  # of the state_dict. Version 1 lacks the additions

    def __init__(
        self,
        nodes: list[Node],
        input_names: list[str],
        output_names: list[str],
        constants: dict[str, Tensor],
        weights: Collection[str],
        saved: Collection[str],
        additions: Mapping[str, str | None],
        holders: dict[str, list[str]],
    ) -> None:
        """Register the constants: ``weights`` as parameters, and ``saved`` in the ``state_dict``.

        Version 1 did not save the ``additions``. For each it read the named weight, or else the file's value.
        """
        super().__init__()
        self.input_names, self.output_names = tuple(input_names), tuple(output_names)
        self._nodes = nodes
        self._holders = holders  # whether each input is an optional, a sequence or both
        self._sizes: dict[str, Sizes] = {}
        self._attributes: dict[str, str] = {}  # under which name each tensor is registered
        statistics = {
            name for node in walk(nodes) for _, name, role in node.roles() if role is Role.STATISTIC
        }
        self._foreign_statistics = statistics - constants.keys()
        self._last_reads = settle(nodes, output_names, self._foreign_statistics)
        free = FreeNames(lambda attribute: hasattr(self, attribute))
        for name, tensor in constants.items():
            is_size = tensor.dtype in INTEGERS and tensor.numel() <= MAX_LENGTH
            if tensor.ndim < 2 and (is_size or (tensor.dtype == torch.bool and tensor.numel() == 1)):
                self._sizes[name] = Sizes.of(tensor.tolist(), tensor.dtype)
            elif name in weights:
                self.register_parameter(self._claim(name, free), nn.Parameter(tensor))
            else:
                is_saved = name in statistics or name in saved
                self.register_buffer(self._claim(name, free), tensor, persistent=is_saved)
        self._additions = {
            self._attributes[name]: self._attributes[weight] if weight else constants[name].clone()
            for name, weight in additions.items()
        }
        if not all(name.isascii() for name in self._attributes):
            if hasattr(self, "register_load_state_dict_pre_hook"):  # from PyTorch 2.5
                self.register_load_state_dict_pre_hook(rename_ascii_keys)
            else:
                self._register_load_state_dict_pre_hook(rename_ascii_keys, with_module=True)
        self.eval()

    def _claim(self, name: str, free: FreeNames) -> str:
        """Choose, record and return a free attribute name that resembles the tensor's name."""
        self._attributes[name] = free.like(identifier(name))
        return self._attributes[name]

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, int],
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        """Load a state. For a whole one of version 1, give the additions the values that it ran with."""
        lacking: list[str] = []
        super()._load_from_state_dict(state, prefix, metadata, strict, lacking, *rest)
        if metadata.get("version", 1) > 1 or set(lacking) != {prefix + name for name in self._additions}:
            missing += lacking
            return
        with torch.no_grad():
            for name, source in self._additions.items():
                getattr(self, name).copy_(getattr(self, source) if isinstance(source, str) else source)

    def forward(self, /, *inputs: Value, **named: Value) -> Value | tuple[Value, ...]:
        given = zip(self.input_names, _in_order(self.input_names, inputs, named), strict=True)
        values: dict[str, Any] = {name: _checked(name, x, self._holders.get(name, ())) for name, x in given}
        values.update((name, getattr(self, stored)) for name, stored in self._attributes.items())
        tensors = (x for value in values.values() for x in (value if isinstance(value, list) else [value]))
        device = next((x.device for x in tensors if x is not None), torch.device("cpu"))
        values.update(self._sizes)
        run(self._nodes, self._last_reads, self._foreign_statistics, values, self.training, device)
        results = tuple(as_tensor(values[name], device) for name in self.output_names)
        return results[0] if len(results) == 1 else results

    def extra_repr(self) -> str:
        return f"inputs={self.input_names}, outputs={self.output_names}, nodes={len(self._nodes)}"


def rename_ascii_keys(module: OnnxModule, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Rename a state's ASCII-only keys to today's. Pickled models refer to this hook by its name."""
    own = set(module._attributes.values())
    found = {key.removeprefix(prefix) for key in state if key.startswith(prefix)}
    if not all(key.isascii() for key in found):
        return
    free = FreeNames(lambda attribute: attribute not in own and hasattr(module, attribute))
    renamed = {free.like(ascii_identifier(name)): new for name, new in module._attributes.items()}
    # One key can be in both spellings, for different tensors. The spelling that explains more keys holds.
    saved = module.state_dict().keys()
    renamed = {old: new for old, new in renamed.items() if old in found and new in saved}
    if len(renamed) > len(found & saved):
        state.update({prefix + new: state.pop(prefix + old) for old, new in renamed.items()})


def _in_order(
    names: tuple[str, ...], inputs: tuple[Value, ...], named: dict[str, Value]
) -> tuple[Value, ...]:
    """Return the arguments of a call, in the order of ``names``."""
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        raise TypeError(f"the model takes the inputs {names}, got a mapping: pass it as model(**inputs)")
    rest = names[len(inputs) :]
    if len(inputs) > len(names) or set(named) != set(rest):
        keywords = f" and the keywords {tuple(named)}" if named else ""
        raise TypeError(f"the model takes the inputs {names}, got {len(inputs)} arguments{keywords}")
    return (*inputs, *[named[name] for name in rest])


def _checked(name: str, input: object, holders: Sequence[str]) -> Value:
    if input is None and "optional" in holders:
        return None
    if "sequence" not in holders:
        if not isinstance(input, Tensor):
            raise TypeError(f"input {name!r} must be a torch.Tensor, got {type(input).__name__}")
        return input
    if not isinstance(input, (list, tuple)) or not all(isinstance(x, Tensor) for x in input):
        raise TypeError(f"input {name!r} is a sequence, and must be a list of torch.Tensor")
    return list(input)
