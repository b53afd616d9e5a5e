"""What a benchmark run measured."""

import dataclasses
from collections.abc import Iterable
from statistics import geometric_mean

OURS = "subpixel"
JAX = "subpixel on JAX"
FLOOR = "floor"
PENALTY = "gradient penalty"
WIDENED = "cast to float32"  # the PyTorch peer, for 16-bit arrays
HALVES = ("float16", "bfloat16")
PEERS = (
    "torchvision",
    "torch",
    "grid_sample",
    "onnxruntime",
    "openvino",
    "opencv",
    "scipy",
    "SimpleITK",
    "volresample",
    "Pillow",
    "fast_image_resize",
    "pic-scale",
    WIDENED,
    "unpatched",
    "dense all-reduce",
)

NCHW, CHANNELS_LAST = LAYOUTS = ("NCHW", "channels-last")
FORWARD, TRAINING = PHASES = ("forward", "training")

Figures = dict[str, dict[str, float]]  # by contestant, then by layout


@dataclasses.dataclass
class Row:
    """One workload in one phase.

    ``seconds`` holds median times. ``memory`` holds bytes: on the CPU our scratch memory and its
    ``"limit"``, on a GPU each contestant's peak. ``left_out`` says why a contestant has no time.
    ``queued`` holds the times on a GPU that the host has run ahead of.
    """

    operator: str
    name: str
    phase: str
    seconds: Figures = dataclasses.field(default_factory=dict)
    memory: Figures = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    queued: Figures = dataclasses.field(default_factory=dict)

    def when_queued(self) -> "Row":
        return dataclasses.replace(self, seconds=self.queued)

    @property
    def layouts(self) -> list[str]:
        return list(self.seconds.get(OURS, ()))

    @property
    def failed(self) -> bool:
        """Whether one of our own results was wrong."""
        return any(not name.startswith(PEERS) for name in self.left_out)

    @property
    def worst(self) -> float | None:
        """The lowest speed-up among the layouts."""
        return min([ratio for layout in self.layouts if (ratio := self.speedup(layout))], default=None)

    def time(self, name: str, layout: str) -> float | None:
        """Return a contestant's time in a layout, or else in its fastest. The floor always takes that."""
        times = self.seconds.get(name, {})
        return times[layout] if layout in times and name != FLOOR else min(times.values(), default=None)

    def speedup(self, layout: str, over: Iterable[str] = PEERS) -> float | None:
        """Return the time of the fastest of some contestants, divided by ours."""
        times = [time for name in over if (time := self.time(name, layout))]
        return min(times) / self.seconds[OURS][layout] if times and layout in self.layouts else None


@dataclasses.dataclass
class Report:
    """A whole run. ``latency`` holds seconds by label, ``missing`` a reason for each absent peer.

    ``seed`` is that of the rows, if they were drawn at random.
    """

    device: str
    machine: dict[str, str]
    rows: list[Row] = dataclasses.field(default_factory=list)
    latency: dict[str, float] = dataclasses.field(default_factory=dict)
    missing: dict[str, str] = dataclasses.field(default_factory=dict)
    seed: int | None = None

    def select(self, operator: str, phase: str | None = None) -> list[Row]:
        return [row for row in self.rows if row.operator == operator and phase in (None, row.phase)]


def mean_speedup(rows: Iterable[Row], layout: str) -> float | None:
    """Return the geometric mean of the speed-ups of the rows that have a peer."""
    ratios = [ratio for row in rows if (ratio := row.speedup(layout))]
    return geometric_mean(ratios) if ratios else None


def dimensions(shape: Iterable[int]) -> str:
    """Write a shape as the names of rows do, such as "3×224×224"."""
    return "×".join(map(str, shape))
