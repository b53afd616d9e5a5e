"""A report as Markdown. Where a cell has two figures, they are NCHW / channels-last."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean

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
    if summary := [*_summary(report)]:
        header = "Subject", "Phase", "Rows", "mean speed-up", "lowest", "mean, queued", "lowest, queued"
        blocks += ["### Summary", _table(header[: len(summary[0])], summary, left=2)]
    return "\n\n".join(blocks)


def line(row: Row) -> str:
    """Describe one row in a line of text."""
    times = [f"{name} {_times(row, name)} ms" for name in (OURS, *PEERS) if name in row.seconds]
    parts = filter(None, [*times, _speedups(row), *_notes(row)])
    return f"{row.operator}: {row.name}, {row.phase}: " + "; ".join(parts)


def _times(row: Row, name: str) -> str:
    return _pair(row.seconds.get(name, {}).values(), scale=1e3)


def _speedups(row: Row, over: Iterable[str] = PEERS) -> str:
    return _pair((row.speedup(layout, over) for layout in row.layouts), "×")


def _notes(row: Row) -> list[str]:
    return [f"{who} {why}" for who, why in row.left_out.items()]


def _summary(report: Report) -> Iterator[tuple[str, ...]]:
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
        notes = [f"- {row.operator} {row.name}: {'; '.join(_notes(row)) or 'no peer'}" for row in untimed]
        yield "Not compared:\n\n" + "\n".join(notes)


def _operator_blocks(operator: str, rows: list[Row]) -> Iterator[str]:
    for phase in dict.fromkeys(row.phase for row in rows):
        some = [row for row in rows if row.phase == phase]
        yield f"### {operator}, {phase}"
        yield from filter(None, (_row_table(some, _time_cells), _row_table(some, _extra_cells)))
        if notes := [f"- {row.name}: {note}" for row in some for note in _notes(row)]:
            yield "Not timed:\n\n" + "\n".join(notes)


def _time_cells(row: Row) -> dict[str, str]:
    over_floor = (1 / ratio for layout in row.layouts if (ratio := row.speedup(layout, [FLOOR])))
    return {
        **{name: _times(row, name) for name in (OURS, *PEERS)},
        FLOOR: _pair([row.time(FLOOR, "")], scale=1e3),
        "speed-up": _speedups(row),
        "time / floor": _pair(over_floor, "×"),
    }


def _extra_cells(row: Row) -> dict[str, str]:
    queued, weighed = row.when_queued(), (OURS, *PEERS, "limit")
    return {
        **{f"{name}, queued": _times(queued, name) for name in (OURS, *PEERS)},
        "speed-up, queued": _speedups(queued),
        **{f"{half} / float32": _speedups(row, [half]) for half in HALVES},
        f"{PENALTY} / training": _speedups(row, [PENALTY]),
        "time on JAX / on PyTorch": _speedups(row, [JAX]),
        **{f"{name} MB": _pair(row.memory.get(name, {}).values(), scale=1e-6) for name in weighed},
    }


def _row_table(rows: list[Row], cells_of: Callable[[Row], dict[str, str]]) -> str:
    """Write a table with a line for each row, leaving out the columns that would be empty."""
    cells = [cells_of(row) for row in rows]
    titles = [title for title in cells[0] if any(own[title] for own in cells)]
    lines = [(row.name, *(own[title] for title in titles)) for row, own in zip(rows, cells, strict=True)]
    return _table(("Row", *titles), lines) if titles else ""


def number(value: float) -> str:
    """Format a number with three significant digits or all its whole ones, and at most three decimals."""
    return f"{value:.{sum(value < limit for limit in (99.95, 9.995, 0.0995))}f}"


def _pair(values: Iterable[float | None], unit: str = "", scale: float = 1) -> str:
    return " / ".join(number(value * scale) + unit for value in values if value is not None)


def _table(header: Sequence[str], lines: Sequence[Sequence[str]], left: int = 1) -> str:
    """Write a table that is padded, to be read in a terminal too. The first ``left`` columns align left."""
    widths = [max(3, *map(len, cells)) for cells in zip(header, *lines, strict=True)]
    rule = ["-" * width if n < left else "-" * (width - 1) + ":" for n, width in enumerate(widths)]

    def joined(cells: Sequence[str]) -> str:
        padded = (f"{cell:{'<' if n < left else '>'}{widths[n]}}" for n, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(joined(cells) for cells in (header, rule, *lines))
