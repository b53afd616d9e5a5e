"""How a caller hands a launch to helpers that are still awake from its last one: see ``cpu.threads``."""

from collections.abc import Iterator
from types import SimpleNamespace

from llvmlite import ir

from subpixel.cpu.kernels import bridge
from subpixel.cpu.kernels.vector import (
    I8,
    I32,
    I64,
    Cell,
    Pointer,
    Value,
    build,
    constant,
    loop,
    select,
    when,
)
from subpixel.cpu.records import Post

SIGNATURE = ir.FunctionType(ir.VoidType(), [I8.as_pointer()])
_PATIENCE = 256  # times that an idle helper gives up its core before it goes to sleep


def pointers_to(fields: tuple[str, ...], words: Pointer) -> SimpleNamespace:
    """Return a pointer to each field of the record that lies at ``words``, under the field's name."""
    return SimpleNamespace(**{name: words + index for index, name in enumerate(fields)})


def post_at(address: Value) -> SimpleNamespace:
    return pointers_to(Post._fields, Pointer.at(address, I64))


def announce(post: SimpleNamespace, entry: ir.Function, words: Pointer) -> None:
    post.entry.store(Pointer(entry, I8).address())
    _change("xchg", post.words, words.address())
    _change("add", post.launches, constant(1))


def retract(post: SimpleNamespace) -> None:
    """Withdraw the launch, and wait until no helper is in it."""
    _change("xchg", post.words, constant(0))
    for busy in _repeat():
        busy.value = _read(post.inside)
        with when(busy.value > 0):
            _pause(post)


def write_helper(function: ir.Function) -> None:
    """Write ``function(post)``, which joins each announced launch until there has been none for a while."""
    bridge.begin(function)
    builder, post = build.builder, post_at(Pointer(function.args[0], I8).address())
    joined = Cell(constant(0))
    for again in _repeat():
        calls, rounds = _read(post.calls), Cell(constant(_PATIENCE))
        for turn in loop(0, rounds):
            launches = _read(post.launches)
            with when(launches > joined.value):
                _change("add", post.inside, constant(1))
                words = _read(post.words)
                with when(~words.equals(0)):
                    entry = builder.inttoptr(post.entry[0].raw, SIGNATURE.as_pointer())
                    builder.call(entry, [Pointer.at(words, I8).raw])
                _change("sub", post.inside, constant(1))
                joined.value, rounds.value = launches, turn + _PATIENCE
            _pause(post)
        # A caller who has just counted this helper as awake will not wake another.
        _change("add", post.left, constant(1))
        again.value = select(_read(post.calls) > calls, 1, 0)
        _change("sub", post.left, again.value)
    builder.ret_void()


def _repeat() -> Iterator[Cell]:
    """Run the body until it leaves 0 in the cell."""
    again, end = Cell(constant(1)), Cell(constant(1))
    for turn in loop(0, end):
        yield again
        end.value = select(again.value > 0, turn + 2, 0)


def _read(word: Pointer) -> Value:
    return Value(build.builder.load_atomic(word.raw, "seq_cst", 8))


def _change(how: str, word: Pointer, value: Value) -> None:
    build.builder.atomic_rmw(how, word.raw, value.raw, "seq_cst")


def _pause(post: SimpleNamespace) -> None:
    build.builder.call(build.builder.inttoptr(post.pause[0].raw, ir.FunctionType(I32, []).as_pointer()), [])
