"""Copy between a user's array and a tile of reals, converting and transposing on the way.

Kernels reach arrays only through a *mover*, a small function built for one stored dtype and
direction. So layouts and half precision cost no kernel variants.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from subpixel.cpu.kernels import bridge
from subpixel.cpu.kernels.vector import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Operand,
    Pointer,
    Value,
    absolute,
    as_value,
    build,
    cases,
    constant,
    joined,
    loop,
    maximum,
    minimum,
    select,
    shuffle,
    size_of,
    transposed,
)
from subpixel.cpu.records import View

# The array and the tile, each as address and two strides in bytes; then the two lengths.
SIGNATURE = ir.FunctionType(ir.VoidType(), [I64] * 8)
HELD_AS = {"float32": F32, "float64": F64, "float16": I16, "bfloat16": I16}
HELD_AS |= {f"{sign}int{kind.width}": kind for sign in ("", "u") for kind in (I8, I16, I32, I64)}
SWAPPED = "swapped "  # starts the name of a dtype whose bytes are in the other order than the machine's
HELD_AS |= {SWAPPED + name: ir.IntType(8 * size_of(kind)) for name, kind in HELD_AS.items()}
_SQUARE = 16  # a transposed square covers whole cache lines on both sides


def call_mover(
    view: View, image: Value, channel: Value, channels: Value, pixel: Value, pixels: Value, tile: Pointer,
    channel_step: Value, pixel_step: Value,
) -> None:  # fmt: skip
    """Copy ``tile[c * channel_step + p * pixel_step] = array[image, channel + c, pixel + p]``, or back."""
    address = view.address + image * view.image + channel * view.channel + pixel * view.pixel
    size = size_of(tile.kind)
    words = (address, view.channel, view.pixel, tile.address(), channel_step * size, pixel_step * size)
    mover = build.builder.inttoptr(as_value(view.mover).raw, SIGNATURE.as_pointer())
    build.builder.call(mover, [as_value(word).raw for word in (*words, channels, pixels)])


move = bridge.inlined(call_mover)


class _Side(NamedTuple):
    dtype: str
    address: Value
    row: Value
    column: Value

    @property
    def size(self) -> int:
        return size_of(HELD_AS[self.dtype])

    def at(self, row: Operand, column: Operand) -> Pointer:
        return (Pointer.at(self.address, I8) + row * self.row + column * self.column).of(HELD_AS[self.dtype])


def write_mover(function: ir.Function, stored: str, writes: bool) -> None:
    bridge.begin(function)
    words = [Value(argument) for argument in function.args]
    sides = _Side(stored, *words[0:3]), _Side("float64" if build.real == F64 else "float32", *words[3:6])
    target, source = sides if writes else sides[::-1]

    # Name the axes so that the target's columns are the contiguous ones, if either is.
    keep = (target.column.equals(target.size) & (words[7] > 1)) | words[6].equals(1)
    rows, columns = select(keep, words[6], words[7]), select(keep, words[7], words[6])
    target, source = (
        side._replace(row=select(keep, side.row, side.column), column=select(keep, side.column, side.row))
        for side in (target, source)
    )
    dense = target.column.equals(target.size)
    straight, crossed = dense & source.column.equals(source.size), dense & source.row.equals(source.size)
    for way, size in cases(
        *[(("straight", size), straight & (columns >= size)) for size in (_SQUARE, 8, 4)],
        *[(("crossed", size), crossed & (minimum(rows, columns) >= size)) for size in (_SQUARE, 8, 4)],
        *[(("zipped", few), crossed & _are_packed(target.row, target, columns, rows, few)) for few in (2, 3)],
        *[
            (("unzipped", few), crossed & _are_packed(source.column, source, rows, columns, few))
            for few in (2, 3)
        ],
        (("straight", 1), None),
    ):
        transpose = _transpose_out if writes else _transpose_in
        copy = {"straight": _copy_rows, "crossed": transpose, "zipped": _zip, "unzipped": _unzip}[way]
        copy(target, source, rows, columns, size)
    build.builder.ret_void()


def _steps(length: Value, size: int) -> Iterator[Value]:
    """Yield the starts of blocks that cover ``length``; the last may overlap the one before."""
    for start in loop(0, length, size):
        yield minimum(start, length - size)


def _copy_rows(target: _Side, source: _Side, rows: Value, columns: Value, size: int) -> None:
    for row in loop(0, rows):
        for column in _steps(columns, size):
            value = decoded(source.at(row, column).load(size), source.dtype)
            target.at(row, column).store(encoded(value, target.dtype))


def _are_packed(step: Value, side: _Side, short: Value, long: Value, few: int) -> Value:
    """Say whether ``side`` has many runs of ``few`` elements, with no gap between them."""
    return short.equals(few) & step.equals(few * side.size) & (long >= _SQUARE)


def _zip(target: _Side, source: _Side, rows: Value, columns: Value, few: int) -> None:
    for row in _steps(rows, _SQUARE):
        parts = [source.at(row, column).load(_SQUARE) for column in range(few)]
        parts = [encoded(decoded(part, source.dtype), target.dtype) for part in parts]
        picks = [lane + _SQUARE * column for lane in range(_SQUARE) for column in range(few)]
        halves = (joined(parts[:2]), parts[2].widened(2 * _SQUARE)) if few == 3 else parts
        target.at(row, 0).store(shuffle(halves[0], halves[1], picks))


def _unzip(target: _Side, source: _Side, rows: Value, columns: Value, few: int) -> None:
    for column in _steps(columns, _SQUARE):
        packed = source.at(0, column).load(few * _SQUARE)
        for row in range(few):
            part = shuffle(packed, packed, range(row, few * _SQUARE, few))
            target.at(row, column).store(encoded(decoded(part, source.dtype), target.dtype))


def _transpose_in(target: _Side, source: _Side, rows: Value, columns: Value, size: int) -> None:
    """The array is the side that is far from the cache, so both directions walk along its lines."""
    lanes = min(max(build.lanes, 4), size)
    for left in _steps(columns, size):
        for top in _steps(rows, size):
            for column in loop(left, left + size, lanes):
                for row in range(0, size, 4):
                    _transpose_block(target, source, top + row, column, lanes)


def _transpose_out(target: _Side, source: _Side, rows: Value, columns: Value, size: int) -> None:
    """Transpose into the array, and fetch its next lines, which the processor cannot foresee."""
    lanes = min(max(build.lanes, 4), size)
    for row in _steps(rows, 4):
        for left in _steps(columns, size):
            for ahead in range(4, 8) if size == _SQUARE else ():
                for last in range(size - 1, 0, -64 // target.size):
                    (target.at(row + ahead, left) + last).prefetch()
            for offset in range(0, size, lanes):
                _transpose_block(target, source, row, left + offset, lanes)


def _transpose_block(target: _Side, source: _Side, row: Operand, column: Operand, lanes: int) -> None:
    """Transpose four rows by ``lanes`` columns. Loading in fours keeps shuffles within 128-bit groups."""
    first, last = (side._replace(address=side.at(row, column).address()) for side in (source, target))
    loaded = [joined([first.at(0, at + i).load(4) for at in range(0, lanes, 4)]) for i in range(4)]
    for i, value in enumerate(transposed([decoded(value, source.dtype) for value in loaded])):
        last.at(i, 0).store(encoded(value, target.dtype))


def decoded(value: Value, dtype: str) -> Value:
    """Turn the stored elements of an array into reals. ``encoded`` does the reverse."""
    if dtype.startswith(SWAPPED):
        dtype = dtype.removeprefix(SWAPPED)
        value = _bytes_reversed(value).bits_as(HELD_AS[dtype])
    if "int" in dtype:
        signed, narrow = dtype[0] == "i", value.kind.width < 32
        return (value.to(I32, signed) if narrow else value).to(build.real, signed or narrow)
    if dtype == "bfloat16":
        value = (value.to(I32, signed=False) << 16).bits_as(F32)
    elif dtype == "float16":
        value = _from_half(value) if build.isa.name == "sse2" else value.bits_as(F16).to(F32)
    return value.to(build.real)


def encoded(value: Value, dtype: str) -> Value:
    if dtype.startswith(SWAPPED):
        return _bytes_reversed(encoded(value, dtype.removeprefix(SWAPPED)).bits_as(HELD_AS[dtype]))
    if "int" in dtype:
        return _whole(value, HELD_AS[dtype], dtype[0] == "i")
    if dtype == "float64":
        return value.to(F64)
    value = value.to(F32)
    if dtype == "bfloat16":
        bits = value.bits_as(I32)
        return select(value.is_nan(), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)
    if dtype == "float16":
        return _to_half(value) if build.isa.name == "sse2" else _opaque(value).to(F16).bits_as(I16)
    return value


def _bytes_reversed(value: Value) -> Value:
    each = value.as_vector_of(I8)
    picks = [byte ^ (size_of(value.kind) - 1) for byte in range(each.lanes)]
    return shuffle(each, each, picks).as_vector_of(value.kind)


def _whole(value: Value, kind: ir.Type, signed: bool) -> Value:
    """Round with halves away from zero, and clip. NaN becomes 0."""
    end = 2 ** (kind.width - signed)
    highest = end - max(end >> 53, 1)  # the largest that float64 holds
    if signed:
        value = select(value.is_nan(), 0, value)
    value = minimum(maximum(value, -end * signed), highest)
    half = select(value < 0, constant(-0.5, value.kind), 0.5) if signed else 0.5
    if kind.width == 64:  # a half would take an odd number beyond 2⁵² to the next
        return select(absolute(value) < 2.0**52, value + half, value).to(kind, signed)
    return (value + half).to(I32, signed or kind.width < 32).to(kind)


def _opaque(value: Value) -> Value:
    """Keep LLVM from merging two narrowing steps into one that would need a library call."""
    return value + 0.0 if build.real == F64 else value


def _from_half(half: Value) -> Value:
    """Convert without special instructions, by shifting the fields into place and rescaling the exponent."""
    bits = half.to(I32, signed=False)
    shifted = (bits & 0x7FFF) << 13
    scaled = (shifted.bits_as(F32) * 2.0**112).bits_as(I32)
    return (select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, scaled) | (bits >> 15) << 31).bits_as(F32)


def _to_half(value: Value) -> Value:
    bits = value.bits_as(I32)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = (size.bits_as(F32) + 0.5).bits_as(I32) - (126 << 23)  # the sum rounds to 2**-24
    finite = select(size < 113 << 23, subnormal, minimum(normal, 0x7C00))
    return (select(value.is_nan(), 0x7E00, finite) | (bits >> 31) << 15).to(I16)
