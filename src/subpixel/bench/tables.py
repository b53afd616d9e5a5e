"""A report as Markdown. Where a cell has two figures, they are NCHW / channels-last."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from subpixel.bench.results import FLOOR, HALVES, JAX, OURS, PEERS, PENALTY, Report, Row
from subpixel.bench.verdicts import Verdict, verdicts

Column = Callable[[Row], str]


def markdown(report: Report) -> str:
    blocks = [
        "; ".join(f"{name}: {value}" for name, value in report.machine.items()) + ".",
        *(f"Missing peer: {name} ({reason})." for name, reason in report.missing.items()),
        "Times are medians in milliseconds. A pair of figures is NCHW / channels-last.\n"
        "Speed-up is the fastest peer's time divided by ours.",
    ]
    for operator in dict.fromkeys(row.operator for row in report.rows):
        blocks += _operator_blocks(operator, report.select(operator))
    if judged := list(verdicts(report)):
        header = ("Subject", "Target", "Bound", "Figure", "Verdict")
        blocks += ["### Targets", _table(header, [_verdict_cells(verdict) for verdict in judged], left=2)]
    return "\n\n".join(blocks)


def _operator_blocks(operator: str, rows: list[Row]) -> Iterator[str]:
    for phase in dict.fromkeys(row.phase for row in rows):
        some = [row for row in rows if row.phase == phase]
        yield f"### {operator}, {phase}"
        yield from filter(None, (_row_table(some, _time_columns()), _row_table(some, _extra_columns())))
        if notes := [f"- {row.name}: {who} {why}" for row in some for who, why in row.left_out.items()]:
            yield "Not timed:\n\n" + "\n".join(notes)


def _time_columns() -> dict[str, Column]:
    def times(name: str) -> Column:
        return lambda row: _pair(row.seconds.get(name, {}).values(), scale=1e3)

    return {
        **{name: times(name) for name in (OURS, *PEERS)},
        FLOOR: lambda row: _pair([row.time(FLOOR, "")], scale=1e3),
        "speed-up": lambda row: _pair((row.speedup(layout) for layout in row.layouts), "×"),
        "time / floor": lambda row: _pair(
            (1 / ratio for layout in row.layouts if (ratio := row.speedup(layout, [FLOOR]))), "×"
        ),
    }


def _extra_columns() -> dict[str, Column]:
    def cost(name: str) -> Column:
        return lambda row: _pair((row.speedup(layout, [name]) for layout in row.layouts), "×")

    def megabytes(name: str) -> Column:
        return lambda row: _pair(row.memory.get(name, {}).values(), scale=1e-6)

    return {
        **{f"{half} / float32": cost(half) for half in HALVES},
        f"{PENALTY} / training": cost(PENALTY),
        "time on JAX / on PyTorch": cost(JAX),
        **{f"{name} MB": megabytes(name) for name in (OURS, *PEERS, "limit")},
    }


def _row_table(rows: list[Row], columns: dict[str, Column]) -> str:
    """One line a row, without the columns that would be empty."""
    filled = {
        title: cells for title, column in columns.items() if any(cells := [column(row) for row in rows])
    }
    if not filled:
        return ""
    return _table(("Row", *filled), list(zip([row.name for row in rows], *filled.values(), strict=True)))


def _verdict_cells(verdict: Verdict) -> tuple[str, ...]:
    scale, unit = 1.0, verdict.unit
    if unit == "s":
        scale, unit = (1e6, " µs") if verdict.bound < 1e-3 else (1.0, " s")
    return (
        verdict.subject,
        verdict.label,
        f"{'≤' if verdict.at_most else '≥'} {verdict.bound * scale:g}{unit}",
        _pair(verdict.figures.values(), unit, scale),
        ("met" if verdict.met else "**short**") + (" (partial)" if verdict.partial else ""),
    )


def number(value: float) -> str:
    """Three significant digits, or all the whole ones, and at most three decimals."""
    return f"{value:.{sum(value < limit for limit in (99.95, 9.995, 0.0995))}f}"


def _pair(values: Iterable[float | None], unit: str = "", scale: float = 1) -> str:
    return " / ".join(number(value * scale) + unit for value in values if value is not None)


def _table(header: Sequence[str], lines: Sequence[Sequence[str]], left: int = 1) -> str:
    """Padded, to be read in a terminal too. The first ``left`` columns are aligned left."""
    widths = [max(3, *map(len, cells)) for cells in zip(header, *lines, strict=True)]
    rule = ["-" * width if n < left else "-" * (width - 1) + ":" for n, width in enumerate(widths)]

    def joined(cells: Sequence[str]) -> str:
        padded = (f"{cell:{'<' if n < left else '>'}{widths[n]}}" for n, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(joined(cells) for cells in (header, rule, *lines))
