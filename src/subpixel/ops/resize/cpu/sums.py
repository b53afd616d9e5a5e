"""A vector of weighted sums, which may have to keep a flat region flat, or be very long."""

from subpixel.cpu.kernels.vector import (
    F32,
    I32,
    I64,
    Cell,
    Value,
    build,
    constant,
    fma,
    select,
)


class Sum:
    """Sums weighted vectors. Without ``lanes``, the first must be added outside any run-time loop.

    If the kernel's traits say ``keeps_flat``, a lane whose values are all equal has that value for its sum.
    They are equal if every bit that is set in any of them is set in all.
    """

    def __init__(self, lanes: int = 0) -> None:
        self._cells: list[Cell] = []
        if lanes:
            self._start(constant(0, build.real, lanes))

    def _start(self, total: Value) -> None:
        bits = [constant(start, I32 if build.real == F32 else I64, total.lanes) for start in (0, -1)]
        self._cells = [Cell(value) for value in (total, *bits * build.traits.keeps_flat)]

    @property
    def parts(self) -> list[Value]:
        """These are the sum, and with ``keeps_flat`` the OR and the AND of the values' bits."""
        return [cell.value for cell in self._cells]

    def add(self, value: Value, weight: Value, skips: Value | None = None) -> None:
        """Lanes for which ``skips`` holds stay as they are."""
        total = fma(value, weight, self._cells[0].value if self._cells else None)
        if not self._cells:
            self._start(total)
        updated = [total]
        if build.traits.keeps_flat:
            _, of_any, of_all = self.parts
            updated += of_any | value.bits_as(of_any.kind), of_all & value.bits_as(of_all.kind)
        for cell, new in zip(self._cells, updated, strict=True):
            cell.value = new if skips is None else select(skips, cell.value, new)

    def move_into(self, earlier: Cell) -> None:
        """Add the sum so far to ``earlier``, and go on from what that addition lost by rounding."""
        before, latest = earlier.value, self._cells[0].value
        earlier.value = total = before + latest
        lost = (before - total) + latest
        self._cells[0].value = select((total - total).is_nan(), 0, lost)

    def result(self, earlier: Cell | None = None) -> Value:
        total, *bits = self.parts
        return result_of(total if earlier is None else earlier.value + total, *bits)


def result_of(total: Value, *bits: Value) -> Value:
    """Return the value of a sum with these :attr:`Sum.parts`."""
    return select(bits[0].equals(bits[1]), bits[0].bits_as(total.kind), total) if bits else total
