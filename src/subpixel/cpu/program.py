"""A program for the CPU, which runs on the addresses of its arrays.

Each array, each block of scratch memory and each number that a call supplies has a *slot*. While a program is
planned, a slot's address is a made-up one. Running replaces it, but only in the fields that a record
declares as addresses.
"""

import array
import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from subpixel.core import cache, journal, program
from subpixel.core.layout import is_view, merged
from subpixel.core.record import Step
from subpixel.cpu import memory, native, threads, work
from subpixel.cpu.records import Header, fields

Slots = Sequence[np.ndarray | None]
Addresses = list[int]  # of the slots; while a program runs, the last is that of the workers' private memory
Action = Callable[[Addresses, Any], object]  # a step, which also gets the call's options

OPTIONS = object()  # As an argument of `Program.call`, this stands for each call's own options.

_SPAN = 1 << 48  # of a slot's made-up addresses. Its own is in the middle, since strides may be negative


class Program(program.Program):
    backend = "cpu"

    def __init__(self, inherited: int = 0) -> None:
        """A branch has the ``inherited`` slots of its parent."""
        super().__init__()
        self.parameters: list[np.ndarray] = []
        self._inherited = inherited
        self._sizes: list[int] = []  # of the slots of scratch memory, which follow all others
        self._free: list[int] = []
        self._steps: list[Action | _Patched] = []
        self._finished: _Finished | None = None
        self._derived: list[tuple[int, Callable[[Any], np.ndarray]]] = []
        self._latest: tuple[object, list[np.ndarray]] = None, []  # options, and the tables made of them
        self._private = 0  # bytes for the workers, which each launch takes over from the one before

    def number(self) -> int:
        """Return the stand-in for the next address, or other integer, that `run` gets."""
        self._inherited += 1
        return _made_up(self._inherited - 1)

    def parameter(self, array: np.ndarray) -> np.ndarray:
        self.parameters.append(memory.borrowed(self.number(), array.shape, array.dtype, array.strides))
        return self.parameters[-1]

    def identity(self, array: np.ndarray) -> Hashable:
        return memory.address(array), array.shape, array.strides, array.dtype

    def take(self, size: int) -> int:
        """Return the address of ``size`` bytes of scratch memory."""
        if not self._free:
            self._free.append(len(self._sizes))
            self._sizes.append(0)
        index = self._free.pop(0)
        self._sizes[index] = max(self._sizes[index], size)
        return _made_up(self._inherited + index)

    def scratch(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return memory.borrowed(self.take(math.prod(shape) * dtype.itemsize), shape, dtype)

    def table(self, values: np.ndarray) -> int:
        """Return the address of an array that lives as long as the program."""
        return memory.address(self.keep(values))

    def derived(self, build: Callable[[Any], np.ndarray]) -> int:
        """Return the address of the table that ``build`` makes of each call's own options.

        So an angle, a shift or a fill is a parameter, and a new value needs no new program.
        """
        self._derived.append((slot := self._inherited + len(self._sizes), build))
        self._sizes.append(0)
        return _made_up(slot)

    def dense(self, source: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
        """Return ``source`` if it is contiguous and of this dtype, and otherwise plan a copy that is."""
        if source.flags.c_contiguous and (dtype is None or dtype == source.dtype):
            return source
        self.call(program.assign, copy := self.scratch(source.shape, dtype or source.dtype), source)
        return copy

    def reshape(self, source: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Reshape a stand-in, with a planned copy if need be. A dense array, as results are, needs none."""
        return (source if is_view(source.shape, source.strides, shape) else self.dense(source)).reshape(shape)

    def flat(self, source: np.ndarray, first: int = 2, last: int = -1) -> np.ndarray:
        """Merge the axes from ``first`` to ``last`` into one."""
        return self.reshape(source, merged(source.shape, first, last))

    def add(self, launch: work.Launch) -> None:
        words, self._private = launch.words, max(self._private, launch.private)
        patches = [(at, *_place(words[at])) for at in _addresses(launch.kinds) if words[at] >= memory.MADE_UP]
        self._steps.append(_Patched(launch, patches))
        self.note(f"launch {launch.name} (tasks: {launch.tasks}, threads: {launch.workers})")

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        given = [*map(_Argument.of, arguments)]
        self._steps.append(lambda addresses, options: function(*[x.real(addresses, options) for x in given]))
        self.note(f"call {function.__name__}")

    def branch(
        self, look: Callable[[np.ndarray], Any], values: np.ndarray, planner: Callable[["Program", Any], None]
    ) -> None:
        """Add a step that computes ``outcome = look(values)``, and runs what ``planner`` plans for that."""
        argument, token = _Argument.of(values), object()

        def step(addresses: Addresses, options: object) -> None:
            outcome: Hashable = look(argument.real(addresses, options))
            if (branch := cache.get((token, outcome))) is None:
                planner(branch := Program(len(addresses)), outcome)
                journal.note(branch)
                cache.put((token, outcome), branch)
            branch.run(addresses, options)

        self._steps.append(step)
        self.note("look at some values, and go on as they require")

    @contextlib.contextmanager
    def section(self) -> Iterator[None]:
        """Let later steps reuse the scratch memory taken in this block. An exception undoes the block."""
        steps, lines, private = len(self._steps), len(self.outline), self._private
        sizes, free = self._sizes[:], self._free[:]
        try:
            yield
        except Exception:
            del self._steps[steps:], self.outline[lines:]
            self._sizes, self._private = sizes, private
            self._derived = [each for each in self._derived if each[0] < self._inherited + len(sizes)]
            raise
        finally:
            tables = {slot - self._inherited for slot, _ in self._derived}
            self._free = [*free, *[i for i in range(len(sizes), len(self._sizes)) if i not in tables]]

    def write(self, planner: Callable[..., None], *arguments: object, **options: object) -> None:
        for result in self.parameters[: sum(self.step.wanted) if self.step else 0]:
            if result.nbytes >= memory.HUGE:
                self.call(memory.prefer_huge_pages, result)
        planner(self, *arguments, **options)

    @property
    def is_one_call(self) -> bool:
        """Whether it runs as a single native call, on the caller's thread."""
        return (self._finished or self._finish()).sequence is not None

    def run(self, addresses: Addresses, options: object = None) -> None:
        blocks, steps, sequence = self._finished or self._finish()
        scratch = memory.local.scratch
        if sequence and (free := scratch.peek(blocks)):
            sequence.run(sequence.pack(*addresses, *free[1]))
            return
        used = scratch.used
        try:
            _owner, taken = scratch.take(blocks)
            addresses = addresses + taken
            if self._derived:
                latest = self._latest  # This keeps the tables alive, whatever other threads do.
                if latest[0] is not options:
                    latest = self._latest = options, [build(options) for _, build in self._derived]
                for (slot, _), table in zip(self._derived, latest[1]):  # noqa: B905
                    addresses[slot] = memory.address(table)
            for step in steps:
                step(addresses, options)
        finally:
            scratch.used = used

    def _finish(self) -> "_Finished":
        """Lay out the scratch memory, and make one step of each run of launches that need no other thread."""
        steps, words, slots = list[Any](), 0, self._inherited + len(self._sizes) + 2
        for is_alone, run in itertools.groupby(self._steps, _is_alone):
            if is_alone:
                steps.append(_Sequence(launches := list[Any](run), slots))
                words = max(words, *[8 * len(each.launch.words) for each in launches])
            else:
                steps += run
        sequence = steps[0] if [*map(type, steps)] == [_Sequence] and not self._derived else None
        self._finished = _Finished(memory.Blocks([*self._sizes, words, self._private]), steps, sequence)
        return self._finished


def program_for(step: Step, results: Slots, point: Slots) -> tuple[Program, Addresses]:
    """Return the program for a pass on NumPy arrays, and the addresses to run it on."""
    arrays = *results, *point
    addresses = [memory.address(x) for x in arrays if x is not None]
    layouts = [None if x is None else (x.shape, x.strides, x.dtype) for x in arrays]
    options = step.operator.without_numbers(step.options)
    key = step.operator, options, step.wanted, threads.count(), *layouts, *map(addresses.index, addresses)
    if (found := cache.get(key)) is None:
        (found := Program()).plan(step._replace(options=options), results, point)
        cache.put(key, found)
    return found, addresses


def fill(step: Step, results: Slots, point: Slots) -> None:
    """Run a pass on NumPy arrays, which fills the results that are not None."""
    found, addresses = program_for(step, results, point)
    found.run(addresses, step.options)


class _Argument(NamedTuple):
    """An argument of a Python step: a stand-in as its slot, offset and layout, or else any value."""

    value: Any
    slot: int = -1
    offset: int = 0

    @classmethod
    def of(cls, value: object) -> "_Argument":
        if not isinstance(value, memory.StandIn):
            return cls(value)
        return cls((value.shape, value.dtype, value.strides), *_place(memory.address(value)))

    def real(self, addresses: Addresses, options: object) -> Any:
        value, slot, offset = self
        if slot < 0:
            return options if value is OPTIONS else value
        return memory.borrowed(addresses[slot] + offset, *value)


class _Patched(NamedTuple):
    """A launch, and for each of its words that is an address: the word's index, a slot and an offset."""

    launch: work.Launch
    patches: list[tuple[int, int, int]]

    def __call__(self, addresses: Addresses, _: object) -> None:
        words: array.array[int] = self.launch.words[:]
        for at, slot, offset in self.patches:
            words[at] = addresses[slot] + offset
        work.start(self.launch, words, addresses[-1])


def _is_alone(step: object) -> bool:
    return isinstance(step, _Patched) and step.launch.workers == 1


class _Sequence:
    """A step that runs several launches by one native call. ``kernels.sequence`` describes its table."""

    def __init__(self, launches: Sequence[_Patched], slots: int) -> None:
        self._table = table = array.array("q", [len(launches), slots - 2])
        for launch, patches in launches:
            table.extend((native.address_of(launch.entry), len(launch.words), len(patches) + 1))
            table.extend(launch.words)
            table.extend(itertools.chain((work.PRIVATE, slots - 1, 0), *patches))
        self.run = native.sequence()
        self.pack = functools.partial(struct.Struct(f"{slots + 1}q").pack, table.buffer_info()[0])

    def __call__(self, addresses: Addresses, _: object) -> None:
        self.run(self.pack(*addresses))


class _Finished(NamedTuple):
    blocks: memory.Blocks
    steps: list[Action]
    sequence: _Sequence | None  # the only step, if a run takes nothing but that native call


def _made_up(slot: int) -> int:
    return memory.MADE_UP + slot * _SPAN + _SPAN // 2


def _place(address: int) -> tuple[int, int]:
    """Return the slot of a made-up address, and the offset into it."""
    slot = (address - memory.MADE_UP) // _SPAN
    return slot, address - _made_up(slot)


@functools.cache
def _addresses(kinds: tuple[type, ...]) -> list[int]:
    """Return the words of a launch that these records declare as addresses."""
    words = enumerate((word for kind in kinds for word in fields(kind)), len(Header._fields))
    return [at for at, word in words if word is not int and "own" not in get_args(word)]
