"""What a run is asked to measure. Importing this needs no framework."""

import dataclasses

from subpixel.bench.contests import CONTESTS, KVSTORE, MODEL, NDIMAGE
from subpixel.bench.results import PHASES
from subpixel.catalog import OPERATORS, Workload

LATENCY = "latency"
OTHERS = (NDIMAGE, LATENCY, MODEL, KVSTORE)
DEFAULT_OPERATORS = tuple(
    name for name, contest in CONTESTS.items() if name in OPERATORS and contest.by_default
)
CPU_ONLY = (NDIMAGE, LATENCY, KVSTORE)
NAMES = (*[name for name in CONTESTS if name in OPERATORS], *OTHERS)
SKIPPABLE = (*PHASES, "torchvision", "onnxruntime", "openvino", "opencv", "jax")


@dataclasses.dataclass(frozen=True)
class Plan:
    """The command line's choices. Empty ``names`` or ``rows`` mean all."""

    names: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    quick: bool = False
    device: str = "cpu"

    @property
    def on_cpu(self) -> bool:
        return self.device.partition(":")[0] == "cpu"

    @property
    def phases(self) -> list[str]:
        return [phase for phase in PHASES if phase not in self.skip]

    def workloads(self) -> list[tuple[str, Workload]]:
        return [
            (name, workload)
            for name in dict.fromkeys(self.names or DEFAULT_OPERATORS)
            if name in OPERATORS
            for workload in OPERATORS[name].workloads
            if not self.rows or any(text.lower() in workload.name.lower() for text in self.rows)
        ]

    def others(self) -> list[str]:
        """Those named, and in a run that is neither quick nor cut to some rows, those implied."""
        wanted = set(self.names)
        if not self.quick and not self.rows:
            wanted = wanted or set(OTHERS)
            if any(CONTESTS[name].thorough for name in wanted & set(CONTESTS)):
                wanted.add(LATENCY)
        return [name for name in OTHERS if name in wanted and (self.on_cpu or name not in CPU_ONLY)]
