"""What a run is asked to measure. Importing this needs no framework."""

import dataclasses
from typing import NamedTuple

from subpixel.bench.contests import CONTESTS, MODEL, NDIMAGE
from subpixel.bench.draws import Draw, draws
from subpixel.bench.results import PHASES, TRAINING
from subpixel.catalog import OPERATORS, Workload

EVERY_OPERATOR = tuple(name for name in CONTESTS if name in OPERATORS)
DEFAULT_OPERATORS = tuple(name for name in EVERY_OPERATOR if CONTESTS[name].by_default)
OTHERS = (
    "shapes",
    "small",
    "loader",
    "one_thread",
    NDIMAGE,
    "volumes",
    "programs",
    "latency",
    MODEL,
    "raft",
    "kvstore",
)
CPU_ONLY = tuple(name for name in OTHERS if name not in ("shapes", MODEL))
NAMES = (*EVERY_OPERATOR, *OTHERS)
MOST_DRAWS = 100_000
SKIPPABLE = (
    *PHASES,
    "torchvision",
    "onnxruntime",
    "openvino",
    "opencv",
    "jax",
    "transformers",
    "SimpleITK",
    "volresample",
    "fast_image_resize",
    "pic-scale",
)


class Model(NamedTuple):
    title: str
    package: str
    size: tuple[int, int]
    phases: tuple[str, ...] = PHASES

    @property
    def name(self) -> str:
        return f"{self.title}, 1×3×{self.size[0]}×{self.size[1]}"


RESNET = Model("ResNet-50, deformable C3 to C5", "torchvision", (384, 384), (TRAINING,))
DETECTORS = Model("Deformable DETR", "transformers", (512, 640)), Model("RT-DETR", "transformers", (640, 640))


@dataclasses.dataclass(frozen=True)
class Plan:
    """The command line's choices. Empty ``names`` or ``rows`` mean all."""

    names: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    quick: bool = False
    device: str = "cpu"
    random: int = 0  # how many calls to draw, in place of all else
    seed: int = 0

    @property
    def on_cpu(self) -> bool:
        return self.device.partition(":")[0] == "cpu"

    @property
    def phases(self) -> list[str]:
        return [phase for phase in PHASES if phase not in self.skip]

    def draws(self) -> list[Draw]:
        operators = [*dict.fromkeys(self.names or EVERY_OPERATOR)]
        drawn = draws(self.random, self.seed, operators, self.phases)
        return [draw for draw in drawn if self._asks_for(draw.name)]

    def workloads(self) -> list[tuple[str, Workload]]:
        return [
            (name, workload)
            for name in dict.fromkeys(self.names or DEFAULT_OPERATORS)
            if name in OPERATORS
            for workload in OPERATORS[name].workloads
            if self._asks_for(workload.name)
        ]

    def models(self) -> list[tuple[Model, str]]:
        """List (model, phase) pairs. Unless ``model`` is named, only text in no operator's row picks any."""
        plan = self
        if MODEL not in self.names:
            rows = tuple(
                text for text in self.rows if not dataclasses.replace(self, rows=(text,)).workloads()
            )
            if self.names or (not rows and (self.quick or self.rows)):
                return []
            plan = dataclasses.replace(self, rows=rows)
        shrink = 2 if self.quick else 1
        detectors = [m._replace(size=(m.size[0] // shrink, m.size[1] // shrink)) for m in DETECTORS]
        return [
            (model, phase)
            for model in (RESNET, *detectors)
            for phase in self.phases
            if phase in model.phases and plan._asks_for(model.name)
        ]

    def row_names(self) -> list[str]:
        if self.random:
            return [draw.name for draw in self.draws()]
        subjects = [workload for _, workload in self.workloads()] + [model for model, _ in self.models()]
        return list(dict.fromkeys(subject.name for subject in subjects))

    def _asks_for(self, name: str) -> bool:
        return not self.rows or any(text.lower() in name.lower() for text in self.rows)

    def others(self) -> list[str]:
        """List the other subjects that are named and, in a full run of all rows, those that are implied."""
        wanted = set(self.names)
        if not self.quick and not self.rows:
            wanted = wanted or set(OTHERS) - {"raft"}  # whose peer needs 9 GB
            if any(CONTESTS[name].thorough for name in wanted & set(CONTESTS)):
                wanted.add("latency")
        wanted = wanted | {MODEL} if self.models() else wanted - {MODEL}
        return [name for name in OTHERS if name in wanted and (self.on_cpu or name not in CPU_ONLY)]
