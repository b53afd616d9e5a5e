"""A report's headline ratios as a picture."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from subpixel.bench.contests import CONTESTS, MODEL
from subpixel.bench.plan import RESNET
from subpixel.bench.results import CHANNELS_LAST, FORWARD, NCHW, TRAINING, Report, Row, mean_speedup

TITLES = {TRAINING: "Training, against torchvision or PyTorch", FORWARD: "Forward, against the fastest peer"}
COLOURS = {NCHW: "#7fb2dd", CHANNELS_LAST: "#1d5c96"}
BAR, GREY = 0.38, "#555555"

Bars = dict[str, dict[str, float]]  # by subject, then by layout


def draw(report: Report, path: Path) -> bool:
    """Write the chart, and say whether there was any ratio to draw."""
    panels = {phase: bars for phase in TITLES if (bars := _bars(report, phase))}
    if not panels:
        return False
    subjects = [subject for subject in _subjects(report) if any(subject in bars for bars in panels.values())]
    figure = Figure(figsize=(10, 1.4 + 0.45 * len(subjects)), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (phase, bars) in zip(grid, panels.items(), strict=True):
        _panel(axes, subjects, bars)
        axes.set_title(TITLES[phase], loc="left", fontsize=11)
    grid[0].set_yticks(range(len(subjects)), subjects, fontsize=11)
    grid[0].set_ylim(len(subjects) - 0.5, -0.5)
    grid[-1].legend(loc="lower right", frameon=False)

    machine = report.machine
    hardware = machine.get("GPU") or f"{machine['threads']} threads of {machine['CPU']}"
    figure.suptitle("How many times as fast subpixel is", x=0.01, ha="left", fontsize=14, weight="bold")
    caption = f"Geometric means over model shapes; float32; {hardware}. The dashed line is equal speed."
    figure.supxlabel(caption, x=0.01, ha="left", fontsize=9, color=GREY)
    figure.savefig(path, dpi=130)
    return True


def _subjects(report: Report) -> dict[str, list[Row]]:
    """Return the rows of each operator and of each model, by its title."""
    subjects = {contest.title: report.select(name) for name, contest in CONTESTS.items()}
    for row in report.select(MODEL):
        title = "Deformable ResNet-50" if row.name.startswith(RESNET.title) else row.name.partition(",")[0]
        subjects.setdefault(title, []).append(row)
    return subjects


def _bars(report: Report, phase: str) -> Bars:
    bars: Bars = {}
    for subject, rows in _subjects(report).items():
        for layout in COLOURS:
            if ratio := mean_speedup([row for row in rows if row.phase == phase], layout):
                bars.setdefault(subject, {})[layout] = ratio
    return bars


def _panel(axes: Axes, subjects: list[str], bars: Bars) -> None:
    for side, (layout, colour) in zip((-0.5, 0.5), COLOURS.items(), strict=True):
        present = [subject for subject in bars if layout in bars[subject]]
        places = [subjects.index(subject) + side * BAR * (len(bars[subject]) - 1) for subject in present]
        drawn = axes.barh(
            places, [bars[subject][layout] for subject in present], BAR, color=colour, label=layout
        )
        axes.bar_label(drawn, fmt=lambda ratio: f"{ratio:.{int(ratio < 9.95)}f}×", padding=3, fontsize=9)
    axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--", zorder=0)
    axes.margins(x=0.1)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
