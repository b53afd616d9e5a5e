"""The prefilter's kernel: for each pole z, sweep y[i] = (1 − z)·x[i] + z·y[i − 1] up a line and down it."""

from typing import Any

from subpixel.cpu.kernels.bridge import kernel, primitive
from subpixel.cpu.kernels.move import call_mover
from subpixel.cpu.kernels.vector import Cell, Value, build, constant, fma, loop, minimum, select, spans, when


@primitive
def _prefilter(a: Any, task: Value) -> None:
    blocks, zero, one = (a.lines + a.width - 1) // a.width, constant(0), constant(1)
    item, line = task // blocks, task % blocks * a.width
    lines, is_transposed, last = minimum(a.width, a.lines - line), a.transposed > 0, a.n - 1
    inner = select(is_transposed, 0, a.margin), select(is_transposed, a.margin, 0)
    call_mover(
        a.source, item, line, lines, zero, a.n - 2 * inner[0], a.tile + inner[0] * a.width, one, a.width
    )
    for span in spans(lines, 8):

        def row(pixel: Any, span: Any = span) -> list[Value]:
            return [(a.tile + pixel * a.width + at).load(lanes) for at, lanes in span]

        def store(pixel: Any, values: list[Value], span: Any = span) -> None:
            for (at, _), value in zip(span, values, strict=True):
                (a.tile + pixel * a.width + at).store(value)

        def scale_ends(factor: float) -> None:
            """With its ends weighted by a half, the filter of a mirrored line is symmetric."""
            with when(is_transposed & (a.mirrors > 0)):
                for end in (zero, last):
                    store(end, [value * factor for value in row(end)])

        for step in loop(0, inner[0]):
            for pixel, edge in (step, a.margin), (last - step, last - a.margin):
                store(pixel, [select(a.clamps > 0, value, a.reals[0]) for value in row(edge)])
        scale_ends(2)
        for sweep in loop(0, a.sweeps):
            reals, down = a.reals + 1 + sweep * (a.terms + 1), (sweep & 1) > 0
            cells = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
            for term in loop(0, a.terms):
                for cell, value in zip(cells, row(a.pixels[sweep * a.terms + term]), strict=True):
                    cell.value = fma(value, reals[term + 1], cell.value)
            pole = reals[0]
            store(select(down, last, 0), [cell.value for cell in cells])
            for step in loop(1, a.n):
                pixel = select(down, last - step, step)
                for cell, value in zip(cells, row(pixel), strict=True):
                    cell.value = fma(cell.value, pole, value * (1 - pole))
                store(pixel, [cell.value for cell in cells])
        scale_ends(0.5)
        for step in loop(0, inner[1] * a.clamps):
            for pixel, edge in (step, a.margin), (last - step, last - a.margin):
                store(edge, [value + other for value, other in zip(row(edge), row(pixel), strict=True)])
    call_mover(
        a.target, item, line, lines, zero, a.n - 2 * inner[1], a.tile + inner[1] * a.width, one, a.width
    )


@kernel
def prefilter(a: Any, task: int) -> None:
    _prefilter(a, task)
