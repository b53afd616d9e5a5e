"""Recording what a step does on the GPU, so that a call like it skips all planning.

An operator's ``gpu`` module takes views freely. But it allocates only through `scratch`, and writes
only through `do` and ``launch``: a replay repeats just those, on the memory of the new call.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


class _Current(threading.local):
    recorder: "Recorder | None" = None


current = _Current()
_MOST_SEEN = 4096
_seen: set[int] = set()


def comes_again(key: Hashable) -> bool:
    """A call that comes only once is not worth a tape."""
    if len(_seen) > _MOST_SEEN:
        _seen.clear()
    is_known = (number := hash(key)) in _seen
    _seen.add(number)
    return is_known


def scratch(like: Tensor, shape: Sequence[int], dtype: torch.dtype, strides: Any = None) -> Tensor:
    """An uninitialised tensor on the device of ``like``: contiguous, unless there are ``strides``."""
    if strides is None:
        tensor = like.new_empty(shape, dtype=dtype)
    else:
        tensor = like.new_empty_strided(shape, strides, dtype=dtype)
    if current.recorder:
        current.recorder.allocated(tensor)
    return tensor


def do(function: Callable[..., Any], *arguments: Any) -> None:
    """Call a function that writes into some of its tensors, and reads no others."""
    function(*arguments)
    if current.recorder:
        current.recorder.called(function, arguments)


@contextlib.contextmanager
def recording(tensors: Sequence[Tensor]) -> Iterator["Recorder"]:
    """``tensors`` are the call's results and arguments. The first one is on the GPU."""
    current.recorder = Recorder(tensors)
    try:
        yield current.recorder
    finally:
        current.recorder = None


class Recorder:
    """Writes the steps down as a function of the stream and the call's tensors.

    Its text holds only names and integers. Everything else is among its globals.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.count = len(tensors)
        self._tensors: list[Tensor] = []
        self._owners: dict[int, int] = {}  # for each storage, the first tensor that lies in it
        self._constants: dict[str, Any] = {}
        self._lines: list[str] = []
        self._addressed: set[int] = set()
        self._unused: dict[int, int] = {}  # the lines that allocate what no function has taken yet
        self._complete = True
        for tensor in tensors:
            self._add(tensor)

    def allocated(self, tensor: Tensor) -> None:
        self._unused[self._add(tensor)] = len(self._lines)
        self._lines.append(self._allocation(len(self._tensors) - 1, tensor))

    def _allocation(self, index: int, tensor: Tensor) -> str:
        layout = f"{tuple(tensor.shape)}, {tensor.stride()}, dtype={self._name(tensor.dtype)}"
        return f"t{index} = t0.new_empty_strided({layout})"

    def called(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._lines.append(f"{self._name(function)}({self._listed(arguments, self._view)})")

    def launched(self, run: Callable[..., Any], blocks: int, arguments: Sequence[Any]) -> None:
        listed = self._listed(arguments, self._address)
        self._lines.append(f"{self._name(run)}({int(blocks)}, 1, 1, stream, {listed})")

    def program(self) -> Callable[..., None] | None:
        """None if a step used a tensor that the tape cannot make again."""
        if not self._complete:
            return None
        parameters = ", ".join(f"t{index}" for index in range(self.count))
        exec("\n ".join([f"def replay(stream, {parameters}):", *self._lines, "pass"]), self._constants)
        replay = self._constants.pop("replay")
        replay.holdings = list(self._constants.values())  # for the cache to weigh
        return replay

    def _add(self, tensor: Tensor) -> int:
        self._owners.setdefault(tensor.untyped_storage().data_ptr(), len(self._tensors))
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _name(self, constant: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = constant
        return name

    def _listed(self, values: Sequence[Any], spell: Callable[[Tensor, int], str]) -> str:
        return "".join(f"{self._spelt(value, spell)}, " for value in values)

    def _spelt(self, value: Any, spell: Callable[[Tensor, int], str]) -> str:
        if isinstance(value, Tensor):
            index = self._owners.get(value.untyped_storage().data_ptr())
            self._complete &= index is not None
            return spell(value, index or 0)
        if not _holds_tensors(value):
            return self._name(value)
        members = f"({self._listed(value, spell)})"
        return f"{self._name(value._make)}({members})" if spell == self._view else members

    def _address(self, tensor: Tensor, index: int) -> str:
        if index not in self._addressed:
            self._addressed.add(index)
            self._lines.append(f"p{index} = t{index}.data_ptr()")
        shift = tensor.data_ptr() - self._tensors[index].data_ptr()
        return f"p{index} + {shift}" if shift else f"p{index}"

    def _view(self, tensor: Tensor, index: int) -> str:
        owner = self._tensors[index]
        line = self._unused.pop(index, None)
        if line is not None and _covers(tensor, owner):  # so allocate it in this form
            owner = self._tensors[index] = tensor
            self._lines[line] = self._allocation(index, tensor)
        layout, shift = (tuple(tensor.shape), tensor.stride()), tensor.data_ptr() - owner.data_ptr()
        if not shift and tensor.dtype == owner.dtype:
            return f"t{index}" if layout == (owner.shape, owner.stride()) else f"t{index}.as_strided{layout}"
        return f"{self._name(_moved)}(t{index}, {shift}, {self._name(tensor.dtype)}, *{layout})"


def _covers(view: Tensor, owner: Tensor) -> bool:
    """Whether ``view`` starts and ends where the dense ``owner`` does."""
    last = sum((length - 1) * stride for length, stride in zip(view.shape, view.stride(), strict=True))
    return (view.dtype, view.data_ptr(), last + 1) == (owner.dtype, owner.data_ptr(), owner.numel())


def _moved(owner: Tensor, shift: int, dtype: torch.dtype, *layout: Any) -> Tensor:
    """A view that starts ``shift`` bytes after ``owner``."""
    start = (owner.storage_offset() * owner.itemsize + shift) // dtype.itemsize
    if dtype == owner.dtype:
        return owner.as_strided(layout[0], layout[1], start)
    return owner.new_empty(0, dtype=dtype).set_(owner.untyped_storage(), start, *layout)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple) and any(map(_holds_tensors, value)))
