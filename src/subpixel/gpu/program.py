"""A program for the GPU. Its compiled form is a generated Python function.

The stand-ins are tensors on PyTorch's meta device, of which a planner takes views freely. It adds steps with
`scratch`, `call` and ``launch``, which act on the program that this thread is writing.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.core import program
from subpixel.core.source import Source
from subpixel.gpu.plans import VECTOR_BYTES

Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]  # of a shape, strides and a dtype

_PLAIN = frozenset({int, float, bool, type(None)})
_writing = threading.local()


def current() -> "Program":
    return _writing.program


def scratch(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    """Return an uninitialised tensor, which is contiguous unless there are ``strides``."""
    if strides is None:
        return current().allocate(torch.empty(shape, dtype=dtype, device="meta"))
    return current().allocate(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))


def call(function: Callable[..., object], *arguments: object) -> None:
    current().call(function, *arguments)


class Program(program.Program):
    backend = "gpu"

    def __init__(self, where: torch.device, allocator: Allocator) -> None:
        super().__init__()
        self.device = where
        self._parameters: list[str] = []
        self._tensors: list[Tensor] = []  # tensor i is the variable ``t<i>``
        self._owners: dict[object, int] = {}  # by storage
        self._source = Source()
        self._lines, self._name = self._source.lines, self._source.name
        self._empty = self._name(allocator)
        self._addressed: set[int] = set()
        self._unused: dict[int, int] = {}  # the lines that allocate what no function has taken yet

    def parameter(self, tensor: Tensor) -> Tensor:
        start = tensor.data_ptr() % VECTOR_BYTES // tensor.itemsize
        where = "meta" if tensor.device == self.device else tensor.device  # a few sizes may lie anywhere
        storage = torch.empty(start + _span(tensor), dtype=tensor.dtype, device=where)
        self._parameters.append(f"t{self._add(storage.as_strided(tensor.shape, tensor.stride(), start))}")
        return self._tensors[-1]

    def identity(self, tensor: Tensor) -> Hashable:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    def write(self, planner: Callable[..., None], *arguments: object, **options: object) -> None:
        outer, _writing.program = getattr(_writing, "program", None), self
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
                planner(*arguments, **options)
        finally:
            _writing.program = outer

    def allocate(self, tensor: Tensor) -> Tensor:
        index = self._add(tensor)
        self._unused[index] = len(self._lines)
        self._lines.append(self._allocation(index))
        return tensor

    def fetched(self, function: Callable[..., Tensor], like: Tensor, *arguments: object) -> Tensor:
        """Make ``like`` the stand-in for the tensor that ``function`` returns in each run."""
        called = f"{self._name(function)}({self._listed(arguments, self._view)})"
        self._lines.append(f"t{self._add(like)} = {called}")
        return like

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        self.note(f"call {getattr(function, '__name__', type(function).__name__)}")
        self._lines.append(f"{self._name(function)}({self._listed(arguments, self._view)})")

    def launch(
        self,
        run: Callable[..., object],
        blocks: int,
        get_stream: Callable[[], int],
        arguments: Sequence[object],
    ) -> None:
        """Add a call of Triton's launcher, which takes addresses."""
        stream = f"{self._name(get_stream)}()"
        listed = self._listed(arguments, self._address)
        self._lines.append(f"{self._name(run)}({self._name(blocks)}, 1, 1, {stream}, {listed})")

    def finish(self) -> None:
        """Compile the steps."""
        self._function = self._source.function(*self._parameters)
        self._index = self.device.index if self.device.type == "cuda" else None
        del self._tensors, self._owners, self._source, self._lines, self._name

    def run(self, tensors: Sequence[Tensor], options: object = None) -> None:
        """Run the steps on real tensors. It ignores the options, which are those that it was planned for."""
        if self._index is None or self._index == torch.cuda.current_device():
            return self._function(*tensors)
        with torch.cuda.device(self._index):
            return self._function(*tensors)

    def _add(self, tensor: Tensor) -> int:
        self._owners[tensor.untyped_storage()] = len(self._tensors)
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _allocation(self, index: int) -> str:
        tensor = self._tensors[index]
        return f"t{index} = {self._empty}({self._layout(tensor)}, {self._name(tensor.dtype)})"

    def _layout(self, tensor: Tensor) -> str:
        return self._name(tuple(tensor.shape), tensor.stride())

    def _listed(self, values: Sequence[Any], spell: Callable[[Tensor, int], str]) -> str:
        """Spell out the values that hold tensors. Each run of the others becomes one constant."""
        runs = itertools.groupby(values, _holds_tensors)
        return "".join(
            [
                "".join([f"{self._spelt(x, spell)}, " for x in run])
                if has_tensors
                else f"*{self._name((*run,))}, "
                for has_tensors, run in runs
            ]
        )

    def _spelt(self, value: Any, spell: Callable[[Tensor, int], str]) -> str:
        if isinstance(value, Tensor):
            return spell(value, self._owners[value.untyped_storage()])
        members = f"({self._listed(value, spell)})"
        return f"{self._name(value._make)}({members})" if spell == self._view else members

    def _address(self, tensor: Tensor, index: int) -> str:
        if index not in self._addressed:
            self._addressed.add(index)
            self._lines.append(f"p{index} = t{index}.data_ptr()")
        shift = offset(tensor) - offset(self._tensors[index])
        return f"p{index} + {self._name(shift)}" if shift else f"p{index}"

    def _view(self, tensor: Tensor, index: int) -> str:
        owner, line = self._tensors[index], self._unused.pop(index, None)
        shift = offset(tensor) - offset(owner)
        if shift or tensor.dtype != owner.dtype:
            moved, dtype = self._name(_moved), self._name(tensor.dtype)
            return f"{moved}(t{index}, {self._name(shift)}, {dtype}, {self._layout(tensor)})"
        if line is not None and _span(tensor) == _span(owner):  # Allocating it in this form saves a view.
            owner = self._tensors[index] = tensor
            self._lines[line] = self._allocation(index)
        is_same = (tensor.shape, tensor.stride()) == (owner.shape, owner.stride())
        return f"t{index}" if is_same else f"t{index}.as_strided({self._layout(tensor)})"


def offset(tensor: Tensor) -> int:
    """Return the bytes before a tensor in its storage. That of a stand-in starts on a whole vector."""
    return int(tensor.storage_offset()) * tensor.itemsize


def _span(tensor: Tensor) -> int:
    """Count the elements from the tensor's first to its last."""
    if not tensor.numel():
        return 0
    return 1 + sum(
        (length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _moved(owner: Tensor, shift: int, dtype: torch.dtype, shape: Any, strides: Any) -> Tensor:
    """Return a view that starts ``shift`` bytes after ``owner``."""
    start = (offset(owner) + shift) // dtype.itemsize
    if dtype == owner.dtype:
        return owner.as_strided(shape, strides, start)
    return owner.new_empty(0, dtype=dtype).set_(owner.untyped_storage(), start, shape, strides)


def _holds_tensors(value: object) -> bool:
    if not isinstance(value, tuple):
        return type(value) is Tensor
    return not _PLAIN.issuperset(map(type, value)) and any(map(_holds_tensors, value))
