"""Run several launches on the calling thread. From Python, each would cost as much as a small kernel."""

from llvmlite import ir

from subpixel.cpu.kernels import bridge, crew
from subpixel.cpu.kernels.vector import I8, I64, Cell, Pointer, build, loop


def write(function: ir.Function) -> None:
    """Write ``function(arguments)``, which are the address of a table and then that of each slot.

    The table starts with the number of launches, and the slot that has room for the words of any of them.
    Each launch has its entry, its number of words and of patches, the words, and the patches. A patch is
    the index of a word, and the slot and the offset whose sum that word is to be.
    """
    bridge.begin(function)
    arguments = Pointer(function.args[0], I8).of(I64)
    table, slots = Pointer.at(arguments[0], I64), arguments + 1
    words, following = Pointer.at(slots[table[1]], I64), Cell((table + 2).address())
    for _ in loop(0, table[0]):
        launch = Pointer.at(following.value, I64)
        entry, length, count = launch[0], launch[1], launch[2]
        words.copy_from(launch + 3, 8 * length)
        patches = launch + 3 + length
        for at in loop(0, 3 * count, 3):
            (words + patches[at]).store(slots[patches[at + 1]] + patches[at + 2])
        build.builder.call(build.builder.inttoptr(entry.raw, crew.SIGNATURE.as_pointer()), [words.of(I8).raw])
        following.value = (patches + 3 * count).address()
    build.builder.ret_void()
