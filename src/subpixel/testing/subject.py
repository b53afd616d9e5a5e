"""The user's callable as a function from named tensors to named tensors, and its derivatives."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Inputs = Tensor | Sequence[object] | Mapping[str, object]


@dataclasses.dataclass(frozen=True)
class Subject:
    function: Callable[[Tensors], Tensors]
    values: Tensors  # every tensor that the function reads; none requires grad
    variables: tuple[str, ...]  # the values to differentiate for
    order: int = 0  # the results are derivatives of this order of the user's function
    copy: Callable[[Tensor], Tensor] = torch.clone  # the function gets copies, which it may overwrite

    def __call__(self, changes: Tensors | None = None) -> Tensors:
        return self.function({name: self.copy(x) for name, x in (self.values | (changes or {})).items()})

    @property
    def device(self) -> torch.device:
        """Where it runs: the CPU only if every value is there."""
        return next((x.device for x in self.values.values() if x.device.type != "cpu"), torch.device("cpu"))

    def leaves(self, names: Iterable[str]) -> Tensors:
        return {name: self.values[name].detach().requires_grad_() for name in names}

    def to(self, device: torch.device, dtype: torch.dtype) -> "Subject":
        """Move the values and cast the floats, in the order that spares a device from float64."""

        def moved(x: Tensor) -> Tensor:
            if not x.is_floating_point():
                return x.to(device)
            return x.to(device).to(dtype) if dtype == torch.float64 else x.to(dtype).to(device)

        return dataclasses.replace(self, values={name: moved(x) for name, x in self.values.items()})

    def derived(self) -> "Subject":
        """Return the backward pass as a subject, whose values include seeded incoming gradients."""
        outputs = floats(self())
        keys = {name: _unused(f"incoming gradient of {name}", self.values) for name in outputs}

        def backward(values: Tensors) -> Tensors:
            own = {name: values[name] for name in self.values}
            for name in self.variables:
                if not own[name].requires_grad:
                    own[name] = own[name].detach().requires_grad_()
            results = self(own)
            seeds = {name: values[key] for name, key in keys.items()}
            found = pull_back(results, seeds, {name: own[name] for name in self.variables}, create_graph=True)
            return {f"gradient of {name}": gradient for name, gradient in found.items()}

        drawn = {keys[name]: x for name, x in probes(outputs, len(self.values)).items()}
        return Subject(backward, self.values | drawn, (*self.variables, *drawn), self.order + 1)


def subject_of(fn: Callable[..., object], inputs: Inputs) -> Subject:
    """Name the tensors among ``inputs``, and a module's parameters and buffers."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    if not isinstance(inputs, (Tensor, tuple, list, Mapping)):
        raise TypeError(
            f"inputs must be a tensor, a sequence or a dict of arguments, got {type(inputs).__name__}"
        )
    by_keyword = isinstance(inputs, Mapping)
    arguments = dict(inputs) if isinstance(inputs, Mapping) else _named(fn, inputs)
    given = {path: x for name, argument in arguments.items() for path, x in _tensors(argument, name).items()}
    module = fn if isinstance(fn, torch.nn.Module) else torch.nn.Module()
    parameters = {f"parameter {name}": x for name, x in module.named_parameters()}
    buffers = {f"buffer {name}": x for name, x in module.named_buffers()}
    if not floats(given | parameters):
        raise ValueError("inputs must hold a floating-point tensor")

    def function(values: Tensors) -> Tensors:
        filled = {
            name: _mapped(argument, name, lambda path, _: values[path])
            for name, argument in arguments.items()
        }
        args, kwargs = ((), filled) if by_keyword else (tuple(filled.values()), {})
        if not parameters and not buffers:
            return _results(fn(*args, **kwargs))
        state = {key.split(" ", 1)[1]: values[key] for key in parameters | buffers}
        return _results(torch.func.functional_call(module, state, args, kwargs))

    marked = [name for name, x in given.items() if x.requires_grad] or list(floats(given))
    trained = [name for name, x in parameters.items() if x.requires_grad]
    values = {name: x.detach() for name, x in (given | parameters | buffers).items()}
    return Subject(function, values, (*marked, *trained))


def floats(tensors: Tensors) -> Tensors:
    return {name: x for name, x in tensors.items() if x.is_floating_point()}


def pull_back(results: Tensors, incoming: Tensors, leaves: Tensors, create_graph: bool = False) -> Tensors:
    """Return the gradient of each leaf; zeros where autograd finds no path."""
    linked = [name for name in incoming if results[name].requires_grad]
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if linked and leaves:
        found = torch.autograd.grad(
            [results[name] for name in linked],
            list(leaves.values()),
            [incoming[name].to(results[name]) for name in linked],
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
    return {
        name: torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
    }


def probe(like: Tensor, seed: int) -> Tensor:
    """Draw seeded values of either sign and of size 0.5 to 1, so that no element goes unseen."""
    uniform = torch.rand(
        like.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu"
    )
    return torch.where(uniform < 0.5, uniform - 1, uniform).to(like)


def probes(likes: Tensors, first_seed: int = 0) -> Tensors:
    """Draw a `probe` for each tensor, with successive seeds."""
    return {name: probe(like, seed) for seed, (name, like) in enumerate(likes.items(), first_seed)}


def _unused(name: str, taken: Tensors) -> str:
    return _unused(name + "'", taken) if name in taken else name


def _named(fn: Callable[..., object], inputs: Tensor | Sequence[object]) -> dict[str, object]:
    """Name the positional arguments as the signature of ``fn`` does, or else by their index."""
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # built-in functions have no signature
        declared = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
        names = [p.name for p in declared.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    arguments = [inputs] if isinstance(inputs, Tensor) else inputs
    return {names[n] if n < len(names) else f"inputs[{n}]": argument for n, argument in enumerate(arguments)}


def _mapped(tree: object, path: str, change: Callable[[str, Tensor], Tensor]) -> object:
    """Copy nested lists, tuples and dicts, with each tensor replaced by ``change(path, tensor)``."""
    if isinstance(tree, Tensor):
        return change(path, tree)
    if isinstance(tree, Mapping):
        return {key: _mapped(item, f"{path}[{key!r}]", change) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [_mapped(item, f"{path}[{n}]", change) for n, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    return tree


def _tensors(tree: object, path: str) -> Tensors:
    found: Tensors = {}
    _mapped(tree, path, found.setdefault)
    for name, x in found.items():
        if x.is_complex() or x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor of real numbers, got {x.layout}, {x.dtype}")
    return found


def _results(returned: object) -> Tensors:
    if not (results := _tensors(returned, "output")):
        raise TypeError(
            f"fn must return a tensor, or a sequence or dict of them, got {type(returned).__name__}"
        )
    return results
