"""A report as Markdown. Where a cell has two figures, they are NCHW / channels-last."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from subpixel.bench.contests import MODEL
from subpixel.bench.results import (
    FLOOR,
    HALVES,
    JAX,
    LAYOUTS,
    OURS,
    PEERS,
    PENALTY,
    Report,
    Row,
    mean_speedup,
)

WORST = 15  # how many rows of a random run are listed

Column = Callable[[Row], str]


def markdown(report: Report) -> str:
    blocks = [
        "; ".join(f"{name}: {value}" for name, value in report.machine.items()) + ".",
        *(f"Missing peer: {name} ({reason})." for name, reason in report.missing.items()),
        "Times are medians in milliseconds. A pair of figures is NCHW / channels-last.\n"
        "Speed-up is the fastest peer's time divided by ours, and a mean is geometric.",
    ]
    if report.seed is not None:
        return "\n\n".join([*blocks, *_drawn_blocks(report)])
    for operator in dict.fromkeys(row.operator for row in report.rows):
        blocks += _operator_blocks(operator, report.select(operator))
    if report.latency:
        lines = [(label, number(1e3 * seconds)) for label, seconds in report.latency.items()]
        blocks += ["### Fixed costs, of deform_conv2d unless said otherwise", _table(("Call", OURS), lines)]
    if lines := [*_summary(report)]:
        blocks += [
            "### Summary",
            _table(
                ("Subject", "Phase", "Rows", "mean speed-up", "lowest", "mean, queued", "lowest, queued")[
                    : len(lines[0])
                ],
                lines,
                left=2,
            ),
        ]
    return "\n\n".join(blocks)


def line(row: Row) -> str:
    """Describe one row in a line of text."""
    times = [
        f"{name} {_pair(row.seconds[name].values(), scale=1e3)} ms"
        for name in (OURS, *PEERS)
        if name in row.seconds
    ]
    ratios = _pair((row.speedup(layout) for layout in row.layouts), "×")
    notes = [f"{who} {why}" for who, why in row.left_out.items()]
    return f"{row.operator}: {row.name}, {row.phase}: " + "; ".join(filter(None, [*times, ratios, *notes]))


def _summary(report: Report) -> Iterator[Any]:
    for operator, phase in dict.fromkeys((row.operator, row.phase) for row in report.rows):
        rows = [row for row in report.select(operator, phase) if row.worst]
        if len(rows) > 1 and operator != MODEL:
            queued = _mean_and_lowest([row.when_queued() for row in rows]) if report.device == "cuda" else ()
            yield operator, phase, str(len(rows)), *_mean_and_lowest(rows), *queued


def _mean_and_lowest(rows: list[Row]) -> tuple[str, str]:
    lowest = (min(filter(None, [row.speedup(layout) for row in rows]), default=None) for layout in LAYOUTS)
    return _pair((mean_speedup(rows, layout) for layout in LAYOUTS), "×"), _pair(lowest, "×")


def _drawn_blocks(report: Report) -> Iterator[str]:
    ratios = sorted([(ratio, row) for row in report.rows if (ratio := row.worst)], key=lambda pair: pair[0])
    yield f"### {len(report.rows)} random calls, seed {report.seed}"
    lines: list[Sequence[str]] = []
    for operator in dict.fromkeys(row.operator for row in report.rows):
        if some := [ratio for ratio, row in ratios if row.operator == operator]:
            lines.append((operator, str(len(some)), _pair([geometric_mean(some)], "×"), _pair(some[:1], "×")))
    yield _table(("Operator", "Calls", "mean speed-up", "lowest"), lines)
    lines = []
    for ratio, row in ratios[:WORST]:
        (layout,) = row.layouts
        time, peer = min((time, name) for name in PEERS if (time := row.time(name, layout)))
        times = [_pair([seconds], scale=1e3) for seconds in (row.time(OURS, layout), time)]
        lines.append((row.operator, f"{row.name}, {layout}, {row.phase}", peer, *times, _pair([ratio], "×")))
    yield "The lowest speed-ups:"
    yield _table(("Operator", "Call", "Fastest peer", OURS, "peer", "speed-up"), lines, left=3)
    if untimed := [row for row in report.rows if not row.worst]:
        reasons = [
            "; ".join(f"{who} {why}" for who, why in row.left_out.items()) or "no peer" for row in untimed
        ]
        yield "Not compared:\n\n" + "\n".join(
            f"- {r.operator} {r.name}: {why}" for r, why in zip(untimed, reasons, strict=True)
        )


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

    def queued(name: str) -> Column:
        return lambda row: _pair(row.queued.get(name, {}).values(), scale=1e3)

    def queued_speedup(row: Row) -> str:
        return _pair((row.when_queued().speedup(layout) for layout in row.layouts), "×")

    return {
        **{f"{name}, queued": queued(name) for name in (OURS, *PEERS)},
        "speed-up, queued": queued_speedup,
        **{f"{half} / float32": cost(half) for half in HALVES},
        f"{PENALTY} / training": cost(PENALTY),
        "time on JAX / on PyTorch": cost(JAX),
        **{f"{name} MB": megabytes(name) for name in (OURS, *PEERS, "limit")},
    }


def _row_table(rows: list[Row], columns: dict[str, Column]) -> str:
    """Write a table with a line for each row, leaving out the columns that would be empty."""
    filled = {
        title: cells for title, column in columns.items() if any(cells := [column(row) for row in rows])
    }
    if not filled:
        return ""
    return _table(("Row", *filled), list(zip([row.name for row in rows], *filled.values(), strict=True)))


def number(value: float) -> str:
    """Format a number with three significant digits or all its whole ones, and at most three decimals."""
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
